"""Sampling without replacement, stratified by coalition size. A unit is a coalition, or a complementary pair.

`Strata` draws distinct units of given sizes, `next_strata` says which sizes come next, and `StratifiedSample` joins the
two where the shares never change. `StratifiedRun` keeps the units and payoffs of the estimators that sample this way.

A unit is kept as three numbers, from which `masks_of` builds its mask. So memory is linear in the players.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import comb

import numpy as np

from shapband.estimators.coalitions import Task
from shapband.support.arrays import SPLITMIX_STEP, Floats, Ints, Masks, n_words, pack, scramble, unpack

MOST_COUNTED = 2**62
"""Populations are capped here. A million draws from such a stratum hold a repeat once in ten million runs."""
CHUNK = 2**18
"""Elements in a working array: few enough to stay in cache."""
GROWTH = 0.4
"""A round adds this share of the sample so far, so a run overshoots its goal by about a fifth."""
ROUND_BYTES = 2**25
"""The most that one request's masks may take."""
MOST_STORED_PLAYERS = 1024
"""Up to so many, a run also stores its masks, which is quicker than building them for each estimate."""

Units = Ints
"""(units, 3): the size, a code and a start. Where a stratum's population is under the cap, the code is the unit's rank
in it. Elsewhere it seeds a circular ordering of the players, and the unit is those from the start on."""


