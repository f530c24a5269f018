"""KernelSHAP on complementary pairs drawn without replacement, with a closed-form variance or a bootstrap.

A pair with s players on its smaller side gives one row of a regression:

    x = mask - s/n,    y = (v(S) - v(all but S) + total) / 2 - total s/n,    total = v(all) - v(empty)

Its weight is the Shapley kernel's total over its size, divided by the pairs drawn of that size. The values are
total/n + (X'WX)^+ X'Wy (Lundberg and Lee 2017). The design and the bootstraps follow Aanes (2026), arXiv:2601.08981.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapband.core.index import Index
from shapband.core.protocol import Estimate
from shapband.estimators.coalitions import CoalitionEstimator, Task
from shapband.estimators.strata import (
    LinearDesign,
    Strata,
    StratifiedRun,
    StratifiedSample,
    Units,
    masks_of,
    stratum_slices,
    with_complements,
)
from shapband.estimators.variance import ErrorTerms, exactly, with_floor
from shapband.support.arrays import Floats, Ints, Masks

FIRST_RESIDUALS = 30
"""A goal is first checked at this many residual degrees of freedom. With fewer, runs stop on a lucky variance."""
ROUNDING = 1e-5
"""Residuals under this share of the largest value are what a single-precision model leaves of a perfect fit."""
PAIRS_PER_PLAYER = 2
"""In `unbiased_design`: twice the fewest that determine the fit, which leaves residuals to correct it with."""
USUAL_REPLICATES = 200
"""They give a standard error to about 5%."""
BATCH_BYTES, IN_CACHE = 2**25, 2**16
"""The most memory for a batch of replicates, and the elements that one batched solve may hold."""
RIDGE = 1e-12
"""Lets a singular replicate be solved, and then recognised."""
TOLERANCE = 1e-2
"""Of conjugate gradients: well under the noise of the bootstrap itself."""


@dataclass(frozen=True)
class Kernel(CoalitionEstimator):
    """KernelSHAP: Shapley values by weighted least squares on complementary pairs, drawn without replacement.

    It makes no error on games of main effects and pairwise interactions. The least budget is 2n + 2 for n players.

    Parameters
    ----------
    variance : {"analytic", "symmetric", "doubled_half"}, default "analytic"
        A closed form, or one of two bootstraps for finite populations. It changes the error bar, never the values.
    replicates : int, optional
        How many times a bootstrap refits, by default 200. The closed form refits nothing, and refuses this.

    References
    ----------
    Lundberg and Lee (2017), A unified approach to interpreting model predictions.

    Aanes (2026), Approximate Shapley value estimation using sampling without replacement, arXiv:2601.08981.

    Examples
    --------
    >>> import shapband
    >>> method = shapband.Kernel(variance="symmetric", replicates=100)
    >>> result = shapband.estimate(lambda masks: masks[:, 0] & masks[:, 1], 16, method=method, budget=400)
    >>> result.values[:2].round(6).tolist()
    [0.5, 0.5]
    """

    name: ClassVar[str] = "kernel"
    most_players: ClassVar[int] = 10_000
    variance: str = "analytic"
    replicates: int | None = None

    def __post_init__(self) -> None:
        if self.variance not in ("analytic", *SCHEMES):
            raise ValueError(f"variance={self.variance!r} is unknown. Use 'analytic', 'symmetric' or 'doubled_half'.")
        if self.replicates is None:
            return
        if not isinstance(self.replicates, Integral) or self.replicates < 2:
            raise ValueError(f"replicates={self.replicates!r} gives no spread. Use a whole number from 2, such as 200.")
        if self.variance == "analytic":
            raise ValueError(
                f"replicates={self.replicates} needs a bootstrap, and variance='analytic' is a closed form. Use "
                "variance='symmetric' or 'doubled_half', or leave replicates out."
            )

    def least_coalitions(self, n_players: int) -> int:
        return 2 * first_pairs(n_players)

    def start(self, task: Task) -> "KernelRun":
        return KernelRun(task, self.variance, self.replicates or USUAL_REPLICATES)

    def design(self, index: Index, rng: np.random.Generator) -> LinearDesign:
        return unbiased_design(len(index.weights), rng)


def first_pairs(n_players: int) -> int:
    """One more than there are free coefficients, which also allows two pairs of every size."""
    return n_players if n_players > 2 else 1


class KernelRun(StratifiedRun):
    def __init__(self, task: Task, variance: str, replicates: int) -> None:
        super().__init__(task, paired=True)
        self.variance, self.replicates = variance, replicates
        self.seed = int(task.rng.integers(2**63))

    def next_round(self) -> Units:
        n = self.task.n_players
        if len(self.strata):
            return self.sample.take(self.round_size())
        while True:
            strata = Strata(n, self.task.rng, paired=True)
            self.sample: StratifiedSample = StratifiedSample(strata, kernel_shares(n), floor=2, wallenius=True)
            first = self.sample.take(first_pairs(n))
            # Later pairs only add to the rank, so every fit of this run will be determined.
            if determines_fit(masks_of(first, n)):
                return np.concatenate([first, self.sample.take(FIRST_RESIDUALS)])

    def estimate(self) -> Estimate:
        fit = KernelFit(self)
        if not self.unsampled.any():
            return exactly(fit.values)
        errors, unit_variance, dof, noise = fit.sandwich()
        estimate = errors.estimate(fit.values)
        dof = np.minimum(dof[:, None], estimate.dof)
        if self.variance in SCHEMES and (refits := self._bootstrap(fit)):
            estimate = refits.estimate(fit.values)
        # A perfect fit shows only that no interaction has been met yet: allow for one, as large as the largest effect.
        largest = np.maximum(np.abs(fit.values).max(axis=0), self.largest_step())
        perfect = noise <= (ROUNDING * largest) ** 2
        noise[perfect] = largest[perfect] ** 2 / len(self.strata)
        dof[:, perfect] = np.minimum(dof[:, perfect], 3)
        return with_floor(replace(estimate, dof=dof), unit_variance[:, None] * noise)

    def _bootstrap(self, fit: "KernelFit") -> ErrorTerms | None:
        """None if the design is so small that hardly any replicate determines the fit."""
        shifts = refit(fit, SCHEMES[self.variance], self.replicates, np.random.default_rng(self.seed))
        dropped = self.replicates - len(shifts)
        logging.getLogger("shapband").info("Dropped %d of %d replicates as rank-deficient.", dropped, self.replicates)
        if len(shifts) < max(2, self.replicates / 10):
            return None
        return ErrorTerms(fit.values.shape).add((shifts - shifts.mean(axis=0)) / np.sqrt(len(shifts) - 1))


def kernel_shares(n_players: int) -> Floats:
    """The Shapley kernel's total over each stratum of pairs."""
    sizes = np.arange(1, n_players // 2 + 1)
    return (n_players - 1) / (sizes * (n_players - sizes)) / np.where(2 * sizes == n_players, 2, 1)


def determines_fit(masks: Masks) -> bool:
    return bool(np.linalg.matrix_rank(masks.T.astype(float) @ masks + 1, hermitian=True) == masks.shape[1])


class Sandwich(NamedTuple):
    errors: ErrorTerms
    unit_variance: Floats
    """(players,): each value's variance if every residual had a variance of 1."""
    dof: Floats
    """(players,): how many pairs bear on each value."""
    noise: Floats
    """(outputs,): the residuals' variance."""


class KernelFit:
    """One row per pair. Rows are centred, so the coefficients sum to zero and efficiency needs no constraint."""

    def __init__(self, run: StratifiedRun) -> None:
        self.run, n = run, run.task.n_players
        self.weights = kernel_shares(n) / run.counts
        """By stratum: a pair's kernel weight over its chance of being drawn."""
        odd = (run.payoffs[:, 0] - run.payoffs[:, 1] + run.total) / 2
        self.targets = odd - (run.strata[:, None] + 1) / n * run.total
        self.gram, moments = np.full((n, n), 1 / n), np.zeros((n, len(run.total)))
        for at, h, rows in self.rows():
            roots = np.sqrt(self.weights[h, None])
            rows *= roots
            self.gram += rows.T @ rows
            moments += rows.T @ (self.targets[at] * roots)
        self.inverse = np.linalg.inv(self.gram)
        self.coefficients = self.inverse @ moments
        self.coefficients -= self.coefficients.mean(axis=0)
        self.values = run.total / n + self.coefficients

    def rows(self, width: int = 1) -> Iterator[tuple[Ints, Ints, Floats]]:
        for at, h, masks in self.run.parts(width):
            yield at, h, masks - (h[:, None] + 1) / masks.shape[1]

    @cached_property
    def residuals(self) -> Floats:
        residuals = self.targets.copy()
        for at, _, rows in self.rows():
            residuals[at] -= rows @ self.coefficients
        return residuals

    def sandwich(self) -> Sandwich:
        """The stratified sandwich variance, corrected for leverage h (MacKinnon and White 1985, HC2).

        A pair's term is sqrt(1 - m/N) (X'WX)^+ x w residual / sqrt(1 - h), centred within its stratum.
        """
        unsampled, n = self.run.unsampled, self.run.task.n_players
        errors, residual_dof = ErrorTerms(self.values.shape), 0.0
        unit_variance, fourth_powers = np.zeros((2, n))
        for at, h, rows in self.rows(self.values.shape[1]):
            influence = rows @ self.inverse
            influence *= self.weights[h, None]
            unexplained = 1 - np.einsum("ki,ki->k", influence, rows)
            influence *= np.sqrt(unsampled[h, None])
            # A residual is too small by its pair's leverage. At full leverage it says nothing.
            inflation = np.where(unexplained > 1e-9, 1 / np.sqrt(np.maximum(unexplained, 1e-9)), 0)
            terms = influence[..., None] * (self.residuals[at] * inflation[:, None])[:, None]
            for _, run in stratum_slices(h):
                if (m := run.stop - run.start) > 1:
                    terms[run] -= terms[run].mean(axis=0)
                    terms[run] *= np.sqrt(m / (m - 1))
            errors.add(terms)
            squares = np.square(influence, out=influence)
            unit_variance += squares.sum(axis=0)
            fourth_powers += np.einsum("ki,ki->i", squares, squares)
            residual_dof += unexplained.sum()
        dof = np.clip(unit_variance**2 / np.maximum(fourth_powers, 1e-300), 1, len(self.targets) - n + 1)
        return Sandwich(errors, unit_variance, dof, np.square(self.residuals).sum(axis=0) / residual_dof)


def unbiased_design(n_players: int, rng: np.random.Generator) -> LinearDesign:
    """A small regression without bias, for averaging over background rows.

    The usual fit is off by about a tenth of its standard deviation, so the mean of a thousand would be off by three.
    Averaged over relabellings, a linear rule is known by its total leverage in each size, and the Shapley value has the
    same leverage in every size. So fit by least squares, and make up each size's difference from the residuals, which
    keeps the rule exact on games of main effects and pairwise interactions.
    """
    n, sizes = n_players, np.arange(1, n_players // 2 + 1)
    due = np.where(2 * sizes == n, 1.0, 2.0)
    while True:
        masks = StratifiedSample(Strata(n, rng, paired=True), due).take_masks(PAIRS_PER_PLAYER * n)
        if not determines_fit(masks):
            continue
        size = masks.sum(axis=1)
        in_size, rows = (size[:, None] == sizes).astype(float), masks - size[:, None] / n
        weighted = rows / np.square(rows).sum(axis=1, keepdims=True)
        influence = weighted @ np.linalg.inv(rows.T @ weighted + 1 / n)
        residual = np.eye(len(rows)) - influence @ rows.T
        missing = due - np.einsum("ki,ki->k", influence, rows) @ in_size
        effect = in_size.T @ (residual * (rows @ weighted.T)) @ in_size
        amounts = np.linalg.pinv(effect, rtol=1e-9 if np.abs(effect).max() > 1e-9 else 1) @ missing
        if np.allclose(effect @ amounts, missing):
            break
    influence += residual @ (weighted * (in_size @ amounts)[:, None])
    on_payoffs = np.stack([influence, -influence], axis=1).reshape(-1, n) / 2
    return LinearDesign(with_complements(masks), on_payoffs, 1 / n + (1 / 2 - size / n) @ influence)


Scheme = Callable[[Ints, Ints, int, np.random.Generator], Ints]
"""From each stratum's m and N, the number of replicates and a generator: how many pairs appear 0, 1, 2 and 3 times,
(replicates, strata, 4). A pair's multiplicity has mean 1 and variance 1 - m/N, and a stratum's sum to m."""
Multiplicities = NDArray[np.int8]


def symmetric(m: Ints, population: Ints, replicates: int, rng: np.random.Generator) -> Ints:
    """As many pairs are doubled as are dropped. An odd m under the root of N cannot reach the variance that way."""
    doubled = np.minimum((m * (1 - m / population) / 2 + rng.random((replicates, len(m)))).astype(np.intp), m // 2)
    counts = np.stack([doubled, m - 2 * doubled, doubled, 0 * doubled], axis=-1)
    short = (m % 2 == 1) & (m * m < population)
    counts[:, short] = doubled_half(m[short], population[short], replicates, rng)
    return counts


def doubled_half(m: Ints, population: Ints, replicates: int, rng: np.random.Generator) -> Ints:
    """Antal and Tillé (2014): keep each pair with chance m/N, and double a random half of the others."""
    # Drawn stratum by stratum, since NumPy sets a binomial up anew whenever its parameters change.
    others = m - rng.binomial(m[:, None], (m / population)[:, None], (len(m), replicates)).T
    chance = rng.random(others.shape)
    tripled = (others & 1 == 1) & (others > 1) & (chance < 1 / 4)
    traded = (others == 1) & (chance < 1 / 2)  # the lone other and a kept pair get 0 and 2, either way round
    dropped, doubled = others // 2 + tripled + traded, others // 2 - tripled + traded
    return np.stack([dropped, m - dropped - doubled - tripled, doubled, tripled], axis=-1)


SCHEMES: dict[str, Scheme] = {"symmetric": symmetric, "doubled_half": doubled_half}


def multiplicities(
    scheme: Scheme, m: Ints, population: Ints, replicates: int, rng: np.random.Generator
) -> Multiplicities:
    """(replicates, pairs), in order of stratum.

    One sort shuffles every stratum: a key holds the stratum, then random bits, then the multiplicity.
    """
    shift = 32 - len(m).bit_length()
    labels = np.arange(len(m), dtype=np.uint32)[:, None] << shift | np.arange(4, dtype=np.uint32)
    keys = np.tile(labels.ravel(), replicates).repeat(scheme(m, population, replicates, rng).ravel())
    keys |= rng.integers(2**32, size=len(keys), dtype=np.uint32) & (1 << shift) - 4
    return (np.sort(keys.reshape(replicates, -1)) & 3).astype(np.int8)


def refit(fit: KernelFit, scheme: Scheme, replicates: int, rng: np.random.Generator) -> Floats:
    """How far each replicate of full rank moves the values: (replicates kept, players, outputs).

    The others are dropped, since a pseudo-inverse would leak main effects into the variance.
    """
    run, n = fit.run, fit.run.task.n_players
    # In these coordinates the sample's own normal matrix is the identity, and a replicate's is close to it.
    basis = _whitening(fit)
    direct = len(run.strata) < max(3 * n, 80)
    rows = np.empty((len(run.strata), n - 1), np.float64 if direct else np.float32)
    residuals, done = np.empty(fit.residuals.shape, rows.dtype), 0
    scale = np.maximum(np.abs(fit.residuals).max(axis=0), 1e-300)
    for at, h, part in fit.rows():
        roots, place = np.sqrt(fit.weights[h, None]), slice(done, done := done + len(at))
        rows[place], residuals[place] = part @ basis * roots, fit.residuals[at] * roots / scale

    shifts, batch = [], max(BATCH_BYTES // (4 * len(rows)), 1)
    for start in range(0, replicates, batch):
        times = multiplicities(scheme, run.counts, run.populations, min(batch, replicates - start), rng)
        shifts.append((_factorise if direct else _iterate)(rows, residuals, times))
    return basis @ np.concatenate(shifts) * scale


def _whitening(fit: KernelFit) -> Floats:
    """B of shape (n, n - 1), with columns that sum to zero, such that B' (X'WX) B is the identity."""
    n = len(fit.gram)
    contrasts = np.eye(n, n - 1) - 1 / n
    return contrasts @ np.linalg.inv(np.linalg.cholesky(contrasts.T @ fit.gram @ contrasts)).T


def _factorise(rows: Floats, residuals: Floats, times: Multiplicities) -> Floats:
    """Batched solves. A singular matrix gives itself away by blowing up a spare right-hand side."""
    m, size = rows.shape
    times = times[np.count_nonzero(times, axis=1) >= size]
    # Listing each pair as often as it appears makes the normal matrix a symmetric product, at half the cost.
    listed = np.tile(np.arange(m), len(times)).repeat(times.ravel()).reshape(-1, m)
    solved = np.empty((len(times), size, 1 + residuals.shape[1]))
    solved[..., 0], ridge = np.random.default_rng(0).normal(size=size), RIDGE * np.eye(size)
    step = max(IN_CACHE // rows.size, 1)
    for start in range(0, len(times), step):
        part = slice(start, start + step)
        picked = rows.take(listed[part], axis=0)
        solved[part, :, 1:] = rows.T @ (times[part, :, None] * residuals)
        solved[part] = np.linalg.solve(picked.swapaxes(1, 2) @ picked + ridge, solved[part])
    return solved[np.abs(solved[..., 0]).max(axis=1) < 1e-4 / RIDGE, :, 1:]


def _iterate(rows: Floats, residuals: Floats, times: Multiplicities) -> Floats:
    """Conjugate gradients on all replicates together, for designs so tall that a loss of rank is too rare to matter."""
    weights = times.astype(rows.dtype)
    shifts = np.zeros((residuals.shape[1], len(times), rows.shape[1]), rows.dtype)
    for shift, column in zip(shifts, residuals.T, strict=True):
        direction = remainder = (weights * column) @ rows
        norm = first = np.square(remainder).sum(axis=1, keepdims=True)
        for _ in range(rows.shape[1]):
            if (norm <= TOLERANCE**2 * first).all():
                break
            image = (direction @ rows.T * weights) @ rows
            step = norm / np.maximum((direction * image).sum(axis=1, keepdims=True), 1e-30)
            shift += step * direction
            remainder = remainder - step * image
            previous, norm = norm, np.square(remainder).sum(axis=1, keepdims=True)
            direction = remainder + norm / np.maximum(previous, 1e-30) * direction
    return shifts.transpose(1, 2, 0)
