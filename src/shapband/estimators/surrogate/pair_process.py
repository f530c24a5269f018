"""The Gaussian process from which pairs are read.

The Shapley, faithful and Banzhaf interactions see only the game's even part, y(z) = (v(z) + v(-z)) / 2. The Taylor
index also sees the odd part. Either is modelled as in `process.py`, whose parts become:

linear    for the even part, z_i times the sum of z: one player's pairs with all the others
smooth    interactions of every even, or every odd, order
curves, slopes, sparse, white    as there, with the parity that is wanted
link      waves along the slopes of the sigmoid link, and z_i times the score slopes . z

Here a *pair* is two players, and a *split* is a coalition with its complement. A pair's index is four times the mean of
y's mixed second derivative at z = (u, ..., u), with u = 2 p - 1. That is linear in y, so all covariances with it have
a closed form.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shapband.core.estimand import PairTerms
from shapband.core.index import Index
from shapband.estimators.interactions.games import quadrature, wave_pairs
from shapband.estimators.strata import chunks
from shapband.estimators.surrogate import process as parts
from shapband.estimators.surrogate.process import Prior, Singles, SizeKernels, parities
from shapband.estimators.surrogate.sizes import Sizes, centred, size_of
from shapband.support.arrays import Floats, Masks

EVEN, ODD = 1, -1
FREQUENCIES = 1.3 * np.arange(1, 13)
"""Of the waves, in radians over the range of the score."""
WAVE_VARIANCES = 1 / np.arange(1, 13) ** 2.0
"""They fall as those of a step do."""


class SplitSizes(Sizes):
    """What each split weighs in the pairs' indices, for one parity."""

    def __init__(self, index: Index, pairs: PairTerms, parity: int) -> None:
        super().__init__(index)
        self.pairs, self.parity = pairs, parity
        n, masses = self.n_players, pairs.index.masses(self.n_players)
        size = np.arange(n // 2 + 1)[:, None]
        self.masses = (masses + parity * masses[::-1, ::-1])[: len(size)] * np.where(2 * size == n, 0.5, 1)
        """(sizes, 3): by how many of the pair the smaller side holds."""
        chances = np.c_[(n - size) * (n - size - 1), 2 * size * (n - size), size * (size - 1)] / (n * (n - 1))
        self.pair_level = (chances * self.masses).sum(axis=1)
        """Every pair's index when y is 1 on one size and 0 elsewhere."""
        held = np.arange(3)
        self.pair_slope = (chances * self.masses * (held - 2 * (size - held) / max(n - 2, 1))).sum(axis=1)
        """When y is b . z on one size and 0 elsewhere, with b centred, the index is this times b_i + b_j."""
        self.scatter = (chances * self.masses**2).sum(axis=1)

    def mass(self, z: Floats | Masks) -> Floats:
        return self.masses[size_of(z)[:, None], self.pairs.held(z > 0)]


@dataclass(frozen=True)
class Score:
    """The sum slopes . z, scaled to a range of -1 to 1 on the splits seen. A game that saturates is a curve in it."""

    slopes: Floats
    parity: int

    def features(self, z: Floats) -> Floats:
        score = z @ self.slopes
        if self.parity == ODD:
            return np.c_[0 * z, np.sin(np.outer(score, FREQUENCIES))]
        return np.c_[z * (score / np.linalg.norm(self.slopes))[:, None], np.cos(np.outer(score, FREQUENCIES))]

    def sensitivity(self, z: Floats) -> Floats:
        return np.zeros(len(z))


@dataclass(frozen=True)
class PairPrior(Prior):
    """Its `values` are the pairs' indices."""

    sizes: SplitSizes
    link: Score | None = None  # type: ignore[assignment]

    @classmethod
    def of(cls, sizes: SplitSizes) -> "PairPrior":
        prior = cls.initial(sizes)
        assert isinstance(prior, cls)
        return prior if sizes.parity == ODD else replace(prior, shapes=SizeKernels(sizes, is_even=True))

    @property
    def search_roots(self) -> Masks:
        return super().search_roots if self.sizes.parity == ODD else np.zeros((1, self.sizes.n_players), bool)

    def features(self, z: Floats) -> Floats:
        linear = z if self.sizes.parity == ODD else z * z.mean(axis=1, keepdims=True)
        return np.hstack([linear, parities(z, self.sparse_sets), *([self.link.features(z)] if self.link else [])])

    @cached_property
    def feature_variances(self) -> Floats:
        link = self.amplitudes[parts.LINK] * np.r_[self.relevance, WAVE_VARIANCES] if self.link else []
        return np.r_[self.amplitudes[parts.LINEAR] * self.relevance, self.sparse_variances, link]

    @cached_property
    def _quadrature(self) -> tuple[Floats, Floats]:
        """Nodes u and their weights."""
        nodes, weights = quadrature(self.sizes.index.name, self.sizes.pairs.index)
        return 2 * nodes - 1, weights

    @cached_property
    def feature_values(self) -> Floats:
        """(features, pairs). A product of k signs gives each of its pairs four times the mean of u^(k - 2)."""
        sizes, n, (nodes, weights) = self.sizes, self.sizes.n_players, self._quadrature
        first, second = sizes.pairs.members.T
        is_first, is_second = (4.0 * (sizes.parity == EVEN) * np.eye(n)[:, member] for member in (first, second))
        orders = self.sparse_sets.sum(axis=1, keepdims=True)
        sparse = 4 * (sizes.pairs.held(self.sparse_sets) == 2) * (nodes ** (orders - 2) @ weights)[:, None]
        found = [(is_first + is_second) / n, sparse]
        if self.link:
            slopes = self.link.slopes
            found.append((is_first * slopes[second] + is_second * slopes[first]) / np.linalg.norm(slopes))
            amplitudes = np.exp(-1j * FREQUENCIES * slopes.sum()) * (1 if sizes.parity == EVEN else -1j)
            angles = 2 * FREQUENCIES[:, None, None] * slopes
            found.append(wave_pairs(angles, amplitudes[:, None], sizes.index.name, sizes.pairs.index)[:, first, second])
        return np.vstack(found)

    def smooth(self, a: Floats, b: Floats | Singles) -> tuple[Singles, Singles]:
        plus, minus = super().smooth(a, b)
        return plus, np.multiply(minus, -self.sizes.parity, out=minus)

    def cross_covariance(self, z: Floats) -> Floats:
        """(splits, pairs). With r = theta z / (1 + u theta z), the smooth part gives a pair a multiple of the mean over
        u of r_i r_j prod_k (1 + u theta_k z_k), at z and at -z."""
        sizes, size, theta = self.sizes, size_of(z), self.theta
        out = (self.features(z) * self.feature_variances) @ self.feature_values
        slopes = (self.shared_slope @ sizes.pair_slope)[size, None] * centred(z)
        slopes += (self.own_slope @ sizes.pair_slope)[size, None] * centred(centred(z) * self.relevance)
        slopes += (self.curve @ sizes.pair_level)[size, None] / 2
        out += slopes[:, sizes.pairs.members[:, 0]] + slopes[:, sizes.pairs.members[:, 1]]
        out += self.noise(z)[:, None] * sizes.weights(z)

        # The nodes are symmetric, so -z at u is z at -u.
        nodes, weights = self._quadrature
        x = nodes[:, None] * theta
        products = np.exp(z @ np.arctanh(x).T + np.log1p(-x * x).sum(axis=1) / 2 - np.log1p(theta).sum())
        products *= 4 * self.amplitudes[parts.SMOOTH] * (weights + sizes.parity * weights[::-1])
        players, places = np.unique(sizes.pairs.members, return_inverse=True)
        first, second = places.reshape(-1, 2).T
        for rows in chunks(len(z), len(players) ** 2):
            ratios = (theta / (z[rows, None] + x))[..., players]
            out[rows] += ((ratios * products[rows, :, None]).mT @ ratios)[:, first, second]
        return out

    def value_variances(self) -> Floats:
        """(pairs,): each part's kernel, with the pair's index taken in both arguments."""
        sizes, theta, n, (nodes, weights) = self.sizes, self.theta, self.sizes.n_players, self._quadrature
        first, second = sizes.pairs.members.T
        x = np.outer(nodes, nodes).reshape(-1, 1)
        products = np.exp((np.log1p(x * theta) - np.log1p(theta)).sum(axis=1))
        products *= (
            16 * self.amplitudes[parts.SMOOTH] * np.outer(weights, weights + sizes.parity * weights[::-1]).ravel()
        )
        ratios = theta / (1 + x * theta)
        out = (ratios.T * products @ ratios)[first, second] + self.feature_variances @ self.feature_values**2
        own = (self.relevance[first] + self.relevance[second]) * (1 - 4 / n) + 4 / n**2
        out += sizes.pair_slope @ self.own_slope @ sizes.pair_slope * own
        out += sizes.pair_slope @ self.shared_slope @ sizes.pair_slope * (2 - 4 / n)
        return out + sizes.pair_level @ self.curve @ sizes.pair_level + self.white / sizes.counts @ sizes.scatter
