"""The interactions of pairs in a sum of trees: interventional with a background, and path-dependent without."""

from functools import partial

import numpy as np

from shapband.core.estimand import PairIndex
from shapband.exact.forest import Forest, TreeTask, kernel
from shapband.exact.interventional_pairs import InterventionalPairs
from shapband.exact.pair_lines import PairLines, pruned
from shapband.exact.path_dependent import PathDependentPairs
from shapband.exact.vectors import TILE
from shapband.support.arrays import Floats, Ints, aligned_zeros
from shapband.support.threads import in_threads, thread_count

BLOCK_CELLS = 1 << 22
"""Rows are taken in blocks, so that no working array has many more numbers than this."""
FEW_STEPS = 100_000
"""Rows times nodes, below which starting threads costs more than it saves."""


class TreePairs:
    """`members`, (pairs, 2), are numbered as the forest's players are, or -1 for a player that no tree splits on.

    `background` is encoded, (features, rows).
    """

    def __init__(
        self,
        forest: Forest,
        n_outputs: int,
        index: PairIndex,
        members: Ints,
        background: Floats | None,
        weights: Floats,
    ) -> None:
        is_live = (members >= 0).all(axis=1)
        lines, line_of_live = PairLines.of(members[is_live], forest.n_columns)
        self._n_lines, self._n_outputs = len(lines.partners), n_outputs
        # The other pairs read one more line, which stays zero.
        self._line_of_pair = np.full(len(members), self._n_lines)
        self._line_of_pair[is_live] = line_of_live
        self._algorithm: InterventionalPairs | PathDependentPairs | None = None
        if needed := pruned(forest, lines):
            self._n_nodes, self._depth = len(needed.nodes), needed.depth
            if background is None:
                self._algorithm = PathDependentPairs(needed, index, lines)
            else:
                self._algorithm = InterventionalPairs(needed, index, lines, background, weights)

    def __call__(self, encoded: Floats) -> Floats:
        """(rows, pairs, outputs). Threads share out the rows, so their number changes no digit."""
        n_rows = len(encoded)
        pairs = np.zeros((n_rows, len(self._line_of_pair), self._n_outputs))
        if self._algorithm:
            n_threads = thread_count() if n_rows * self._n_nodes > FEW_STEPS else 1
            most = max(1, BLOCK_CELLS // (max(self._n_lines, self._depth) * self._n_outputs))
            n_blocks = min(n_threads * -(-n_rows // (most * n_threads)), n_rows)
            blocks = zip(np.array_split(encoded, n_blocks), np.array_split(pairs, n_blocks), strict=True)
            fill = partial(self._fill, self._algorithm.task(min(n_rows, most)))
            list(in_threads(fill, list(blocks), n_threads > 1))
        return pairs

    def _fill(self, task: TreeTask, block: tuple[Floats, Floats]) -> None:
        """`out` has one spare line, and its rows are padded to whole tiles."""
        encoded, pairs = block
        out = aligned_zeros((self._n_lines + 1, self._n_outputs, -(-len(encoded) // TILE) * TILE))
        task(np.require(encoded.T, requirements=["C", "W"]), out)
        _transpose(out, self._line_of_pair, pairs)


@kernel
def _transpose(out: Floats, line_of_pair: Ints, pairs: Floats) -> None:
    """pairs[:] = out[line_of_pair].transpose(2, 0, 1), a few rows at a time so that both sides stay in the cache."""
    for first in range(0, len(pairs), TILE):
        for pair in range(len(line_of_pair)):
            for output in range(out.shape[1]):
                for row in range(first, min(first + TILE, len(pairs))):
                    pairs[row, pair, output] = out[line_of_pair[pair], output, row]
