"""A run of the surrogate that also gives the interactions of pairs of players.

Every evaluation serves the values and the pairs, and each round is chosen for whichever has the widest interval.
"""

from dataclasses import replace

import numpy as np

from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import Task
from shapband.estimators.strata import chunks
from shapband.estimators.surrogate import calibration
from shapband.estimators.surrogate.design import ResidualSample, choose_pairs
from shapband.estimators.surrogate.learning import learn
from shapband.estimators.surrogate.pair_process import EVEN, ODD, PairPrior, Score, SplitSizes
from shapband.estimators.surrogate.process import GamePosterior
from shapband.estimators.surrogate.rounds import least_pairs
from shapband.estimators.surrogate.run import SurrogateRun, one_thread, rounded
from shapband.estimators.variance import exactly, rare_event_variance, without_errors
from shapband.support.arrays import Floats, Masks

TAIL_DOF = 6.0
"""The fit shrinks every pair as if all were normal, but a few are far larger than the rest. Under a Student's t prior
with these degrees of freedom, the variance of a pair that stands z deviations out grows by (dof + z^2) / (dof + 1)."""
LEADING_SHARE = 0.5
"""Pairs over this share of the largest may be there by a lucky last move, so they get its square on top."""


class PairPart:
    """The share of the pairs that comes from the game's even part, or from its odd part."""

    def __init__(self, task: Task, parity: int) -> None:
        assert task.pairs
        self.sizes = SplitSizes(task.index, task.pairs, parity)
        z, self.y = -np.ones((1, task.n_players)), (task.empty + parity * task.full)[None] / 2
        self.offset = self.y[0] * (parity == EVEN)
        """Taken off y before it is fitted. A constant has no pairs."""
        self.weighted_sum = self.sizes.weights(z).T @ self.y
        self.posterior = GamePosterior(PairPrior.of(self.sizes), z, rounded(self.y - self.offset))
        self.forecasts: list[calibration.Forecast] = []
        self.residuals: ResidualSample | None = None
        self.forecast: calibration.Forecast
        self.latest: Floats
        """The y of the latest request."""
        self.variance: Floats

    def expect(self, z: Floats) -> None:
        """Note how far the fit expects these splits to move the pairs."""
        posterior, reduction = self.posterior, choose_pairs(self.posterior, z, len(z), 1)[1]
        self.forecast = calibration.Forecast(len(posterior.z) - 1, posterior.values, reduction * posterior.scale**2)

    def add(self, masks: Masks, payoffs: Floats) -> None:
        self.latest = (payoffs[:, 0] + self.sizes.parity * payoffs[:, 1]) / 2
        for part in chunks(len(masks), len(self.sizes.pairs)):
            self.weighted_sum += self.sizes.weights(masks[part]).T @ self.latest[part]
            if self.residuals:
                self.residuals.add(masks[part], self.latest[part] - self.offset)

    def refit(self, z: Floats, slopes: Floats | None, unfitted_share: float) -> None:
        is_first, prior, self.y = len(self.y) == 1, self.posterior.prior, np.r_[self.y, self.latest]
        self.offset = np.median(self.y, axis=0) * (self.sizes.parity == EVEN)
        assert isinstance(prior, PairPrior)
        if slopes is not None and slopes.any():
            prior = replace(prior, link=Score(slopes / np.abs(z @ slopes).max(), self.sizes.parity))
        self.posterior = posterior = learn(GamePosterior(prior, z, rounded(self.y - self.offset)), is_first)
        self.forecasts.append(self.forecast)

        assert isinstance(posterior.prior, PairPrior)
        values, explained = posterior.values, np.square(posterior.whitened_cross_covariance).sum(axis=0)[:, None]
        inflation = calibration.variance_inflation(values, calibration.recent(self.forecasts, len(z) - 1))
        variance = np.maximum(posterior.prior.value_variances()[:, None] - explained, 0) * posterior.scale**2
        z_squared = values**2 / (explained * posterior.scale**2 + 1e-300)
        tails = np.maximum((TAIL_DOF + z_squared) / (TAIL_DOF + 1), 1)
        # A fit is too quick to decide that a player has no pairs, so no pair is trusted more than the average one.
        variance = np.maximum(variance, variance.mean(axis=0))
        # A fit can explain a few rare payoffs perfectly and wrongly. Its variance is then nothing, but it has moved.
        moves = unfitted_share * np.square(values - self.forecast.values)
        is_leading = np.abs(values) >= LEADING_SHARE * np.abs(values).max(axis=0)
        self.variance = np.maximum(variance * inflation * tails, moves.mean(axis=0) / 2) + is_leading * moves

    def estimate(self) -> tuple[Floats, Floats]:
        values = self.posterior.values
        if not self.residuals:
            return values, self.variance
        return self.residuals.correct(values, self.variance, np.zeros((1, *values.shape)))[:2]


class PairSurrogateRun(SurrogateRun):
    random_every = 4
    """Interactions hide better than values do, and only random picks can expose a wrong one."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert task.pairs
        self.parts = [PairPart(task, parity) for parity in ([EVEN] if task.pairs.index.is_symmetric else [EVEN, ODD])]

    def _design(self, wanted: int, count: int) -> Floats:
        if self.pairs >= least_pairs(self.n_players):
            widest = np.nan_to_num(self.estimate().variance).max(axis=1).argmax()
            if widest < self.n_players:
                return super()._design(wanted, count)
        posterior = self.parts[0].posterior
        self.candidates = self._candidates(posterior, wanted)
        chosen = choose_pairs(posterior, self.candidates, min(count, len(self.candidates)), self.random_every)[0]
        self._choose(chosen, len(chosen))  # for the forecasts alone
        return chosen

    def _choose(self, candidates: Floats, count: int) -> Floats:
        chosen = super()._choose(candidates, count)
        for part in self.parts:
            part.expect(chosen)
        return chosen

    @one_thread
    def tell(self, payoffs: Floats) -> None:
        for part in self.parts:
            if self.residuals and not part.residuals:
                part.residuals = ResidualSample(part.posterior, np.random.default_rng(0))
            part.add(self.asked, payoffs.reshape(len(self.asked), 2, -1))
        super().tell(payoffs)

    def _refit(self, payoffs: Floats) -> None:
        super()._refit(payoffs)
        for part in self.parts:
            part.refit(self.posterior.z, self.link.slopes if self.link else None, self.unfitted_share)

    def estimate(self) -> Estimate:
        of_values = super().estimate()
        if self.is_enumerated:
            return of_values.followed_by(exactly(np.sum([part.weighted_sum for part in self.parts], axis=0)))
        if self.pairs < least_pairs(self.n_players):
            return of_values.followed_by(without_errors(np.sum([part.posterior.values for part in self.parts], axis=0)))
        values, variance = np.sum([part.estimate() for part in self.parts], axis=0)
        jump = np.abs(np.r_[of_values.values, values]).max(axis=0)
        variance += rare_event_variance(jump, 2 * self.pairs, self.sizes.unseen_share(self.seen))
        variance = np.where(np.isnan(of_values.variance[0]), np.nan, variance)
        return of_values.followed_by(
            Estimate(values, variance, np.full_like(values, self.pairs), 0 * values[None], np.array(False))
        )
