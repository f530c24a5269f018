"""The entry points for a model on a table."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapband.adapters.background import weighted_table
from shapband.adapters.identity import Identity
from shapband.adapters.offset import RowsWithOffset, unpack_offset
from shapband.adapters.tables import Table
from shapband.api.by_row import differs_by_row, explain_by_row
from shapband.api.keywords import with_shared_keywords
from shapband.api.pilot import Pilot, pilot
from shapband.api.problem import Arguments, Problem, TableOptions, check, predict_rows, prepare, spread, with_model
from shapband.api.results import warn_if_short
from shapband.api.routes import Route, choose_route, with_fallback
from shapband.core.options import Options
from shapband.core.outcome import Outcome
from shapband.core.protocol import Estimator
from shapband.exact import NotUnderstood
from shapband.loop.clock import Clock
from shapband.loop.driver import Progress
from shapband.result import Result
from shapband.support.checks import check_count, check_number
from shapband.support.rounding import same_but_for_rounding

_FEW_ROWS = 64
"""So few rows cost little more than an empty call of most models."""
_CHEAP_ROWS, _CHEAP_SECONDS = 4096, 0.002
"""A background within both is checked whole before every call of an Explainer."""


@with_shared_keywords
def explain(
    model: Any,
    X: Any,
    background: Any = None,
    *,
    output: Any = None,
    target: Any = None,
    scale: str | None = None,
    groups: Mapping[Any, Any] | ArrayLike | None = None,
    fixed: Any = None,
    imputation: str | None = None,
    id: Any = None,
    offset: Any = None,
    names: Sequence[Any] | None = None,
    method: str | Estimator = "auto",
    index: str | ArrayLike = "shapley",
    interactions: bool | str | Iterable[tuple[Any, Any]] = False,
    pair_index: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    top_k: int | None = None,
    direction: str = "absolute",
    tie_tol: float = 0.05,
    budget: int | None = None,
    budget_fraction: float | None = None,
    deadline: float | None = None,
    confidence: float = 0.95,
    noisy: bool | None = None,
    rng: int | np.random.Generator | None = 0,
    batch_size: int | None = None,
    workers: Any = 1,
    archive: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Result:
    """Find how far each feature moved each row's prediction from the background's mean prediction.

    The values are exact where the model's structure or a small number of features allows. Otherwise they are sampled,
    and each has an interval. Goals and budgets apply to each row, and an evaluation is one row given to the model.

    Parameters
    ----------
    X : array, sparse matrix or data frame
        The rows to explain: an array or tensor of any rank, a sparse matrix, a pandas or Polars frame, or an Arrow
        table, or a booster's own container such as a DMatrix. A vector or a pandas Series is one row. A tuple or
        dict of arrays holds a model's several inputs; its other entries are passed to the model as they are.
    background : array, sparse matrix, data frame, Background, number, "blur" or callable, optional
        The rows that predictions are compared with, such as the training data. All of them are used, and a
        `Background` gives them weights. A number stands for one row that is filled with it. "blur" compares each
        image with a blurred copy of itself, and a function makes each row's own background from that row. A tree
        model needs none: it is then compared with the training data that its trees recorded.
    target : array_like, optional
        For each row, the label or position of the one output to explain. It takes the place of `output`.
    groups : mapping, array_like of int, list or callable, optional
        Columns that move together and count as one player: a mapping from a name to its columns, or an array shaped
        like one row that numbers each cell's group. To give each row its own, pass a list of such arrays, or a
        function from a row to one.

    Returns
    -------
    Result
        Its `values` have the shape (rows, players), with a last axis if there are several outputs.

    Warns
    -----
    GoalMissed
        If any row reached a cap before its goal.

    See Also
    --------
    Explainer : The same, prepared once for many calls.
    summarize : Choose a few weighted rows that stand for a large background.

    Examples
    --------
    >>> import numpy as np
    >>> import shapband
    >>> def model(rows):
    ...     return rows[:, 0] * rows[:, 1] + rows[:, 2]
    >>> result = shapband.explain(model, np.array([[2.0, 3.0, 1.0]]), np.zeros((1, 3)))
    >>> result.values.round(6).tolist()
    [[3.0, 3.0, 1.0]]
    """
    options, table_options = Options.of(locals()), TableOptions.of(locals())
    if differs_by_row(X, background, groups, target):
        return explain_by_row(model, X, background, target, table_options, options, _solve)
    if offset is None and unpack_offset(X)[1] is not None:
        table_options = replace(table_options, offset=0.0)  # which the rows' own then replace
    clock = Clock(options.deadline)
    arguments = check(model, background, table_options, options)
    rows, labels = arguments.read(X)
    route, outcome = _solve(arguments, rows, clock)
    warn_if_short(outcome, options)
    return route.result(outcome, rows, labels)


def _solve(arguments: Arguments, rows: Table, clock: Clock) -> tuple[Route, Outcome]:
    route = prepare_route(arguments, rows, clock, warm=clock.running, is_single_call=True)
    return with_fallback(route, partial(run, rows=rows, clock=clock))


def prepare_route(
    arguments: Arguments, rows: Table | None, clock: Clock, warm: bool, is_single_call: bool = False
) -> Route:
    """Reading the model and loading compiled code cannot be cut short, so they do not count against a deadline."""
    problem = prepare(arguments, rows, clock)
    with clock.paused():
        route = choose_route(problem, is_single_call)
        if warm:
            route.warm_up()
    return route


def run(route: Route, rows: Table, clock: Clock) -> Outcome:
    """`route.explain`, with a progress bar, here or on the workers."""
    options = route.problem.options
    with Progress(options.progress, len(rows)) as progress:
        if options.workers == 1:
            return route.explain(rows, clock, progress)
        from shapband.api import workers

        return workers.explain(route, rows, clock, progress)


@with_shared_keywords
class Explainer:
    """`explain`, prepared once for any number of calls.

    The pass over the background and all compilation are paid for here. The model receives the background's container,
    and its order of columns unless the model names its own. Each call checks that the model still predicts as it did,
    and prepares anew if it does not. An explainer can be pickled if its model can.

    Parameters
    ----------

    See Also
    --------
    explain : One call, with nothing kept.

    Examples
    --------
    >>> import numpy as np
    >>> import shapband
    >>> explainer = shapband.Explainer(lambda rows: rows[:, 0] * rows[:, 1], np.zeros((1, 2)))
    >>> explainer(np.array([[2.0, 3.0], [1.0, -4.0]])).values.round(6).tolist()
    [[3.0, 3.0], [-2.0, -2.0]]
    """

    _route: Route | None

    def __init__(
        self,
        model: Any,
        background: Any = None,
        *,
        output: Any = None,
        scale: str | None = None,
        groups: Mapping[Any, Any] | ArrayLike | None = None,
        fixed: Any = None,
        imputation: str | None = None,
        id: Any = None,
        offset: Any = None,
        names: Sequence[Any] | None = None,
        method: str | Estimator = "auto",
        index: str | ArrayLike = "shapley",
        interactions: bool | str | Iterable[tuple[Any, Any]] = False,
        pair_index: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        top_k: int | None = None,
        direction: str = "absolute",
        tie_tol: float = 0.05,
        budget: int | None = None,
        budget_fraction: float | None = None,
        deadline: float | None = None,
        confidence: float = 0.95,
        noisy: bool | None = None,
        rng: int | np.random.Generator | None = 0,
        batch_size: int | None = None,
        workers: Any = 1,
        archive: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> None:
        options, table_options = Options.of(locals()), TableOptions.of(locals())
        arguments = check(model, background, table_options, options)
        self._given_background = arguments.background
        if arguments.background and (arguments.input_names or offset is not None):
            # All the columns are kept, since a later fit may use others.
            given = weighted_table(background)[0]
            if given.n_columns > arguments.background.n_columns or offset is not None:
                self._given_background = given.take(np.arange(len(given)))
        self._prepare(arguments, warm=True)

    def __call__(self, X: Any, *, offset: Any = None) -> Result:
        """Explain some rows.

        Parameters
        ----------
        X : array, sparse matrix or data frame
            The rows, in any container that `explain` takes.
        offset : array_like, optional
            These rows' offsets, in place of the explainer's. One that was made with no `offset` prepares anew for
            such a call, so give it ``offset=0``.

        Returns
        -------
        Result
            What `explain` gives for these rows.

        Examples
        --------
        >>> import numpy as np
        >>> import shapband
        >>> explainer = shapband.Explainer(lambda rows: rows @ [1.0, 2.0], np.zeros((1, 2)))
        >>> explainer([5.0, 1.0]).values.round(6).tolist()
        [[5.0, 2.0]]
        """
        X = X if offset is None else RowsWithOffset(X, offset)
        if self._arguments.table_options.offset is None and unpack_offset(X)[1] is not None:
            other, old = copy.copy(self), self._arguments
            other._arguments = replace(old, table_options=replace(old.table_options, offset=0.0))
            other._renew(Clock(None))
            return other(X)
        clock = self._start_clock()
        is_new = self._follow_model(clock, thorough=False)
        route, rows, labels = self._read(X, clock)
        outcome = None if is_new else _run_if_current(route, rows, clock)
        if outcome is None:
            if not is_new:
                self._renew(clock)
                clock = self._start_clock()
                route, rows, labels = self._read(X, clock)
            route, outcome = with_fallback(route, partial(run, rows=rows, clock=clock))
            self._route = route
        warn_if_short(outcome, route.problem.options)
        return route.result(outcome, rows, labels)

    def pilot(self, X: Any, *, n_rows: int | None = None, sample: int = 64, seconds: float = 10.0) -> Pilot:
        """Find what explaining X will cost, from a sample of its rows. A deadline is ignored.

        Parameters
        ----------
        X : array, sparse matrix or data frame
            The rows of the job, or a random part of them.
        n_rows : int, optional
            The rows in the whole job, if X is only a part of it.
        sample : int, default 64
            How many rows to try.
        seconds : float, default 10
            About how long to spend. If the sample needs longer, its cost is projected from a short run.

        Returns
        -------
        Pilot
            The evaluations and seconds to expect, with ranges.

        Examples
        --------
        >>> import numpy as np
        >>> import shapband
        >>> X = np.random.default_rng(0).normal(size=(200, 12))
        >>> explainer = shapband.Explainer(lambda rows: np.tanh(rows.sum(axis=1)), X, budget=500)
        >>> cost = explainer.pilot(X, n_rows=1_000_000, sample=8)
        >>> cost.n_sampled, 400e6 < cost.evaluations <= 500e6
        (8, True)
        """
        check_number("seconds", seconds, "a positive number", 0, np.inf)
        self._follow_model(Clock(None), thorough=True)
        route, rows, _ = self._read(X, Clock(None))
        n_rows, sample = len(rows) if n_rows is None else check_count("n_rows", n_rows), check_count("sample", sample)
        return with_fallback(route, partial(pilot, rows=rows, n_rows=n_rows, sample=sample, seconds=seconds))[1]

    def transform(self, frame: Any) -> Any:
        """Explain the rows of a Dask or Spark frame, lazily.

        It explains the model as it is now, whenever the frame is computed.

        Parameters
        ----------
        frame : dask.dataframe.DataFrame or pyspark.sql.DataFrame
            The rows. Columns are matched by name.

        Returns
        -------
        dask.dataframe.DataFrame or pyspark.sql.DataFrame
            A frame of the same kind, with the columns of `Result.to_frame`: a line for each row, player and output.
            With `interactions`, each row's pairs follow its players, and name their two in the further columns
            `first_feature` and `second_feature`.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> import pandas as pd
        >>> import shapband
        >>> X = pd.DataFrame({"a": [0.0, 2.0], "b": [0.0, 3.0]})
        >>> explainer = shapband.Explainer(lambda rows: rows["a"] + 2 * rows["b"], X[:1])
        >>> lines = explainer.transform(dd.from_pandas(X[1:], npartitions=1))
        >>> lines.compute()["value"].round(6).tolist()
        [2.0, 6.0]
        """
        from shapband.api.workers import RouteOnPartitions
        from shapband.parallel import frames

        self._follow_model(Clock(None), thorough=True)
        route = self._route or self._read(frames.first_row(frame), Clock(None))[0]
        return frames.transform(frame, RouteOnPartitions(route))

    def _prepare(self, arguments: Arguments, warm: bool) -> None:
        """With no background there is no route yet: only the first rows will say what the model takes."""
        identity, route = Identity(arguments.model), None
        if arguments.background:
            route = prepare_route(arguments, None, Clock(None), warm)
            if arguments.options.workers != 1:
                from shapband.api import workers

                workers.start(route)
        self._arguments, self._identity, self._route = arguments, identity, route

    def _renew(self, clock: Clock) -> None:
        """Like the first preparation, this does not count against a deadline."""
        old = self._arguments
        with clock.paused():
            arguments = with_model(
                old.model, self._given_background, old.weights, old.imputation, old.table_options, old.options
            )
            self._prepare(arguments, warm=clock.running)

    def _start_clock(self) -> Clock:
        return Clock(self._arguments.options.deadline, self._route.problem.pace if self._route else None)

    def _follow_model(self, clock: Clock, thorough: bool) -> bool:
        """Prepare anew if the model has changed, and say whether that happened.

        `thorough` is for work that `_run_if_current` will not check further.
        """
        route, options = self._route, self._arguments.options
        if self._identity.changed or (thorough and not self._arguments.background):
            self._renew(clock)
            return True
        if not route or not route.problem.background:
            return False
        # An exact route checks itself in the one model call that it makes, but on workers it sees only their copy.
        if route.is_exact and options.workers == 1 and not thorough:
            return False
        problem = route.problem
        if options.noisy and not route.is_exact:
            with clock.paused():
                self._route = replace(route, problem=problem.with_new_starts())
            return True
        if is_changed := _starts_changed(problem, len(problem.starts) if thorough else _checks_before(problem, clock)):
            self._renew(clock)
        return is_changed

    def _read(self, X: Any, clock: Clock) -> tuple[Route, Table, np.ndarray]:
        route = self._route
        rows, labels = (route.problem if route else self._arguments).read(X)
        if not route:
            route = self._route = prepare_route(self._arguments, rows, clock, warm=False)
        return route, rows, labels


# Whether the model has changed since it was prepared
#
# A sampled route keeps one thing that depends on the model, its predictions for the background. A few of them are
# checked before each call. More are checked after it, when it is known how many the call's own cost leaves room for.


def _run_if_current(route: Route, rows: Table, clock: Clock) -> Outcome | None:
    """`run`, or None if it turns out that the model has changed."""
    if route.problem.options.workers != 1:
        from shapband.api import workers

        with clock.paused():
            if workers.copy_is_outdated(route, rows):
                return None
    try:
        outcome = run(route, rows, clock)
    except NotUnderstood:
        return None
    n_checks = 0 if route.is_exact else _checks_after(route.problem, outcome, clock)
    return None if n_checks and _starts_changed(route.problem, n_checks) else outcome


def _checks_before(problem: Problem, clock: Clock) -> int:
    """How many background rows to compare before a call."""
    n_rows = len(problem.starts)
    is_cheap = n_rows <= _CHEAP_ROWS and n_rows * (problem.pace or 0) <= _CHEAP_SECONDS
    return max(1, min(n_rows if is_cheap else _FEW_ROWS, _affordable(problem, clock)))


def _checks_after(problem: Problem, outcome: Outcome, clock: Clock) -> int:
    """Half as many as the call evaluated, or all after an enumeration. 0 if that adds nothing to those before it."""
    if outcome.interrupted or problem.archive:
        return 0
    wanted = len(problem.starts) if (outcome.stop_reason == "exact").any() else int(outcome.n_evals.sum()) // 2
    count = min(wanted, _affordable(problem, clock))
    return count if count > _checks_before(problem, Clock(None)) else 0


def _affordable(problem: Problem, clock: Clock) -> int:
    """The background rows that the model can predict in a tenth of the time left."""
    return int(min(len(problem.starts), clock.left / 10 / (clock.pace or 1e-9)))


def _starts_changed(problem: Problem, count: int) -> bool:
    """Whether the model now answers differently for any of `count` rows of the background pass.

    An archive is there to save model calls, so it gives all the rows, after its own check of the model.
    """
    positions = spread(len(problem.starts), len(problem.starts) if problem.archive else count)
    try:
        if problem.archive:
            now = problem.with_new_starts().starts
        else:
            now = predict_rows(problem.predict, problem.reference.take(positions), problem.batch_size)
    except Exception:  # it took these rows before, and preparing anew will say what is wrong
        return True
    return not same_but_for_rounding(problem.starts[positions], now, problem.starts)
