"""Which pairs a row evaluates, in what order, and the store of their payoffs.

Each scenario has an endless sequence of draws, and each draw comes in a few portions of pairs. Portion j of scenario b
falls due at the time (j + u_b) / q_b. The rates q sum to 1, and the offsets u are uniform, but spread evenly over the
scenarios in the order of their payoffs. So by the time t a scenario has been visited with the chance min(t q_b, 1), as
in priority sampling (Duffield, Lund and Thorup 2007). A run of any length is the start of the same sequence.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Request
from shapband.estimators.permutation.correction import Sample
from shapband.estimators.permutation.design import GOLDEN, Shapes
from shapband.estimators.permutation.guards import RowMean
from shapband.estimators.permutation.layout import RowLayouts
from shapband.estimators.permutation.survey import Survey, Visits
from shapband.support.arrays import Bits, Floats, Ints, Masks, count_bits, scramble

_FEWEST_PORTIONS, _FEWEST_DRAWS = 8, 2
"""For an estimate that is better than the pilot's."""
_MOST_SPREAD = 1e4
"""A scenario of tiny weight can have any spread, and its precision must not underflow."""
_UNSEEN = 1e-9
"""Lets players who have changed no payoff take a total that no other can."""


class Portions(NamedTuple):
    """Evaluated portions of one row, in the order in which they fell due."""

    scenarios: Ints
    numbers: Ints  # j
    counts: Ints  # of its pairs
    pairs: Ints  # (pairs,): which of the design's each is
    differences: Floats  # (pairs, outputs): twice the odd parts


class Evaluated(NamedTuple):
    """The portions of one request, sorted by row. An axis of 2 is a coalition and its complement."""

    rows: Ints
    scenarios: Ints
    numbers: Ints
    edges: Ints  # (portions + 1,): where each one's pairs start
    coalitions: Bits  # (pairs, 2, words)
    payoffs: Floats  # (pairs, 2, outputs)


