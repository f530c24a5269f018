"""What a job will cost, from a sample of its rows."""

import time
from dataclasses import dataclass, replace

import numpy as np

from shapband.adapters.tables import Table
from shapband.api.routes import Route, SampledRoute
from shapband.core.goals import Goal
from shapband.core.intervals import half_width
from shapband.core.options import Options
from shapband.core.outcome import Outcome
from shapband.loop.clock import Clock
from shapband.loop.driver import Progress
from shapband.loop.plan import default_cap

_GLIMPSE = 64
"""Evaluations per player in the first, cheap run."""


@dataclass(frozen=True, repr=False)
class Pilot:
    """What a job will cost, as `Explainer.pilot` found from a sample of its rows.

    Totals are for the whole job in one process. Ranges are 95% intervals over the choice of the sampled rows.

    Attributes
    ----------
    n_rows : int
        The rows in the job.
    n_sampled : int
        The rows that were tried.
    evaluations : float
        The rows that the model will be given.
    evaluations_range : tuple of float
        The range of `evaluations`.
    seconds : float
        The time that the job will take.
    seconds_range : tuple of float
        The range of `seconds`.
    share_missed : float
        The share of rows that will reach their cap before their goal.
    projected : bool
        Whether the sample was stopped early and its cost projected, which is rougher than the ranges say.

    Examples
    --------
    >>> import numpy as np
    >>> import shapband
    >>> X = np.random.default_rng(0).normal(size=(50, 3))
    >>> cost = shapband.Explainer(lambda rows: rows.prod(axis=1), X).pilot(X, sample=5)
    >>> cost.n_rows, cost.n_sampled, cost.share_missed
    (50, 5, 0.0)
    """

    n_rows: int
    n_sampled: int
    evaluations: float
    evaluations_range: tuple[float, float]
    seconds: float
    seconds_range: tuple[float, float]
    share_missed: float
    projected: bool

    def __repr__(self) -> str:
        (few, many), (short, long) = self.evaluations_range, self.seconds_range
        source, each = "projected from a short run on" if self.projected else "from", self.evaluations / self.n_rows
        lines = [
            f"{self.n_rows:,} rows, {source} {self.n_sampled:,} of them:",
            f"about {self.evaluations:,.0f} evaluations ({few:,.0f} to {many:,.0f}), {each:,.0f} a row",
            f"about {_duration(self.seconds)} ({_duration(short)} to {_duration(long)}) in one process",
        ]
        if self.share_missed:
            lines.append(f"about {self.share_missed:.0%} of rows will reach their cap before their goal")
        return "\n  ".join(lines)


def pilot(route: Route, rows: Table, n_rows: int, sample: int, seconds: float) -> Pilot:
    """A short run sets the pace. If the sample can then meet its goal within `seconds`, it is run in full."""
    options, n_players = route.problem.options, len(route.problem.players.names)
    chosen = np.sort(np.random.default_rng(options.rng).choice(len(rows), min(sample, len(rows)), replace=False))
    rows = rows.take(chosen)
    given: int | None = 1
    if isinstance(route, SampledRoute):
        given = options.given_cap(route.plan.estimator.name, n_players, len(route.games.scenarios.weights))
    discount = route.plan.estimator.discount if isinstance(route, SampledRoute) else 1
    cap = given or discount * default_cap(n_players, plain_game=False)
    short = replace(options, budget=None, budget_fraction=None, default_cap=min(_GLIMPSE * n_players, cap))
    if isinstance(route, SampledRoute) and route.calls_model:
        # The short run may sample what the job will enumerate. Compiling for that must not count in its pace.
        replace(route, plan=replace(route.plan, options=short)).warm_up()
    outcome, took = _run(route, rows, replace(short, rtol=options.goal.rtol if options.goal else 0.0))
    pace = took / outcome.n_evals.sum()
    cost = _projected(options.goal, outcome)
    projected = pace * np.minimum(cost, cap).sum() > seconds
    missed = cost > cap
    if not projected:
        outcome, took = _run(route, rows, options)
        cost, missed, pace = outcome.n_evals, outcome.stop_reason == "budget", took / outcome.n_evals.sum()
    cost = np.minimum(cost, cap)
    error = cost.std(ddof=1) * np.sqrt(max(1 / len(cost) - 1 / n_rows, 0)) if len(cost) > 1 else 0.0
    half = float(half_width(np.array([error]), np.array([len(cost) - 1.0]), 0.95)[0])
    total, low, high = (float(n_rows * max(cost.mean() + side * half, 0)) for side in (0, -1, 1))
    share = float(missed.mean()) if options.goal else 0.0
    return Pilot(n_rows, len(cost), total, (low, high), pace * total, (pace * low, pace * high), share, bool(projected))


def _run(route: Route, rows: Table, options: Options) -> tuple[Outcome, float]:
    if isinstance(route, SampledRoute):
        route = replace(route, plan=replace(route.plan, options=replace(options, deadline=None)))
    began = time.perf_counter()
    outcome = route.explain(rows, Clock(None), Progress(False, len(rows)))
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome, time.perf_counter() - began


def _projected(goal: Goal, outcome: Outcome) -> np.ndarray:
    """Errors fall as the square root of the evaluations. A ranking costs about what a precision of one tie does."""
    largest = np.abs(outcome.values).max(axis=(1, 2))
    width = half_width(outcome.standard_error, outcome.dof, goal.confidence).max(axis=(1, 2))
    of_pairs = half_width(outcome.pair_standard_error, outcome.pair_dof, goal.confidence)
    width = np.maximum(width, of_pairs.max(axis=(1, 2), initial=0))
    allowed = goal.resolution(largest[:, None]) if goal else 0.0
    with np.errstate(all="ignore"):
        more = np.nan_to_num((width / allowed) ** 2, nan=np.inf, posinf=np.inf)
    return outcome.n_evals * np.where(outcome.stop_reason == "budget", np.maximum(more, 1), 1)


def _duration(seconds: float) -> str:
    unit, length = next((u, n) for u, n in (("days", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * n)
    return f"{seconds / (length or 1):.3g} {unit}"
