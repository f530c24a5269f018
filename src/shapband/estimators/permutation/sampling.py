"""Draws of scenarios, and walks along random orderings.

A draw's random numbers follow from its row's seed and its own number, so they depend on no other row or round.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Block, Request
from shapband.estimators.strata import request_length
from shapband.support.arrays import SPLITMIX_STEP, Bits, Floats, Ints, Masks, count_bits, scramble, unpack

MIN_DRAWS = 4
"""That a budget must cover. Fewer leave too few degrees of freedom for an interval."""
MAX_ROUND_EVALUATIONS = 2**14
"""Of one row's walks in one round. It bounds the memory."""
GROWTH = 0.4
"""A round adds this share to a row's evaluations. Less would stop nearer the goal, with more model calls."""
TILT = 1 / 3
"""The share of the proposal that follows the scenarios' totals. The rest keeps importance ratios under 1.5."""
_CHANCE_BITS = 40
"""Cumulative weights are integers of this size, so that adding an offset for each row rounds nothing."""


def uniform(keys: Bits, counters: Ints | int) -> Floats:
    """The numbers at `counters` in the uniform random streams that start at `keys`."""
    bits = scramble(keys + np.atleast_1d(counters).astype(np.uint64) * SPLITMIX_STEP)
    return (bits >> np.uint64(11)) / 2.0**53


def affordable(costs: Ints, rows: Ints, limits: Ints) -> Masks | slice:
    """Selects the first items of each of the sorted `rows`, as far as its limit goes."""
    totals = np.bincount(rows, costs, len(limits))
    if (totals <= limits).all():
        return slice(None)
    return costs.cumsum() - (totals.cumsum() - totals)[rows] <= limits[rows]


class Draws(NamedTuple):
    """One entry for each draw, sorted by row and number."""

    rows: Ints
    numbers: Ints  # how many draws the row had before
    keys: Bits  # the start of the draw's random stream
    scenarios: Ints
    ratios: Floats  # importance ratios w_b / q_b
    active: Masks  # (draws, players)
    active_bits: Bits  # the same, packed
    n_active: Ints

    def select(self, kept: Masks | Ints | slice) -> "Draws":
        return Draws._make(np.asarray(field)[kept] for field in self)


class ImportanceSampler:
    """Draws scenarios independently, from a defensive mixture (Hesterberg 1995):

        q_b = w_b (1 - TILT + TILT |T_b| / sum_c w_c |T_c|).

    The few background rows with an unusual prediction carry much of the variance, and would otherwise go unseen.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        weights = block.scenarios.weights
        sizes = np.abs(block.full[:, None] - block.starts).sum(axis=2)
        mean_size = (sizes * weights).sum(axis=1, keepdims=True)
        self.tilts = 1 - TILT + TILT * np.divide(sizes, mean_size, out=np.ones_like(sizes), where=mean_size > 0)
        """(rows, scenarios): q_b / w_b."""
        offsets = np.arange(len(sizes))[:, None] << _CHANCE_BITS
        self.cumulative = (_cumulative(self.tilts * weights) + offsets).ravel()
        """All rows' cumulative proposals in one rising sequence, so that one search serves them all."""

    def draw(self, done: Ints, counts: Ints) -> Draws:
        """The next `counts[row]` draws of each row, which has had `done[row]`."""
        rows, numbers, keys, quantiles = _streams(self.block, done, counts)
        places = np.searchsorted(self.cumulative, quantiles + (rows << _CHANCE_BITS), "right")
        scenarios = places - rows * self.tilts.shape[1]
        return _draws(self.block, rows, numbers, keys, scenarios, 1 / self.tilts.take(places))


def draw_by_weight(block: Block, done: Ints, counts: Ints) -> Draws:
    """Draws with q_b = w_b, for the pilot. They need no payoffs, so their cost is known before a run."""
    memo = block.scenarios.memo
    if "cumulative weights" not in memo:
        memo["cumulative weights"] = _cumulative(block.scenarios.weights)
    rows, numbers, keys, quantiles = _streams(block, done, counts)
    scenarios = np.searchsorted(memo["cumulative weights"], quantiles, "right")
    return _draws(block, rows, numbers, keys, scenarios, np.ones(len(rows)))


def least_cost(block: Block, n_directions: int) -> Ints:
    """The evaluations that each row's first `MIN_DRAWS` walks take."""
    done = np.zeros(len(block.seeds), np.intp)
    n_active = draw_by_weight(block, done, done + MIN_DRAWS).n_active
    return n_directions * np.maximum(n_active - 1, 1).reshape(-1, MIN_DRAWS).sum(axis=1)


def _cumulative(chances: Floats) -> Ints:
    sums = np.cumsum(chances, axis=-1)
    return (sums / sums[..., -1:] * 2**_CHANCE_BITS).astype(np.intp)


def _streams(block: Block, done: Ints, counts: Ints) -> tuple[Ints, Ints, Bits, Ints]:
    """Each new draw's row, number and key, and the uniform integer that picks its scenario."""
    rows = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(rows)) + (done + counts - counts.cumsum())[rows]
    keys = scramble(block.seeds[rows] + (numbers + 1).astype(np.uint64) * SPLITMIX_STEP)
    return rows, numbers, keys, (keys >> np.uint64(64 - _CHANCE_BITS)).astype(np.intp)


