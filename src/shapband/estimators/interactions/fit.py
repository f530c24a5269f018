"""Unbiased values and pairs of one scenario's game, from a batch of coalitions and their complements.

Every term is a weighted sum of payoffs, so for any control game c that equals v at both ends,

    term(v) = term(c) + E[credit(S) (v(S) - c(S))],

where a coalition's credit is its weight in the term over its chance of being drawn. The control is a ridge regression
on the draws themselves. Each draw is judged by the fit that leaves it out, which keeps the mean unbiased however poor
the fit is. Only the slopes, which shape the even part's fit, come from all the draws.

The odd part, (v(S) - v(not S)) / 2, and the even part are fitted apart, each as a difference from a prior guess:

odd    a slope for each player; curves in the size
even   the kernel cosh(z' C z*), with z = +1 in S and -1 outside, which holds the pairs and every higher even order;
       curves in the size; a multiple of the guess; and, for a model that saturates, cosines of the score
       u = slopes . x - total / 2

The odd part gets no waves in u: u is fitted to it, so they would leak a draw's own payoff and bias the values.

Arrays have a first axis of games, each a scenario and an output. They are in single precision, whose rounding is far
below the sampling error. The prior's constants were chosen on eight models of 12 to 32 features.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from shapband.core.estimand import PairIndex
from shapband.estimators.interactions.games import SizeDesign, cosh_pairs, cosine_pairs, size_design
from shapband.support.arrays import Floats, Masks

Singles = NDArray[np.floating]
"""In single precision. NumPy's type stubs lose track of that in arithmetic."""

FREQUENCIES = 1.3 * np.arange(1, 7, dtype=np.float32)
"""Of the waves, in radians over the largest |u|. The lowest is nearly a parabola, and together they can make a step."""
WAVE_SIZES = 0.5 / np.arange(1, 7, dtype=np.float32)
DRAWS_FOR_WAVES = 4
"""For each live player. With fewer, a draw has so much say in its own u that the pairs come out too small."""
ODD_NOISE, EVEN_NOISE = 0.05, 0.003
"""The variance that the fits leave unexplained, against about 1 for each part of the prior."""
LEAST_RELEVANCE = 0.2
"""A slope's prior variance is this plus its player's squared gap, over the mean one."""
GUESS_SIZE = 2.0
"""Gives the feature that is the guess's even part a size of about a half."""
METRIC_SHARES = {"equal": 0.05, "gaps": 0.1, "slopes": 1.0, "along slopes": 0.2, "guess": 0.4, "shared": 1.5}
"""The traces of the parts of C, before it is scaled to a trace of 1."""
MOST_EXPONENT, MOST_FEATURE = 4.0, 4.0
"""Bounds on |z' C z*| and on the guess's feature. They keep the kernel's rounding well under its noise."""
SHARED_ERROR = 0.5
"""Draws that predict each other err together, which their spread does not show. The variance grows by this times the
leverage, which makes it right on average for the largest pair, and a third too large for most others."""
KERNEL_CELLS = 2**18
"""Elements in the kernel matrices that are factorized together, so that they stay in the processor's cache."""
LAPACK_SIZE = 32
"""Larger matrices are factorized by halves, since products of matrices are faster than LAPACK there."""
TINY = 1e-30


class ScenarioDraws(NamedTuple):
    live: Masks
    """(games, players): who can change the payoff. At least two can."""
    gaps: Floats
    """(games, players): the distance between the row and the background row."""
    totals: Floats
    """(games,): v(everyone) - v(nobody)."""
    present: Masks
    """(games, draws, players)."""
    gains: Floats
    """(games, draws, 2): v(S) - v(nobody) and v(not S) - v(nobody)."""


class Terms(NamedTuple):
    values: np.ndarray
    """(games, players)."""
    pairs: np.ndarray
    """(games, players, players)."""

    def times(self, factors: Floats) -> "Terms":
        return Terms(self.values * factors[:, None], self.pairs * factors[:, None, None])


class BatchPrior(NamedTuple):
    guess: Terms
    metric: Singles
    """(games, players, players): positive semidefinite, and large along the directions in which players interact."""
    trust: Floats
    """(games,): it divides the prior's variance."""


class BatchFit(NamedTuple):
    mean: Terms
    variance: Terms
    guess: Terms
    """The additive and quadratic parts of the fit, to start the next batch from."""


