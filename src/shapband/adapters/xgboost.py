"""XGBoost's `Booster` and its scikit-learn wrappers."""

import json
import struct
import warnings
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from shapband.adapters import Adapter, Input, Inputs, Predict, Scales
from shapband.adapters.links import Link, identity, sigmoid, softmax
from shapband.adapters.structure import (
    SINGLE,
    Ensemble,
    Linear,
    Structure,
    Trees,
    categorical_columns,
    numbers,
    plain,
)
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a, listed

_SUMS = (
    "reg:squarederror",
    "reg:squaredlogerror",
    "reg:pseudohubererror",
    "reg:absoluteerror",
    "rank:ndcg",
    "rank:map",
    "rank:pairwise",
)
"""The objectives whose prediction is known to be the sum of the trees."""
_PROBABILITIES = "binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"
"""The objectives that turn a margin into probabilities."""
_EXPONENTIALS = "count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"


class XGBoostAdapter(Adapter):
    title = "XGBoost"
    knows_links = is_booster = True

    def __init__(self, model: Any) -> None:
        self.model, self.is_native = model, is_a(model, "xgboost", "Booster")

    @staticmethod
    def handles(model: Any) -> bool:
        return is_a(model, "xgboost", "Booster") or is_a(model, "xgboost.sklearn", "XGBModel")

    @property
    def booster(self) -> Any:
        return self.model if self.is_native else self.model.get_booster()

    @cached_property
    def _config(self) -> tuple[str, int, int]:
        """The objective, and the numbers of targets and classes."""
        learner = json.loads(self.booster.save_config())["learner"]
        sizes = learner["learner_model_param"]
        return learner["objective"]["name"], int(sizes["num_target"]), int(sizes["num_class"])

    def stored_names(self) -> Any:
        return self.model.feature_names if self.is_native else super().stored_names()

    @staticmethod
    def stored_name(column: Any) -> str:
        return " ".join(map(str, column)) if isinstance(column, tuple) else str(column)

    def inputs(self) -> Inputs:
        booster = self.booster
        each = [Input("number")] * booster.num_features()
        if "c" in (booster.feature_types or ()):
            for at, stored in _training_categories(_Dump(booster)).items():
                each[at] = Input("category", confirm=stored.confirm) if stored.confirm else stored
            columns = zip(booster.feature_names or range(len(each)), booster.feature_types, each, strict=True)
            if coded := [name for name, kind, one in columns if kind == "c" and one.kind == "number"]:
                warnings.warn(
                    f"The model keeps no labels for its categorical columns {listed(coded)}, so their cells are taken "
                    "for the codes 0, 1, 2... that it was fitted on. XGBoost 3.1 and later keep a frame's labels.",
                    stacklevel=1,
                )
        return Inputs(each=each)

    def classes(self) -> list[Any] | None:
        if not self.is_native:
            return super().classes()
        objective, n_targets, n_classes = self._config
        count = 2 if objective.startswith("binary") and n_targets == 1 else n_classes
        return list(range(count)) if count > 1 else None

    def is_poisson(self) -> bool:
        return self._config[0] == "count:poisson"

    def scales(self, classes: list[Any] | None) -> Scales:
        model, objective = self.model, self._config[0]
        margin = partial(_predict, model, True) if self.is_native else self._method("predict", output_margin=True)
        if classes and objective not in _PROBABILITIES:
            return Scales(None, margin)
        if not self.is_native:
            return Scales(self._method("predict_proba" if classes else "predict"), margin)
        if objective == "multi:softmax":  # for which a Booster predicts labels
            return Scales(partial(_softmax, margin), margin)
        return Scales(partial(_predict, model, False), margin)

    def _method(self, name: str, **options: Any) -> Predict:
        method = getattr(self.model, name)
        if self.predicts_its_own_way() or name in vars(self.model):
            return partial(method, **options)
        return partial(_call_wrapper, self.model, partial(method, **options))

    def structure(self, scale: str) -> Structure | None:
        objective, n_targets, _ = self._config
        # Several quantiles are sorted before they are returned, from XGBoost 3.4 on.
        predicts_a_sum = objective in _SUMS or (objective == "reg:quantileerror" and n_targets == 1)
        if scale != "margin" and (self.classes() or not predicts_a_sum):
            return None
        return _read(self.booster, None if self.is_native else self.model)

    def has_plain_trees(self) -> bool:
        """A number that stands for a missing cell is an exception to every threshold."""
        missing = getattr(self.model, "missing", None)
        return self._is_unaltered and (missing is None or np.isnan(missing))

    def inverse_link(self) -> Link | None:
        objective = self._config[0]
        if objective in _PROBABILITIES:
            return softmax if objective.startswith("multi") else sigmoid
        return np.exp if objective in _EXPONENTIALS else identity if objective in _SUMS else None

    def replaced_by_offset(self) -> Floats:
        """A base margin takes the place of the base score."""
        import xgboost

        ask = partial(self.booster.predict, output_margin=True, validate_features=False)
        blank = np.full((1, self.booster.num_features()), np.nan)
        usual = ask(xgboost.DMatrix(blank)).astype(float).ravel()
        return usual - ask(xgboost.DMatrix(blank, base_margin=np.zeros((1, len(usual))))).ravel()

    def checksum(self) -> Any:
        return zlib.crc32(self.booster.save_raw())

    @staticmethod
    def wrote(start: bytes) -> bool:
        return start.lstrip().startswith(b"{") and b"learner" in start

    @staticmethod
    def load(path: Path, require: Callable[..., Any]) -> Any:
        content = bytearray(path.read_bytes())
        # A model stopped early through scikit-learn's interface predicts as it did there: with the trees up to its
        # best round. Slicing the booster to those would lose its labels.
        stopped_early = b"best_iteration" in content
        xgboost = require("xgboost", "An XGBoost model", without=[] if stopped_early else ["sklearn"])
        booster = xgboost.Booster(model_file=content)
        if not stopped_early or not booster.attr("scikit_learn"):
            return booster
        kind = json.loads(booster.attr("scikit_learn")).get("_estimator_type")
        model = {"classifier": xgboost.XGBClassifier, "regressor": xgboost.XGBRegressor}.get(kind, xgboost.XGBRanker)()
        model.load_model(content)
        return model

    @staticmethod
    def rows_of(data: Any, argument: str) -> tuple[Any, Any] | None:
        import pandas as pd

        if is_a(data, "xgboost", "QuantileDMatrix", "ExtMemQuantileDMatrix"):
            raise TypeError(f"{argument} is a QuantileDMatrix, which keeps only bins. Pass the rows it was made from.")
        if not is_a(data, "xgboost", "DMatrix"):
            return None
        stored = data.get_data().tocoo()
        rows: Any = np.full((data.num_row(), data.num_col()), np.nan, np.float32)  # where no cell is stored
        rows[stored.row, stored.col] = stored.data
        if data.feature_names:
            rows = pd.DataFrame(rows, columns=data.feature_names)
            if "c" in (data.feature_types or ()):
                for name, labels in data.get_categories(export_to_arrow=True).to_arrow() or ():
                    if labels is not None:
                        rows[name] = pd.Categorical.from_codes(rows[name].fillna(-1).astype(int), labels.to_pylist())
        margin = data.get_base_margin()
        return rows, margin.reshape(len(rows), -1) if margin.size else None

    def sets_own_threads(self) -> bool:
        return self.is_native or super().sets_own_threads()

    def limit_threads(self, threads: int) -> None:
        if self.is_native:
            self.model.set_param("nthread", threads)
        else:
            super().limit_threads(threads)


