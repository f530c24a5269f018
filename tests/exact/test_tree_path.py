import json

import numpy as np
import pytest
import shap
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.ensemble import HistGradientBoostingRegressor, IsolationForest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from truth import brute_force
from xgboost import Booster, DMatrix, XGBClassifier, XGBRegressor

import shapband
from shapband.exact import full_tables

CAT = {"iterations": 8, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


@pytest.fixture(params=["tabulated", "integrated"], autouse=True)
def route(request, monkeypatch):
    if request.param == "integrated":
        monkeypatch.setattr(full_tables, "MOST_SLOTS", -1)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (ensemble.RandomForestRegressor(3, random_state=0), "regression"),
        (ensemble.ExtraTreesClassifier(3, random_state=0), "classes"),
        (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), "binary"),
        (ensemble.HistGradientBoostingRegressor(max_iter=5), "regression"),
        (XGBRegressor(n_estimators=5, n_jobs=1), "regression"),
        (XGBClassifier(n_estimators=5, n_jobs=1), "classes"),
        (LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1), "regression"),
        (LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1), "classes"),
    ],
)
def test_matches_shap(data, model, task):
    check_against_shap(model, *data(task))


@pytest.mark.parametrize(("kind", "task"), [("CatBoostRegressor", "regression"), ("CatBoostClassifier", "classes")])
def test_catboost_matches_shap(data, kind, task):
    check_against_shap(getattr(pytest.importorskip("catboost"), kind)(**CAT), *data(task))


def check_against_shap(model, X, y):
    model.fit(X, y, sample_weight=1 + (X[:, 0] > 0))
    peer, result = shap.TreeExplainer(model), shapband.explain(model, X[:300])
    assert (result.method, result.imputation) == ("tree", "tree_path")
    np.testing.assert_allclose(result.values, peer.shap_values(X[:300]), atol=1e-5)
    np.testing.assert_allclose(result.base_value[0], np.squeeze(peer.expected_value), atol=1e-5)


def test_matches_xgboost_with_categories_and_missing_values(frame):
    X, y = frame()
    booster = XGBRegressor(n_estimators=8, enable_categorical=True, n_jobs=1).fit(X, y).get_booster()
    own = booster.predict(DMatrix(X, enable_categorical=True), pred_contribs=True)
    np.testing.assert_allclose(shapband.explain(booster, X).values, own[:, :-1], atol=1e-5)


@pytest.mark.parametrize("index", ["shapley", "banzhaf", [0.5, 0, 0.5]])
def test_groups_and_fixed_columns_follow_the_definition(data, index):
    X, y = data()
    tree = (model := DecisionTreeRegressor(max_depth=7, random_state=0).fit(X, y)).tree_

    def expected(row, present, node=0):
        children, column = [tree.children_left[node], tree.children_right[node]], tree.feature[node]
        if column < 0:
            return tree.value[node].item()
        if present[column]:
            return expected(row, present, children[int(np.float32(row[column]) > tree.threshold[node])])
        return np.average([expected(row, present, child) for child in children], weights=tree.n_node_samples[children])

    result = shapband.explain(model, X[:3], groups={"g": [0, 3]}, fixed=[2], index=index)
    for row, values, base in zip(X, result.values, result.base_value, strict=False):

        def game(masks, row=row):
            return [expected(row, [g, b, True, g, e]) for g, b, e in masks]

        np.testing.assert_allclose(values, brute_force(game, 3, index), atol=1e-12)
        np.testing.assert_allclose(base, game([[False] * 3])[0], atol=1e-12)


def test_only_a_sum_of_trees_needs_no_background(data):
    X, y = data("binary")
    with pytest.raises(ValueError, match="background"):
        shapband.explain(Ridge().fit(X, y), X[:2])
    with pytest.raises(ValueError, match="background"):
        shapband.explain(XGBClassifier(n_estimators=2, n_jobs=1).fit(X, y), X[:2], scale="prediction")


def test_trees_that_kept_no_counts_are_refused(data):
    X, y = data()
    dump = json.loads(XGBRegressor(n_estimators=2, n_jobs=1).fit(X, y).get_booster().save_raw("json"))
    for tree in dump["learner"]["gradient_booster"]["model"]["trees"]:
        tree["sum_hessian"] = [0.0] * len(tree["sum_hessian"])
    booster = Booster(model_file=bytearray(json.dumps(dump), "ascii"))
    with pytest.raises(ValueError, match=r"training data.*Pass a background"):
        shapband.explain(booster, X[:2])
    assert shapband.explain(booster, X[:2], X).method == "tree"


@pytest.mark.parametrize("name", ["isolation", "isolation of some columns", "lightgbm", "xgboost", "histogram"])
def test_a_model_with_a_link_is_explained_on_the_scale_of_its_trees(data, name):
    X, y = data("positive")
    model, scale = {
        "isolation": (IsolationForest(n_estimators=9, random_state=0), "path_length"),
        "isolation of some columns": (IsolationForest(n_estimators=9, max_features=3, random_state=0), "path_length"),
        "lightgbm": (LGBMRegressor(objective="poisson", n_estimators=9, verbose=-1, n_jobs=1), "margin"),
        "xgboost": (XGBRegressor(objective="reg:tweedie", n_estimators=9, n_jobs=1), "margin"),
        "histogram": (HistGradientBoostingRegressor(loss="poisson", max_iter=9), "margin"),
    }[name]
    result = shapband.explain(model.fit(X, y), X[:20])
    assert (result.method, result.scale) == ("tree", scale)
    np.testing.assert_allclose(result.values, shap.TreeExplainer(model).shap_values(X[:20]), atol=1e-5)
