"""The rounds of a run on a table: a pilot of walks, and then paired coalitions."""

import numpy as np

from shapband.core.protocol import Block, Estimate, Round
from shapband.estimators.permutation.guards import Guards, Moments, RowMean
from shapband.estimators.permutation.layout import RowLayouts
from shapband.estimators.permutation.probes import Probes
from shapband.estimators.permutation.sampling import GROWTH, MAX_ROUND_EVALUATIONS, MIN_DRAWS, Walks, draw_by_weight
from shapband.estimators.permutation.sweep import Evaluated, Sweeps
from shapband.estimators.strata import request_length
from shapband.support.arrays import Floats, Ints, Masks

_FIRST_PORTIONS = 128
"""In the first round of pairs. Few goals are met sooner, since a row's next portion might always hold a rare event."""
_LEAST_GROWTH, _MOST_GROWTH, _MARGIN = 1.2, 6, 1.05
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
        self.walked_scenarios = np.zeros((n_rows, MIN_DRAWS), np.intp)
        self.walked = np.zeros((n_rows, MIN_DRAWS, n_outputs, block.n_players))
        self.pairs: _Pairs | None = None
        self.spent = np.zeros(n_rows, np.intp)
        self.needed: Floats | None = None

    def expect(self, needed: Floats) -> None:
        self.needed = needed

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        has_walked = self.guards.n_walks == MIN_DRAWS
        if (counts := np.minimum(MIN_DRAWS - self.guards.n_walks, limits)).any():
            yield from self._walk(counts, limits)
        if (limits * has_walked).any():
            self.pairs = self.pairs or _Pairs(self.guards, self.walked_scenarios, self.walked)
            # How far a ranking is from being settled cannot be told.
            wanted = self.pairs.round_sizes(self.needed if doubtful is None else None, self.spent)
            left = limits * has_walked
            yield from self.pairs.round(wanted, left)
            self.spent += limits * has_walked - left
        self.guards.rule_out_inactive(self.spent)

    def estimate(self, rows: Ints) -> Estimate:
        return self.guards.estimate(rows, [self._mean(row) for row in rows.tolist()])

    def parted(self, row: int) -> tuple[Floats, Floats]:
        if not self.pairs:
            return np.zeros(len(self.block.scenarios.weights)), self.guards.largest_jump[row]
        return self.pairs.layouts.dealer.portion_pairs[row] * self.pairs.sweeps.done[row], self.guards.largest_jump[row]

    def _walk(self, counts: Ints, limits: Ints) -> Round:
        draws = draw_by_weight(self.block, self.guards.n_walks, counts)
        walks = Walks(self.block, draws, np.ones_like(draws.active), 2, limits)
        if len((draws := walks.draws).rows):
            contributions = yield from walks.contributions(None)
            self.guards.note_walks(draws, contributions)
            self.walked[draws.rows, draws.numbers] = contributions
            self.walked_scenarios[draws.rows, draws.numbers] = draws.scenarios
            np.add.at(self.spent, draws.rows, walks.needed.sum(axis=(1, 2)))

    def _mean(self, row: int) -> RowMean:
        if self.pairs and (mean := self.pairs.mean(row)):
            return mean
        walked = self.walked[row, : self.guards.n_walks[row]]
        return Moments(*walked.shape[1:]).add(np.ones(walked.shape[::2]), walked).mean()


