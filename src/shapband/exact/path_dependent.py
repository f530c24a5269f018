"""Path-dependent TreeSHAP (Lundberg et al. 2020): an absent player sends a row both ways, as the training data went.

Let each player be present with chance t. A leaf is then reached with chance

    R(t) = the product over the players j on its path of z[j] (1 - t) + o[j] t,

where z is the share of the cover that meets the player's conditions and o is whether the row does. By the multilinear
extension (Owen 1972), the leaf adds to the Shapley value of player i

    leaf value * the integral from 0 to 1 of R(t) (o[i] - z[i]) / (z[i] (1 - t) + o[i] t) dt.

The integrand is a polynomial, so Gauss-Legendre quadrature is exact, and one pass down and up the tree serves every
leaf. The Banzhaf value is the integrand at t = 1/2. No factor is negative, so depth costs no digits.

Write L[i] for the fraction in the integrand, which is the logarithmic derivative of player i's factor. The mean second
difference of a pair is R(t) L[i] L[j], and each pair index is the mean of that over its own distribution of t.
"""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shapband.adapters.structure import NotUnderstood
from shapband.core.estimand import PairIndex
from shapband.core.index import Index, log_choose
from shapband.exact.forest import Codes, Forest, Nodes, TreeTask, decide, kernel, subroutine, task_edges
from shapband.exact.pair_lines import PairLines, line_of
from shapband.support.arrays import Floats, Ints

BLOCK = 256
"""Rows that go through a tree together. Their working arrays stay in the cache."""


class PathDependentTreeShap:
    def __init__(self, forest: Forest, index: Index) -> None:
        self._forest, self._rule = forest, quadrature(index, max(1, min(forest.n_slots, len(index.weights))))

    def count_ahead(self) -> None:
        """There is no background to count."""

    def time(self, n_rows: int) -> float:
        """In rough nanoseconds."""
        return self._forest.values.size * len(self._rule[0]) * (30 + 0.7 * n_rows)

    def tasks(self, n_rows: int) -> list[TreeTask]:
        edges = self._forest.roots[task_edges(np.diff(self._forest.roots))].tolist()
        return [partial(_in_blocks, self._forest, self._rule, None, start, stop) for start, stop in pairwise(edges)]


class PathDependentPairs:
    def __init__(self, forest: Forest, index: PairIndex, lines: PairLines) -> None:
        self._task = partial(_in_blocks, forest, index.quadrature(forest.n_slots - 2), lines, 0, len(forest.nodes))

    def task(self, n_rows: int) -> TreeTask:
        return self._task


def _in_blocks(
    forest: Forest,
    rule: tuple[Floats, Floats],
    lines: PairLines | None,
    start: int,
    stop: int,
    columns: Floats,
    out: Floats,
) -> None:
    for first in range(0, columns.shape[1], BLOCK):
        block, part = columns[:, first : first + BLOCK].copy(), out[..., first : first + BLOCK].copy()
        work = _LevelScratch.of(forest.depth + 1, forest.values.shape[1], len(rule[0]), block.shape[1])
        _integrate(forest.nodes, forest.codes, start, stop, forest.values, *rule, lines, block, part, work)
        out[..., first : first + BLOCK] = part