ADAPTER = XGBoostAdapter


def _predict(booster: Any, margin: bool, rows: Any) -> Any:
    import xgboost

    names = None if hasattr(rows, "columns") else booster.feature_names
    return booster.predict(xgboost.DMatrix(rows, enable_categorical=True, feature_names=names), output_margin=margin)


def _call_wrapper(model: Any, method: Any, rows: Any) -> Any:
    """A frame of plain numbers with the model's own columns goes as an array, which saves 40 microseconds a column."""
    if is_a(rows, "pandas", "DataFrame") and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in {*rows.dtypes}):
        booster = model.get_booster()
        if rows.columns.tolist() == booster.feature_names and "c" not in (booster.feature_types or ()):
            with np.errstate(over="ignore"):
                return method(rows.to_numpy(np.float32), validate_features=False)
    return method(rows)


def _softmax(margin: Predict, rows: Any) -> Floats:
    return softmax(margin(rows).astype(float))


# Reading the trees


def _read(booster: Any, wrapper: Any) -> Structure | None:
    import xgboost

    dump = _Dump(booster)
    missing = np.nan if wrapper is None or wrapper.missing is None else wrapper.missing

    # How a stored base score becomes a margin depends on the objective and the version. So ask: the margin of a row
    # with nothing in it, less what the first round's trees give that row.
    blank = xgboost.DMatrix(np.full((1, booster.num_features()), np.nan))
    ask = partial(booster.predict, blank, output_margin=True, validate_features=False)
    rounds = dump.first("iteration_indptr[")
    if rounds is None:  # gblinear
        offset = ask().ravel().astype(float)
        slopes = np.array(dump.first("weights["), float).reshape(-1, len(offset))[:-1]
        return Linear(slopes, offset, partial(_encode_linear, missing), SINGLE)

    # After early stopping, only the wrappers leave out the later rounds.
    n_trees = rounds[wrapper.best_iteration + 1] if hasattr(wrapper, "best_iteration") else rounds[-1]
    if not n_trees:
        return None
    trees, offset = _trees(dump, n_trees), ask(iteration_range=(0, 1)).ravel().astype(float)
    for node, output in zip(trees.roots[: rounds[1]], trees.outputs, strict=False):
        while trees.left[node] >= 0:
            node = trees.right[node] if trees.missing_right[node] else trees.left[node]
        offset[output : output + trees.values.shape[1]] -= trees.values[node]
    known = {at: list(stored.labels or ()) for at, stored in _training_categories(dump).items()}
    return Ensemble(trees, offset, partial(_encode, missing, known), SINGLE)


