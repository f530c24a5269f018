"""Values of a noisy game's mean payoff, whichever estimator runs.

An estimator pays once for some inputs and treats that first payoff as the truth: the empty and the full coalition
always, and every coalition if it samples without replacement. Call these inputs *units*. The values are linear in the
payoffs, so if unit u has the weights w_u in them, and its r_u payoffs have the mean m_u and the variance s_u^2,

    values   = the estimator's values   + sum over u of w_u (m_u - first_u)
    variance = the estimator's variance + sum over u of w_u^2 s_u^2 / r_u.

The estimator's own error has mean zero whatever the noise was, so the two errors are uncorrelated. Noise in any other
evaluation is fresh at each draw, and is part of the estimator's variance already.

Pairs are linear in the payoffs too, and are treated as further values.

Repeats follow Neyman's allocation, r_u proportional to the length of w_u. It does not look at the payoffs, so the means
are unbiased and a larger budget makes the same repeats first.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapband.core.index import log_choose
from shapband.core.protocol import Block, Estimate, Estimator, Request, Round
from shapband.estimators.strata import chunks
from shapband.support.arrays import Bits, Floats, Ints, Masks, count_bits, n_words, pack, unpack

_GROWTH = 1.3
_LEAST_AT_ENDS = 4
"""Payoffs of the full and of the empty coalition after the first round of repeats."""
_PRIOR_DOF = 4
"""A unit's variance is shrunk towards its size's, and that towards the mean of all sizes, by this many repeats."""
_FACTOR_ROWS = 64
_MOST_OF_A_SIZE = 2**16
ALL_SCENARIOS = -1


def repeatable_sizes(n_players: int) -> Masks:
    """By size: whether coalitions are kept to be repeated. Each of the others weighs too little to be worth it."""
    return log_choose(n_players) <= np.log(_MOST_OF_A_SIZE)


class Units(NamedTuple):
    """One entry for each unit. The first is the full coalition."""

    scenarios: Ints
    """ALL_SCENARIOS for the mean over all of them."""
    coalitions: Bits
    first: Floats
    """(units, outputs)."""
    n_payoffs: Ints
    """How many payoffs there are, the first included."""
    sums: Floats
    """(units, outputs): of the payoffs less the first."""
    squares: Floats
    """The same, squared before they are summed."""

    @classmethod
    def of(cls, scenarios: Ints, coalitions: Bits, first: Floats) -> "Units":
        return cls(scenarios, coalitions, first, np.ones(len(first), np.intp), 0 * first, 0 * first)

    @property
    def means(self) -> Floats:
        return self.first + self.sums / self.n_payoffs[:, None]

    @property
    def sizes(self) -> Ints:
        return count_bits(self.coalitions)


class RowRepeats(ABC):
    """The units of one row."""

    def __init__(self, block: Block, row: int, empty: Units, gaps: Floats) -> None:
        """`gaps`, (any, outputs), are differences between two payoffs of one input, from elsewhere."""
        self.block, self.row, self.gaps, n = block, row, gaps, block.n_players
        self.units = Units.of(np.zeros(1, np.intp), pack(np.ones((1, n), bool)), block.full[row, None])
        self.add(empty)
        self.n_ends = len(self.units.first)
        self.joining, self.leaving = np.r_[0, block.index.weights], np.r_[block.index.weights, 0]
        """By size: the index's weight on joining the other members, and on an outsider's joining them all."""
        size = np.arange(n + 1)
        self.pairs = block.estimand.pairs
        self.value_squares = n * (self.joining**2 / size.clip(1) + self.leaving**2 / (n - size).clip(1))
        self.pair_squares = self.pairs.index.mean_squares(n) if self.pairs else np.zeros(n + 1)
        """By size: the mean square of a payoff's weight in one term, times the squared number of its coalitions."""
        self.total_length = np.sqrt(n * self.value_squares + block.estimand.n_pairs * self.pair_squares).sum()
        """The summed length of all coalitions' weights."""
        self.level = 0.0
        """The evaluations that the allocation so far is meant for."""

    @abstractmethod
    def weights(self, units: slice) -> Floats:
        """(units, terms): the weight of each payoff in each value and pair."""

    def unrepeated_variance(self, of_sizes: Floats) -> Floats | float:
        """(terms, outputs): what the units that are never repeated add, given one payoff's variance by size."""
        return 0.0

    def add(self, units: Units) -> None:
        self.units = Units._make(map(np.concatenate, zip(self.units, units, strict=True)))

    @property
    def costs(self) -> Ints:
        return np.where(self.units.scenarios == ALL_SCENARIOS, len(self.block.scenarios.weights), 1)

    def ask(self, spent: int, limit: int, must_ask: bool) -> Ints:
        """The units to repeat next, the most useful first, for at most `limit` evaluations."""
        count, costs = self.units.n_payoffs, self.costs
        lengths = np.concatenate([np.linalg.norm(self.weights(part), axis=1) for part in self._parts()])
        rates = lengths / (self.total_length * costs)
        self.level = max(self.level, _GROWTH * spent)
        if must_ask and rates.any():
            self.level = max(_GROWTH * self.level, 1.001 * ((count + 1)[rates > 0] / rates[rates > 0]).min())
        wanted = np.maximum(rates * self.level, count).astype(np.intp)
        # The ends come first, until their noise is known: the full coalition, and the empty one in a few scenarios.
        least = np.zeros_like(wanted)
        least[0], least[1 : min(self.n_ends, 9)] = _LEAST_AT_ENDS, _LEAST_AT_ENDS if self.n_ends == 2 else 2
        extra = np.maximum(wanted, least) - count
        units = np.repeat(np.arange(len(extra)), extra)
        numbers = np.arange(len(units)) - (extra.cumsum() - extra)[units] + count[units] + 1
        due = np.where(numbers <= least[units], numbers - _LEAST_AT_ENDS, numbers / rates[units].clip(1e-30))
        units = units[np.argsort(due, kind="stable")]
        return units[costs[units].cumsum() <= limit]

    def tell(self, units: Ints, payoffs: Floats) -> None:
        deviations = payoffs - self.units.first[units]
        np.add.at(self.units.n_payoffs, units, 1)
        np.add.at(self.units.sums, units, deviations)
        np.add.at(self.units.squares, units, deviations**2)

    def ends(self) -> tuple[Floats, Floats]:
        """The mean payoffs of the empty and of the full coalition."""
        full, empty = self.units.means[:2]
        return empty, full

    def correction(self) -> Estimate:
        """The two sums of this module's equations. The variance is NaN before anything has been repeated."""
        units, (of_units, of_sizes, dof) = self.units, self._noise()
        shifts, errors = units.sums / units.n_payoffs[:, None], of_units / units.n_payoffs[:, None]
        values, variance, uncertainty = np.zeros((3, self.block.estimand.n_terms, shifts.shape[1]))
        factor = np.zeros((_FACTOR_ROWS, *values.shape))
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(shifts), 1))
        for part in self._parts():
            weights = self.weights(part)
            values += weights.T @ shifts[part]
            variance += weights.T**2 @ errors[part]
            uncertainty += weights.T**2 @ (errors[part] / np.sqrt(dof[part, None]))
            groups = np.arange(len(shifts))[part] % _FACTOR_ROWS
            np.add.at(factor, groups, weights[..., None] * (signs[part] * np.sqrt(errors[part]))[:, None])
        # Satterthwaite's degrees of freedom, as if the units' variances all erred together.
        pooled_dof = np.divide(variance, uncertainty, out=np.ones_like(variance), where=uncertainty > 0) ** 2
        return Estimate(values, variance + self.unrepeated_variance(of_sizes), pooled_dof, factor, np.array(False))

    def _noise(self) -> tuple[Floats, Floats, Floats]:
        """The variance of one payoff of each unit, and of each size; and each unit's degrees of freedom."""
        units, sizes, n_sizes = self.units, self.units.sizes, self.block.n_players + 1
        # A mean over the scenarios has this share of one evaluation's variance.
        share = np.where(units.scenarios == ALL_SCENARIOS, np.square(self.block.scenarios.weights).sum(), 1)[:, None]
        dof = units.n_payoffs - 1
        squares = np.maximum(units.squares - units.sums**2 / units.n_payoffs[:, None], 0) / share
        size_dof = np.bincount(sizes, dof, n_sizes)
        size_squares = np.transpose([np.bincount(sizes, column, n_sizes) for column in squares.T])
        groups = list(size_squares[size_dof > 0] / size_dof[size_dof > 0, None])
        groups += [np.mean(self.gaps**2, axis=0) / 2] if len(self.gaps) else []
        total_dof = max(dof.sum() + len(self.gaps), 1)
        # Sizes that have shown no noise, as the empty coalition often does, say nothing of the others'.
        n_noisy = np.count_nonzero(groups, axis=0).clip(1)
        overall = np.sum(groups, axis=0) / n_noisy if groups else np.full(squares.shape[1], np.nan)
        # If no repeat has differed, the next one might, by as much as the payoffs range.
        overall = np.where(overall == 0, np.ptp(units.first, axis=0) ** 2 / (2 * total_dof), overall)
        of_sizes = (size_squares + _PRIOR_DOF * overall) / (size_dof[:, None] + _PRIOR_DOF)
        of_units = (squares + _PRIOR_DOF * of_sizes[sizes]) / (dof[:, None] + _PRIOR_DOF)
        mean_share = share[1]
        return of_units * share, of_sizes * mean_share, np.minimum(size_dof[sizes] + _PRIOR_DOF, total_dof)

    def _parts(self) -> list[slice]:
        return chunks(len(self.units.first), self.block.estimand.n_terms)


