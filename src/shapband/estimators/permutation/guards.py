"""The mean of a row's draws, and what is added to its variance for events that no draw has met."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Block, Estimate
from shapband.estimators.permutation.sampling import Draws
from shapband.estimators.variance import restore_total
from shapband.support.arrays import Floats, Ints, Masks, unpack

GROUPS = 64
"""Draws are summed in this many groups, whose spread gives the correlations that `Estimate.factor` asks for."""
TINY = 1e-300
"""Keeps a divisor above zero."""
_OUTLYING = 10
"""A scenario is outlying if its total is over this many times the mean size."""
_LEAST_TILT = 1 / 4
"""A scenario's share of the draws is at least this times its share of the totals' sizes."""
_ROUNDING = 1e-13
"""The relative change that an input's place in a model's batch can cause: some hundreds of units in the last place."""
_FEW_SCENARIOS = 2048
"""Up to this many, comparing a row with all of them costs next to nothing."""


class RowMean(NamedTuple):
    """One row's unbiased estimate. Fields are (outputs, players)."""

    values: Floats
    variance: Floats
    factor: np.ndarray  # (outputs, groups, players), as in `Estimate`
    n_tries: Floats  # m: of the independent draws that it is worth

    def times(self, scale: Floats) -> "RowMean":
        """`scale` is (outputs,)."""
        by = scale[:, None]
        return RowMean(self.values * by, self.variance * by * by, self.factor * by[..., None], self.n_tries)

    def joined(self, other: "RowMean", share: float) -> "RowMean":
        """The weighted mean of two independent estimates, in which the `other` has this share."""
        own, other = self.times(np.array([1 - share])), other.times(np.array([share]))
        return RowMean(*(mine + theirs for mine, theirs in zip(own, other, strict=True)))


