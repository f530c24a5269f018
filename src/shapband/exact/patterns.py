"""The compiled loops of the pattern tables: each pattern that occurs is worked out once, and then looked up.

A row's pattern at a leaf has a bit for each slot whose conditions it fails, and decides all that the leaf gives it. A
mix of a row and a background row reaches the leaf if no slot is failed by both, those that the background row fails are
present, and those that the row fails are absent. `LeafWeights` holds the values of that game.

Neighbouring leaves share most of their conditions, so small subtrees are taken together, as bundles. A row's key at a
bundle is its pattern at the bundle's root, followed by a bit for each distinct split inside. All that is done row by
row is to find the key and to add what it stands for. A symmetric tree is a single bundle.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from shapband.core.index import Index, log_choose
from shapband.exact.forest import Codes, Nodes, decide, inlined, kernel, subroutine
from shapband.exact.vectors import count_bits, lowest_bit
from shapband.support.arrays import Floats, Ints

MOST_SPLITS = 12
"""Distinct splits in a bundle."""
MOST_SLOTS = 62 - MOST_SPLITS
"""What a key leaves for the players on one path."""
LANES = 16
"""Lists are padded to a multiple of this, so that a vectorised sum has no remainder."""
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
"""A large odd number, for multiplicative hashing."""


class LeafWeights(NamedTuple):
    """The values of a leaf worth 1 that is reached if and only if a players are absent and p others are present.

    With w(s, m) the index's weight of one coalition of s players in a game of m, a player who must be present gets
    w(p - 1, a + p), and one who must be absent gets -w(p, a + p). For Shapley values, w(s, m) = s! (m - s - 1)! / m!.
    """

    present: Floats  # [a, p]: w(p - 1, a + p)
    absent: Floats  # [a, p]: w(p, a + p)


def leaf_weights(index: Index, n_slots: int) -> LeafWeights:
    present, absent = np.zeros((2, n_slots + 1, n_slots + 1))
    for m in range(1, min(n_slots, len(index.weights)) + 1):
        s = np.arange(m)
        present[m - 1 - s, s + 1] = absent[m - s, s] = index.among(m).weights * np.exp(-log_choose(m - 1))
    return LeafWeights(present, absent)


class Span(NamedTuple):
    """The bundles whose roots are among the nodes from `start` to `stop`."""

    root: int  # of the tree that holds `start`
    start: int
    stop: int
    n_leaves: int
    most_patterns: int


class Patterns(NamedTuple):
    """The background's patterns at the leaves of a span, one leaf after another.

    A leaf's record lists its patterns. Then, for each 64 of them and each slot, it has a word that marks those which
    fail the slot. So the few patterns that can reach the leaf with a row are found 64 at a time.
    """

    records: Ints
    shares: Floats  # of the background's weight, for each pattern
    counts: Ints  # of patterns, for each leaf


class KeyScratch(NamedTuple):
    """What both kernels work in. Allocating it inside them would add seconds to their compilation."""

    trail: Ints  # (depth, rows): the patterns on the way down to a bundle, and in the last line its keys
    right: Any  # (depth, rows): the decisions on that way
    inner: Ints  # (depth, keys): the patterns on the way down inside the bundle
    keys: Ints  # the bundle's distinct keys
    key_of: Ints  # each row's place in `keys`
    found: Ints  # a leaf's distinct patterns
    found_of: Ints  # each key's place in `found`
    table: Any  # the hash table of `distinct`
    owners: Ints  # the player of each bit of a key
    bits: Ints  # for each slot of a leaf, a bit of the key with the same player


class CreditScratch(NamedTuple):
    """What `look_up` needs beyond that."""

    gains: Floats  # (slots, patterns), flattened: one leaf's values
    by_key: Floats  # (bits, outputs, keys), flattened: one bundle's values
    able: Ints  # the background's patterns that can reach the leaf with one pattern of a row
    amounts: Floats  # what each of those gives to every slot that it needs present


def key_scratch(n_rows: int, depth: int) -> KeyScratch:
    trail, right = np.zeros((depth + 2, n_rows), np.intp), np.empty((depth + 2, n_rows), np.uint8)
    keys, key_of, found, found_of = np.empty((4, n_rows), np.intp)
    inner, table = np.empty((depth + 1, n_rows), np.intp), np.empty(8 * n_rows, np.int32)
    owners, bits = np.empty((2, 64), np.intp)
    return KeyScratch(trail, right, inner, keys, key_of, found, found_of, table, owners, bits)


def credit_scratch(n_rows: int, depth: int, width: int, counts: Ints) -> CreditScratch:
    size, most_able = (min(depth, MOST_SLOTS) + MOST_SPLITS) * n_rows, counts.max(initial=0) + LANES
    return CreditScratch(np.empty(size), np.empty(size * width), np.empty(most_able, np.intp), np.empty(most_able))


# Keys and patterns


@kernel
def bundle(nodes: Nodes, splits: Ints) -> None:
    """Give each bundle's root its `n_bits`, and each split in a bundle its `bit`.

    Only final numbers are written, so a thread may do this while another, which has done it already, reads them.
    `splits` is scratch, one longer than MOST_SPLITS.
    """
    i = 0
    while i < len(nodes):
        top = nodes[i]
        n_splits = height = np.intp(0)
        for j in range(i, top.end):
            height += nodes[j].depth - top.depth > height
            if nodes[j].right >= 0:
                splits[n_splits] = j
                n_splits += _first_alike(nodes, splits, j) == n_splits
                if n_splits > MOST_SPLITS:
                    break
        # A key is then at most one bit longer than the bundle's longest path, so few more keys occur than patterns.
        if n_splits <= height + 1 and n_splits <= MOST_SPLITS:
            top.n_bits = top.n_slots + n_splits
            for j in range(i, top.end):
                if nodes[j].right >= 0:
                    nodes[j].bit = top.n_slots + _first_alike(nodes, splits, j)
            i = top.end
        else:
            i += 1


@subroutine
def _first_alike(nodes: Nodes, splits: Ints, j: int) -> int:
    """The first place in `splits` of a node that splits as node `j` does. There must be one."""
    place, own = 0, nodes[j]
    while splits[place] != j:
        other = nodes[splits[place]]
        is_alike = own.column == other.column and own.threshold == other.threshold
        if is_alike and own.missing_right == other.missing_right and own.n_codes == other.n_codes < 0:
            break
        place += 1
    return place


@subroutine
def distinct(keys: Ints, n_keys: int, n_bits: int, places: Ints, unique: Ints, table: Any) -> int:
    """Fill `unique` so that `unique[places[i]] == keys[i]`, and return its length. `table` is scratch."""
    if 8 << n_bits <= n_keys and n_bits < 32:
        # Listing all possible keys costs less than finding out which occur.
        for key in range(1 << n_bits):
            unique[key] = key
        for i in range(n_keys):
            places[i] = keys[i]
        return 1 << n_bits
    size_bits = 1
    while size_bits < n_bits and 1 << size_bits < 4 * n_keys:
        size_bits += 1
    for cell in range(1 << size_bits):
        table[cell] = -1
    count, last = 0, (1 << size_bits) - 1
    for i in range(n_keys):
        key = keys[i]
        cell = key if n_bits <= size_bits else (key * _HASH_MULTIPLIER >> 64 - size_bits) & last
        place = table[np.uintp(cell)]
        while place >= 0 and unique[np.uintp(place)] != key:
            cell = (cell + 1) & last
            place = table[np.uintp(cell)]
        if place < 0:
            place = table[cell] = count
            unique[count] = key
            count += 1
        places[i] = place
    return count


@subroutine
def next_bundle(
    nodes: Nodes, codes: Codes, columns: Floats, i: int, start: int, stop: int, trail: Ints, right: Any, owners: Ints
) -> int:
    """Go on from node `i` to the next bundle whose root is in the span, and return that root; `stop` if there is none.

    The rows' keys are left in the last line of `trail`, and the player of each of their bits in `owners`. The other
    lines hold the patterns on the way down, and `right` the decisions.
    """
    n_rows = columns.shape[1]
    while i < stop:
        node = nodes[i]
        if node.end <= start or (node.n_bits >= 0 and i < start):
            i = node.end
            continue
        here = trail[node.depth]
        if node.depth > 0:
            above, went, slot = trail[node.depth - 1], right[node.depth - 1], nodes[node.parent].slot
            side = i != node.parent + 1
            for row in range(n_rows):
                here[row] = above[row] | (went[row] ^ side) << slot
        if node.n_bits < 0:
            decide(node, codes, columns[node.column], right[node.depth])
            owners[node.slot] = node.player
            i += 1
            continue
        keys, went, bit = trail[-1], right[-1], node.n_slots
        for row in range(n_rows):
            keys[row] = here[row]
        for j in range(i, node.end):
            if nodes[j].right >= 0 and nodes[j].bit == bit:
                decide(nodes[j], codes, columns[nodes[j].column], went)
                for row in range(n_rows):
                    keys[row] |= went[row] << bit
                owners[bit] = nodes[j].player
                bit += 1
        return i
    return stop


@subroutine
def next_leaf(nodes: Nodes, top: int, i: int, keys: Ints, n_keys: int, trail: Ints, bits: Ints) -> int:
    """Go on from node `i` to the next leaf of the bundle at `top`, and return it.

    The keys' patterns are left in the line of `trail` for the leaf's depth below `top`, and in `bits` a bit of the key
    that has the same player as each slot.
    """
    while True:
        node = nodes[i]
        level = node.depth - nodes[top].depth
        here = trail[level]
        if i == top:
            outside = (1 << node.n_slots) - 1
            for slot in range(node.n_slots):
                bits[slot] = slot
            for key in range(n_keys):
                here[key] = keys[key] & outside
        else:
            above, side = trail[level - 1], i != node.parent + 1
            slot, bit = nodes[node.parent].slot, nodes[node.parent].bit
            for key in range(n_keys):
                here[key] = above[key] | ((keys[key] >> bit & 1) ^ side) << slot
        if node.right < 0:
            return i
        if node.previous < 0:
            bits[node.slot] = node.bit
        i += 1


@subroutine
def fixed_slot(owners: Ints, bits: Ints, n_slots: int) -> int:
    """A pattern with the bit of the fixed columns, if the leaf's path has any."""
    pattern = 0
    for slot in range(n_slots):
        pattern |= (owners[bits[slot]] < 0) << slot
    return pattern