def fit_batch(draws: ScenarioDraws, prior: BatchPrior, index: str, pair_index: PairIndex) -> BatchFit:
    sizes = draws.gains, draws.totals, *prior.guess
    unit = np.max([np.abs(array).reshape(len(array), -1).max(axis=1) for array in sizes], axis=0) + 1e-300
    guess = Terms._make(part.astype(np.float32) for part in prior.guess.times(1 / unit))
    batch = _Regressions(draws, unit, prior.trust, index, pair_index)
    odd = batch.fit_odd(guess.values)
    even = batch.fit_even(guess.pairs, prior.metric, odd)

    of_sizes = _times(batch.curve_terms.mT, np.c_[even.of_curves, odd.of_curves])
    control = Terms(odd.slopes + of_sizes[:, :1], even.of_kernel + even.of_waves + of_sizes[:, 1, None, None])
    credits = _credits(batch.at, even.residuals, odd.residuals)
    means = _mean_by_term(batch.x, credits)
    squares = _mean_by_term(batch.x, Terms(credits.values**2, credits.pairs**2))
    spread = Terms._make((square - mean**2).clip(0) for mean, square in zip(means, squares, strict=True))

    live, n_draws = batch.live, batch.x.shape[1]
    both_live = live[..., None] * live[:, None]
    return BatchFit(
        Terms((control.values + means.values) * live, (control.pairs + means.pairs) * both_live).times(unit),
        Terms(
            spread.values * live * (1 + SHARED_ERROR * odd.leverage[:, None]),
            spread.pairs * both_live * (1 + SHARED_ERROR * even.leverage[:, None, None]),
        ).times(unit**2 / (n_draws - 1)),
        Terms(odd.slopes * live, even.of_kernel * both_live).times(unit),
    )


class _OddFit(NamedTuple):
    slopes: Singles
    """(games, players), summing to the total."""
    of_curves: Singles
    residuals: Singles
    leverage: Singles


class _EvenFit(NamedTuple):
    of_kernel: Singles
    """(games, players, players): the pairs of the kernel's part and of the guess's."""
    of_waves: Singles | float
    of_curves: Singles
    residuals: Singles
    leverage: Singles


