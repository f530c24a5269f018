"""Ways to get one unbiased draw of every player's value from a few coalitions in one scenario."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from shapband.core.index import Index
from shapband.estimators.complementary import cell_design, cover, cover_length
from shapband.estimators.strata import LinearDesign, populations
from shapband.support.arrays import Bits, Floats, Ints, Masks, n_words, pack, unpack

BANDS, LEVELS = 3, 4
"""Sizes are taken in bands, and spreads rounded to levels, so that rows share a few designs."""


@dataclass(frozen=True)
class PlannedDraws:
    """The coalitions of some draws, and what to do with their payoffs."""

    draws: Ints
    """Which draw each coalition belongs to."""
    coalitions: Callable[[slice], Bits]
    """Builds some of them. All of a wide game's at once would take memory quadratic in its players."""
    combine: Callable[[Floats, Floats], Floats]
    """From the coalitions' payoffs and each draw's full one, both less the empty one: (draws, players, outputs)."""


class DrawRule(Protocol):
    def costs(self, n_differing: Ints, index: Index) -> Ints: ...

    def plan(self, differs: Masks, keys: Bits, index: Index) -> PlannedDraws:
        """`differs` is (draws, players). `keys`, one column wider, are distinct and the only source of randomness."""


class Designer(Protocol):
    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign: ...


@dataclass(frozen=True)
class Gains:
    """Each player's marginal contribution v(S + i) - v(S), to a uniform S whose size is drawn by the index's weights.

    Take a random ordering and a size t. The first t players other than i are a uniform coalition for i, and all these
    lie within one step of two prefixes, so d differing players cost d + 1 evaluations. A mirror image doubles that and
    cancels pairwise interactions. Null players get exactly zero.
    """

    name: ClassVar[str] = "marginal_contributions"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf", "weights")

    def costs(self, n_differing: Ints, index: Index) -> Ints:
        return 2 * (n_differing + 1)

    def plan(self, differs: Masks, keys: Bits, index: Index) -> PlannedDraws:
        n_draws, n = differs.shape
        keys, differs = np.concatenate([keys, ~keys]), np.concatenate([differs, differs])
        edges = index.weights.cumsum()
        sizes = np.searchsorted(edges / edges[-1], to_unit_interval(keys[:, -1]), "right")
        orderings, keys = np.arange(len(keys)), keys[:, :-1]
        next_key = np.sort(keys, axis=1)[orderings, sizes, None]
        before, pivots = keys < next_key, np.argmax(keys == next_key, axis=1)
        shorter, longer = pack(before & differs), pack((keys <= next_key) & differs)
        ordering, player = np.nonzero(differs)
        leaves = before[ordering, player]

        def coalitions(part: slice) -> Bits:
            """The shorter prefixes, then each with one player added, or the longer one with one player removed."""
            at = slice(max(part.start - len(orderings), 0), max(part.stop - len(orderings), 0))
            flipped = np.where(leaves[at, None], longer[ordering[at]], shorter[ordering[at]])
            flipped[np.arange(len(flipped)), player[at] >> 6] ^= np.uint64(1) << (player[at] & 63).astype(np.uint64)
            return np.concatenate([shorter[part], flipped])

        def combine(payoffs: Floats, totals: Floats) -> Floats:
            of_shorter, of_flipped = np.split(payoffs, [len(orderings)])
            gains = np.zeros((len(orderings), n, payoffs.shape[1]))
            gains[ordering, player] = of_flipped - of_shorter[ordering]
            # The pivot's gain is the step from the shorter prefix to the longer one, which the others leave.
            gains[ordering[leaves], player[leaves]] = (
                gains[orderings, pivots][ordering[leaves]] - gains[ordering, player][leaves]
            )
            return (gains[:n_draws] + gains[n_draws:]) / 2

        return PlannedDraws(np.concatenate([orderings, ordering]) % n_draws, coalitions, combine)


