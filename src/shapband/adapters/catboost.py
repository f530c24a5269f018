"""CatBoost's models, with symmetric trees or not."""

import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from shapband.adapters import Adapter, Input, Inputs, Scales
from shapband.adapters.catboost_combinations import read_combined
from shapband.adapters.links import Link, identity, sigmoid, softmax
from shapband.adapters.structure import (
    DOUBLE,
    Ensemble,
    NotUnderstood,
    Structure,
    Trees,
    numbers,
)
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a

Dump = dict[str, Any]

_WHY_COMBINED = "it splits on combinations of categorical columns, which max_ctr_complexity=1 prevents"


class CatBoostAdapter(Adapter):
    title = "CatBoost"
    knows_links = is_booster = True
    threaded_methods = ("predict", "predict_proba", "predict_log_proba")

    @staticmethod
    def handles(model: Any) -> bool:
        return is_a(model, "catboost", "CatBoost")

    def stored_names(self) -> Any:
        return getattr(self.model, "feature_names_", None)

    def inputs(self) -> Inputs:
        """CatBoost keeps only hashes of its labels, and refuses missing ones."""
        texts = {*self.model.get_cat_feature_indices(), *self.model.get_text_feature_indices()}
        columns = range(len(self.model.feature_names_))
        return Inputs(each=[Input("text", blank="") if at in texts else Input("number") for at in columns])

    def is_poisson(self) -> bool:
        return self.model.get_all_params().get("loss_function") == "Poisson"

    def scales(self, classes: list[Any] | None) -> Scales:
        predict = self.model.predict
        if is_a(self.model, "catboost", "CatBoostRanker"):
            return Scales(predict, predict)
        margin = partial(predict, prediction_type="RawFormulaVal")
        return Scales(partial(predict, prediction_type="Probability") if classes else predict, margin)

    def structure(self, scale: str) -> Structure | None:
        return _read(self.model) if scale == "margin" or self.inverse_link() is identity else None

    def inverse_link(self) -> Link | None:
        model = self.model
        if self.classes() or is_a(model, "catboost", "CatBoostClassifier"):
            return softmax if model.get_all_params().get("loss_function") == "MultiClass" else sigmoid
        kind = model._get_default_prediction_type() if is_a(model, "catboost", "CatBoostRegressor") else "RawFormulaVal"
        return identity if kind == "RawFormulaVal" else np.exp if kind == "Exponent" else None

    def checksum(self) -> Any:
        if not self.model.is_fitted():
            return None
        leaves = zlib.crc32(self.model.get_leaf_values())
        return self.model.get_metadata().get("model_guid", ""), self.model.get_scale_and_bias(), leaves

    @staticmethod
    def wrote(start: bytes) -> bool:
        is_dump = start.lstrip().startswith(b"{") and (b'"ctr_data"' in start or b'"features_info"' in start)
        return is_dump or start.startswith(b"CBM1")

    @staticmethod
    def load(path: Path, require: Callable[..., Any]) -> Any:
        catboost = require("catboost", "A CatBoost model")
        with path.open("rb") as file:
            form = "cbm" if file.read(4) == b"CBM1" else "json"
        classes = catboost.CatBoost().load_model(str(path), form).classes_
        kind = catboost.CatBoostClassifier if len(classes) else catboost.CatBoostRegressor
        return kind().load_model(str(path), form)

    @staticmethod
    def rows_of(data: Any, argument: str) -> tuple[Any, Any] | None:
        import pandas as pd

        if not is_a(data, "catboost", "Pool"):
            return None
        coded = (
            data.get_cat_feature_indices() or data.get_text_feature_indices() or data.get_embedding_feature_indices()
        )
        if coded or data.is_quantized():
            raise TypeError(
                f"{argument} is a Pool that is quantized or has categories or text, so CatBoost cannot give its rows "
                "back. Pass the rows that it was made from."
            )
        rows, names, baseline = data.get_features(), data.get_feature_names(), data.get_baseline()
        is_named = all(names) and names != [str(at) for at in range(len(names))]
        return pd.DataFrame(rows, columns=names) if is_named else rows, baseline if np.size(baseline) else None

    def sets_own_threads(self) -> bool:
        return True

    def limit_threads(self, threads: int) -> None:
        """CatBoost takes its number of threads only as an argument of each call."""
        for name in filter(partial(hasattr, self.model), self.threaded_methods):
            setattr(self.model, name, partial(getattr(self.model, name), thread_count=threads))


ADAPTER = CatBoostAdapter


# Reading the trees


def _read(model: Any) -> Ensemble | None:
    import catboost

    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise NotUnderstood("it has text or embedding features")
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        try:
            model.save_model(path, format="json")
        except catboost.CatBoostError as error:
            raise NotUnderstood(f"CatBoost cannot write it out ({error})") from error
        dump = json.loads(path.read_bytes())
    features = _SplitFeatures(dump["features_info"])
    scale, bias = model.get_scale_and_bias()
    if "oblivious_trees" in dump:
        trees = [_symmetric(tree, features, scale) for tree in dump["oblivious_trees"]]
    else:
        trees = [_nested(tree, features, scale) for tree in dump["trees"]]
    if not trees:
        return None
    columns = np.array([about["flat_feature_index"] for about in features.floats], np.intp)
    encode = partial(_encode, columns, _stumps(dump, features.stumps) if features.stumps else None)
    offset = np.zeros(trees[0].values.shape[1]) + bias
    combined = partial(read_combined, dump, scale, offset) if any(len(one) > 1 for one in features.sources) else None
    sources = features.sources, features.credited
    return Ensemble(Trees.join(trees), offset, encode, DOUBLE, *sources, _WHY_COMBINED, combined)


