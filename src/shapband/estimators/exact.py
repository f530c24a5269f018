"""Enumeration: value_i = sum over S without i of w[|S|] / C(n - 1, |S|) (v(S + i) - v(S)), for the index's weights w.

A pair's index is the same sum of its second differences, over S without either player, with n - 2 in place of n - 1.
In each scenario, only the live players, those that can change the payoff, are enumerated. Where some weights
are zero, only the sizes that the others need are: leave-one-out needs the n coalitions that lack one player.
"""

from collections.abc import Generator
from dataclasses import dataclass
from itertools import combinations, islice
from math import comb
from typing import ClassVar

import numpy as np

from shapband.core.estimand import Estimand, PairTerms
from shapband.core.index import Index, log_choose
from shapband.core.protocol import Block, BlockRun, Estimate, Estimator, Request, Round
from shapband.estimators.strata import needed_sizes
from shapband.support.arrays import Bits, Floats, Ints, Masks, count_bits, n_words, pack, unpack

MOST_PLAYERS = 26
"""One scenario's payoffs are held at once: half a gigabyte for each output at this size."""
MOST_EVALUATIONS = 2**34
"""Hours of work even for the quickest model."""
_STEP_BITS = 17
"""A request holds at most 2^17 coalitions, which bounds its memory."""
_MOST_MASK_CELLS = 2**22
"""The same bound for wide coalitions: their number times the players."""


@dataclass(frozen=True)
class Exact(Estimator):
    """Exact values of any index, from every coalition.

    It has no settings. On a table, each background row costs 2^d evaluations, for the d features in which it differs
    from the explained row. The limits are 26 such players, and 2^34 evaluations a row. Custom weights
    with zeros cost only the coalitions of the sizes that they need, for any number of players.

    Examples
    --------
    >>> import shapband
    >>> result = shapband.estimate(lambda masks: masks @ [2, 1, 1] >= 3, 3, method=shapband.Exact())
    >>> result.values.round(3).tolist()
    [0.667, 0.167, 0.167]
    """

    name: ClassVar[str] = "exact"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf", "weights")
    gives_pairs: ClassVar[bool] = True

    def least(self, block: Block) -> Ints:
        return enumeration_cost(block, MOST_EVALUATIONS)

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return 32 * (n_players * n_outputs + n_scenarios * n_words(n_players))

    def pair_footprint(self, estimand: Estimand, n_scenarios: int, n_outputs: int) -> int:
        return 64 * estimand.n_pairs * n_outputs

    def begin(self, block: Block) -> BlockRun:
        return Enumeration(block)


def enumeration_cost(block: Block, ceiling: int) -> Ints:
    """What enumeration costs each row; something over `ceiling` if it costs more than that, or cannot be done."""
    n_scenarios = len(block.scenarios.weights)
    cost = np.zeros(len(block.seeds))
    start = 0
    # In growing steps, since a few scenarios are enough to rule out most rows of a wide table.
    while start < n_scenarios and len(rows := np.flatnonzero(cost <= ceiling)):
        scenarios = np.arange(start, min(4 * start + 4, start + 2**12, n_scenarios))
        differs = block.differs(np.repeat(rows, len(scenarios)), np.tile(scenarios, len(rows)))
        live = count_bits(differs).reshape(len(rows), -1)
        counts, which = np.unique(live, return_inverse=True)
        cost[rows] += np.array([_cost(block.index, count) for count in counts.tolist()])[which].sum(axis=1)
        start += len(scenarios)
    return np.where(cost > ceiling, 2**62, cost).astype(np.intp)


def _few_sizes(index: Index, n_live: int) -> list[int] | None:
    """The sizes from 1 to n_live - 1 that custom weights need, or None if they need them all."""
    if index.name != "weights" or n_live < 2 or index.weights.all():
        return None
    is_needed = needed_sizes(index.among(n_live).weights)
    return None if is_needed.all() else (np.flatnonzero(is_needed) + 1).tolist()


