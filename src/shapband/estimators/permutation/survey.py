"""From a row's evaluated pairs to its values: a survey of the background rows, assisted by the control variate.

Scenario b is visited with chance pi_b, and its draws give an unbiased f_b. The estimate is the difference estimator of
survey sampling (Sarndal, Swensson and Wretman 1992):

    sum over all b of w_b g_b  +  sum over the visited b of (w_b / pi_b) (f_b - g_b).

A draw that has only the share k of its pairs divides their sum by k. Once every scenario has a whole draw, neither the
choice of scenarios nor most of g's error is left in the estimate.
"""

from typing import NamedTuple

import numpy as np

from shapband.estimators.permutation.control import Fitted, Regression, fit
from shapband.estimators.permutation.correction import Found, Sample, Settings, correct
from shapband.estimators.permutation.cubics import N_FOLDS, N_ROWS, own_coefficients, shared_coefficients
from shapband.estimators.permutation.design import matrices_for
from shapband.estimators.permutation.guards import GROUPS, RowMean, in_groups
from shapband.estimators.permutation.sampling import MIN_DRAWS
from shapband.support.arrays import Floats, Ints, Singles

_FEWEST_FOR_RIDGE, _FEWEST_FOR_OWN = 0.6, 1.5
"""Whole draws in an average visit. With fewer, the ridge weights' larger noise outweighs their smaller leakage; and a
scenario's other draws say too little of its own cubic terms."""
_FIRST_TRUST, _TRUST_RANGE, _TRUST_FACTOR = 1.0, (0.3, 30), 2
"""See `Settings.trust`. It is measured on the draws of the pass before, whose noise is about twice the last pass's."""
_FEW_PLAYERS = 0.3
"""Times the columns squared: the draws at which the two estimates of the variance count equally."""
_PAIRS_PER_TRY = 4
"""A pair's residual counts about this many times in a value, as 1 / |x_i|^2 does for a middling size."""
_MOST_CELLS = 2**19
"""Outputs times draws times players that are worked on at once."""


class Visits(NamedTuple):
    """The scenarios that a row has evaluated pairs in."""

    scenarios: Ints
    weights: Floats  # w
    chances: Floats  # pi
    precisions: Singles  # one over the square of how noisy each was taken to be, which is about 1
    n_draws: Ints
    coverage: Floats  # the sum of k over its draws


class PilotFit(NamedTuple):
    """What the pilot's walks say. Fields start with the axis of outputs, or of rows and outputs."""

    contributions: Singles  # (players, walks)
    slopes: Singles  # (players,): on the gaps, which give the first g
    unexplained: Singles  # (players,): what that is taken to leave

    def at(self, index: int | slice) -> "PilotFit":
        return PilotFit(self.contributions[index], self.slopes[index], self.unexplained[index])

    def times(self, scale: Singles) -> "PilotFit":
        """`scale` is (outputs,). Only the ratios of `unexplained` matter."""
        return PilotFit(self.contributions * scale[:, None, None], self.slopes * scale[:, None], self.unexplained)


