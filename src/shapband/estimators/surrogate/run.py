"""One run: choose pairs, take their payoffs and refit; probe before claiming a goal; past the last fit, sample."""

from dataclasses import replace
from functools import reduce

import numpy as np
from threadpoolctl import ThreadpoolController

from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import Task
from shapband.estimators.strata import with_complements
from shapband.estimators.surrogate import calibration
from shapband.estimators.surrogate.averaging import average_models
from shapband.estimators.surrogate.design import ResidualSample, candidate_pairs, choose_pairs, unseen_among
from shapband.estimators.surrogate.learning import learn
from shapband.estimators.surrogate.link import SigmoidLink, fit_link
from shapband.estimators.surrogate.process import GamePosterior, Prior
from shapband.estimators.surrogate.rounds import least_pairs, most_fitted, pairs_after_round
from shapband.estimators.surrogate.sizes import Sizes, signs, size_of
from shapband.estimators.variance import exactly, rare_event_variance, without_errors
from shapband.support.arrays import Floats, Masks
from shapband.support.threads import limited

# The choice of pairs amplifies rounding, which depends on the number of threads. One thread keeps runs repeatable.
one_thread = limited(ThreadpoolController().select(user_api="blas"), 1)
LEAST_LINK_EVIDENCE = 0.25
"""Chosen on generated games. A link that fits only a little better than a sum does harm at small budgets."""
MOST_AVERAGED_PAIRS = 600
"""Each other model takes eight times the arithmetic of the process, and they add little to a long run."""
MOST_LINK_PLAYERS = 400
"""The link's closed form takes too much memory beyond this."""