class Sweeps:
    """Each row's run through the sequence. A long run is several independent sweeps, so that its memory is bounded."""

    def __init__(self, layouts: RowLayouts) -> None:
        self.layouts, n_rows = layouts, len(layouts.rates)
        self.seeds = ~layouts.block.seeds
        self.offsets: Floats = np.zeros(layouts.rates.shape)
        self.done: Ints = np.zeros(layouts.rates.shape, np.intp)
        """Each scenario's portions."""
        self.times = np.zeros(n_rows)
        self.stored: list[list[Portions]] = [[] for _ in range(n_rows)]
        self.start(np.arange(n_rows))

    def start(self, rows: Ints) -> None:
        self.seeds[rows] = scramble(self.seeds[rows])
        offsets = np.array([self.layouts.predictors[row].ranks for row in rows.tolist()]) * GOLDEN
        offsets += self.seeds[rows, None] / 2.0**64
        self.offsets[rows], self.done[rows], self.times[rows] = offsets - np.floor(offsets), 0, 0
        for row in rows.tolist():
            self.stored[row] = []

    def advance(self, going: Ints, stops: Floats, limits: Ints) -> Generator[Request, Floats, Evaluated | None]:
        """Evaluate the portions of the rows `going` that are due before their `stops`, as far as `limits` go."""
        layouts, n_scenarios = self.layouts, self.done.shape[1]
        rates, offsets, done = layouts.rates[going].ravel(), self.offsets[going].ravel(), self.done[going].ravel()
        counts = np.ceil(stops.repeat(n_scenarios) * rates - offsets).astype(np.intp) - done
        changed = (counts > 0).nonzero()[0]
        if not len(changed):
            self.times[going] = stops
            return None
        cells, numbers = _numbered(changed, counts[changed], done[changed])
        places, times = cells // n_scenarios, (numbers + offsets[cells]) / rates[cells]
        order = (places + times / (2 * stops[places])).argsort()
        rows, scenarios, numbers = going[places], (cells - places * n_scenarios)[order], numbers[order]
        active = layouts.differs(rows, scenarios)
        counts, pairs, sides = layouts.dealer.coalitions(self.seeds, rows, scenarios, numbers, active, limits)

        reached, unpaid, paid = np.full(len(limits), np.inf), counts == 0, counts > 0
        np.minimum.at(reached, rows[unpaid], times[order[unpaid]])
        evaluated = None
        if len(pairs):
            rows, scenarios, numbers, counts = rows[paid], scenarios[paid], numbers[paid], counts[paid]
            payoffs = yield Request(
                rows.repeat(2 * counts), scenarios.repeat(2 * counts), sides.reshape(2 * len(pairs), -1)
            )
            evaluated = Evaluated(rows, scenarios, numbers, _edges(counts), sides, payoffs.reshape(len(pairs), 2, -1))
            self._store(evaluated, counts, pairs)
        self.times[going] = np.minimum(reached[going], stops)
        return evaluated

    def _store(self, evaluated: Evaluated, counts: Ints, pairs: Ints) -> None:
        rows, scenarios, numbers, edges, _, payoffs = evaluated
        differences = payoffs[:, 0] - payoffs[:, 1]
        np.add.at(self.done.ravel(), rows * self.done.shape[1] + scenarios, 1)
        bounds = rows.searchsorted(np.arange(len(self.done) + 1))
        for row in (bounds[1:] > bounds[:-1]).nonzero()[0].tolist():
            own, its_pairs = slice(bounds[row], bounds[row + 1]), slice(edges[bounds[row]], edges[bounds[row + 1]])
            self.stored[row].append(
                Portions(scenarios[own], numbers[own], counts[own], pairs[its_pairs], differences[its_pairs])
            )

    def mean(self, row: int, seen: Masks) -> RowMean | None:
        """None until the pairs say more than the pilot."""
        layouts, dealer, block = self.layouts, self.layouts.dealer, self.layouts.block
        portion_edges = _edges(self.done[row])
        if portion_edges[-1] < max(_FEWEST_PORTIONS, _FEWEST_DRAWS * dealer.usual_portions[row]):
            return None
        if len(self.stored[row]) > 1:
            self.stored[row] = [Portions._make(map(np.concatenate, zip(*self.stored[row], strict=True)))]
        stored, visited = self.stored[row][0], self.done[row].nonzero()[0]
        done, active = self.done[row][visited], layouts.differs(np.full(len(visited), row), visited)
        shapes = dealer.shapes(row, count_bits(active))
        visits = Visits(
            scenarios=visited,
            weights=block.scenarios.weights[visited],
            chances=np.minimum(self.times[row] * layouts.rates[row][visited], 1),
            precisions=(1 / np.square(np.minimum(layouts.spreads[row][visited], _MOST_SPREAD))).astype(np.float32),
            n_draws=(done - 1) // shapes.n_portions + 1,
            coverage=shapes.pairs_in(done) / (shapes.n_columns - 1),
        )
        regression = layouts.regression(row, visits)

        owners, draws = _numbered(np.arange(len(visited)), visits.n_draws, 0)
        of_draws, seeds = (
            Shapes(shapes.n_columns[owners], shapes.n_portions[owners]),
            self.seeds[row].repeat(len(owners)),
        )
        n_portions = np.minimum(done[owners] - draws * of_draws.n_portions, of_draws.n_portions)
        order = np.empty(len(stored.counts), np.intp)
        order[portion_edges[stored.scenarios] + stored.numbers] = np.arange(len(order))
        is_seen = np.zeros(len(seen) + 1, np.float32)
        is_seen[:-1] = seen + _UNSEEN
        sample = Sample(
            first_draws=_edges(visits.n_draws),
            first_portions=_edges(n_portions),
            order=order,
            first_pairs=_edges(stored.counts),
            pairs=stored.pairs,
            players=dealer.deal(seeds, visited[owners], draws, active[owners], of_draws.n_columns)[0],
            shares=(of_draws.pairs_in(n_portions) / (of_draws.n_columns - 1)).astype(np.float32),
            gaps=regression.gaps,
            gap_sizes=layouts.gap_sizes[row],
            seen=is_seen,
        )
        # Payoffs are scaled to at most 1, to suit single precision. A mixed row may dwarf all that the pilot met.
        differences = np.ascontiguousarray(stored.differences.T)
        scale = np.maximum(layouts.scales[row], np.abs(differences).max(axis=1) / 2)
        odd_parts = (differences / (2 * scale[:, None])).astype(np.float32)
        totals = ((block.full[row] - block.starts[row].take(visited, axis=0)) / scale).T.astype(np.float32, order="C")
        pilot = layouts.pilots.at(row).times((layouts.scales[row] / scale).astype(np.float32))
        return Survey(shapes.n_columns, visits, sample, regression).mean(odd_parts, totals, pilot).times(scale)


def _edges(counts: Ints) -> Ints:
    """Where each of these consecutive runs starts, and where the last ends."""
    edges = np.zeros(len(counts) + 1, np.intp)
    counts.cumsum(out=edges[1:])
    return edges


def _numbered(items: Ints, counts: Ints, first: Ints | int) -> tuple[Ints, Ints]:
    """Each item `counts` times, and numbers for its copies that start at `first`."""
    repeated = items.repeat(counts)
    return repeated, np.arange(len(repeated)) + (first + counts - counts.cumsum()).repeat(counts)
