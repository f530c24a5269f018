"""Average the process with three others, which see the whole game: its payoffs, their ranks, and their log-odds.

The process of `process.py` sees only the odd part, on the payoffs' own scale. But the even part also tells which
players interact, and a probability is far simpler on a scale that stretches its ends. The models are weighted by how
well they predict a pair that is left out, which is stacking (Wolpert 1992, Stacked generalization).

The others have no closed form for their values, and need none. All agree on the pairs seen and differ little
elsewhere, so a sample of predictions gives the values of the difference.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri

from shapband.estimators.sparse.prior import SizeTables
from shapband.estimators.strata import StratifiedSample, chunks
from shapband.estimators.surrogate.design import unseen_strata
from shapband.estimators.surrogate.process import GamePosterior
from shapband.estimators.surrogate.sizes import signs, size_of
from shapband.estimators.surrogate.tilted import TiltedProcess
from shapband.support.arrays import Floats

# The constants were chosen on generated games, and on small networks, forests and a sentiment model.
SAMPLE_PER_PAIR, LEAST_SAMPLE = 32, 2000
"""Pairs at which the models are compared, for each pair seen."""
LEAST_RATIO = 0.5
"""A model that seems better still has more likely been fitted too closely."""
SHRINKAGE = 12
"""The weights are drawn towards independent errors as if by so many more pairs."""
OPTIMISM = 1.1
"""The process has the most parameters, so its leave-one-out errors understate its real ones most."""

Warp = Callable[[Floats], Floats]


class Average(NamedTuple):
    values: Floats
    error_ratio: Floats
    """(outputs,): its squared leave-one-out error over that of the process, from LEAST_RATIO to 1."""


def average_models(posterior: GamePosterior, payoffs: Floats, rng: np.random.Generator) -> Average:
    """`payoffs`, (pairs, 2, outputs), has both sides of each of the posterior's pairs."""
    sizes, z = posterior.prior.sizes, posterior.z
    tables = SizeTables(sizes.index)
    models = [WarpedProcess(tables, z, payoffs, posterior.prior.relevance, warp) for warp in (None, _ranks, _log_odds)]

    # A pair counts by the weight in the values of its size's unseen pairs, and a little even if none is left.
    seen = np.bincount(size_of(z), minlength=len(sizes.counts))
    unseen_share = 1 - seen / sizes.counts
    importance = (np.sqrt(sizes.scatter * (unseen_share + 0.1)) / seen.clip(1))[size_of(z)]
    errors = np.array([OPTIMISM * posterior.leave_one_out_errors, *(model.leave_one_out_errors for model in models)])
    weights, error_ratio = stacking_weights(errors, importance)

    shares = np.sqrt(sizes.scatter + sizes.level**2)[1:] + 1e-12
    sample = StratifiedSample(unseen_strata(z, rng), shares, floor=1)
    unseen = sample.take_masks(max(SAMPLE_PER_PAIR * len(z), LEAST_SAMPLE))
    expansion = unseen_share / np.bincount(size_of(unseen), minlength=len(seen)).clip(1)
    values = posterior.values.copy()
    for rows in chunks(len(unseen), (sizes.n_players + len(error_ratio)) // 4 + 1):
        part = signs(unseen[rows])
        difference = (weights[0] - 1) * posterior.predict(part)
        for weight, model in zip(weights[1:], models, strict=True):
            if weight.any():
                difference += weight * model.predict(part)
        values += sizes.mass(part).T @ (expansion[size_of(part), None] * difference)
    return Average(values, error_ratio.clip(LEAST_RATIO, 1))


def stacking_weights(errors: Floats, importance: Floats) -> tuple[Floats, Floats]:
    """Weights w >= 0 that sum to 1, (models, outputs), and w' A w / A[0, 0], for errors of (models, pairs, outputs).

    A holds the mean products of the models' errors, and w minimises w' A w once A's diagonal has been raised.
    """
    weights, ratios = np.zeros(errors.shape[::2]), np.ones(errors.shape[2])
    weights[0] = 1
    n_effective = importance.sum() ** 2 / (importance @ importance)
    for output in np.flatnonzero(errors[0].T ** 2 @ importance):
        scaled = errors[..., output] / np.abs(errors[0, :, output]).max()
        products = scaled * importance @ scaled.T
        products /= products[0, 0]
        cholesky = np.linalg.cholesky(products + np.diag(SHRINKAGE / n_effective * products.diagonal() + 1e-12))
        w = nnls(cholesky.T, np.linalg.solve(cholesky, np.ones(len(errors))))[0]
        weights[:, output] = w = w / w.sum()
        ratios[output] = w @ products @ w
    return weights, ratios


class WarpedProcess:
    """A `TiltedProcess` on the standardised payoffs, after a rising `warp` of each output's.

    A prediction f is taken back to the payoffs' scale as the mean of g(f + e), where g undoes the warp and e runs over
    the leave-one-out errors (Duan 1983, Smearing estimate).
    """

    def __init__(self, tables: SizeTables, z: Floats, payoffs: Floats, relevance: Floats, warp: Warp | None) -> None:
        sides = payoffs.swapaxes(0, 1).reshape(2 * len(z), -1)
        self.spread = np.where(np.ptp(sides, axis=0) > 0, sides.std(axis=0), 0)
        # Rounded, so that a model's last digits break no ties.
        v = ((sides - sides.mean(axis=0)) / np.where(self.spread > 0, self.spread, np.inf)).round(7)
        f = np.transpose([warp(column) if warp and column.any() else column for column in v.T])
        self.process = TiltedProcess(tables, relevance, z, f)
        errors = self.process.leave_one_out_errors
        self.unwarp = [_smeared_inverse(*columns) for columns in zip(f.T, v.T, errors.T, strict=True)] if warp else []
        self.leave_one_out_errors = (payoffs[:, 0] - payoffs[:, 1]) / 2 - self._odd_part(f - errors)

    def predict(self, z: Floats) -> Floats:
        """The odd part at other pairs."""
        return self._odd_part(self.process.predict(z))

    def _odd_part(self, f: Floats) -> Floats:
        if self.unwarp:
            f = np.transpose([np.interp(column, *table) for column, table in zip(f.T, self.unwarp, strict=True)])
        smaller, larger = np.split(f, 2)
        return self.spread * (smaller - larger) / 2


def _smeared_inverse(f: Floats, v: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """A grid of predictions, and the mean payoff that each stands for."""
    grid, quantiles = np.linspace(f.min() - 1, f.max() + 1, 300), np.quantile(errors, (np.arange(24) + 0.5) / 24)
    return grid, np.interp(grid[:, None] + quantiles - quantiles.mean(), np.sort(f), np.sort(v)).mean(axis=1)


def _ranks(v: Floats) -> Floats:
    """Mostly the normal scores of the ranks. Ties share their mean rank."""
    _, which, counts = np.unique(v, return_inverse=True, return_counts=True)
    return 0.85 * ndtri((counts.cumsum() - counts / 2) / len(v))[which] + 0.15 * v


def _log_odds(v: Floats) -> Floats:
    """Of a payoff's place in the range, standardised. An end is stretched only as far as payoffs crowd against it."""
    distances = np.array([v - v.min(), v.max() - v]) / np.ptp(v)
    crowding = np.quantile(distances, 0.015, axis=1, keepdims=True)
    log_odds = np.subtract(*np.log(distances + crowding + 30 * crowding**2 + 1e-7))
    return (log_odds - log_odds.mean()) / log_odds.std()
