"""A draw: one row's values along a random ordering and its reverse, each with a few background rows.

The background rows come in independent *groups*. A group has one row from each stratum of the background, so its
weighted mean prediction is unbiased for m(S). A loss of a mean is not a mean of losses, so the loss of 2^l groups'
mean, Q_l, is biased. At *level* l a draw takes 2^l groups, and the jackknife over halves (Quenouille 1949),

    P_l = 2 Q_l - Q_(l-1),

removes the part of the bias that falls as 1 / 2^l. For a quadratic loss that is all of it. Once the groups would
outnumber the background, the whole background is evaluated instead, and P_l is the true loss.
"""

from collections.abc import Generator
from typing import Any

import numpy as np

from shapband.core.losses import ClassLogLoss
from shapband.core.margins import Margins
from shapband.core.protocol import Computation
from shapband.estimators.loss.task import LossTask, draw_cost, group_size
from shapband.estimators.permutation.sampling import uniform
from shapband.support.arrays import Bits, Floats, Ints, Masks, count_bits
from shapband.support.compiling import compiled
from shapband.support.threads import in_threads

Steps = Generator[Any, Floats, Floats]
"""Yields a `Request` or a `Computation`."""

_CACHED_STEPS = 2**14
"""Steps of paths that are worked out together, in cache."""


class BackgroundStrata:
    """The background in the order of its predictions, cut into stretches.

    Each stretch has an equal share of the mixture of the weights and of the weighted distances from the mean
    prediction. So unusual predictions, such as those of a rare class, get narrow strata.
    """

    def __init__(self, predictions: Floats, weights: Floats, count: int) -> None:
        """With several outputs, the rows go by their largest."""
        self.order = np.lexsort([predictions.max(axis=1), predictions.argmax(axis=1)])
        distances = (weights * np.abs(predictions - weights @ predictions).sum(axis=1))[self.order]
        self.cumulative = np.cumsum(weights[self.order])
        mixture = np.r_[0, self.cumulative + np.cumsum(distances) / (distances.sum() or 1)]
        edges = np.interp(np.linspace(0, mixture[-1], count + 1), mixture, np.r_[0, self.cumulative])
        self.lows, self.weights = edges[:-1], np.diff(edges)

    def pick(self, chances: Floats) -> Ints:
        """From uniform numbers (..., strata) to background rows."""
        return self.order[np.searchsorted(self.cumulative[:-1], self.lows + chances * self.weights, "right")]


