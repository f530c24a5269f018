"""Which payoffs to observe next, for a Gaussian process: a greedy A-optimal design."""

import numpy as np
from scipy.linalg import blas

from shapband.support.arrays import Floats


def greedy_design(
    covariance: Floats, cross: Floats, count: int, random_every: int, least_variance: Floats
) -> tuple[list[int], float]:
    """The candidates chosen, and how far they reduce the values' summed variance.

    `covariance` is the candidates' own, and `cross` theirs with the values. Seeing y reduces the summed variance by
    |Cov(y, values)|^2 / Var(y). After each pick, both are conditioned on it by one step of a Cholesky factorisation.
    So fewer picks are a prefix of more.

    The candidates come in random order, and every `random_every`th pick is the first one left: a model that chose
    every coalition would never look where it is confidently wrong.
    """
    cross, variance = np.asfortranarray(cross, np.float32), covariance.diagonal().copy()
    cholesky = np.zeros((count, len(variance)), np.float32)
    picks, is_free, total = [], np.ones(len(variance), bool), 0.0
    for step in range(count):
        variance = np.maximum(variance, least_variance)
        reductions = np.einsum("ij,ij->i", cross, cross) / variance
        if not step:
            most_reduction = reductions.sum()
        # Rounding can imply a reduction beyond all that the candidates offered, or a correlation beyond 1. Either would
        # grow at every step.
        if len(impossible := np.flatnonzero(reductions > most_reduction)):
            cross[impossible], reductions[impossible] = 0, 0
        pick = int(np.where(is_free, reductions, -1).argmax() if (step + 1) % random_every else is_free.argmax())
        picks.append(pick)
        is_free[pick] = False
        total += reductions[pick]
        deviation = np.sqrt(variance)
        column = (covariance[pick] - cholesky[:step, pick] @ cholesky[:step]) / deviation[pick]
        cholesky[step] = np.clip(column, -deviation, deviation)
        cross = blas.sger(-1 / deviation[pick], cholesky[step], cross[pick].copy(), a=cross, overwrite_a=True)
        variance -= cholesky[step] ** 2
    return picks, total
