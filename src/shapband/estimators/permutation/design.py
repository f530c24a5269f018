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

from shapband.support.arrays import SPLITMIX_STEP, Bits, Floats, Ints, Masks, Singles, count_bits, n_words, scramble
from shapband.support.compiling import inlined, vectorised

Players = NDArray[np.uint32]

GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread most evenly around a circle."""
MOST_SEARCHED, _SEARCH_PASSES = 256, 2
"""The search takes time in the cube of the columns. With more, the coalitions are shifts of one random ordering."""
_ROUNDED_UP = np.r_[:25, np.repeat(np.r_[28:65:4], 4), np.repeat(np.r_[80:257:16], 16)]
"""The columns for each number of active players. Rounding saves searches."""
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
    """Designs, one after another, as the compiled loops read them.

    A design that was not searched stands alone, and `load_pair` fills the only row of its signs and weights.
    """

    signs: Singles  # (pairs or 1, columns): 1{S_i} - 1/2
    weights: Singles  # (pairs or 1, columns): A_i
    ranks: Ints  # (2 m,), or empty if searched: pair i holds column c if ranks[c - i + m] < its size
    sizes: Ints  # (pairs,)
    precisions: Singles  # (pairs,): 1 / |x_i|^2


class PairDesign:
    """Any run of consecutive pairs, taken around the end, has sizes that are spread evenly."""

    def __init__(self, n_columns: int) -> None:
        m = n_columns
        smaller_sides = np.sort(np.minimum(np.arange(1, m), m - np.arange(1, m)))
        self.sizes = smaller_sides[(np.arange(m - 1) * GOLDEN % 1).argsort().argsort()]
        self.precisions = m / (self.sizes * (m - self.sizes))
        random = np.random.default_rng(m)
        self.orders = random.permutation(m)[None]
        """(pairs, columns): each row starts with its members. A single row serves pair i when shifted by i."""
        self.signs: np.ndarray = np.zeros((1, m))
        self.plain = self.ridge = self.signs
        self.leakage = 1.0
        """With the ridge weights: the share of h's squared error that is left in f, after all the pairs."""
        if m <= MOST_SEARCHED:
            members = _nearly_orthogonal(self.sizes, random)
            self.orders, self.signs = np.argsort(~members, axis=1, kind="stable"), members - 0.5
            centred = members - self.sizes[:, None] / m
            self.plain = centred * self.precisions[:, None]
            ridge = np.linalg.solve(self.plain @ centred.T + _RIDGE * np.eye(m - 1), self.plain)
            self.ridge = ridge / (ridge * centred).sum(axis=1, keepdims=True)
            self.leakage = np.square(self.ridge.T @ centred - np.eye(m) + 1 / m).sum() / (m - 1)


pair_design = lru_cache(128)(PairDesign)


def matrices_for(n_columns: Ints, by_ridge: bool) -> tuple[Matrices, Ints, float]:
    """For draws with so many columns: their designs, where each one's starts, and the most leakage."""
    counts = np.bincount(n_columns).nonzero()[0]
    matrices, leakage = _stacked(tuple(counts.tolist()), by_ridge)
    if len(matrices.ranks):  # its rows are written to, and threads share the cache
        matrices = matrices._replace(signs=matrices.signs.copy(), weights=matrices.weights.copy())
    return matrices, ((counts - 1).cumsum() - (counts - 1))[counts.searchsorted(n_columns)], leakage


@lru_cache(64)
def _stacked(counts: tuple[int, ...], by_ridge: bool) -> tuple[Matrices, float]:
    designs = [pair_design(count) for count in counts]
    both, start = np.zeros((2, sum(len(design.signs) for design in designs), padded(counts[-1])), np.float32), 0
    for design, count in zip(designs, counts, strict=True):
        both[:, start : start + len(design.signs), :count] = design.signs, design.ridge if by_ridge else design.plain
        start += len(design.signs)
    ranks = np.tile(designs[0].orders[0].argsort(), 2 * (counts[0] > MOST_SEARCHED))
    sizes = np.concatenate([design.sizes for design in designs])
    precisions = np.concatenate([design.precisions for design in designs]).astype(np.float32)
    leakage = max(design.leakage for design in designs) if by_ridge else 1.0
    return Matrices(both[0], both[1], ranks, sizes, precisions), leakage


class Shapes(NamedTuple):
    """Of the draws of some scenarios."""

    n_columns: Ints
    n_portions: Ints

    def pairs_in(self, n_portions: Ints) -> Ints:
        """In each scenario's first portions."""
        return n_portions * (self.n_columns - 1) // self.n_portions


