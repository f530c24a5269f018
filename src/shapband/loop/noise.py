"""Finds out whether a game pays differently for the same input, by repeating its most surprising evaluations."""

from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Block, Request, Round
from shapband.support.arrays import Bits, Floats, Ints, pack, unpack
from shapband.support.rounding import rounding_error

MOST_REPEATS = 8
"""In one check. A fair coin passes it once in 256 times."""
_REPEATS_IF_CONTINUOUS = 2
"""Noise in a continuous payoff shows at the first repeat."""
REPEATS_IF_CONSTANT = 64
"""Where no payoff has differed, none is surprising, and only many repeats can show an occasional failure."""
_MOST_FITTED = 256
"""Players. Up to this many, a surprise is what an additive fit leaves."""
_MOST_CANDIDATES, _LEAST_CANDIDATES = 4096, 32
"""Evaluations kept to choose from: for the whole block, and for each row."""


class Candidates(NamedTuple):
    """Evaluations that could be repeated. Every field starts with the axes (rows, candidates)."""

    scenarios: Ints
    coalitions: Bits
    payoffs: Floats


class NoiseCheck:
    """Keeps a sample of each row's evaluations, and repeats some on request.

    The repeats are chosen by their payoffs, so they serve the decision alone and never enter an estimate.
    """

    def __init__(self, block: Block, is_plain_game: bool) -> None:
        self.n_players, self.is_plain_game = block.n_players, is_plain_game
        n_rows, n_outputs = block.full.shape
        size = max(_MOST_CANDIDATES // n_rows, _LEAST_CANDIDATES)
        everyone = pack(np.ones(block.n_players, bool))
        self.sample = Candidates(
            np.zeros((n_rows, size), np.intp),
            np.tile(everyone, (n_rows, size, 1)),
            np.repeat(block.full[:, None], size, axis=1),
        )
        # The first three places stay with the full coalition and the empty one's lowest and highest payoffs.
        for place, pick in ((1, np.argmin), (2, np.argmax)):
            scenarios = pick(block.starts[..., -1], axis=1)
            self.sample.scenarios[:, place], self.sample.coalitions[:, place] = scenarios, 0
            self.sample.payoffs[:, place] = block.starts[np.arange(n_rows), scenarios]
        self.n_noted = np.zeros(n_rows, np.intp)
        self.n_repeated = np.zeros(n_rows, np.intp)
        self.gaps = np.zeros((0, n_outputs))
        """Second payoffs less first ones, from the check that found noise."""

    def note(self, rows: Ints, scenarios: Ints, coalitions: Bits, payoffs: Floats) -> None:
        """Add evenly spaced evaluations of a batch to the sample, in place of the oldest."""
        room = self.sample.scenarios.shape[1] - 3
        counts = np.bincount(rows, minlength=len(self.n_noted))
        picks = np.arange(0, len(rows), 1 + len(rows) // (room * np.count_nonzero(counts)))
        picks = picks[np.argsort(rows[picks], kind="stable")]
        owners = rows[picks]
        places = 3 + (self.n_noted[owners] + np.arange(len(picks)) - np.searchsorted(owners, owners)) % room
        for kept, new in zip(self.sample, (scenarios, coalitions, payoffs), strict=True):
            kept[owners, places] = new[picks]
        self.n_noted += np.bincount(owners, minlength=len(self.n_noted))

    def repeat(self, rows: Ints, counts: Ints) -> Round:
        """Ask for up to `counts` repeats for each of `rows`, and fill `gaps` if any differs by more than rounding."""
        size = min(3 + self.n_noted[rows].max(), self.sample.scenarios.shape[1])
        scenarios, coalitions, payoffs = Candidates._make(field[rows, :size] for field in self.sample)
        if self.is_plain_game and size > 16 and len(np.unique(payoffs[0, 2:], axis=0)) == size - 2:
            counts = np.minimum(counts, _REPEATS_IF_CONTINUOUS)
        at, turn = np.nonzero(np.arange(counts.max()) < counts[:, None])
        places = self._turns(coalitions, payoffs)[at, turn % MOST_REPEATS]
        again = yield Request(rows[at], scenarios[at, places], coalitions[at, places], is_repeat=True)
        self.n_repeated[rows] += counts
        gaps = again - payoffs[at, places]
        if (np.abs(gaps) > rounding_error(payoffs)[at]).any():
            self.gaps = gaps

    def _turns(self, coalitions: Bits, payoffs: Floats) -> Ints:
        """(rows, MOST_REPEATS): the candidates to repeat, in order.

        The most surprising one gets a second turn, since a rare outcome may well come up twice.
        """
        surprises = payoffs - np.partition(payoffs, middle := payoffs.shape[1] // 2, axis=1)[:, middle, None]
        if self.is_plain_game and 2 * self.n_players < payoffs.shape[1] and self.n_players <= _MOST_FITTED:
            design = np.c_[unpack(coalitions[0], self.n_players), np.ones(payoffs.shape[1])]
            surprises -= design @ np.linalg.lstsq(design, surprises[0])[0]
        spread = np.ptp(payoffs, axis=1, keepdims=True)
        size = (np.abs(surprises) / np.where(spread > 0, spread, 1)).max(axis=2)
        # Rounded, so that the last digits of a payoff do not decide what an archive is asked for.
        ranked = np.argsort((-1e4 * size).round().astype(np.int16), axis=1, kind="stable")
        first, second, third, fourth, fifth = (ranked[:, rank % ranked.shape[1]] for rank in range(5))
        full, empty = np.zeros_like(first), np.ones_like(first)
        return np.column_stack([first, full, second, empty, first, third, fourth, fifth])