class _Regressions:
    """What the fits to one batch share. Coalitions are rows x of zeros and ones, and payoffs are in the given unit."""

    def __init__(self, draws: ScenarioDraws, unit: Floats, trust: Floats, index: str, pair_index: PairIndex) -> None:
        self.pair_index = pair_index
        gains, totals = draws.gains / unit[:, None, None], (draws.totals / unit)[:, None]
        odd, even = (gains[..., 0] - gains[..., 1]) / 2, (gains[..., 0] + gains[..., 1] - totals) / 2
        self.x, self.live, self.gaps, self.totals, self.odd, self.even = (
            array.astype(np.float32) for array in (draws.present, draws.live, draws.gaps, totals, odd, even)
        )
        self.at, self.curve_terms = _by_size(self.x, draws.live, index, pair_index)
        self.trust = trust.astype(np.float32)[:, None]

    def fit_odd(self, guess: Singles) -> _OddFit:
        """odd = slopes . x - total / 2 + curves. What slopes lack of the total is shared out by relevance."""
        shares = _shares(_shares(self.gaps**2) + LEAST_RELEVANCE * _shares(self.live))

        def completed(slopes: Singles) -> Singles:
            return slopes + shares * (self.totals - slopes.sum(axis=1, keepdims=True))

        guess, deviations, curves = completed(guess * self.live), 2 * np.sqrt(shares), self.at.odd_curves
        linear = (self.x - _times(self.x, shares)[..., None]) * deviations[:, None]
        features = np.concatenate([curves, linear], axis=2)
        y = self.odd + self.totals / 2 - _times(self.x, guess)
        residuals, dual, leverage = _ridge(features, ODD_NOISE * self.trust * np.sqrt(self.at.spread), y)
        of_curves, of_linear = np.split(_times(features.mT, dual), [curves.shape[2]], axis=1)
        return _OddFit(completed(guess + deviations * of_linear), of_curves, residuals, leverage)

    def fit_even(self, guess: Singles, shared: Singles, odd: _OddFit) -> _EvenFit:
        """even = -x' guess (1 - x) / 2 + curves + waves + the sum over the draws d of dual_d cosh(z' C z_d)."""
        x, live = self.x, self.live
        has_waves = x.shape[1] >= DRAWS_FOR_WAVES * live.sum(axis=1, keepdims=True)
        # From the whole fit. Beside a kernel, a score that left its own draw out would give that draw's payoff away.
        u = _times(x, odd.slopes) - self.totals / 2
        frequencies = FREQUENCIES / (np.abs(np.c_[u, self.totals / 2]).max(axis=1, keepdims=True) + TINY)
        wave_sizes, at_end = WAVE_SIZES * has_waves, self.totals / 2 * frequencies
        waves = (np.cos(u[..., None] * frequencies[:, None]) - np.cos(at_end)[:, None]) * wave_sizes[:, None]

        z = 2 * x - live[:, None]
        guessed = (np.einsum("gdi,gdi->gd", z @ guess, z) - (live * _times(guess, live)).sum(axis=1)[:, None]) / 8
        norm, most = np.sqrt(np.square(guess).sum(axis=(1, 2))), np.abs(guess).sum(axis=(1, 2)) / 4
        guess_scale = 1 / (np.maximum(norm / GUESS_SIZE, most / MOST_FEATURE)[:, None] + TINY)
        features = np.concatenate([self.at.even_curves, waves, (guessed * guess_scale)[..., None]], axis=2)

        # The last column is the full coalition's, against which the kernel is taken so that it vanishes at both ends.
        exponents = self._metric(odd.slopes, guess, shared) @ np.concatenate([z, live[:, None]], axis=1).mT
        noise = np.broadcast_to(EVEN_NOISE * self.trust, guessed.shape)
        residuals, dual, leverage = _cosh_ridge(z, exponents, live, features, noise, self.even - guessed)
        coefficients = _times(features.mT, dual)
        of_curves, of_waves, of_guess = np.split(coefficients, [self.at.even_curves.shape[2], -1], axis=1)

        of_kernel = cosh_pairs(exponents, np.c_[dual, -dual.sum(axis=1)], self.pair_index)
        of_kernel += (1 + of_guess * guess_scale)[..., None] * guess
        angles = odd.slopes[..., None] / 2 * frequencies[:, None]
        in_waves = cosine_pairs(angles, of_waves * wave_sizes, self.pair_index) if has_waves.any() else 0.0
        return _EvenFit(of_kernel, in_waves, of_curves, residuals, leverage)

    def _metric(self, slopes: Singles, guess: Singles, shared: Singles) -> Singles:
        """C. Its diagonal favours players that are far from the background row or have a large slope.

        The entries off the diagonal shrink where the exponent could otherwise pass its bound.
        """
        live, shares, players = self.live, METRIC_SHARES, np.arange(self.live.shape[1])
        matrices = {"along slopes": slopes[..., None] * slopes[:, None], "guess": guess @ guess, "shared": shared}
        C = np.zeros_like(guess)
        for part, matrix in matrices.items():
            C += _with_trace(matrix, shares[part])
        for part, sizes in (("equal", live), ("gaps", self.gaps), ("slopes", slopes)):
            C[:, players, players] += shares[part] * _shares(np.abs(sizes))
        C = _with_trace(C * live[..., None] * live[:, None], 1)
        diagonal = C[:, players, players]
        C *= (MOST_EXPONENT - 1) / np.maximum(np.abs(C).sum(axis=(1, 2), keepdims=True) - 1, MOST_EXPONENT - 1)
        C[:, players, players] = diagonal
        return C


# Ridge regressions, whose covariance is K = F F' + diag(noise), plus any kernel (Rasmussen and Williams 2006)


def _ridge(features: Singles, noise: Singles, y: Singles) -> tuple[Singles, Singles, Singles]:
    """`_leave_one_out` without a kernel."""
    n_draws, n_features = features.shape[1:]
    if n_features >= n_draws:
        return _leave_one_out(_inverse_root(features @ features.mT, noise), noise, y)
    weighted = (features / noise[..., None]).mT
    root = _inverse_root(weighted @ features, np.float32(1)) @ weighted
    return _leave_one_out(root, noise, y, is_woodbury=True)


