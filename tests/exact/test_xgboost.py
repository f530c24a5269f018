import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy import sparse

import shapband

TOL = 5e-6  # XGBoost adds in single precision


def margin(model):
    return partial(model.predict, output_margin=True)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("regression", {}),
        (
            "regression",
            {"objective": "reg:absoluteerror", "grow_policy": "lossguide", "max_depth": 0, "max_leaves": 30},
        ),
        ("regression", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.5, 0.9]}),
        ("regression", {"objective": "reg:pseudohubererror", "base_score": -3.5}),
        ("regression", {"tree_method": "exact", "gamma": 5}),
        ("regression", {"tree_method": "approx", "num_parallel_tree": 3, "subsample": 0.5}),
        ("regression", {"booster": "dart", "rate_drop": 0.5}),
        ("regression", {"gamma": 1e9}),
        ("positive", {"objective": "count:poisson"}),
        ("positive", {"objective": "reg:tweedie"}),
        ("positive", {"objective": "reg:gamma"}),
        ("positive", {"objective": "survival:cox"}),
        ("share", {"objective": "reg:logistic"}),
        ("targets", {}),
        ("targets", {"multi_strategy": "multi_output_tree"}),
        ("binary", {"scale_pos_weight": 3}),
        ("binary", {"objective": "binary:logitraw"}),
        ("binary", {"objective": "binary:hinge"}),
        ("classes", {}),
        ("classes", {"objective": "multi:softmax", "num_parallel_tree": 2}),
        ("classes", {"booster": "dart", "rate_drop": 0.5, "normalize_type": "forest"}),
        ("classes", {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_equals_brute_force(check, data, task, options):
    X, y = data(task, missing=True)
    kind = xgb.XGBClassifier if task in ("binary", "classes") else xgb.XGBRegressor
    model = kind(n_estimators=6, n_jobs=1, **options).fit(X, y)
    check(model, X[:40], X[-12:], margin(model), tol=TOL, scale="margin")
    check(model.get_booster(), X[:40], X[-12:], margin(model), tol=TOL, scale="margin", n=1)


def test_forests_rankers_and_linear_boosters(check, data):
    X, y = data("classes", missing=True)
    forest = xgb.XGBRFClassifier(n_estimators=4, n_jobs=1).fit(X, y)
    check(forest, X[:40], X[-12:], margin(forest), tol=TOL)
    ranker = xgb.XGBRanker(n_estimators=4, n_jobs=1).fit(X, y, qid=np.arange(len(X)) // 20)
    check(ranker, X[:40], X[-12:], ranker.predict, tol=TOL)
    linear = xgb.XGBClassifier(n_estimators=4, booster="gblinear", n_jobs=1).fit(X, y)
    check(linear, X[:40], X[-12:], margin(linear), method="linear", tol=TOL)


def test_after_early_stopping_each_form_uses_the_trees_of_its_own_predict(check, data):
    X, y = data("classes")
    model = xgb.XGBClassifier(learning_rate=1, early_stopping_rounds=3, num_parallel_tree=2, n_jobs=1)
    booster = model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])], verbose=False).get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    check(model, X[:40], X[-12:], margin(model), tol=TOL)
    check(booster, X[:40], X[-12:], lambda rows: booster.predict(xgb.DMatrix(rows), output_margin=True), tol=TOL)


@pytest.mark.parametrize("marker", [-999, 0, 0.1])
def test_a_number_that_stands_for_missing(check, data, marker):
    X, y = data(missing=True)
    X = np.nan_to_num(X, nan=marker)
    model = xgb.XGBRegressor(n_estimators=6, missing=marker, n_jobs=1).fit(X, y)
    check(model, X[:40], X[-12:], model.predict, tol=TOL)


def test_what_a_sparse_matrix_leaves_out_is_missing(check, data):
    X, y = data(missing=True)
    X = sparse.csr_matrix(np.nan_to_num(X))
    model = xgb.XGBRegressor(n_estimators=6, n_jobs=1).fit(X, y)
    assert not np.allclose(model.predict(X), model.predict(X.toarray()))
    check(model, X[:40], X[-12:], model.predict, tol=TOL)


def test_values_on_and_beside_thresholds(check, data):
    model = xgb.XGBRegressor(n_estimators=6, n_jobs=1).fit(*data())
    trees = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    feature, threshold, left = (
        np.hstack([t[k] for t in trees]) for k in ("split_indices", "split_conditions", "left_children")
    )
    rng = np.random.default_rng(0)
    X = np.array([rng.choice(np.float32(threshold[(feature == column) & (left >= 0)]), 200) for column in range(5)]).T
    X = X * (1 + rng.choice([-1e-7, -1e-12, 0, 1e-12], X.shape))
    check(model, X[:180], X[180:], model.predict, tol=TOL)


@pytest.mark.parametrize("one_hot_below", [1, 100])
@pytest.mark.parametrize("task", ["regression", "classes"])
def test_categories_in_any_order(check, frame, task, one_hot_below):
    X, y = frame(task)
    kind = xgb.XGBClassifier if task == "classes" else xgb.XGBRegressor
    model = kind(n_estimators=6, enable_categorical=True, max_cat_to_onehot=one_hot_below, n_jobs=1).fit(X, y)
    check(model, X[:40], X[-12:], margin(model), tol=TOL)
    X["c"] = X.c.cat.remove_unused_categories().cat.reorder_categories(sorted(X.c.dropna().unique()))
    X["b"] = X.b.cat.reorder_categories(list(X.b.cat.categories)[::-1])
    check(model, X[:40], X[-12:], margin(model), tol=TOL)


def test_categories_that_are_not_ascii(check, frame):
    X, y = frame()
    X["c"] = X.c.cat.rename_categories({"oak": "chêne", "ash": "梣"})
    model = xgb.XGBRegressor(n_estimators=6, enable_categorical=True, n_jobs=1).fit(X, y)
    check(model, X[:40], X[-12:], model.predict, tol=TOL)


def test_leaves_that_rounding_swallows_are_not_called_exact(data):
    X, y = data()
    model = xgb.XGBRegressor(n_estimators=300, max_depth=2, n_jobs=1).fit(X, y + 1e6)
    with pytest.raises(ValueError, match="disagrees"):
        shapband.explain(model, X[:40], X[-12:], method="tree")


def test_category_codes_in_an_array(check, data):
    X, y = data(missing=True)
    model = xgb.XGBRegressor(n_estimators=6, enable_categorical=True, feature_types=list("qqcqq"), n_jobs=1).fit(X, y)
    X[:3, 2] = 99, -1, 1.5
    check(model, X[:40], X[-12:], model.predict, tol=TOL)


@pytest.mark.parametrize(("task", "output"), [("binary", 0), ("binary", 1), ("classes", "all"), ("classes", 2)])
def test_the_probability_beside_a_margin_is_the_models_own(data, task, output):
    X, y = data(task)
    rows = pd.DataFrame(X, columns=list("abcde")).astype({"b": int, "e": np.float32})
    model = xgb.XGBClassifier(n_estimators=5, n_jobs=1).fit(rows, y)
    expected = model.predict_proba(rows[:30])[:, slice(None) if output == "all" else output]
    np.testing.assert_allclose(shapband.explain(model, rows[:30], rows, output=output).probability, expected, atol=1e-6)
