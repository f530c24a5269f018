"""A background's correlations G, and compiled solves with G_SS, the block of the columns that a coalition S holds.

The Cholesky factor L of G_SS is built from the last player down, and a coalition keeps the rows that it shares with the
one before. Enumeration, which counts upwards, thus adds about one row per coalition.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from shapband.support.arrays import Bits, Floats, Ints
from shapband.support.checks import listed
from shapband.support.compiling import compiled

_LEAST_INVERTED = 1e-5
"""The smallest eigenvalue of a G whose inverse is used, which then loses at most about eight digits."""


class Correlations(NamedTuple):
    gram: Floats  # G; a constant column's entries are all zero
    columns: Ints  # sorted by player, with the fixed ones last, as one more player who is always present
    starts: Ints  # where each player's columns begin in `columns`, and where they all end


class Cholesky(NamedTuple):
    chol: Floats  # the rows of L, with reciprocal diagonals
    active: Ints  # the column that each row stands for
    used: Ints  # the number of rows in use after each player


@dataclass(frozen=True)
class Covariance:
    """The weighted means and covariance of a background's columns."""

    centre: Floats
    spread: Floats
    """1 for a constant column."""
    correlations: Correlations
    collinear: Floats
    """(columns, any): the combinations of varying columns that never vary."""
    precision: Correlations | None
    """G^-1, with the fixed columns left out of `columns`. None if G is nearly singular."""

    @classmethod
    def of(cls, matrix: Floats, weights: Floats, players: Ints, n_players: int) -> "Covariance":
        constant = (matrix == matrix[0]).all(axis=0)
        centre = np.where(constant, matrix[0], weights @ matrix)
        spread = np.where(constant, 1, np.sqrt(weights @ np.square(matrix - centre)))
        standard = (matrix - centre) / spread
        gram = (standard.T * weights) @ standard
        sizes, directions = np.linalg.eigh(gram + np.diag(constant))
        players = np.where(players < 0, n_players, players)
        columns = np.argsort(players, kind="stable")
        starts = np.searchsorted(players[columns], np.arange(n_players + 2))
        precision = None
        if sizes[0] > _LEAST_INVERTED:
            precision = Correlations(directions / sizes @ directions.T, columns, starts.clip(max=starts[-2]))
        return cls(centre, spread, Correlations(gram, columns, starts), directions[:, sizes < 1e-10], precision)

    def expected(self, gaps: Floats, coalitions: Bits) -> Floats:
        """G[:, S] G_SS^-1 gaps_S for each coalition S, in the columns A that it lacks.

        With P = G^-1 that equals gaps_A - P_AA^-1 (P gaps)_A, which is the smaller system if S holds most players.
        """
        gram, n_players = self.correlations.gram, len(self.correlations.starts) - 2
        if self.precision is None:
            return condition(self.correlations, gaps, coalitions) @ gram
        is_large, found = 2 * np.bitwise_count(coalitions).sum(axis=1) > n_players, np.empty_like(gaps)
        small, large = gaps[~is_large], gaps[is_large]
        found[~is_large] = condition(self.correlations, small, coalitions[~is_large]) @ gram
        found[is_large] = large - condition(self.precision, large @ self.precision.gram, ~coalitions[is_large])
        return found

    def standardise(self, matrix: Floats) -> Floats:
        return np.ascontiguousarray((matrix - self.centre) / self.spread)

    def check(self, standard: Floats, imputation: str, names: Sequence[Any]) -> None:
        """Refuse rows that break a collinearity of the background, since nothing can be conditioned on them."""
        departure = np.abs(standard @ self.collinear @ self.collinear.T).max(axis=0)
        is_broken = (departure > 1e-4) & (departure > 1e-3 * departure.max())
        if broken := list(dict.fromkeys(compress(names, is_broken))):
            raise ValueError(
                f"The background's covariance is singular: {listed(broken)} "
                f"always keep a relation there that X breaks (a new category does too), so imputation={imputation!r} "
                "cannot tell what the other features would be. Give more background rows, drop a redundant column, or "
                "use imputation='marginal'."
            )


@compiled(inline="always")
def _blank(correlations: Correlations) -> Cholesky:
    active, used = np.empty(len(correlations.columns), np.intp), np.zeros(len(correlations.starts), np.intp)
    return Cholesky(np.empty(correlations.gram.shape), active, used)


