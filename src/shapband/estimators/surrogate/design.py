"""Which pairs to evaluate: those that tell the fit most; and past the last fit, a random sample of its residuals."""

import numpy as np
from scipy.sparse import csr_array

from shapband.estimators.greedy import greedy_design
from shapband.estimators.strata import Strata, StratifiedSample, is_ranked, masks_of, next_strata, pairs_of
from shapband.estimators.surrogate.process import GamePosterior
from shapband.estimators.surrogate.sizes import signs, size_of
from shapband.estimators.variance import FACTOR_ROWS
from shapband.support.arrays import Floats, Ints, Masks, pack

CANDIDATES = 600, 1600
"""The fewest and the usual most in a round. Their covariance matrix is built whole, so these set its cost."""


def candidate_pairs(posterior: GamePosterior, wanted: int, rng: np.random.Generator) -> Floats:
    """Unseen pairs, in random order: by Neyman's shares of the sizes, plus more of the sizes lately chosen."""
    sizes, z = posterior.prior.sizes, posterior.z
    strata, count = unseen_strata(z, rng), max(int(np.clip(6 * wanted, *CANDIDATES)), 3 * wanted // 2)
    neyman = np.sqrt(sizes.scatter * posterior.prior.white)[1:]
    lately = np.bincount(size_of(z[len(z) // 2 :]), minlength=len(sizes.counts))[1:]
    shares = neyman / neyman.sum() + 0.5 * lately / max(lately.sum(), 1) + 1e-9
    shares[0] += sizes.n_players / count  # room for every single player
    n_unseen = strata.populations - strata.counts
    drawn = strata.draw(next_strata(shares, n_unseen, np.zeros_like(n_unseen), count))
    return signs(masks_of(rng.permutation(drawn), sizes.n_players))


def choose_pairs(posterior: GamePosterior, candidates: Floats, count: int, random_every: int) -> tuple[Floats, float]:
    """The pairs chosen, and how far they reduce the values' summed variance at a scale of 1."""
    prior = posterior.prior
    whitened = posterior.whiten(prior.kernel(candidates, posterior.z).T)
    covariance = prior.gram(candidates) - whitened.T @ whitened
    cross = prior.cross_covariance(candidates) - whitened.T @ posterior.whitened_cross_covariance
    picks, total = greedy_design(covariance, cross, count, random_every, prior.noise(candidates) / 2)
    return candidates[picks], total


class ResidualSample:
    """A stratified random sample of the pairs that a frozen fit has not seen.

    The values of the residuals y - f are the fit's error, and the sample estimates them without bias: this is the
    difference estimator of survey sampling. Only sums by size are kept, so memory does not grow.
    """

    def __init__(self, posterior: GamePosterior, rng: np.random.Generator) -> None:
        self.posterior, self.sizes = posterior, posterior.prior.sizes
        strata, self.sign_rng = unseen_strata(posterior.z, rng), rng.spawn(1)[0]
        self.populations = self.sizes.counts - np.r_[1, strata.counts]
        self.unseen_share = self.populations / self.sizes.counts
        # Neyman's shares for residuals that are alike in every size: the surrogate may not know where it errs.
        shares = np.sqrt(self.sizes.scatter + self.sizes.level**2)
        self.shares = shares / shares.sum() + 1e-12
        self.sample = StratifiedSample(strata, self.shares[1:])
        self.counts = np.zeros(len(self.populations))
        self.sums, self.squares = np.zeros((2, len(self.populations), *posterior.values.shape))
        """(sizes, players, outputs): of each residual times its pair's mass."""
        self.factor = np.zeros((FACTOR_ROWS, *posterior.values.shape))
        """The same terms, summed in groups with random signs, for the errors' correlations."""
        self.largest_residual = np.zeros(len(posterior.scale))

    def add(self, masks: Masks, y: Floats) -> None:
        residuals = y - self.posterior.predict(signs(masks))
        mass, size, pair = self.sizes.mass(masks), size_of(masks), np.arange(len(masks))
        signed = self.sign_rng.choice([-1, 1], len(masks)) * (self.unseen_share / self.shares)[size]
        shape = len(self.counts), len(masks)
        for output, residual in enumerate(residuals.T):
            self.sums[..., output] += csr_array((residual, (size, pair)), shape) @ mass
            self.squares[..., output] += csr_array((residual**2, (size, pair)), shape) @ mass**2
            groups = csr_array((residual * signed, (pair % FACTOR_ROWS, pair)), (FACTOR_ROWS, len(masks)))
            self.factor[..., output] += groups @ mass
        self.counts += np.bincount(size, minlength=len(self.counts))
        self.largest_residual = np.maximum(self.largest_residual, np.abs(residuals).max(axis=0))

    def correct(self, values: Floats, variance: Floats, factor: Floats) -> tuple[Floats, Floats, Floats]:
        """The fit's values plus w times the estimate of their error, where w = variance / (variance + the sample's).

        The variance is then (1 - w)^2 times the fit's plus w^2 times the sample's.
        """
        if not self.counts.any():
            return values, variance, factor
        expansion = self.unseen_share / self.counts.clip(1)
        # Residuals are near 0 on average, so they are not centred, and a size with one pair has a variance too.
        sample_variance = np.tensordot(expansion**2 * (1 - self.counts / self.populations.clip(1)), self.squares, 1)
        norms = np.linalg.norm(self.factor, axis=0)
        sample_factor = self.factor * np.sqrt(sample_variance) / np.where(norms > 0, norms, 1)
        # A small sample can miss rare residuals. Until it outnumbers the fitted pairs, it is worth no more than they.
        ratio = len(self.posterior.z) / self.counts.sum()
        unsampled = self.sizes.slope @ ((self.populations - self.counts) / self.sizes.counts)
        unsampled /= self.sizes.slope @ self.unseen_share
        sample_variance = np.maximum(sample_variance, variance * ratio * min(ratio, 1) * unsampled)
        total = (variance + sample_variance).sum(axis=0)
        w = np.divide(variance.sum(axis=0), total, out=np.ones_like(total), where=variance.any(axis=0))
        return (
            values + w * np.tensordot(expansion, self.sums, 1),
            (1 - w) ** 2 * variance + w**2 * sample_variance,
            np.r_[(1 - w) * factor, w * sample_factor],
        )


def first_places(masks: Masks) -> Ints:
    """For each mask, the position of the first that equals it."""
    firsts: dict[bytes, int] = {}
    return np.array([firsts.setdefault(key.tobytes(), k) for k, key in enumerate(pack(masks))], np.intp)


def unseen_among(seen: Floats, z: Floats) -> Floats:
    """The distinct pairs of z that are not among those seen, in their order."""
    return z[first_places(np.r_[seen, z] > 0)[len(seen) :] == len(seen) + np.arange(len(z))]


def unseen_strata(z: Floats, rng: np.random.Generator) -> Strata:
    n = z.shape[1]
    strata = Strata(n, rng, paired=True)
    sizes = size_of(z)
    for size in np.unique(sizes[1:]):
        members = np.nonzero(z[sizes == size] > 0)[1].reshape(-1, size)
        # Where there are no ranks, only the count matters.
        strata.exclude(pairs_of(members, n) if is_ranked(n, size) else np.full((len(members), 3), size))
    return strata
