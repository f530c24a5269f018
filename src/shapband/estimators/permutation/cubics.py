"""Cubic control terms: odd games whose Shapley values are zero, so that taking them out removes noise and no signal.

For weights a on the players, let A and Q be the sums of a and of a^2. Let u and q be those sums over S, less the same
over its complement. Then

    C(S) = u^3 - (A^2 + 2 Q) u + 2 A q

is u^3 less the additive game with the same Shapley values. A draw has two such terms. The first has the predicted
values h as its weights, and suits a model that saturates. The second has the distances between the two rows, and suits
one that decays with distance. A draw's coefficients are fitted to the other draws alone, so they add no bias.
"""

import numpy as np

from shapband.support.arrays import Floats, Ints, Singles
from shapband.support.compiling import inlined

Single = np.float32

_SHARED_PRIOR, _OWN_PRIORS = 0.03, np.array([[0.02], [0.003]])
"""Variances of the coefficients that all scenarios share, and of each scenario's own. Set with those of `control`."""
N_FOLDS, _N_REGRESSORS, _TINY = 6, 6, 1e-30

# The rows of the array of a pass's draws, (outputs, rows, draws). Products are summed over a draw's pairs, with the
# weights 1 / |x_i|^2.
GRAM, CROSS, SQUARES, N_PAIRS = slice(0, 4), slice(4, 6), 6, 7
"""The two terms times each other; times the residuals; the residuals squared; and the number of pairs."""
_BY_FIRST, _BY_SECOND, _DIAGONAL, _OFF_DIAGONAL = slice(0, 2), slice(2, 4), slice(0, 4, 3), slice(1, 2)
"""Parts of the first of those, which is a 2 by 2 matrix."""
REGRESSORS, LENGTH, N_ROWS = slice(8, 20), 8, 20
"""For each term in turn, what its shared coefficient is regressed on. The first is the sum of |h|."""


@inlined
def regressors(length: Single, extent: Single, distance: Single, total: Single) -> tuple:
    """From the sum of |h|; (A^2 + 3 Q) / length^2 for h, which is how far u ranges; the mean distance; and T."""
    steepness, size, one = length / (extent + np.float32(0.3)), abs(total), np.float32(1)
    of_first = length, length * total, length * length, steepness, steepness * size, total
    return (*of_first, length, total, total * size, total * distance, distance, one)


@inlined
def cubic(half_u: Single, half_q: Single, total: Single, squares: Single, scale: Single) -> Single:
    """C, for weights that are multiplied by `scale`. `total` is A and `squares` is Q."""
    u, a = np.float32(2) * half_u * scale, total * scale
    return u * (u * u - a * a - np.float32(2) * squares * scale * scale) + np.float32(4) * a * half_q * scale * scale


def shared_coefficients(draws: Singles, weights: Singles) -> Singles:
    """(outputs, 2, draws), by a ridge regression on what is known of each draw, fitted to the other folds.

    The number of draws is a multiple of `N_FOLDS`, if need be with some of no weight.
    """
    n_outputs, n_rows, n_draws = draws.shape
    by_fold = draws.reshape(n_outputs, n_rows, N_FOLDS, -1).swapaxes(1, 2)
    lead, weights = (n_outputs, N_FOLDS, 2), weights.reshape(N_FOLDS, 1, 1, -1)
    z = by_fold[:, :, REGRESSORS].reshape(*lead, _N_REGRESSORS, -1)
    gram, size = by_fold[:, :, GRAM].reshape(*lead, 2, 1, -1), 2 * _N_REGRESSORS
    weighted = z * weights
    right = (gram * z[:, :, None]).reshape(*lead, size, -1)
    sums = np.concatenate([weighted @ right.mT, weighted @ by_fold[:, :, CROSS, :, None]], axis=4, dtype=float)
    sums = sums.reshape(n_outputs, N_FOLDS, size, size + 1)
    others = sums.sum(axis=1, keepdims=True) - sums
    # Payoffs are scaled so that the largest totals are about 1. The prior thus bounds what a draw can be given that is
    # far larger than all the others.
    diagonal = others.reshape(n_outputs, N_FOLDS, -1)[..., :: size + 2]
    noise = draws[:, SQUARES] @ weights.ravel() / (_SHARED_PRIOR * draws[0, N_PAIRS].sum())
    diagonal += 1e-4 * np.abs(diagonal) + (noise + _TINY)[:, None, None]
    shared = np.linalg.solve(others[..., :size], others[..., size:]).astype(np.float32)
    return (shared.reshape(*lead, 1, -1) @ z).swapaxes(1, 2).reshape(n_outputs, 2, n_draws)


def own_coefficients(draws: Singles, shared: Singles, first_draws: Ints) -> Floats:
    """What to add to the `shared` coefficients, by a ridge regression on the other draws of each draw's scenario."""
    draws, shared = draws[..., : first_draws[-1]], shared[..., : first_draws[-1]]
    own = draws[:, : N_PAIRS + 1].astype(float)
    left = own[:, CROSS] - own[:, _BY_FIRST] * shared[:, :1] - own[:, _BY_SECOND] * shared[:, 1:]
    own[:, SQUARES] -= (shared * (own[:, CROSS] + left)).sum(axis=1)
    own[:, CROSS] = left
    others = np.add.reduceat(own, first_draws[:-1], axis=2).repeat(np.diff(first_draws), axis=2) - own
    noise = np.abs(others[:, SQUARES]) / (np.maximum(others[:, N_PAIRS], 1) * np.square(draws[:, LENGTH], dtype=float))
    diagonal, off_diagonal = (
        1.001 * others[:, _DIAGONAL] + (noise[:, None] + _TINY) / _OWN_PRIORS,
        others[:, _OFF_DIAGONAL],
    )
    solved = diagonal[:, ::-1] * others[:, CROSS] - off_diagonal * others[:, CROSS][:, ::-1]
    return solved / (diagonal[:, :1] * diagonal[:, 1:] - np.square(off_diagonal))