@kernel
def count_patterns(
    nodes: Nodes,
    codes: Codes,
    span: Span,
    background: Floats,
    weights: Floats,
    patterns: Patterns,
    work: KeyScratch,
    totals: Floats,
) -> int:
    """Fill `patterns` with those of the background, at each leaf of a span's bundles.

    `totals` is scratch, (2, rows). Returns the records' length.
    """
    n_rows, start, stop = len(weights), span.start, span.stop
    records, shares, counts = patterns
    trail, right, inner, keys, key_of, found, found_of, table, owners, bits = work
    key_weights, found_weights = totals[0], totals[1]
    place = first = n_leaves = np.intp(0)
    i = span.root
    while True:
        top = next_bundle(nodes, codes, background, i, start, stop, trail, right, owners)
        if top == stop:
            break
        n_keys = distinct(trail[-1], n_rows, np.intp(nodes[top].n_bits), key_of, keys, table)
        _total(weights, n_rows, key_of, key_weights, n_keys)
        i = top
        while i < nodes[top].end:
            i = next_leaf(nodes, top, i, keys, n_keys, inner, bits)
            n_slots, count = np.intp(nodes[i].n_slots), np.intp(0)
            n_found = distinct(inner[nodes[i].depth - nodes[top].depth], n_keys, n_slots, found_of, found, table)
            _total(key_weights, n_keys, found_of, found_weights, n_found)
            free = ~fixed_slot(owners, bits, n_slots)
            for k in range(n_found):
                if found_weights[k] > 0:
                    records[place + count], shares[first + count] = found[k] & free, found_weights[k]
                    count += 1
            finish_record(records[place:], count, n_slots)
            counts[n_leaves] = count
            place, first, n_leaves, i = place + record_length(count, n_slots), first + count, n_leaves + 1, i + 1
    return int(place)


