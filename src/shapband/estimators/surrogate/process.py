"""The Gaussian process on the game's odd part y(z): its prior, and its posterior given the pairs seen.

The prior is a sum of independent parts, each with an amplitude. With r the players' `relevance`, s and t the sizes of
two pairs a and b, and c(a) the centred signs of a, the parts' covariances are proportional to

linear         sum_i r_i a_i b_i                                    main effects
smooth         prod_i (1 + theta_i a_i b_i) - prod_i (1 - ...)      interactions of every odd order
curves         C[s, t]                                              functions of the size alone
shared slopes  S[s, t] c(a) . c(b)                                  main effects that change with the size
own slopes     O[s, t] sum_i r_i c(a)_i c(b)_i                      the same by relevance, free to jump between sizes
sparse         sum_T variance_T prod_{i in T} a_i b_i               single interactions that stood out
link           see `link.py`; it has white noise of its own         votes and probabilities
white          W[s] if a = b                                        the rest. Payoffs are exact, so it counts in values

The values are linear in y, so their covariance with any y(z), and with each other, has a closed form.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular

from shapband.estimators.strata import chunks
from shapband.estimators.surrogate.link import SigmoidLink
from shapband.estimators.surrogate.sizes import Sizes, centred, size_of
from shapband.support.arrays import Floats, Masks

Singles = NDArray[np.float32]

# Where each part lies in `Prior.amplitudes`. Curves, shared slopes and white noise come in several shapes.
LINEAR, SMOOTH, LINK, LINK_WHITE, OWN_SLOPES = 0, 1, 2, 3, 13
CURVES, SHARED_SLOPES, WHITES = slice(4, 6), slice(6, 9), slice(9, 13)
END_SLOPES, END_WHITE = SHARED_SLOPES.start, WHITES.start + 1
"""The shapes that peak at the smallest and largest coalitions."""
LOG_AMPLITUDES = np.array([0, 1.5, -1, -4, -4, -3, -3, -3, -3, -4, -2, -6, -6, -2])
"""The prior mean of each log amplitude, chosen on generated games. Only differences count."""
USUAL_ORDER = 3.0
"""The prior median of `Prior.order`: the lowest odd order that is an interaction."""
N_NODES = 16
"""Gauss nodes for Owen's integral. They are exact for interactions of up to 32 players."""
JITTER_TRIES = 12


class SizeKernels:
    """The shapes of C, S, O and W, as tables over the sizes. Their lengths were chosen on generated games."""

    def __init__(self, sizes: Sizes, is_even: bool = False) -> None:
        imbalance, margin = sizes.imbalance, 2 / sizes.n_players
        is_inner = imbalance < 1
        sign_variance = 1 - np.minimum(imbalance, imbalance[1]) ** 2
        # Returns to size diminish on a log scale, from either end.
        log_odds = np.log((1 + imbalance + margin) / (1 - imbalance + margin))
        ends, flat, middle = 1 / (sign_variance + 0.15), np.ones(len(imbalance)), np.exp(-8 * imbalance**2)

        def gaussian(a: Floats, b: Floats, length: float) -> Floats:
            return np.exp(-0.5 * ((a[:, None] - b) / length) ** 2)

        def slopes(profile: Floats, position: Floats, length: float) -> Floats:
            profile = profile * is_inner / np.sqrt(np.mean((profile**2 * sign_variance)[is_inner]))
            return np.outer(profile, profile) * gaussian(position, position, length)

        curve = gaussian(log_odds, log_odds, 1) + (1 if is_even else -1) * gaussian(log_odds, -log_odds, 1)
        self.curves = np.array([np.diag(flat if is_even else np.sign(imbalance)), curve])
        self.shared_slopes = np.array(
            [slopes(ends, np.log(sign_variance), 1.5), slopes(flat, imbalance, 0.2), slopes(middle, imbalance, 0.15)]
        )
        # An exponential kernel has rough paths, as the gain of a large voter has.
        self.own_slopes = np.outer(is_inner, is_inner) * np.exp(-np.abs(log_odds[:, None] - log_odds))
        if is_even:  # at half the players a slope would change sign with the side, so it fades there
            fading = np.outer(np.tanh(3 * imbalance), np.tanh(3 * imbalance))
            self.shared_slopes, self.own_slopes = self.shared_slopes * fading, self.own_slopes * fading
        whites = flat, ends**2, sign_variance**-2, sign_variance**4 + 1e-3
        self.whites = np.array([white / white[is_inner].mean() for white in whites])


