"""The error bar. The posterior's own is too narrow: its prior was fitted to the same payoffs, and is never quite right.

Three things widen it. `variance_inflation` compares how far the values moved with how far the fits said they would.
`rare_event_floor` leaves room for what no payoff has shown. `LeaderProbes` look for that, and compare the largest
values with an estimate that does not rest on the fit. The constants were chosen by counting each player's coverage on
generated games; they are not theorems.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from shapband.core.index import Index
from shapband.estimators.surrogate.design import first_places, unseen_among
from shapband.estimators.surrogate.process import GamePosterior
from shapband.estimators.surrogate.sizes import signs, size_of
from shapband.support.arrays import Floats, Masks

LOOK_BACK = 0.62
"""Forecasts are compared back to a fit on this share of the pairs: two rounds. With one, runs stop on a lucky round."""
OPTIMISM = 1.25
"""A further factor on the variance: an error that successive fits share makes no movement."""
RARE_RATE, GAP_RATE, HINDSIGHT_RATE = 0.6, 3, 10
"""See `rare_event_floor`."""
PAIRS_PER_PROBE = 4
"""So many chosen pairs are taken to search for a rare event as well as one probe does."""
N_LEADERS, LEADING_SHARE = 3, 1 / 4
"""The players to probe: the largest few, if their values are at least this share of the very largest."""
LEAST_PROBES, USUAL_PROBES, MOST_PROBE_SHARE = 6, 60, 1 / 5
"""The fewest that test a player. A goal needs at most the usual number, or in a long run this share of the pairs."""
FALSE_ALARMS = 0.03
"""The chance that a player's test fails though the surrogate is right."""
GOLDEN_RATIO = (1 + 5**0.5) / 2


class Forecast(NamedTuple):
    """A fit, and what it expected of the next round."""

    pairs: int
    values: Floats
    movement: Floats
    """(outputs,): the expected squared distance to the next fit's values."""
    largest_error: Floats | float = 0.0
    """(outputs,): of its predictions of that round's y."""


def recent(forecasts: list[Forecast], pairs: int) -> list[Forecast]:
    """Those since a fit on LOOK_BACK of the pairs. The very first was made before any fit, and never counts."""
    n_older = sum(forecast.pairs <= LOOK_BACK * pairs for forecast in forecasts)
    return forecasts[max(n_older - 1, 1) :]


def variance_inflation(values: Floats, forecasts: list[Forecast]) -> Floats:
    """For each output, max(k, (1 + k) / 2), where k is the values' real squared movement over the forecast one.

    So a fit that proved too cautious is believed only halfway.
    """
    moved = np.square(np.diff([*(forecast.values for forecast in forecasts), values], axis=0)).sum(axis=(0, 1))
    expected = sum((forecast.movement for forecast in forecasts), np.zeros_like(moved))
    k = np.divide(moved, expected, out=np.ones_like(moved), where=expected > 0)
    return np.maximum(k, (1 + k) / 2)


def degrees_of_freedom(inflation: Floats, pairs: int, n_players: int) -> Floats:
    """A fit that is far off errs much more for some players than for others, so its errors have heavy tails."""
    return np.maximum(pairs / np.maximum(inflation, 1) ** 2, max(pairs / n_players, 2))


def rare_event_floor(
    values: Floats, posterior: GamePosterior, largest_error: Floats, pairs: int, n_probes: int
) -> Floats:
    """The least variance of each value after m pairs of n players: the square of the largest of four terms.

    RARE_RATE J / m            an unseen event J, as large as any value or as twice the `largest_error` of a forecast
    |value| / tries            the player's own gain may vanish on coalitions that no probe has met
    GAP_RATE G n / m^2         with few pairs a player, whole sizes are unexplored, and may hold the `largest_gap` G
    HINDSIGHT_RATE H n / m^2   and a threshold can explain any payoffs perfectly, and wrongly. H is how much of the
                               largest error of a forecast the fit has since explained away
    """
    jump = np.maximum(np.abs(values).max(axis=0), 2 * largest_error)
    hindsight = largest_error - 2 * np.abs(posterior.leave_one_out_errors[1:]).max(axis=0)
    early = np.maximum(GAP_RATE * largest_gap(posterior), HINDSIGHT_RATE * hindsight) * len(values) / pairs
    tries = n_probes + max(pairs - n_probes, 0) / PAIRS_PER_PROBE
    return np.maximum(np.maximum(RARE_RATE * jump, early) / pairs, np.abs(values) / tries) ** 2


def largest_gap(posterior: GamePosterior) -> Floats:
    """(outputs,): of the differences between a pair's two payoffs, the most that the values leave unexplained."""
    return np.abs(2 * posterior.y - posterior.z @ posterior.values).max(axis=0)


