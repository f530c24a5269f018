"""A Gaussian process on a game, in which a few players may be far more relevant than the rest.

Let z be +1 for a present player and -1 for an absent one, s a coalition's size, and c = z - mean(z). The relevances r
sum to 1. The covariance of two payoffs is a multiple of

    sum_i r_i z_i z'_i                               a slope for each player
    + a_0 exp(d sum_i r_i (z_i z'_i - 1))            interactions among the relevant players, of about the order d
    + a_1 H(s, s') sum_i r_i c_i c'_i                their slopes change with the size
    + a_2 E(s, s') sum_i c_i c'_i / n                any player may matter in a small or a nearly full coalition
    + a_3 C(s, s') + a constant                      the size itself matters
    + (a_4 + a_5 / (1 + s / 2) + a_6 [s = 0]) [z = z']    white noise: a part of the game that nothing else explains

Values are linear in the game, so their covariance with any payoff, and with each other, has a closed form.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.special import expit, softmax

from shapband.core.index import Index, log_choose
from shapband.support.arrays import Floats, Ints, Masks

INTERACTIONS, SLOPES, END_SLOPES, CURVE, WHITE, END_WHITE, EMPTY, DEPTH = range(8)
N_AMPLITUDES = 8
LOG_MEDIANS = np.array([0.6, -2.8, -1.8, -3, -5.3, -1.5, -1, 0.3])
LOG_SPREAD = 1.2
"""The amplitudes are lognormal. These figures were chosen on a small language model's retrieval prompts."""
TAILS = 1.5, 0.5
"""Before they are scaled to sum to 1, relevances are beta prime with these shapes. The second gives their square roots
a Cauchy tail, as in the horseshoe of Carvalho, Polson and Scott (2010)."""
_MOST_DEPTH = 4
"""So that 12 Gauss nodes integrate the interactions' values to rounding."""
_CONSTANT, _JITTER = 30.0, 1e-6


class Coalitions(NamedTuple):
    masks: Masks
    z: Floats
    c: Floats
    sizes: Ints

    @classmethod
    def of(cls, masks: Masks) -> "Coalitions":
        z = 2.0 * masks - 1
        return cls(masks, z, z - z.mean(axis=1, keepdims=True), masks.sum(axis=1))

    def some(self, rows: slice) -> "Coalitions":
        return Coalitions(self.masks[rows], self.z[rows], self.c[rows], self.sizes[rows])


class SizeTables:
    """The parts of the prior that depend on size, and what each size weighs in the values. Axes run from 0 to n."""

    def __init__(self, index: Index) -> None:
        self.n = n = len(index.weights)
        s = np.arange(n + 1)
        log_odds = np.log((s + 1) / (n - s + 1))
        near = np.exp(-0.5 * ((log_odds[:, None] - log_odds) / 1.5) ** 2)
        slopes = (4 * s * (n - s) / n**2 + 0.1) ** -0.25
        ends = (1 / (1 + s / 2) + 0.2 / (1 + (n - s) / 2)) * np.sqrt(n / 4)
        self.H, self.E = near * np.outer(slopes, slopes), near * np.outer(ends, ends)
        self.C = near + np.outer(log_odds, log_odds) / 4
        self.whites = np.array([np.ones(n + 1), 1 / (1 + s / 2), s == 0])

        joining, leaving = np.r_[0, index.weights], np.r_[index.weights, 0]
        self.level = joining - leaving
        """In the game h(s), every player's value is level . h."""
        self.slope = 2 * (joining * (n - s) + leaving * s) / (n - 1)
        """In the game c_i h(s), player j's value is ([i = j] - 1/n) slope . h."""
        self.counts = np.exp(np.minimum(log_choose(n), 200))
        self._inside = joining * n / np.maximum(s, 1) / self.counts
        self._outside = -leaving * n / np.maximum(n - s, 1) / self.counts
        self.scatter = self.counts * (self._inside - self._outside) ** 2 * s * (n - s) / (n * (n - 1))
        """White noise of variance 1 on one size gives the values this times the centring matrix, and a common part."""
        # The product of z over a set T gives each member the value 2 E[u^(|T| - 1)], for u uniform on [-1, 1] with the
        # Shapley index, and u = 0 with Banzhaf's.
        nodes, weights = np.polynomial.legendre.leggauss(12 if index.name == "shapley" else 1)
        self.u, self.u_weights = nodes, weights / 2

    def weights(self, at: Coalitions) -> Floats:
        """(coalitions, players): each payoff's weight in each value."""
        return np.where(at.masks, self._inside[at.sizes, None], self._outside[at.sizes, None])


