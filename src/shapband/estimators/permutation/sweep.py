"""Which pairs a row evaluates, in what order, and the store of their payoffs.

Each scenario has an endless sequence of draws, and each draw comes in a few portions of pairs. Portion j of scenario b
falls due at the time (j + u_b) / q_b. The rates q sum to 1, and the offsets u are uniform, but spread evenly over the
scenarios in the order of their payoffs. So by the time t a scenario has been visited with the chance min(t q_b, 1), as
in priority sampling (Duffield, Lund and Thorup 2007). A run of any length is the start of the same sequence.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Block
from shapband.estimators.permutation.allocation import spreads
from shapband.estimators.permutation.control import Covariates
from shapband.estimators.permutation.correction import Sample
from shapband.estimators.permutation.design import GOLDEN, fill_coalitions, pair_design
from shapband.estimators.permutation.guards import RowMean
from shapband.estimators.permutation.survey import Observer, Survey, Visits
from shapband.support.arrays import Bits, Floats, Ints, Masks, Singles

_FEWEST_PORTIONS, _FEWEST_DRAWS = 8, 2
"""For an estimate that is better than the pilot's."""
_UNSEEN = 1e-9
"""Lets players who have changed no payoff take a total that no other can."""
_GLANCE = 128
"""Scenarios that mostly suffice to show that every player can be active at once."""


class Portions(NamedTuple):
    """Evaluated portions, in the order in which they fell due."""

    scenarios: Ints
    numbers: Ints  # j
    counts: Ints  # of its pairs
    pairs: Ints  # (pairs,): which of the design's each is
    odd_parts: Singles  # (pairs, outputs)


class Evaluated(NamedTuple):
    """The same, as the model saw them. The second axis is a coalition and its complement."""

    portions: Portions
    scenarios: Ints  # (pairs,)
    coalitions: Bits  # (pairs, 2, words)
    payoffs: Floats  # (pairs, 2, outputs)


class RowPlan:
    """What all of a row's sweeps share. Payoffs are divided by `scale`, (outputs,), to suit single precision."""

    def __init__(self, block: Block, row: int, scale: Floats, walked_in: Ints, walked: Floats) -> None:
        assert block.levels is not None
        self.block, self.row, self.scale = block, row, scale
        covariates, n = Covariates.of(block.scenarios), block.n_players
        weights, x = covariates.weights, covariates.standardised(block.levels[row])
        predictors = covariates.predictors(block.starts[row])
        self.observer = Observer(covariates, predictors, x, walked_in)
        self.walked = (walked / scale[:, None]).transpose(1, 2, 0).astype(np.float32)
        self.totals = block.full[row] - block.starts[row]

        self.active: Bits | None = None
        """In every scenario, unless a glance at a long background has shown all that the design needs."""
        glance = self.differs(np.arange(min(len(weights), _GLANCE)))
        n_active = np.bitwise_count(glance).sum(axis=1, dtype=np.intp)
        if (most := n_active.max()) < n or len(weights) <= _GLANCE:
            self.active = block.differences(row) if len(weights) > _GLANCE else glance
            most = np.bitwise_count(self.active).sum(axis=1).max()
        self.design = pair_design(max(int(most), 2))
        self.per_draw = self.design.n_portions(n)
        asked = (1 - 2 / (np.maximum(n_active, 2) + 1)).sum() / len(n_active) * (self.design.n_columns + 1)
        self.portion_cost = 2 * float(asked) / self.per_draw
        """About, since a pair that parts no active players costs nothing."""

        distances = np.abs(covariates.lengths + x @ x - np.einsum("sj,j->s", covariates.levels, 2 * x))
        sizes = np.abs(self.totals)
        link = predictors.link(output := int((weights @ sizes).argmax()))
        slopes = link.slopes(block.full[row, output, None]) if link.is_known else None
        self.spreads = spreads(weights, distances, slopes, sizes.sum(axis=1))
        self.rates = weights * self.spreads

    def differs(self, scenarios: Ints) -> Bits:
        if self.active is not None:
            return self.active.take(scenarios, axis=0)
        return self.block.differs(np.full(len(scenarios), self.row), scenarios)

    def pairs_in(self, n_portions: Ints) -> Ints:
        """In a scenario's first portions."""
        return n_portions * self.design.n_pairs // self.per_draw