class SurrogateRun:
    def __init__(self, task: Task) -> None:
        self.task, self.n_players, self.sizes = task, task.n_players, Sizes(task.index)
        self.payoffs = np.array([[task.empty, task.full]])
        """(fitted pairs, 2, outputs), the smaller side first."""
        z, y = -np.ones((1, task.n_players)), _odd_part(self.payoffs)
        self.seen = np.bincount([0], minlength=len(self.sizes.counts))
        """Pairs by size."""
        self.weighted_sum = self.sizes.weights(z).T @ y
        """The exact values, once every pair is in."""
        self.posterior = GamePosterior(Prior.initial(self.sizes), z, rounded(y))
        self.link: SigmoidLink | None = None
        """The latest fit of the link, whether or not the prior uses it."""
        self.forecasts: list[calibration.Forecast] = []
        self.tests = calibration.LeaderProbes(task.index, task.rng.spawn(1)[0])
        self.seed = int(task.rng.integers(2**63))
        self.n_due_probes = 0
        """How many the goal needed, the last time that it seemed to be met."""
        self.residuals: ResidualSample | None = None
        self.asked: Masks = np.zeros((0, task.n_players), bool)
        """The smaller sides of the latest request."""

    @property
    def pairs(self) -> int:
        """Apart from the empty and full coalitions."""
        return int(self.seen.sum()) - 1

    @property
    def is_enumerated(self) -> bool:
        return bool((self.seen == self.sizes.counts).all())

    @property
    def is_frozen(self) -> bool:
        return self.pairs >= most_fitted(self.n_players)

    @property
    def random_every(self) -> int:
        """One pick in so many is a probe. A long run has had enough to need fewer."""
        return 5 if self.pairs < 100 else 10

    @one_thread
    def ask(self, limit: int) -> Masks:
        wanted = pairs_after_round(self.pairs, self.n_players) - self.pairs
        count = min(wanted, limit // 2)
        if not count or self.is_enumerated:
            return self.asked[:0]
        if self.is_frozen:
            self.residuals = self.residuals or ResidualSample(self.posterior, self.task.rng)
            self.asked = self.residuals.sample.take_masks(count)
        else:
            self.asked = self._design(wanted, count) > 0
        return with_complements(self.asked)

    def _design(self, wanted: int, count: int) -> Floats:
        """The first `count` pairs of a round of `wanted`."""
        self.candidates = self._candidates(self.posterior, wanted)
        return self._choose(self.candidates, min(count, len(self.candidates)))

    def _candidates(self, posterior: GamePosterior, wanted: int) -> Floats:
        """The probes come first, so that they are the design's random picks."""
        probes = self.tests.draw(self.posterior, wanted // self.random_every)
        return unseen_among(posterior.z, np.r_[probes, candidate_pairs(posterior, wanted, self.task.rng)])

    def _choose(self, candidates: Floats, count: int) -> Floats:
        """The best of the candidates. It also notes how far the fit expects them to move the values."""
        chosen, reduction = choose_pairs(self.posterior, candidates, count, self.random_every)
        self.forecast = calibration.Forecast(self.pairs, self.posterior.values, reduction * self.posterior.scale**2)
        return chosen

    @one_thread
    def tell(self, payoffs: Floats) -> None:
        payoffs = payoffs.reshape(len(self.asked), 2, -1)
        y = _odd_part(payoffs)
        self.seen += np.bincount(size_of(self.asked), minlength=len(self.seen))
        self.weighted_sum += self.sizes.weights(self.asked).T @ y
        if self.residuals:
            self.residuals.add(self.asked, y)
        elif not self.is_enumerated:
            self._refit(payoffs)

    def _refit(self, payoffs: Floats) -> None:
        is_first, prior = len(self.payoffs) == 1, self.posterior.prior
        errors = _odd_part(payoffs) - self.posterior.predict(signs(self.asked))
        self.forecasts.append(self.forecast._replace(largest_error=np.abs(errors).max(axis=0)))
        self.payoffs = np.r_[self.payoffs, payoffs]
        z, ranges = np.r_[self.posterior.z, signs(self.asked)], np.ptp(self.payoffs[1:], axis=(0, 1))
        if ranges.any() and self.n_players <= MOST_LINK_PLAYERS:
            widest_output = rounded(self.payoffs - self.task.empty)[..., ranges.argmax()]
            # A link that was not used may have flattened into a line, from which no step leads back.
            self.link = fit_link(z, widest_output, prior.relevance, prior.link)
            link = self.link if self.link.evidence > LEAST_LINK_EVIDENCE else None
            prior = replace(prior, link=link, link_values=link.values(self.sizes) if link else None)
        self.posterior = learn(GamePosterior(prior, z, rounded(_odd_part(self.payoffs))), is_first)
        self.tests.record(z)
        self.fitted_candidates, self.unfitted_share = self.candidates, self.sizes.unseen_share(self.seen)
        self.fitted: Estimate | None = None
        """Found when first needed."""

    @one_thread
    def estimate(self) -> Estimate:
        if self.is_enumerated:
            return exactly(self.weighted_sum.copy())
        if self.pairs < least_pairs(self.n_players):
            return without_errors(self.posterior.values)
        self.fitted = fitted = self.fitted or self._fitted_estimate()
        values, variance, factor = fitted.values, fitted.variance, fitted.factor
        forecasts = calibration.recent(self.forecasts, len(self.posterior.z) - 1)
        largest_error = reduce(np.maximum, (forecast.largest_error for forecast in forecasts), 0 * values[0])
        if self.residuals:
            values, variance, factor = self.residuals.correct(values, variance, factor)
            largest_error = np.maximum(largest_error, self.residuals.largest_residual)
        floor = calibration.rare_event_floor(values, self.posterior, largest_error, self.pairs, len(self.tests))
        # If only the even part has varied, its range is all that tells of the scale. If nothing has, nothing is known.
        floor = np.where(floor > 0, floor, rare_event_variance(np.ptp(self.payoffs, axis=(0, 1)), self.pairs))
        variance = np.maximum(variance, self.sizes.unseen_share(self.seen) * np.where(floor > 0, floor, np.nan))
        if self.task.index.name == "shapley":
            # The gap is rounding alone: the empty and full coalitions are among the pairs.
            values = values + (self.task.full - self.task.empty - values.sum(axis=0)) / self.n_players
        return replace(fitted, values=values, variance=variance, factor=factor)

    def _fitted_estimate(self) -> Estimate:
        """The average of the models, with the posterior's covariance scaled by their errors."""
        posterior, pairs = self.posterior, len(self.posterior.z) - 1
        values, error_ratio = posterior.values, np.ones_like(posterior.scale)
        if pairs < min(MOST_AVERAGED_PAIRS, most_fitted(self.n_players)) and posterior.scale.any():
            values, error_ratio = average_models(posterior, self.payoffs, np.random.default_rng([self.seed, pairs]))
        inflation = calibration.variance_inflation(posterior.values, calibration.recent(self.forecasts, pairs))
        eigenvalues, eigenvectors = np.linalg.eigh(posterior.covariance(self.fitted_candidates))
        factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[..., None]
        factor = factor * posterior.scale * np.sqrt(calibration.OPTIMISM * inflation * error_ratio)
        # The inflation is an average over the players, so each also gets the square of half its own last move.
        last_move = posterior.values - self.forecasts[-1].values
        variance = np.square(factor).sum(axis=0) + self.unfitted_share * error_ratio * (last_move / 2) ** 2
        # An interval reaches the process's own estimate, and what the probes say.
        variance = np.maximum(variance, ((values - posterior.values) / 2) ** 2)
        variance = np.maximum(variance, self.tests.disagreement(posterior, values))
        dof = np.zeros_like(values) + calibration.degrees_of_freedom(inflation, pairs, self.n_players)
        return Estimate(values, variance, dof, factor, np.array(False))

    def is_checked(self) -> bool:
        """Past the last fit, every pair is a random test of it."""
        return self.is_enumerated or self.is_frozen or len(self.tests) >= self.n_due_probes

    @one_thread
    def ask_check(self, limit: int, half_width: float) -> Masks:
        self.n_due_probes = calibration.due_probes(self.posterior, half_width)
        if self.is_checked():
            return self.asked[:0]
        probes = self.tests.draw(self.posterior, self.n_due_probes - len(self.tests))[: limit // 2]
        self.asked = probes > 0
        if len(probes):
            self._choose(probes, len(probes))  # for the forecast alone
        else:
            self.tests.record(self.posterior.z)
        return with_complements(self.asked)


def _odd_part(payoffs: Floats) -> Floats:
    return (payoffs[:, 0] - payoffs[:, 1]) / 2


def rounded(numbers: Floats) -> Floats:
    """To 30 bits. The choice of pairs amplifies a payoff's last digits, which can depend on its batch."""
    fractions, exponents = np.frexp(numbers)
    return np.ldexp(np.round(fractions * 2**30), exponents - 30)
