"""Sizes batches and rounds so that a call ends by its deadline. Without one it has no say."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shapband.support.arrays import Ints

_RESERVE = 0.05
"""The share of the time that is kept for putting the result together."""


class Clock:
    def __init__(self, deadline: float | None, pace: float | None = None) -> None:
        self.end = math.inf if deadline is None else time.perf_counter() + (1 - _RESERVE) * deadline
        self.pace = pace
        """Seconds per evaluation in the last model call."""
        self.last_round: tuple[int, float, float] | None = None
        self.quickest_round = math.inf
        self.block_began = time.perf_counter()

    @property
    def running(self) -> bool:
        return self.end < math.inf

    @property
    def left(self) -> float:
        return self.end - time.perf_counter()

    @property
    def has_slack(self) -> bool:
        """Whether there is time for arithmetic that may take half as long as the block has so far."""
        return self.left > (time.perf_counter() - self.block_began) / 2

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For loading and compiling code, which cannot be cut short and would otherwise leave no time for an answer."""
        began = time.perf_counter()
        yield
        self.end += time.perf_counter() - began

    def batch(self, most: int) -> int:
        """Half of what fits at the last call's pace, so that one slow call does not overshoot by much."""
        if not self.running:
            return most
        return min(most, 16 if self.pace is None else max(1, int(self.left / 2 / self.pace)))

    def note_call(self, evaluations: int, seconds: float) -> None:
        # A small call is mostly overhead, so the best pace seen counts, and fades if later calls are slower.
        self.pace = min(max(seconds, 1e-9) / evaluations, math.inf if self.pace is None else 1.5 * self.pace)

    def note_round(self, evaluations: int, seconds: float, checking: float = 0.0) -> None:
        """`checking` is the part of `seconds` that went on the estimate, and that a shorter round would take too."""
        self.last_round, self.quickest_round = (evaluations, seconds, checking), min(self.quickest_round, seconds)

    def start_block(self) -> None:
        self.last_round, self.quickest_round = None, math.inf
        self.block_began = time.perf_counter()

    def ration(self, limits: Ints, least: Ints) -> Ints:
        """Cut each row's limit to its share of the round that there is still time to finish."""
        if not self.running:
            return limits
        if self.last_round is None:  # be sure of a first estimate, however rough
            fits = self.left / 4 / (self.pace or math.inf) / len(limits)
            return np.minimum(limits, np.maximum(least, int(min(fits, 2**60))))
        evaluations, seconds, checking = self.last_round
        left, overhead = self.left, max(min(self.quickest_round, seconds) / 2, min(checking, 0.99 * seconds))
        fits = evaluations * (left / seconds if left >= seconds else max(left - overhead, 0) / (seconds - overhead))
        return np.minimum(limits, int(0.9 * fits / max(int(np.count_nonzero(limits)), 1)))
