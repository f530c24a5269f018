"""The values and pairs of simple games, from which fits are built.

Pairs are held as symmetric matrices here, whose diagonals mean nothing.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shapband.core.estimand import PairIndex
from shapband.core.index import Index
from shapband.support.arrays import Floats

N_NODES = 16
"""Gauss nodes for the integral over p. They are exact up to 31 players, and reach rounding for the waves used here."""
N_COSH_NODES = 5
"""Their error is 1e-9 for exponents whose sizes sum to 1, as is usual, and under 1e-4 at the most, which is 4."""


@lru_cache
def quadrature(index: str, pair_index: PairIndex) -> tuple[Floats, Floats]:
    """Nodes p, symmetric about 1/2, and their weights in a pair's index."""
    nodes, weights = PairIndex(index).quadrature(2 * N_NODES - 1)
    in_pairs = weights * pair_index.density(nodes)
    return nodes, in_pairs / in_pairs.sum()


def product_pairs(gains: np.ndarray, amplitudes: np.ndarray, nodes: Floats, weights: Floats) -> np.ndarray:
    """The pairs of the real part of sum_k amplitudes[k] prod_{j in S} (1 + gains[j, k]), for each of some games.

    If each player joins with the chance p, a product's mean is prod_j (1 + p d_j), with d the gains. Player j's mean
    gain is that times r_j = d_j / (1 + p d_j), and a pair's mean second difference is that times r_i r_j (Owen 1972).
    """
    real, shape = gains.real.dtype, (*gains.shape[:2], -1)
    factors = nodes.astype(real)[:, None] * gains[:, :, None]
    factors += 1
    means = factors.prod(axis=1) * amplitudes[:, None].astype(gains.dtype) * weights.astype(real)[:, None]
    ratios = gains[:, :, None] / factors
    # Re(a b) is the dot product of a and the conjugate of b, as pairs of real numbers.
    left, right = (np.ascontiguousarray(side).reshape(shape) for side in (ratios * means[:, None], ratios.conj()))
    return left.view(real) @ right.view(real).mT


def wave_pairs(angles: Floats, amplitudes: np.ndarray, index: str, pair_index: PairIndex) -> Floats:
    """The pairs of the games Re sum_k amplitudes[k] exp(i sum_{j in S} angles[k, j]). The first axis is of games."""
    return product_pairs(np.exp(1j * angles.mT) - 1, amplitudes, *quadrature(index, pair_index))


def cosine_pairs(angles: np.ndarray, amplitudes: np.ndarray, pair_index: PairIndex) -> np.ndarray:
    """The pairs of the games sum_k amplitudes[k] cos(sum_j z_j angles[j, k]), with z = +1 in S and -1 outside."""
    nodes, weights = _even_quadrature(pair_index, N_NODES)
    lower = np.argsort(nodes)[: (len(nodes) + 1) // 2]  # an even game has the same second differences at p and 1 - p
    gains, amplitudes = np.exp(2j * angles) - 1, amplitudes * np.exp(-1j * angles.sum(axis=1))
    return product_pairs(gains, amplitudes, nodes[lower], weights[lower] / weights[lower].sum())


def cosh_pairs(exponents: np.ndarray, amplitudes: np.ndarray, pair_index: PairIndex) -> np.ndarray:
    """The same with cosh, which is the even part of exp."""
    gains, amplitudes = np.exp(2 * exponents) - 1, amplitudes * np.exp(-exponents.sum(axis=1))
    return product_pairs(gains, amplitudes, *_even_quadrature(pair_index, N_COSH_NODES))


@lru_cache
def _even_quadrature(pair_index: PairIndex, n_nodes: int) -> tuple[Floats, Floats]:
    """Symmetric, so that it sees only a game's even part. There the Taylor index equals the Shapley index."""
    return (pair_index if pair_index.is_symmetric else PairIndex("shapley")).quadrature(2 * n_nodes - 1)


def size_terms(curves: Floats, index: Index, pair_index: PairIndex) -> Floats:
    """(curves, 2): every player's value and every pair's index in games that depend on the size alone.

    `curves` has the shape (players + 1, curves).
    """
    in_pairs = pair_index.weights(len(index.weights))
    return np.c_[index.weights @ np.diff(curves, axis=0), in_pairs @ np.diff(curves, 2, axis=0)]


def value_masses(index: Index) -> Floats:
    """(sizes, 2): like `PairIndex.masses`, for a coalition that lacks a player and for one that holds it."""
    n, size = len(index.weights), np.arange(len(index.weights) + 1)
    return n * np.c_[-np.r_[index.weights, 0] / (n - size).clip(1), np.r_[0, index.weights] / size.clip(1)]


class SizeDesign(NamedTuple):
    """How a draw picks its size in a game of some number of players, and what follows. Fields start with sizes."""

    chances: Floats
    spread: Floats
    """4 s (n - s) / n^2: the variance of a residual that vanishes at both ends, up to a factor."""
    value_credits: Floats
    """`value_masses` over the chances."""
    pair_credits: Floats
    even_curves: Floats
    odd_curves: Floats
    """(sizes, curves): functions of the size that vanish at both ends."""


@lru_cache(maxsize=512)
def size_design(index: str, pair_index: PairIndex, n_players: int) -> tuple[SizeDesign, Floats]:
    """Also the `size_terms` of the even and then the odd curves.

    The chances are Neyman's: the root of the residual's variance times a payoff's mean squared mass in one value and in
    one pair. They are the same for a size and its complement.
    """
    of_values, share = Index.of(index, n_players), np.arange(n_players + 1) / n_players
    spread, masses = 4 * share * (1 - share), value_masses(of_values)
    squares = (1 - share) * masses[:, 0] ** 2 + share * masses[:, 1] ** 2 + pair_index.mean_squares(n_players)
    chances = np.sqrt((squares + squares[::-1]) * spread)
    chances /= chances.sum()
    rates = np.divide(1, chances, out=np.zeros_like(chances), where=chances > 1e-200)[:, None]
    # The scales are the prior's standard deviations. The last curve of each kind is a jump at the ends.
    even = np.c_[spread, 0.3 * spread**2, 0.1 * spread**3, 0.1 * (spread > 0)]
    odd = (2 * share - 1)[:, None] * np.c_[spread, 0.1 * (spread > 0)]
    design = SizeDesign(chances, spread, masses * rates, pair_index.masses(n_players) * rates, even, odd)
    return design, size_terms(np.c_[even, odd], of_values, pair_index)
