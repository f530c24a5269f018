"""Tables of the values for every way through a small subtree, which is the quickest route for shallow trees.

The terms are those of `patterns`: a row's pattern A at a leaf has a bit for each slot whose conditions it fails, small
subtrees are taken together as bundles, and a row's key at a bundle is its pattern at the bundle's root, followed by a
bit for each split inside.

Let F(A)[p] be the background's weight on the patterns of p slots that share none with A. One subset-sum transform
(Yates 1937) gives it for every A. The patterns that hold slot i are those in F(A) and not in F(A + i), so

    value of slot i = leaf value * (F(A) . W[|A|] - F(A + i) . W[|A + i| - 1]),   W[a, p] = present[a, p].

This holds for a slot of A too, since present[a, p] - present[a - 1, p] = -absent[a, p]. That identity also defines
W[a, 0].
"""

from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.core.index import Index
from shapband.exact.forest import FEW_NANOSECONDS, Codes, Forest, Nodes, going_right, kernel, padded_columns, task_edges
from shapband.exact.patterns import leaf_weights
from shapband.exact.vectors import (
    FLOAT_LANES,
    TILE,
    WORD,
    add_tile,
    add_where,
    count_bits,
    dot,
    load,
    prefetch,
    splat,
    store,
)
from shapband.support.arrays import Floats, Ints, aligned_empty, aligned_zeros
from shapband.support.threads import in_threads

MOST_SLOTS = 14
"""With one more bit a key still fits 16, and F(A) fits a vector."""
MOST_CELLS = 1 << 25
"""Numbers in the tables that are held at once. Those of a larger forest are made in turn, for each call."""
_MOST_TREE_CELLS = 1 << 24
BLOCK, BLOCK_CELLS = 3000, 1 << 20
"""Limits on the rows that go through the trees together, and on their values. A power of two would crowd the cache."""

_BUNDLE = np.dtype([(name, "i8") for name in ("top", "n_bits", "n_lanes", "first_key", "first_lane", "first_cell")])
"""Its table has a line for each key, with a lane for each bit and output, padded to whole tiles."""
_STEP = np.dtype([(name, "i4") for name in ("node", "bit", "source", "left", "right", "bundle")])
"""A split takes the rows' keys from the line `source` to the lines `left` and `right`. With a `bundle`, and not -1, the
step is no split, and that bundle's keys are complete."""
Records = NDArray[Any]
Keys = NDArray[np.uint16]


