"""The interactions of pairs in a sum of trees, against a background.

As in `interventional`, a mix of a row and a background row reaches a leaf if and only if the p players of P are present
and the a players of A are absent. Let every other player be present with chance t. The mean second difference of a pair
is then the leaf's value times

    t^(p - 2) (1 - t)^a              if both are in P,
    -t^(p - 1) (1 - t)^(a - 1)       if one is in P and the other in A,
    t^p (1 - t)^(a - 2)              if both are in A,

and 0 otherwise. Each pair index is the mean of that over its own distribution of t. The same two routes give the sum
over the leaves and the background as for values: pattern tables, and a walk that needs nothing prepared.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from shapband.core.estimand import PairIndex
from shapband.exact.forest import Codes, Forest, Nodes, TreeTask, goes_right, kernel, subroutine
from shapband.exact.interventional import WORTH_WALKING, count_background, walking_time
from shapband.exact.pair_lines import PairLines, line_of
from shapband.exact.pattern_tables import PatternCounts
from shapband.exact.patterns import (
    LANES,
    MOST_SLOTS,
    MOST_SPLITS,
    KeyScratch,
    Patterns,
    Span,
    distinct,
    fixed_slot,
    key_scratch,
    list_able,
    next_bundle,
    next_leaf,
    record_length,
)
from shapband.exact.vectors import TILE, add_tile, count_bits
from shapband.support.arrays import Floats, Ints, aligned_empty
from shapband.support.compiling import compiled

BOTH_ABSENT, ONE_PRESENT, BOTH_PRESENT = range(3)
"""A pair's kind at a leaf is the number of its players that are in P."""
_WALK_RATIO = 0.5
"""The routes' times are estimated for values. On deep forests, pairs slow the walk about half as much as the tables."""


def leaf_pair_weights(index: PairIndex, n_slots: int) -> Floats:
    """[a, kind, p]: a pair's index at a leaf worth 1. Entries for a kind that cannot occur are never read."""
    t, masses = index.quadrature(n_slots)
    powers = np.arange(n_slots + 1)[:, None]
    moments = (1 - t) ** powers * masses @ (t**powers).T  # [v, u]: the mean of (1 - t)^v t^u
    kinds = [(-1) ** kind * np.roll(moments, (2 - kind, kind), (0, 1)) for kind in range(3)]
    return np.stack(kinds, axis=1)


class InterventionalPairs:
    """`background` is encoded, (features, rows)."""

    def __init__(self, forest: Forest, index: PairIndex, lines: PairLines, background: Floats, weights: Floats) -> None:
        self._forest, self._lines, self._background, self._weights = forest, lines, background, weights
        self._leaf_weights = leaf_pair_weights(index, forest.n_slots)
        self._walking = _WALK_RATIO * walking_time(forest, len(weights))
        self._tables = None
        if forest.n_slots <= MOST_SLOTS:
            self._tables = PatternCounts(forest, len(weights), partial(count_background, forest, background, weights))
            self._tables.count_ahead(self._walking + WORTH_WALKING)

    def task(self, n_rows: int) -> TreeTask:
        if self._tables and self._tables.time(n_rows) < n_rows * self._walking + WORTH_WALKING:
            return partial(self._look_up, self._tables)
        return self._walk

    def _look_up(self, tables: PatternCounts, columns: Floats, out: Floats) -> None:
        forest, n_rows, n_lines = self._forest, columns.shape[1], len(self._lines.partners)
        trees, work = (forest.nodes, forest.codes, forest.values), key_scratch(out.shape[2], forest.depth)
        work.key_of[n_rows:] = 0  # for the padding
        for span in tables.spans:
            patterns = tables.patterns(span)
            pair_work = _pair_scratch(forest, n_rows, n_lines, patterns.counts.max(initial=0))
            _look_up(*trees, span, self._leaf_weights, patterns, self._lines, columns, out, work, pair_work)

    def _walk(self, columns: Floats, out: Floats) -> None:
        forest, others = self._forest, (np.ascontiguousarray(self._background.T), self._weights)
        trees = forest.nodes, forest.codes, forest.values, forest.roots, forest.depth
        _walk(*trees, self._leaf_weights, self._lines, *others, columns, out)


# Pattern tables


class PairScratch(NamedTuple):
    """What `_look_up` works in, beyond a `KeyScratch`."""

    masks: Ints  # for each of a leaf's pairs that is asked for, a pattern with the bits of its two slots
    entries: Ints  # and its place in `met`
    met: Ints  # the lines of a bundle's pairs
    entry_of: Ints  # (lines,): each line's place in `met`, or -1
    gains: Floats  # (a leaf's pairs, patterns), flattened: one leaf's interactions
    by_key: Floats  # (tiles, keys, TILE), flattened: one bundle's, with a lane of a tile for each line and output
    targets: Ints  # for each lane, where its line and output start in the flattened result
    able: Ints  # the background's patterns that can reach the leaf with one pattern of a row
    amounts: Floats  # (kinds, able): what each of those gives to a pair of each kind
    with_absent: Floats  # (slots,): the interaction of each slot with any that the row fails