class CoalitionRepeats(RowRepeats):
    """For an estimator that sees each coalition's payoff, a mean over the scenarios, once."""

    def __init__(self, block: Block, row: int, gaps: Floats) -> None:
        nobody = np.zeros((1, n_words(block.n_players)), np.uint64)
        super().__init__(block, row, Units.of(np.array([ALL_SCENARIOS]), nobody, block.empty[row, None]), gaps)
        n, size = block.n_players, np.arange(block.n_players + 1)
        self.per_coalition = np.exp(-log_choose(n))
        self.inside = self.joining * n / size.clip(1) * self.per_coalition
        self.outside = -self.leaving * n / (n - size).clip(1) * self.per_coalition

    def weights(self, units: slice) -> Floats:
        present = unpack(self.units.coalitions[units], self.block.n_players)
        sizes = present.sum(axis=1, keepdims=True)
        weights = np.where(present, self.inside[sizes], self.outside[sizes])
        if not self.pairs:
            return weights
        in_pairs = self.pairs.index.masses(self.block.n_players) * self.per_coalition[:, None]
        return np.c_[weights, in_pairs[sizes, self.pairs.held(present)]]

    def unrepeated_variance(self, of_sizes: Floats) -> Floats:
        n, n_pairs = self.block.n_players, self.block.estimand.n_pairs
        squared_weights = np.array([self.value_squares, self.pair_squares]) * self.per_coalition * ~repeatable_sizes(n)
        return np.repeat(squared_weights @ of_sizes, [n, n_pairs], axis=0)


