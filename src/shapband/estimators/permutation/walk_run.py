"""Rounds of walks: for plain games, for tables too large to have levels, and for any setting but the default."""

import numpy as np

from shapband.core.protocol import Block, Estimate, Round
from shapband.estimators.permutation.guards import TINY, Guards, Moments
from shapband.estimators.permutation.sampling import (
    GROWTH,
    MAX_ROUND_EVALUATIONS,
    Draws,
    ImportanceSampler,
    Walks,
    draw_by_weight,
    uniform,
)
from shapband.support.arrays import Ints, Masks

_FIRST_DRAWS = 8
_UNSTEERED_DRAWS = 30
"""That measure every player before any is favoured, so that the spreads which steer are roughly known."""
_MIN_CHANCE = 0.1
"""That `allocate` measures a player in a walk. It bounds the weights."""
_PLAYERS_PER_EVALUATION = 16
"""However few players are active in it, a walk takes memory for all. This many count as one evaluation."""


class OrderingRun:
    """A round that a limit cuts short goes on in the next call, with the plan that it began with."""

    def __init__(self, block: Block, n_directions: int, allocate: bool, truncation: float) -> None:
        n_rows, n_outputs = block.full.shape
        self.block, self.n_directions, self.allocate = block, n_directions, allocate
        self.tolerance = truncation * np.abs(block.full[:, None] - block.starts).max(axis=1) if truncation else None
        self.sampler, self.guards = ImportanceSampler(block), Guards(block)
        self.moments = [Moments(n_outputs, block.n_players) for _ in range(n_rows)]
        self.done = np.zeros(n_rows, np.intp)
        self.due = np.full(n_rows, _FIRST_DRAWS)
        """How many draws each row will have done when its round is whole."""
        self.spent = np.zeros(n_rows, np.intp)
        self.mean_active = np.full(n_rows, 2.0)
        """How many players are active in an average draw of the first round."""
        self.chances = np.ones((n_rows, block.n_players))
        """That a walk measures each player."""

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        is_first = self.done < _FIRST_DRAWS
        self._plan(np.flatnonzero((limits > 0) & (self.done == self.due)), doubtful)
        counts = np.minimum(self.due - self.done, limits)
        if (counts * is_first).any():
            yield from self._walk(draw_by_weight(self.block, self.done, counts * is_first), limits)
        if (counts * ~is_first).any():
            yield from self._walk(self.sampler.draw(self.done, counts * ~is_first), limits)
        self.guards.rule_out_inactive(self.spent)

    def estimate(self, rows: Ints) -> Estimate:
        return self.guards.estimate(rows, [self.moments[row].mean() for row in rows.tolist()])

    def _plan(self, rows: Ints, doubtful: Masks | None) -> None:
        """Choose the players that the next round of these rows measures, and its number of draws."""
        n, n_active = self.block.n_players, self.mean_active[rows]
        self.chances[rows] = 1
        for row in rows[self.done[rows] >= _UNSTEERED_DRAWS].tolist():
            if doubtful is not None and 0 < 2 * doubtful[row].sum() < self.mean_active[row]:
                self.chances[row] = doubtful[row]
            elif self.allocate:
                spread = self.moments[row].spread() + TINY
                self.chances[row] = np.maximum(spread / spread.max(), _MIN_CHANCE)
        first_cost = _FIRST_DRAWS * self.n_directions * n_active
        evaluations = np.clip(GROWTH * self.spent[rows], first_cost, MAX_ROUND_EVALUATIONS)
        counts = evaluations / (self.n_directions * np.minimum(n_active - 1, 2 * self.chances[rows].sum(axis=1)))
        counts = np.minimum(counts, MAX_ROUND_EVALUATIONS / np.maximum(n_active, n / _PLAYERS_PER_EVALUATION))
        self.due[rows] += np.maximum(counts.astype(np.intp), 2)

    def _walk(self, draws: Draws, limits: Ints) -> Round:
        chances = self.chances[draws.rows]
        # One number for all players, so that those with a high chance share their coalitions with the rest.
        targets = uniform(draws.keys, 0)[:, None] < chances
        walks = Walks(self.block, draws, targets, self.n_directions, limits)
        draws, weights = walks.draws, (targets / np.maximum(chances, 1e-9))[walks.kept]
        if not len(draws.rows):
            return
        contributions = yield from walks.contributions(self.tolerance)
        self.guards.note_walks(draws, contributions)
        np.add.at(self.spent, draws.rows, walks.needed.sum(axis=(1, 2)))
        for row, start, count in zip(*np.unique(draws.rows, return_index=True, return_counts=True), strict=True):
            own = slice(start, start + count)
            if self.done[row] < _FIRST_DRAWS:
                self.mean_active[row] = max(draws.n_active[own].mean(), 2)
            self.moments[row].add(weights[own], contributions[own] * draws.ratios[own, None, None])
            self.done[row] += count
