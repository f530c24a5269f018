"""One run: choose pairs, take their payoffs and refit; test the leading players; and past the last fit, sample."""

from dataclasses import replace

import numpy as np
from threadpoolctl import ThreadpoolController

from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import Task
from shapband.estimators.strata import with_complements
from shapband.estimators.surrogate import calibration
from shapband.estimators.surrogate.design import ResidualSample, candidate_pairs, choose_pairs
from shapband.estimators.surrogate.learning import learn
from shapband.estimators.surrogate.link import SigmoidLink, fit_link
from shapband.estimators.surrogate.process import GamePosterior, Prior
from shapband.estimators.surrogate.rounds import least_pairs, most_fitted, pairs_after_round
from shapband.estimators.surrogate.sizes import Sizes, signs, size_of
from shapband.estimators.variance import exactly, rare_event_variance, without_errors
from shapband.support.arrays import Floats, Ints, Masks
from shapband.support.threads import limited

# The choice of pairs amplifies rounding, which depends on the number of threads. One thread keeps runs repeatable.
one_thread = limited(ThreadpoolController().select(user_api="blas"), 1)
LEAST_LINK_EVIDENCE = 0.25
"""Chosen on generated games. A link that fits only a little better than a sum does harm at small budgets."""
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
        self.tests = calibration.LeaderTests(task.n_players, len(task.empty), task.rng)
        self.goal_half_width = 0.0
        """As of the last time that the goal seemed to be met."""
        self.open_test: calibration.MarginalDraws | None = None
        """The test whose payoffs are awaited."""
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

    @one_thread
    def ask(self, limit: int) -> Masks:
        wanted = pairs_after_round(self.pairs, self.n_players) - self.pairs
        count = min(wanted, limit // 2)
        if not count or self.is_enumerated:
            return self.asked[:0]
        if self.is_frozen:
            self.residuals = self.residuals or ResidualSample(self.posterior, self.task.rng)
            self.asked = self.residuals.sample.take_masks(count)
        elif (counts := self._due_draws()).any() and len(masks := self._ask_test(counts, limit)):
            return masks
        else:
            self.asked = self._design(wanted, count) > 0
        return with_complements(self.asked)

    def _design(self, wanted: int, count: int) -> Floats:
        """The first `count` pairs of a round of `wanted`."""
        self.candidates = candidate_pairs(self.posterior, wanted, self.task.rng)
        return self._choose(self.candidates, min(count, len(self.candidates)))

    def _choose(self, candidates: Floats, count: int) -> Floats:
        """The best of the candidates. It also notes how far the fit expects them to move the values."""
        chosen, reduction = choose_pairs(self.posterior, candidates, count)
        self.forecast = calibration.Forecast(self.pairs, self.posterior.values, reduction * self.posterior.scale**2)
        return chosen

    @one_thread
    def tell(self, payoffs: Floats) -> None:
        payoffs = payoffs.reshape(len(self.asked), 2, -1)
        y = _odd_part(payoffs)
        self.seen += np.bincount(size_of(self.asked), minlength=len(self.seen))
        self.weighted_sum += self.sizes.weights(self.asked).T @ y
        if self.open_test:
            self.tests.record(self.open_test, y, self.pairs)
            self.open_test = None
        if self.residuals:
            self.residuals.add(self.asked, y)
        elif not self.is_enumerated:
            self._refit(payoffs)

    def _refit(self, payoffs: Floats) -> None:
        is_first, prior = len(self.payoffs) == 1, self.posterior.prior
        self.payoffs = np.r_[self.payoffs, payoffs]
        z, ranges = np.r_[self.posterior.z, signs(self.asked)], np.ptp(self.payoffs[1:], axis=(0, 1))
        if ranges.any() and self.n_players <= MOST_LINK_PLAYERS:
            widest_output = rounded(self.payoffs - self.task.empty)[..., ranges.argmax()]
            # A link that was not used may have flattened into a line, from which no step leads back.
            self.link = fit_link(z, widest_output, prior.relevance, prior.link)
            link = self.link if self.link.evidence > LEAST_LINK_EVIDENCE else None
            prior = replace(prior, link=link, link_values=link.values(self.sizes) if link else None)
        self.posterior = learn(GamePosterior(prior, z, rounded(_odd_part(self.payoffs))), is_first)
        self.forecasts.append(self.forecast)
        self.fitted_candidates, self.unfitted_share = self.candidates, self.sizes.unseen_share(self.seen)
        self.covariance_factor: Floats | None = None
        """Of the posterior covariance, found when first needed."""

    @one_thread
    def estimate(self) -> Estimate:
        """The posterior mean. Its variance is the inflated posterior's, plus the allowances below, in their order."""
        if self.is_enumerated:
            return exactly(self.weighted_sum.copy())
        posterior, values = self.posterior, self.posterior.values
        if self.pairs < least_pairs(self.n_players):
            return without_errors(values)
        if self.covariance_factor is None:
            eigenvalues, eigenvectors = np.linalg.eigh(posterior.covariance(self.fitted_candidates))
            self.covariance_factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[..., None]
        inflation = calibration.variance_inflation(values, len(posterior.z) - 1, self.forecasts)
        factor = self.covariance_factor * posterior.scale * np.sqrt(inflation)
        # The inflation is an average over the players, so each also gets the square of half its own last move.
        last_move = values - self.forecasts[-1].values
        variance = np.square(factor).sum(axis=0) + self.unfitted_share * (last_move / 2) ** 2
        variance = np.maximum(variance, self.tests.disagreement(values, self.pairs) * (not self.residuals))

        # An unseen event may be as large as any value, marginal contribution or unexplained gap within a pair.
        jump = np.abs(np.r_[values, 2 * posterior.y - posterior.z @ values, self.tests.largest]).max(axis=0)
        if self.residuals:
            values, variance, factor = self.residuals.correct(values, variance, factor)
            jump = np.maximum(jump, 2 * self.residuals.largest_residual)
        jump = np.where(jump > 0, jump, np.ptp(self.payoffs, axis=(0, 1)))
        variance = variance + rare_event_variance(jump, self.pairs, self.sizes.unseen_share(self.seen))
        variance = np.where(jump > 0, variance + self._untested_variance(), np.nan)

        if self.task.index.name == "shapley":
            # The gap is rounding alone: the empty and full coalitions are among the pairs.
            values = values + (self.task.full - self.task.empty - values.sum(axis=0)) / self.n_players
        dof = np.zeros_like(values) + calibration.degrees_of_freedom(inflation, self.pairs, self.n_players)
        return Estimate(values, variance, dof, factor, np.array(False))

    def is_checked(self) -> bool:
        """Past the last fit, every pair is a random test of it."""
        return self.is_enumerated or self.is_frozen or not self._missing_draws().any()

    @one_thread
    def ask_check(self, limit: int, half_width: float) -> Masks:
        self.goal_half_width = half_width
        return self.asked[:0] if self.is_checked() else self._ask_test(self._missing_draws(), limit)

    def _missing_draws(self) -> Ints:
        return self.tests.missing_draws(self.posterior.values, self.pairs, self.goal_half_width)

    def _untested_variance(self) -> Floats:
        return self.sizes.unseen_share(self.seen) * self.tests.variance(self.posterior.values, self.pairs)

    def _due_draws(self) -> Ints:
        """The draws of a test that no goal asks for. One leader is tested where that is cheap, where the lack of a test
        is most of its variance, or again if its last test disagrees with the fit."""
        values, tests, counts = self.posterior.values, self.tests, np.zeros(self.n_players, np.intp)
        if self.pairs < least_pairs(self.n_players):
            return counts
        untested = tests.untested_leaders(values, self.pairs)[:1]
        disputed = tests.disagreement(values, self.pairs).max(axis=1) * (tests.tested_at < self.pairs)
        if len(untested) and tests.is_first_test_cheap(self.pairs):
            counts[untested] = tests.usual_draws(self.pairs)
        elif len(untested) or disputed.any():
            half_variance = self.estimate().variance[: self.n_players].max(axis=1) / 2
            counts[disputed > half_variance] = 2 * tests.usual_draws(self.pairs)
            is_lacking = self._untested_variance()[untested].max(axis=1) > half_variance[untested]
            counts[untested[is_lacking]] = tests.usual_draws(self.pairs)
        return counts

    def _ask_test(self, counts: Ints, limit: int) -> Masks:
        """The coalitions of `counts` draws for each player. If `limit` cuts the test short, they only feed the fit."""
        draws = self.tests.draw(self.posterior, counts, self.pairs)
        self.asked = draws.unseen[: limit // 2]
        if not len(draws.unseen):
            self.tests.record(draws, self.posterior.y[:0], self.pairs)
        elif len(self.asked):
            self.open_test = draws if len(self.asked) == len(draws.unseen) else None
            self._choose(signs(self.asked), len(self.asked))
        return with_complements(self.asked)


def _odd_part(payoffs: Floats) -> Floats:
    return (payoffs[:, 0] - payoffs[:, 1]) / 2


def rounded(numbers: Floats) -> Floats:
    """To 30 bits. The choice of pairs amplifies a payoff's last digits, which can depend on its batch."""
    fractions, exponents = np.frexp(numbers)
    return np.ldexp(np.round(fractions * 2**30), exponents - 30)