def due_probes(posterior: GamePosterior, half_width: float) -> int:
    """How many it takes to claim `half_width`. A probe sees one side of a leader's gain, so a jump J in that gain which
    M probes have missed may still be worth 2 J / M. It may be as large as any value or gap."""
    jump, pairs = max(np.abs(posterior.values).max(), largest_gap(posterior).max()), len(posterior.z)
    return int(min(2 * jump / max(half_width, 1e-300), max(USUAL_PROBES, MOST_PROBE_SHARE * pairs)))


class ProbeMean(NamedTuple):
    """What the probes say of one player's value, for each output."""

    mean: Floats
    standard_error: Floats
    n_probes: int

    def disagreement(self, values: Floats) -> Floats:
        """The squared distance from `values` that the probes' own error does not explain."""
        margin = stdtrit(self.n_probes - 1, 1 - FALSE_ALARMS / 2) * self.standard_error
        return np.maximum((self.mean - values) ** 2 - margin**2, 0)


class LeaderProbes:
    """Random pairs that test the fit, whatever it believes, and that look where the leading players' values lie.

    A value is its player's mean gain when each other one joins with chance p, over a uniform p for the Shapley value
    and at p = 1/2 for Banzhaf's (Owen 1972). So half of its weight lies on coalitions that hold the player, however
    small they are. A probe draws p, and lets each leader join on a fair coin and the others with chance p. With
    r = y - f the fit's residual there, and w the product over the other leaders of 2 p if present and 2 (1 - p) if not,

        (f's value of i) + 2 z_i w r

    has the mean value of leader i in the game. Once a probe has been fitted, its leave-one-out error stands for r.
    """

    def __init__(self, index: Index, rng: np.random.Generator) -> None:
        self.index, self.rng, self.shift = index, rng, rng.random()
        self.places = np.zeros(0, np.intp)
        """Of each probe among the fitted pairs, or -1 if its pair had been seen before, so that r is 0."""
        self.weights = np.zeros((0, len(index.weights)))
        """2 z_i w for the leaders of the time, and NaN for the others."""
        self.means: dict[int, ProbeMean] = {}
        """As of the latest `disagreement`."""

    def __len__(self) -> int:
        return len(self.places)

    def draw(self, posterior: GamePosterior, count: int) -> Floats:
        """The pairs of `count` more probes, less those that have been seen."""
        n, is_leader = len(self.index.weights), _leaders(posterior.values) & (len(posterior.z) > 1)
        # Steps of the golden ratio spread any run of probes evenly. A coalition's complement stands for 1 - p.
        spread = (self.shift + GOLDEN_RATIO * (len(self) + np.arange(count))[:, None]) % 1
        p = spread / 2 if self.index.name == "shapley" else np.full_like(spread, 0.5)
        masks = self.rng.random((count, n)) < np.where(is_leader, 0.5, p)
        ratios = np.where(is_leader, 2 * np.where(masks, p, 1 - p), 1)
        excess = 2 * size_of(masks) - n
        z = signs(masks ^ ((excess > 0) | ((excess == 0) & masks[:, -1]))[:, None])
        weights = np.where(is_leader, 2 * z * ratios.prod(axis=1, keepdims=True) / ratios, np.nan)
        self._drawn = z, weights, len(posterior.z)
        return unseen_among(posterior.z, z)

    def record(self, fitted: Floats) -> None:
        """Count the latest draws, up to the first that a budget kept out of the `fitted` pairs."""
        z, weights, n_before = self._drawn
        places = first_places(np.r_[fitted, z] > 0)[len(fitted) :]
        is_paid = np.logical_and.accumulate(places < len(fitted))
        self.places = np.r_[self.places, np.where(places < n_before, -1, places)[is_paid]]
        self.weights = np.r_[self.weights, weights[is_paid]]

    def disagreement(self, posterior: GamePosterior, values: Floats) -> Floats:
        """Of each of the `values` with the probes in which its player was a leader."""
        residuals = posterior.leave_one_out_errors[self.places] * (self.places >= 0)[:, None]
        was_leader, squares = np.isfinite(self.weights), np.zeros_like(values)
        for player in np.flatnonzero(was_leader.sum(axis=0) >= LEAST_PROBES).tolist():
            terms = (self.weights[:, player, None] * residuals)[was_leader[:, player]]
            error = terms.std(axis=0, ddof=1) / np.sqrt(len(terms))
            self.means[player] = ProbeMean(posterior.values[player] + terms.mean(axis=0), error, len(terms))
            squares[player] = self.means[player].disagreement(values[player])
        return squares


def _leaders(values: Floats) -> Masks:
    sizes = np.abs(values).max(axis=1)
    return (np.argsort(np.argsort(-sizes, kind="stable")) < N_LEADERS) & (sizes >= LEADING_SHARE * sizes.max())
