"""`shapband loss`."""

from dataclasses import replace
from typing import Any

import shapband
from shapband.adapters import Input
from shapband.cli import writing
from shapband.cli.explain import by_position, load, native, with_names
from shapband.cli.keywords import items, workers_of
from shapband.cli.models import load_model
from shapband.core.losses import LOSSES
from shapband.support.checks import listed


def run(given: Any) -> None:
    vars(given).update(imputation=None, class_names=(), setting=())  # options of `explain` alone
    targets, weights = items(given.target), [given.weights] if given.weights else []
    if given.by and not given.per_row:
        raise ValueError("--by splits the rows into cohorts, so it needs --per-row.")
    if given.loss not in (None, *LOSSES) and ":" not in given.loss:
        raise ValueError(f"--loss {given.loss} is unknown. Use {listed(list(LOSSES))}, or a function as file.py:name.")
    loaded = load(given, {"--target": targets, "--weights": weights})
    data, rows, arrays, keywords = loaded.data, loaded.rows, loaded.arrays, loaded.keywords
    if both := [name for name in targets if name in data.columns]:
        raise ValueError(f"--target {both[0]} is one of the model's inputs. Name the column that it predicts.")

    is_class = bool(loaded.classes) and len(targets) == 1
    label = Input("category", tuple(loaded.classes)) if is_class else Input("number")
    y = data.other_columns(targets, label, rows, "--target").to_numpy(object if is_class else float)
    if weights:
        keywords["weights"] = data.other_columns(weights, Input("number"), rows, "--weights").to_numpy(float)[:, 0]
    if given.offset:
        keywords["offset"] = data.other_columns([given.offset], Input("number"), rows, "--offset").to_numpy(float)[:, 0]
    # DATA as its own background is predicted only once, and keeps its weights.
    is_own = not (given.background or given.summarize or given.baseline is not None or len(rows) < data.n_rows)
    frame = data.frame(rows)
    with workers_of(given) as workers:
        result = shapband.explain_loss(
            loaded.model,
            native(frame, arrays),
            y[:, 0] if len(targets) == 1 else y,
            None if is_own else loaded.background,
            loss=given.loss if given.loss in (None, *LOSSES) else load_model(given.loss, [], False),
            per_row=given.per_row,
            population=given.population,
            workers=workers,
            **by_position(keywords, arrays),
        )
    named = with_names(result, frame, arrays, keywords["groups"], keywords["fixed"])
    result = named if given.per_row else replace(result, groups=named.groups, fixed=named.fixed)
    writing.finish(result, given.out, given.every_row, given.title, loaded.cohorts)
