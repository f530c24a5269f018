"""All of an ensemble's nodes in one array, laid out for the kernels.

Nodes stand in preorder: a left child follows its parent, and a subtree is the range from its root to `end`. The
distinct players on the way down to a node are numbered as they appear; those numbers are slots.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from shapband.adapters.structure import Trees
from shapband.exact.vectors import WORD, above, above_or_missing, lowest_bit
from shapband.support.arrays import Floats, Ints, Masks, aligned_empty
from shapband.support.compiling import compiled

NODE = np.dtype(
    [
        ("threshold", "f8"),
        ("share", "f8"),  # of the parent's cover
        ("chance", "f4"),  # roughly, that some mix of two rows of the training data reaches the node
        ("column", "i4"),  # of the encoded rows
        ("player", "i4"),  # -1 for a fixed column
        ("codes", "i4"),  # where a categorical split's set starts in `codes`
        ("n_codes", "i4"),  # its length, or -1 for a numeric split
        ("parent", "i4"),  # -1 at a root
        ("right", "i4"),  # -1 at a leaf
        ("end", "i4"),
        ("depth", "i4"),
        ("output", "i4"),
        ("slot", "i4"),  # of the node's own player
        ("n_slots", "i4"),  # above the node
        ("previous", "i4"),  # depth of the nearest ancestor that splits on the same player, or -1
        ("bit", "i1"),  # this and the next belong to `patterns`
        ("n_bits", "i1"),
        ("missing_right", "?"),
    ],
    align=True,
)
Nodes = NDArray[Any]
Codes = NDArray[np.uint8]

kernel = compiled(_nrt=False, no_cfunc_wrapper=True, error_model="numpy")
subroutine = register_jitable(_nrt=False, no_cfunc_wrapper=True)
"""For code that allocates nothing. It then counts no references, so it is quicker both to compile and to run."""
inlined = register_jitable(_nrt=False, no_cfunc_wrapper=True, forceinline=True)


TreeTask = Callable[[Floats, Floats], None]
"""Given encoded rows as (features, rows), adds some trees' values to an array of (players, outputs, rows)."""
N_TASKS = 12
"""Work is cut up the same way on any number of threads, so that the sums come out the same to the last digit."""
FEW_NANOSECONDS = 4e6
"""Less work is not worth starting threads for."""


@dataclass(frozen=True)
class Forest:
    nodes: Nodes
    values: Floats
    """(nodes, outputs of one tree), zero at the splits."""
    codes: Codes
    """The sets of the categorical splits, at eight codes to a byte."""
    roots: Ints
    """And after them the number of nodes."""
    n_columns: int
    depth: int
    leaves_by_slots: Ints
    """How many leaves have each number of slots above them."""

    @property
    def n_slots(self) -> int:
        """The most on one path."""
        return len(self.leaves_by_slots) - 1

    @classmethod
    def of(cls, trees: Trees, features: Ints, players: Ints) -> "Forest":
        """The columns of the encoded rows will be `features`, which is sorted, and belong to `players`."""
        size, column_of = len(trees.left), np.zeros(features.max(initial=0) + 1, np.intp)
        column_of[features] = np.arange(len(features))
        # One dtype for each array, so that one compiled version serves every library.
        links = (np.require(array, np.int32, ["C", "W"]) for array in (trees.left, trees.right, trees.feature))
        numbers = (np.require(array, float, ["C", "W"]) for array in (trees.threshold, trees.cover))
        order = np.argsort(trees.outputs, kind="stable")  # so that one output's sums stay in the cache
        roots, outputs = np.array([trees.roots, trees.outputs], np.intp).take(order, axis=1)
        nodes, (origins, waiting) = np.zeros(size, NODE), np.empty((2, size + 2), np.intp)
        leaves_by_slots = np.zeros(len(features) + 1, np.intp)
        given: list[Any] = [*links, *numbers, trees.missing_right, outputs, column_of, players]
        latest, slots = np.full((2, players.max(initial=0) + 2), -1, np.intp)
        given += roots, nodes, origins, leaves_by_slots, waiting, latest, slots
        size, depth = _lay_out(*given)
        nodes, origins, codes = nodes[:size], origins[:size], bytearray()
        for place in np.flatnonzero(np.isin(origins, list(trees.categories))) if trees.categories else ():
            bits = np.packbits(np.bincount(trees.categories[origins[place]]), bitorder="little").tobytes()
            nodes["codes"][place], nodes["n_codes"][place] = len(codes), 8 * len(bits)
            codes.extend(bits)
        values = np.where(trees.left[:, None] < 0, trees.values, 0).take(origins, axis=0).astype(float, copy=False)
        laid = nodes, values, np.array(codes, np.uint8), np.append(roots, size)
        return cls(*laid, len(features), depth, leaves_by_slots[: np.flatnonzero(leaves_by_slots)[-1] + 1])


