"""The ways to a prepared problem's values, by reading the model or by sampling it, and the choice between them.

To add a route, subclass `Route` and return it from `choose_route`. To sample another game, or with another estimator,
return a `SampledRoute` with other `games` or another `plan`. Workers, lazy frames and `pilot` take any route.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from shapband import exact
from shapband.adapters import adapt
from shapband.adapters.predictor import Predictor
from shapband.adapters.tables import Table, as_table
from shapband.adapters.tables.several import packing_of
from shapband.api.problem import NO_BACKGROUND, Problem, predict_rows
from shapband.api.results import as_result, class_probabilities, describe_rows
from shapband.core.options import DEFAULT_RTOL
from shapband.core.outcome import Outcome
from shapband.estimators.walks import MarginWalks, draw_cost
from shapband.games.read import ReadImputation
from shapband.games.tabular import Imputation, MarginalImputation
from shapband.loop.block import BlockLoop
from shapband.loop.clock import Clock
from shapband.loop.driver import Progress, drive, warm_up
from shapband.loop.plan import STRUCTURAL, Plan
from shapband.result import Result
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import warn

if TYPE_CHECKING:
    from shapband.exact.margins import MarginModel

T = TypeVar("T")

_EXACT_BLOCK_ROWS, _EXACT_BLOCK_CELLS, _EXACT_BLOCK_PAIRS = 2**15, 2**21, 2**24
"""Limits on the rows that are solved together, on their cells, and on their pairs over all solved outputs."""
_QUICK_BLOCK_ROWS, _QUICK_BLOCK_CELLS = 2**17, 2**25
"""For rows that take microseconds, where checking and joining blocks would take most of the time."""
_LARGE_NETWORK, _LARGE_CNN, _LARGE_IMAGE = 10**7, 10**6, 3 * 128**2
"""Parameters, parameters of a network that reuses them across an image, and cells: any makes a call costly."""
_FEW_SCENARIOS, _FEW_OUTPUTS = 4, 10
"""The surrogate evaluates each coalition on every background row, and is fitted to each output in turn."""
_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2**27, 1024
"""Limits on the rows that are sampled together."""
_FEWEST_WALKS = 32
"""A budget for fewer draws of whole walks does better with paired coalitions."""
_NEEDS = {
    "tree": "a tree model that is a sum of its parts",
    "linear": "a linear model that is a sum of its parts",
    "quadrature": "a kernel machine with an RBF or Laplacian kernel",
    "sum": "a sum of models of several kinds",
    "margin_walk": "a function, other than a sum, of trees or linear terms",
}
_USUAL_EVALUATIONS = 250
"""For each player, about what sampling needs for the default goal."""


@dataclass(frozen=True, eq=False)
class Route(ABC):
    """All that is needed to explain any rows. It can be pickled, and shared by threads."""

    problem: Problem
    is_exact: ClassVar[bool]

    @abstractmethod
    def explain(self, rows: Table, clock: Clock, progress: Progress) -> Outcome:
        """Raises NotUnderstood if the model, as it was read, disagrees with its own predictions for these rows."""

    @abstractmethod
    def method_name(self, outcome: Outcome) -> str: ...

    @abstractmethod
    def warm_up(self) -> None:
        """Load the compiled code that `explain` needs."""

    def result(self, outcome: Outcome, rows: Table, labels: np.ndarray) -> Result:
        problem, outputs = self.problem, self.problem.outputs
        about = describe_rows(problem, rows)
        about["probability"], about["link"] = class_probabilities(problem, rows, outcome)
        if problem.predict.classes or outputs.are_classes or outputs.chosen is None:
            about["classes"] = outputs.labels
        if outputs.chosen is None:
            about["row_outputs"] = np.array([*outputs.labels, None], object)[outcome.columns[:, 0]]
        return as_result(
            outcome,
            problem.options,
            problem.estimand,
            outputs.several,
            method=self.method_name(outcome),
            output_names=outputs.names,
            scale=problem.predict.scale,
            row_labels=labels,
            **about,
        )


@dataclass(frozen=True, eq=False)
class ExactRoute(Route):
    """Values from the model's structure."""

    solver: exact.Solver
    is_exact = True

    def explain(self, rows: Table, clock: Clock, progress: Progress) -> Outcome:
        rows, outputs = self.problem.aligned(rows)[1], self.problem.outputs
        n_cells = self.problem.estimand.n_pairs * len(outputs.labels if outputs.chosen is None else outputs.chosen)
        most = min(_EXACT_BLOCK_ROWS, 1 + _EXACT_BLOCK_PAIRS // max(n_cells, 1))
        most = min(most, max(_EXACT_BLOCK_ROWS // 8, _EXACT_BLOCK_CELLS // rows.stored_per_row))
        if self.solver.is_quick:
            most = max(most, min(_QUICK_BLOCK_ROWS, _QUICK_BLOCK_CELLS // (rows.n_columns * len(outputs.labels))))
        outcome = in_blocks(self._solve, rows, most, partial(self.problem.blank, is_exact=True), clock, progress)
        errors, pair_errors = np.zeros(outcome.values.shape), np.zeros(outcome.pair_values.shape)
        unreached = np.flatnonzero(outcome.n_evals == 0)
        for terms in outcome.values, outcome.pair_values, errors, pair_errors:
            terms[unreached] = np.nan
        return replace(outcome, standard_error=errors, pair_standard_error=pair_errors)

    def _solve(self, rows: Table) -> Outcome:
        outcome, outputs = self.problem.blank(len(rows), is_exact=True), self.problem.outputs
        values, pairs, base, prediction = self.solver(rows)
        outcome.columns[:] = outputs.columns(prediction)
        if outputs.chosen is None:
            values, pairs = (np.take_along_axis(terms, outcome.columns[:, None], 2) for terms in (values, pairs))
            base, prediction = (np.take_along_axis(end, outcome.columns, 1) for end in (base, prediction))
        outcome.stop_reason[:], outcome.n_evals[:] = np.array("exact", outcome.stop_reason.dtype), 1
        return replace(outcome, values=values, pair_values=pairs, base=base, prediction=prediction)

    def method_name(self, outcome: Outcome) -> str:
        return self.solver.method

    def warm_up(self) -> None:
        with suppress(exact.NotUnderstood):
            self.solver.prepare_for_many()
            self.solver(self.problem.template)


@dataclass(frozen=True, eq=False)
class SampledRoute(Route):
    """Values from evaluating the game of each row, by sampling or by enumeration."""

    games: Imputation
    plan: Plan
    is_exact = False

    @classmethod
    def of(cls, problem: Problem) -> "SampledRoute":
        """With the model as a black box."""
        assert problem.background and problem.weights is not None
        games = problem.conditional or MarginalImputation(
            problem.predict, problem.players, problem.background, problem.weights, problem.batch_size
        )
        n_scenarios = len(games.scenarios.weights)
        is_costly = n_scenarios <= _FEW_SCENARIOS and _suits_surrogate(problem)
        return cls(problem, games, Plan.of(problem.options, problem.players.names, n_scenarios, is_costly))

    @property
    def calls_model(self) -> bool:
        """Whether evaluating a coalition costs a call of the model, which is worth archiving or sharing out."""
        return self.problem.imputation != "regression"

    def explain(self, rows: Table, clock: Clock, progress: Progress) -> Outcome:
        problem = self.problem
        background, rows = problem.aligned(rows)
        if clock.left > 0:
            self.games.check(rows, problem.starts)

        def sample(block: Table) -> Outcome:
            game = self.games.game(block, background, problem.starts)
            if problem.archive and self.calls_model:
                game = problem.archive.wrap(game)
            return drive(BlockLoop(game, self.plan, clock, problem.outputs), progress)

        return in_blocks(sample, rows, self._block_rows(), problem.blank, clock, progress)

    def _block_rows(self) -> int:
        players, outputs, n_scenarios = self.problem.players, self.problem.outputs, len(self.games.scenarios.weights)
        row_bytes = self.plan.footprint(n_scenarios, len(outputs.names))
        row_bytes += 64 * self.problem.template.n_columns
        if players.any_fixed or outputs.chosen is None:
            row_bytes += 64 * n_scenarios * len(outputs.labels)
        return min(_BLOCK_BYTES // row_bytes + 1, _MOST_BLOCK_ROWS)

    def method_name(self, outcome: Outcome) -> str:
        return self.plan.method_name(outcome)

    def warm_up(self) -> None:
        assert self.problem.background
        noise = np.random.default_rng(0)
        starts = noise.random((len(self.games.reference), 1))
        game = self.games.game(self.problem.template, self.problem.background, starts)
        warm_up(game, self.plan, noise, min(self.plan.options.default_cap or 128 * game.n_players, 2**14))


@dataclass(frozen=True, eq=False)
class ReadRoute(SampledRoute):
    """Sampling in compiled code, for a model that has been read as a function of sums."""

    @classmethod
    def through(cls, problem: Problem, model: "MarginModel") -> "ReadRoute":
        assert problem.background and problem.weights is not None
        options, players, n_scenarios = problem.options, problem.players, len(problem.weights)
        games = MarginalImputation(problem.predict, players, problem.background, problem.weights, problem.batch_size)
        plan = Plan.of(replace(options, method="auto"), players.names, n_scenarios)
        cap = options.given_cap(MarginWalks.name, len(players.names), n_scenarios) or np.inf
        is_affordable = cap >= _FEWEST_WALKS * draw_cost(len(model.players)) + players.any_fixed * n_scenarios
        # Under a budget, paired coalitions get up to ten times as much from each evaluation of a linear model.
        is_affordable &= model.has_trees or not options.budgeted
        if model.has_values and not plan.estimand.pairs and (is_affordable or options.method != "auto"):
            plan = replace(plan, options=options, estimator=MarginWalks(len(model.offset)))
        return cls(problem, ReadImputation(games, model), plan)

    @property
    def calls_model(self) -> bool:
        return False

    def warm_up(self) -> None:
        """A short real run, since it calls the model only for the check."""
        uncapped = replace(self.plan.options, budget=None, budget_fraction=None)
        options = replace(uncapped, method=self.plan.estimator.name, default_cap=128 * len(self.problem.players.names))
        brief = replace(self, plan=replace(self.plan, options=options))
        with suppress(exact.NotUnderstood):
            brief.explain(self.problem.template, Clock(None), Progress(False, 1))


def _suits_surrogate(problem: Problem) -> bool:
    """Whether calls are dear enough to be worth the surrogate's arithmetic, by the sizes of the model and of a row."""
    model, template = problem.model, problem.template
    n_parameters = adapt(model.func if isinstance(model, partial) else model).n_parameters()
    packing = packing_of(template)
    shapes = [part.shape for part in packing.parts.values()] if packing else [template.row_shape]
    is_image = any(len(shape) > 1 for shape in shapes)
    is_dear = n_parameters >= _LARGE_NETWORK or (
        is_image and (n_parameters >= _LARGE_CNN or template.n_columns >= _LARGE_IMAGE)
    )
    return is_dear and len(problem.outputs.names) <= _FEW_OUTPUTS and not problem.conditional


def choose_route(problem: Problem, is_single_call: bool = False) -> Route:
    """Read the model if its structure is of use and no sampling method was named. Otherwise call it."""
    method, scale = problem.options.method, problem.predict.scale
    if method not in ("auto", *STRUCTURAL):
        if not problem.background:
            raise ValueError(f"{NO_BACKGROUND} Only method='tree' works without one.")
        return SampledRoute.of(problem)
    try:
        solver = None if problem.conditional else exact.prepare(exact_problem(problem, is_single_call))
    except exact.NotUnderstood as cause:
        return _sample_instead(problem, cause)
    if not solver and not problem.background:
        raise ValueError(f"{NO_BACKGROUND} This is not a sum of trees on the {scale} scale.")
    if method != "auto" and method != (solver and solver.method):
        fitting = f"method={solver.method!r} or 'auto'" if solver else "method='auto'"
        raise ValueError(
            f"method={method!r} needs {_NEEDS[method]}, and marginal imputation. This model's {scale} does not suit "
            f"it. Use {fitting}, or for a classifier try another scale."
        )
    if method == MarginWalks.name and problem.estimand.pairs:
        raise ValueError(f"method={method!r} gives no pairs. Use method='auto', which reads this model too.")
    if isinstance(solver, exact.Solver):
        if problem.options.workers != 1:
            solver.prepare_for_many()  # A worker gets many small parts.
        is_dear = method == "auto" and solver.sampling_is_cheaper(_expected_evaluations(problem))
        return SampledRoute.of(problem) if is_dear else ExactRoute(problem, solver)
    if solver and not (method == "auto" and problem.options.noisy):
        return ReadRoute.through(problem, solver)
    return SampledRoute.of(problem)


def _expected_evaluations(problem: Problem) -> float:
    """Roughly what sampling would spend on a row. A goal other than `rtol` is taken to be a tight one."""
    options, n_players = problem.options, len(problem.players.names)
    for_goal = _USUAL_EVALUATIONS * n_players * (DEFAULT_RTOL / (options.goal.rtol or DEFAULT_RTOL / 4)) ** 2
    return min(for_goal if options.goal else np.inf, options.budget or np.inf)


def with_fallback(route: Route, work: Callable[[Route], T]) -> tuple[Route, T]:
    """Do the work on this route or, if the model turns out to have been misread, by sampling. Also the route taken."""
    try:
        return route, work(route)
    except exact.NotUnderstood as cause:
        # A function of sums would be sampled anyway, so there is nothing to warn of.
        is_quiet = isinstance(route, ReadRoute) and route.problem.options.method == "auto"
        route = SampledRoute.of(route.problem) if is_quiet else _sample_instead(route.problem, cause)
    return route, work(route)


def _sample_instead(problem: Problem, cause: exact.NotUnderstood) -> SampledRoute:
    """Only if the user left the choice to us."""
    if problem.options.method != "auto" or not problem.background:
        way_out = "Use method='auto' to sample" if problem.background else "Pass a background to sample"
        raise ValueError(f"model cannot be explained from its structure: {cause}. {way_out} instead.") from None
    warn(f"The model's structure gives no exact values ({cause}), so it is called as a black box.")
    return SampledRoute.of(problem)


def exact_problem(problem: Problem, is_single_call: bool = False) -> exact.ExactProblem:
    outputs = problem.outputs
    chosen = np.arange(len(outputs.labels)) if outputs.chosen is None else outputs.chosen
    # An archive's predictions may be old, and a deadline may have cut the pass short.
    are_fresh = not problem.archive and len(problem.starts) == len(problem.background or ()) and not problem.conditional
    return exact.ExactProblem(
        model=problem.model,
        predict=partial(_predict_chosen, problem.predict, chosen, problem.batch_size),
        outputs=chosen,
        scale=problem.predict.scale,
        index=problem.estimand.index,
        players=problem.players.of_column,
        background=problem.background,
        weights=problem.weights,
        starts=problem.starts[:, chosen] if are_fresh else None,
        pairs=problem.estimand.pairs,
        has_offset=problem.table_options.offset is not None,
        log_odds=problem.predict.log_odds,
        gives_probabilities=problem.predict.gives_probabilities,
        batch_size=problem.batch_size,
        is_single_call=is_single_call and problem.options.workers == 1,
    )


def _predict_chosen(predict: Predictor, chosen: Ints, batch_size: int, rows: Any) -> Floats:
    if rows.shape[0] <= batch_size:
        return predict(rows)[:, chosen]
    return predict_rows(predict, as_table(rows, "X"), batch_size)[:, chosen]


def in_blocks(
    work: Callable[[Table], Outcome],
    rows: Table,
    most: int,
    blank: Callable[[int], Outcome],
    clock: Clock,
    progress: Progress,
) -> Outcome:
    """The outcomes of blocks of at most `most` rows, joined. `blank` makes one for rows that are not reached.

    Under a deadline blocks start small, so that the first rows are finished even if the last are never reached.
    """
    # A single block is its own whole. With many pairs, a copy would take as long as the exact values do.
    start, whole = 0, blank(len(rows)) if len(rows) > most or clock.running else None
    while start < len(rows) and clock.left > 0:
        stop = min(start + (min(most, 1 + start // 2) if clock.running else most), len(rows))
        try:
            outcome = work(rows.take(slice(start, stop)) if stop - start < len(rows) else rows)
            whole = whole or outcome
            if whole is not outcome:
                whole.paste(start, outcome)
        except KeyboardInterrupt:
            whole = whole or blank(len(rows))
            whole.stop_reason[start:] = "interrupted"
            break
        if outcome.interrupted:
            whole.stop_reason[stop:] = "interrupted"
            break
        progress.advance(stop - start)
        start = stop
    return whole or blank(len(rows))
