"""A sum of trees, prepared for explaining: interventional TreeSHAP with a background, and path-dependent without."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from shapband.adapters.structure import Ensemble, NotUnderstood
from shapband.core.estimand import PairTerms
from shapband.core.index import Index
from shapband.exact.descent import find_witnesses, sum_leaves, weigh_leaves
from shapband.exact.forest import FEW_NANOSECONDS, Forest, TreeTask
from shapband.exact.full_tables import FullTables, building_time
from shapband.exact.interventional import InterventionalTreeShap
from shapband.exact.pair_lines import places_among
from shapband.exact.path_dependent import PathDependentTreeShap, cover_reach
from shapband.support.arrays import Floats, Ints
from shapband.support.threads import in_threads

if TYPE_CHECKING:
    from shapband.exact.tree_pairs import TreePairs
    from shapband.exact.tree_walks import TreeWalks

BLOCK_CELLS = 1 << 21
"""Rows are taken in blocks, so that no working array has many more numbers than this."""
WORTH_TABULATING, _STEADY_TABULATING, _MOST_TABULATING = 3e6, 3e7, 1e9
"""Full tables that take fewer nanoseconds are always made, so that a row has the same digits in any batch.
The first is for a single call with a background, the last for an explainer, and the second for all else."""
_QUICK_VALUES = 50_000
"""Tables for so many numbers at the nodes take about ten microseconds a row."""
_TELLING_GAP = 4
"""In tolerances. The check allows one, and up to two more for an output's own rounding. The library errs by one."""


