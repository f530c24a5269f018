"""The base of estimators that see one row's mean game as masks and payoffs, and know nothing of scenarios."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from shapband.core.estimand import PairTerms
from shapband.core.index import Index
from shapband.core.protocol import Block, BlockRun, Estimate, Estimator, Request, Round
from shapband.estimators.variance import FACTOR_ROWS, ErrorTerms
from shapband.support.arrays import Floats, Ints, Masks, pack


@dataclass(frozen=True)
class Task:
    """All that a run knows of its game."""

    n_players: int
    index: Index
    empty: Floats
    """(outputs,)."""
    full: Floats
    rng: np.random.Generator
    pairs: PairTerms | None = None
    """Only for an estimator that `gives_pairs`. Its estimate then has the pairs after the players."""


class RowRun(Protocol):
    """One row's progress, under the rules of `BlockRun`."""

    def ask(self, limit: int) -> Masks:
        """The next round, cut to `limit` coalitions. None at all, shape (0, players), ends the run."""

    def tell(self, payoffs: Floats) -> None:
        """Take the last request's payoffs, (coalitions, outputs)."""

    def estimate(self) -> Estimate:
        """What has been told so far, even if a request is still open."""


@runtime_checkable
class CheckingRun(Protocol):
    """One row's part in `Checking`."""

    def ask_check(self, limit: int, half_width: float) -> Masks:
        """The coalitions that the test needs, if any. Their payoffs come through `tell`."""

    def is_checked(self) -> bool: ...


@runtime_checkable
class BatchingRun(Protocol):
    def is_mid_round(self) -> bool:
        """Whether `ask` gave only some of the round, to bound memory, and will go on with it."""


@runtime_checkable
class FocusingRun(Protocol):
    def focus(self, doubtful: Masks) -> None:
        """Take the players that a ranking goal still has to place, before the next round."""


class CoalitionEstimator(Estimator):
    """Subclasses see at least two players: the loop settles a single one from the endpoints."""

    most_players: ClassVar[int | None] = None
    """For a method that holds a matrix of the players by the players."""

    @abstractmethod
    def least_coalitions(self, n_players: int) -> int:
        """The size of the first round, beyond the empty and full coalitions. At most 2^n - 2."""

    @abstractmethod
    def start(self, task: Task) -> RowRun: ...

    def least(self, block: Block) -> Ints:
        if self.most_players and block.n_players > self.most_players:
            raise ValueError(
                f"method={self.name!r} is limited to {self.most_players:,} players, since its memory grows with their "
                f"square, and there are {block.n_players:,} here. Use method='auto', or group them."
            )
        return np.full(len(block.seeds), self.least_coalitions(block.n_players) * len(block.scenarios.weights))

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return 2**17 * n_players * n_outputs

    def begin(self, block: Block) -> BlockRun:
        tasks = (
            Task(block.n_players, block.index, empty, full, np.random.default_rng(int(seed)), block.estimand.pairs)
            for empty, full, seed in zip(block.empty, block.full, block.seeds, strict=True)
        )
        return EachRow([self.start(task) for task in tasks], len(block.scenarios.weights))


@dataclass
class EachRow:
    """Runs of single rows, side by side, so that they share model calls."""

    runs: list[RowRun]
    cost: int
    """Evaluations for one coalition: one in each scenario."""

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        rows = np.flatnonzero(limits >= self.cost).tolist()
        for row in rows:
            if doubtful is not None and isinstance(run := self.runs[row], FocusingRun):
                run.focus(doubtful[row])
        left = limits // self.cost
        while rows:
            asked = {row: self.runs[row].ask(int(left[row])) for row in rows}
            yield from self._evaluate(asked)
            left[rows] -= [len(masks) for masks in asked.values()]
            rows = [row for row in rows if len(asked[row]) and left[row] and self._is_mid_round(row)]

    def _is_mid_round(self, row: int) -> bool:
        return isinstance(run := self.runs[row], BatchingRun) and run.is_mid_round()

    def check(self, rows: Ints, limits: Ints, half_widths: Floats) -> Round:
        runs = {row: run for row in rows.tolist() if isinstance(run := self.runs[row], CheckingRun)}
        widths = dict(zip(rows.tolist(), half_widths.tolist(), strict=True))
        return self._evaluate(
            {row: run.ask_check(int(limits[row]) // self.cost, widths[row]) for row, run in runs.items()}
        )

    def is_checked(self, rows: Ints) -> Masks:
        return np.array([not isinstance(run := self.runs[row], CheckingRun) or run.is_checked() for row in rows])

    def _evaluate(self, asked: dict[int, Masks]) -> Round:
        asked = {row: masks for row, masks in asked.items() if len(masks)}
        if asked:
            counts = [len(masks) for masks in asked.values()]
            payoffs = yield Request(np.repeat(list(asked), counts), None, pack(np.concatenate(list(asked.values()))))
            for row, part in zip(asked, np.split(payoffs, np.cumsum(counts)[:-1]), strict=True):
                self.runs[row].tell(part)

    def estimate(self, rows: Ints) -> Estimate:
        each = [self.runs[row].estimate() for row in rows]
        for k, one in enumerate(each):
            if len(one.factor) != FACTOR_ROWS:
                each[k] = replace(one, factor=ErrorTerms(one.values.shape).add(one.factor).factor)
        return Estimate.stack(each)
