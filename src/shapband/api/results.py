"""From a run's numbers to the user's `Result`, with a warning if it fell short."""

from collections import Counter
from typing import Any

import numpy as np

from shapband.adapters.predictor import Predictor
from shapband.adapters.probabilities import probabilities
from shapband.adapters.tables import Table
from shapband.api.problem import Problem, predict_rows
from shapband.core.estimand import Estimand
from shapband.core.options import Options
from shapband.core.outcome import TERM_FIELDS, Outcome
from shapband.result import Result
from shapband.support.arrays import Floats
from shapband.support.checks import warn


class GoalMissed(UserWarning):
    """The warning that a run stopped before its goal was met.

    A call gives at most one. Its result is still valid: the intervals show how far the run got, and `stop_reason` says
    why each row stopped.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np
    >>> import shapband
    >>> def game(masks):
    ...     return np.sin(masks @ np.arange(20))
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always", shapband.GoalMissed)
    ...     result = shapband.estimate(game, 20, method="permutation", rtol=0.001, budget=500)
    >>> str(result.stop_reason), caught[0].category.__name__
    ('budget', 'GoalMissed')
    """


def as_result(outcome: Outcome, options: Options, estimand: Estimand, has_outputs: bool, **about: Any) -> Result:
    """A result with an axis of rows. `about` holds its other fields."""
    last = slice(None) if has_outputs else 0
    about.setdefault("row_labels", np.arange(len(outcome.values)))
    about |= {name: getattr(outcome, name)[..., last] for name in TERM_FIELDS}
    if estimand.pairs:
        about |= {f"pair_{name}": getattr(outcome, f"pair_{name}")[..., last] for name in TERM_FIELDS}
        about |= {"pair_index": estimand.pairs.index.name, "pair_players": estimand.pairs.members}
    return Result(
        base_value=outcome.base[..., last],
        prediction=outcome.prediction[..., last],
        n_evals=outcome.n_evals,
        stop_reason=outcome.stop_reason,
        history=outcome.history,
        noisy=bool(outcome.noisy.any()),
        index=estimand.index.name,
        has_rows=True,
        has_outputs=has_outputs,
        confidence=float(options.confidence),
        top_k=options.top_k,
        direction=options.direction,
        tie_tol=float(options.tie_tol),
        **about,
    )


def describe_rows(problem: Problem, rows: Table) -> dict[str, Any]:
    """The fields of a table's result that say what its players, inputs and background are."""
    players, background = problem.players, problem.background
    if rows.columns and problem.template.columns:
        rows = rows.select(problem.template.columns, "X")
    about = players.shown(rows) | {"names": list(players.names), "imputation": problem.imputation}
    if background:
        about |= {"background_size": len(background), "background_id": np.full(len(rows), problem.background_id)}
    if len(rows.row_shape) > 1:
        about["inputs"] = rows.array().reshape(-1, *rows.row_shape).copy()
        about["segments"] = players.of_column.reshape(rows.row_shape)
    return about


def warn_if_short(outcome: Outcome, options: Options) -> None:
    if (outcome.stop_reason == "exact").all():
        return
    n_checks = np.count_nonzero(outcome.history[..., 0] >= 0, axis=1)
    unreached = np.isnan(outcome.values[:, 0, 0])
    n_without_errors, n_too_few = count_unknown_errors(outcome.values, outcome.standard_error)
    warn_of_misses(
        options,
        Counter(outcome.stop_reason.tolist()),
        n_without_errors=n_without_errors,
        n_too_few=n_too_few,
        n_unreached=int(unreached.sum()),
        widest=np.fmax.reduce(outcome.history[np.arange(len(n_checks)), n_checks - 1, 1]),
        used_up=bool(outcome.used_up.any()),
    )


def count_unknown_errors(values: Floats, standard_error: Floats) -> tuple[int, int]:
    """Of the rows with values but no errors: how many had no payoff that varied, and how many too small a sample."""
    within_row = tuple(range(1, values.ndim))
    is_unknown = np.isnan(standard_error) & ~np.isnan(values)
    too_few = (is_unknown & (values != 0)).any(axis=within_row)  # where no payoff varied, every value is 0
    return int((is_unknown.any(axis=within_row) & ~too_few).sum()), int(too_few.sum())


def warn_of_misses(
    options: Options,
    stop_reasons: Counter[str],
    n_without_errors: int,
    n_unreached: int = 0,
    n_too_few: int = 0,
    widest: float = np.nan,
    used_up: bool = False,
) -> None:
    """At most one warning, from counts of rows. `widest` is a half-width, as a share of its row's largest value."""
    goal, n_rows = options.goal, stop_reasons.total()

    def among(count: int) -> str:
        return f" for {count:,} of {n_rows:,} rows" if n_rows > 1 else ""

    causes = {"deadline": "the deadline passed", "interrupted": "the run was interrupted"}
    if goal:
        cap = "the budget" if options.budgeted else "the default cap"
        causes["budget"] = "the imputation's draws were used up" if used_up else f"{cap} was reached"
    notes = []
    if why := " and ".join(causes[stop] + among(count) for stop, count in stop_reasons.items() if stop in causes):
        notes.append(f"The goal {goal} was not met: {why}." if goal else f"The budget was not spent: {why}.")
        if 0 < widest < 1e6:
            notes.append(f"The widest interval is ±{100 * widest:.3g}% of the largest value.")
        notes.append("Allow more, or ask for less.")
    if n_unreached:
        notes.append(f"The values are NaN{among(n_unreached)}: there was no time for a first estimate.")
        if n_unreached < n_rows:
            notes.append("Rows are finished in turn, so a small `budget` would reach more of them.")
    if n_too_few:
        notes.append(f"The errors are NaN{among(n_too_few)}: the sample is too small for an interval.")
    if n_without_errors:
        notes.append(
            f"No payoff varied{among(n_without_errors)}, so the errors are NaN: the model may be constant, or respond "
            "only to rare coalitions."
        )
    if notes:
        warn(" ".join(notes), GoalMissed)


def class_probabilities(problem: Problem, rows: Table, outcome: Outcome) -> tuple[Floats | None, str | None]:
    """The fields `probability` and `link` of a table's result, or None twice if the model gives no probabilities."""
    predictions = outcome.prediction

    def ask(own: Predictor) -> Floats:
        probability = np.full(predictions.shape, np.nan)
        if len(reached := np.flatnonzero(~np.isnan(predictions[:, 0]))):
            every_class = predict_rows(own, problem.aligned(rows)[1].take(reached), problem.batch_size)
            probability[reached] = np.take_along_axis(every_class, outcome.columns[reached], axis=1)
        return probability

    # Under regression imputation the prediction is the regression's, which need not lie between 0 and 1.
    probability, link = probabilities(
        problem.model,
        problem.predict,
        predictions,
        ask,
        is_binary=len(problem.outputs.labels) == 2,
        are_own=problem.imputation != "regression",
        has_offset=problem.table_options.offset is not None,
        are_all=np.array_equal(outcome.columns[0], np.arange(len(problem.outputs.labels))),
    )
    if probability is None or problem.outputs.several:
        return probability, link
    return probability[:, 0], link
