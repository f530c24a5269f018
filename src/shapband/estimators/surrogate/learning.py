"""Fit the prior to the payoffs, by raising their marginal likelihood.

For a part P of the kernel matrix K, and dual coefficients alpha, the likelihood's derivative in the part's log variance
is (alpha' P alpha - trace(K^-1 P)) / 2 (Rasmussen and Williams 2006, equation 5.9). Call the two terms `explained` and
`expected`. MacKay's (1992) fixed point multiplies the variance by their ratio. One step costs one matrix inverse, and a
run needs few, since each round starts from the last one's fit.

Single interactions are added greedily, as in Tipping and Faul (2003), Fast marginal likelihood maximisation for sparse
Bayesian models. The constants were chosen on generated games.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.special import gammaln

from shapband.estimators.surrogate import process as parts
from shapband.estimators.surrogate.process import GamePosterior, blocks, parities
from shapband.estimators.surrogate.sizes import centred, size_of
from shapband.support.arrays import Floats, Ints, Masks, pack

AMPLITUDE_PRECISION, RELEVANCE_PRECISION, ORDER_PRECISION = 1 / 9, 0.45, 1.0
"""Of the normal hyperpriors on the logarithms."""
STEPS_BY_PAIRS = {200: 6, 400: 4, 1000: 3, 1700: 2}
"""Up to so many pairs, so many steps a round, and twice that in the first. Beyond, only interactions are added."""
MOST_MOVE, MOST_ORDER_MOVE = 3, 0.7
"""The largest step in a log variance, and in the log order."""
LEAST_ORDER, MOST_ORDER = 0.5, 30
"""At a lower order the smooth part would stand in for the linear one, and its rounding would pass for signal."""
END_SLOPE_SHARE = 0.3
"""A few small coalitions cannot tell slopes from noise, and a fit that assumed noise would never ask for more."""
MOST_SETS, LEAST_SCORE = 600, 4.0
"""The most single interactions, and the squared z-score under which one is dropped."""
MOST_TRUSTING_PLAYERS = 64
"""Among more, many known sets are there by chance, and counting them would let in ever more."""
N_SEARCHED, N_PARENTS, N_CHILDREN, N_CANDIDATES = 128, 120, 30, 600
"""The width of the search for interactions: see `_candidate_sets`."""


class GradientTerms(NamedTuple):
    """Each field has a first axis of two: `explained`, then `expected`."""

    amplitudes: Floats
    relevance: Floats
    """With the smooth part's normalising constant held fixed, so that both terms are positive."""
    order: Floats
    """The smooth part's terms, times the mean order of its interactions."""
    sparse: Floats


