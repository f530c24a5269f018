"""A Gaussian process on the whole game, with its parameters at their posterior mode. It predicts, and gives no values.

It has the parts of `sparse.prior`, but the interactions and the white noise are multiplied by exp(tilt . z). Where
payoffs are products, or rules depend on one another, a player's presence makes the others' effects larger or smaller.
"""

import numpy as np
from scipy.linalg import cho_solve, lapack
from scipy.optimize import minimize
from scipy.special import softmax

from shapband.estimators.sparse.prior import Coalitions, Grid, SizeTables
from shapband.estimators.surrogate.process import blocks
from shapband.support.arrays import Floats

LINEAR, SMOOTH, SLOPES, END_SLOPES, CURVE, WHITE, END_WHITE, DEPTH = range(8)
LOG_MEDIANS, LOG_SPREAD, TILT_SPREAD = np.array([0, 0, -2, -2, -2.5, -5, -3, 0.5]), 2, 0.4
"""The amplitudes are lognormal and the tilts normal. These figures were chosen on generated games, and on small
networks, forests and a sentiment model."""
MOST_LEARNING_PAIRS, N_STEPS = 256, 10
"""The parameters are fitted to so many of the pairs, in so many steps."""
CONSTANT, JITTER, MOST_DEPTH = 10, 1e-7, 30


class TiltedPrior:
    """`point` holds standard normal parameters: of the log amplitudes, of the log relevances over those given, of each
    player's tilt, and of one tilt for all players."""

    def __init__(self, tables: SizeTables, relevance: Floats, point: Floats) -> None:
        of_amplitudes, of_relevance, of_tilts = np.split(point, [len(LOG_MEDIANS), len(LOG_MEDIANS) + tables.n])
        self.tables, self.point = tables, point
        self.a = np.exp(LOG_MEDIANS + LOG_SPREAD * of_amplitudes)
        self.r = softmax(np.log(relevance) + of_relevance)
        self.tilt_spreads = TILT_SPREAD * np.append(np.sqrt(relevance), 2 / tables.n)
        self.tilt = (self.tilt_spreads * of_tilts)[:-1] + self.tilt_spreads[-1] * of_tilts[-1]

    def parts(self, grid: Grid) -> tuple[Floats, Floats, Floats, Floats]:
        """The linear part at an amplitude of 1, the interactions, the slopes, and the kernel less white noise."""
        a, rows, columns = self.a, grid.rows, grid.columns
        linear = (rows.z * self.r) @ columns.z.T
        row_logs = rows.z @ self.tilt + np.log(a[SMOOTH]) - a[DEPTH]
        smooth = np.exp(a[DEPTH] * linear + row_logs[:, None] + columns.z @ self.tilt)
        slopes = grid.H * ((rows.c * (a[SLOPES] * self.r)) @ columns.c.T)
        kernel = a[LINEAR] * linear + smooth + slopes + a[END_SLOPES] * grid.end_slopes + a[CURVE] * grid.C + CONSTANT
        return linear, smooth, slopes, kernel

    def whites(self, at: Coalitions) -> Floats:
        """(2, coalitions): the tilted white noise, and that of small coalitions."""
        at_end = 1 / (1 + at.sizes / 2) ** 2 + 3 * (at.sizes == 0)
        return self.a[WHITE:DEPTH, None] * [np.exp(2 * at.z @ self.tilt), at_end]

    def factorise(self, kernel: Floats, at: Coalitions) -> Floats:
        """The lower Cholesky factor, with the white noise added. It reads the upper triangle, and overwrites it."""
        kernel.flat[:: len(kernel) + 1] += self.whites(at).sum(axis=0) + JITTER * kernel.diagonal()
        return lapack.dpotrf(kernel.T, lower=True, overwrite_a=True)[0]

    def log_posterior(self, grid: Grid, f: Floats) -> tuple[float, Floats]:
        """The log density of `point` and its gradient, as in `SparsePrior.log_posterior`. The outputs count as one."""
        a, r, z, c, N = self.a, self.r, grid.rows.z, grid.rows.c, len(f)
        linear, smooth, slopes, kernel = self.parts(grid)
        cholesky, whites = self.factorise(kernel, grid.rows), self.whites(grid.rows)
        inverse = lapack.dpotri(cholesky, lower=True)[0]
        inverse = inverse + inverse.T
        inverse.flat[:: N + 1] /= 2
        dual = inverse @ f
        squares = (dual * f).sum(axis=0)
        likelihood = -np.log(cholesky.diagonal()).sum() - N / 2 * np.log(squares).mean()
        G = (np.dot(dual * (N / squares / len(squares)), dual.T) - inverse) / 2

        G_smooth, by_log_a = G * smooth, np.empty(len(a))
        by_log_a[LINEAR], by_log_a[SMOOTH] = a[LINEAR] * np.vdot(G, linear), G_smooth.sum()
        by_log_a[SLOPES], by_log_a[END_SLOPES] = np.vdot(G, slopes), a[END_SLOPES] * np.vdot(G, grid.end_slopes)
        by_log_a[CURVE], by_log_a[WHITE:DEPTH] = a[CURVE] * np.vdot(G, grid.C), whites @ G.diagonal()
        by_log_a[DEPTH] = a[DEPTH] * (np.vdot(G_smooth, linear) - by_log_a[SMOOTH])
        by_r = ((a[LINEAR] * G + a[DEPTH] * G_smooth) @ z * z + a[SLOPES] * ((G * grid.H) @ c * c)).sum(axis=0)
        by_tilt = 2 * (G_smooth.sum(axis=1) + G.diagonal() * whites[0]) @ z
        by_tilts = self.tilt_spreads * np.append(by_tilt, by_tilt.sum())
        gradient = np.concatenate([LOG_SPREAD * by_log_a, r * (by_r - r @ by_r), by_tilts])
        return float(likelihood - self.point @ self.point / 2), gradient - self.point


