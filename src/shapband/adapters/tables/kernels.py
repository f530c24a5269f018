"""Compiled loops that compare and mix rows. Cells travel as raw bits, so no value is ever converted."""

from typing import NamedTuple

import numpy as np

from shapband.support.arrays import Bits, Ints
from shapband.support.compiling import compiled, vectorised

_ONE = np.uint64(1)


@vectorised
def blend(own: np.ndarray, theirs: np.ndarray, rows: Ints, scenarios: Ints, present: Bits, out: np.ndarray) -> None:
    n_columns = np.uint64(own.shape[1])
    for i in range(len(rows)):
        row, scenario = np.uint64(rows[i]), np.uint64(scenarios[i])
        for w in range(present.shape[1]):
            word, start = present[i, w], np.uint64(64 * w)
            # Unsigned indices and a choice made by masking let this loop be vectorised.
            for j in range(n_columns - start if w + 1 == present.shape[1] else np.uint64(64)):
                a, b = own[row, start + j], theirs[scenario, start + j]
                out[i, start + j] = b ^ ((a ^ b) & (np.uint64(0) - ((word >> j) & _ONE)))


class Compressed(NamedTuple):
    """A matrix in compressed sparse row form."""

    starts: np.ndarray  # where each row begins in `columns` and `cells`, and where they all end
    columns: np.ndarray  # sorted within each row
    cells: np.ndarray


@compiled()
def compare_sparse(own: Compressed, theirs: Compressed, rows: Ints, scenarios: Ints, out: Bits) -> None:
    for i in range(len(rows)):
        a, a_end = own.starts[rows[i]], own.starts[rows[i] + 1]
        b, b_end = theirs.starts[scenarios[i]], theirs.starts[scenarios[i] + 1]
        while a < a_end or b < b_end:
            in_own = a < a_end and (b == b_end or own.columns[a] <= theirs.columns[b])
            in_theirs = b < b_end and (a == a_end or theirs.columns[b] <= own.columns[a])
            column = own.columns[a] if in_own else theirs.columns[b]
            if not (in_own and in_theirs and own.cells[a] == theirs.cells[b]):
                out[i, column >> 6] |= _ONE << np.uint64(column & 63)
            a, b = a + in_own, b + in_theirs


@compiled()
def blend_sparse(
    own: Compressed, theirs: Compressed, rows: Ints, scenarios: Ints, present: Bits, out: Compressed
) -> None:
    at = 0
    for i in range(len(rows)):
        a, a_end = own.starts[rows[i]], own.starts[rows[i] + 1]
        b, b_end = theirs.starts[scenarios[i]], theirs.starts[scenarios[i] + 1]
        while a < a_end or b < b_end:
            mine = a < a_end and (b == b_end or own.columns[a] <= theirs.columns[b])
            column, cell = (own.columns[a], own.cells[a]) if mine else (theirs.columns[b], theirs.cells[b])
            out.columns[at], out.cells[at] = column, cell
            at += mine == bool((present[i, column >> 6] >> np.uint64(column & 63)) & _ONE)
            a, b = a + mine, b + (not mine)
        out.starts[i + 1] = at
