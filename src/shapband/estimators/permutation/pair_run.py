"""The rounds of a run on a table: a pilot of walks, and then paired coalitions."""

from collections.abc import Generator

import numpy as np

from shapband.core.protocol import Block, Estimate, Round
from shapband.estimators.permutation.guards import Guards, Moments, RowMean
from shapband.estimators.permutation.probes import Probes
from shapband.estimators.permutation.sampling import GROWTH, MAX_ROUND_EVALUATIONS, MIN_DRAWS, Walks, draw_by_weight
from shapband.estimators.permutation.sweep import Evaluated, RowPlan, Sweep
from shapband.estimators.rows import RowRound, side_by_side
from shapband.estimators.strata import request_length
from shapband.support.arrays import Bits, Floats, Ints, Masks, scramble

_FIRST_PORTIONS = 128
"""In the first round of pairs. Few goals are met sooner, since a row's next portion might always hold a rare event."""
_LEAST_GROWTH, _MOST_GROWTH, _MARGIN = 1.2, 8, 1.05
"""Bounds on the factor by which a round raises a row's evaluations, and its aim over what the goal seems to need."""
_MOST_IN_A_STEP = 4 * MAX_ROUND_EVALUATIONS
_PAST_A_DRAW = 1.05
"""Times the portions that give an average scenario a whole draw and one portion more."""
_SWEEP_CELLS, _FEWEST_SWEPT = 2**21, 256
"""A sweep holds this many draws times players times outputs, or at least this many draws."""


class TableRun:
    """A round may end anywhere: what a row has evaluated is always the start of one fixed sequence."""

    def __init__(self, block: Block) -> None:
        n_rows, n_outputs = block.full.shape
        self.block, self.guards = block, Guards(block)
        self.n_walked = np.zeros(n_rows, np.intp)
        self.walked_scenarios = np.zeros((n_rows, MIN_DRAWS), np.intp)
        self.walked = np.zeros((n_rows, MIN_DRAWS, n_outputs, block.n_players))
        self.rows: dict[int, _RowPairs] = {}
        self.spent = np.zeros(n_rows, np.intp)
        self.needed: Floats | None = None

    def expect(self, needed: Floats) -> None:
        self.needed = needed

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        pairing = np.flatnonzero((limits > 0) & (self.n_walked == MIN_DRAWS)).tolist()
        if (counts := np.minimum(MIN_DRAWS - self.n_walked, limits)).any():
            yield from self._walk(counts, limits)
        yield from side_by_side({row: self._pair(row, int(limits[row]), doubtful is not None) for row in pairing})
        self.guards.rule_out_inactive(self.spent)

    def estimate(self, rows: Ints) -> Estimate:
        return self.guards.estimate(rows, [self._mean(row) for row in rows.tolist()])

    def parted(self, row: int) -> tuple[Ints, Floats]:
        if row not in self.rows:
            return np.zeros(len(self.block.scenarios.weights), np.intp), np.zeros(self.block.full.shape[1])
        return self.rows[row].parted()

    def _walk(self, counts: Ints, limits: Ints) -> Round:
        draws = draw_by_weight(self.block, self.n_walked, counts)
        walks = Walks(self.block, draws, np.ones_like(draws.active), 2, limits)
        if len((draws := walks.draws).rows):
            contributions = yield from walks.contributions(None)
            self.guards.note_walks(draws, contributions)
            self.walked[draws.rows, draws.numbers] = contributions
            self.walked_scenarios[draws.rows, draws.numbers] = draws.scenarios
            np.add.at(self.n_walked, draws.rows, 1)
            np.add.at(self.spent, draws.rows, walks.needed.sum(axis=(1, 2)))

    def _pair(self, row: int, limit: int, is_ranking: bool) -> RowRound:
        if row not in self.rows:
            self.rows[row] = _RowPairs(self.guards, row, self.walked_scenarios[row], self.walked[row])
        pairs, spent = self.rows[row], self.spent[row]
        if self.needed is None or is_ranking:  # how far a ranking is from being settled cannot be told
            wanted = max(GROWTH * spent, pairs.first_round - spent)
        else:
            wanted = pairs.step_toward(self.needed[row], spent)
        self.spent[row] += yield from pairs.round(wanted, limit)

    def _mean(self, row: int) -> RowMean:
        if row in self.rows and (mean := self.rows[row].mean()):
            return mean
        walked = self.walked[row, : self.n_walked[row]]
        return Moments(*walked.shape[1:]).add(np.ones(walked.shape[::2]), walked).mean()