class LossWalker:
    def __init__(self, task: LossTask) -> None:
        self.task, self.size, loss = task, group_size(task.loss), task.loss
        # A row's strata follow the outputs that its loss reads, which for the log loss is its own class alone.
        self.kinds, columns = np.zeros(len(task.own), np.intp), loss.columns[None]
        if isinstance(loss, ClassLogLoss):
            classes, self.kinds = np.unique(loss.y, return_inverse=True)
            columns = classes[:, None]
        self.strata = [BackgroundStrata(task.starts[:, read], task.background_weights, self.size) for read in columns]

    def is_whole(self, levels: Ints | int) -> np.ndarray:
        """Whether these levels take the whole background. With noise, that would still leave a bias."""
        return (np.left_shift(self.size, levels) >= len(self.task.starts)) & (not self.task.noisy)

    def costs(self, levels: Ints) -> Ints:
        task = self.task
        n_background_rows = np.where(self.is_whole(levels), len(task.starts), self.size << levels)
        return n_background_rows * draw_cost(task.n_players, 1, task.has_fixed, task.noisy)

    def draw(self, rows: Ints, keys: Bits, level: int) -> Steps:
        """(draws, level + 1, players + 2): the values by P_0 = Q_0 up to P_level, then the first and the last loss."""
        task, n, n_groups = self.task, self.task.n_players, 2**level
        chances = uniform(keys[:, None], np.arange(1, n + 1 + 2 * n_groups * self.size))
        forwards = chances[:, :n].argsort(axis=1)
        orderings, rows = np.stack([forwards, forwards[:, ::-1]], axis=1).reshape(-1, n), rows.repeat(2)
        picks, weights = self._pick(rows, chances[:, n:].reshape(len(rows), n_groups, self.size))

        if is_whole := self.is_whole(level):
            everyone = np.tile(np.arange(len(task.starts)), (len(rows), 1))
            paths = yield from self._paths(rows, everyone, orderings)
            whole = task.loss(rows, _mean(task.background_weights[None], paths))
            paths = paths[np.arange(len(rows))[:, None], picks]
        else:
            paths = yield from self._paths(rows, picks, orderings)
        groups = paths.reshape(-1, self.size, *paths.shape[2:])
        losses = self._jackknife(rows, _mean(weights.repeat(n_groups, axis=0), groups))
        if is_whole:
            losses[:, -1] = whole

        gains = np.diff(losses, axis=2) * (n * task.index.weights)
        values = np.empty((len(rows), level + 1, n + 2))
        values[np.arange(len(rows))[:, None], :, orderings] = gains.mT
        values[..., -2:] = losses[..., ::n]
        return (values[::2] + values[1::2]) / 2

    def _pick(self, rows: Ints, chances: Floats) -> tuple[Ints, Floats]:
        """Each walk's background rows, (walks, groups * strata), and the weights of its strata."""
        picks, weights, kinds = np.empty(chances.shape, np.intp), np.empty((len(rows), self.size)), self.kinds[rows]
        for kind in np.unique(kinds):
            alike, strata = kinds == kind, self.strata[kind]
            picks[alike], weights[alike] = strata.pick(chances[alike]), strata.weights
        return picks.reshape(len(rows), -1), weights

    def _jackknife(self, rows: Ints, means: Floats) -> Floats:
        """From the groups' means, (walks * groups, steps, any), to P_0, P_1 and so on: (walks, levels, steps)."""
        task, plain = self.task, list[Floats]()
        means = means.reshape(len(rows), -1, *means.shape[1:])
        lowest = task.end_readings[rows].min(axis=1)[:, None, None]
        while True:
            # K probabilities that all happen to be 0 would give a huge loss. The floor, like adding half a success to
            # K trials, is one more source of bias that vanishes as K grows.
            floor = lowest / (2 * (self.size << len(plain)))
            plain.append(task.loss(rows, np.maximum(means, floor) if task.loss.has_logarithm else means).mean(axis=1))
            if means.shape[1] == 1:
                break
            means = (means[:, ::2] + means[:, 1::2]) / 2
        losses = np.stack(plain, axis=1)
        losses[:, 1:] += np.diff(losses, axis=1)
        return losses

    def _paths(self, rows: Ints, picks: Ints, orderings: Ints) -> Steps:
        """(walks, background rows, players + 1, any): what the loss reads at each step, from nobody to everyone.

        A step costs nothing if the two rows agree in its player, or if it gives one of the two rows themselves.
        """
        if self.task.margins:
            return (yield from self._compiled_paths(self.task.margins, rows, picks, orderings))
        task, rows, others = self.task, rows.repeat(picks.shape[1]), picks.ravel()
        active = np.ascontiguousarray(task.differs(rows, others))
        n_active = count_bits(active)
        # How many active players the first and the last evaluated coalition have. A case that asks for nothing is
        # finished, so there is always one.
        first = np.minimum(int(task.knows_start), n_active)
        last = np.maximum(n_active - (not task.noisy), first)
        counts = last - first + 1
        coalitions, places = _prefixes(active, orderings, first, last, int(counts.sum()))
        found = yield from task.evaluate(rows.repeat(counts), others.repeat(counts), coalitions)
        known = task.loss.read(rows, task.starts[others]), task.end_readings[rows, 1]
        return np.concatenate([*known, found]).take(places, axis=0).reshape(*picks.shape, task.n_players + 1, -1)

    def _compiled_paths(self, margins: Margins, rows: Ints, picks: Ints, orderings: Ints) -> Steps:
        """The same from the model's sums, which give all the steps of a path at once."""
        task, n_steps, n_picks = self.task, self.task.n_players + 1, picks.shape[1]
        joins = (1 + orderings.argsort(axis=1)[:, margins.players]).astype(np.uint16)
        step, parts = max(1, _CACHED_STEPS // (n_picks * n_steps)), list[Floats]()

        def walk(start: int) -> Floats:
            part = slice(start, start + step)
            each = rows[part].repeat(n_picks)
            sums = margins.walk(each, picks[part].ravel(), joins[part].repeat(n_picks, axis=0), n_steps)
            return task.loss.read(each.repeat(n_steps), margins.link(sums.reshape(len(sums), -1).T))

        def run() -> Masks:
            starts = range(0, len(rows), step)
            parts.extend(in_threads(walk, starts, len(starts) > 4))
            return np.ones((len(cases), 1), bool)

        cases, counts = np.unique(rows // task.rows_per_case, return_counts=True)
        yield Computation(cases, counts // 2 * draw_cost(task.n_players, n_picks, task.has_fixed, False), run)
        return np.concatenate(parts).reshape(*picks.shape, n_steps, -1)


def _mean(weights: Floats, paths: Floats) -> Floats:
    """Over the second axis. Not a matrix product, whose rounding could tell two equal steps apart."""
    total = weights[:, 0, None, None] * paths[:, 0]
    for at in range(1, paths.shape[1]):
        total += weights[:, at, None, None] * paths[:, at]
    return total


@compiled()
def _prefixes(active: Bits, orderings: Ints, first: Ints, last: Ints, count: int) -> tuple[Bits, Ints]:
    """The coalitions to evaluate along each path, and where each step's prediction will be.

    Places count through the paths' known starts, then their known ends, then the coalitions.
    """
    n_paths, n_players = len(active), orderings.shape[1]
    coalitions = np.zeros((count, active.shape[1]), np.uint64)
    places = np.empty((n_paths, n_players + 1), np.intp)
    prefix, written = np.zeros(active.shape[1], np.uint64), 0
    for path in range(n_paths):
        walk, size = path // (n_paths // len(orderings)), 0
        prefix[:] = 0
        places[path, 0] = path
        if first[path] == 0:
            places[path, 0] = 2 * n_paths + written
            written += 1
        for step in range(n_players):
            word, bit = orderings[walk, step] >> 6, np.uint64(1) << np.uint64(orderings[walk, step] & 63)
            if not active[path, word] & bit:
                places[path, step + 1] = places[path, step]
                continue
            prefix[word] |= bit
            size += 1
            if size > last[path]:
                places[path, step + 1] = n_paths + path
                continue
            for at in range(len(prefix)):
                coalitions[written, at] = prefix[at]
            places[path, step + 1] = 2 * n_paths + written
            written += 1
    return coalitions, places
