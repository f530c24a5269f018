"""`shapband explain`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import shapband
from shapband.adapters import Input, Inputs, adapt
from shapband.adapters.inputs import inputs_of
from shapband.adapters.offset import RowsWithOffset, add_offset, with_column
from shapband.adapters.predictor import predictor
from shapband.adapters.tables import as_table
from shapband.cli import job, writing
from shapband.cli.frames import Source, find, read_files
from shapband.cli.keywords import class_names, common_keywords, items, output_of, pair_keywords, pairs, workers_of
from shapband.cli.models import load_model, split_model
from shapband.cli.tables import ReadOptions, WatchedFile
from shapband.core.options import Options
from shapband.core.result import renamed_labels
from shapband.games.players import Players
from shapband.support.checks import listed

_OFFSET, _TARGET = "--offset", "--target"
"""The labels of those options' columns in the frames of DATA."""


def run(given: Any) -> None:
    if given.target and (given.output or given.pilot):
        raise ValueError("--target gives each row its own output, so it cannot go with --output or --pilot.")
    loaded = load(given, {_TARGET: [given.target] if given.target else []})
    data, rows, keywords = loaded.data, loaded.rows, loaded.keywords
    keywords |= pair_keywords(given, partial(_player, loaded))
    if given.offset:
        data.add_column(given.offset, Input("number"), _OFFSET)
        keywords["offset"] = 0.0  # Each call brings its rows' own.
    if given.target:
        label = Input("category", tuple(loaded.classes)) if loaded.classes else Input()
        targets = data.other_columns([given.target], label, rows, _TARGET).iloc[:, 0]
        if len(unknown := targets.index[targets.isna()]):
            raise ValueError(f"--target is blank, or is none of the model's classes, in the row {unknown[0]}.")
        data.add_column(given.target, label, _TARGET)
    in_parts = writing.holds_lines(given.out) and given.deadline is None and len(rows) > job.FIRST_ROWS
    if in_parts and not given.pilot:
        keywords["progress"] = False  # A job has a bar of its own.
    with workers_of(given) as workers:
        explainer = FrameExplainer(loaded, bool(given.target), workers=workers, **keywords)
        if given.pilot:
            print(explainer.pilot(data.frame(rows[:: max(1, len(rows) // 1000)]), len(rows)))
        elif in_parts:
            job.run(explainer, data, rows, given, loaded.files)
        else:
            writing.finish(explainer(data.frame(rows)), given.out, given.every_row, given.title, loaded.cohorts)


class Loaded(NamedTuple):
    """The model and the tables that a command names."""

    model: Any
    data: Source
    rows: range
    background: Any
    """As the model takes it, and summarized if that was asked for."""
    arrays: list[str] | None
    """The names of the columns, if the model takes arrays."""
    classes: list[Any]
    class_names: Any
    cohorts: pd.Series | None
    keywords: dict[str, Any]
    """The library's, but for `workers`. They name columns as the frames do."""
    files: list[WatchedFile]


def load(given: Any, not_inputs: dict[str, Sequence[str]]) -> Loaded:
    """`not_inputs` has the columns that the command's own options name, by option."""
    keywords, chosen_rows, options = common_keywords(given), _rows(given.rows), _read_options(given, not_inputs)
    if given.by and not (given.out and given.out.suffix.lower() == ".html"):
        raise ValueError("--by adds cohorts to a report. Add --out report.html, or leave it out.")
    groups = pairs(given.groups, "--groups", "size=height,width")
    model_file = WatchedFile(split_model(given.model)[0])
    paths = [path for path in (given.data, given.background) if path]
    for path in paths:
        if not path.is_file():
            raise ValueError(f"{path} is not a file." if path.exists() else f"There is no file {path}.")
    writing.check_paths(given.out, given.archive, [model_file.path, *paths])
    needs_background = given.imputation != "tree_path" and given.baseline is None
    if given.imputation == "tree_path" and (given.background or given.summarize or given.baseline is not None):
        raise ValueError(
            "--imputation tree_path uses no background. Leave out --background, --baseline and --summarize."
        )
    if given.baseline is not None and (given.background or given.summarize):
        raise ValueError("--baseline is the whole background. Leave out --background and --summarize.")

    model = load_model(given.model, items(given.trust), given.trust_pickle)
    inputs = inputs_of(model)
    counts_from_end = min(chosen_rows.start or 0, chosen_rows.stop or 0) < 0
    sources = read_files(inputs, paths, options, stop=None if counts_from_end else chosen_rows.stop)
    data, names = sources[0], list(sources[0].columns)
    rows = range(data.n_rows)[chosen_rows]
    if not rows:
        raise ValueError(f"--rows {given.rows} selects nothing: {given.data} has {data.n_rows:,} rows, from 0.")
    if needs_background and not given.background and data.n_rows == 1:
        raise ValueError(
            f"{given.data} has one row, and a row compared with itself has only values of 0. "
            "Give the rows to compare it with as --background FILE."
        )
    frame = sources[-1].frame() if needs_background else None
    model, takes_arrays = _try_model(model, inputs, data.frame(rows[:2]) if frame is None else frame)

    def columns(texts: list[str], option: str) -> list[str]:
        return [names[at] for at in find(items(texts), names, option, "the model's inputs")]

    classes, new_names = predictor(model, given.scale).classes or [], class_names(given.class_names)
    renamed = renamed_labels(classes, new_names, "--class-names") if classes and new_names else []
    labels = {name: str(label) for name, label in zip(renamed, classes, strict=False)}
    keywords.update(
        output=output_of([labels.get(text, text) for text in given.output], classes),
        imputation=given.imputation,
        groups={name: columns([text], "--groups") for name, text in groups.items()} or None,
        fixed=columns(given.fixed, "--fixed") or None,
    )
    cohorts = data.other_columns([given.by], Input(), rows, "--by").iloc[:, 0] if given.by else None
    arrays, files = names if takes_arrays else None, [model_file, *(source.table for source in sources)]
    background = given.baseline if frame is None else native(frame, arrays)
    if given.summarize is not None:
        background = shapband.summarize(background, given.summarize)
    return Loaded(model, data, rows, background, arrays, classes, new_names, cohorts, keywords, files)


def _player(loaded: Loaded, name: str) -> str:
    """A group's name, or a column's as the model spells it."""
    if name in (loaded.keywords["groups"] or ()):
        return name
    names = list(loaded.data.columns)
    return names[find([name], names, "--interactions", "the model's inputs")[0]]


def _read_options(given: Any, not_inputs: dict[str, Sequence[str]]) -> ReadOptions:
    if given.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal {given.decimal!r} is not a decimal mark. Use '.' or ','.")
    return ReadOptions.of(
        given,
        decimal=given.decimal,
        columns=items(given.columns),
        not_inputs={"--drop": items(given.drop), _OFFSET: [given.offset] if given.offset else [], **not_inputs},
        types=pairs(given.type, "--type", "zip=text", last=True),
        missing=given.missing,
    )


def _rows(text: str | None) -> slice:
    with suppress(TypeError, ValueError):
        parts = [int(part) if part.strip() else None for part in (text or ":").split(":")]
        rows = slice(*parts) if len(parts) > 1 else slice(parts[0], int(text or "") + 1 or None)
        if rows.step is None or rows.step > 0:
            return rows
    raise ValueError(f"--rows {text!r}: give one position, or START:STOP as in Python, such as 0:100.")


def _try_model(model: Any, inputs: Inputs, sample: pd.DataFrame) -> tuple[Any, bool]:
    """The model to explain, and whether it takes arrays. A function does not say, so it is tried on the sample."""
    if inputs is getattr(model, "inputs", None):  # An ONNX graph, whose class is not imported unless it is needed.
        return model.explained(sample), False
    if inputs.each is not None:
        return model, inputs.names is None and not any(one.kind == "category" for one in inputs.each)
    if adapt(model).forward:
        return model, True
    call, sample = predictor(model, None).function, sample.iloc[:2]
    try:
        call(sample.copy())
    except Exception as error:
        with suppress(Exception):
            call(sample.to_numpy(float, copy=True))
            return model, True
        with suppress(Exception):
            model(_trimmed(sample))
            return (lambda rows: model(_trimmed(rows))), False
        texts = [name for name, column in sample.items() if any(isinstance(cell, str) for cell in column)]
        error.add_note(
            f"(The model was given a pandas frame with the columns {listed(list(sample), 40)}"
            + (f", and text in {listed(texts)}" if texts else "")
            + ". Leave out any that it does not take with --drop, list its inputs as it spells them with --columns, "
            "or set a column's --type.)"
        )
        raise
    return model, False


def _inputs(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns=[_OFFSET, _TARGET], errors="ignore")


def _trimmed(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.rename(columns=str.strip)


class FrameExplainer:
    """Results name the frame's columns and rows, even where the model saw only arrays."""

    def __init__(self, loaded: Loaded, has_targets: bool, **keywords: Any) -> None:
        model, self.arrays, self.names = loaded.model, loaded.arrays, loaded.class_names
        self.groups, self.fixed, self.batch_size = keywords["groups"], keywords["fixed"], keywords["batch_size"]
        self.options = Options(**{name: value for name, value in keywords.items() if hasattr(Options, name)})
        plain = predictor(model, keywords["scale"])
        self.predictor = add_offset(model, plain) if "offset" in keywords else plain
        # Rows that have their own outputs leave nothing for an `Explainer` to prepare.
        keywords = by_position(keywords, self.arrays) | {"background": loaded.background}
        self.explainer: Any = (
            partial(shapband.explain, model, **keywords) if has_targets else shapband.Explainer(model, **keywords)
        )

    def __call__(self, frame: pd.DataFrame) -> shapband.Result:
        own = {"target": frame[_TARGET].tolist()} if _TARGET in frame else {}
        result = self.explainer(self._rows(frame), **own)
        result = with_names(result, _inputs(frame), self.arrays, self.groups, self.fixed)
        return result.rename_outputs(self.names) if self.names else result

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """Every output of the model, on the scale that is explained."""
        size = self.batch_size or len(frame)
        return np.vstack([self._predict_batch(frame[at : at + size]) for at in range(0, len(frame), size)])

    def _predict_batch(self, frame: pd.DataFrame) -> np.ndarray:
        rows = self._native(frame)
        if _OFFSET in frame:
            rows = with_column(as_table(rows, "DATA"), None, frame[_OFFSET].to_numpy(float)).native()
        return self.predictor(rows)

    def pilot(self, frame: pd.DataFrame, n_rows: int) -> shapband.Pilot:
        return self.explainer.pilot(self._rows(frame), n_rows=n_rows)

    def _rows(self, frame: pd.DataFrame) -> Any:
        native = self._native(frame)
        return RowsWithOffset(native, frame[_OFFSET].to_numpy(float)) if _OFFSET in frame else native

    def _native(self, frame: pd.DataFrame) -> Any:
        return native(_inputs(frame), self.arrays)


def native(frame: pd.DataFrame, arrays: list[str] | None) -> Any:
    """The rows as the model takes them. `arrays` names the columns of a model that takes arrays."""
    if not arrays:
        return frame
    return frame.to_numpy(float if all(dtype.kind in "biuf" for dtype in frame.dtypes) else object)


def by_position(keywords: dict[str, Any], arrays: list[str] | None) -> dict[str, Any]:
    """For a model that takes arrays, every column becomes a group, so that the result has its name."""
    if not arrays:
        return keywords
    fixed, groups = keywords["fixed"] or [], keywords["groups"] or {}
    placed = {*fixed, *(name for members in groups.values() for name in members)}
    if clash := [name for name in arrays if name in groups and name not in placed]:
        raise ValueError(f"--groups: {listed(clash)} is also a column outside the group. Use another name.")
    at = {name: place for place, name in enumerate(arrays)}
    alone = {name: [name] for name in arrays if name not in placed}
    positions = {key: [at[name] for name in members] for key, members in (groups | alone).items()}
    return keywords | {"groups": positions, "fixed": [at[name] for name in fixed] or None}


def with_names(
    result: shapband.Result, frame: pd.DataFrame, arrays: list[str] | None, groups: Any, fixed: Any
) -> shapband.Result:
    """With the frame's labels for the rows, and its names for columns that the library knew only by position."""
    result = replace(result, row_labels=frame.index.to_numpy())
    if not arrays:
        return result
    table = as_table(frame, "DATA")
    return replace(result, **Players.of(table, groups, fixed).shown(table))
