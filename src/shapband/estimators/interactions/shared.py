"""What the background rows have in common: each term as a regression on the scenario.

With g_bj the distance of feature j from background row b, a value is near g_bj times a slope, and a pair near
g_bi g_bj times a curvature. Call either product x_bt. The slope or curvature may itself change with the row, so

    term_bt = x_bt sum_k beta_tk trait_bk,

where the traits are a constant, the scenario's total, and the background row's leading principal components. The fit
gives each scenario's own regression a guess to start from, and predicts the scenarios that are not sampled.

The scenarios also share the directions in which features interact. With T_b a scenario's matrix of pairs and a_b its
values, the sum of T_b T_b + a_b a_b' over the other scenarios, in units of the distances, is the metric of b's kernel.
It is a kind of average gradient outer product.
"""

from functools import cached_property

import numpy as np

from shapband.core.protocol import Block, Scenarios
from shapband.estimators.interactions.fit import Singles, Terms
from shapband.estimators.strata import chunks
from shapband.support.arrays import Floats, Ints, Masks, unpack

N_COMPONENTS = 6
TRAIT_SIZE = 0.3
"""The prior size of a trait's coefficient, against 1 for the constant's."""
PENALTY = 1.0
"""The prior is worth this many scenarios."""
LEAST_SCENARIOS = 8
MOST_DECOMPOSED = 1024
"""Background rows from which the components are found."""
MOST_IN_METRIC = 256
"""Scenarios from which the metric is found."""
LEAST_SQUARED_GAP = 0.25
"""Keeps the noise of a feature that is nearly equal in the two rows out of the metric."""
GAP_POWER = 0.8
"""A feature's effect grows as this power of its distance: 1 for a smooth model, and less for trees."""
VALUES_SHARE = 0.3
"""Of the values in the metric, against 1 for the pairs."""


class SharedDesign:
    """The regressors for one explained row. Its terms are all the players and then all the pairs."""

    def __init__(self, block: Block, row: int) -> None:
        self.block, self.row = block, row
        self.first, self.second = np.triu_indices(block.n_players, 1)
        weights, totals = block.scenarios.weights, block.full[row] - block.starts[row]
        totals = totals[:, np.ptp(totals, axis=0).argmax()]
        centred = totals - weights @ totals
        traits = [centred / (np.sqrt(weights @ centred**2) + 1e-300)]
        if block.scenarios.levels is not None:
            traits += list(_components(block.scenarios).T)
        self.traits = np.c_[np.ones(len(weights)), TRAIT_SIZE * np.transpose(traits)]

        n, n_terms = block.n_players, block.n_players + len(self.first)
        self.mean_regressors = np.zeros((n_terms, self.traits.shape[1]))
        self.can_act = np.zeros(n_terms, bool)
        """Whether all of a term's players are live in some scenario."""
        for part in chunks(len(weights), n):
            live, gaps = self.live(np.arange(len(weights))[part]), self.gaps(np.arange(len(weights))[part])
            self.can_act |= np.r_[live.any(axis=0), (1.0 * live.T @ live)[self.first, self.second] > 0]
            for k, weighted in enumerate(self.traits[part].T * weights[part]):
                self.mean_regressors[:n, k] += weighted @ gaps
                self.mean_regressors[n:, k] += (gaps.T * weighted @ gaps)[self.first, self.second]

    def live(self, scenarios: Ints) -> Masks:
        return unpack(self.block.differs(np.full(len(scenarios), self.row), scenarios), self.block.n_players)

    def gaps(self, scenarios: Ints) -> Floats:
        """(scenarios, players): g."""
        block, live = self.block, self.live(scenarios)
        if block.levels is None or block.scenarios.levels is None:
            return live.astype(np.float64)
        return (block.levels[self.row] - block.scenarios.levels[scenarios]) * live

    def square(self, terms: Floats) -> Terms:
        n = self.block.n_players
        pairs = np.zeros((len(terms), n, n))
        pairs[:, self.first, self.second] = pairs[:, self.second, self.first] = terms[:, n:]
        return Terms(terms[:, :n], pairs)

    def flat(self, terms: Terms) -> Floats:
        return np.concatenate([terms.values, terms.pairs[:, self.first, self.second]], axis=1)


