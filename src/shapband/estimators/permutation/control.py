"""A control variate: a prediction g_b of each scenario's Shapley values, made from the other scenarios' draws.

With x_j the row's standardised level of player j and z_bj the scenario's,

    g_bj = (x_j - z_bj) (alpha_j + sum_k beta_jk t_bk)  +  gamma_j[bin of z_bj].

The *traits* t_b are mixtures of the scenario's payoff and its principal components. The bin's term counts only if x_j
is in another bin. Each term in turn is fitted by ridge regression to what the earlier ones leave. A scenario's own part
in each such step is known, and is taken out of its prediction.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.core.protocol import Scenarios
from shapband.estimators.permutation.allocation import AssumedLink
from shapband.support.arrays import Floats, Ints, Singles, scramble
from shapband.support.compiling import vectorised

# Set on fourteen networks, boosters and kernel machines, none of which is among the benchmarks' real models. The
# priors are variances, as shares of what a plain slope leaves unexplained.
_TRAIT_PRIOR, _BIN_PRIOR = 0.03, 0.09
_GAP_NOISE = 0.5
"""The share of a player's own error that is taken to grow with its squared gap. It keeps wild levels from ruling."""
_SLOPE_PENALTY = 0.3
"""In observations."""
_PAYOFF_EMPHASIS = 5**0.5
"""The payoff's scale among the traits, where the first principal component has 1."""
_N_BINS, _N_PAYOFF_TRAITS = 6, 3
_MOST_FITTED = 512
"""Scenarios that the principal axes and the bins' edges are taken from. The choice affects only the variance."""
_MOST_LEVEL = 8
"""In standard deviations, so that one wild value does not rule the slopes."""
TINY = np.float32(1e-18)
"""Keeps a divisor above zero. Payoffs are scaled to about 1."""