@compiled(inline="always")
def _has(coalitions: Bits, i: int, player: int) -> bool:
    return bool((coalitions[i, player >> 6] >> np.uint64(player & 63)) & np.uint64(1))


@compiled(inline="always", fastmath=True)
def _refactor(correlations: Correlations, factor: Cholesky, coalitions: Bits, i: int) -> int:
    """Move the factor from coalition i - 1 to coalition i. Returns how many of its rows were kept."""
    gram, columns, starts = correlations
    chol, active, used = factor
    top = n_players = len(starts) - 2
    if i > 0:
        top -= 1
        while top >= 0 and _has(coalitions, i, top) == _has(coalitions, i - 1, top):
            top -= 1
    size = kept = used[top + 1]
    for player in range(top, -1, -1):
        if player == n_players or _has(coalitions, i, player):
            for at in range(starts[player], starts[player + 1]):
                column = columns[at]
                pivot = gram[column, column]
                for t in range(size):
                    entry = gram[column, active[t]]
                    for s in range(t):
                        entry -= chol[size, s] * chol[t, s]
                    chol[size, t] = entry * chol[t, t]
                    pivot -= chol[size, t] ** 2
                if pivot > 1e-10:  # else the columns so far already determine this one
                    chol[size, size], active[size] = 1 / np.sqrt(pivot), column
                    size += 1
        used[player] = size
    return kept


@compiled(inline="always", fastmath=True)
def _forward(factor: Cholesky, right: Floats, row: int, solved: Floats, into: int, kept: int) -> None:
    """Forward substitution: solved[into] = L^-1 right[row, S], of which the first `kept` entries are known."""
    chol, active, used = factor
    for t in range(kept, used[0]):
        entry = right[row, active[t]]
        for s in range(t):
            entry -= chol[t, s] * solved[into, s]
        solved[into, t] = entry * chol[t, t]


@compiled(fastmath=True)
def regress(correlations: Correlations, moments: Floats, own: Floats, rows: Ints, coalitions: Bits) -> Floats:
    """own_S' G_SS^-1 moments_S for each coalition S; `moments` is (outputs, columns)."""
    factor, n_outputs = _blank(correlations), len(moments)
    solved, out = np.empty((n_outputs + 1, own.shape[1])), np.zeros((len(rows), n_outputs))
    for i in range(len(rows)):
        kept = _refactor(correlations, factor, coalitions, i)
        _forward(factor, own, rows[i], solved, n_outputs, kept if i > 0 and rows[i] == rows[i - 1] else 0)
        for output in range(n_outputs):
            _forward(factor, moments, output, solved, output, kept)
            for t in range(factor.used[0]):
                out[i, output] += solved[n_outputs, t] * solved[output, t]
    return out


@compiled(fastmath=True)
def condition(correlations: Correlations, gaps: Floats, coalitions: Bits) -> Floats:
    """G_SS^-1 gaps_S for each coalition S, with zeros in the other columns."""
    factor, solved, out = _blank(correlations), np.empty((1, gaps.shape[1])), np.zeros(gaps.shape)
    chol, active, used = factor
    for i in range(len(gaps)):
        _refactor(correlations, factor, coalitions, i)
        _forward(factor, gaps, i, solved, 0, 0)
        for t in range(used[0] - 1, -1, -1):
            entry = out[i, active[t]] = solved[0, t] * chol[t, t]
            for s in range(t):
                solved[0, s] -= chol[t, s] * entry
    return out


@compiled()
def quantiles(edges: Floats, values: Floats, starts: Ints, scores: Floats) -> Floats:
    """For each score, the value at the last edge below it. Each column's edges and values begin at its start."""
    out, places = np.empty(scores.shape), np.empty(len(scores), np.uintp)
    for column in range(scores.shape[1]):
        own, width = scores[:, column].copy(), starts[column + 1] - starts[column]
        places[:] = starts[column]
        # All the rows are bisected in step and without a branch, so that no search waits for another.
        while width > 1:
            half = np.uintp(width // 2)
            for row in range(len(own)):
                places[row] += half * np.uintp(edges[places[row] + half] < own[row])
            width -= width // 2
        for row in range(len(own)):
            out[row, column] = values[places[row]]
    return out
