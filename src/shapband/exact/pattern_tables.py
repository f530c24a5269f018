"""Pattern tables: what of them is worked out beforehand, what is kept, and what they cost. `patterns` has the loops.

Times are in rough nanoseconds of one core. They only choose between routes that give the same values.
"""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from shapband.core.index import Index
from shapband.exact.forest import (
    Forest,
    TreeTask,
    task_edges,
)
from shapband.exact.patterns import (
    MOST_SPLITS,
    Patterns,
    Span,
    bundle,
    credit_scratch,
    key_scratch,
    leaf_weights,
    look_up,
    record_length,
)
from shapband.support.arrays import Floats
from shapband.support.threads import in_threads

MOST_KEPT = 1 << 24
"""Background patterns, of about 18 bytes each, that are kept from call to call. Others are counted again."""
MOST_IN_SPAN = 1 << 21
WORTH_PREPARING = 5e8
"""Work that takes longer is put off until some rows need it."""


class PatternCounts:
    """The background's patterns at every leaf.

    `count` fills a span's patterns, with at most `n_others` to a leaf, and returns the length of their records.
    """

    def __init__(self, forest: Forest, n_others: int, count: Callable[[Span, Patterns], int]) -> None:
        self._forest, self._n_others, self._count = forest, n_others, count
        self._kept: dict[Span, Patterns] = {}
        self._n_kept = 0
        self._counting = self._n_patterns(1) * (100 + n_others) + 10 * self._n_patterns(n_others)

    def count_ahead(self, rival: float) -> None:
        """Count the patterns now, if that is cheap and one row would then take less than the `rival` time."""
        if self._counting < WORTH_PREPARING and self.time(1) - self._counting < rival:
            list(in_threads(self.patterns, self.spans))
            self._counting = 0

    def time(self, n_rows: int) -> float:
        """For all but the work that is done row by row, which is small beside that of any other route."""
        n_leaves = self._n_patterns(1)
        crediting = 40 + 0.08 * self._n_patterns(self._n_others) / n_leaves
        return self._counting + 250 * n_leaves + crediting * self._n_patterns(n_rows)

    def _n_patterns(self, n_rows: int) -> float:
        """The most that so many rows can have, over all leaves."""
        return float(self._forest.leaves_by_slots @ np.minimum(2.0 ** np.arange(self._forest.n_slots + 1), n_rows))

    @cached_property
    def spans(self) -> list[Span]:
        """Put off, since a few rows of a large forest never come this way."""
        nodes, roots = self._forest.nodes, self._forest.roots
        bundle(nodes, np.empty(MOST_SPLITS + 1, np.intp))
        tops, is_leaf = np.flatnonzero(nodes["n_bits"] >= 0), nodes["right"] < 0
        most = np.minimum(1 << nodes["n_slots"].astype(np.intp), self._n_others) * is_leaf
        most, n_leaves = np.add.reduceat(most, tops), np.add.reduceat(is_leaf, tops, dtype=np.intp)
        return [
            Span(
                int(roots[np.searchsorted(roots, tops[first], "right") - 1]),
                int(tops[first]),
                int(tops[last - 1]) + 1,
                int(n_leaves[first:last].sum()),
                int(most[first:last].sum()),
            )
            for first, last in pairwise(task_edges(most, MOST_IN_SPAN))
        ]

    def patterns(self, span: Span) -> Patterns:
        if span in self._kept:
            return self._kept[span]
        forest = self._forest
        records = np.empty(record_length(span.most_patterns, forest.n_slots) + span.n_leaves * forest.n_slots, np.intp)
        shares, counts = np.empty(span.most_patterns), np.empty(span.n_leaves, np.intp)
        patterns = Patterns(records, shares, counts)
        length = self._count(span, patterns)
        if self._n_kept + (total := int(counts.sum())) <= MOST_KEPT:
            records.resize(length, refcheck=False)
            shares.resize(total, refcheck=False)
            self._n_kept += total
            self._kept[span] = patterns
        return patterns


class PatternTables(PatternCounts):
    """The players' values, from those patterns."""

    def __init__(self, forest: Forest, index: Index, n_others: int, count: Callable[[Span, Patterns], int]) -> None:
        super().__init__(forest, n_others, count)
        self._leaf_weights = leaf_weights(index, forest.n_slots)

    def tasks(self) -> list[TreeTask]:
        return [partial(self._look_up, span) for span in self.spans]

    def _look_up(self, span: Span, columns: Floats, out: Floats) -> None:
        forest, patterns, n_rows = self._forest, self.patterns(span), columns.shape[1]
        work = key_scratch(n_rows, forest.depth)
        credit_work = credit_scratch(n_rows, forest.depth, forest.values.shape[1], patterns.counts)
        trees = forest.nodes, forest.codes, span, forest.values
        look_up(*trees, self._leaf_weights, patterns, columns, out, work, credit_work)