class TreeShap:
    """The values of a forest's `players`, by whichever route is quickest for the rows at hand.

    `shape` is that of a row's values, (all players, outputs). Each route is prepared when some rows first need it.
    """

    def __init__(
        self,
        forest: Forest,
        players: Ints,
        shape: tuple[int, int],
        index: Index,
        background: Floats | None,
        weights: Floats,
    ) -> None:
        self._forest, self._players, self._shape = forest, players, shape
        self._index, self._background, self._weights = index, background, weights
        self._building = building_time(forest, len(weights))
        self._always_tabulates = self._building < WORTH_TABULATING + _STEADY_TABULATING * (background is None)
        self.is_quick = self._building < _MOST_TABULATING and forest.values.size < _QUICK_VALUES

    @cached_property
    def _full_tables(self) -> FullTables:
        return FullTables(self._forest, self._shape[1], self._index, self._background, self._weights)

    @cached_property
    def _at_any_depth(self) -> InterventionalTreeShap | PathDependentTreeShap:
        if self._background is None:
            return PathDependentTreeShap(self._forest, self._index)
        return InterventionalTreeShap(self._forest, self._index, _columns(self._background), self._weights)

    def prepare_for_many(self, most: float = _MOST_TABULATING) -> None:
        """Do now what pays only over many calls."""
        self._always_tabulates = self._building < most and self._full_tables.are_kept
        if not self._always_tabulates:
            self._at_any_depth.count_ahead()

    def values(self, encoded: Floats) -> Floats:
        n_rows = len(encoded)
        values = np.zeros((n_rows, *self._shape))
        tabulating = self._building + n_rows * self._forest.values.size / 4
        if self._always_tabulates or tabulating < self._at_any_depth.time(n_rows):
            self._full_tables.add_values(encoded, values, self._players)
            self._always_tabulates |= self._full_tables.are_kept
            return values
        block = max(1, BLOCK_CELLS // (max(len(self._players), self._forest.depth, 1) * self._shape[1]))
        for start in range(0, n_rows, block):
            columns = _columns(encoded[start : start + block])
            tasks = self._at_any_depth.tasks(columns.shape[1])
            parts = in_threads(partial(self._run, columns), tasks, self._at_any_depth.time(n_rows) > FEW_NANOSECONDS)
            total = next(parts)
            for part in parts:
                total += part
            values[start : start + block, self._players] = total.transpose(2, 0, 1)
        return values

    def _run(self, columns: Floats, task: TreeTask) -> Floats:
        out = np.zeros((len(self._players), self._shape[1], columns.shape[1]))
        task(columns, out)
        return out


class TreeValues:
    """`owners` gives the player of each of `features`, which are all that the trees split on."""

    starts: Floats

    def __init__(
        self,
        model: Ensemble,
        features: Ints,
        owners: Ints,
        n_players: int,
        index: Index,
        background: Floats | None,
        weights: Floats,
    ) -> None:
        self._offset, self._rounding, self._shape = model.offset, model.rounding, (n_players, len(model.offset))
        self._index, self._background, self._weights = index, background, weights
        self._players = np.unique(owners[owners >= 0])
        self._forest = forest = Forest.of(
            model.trees, features, np.where(owners < 0, -1, np.searchsorted(self._players, owners))
        )
        self.tree_shap = TreeShap(forest, self._players, self._shape, index, background, weights)

        # A base value sums the leaves that a row's fixed columns leave open, each by the chance of reaching it.
        any_fixed = (owners < 0).any()
        if background is None:
            if ((model.trees.left >= 0) & ~(model.trees.cover > 0))[model.trees.roots].any():
                raise NotUnderstood("its trees do not record how much of the training data took each branch")
            reach = np.empty(len(forest.nodes))
            cover_reach(forest.nodes, reach)
            self._expected = forest.values * reach[:, None]
            base = self._offset + self._by_output(np.add.reduceat(self._expected, forest.roots[:-1]))
        else:
            self.starts = self.predict(background)
            base = weights @ self.starts
            if any_fixed:
                reach = weigh_leaves(forest, background, weights, forest.nodes["player"] >= 0)
                self._expected = forest.values * reach[:, None]
        self._base = None if any_fixed else base

    def against(self, scenarios: Ints) -> TreeShap:
        """For `values` against these rows of the background alone."""
        assert self._background is not None
        weights = self._weights[scenarios] / self._weights[scenarios].sum()
        part = TreeShap(self._forest, self._players, self._shape, self._index, self._background[scenarios], weights)
        part.prepare_for_many(_STEADY_TABULATING)
        return part

    def walker(self, places: Ints) -> "TreeWalks":
        from shapband.exact.tree_walks import TreeWalks

        assert self._background is not None
        return TreeWalks(self._forest, places[np.append(self._players, -1)], len(self._offset), self._background)

    def interactions(self, pairs: PairTerms) -> "TreePairs":
        from shapband.exact.tree_pairs import TreePairs

        members = places_among(self._players, pairs.members)
        background = None if self._background is None else _columns(self._background)
        return TreePairs(self._forest, len(self._offset), pairs.index, members, background, self._weights)

    def predict(self, encoded: Floats) -> Floats:
        return sum_leaves(self._forest, len(self._offset), encoded, self._forest.values) + self._offset

    def has_few_witnesses(self, n_rows: int) -> bool:
        """Whether `witnesses` would stand for so many rows, and be fewer. Each split has about two."""
        return 2 * n_rows > len(self._forest.nodes) and self._has_telling_leaves

    def witnesses(self, encoded: Floats, cells: Floats, columns: Ints) -> Ints:
        return find_witnesses(self._forest, encoded, cells, columns)

    @cached_property
    def _has_telling_leaves(self) -> bool:
        """Whether every split is numeric, and a row that reaches the wrong leaf gets a sum that is plainly wrong."""
        forest, leaves = self._forest, np.flatnonzero(self._forest.nodes["right"] < 0)
        trees, values = np.searchsorted(forest.roots, leaves, "right"), forest.values[leaves, 0]
        order = np.lexsort((values, trees))
        gaps = np.diff(values[order])[np.diff(trees[order]) == 0]
        return bool((forest.nodes["n_codes"] < 0).all() and (gaps > _TELLING_GAP * self._tolerance.max()).all())

    def tolerance(self, encoded: Floats) -> Floats:
        return self._tolerance

    @cached_property
    def _tolerance(self) -> Floats:
        """Each tree adds a rounding error of the size of the largest possible sum. These add like a random walk."""
        forest, roots = self._forest, self._forest.roots[:-1]
        spread = self._by_output(np.maximum.reduceat(np.abs(forest.values), roots))
        step = 8 * max(self._rounding, 1e-12) * (spread + np.abs(self._offset))
        # Beside a huge offset, single precision swallows whole leaves. The model is then not the sum of its trees.
        return np.minimum(step * np.sqrt(len(roots) + 1), step + spread / 100)

    def explain(self, encoded: Floats) -> tuple[Floats, Floats, Floats]:
        values = self.tree_shap.values(encoded)
        base = self._bases(encoded) if self._base is None else np.tile(self._base, (len(encoded), 1))
        # Shapley values add up to the prediction, which saves a pass and lets the caller's check test them too.
        is_efficient = self._index.name == "shapley"
        return values, base, base + np.einsum("rpo->ro", values) if is_efficient else self.predict(encoded)

    def _bases(self, encoded: Floats) -> Floats:
        is_fixed = self._forest.nodes["player"] < 0
        return sum_leaves(self._forest, len(self._offset), encoded, self._expected, is_fixed) + self._offset

    def _by_output(self, by_tree: Floats) -> Floats:
        """Sums of (trees, outputs of one tree)."""
        outputs = self._forest.nodes["output"][self._forest.roots[:-1], None] + np.arange(by_tree.shape[1])
        return np.bincount(outputs.ravel(), by_tree.ravel(), len(self._offset)).astype(float)


def _columns(encoded: Floats) -> Floats:
    return np.require(encoded.T, requirements=["C", "W"])
