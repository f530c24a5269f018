"""Interventional TreeSHAP (Lundberg et al. 2020): the values of a sum of trees against a background.

For a row x and a background row z, let A be the players whose conditions on the way to a leaf x fails, and P those that
z fails. A mix of the two reaches the leaf if and only if all of P are present and all of A are absent. So

    value of i = the sum over z, and over leaves at which A and P are disjoint, of
                 weight(z) * leaf value * (present[|A|, |P|] if i in P, -absent[|A|, |P|] if i in A)

with `present` and `absent` from `LeafWeights`. Two routes give this sum, and the quicker for the rows at hand is taken.
Pattern tables group the rows by A and the background by P. The walk needs nothing prepared, and works at any depth.
"""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shapband.core.index import Index
from shapband.exact.forest import Codes, Forest, Nodes, TreeTask, goes_right, kernel, subroutine, task_edges
from shapband.exact.pattern_tables import PatternTables
from shapband.exact.patterns import MOST_SLOTS, LeafWeights, Patterns, Span, count_patterns, key_scratch, leaf_weights
from shapband.support.arrays import Floats, Ints

WORTH_WALKING = 1e7
"""An explainer walks only to save more nanoseconds, so that with most models a row has the same digits in any batch."""
WORTH_COMPILING = 5e8
"""A single call takes the tables only if they save this much, or five sixths of the time. They compile for seconds."""
# What is done at a node: going down from it, turning from its player's presence to its absence, and closing that.
_VISIT, _TURN, _CLOSE = range(3)


class InterventionalTreeShap:
    """`background` is encoded, (features, rows)."""

    def __init__(self, forest: Forest, index: Index, background: Floats, weights: Floats) -> None:
        self._forest, self._background, self._weights = forest, background, weights
        self._leaf_weights = leaf_weights(index, forest.n_slots)
        self._walking = walking_time(forest, len(weights))
        self._is_kept = False
        count = partial(count_background, forest, background, weights)
        self._tables = PatternTables(forest, index, len(weights), count) if forest.n_slots <= MOST_SLOTS else None

    def count_ahead(self) -> None:
        self._is_kept = True
        if self._tables:
            self._tables.count_ahead(self._walking + WORTH_WALKING)

    def time(self, n_rows: int) -> float:
        """In rough nanoseconds."""
        return min(self._time_of_tables(n_rows), n_rows * self._walking)

    def _time_of_tables(self, n_rows: int) -> float:
        if not self._tables:
            return np.inf
        time = self._tables.time(n_rows) + n_rows * self._forest.values.size
        return time - WORTH_WALKING if self._is_kept else time + min(5 * time, WORTH_COMPILING)

    def tasks(self, n_rows: int) -> list[TreeTask]:
        if self._tables and self._time_of_tables(n_rows) < n_rows * self._walking:
            return self._tables.tasks()
        roots = self._forest.roots
        return [partial(self._walk, roots[first:last]) for first, last in pairwise(task_edges(np.diff(roots)))]

    def _walk(self, roots: Ints, columns: Floats, out: Floats) -> None:
        forest, others = self._forest, (self._leaf_weights, self._background, self._weights)
        work = _WalkScratch.of(forest.depth, len(self._weights), forest.values.shape[1])
        _walk(forest.nodes, forest.codes, roots, forest.values, *others, columns, out, work)


def count_background(forest: Forest, background: Floats, weights: Floats, span: Span, patterns: Patterns) -> int:
    """Not a method, since a cycle of references would keep the patterns in memory after the explainer is gone."""
    work, totals = key_scratch(len(weights), forest.depth), np.empty((2, len(weights)))
    return count_patterns(forest.nodes, forest.codes, span, background, weights, patterns, work, totals)


class _WalkScratch(NamedTuple):
    pool: Any  # lists of background rows: a line for all of them, and then one for each depth
    waiting: Ints  # a stack of (task, node, start and stop of a list)
    is_absent: Any  # (slots,): whether it is in A
    has_parted: Any  # (slots, background rows): whether it is in P
    n_present: Any  # (background rows,): |P|
    # Running sums over the leaves so far, so that a branch's part is the difference between its end and its start.
    gained: Floats  # (outputs of one tree, background rows)
    lost: Floats

    @classmethod
    def of(cls, depth: int, n_others: int, width: int) -> "_WalkScratch":
        pool, waiting = np.arange((depth + 1) * n_others + 1, dtype=np.uint32), np.empty((depth + 1, 4), np.intp)
        flags = np.zeros(depth, np.uint8), np.zeros((depth, n_others), np.uint8), np.zeros(n_others, np.uint32)
        return cls(pool, waiting, *flags, np.empty((width, n_others)), np.empty(width))


