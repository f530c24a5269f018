"""One run: choose coalitions, take their payoffs, and draw the prior's parameters anew.

So few payoffs cannot settle which players are relevant, and a best fit would be sure of the wrong ones. The parameters
are therefore drawn from their posterior. Each draw gives the values a normal posterior, and the estimate and its
variance are those of the mixture: the mean of the variances, plus the variance of the means.
"""

import math

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from threadpoolctl import ThreadpoolController

from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import Task
from shapband.estimators.greedy import greedy_design
from shapband.estimators.sparse.prior import N_AMPLITUDES, Coalitions, Grid, SizeTables, SparsePrior
from shapband.estimators.variance import exactly, rare_event_variance, without_errors
from shapband.support.arrays import Floats, Ints, Masks
from shapband.support.threads import limited

# The chain amplifies rounding, which depends on the number of threads. One thread keeps runs repeatable.
_one_thread = limited(ThreadpoolController().select(user_api="blas"), 1)
GROWTH, LARGEST_ROUND, CANDIDATES, RANDOM_EVERY = 0.3, 256, 500, 8
SETTLED_WEIGHT = 0.03
"""What the variance of a player counts for, once a ranking goal has placed it."""
DRAWS, BURN_IN, LEAPFROG_STEPS, ACCEPTANCE = 16, 5, 12, 0.75
AMPLITUDE_STEP = 0.4
"""As a share of a relevance's step. Every payoff speaks of the amplitudes, so their posterior is narrower."""
FULL_CHAIN = 300
"""With more coalitions than this, the chain takes fewer steps a round, so that a round's time stays about the same."""
MOST_CHAINS = 8
"""Each output has relevances of its own. Beyond so many, neighbours share them, as an answer's tokens share sources."""
INFLATION, DEGREES_OF_FREEDOM, T_QUANTILE = 1.3, 8, 2.306
"""The prior is never quite right, and a mixture has heavier tails than a normal. The first two figures were chosen by
counting coverage; they are not a theorem. The third is Student's 97.5% point at those degrees of freedom."""


class Fit:
    """The posterior under one draw of the parameters. With K = L L', `residuals` is L^-1 y."""

    def __init__(self, prior: SparsePrior, grid: Grid, y: Floats) -> None:
        self.prior, self.cholesky = prior, cholesky(prior.kernel(grid), lower=True, check_finite=False)
        self.residuals, self.cross_covariance = self.whiten(y), self.whiten(prior.with_values(grid.rows))
        self.values = self.cross_covariance.T @ self.residuals
        self.scale = np.square(self.residuals).sum(axis=0) / max(len(y) - 3, 1)
        """(outputs,): the posterior mean of what multiplies the covariances."""

    def whiten(self, columns: Floats) -> Floats:
        return solve_triangular(self.cholesky, columns, lower=True, check_finite=False)


class MarkovChain:
    """Draws of the parameters that some outputs share."""

    def __init__(self, tables: SizeTables, outputs: Ints, rng: np.random.Generator) -> None:
        self.tables, self.outputs, self.rng = tables, outputs, rng
        self.draws = [SparsePrior(tables, np.zeros(N_AMPLITUDES + tables.n))]
        self.step_size = 0.2

    def advance(self, grid: Grid, y: Floats) -> None:
        """`y` has those of its outputs that vary. They count as the number of independent ones that they amount to."""
        if y.size:
            weights = np.full(y.shape[1], y.shape[1] / np.square(y.T @ y / len(y)).sum())
            for _ in range(round((BURN_IN + DRAWS) * min(FULL_CHAIN / len(y), 1) ** 2)):
                self.draws = [*self.draws[1 - DRAWS :], self._move(self.draws[-1], grid, y, weights)]

    def _move(self, start: SparsePrior, grid: Grid, y: Floats, weights: Floats) -> SparsePrior:
        """One move of Hamiltonian Monte Carlo (Neal, 2011). The step size is tuned as the chain goes."""
        steps = (
            self.step_size * self.rng.uniform(0.7, 1.3) * np.r_[[AMPLITUDE_STEP] * N_AMPLITUDES, np.ones(self.tables.n)]
        )
        prior, momentum = start, self.rng.normal(size=len(steps))
        density, gradient = prior.log_posterior(grid, y, weights)
        energy = momentum @ momentum / 2 - density
        for _ in range(LEAPFROG_STEPS):
            momentum = momentum + steps / 2 * gradient
            prior = SparsePrior(self.tables, np.clip(prior.point + steps * momentum, -12, 12))
            density, gradient = prior.log_posterior(grid, y, weights)
            momentum = momentum + steps / 2 * gradient
        chance = float(np.exp(np.minimum(np.nan_to_num(energy - (momentum @ momentum / 2 - density), nan=-np.inf), 0)))
        self.step_size *= np.exp(0.3 * (round(chance, 2) - ACCEPTANCE))
        return prior if self.rng.random() < chance else start