def _trees(dump: "_Dump", n_trees: int) -> Trees:
    def joined(name: str) -> Any:
        return dump.joined(name, n_trees)[0]

    left, sizes = dump.joined("left_children", n_trees)
    right, conditions, roots = joined("right_children"), joined("split_conditions").astype(float), _starts(sizes)
    width, weights = int(dump.first("size_leaf_vectorS")), dump.first("weight_drop[")
    if width <= 1:
        values = conditions[:, None]
    elif dump.first("leaf_weights[") is None:
        values = joined("base_weights").reshape(-1, width)
    else:
        leaves, lengths = dump.joined("leaf_weights", n_trees)
        values = leaves.reshape(-1, width)[np.where(left < 0, right + _starts(lengths // width).repeat(sizes), 0)]
    if weights is not None:
        values = values * np.array(weights[:n_trees], float).repeat(sizes)[:, None]

    categories = {}
    nodes, counts = dump.joined("categories_nodes", n_trees)
    if len(nodes):
        codes, lengths = dump.joined("categories", n_trees)
        starts = joined("categories_segments") + _starts(lengths).repeat(counts)
        each = zip(nodes + roots.repeat(counts), starts, joined("categories_sizes"), strict=True)
        categories = {node: codes[start : start + size] for node, start, size in each}
    shift, cover = roots.repeat(sizes), joined("sum_hessian")
    return Trees(
        left + shift * (left >= 0),
        right + shift,
        joined("split_indices"),
        # XGBoost goes left strictly below the threshold.
        np.nextafter(conditions, -np.inf),
        joined("default_left") == 0,
        cover if len(cover) else np.zeros(len(left)),
        values,
        categories,
        roots,
        np.array(dump.first("tree_info[")[:n_trees]),
    )


def _starts(sizes: Ints) -> Ints:
    return sizes.cumsum() - sizes


def _training_categories(dump: "_Dump") -> dict[int, Input]:
    """Each categorical column's labels, which XGBoost 3.1 and later keep. Garbled ones come with `confirm`."""
    known = {}
    for column, stored in enumerate((dump.first("cats{") or {}).get("enc", [])):
        if len(offsets := stored.get("offsets", [])):
            text = stored.get("utf8_bytes", stored.get("values")).tobytes()  # the first since 3.5
            labels = tuple(text[start:stop].decode(errors="replace") for start, stop in pairwise(offsets))
            is_whole = text.isascii() or "utf8_bytes" in stored
            confirm = None if is_whole else partial(_confirm_labels, text, np.diff(offsets).tolist())
            known[column] = Input("category", labels, takes_missing=True, confirm=confirm)
        elif len(stored.get("values", [])):
            known[column] = Input("category", tuple(stored["values"].tolist()), takes_missing=True)
    return known


def _confirm_labels(stored: bytes, sizes: list[int], labels: list[str]) -> None:
    """XGBoost 3.1 and 3.2 measure labels in characters but store bytes, which cuts up all after a non-ASCII one."""
    fits = sizes in ([len(label) for label in labels], [len(label.encode()) for label in labels])
    if not (fits and "".join(labels).encode().startswith(stored)):
        raise ValueError(
            f"XGBoost's file does not keep non-ASCII labels whole, so the tables must hold the very {len(sizes)} "
            "labels that the model was fitted on. Give the training table as --background."
        )


def _encode(missing: float, known: dict[int, list[Any]], rows: Any, features: Ints) -> Floats:
    rows = plain(rows)
    categories = {at: rows.iloc[:, at].cat.categories for at in categorical_columns(rows)}
    # XGBoost garbles names that are not ASCII as it stores them. It can then match only the order of training.
    categories |= {at: known[at] for at, own in categories.items() if at in known and own.isin(known[at]).all()}
    out = numbers(rows, features, np.float32, np.nan, categories)
    if not np.isnan(missing):
        out[out == np.float32(missing)] = np.nan
    return out


def _encode_linear(missing: float, rows: Any, features: Ints) -> Floats:
    return np.nan_to_num(_encode(missing, {}, rows, features))


# The part of Universal Binary JSON that XGBoost writes. Its arrays are read in place, unlike those of a text dump.


_NUMBERS = {ord(tag): struct.Struct(">" + code) for tag, code in zip("iUIlLdD", "bBhiqfd", strict=True)}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}


class _Dump:
    """A saved booster. Its members are found by their keys, since parsing every tree would take four times as long."""

    def __init__(self, booster: Any) -> None:
        self.data = booster.save_raw("ubj")
        del self.data[: self.data.index(b"gradient_booster{")]

    def first(self, key: str) -> Any:
        """`key` ends in the tag that opens the value. None if there is no such member."""
        at = self.data.find(key.encode())
        return None if at < 0 else _value(self.data, at + len(key) - 1)[0]

    def joined(self, name: str, n_trees: int) -> tuple[Any, Ints]:
        """The first trees' arrays of this name, end to end, and the length of each."""
        data, key, number, at = self.data, f"{name}[$".encode(), _NUMBERS[ord("U")], 0
        pieces: list[bytes] = []
        while len(pieces) < n_trees and (at := data.find(key, at)) >= 0:
            number = _NUMBERS[data[at + len(key)]]
            count, at = _value(data, at + len(key) + 2)
            pieces.append(data[at : at + count * number.size])
            at += count * number.size
        return np.frombuffer(b"".join(pieces), number.format), np.array([*map(len, pieces)], np.intp) // number.size


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """What starts at `at`, and where the next thing starts."""
    tag, at = data[at], at + 1
    if tag in _NUMBERS:
        return _NUMBERS[tag].unpack_from(data, at)[0], at + _NUMBERS[tag].size
    if tag == ord("S"):
        return _text(data, at)
    if tag == ord("{"):
        members = {}
        while data[at] != ord("}"):
            key, at = _text(data, at)
            members[key], at = _value(data, at)
        return members, at + 1
    if tag == ord("[") and data[at] == ord("$"):
        number, (count, at) = _NUMBERS[data[at + 1]], _value(data, at + 3)
        return np.frombuffer(data, number.format, count, at), at + count * number.size
    if tag == ord("[") and data[at] == ord("#"):
        count, at = _value(data, at + 1)
        items = [None] * count
        for i in range(count):
            items[i], at = _value(data, at)
        return items, at
    return _CONSTANTS[tag], at


def _text(data: bytes, at: int) -> tuple[str, int]:
    length, at = _value(data, at)
    return data[at : at + length].decode(errors="replace"), at + length
