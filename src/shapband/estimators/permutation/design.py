"""A fixed design of paired coalitions, from which the Shapley values of m players follow in m - 1 pairs.

Shapley values depend only on a game's *odd part*, o(S) = (v(S) - v(not S)) / 2. The design has one coalition S_i of
each size from 1 to m - 1, over m *columns*. A draw deals the players to the columns at random. With the centred
indicators x_i = 1{S_i} - |S_i| / m, any additive game h that has the right total, and any weights A_i that sum to zero
and have A_i . x_i = 1,

    f = h + sum_i A_i (o(S_i) - the odd part of h at S_i)

is unbiased for the Shapley values. A_i = x_i / |x_i|^2 gives the unbiased form of paired KernelSHAP (Covert and Lee
2021). Here the x_i are chosen to be nearly orthogonal, so f depends little on how good h is.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.support.arrays import SPLITMIX_STEP, Bits, Ints, Masks, Singles, n_words, scramble
from shapband.support.compiling import inlined, vectorised

Players = NDArray[np.uint32]

GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread most evenly around a circle."""
_MOST_SEARCHED, _SEARCH_PASSES = 256, 2
"""The search takes time in the cube of the columns. With more, the coalitions are shifts of one random ordering."""
_RIDGE = 1.0
"""Of the ridge weights. Less leans less on h, and amplifies what is not additive."""
_PORTIONS = 6
"""That a draw is evaluated in. More reach more background rows for the same evaluations, and take more arithmetic."""
_MOST_WORDS = 2**20
"""Of the coalitions in a portion."""
_LANES = 8
"""Vectors are padded to a multiple of this, which spares the compiled loops their slow tails."""

_scramble = inlined(scramble)