def quadrature(index: Index, n_live: int) -> tuple[Floats, Floats]:
    """Values of t, and weights for them, that give this index in any game of up to `n_live` players."""
    if index.name == "banzhaf":
        return np.array([0.5]), np.ones(1)
    if index.name == "shapley":
        points, masses = np.polynomial.legendre.leggauss((n_live + 1) // 2)
        return (points + 1) / 2, masses / 2
    chances, size = (np.polynomial.chebyshev.chebpts1(n_live) + 1) / 2, np.arange(n_live)[:, None]
    binomial = np.exp(log_choose(n_live - 1)[:, None] + size * np.log(chances) + size[::-1] * np.log1p(-chances))
    weights = np.linalg.solve(binomial, index.among(n_live).weights)
    if not np.abs(weights).sum() < 1e6:
        raise NotUnderstood(f"with {n_live} players on one path, rounding would swamp the values under these weights")
    return chances, weights.astype(float)


@subroutine
def _pick(before: int, now: int, still: float, newly: float, already: float) -> float:
    """A function, so that both flags are read before the choice. Only then are the loops around it vectorised."""
    return still if now else newly if before else already


class _LevelScratch(NamedTuple):
    """By level, but for the last two. `meets` and `share` are the o and z of the player of the split above a level."""

    meets: Any  # (levels, rows)
    share: Floats
    path: Ints
    went: Any  # (levels, rows): whether each row went right
    reach: Floats  # (levels, points, rows): R(t) so far
    below: Floats  # (levels, outputs, points, rows): the sum of value * R(t) over the leaves below
    integrands: Floats  # as `below`, for pairs: what the two sides of the split above give its player
    failed: Floats  # (outputs, rows)
    sums: Floats  # (rows,)

    @classmethod
    def of(cls, n_levels: int, width: int, n_points: int, n_rows: int) -> "_LevelScratch":
        meets, went = np.ones((2, n_levels, n_rows), np.uint8)
        way = meets, np.ones(n_levels), np.empty(n_levels, np.intp), went, np.ones((n_levels, n_points, n_rows))
        shape = n_levels, width, n_points, n_rows
        return cls(*way, np.empty(shape), np.zeros(shape), np.empty((width, n_rows)), np.empty(n_rows))


@kernel
def _integrate(
    nodes: Nodes,
    codes: Codes,
    start: int,
    stop: int,
    values: Floats,
    chances: Floats,
    weights: Floats,
    lines: PairLines | None,
    columns: Floats,
    out: Floats,
    work: _LevelScratch,
) -> None:
    """Add the values of the trees from `start` to `stop` to `out`, (players, outputs, rows).

    Given `lines`, add the interactions of those pairs instead, to (lines, outputs, rows).
    """
    n_rows, width, n_points = columns.shape[1], values.shape[1], len(chances)
    meets, share, path, went, reach, below, integrands, failed, sums = work
    i, level = start, 0
    while i < stop or level > 0:
        if i < stop and nodes[i].depth > level:
            node, split = nodes[i], nodes[nodes[i].parent]
            side, earlier = i != node.parent + 1, split.previous + 1
            if not side:
                decide(split, codes, columns[split.column], went[level])
            level += 1
            path[level], share[level] = i, share[earlier] * node.share
            before, now, turn = meets[earlier], meets[level], went[level - 1]
            for row in range(n_rows):
                now[row] = before[row] & (turn[row] == side)
            for q in range(n_points):
                # What this step does to the factor, if the row meets it still, no longer, or did not before.
                t = chances[q]
                was = share[earlier] * (1 - t) + t
                still, newly, already = (share[level] * (1 - t) + t) / was, share[level] * (1 - t) / was, node.share
                if split.player < 0:
                    still, newly, already = 1.0, 0.0, 0.0
                for row in range(n_rows):
                    step = _pick(before[row], now[row], still, newly, already)
                    reach[level, q, row] = reach[level - 1, q, row] * step
                for k in range(width if node.right < 0 else 0):
                    value = values[i, k]
                    for row in range(n_rows):
                        below[level, k, q, row] = value * reach[level, q, row]
            i += 1
        elif level > 0:
            parent = nodes[path[level]].parent
            split, first = nodes[parent], path[level] == parent + 1
            earlier = split.previous + 1
            before, now = meets[earlier], meets[level]
            for q in range(n_points):
                # The change in the logarithmic derivative of that factor. Summed along a path, it leaves the last.
                t = chances[q]
                was = (1 - share[earlier]) / (share[earlier] * (1 - t) + t)
                still = weights[q] * ((1 - share[level]) / (share[level] * (1 - t) + t) - was)
                newly = weights[q] * (-1 / (1 - t) - was)
                for k in range(width):
                    source, above = below[level, k, q], below[level - 1, k, q]
                    if split.player >= 0:
                        target = out[split.player, split.output + k] if lines is None else integrands[level, k, q]
                        for row in range(n_rows):
                            target[row] += source[row] * _pick(before[row], now[row], still, newly, 0.0)
                    for row in range(n_rows):
                        above[row] = source[row] if first else above[row] + source[row]
            if lines is not None and not first:
                way = path[: level + 1], meets, share
                _pair_with_ancestors(nodes, *way, chances, lines, integrands[level], out, failed, sums)
            level -= 1
        else:
            i += 1


@subroutine
def _pair_with_ancestors(
    nodes: Nodes,
    path: Ints,
    meets: Any,
    share: Floats,
    chances: Floats,
    lines: PairLines,
    integrand: Floats,
    out: Floats,
    failed: Floats,
    sums: Floats,
) -> None:
    """Credit the pairs of the last split on a path with each player above it, and clear the split's `integrand`.

    The pair gets the integrand times the other player's L as it stands at the split. Later changes to that L are
    credited at the splits that make them. L is -1 / (1 - t) for a row that fails the player's conditions.
    `failed` and `sums` are scratch.
    """
    split, n_rows = nodes[nodes[path[-1]].parent], len(sums)
    for k in range(len(integrand)):
        for row in range(n_rows):
            failed[k, row] = 0
        for q in range(len(chances)):
            factor = -1 / (1 - chances[q])
            for row in range(n_rows):
                failed[k, row] += integrand[k, q, row] * factor

    for level in range(1, len(path) - 1):
        above = nodes[nodes[path[level]].parent]
        line = line_of(lines, split.player, above.player)
        for lower in range(level + 1, len(path) - 1):
            line = -1 if nodes[nodes[path[lower]].parent].slot == above.slot else line
        for k in range(len(integrand) if line >= 0 else 0):
            for row in range(n_rows):
                sums[row] = 0
            for q in range(len(chances)):
                t = chances[q]
                factor = (1 - share[level]) / (share[level] * (1 - t) + t)
                for row in range(n_rows):
                    sums[row] += integrand[k, q, row] * factor
            target = out[line, split.output + k]
            for row in range(n_rows):
                target[row] += _pick(1, meets[level, row], sums[row], failed[k, row], 0.0)

    for k in range(len(integrand)):
        for q in range(len(chances)):
            for row in range(n_rows):
                integrand[k, q, row] = 0


@kernel
def cover_reach(nodes: Nodes, reach: Floats) -> None:
    """The chance of reaching each node with no player present, for a row that meets the fixed conditions above it."""
    for i in range(len(nodes)):
        parent = nodes[i].parent
        reach[i] = 1.0 if parent < 0 else reach[parent] * (nodes[i].share if nodes[parent].player >= 0 else 1.0)