class Survey:
    """Passes over the draws take turns with the fits. A better g and better cubic terms make the draws less noisy, and
    those in turn make them better."""

    def __init__(self, n_columns: Ints, visits: Visits, sample: Sample, regression: Regression) -> None:
        self.visits, self.sample, self.regression = visits, sample, regression
        self.usual_coverage = visits.coverage.sum() / len(visits.coverage)
        by_ridge = bool(self.usual_coverage >= _FEWEST_FOR_RIDGE)
        self.matrices, self.designs, self.leakage = matrices_for(n_columns, by_ridge)
        self.expansions = visits.weights / visits.chances

    def mean(self, odd_parts: Singles, totals: Singles, pilot: PilotFit) -> RowMean:
        """From (outputs, pairs) and (outputs, visits)."""
        n_outputs, n = len(totals), len(self.sample.seen) - 1
        values, variance = np.zeros((2, n_outputs, n + 1))
        factor = np.zeros((n_outputs, GROUPS, n + 1), np.float32)
        step = max(_MOST_CELLS // (len(self.sample.players) * n), 1)
        for part in (slice(start, start + step) for start in range(0, n_outputs, step)):
            self._solve(odd_parts[part], totals[part], pilot.at(part), values[part], variance[part], factor[part])

        # An event may be rare for want of scenarios, or for want of coalitions in them.
        unvisited = (1 - self.visits.weights.sum()) / len(self.visits.weights)
        n_tries = 1 / max(unvisited, 1 / max(len(self.sample.order), len(self.sample.pairs) / _PAIRS_PER_TRY))
        return RowMean(values[:, :n], variance[:, :n], factor[..., :n], np.full((n_outputs, n), n_tries))

    def _solve(
        self, odd_parts: Singles, totals: Singles, pilot: PilotFit, values: Floats, variance: Floats, factor: Singles
    ) -> None:
        """Fill the last three arrays."""
        visits, sample, regression = self.visits, self.sample, self.regression
        (n_outputs, n_visits), (n_draws, n_columns) = totals.shape, sample.players.shape
        seen = (sample.seen > 0.5).nonzero()[0]
        g, unexplained = regression.gaps * pilot.slopes[..., None], pilot.unexplained.copy()
        f = np.zeros(g.shape, np.float32)
        f[..., n_visits : n_visits + MIN_DRAWS] = pilot.contributions
        of_draws = np.zeros((n_outputs, n_draws, n_columns), np.float32)
        weights = np.zeros(-(-n_draws // N_FOLDS) * N_FOLDS, np.float32)
        weights[:n_draws] = visits.precisions.repeat(visits.n_draws)
        sums = np.zeros((n_outputs, N_ROWS, len(weights)), np.float32)
        coefficients, deviations = np.zeros((n_outputs, 2, n_draws), np.float32), np.zeros((n_outputs, 0), np.float32)
        trust, agreement = np.zeros(n_outputs, np.float32), np.zeros((n_outputs, 2))
        room = np.zeros((4, len(sample.seen)), np.float32), np.zeros((5, n_columns), np.float32)
        variances = np.zeros((n_outputs, 2, len(sample.seen)))
        second_terms = np.empty(len(sample.pairs), np.float32)
        room_to_fit = np.empty((4, len(regression.shares)), np.float32)

        fits_own = self.usual_coverage > _FEWEST_FOR_OWN
        last = 2 + fits_own
        for number in range(last + 1):
            if number == last:
                trust, deviations = self._deviations(agreement)
            for o in range(n_outputs):
                fitted = Fitted(g[o], unexplained[o], values[o])
                settings = Settings(
                    number, number + o == 0, trust[o], visits.precisions, coefficients[o], deviations[o]
                )
                found = Found(second_terms, of_draws[o], f[o], sums[o], agreement[o], variances[o], factor[o])
                correct(self.matrices, self.designs, sample, odd_parts[o], totals[o], fitted, settings, found, *room)
                if number == 0 or (number == 1 and self.usual_coverage < 1):
                    fit(regression, seen, f[o], fitted, room_to_fit)
            trust[:] = _FIRST_TRUST
            if 0 < number < last:
                coefficients = np.ascontiguousarray(shared_coefficients(sums, weights))
                if fits_own:
                    coefficients[..., :n_draws] += own_coefficients(sums, coefficients, sample.first_draws)

        # Single pairs miss how a player's terms in one draw go together, which matters among few players. Whole draws
        # show that, but are fewer, and only with other draws beside them can they tell it from g's error.
        by_pairs, by_draws = variances.swapaxes(0, 1)
        variance += by_pairs + np.maximum(by_draws - by_pairs, 0) * fits_own / (
            1 + _FEW_PLAYERS * n_columns**2 / n_draws
        )
        errors = f[..., :n_visits] - g[..., :n_visits]
        values += np.einsum("ojv,v->oj", errors, self.expansions)
        if visits.chances.min() < 1:
            errors *= (self.expansions * np.sqrt(1 - visits.chances)).astype(np.float32)
            variance += np.einsum("ojv,ojv->oj", errors, errors)
            factor += in_groups(errors.mT)

    def _deviations(self, agreement: Floats) -> tuple[Singles, Singles]:
        """The last pass's trust, (outputs,), and its deviations, (outputs, draws). The estimate's variance is

            the sum over the visits of (w_b / pi_b)^2 ((1 - pi_b) (f_b - g_b)^2 + pi_b var f_b).

        For var f_b, a residual is noise, which all counts, plus h's error, of which a draw leaves the share
        1 - k (1 - leakage). The two can be told apart only where h rests on a whole other draw. Elsewhere all of it is
        counted, but for a whole draw that a part of another follows: that part then stands in for its noise.
        """
        visits, shares, trust = self.visits, self.sample.shares, np.zeros(len(agreement))
        deviations = (self.expansions * np.sqrt(visits.chances) / visits.coverage)[None].repeat(len(trust), axis=0)
        if len(shares) > len(visits.n_draws):
            coverage, weights = (
                visits.coverage.repeat(visits.n_draws),
                visits.precisions.repeat(visits.n_draws) * shares,
            )
            others = (coverage - shares).round(5)
            # What two draws of a scenario agree on is g's error, and the rest is noise.
            common, whole = agreement[:, 0] / (weights @ others), agreement[:, 1] / (weights @ (others > 0))
            trust = np.clip(_TRUST_FACTOR * common / np.maximum(whole - common, 1e-3 * whole + 1e-30), *_TRUST_RANGE)
            noise = 1 / (1 + 1 / (np.maximum(others, 1) + 2 * _TRUST_FACTOR / trust[:, None]))
            cancelled = np.where(others >= 1, shares * (1 - noise) - (coverage < 2) * noise / shares, others > 0)
            deviations = deviations.repeat(visits.n_draws, axis=1) * np.sqrt(1 - (1 - self.leakage) * cancelled)
        return trust.astype(np.float32), deviations.astype(np.float32)