class EndpointRepeats(RowRepeats):
    """For an estimator that draws scenarios, and in each plays only the players that differ there."""

    def __init__(self, block: Block, row: int, gaps: Floats, estimator: Estimator) -> None:
        chances, n = block.scenarios.weights, block.n_players
        nobody = np.zeros((len(chances), n_words(n)), np.uint64)
        super().__init__(block, row, Units.of(np.arange(len(chances)), nobody, block.starts[row]), gaps)
        self.live = block.differences(row)
        counts, which = np.unique(count_bits(self.live).clip(1), return_inverse=True)
        first, last = np.array([block.index.among(int(count)).weights[[0, -1]] for count in counts])[which].T
        self.of_empty, self.of_full = np.zeros((2, len(chances), 2))
        """(scenarios, 2): the weight of each end in the value of a live player, and in a pair of live players."""
        if estimator.uses_endpoints:
            self.of_empty[:, 0], self.of_full[:, 0] = -chances * first, chances * last
        if self.pairs and estimator.pairs_use_endpoints:
            ends = np.array([self.pairs.index.weights(max(int(count), 2))[[0, -1]] for count in counts])
            self.of_empty[:, 1], self.of_full[:, 1] = chances * ends[which].T
        parts = chunks(len(chances), block.estimand.n_terms)
        self.full_weights = sum(self._spread(self.of_full, part).sum(axis=0) for part in parts)

    def weights(self, units: slice) -> Floats:
        weights = self._spread(self.of_empty, self.units.scenarios[units])
        if not units.start:
            weights[0] = self.full_weights
        return weights

    def _spread(self, of_end: Floats, scenarios: Ints | slice) -> Floats:
        """(scenarios, terms): an end's weights, given to the terms that are live in each scenario."""
        live = unpack(self.live[scenarios], self.block.n_players)
        weights = of_end[scenarios, :1] * live
        return np.c_[weights, of_end[scenarios, 1:] * (self.pairs.held(live) == 2)] if self.pairs else weights

    def ends(self) -> tuple[Floats, Floats]:
        means = self.units.means
        return self.block.scenarios.weights @ np.where(
            self.live.any(axis=1, keepdims=True), means[1:], means[0]
        ), means[0]