@lru_cache(maxsize=64)
def _binomials(n_players: int) -> Ints:
    """C(p, j) at [j, p], capped, for every j up to n/2 at which C(n, j) can be under the cap."""
    table = [[min(comb(p, j), MOST_COUNTED) for p in range(n_players + 1)] for j in range(min(n_players // 2, 33) + 1)]
    return np.array(table, np.intp)


def needed_sizes(weights: Floats) -> Masks:
    """For the sizes 1 to n - 1, whether an index with these weights depends on their payoffs."""
    return weights[:-1] + weights[1:] > 0


def populations(n_players: int, paired: bool) -> Ints:
    """How many units each stratum holds. Stratum h has the coalitions of h + 1 players, with complements if paired."""
    sizes = np.arange(1, n_players // 2 + 1 if paired else n_players)
    table = _binomials(n_players)[:, -1]
    smaller = np.minimum(sizes, n_players - sizes)
    counts = np.where(smaller < len(table), table[np.minimum(smaller, len(table) - 1)], MOST_COUNTED)
    return np.where(paired & (2 * sizes == n_players) & (counts < MOST_COUNTED), counts // 2, counts)


class Strata:
    """Uniform draws without replacement within each size, until none is left. A pair is given by its smaller side."""

    def __init__(self, n_players: int, rng: np.random.Generator, *, paired: bool) -> None:
        self.n_players, self.rng, self.paired = n_players, rng, paired
        self.populations = populations(n_players, paired)
        self.counts = np.zeros_like(self.populations)
        self._taken = [np.zeros(0, np.intp)] * len(self.counts)

    def draw(self, strata: Ints) -> Units:
        """One new unit for each entry. The result depends on how draws are split over calls, so cut it afterwards."""
        wanted, codes = np.bincount(strata, minlength=len(self.counts)), np.zeros_like(strata)
        places = np.split(np.argsort(strata, kind="stable"), np.cumsum(wanted)[:-1])
        for h in np.flatnonzero((wanted > 0) & (self.populations < MOST_COUNTED)):
            taken = self._taken[h]
            among_free = self.rng.choice(self.populations[h] - len(taken), wanted[h], replace=False)
            codes[places[h]] = new = among_free + np.searchsorted(taken - np.arange(len(taken)), among_free, "right")
            self._taken[h] = np.sort(np.concatenate([taken, new]))
        is_seeded = self.populations[strata] == MOST_COUNTED
        codes[is_seeded] = self.rng.integers(2**63, size=np.count_nonzero(is_seeded))
        self.counts += wanted
        return np.column_stack([strata + 1, codes, np.zeros_like(strata)])

    def exclude(self, units: Units) -> None:
        """Count distinct units that were chosen some other way, so that they are never drawn."""
        strata = units[:, 0] - 1
        self.counts += np.bincount(strata, minlength=len(self.counts))
        for h in np.unique(strata[self.populations[strata] < MOST_COUNTED]):
            self._taken[h] = np.sort(np.concatenate([self._taken[h], units[strata == h, 1]]))


def is_ranked(n_players: int, sizes: Ints | int) -> Masks:
    """Whether the units of these sizes have ranks for codes."""
    table = _binomials(n_players)[:, -1]
    return table[np.minimum(np.minimum(sizes, n_players - sizes), len(table) - 1)] < MOST_COUNTED


def pairs_of(members: Ints, n_players: int) -> Units:
    """The pairs whose smaller sides have these players, (pairs, size). The size must be a ranked one."""
    count, size = members.shape
    ranks = _binomials(n_players)[np.arange(1, size + 1), np.sort(members)].sum(axis=1)
    if 2 * size == n_players:  # complements have mirrored ranks
        ranks = np.minimum(ranks, _binomials(n_players)[size, -1] - 1 - ranks)
    return np.column_stack([np.full(count, size), ranks, np.zeros_like(ranks)])


def masks_of(units: Units, n_players: int) -> Masks:
    masks = np.empty((len(units), n_players), np.bool_)
    for part in chunks(len(units), n_players):
        ranked, (sizes, codes, starts) = is_ranked(n_players, units[part, 0]), units[part].T
        masks[part][ranked] = _unrank(codes[ranked], sizes[ranked], n_players)
        masks[part][~ranked] = _arcs(codes[~ranked], starts[~ranked], sizes[~ranked], n_players)
    return masks


def _unrank(ranks: Ints, sizes: Ints, n_players: int) -> Masks:
    """The combinatorial number system. At half size, the lower half of the ranks lacks the last player."""
    smaller = np.minimum(sizes, n_players - sizes)
    order = np.argsort(-smaller)
    left, masks = ranks[order], np.zeros((len(ranks), n_players), np.bool_)
    for j in range(smaller.max(initial=0), 0, -1):
        column, live = _binomials(n_players)[j], np.count_nonzero(smaller >= j)
        player = np.searchsorted(column, left[:live], "right") - 1
        left[:live] -= column[player]
        masks[order[:live], player] = True
    return masks ^ (sizes > smaller)[:, None]


def _arcs(seeds: Ints, starts: Ints, sizes: Ints, n_players: int) -> Masks:
    """A seed gives each player a distinct key. Unsigned subtraction wraps around, as the ordering does."""
    seeds, which = np.unique(seeds, return_inverse=True)
    keys = scramble(seeds.astype(np.uint64)[:, None] + np.arange(n_players, dtype=np.uint64) * SPLITMIX_STEP)
    first, beyond = np.sort(keys)[which, [starts, (starts + sizes) % n_players], None]
    return keys[which] - first < beyond - first


def next_strata(
    shares: Floats, populations: Ints, counts: Ints, wanted: int, *, floor: int = 0, wallenius: bool = False
) -> Ints:
    """The strata of the next `wanted` units, or of all that are left, in an order whose every prefix is well shared.

    This is Webster's divisor method. A stratum's due grows with time at the rate of its share, which must be positive,
    and it gets a unit whenever the due, rounded to nearest, goes up. So no stratum ever loses a unit as the total
    grows. Every stratum first gets `floor` units. With `wallenius` the rate falls as the stratum empties, and the dues
    are the means of weighted sampling without replacement.
    """
    wanted = min(wanted, int(np.minimum(populations - counts, wanted).sum()))
    time = (counts.sum() + wanted) / shares.sum()
    while True:
        due = -populations * np.expm1(-shares * time / populations) if wallenius else shares * time
        reached = np.clip(np.maximum(np.floor(due + 0.5), floor), counts, counts + wanted).astype(np.intp)
        extra = np.minimum(reached, populations) - counts
        if extra.sum() >= wanted:
            break
        time *= 1.5
    strata = np.repeat(np.arange(len(shares)), extra)
    before = np.arange(len(strata)) + (counts + extra - np.cumsum(extra))[strata]
    due = before + 0.5
    if wallenius:
        due = -populations[strata] * np.log1p(-due / populations[strata])
    return strata[np.argsort(np.where(before < floor, before - floor, due / shares[strata]), kind="stable")[:wanted]]


class StratifiedSample:
    """An endless stratified sample. It is the same sequence however it is taken."""

    def __init__(self, strata: Strata, shares: Floats, *, floor: int = 0, wallenius: bool = False) -> None:
        self.strata, self.shares, self.floor, self.wallenius = strata, shares, floor, wallenius
        self._ahead = np.zeros((0, 3), np.intp)

    def take(self, count: int) -> Units:
        """The next `count` units, or all that are left."""
        strata = self.strata
        while len(self._ahead) < count and (strata.counts < strata.populations).any():
            step = max(256, int(strata.counts.sum()) // 2)
            turns = next_strata(
                self.shares, strata.populations, strata.counts, step, floor=self.floor, wallenius=self.wallenius
            )
            self._ahead = np.concatenate([self._ahead, strata.draw(turns)])
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return taken

    def take_masks(self, count: int) -> Masks:
        return masks_of(self.take(count), self.strata.n_players)


@dataclass(frozen=True)
class LinearDesign:
    """Coalitions, and a linear rule for their payoffs that is unbiased once the players are relabelled at random."""

    masks: Masks
    on_payoffs: Floats
    """(coalitions, players): the weight in each value of each payoff, less the empty coalition's."""
    on_total: Floats
    """(players,): the same for the full coalition."""


class StratifiedRun(ABC):
    """A run whose units, coalitions or complementary pairs, are distinct and uniform within each size."""

    def __init__(self, task: Task, *, paired: bool) -> None:
        self.task, self.sides = task, 1 + paired
        self.populations = populations(task.n_players, paired)
        self.counts = np.zeros_like(self.populations)
        self.units = np.zeros((0, 3), np.intp)
        self.strata = self.units[:, 0]
        self.bits = np.zeros((0, n_words(task.n_players)), np.uint64)
        self.payoffs = np.zeros((0, self.sides, len(task.empty)))
        """Less the empty coalition's, so that a large offset costs no precision."""
        self._round = self.units
        """What is left of it."""

    @abstractmethod
    def next_round(self) -> Units:
        """New units, in an order whose every prefix is a good sample. A pair is given by its smaller side."""

    def round_size(self) -> int:
        return max(int(GROWTH * len(self.units)), 2)

    def is_mid_round(self) -> bool:
        return bool(len(self._round))

    def ask(self, limit: int) -> Masks:
        if not len(self._round):
            self._round = self.next_round()
        n = self.task.n_players
        self._asked = masks_of(self._round[: min(limit, self.batch_size()) // self.sides], n)
        return with_complements(self._asked) if self.sides == 2 else self._asked

    def batch_size(self) -> int:
        return ROUND_BYTES // self.task.n_players

    def tell(self, payoffs: Floats) -> None:
        units, self._round = np.split(self._round, [len(payoffs) // self.sides])
        self.units = np.concatenate([self.units, units])
        self.strata = self.units[:, 0] - 1
        self.counts = np.bincount(self.strata, minlength=len(self.counts))
        if self.task.n_players <= MOST_STORED_PLAYERS:
            self.bits = np.concatenate([self.bits, pack(self._asked)])
        told = (payoffs - self.task.empty).reshape(len(units), *self.payoffs.shape[1:])
        self.payoffs = np.concatenate([self.payoffs, told])

    @property
    def total(self) -> Floats:
        return self.task.full - self.task.empty

    @property
    def unsampled(self) -> Floats:
        """Each stratum's finite-population correction."""
        return 1 - self.counts / self.populations

    def bands(self) -> list[slice]:
        """The strata, so few at a time that an array of them by the players is small."""
        return chunks(len(self.counts), self.task.n_players)

    def parts(self, width: int = 1, band: slice = slice(0, 2**31)) -> Iterator[tuple[Ints, Ints, Masks]]:
        """A band's units in order of stratum, a few at a time: their positions, strata within the band, and masks."""
        n, order = self.task.n_players, np.flatnonzero((band.start <= self.strata) & (self.strata < band.stop))
        order = order[np.argsort(self.strata[order].astype(np.min_scalar_type(len(self.counts))), kind="stable")]
        for part in chunks(len(order), n * width):
            at = order[part]
            masks = unpack(self.bits[at], n) if len(self.bits) else masks_of(self.units[at], n)
            yield at, self.strata[at] - band.start, masks

    def means(self, per_unit: Floats) -> Floats:
        """Column means by stratum; 0 in a stratum without units."""
        sums = [np.bincount(self.strata, column, len(self.counts)) for column in per_unit.T]
        return np.transpose(sums) / self.counts.clip(1)[:, None]

    def member_sums(self, per_unit: Floats, band: slice) -> tuple[Floats, Floats]:
        """By stratum of the band and player: how many units hold the player, and the column sums over those."""
        columns = np.column_stack([np.ones(len(per_unit)), per_unit])
        sums = np.zeros((len(self.counts[band]), self.task.n_players, columns.shape[1]))
        for at, strata, masks in self.parts(band=band):
            members, rows = masks.T.astype(float), columns[at]
            for h, run in stratum_slices(strata):
                sums[h] += members[:, run] @ rows[run]
        return sums[..., 0], sums[..., 1:]

    def largest_step(self) -> Floats:
        """The most that mean payoff moves between neighbouring sizes. Some player's gain is at least as large."""
        n = self.task.n_players
        by_size, sizes = np.zeros((n + 1, len(self.total))), np.arange(1, len(self.counts) + 1)
        by_size[n - sizes] = self.means(self.payoffs[:, -1])
        by_size[sizes], by_size[n] = self.means(self.payoffs[:, 0]), self.total
        seen = np.unique(np.r_[0, sizes[self.counts > 0], n])
        seen = np.union1d(seen, n - seen) if self.sides == 2 else seen
        return np.abs(np.diff(by_size[seen], axis=0) / np.diff(seen)[:, None]).max(axis=0)


def stratum_slices(strata: Ints) -> Iterator[tuple[int, slice]]:
    """Each stratum of a sorted array, and where it lies."""
    edges = [0, *(np.flatnonzero(np.diff(strata)) + 1).tolist(), len(strata)]
    return ((strata[edges[k]], slice(edges[k], edges[k + 1])) for k in range(len(edges) - 1))


def with_complements(masks: Masks) -> Masks:
    """Each mask followed by its complement."""
    return np.stack([masks, ~masks], axis=1).reshape(-1, masks.shape[1])


def request_length(n_players: int) -> int:
    """How many packed coalitions fit in ROUND_BYTES."""
    return ROUND_BYTES // (8 * n_words(n_players))


def chunks(length: int, width: int) -> list[slice]:
    """Slices of rows that make arrays of about CHUNK elements, yet tall enough for a fast matrix product."""
    step = max(CHUNK // width, min(2**21 // width, 256), 16)
    return [slice(start, start + step) for start in range(0, length, step)]