class _Bundles:
    """How a forest is cut up. A bundle has at most TILE bits, or else at most one split."""

    def __init__(self, forest: Forest) -> None:
        names = "parent", "right", "end", "depth", "slot", "n_slots"
        parent, right, end, depth, slot, n_slots = (forest.nodes[name].copy() for name in names)
        numbers, is_split = np.arange(len(parent)), right >= 0
        root = forest.roots[:-1].repeat(np.diff(forest.roots))
        if _is_symmetric(forest, root + depth):
            is_inside, top, rank = np.ones(len(parent), bool), root, depth
            is_step = numbers == root + depth
        else:
            n_splits = (end - numbers) // 2
            is_inside = (n_slots + n_splits <= TILE) | (n_splits <= 1)
            top = np.maximum.accumulate(numbers * ((parent < 0) | ~is_inside[parent]))
            splits_before = is_split.cumsum() - is_split
            rank, is_step = splits_before - splits_before[top], is_split | (numbers == end[top] - 1)
        self.bits = np.where(is_inside, n_slots[top] + rank, slot)
        """For each split, the bit of a key that it decides."""

        # Two lines serve each depth. Two more take turns inside a bundle, where line 1 takes what is not needed.
        at, turns = np.flatnonzero(is_step), 2 * forest.depth + 2
        is_inside, rank, line, is_last = is_inside[at], rank[at], 2 * depth[at], ~is_split[at]
        self.steps = steps = np.empty(len(at), _STEP)
        steps["node"], steps["bit"] = at, self.bits[at]
        steps["source"] = np.where(rank > 0, turns + (rank - 1 & 1), line + (right[parent[at]] == at))
        steps["left"] = np.where(is_inside, turns + (rank & 1), line + 2)
        steps["right"] = np.where(is_inside, 1, line + 3)
        steps["bundle"] = np.where(is_last, is_last.cumsum() - 1, -1)

        self.records = bundles = np.empty(is_last.sum(), _BUNDLE)
        bundles["top"], bundles["n_bits"] = top[at[is_last]], self.bits[at[is_last]]
        n_keys, n_lanes = 1 << bundles["n_bits"], -(-bundles["n_bits"] * forest.values.shape[1] // TILE) * TILE
        bundles["n_lanes"] = n_lanes
        for name, sizes in ("first_key", n_keys), ("first_lane", n_lanes), ("first_cell", n_keys * n_lanes):
            bundles[name] = sizes.cumsum() - sizes
        self.n_keys, self.n_lanes, self.n_lines = n_keys.sum(), n_lanes.sum(), turns + 2
        # Where each tree's steps, bundles and cells start, and then where all end.
        self.step_edges = np.searchsorted(at, forest.roots)
        self.edges = np.searchsorted(bundles["top"], forest.roots)
        self.cell_edges = np.append(0, (n_keys * n_lanes).cumsum())[self.edges]


def _is_symmetric(forest: Forest, leftmost: Ints) -> bool:
    """Whether every split is the same as the `leftmost` node of its depth. Each tree is then one bundle."""
    nodes, at = forest.nodes, np.flatnonzero(forest.nodes["right"] >= 0)
    fields = "column", "threshold", "missing_right", "n_codes", "codes", "depth"
    are_alike = all((nodes[name][at] == nodes[name][leftmost[at]]).all() for name in fields)
    return are_alike and forest.depth <= MOST_SLOTS and bool((nodes["right"][leftmost[at]] >= 0).all())


def building_time(forest: Forest, n_others: int) -> float:
    """In rough nanoseconds of one core, or infinite if the largest tree's tables would not fit."""
    if forest.n_slots > MOST_SLOTS:
        return np.inf
    slots, width = np.arange(forest.n_slots + 1), forest.values.shape[1]
    n_keys = forest.leaves_by_slots * np.maximum(2.0 ** (slots + 1), 128)
    if n_keys @ slots * width * np.diff(forest.roots).max() / len(forest.nodes) > _MOST_TREE_CELLS:
        return np.inf
    return float(n_keys @ (3 + slots * (0.3 + 0.6 * width)) + len(forest.nodes) * n_others / 4)


class _Built(NamedTuple):
    """Those of some whole trees."""

    trees: range
    cells: Floats
    lines: Ints  # for each lane of each bundle, its player * outputs + its output, or -1


class FullTables:
    """`background` is encoded, (rows, features). Without one, rows fail each split as the training data did."""

    def __init__(
        self, forest: Forest, n_outputs: int, index: Index, background: Floats | None, weights: Floats
    ) -> None:
        self._forest, self._bundles, self._n_outputs = forest, _Bundles(forest), n_outputs
        self._background, self._weights = background, weights
        present, absent = leaf_weights(index, forest.n_slots)
        present[:, 0] = -absent[:, 0].cumsum()
        # Line a + 1 is W[a]. Line 0 stands for W[-1], which no slot uses.
        self._leaf_weights = np.zeros((len(present) + 1, FLOAT_LANES))
        self._leaf_weights[1:, : len(present)] = present
        edges = np.unique(self._bundles.cell_edges[:-1] // MOST_CELLS, return_index=True)[1].tolist()
        self._runs = [range(*ends) for ends in pairwise([*edges, len(forest.roots) - 1])]
        self.are_kept = len(self._runs) == 1

    @cached_property
    def _kept(self) -> _Built:
        return self._build(self._runs[0])

    def add_values(self, encoded: Floats, values: Floats, players: Ints) -> None:
        """Add to `values[:, players]`. Threads share out the rows, so their number changes no digit."""
        n_lines = len(players) * self._n_outputs
        is_large = len(encoded) * (len(self._bundles.steps) / 2 + 4 * n_lines) > FEW_NANOSECONDS
        most = max(TILE, min(BLOCK, BLOCK_CELLS // (n_lines + 1)))
        n_blocks = 2 * -(-len(encoded) // (2 * most)) if is_large else -(-len(encoded) // most)
        size = -(-len(encoded) // (n_blocks * TILE)) * TILE
        blocks = [(encoded[at : at + size], values[at : at + size]) for at in range(0, len(encoded), size)]
        for run in self._runs:
            tables = self._kept if self.are_kept else self._build(run)
            targets = np.where(tables.lines < 0, n_lines, tables.lines) * size
            list(in_threads(partial(self._look_up, tables, targets, players, size), blocks, is_large))

    def _look_up(self, tables: _Built, targets: Ints, players: Ints, size: int, block: tuple[Floats, Floats]) -> None:
        encoded, values = block
        out, none = aligned_zeros((len(players) * self._n_outputs + 1, size)), np.empty(0)
        self._send(tables.trees, padded_columns(encoded), len(encoded), none, none, tables.cells, targets, out)
        found = out[:-1, : len(encoded)].T.reshape(len(encoded), len(players), self._n_outputs)
        where = slice(None) if len(players) == values.shape[1] else players
        values[:, where] = found if tables.trees.start == 0 else values[:, where] + found

    def _build(self, trees: range) -> _Built:
        bundles, background = self._bundles, self._background
        edges = bundles.cell_edges[trees.start : trees.stop + 1]
        tables = _Built(trees, aligned_empty((edges[-1] - edges[0],)), np.full(bundles.n_lanes, -1))
        counts, blocks = None, []
        if background is not None:
            counts, starts = np.zeros(bundles.n_keys), range(0, len(background), BLOCK)
            blocks = [(padded_columns(background[at : at + BLOCK]), self._weights[at : at + BLOCK]) for at in starts]
        is_large = building_time(self._forest, len(self._weights)) > FEW_NANOSECONDS
        parts = pairwise(task_edges(np.diff(edges) + 1) if is_large else [0, len(trees)])
        list(in_threads(partial(self._fill, tables, blocks, counts), [trees[first:last] for first, last in parts]))
        return tables

    def _fill(self, tables: _Built, blocks: list[tuple[Floats, Floats]], counts: Any, trees: range) -> None:
        forest, bundles = self._forest, self._bundles
        for columns, weights in blocks:
            self._send(trees, columns, len(weights), weights, counts, np.empty(0), tables.lines, np.empty((0, 0)))
        start, stop = bundles.cell_edges[[trees.start, trees.stop]] - bundles.cell_edges[tables.trees.start]
        cells, own = tables.cells[start:stop], bundles.records[bundles.edges[trees.start] : bundles.edges[trees.stop]]
        n_keys = 1 << own["n_bits"].max()
        scratch = np.empty((4, n_keys), np.intp), np.empty((4, n_keys)), aligned_empty((n_keys, FLOAT_LANES))
        given = forest.nodes, forest.values, own, bundles.bits, self._n_outputs, self._leaf_weights, counts
        _fill_tables(*given, cells, tables.lines, *scratch)

    def _send(self, trees: range, columns: Floats, *others: Any) -> None:
        forest, bundles = self._forest, self._bundles
        steps = bundles.steps[bundles.step_edges[trees.start] : bundles.step_edges[trees.stop]]
        keys = aligned_zeros((bundles.n_lines, columns.shape[1]), np.uint16)
        _send_rows(forest.nodes, forest.codes, steps, bundles.records, columns, keys, *others)


@kernel
def _send_rows(
    nodes: Nodes,
    codes: Codes,
    steps: Records,
    bundles: Records,
    columns: Floats,
    keys: Keys,
    n_rows: int,
    weights: Floats,
    counts: Floats,
    cells: Floats,
    targets: Ints,
    out: Floats,
) -> None:
    """Find each row's key at each bundle. Add its weight to that key's count, or with no `weights` its values to `out`.

    `targets` says where each lane's line starts in `out`, (lines, rows). `keys`, of zeros, is scratch.
    """
    cell = 0
    for at in range(len(steps)):
        step = steps[at]
        if step.bundle < 0:
            node, bit = nodes[step.node], 1 << step.bit
            for word in range(keys.shape[1] // WORD):
                right = going_right(node, codes, columns, word, -1)
                add_where(keys, step.source, step.left, word, right, bit)
                add_where(keys, step.source, step.right, word, ~right, bit)
            continue
        bundle, source = bundles[step.bundle], keys[step.source]
        if len(weights):
            first = np.uintp(bundle.first_key)
            for row in range(n_rows):
                counts[first + source[row]] += weights[row]
            continue
        n_lanes = bundle.n_lanes
        following = cell + (n_lanes << bundle.n_bits)
        for lane in range(0, n_lanes, TILE):
            table, its_targets = cells[cell + lane :], targets[bundle.first_lane + lane :]
            for row in range(0, n_rows, TILE):
                # A table is read in no order, so the next one is fetched meanwhile, two cache lines at a time.
                prefetch(cells, following + 2 * row)
                prefetch(cells, following + 2 * row + TILE)
                add_tile(table, n_lanes, source, row, its_targets, out)
        cell = following


@kernel
def _fill_tables(
    nodes: Nodes,
    values: Floats,
    bundles: Records,
    bits: Ints,
    n_outputs: int,
    leaf_weights: Floats,
    counts: Floats | None,
    cells: Floats,
    lines: Ints,
    integers: Ints,
    floats: Floats,
    sums: Floats,
) -> None:
    """Fill each bundle's table in `cells`, leaf by leaf, and note the `lines` of the lanes.

    A key is turned, by `flip`, so that a set bit means a failed condition of the leaf. The last three are scratch.
    """
    masks, slot_bits, patterns = integers[0], integers[1], integers[2]
    meeting, shares, first_terms, second_terms = floats[0], floats[1], floats[2], floats[3]
    width = values.shape[1]
    for at in range(len(bundles)):
        bundle = bundles[at]
        top, n_bits, n_lanes, first_key = bundle.top, bundle.n_bits, bundle.n_lanes, bundle.first_key
        first_cell = bundle.first_cell - bundles[0].first_cell
        for cell in range(n_lanes << n_bits):
            cells[np.uintp(first_cell + cell)] = 0
        for leaf in range(top, nodes[top].end):
            if nodes[leaf].right >= 0:
                continue
            for bit in range(n_bits):
                masks[bit], meeting[bit] = 0, 1
            child, flip, fixed, n_slots = leaf, 0, 0, nodes[leaf].n_slots
            while nodes[child].parent >= 0:
                i = nodes[child].parent
                split, bit = nodes[i], bits[i]
                masks[bit], slot_bits[split.slot] = 1 << split.slot, bit
                flip |= ((i >= top) & (child == split.right)) << bit
                fixed |= (split.player < 0) << split.slot
                meeting[bit] *= nodes[child].share
                for k in range(width if split.player >= 0 else 0):
                    lines[bundle.first_lane + bit * width + k] = split.player * n_outputs + split.output + k
                child = i

            patterns[0], shares[0] = 0, 1
            for bit in range(n_bits):
                half, mask = np.uintp(1 << bit), masks[bit]
                for key in range(half):
                    patterns[half + key] = patterns[key] | mask
                    if counts is None:
                        shares[half + key] = shares[key] * (1 - meeting[bit])
                        shares[key] *= meeting[bit]

            # sums[S] is F of the slots that are not in S. The background never fails a fixed slot.
            every = (1 << n_slots) - 1
            for pattern in range(every + 1):
                store(sums, pattern, splat(0.0))
            for key in range(1 << n_bits):
                pattern = patterns[key] & ~fixed
                share = shares[key] if counts is None else counts[np.uintp(first_key + (key ^ flip))]
                sums[np.uintp(pattern), np.uintp(count_bits(pattern))] += share
            for slot in range(n_slots):
                mask = pattern = 1 << slot
                while pattern <= every:
                    store(sums, pattern, load(sums, pattern) + load(sums, pattern ^ mask))
                    pattern = pattern + 1 | mask
            for pattern in range(every + 1):
                reaching, n_absent = splat(0.0) if pattern & fixed else load(sums, every ^ pattern), count_bits(pattern)
                first_terms[pattern] = dot(reaching, load(leaf_weights, n_absent + 1))
                second_terms[pattern] = dot(reaching, load(leaf_weights, n_absent))

            for lane in range(n_slots * width):
                slot, k = lane // width, lane % width
                cell = first_cell + slot_bits[slot] * width + k
                value, mask = values[leaf, k], 1 << slot
                for key in range(1 << n_bits if value else 0):
                    pattern = patterns[key]
                    gain = first_terms[np.uintp(pattern)] - second_terms[np.uintp(pattern | mask)]
                    cells[np.uintp(cell + (key ^ flip) * n_lanes)] += value * gain