@subroutine
def _total(weights: Floats, n_weights: int, places: Ints, totals: Floats, n_totals: int) -> None:
    for place in range(n_totals):
        totals[place] = 0
    for i in range(n_weights):
        totals[np.uintp(places[i])] += weights[i]


@kernel
def look_up(
    nodes: Nodes,
    codes: Codes,
    span: Span,
    values: Floats,
    leaf_weights: LeafWeights,
    patterns: Patterns,
    columns: Floats,
    out: Floats,
    work: KeyScratch,
    credit_work: CreditScratch,
) -> None:
    """Add the values of a span's bundles to `out`, (players, outputs, rows), given what `count_patterns` listed."""
    n_rows, width, start, stop = columns.shape[1], values.shape[1], span.start, span.stop
    records, shares, counts = patterns
    trail, right, inner, keys, key_of, found, found_of, table, owners, bits = work
    gains, by_key, able, amounts = credit_work
    place = first = n_leaves = np.intp(0)
    i = span.root
    while True:
        top = next_bundle(nodes, codes, columns, i, start, stop, trail, right, owners)
        if top == stop:
            break
        n_bits = np.intp(nodes[top].n_bits)
        n_keys, i = distinct(trail[-1], n_rows, n_bits, key_of, keys, table), top
        for k in range(n_bits * width * n_keys):
            by_key[k] = 0
        while i < nodes[top].end:
            i = next_leaf(nodes, top, i, keys, n_keys, inner, bits)
            n_slots, count = np.intp(nodes[i].n_slots), counts[n_leaves]
            n_found = distinct(inner[nodes[i].depth - nodes[top].depth], n_keys, n_slots, found_of, found, table)
            fixed, record, weights = fixed_slot(owners, bits, n_slots), records[place:], shares[first : first + count]
            credit(found[:n_found], fixed, n_slots, record, weights, leaf_weights, able, amounts, gains)
            for k in range(width):
                for slot in range(n_slots if values[i, k] else 0):
                    line = (bits[slot] * width + k) * n_keys
                    gather(gains[slot * n_found :], found_of, values[i, k], by_key[line : line + n_keys])
            place, first, n_leaves, i = place + record_length(count, n_slots), first + count, n_leaves + 1, i + 1
        for bit in range(n_bits):
            for k in range(width if owners[bit] >= 0 else 0):
                gather(by_key[(bit * width + k) * n_keys :], key_of, 1.0, out[owners[bit], nodes[top].output + k])