def in_groups(terms: np.ndarray, first: int = 0) -> np.ndarray:
    """(outputs, terms, players) to (outputs, groups, players). The terms are dealt in turn, from the group `first`."""
    n_outputs, n_terms, n_players = terms.shape
    padded = np.zeros((n_outputs, -(-(first + n_terms) // GROUPS) * GROUPS, n_players), terms.dtype)
    padded[:, first : first + n_terms] = terms
    return padded.reshape(n_outputs, -1, GROUPS, n_players).sum(axis=1)


class Moments:
    """Sums over one row's walks. Each gives a player a value y, and a weight a that was fixed before y was seen."""

    def __init__(self, n_outputs: int, n_players: int) -> None:
        self.n_draws = 0
        self.a, self.ay = np.zeros((1, GROUPS, n_players)), np.zeros((n_outputs, GROUPS, n_players))
        self.aa, (self.aay, self.aayy) = np.zeros(n_players), np.zeros((2, n_outputs, n_players))

    def add(self, weights: Floats, values: Floats) -> "Moments":
        """`weights` is (draws, players), and `values` is (draws, outputs, players)."""
        weighted = values.swapaxes(0, 1) * weights
        self.a += in_groups(weights[None], self.n_draws % GROUPS)
        self.ay += in_groups(weighted, self.n_draws % GROUPS)
        self.aa += np.einsum("dj,dj->j", weights, weights)
        self.aay += np.einsum("dj,odj->oj", weights, weighted)
        self.aayy += np.einsum("odj,odj->oj", weighted, weighted)
        self.n_draws += len(weights)
        return self

    def spread(self) -> Floats:
        """(players,): roughly the standard deviation of each player's draws, over all outputs."""
        return np.sqrt(np.maximum(self.aayy / self.aa - (self.aay / self.aa) ** 2, 0).sum(axis=0))

    def mean(self) -> RowMean:
        """The weighted mean, with the effective number of draws m (Kish 1965).

        mean = sum(a y) / sum(a),    m = sum(a)^2 / sum(a^2),
        variance = m / (m - 1) * sum(a^2 (y - mean)^2) / sum(a)^2.
        """
        weight = self.a.sum(axis=1)
        mean, m = self.ay.sum(axis=1) / weight, weight**2 / self.aa
        scale = np.sqrt(m / np.maximum(m - 1, 1)) / weight
        variance = np.maximum(self.aayy - 2 * mean * self.aay + mean**2 * self.aa, 0) * scale**2
        return RowMean(mean, variance, (self.ay - self.a * mean[:, None]) * scale, np.broadcast_to(m, mean.shape))


class Guards:
    """What is known of how wrong the means of a block's rows can be, apart from the spread of their draws."""

    def __init__(self, block: Block) -> None:
        self.block = block
        n_rows, n_outputs = block.full.shape
        self.largest_contribution = np.zeros((n_rows, n_outputs))
        self.largest_jump = np.zeros((n_rows, n_outputs))
        """Of a pair: the size of v(S) + v(not S) - v(everyone) - v(nobody), which an additive game keeps at zero."""
        self.longest_walk = np.zeros((n_rows, n_outputs))
        """The most that one walk's contributions have added up to, signs aside."""
        self.seen = np.zeros((n_rows, block.n_players), bool)
        """Players who have changed a payoff. The others are given exactly zero."""
        self.n_probes = np.zeros(n_rows)
        """Coalitions in which the unseen players have been flipped, beyond the walks."""
        self.n_walks = np.zeros(n_rows, np.intp)
        self.has_unlocated_effect = np.zeros(n_rows, bool)
        """Whether one of the unseen players has changed a payoff, and it is not known which."""
        self.possible = np.ones_like(self.seen)
        """Players not known to be inactive in every scenario."""
        self.compared = np.zeros(n_rows, bool)
        """Whether `possible` has been worked out."""

        weights = block.scenarios.weights
        sizes = np.abs(block.full[:, None] - block.starts).mT
        self.largest_total, masses = sizes.max(axis=2), sizes * weights
        mean_size = masses.sum(axis=2)
        is_outlying = masses > _OUTLYING * mean_size[..., None] * weights
        self.outlying_masses = masses * is_outlying
        """(rows, outputs, scenarios): w_b |T_b| for the outlying scenarios, until they have had a whole draw."""
        shares = masses.sum(axis=1) / np.maximum(mean_size.sum(axis=1, keepdims=True), TINY)
        self.outlier_chance = (np.maximum(_LEAST_TILT * shares, weights / 2)[:, None] * is_outlying).sum(axis=2)
        """About the least chance that a draw is one of them. Draws go by the sizes of all outputs together."""
        self.known_move = np.minimum(np.abs(block.starts - block.empty[:, None]).max(axis=1), _OUTLYING * mean_size)
        """How far the scenarios alone show that a payoff can move, short of the outlying ones."""

    def note_walks(self, draws: Draws, contributions: Floats) -> None:
        np.maximum.at(self.largest_contribution, draws.rows, np.abs(contributions).max(axis=2))
        np.maximum.at(self.longest_walk, draws.rows, np.abs(contributions).sum(axis=2))
        np.add.at(self.n_walks, draws.rows, 1)
        draw, players = np.nonzero(self.exceeds_rounding(draws.rows[:, None], contributions.mT))
        self.seen[draws.rows[draw], players] = True

    def exceeds_rounding(self, rows: Ints, changes: Floats) -> Masks:
        """Whether changes of the payoff, (..., outputs), are real in any output."""
        scale = np.abs(self.block.full) + np.abs(self.block.empty) + self.largest_contribution
        return (np.abs(changes) > _ROUNDING * scale[rows]).any(axis=-1)

    def rule_out_inactive(self, spent: Ints) -> None:
        """Find the players who are active nowhere, in rows that have spent enough to afford a look everywhere."""
        due = ~self.compared & (spent > 0) & (np.maximum(spent, _FEW_SCENARIOS) >= len(self.block.scenarios.weights))
        self.compared |= due
        for row in np.flatnonzero(due & ~self.seen.all(axis=1)).tolist():
            self.possible[row] = unpack(np.bitwise_or.reduce(self.block.differences(row)), self.block.n_players)

    def estimate(self, rows: Ints, means: list[RowMean]) -> Estimate:
        """Arrays are (rows, outputs, players) until they are returned."""
        mean, variance, factor, m = (np.array(each) for each in zip(*means, strict=True))
        seen, possible, dof = self.seen[rows, None], self.possible[rows, None], np.maximum(m - 1, 1)
        factor *= seen[:, :, None]
        values = np.where(seen, mean, 0)
        total = self.block.full[rows] - self.block.empty[rows]

        rare = self._rare_event_variance(rows, mean, m)
        guards = rare + _missed_total_variance(total, values, factor) + self._outlier_variance(rows, m)
        # Pairs give unseen players a noisy mean too. It is not reported, but it bounds what they can be worth. So does
        # the number of times that flipping them has changed nothing, unless something shows that one has an effect.
        unmoved = rare * (m / (self.n_probes + self.n_walks)[rows, None, None]) ** 2
        has_effect = self.has_unlocated_effect[rows, None, None] | (mean**2 > 16 * variance)
        unseen = np.minimum(variance + mean**2, np.where(has_effect, np.inf, unmoved))

        # The gap to the total has to go somewhere even if no draw has varied, or no player has been seen.
        sharing = np.where(seen.any(axis=2, keepdims=True), seen, possible)
        variance = sharing * (variance + 1e-9 * guards + TINY)
        exact = np.asarray(~possible.any(axis=(1, 2)))
        estimate = restore_total(Estimate(values.mT, variance.mT, dof.mT, factor.transpose(0, 2, 3, 1), exact), total)
        return replace(estimate, variance=possible.mT * (estimate.variance + (guards + ~seen * unseen).mT))

    def _rare_event_variance(self, rows: Ints, mean: Floats, m: Floats) -> Floats:
        """(D / m)^2: any player's next draw might be D, the largest contribution so far, or else the largest total."""
        largest = np.maximum(self.largest_contribution[rows], np.abs(mean).max(axis=2))
        largest = np.where(largest > 0, largest, self.largest_total[rows])
        # A move that no whole walk has matched comes from something rare, which mixed rows may set off too.
        move = np.maximum(self.known_move[rows], self.largest_jump[rows])
        unmatched = move * (move > self.longest_walk[rows])
        return (np.maximum(largest, unmatched)[..., None] / m) ** 2

    def _outlier_variance(self, rows: Ints, m: Floats) -> Floats:
        """(M / (1 + p m / 2))^2, for outlying scenarios of mass M and chance p.

        Any player may be what sets them apart, and it takes several draws of them to tell.
        """
        return (
            self.outlying_masses[rows].sum(axis=2, keepdims=True) / (1 + self.outlier_chance[rows, :, None] * m / 2)
        ) ** 2


def _missed_total_variance(total: Floats, values: Floats, factor: Floats) -> Floats:
    """max(gap^2 - 9 var(gap), 0) / 4: a gap to the known total beyond three standard errors shows a missed event."""
    gap = total - values.sum(axis=2)
    gap_variance = np.square(factor.sum(axis=3)).sum(axis=2)
    return np.maximum(gap**2 - 9 * gap_variance, 0)[..., None] / 4
