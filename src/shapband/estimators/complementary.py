"""Shapley values from complementary contributions, u(S) = v(S) - v(all but S), with even or Neyman allocation.

A cell is the mean of u over the coalitions of one size s that hold one player i, and

    value_i = (1/n) sum over s = 1..n of cell(i, s)

(Zhang, Sun, Liu, Xiong, Pei and Ren 2023, Efficient sampling approaches to Shapley value approximation). One pair feeds
a cell of every player.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import ClassVar, NamedTuple

import numpy as np

from shapband.core.index import Index
from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import CoalitionEstimator, Task
from shapband.estimators.strata import (
    GROWTH,
    LinearDesign,
    Strata,
    StratifiedRun,
    Units,
    is_ranked,
    masks_of,
    next_strata,
    pairs_of,
    populations,
    with_complements,
)
from shapband.estimators.variance import ErrorTerms, exactly, restore_total, with_floor, without_errors
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import check_count

SMOOTHING = (0.3, 0.4, 0.3)
"""Of a size's variance with its neighbours'. A size whose own luck set its sample would keep its low means and dilute
its high ones."""


@dataclass(frozen=True)
class Complementary(CoalitionEstimator):
    """Shapley values from complementary contributions, v(S) - v(all but S), spread evenly over the sizes.

    It fits no model of the game, and has no settings. The first pairs are chosen so that every player is in two
    coalitions of every size, which takes about 4 n ln(n) evaluations for n players. A smaller budget, down to 4,
    gives an estimate whose errors are unknown (NaN).

    See Also
    --------
    Neyman : The same, with more pairs for the sizes whose contributions vary most.

    References
    ----------
    Zhang, Sun, Liu, Xiong, Pei and Ren (2023), Efficient sampling approaches to Shapley value approximation.

    Examples
    --------
    >>> import shapband
    >>> result = shapband.estimate(lambda masks: masks.sum(axis=1) ** 2, 12, method="complementary", budget=400)
    >>> round(float(result.values[0]), 6)
    12.0
    """

    name: ClassVar[str] = "complementary"

    def least_coalitions(self, n_players: int) -> int:
        return 2 * sum(cover_length(n_players, size) * min(size, 2) for size in range(1, n_players // 2 + 1))

    def start(self, task: Task) -> "ComplementaryRun":
        return ComplementaryRun(task)

    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign:
        return cell_design(next(covering_rounds(len(index.weights), 2, rng)), len(index.weights))


@dataclass(frozen=True)
class Neyman(Complementary):
    """Complementary contributions, with more pairs for the sizes whose contributions vary most.

    It pays where a few sizes hold most of the variation, as in votes. A budget that ends in the first phase gives the
    complementary estimate of the pairs drawn.

    Parameters
    ----------
    m_init : int, default 2
        The first phase puts every player in this many coalitions of every size. A variance needs two, so 1 acts as 2.
        Each later round is shared out by the standard deviations seen so far.

    See Also
    --------
    NeymanSteps : The two phases as two batches, for those who evaluate coalitions themselves.

    References
    ----------
    Zhang, Sun, Liu, Xiong, Pei and Ren (2023), Efficient sampling approaches to Shapley value approximation.

    Examples
    --------
    >>> import numpy as np
    >>> import shapband
    >>> votes = np.array([7] * 5 + [1] * 10)
    >>> result = shapband.estimate(lambda masks: masks @ votes >= 39, 15, method=shapband.Neyman(4), budget=2000)
    >>> round(float(result.values.sum()), 6)
    1.0
    """

    name: ClassVar[str] = "neyman"
    m_init: int = 2

    def __post_init__(self) -> None:
        check_count("m_init", self.m_init)

    def start(self, task: Task) -> "NeymanRun":
        return NeymanRun(task, self.m_init)

    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign:
        n = len(index.weights)
        return cell_design(np.concatenate(list(covering_rounds(n, self.m_init, rng))), n)


def cell_design(pairs: Units, n_players: int) -> LinearDesign:
    """The cell means of some pairs that feed every cell."""
    masks, n = with_complements(masks_of(pairs, n_players)), n_players
    sizes, members = masks.sum(axis=1), masks.astype(float)
    cells = np.zeros((n, n))
    np.add.at(cells, sizes, members)
    shares = members / (n * cells[sizes])
    return LinearDesign(masks, shares - shares[np.arange(len(masks)) ^ 1], np.full(n, 1 / n))


def cover_length(n_players: int, size: int) -> int:
    """How many pairs it takes to feed every cell of one size."""
    return 1 if 2 * size == n_players else -(-n_players // size)


def cover(n_players: int, size: int, rng: np.random.Generator) -> Units:
    """A random ordering cut into blocks, of which the last wraps around."""
    if is_ranked(n_players, size):
        return pairs_of(_blocks(n_players, size, rng), n_players)
    starts = size * np.arange(cover_length(n_players, size))
    return np.column_stack([np.full_like(starts, size), np.full_like(starts, rng.integers(2**63)), starts])


def _blocks(n_players: int, size: int, rng: np.random.Generator) -> Ints:
    return np.resize(rng.permutation(n_players), (cover_length(n_players, size), size))


def _layers(n_players: int, size: int, room: float, rng: np.random.Generator) -> Iterator[Units]:
    """Distinct pairs of one size. After k layers each cell is filled k times, or as often as it has `room` for.

    The first two layers are whole covers. Later ones keep only the blocks that are new and needed.
    """
    while not is_ranked(n_players, size):  # too many for a repeat
        yield cover(n_players, size, rng)
    filled, taken = np.zeros(n_players, np.intp), np.zeros((0, 3), np.intp)
    for times in count(1):
        before = len(taken)
        while (is_short := filled < min(times, room)).any():
            blocks = _blocks(n_players, size, rng)
            pairs = pairs_of(blocks, n_players)
            is_kept = ~np.isin(pairs[:, 1], taken[:, 1])
            is_kept &= is_kept.all() if times <= 2 else is_short[blocks].any(axis=1) | (2 * size == n_players)
            taken = np.r_[taken, pairs[is_kept]]
            filled += is_kept.sum() if 2 * size == n_players else np.bincount(blocks[is_kept].ravel(), None, n_players)
        yield taken[before:]


def covering_rounds(n_players: int, depth: int, rng: np.random.Generator) -> Iterator[Units]:
    """Distinct pairs. The first round fills every cell twice, and later ones add layer after layer, up to `depth`.

    No step favours a player, so every cell's mean stays unbiased.
    """
    rooms = np.rint(cell_populations(n_players)[:, 1])
    layers = zip(*(_layers(n_players, size, room, rng) for size, room in enumerate(rooms, 1)), strict=True)
    kept = [*next(layers), *next(layers)]
    # Within a layer the sizes take turns, so that a budget that ends in it has some pairs of each.
    turns = [k // len(rooms) + np.linspace(0, 1, len(pairs), endpoint=False) for k, pairs in enumerate(kept)]
    yield np.concatenate(kept)[np.argsort(np.concatenate(turns), kind="stable")]
    n_given, kept = sum(map(len, kept)), []
    for layer in islice(layers, int(np.clip(rooms.max(), 2, max(depth, 2))) - 2):
        kept += layer
        if (n_kept := sum(map(len, kept))) >= GROWTH * n_given:
            yield np.concatenate(kept)
            n_given, kept = n_given + n_kept, []
    if sum(map(len, kept)):
        yield np.concatenate(kept)


def cell_populations(n_players: int) -> Floats:
    """By stratum, how many pairs can feed a player's cell from outside the smaller side, and from inside it."""
    inside = np.arange(1, n_players // 2 + 1) / n_players
    shares = np.where(inside[:, None] == 0.5, 1, np.column_stack([1 - inside, inside]))
    return populations(n_players, paired=True).astype(float)[:, None] * shares


class BandCells(NamedTuple):
    """Of a band of strata: by stratum, side (outside, inside) and player."""

    band: slice
    counts: Floats
    means: Floats
    """Of the smaller side's contribution, so an outsider's cell holds the negative. The last axis is the outputs'."""


class ComplementaryRun(StratifiedRun):
    def __init__(self, task: Task, depth: int = 2) -> None:
        super().__init__(task, paired=True)
        self.covering = covering_rounds(task.n_players, depth, task.rng)
        self.source = Strata(task.n_players, task.rng, paired=True)

    def next_round(self) -> Units:
        covering = next(self.covering, None)
        if covering is None:
            return self.source.draw(next_strata(self.shares(), self.populations, self.counts, self.round_size()))
        self.source.exclude(covering)
        self.covered = self.source.counts.copy()
        return covering

    def shares(self) -> Floats:
        return np.ones(len(self.counts))

    def cells(self) -> Iterator[BandCells]:
        """An empty cell takes the mean of its stratum over all players."""
        contributions = self.payoffs[:, 0] - self.payoffs[:, 1]
        stratum_means = self.means(contributions)
        for band in self.bands():
            inside, sums = self.member_sums(contributions - stratum_means[self.strata], band)
            counts, means = np.stack([self.counts[band, None] - inside, inside], axis=1), stratum_means[band].copy()
            totals = np.stack([-sums, sums], axis=1) + counts[..., None] * means[:, None, None]
            if 2 * band.stop >= self.task.n_players and self.task.n_players % 2 == 0:
                # At half size both sides feed the same cell.
                counts[-1], totals[-1], means[-1] = self.counts[-1], totals[-1] - totals[-1, ::-1], 0
            is_filled = counts[..., None] > 0
            yield BandCells(band, counts, np.where(is_filled, totals / counts.clip(1)[..., None], means[:, None, None]))

    def deviations(self, cells: BandCells, shares: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Strata within the band, and each pair's deviation from every player's cell mean.

        They are scaled so that a cell's squares sum to its share of the variance of its mean, s^2 / m.
        """
        means, scales = cells.means, np.sqrt(shares / np.maximum(cells.counts * (cells.counts - 1), 1))
        for at, h, masks in self.parts(means.shape[-1], cells.band):
            contributions = self.payoffs[at, :1] - self.payoffs[at, 1:]
            centre = np.where(masks[..., None], means[h, 1], means[h, 0])
            yield h, (contributions - centre) * np.where(masks, scales[h, 1], -scales[h, 0])[..., None]

    def estimate(self) -> Estimate:
        """Var(value_i) = (1/n^2) sum over cells of (1 - m/N) s^2 / m, for m of a cell's N pairs with variance s^2."""
        n, sizes = self.task.n_players, np.arange(1, len(self.counts) + 1)
        values, room = np.tile(self.total / n, (n, 1)), cell_populations(n)[..., None]
        # The blocks of a covering round split the players, so a player's two cells of that size err together.
        together = 1 + np.minimum(self.covered / self.counts.clip(1), 1) * sizes / (n - sizes) * (2 * sizes < n)
        errors, has_errors, unit_variance = ErrorTerms(values.shape), True, 0.0
        for cells in self.cells():
            band, counts, means = cells
            values += np.tensordot(np.where(2 * sizes[band] == n, 0.5, 1) / n, means[:, 1] - means[:, 0], 1)
            has_errors &= bool((counts >= np.minimum(np.rint(room[band]), 2)).all())
            if has_errors:
                unsampled = np.maximum(1 - counts / room[band], 0) * (self.unsampled[band] > 0)[:, None, None]
                unit_variance += (unsampled / counts.clip(1)).sum() / n**3
                for _, terms in self.deviations(cells, together[band, None, None] * unsampled / n**2):
                    errors.add(terms)
        if not self.unsampled.any():
            return exactly(values)
        if not has_errors:
            return without_errors(values + (self.total - values.sum(axis=0)) / n)
        estimate = restore_total(errors.estimate(values), self.total)
        # Room for one unseen contribution, as large as the largest step between sizes.
        unseen = self.largest_step() ** 2 * unit_variance / len(self.strata)
        return with_floor(estimate, np.maximum(estimate.variance.mean(axis=0), unseen))


class NeymanRun(ComplementaryRun):
    def shares(self) -> Floats:
        """A size's part of the variance is c / m, and Neyman's (1934) rule makes m proportional to the root of c."""
        variance = np.zeros(len(self.counts))
        for cells in self.cells():
            for h, terms in self.deviations(cells, np.ones(1)):
                variance[cells.band] += np.bincount(h, np.einsum("kio,kio->k", terms, terms), len(cells.counts))
        variance *= self.counts
        if len(variance) > 1:
            variance[1:] = np.convolve(np.pad(variance[1:], 1, "edge"), SMOOTHING, "valid")
        is_open = self.unsampled > 0
        spread = np.sqrt(variance) * is_open
        # Half goes evenly. Otherwise a size that showed no spread by chance would starve, and bias the values.
        return spread + spread[is_open].mean() if spread.any() else np.ones(len(spread))