@kernel
def _walk(
    nodes: Nodes,
    codes: Codes,
    roots: Ints,
    values: Floats,
    leaf_weights: LeafWeights,
    background: Floats,
    weights: Floats,
    columns: Floats,
    out: Floats,
    work: _WalkScratch,
) -> None:
    """Add some trees' values to `out`, (players, outputs, rows), for one tree and row at a time.

    One pass down the tree carries the background rows that can reach the node in some mix with the row. At a split,
    some of them part from the row. With the player present, all go on the row's way. With it absent, those few go their
    own. At a leaf, `n_absent` is |A| and `n_present` is each background row's |P|.
    """
    present, absent = leaf_weights
    pool, waiting, is_absent, has_parted, n_present, gained, lost = work
    n_others, n_rows, width, n_absent = len(weights), columns.shape[1], values.shape[1], 0
    for turn in range(len(roots) * n_rows):
        root, row = roots[turn // n_rows], turn % n_rows
        for k in range(width):
            lost[k] = 0
            for other in range(n_others):
                gained[k, other] = 0
        task, i, start, stop, top = _VISIT, root, 0, n_others, 0
        while True:
            node = nodes[i]
            if node.right >= 0 and task != _CLOSE:
                own = goes_right(node, codes, columns[node.column, row])
                near = node.right if own else i + 1
                far, sign = i + 1 + node.right - near, 1 if task == _TURN else -1
                first, last = start, stop
                if task == _VISIT:
                    first = last = (node.depth + 1) * n_others
                    if node.player >= 0:
                        last = _select(node, codes, background, not own, has_parted, pool, start, stop, first)
                    if last == first:
                        i = near
                        continue
                    if is_absent[node.slot]:
                        end = _select(node, codes, background, own, has_parted, pool, start, stop, last)
                        if end > last:
                            top = _push(waiting, top, _VISIT, near, last, end)
                        i, start, stop = far, first, last
                        continue
                for k in range(width):
                    total = -lost[k] if task == _TURN else 0.0
                    for m in range(first, last):
                        total += gained[k, pool[np.uintp(m)]]
                    out[node.player, node.output + k, row] += sign * total
                for m in range(first, last):
                    other = pool[np.uintp(m)]
                    has_parted[np.uintp(node.slot), other] = task == _VISIT
                    n_present[other] -= sign
                top = _push(waiting, top, task + 1, i, first, last)
                if task == _TURN:
                    is_absent[node.slot], n_absent = 1, n_absent + 1
                task, i = _VISIT, far if task == _TURN else near
                continue

            if task == _CLOSE:
                is_absent[node.slot], n_absent = 0, n_absent - 1
                for k in range(width):
                    out[node.player, node.output + k, row] += lost[k]
            else:
                for k in range(width):
                    value, loss = values[i, k], 0.0
                    for m in range(start, stop if value else start):
                        other = pool[np.uintp(m)]
                        gained[k, other] += value * weights[other] * present[np.uintp(n_absent), n_present[other]]
                        loss += weights[other] * absent[np.uintp(n_absent), n_present[other]]
                    lost[k] -= value * loss
            if top == 0:
                break
            top -= 1
            task, i, start, stop = waiting[top, 0], waiting[top, 1], waiting[top, 2], waiting[top, 3]


@subroutine
def _select(
    node: Any, codes: Codes, background: Floats, side: bool, has_parted: Any, pool: Any, start: int, stop: int, end: int
) -> int:
    """List from `end` on those that go to this side and have not yet parted on the player. Returns the new end."""
    column, parted = background[node.column], has_parted[node.slot]
    for m in range(start, stop):
        other = pool[np.uintp(m)]
        pool[np.uintp(end)] = other
        end += (goes_right(node, codes, column[other]) == side) & (parted[other] == 0)
    return end


@subroutine
def _push(waiting: Ints, count: int, task: int, node: int, start: int, stop: int) -> int:
    waiting[count, 0], waiting[count, 1], waiting[count, 2], waiting[count, 3] = task, node, start, stop
    return count + 1


def walking_time(forest: Forest, n_others: int) -> float:
    """Rough nanoseconds for one row: so many for each pair at a node, and so many for each node that any reaches."""
    step = 1 + 2 * (len(forest.nodes) >> 16)  # A sample of a large forest's nodes will do.
    n_pairs = n_others * forest.nodes["chance"][::step]
    return step * float((5 * n_pairs + 50 * n_pairs / (1 + n_pairs)).sum())
