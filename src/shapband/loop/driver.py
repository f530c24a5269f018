"""Calls the game on the loop's behalf and shows progress, until the loop ends, time runs out or the user interrupts."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from shapband.core.outcome import Outcome
from shapband.core.protocol import Computation, Game
from shapband.loop.block import BlockLoop
from shapband.loop.clock import Clock
from shapband.loop.evaluator import Batch
from shapband.loop.plan import Plan
from shapband.support.arrays import Floats

_PATIENCE = 2.0


class Progress:
    def __init__(self, shown: bool | None, n_rows: int) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.shown = watched if shown is None else shown
        self.due = time.perf_counter() + (_PATIENCE if shown is None else 0)
        self.n_rows, self.rows_done = n_rows, 0
        self.bar: Any = None

    def __bool__(self) -> bool:
        return self.shown and time.perf_counter() >= self.due

    def show(self, rows: float) -> None:
        """`rows` counts the parts of rows done since the last `advance`."""
        done = min(self.rows_done + rows, self.n_rows)
        if self.bar is None:
            from tqdm.auto import tqdm

            layout = "shapband {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
            self.bar = tqdm(total=self.n_rows, initial=done, bar_format=layout, smoothing=0)
        self.bar.update(max(done - self.bar.n, 0))

    def advance(self, rows: int) -> None:
        self.rows_done += rows
        if self:
            self.show(0)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()


def drive(loop: BlockLoop, progress: Progress) -> Outcome:
    _keep_freed_memory()
    steps, reason, game = loop.steps(), "deadline", loop.game
    call_again = getattr(game, "call_again", game.call)
    try:
        with _DeferredInterrupt() as interrupt:
            batch = next(steps)
            while loop.clock.left > 0:
                began = time.perf_counter()
                if isinstance(batch, Computation):
                    payoffs = batch.run()
                else:
                    call = call_again if batch.is_repeat else game.call
                    payoffs = call(batch.rows, batch.scenarios, batch.coalitions)
                    loop.clock.note_call(len(payoffs), time.perf_counter() - began)
                if progress:
                    progress.show(loop.rows_done)
                with interrupt.deferred():
                    batch = steps.send(payoffs)
    except StopIteration:
        pass
    except KeyboardInterrupt:
        reason = "interrupted"
    return loop.snapshot(reason)


def drive_together(
    loops: list[BlockLoop], call: Callable[[dict[int, Batch]], list[Floats]], progress: Progress
) -> list[Outcome]:
    """Step several runs with one deadline side by side. `call` answers the batches of those that are still going."""
    steps, reason = [loop.steps() for loop in loops], "deadline"
    try:
        with _DeferredInterrupt() as interrupt:
            batches = dict(enumerate(map(next, steps)))
            while batches and loops[0].clock.left > 0:
                began = time.perf_counter()
                found, seconds = call(batches), time.perf_counter() - began
                if progress:
                    progress.show(sum(loop.rows_done for loop in loops))
                with interrupt.deferred():
                    for at, payoffs in zip(list(batches), found, strict=True):
                        loops[at].clock.note_call(len(payoffs), seconds)
                        try:
                            batches[at] = steps[at].send(payoffs)
                        except StopIteration:
                            del batches[at]
    except KeyboardInterrupt:
        reason = "interrupted"
    return [loop.snapshot(reason) for loop in loops]


@cache
def _keep_freed_memory() -> None:
    """Free one large block, untouched, once in a process.

    Until a process has freed such a block, glibc hands freed memory straight back to the system. Every batch would then
    pay again for the pages of the model's temporaries, which doubles the time of a cheap model. Any NumPy program that
    frees a large array has the same effect.
    """
    np.empty(30 * 2**20, np.uint8)


class _DeferredInterrupt:
    """Lets Ctrl-C wait until the estimator's state is whole, so that what is known can be returned.

    Python has no other way to hold a KeyboardInterrupt back than a handler. It is set for one block, and only in place
    of Python's own. It interrupts the model at once, and so does a second Ctrl-C anywhere.
    """

    def __enter__(self) -> "_DeferredInterrupt":
        self.is_deferring = self.is_pending = False
        in_main = threading.current_thread() is threading.main_thread()
        self.is_set = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self.is_set:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_set:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, *_: object) -> None:
        if self.is_pending or not self.is_deferring:
            raise KeyboardInterrupt
        self.is_pending = True

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.is_deferring = True
        try:
            yield
        finally:
            self.is_deferring = False
            if self.is_pending:
                raise KeyboardInterrupt


def warm_up(game: Game, plan: Plan, noise: np.random.Generator, evaluations: int) -> None:
    """A short run on made-up payoffs, which loads compiled code and fills the estimator's memo without a model call.

    `game` has one output, and made-up `starts`.
    """
    first = np.zeros(1, np.intp)
    game.describe(0, 0, game.differs(first, first)[0])  # builds a hybrid row
    unbounded = replace(plan.options, budget=None, budget_fraction=None, deadline=None, rtol=1e-9, noisy=False)
    plan = replace(plan, options=replace(unbounded, default_cap=evaluations))
    with suppress(ValueError, StopIteration):  # an enumeration past the limits is refused when a row needs it
        steps = BlockLoop(game, plan, Clock(None)).steps()
        batch, asked = next(steps), 0
        while (asked := asked + len(batch[0])) < 2**15:
            batch = steps.send(noise.random((len(batch[0]), 1)))
