"""Turns an estimator's requests into batches for the game, and keeps count of what they cost."""

import hashlib
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from shapband.adapters.outputs import Outputs
from shapband.core.protocol import Block, Computation, Game, Request
from shapband.loop.clock import Clock
from shapband.loop.noise import NoiseCheck
from shapband.loop.repeats import repeatable_sizes
from shapband.support.arrays import Bits, Floats, Ints, count_bits, pack

_MOST_KEY_WORDS = 32
"""Wider coalitions are cached under a digest. Otherwise the cache would be quadratic in the players."""


class Batch(NamedTuple):
    """One call of the game."""

    rows: Ints
    scenarios: Ints
    coalitions: Bits
    is_repeat: bool


Steps = Generator[Batch, Floats, Floats]


def check_finite(game: Game, batch: Batch, payoffs: Floats) -> None:
    if not np.isfinite(payoffs).all():
        at, output = np.argwhere(~np.isfinite(payoffs))[0]
        raise ValueError(
            f"The model returned {payoffs[at, output]} for {game.describe(batch[0][at], batch[1][at], batch[2][at])}. "
            "Values need a finite number for every mix of present and absent players. Make the model handle this "
            "one, or put players that only make sense together in one group."
        )


class Evaluator:
    def __init__(self, game: Game, clock: Clock, outputs: Outputs | None, keeps_first: bool) -> None:
        self.game, self.clock, self.outputs = game, clock, outputs
        self.spent = np.zeros(len(game.streams), np.intp)
        self.asked = np.zeros(len(game.streams), np.intp)
        """Like `spent`, without the endpoints and with what the cache served."""
        self.repeated = np.zeros(len(game.streams), np.intp)
        """The part of `spent` that went on asking the game anew."""
        self.noisy = False
        self.noise_check: NoiseCheck | None = None
        """Is shown what is paid for."""
        self.kept_sizes = repeatable_sizes(game.n_players) & keeps_first
        self.first_payoffs: list[tuple[Ints, Bits, Floats]] = []
        """Rows, coalitions and their mean payoffs over the scenarios, to be repeated if the game is noisy."""
        self.cache: dict[bytes, int] = {}
        self.cached_payoffs = np.empty((0, 0))
        self.width = None if outputs is None else len(outputs.labels)
        self.columns: Ints = np.zeros((0, 0), np.intp)
        """Which outputs are explained, for each row or for all at once. Empty until the rows are evaluated."""

    @property
    def endpoint_cost(self) -> int:
        return 1 + (len(self.game.scenarios.weights) if self.game.starts is None else 0)

    def open(self, outline: Block) -> Generator[Batch, Floats, Block]:
        """Pay for the full and empty coalitions, and fill their payoffs in."""
        game, n_rows = self.game, len(self.spent)
        each = self.endpoint_cost
        rows, place = np.divmod(np.arange(n_rows * each), each)
        ends = pack(np.repeat([[True], [False]], game.n_players, axis=1))
        found = yield from self._pay(rows, np.maximum(place - 1, 0), ends[np.minimum(place, 1)], False)
        found = found.reshape(n_rows, each, -1)
        full, starts = found[:, 0], found[:, 1:] if game.starts is None else game.starts[None]
        columns = self.outputs.columns(full) if self.outputs else np.arange(full.shape[1])[None]
        columns = columns[:1] if (columns == columns[0]).all() else columns
        full, starts = np.take_along_axis(full, columns, 1), np.take_along_axis(starts, columns[:, None], 2)
        # Not a matrix product, whose rounding would depend on the other rows of the block.
        empty = np.ascontiguousarray(starts.transpose(0, 2, 1) * game.scenarios.weights).sum(axis=2)
        low, high = starts.min(axis=1), starts.max(axis=1)
        empty = np.clip(empty, low, high)  # the weights' rounding must not make a constant model move
        self.columns, self.full, self.varied = columns, full, (low != full) | (high != full)
        starts = np.broadcast_to(starts, (n_rows, *starts.shape[1:]))
        empty = np.array(np.broadcast_to(empty, full.shape))
        return replace(outline, starts=starts, empty=empty, full=full, columns=columns)

    def answer(self, request: Request | Computation, remember: bool) -> Steps:
        if isinstance(request, Computation):
            varied = yield cast(Batch, request)
            self.varied[request.rows] |= varied > 0
            self.spent[request.rows] += request.evaluations
            self.asked[request.rows] += request.evaluations
            return varied
        rows, coalitions = np.ascontiguousarray(request.rows, np.intp), np.ascontiguousarray(request.coalitions)
        counts = np.bincount(rows, minlength=len(self.spent))
        if self.game.cached and not request.is_repeat:
            payoffs = yield from self._recall(coalitions, remember)
        elif request.scenarios is None:
            payoffs = yield from self._mean(rows, coalitions, request.is_repeat)
            counts *= len(self.game.scenarios.weights)
            if not request.is_repeat:
                self._keep_first(rows, coalitions, payoffs)
        else:
            # Draws from a noisy table must be independent, even where two of them happen to be the same.
            scenarios = np.ascontiguousarray(request.scenarios, np.intp)
            payoffs = yield from self._pay(rows, scenarios, coalitions, request.is_repeat or self.noisy)
        self.asked += counts
        self.repeated += counts * request.is_repeat
        return payoffs

    def check_width(self, payoffs: Floats) -> None:
        if self.width not in (None, payoffs.shape[1]):
            raise ValueError(
                f"The model returned {self.width} outputs in one call and {payoffs.shape[1]} in another. It must "
                "return the same number for every input."
            )

    def _mean(self, rows: Ints, coalitions: Bits, is_repeat: bool) -> Steps:
        weights = self.game.scenarios.weights
        step, means = max(1, self.game.batch_size // len(weights)), []
        for start in range(0, len(rows), step):
            part, scenario = np.divmod(np.arange(min(step, len(rows) - start) * len(weights)), len(weights))
            payoffs = yield from self._pay(rows[start + part], scenario, coalitions[start + part], is_repeat)
            payoffs = payoffs.reshape(-1, len(weights), payoffs.shape[1]).transpose(0, 2, 1)
            means.append(np.ascontiguousarray(payoffs * weights).sum(axis=2))
        return np.concatenate(means)

    def _recall(self, coalitions: Bits, remember: bool) -> Steps:
        """Evaluate only what has not been seen."""
        if not remember and not self.cache:
            return (yield from self._pay_first(coalitions))
        cache, known = self.cache, len(self.cache)
        keys = coalitions.view(f"V{coalitions.shape[1] * 8}").ravel().tolist()
        if coalitions.shape[1] > _MOST_KEY_WORDS:
            keys = [hashlib.sha256(key).digest() for key in keys]
        slots = np.fromiter((cache.setdefault(key, len(cache)) for key in keys), np.intp, len(keys))
        if len(cache) > len(self.cached_payoffs):
            self.cached_payoffs = np.resize(self.cached_payoffs, (2 * len(cache), self.full.shape[1]))
        if len(cache) > known:
            fresh = np.empty(len(cache) - known, np.intp)
            fresh[slots[slots >= known] - known] = np.flatnonzero(slots >= known)
            self.cached_payoffs[known : len(cache)] = yield from self._pay_first(coalitions[fresh])
        return self.cached_payoffs[slots]

    def _pay_first(self, coalitions: Bits) -> Steps:
        zeros = np.zeros(len(coalitions), np.intp)
        payoffs = yield from self._pay(zeros, zeros, coalitions, False)
        self._keep_first(zeros, coalitions, payoffs)
        return payoffs

    def _keep_first(self, rows: Ints, coalitions: Bits, payoffs: Floats) -> None:
        if self.kept_sizes.any():
            kept = self.kept_sizes[count_bits(coalitions)]
            self.first_payoffs.append((rows[kept], coalitions[kept], payoffs[kept]))

    def _pay(self, rows: Ints, scenarios: Ints, coalitions: Bits, is_repeat: bool) -> Steps:
        parts, start = [], 0
        while start < len(rows):
            part = slice(start, start + self.clock.batch(self.game.batch_size))
            batch = Batch(rows[part], scenarios[part], coalitions[part], is_repeat)
            payoffs = yield batch
            self.spent += np.bincount(batch.rows, minlength=len(self.spent))
            self.check_width(payoffs)
            self.width = payoffs.shape[1]
            payoffs = self._chosen(batch.rows, payoffs, self.columns) if self.columns.size else payoffs
            check_finite(self.game, batch, payoffs)
            parts.append(payoffs)
            start = part.stop
        payoffs = np.concatenate(parts) if parts else np.empty((0, self.full.shape[1]))
        if self.noise_check and parts and not is_repeat:
            self.noise_check.note(rows, scenarios, coalitions, payoffs)
        return payoffs

    def _chosen(self, rows: Ints, payoffs: Floats, columns: Ints) -> Floats:
        if len(columns) > 1:
            payoffs = np.take_along_axis(payoffs, columns[rows], 1)
        elif self.width != 1:
            payoffs = payoffs.take(columns[0], axis=1)
        if not self.varied.all():
            at, output = np.nonzero(payoffs != self.full[rows])
            self.varied[rows[at], output] = True
        return payoffs
