"""LightGBM's `Booster` and its scikit-learn wrappers."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from shapband.adapters import Adapter, Input, Inputs, Scales
from shapband.adapters.links import Link, identity, sigmoid, softmax
from shapband.adapters.structure import (
    Ensemble,
    NotUnderstood,
    Structure,
    Trees,
    categorical_columns,
    numbers,
    plain,
    set_bits,
)
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a

_SUMS = "", "custom", "regression", "regression_l1", "huber", "fair", "quantile", "mape", "lambdarank", "rank_xendcg"
"""The objectives whose prediction is known to be the sum of the trees, unless they are followed by "sqrt"."""
_PROBABILITIES = "binary", "cross_entropy", "multiclass", "multiclassova"
"""The objectives that turn a margin into probabilities."""
_ZERO = float(np.float32(1e-35))
"""LightGBM takes anything this small for zero."""
_NOTHING_MISSING, _ZERO_MISSING = 0, 1


class LightGBMAdapter(Adapter):
    title = "LightGBM"
    knows_links = is_booster = True

    def __init__(self, model: Any) -> None:
        self.model, self.is_native = model, is_a(model, "lightgbm", "Booster")

    @staticmethod
    def handles(model: Any) -> bool:
        return is_a(model, "lightgbm", "Booster", "LGBMModel")

    @property
    def booster(self) -> Any:
        return self.model if self.is_native else self.model.booster_

    @cached_property
    def _header(self) -> dict[str, str]:
        """From a dump that starts after the last tree."""
        text = self.booster.model_to_string(num_iteration=1, start_iteration=self.booster.current_iteration())
        return dict(line.partition("=")[::2] for line in text.partition("\ntree_sizes=")[0].split("\n"))

    def stored_names(self) -> Any:
        return self.model.feature_name() if self.is_native else super().stored_names()

    @staticmethod
    def stored_name(column: Any) -> str:
        return re.sub(r"\s", "_", str(column))

    def inputs(self) -> Inputs:
        booster = self.booster
        each = [Input("number")] * booster.num_feature()
        lists = tuple(map(tuple, booster.pandas_categorical or ()))
        places = sorted(booster.params.get("categorical_feature") or booster.params.get("categorical_column") or ())
        if len(places) == len(lists):
            for at, labels in zip(places, lists, strict=True):
                each[at] = Input("category", labels, takes_missing=True)
        elif lists:
            # Ordered categoricals have labels without being declared.
            return Inputs(None, [Input("category" if at in places else None) for at in range(len(each))], lists)
        return Inputs(each=each)

    def classes(self) -> list[Any] | None:
        if not self.is_native:
            return super().classes()
        count = 2 if self._header.get("objective", "").startswith("binary") else int(self._header["num_class"])
        return list(range(count)) if count > 1 else None

    def is_poisson(self) -> bool:
        return self._header.get("objective", "").startswith("poisson")

    def scales(self, classes: list[Any] | None) -> Scales:
        model = self.model
        is_forest = "average_output" in self._header
        margin = partial(_mean_score, model) if is_forest else partial(model.predict, raw_score=True)
        if not classes:
            return Scales(model.predict, margin)
        if self._header.get("objective", "").partition(" ")[0] not in _PROBABILITIES:
            return Scales(None, margin)
        return Scales(getattr(model, "predict_proba", model.predict), margin)

    def structure(self, scale: str) -> Structure | None:
        predicts_a_sum = not self.classes() and self._header.get("objective", "") in _SUMS
        return _read(self.booster, self._header) if scale == "margin" or predicts_a_sum else None

    def has_plain_trees(self) -> bool:
        """`pred_early_stop` lets a row skip the later trees, and `zero_as_missing` takes tiny numbers for zero."""
        settings = self.model.params if self.is_native else self.model.get_params()
        return self._is_unaltered and not settings.get("pred_early_stop") and not settings.get("zero_as_missing")

    def inverse_link(self) -> Link | None:
        objective = self._header.get("objective", "")
        name, steepness = objective.partition(" ")[0], float(objective.partition("sigmoid:")[2] or 1)
        if name in _PROBABILITIES:
            return softmax if name == "multiclass" else partial(sigmoid, steepness=steepness)
        if name in _SUMS:
            return _signed_square if objective.endswith("sqrt") else identity
        if name == "cross_entropy_lambda":
            return partial(np.logaddexp, 0)
        return np.exp if name in ("poisson", "gamma", "tweedie") else None

    def checksum(self) -> Any:
        booster = self.booster
        gains = booster.feature_importance("gain").tolist()
        return booster.num_trees(), booster.best_iteration, booster.lower_bound(), booster.upper_bound(), gains

    @staticmethod
    def wrote(start: bytes) -> bool:
        return start.startswith((b"tree\n", b"tree\r\n"))

    @staticmethod
    def load(path: Path, require: Callable[..., Any]) -> Any:
        text = path.read_text(encoding="utf-8")
        # LightGBM aborts the whole process on a file that is cut short.
        if "end of trees" not in text or ("\nparameters:" in text and "end of parameters" not in text):
            raise ValueError("the file is cut short")
        return require("lightgbm", "A LightGBM model", without=["sklearn"]).Booster(model_str=text)

    @staticmethod
    def rows_of(data: Any, argument: str) -> tuple[Any, Any] | None:
        if not is_a(data, "lightgbm", "Dataset"):
            return None
        rows = data.data if data.used_indices is None else data.construct().get_data()
        if not hasattr(rows, "shape"):
            raise TypeError(
                f"{argument} is a LightGBM Dataset that does not hold its rows. Make it with free_raw_data=False, or "
                "pass the rows that it was made from."
            )
        return rows, None  # LightGBM's predictions leave out init_score

    def limit_threads(self, threads: int) -> None:
        if self.model.n_jobs is None:  # which LightGBM takes for every core
            self.model.n_jobs = threads
        super().limit_threads(threads)


ADAPTER = LightGBMAdapter


def _signed_square(margins: Floats) -> Floats:
    return margins * np.abs(margins)


def _mean_score(model: Any, rows: Any) -> Any:
    """As a random forest, LightGBM applies its link to the mean of the trees, though its raw score is their sum."""
    booster = getattr(model, "booster_", model)
    n_rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
    return model.predict(rows, raw_score=True) / min(n_rounds, booster.current_iteration())


# Reading the trees


def _read(booster: Any, header: dict[str, str]) -> Ensemble | None:
    # Like predict, the dump ends at the best iteration.
    text = booster.model_to_string().partition("\nend of trees")[0]
    if "\nTree=" not in text:
        return None
    if "\nis_linear=1" in text:
        raise NotUnderstood("its leaves hold linear models (linear_tree=True)")
    n_outputs, n_columns = int(header["num_tree_per_iteration"]), int(header["max_feature_idx"]) + 1
    trees = _trees(text, n_columns, n_outputs)
    if "average_output" in header:
        trees = replace(trees, values=trees.values * (n_outputs / len(trees.roots)))
    encode = partial(_encode, n_columns, booster.pandas_categorical)
    return Ensemble(trees, np.zeros(n_outputs), encode, sources=[[column] for column in range(n_columns)] * 3)


def _trees(text: str, n_columns: int, n_outputs: int) -> Trees:
    """The splits of all the trees come first, and then their leaves.

    Each column is offered as three features: as it is, with zero for missing too, and cut to a whole category code.
    """

    def lines(name: str) -> list[str]:
        return re.findall(f"\n{name}=(.*)", text)

    def listed(name: str, dtype: type = np.intp) -> Any:
        return _parse(lines(name), dtype)

    n_leaves = listed("num_leaves")
    n_splits = n_leaves - 1
    first_split, first_leaf = n_splits.cumsum() - n_splits, n_splits.sum() + n_leaves.cumsum() - n_leaves
    children = np.array([listed("left_child"), listed("right_child")])
    children = np.where(children < 0, first_leaf.repeat(n_splits) + ~children, first_split.repeat(n_splits) + children)

    kind, threshold = listed("decision_type"), listed("threshold", float)
    is_categorical, default_right, missing = kind & 1 == 1, kind & 2 == 0, kind >> 2 & 3
    missing_right = np.where(missing == _NOTHING_MISSING, threshold < 0, default_right) & ~is_categorical
    variant = np.where(is_categorical, 2, missing == _ZERO_MISSING)
    # A number that is taken for zero must go the way that zero does.
    near_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)

    # The listed categories go left and all else right, so those splits are turned around.
    left, right = np.where(is_categorical, children[::-1], children)
    each_tree = zip(lines("cat_threshold"), lines("cat_boundaries"), strict=True)
    sets = [one for words, ends in each_tree for one in np.split(_parse([words]), _parse([ends])[1:-1])]
    n_sets, categorical = listed("num_cat"), np.flatnonzero(is_categorical)
    places = (n_sets.cumsum() - n_sets).repeat(n_splits)[categorical] + threshold[categorical].astype(np.intp)

    def at_splits(array: Any, at_leaves: int = 0) -> Any:
        return np.concatenate([array, np.full(n_leaves.sum(), at_leaves, array.dtype)])

    leaf_counts = _parse([line or "1" for line in lines("leaf_count")])  # A tree of one leaf may have none.
    return Trees(
        at_splits(left, -1),
        at_splits(right),
        at_splits(listed("split_feature") + variant * n_columns),
        at_splits(np.where(np.abs(threshold) <= _ZERO, near_zero, threshold)),
        at_splits(missing_right),
        np.concatenate([listed("internal_count"), leaf_counts]),
        np.concatenate([np.zeros(len(kind)), listed("leaf_value", float)])[:, None],
        {int(node): set_bits(sets[place]) for node, place in zip(categorical, places, strict=True)},
        np.where(n_splits > 0, first_split, first_leaf),
        np.arange(len(n_leaves)) % n_outputs,
    )


def _parse(lines: list[str], dtype: type = np.intp) -> Any:
    text = " ".join(lines).strip()
    return np.loadtxt([text], dtype, comments=None, ndmin=1) if text else np.empty(0, dtype)


def _encode(n_columns: int, known: list[list[Any]] | None, rows: Any, features: Ints) -> Floats:
    rows = plain(rows)
    variant, columns = np.divmod(features, n_columns)
    coded = categorical_columns(rows)
    categories = dict(zip(coded, known or [rows.iloc[:, at].cat.categories for at in coded], strict=False))
    is_exact = not isinstance(rows, np.ndarray) or rows.dtype == np.float64
    out = numbers(rows, columns, float if is_exact else np.float32, categories=categories)
    if variant.any():
        out[:, variant == 1] = np.where(np.abs(out[:, variant == 1]) <= _ZERO, np.nan, out[:, variant == 1])
        out[:, variant == 2] = np.trunc(out[:, variant == 2])
    return out
