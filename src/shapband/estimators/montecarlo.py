"""Any index from one set of random coalitions, spread evenly over the sizes.

With w the index's weights, and the mean and the covariance taken over all coalitions of s players,

    value_i = w[n-1] v(all) + sum over s = 1..n-1 of a[s] Mean_s(v) + b[s] Cov_s(v, i is present)

where a[s] = w[s-1] - w[s], b[s] = n (w[s-1] / s + w[s] / (n - s)), and v(empty) is 0. The sample's own mean and
covariance in each size make this exactly unbiased.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shapband.core.index import Index
from shapband.core.protocol import Block, Estimate
from shapband.estimators.coalitions import CoalitionEstimator, Task
from shapband.estimators.strata import (
    LinearDesign,
    Strata,
    StratifiedRun,
    StratifiedSample,
    Units,
    needed_sizes,
    populations,
)
from shapband.estimators.variance import ErrorTerms, exactly, with_floor
from shapband.support.arrays import Floats, Ints, Masks

LEAST_PER_SIZE = 3
"""A covariance needs two coalitions, and its jackknife one more."""


@dataclass(frozen=True)
class MonteCarlo(CoalitionEstimator):
    """Any index from random coalitions, spread evenly over the sizes and never drawn twice.

    The coalitions do not depend on the index, so one seed, and one archive, serves every index. It has no settings.
    The least budget is 3 evaluations a player.

    Notes
    -----
    Within one size, a value is linear in the mean payoff and in the payoff's covariance with the player's presence.
    The estimate is unbiased, and its variance is a delete-one jackknife in each size.

    Examples
    --------
    >>> import shapband
    >>> method = shapband.MonteCarlo()
    >>> result = shapband.estimate(lambda masks: masks.sum(axis=1), 20, method=method, index="banzhaf", budget=200)
    >>> round(float(result.values[0]), 6)
    1.0
    """

    name: ClassVar[str] = "montecarlo"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf", "weights")

    def least_coalitions(self, n_players: int) -> int:
        return _first_round(np.ones(n_players - 1, bool))

    def start(self, task: Task) -> "MonteCarloRun":
        return MonteCarloRun(task, self.sampled_sizes(task.index))

    def least(self, block: Block) -> Ints:
        first = _first_round(self.sampled_sizes(block.index))
        return np.full(len(block.seeds), first * len(block.scenarios.weights))

    def sampled_sizes(self, index: Index) -> Masks:
        """Of the sizes 1 to n - 1."""
        return np.ones(len(index.weights) - 1, bool)

    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign:
        """The first round, with each size's covariance scaled by the spread of presence that it really has."""
        n, weights = len(index.weights), index.weights
        masks = _sample(np.ones(n - 1, bool), rng).take_masks(self.least_coalitions(n))
        sizes, on_payoffs = masks.sum(axis=1), np.zeros(masks.shape)
        for size in range(1, n):
            rows, present = sizes == size, size / n
            centred = masks[rows] - masks[rows].mean(axis=0)
            contrast = weights[size - 1] * (1 - present) + weights[size] * present
            on_payoffs[rows] = (weights[size - 1] - weights[size]) / len(centred)
            on_payoffs[rows] += contrast * n * centred / np.square(centred).sum()
        return LinearDesign(masks, on_payoffs, np.full(n, weights[-1]))


class NeededSizesMonteCarlo(MonteCarlo):
    """What `auto` runs for custom weights: it leaves out the sizes that they do not need."""

    def sampled_sizes(self, index: Index) -> Masks:
        return needed_sizes(index.weights)


def _first_round(is_sampled: Masks) -> int:
    return int(np.minimum(populations(len(is_sampled) + 1, paired=False), LEAST_PER_SIZE) @ is_sampled)


def _sample(is_sampled: Masks, rng: np.random.Generator) -> StratifiedSample:
    strata = Strata(len(is_sampled) + 1, rng, paired=False)
    strata.populations = strata.populations * is_sampled
    return StratifiedSample(strata, np.ones(len(is_sampled)))


def size_coefficients(weights: Floats) -> tuple[Floats, Floats]:
    """a[s], and b[s] times the 1 - 1/N that makes a sample covariance unbiased for a population of N."""
    n, sizes = len(weights), np.arange(1, len(weights))
    b = n * (weights[:-1] / sizes + weights[1:] / (n - sizes))
    return weights[:-1] - weights[1:], b * (1 - 1 / populations(n, paired=False))


class MonteCarloRun(StratifiedRun):
    def __init__(self, task: Task, is_sampled: Masks) -> None:
        super().__init__(task, paired=False)
        self.first, self.sample = _first_round(is_sampled), _sample(is_sampled, task.rng)
        self.of_mean, self.of_covariance = size_coefficients(task.index.weights)

    def next_round(self) -> Units:
        return self.sample.take(self.round_size() if len(self.strata) else self.first)

    def estimate(self) -> Estimate:
        n, m = self.task.n_players, np.where(self.counts, self.counts, LEAST_PER_SIZE)  # a size left out has no weight
        means = self.means(self.payoffs[:, 0])
        centred = self.payoffs[:, 0] - means[self.strata]
        slope = self.of_covariance / (m - 1)
        values = np.tile(self.task.index.weights[-1] * self.total + self.of_mean @ means, (n, 1))

        # The delete-one jackknife in closed form: a term is sqrt((1 - m/N) (m - 1) / m) times the change in the values
        # when one coalition is left out.
        scale = np.sqrt(self.unsampled * (m - 1) / m)
        on_payoff, on_product = scale * self.of_mean / (m - 1), scale * slope * m / np.maximum(m - 2, 1)
        errors = ErrorTerms(values.shape)
        for band in self.bands():
            members, products = self.member_sums(centred, band)
            values += np.tensordot(slope[band], products, 1)
            if_absent = on_payoff[band, None] - (on_product / m)[band, None] * members
            offset = (on_product / m)[band, None, None] * products
            for at, h, masks in self.parts(values.shape[1], band):
                errors.add(
                    (if_absent[h] + on_product[band][h, None] * masks)[..., None] * centred[at, None] - offset[h]
                )
        if not (self.unsampled * self.of_covariance).any():
            return exactly(values)

        # Room for one unseen payoff, off by the largest step between sizes.
        present = np.arange(1, n) / n
        unit_variance = self.unsampled * ((self.of_mean / m) ** 2 + slope**2 * present * (1 - present))
        unseen = self.largest_step() ** 2 * np.average(unit_variance, weights=self.counts)
        return with_floor(errors.estimate(values), np.maximum(errors.variance.mean(axis=0), unseen))