def _pair_scratch(forest: Forest, n_rows: int, n_lines: int, most_patterns: int) -> PairScratch:
    n_bits = forest.n_slots + MOST_SPLITS
    of_leaf, of_bundle = min(n_lines, forest.n_slots**2 // 2), min(n_lines, n_bits**2 // 2)
    masks, entries, met = np.empty((3, of_bundle), np.intp)
    n_lanes = of_bundle * forest.values.shape[1] + TILE
    gains, by_key, targets = np.empty(of_leaf * n_rows), aligned_empty((n_lanes * n_rows,)), np.empty(n_lanes, np.intp)
    able, amounts = np.empty(most_patterns + LANES, np.intp), np.zeros((3, most_patterns + LANES))
    entry_of, with_absent = np.full(n_lines, -1), np.empty(MOST_SLOTS)
    return PairScratch(masks, entries, met, entry_of, gains, by_key, targets, able, amounts, with_absent)


@kernel
def _look_up(
    nodes: Nodes,
    codes: Codes,
    values: Floats,
    span: Span,
    leaf_weights: Floats,
    patterns: Patterns,
    lines: PairLines,
    columns: Floats,
    out: Floats,
    work: KeyScratch,
    pair_work: PairScratch,
) -> None:
    """Add the interactions in a span's bundles to `out`, (lines, outputs, rows).

    Each leaf is worked out for the patterns that occur, and added up by the bundle's keys. The rows then look those up.
    """
    n_rows, width = columns.shape[1], values.shape[1]
    records, shares, counts = patterns
    trail, right, inner, keys, key_of, found, found_of, table, owners, bits = work
    masks, entries, met, entry_of, gains, by_key, targets = pair_work[:7]
    place = first = n_leaves = np.intp(0)
    i = span.root
    while True:
        top = next_bundle(nodes, codes, columns, i, span.start, span.stop, trail, right, owners)
        if top == span.stop:
            break
        n_keys, n_met = distinct(trail[-1], n_rows, np.intp(nodes[top].n_bits), key_of, keys, table), np.intp(0)
        i = top
        while i < nodes[top].end:
            i = next_leaf(nodes, top, i, keys, n_keys, inner, bits)
            n_slots, count, n_pairs = np.intp(nodes[i].n_slots), counts[n_leaves], np.intp(0)
            for higher in range(n_slots):
                for lower in range(higher):
                    line = line_of(lines, owners[bits[lower]], owners[bits[higher]])
                    if line < 0:
                        continue
                    if entry_of[line] < 0:
                        entry_of[line], met[n_met] = n_met, line
                        for k in range(width):
                            _open_lane(n_met * width + k, line, nodes[top].output + k, n_keys, by_key, targets, out)
                        n_met += 1
                    masks[n_pairs], entries[n_pairs] = 1 << lower | 1 << higher, entry_of[line]
                    n_pairs += 1

            if n_pairs:
                n_found = distinct(inner[nodes[i].depth - nodes[top].depth], n_keys, n_slots, found_of, found, table)
                leaf = records[place:], shares[first : first + count], n_slots, fixed_slot(owners, bits, n_slots)
                _credit(found[:n_found], masks[:n_pairs], *leaf, leaf_weights, pair_work)
                for pair in range(n_pairs):
                    for k in range(width):
                        lane, value = entries[pair] * width + k, values[i, k]
                        source, target = gains[pair * n_found :], by_key[lane // TILE * TILE * n_keys + lane % TILE :]
                        for key in range(n_keys):
                            target[np.uintp(key * TILE)] += value * source[np.uintp(found_of[key])]
            place, first, n_leaves, i = place + record_length(count, n_slots), first + count, n_leaves + 1, i + 1

        for entry in range(n_met):
            entry_of[met[entry]] = -1
        for lane in range(0, n_met * width, TILE):
            tile, its_targets = by_key[lane * n_keys :], targets[lane:]
            for row in range(0, n_rows, TILE):
                add_tile(tile, TILE, key_of, row, its_targets, out)


@subroutine
def _open_lane(lane: int, line: int, output: int, n_keys: int, by_key: Floats, targets: Ints, out: Floats) -> None:
    """A new tile starts as zeros, which its unused lanes add to the spare last line of `out`."""
    n_lines, n_outputs, length = out.shape
    if lane % TILE == 0:
        for cell in range(TILE * n_keys):
            by_key[np.uintp(lane * n_keys + cell)] = 0
        for other in range(lane, lane + TILE):
            targets[other] = (n_lines - 1) * n_outputs * length
    targets[lane] = (line * n_outputs + output) * length


@register_jitable(_nrt=False, no_cfunc_wrapper=True, fastmath={"reassoc"})
def _credit(
    patterns: Ints,
    masks: Ints,
    record: Ints,
    shares: Floats,
    n_slots: int,
    fixed: int,
    leaf_weights: Floats,
    work: PairScratch,
) -> None:
    """Fill `work.gains` for a leaf worth 1.

    For a row's pattern A, sum over the background's patterns P that share no bit with it. A pair gains from those P
    that hold all of its slots that A does not.
    """
    able, amounts, with_absent, gains = work.able, work.amounts, work.with_absent, work.gains
    for k in range(len(patterns)):
        pattern, weights = patterns[k], leaf_weights[count_bits(patterns[k])]
        n_able = 0 if pattern & fixed else list_able(pattern, n_slots, record, len(shares), able)
        both_absent = 0.0
        for j in range(n_able):
            present, share = record[np.uintp(able[j])], shares[np.uintp(able[j])]
            n_present = np.uintp(count_bits(present))
            able[j] = present
            both_absent += share * weights[BOTH_ABSENT, n_present]
            amounts[ONE_PRESENT, j] = share * weights[ONE_PRESENT, n_present]
            amounts[BOTH_PRESENT, j] = share * weights[BOTH_PRESENT, n_present]
        for j in range(LANES):
            able[np.uintp(n_able + j)] = 0
        n_able = (n_able + LANES - 1) // LANES * LANES

        summed = 0
        for pair in range(len(masks)):
            free, gain = masks[pair] & ~pattern, both_absent
            if free == masks[pair]:
                gain = _sum_holding(free, able, amounts[BOTH_PRESENT], n_able)
            elif free:
                slot = np.uintp(count_bits(free - 1))
                if not summed & free:
                    with_absent[slot] = _sum_holding(free, able, amounts[ONE_PRESENT], n_able)
                    summed |= free
                gain = with_absent[slot]
            gains[np.uintp(pair * len(patterns) + k)] = gain


@register_jitable(_nrt=False, no_cfunc_wrapper=True, fastmath={"reassoc"})
def _sum_holding(mask: int, patterns: Ints, amounts: Floats, count: int) -> float:
    total = 0.0
    for j in range(count):
        amount = amounts[j]
        total += amount if patterns[j] & mask == mask else 0.0
    return total


# The walk


@compiled()
def _walk(
    nodes: Nodes,
    codes: Codes,
    values: Floats,
    roots: Ints,
    depth: int,
    leaf_weights: Floats,
    lines: PairLines,
    background: Floats,
    weights: Floats,
    columns: Floats,
    out: Floats,
) -> None:
    """Add all interactions to `out`, (lines, outputs, rows), for one row and one background row at a time.

    Where the two part on a new player, the walk forks: first the row's way, with the player present, and then the
    other's, with it absent. A fork pairs with each fork above it, by the sums of each kind over its branch's leaves.
    """
    width = values.shape[1]
    forks, is_present = np.empty(depth, np.intp), np.empty(depth, np.intp)  # on the way down to the node
    other_ways, fork_of_slot = np.empty(depth, np.intp), np.full(depth, -1)
    sums = np.zeros((depth + 1, width, 3))  # by the number of forks above the branch
    for root in roots[:-1]:
        for row in range(columns.shape[1]):
            for other in range(len(weights)):
                i, n_forks, n_present = root, 0, 0
                while i >= 0:
                    node = nodes[i]
                    if node.right >= 0:
                        own = node.right if goes_right(node, codes, columns[node.column, row]) else i + 1
                        theirs = node.right if goes_right(node, codes, background[other, node.column]) else i + 1
                        fork = fork_of_slot[node.slot]
                        if own != theirs and node.player >= 0 and fork < 0:
                            forks[n_forks], other_ways[n_forks], is_present[n_forks] = i, theirs, 1
                            fork_of_slot[node.slot] = n_forks
                            n_forks, n_present = n_forks + 1, n_present + 1
                            _clear(sums[n_forks])
                        i = theirs if fork >= 0 and not is_present[fork] else own
                        continue

                    for k in range(width):
                        for kind in range(3):
                            weight = leaf_weights[n_forks - n_present, kind, n_present]
                            sums[n_forks, k, kind] = weights[other] * values[i, k] * weight
                    i = -1
                    while n_forks and i < 0:
                        last = n_forks - 1
                        split = nodes[forks[last]]
                        for above in range(last):
                            line = line_of(lines, split.player, nodes[forks[above]].player)
                            kind = is_present[last] + is_present[above]
                            for k in range(width if line >= 0 else 0):
                                out[line, split.output + k, row] += sums[n_forks, k, kind]
                        for k in range(width):
                            for kind in range(3):
                                sums[last, k, kind] += sums[n_forks, k, kind]
                        if is_present[last]:
                            i, is_present[last], n_present = other_ways[last], 0, n_present - 1
                            _clear(sums[n_forks])
                        else:
                            fork_of_slot[split.slot], n_forks = -1, last


@subroutine
def _clear(sums: Floats) -> None:
    for k in range(len(sums)):
        for kind in range(3):
            sums[k, kind] = 0