class SparseRun:
    def __init__(self, task: Task, least: int, most: int) -> None:
        self.task, self.n, self.rng, self.least, self.most = task, task.n_players, task.rng, least, most
        self.tables = SizeTables(task.index)
        groups = np.array_split(np.arange(len(task.full)), min(len(task.full), MOST_CHAINS))
        self.chains = [MarkovChain(self.tables, outputs, task.rng) for outputs in groups]
        self.player_weights = np.ones(self.n)
        self.forecast_errors = np.zeros((0, len(task.full)))
        """Each payoff, less what was expected of it before its round."""
        self._see(np.repeat([[False], [True]], self.n, axis=1), np.array([task.empty, task.full]))

    def _see(self, masks: Masks, payoffs: Floats) -> None:
        self.seen, self.payoffs = Coalitions.of(masks), payoffs
        self.spread = np.where(np.ptp(payoffs, axis=0) > 0, payoffs.std(axis=0), 0)
        # Rounded, since a payoff's last digits can depend on its batch.
        self.y = ((payoffs - payoffs.mean(axis=0)) / np.where(self.spread > 0, self.spread, np.inf)).round(8)

    def focus(self, doubtful: Masks) -> None:
        self.player_weights = np.where(doubtful, 1, SETTLED_WEIGHT)

    # Choosing coalitions

    @_one_thread
    def ask(self, limit: int) -> Masks:
        n_seen = len(self.y) - 2
        wanted = max(self.least - n_seen, min(math.ceil(GROWTH * n_seen), LARGEST_ROUND))
        candidates = self._candidates(max(CANDIDATES, 2 * wanted))
        count = min(wanted, limit, len(candidates), self.most - n_seen)
        if not count:
            return candidates[:0]
        forecasts, covariance, with_values = self._moments(Coalitions.of(candidates))
        picks = greedy_design(covariance, with_values, count, RANDOM_EVERY, 1e-7 * covariance.diagonal().max())[0]
        self.asked, self.forecasts = candidates[picks], self.payoffs.mean(axis=0) + self.spread * forecasts[picks]
        return self.asked

    def _candidates(self, count: int) -> Masks:
        """Unseen coalitions. Four in five have a uniform size, and the rest one from the Shapley kernel."""
        sizes = np.arange(1, self.n)
        kernel = 1 / (sizes * (self.n - sizes))
        drawn = self.rng.choice(sizes, count, p=0.2 * kernel / kernel.sum() + 0.8 / len(sizes))
        masks = self.rng.random((count, self.n)).argsort(axis=1) < drawn[:, None]
        first = np.unique(np.packbits(np.r_[self.seen.masks, masks], axis=1), axis=0, return_index=True)[1]
        return masks[np.sort(first[first >= len(self.y)]) - len(self.y)]

    def _moments(self, candidates: Coalitions) -> tuple[Floats, Floats, Floats]:
        """The candidates' expected y. Then their covariance, and theirs with the values, summed over the outputs."""
        seen = self.seen
        grid, across, among = (
            Grid(self.tables, *sides) for sides in ((seen, seen), (seen, candidates), (candidates,) * 2)
        )
        covariance, with_values = np.zeros(among.H.shape), np.zeros(candidates.z.shape)
        forecasts = []
        for chain in self.chains:
            values, predictions = [], []
            for prior in chain.draws[:: -2 if len(self.chains) < 3 else -5]:
                fit = Fit(prior, grid, self.y[:, chain.outputs])
                known, scale = fit.whiten(prior.kernel(across)), fit.scale.sum() or 1e-6
                covariance += scale * (prior.kernel(among) - known.T @ known)
                with_values += scale * (prior.with_values(candidates) - known.T @ fit.cross_covariance)
                values.append(fit.values)
                predictions.append(known.T @ fit.residuals)
            of_values, of_payoffs = (np.hstack(list(each - np.mean(each, axis=0))) for each in (values, predictions))
            covariance += of_payoffs @ of_payoffs.T
            with_values += of_payoffs @ of_values.T
            forecasts.append(np.mean(predictions, axis=0))
        return np.hstack(forecasts), covariance, with_values * np.sqrt(self.player_weights)

    # Learning from their payoffs

    @_one_thread
    def tell(self, payoffs: Floats) -> None:
        self.forecast_errors = np.r_[self.forecast_errors, payoffs - self.forecasts]
        self._see(np.r_[self.seen.masks, self.asked], np.r_[self.payoffs, payoffs])
        grid = Grid(self.tables, self.seen, self.seen)
        for chain in self.chains:
            chain.advance(grid, self.y[:, chain.outputs[self.spread[chain.outputs] > 0]])

    @_one_thread
    def estimate(self) -> Estimate:
        if len(self.y) == 2**self.n:
            return exactly(self.tables.weights(self.seen).T @ self.payoffs)
        grid = Grid(self.tables, self.seen, self.seen)
        means, factors = zip(*(self._mixture(chain, grid) for chain in self.chains), strict=True)
        values, factor = np.hstack(means) * self.spread, np.dstack(factors) * self.spread
        if self.task.index.name == "shapley":  # the gap is rounding alone
            values += (self.task.full - self.task.empty - values.sum(axis=0)) / self.n
        if len(self.y) - 2 < self.least or not self.spread.any():
            return without_errors(values)
        unseen = 1 - len(self.y) / 2 ** min(self.n, 60)
        variance = np.maximum(INFLATION * np.square(factor).sum(axis=0), unseen * self._hidden_variance())
        # An unseen event may be as large as the largest value, or as a step at either end that nothing has explained.
        steps = np.abs(self.payoffs[2:, None] - self.payoffs[:2]).min(axis=0)
        variance += rare_event_variance(np.abs(np.r_[values, steps]).max(axis=0), len(self.y), unseen)
        return Estimate(values, variance, np.full_like(variance, DEGREES_OF_FREEDOM), factor, np.array(False))

    def _hidden_variance(self) -> Floats:
        """(outputs,): room for a relevant player that the chain has missed, or has mistaken for another.

        Let sigma be the error with which the latest payoffs were forecast. Among n players, N coalitions cannot single
        out a value under about 2 sigma sqrt(2 log(n) / N), the Lasso's threshold. No 95% interval is narrower than
        that, until there are two coalitions a player and sparsity is no longer needed.
        """
        N = len(self.y)
        sigma_squared = np.square(self.forecast_errors[-max(8, N // 4) :]).mean(axis=0)
        return 4 * sigma_squared * 2 * np.log(self.n) / N / T_QUANTILE**2 * min(2 * self.n / N, 1)

    def _mixture(self, chain: MarkovChain, grid: Grid) -> tuple[Floats, Floats]:
        """The mean of a chain's values, and a factor of their covariance: within the draws, and then between them."""
        means, scales, covariance = [], [], np.zeros((self.n, self.n))
        for prior in chain.draws:
            fit = Fit(prior, grid, self.y[:, chain.outputs])
            means.append(fit.values)
            scales.append(fit.scale)
            covariance += fit.scale.mean() * (prior.of_values() - fit.cross_covariance.T @ fit.cross_covariance)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / len(means))
        shares = np.mean(scales, axis=0) / (np.mean(scales) or 1)
        within = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[..., None] * np.sqrt(shares)
        mean, between = np.mean(means, axis=0), np.zeros((DRAWS, *within.shape[1:]))
        between[: len(means)] = (means - mean) / np.sqrt(len(means))
        return mean, np.r_[within, between]
