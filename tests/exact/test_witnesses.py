"""A call with many rows asks the model about a few of them, and must still notice a misreading that touches any."""

import re

import numpy as np
import pandas as pd
import pytest
from lightgbm import Booster, LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import shapband
from shapband.adapters import lightgbm, sklearn
from shapband.adapters.predictor import Predictor
from shapband.adapters.structure import numbers

N_ROWS = 5000
QUIET = {"n_estimators": 4, "num_leaves": 12, "verbose": -1, "n_jobs": 1}


@pytest.fixture
def rows():
    """With a few missing cells and zeros, so that a wrong rule for them touches few rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 4))
    y = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + X[:, 3]
    X[rng.random(X.shape) < 0.001] = np.nan
    X[rng.random(X.shape) < 0.001] = 0
    return X, y


def n_predicted(monkeypatch, model, X):
    sizes, call = [], Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda self, rows: sizes.append(len(rows)) or call(self, rows))
    shapband.explain(model, X, method="tree")
    return sum(sizes)


def edited(booster, field, change, rng):
    """The model with one number of one tree changed."""
    lines = re.sub("tree_sizes=.*\n", "", booster.model_to_string()).split("\n")
    at = rng.choice([at for at, line in enumerate(lines) if line.startswith(f"{field}=")])
    cells = lines[at].partition("=")[2].split()
    place = rng.integers(len(cells))
    cells[place] = str(change(cells[place], rng))
    lines[at] = f"{field}={' '.join(cells)}"
    return Booster(model_str="\n".join(lines))


MISREADINGS = {
    "threshold": ("threshold", lambda cell, rng: float(cell) + rng.normal(scale=0.003)),
    "side for missing cells": ("decision_type", lambda cell, rng: int(cell) ^ 2),
    "zero as missing": ("decision_type", lambda cell, rng: ~int(cell) & 2 | 4),
    "leaf": ("leaf_value", lambda cell, rng: float(cell) + 1e-6),
}


@pytest.mark.parametrize("kind", MISREADINGS)
def test_a_planted_misreading_is_found_whenever_it_touches_a_row(monkeypatch, rows, kind):
    X, y = rows
    booster, rng, read = LGBMRegressor(**QUIET).fit(X, y).booster_, np.random.default_rng(0), lightgbm._read
    if kind == "zero as missing":  # which only zeros must expose
        X = np.nan_to_num(X)
    assert n_predicted(monkeypatch, booster, X) < N_ROWS / 6
    touched = []
    for trial in range(50):
        model, as_read = [booster, edited(booster, *MISREADINGS[kind], rng)][:: 1 if trial % 2 else -1]
        monkeypatch.setattr(lightgbm, "_read", lambda _, header, as_read=as_read: read(as_read, header))
        if count := np.count_nonzero(model.predict(X) != as_read.predict(X)):
            touched.append(count)
            with pytest.raises(ValueError, match="rows that were tried"):
                shapband.explain(model, X if trial % 4 < 2 else pd.DataFrame(X))
    assert len(touched) > 15
    assert min(touched) <= 2 or kind == "leaf"


def test_a_wrong_precision_is_found_among_cells_that_it_rounds_alike(monkeypatch):
    X = np.arange(N_ROWS)[:, None] % 2.0
    model = DecisionTreeRegressor().fit(X, X[:, 0])
    X[[100, 2000, 4000], 0] = 0.5, 0.5 + 1e-6, 0.5
    monkeypatch.setattr(sklearn, "_encode", lambda _, rows, features: numbers(rows, features, np.float16))
    with pytest.raises(ValueError, match=r"1 of .* rows that were tried"):
        shapband.explain(model, X)


def test_witnesses_leave_the_values_as_they_are(rows):
    X, y = rows
    X[7, 0], X[8, 1] = np.inf, -np.inf
    model = LGBMClassifier(**QUIET).fit(X, np.digitize(y, [-1, 1]))
    result = shapband.explain(model, X, X[:50], method="tree")
    np.testing.assert_allclose(result.prediction, model.predict(X, raw_score=True), rtol=0, atol=1e-12)


def with_own_predict(X, y):
    model = LGBMRegressor(**QUIET).fit(X, y)
    model.predict = model.predict
    return model


@pytest.mark.parametrize(
    "fit",
    [
        with_own_predict,
        lambda X, y: LGBMClassifier(pred_early_stop=True, **QUIET).fit(X, y > 0),
        lambda X, y: LGBMRegressor(**QUIET).fit(np.abs(X).round(), np.abs(X[:, 0]) > 1, categorical_feature=[0]),
        lambda X, y: XGBRegressor(n_estimators=2, max_depth=2, missing=-999).fit(X, y),
        lambda X, y: RandomForestClassifier(1, max_leaf_nodes=200, random_state=0).fit(X, y > 0),
    ],
)
def test_every_row_is_predicted_where_the_argument_does_not_hold(monkeypatch, rows, fit):
    assert n_predicted(monkeypatch, fit(*rows), rows[0]) > N_ROWS


def test_one_wrong_row_of_a_subclass_is_found(rows):
    class WithARule(LGBMRegressor):
        def predict(self, X, **options):
            return super().predict(X, **options) + (X[:, 0] == 0.123)

    X, y = rows
    model = WithARule(**QUIET).fit(X, y)
    X[1234, 0] = 0.123
    with pytest.raises(ValueError, match="1 of 5000 rows"):
        shapband.explain(model, X, X[:20], method="tree")


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_long_table_is_left_as_it_is_and_its_result_holds_a_copy(order):
    X = np.asarray(np.random.default_rng(0).normal(size=(N_ROWS, 60)), order=order)
    X[-1, -1] = np.nan
    before = X.copy()
    result = shapband.explain(LGBMRegressor(**QUIET).fit(X[:500], X[:500, 0]), X)
    np.testing.assert_array_equal(X, before)
    X[:] = 0
    np.testing.assert_array_equal(result.feature_values, before)
    assert np.argwhere(result.feature_texts == "").tolist() == [[N_ROWS - 1, 59]]