class Sweep:
    """One run through the sequence. A long run is several independent sweeps, so that its memory is bounded."""

    def __init__(self, plan: RowPlan, seed: np.uint64) -> None:
        self.plan, self.seed, self.time = plan, seed, 0.0
        offsets = plan.observer.predictors.ranks * GOLDEN + int(seed) / 2**64
        self.offsets = offsets - np.floor(offsets)
        self.done = np.zeros(len(offsets), np.intp)
        """Each scenario's portions."""
        self.stored: list[Portions] = []
        self.n_portions = 0

    @property
    def is_informative(self) -> bool:
        return self.n_portions >= max(_FEWEST_PORTIONS, _FEWEST_DRAWS * self.plan.per_draw)

    def advance(self, time: float, limit: int) -> Generator[tuple[Ints, Bits], Floats, Evaluated | None]:
        """Evaluate the portions that are due before `time`, as far as `limit` evaluations go."""
        plan, design, n = self.plan, self.plan.design, self.plan.block.n_players
        counts = np.ceil(time * plan.rates - self.offsets).astype(np.intp) - self.done
        changed = (counts > 0).nonzero()[0]
        scenarios, numbers = _numbered(changed, counts[changed], self.done[changed])
        times = (numbers + self.offsets[scenarios]) / plan.rates[scenarios]
        order = times.argsort()
        scenarios, numbers = scenarios[order], numbers[order]

        active, (draws, places) = plan.differs(scenarios), np.divmod(numbers, plan.per_draw)
        players, starts = design.deal(self.seed, scenarios, draws, active, n)
        spans = starts[:, None] + plan.pairs_in(places[:, None] + np.arange(2))
        most = len(spans) * (design.n_pairs // plan.per_draw + 1)
        sides, pairs = np.zeros((most, 2, active.shape[1]), np.uint64), np.empty(most, np.intp)
        n_paid = fill_coalitions(design.orders, design.sizes, players, active, n, spans, limit, sides, pairs)
        evaluated = None
        if n_paid:
            n_pairs, counts = spans[n_paid - 1, 1], spans[:n_paid, 1] - spans[:n_paid, 0]
            sides, owners = sides[:n_pairs], scenarios[:n_paid].repeat(2 * counts)
            payoffs = (yield owners, sides.reshape(len(owners), -1)).reshape(n_pairs, 2, -1)
            odd_parts = ((payoffs[:, 0] - payoffs[:, 1]) / (2 * plan.scale)).astype(np.float32)
            self.stored.append(Portions(scenarios[:n_paid], numbers[:n_paid], counts, pairs[:n_pairs], odd_parts))
            evaluated = Evaluated(self.stored[-1], owners[::2], sides, payoffs)
            np.add.at(self.done, scenarios[:n_paid], 1)
        self.time, self.n_portions = time if n_paid == len(spans) else times[order[n_paid]], self.n_portions + n_paid
        return evaluated

    def mean(self, seen: Masks) -> RowMean:
        plan, design, n = self.plan, self.plan.design, self.plan.block.n_players
        if len(self.stored) > 1:
            self.stored = [Portions._make(map(np.concatenate, zip(*self.stored, strict=True)))]
        stored, visited = self.stored[0], self.done.nonzero()[0]
        done = self.done[visited]
        visits = Visits(
            scenarios=visited,
            weights=plan.block.scenarios.weights[visited],
            chances=np.minimum(self.time * plan.rates[visited], 1),
            precisions=(1 / np.square(plan.spreads[visited])).astype(np.float32),
            n_draws=(done - 1) // plan.per_draw + 1,
            coverage=plan.pairs_in(done) / design.n_pairs,
        )
        regression = plan.observer.regression(visits)

        scenarios, numbers = _numbered(visited, visits.n_draws, 0)
        n_portions = np.minimum(self.done[scenarios] - numbers * plan.per_draw, plan.per_draw)
        spans, edges = np.empty((self.n_portions, 2), np.intp), _edges(stored.counts)
        places = _edges(self.done)[stored.scenarios] + stored.numbers
        spans[places, 0], spans[places, 1] = edges[:-1], edges[1:]
        is_seen = np.zeros(n + 1, np.float32)
        is_seen[:n] = seen + _UNSEEN
        sample = Sample(
            first_draws=_edges(visits.n_draws),
            first_portions=_edges(n_portions),
            spans=spans,
            pairs=stored.pairs,
            players=design.deal(self.seed, scenarios, numbers, plan.differs(scenarios), n)[0],
            shares=(plan.pairs_in(n_portions) / design.n_pairs).astype(np.float32),
            gaps=regression.gaps,
            gap_sizes=plan.observer.gap_sizes,
            seen=is_seen,
        )
        totals = (plan.totals[visited] / plan.scale).T.astype(np.float32, order="C")
        survey = Survey(design, visits, sample, regression)
        return survey.mean(np.ascontiguousarray(stored.odd_parts.T), totals, plan.walked).times(plan.scale)


def _edges(counts: Ints) -> Ints:
    """Where each of these consecutive runs starts, and where the last ends."""
    edges = np.zeros(len(counts) + 1, np.intp)
    counts.cumsum(out=edges[1:])
    return edges


def _numbered(items: Ints, counts: Ints, first: Ints | int) -> tuple[Ints, Ints]:
    """Each item `counts` times, and numbers for its copies that start at `first`."""
    repeated = items.repeat(counts)
    return repeated, np.arange(len(repeated)) + (first + counts - counts.cumsum()).repeat(counts)
