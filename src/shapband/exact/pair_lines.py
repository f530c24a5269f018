"""Where the compiled loops put each pair that is asked for, and the part of a forest that those pairs depend on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapband.exact.forest import Forest, Nodes, kernel, subroutine
from shapband.support.arrays import Ints, Masks


class PairLines(NamedTuple):
    """The pairs in lexical order, as a sparse upper triangle. A pair's line in the output is its place here."""

    starts: Ints  # (players + 1,): the first line of the pairs in which each player is the lower
    partners: Ints  # (lines,): the higher player

    @classmethod
    def of(cls, members: Ints, n_players: int) -> tuple["PairLines", Ints]:
        """Also the line of each of `members`, (pairs, 2), which may repeat."""
        keys, lines = np.unique(members.min(axis=1) * n_players + members.max(axis=1), return_inverse=True)
        return cls(np.searchsorted(keys, np.arange(n_players + 1) * n_players), keys % n_players), lines


def places_among(players: Ints, members: Ints) -> Ints:
    """Each member's place among the sorted `players`, or -1 if it is not one of them."""
    return np.where(np.isin(members, players), np.searchsorted(players, members), -1)


@subroutine
def line_of(lines: PairLines, first: int, second: int) -> int:
    """-1 if the pair is not asked for, or if one of the two stands for the fixed columns."""
    lower, higher = min(first, second), max(first, second)
    if lower < 0:
        return -1
    start, stop = lines.starts[lower], lines.starts[lower + 1]
    place = start + higher - lower - 1  # where it is if all pairs are asked for
    if start <= place < stop and lines.partners[place] == higher:
        return place
    while start < stop:
        place = (start + stop) // 2
        if lines.partners[place] == higher:
            return place
        if lines.partners[place] < higher:
            start = place + 1
        else:
            stop = place
    return -1


def pruned(forest: Forest, lines: PairLines) -> Forest | None:
    """A forest with the same interactions for these pairs, or None if they are all zero.

    A leaf adds to a pair only if both players are on its path. A subtree with no such leaf becomes one leaf worth 0,
    and a tree with none is dropped.
    """
    is_needed = np.zeros(len(forest.nodes), bool)
    _mark_needed(forest.nodes, lines, is_needed)
    if not is_needed.any():
        return None
    parents = forest.nodes["parent"]
    is_kept = np.where(parents < 0, is_needed, is_needed[parents])
    places = np.r_[0, np.cumsum(is_kept)]
    nodes, is_needed = forest.nodes.take(np.flatnonzero(is_kept)), is_needed[is_kept]
    nodes["parent"] = np.where(nodes["parent"] < 0, -1, places[nodes["parent"]])
    nodes["right"] = np.where(is_needed & (nodes["right"] >= 0), places[nodes["right"]], -1)
    nodes["end"], nodes["n_bits"] = places[nodes["end"]], -1
    return replace(
        forest,
        nodes=nodes,
        values=forest.values[is_kept] * is_needed[:, None],
        roots=np.r_[np.flatnonzero(nodes["parent"] < 0), len(nodes)],
        depth=int(nodes["depth"].max()),
        leaves_by_slots=np.bincount(nodes["n_slots"][nodes["right"] < 0]),
    )


@kernel
def _mark_needed(nodes: Nodes, lines: PairLines, is_needed: Masks) -> None:
    """Mark the splits that complete a pair, all that is below them, and the way down to them."""
    for i in range(len(nodes)):
        above = nodes[i].parent
        is_needed[i] = above >= 0 and is_needed[above]
        while above >= 0 and nodes[i].right >= 0 and not is_needed[i]:
            is_needed[i] = line_of(lines, nodes[i].player, nodes[above].player) >= 0
            above = nodes[above].parent
    for i in range(len(nodes) - 1, 0, -1):
        if is_needed[i] and nodes[i].parent >= 0:
            is_needed[nodes[i].parent] = True