@dataclass
class RelabelledDesign:
    """A method's smallest design, with the differing players dealt to its places at random."""

    designer: Designer
    designs: dict[int, LinearDesign] = field(default_factory=dict)

    def costs(self, n_differing: Ints, index: Index) -> Ints:
        widths, which = np.unique(_widths(n_differing, len(index.weights)), return_inverse=True)
        return np.array([len(self._design(width, index).masks) for width in widths.tolist()])[which]

    def plan(self, differs: Masks, keys: Bits, index: Index) -> PlannedDraws:
        n = differs.shape[1]
        widths, groups = _widths(differs.sum(axis=1), n), []
        for width in np.unique(widths).tolist():
            draws = np.flatnonzero(widths == width)
            # Players that do not differ fill the spare places.
            players = np.argsort(~differs[draws], axis=1, kind="stable")[:, :width]
            order = np.argsort(np.take_along_axis(keys[draws], players, axis=1), axis=1)
            groups.append((draws, np.take_along_axis(players, order, axis=1), self._design(width, index)))
        owners = [np.repeat(draws, len(design.masks)) for draws, _, design in groups]

        def combine(payoffs: Floats, totals: Floats) -> Floats:
            values = np.zeros((*differs.shape, payoffs.shape[1]))
            parts = np.split(payoffs, np.cumsum([len(part) for part in owners])[:-1])
            for (draws, players, design), part in zip(groups, parts, strict=True):
                found = np.tensordot(part.reshape(len(draws), -1, part.shape[1]), design.on_payoffs, (1, 0))
                found += totals[draws, :, None] * design.on_total
                values[draws[:, None], players] = found.transpose(0, 2, 1)
            return values * differs[..., None]

        coalitions = [_relabel(design.masks, players, n) for _, players, design in groups]
        return PlannedDraws(np.concatenate(owners), np.concatenate(coalitions).__getitem__, combine)

    def _design(self, width: int, index: Index) -> LinearDesign:
        if width not in self.designs:
            self.designs[width] = self.designer.design(index.among(width), np.random.default_rng(width))
        return self.designs[width]


def _widths(n_differing: Ints, n_players: int) -> Ints:
    """Rounded up to four significant bits, so that a wide table needs few designs."""
    step = 1 << np.maximum(np.frexp(n_differing)[1] - 4, 0)
    return np.clip(-(-n_differing // step) * step, 2, n_players)


def _relabel(masks: Masks, players: Ints, n_players: int) -> Bits:
    """Every mask for every draw, where `players[draw, place]` is the player in each of the masks' places."""
    bits = np.empty((len(players), len(masks), n_words(n_players)), np.uint64)
    by_place = np.vstack([masks.T, np.zeros(len(masks), np.bool_)])
    places = np.full((len(players), n_players), masks.shape[1])
    np.put_along_axis(places, players, np.arange(masks.shape[1]), axis=1)
    for draw in range(len(players)):
        bits[draw] = pack(np.ascontiguousarray(by_place[places[draw]].T))
    return bits.reshape(-1, bits.shape[2])


def to_unit_interval(keys: Bits) -> Floats:
    """Random bits as numbers in [0, 1)."""
    return (keys >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class NeymanCovers:
    """A designer that spends about what two covering rounds do, by the `spreads` of the bands."""

    spreads: tuple[int, ...]

    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign:
        n = len(index.weights)
        sizes = np.arange(1, n // 2 + 1)
        lengths = np.array([cover_length(n, size) for size in sizes.tolist()])
        # Under half size, a player's two cells err together. One cover is all there is of size 1.
        spreads = np.take(self.spreads, _band(sizes, n)) * np.where(2 * sizes < n, n / (n - sizes), 1)
        shares = spreads / np.sqrt(lengths)
        due = np.rint(shares * 2 * lengths[1:].sum() / max(shares[1:] @ lengths[1:], 1e-300) * (sizes > 1))
        depths = np.maximum(np.minimum(due, populations(n, paired=True) // lengths), 1).astype(np.intp)
        return cell_design(np.concatenate([cover(n, size, rng) for size in sizes.repeat(depths).tolist()]), n)


@dataclass
class NeymanPilot(RelabelledDesign):
    """The first phase of Neyman allocation: its draws show which sizes vary, and later ones cover those more often.

    Every design is unbiased, and a draw's design depends on earlier draws only, so the mean stays unbiased.
    """

    successors: dict[NeymanCovers, RelabelledDesign] = field(default_factory=dict)

    def allocate(self, planned: PlannedDraws, payoffs: Floats, n_players: int) -> RelabelledDesign:
        """The second phase, given some draws of the first."""
        sizes, others = unpack(planned.coalitions(slice(0, len(payoffs))), n_players).sum(axis=1).reshape(-1, 2).T
        _, group, members = np.unique(planned.draws[::2] * n_players + sizes, return_inverse=True, return_counts=True)
        contributions = payoffs[::2] - payoffs[1::2]
        means = np.transpose([np.bincount(group, column) / members for column in contributions.T])
        bands = _band(sizes, sizes + others)
        squares = np.bincount(bands, np.square(contributions - means[group]).sum(axis=1), BANDS)
        spreads = np.sqrt(squares / np.maximum(np.bincount(bands, 1 - 1 / members[group], BANDS), 1))
        levels = np.maximum(np.rint(LEVELS * spreads / (spreads.max() or 1)), 1)
        designer = NeymanCovers(tuple(levels.astype(int).tolist()))
        return self.successors.setdefault(designer, RelabelledDesign(designer))


def _band(sizes: Ints, n_players: Ints | int) -> Ints:
    return (2 * BANDS * sizes - 1) // n_players