class _Pairs:
    """All that follows the pilot. Arrays have a leading axis of rows."""

    def __init__(self, guards: Guards, walked_in: Ints, walked: Floats) -> None:
        self.guards, self.layouts = guards, RowLayouts(guards, walked_in, walked)
        self.sweeps, self.probes = Sweeps(self.layouts), Probes(guards, self.layouts)
        n_rows, n_scenarios = self.layouts.rates.shape
        # Each scenario's first portion starts a draw, and then each whole draw's worth of portions.
        most_draws = max(_SWEEP_CELLS // walked[0, 0].size, _FEWEST_SWEPT)
        by_whole_draws = (
            (most_draws - n_scenarios // 2) * self.layouts.dealer.usual_portions * (n_scenarios < most_draws)
        )
        self.sweep_times = np.maximum(by_whole_draws, most_draws)
        self.n_finished = np.zeros(n_rows, np.intp)
        self.earlier: dict[int, RowMean | None] = {}
        """Of a row's finished sweeps."""
        self.latest: dict[int, RowMean | None] = {}
        """Of everything, until more is evaluated."""
        self.too_little = np.zeros(n_rows, np.intp)
        """A limit that is known not to pay for the next portion."""

    def round_sizes(self, needed: Floats | None, spent: Ints) -> Floats:
        """The evaluations of the next round, if the goal seems to need so many in all. Zero stands for not known."""
        costs = self.layouts.dealer.portion_costs
        first = _FIRST_PORTIONS * costs
        if needed is None:
            return np.maximum(GROWTH * spent, first - spent)
        least, most = (_LEAST_GROWTH - 1) * spent, (_MOST_GROWTH - 1) * spent
        sizes = np.maximum(np.minimum(_MARGIN * needed - spent, most), least)
        # Intervals narrow abruptly once the scenarios have a whole draw and a part of another.
        time = _PAST_A_DRAW * (self.layouts.dealer.usual_portions + 1) * self.layouts.rates.shape[1]
        gaps = (time - self.sweeps.times) * costs * (self.n_finished == 0)
        sizes = np.where((least < gaps) & (gaps <= most) & (needed > 0.8 * (spent + gaps)), gaps, sizes)
        sizes = np.where(2 * spent < first, np.minimum(np.where(needed > 0, needed, first), first), sizes)
        return np.where(needed < np.inf, sizes, np.maximum(_MOST_IN_A_STEP, first))

    def round(self, wanted: Floats, left: Ints) -> Round:
        """Spend about `wanted` evaluations on each row, and take them off what it has `left`."""
        costs, sweeps, limits = self.layouts.dealer.portion_costs, self.sweeps, left.copy()
        longest = np.maximum(min(_MOST_IN_A_STEP, request_length(self.guards.block.n_players)) / costs, 1)
        # Well past the limit, so that the limit ends the round and no second one is needed to use it up.
        time_left = np.minimum(wanted, 1.05 * left + 12 * costs) / costs + 1
        can_go = left > self.too_little
        while len(rows := (can_go & ((time_left > 1e-6) | (left == limits))).nonzero()[0]):
            self._finish(rows[sweeps.times[rows] >= self.sweep_times[rows]])
            probe_times = self.probes.times - self.n_finished * self.sweep_times
            stops = np.minimum(sweeps.times + np.clip(time_left, 1, longest), np.minimum(self.sweep_times, probe_times))
            time_left -= stops - sweeps.times
            if evaluated := (yield from sweeps.advance(rows, stops[rows], left)):
                left -= 2 * np.diff(evaluated.edges[evaluated.rows.searchsorted(np.arange(len(left) + 1))])
                self._note(evaluated)
            is_cut = sweeps.times[rows] < stops[rows]
            can_go[rows], self.too_little[rows] = ~is_cut, left[rows] * is_cut
            if (due := can_go & (sweeps.times == probe_times)).any():
                yield from self.probes.run(due, left)
            for row in rows.tolist():
                self.latest.pop(row, None)

    def mean(self, row: int) -> RowMean | None:
        """None until the pairs say more than the pilot. A short sweep is less precise for its cost than a whole one."""
        if row not in self.latest:
            own, earlier = self.sweeps.mean(row, self.guards.seen[row]), self.earlier.get(row)
            if own:
                self.guards.outlying_masses[row] *= self.sweeps.done[row] <= self.layouts.dealer.usual_portions[row]
            if own and earlier:
                weight = (self.sweeps.times[row] / self.sweep_times[row]) ** 2
                own = earlier.joined(own, weight / (self.n_finished[row] + weight))
            self.latest[row] = own or earlier
        return self.latest[row]

    def _finish(self, rows: Ints) -> None:
        if len(rows):
            self.earlier |= {row: self.mean(row) for row in rows.tolist()}
            self.n_finished[rows] += 1
            self.sweeps.start(rows)

    def _note(self, evaluated: Evaluated) -> None:
        block, rows, payoffs = self.guards.block, evaluated.rows, evaluated.payoffs
        ends = (block.full[rows] + block.starts[rows, evaluated.scenarios]).repeat(np.diff(evaluated.edges), axis=0)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        jumps = np.maximum.reduceat(np.abs(payoffs[:, 0] + payoffs[:, 1] - ends), evaluated.edges[firsts])
        self.guards.largest_jump[rows[firsts]] = np.maximum(self.guards.largest_jump[rows[firsts]], jumps)
        self.probes.note(evaluated)