def _draws(block: Block, rows: Ints, numbers: Ints, keys: Bits, scenarios: Ints, ratios: Floats) -> Draws:
    bits = np.ascontiguousarray(block.differs(rows, scenarios))
    n_active = count_bits(bits)
    return Draws(rows, numbers, keys, scenarios, ratios, unpack(bits, block.n_players), bits, n_active)


class Walks:
    """As many of the draws as their rows can pay for, each walked along a random ordering of its active players.

    With P the players before j, v_b(P + j) - v_b(P) is unbiased for phi_bj (Castro, Gomez and Tejada 2009). With two
    directions it is averaged with the same in the reversed ordering (Mitchell et al. 2022). Only the coalitions just
    before and after a draw's `targets`, (draws, players), are evaluated.
    """

    def __init__(self, block: Block, draws: Draws, targets: Masks, n_directions: int, limits: Ints) -> None:
        orderings = _orderings(draws, n_directions)
        padded_targets = np.column_stack([targets, np.zeros(len(targets), bool)])
        measured = np.take_along_axis(padded_targets[:, None], orderings, axis=2)
        needed = (measured[..., 1:] | measured[..., :-1]) & (orderings[..., 1:] < block.n_players)
        # A row that asks for nothing is finished, so no draw is free.
        needed[..., 0] |= ~needed.any(axis=2)
        self.block = block
        self.kept = affordable(needed.sum(axis=(1, 2)), draws.rows, limits)
        self.draws = draws.select(self.kept)
        self.orderings = orderings[self.kept]
        self.measured = measured[self.kept]
        """(draws, directions, steps): whether the step's player is a target."""
        self.needed = needed[self.kept]
        """(draws, directions, steps - 1): whether the coalition after the step is evaluated."""

    def contributions(self, tolerance: Floats | None) -> Generator[Request, Floats, Floats]:
        """(draws, outputs, players), zero but for the targets.

        A walk ends where its payoff is within `tolerance`, (rows, outputs), of the last (Ghorbani and Zou 2019).
        """
        block, draws, orderings, measured = self.block, self.draws, self.orderings, self.measured.copy()
        n_draws, n_directions, n_steps = orderings.shape
        full = block.full[draws.rows, None]
        payoffs = np.repeat(full, n_directions * (n_steps + 1), axis=1).reshape(n_draws, n_directions, n_steps + 1, -1)
        payoffs[:, :, 0] = block.starts[draws.rows, draws.scenarios][:, None]

        # A few steps at a time: all of a wide game's coalitions would take memory quadratic in its players.
        width = max(request_length(block.n_players) // (n_draws * n_directions), 1) if tolerance is None else 1
        going, coalitions = np.ones((n_draws, n_directions), bool), np.zeros((1, 1, 1, 1), np.uint64)
        for first in range(0, n_steps - 1, width):
            coalitions = self._prefixes(slice(first, first + width), coalitions[:, :, -1])
            due = going[..., None] & self.needed[..., first : first + width]
            if due.any():
                draw, direction, step = np.nonzero(due)
                request = Request(draws.rows[draw], draws.scenarios[draw], coalitions[draw, direction, step])
                payoffs[draw, direction, first + step + 1] = yield request
            if tolerance is not None:
                is_far = (np.abs(payoffs[:, :, first + 1] - full) > tolerance[draws.rows, None]).any(axis=2)
                going &= ~due[..., 0] | is_far
                measured[..., first + 1] &= going
        gains = np.where(measured[..., None], np.diff(payoffs, axis=2), 0) / n_directions
        contributions = np.zeros((n_draws, block.n_players + 1, full.shape[2]))
        for side in range(n_directions):
            contributions[np.arange(n_draws)[:, None], orderings[:, side]] += gains[:, side]
        return np.ascontiguousarray(contributions[:, :-1].mT)

    def _prefixes(self, steps: slice, before: Bits) -> Bits:
        """(draws, directions, steps, words): the coalition after each of these steps, given the one `before`."""
        orderings, n_words = self.orderings[..., steps], self.draws.active_bits.shape[1]
        joining = np.zeros((*orderings.shape, n_words), np.uint64)
        bits = (orderings < self.block.n_players).astype(np.uint64) << (orderings & 63).astype(np.uint64)
        np.put_along_axis(joining, np.minimum(orderings >> 6, n_words - 1)[..., None], bits[..., None], axis=3)
        joining[:, :, 0] += before
        return np.cumsum(joining, axis=2, out=joining)


def _orderings(draws: Draws, n_directions: int) -> Ints:
    """(draws, directions, steps): the active players at random, then reversed. `n_players` pads the short ones."""
    steps = np.arange(max(draws.n_active.max(), 2))
    is_player = steps < draws.n_active[:, None]
    players = np.full(is_player.shape, draws.active.shape[1])
    players[is_player] = np.nonzero(draws.active)[1]
    shuffle = np.where(is_player, uniform(draws.keys[:, None], players + 1), 1).argsort(axis=1)
    forwards = np.take_along_axis(players, shuffle, axis=1)
    backwards = np.take_along_axis(forwards, np.where(is_player, draws.n_active[:, None] - 1 - steps, steps), axis=1)
    return np.stack([forwards, backwards][:n_directions], axis=1)