class _RowPairs:
    def __init__(self, guards: Guards, row: int, walked_scenarios: Ints, walked: Floats) -> None:
        block = guards.block
        scale = np.maximum(guards.largest_total[row], guards.largest_contribution[row])
        scale = np.where(scale > 0, scale, np.abs(block.full[row]) + (block.full[row] == 0))
        self.plan = RowPlan(block, row, scale, walked_scenarios, walked)
        self.probes = Probes(guards, self.plan)
        self.sweep = Sweep(self.plan, scramble(~block.seeds[row : row + 1])[0])
        self.sweep_time = self._sweep_time(max(_SWEEP_CELLS // walked[0].size, _FEWEST_SWEPT))
        self.first_round = _FIRST_PORTIONS * self.plan.portion_cost
        self.n_finished = 0
        self.earlier: RowMean | None = None
        """Of the finished sweeps."""
        self.latest: RowMean | None = None
        """Of everything, until more is evaluated."""
        self.too_little = 0
        """A limit that is known not to pay for the next portion."""
        self.largest_jump = np.zeros(len(scale))

    def _sweep_time(self, most_draws: int) -> float:
        """About when a sweep has so many draws. Each scenario's first portion takes one, and then each whole draw."""
        n_scenarios = len(self.plan.rates)
        return max(most_draws, (most_draws - n_scenarios / 2) * self.plan.per_draw * (n_scenarios < most_draws))

    @property
    def time(self) -> float:
        return self.n_finished * self.sweep_time + self.sweep.time

    def step_toward(self, needed: float, spent: int) -> float:
        """The evaluations of the next round, if the goal seems to need so many in all."""
        if needed == np.inf:
            return max(_MOST_IN_A_STEP, self.first_round)
        cost, per_draw = self.plan.portion_cost, self.plan.per_draw
        if 2 * spent < self.first_round:
            return min(needed or np.inf, self.first_round)
        most = (_MOST_GROWTH - 1) * spent
        # Intervals narrow abruptly once the scenarios have a whole draw and a part of another.
        gap = (_PAST_A_DRAW * (per_draw + 1) * len(self.plan.rates) - self.time) * cost
        if (_LEAST_GROWTH - 1) * spent < gap <= most and needed > 0.8 * (spent + gap):
            return gap
        return max(min(_MARGIN * needed - spent, most), (_LEAST_GROWTH - 1) * spent)

    def round(self, wanted: float, limit: int) -> Generator[tuple[Ints, Bits], Floats, int]:
        """Spend about `wanted` evaluations, and at most `limit`. Returns how many."""
        if limit <= self.too_little:
            return 0
        cost, spent = self.plan.portion_cost, 0
        longest = min(_MOST_IN_A_STEP, request_length(self.plan.block.n_players)) / cost
        # Well past the limit, so that the limit ends the round and no second one is needed to use it up.
        time_left = min(wanted, 1.05 * limit + 12 * cost) / cost + 1
        while time_left > 1e-6 or not spent:
            if self.sweep.time >= self.sweep_time:
                self.earlier, self.n_finished = self.mean(), self.n_finished + 1
                self.sweep = Sweep(self.plan, scramble(np.array([self.sweep.seed]))[0])
            is_probing = self.probes.unseen.any()
            probe_time = self.probes.time - self.n_finished * self.sweep_time if is_probing else np.inf
            step = min(max(time_left, 1), max(longest, 1))
            stop = min(self.sweep.time + step, self.sweep_time, probe_time)
            time_left -= stop - self.sweep.time
            if evaluated := (yield from self.sweep.advance(stop, limit - spent)):
                spent += 2 * len(evaluated.scenarios)
                self._note(evaluated)
                if is_probing:
                    self.probes.note(evaluated)
            if self.sweep.time < stop:
                self.too_little = limit - spent
                break
            if stop == probe_time:
                spent += yield from self.probes.run(limit - spent)
                self.latest = None
        return spent

    def mean(self) -> RowMean | None:
        """None until the pairs say more than the pilot. A short sweep is less precise for its cost than a whole one."""
        if not self.sweep.is_informative:
            return self.earlier
        if self.latest is None:
            self.latest = self.sweep.mean(self.probes.guards.seen[self.plan.row])
            if self.earlier:
                weight = (self.sweep.time / self.sweep_time) ** 2
                self.latest = self.earlier.joined(self.latest, weight / (self.n_finished + weight))
        return self.latest

    def parted(self) -> tuple[Ints, Floats]:
        return self.plan.pairs_in(self.sweep.done), self.largest_jump

    def _note(self, evaluated: Evaluated) -> None:
        block, row, payoffs = self.plan.block, self.plan.row, evaluated.payoffs
        jumps = payoffs[:, 0] + payoffs[:, 1] - block.starts[row].take(evaluated.scenarios, axis=0) - block.full[row]
        self.largest_jump = np.maximum(self.largest_jump, np.abs(jumps.T, order="C").max(axis=1))
        self.latest, self.too_little = None, 0