class _SplitFeatures:
    """The numeric columns, and after them a feature of zeros and ones for each split that looks at categories."""

    def __init__(self, about: Dump) -> None:
        self.floats, categorical = about.get("float_features", []), about.get("categorical_features", [])
        self.sources = [[one["flat_feature_index"]] for one in self.floats]
        self.credited = list(self.sources)
        self.stumps: list[Dump] = []
        self._places: dict[int, int] = {}

        def column(element: Dump) -> int:
            if "cat_feature_index" in element:
                return categorical[element["cat_feature_index"]]["flat_feature_index"]
            return self.floats[element["float_feature_index"]]["flat_feature_index"]

        def combination(parts: list[Dump]) -> tuple[list[int], list[int]]:
            """CatBoost credits the whole categorical columns, not the numeric or one-hot splits combined with them."""
            whole = [part for part in parts if part["combination_element"] == "cat_feature_value"]
            return [column(part) for part in parts], [column(part) for part in whole]

        # Splits are numbered through all numeric borders, then one-hot values, then borders of target statistics.
        alone = [
            *([one["flat_feature_index"]] for one in self.floats for _ in one.get("borders") or []),
            *([one["flat_feature_index"]] for one in categorical for _ in one.get("values", [])),
        ]
        self._columns = [
            *((columns, columns) for columns in alone),
            *(combination(one["elements"]) for one in about.get("ctrs", []) for _ in one["borders"]),
        ]

    def read(self, split: Dump) -> tuple[int, float, bool]:
        """The feature, the threshold, and whether a missing value goes right."""
        if split["split_type"] == "FloatFeature":
            at = split["float_feature_index"]
            return at, float(np.float32(split["border"])), self.floats[at]["nan_value_treatment"] == "AsTrue"
        number = split["split_index"]
        if number not in self._places:
            self._places[number] = len(self.sources)
            sources, credited = self._columns[number]
            self.sources.append(sources)
            self.credited.append(credited)
            self.stumps.append(split)
        return self._places[number], 0.5, False


def _stumps(dump: Dump, splits: list[Dump]) -> Any:
    """A model with one tree for each of these splits, so that CatBoost itself hashes and counts the categories."""
    import catboost

    tables = dump.get("ctr_data", {})
    if any(isinstance(cell, float) and cell % 1 for table in tables.values() for cell in table["hash_map"]):
        raise NotUnderstood("its categories are coded by target means, which CatBoost rounds when it reads a dump")
    stumps = {
        "features_info": dump["features_info"],
        "ctr_data": tables,
        "oblivious_trees": [{"leaf_values": [0, 1], "leaf_weights": [1, 1], "splits": [split]} for split in splits],
        "scale_and_bias": [1, [0]],
    }
    with TemporaryDirectory() as folder:
        path = Path(folder, "stumps.json")
        path.write_text(json.dumps(stumps))
        return catboost.CatBoost().load_model(path, format="json")


def _symmetric(dump: Dump, features: _SplitFeatures, scale: float) -> Trees:
    """Level by level, with the last split at the root, so that the leaves stand in CatBoost's order."""
    splits = [features.read(split) for split in reversed(dump["splits"] or [])]
    n_leaves = 1 << len(splits)
    feature, threshold, missing_right = np.repeat([*splits, (0, 0, False)], 1 << np.arange(len(splits) + 1), axis=0).T
    leaves = scale * np.reshape(dump["leaf_values"], (n_leaves, -1))
    weights = np.array(dump.get("leaf_weights") or np.zeros(n_leaves), float)
    cover = np.concatenate([weights.reshape(1 << level, -1).sum(axis=1) for level in range(len(splits) + 1)])
    left = np.concatenate([2 * np.arange(n_leaves - 1) + 1, np.full(n_leaves, -1)])
    values = np.concatenate([np.zeros((n_leaves - 1, leaves.shape[1])), leaves])
    return Trees(left, left + 1, feature.astype(np.intp), threshold, missing_right == 1, cover, values)


def _nested(dump: Dump, features: _SplitFeatures, scale: float) -> Trees:
    nodes, children = [dump], []
    for node in nodes:
        children.append(len(nodes) if "split" in node else -1)
        nodes += [node["left"], node["right"]] if "split" in node else []
    left = np.array(children)
    splits = [features.read(node["split"]) if "split" in node else (0, 0, False) for node in nodes]
    feature, threshold, missing_right = np.array(splits, float).T
    values = np.zeros((len(nodes), np.size(nodes[-1]["value"])))
    cover = np.zeros(len(nodes))
    for i, node in reversed(list(enumerate(nodes))):
        values[i] = node.get("value", 0)
        cover[i] = node.get("weight", 0) if left[i] < 0 else cover[left[i]] + cover[left[i] + 1]
    return Trees(left, left + 1, feature.astype(np.intp), threshold, missing_right == 1, cover, scale * values)


def _encode(columns: Ints, stumps: Any, rows: Any, features: Ints) -> Floats:
    is_numeric = features < len(columns)
    out = np.empty((rows.shape[0], len(features)), order="F")
    out[:, is_numeric] = numbers(rows, columns[features[is_numeric]], np.float32)
    if not is_numeric.all():
        out[:, ~is_numeric] = stumps.calc_leaf_indexes(rows)[:, features[~is_numeric] - len(columns)]
    return out