def _fitted_prior(tables: SizeTables, relevance: Floats, seen: Coalitions, f: Floats) -> TiltedPrior:
    """A few steps of L-BFGS, with each parameter in units of about its posterior deviation."""
    (N, n), grid = seen.z.shape, Grid(tables, seen, seen)
    of_tilts = TILT_SPREAD**2 * np.append(relevance, 4 / 3)
    units = 1 / np.sqrt(1 + N * np.r_[np.full(len(LOG_MEDIANS), 1 / 8), np.zeros(n), of_tilts])

    def objective(x: Floats) -> tuple[float, Floats]:
        density, gradient = TiltedPrior(tables, relevance, x * units).log_posterior(grid, f)
        return -density, -gradient * units

    bounds = np.outer(1 / units, [-5, 5])
    bounds[DEPTH, 1] = (np.log(MOST_DEPTH) - LOG_MEDIANS[DEPTH]) / LOG_SPREAD / units[DEPTH]
    best = minimize(objective, 0 * units, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": N_STEPS})
    return TiltedPrior(tables, relevance, best.x * units)


class TiltedProcess:
    """The process given f, (2 pairs, outputs), at the coalitions z and then at -z."""

    def __init__(self, tables: SizeTables, relevance: Floats, z: Floats, f: Floats) -> None:
        masks, pairs = np.r_[z > 0, z < 0], np.unique(np.linspace(0, len(z) - 1, MOST_LEARNING_PAIRS).astype(np.intp))
        learning = np.r_[pairs, pairs + len(z)]
        is_varied = f[learning].any(axis=0)
        self.prior = prior = _fitted_prior(tables, relevance, Coalitions.of(masks[learning]), f[learning][:, is_varied])
        self.seen, kernel = Coalitions.of(masks), np.zeros((len(f), len(f)))
        for rows in blocks(len(f), len(f)):
            grid = Grid(tables, self.seen.some(rows), self.seen.some(slice(rows.start, None)))
            kernel[rows, rows.start :] = prior.parts(grid)[-1]
        cholesky = prior.factorise(kernel, self.seen)
        self.dual = cho_solve((cholesky, True), f, check_finite=False)
        inverse = lapack.dtrtri(cholesky, lower=True, overwrite_c=True)[0]
        self.leave_one_out_errors = self.dual / np.einsum("ij,ij->j", inverse, inverse)[:, None]

    def predict(self, z: Floats) -> Floats:
        """The mean of f at z and then at -z. All but the interactions are first collapsed to a few coefficients."""
        prior, seen, at = self.prior, self.seen, Coalitions.of(np.r_[z > 0, z < 0])
        a, r, tables = prior.a, prior.r, prior.tables
        # Negating either coalition negates the exponent, so one quarter of the products gives them all.
        tilted = self.dual * np.exp(seen.z @ prior.tilt - a[DEPTH])[:, None]
        (of_same, of_opposite), smooth = np.split(tilted, 2), np.empty((2, len(z), tilted.shape[1]))
        scaled = (seen.z[: len(of_same)] * (a[DEPTH] * r)).T.astype(np.float32)
        for rows in blocks(len(z), len(of_same)):
            plus = np.exp(z[rows].astype(np.float32) @ scaled, dtype=float)
            minus = 1 / plus
            smooth[:, rows] = plus @ of_same + minus @ of_opposite, minus @ of_same + plus @ of_opposite
        out = a[SMOOTH] * np.exp(at.z @ prior.tilt)[:, None] * smooth.reshape(len(at.z), -1)

        in_size = np.eye(tables.n + 1)[seen.sizes].T
        out += at.z @ (a[LINEAR] * r[:, None] * (seen.z.T @ self.dual)) + CONSTANT * self.dual.sum(axis=0)
        out += (a[CURVE] * tables.C @ (in_size @ self.dual))[at.sizes]
        for output, dual in enumerate(self.dual.T):
            by_size = (in_size * dual) @ seen.c
            slopes = a[SLOPES] * r * (tables.H @ by_size) + a[END_SLOPES] / tables.n * (tables.E @ by_size)
            out[:, output] += np.einsum("pi,pi->p", slopes[at.sizes], at.c)
        return out