def _cosh_ridge(
    z: Singles, exponents: Singles, live: Singles, features: Singles, noise: Singles, y: Singles
) -> tuple[Singles, ...]:
    """`_leave_one_out` with the kernel k(a, b) - k(a, 1) - k(1, b) + k(1, 1), where k(a, b) = cosh(z_a' C z_b)."""
    to_end = np.cosh(_times(exponents.mT, live))[..., None]
    to_end = to_end[:, -1:] / 2 - to_end[:, :-1]
    left = np.concatenate([features, to_end, np.ones_like(to_end)], axis=2)
    right = np.concatenate([features.mT, np.ones_like(to_end.mT), to_end.mT], axis=1)
    found, step = [], max(KERNEL_CELLS // y.shape[1] ** 2, 1)
    for part in (slice(start, start + step) for start in range(0, len(y), step)):
        K = z[part] @ exponents[part, :, :-1]
        np.cosh(K, out=K)
        K += left[part] @ right[part]
        found.append(_leave_one_out(_inverse_root(K, noise[part]), noise[part], y[part]))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _leave_one_out(
    root: Singles, noise: Singles, y: Singles, is_woodbury: bool = False
) -> tuple[Singles, Singles, Singles]:
    """Each draw's residual r from the fit to the others; those fits' mean dual coefficients; and the mean leverage.

    K^-1 is root' root or, by Woodbury's identity, diag(1 / noise) - root' root. Then r = K^-1 y / diag(K^-1), and the
    fit that leaves out draw d is the fit to y with r_d taken off it.
    """
    base, sign = (1 / noise, -1) if is_woodbury else (0, 1)

    def solve(vectors: Singles) -> Singles:
        return base * vectors + sign * _times(root.mT, _times(root, vectors))

    diagonal = base + sign * np.einsum("gkd,gkd->gd", root, root)
    residuals = solve(y) / diagonal
    return residuals, solve(y - residuals / y.shape[1]), 1 - (noise * diagonal).mean(axis=1)


def _inverse_root(matrices: Singles, diagonal: Singles | np.float32) -> Singles:
    """L^-1 for each L L' = matrix + diag(diagonal), in place."""
    np.einsum("gii->gi", matrices)[:] += diagonal
    _invert_by_halves(matrices)
    return matrices


def _invert_by_halves(K: Singles) -> None:
    """For K = [[A, B], [B', D]], L^-1 = [[a, 0], [-d W' a, d]], with W = a B, and a and d those of A and D - W' W."""
    if K.shape[1] <= LAPACK_SIZE:
        whole = np.ascontiguousarray(K)
        for matrix in whole:
            if lapack.spotrf(matrix.T, overwrite_a=True)[1]:
                raise np.linalg.LinAlgError("The covariance of a fit to the pairs is not positive definite.")
            lapack.strtri(matrix.T, overwrite_c=True)
        K[:] = whole
        return
    half = K.shape[1] // 2
    A, B, D = K[:, :half, :half], K[:, :half, half:], K[:, half:, half:]
    _invert_by_halves(A)
    W = A @ B
    negated = np.negative(W.mT, order="C")
    D += negated @ W
    _invert_by_halves(D)
    np.matmul(D, negated @ A, out=K[:, half:, :half])
    B[:] = 0


# Credits


def _by_size(x: Singles, live: Masks, index: str, pair_index: PairIndex) -> tuple[SizeDesign, Singles]:
    """The design at each draw's size, with the credits of S and of its complement; and the curves' terms."""
    counts, which = np.unique(live.sum(axis=1), return_inverse=True)
    designs, terms = zip(*(size_design(index, pair_index, count) for count in counts.tolist()), strict=True)
    joined = SizeDesign._make(np.concatenate(field, dtype=np.float32) for field in zip(*designs, strict=True))
    starts, sizes = (np.cumsum(counts + 1) - counts - 1)[which, None], np.einsum("gdi->gd", x).astype(np.intp)
    at = SizeDesign._make(field.take(starts + sizes, axis=0) for field in joined)
    sides = starts + np.array([sizes, counts[which, None] - sizes])
    at = at._replace(
        value_credits=joined.value_credits.T.take(sides, axis=1), pair_credits=joined.pair_credits.T.take(sides, axis=1)
    )
    return at, np.array(terms, np.float32)[which]


def _credits(at: SizeDesign, even: Singles, odd: Singles) -> Terms:
    """(2 or 3, games, draws): what a draw adds to a term, by how many of the term's players S holds."""
    inside, outside = (even + odd) / 2, (even - odd) / 2
    return Terms._make(table[:, 0] * inside + table[::-1, 1] * outside for table in (at.value_credits, at.pair_credits))


def _mean_by_term(x: Singles, amounts: Terms) -> Terms:
    """The mean over the draws of `_credits` or their squares: a polynomial in x for each term."""
    n_draws, (without, with_one), (neither, one, both) = x.shape[1], *amounts
    values = without.sum(axis=1, keepdims=True) + _times(x.mT, with_one - without)
    singles = neither.sum(axis=1, keepdims=True) / 2 + _times(x.mT, one - neither)
    pairs = (x * (neither - 2 * one + both)[..., None]).mT @ x + singles[..., None] + singles[:, None]
    return Terms(values / n_draws, pairs / n_draws)


def _shares(sizes: Singles) -> Singles:
    return sizes / (sizes.sum(axis=1, keepdims=True) + TINY)


def _with_trace(matrices: Singles, trace: float) -> Singles:
    return matrices * (trace / (np.trace(matrices, axis1=1, axis2=2)[:, None, None] + TINY))


def _times(matrices: Singles, vectors: Singles) -> Singles:
    return (matrices @ vectors[..., None])[..., 0]