@subroutine
def gather(source: Floats, places: Ints, factor: float, target: Floats) -> None:
    for i in range(len(target)):
        target[i] += factor * source[np.uintp(places[i])]


# One leaf's values


@subroutine
def record_length(n_patterns: Any, n_slots: Any) -> Any:
    return n_patterns + (n_patterns + 63) // 64 * n_slots


@subroutine
def finish_record(record: Ints, n_patterns: int, n_slots: int) -> None:
    place = n_patterns
    for first in range(0, n_patterns, 64):
        some = record[:n_patterns][first : first + 64]
        for slot in range(n_slots):
            word = 0
            for k in range(len(some)):
                word |= (some[k] >> slot & 1) << k
            record[place] = word
            place += 1


@inlined
def list_able(pattern: int, n_slots: int, record: Ints, n_others: int, able: Ints) -> int:
    """List the places in a leaf's record of the patterns that share no bit with this one. Returns their number."""
    n_able, marks = 0, n_others
    for first in range(0, n_others, 64):
        word, absent = -1 if first + 64 <= n_others else (1 << n_others - first) - 1, pattern
        while absent:
            word &= ~record[np.uintp(marks + lowest_bit(absent))]
            absent &= absent - 1
        marks += n_slots
        place, n_able = n_able, n_able + count_bits(word)
        # Four at a time, with some written in vain, since a branch that is hard to guess costs more.
        while True:
            for _ in range(4):
                able[np.uintp(place)] = first + lowest_bit(word)
                word &= word - 1
                place += 1
            if not word:
                break
    return n_able


@register_jitable(_nrt=False, no_cfunc_wrapper=True, fastmath={"reassoc"})
def credit(
    patterns: Ints,
    fixed: int,
    n_slots: int,
    record: Ints,
    shares: Floats,
    leaf_weights: LeafWeights,
    able: Ints,
    amounts: Floats,
    gains: Floats,
) -> None:
    """Fill `gains`, (slots, patterns) flattened, for a leaf worth 1. `able` and `amounts` are scratch.

    For a row's pattern A, sum over the background's patterns P that share no bit with it. Each slot of P gains
    share(P) * present[|A|, |P|], and each slot of A loses share(P) * absent[|A|, |P|].
    """
    n_patterns = len(patterns)
    for k in range(n_patterns):
        pattern = patterns[k]
        n_able = 0 if pattern & fixed else list_able(pattern, n_slots, record, len(shares), able)
        loss, n_absent = 0.0, count_bits(pattern)
        if_present, if_absent = leaf_weights.present[n_absent], leaf_weights.absent[n_absent]
        for j in range(n_able):
            present, share = record[np.uintp(able[j])], shares[np.uintp(able[j])]
            n_present = np.uintp(count_bits(present))
            able[j], amounts[j] = present, share * if_present[n_present]
            loss += share * if_absent[n_present]
        for j in range(LANES):
            able[np.uintp(n_able + j)] = 0
        n_able = (n_able + LANES - 1) // LANES * LANES
        for slot in range(n_slots):
            gains[np.uintp(slot * n_patterns + k)] = -loss
        free = ~pattern & (1 << n_slots) - 1
        while free:
            bit, gain = free & -free, 0.0
            for j in range(n_able):
                amount = amounts[j]
                gain += amount if able[j] & bit else 0.0
            gains[np.uintp(lowest_bit(free) * n_patterns + k)] = gain
            free ^= bit