@kernel
def _lay_out(
    left: Ints,
    right: Ints,
    feature: Ints,
    threshold: Floats,
    cover: Floats,
    missing_right: Masks,
    outputs: Ints,
    column_of: Ints,
    players: Ints,
    roots: Ints,
    nodes: Nodes,
    origins: Ints,
    leaves_by_slots: Ints,
    waiting: Ints,
    latest: Ints,
    slots: Ints,
) -> tuple[int, int]:
    """Write the nodes that can be reached over zeros, note where each came from, and renumber the `roots`.

    Returns the number of nodes and the depth. `waiting` is a stack of the splits whose right child is still to come.
    For each player, and last the fixed columns, `latest` is the depth of its last split on the path, or -1, and `slots`
    holds its slot.
    """
    i = depth = 0
    for tree in range(len(roots)):
        own, above, n_waiting = roots[tree], -1, 0
        roots[tree] = i
        while True:
            node, origins[i] = nodes[i], own
            node.parent, node.output, node.share, node.chance = above, outputs[tree], 1, 1
            node.right = node.n_codes = node.n_bits = node.previous = -1
            if above >= 0:
                parent, total = nodes[above], cover[origins[above]]
                parent.right, node.depth = i, parent.depth + 1
                node.slot = node.n_slots = parent.n_slots + (parent.previous < 0)
                node.share = cover[own] / total if total > 0 else 0.5
                # Either row may meet a new player's condition. For a repeated player it is mostly the same row.
                node.chance = parent.chance * node.share * (2 - node.share if parent.previous < 0 else 1.15)
                depth += node.depth > depth
            i += 1
            if left[own] >= 0:
                node.threshold, node.missing_right = threshold[own], missing_right[own]
                node.column = column_of[feature[own]]
                node.player = players[node.column]
                node.previous, latest[node.player] = latest[node.player], node.depth
                if node.previous >= 0:
                    node.slot = slots[node.player]
                slots[node.player] = node.slot
                own, above, waiting[n_waiting] = left[own], i - 1, i - 1
                n_waiting += 1
                continue
            leaves_by_slots[node.n_slots] += 1
            # The leaf ends its own subtree, and that of each split whose right side it is on.
            node.end, turn = i, waiting[n_waiting - 1] if n_waiting else -1
            while above != turn:
                closed = nodes[above]
                closed.end, latest[closed.player], above = i, closed.previous, closed.parent
            if above < 0:
                break
            own, n_waiting = right[origins[above]], n_waiting - 1
    return i, depth


@subroutine
def goes_right(node: Any, codes: Codes, value: float) -> bool:
    if node.n_codes < 0:
        return (value > node.threshold) | ((value != value) & node.missing_right)
    if value != value:
        return node.missing_right
    return 0 <= value < node.n_codes and codes[node.codes + (np.intp(value) >> 3)] >> (np.intp(value) & 7) & 1 == 1


@inlined
def going_right(node: Any, codes: Codes, columns: Floats, word: int, rows: int) -> int:
    """`goes_right` for the `rows` of one word of `padded_columns`, as bits."""
    if node.n_codes < 0:
        if node.missing_right:
            return rows & above_or_missing(columns, node.column, word, node.threshold)
        return rows & above(columns, node.column, word, node.threshold)
    right = 0
    while rows:
        bit = lowest_bit(rows)
        right |= goes_right(node, codes, columns[node.column, word * WORD + bit]) << bit
        rows &= rows - 1
    return right


def padded_columns(encoded: Floats) -> Floats:
    """(features, rows), with zeros up to a whole word."""
    columns = aligned_empty((encoded.shape[1], -(-len(encoded) // WORD) * WORD))
    columns[:, : len(encoded)], columns[:, len(encoded) :] = encoded.T, 0
    return columns


@subroutine
def decide(node: Any, codes: Codes, column: Floats, right: NDArray[np.uint8]) -> None:
    """`goes_right` for a whole column. The numeric loops have no branch, so they are vectorised."""
    threshold = node.threshold
    if node.n_codes >= 0:
        for row in range(len(column)):
            right[row] = goes_right(node, codes, column[row])
    elif node.missing_right:
        for row in range(len(column)):
            right[row] = not column[row] <= threshold
    else:
        for row in range(len(column)):
            right[row] = column[row] > threshold


def task_edges(costs: Ints, most: float = np.inf) -> list[int]:
    """The edges of runs of about equal cost, N_TASKS of them unless that would put more than `most` in one."""
    total = np.cumsum(costs)
    size = min(total[-1] / N_TASKS, most)
    return [*np.unique((total - costs) // size, return_index=True)[1].tolist(), len(costs)]