@dataclass(frozen=True)
class Prior:
    """The hyperparameters, and the covariances that follow from them."""

    sizes: Sizes
    shapes: SizeKernels
    amplitudes: Floats
    relevance: Floats
    """(players,), summing to 1: each player's share of the linear, smooth, own-slope and link parts."""
    order: float
    """About the typical order of the smooth part's interactions."""
    sparse_sets: Masks
    """(sets, players): the single interactions, each an odd set of players."""
    sparse_variances: Floats
    link: SigmoidLink | None = None
    link_values: Floats | None = None
    """(features, players): the values of the link's features."""
    jitter: float = 1e-5
    """White noise that covers the rounding of the parts computed in single precision."""

    @classmethod
    def initial(cls, sizes: Sizes) -> "Prior":
        n = sizes.n_players
        relevance, no_sets = np.full(n, 1 / n), np.zeros((0, n), bool)
        return cls(sizes, SizeKernels(sizes), np.exp(LOG_AMPLITUDES), relevance, USUAL_ORDER, no_sets, np.zeros(0))

    @cached_property
    def theta(self) -> Floats:
        """In the smooth part, the variance of a set's interaction is the product of its players' theta."""
        return 1 - 1 / (1 + self.order * self.relevance)

    @cached_property
    def curve(self) -> Floats:
        """C, (sizes, sizes)."""
        return np.tensordot(self.amplitudes[CURVES], self.shapes.curves, 1)

    @cached_property
    def shared_slope(self) -> Floats:
        """S, (sizes, sizes)."""
        return np.tensordot(self.amplitudes[SHARED_SLOPES], self.shapes.shared_slopes, 1) / self.sizes.n_players

    @cached_property
    def own_slope(self) -> Floats:
        """O, (sizes, sizes)."""
        return self.amplitudes[OWN_SLOPES] * self.shapes.own_slopes

    @cached_property
    def white(self) -> Floats:
        """W, (sizes,), with the jitter. Each part adds to that by how much it is rounded."""
        slopes = self.amplitudes[SHARED_SLOPES].sum() + self.amplitudes[OWN_SLOPES]
        rounded = self.amplitudes[SMOOTH] + slopes / 10 + self.amplitudes.sum() / 1e6
        return self.amplitudes[WHITES] @ self.shapes.whites + self.jitter * rounded

    @property
    def search_roots(self) -> Masks:
        """The smallest sets of the part's parity, best first. Interactions are found by adding two players to one."""
        return np.arange(len(self.relevance)) == np.argsort(-self.relevance)[:, None]

    def features(self, z: Floats) -> Floats:
        """The linear, sparse and link parts are sums of these columns, with independent coefficients."""
        return np.hstack([z, parities(z, self.sparse_sets), *([self.link.features(z)] if self.link else [])])

    @cached_property
    def feature_variances(self) -> Floats:
        link = self.amplitudes[LINK] * np.r_[self.relevance, 1, 1, 1] if self.link else []
        return np.r_[self.amplitudes[LINEAR] * self.relevance, self.sparse_variances, link]

    @cached_property
    def feature_values(self) -> Floats:
        """(features after the linear ones, players). A product of k signs gives each twice the mean of u^(k - 1)."""
        nodes, weights = self.sizes.quadrature(N_NODES)
        orders = self.sparse_sets.sum(axis=1)
        sparse = 2 * self.sparse_sets * (nodes ** (orders[:, None] - 1) @ weights)[:, None]
        link = [] if self.link_values is None else [self.link_values]
        return np.vstack([sparse, *link])

    def link_noise(self, z: Floats) -> Floats:
        return self.amplitudes[LINK_WHITE] * self.link.sensitivity(z) ** 2 if self.link else np.zeros(len(z))

    def noise(self, z: Floats) -> Floats:
        """The variance of each y(z) that no other pair shares."""
        return self.white[size_of(z)] + self.link_noise(z)

    def smooth(self, a: Floats, b: Floats | Singles) -> tuple[Singles, Singles]:
        """The products over players of (1 + theta a b) / (1 + theta) and of (1 - theta a b) / (1 + theta).

        For a sign x, 1 + theta x is proportional to exp(x artanh theta), so both come from one matrix product.
        """
        rates = np.arctanh(self.theta)
        scale = np.float32(self.amplitudes[SMOOTH] * np.exp(-rates.sum()))
        plus = (a * rates).astype(np.float32) @ b.astype(np.float32, copy=False).T
        minus = scale / np.exp(plus, out=plus)
        return np.multiply(plus, scale, out=plus), minus

    def kernel(self, a: Floats, b: Floats, is_upper: bool = False) -> Floats:
        """Cov(y(a), y(b)) for distinct pairs. With `is_upper`, only the upper triangle is sure to be filled in."""
        size_a, size_b = size_of(a), size_of(b)
        features_a, features_b = self.features(a) * self.feature_variances, self.features(b)
        curve = self.curve[:, size_b]
        shared_slope = self.shared_slope.astype(np.float32)[:, size_b]
        own_slope = self.own_slope.astype(np.float32)[:, size_b]
        centred_a, centred_b = centred(a).astype(np.float32), centred(b).astype(np.float32)
        out, b, relevance = np.zeros((len(a), len(b))), b.astype(np.float32), self.relevance.astype(np.float32)
        for rows in blocks(len(a), len(b)):
            columns, size = slice(rows.start if is_upper else 0, None), size_a[rows]
            part, minus = self.smooth(a[rows], b[columns])
            part -= minus
            part += shared_slope[size, columns] * (centred_a[rows] @ centred_b[columns].T)
            part += own_slope[size, columns] * ((centred_a[rows] * relevance) @ centred_b[columns].T)
            out[rows, columns] = features_a[rows] @ features_b[columns].T + curve[size, columns] + part
        return out

    def gram(self, z: Floats, is_upper: bool = False) -> Floats:
        """K = Cov(y(z), y(z))."""
        out = self.kernel(z, z, is_upper)
        out.flat[:: len(z) + 1] += self.noise(z)
        return out

    def cross_covariance(self, z: Floats) -> Floats:
        """G = Cov(y(z), values), (pairs, players): each part's kernel, with the values taken in its second argument.

        For the smooth part and player i, Owen's integral is proportional to the mean over u of
        theta_i z_i prod_{j != i} (1 + u theta_j z_j).
        """
        sizes, size, theta = self.sizes, size_of(z), self.theta
        weighted, n = self.features(z) * self.feature_variances, sizes.n_players
        out = 2 * weighted[:, :n] + weighted[:, n:] @ self.feature_values
        out += (self.curve @ sizes.level)[size, None] + (self.shared_slope @ sizes.slope)[size, None] * centred(z)
        out += (self.own_slope @ sizes.slope)[size, None] * centred(centred(z) * self.relevance)
        out += self.noise(z)[:, None] * sizes.weights(z)
        nodes, weights = sizes.quadrature(N_NODES)
        x = nodes[:, None] * theta
        products = np.exp(z @ np.arctanh(x).T + np.log1p(-x * x).sum(axis=1) / 2 - np.log1p(theta).sum())
        products *= 4 * self.amplitudes[SMOOTH] * weights
        # Dividing out player i's own factor: z / (1 + x z) = (z - x) / (1 - x^2).
        return out + z * (products @ (theta / (1 - x * x))) - products @ (theta * x / (1 - x * x))

    def value_covariance(self, z: Floats, unseen: Floats) -> Floats:
        """V = Cov(values, values): each part's kernel, with the values taken in both arguments.

        The link's noise has no closed form, so it is summed over the seen pairs `z` and a sample of the `unseen`.
        """
        sizes, theta, n = self.sizes, self.theta, self.sizes.n_players
        nodes, weights = sizes.quadrature(N_NODES)
        x = np.outer(nodes, nodes).reshape(-1, 1)
        products = np.exp((np.log1p(x * theta) - np.log1p(theta)).sum(axis=1))
        products *= 8 * self.amplitudes[SMOOTH] * np.outer(weights, weights).ravel()
        log_derivatives = theta / (1 + x * theta)
        out = (log_derivatives * x).T * products @ log_derivatives
        np.fill_diagonal(out, products @ log_derivatives)
        out += np.diag(4 * self.feature_variances[:n])
        out += self.feature_values.T * self.feature_variances[n:] @ self.feature_values
        out += sizes.slope @ self.own_slope @ sizes.slope * centred(centred(np.diag(self.relevance)).T)

        size, count = size_of(unseen), len(self.white)
        white = self.white + np.bincount(size, self.link_noise(unseen), count) / np.bincount(size, None, count).clip(1)
        if self.link:
            seen = sizes.weights(z)
            out += seen.T * (self.noise(z) - white[size_of(z)]) @ seen
        # The other parts treat all players alike, so they are a constant plus a multiple of the centring matrix.
        out += sizes.level @ self.curve @ sizes.level + white / sizes.counts @ sizes.level**2
        of_contrasts = sizes.slope @ self.shared_slope @ sizes.slope + white / sizes.counts @ sizes.scatter
        return out + of_contrasts * (np.eye(n) - 1 / n)