def _cost(index: Index, n_live: int) -> float:
    """Of one scenario, without its empty and full coalitions."""
    if (sizes := _few_sizes(index, n_live)) is not None:
        return np.round(np.exp(np.minimum(log_choose(n_live)[sizes], 100))).sum()
    return np.inf if n_live > MOST_PLAYERS else 2.0 ** max(n_live, 1) - 2


class Enumeration:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.values = np.zeros((len(block.seeds), block.estimand.n_terms, block.full.shape[1]))
        self.done = np.zeros(len(block.seeds), bool)

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        """One round enumerates every row whose limit is positive: a part of an enumeration is worth nothing."""
        block, n_scenarios = self.block, len(self.block.scenarios.weights)
        chosen = np.flatnonzero((limits > 0) & ~self.done)
        rows, scenarios = np.repeat(chosen, n_scenarios), np.tile(np.arange(n_scenarios), len(chosen))
        differs = block.differs(rows, scenarios)
        counts = count_bits(differs)
        for count in map(int, np.unique(counts[counts > 0])):
            alike = np.flatnonzero(counts == count)
            sizes, index_weights = _few_sizes(block.index, count), block.index.among(count).weights
            step = max(1, 2**_STEP_BITS // max(int(_cost(block.index, count)) + 2, block.n_players))
            for part in np.split(alike, range(step, len(alike), step)):
                live = np.nonzero(unpack(differs[part], block.n_players))[1].reshape(len(part), count)
                if sizes is None:
                    payoffs = yield from self._payoffs(rows[part], scenarios[part], live)
                    values = _values(payoffs, index_weights)
                else:  # custom weights, which have no pairs
                    values = yield from self._by_size(rows[part], scenarios[part], live, index_weights, sizes)
                weights = block.scenarios.weights[scenarios[part], None, None]
                np.add.at(self.values, (rows[part, None], live), weights * values)
                if (pairs := block.estimand.pairs) and count > 1:
                    self._add_pairs(pairs, rows[part], live, payoffs, weights[:, 0])
        self.done[chosen] = True

    def _add_pairs(self, pairs: PairTerms, rows: Ints, live: Ints, payoffs: Floats, scenario_weights: Floats) -> None:
        """Add the indices of the pairs asked for, in each scenario where both players are live."""
        n, count = self.block.n_players, live.shape[1]
        weight = _by_coalition(pairs.index.weights(count))
        keys = pairs.members.min(axis=1) * n + pairs.members.max(axis=1)
        by_key = np.argsort(keys)
        for low, high in combinations(range(count), 2):
            key = live[:, low] * n + live[:, high]
            places = by_key[np.searchsorted(keys, key, sorter=by_key).clip(max=len(keys) - 1)]
            if (asked := keys[places] == key).any():
                found = scenario_weights * _mean_second_difference(payoffs, low, high, weight)
                np.add.at(self.values, (rows[asked], n + places[asked]), found[asked])

    def _payoffs(self, rows: Ints, scenarios: Ints, live: Ints) -> Generator[Request, Floats, Floats]:
        """(games, 2^live, outputs), where bit t of the middle index says whether player `live[:, t]` is present."""
        block, (n_games, count) = self.block, live.shape
        payoffs = np.empty((n_games, 2**count, block.full.shape[1]))
        payoffs[:, 0], payoffs[:, -1] = block.starts[rows, scenarios], block.full[rows]
        singles = pack(live[..., None] == np.arange(block.n_players))
        low, high = _unions(singles[:, :_STEP_BITS]), _unions(singles[:, _STEP_BITS:])
        for step in range(high.shape[1]):
            offset = step * low.shape[1]
            start, stop = max(offset, 1), min(offset + low.shape[1], 2**count - 1)
            if start < stop:
                coalitions = low[:, start - offset : stop - offset] | high[:, step, None]
                each = stop - start
                found = yield Request(rows.repeat(each), scenarios.repeat(each), coalitions.reshape(n_games * each, -1))
                payoffs[:, start:stop] = found.reshape(n_games, each, -1)
        return payoffs

    def _by_size(
        self, rows: Ints, scenarios: Ints, live: Ints, weights: Floats, sizes: list[int]
    ) -> Generator[Request, Floats, Floats]:
        """The values of the `live` players, (games, live, outputs), from the coalitions of the given sizes alone.

        A coalition of s players counts w[s-1] / C(n-1, s-1) for its members, and -w[s] / C(n-1, s) for the others.
        """
        block, (n_games, count) = self.block, live.shape
        # Payoffs are taken relative to the full coalition's, so that a large offset costs no precision.
        full = block.full[rows, None]
        values = (weights[0] * (full - block.starts[rows, scenarios][:, None])).repeat(count, axis=1)
        step = max(1, _MOST_MASK_CELLS // (n_games * block.n_players))
        for size in sizes:
            inside, outside = weights[size - 1] / comb(count - 1, size - 1), -weights[size] / comb(count - 1, size)
            smaller_sides = combinations(range(count), min(size, count - size))
            while chosen := list(islice(smaller_sides, step)):
                members = np.full((len(chosen), count), 2 * size > count)
                np.put_along_axis(members, np.array(chosen), 2 * size <= count, axis=1)
                masks = np.zeros((n_games, len(chosen), block.n_players), bool)
                masks.transpose(0, 2, 1)[np.arange(n_games)[:, None], live] = members.T
                coalitions = pack(masks.reshape(-1, block.n_players))
                payoffs = yield Request(rows.repeat(len(chosen)), scenarios.repeat(len(chosen)), coalitions)
                values += np.where(members, inside, outside).T @ (payoffs.reshape(n_games, len(chosen), -1) - full)
        return values

    def estimate(self, rows: Ints) -> Estimate:
        values = self.values[rows]
        zeros = np.zeros_like(values)
        return Estimate(values, zeros, zeros + np.inf, zeros[:, None], self.done[rows])


def _unions(singles: Bits) -> Bits:
    """Every subset of some single players, in binary order."""
    unions = np.zeros((len(singles), 1, singles.shape[2]), np.uint64)
    for t in range(singles.shape[1]):
        unions = np.concatenate([unions, unions | singles[:, t, None]], axis=1)
    return unions


def _by_coalition(weights: Floats) -> Floats:
    """Weights by size, shared among the coalitions of each size, in binary order."""
    n_others = len(weights) - 1
    return (weights * np.exp(-log_choose(n_others)))[np.bitwise_count(np.arange(2**n_others, dtype=np.uint32))]


def _values(payoffs: Floats, weights: Floats) -> Floats:
    """Gains are differenced before they are summed, so that a null player's value is exactly zero."""
    n_games, _, n_outputs = payoffs.shape
    weight, values = _by_coalition(weights), np.empty((n_games, len(weights), n_outputs))
    for t in range(len(weights)):
        split = payoffs.reshape(n_games, -1, 2, 2**t, n_outputs)
        gains = split[:, :, 1] - split[:, :, 0]
        values[:, t] = np.einsum("s,gso->go", weight, gains.reshape(n_games, -1, n_outputs))
    return values


def _mean_second_difference(payoffs: Floats, low: int, high: int, weight: Floats) -> Floats:
    """(games, outputs), for the players at the bits `low` and `high`."""
    n_games, _, n_outputs = payoffs.shape
    split = payoffs.reshape(n_games, -1, 2, 2 ** (high - low - 1), 2, 2**low, n_outputs)
    gains = split[:, :, 1] - split[:, :, 0]
    differences = gains[:, :, :, 1] - gains[:, :, :, 0]
    return np.einsum("s,gso->go", weight, differences.reshape(n_games, -1, n_outputs))