class Grid:
    """What the covariance between two sets of coalitions needs, whatever the parameters are."""

    def __init__(self, tables: SizeTables, rows: Coalitions, columns: Coalitions) -> None:
        self.H, self.C, E = (table[rows.sizes].take(columns.sizes, 1) for table in (tables.H, tables.C, tables.E))
        self.rows, self.columns, self.end_slopes = rows, columns, E * (rows.c / tables.n @ columns.c.T)


class SparsePrior:
    """`point` holds the amplitudes' standardised logs, and then half the log of each unscaled relevance."""

    def __init__(self, tables: SizeTables, point: Floats) -> None:
        self.tables, self.point = tables, point
        self.a = a = np.exp(LOG_MEDIANS + LOG_SPREAD * point[:N_AMPLITUDES])
        self.r = softmax(2 * point[N_AMPLITUDES:])
        self.d = a[DEPTH] / (1 + a[DEPTH] / _MOST_DEPTH)
        self.white = a[WHITE:DEPTH] @ tables.whites + _JITTER

    def kernel(self, grid: Grid) -> Floats:
        return self._summed(grid, *self._relevant_parts(grid))

    def _relevant_parts(self, grid: Grid) -> tuple[Floats, Floats, Floats]:
        linear = (grid.rows.z * self.r) @ grid.columns.z.T
        interactions = self.a[INTERACTIONS] * np.exp(self.d * (linear - 1))
        return linear, interactions, grid.H * ((grid.rows.c * (self.a[SLOPES] * self.r)) @ grid.columns.c.T)

    def _summed(self, grid: Grid, linear: Floats, interactions: Floats, slopes: Floats) -> Floats:
        K = linear + interactions + slopes + self.a[END_SLOPES] * grid.end_slopes + self.a[CURVE] * grid.C + _CONSTANT
        if grid.rows is grid.columns:
            K.flat[:: len(K) + 1] += self.white[grid.rows.sizes]
        return K

    def with_values(self, at: Coalitions) -> Floats:
        """(coalitions, players): the covariance of payoffs with values.

        With theta = tanh(d r), the interactions' kernel is the product of (1 + theta_i z_i z'_i) / (1 + theta_i). So
        their covariance with value i has 2 E[theta_i z_i prod_{j != i} (1 + theta_j z_j u)] as its numerator.
        """
        tables, a, s, theta = self.tables, self.a, at.sizes[:, None], np.tanh(self.d * self.r)
        weighted = at.c * self.r
        out = 2 * at.z * self.r + self.white[s] * tables.weights(at) + a[CURVE] * (tables.C @ tables.level)[s]
        out += a[SLOPES] * (tables.H @ tables.slope)[s] * (weighted - weighted.mean(axis=1, keepdims=True))
        out += a[END_SLOPES] * (tables.E @ tables.slope)[s] * at.c / tables.n
        x = tables.u[:, None] * theta
        products = np.exp(at.z @ np.arctanh(x).T + np.log1p(-x * x).sum(axis=1) / 2 - np.log1p(theta).sum())
        products *= 2 * a[INTERACTIONS] * tables.u_weights
        # z / (1 + x z) = (z - x) / (1 - x^2) takes player i's own factor out of the product.
        return out + at.z * (products @ (theta / (1 - x * x))) - products @ (theta * x / (1 - x * x))

    def of_values(self) -> Floats:
        """(players, players): the covariance of the values."""
        tables, a, r, n, theta = self.tables, self.a, self.r, self.tables.n, np.tanh(self.d * self.r)
        x = np.outer(tables.u, tables.u).reshape(-1, 1)
        products = np.exp((np.log1p(x * theta) - np.log1p(theta)).sum(axis=1))
        products *= 4 * a[INTERACTIONS] * np.outer(tables.u_weights, tables.u_weights).ravel()
        own = theta / (1 + x * theta)
        out = (own * x).T * products @ own
        np.fill_diagonal(out, products @ own + 4 * r)
        out += a[SLOPES] * (tables.slope @ tables.H @ tables.slope) * (np.diag(r) - (r[:, None] + r) / n + 1 / n**2)
        spread = a[END_SLOPES] * (tables.slope @ tables.E @ tables.slope) / n + self.white @ tables.scatter
        common = a[CURVE] * (tables.level @ tables.C @ tables.level) + self.white / tables.counts @ tables.level**2
        return out + spread * (np.eye(n) - 1 / n) + common

    def log_posterior(self, grid: Grid, y: Floats, weights: Floats) -> tuple[float, Floats]:
        """The log density of `point` given the payoffs y, (coalitions, outputs), and its gradient.

        Each output's own scale is integrated out, which leaves -log|K| / 2 - (N - 1) log(y' K^-1 y) / 2. Outputs count
        by their `weights`. A change dK adds sum(G * dK), where G = ((N - 1) K^-1 y y' K^-1 / (y' K^-1 y) - K^-1) / 2.
        """
        a, r, seen, N = self.a, self.r, grid.rows, len(y)
        linear, interactions, slopes = self._relevant_parts(grid)
        cholesky, failed = lapack.dpotrf(self._summed(grid, linear, interactions, slopes), lower=True)
        if failed:
            return -np.inf, np.zeros_like(self.point)
        inverse = lapack.dpotri(cholesky, lower=True)[0]
        inverse = inverse + inverse.T
        inverse.flat[:: N + 1] /= 2
        dual = inverse @ y
        squares = (dual * y).sum(axis=0)
        likelihood = -weights.sum() * np.log(cholesky.diagonal()).sum() - (N - 1) / 2 * weights @ np.log(squares)
        G = ((dual * ((N - 1) * weights / squares)) @ dual.T - weights.sum() * inverse) / 2

        G_interactions = G * interactions
        by_r = ((G + self.d * G_interactions) @ seen.z * seen.z).sum(axis=0)
        by_r += a[SLOPES] * ((G * grid.H) @ seen.c * seen.c).sum(axis=0)
        by_log_a = np.empty(N_AMPLITUDES)
        by_log_a[INTERACTIONS], by_log_a[SLOPES] = G_interactions.sum(), np.vdot(G, slopes)
        by_log_a[END_SLOPES] = a[END_SLOPES] * np.vdot(G, grid.end_slopes)
        by_log_a[CURVE] = a[CURVE] * np.vdot(G, grid.C)
        by_log_a[WHITE:DEPTH] = a[WHITE:DEPTH] * (self.tables.whites[:, seen.sizes] @ G.diagonal())
        by_log_a[DEPTH] = (np.vdot(G_interactions, linear) - by_log_a[INTERACTIONS]) * self.d**2 / a[DEPTH]

        standardised, log_r, (left, right) = self.point[:N_AMPLITUDES], 2 * self.point[N_AMPLITUDES:], TAILS
        prior = (left * log_r - (left + right) * np.logaddexp(0, log_r)).sum() - standardised @ standardised / 2
        by_log_r = r * (by_r - r @ by_r) + left - (left + right) * expit(log_r)
        return float(likelihood + prior), np.concatenate([LOG_SPREAD * by_log_a - standardised, 2 * by_log_r])
