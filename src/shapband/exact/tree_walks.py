"""A sum of trees at every step of a walk, from one descent of each tree.

A walk starts at a background row z, and the players take the values of the row x one after another. Say that player j
does so at step joins[j]. A mix then reaches a node at the steps s with

    low <= s < high,   low  = the latest   joins[j] among the conditions above the node that z fails,
                       high = the earliest joins[j] among those that x fails.

So a leaf adds its value at step `low` and takes it away at step `high`, and a running sum gives every step. 64 walks
descend together, one in each lane of a vector. A single coalition is a walk of one step.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.exact.forest import Codes, Forest, Nodes, goes_right, inlined, kernel
from shapband.exact.vectors import CODE_LANES, as_bits, count_bits, greater, load, lowest_bit, splat, store, where
from shapband.support.arrays import Floats, Ints, Masks, Steps, aligned_empty

Bins = NDArray[Any]
"""Of 8 bits where all bins and steps fit, which halves the work on a split, and otherwise of 16."""

MOST_THRESHOLDS = 2**16 - 1
"""In one binned column."""
_LANES = np.uint32(CODE_LANES)
_FEW_LEAVES = 8
"""A subtree with no more is quicker to descend in vain than to skip."""
_TREE = np.dtype([(name, "i4") for name in ("first_split", "end_split", "first_leaf", "slot", "output")])
_SPLIT = np.dtype(
    [
        ("column", "i4"),  # of the binned rows
        ("bin", "u2"),  # a row goes right if its own is higher
        ("player", "u2"),  # a column of `joins`
        ("slot", "i4"),
        ("left_slot", "i4"),
        ("right_slot", "i4"),
        ("first_leaf", "i4"),  # of its subtree, counted within the tree
        ("n_leaves", "i4"),
        ("is_small", "i4"),
    ]
)


class _Binning(NamedTuple):
    """How encoded rows become binned columns, in which every split sends a row right if its bin exceeds a number.

    The numeric splits that share a feature and a side for missing values share a column, whose bin is the number of
    their thresholds below the value. Each distinct categorical split has a column of zeros and ones.
    """

    nodes: Nodes  # (columns,): one of each column's splits
    thresholds: Floats  # sorted within each column
    edges: Ints  # (columns + 1,): where each column's thresholds start
    codes: Codes


class _Layout(NamedTuple):
    """A slot holds one node's ranges. A tree's leaves take the first slots, in order. Two more serve each depth."""

    trees: NDArray[Any]  # of _TREE
    splits: NDArray[Any]  # of _SPLIT, in preorder
    values: Floats  # (outputs of one tree, leaves)


class _Scratch(NamedTuple):
    """The state of 64 walks."""

    own: Bins  # (columns, lanes)
    others: Bins  # (columns, lanes)
    joins: Bins  # (players + 1, lanes)
    start: Bins  # (2, lanes): `low` and `high` at a root, both 0 in a lane without a walk
    low: Bins  # (slots, lanes)
    high: Bins  # (slots, lanes)
    flat_low: Bins  # the same memory
    flat_high: Bins
    lanes: NDArray[np.int64]  # (slots,): a bit for each walk that reaches a leaf
    visits: NDArray[np.uint32]

    @classmethod
    def of(cls, n_columns: int, n_players: int, n_steps: int, n_slots: int, dtype: type) -> "_Scratch":
        sizes = n_columns, n_columns, n_players, 2, n_slots, n_slots
        memory = aligned_empty((sum(sizes), CODE_LANES), dtype)
        *walks, low, high = (memory[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0)))
        visits = np.empty(CODE_LANES * (min(n_steps, n_slots) + 1), np.uint32)
        return cls._make([*walks, low, high, low.ravel(), high.ravel(), np.empty(n_slots, np.int64), visits])


class TreeWalks:
    """`places` maps each of the forest's players, and last the fixed columns, to a column of `joins`."""

    def __init__(self, forest: Forest, places: Ints, n_outputs: int, background: Floats) -> None:
        nodes, roots, sizes = forest.nodes, forest.roots, np.diff(forest.roots)
        is_leaf, numbers = nodes["right"] < 0, np.arange(len(nodes))
        leaves_before = np.append(0, is_leaf.cumsum())
        first_leaf = leaves_before[:-1] - leaves_before[roots[:-1]].repeat(sizes)
        is_right = nodes["parent"] + 1 != numbers
        slots = np.where(is_leaf, first_leaf, sizes.max() // 2 + 1 + 2 * nodes["depth"] + is_right)
        self._n_slots = int(slots.max()) + 1

        splits = np.zeros(len(nodes), _SPLIT)
        splits["slot"], splits["left_slot"], splits["right_slot"] = slots, np.roll(slots, -1), slots[nodes["right"]]
        splits["first_leaf"], splits["n_leaves"] = first_leaf, (nodes["end"] - numbers + 1) // 2
        splits["is_small"], splits["player"] = splits["n_leaves"] <= _FEW_LEAVES, places[nodes["player"]]
        self._binning = _bin_splits(forest, splits)
        trees, splits_before = np.zeros(len(sizes), _TREE), roots - leaves_before[roots]
        trees["first_split"], trees["end_split"] = splits_before[:-1], splits_before[1:]
        trees["first_leaf"], trees["slot"] = leaves_before[roots[:-1]], slots[roots[:-1]]
        trees["output"] = nodes["output"][roots[:-1]]
        self._layout = _Layout(trees, splits[~is_leaf], np.ascontiguousarray(forest.values[is_leaf].T))

        self._dtype = np.uint8 if max(splits["bin"].max(), places[-1] + 1) < 255 else np.uint16
        self._places = places[self._binning.nodes["player"]]
        self.jumps = np.zeros((n_outputs, places[-1] + 1))
        _note_jumps(forest, splits, self.jumps)
        self._background = self.prepare(background)
        self._lowest, self._highest = self._background.min(axis=0), self._background.max(axis=0)

    def prepare(self, encoded: Floats) -> Bins:
        bins = np.empty((len(encoded), len(self._places)), self._dtype)
        _bin_rows(self._binning, np.require(encoded, requirements=["C", "W"]), bins)
        return bins

    def mark_movers(self, own: Bins, can_move: Masks) -> None:
        rows, columns = np.nonzero((own != self._lowest) | (own != self._highest))
        can_move[rows, self._places[columns]] = True

    def add_changes(self, own: Bins, rows: Ints, scenarios: Ints, joins: Steps, changes: Floats) -> None:
        work = _Scratch.of(own.shape[1], joins.shape[1], changes.shape[2], self._n_slots, self._dtype)
        _add_changes(self._layout, own, self._background, rows, scenarios, joins, changes, work)


def _bin_splits(forest: Forest, splits: NDArray[Any]) -> _Binning:
    """Also fills in the `column` and `bin` of `splits`."""
    nodes = forest.nodes
    numeric = np.flatnonzero((nodes["right"] >= 0) & (nodes["n_codes"] < 0))
    keys, thresholds = 2 * nodes["column"][numeric] + nodes["missing_right"][numeric], nodes["threshold"][numeric]
    order = np.lexsort((thresholds, keys))
    numeric, keys, thresholds = numeric[order], keys[order], thresholds[order]
    starts_key = np.diff(keys, prepend=-1) != 0
    is_new = starts_key | (thresholds != np.roll(thresholds, 1))
    number = is_new.cumsum() - 1
    bins = (number - np.maximum.accumulate(number * starts_key)) % MOST_THRESHOLDS
    starts_column = is_new & (bins == 0)
    splits["column"][numeric], splits["bin"][numeric] = starts_column.cumsum() - 1, bins

    examples = numeric[starts_column].tolist()
    columns: dict[tuple[Any, ...], int] = {}
    categorical = np.flatnonzero(nodes["n_codes"] >= 0)
    fields = nodes[categorical][["column", "codes", "n_codes", "missing_right"]].tolist()
    for at, (feature, start, n_codes, missing_right) in zip(categorical.tolist(), fields, strict=True):
        key = feature, missing_right, forest.codes[start : start + n_codes // 8].tobytes()
        if key not in columns:
            columns[key] = len(examples)
            examples.append(at)
        splits["column"][at] = columns[key]
    edges = np.append(number[starts_column], np.full(len(columns) + 1, is_new.sum()))
    return _Binning(nodes[examples], thresholds[is_new], edges, forest.codes)


def _note_jumps(forest: Forest, splits: NDArray[Any], jumps: Floats) -> None:
    """Fill `jumps`, (outputs, players + 1), with the most that the sum moves at any one of a player's thresholds.

    A split moves it by the gap between its children's means. A tree counts once for a threshold, by its largest gap.
    """
    nodes, means = forest.nodes, forest.values.copy()
    at = np.flatnonzero(nodes["right"] >= 0)
    depths = nodes["depth"][at]
    for depth in reversed(range(forest.depth)):
        parents = at[depths == depth]
        sides = parents + 1, nodes["right"][parents]
        means[parents] = sum(nodes["share"][side, None] * means[side] for side in sides)
    keys = (splits["column"][at].astype(np.int64) << 16) + splits["bin"][at]
    _, firsts, thresholds = np.unique(keys, return_index=True, return_inverse=True)
    trees = np.searchsorted(forest.roots, at, "right")
    _, examples, pairs = np.unique(trees * len(firsts) + thresholds, return_index=True, return_inverse=True)
    totals = np.zeros((len(jumps), len(firsts)))
    for k, mean in enumerate(means.T):
        gaps = np.zeros(len(examples))
        np.maximum.at(gaps, pairs, np.abs(mean[at + 1] - mean[nodes["right"][at]]))
        np.add.at(totals, (nodes["output"][at[examples]] + k, thresholds[examples]), gaps)
    np.maximum.at(jumps.T, splits["player"][at[firsts]], totals.T)


@kernel
def _bin_rows(binning: _Binning, encoded: Floats, bins: Bins) -> None:
    for column in range(len(binning.nodes)):
        node, first, stop = binning.nodes[column], binning.edges[column], binning.edges[column + 1]
        for row in range(len(encoded)):
            value, low, high = encoded[row, node.column], first, stop
            if node.n_codes >= 0:
                bins[row, column] = goes_right(node, binning.codes, value)
            elif value != value:
                bins[row, column] = (stop - first) * node.missing_right
            else:
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if value > binning.thresholds[middle] else (low, middle)
                bins[row, column] = low - first


@kernel
def _add_changes(
    layout: _Layout, own: Bins, others: Bins, rows: Ints, scenarios: Ints, joins: Steps, changes: Floats, work: _Scratch
) -> None:
    """Add to `changes`, (outputs, walks, steps + 1), how much each step moves the sum. Step 0 gives the sum itself."""
    for first in range(0, len(rows), CODE_LANES):
        for lane in range(CODE_LANES):
            walk = min(first + lane, len(rows) - 1)
            x, z = own[rows[walk]], others[scenarios[walk]]
            for column in range(len(x)):
                work.own[column, lane] = x[column]
                work.others[column, lane] = z[column]
            for player in range(joins.shape[1]):
                work.joins[player, lane] = joins[walk, player]
            work.start[0, lane] = 0
            work.start[1, lane] = changes.shape[2] - 1 if walk == first + lane else 0
        for t in range(len(layout.trees)):
            tree = layout.trees[t]
            n_visits = _descend(layout.splits, tree, work)
            for k in range(layout.values.shape[0]):
                target, values = changes[tree.output + k, first:], layout.values[k, tree.first_leaf :]
                for at in range(n_visits):
                    visit = work.visits[np.uintp(at)]
                    value, lane = values[visit // _LANES], visit % _LANES
                    target[lane, work.flat_low[visit]] += value
                    target[lane, work.flat_high[visit]] -= value


@inlined
def _descend(splits: NDArray[Any], tree: Any, work: _Scratch) -> int:
    """Find the range of each leaf, list the walks that reach it in `work.visits`, and return their number.

    Splits are taken in preorder, and each knows its children's slots. So the processor has nothing to guess, except
    where a large subtree is skipped because no walk reaches it.
    """
    store(work.low, tree.slot, load(work.start, 0))
    store(work.high, tree.slot, load(work.start, 1))
    i, n_listed, n_visits = np.intp(tree.first_split), np.intp(0), np.intp(0)
    while i < tree.end_split:
        split = splits[np.uintp(i)]
        low, high = load(work.low, split.slot), load(work.high, split.slot)
        if not as_bits(greater(high, low)) | split.is_small:
            n_visits = _list_visits(work, n_listed, np.intp(split.first_leaf), n_visits)
            i, n_listed = i + split.n_leaves - 1, split.first_leaf + split.n_leaves
            continue
        threshold, step = splat(work.own.dtype.type(split.bin)), load(work.joins, split.player)
        x_right = greater(load(work.own, split.column), threshold)
        z_right = greater(load(work.others, split.column), threshold)
        later, earlier = where(greater(step, low), step, low), where(greater(high, step), step, high)
        left, right = split.left_slot, split.right_slot
        store(work.low, left, where(z_right, later, low))
        store(work.high, left, where(x_right, earlier, high))
        store(work.low, right, where(z_right, low, later))
        store(work.high, right, where(x_right, high, earlier))
        i += 1
    return _list_visits(work, n_listed, tree.end_split - tree.first_split + 1, n_visits)


@inlined
def _list_visits(work: _Scratch, first: int, stop: int, count: int) -> int:
    """After the `count` visits so far, list leaf * 64 + lane for each walk that reaches these leaves."""
    for leaf in range(first, stop):
        work.lanes[np.uintp(leaf)] = as_bits(greater(load(work.high, leaf), load(work.low, leaf)))
    for leaf in range(first, stop):
        lanes = work.lanes[np.uintp(leaf)]
        place, count = count, count + count_bits(lanes)
        # Eight at a time, with some written in vain, since a branch that is hard to guess costs more.
        while True:
            for _ in range(8):
                work.visits[np.uintp(place)] = leaf * CODE_LANES + lowest_bit(lanes)
                lanes &= lanes - 1
                place += 1
            if not lanes:
                break
    return count