class Dealer:
    """Gives each scenario of a block's rows a design. `n_players` stands for nobody, in a column that is left over.

    `most_active`, (rows,), bounds the number of active players, and `n_active`, (rows, any), is a sample of it.
    """

    def __init__(self, n_players: int, most_active: Ints, n_active: Ints) -> None:
        self.n_players, self.most_columns = n_players, np.maximum(most_active, 2)
        self.least_columns = np.where(self.most_columns > MOST_SEARCHED, self.most_columns, 2)
        """A row with a scenario too wide to search for has one design for all."""
        rows = np.arange(len(n_active))[:, None]
        usual = self._n_columns(rows, n_active).mean(axis=1) - 1
        self.usual_portions = np.maximum(np.clip(usual // 2, 1, _PORTIONS), usual * n_words(n_players) // _MOST_WORDS)
        self.portion_pairs = usual / self.usual_portions
        shapes = self.shapes(rows, n_active)
        asked = (1 - 2 / (np.maximum(n_active, 2) + 1)) * (shapes.n_columns + 1)
        self.portion_costs: Floats = 2 * (asked / shapes.n_portions).mean(axis=1)
        """About, since a pair that parts no active players costs nothing."""

    def shapes(self, rows: Ints | int, n_active: Ints) -> Shapes:
        n_columns = self._n_columns(rows, n_active)
        return Shapes(n_columns, np.maximum((n_columns - 1) / self.portion_pairs[rows] + 0.5, 1).astype(np.intp))

    def _n_columns(self, rows: Ints | int, n_active: Ints) -> Ints:
        rounded = _ROUNDED_UP[np.minimum(n_active, MOST_SEARCHED)]
        return np.maximum(np.minimum(rounded, self.most_columns[rows]), self.least_columns[rows])

    def deal(self, seeds: Bits, scenarios: Ints, draws: Ints, active: Bits, n_columns: Ints) -> tuple[Players, Ints]:
        """For these draws of these scenarios: the player in each column, and the pair that the draw starts from."""
        players, starts = np.empty((len(seeds), padded(n_columns.max())), np.uint32), np.empty(len(seeds), np.intp)
        players.fill(self.n_players)
        _deal(seeds, scenarios, draws, active, n_columns, self.n_players, players, starts)
        return players, starts

    def coalitions(
        self, seeds: Bits, rows: Ints, scenarios: Ints, numbers: Ints, active: Bits, limits: Ints
    ) -> tuple[Ints, Ints, Bits]:
        """For these portions, sorted by row: how many pairs each has, which is 0 once its row's limit is reached; which
        of the design's pairs they are; and their two sides, (pairs, 2, words)."""
        shapes = self.shapes(rows, count_bits(active))
        draws, places = np.divmod(numbers, shapes.n_portions)
        players, starts = self.deal(seeds[rows], scenarios, draws, active, shapes.n_columns)
        skipped = shapes.pairs_in(places)
        counts = shapes.pairs_in(places + 1) - skipped

        table_starts = np.bincount(shapes.n_columns)
        distinct = table_starts.nonzero()[0]
        tables = [np.append(each.sizes, each.orders) for each in map(pair_design, distinct.tolist())]
        table_starts[distinct] = np.cumsum([0, *map(len, tables[:-1])])
        sides, pairs = np.empty((counts.sum(), 2, active.shape[1]), np.uint64), np.empty(counts.sum(), np.intp)
        dealt = shapes.n_columns, self.n_players, rows, players, active, starts + skipped
        total = _fill(np.concatenate(tables), table_starts, *dealt, limits // 2, counts, sides, pairs)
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
    seeds: Bits, scenarios: Ints, numbers: Ints, active: Bits, n_columns: Ints, n: int, players: Players, starts: Ints
) -> None:
    """Fill the last two arrays, by the first steps of Fisher and Yates's shuffle."""
    for draw in range(len(scenarios)):
        seed, m = seeds[draw], n_columns[draw]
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

    The design of m columns is in `table` from `starts[m]`: the sizes, and then the orders. A pair that parts no active
    players is left out of `counts`, unless all its portion's are such: a row that asks for nothing is finished.
    """
    total = 0
    for portion in range(len(rows)):
        row, begun = rows[portion], total
        m = n_columns[portion]
        start, i = starts[m], first_pairs[portion] % (m - 1)
        for left in range(counts[portion] if affordable[row] > 0 else 0, 0, -1):
            order, shift = (start + m - 1 + i * m, 0) if m <= MOST_SEARCHED else (start + m - 1, i)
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