def learn(posterior: GamePosterior, is_first: bool) -> GamePosterior:
    """One round's steps. A first round has no earlier fit to start from, and too few pairs to single out a set."""
    if not posterior.scale.any():
        return posterior
    usual = next((steps for most, steps in STEPS_BY_PAIRS.items() if len(posterior.z) <= most), 0)
    n_steps = max(usual, 1) * 2 if is_first else usual
    for step in range(max(n_steps, 2)):
        if step in (0, max(n_steps // 2, 1)) and not is_first:
            posterior = _add_interactions(posterior)
        if n_steps:
            posterior = _update_variances(posterior)
    return posterior


def _update_variances(posterior: GamePosterior) -> GamePosterior:
    """One step of the fixed point, for every hyperparameter at once."""
    prior, terms = posterior.prior, gradient_terms(posterior)

    explained, expected = terms.relevance
    expected = expected * explained.sum() / expected.sum()  # relevance only shares out the amplitudes
    relevance = prior.relevance * np.exp(_log_step(explained, expected, np.log(prior.relevance), RELEVANCE_PRECISION))
    explained, expected = terms.amplitudes
    deviations = np.log(prior.amplitudes) - parts.LOG_AMPLITUDES
    amplitudes = prior.amplitudes * np.exp(_log_step(explained, expected, deviations, AMPLITUDE_PRECISION))

    # A Newton step in the log order, towards the mean order of what the smooth part explains.
    smooth = np.maximum(terms.amplitudes[:, parts.SMOOTH], 1e-9)
    curvature = np.sqrt(smooth.prod())
    explained_order, expected_order = terms.order / smooth
    shrinkage = 2 * ORDER_PRECISION * np.log(prior.order / parts.USUAL_ORDER)
    order_step = (curvature * (explained_order - expected_order) - shrinkage) / (curvature + 2 * ORDER_PRECISION)
    order_step = np.clip(order_step, max(-MOST_ORDER_MOVE, np.log(LEAST_ORDER / prior.order)), MOST_ORDER_MOVE)
    # This offsets what the new order alone would do to the part's expected term.
    prior_order = prior.theta @ ((1 - prior.theta) / (1 + prior.theta))
    amplitudes[parts.SMOOTH] *= np.exp(np.clip(order_step * (prior_order - expected_order), -MOST_MOVE, MOST_MOVE))

    explained, expected = np.maximum(terms.sparse, 1e-12)
    is_kept = explained > LEAST_SCORE * expected * (1 - expected)
    sparse_variances = prior.sparse_variances * np.clip(explained / expected, 0.05, 20)

    if prior.link:
        # The link was fitted to these same payoffs. With few pairs a player, it explains them all whatever they are.
        overfit = amplitudes[parts.LINK] * (2 * len(relevance) / len(posterior.z)) ** 3
        amplitudes[parts.SMOOTH] = max(amplitudes[parts.SMOOTH], overfit)
    amplitudes[parts.END_SLOPES] = max(amplitudes[parts.END_SLOPES], END_SLOPE_SHARE * amplitudes[parts.END_WHITE])
    prior = replace(
        prior,
        amplitudes=np.maximum(amplitudes / amplitudes.max(), 1e-12),
        relevance=relevance / relevance.sum(),
        order=min(prior.order * np.exp(order_step), MOST_ORDER),
        sparse_sets=prior.sparse_sets[is_kept],
        sparse_variances=sparse_variances[is_kept] / amplitudes.max(),
    )
    return GamePosterior(prior, posterior.z, posterior.y)


def _log_step(explained: Floats, expected: Floats, logs: Floats, precision: float) -> Floats:
    """The step in log variances. With no hyperprior drawing `logs` to their mean, it is log(explained / expected)."""
    explained, expected = np.maximum(explained, 1e-9), np.maximum(expected, 1e-9)
    ratio = np.log(explained / expected)
    curvature = np.divide(explained - expected, ratio, out=expected.copy(), where=np.abs(ratio) > 1e-6)
    gradient = explained - expected - 2 * precision * (logs - logs.mean())
    return np.clip(gradient / (curvature + 2 * precision), -MOST_MOVE, MOST_MOVE)


def gradient_terms(posterior: GamePosterior) -> GradientTerms:
    """For each part P: the sum of P times alpha alpha', and of P times K^-1, elementwise. No P is ever built whole."""
    prior, z = posterior.prior, posterior.z
    (count, n), size, theta = z.shape, size_of(z), prior.theta
    upper_precision = lapack.dpotri(posterior.cholesky, lower=True)[0].T
    # Outputs count by their size, as they do in a goal.
    scale = posterior.scale[posterior.scale > 0] / posterior.scale.max()
    alpha = posterior.dual_coefficients[:, posterior.scale > 0] * scale / np.linalg.norm(scale)

    # The parts that are not sums of features, in single precision, a few rows at a time. All are symmetric,
    # so the upper triangle counts twice.
    in_size = np.eye(len(prior.white))[size]
    z32, centred32, in_size32, alpha32, own_slope32 = (
        array.astype(np.float32) for array in (z, centred(z), in_size, alpha, prior.own_slope[:, size])
    )
    smooth, smooth_by_player, own_slopes = np.zeros(2), np.zeros((2, n)), np.zeros((2, n))
    shared_slopes = np.zeros((2, *prior.shared_slope.shape))
    for rows in blocks(count, count):
        columns = slice(rows.start, None)
        plus, minus = prior.smooth(z[rows], z32[columns])
        odd, even, overlaps = plus - minus, plus + minus, centred32[rows] @ centred32[columns].T
        own_slope = own_slope32[size[rows], columns]
        both = np.dot(alpha32[rows], alpha32[columns].T), upper_precision[rows, columns].astype(np.float32)
        height = len(odd)
        for term, weights in enumerate(both):
            weights[:, :height] *= np.tri(height, dtype=np.float32).T - np.eye(height, dtype=np.float32) / 2
            smooth[term] += 2 * np.einsum("ij,ij->i", weights, odd).sum(dtype=float)
            smooth_by_player[term] += 2 * (weights * even @ z32[columns] * z[rows]).sum(axis=0)
            by_player = weights * own_slope @ centred32[columns] * centred32[rows]
            own_slopes[term] += 2 * by_player.sum(axis=0) * prior.relevance
            shared_slopes[term] += 2 * in_size32[rows].T @ (weights * overlaps @ in_size32[columns])
    smooth_by_player = theta * (smooth_by_player - theta * smooth[:, None]) / (1 + theta)

    # For a feature f, P is its variance times f f'. The curves' features are the indicators of the sizes.
    features, n_features = np.c_[prior.features(z), in_size], len(prior.feature_variances)
    projected, whitened = features.T @ alpha, posterior.whiten(features)
    by_feature = np.array([(projected**2).sum(axis=1), np.einsum("ij,ij->j", whitened, whitened)])
    by_feature = by_feature[:, :n_features] * prior.feature_variances
    linear, sparse, link = np.split(by_feature, [n, n + len(prior.sparse_sets)], axis=1)
    curves = np.array([part @ part.T for part in (projected[n_features:], whitened.T[n_features:])])
    diagonal = np.array([(alpha**2).sum(axis=1), upper_precision.diagonal()])

    amplitudes = np.zeros((2, len(prior.amplitudes)))
    amplitudes[:, parts.CURVES] = np.einsum("sab,kab->sk", curves, prior.shapes.curves)
    amplitudes[:, parts.SHARED_SLOPES] = np.einsum("sab,kab->sk", shared_slopes, prior.shapes.shared_slopes) / n
    amplitudes[:, parts.WHITES] = diagonal @ prior.shapes.whites[:, size].T
    amplitudes *= prior.amplitudes
    amplitudes[:, parts.LINEAR] = linear.sum(axis=1)
    amplitudes[:, parts.SMOOTH] = smooth
    amplitudes[:, parts.OWN_SLOPES] = own_slopes.sum(axis=1)
    amplitudes[:, parts.LINK] = link.sum(axis=1)
    amplitudes[:, parts.LINK_WHITE] = diagonal @ prior.link_noise(z)
    relevance = smooth_by_player + (own_slopes + linear + (link[:, :n] if prior.link else 0))
    return GradientTerms(amplitudes, relevance, smooth_by_player.sum(axis=1), sparse)


def _add_interactions(posterior: GamePosterior) -> GamePosterior:
    """Add sets one by one, while the best one's squared z-score is over its threshold.

    For a set's parity f, Tipping and Faul's quality is q = f' alpha and their sparsity is s = f' K^-1 f. The squared
    z-score is q^2 / (s noise), and the best variance (q^2 / s - noise) / s.
    """
    prior, z = posterior.prior, posterior.z
    # The largest outputs take turns.
    outputs = np.flatnonzero(posterior.scale >= posterior.scale.max() / 3)
    alpha = posterior.dual_coefficients[:, outputs[len(z) % len(outputs)]]
    known = prior.sparse_sets[np.argsort(-prior.sparse_variances)]
    candidates = _candidate_sets(z, alpha, prior.relevance, prior.search_roots, known)
    features = parities(z, candidates)
    whitened = posterior.whiten(features)
    gram, quality = whitened.T @ whitened, alpha @ features
    threshold = _threshold(np.log(prior.relevance) @ candidates.T, candidates.sum(axis=1), known)
    least_sparsity, noise = 1e-6 * np.abs(np.diag(gram)), 1.0
    chosen, variances = [], []
    for _ in range(min(min(MOST_SETS, len(z) // 3) - len(prior.sparse_sets), len(candidates))):
        sparsity = np.maximum(np.diag(gram), least_sparsity)
        excess = quality**2 / (sparsity * noise) - threshold
        best = int(excess.argmax())
        if excess[best] < 0:
            break
        chosen.append(best)
        variances.append((quality[best] ** 2 / sparsity[best] - noise) / sparsity[best])
        # The Sherman-Morrison update for K + variance f f'.
        precision = 1 / variances[-1] + sparsity[best]
        regression = gram[best] / precision
        noise = max(noise - quality[best] ** 2 / precision / len(z), 0.05)
        quality = quality - regression * quality[best]
        gram -= np.outer(gram[best], regression)
        threshold[best] = np.inf
    return posterior.with_sets(candidates[chosen], np.array(variances)) if chosen else posterior


def _threshold(log_relevance: Floats, orders: Ints, known: Masks) -> Floats:
    """The squared z-score that a set needs. It grows as the set's prior odds fall.

    Those are its chance among draws of players by relevance, times the number of `known` sets.
    """
    n_known = len(known) if known.shape[1] <= MOST_TRUSTING_PLAYERS else 0
    log_odds = log_relevance + gammaln(np.arange(orders.max(initial=0) + 1) + 1)[orders] + np.log1p(n_known)
    return np.where(orders > 1, np.maximum(2.5 - 1.5 * log_odds, LEAST_SCORE), np.inf)


def _candidate_sets(z: Floats, alpha: Floats, relevance: Floats, roots: Masks, known: Masks) -> Masks:
    """New sets whose parities correlate with what is still unexplained, best first.

    The parents are the first N_PARENTS `known` sets, which come strongest first, and a third as many `roots`. A child
    is its parent with two of the N_SEARCHED leading players added or removed. Each parent offers its best N_CHILDREN.
    """
    n = len(relevance)
    leaders, log_relevance = np.argsort(-relevance)[:N_SEARCHED], np.log(relevance)
    parents = np.r_[roots[: N_PARENTS // 3], known[:N_PARENTS]]
    signs = z[:, leaders].astype(np.float32)
    weighted = (parities(z, parents).T * alpha).astype(np.float32)
    i, j = np.triu_indices(len(leaders), 1)
    first, second = leaders[i], leaders[j]
    toggled = np.where(parents, -log_relevance, log_relevance)
    squares = np.array([(signs.T * weights @ signs)[i, j] for weights in weighted], float) ** 2
    orders = parents.sum(axis=1)[:, None] + 2 - 2 * parents[:, first] - 2 * parents[:, second]
    # Most sets explain nothing, so their mean square turns the rest into squared z-scores.
    scores = squares / (squares.mean(axis=1, keepdims=True) + 1e-300)
    scores -= _threshold(toggled[:, first] + toggled[:, second] + (parents @ log_relevance)[:, None], orders, known)
    best = np.argpartition(-scores, min(N_CHILDREN, len(i) - 1), axis=1)[:, :N_CHILDREN]
    parent, pair = np.repeat(np.arange(len(parents)), best.shape[1]), best.ravel()
    children = parents[parent] ^ (np.arange(n) == first[pair, None]) ^ (np.arange(n) == second[pair, None])
    children = children[np.argsort(-scores[parent, pair])]
    sets = np.r_[known, children[children.sum(axis=1) > 1]]
    firsts = np.sort(np.unique(pack(sets), axis=0, return_index=True)[1])
    return sets[firsts[len(known) :][: min(N_CANDIDATES, len(z))]]