class GamePosterior:
    """The process given y at the pairs z (Rasmussen and Williams 2006, algorithm 2.1).

    With K = L L' and G the cross-covariance, the values have mean (L^-1 G)' (L^-1 y) and covariance
    scale^2 (V - (L^-1 G)' (L^-1 G)). Outputs share one prior, up to a `scale` each.
    """

    def __init__(self, prior: Prior, z: Floats, y: Floats, cholesky: Floats | None = None) -> None:
        self.prior, self.cholesky = _factorised(prior, z) if cholesky is None else (prior, cholesky)
        self.z, self.y = z, y
        self.whitened_residuals = self.whiten(y)
        """(pairs, outputs): how far each y lies from what the pairs before it predicted, in standard deviations."""
        self.scale = np.sqrt(np.mean(self.whitened_residuals**2, axis=0))
        """(outputs,): the maximum-likelihood factor on the prior's standard deviation."""

    def with_sets(self, sets: Masks, variances: Floats) -> "GamePosterior":
        """With more single interactions. K gains B'B, so L' becomes the R of a QR factorisation of L' over B."""
        prior, B = self.prior, (parities(self.z, sets) * np.sqrt(variances)).T
        upper = lapack.dtpqrt(0, min(32, len(self.z)), self.cholesky.T, B)[0]
        all_sets, all_variances = np.r_[prior.sparse_sets, sets], np.r_[prior.sparse_variances, variances]
        prior = replace(prior, sparse_sets=all_sets, sparse_variances=all_variances)
        return GamePosterior(prior, self.z, self.y, np.asfortranarray(upper.T))

    def whiten(self, columns: Floats) -> Floats:
        """L^-1 times the columns."""
        return solve_triangular(self.cholesky, columns, lower=True, check_finite=False)

    @cached_property
    def dual_coefficients(self) -> Floats:
        """alpha = K^-1 y / scale, (pairs, outputs)."""
        standardised = self.whitened_residuals / np.where(self.scale > 0, self.scale, 1)
        return solve_triangular(self.cholesky, standardised, lower=True, trans="T", check_finite=False)

    @cached_property
    def whitened_cross_covariance(self) -> Floats:
        """L^-1 G, (pairs, players)."""
        return self.whiten(self.prior.cross_covariance(self.z))

    @cached_property
    def values(self) -> Floats:
        return self.whitened_cross_covariance.T @ self.whitened_residuals

    @cached_property
    def leave_one_out_errors(self) -> Floats:
        """(pairs, outputs): each y less its prediction from all the others (Rasmussen and Williams, equation 5.12)."""
        inverse = lapack.dtrtri(self.cholesky, lower=True)[0]
        return self.scale * self.dual_coefficients / np.einsum("ij,ij->j", inverse, inverse)[:, None]

    def covariance(self, unseen: Floats) -> Floats:
        """Of the values, at a scale of 1."""
        explained = self.whitened_cross_covariance.T @ self.whitened_cross_covariance
        return self.prior.value_covariance(self.z, unseen) - explained

    def predict(self, unseen: Floats) -> Floats:
        """The mean of y at other pairs, scale kernel(unseen, z) alpha.

        Every part but the smooth one is first collapsed to a few coefficients, which is quicker.
        """
        prior, z, alpha = self.prior, self.z, self.dual_coefficients
        in_size = np.eye(len(prior.curve))[size_of(z)].T
        curve = prior.curve @ in_size @ alpha
        by_size = np.stack([(in_size * column) @ centred(z) for column in alpha.T])
        slopes = prior.shared_slope @ by_size + prior.own_slope @ by_size * prior.relevance
        slopes -= slopes.mean(axis=2, keepdims=True)
        coefficients = prior.feature_variances[:, None] * (prior.features(z).T @ alpha)
        out, z = np.empty((len(unseen), alpha.shape[1])), z.astype(np.float32)
        for rows in chunks(len(unseen), len(z)):
            part, size = unseen[rows], size_of(unseen[rows])
            plus, minus = prior.smooth(part, z)
            out[rows] = np.subtract(plus, minus, out=plus) @ alpha.astype(np.float32)
            out[rows] += prior.features(part) @ coefficients + curve[size]
            out[rows] += np.einsum("kpi,pi->pk", slopes[:, size], part)
        return out * self.scale


def _factorised(prior: Prior, z: Floats) -> tuple[Prior, Floats]:
    """The prior with as much jitter as it needs, and L."""
    for _ in range(JITTER_TRIES):
        cholesky, failed = lapack.dpotrf(prior.gram(z, is_upper=True).T, lower=True, overwrite_a=True)
        if not failed:
            return prior, cholesky
        prior = replace(prior, jitter=10 * prior.jitter)
    raise np.linalg.LinAlgError("The surrogate cannot be fitted to these payoffs. Use method='kernel'.")


def blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Slices of rows that stay in cache, and that fit a triangle closely."""
    step = max(2**15 // n_columns, n_columns // 16, 96)
    return [slice(start, start + step) for start in range(0, n_rows, step)]


def parities(z: Floats, sets: Masks) -> Floats:
    """(pairs, sets): the product of each set's signs."""
    n_absent = (z < 0).astype(np.float32) @ sets.T.astype(np.float32)
    return 1.0 - 2 * (n_absent.astype(np.int32) & 1)