class SharedFit:
    """Of the sampled scenarios' estimates, (scenarios, terms, outputs). Elsewhere, `places` number those scenarios.

    A term's fit is scaled by the share of its held-out predictions that proves true, so a useless one comes to nothing.
    """

    def __init__(self, design: SharedDesign, scenarios: Ints, terms: Floats) -> None:
        self.design, self.scenarios, self.terms = design, scenarios, terms
        self.coefficients = np.zeros((*design.mean_regressors.shape, terms.shape[2]))
        self.held_out = np.zeros_like(terms)
        """Each scenario's prediction from the others."""
        if len(scenarios) >= LEAST_SCENARIOS:
            self._regress()

    def _regress(self) -> None:
        design, terms = self.design, self.terms
        gaps, traits = design.gaps(self.scenarios), design.traits[self.scenarios]
        n, n_traits = gaps.shape[1], traits.shape[1]
        products = (traits[..., None] * traits[:, None]).reshape(len(traits), -1)
        # A scenario with large terms has large errors too.
        sizes = np.square(terms[:, n:]).sum(axis=(1, 2)) + 1e-300
        weights = 1 / (1 + sizes / sizes.mean())
        gaps, first, second = np.c_[gaps, np.ones(len(gaps))], np.r_[:n, design.first], np.r_[[n] * n, design.second]
        for part in chunks(len(first), len(terms)):
            x, y = gaps[:, first[part]] * gaps[:, second[part]], terms[:, part]
            squares = weights[:, None] * x**2
            penalty = PENALTY * squares.mean(axis=0)[:, None, None] + 1e-100
            inverse = np.linalg.inv((squares.T @ products).reshape(-1, n_traits, n_traits) + penalty * np.eye(n_traits))
            coefficients = inverse @ np.tensordot(traits.T * weights, x[..., None] * y, 1).transpose(1, 0, 2)
            leverage = (squares * (products @ inverse.reshape(len(inverse), -1).T))[..., None]
            found = (x[..., None] * np.tensordot(traits, coefficients, (1, 1)) - leverage * y) / (1 - leverage)
            agreement, size = np.tensordot(weights, found * y, 1), np.tensordot(weights, found**2, 1)
            self.coefficients[part] = coefficients * _share(agreement, size)[:, None]
            # A scenario enters both sums, as a target and through the others' predictions. Left in, its own noise would
            # leak into its guess, and the largest pairs would come out low by a third of a standard error.
            own = 2 * weights[:, None, None] * found * (y - found)
            self.held_out[:, part] = found * _share(agreement - own, size - own)

    def _predict(self, scenarios: Ints) -> Floats:
        design, gaps = self.design, self.design.gaps(scenarios)
        regressors = np.c_[gaps, gaps[:, design.first] * gaps[:, design.second]]
        return regressors[..., None] * np.tensordot(design.traits[scenarios], self.coefficients, (1, 1))

    @property
    def mean(self) -> Floats:
        """The weighted mean over all the scenarios of their predictions, which are held out where they are sampled."""
        own_influence = self._predict(self.scenarios) - self.held_out
        in_all = np.einsum("tk,tko->to", self.design.mean_regressors, self.coefficients)
        return in_all - np.tensordot(self.design.block.scenarios.weights[self.scenarios], own_influence, 1)

    def guesses(self, places: Ints, scenarios: Ints) -> Floats:
        """(scenarios, terms, outputs), without their own draws. Some may have been sampled since this fit."""
        found, is_known = np.empty((len(places), *self.terms.shape[1:])), places < len(self.terms)
        found[is_known] = self.held_out[places[is_known]]
        if not is_known.all():
            found[~is_known] = self._predict(scenarios[~is_known])
        return found

    def metric(self, places: Ints, gaps: Floats, output: int) -> Singles:
        """(scenarios, players, players), without their own draws."""
        if len(self.terms) < LEAST_SCENARIOS:
            return np.zeros((len(gaps), gaps.shape[1], gaps.shape[1]), np.float32)
        metric = self._outer_products[output].take(places, axis=0, mode="clip")
        scales = (np.sign(gaps) * np.abs(gaps) ** GAP_POWER).astype(np.float32)
        return metric * scales[..., None] * scales[:, None]

    @cached_property
    def _outer_products(self) -> list[Singles]:
        """For each output, their sum without each of the first scenarios in turn, and last the whole sum.

        Large scenarios count less than their size.
        """
        found = []
        gaps = self.design.gaps(self.scenarios[:MOST_IN_METRIC])
        per_gap = (gaps / (gaps**2 + LEAST_SQUARED_GAP)).astype(np.float32)
        for terms in np.moveaxis(self.terms[:MOST_IN_METRIC], 2, 0):
            columns = []
            for part, share in zip(self.design.square(terms), (VALUES_SHARE, 1), strict=True):
                part = part.reshape(*gaps.shape, -1)
                sizes = np.einsum("sij,sij->s", part, part)
                columns.append(part * np.sqrt(share / (sizes + sizes.mean() + 1e-300))[:, None, None])
            roots = np.concatenate(columns, axis=2, dtype=np.float32) * per_gap[..., None]
            # Those before plus those after: taking a dominant scenario off the total would leave only rounding.
            own = np.pad(roots @ roots.mT, ((1, 2), (0, 0), (0, 0)))
            found.append(own.cumsum(axis=0)[:-2] + own[::-1].cumsum(axis=0)[::-1][2:])
        return found


def _share(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0).clip(0, 1)


def _components(scenarios: Scenarios) -> Floats:
    """(scenarios, components), the first with a variance of about 1. All explained rows share them."""
    if "pair components" not in scenarios.memo:
        assert scenarios.levels is not None
        centred = scenarios.levels - scenarios.weights @ scenarios.levels
        some = centred[:: 1 + len(centred) // MOST_DECOMPOSED]
        _, lengths, axes = np.linalg.svd(some, full_matrices=False)
        scenarios.memo["pair components"] = centred @ axes[:N_COMPONENTS].T * np.sqrt(len(some)) / max(lengths[0], 1)
    return scenarios.memo["pair components"]
