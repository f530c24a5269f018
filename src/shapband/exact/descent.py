"""Sending rows down the trees, 64 at a time: for the sums of their leaves, and to find the rows that test a reading.

The rows that reach a node are the bits of a word, so a split is one comparison of vectors.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.exact.forest import FEW_NANOSECONDS, Codes, Forest, Nodes, going_right, inlined, kernel, padded_columns
from shapband.exact.vectors import WORD, above, add_where, below, lowest_bit
from shapband.support.arrays import Floats, Ints, Masks, aligned_zeros, pack
from shapband.support.threads import in_threads, thread_count

Words = NDArray[np.int64]

BLOCK_CELLS = 1 << 17
"""Of the rows that go through one tree after another, so that they stay in the cache."""
_LEFT, _RIGHT, _MISSING, _ZERO = range(4)
"""The kinds of witness that a split has."""


class _Search(NamedTuple):
    """The best witnesses so far, and the block of rows in which to look for better ones."""

    ranks: Floats  # (nodes, kinds): the cell if it goes left, less the cell if it goes right, else 0; -inf for none
    rows: Ints  # (nodes, kinds)
    first_row: int
    cells: Floats  # (features, rows), as the user gave them
    missing: Words  # (features, words)
    zero: Words


def sum_leaves(forest: Forest, n_outputs: int, encoded: Floats, values: Floats, follow: Masks | None = None) -> Floats:
    """(rows, outputs): the sums of `values` over the leaves that each row reaches.

    A row goes its own way at the nodes to `follow`, which by default are all, and both ways at the others.
    """

    def of_block(block: slice) -> Floats:
        return _send(forest, encoded[block], values, n_outputs, follow)

    is_large = len(encoded) * _row_time(forest) > FEW_NANOSECONDS / 4
    return np.concatenate(list(in_threads(of_block, _blocks(encoded, 2 if is_large else 1), is_large)))


def weigh_leaves(forest: Forest, encoded: Floats, weights: Floats, follow: Masks) -> Floats:
    """For each leaf, the weight of the rows that reach it. They go as in `sum_leaves`."""
    totals = np.zeros(len(forest.nodes))
    for block in _blocks(encoded):
        _send(forest, encoded[block], follow=follow, weighing=(weights[block].copy(), totals))
    return totals


def find_witnesses(forest: Forest, encoded: Floats, cells: Floats, columns: Ints) -> Ints:
    """Rows such that, if a misread split sends any row the wrong way, it also sends one of these the wrong way.

    Among the rows that reach each split, they are the nearest to its threshold on either side, one whose cell is
    missing, and one whose cell is zero. Every row with an infinite cell is one too. `cells[:, columns]` are the
    numbers that were encoded. docs/trees.md has the argument.
    """
    parts = np.array_split(np.array(_blocks(encoded, 2)), thread_count())
    ranks, rows, infinite = zip(*in_threads(partial(_search, forest, encoded, cells, columns), parts), strict=True)
    # The earliest row wins a tie, so the number of threads does not matter.
    best = np.take_along_axis(np.array(rows), np.argmax(ranks, axis=0)[None], axis=0)
    is_witness = np.any(infinite, axis=0)
    is_witness[best] = True
    return np.flatnonzero(is_witness)


def _search(forest: Forest, encoded: Floats, cells: Floats, columns: Ints, blocks: Any) -> tuple[Floats, Ints, Masks]:
    ranks, rows = np.full((len(forest.nodes), 4), -np.inf), np.zeros((len(forest.nodes), 4), np.intp)
    is_infinite = np.zeros(len(encoded), bool)
    for block in blocks:
        own = cells[block][:, columns]
        is_infinite[block], own = np.isinf(own).any(axis=1), padded_columns(own)
        kinds = (pack(flags).view(np.int64) for flags in (np.isnan(own), own == 0))
        _send(forest, encoded[block], search=_Search(ranks, rows, block.start, own, *kinds))
    return ranks, rows, is_infinite


def _row_time(forest: Forest) -> float:
    """In rough nanoseconds."""
    return min(len(forest.nodes) / 25, 8 * len(forest.roots) * forest.depth)


def _blocks(encoded: Floats, fewest: int = 1) -> list[slice]:
    n_words = -(-len(encoded) // WORD)
    size = WORD * min(max(5, BLOCK_CELLS // WORD // (encoded.shape[1] + 1)), WORD - 1, -(-n_words // fewest))
    return [slice(start, start + size) for start in range(0, len(encoded), size)]


def _send(
    forest: Forest,
    encoded: Floats,
    values: Floats | None = None,
    n_outputs: int = 0,
    follow: Masks | None = None,
    weighing: tuple[Floats, Floats] | None = None,
    search: _Search | None = None,
) -> Floats:
    columns, reach = padded_columns(encoded), np.empty((forest.depth + 2, WORD), np.int64)
    out, words = aligned_zeros((n_outputs, columns.shape[1])), pack(np.ones(len(encoded), bool)).view(np.int64)
    scratch = reach, np.empty((len(reach), 2), np.int64)
    _descend(forest.nodes, forest.codes, columns, words, *scratch, values, out, follow, weighing, search)
    return out.T[: len(encoded)]


@kernel
def _descend(
    nodes: Nodes,
    codes: Codes,
    columns: Floats,
    words: Words,
    reach: Words,
    waiting: Words,
    values: Floats | None,
    out: Floats,
    follow: Masks | None,
    weighing: tuple[Floats, Floats] | None,
    search: _Search | None,
) -> None:
    """Take the rows of `words`, under 64 of them, down each tree. Code for an argument that is None is not compiled.

    A leaf adds its `values` to `out`, (outputs, rows). `weighing` holds the rows' weights and the leaves' totals.
    `waiting` is a stack of nodes, each with a bit for the words that reach it, and `reach` holds those words.
    """
    root = 0
    while root < len(nodes):
        top, every = 0, 0
        for word in range(len(words)):
            reach[0, word], every = words[word], 2 * every + 1
        waiting[0, 0], waiting[0, 1] = root, every
        while top >= 0:
            i, live, lefts, rights = waiting[top, 0], waiting[top, 1], 0, 0
            if not live:
                top -= 1
                continue
            node = nodes[i]
            while live:
                word, flag = lowest_bit(live), live & -live
                rows, live = reach[top, np.uintp(word)], live ^ flag
                if node.right >= 0:
                    right = going_right(node, codes, columns, word, rows)
                    left = rows ^ right
                    if follow is not None and not follow[i]:
                        left = right = rows
                    if search is not None:
                        _note_witnesses(search, i, node.column, word, left, right)
                    reach[top, np.uintp(word)], reach[top + 1, np.uintp(word)] = right, left
                    lefts, rights = lefts | flag * (left != 0), rights | flag * (right != 0)
                elif values is not None:
                    for k in range(values.shape[1]):
                        add_where(out, node.output + k, node.output + k, word, rows, values[i, k])
                elif weighing is not None:
                    weights, totals = weighing
                    while rows:
                        totals[i] += weights[word * WORD + lowest_bit(rows)]
                        rows &= rows - 1
            waiting[top, 0], waiting[top, 1] = node.right, rights
            waiting[top + 1, 0], waiting[top + 1, 1] = i + 1, lefts
            top += lefts != 0
        root = nodes[root].end


@inlined
def _note_witnesses(search: _Search, i: int, column: int, word: int, left: int, right: int) -> None:
    ranks, first, at = search.ranks[i], word * WORD, (np.uintp(column), np.uintp(word))
    missing, zero = (left | right) & search.missing[at], (left | right) & search.zero[at]
    better_left = left & ~zero & above(search.cells, column, word, ranks[_LEFT])
    better_right = right & ~zero & below(search.cells, column, word, -ranks[_RIGHT])
    rest = better_left | better_right | missing * (ranks[_MISSING] < 0) | zero * (ranks[_ZERO] < 0)
    while rest:
        row, flag = first + lowest_bit(rest), rest & -rest
        kind = _MISSING if missing & flag else _ZERO if zero & flag else _LEFT if left & flag else _RIGHT
        rank = 0.0 if kind >= _MISSING else search.cells[column, row] * (1 if kind == _LEFT else -1)
        if rank > ranks[kind]:
            ranks[kind], search.rows[i, kind] = rank, search.first_row + row
        rest ^= flag