def padded(length: int) -> int:
    return -(-length // _LANES) * _LANES


class Matrices(NamedTuple):
    """A design, as the compiled loops read it. Unless it was searched, `load_pair` fills the first two's only row."""

    signs: Singles  # (pairs or 1, columns): 1{S_i} - 1/2
    weights: Singles  # (pairs or 1, columns): A_i
    ranks: Ints  # (0 or 2 columns,): pair i holds column c if ranks[c - i + m] < its size
    sizes: Ints  # (pairs,)
    precisions: Singles  # (pairs,): 1 / |x_i|^2


class PairDesign:
    """Any run of consecutive pairs, taken around the end, has sizes that are spread evenly."""

    def __init__(self, n_columns: int) -> None:
        m, self.n_columns, self.n_pairs = n_columns, n_columns, n_columns - 1
        smaller_sides = np.sort(np.minimum(np.arange(1, m), m - np.arange(1, m)))
        self.sizes = smaller_sides[(np.arange(m - 1) * GOLDEN % 1).argsort().argsort()]
        self.precisions = m / (self.sizes * (m - self.sizes))
        random = np.random.default_rng(m)
        self.orders = random.permutation(m)[None]
        """(pairs, columns): each row starts with its members. A single row serves pair i when shifted by i."""
        self.leakage = 1.0
        """With the ridge weights: the share of h's squared error that is left in f, after all the pairs."""
        self._searched: tuple[Matrices, Matrices] | None = None
        if m <= _MOST_SEARCHED:
            members = _nearly_orthogonal(self.sizes, random)
            self.orders = np.argsort(~members, axis=1, kind="stable")
            centred = members - self.sizes[:, None] / m
            plain = centred * self.precisions[:, None]
            ridge = np.linalg.solve(plain @ centred.T + _RIDGE * np.eye(m - 1), plain)
            ridge /= (ridge * centred).sum(axis=1, keepdims=True)
            self.leakage = np.square(ridge.T @ centred - np.eye(m) + 1 / m).sum() / (m - 1)
            self._searched = self._matrices(members - 0.5, plain), self._matrices(members - 0.5, ridge)

    def matrices(self, by_ridge: bool) -> Matrices:
        if self._searched:
            return self._searched[by_ridge]
        room = np.zeros((1, self.n_columns))
        return self._matrices(room, room)._replace(ranks=np.tile(self.orders[0].argsort(), 2))

    def _matrices(self, signs: np.ndarray, weights: np.ndarray) -> Matrices:
        both = np.zeros((2, len(signs), padded(self.n_columns)), np.float32)
        both[..., : self.n_columns] = signs, weights
        return Matrices(both[0], both[1], np.zeros(0, np.intp), self.sizes, self.precisions.astype(np.float32))


pair_design = lru_cache(32)(PairDesign)


class Designs:
    """The designs of a block's rows. Players are numbered up to `n_players`, which stands for nobody."""

    def __init__(self, n_columns: Ints, n_players: int) -> None:
        self.n_columns, self.n_players = n_columns, n_players
        counts = sorted(set(n_columns.tolist()))
        distinct, which = [pair_design(count) for count in counts], np.searchsorted(counts, n_columns)
        self.of_rows = [distinct[each] for each in which.tolist()]
        self.per_draw = np.maximum(
            np.clip((n_columns - 1) // 2, 1, _PORTIONS), (n_columns - 1) * n_words(n_players) // _MOST_WORDS
        )
        """Portions."""
        tables = [np.concatenate([design.sizes, design.orders.ravel()]) for design in distinct]
        self._table, self._starts = np.concatenate(tables), np.cumsum([0, *map(len, tables)])[which]

    def pairs_in(self, rows: Ints | int, n_portions: Ints) -> Ints:
        """In a scenario's first portions."""
        return n_portions * (self.n_columns[rows] - 1) // self.per_draw[rows]

    def deal(self, seeds: Bits, rows: Ints, scenarios: Ints, draws: Ints, active: Bits) -> tuple[Players, Ints]:
        """For these draws of these scenarios: the player in each column, and the pair that the draw starts from."""
        players = np.empty((len(rows), padded(self.n_columns[rows].max())), np.uint32)
        players.fill(self.n_players)
        starts = np.empty(len(rows), np.intp)
        _deal(seeds, self.n_columns, rows, scenarios, draws, active, self.n_players, players, starts)
        return players, starts

    def coalitions(
        self, seeds: Bits, rows: Ints, scenarios: Ints, numbers: Ints, active: Bits, limits: Ints
    ) -> tuple[Ints, Ints, Bits]:
        """For these portions, sorted by row: how many pairs each has, which is 0 once its row's limit is reached; which
        of the design's pairs they are; and their two sides, (pairs, 2, words)."""
        draws, places = np.divmod(numbers, self.per_draw[rows])
        players, starts = self.deal(seeds, rows, scenarios, draws, active)
        skipped = self.pairs_in(rows, places)
        counts = self.pairs_in(rows, places + 1) - skipped
        sides, pairs = np.zeros((counts.sum(), 2, active.shape[1]), np.uint64), np.empty(counts.sum(), np.intp)
        dealt = rows, players, active, starts + skipped
        total = _fill(
            self._table, self._starts, self.n_columns, self.n_players, *dealt, limits // 2, counts, sides, pairs
        )
        return counts, pairs[:total], sides[:total]


def _nearly_orthogonal(sizes: Ints, random: np.random.Generator) -> Masks:
    """(pairs, columns). Each coalition in turn swaps one member at a time, while that lowers the sum of its squared
    correlations with the others. All the numbers are whole, so every machine finds the same design."""
    m = len(sizes) + 1
    members = random.random((m - 1, m)).argsort(axis=1) < sizes[:, None]
    centred, weights = m * members - sizes[:, None], 4 * m * m // (sizes * (m - sizes))
    gram = np.einsum("i,ij,ik->jk", weights, centred, centred)
    for i in np.tile(sizes.argsort(kind="stable"), _SEARCH_PASSES).tolist():
        own = centred[i]
        gram -= weights[i] * np.outer(own, own)
        slope, curvature = 2 * gram @ own // m, gram.diagonal()
        while True:
            leaving = np.where(own > 0, curvature - slope, 2**62).argmin()
            changes = np.where(own < 0, curvature + slope - 2 * gram[leaving], 2**62)
            joining = changes.argmin()
            if changes[joining] + curvature[leaving] - slope[leaving] >= -1:  # the division may be 1 off
                break
            own[leaving] -= m
            own[joining] += m
            slope += 2 * (gram[joining] - gram[leaving])
        gram += weights[i] * np.outer(own, own)
    return centred > 0


@inlined
def _random_below(key: np.uint64, bound: int) -> np.uint64:
    return (_scramble(key) >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32)


@vectorised
def _deal(
    seeds: Bits,
    n_columns: Ints,
    rows: Ints,
    scenarios: Ints,
    numbers: Ints,
    active: Bits,
    n: int,
    players: Players,
    starts: Ints,
) -> None:
    """Fill the last two arrays, by the first steps of Fisher and Yates's shuffle."""
    for draw in range(len(scenarios)):
        seed, m = seeds[rows[draw]], n_columns[rows[draw]]
        key = _scramble(seed + np.uint64(1 + scenarios[draw] + (numbers[draw] << 32)) * SPLITMIX_STEP)
        starts[draw] = _random_below(key, m - 1)
        dealt = 0
        for player in range(n):
            if active[draw, player >> 6] >> np.uint64(player & 63) & np.uint64(1):
                players[draw, np.uint64(dealt)] = player
                dealt += 1
        for column in range(dealt - 1, -1, -1):
            key += SPLITMIX_STEP
            other = np.uint64(column) + _random_below(key, m - column)
            players[draw, column], players[draw, other] = players[draw, other], players[draw, column]


@vectorised
def _fill(
    table: Ints,
    starts: Ints,
    n_columns: Ints,
    n: int,
    rows: Ints,
    players: Players,
    active: Bits,
    first_pairs: Ints,
    affordable: Ints,
    counts: Ints,
    sides: Bits,
    pairs: Ints,
) -> int:
    """Write the portions' coalitions into `sides`, while their rows can afford them, and return the number of pairs.

    A row's design is in `table` from its start: the sizes, and then the orders. A pair that parts no active players is
    left out of `counts`, unless all its portion's are such: a row that asks for nothing is finished.
    """
    total = 0
    for portion in range(len(rows)):
        row, begun = rows[portion], total
        m, start, i = n_columns[row], starts[row], first_pairs[portion] % (n_columns[row] - 1)
        for left in range(counts[portion] if affordable[row] > 0 else 0, 0, -1):
            order, shift = (start + m - 1 + i * m, 0) if m <= _MOST_SEARCHED else (start + m - 1, i)
            for word in range(active.shape[1]):
                sides[total, 0, word] = 0
            for place in range(table[start + i]):
                column = table[np.uint64(order + place)] + shift
                player = players[portion, np.uint64(column - m * (column >= m))]
                is_real = np.uint64(player < n)
                sides[np.uint64(total), 0, is_real * (player >> np.uint64(6))] |= is_real << (player & np.uint64(63))
            inside = outside = np.uint64(0)
            for word in range(active.shape[1]):
                sides[total, 1, word] = sides[total, 0, word] ^ active[portion, word]
                inside |= sides[total, 0, word]
                outside |= sides[total, 1, word]
            pairs[total], i = i, i + 1 if i + 2 < m else 0
            total += int(((inside > 0) & (outside > 0)) | ((left == 1) & (total == begun)))
        affordable[row] -= total - begun
        total = total if affordable[row] >= 0 else begun
        counts[portion] = total - begun
    return total


@inlined
def load_pair(design: Matrices, pair: int) -> np.uint64:
    """The pair's row of the signs and weights."""
    if not len(design.ranks):
        return np.uint64(pair)
    m, size = len(design.ranks) // 2, design.sizes[pair]
    share, precision = np.float32(size / m), design.precisions[pair]
    for column in range(m):
        member = np.float32(design.ranks[np.uint64(column - pair + m)] < size)
        design.signs[0, column] = member - np.float32(0.5)
        design.weights[0, column] = (member - share) * precision
    return np.uint64(0)