def with_one_payoff_per_input(block: Block) -> Block:
    """Where a background row is the explained row, its empty coalition is the full one, and is given that payoff."""
    is_same = np.array([~block.differences(row).any(axis=1) for row in range(len(block.seeds))])
    if not is_same.any():
        return block
    starts = np.where(is_same[..., None], block.full[:, None], block.starts)
    return replace(block, starts=starts, empty=np.einsum("s,rso->ro", block.scenarios.weights, starts))


class Repeats:
    """The rows of a block side by side, so that they share model calls."""

    def __init__(self, rows: list[RowRepeats]) -> None:
        self.rows = rows

    def add(self, rows: Ints, coalitions: Bits, payoffs: Floats) -> None:
        """Take coalitions that the estimator has paid for, with their mean payoffs over the scenarios."""
        for row in np.unique(rows).tolist():
            own = np.flatnonzero(rows == row)
            self.rows[row].add(Units.of(np.full(len(own), ALL_SCENARIOS), coalitions[own], payoffs[own]))

    def round(self, spent: Ints, limits: Ints, must_ask: Masks) -> Round:
        """Bring the repeats up to their share of what each row has `spent`, or beyond it if the row `must_ask`."""
        asked = {row: self.rows[row].ask(spent[row], limits[row], must_ask[row]) for row in np.flatnonzero(limits > 0)}
        for of_all in (False, True):
            units = {row: at[(self.rows[row].units.scenarios[at] < 0) == of_all] for row, at in asked.items()}
            counts = [len(at) for at in units.values()]
            if sum(counts):
                scenarios = np.concatenate([self.rows[row].units.scenarios[at] for row, at in units.items()])
                coalitions = np.concatenate([self.rows[row].units.coalitions[at] for row, at in units.items()])
                owners = np.repeat(list(units), counts)
                payoffs = yield Request(owners, None if of_all else scenarios, coalitions, is_repeat=True)
                for (row, at), part in zip(units.items(), np.split(payoffs, np.cumsum(counts)[:-1]), strict=True):
                    self.rows[row].tell(at, part)

    def correct(self, estimate: Estimate, rows: Ints) -> Estimate:
        """The estimator's estimate for `rows`, made one of the mean game."""
        noise = Estimate.stack([self.rows[row].correction() for row in rows])
        both = estimate.plus(noise.variance, noise.dof)
        factor = np.concatenate([estimate.factor, np.nan_to_num(noise.factor)], axis=1)
        return replace(both, values=estimate.values + noise.values, factor=factor, exact=noise.exact)