class Covariates:
    """What all rows need of the background, worked out once. Means are weighted."""

    def __init__(self, scenarios: Scenarios) -> None:
        assert scenarios.levels is not None
        self.weights = weights = scenarios.weights
        self.centre, scale = scenarios.levels.mean(axis=0), scenarios.levels.std(axis=0)
        self.scale = np.where(scale > 1e-9, scale, 1.0)
        self.levels = levels = self.standardised(scenarios.levels)
        self.lengths = np.einsum("sj,sj->s", levels, levels)
        self.mean_levels = np.einsum("s,sj->j", weights, levels).astype(np.float32)
        self.mean_squares = np.einsum("s,sj,sj->j", weights, levels, levels).astype(np.float32)

        fitted = levels[:: 1 + (len(levels) - 1) // _MOST_FITTED]
        self.components = _leading_components(levels, fitted, weights, 12 if len(levels) <= 256 else 24)
        self.component_covariances = (self.components.T * weights) @ levels
        self.bin_edges = np.sort(fitted, axis=0)[np.arange(1, _N_BINS) * (len(fitted) - 1) // _N_BINS]
        self.bins = self.binned(levels)
        self.bin_weights = np.array([np.einsum("s,sj->j", weights, self.bins == each) for each in range(_N_BINS)])
        self._latest: Predictors | None = None

    @classmethod
    def of(cls, scenarios: Scenarios) -> "Covariates":
        if "covariates" not in scenarios.memo:
            scenarios.memo["covariates"] = cls(scenarios)
        return scenarios.memo["covariates"]

    def standardised(self, levels: Floats) -> Singles:
        return np.minimum(np.maximum((levels - self.centre) / self.scale, -_MOST_LEVEL), _MOST_LEVEL).astype(np.float32)

    def binned(self, levels: Singles) -> NDArray[np.int8]:
        return (levels[..., None, :] > self.bin_edges).sum(axis=-2, dtype=np.int8)

    def predictors(self, starts: Floats) -> "Predictors":
        """For these payoffs of the empty coalition, (scenarios, outputs). Most rows have the last row's."""
        latest = self._latest
        if latest is None or not np.array_equal(latest.starts, starts):
            latest = self._latest = self._predictors(starts.copy())
        return latest

    def _predictors(self, starts: Floats) -> "Predictors":
        deviations = starts - np.einsum("s,so->o", self.weights, starts)
        deviations /= np.maximum(np.abs(deviations).max(axis=0), 1e-300)
        fitted = deviations[:: 1 + (len(starts) - 1) // _MOST_FITTED]
        payoffs = _PAYOFF_EMPHASIS * _leading_components(deviations, fitted, self.weights, _N_PAYOFF_TRAITS)
        both = np.column_stack([payoffs, self.components])
        axes = np.linalg.eigh((both.T * self.weights) @ both)[1]
        covariances = np.vstack([(payoffs.T * self.weights) @ self.levels, self.component_covariances])
        # Rounded, so that the last digits of a payoff do not decide what an archive is asked for.
        order = np.lexsort((scramble(np.arange(len(starts), dtype=np.uint64)), deviations[:, -1].round(3)))
        ranks = np.empty(len(starts))
        ranks[order] = np.arange(len(starts))
        traits = np.column_stack([np.ones(len(both)), both @ axes]).astype(np.float32)
        # The traits have mean zero, so the mean of (x - z) t is minus the covariance of z and t.
        means = np.vstack([-self.mean_levels, -axes.T @ covariances, self.bin_weights]).astype(np.float32)
        penalties = np.repeat([0, 1 / _TRAIT_PRIOR, 1 / _BIN_PRIOR], [1, len(axes), _N_BINS]).astype(np.float32)
        return Predictors(traits, means, penalties, ranks, starts, {})


class Predictors(NamedTuple):
    """What follows from the scenarios and their payoffs. Terms are the traits, and then the bins."""

    traits: Singles  # (scenarios, traits): 1, and then uncorrelated ones of mean 0
    means: Singles  # (terms, players): as in `Regression`, for x = 0 and before the gaps are scaled
    penalties: Singles  # (terms,): one over the prior
    ranks: Floats  # (scenarios,): in the order of the last output
    starts: Floats  # (scenarios, outputs): the payoffs
    links: dict[int, AssumedLink]  # of the outputs that `link` has been asked for

    def link(self, output: int) -> AssumedLink:
        if output not in self.links:
            self.links[output] = AssumedLink(self.starts[:, output])
        return self.links[output]


def _leading_components(table: np.ndarray, fitted: np.ndarray, weights: Floats, count: int) -> Floats:
    """(rows, at most `count`), on the principal axes of `fitted`. Each has mean 0, and the first has variance 1."""
    is_wide = fitted.shape[1] > len(fitted)
    fitted = fitted.astype(float)
    axes = np.linalg.eigh(fitted @ fitted.T if is_wide else fitted.T @ fitted)[1][:, : -count - 1 : -1]
    if is_wide:
        axes = fitted.T @ axes
        axes /= np.maximum(np.linalg.norm(axes, axis=0), 1e-3 * np.linalg.norm(axes[:, 0]) + 1e-300)
    components = (table @ axes.astype(table.dtype)).astype(float)
    components -= weights @ components
    return components / max(np.sqrt(weights @ np.square(components)).max(), 1e-6)


class Regression(NamedTuple):
    """One row's observations, which are the same for every output."""

    shares: Singles  # (observations,): k, how much of a whole draw each rests on
    weights: Singles  # (observations,): k over the squared spread that its scenario is taken to have
    scenario_weights: Singles  # (observations,): w, or 0 for an observation that only teaches
    gaps: Singles  # (players, observations): x - z, scaled to a mean square of 1
    traits: Singles  # (traits, observations)
    bins: NDArray[np.int8]  # (players, observations): z's
    row_bins: NDArray[np.int8]  # (players,): x's
    means: Singles  # (terms, players): of what each coefficient multiplies, over all the scenarios
    penalties: Singles  # (terms,)


class Fitted(NamedTuple):
    """One output's control variate."""

    predicted: Singles  # (players, observations): g, without the observation's own part in the fit
    unexplained: Singles  # (players,): about the variance of phi_b - g_b
    mean: Floats  # (players,): of that g, over all the scenarios


@vectorised
def fit(regression: Regression, seen: Ints, observed: Singles, fitted: Fitted, room: Singles) -> None:
    """Fit the players who have been `seen` anew. `room` is (4, observations).

    Take an observation that rests on the share k of a draw. Its variance about g is its player's own unexplained
    variance, plus (1 / k - 1) times the mean of that over the players. Both are estimated from the errors of the
    earlier fit. The ridge penalty is that variance over the prior, so a player with little of its own is shrunk most.
    """
    shares, weights, gaps, predicted = regression.shares, regression.weights, regression.gaps, fitted.predicted
    residuals, own_parts, regressors, own_weights = room[0], room[1], room[2], room[3]
    summed = summed_squares = pooled = TINY
    for at in range(len(shares)):
        summed += shares[at]
        summed_squares += shares[at] * shares[at]
    for j in seen:
        squares = np.float32(0)
        for at in range(len(shares)):
            error = observed[j, at] - predicted[j, at]
            squares += shares[at] * weights[at] * error * error
        fitted.unexplained[j] = squares
        pooled += squares / (summed * np.float32(len(seen)))

    for j in seen:
        excess = (fitted.unexplained[j] - pooled * (summed - summed_squares)) / summed_squares
        fitted.unexplained[j] = excess * (excess > 0) + 0.1 * pooled
        own = fitted.unexplained[j]
        noise = summed_squares / summed + (1 - 0.9 * summed_squares / summed) * pooled / own
        mean, own_share = 0.0, np.float32(_GAP_NOISE * summed_squares / (summed * noise) + 0.1)
        for at in range(len(shares)):
            residuals[at], own_parts[at] = observed[j, at], 0
            own_weights[at] = weights[at] / (np.float32(1) - own_share + own_share * gaps[j, at] * gaps[j, at])
        for term in range(len(regression.penalties)):
            precision, summed_products = np.float32(_SLOPE_PENALTY + noise * regression.penalties[term]), np.float32(0)
            own_bin = np.int8(term - len(regression.traits))
            if own_bin < 0:
                for at in range(len(shares)):
                    regressors[at] = gaps[j, at] * regression.traits[term, at]
            elif own_bin != regression.row_bins[j]:
                for at in range(len(shares)):
                    regressors[at] = regression.bins[j, at] == own_bin
            else:
                continue
            for at in range(len(shares)):
                regressor = regressors[at]
                precision += own_weights[at] * regressor * regressor
                summed_products += own_weights[at] * regressor * residuals[at]
            coefficient = summed_products / precision
            mean += coefficient * regression.means[term, j]
            for at in range(len(shares)):
                own_precision = own_weights[at] * regressors[at] * regressors[at]
                residuals[at] -= coefficient * regressors[at]
                own_parts[at] += residuals[at] * own_precision / (precision - own_precision)
        for at in range(len(shares)):
            predicted[j, at] = observed[j, at] - residuals[at] - own_parts[at]
            mean -= regression.scenario_weights[at] * own_parts[at]
        fitted.mean[j] = mean
