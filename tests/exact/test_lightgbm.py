import lightgbm as lgb
import numpy as np
import pytest
from scipy import sparse

import shapband

QUIET = {"verbose": -1, "n_jobs": 1, "min_child_samples": 5}


def margin(model):
    """A forest's raw score is the sum of its trees, and its link takes their mean."""
    booster = getattr(model, "booster_", model)
    n_averaged = booster.current_iteration() if booster.dump_model()["average_output"] else 1
    return lambda rows: model.predict(rows, raw_score=True) / n_averaged


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("regression", {}),
        ("regression", {"zero_as_missing": True}),
        ("regression", {"use_missing": False}),
        ("regression", {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}),
        ("regression", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
        ("regression", {"data_sample_strategy": "goss", "extra_trees": True, "path_smooth": 2}),
        ("regression", {"objective": "quantile", "boost_from_average": False}),
        ("regression", {"reg_sqrt": True}),
        ("regression", {"min_split_gain": 1e9}),
        ("regression", {"objective": lambda y, guess: (guess - y, np.ones(len(y)))}),
        ("positive", {"objective": "poisson"}),
        ("positive", {"objective": "tweedie"}),
        ("share", {"objective": "cross_entropy_lambda"}),
        ("binary", {"sigmoid": 2.5, "is_unbalance": True}),
        ("binary", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
        ("classes", {}),
        ("classes", {"objective": "multiclassova", "max_cat_to_onehot": 20}),
    ],
)
def test_equals_brute_force(check, data, task, options):
    X, y = data(task, missing=True)
    kind = lgb.LGBMClassifier if task in ("binary", "classes") else lgb.LGBMRegressor
    model = kind(n_estimators=6, min_data_per_group=5, **QUIET, **options).fit(X, y, categorical_feature=[2])
    # Missing where training had none, and codes that are unknown, negative or not whole.
    X[:3, 4], X[:3, 2], X[-3:, 2] = np.nan, [99, -0.5, 1.5], [-1, 4.9, 1e12]
    check(model.booster_, X[:40], X[-12:], margin(model.booster_), scale="margin")
    check(model, X[:40], X[-12:], margin(model), scale="margin", n=1)


@pytest.mark.parametrize("options", [{}, {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}])
def test_a_regressor_on_the_scale_of_its_prediction(check, data, options):
    X, y = data()
    model = lgb.LGBMRegressor(n_estimators=6, **QUIET, **options).fit(X, y)
    check(model, X[:40], X[-12:], model.predict)
    check(model, *(sparse.csr_matrix(part) for part in (X[:40], X[-12:])), model.predict)


def test_early_stopping(check, data):
    X, y = data()
    sets = lgb.Dataset(X[:100], y[:100]), 100, [lgb.Dataset(X[100:], y[100:])]
    options = {"learning_rate": 1, "early_stopping_round": 3, **QUIET}
    booster = lgb.train(options, *sets, keep_training_booster=True)
    assert booster.best_iteration < booster.num_trees()
    check(booster, X[:40], X[-12:], booster.predict)


def test_training_that_went_on_with_another_meaning_of_zero(check, data):
    X, y = data(missing=True)
    first = lgb.train(QUIET, lgb.Dataset(X, y), 3)
    booster = lgb.train({**QUIET, "zero_as_missing": True}, lgb.Dataset(X, y), 3, init_model=first)
    check(booster, X[:40], X[-12:], booster.predict)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_values_on_and_beside_thresholds(check, data, dtype):
    booster = lgb.train(QUIET, lgb.Dataset(*data()), 5)
    splits = booster.trees_to_dataframe().dropna(subset="threshold").groupby("split_feature").threshold
    rng = np.random.default_rng(0)
    X = np.array([rng.choice(thresholds, 200) for _, thresholds in splits], dtype).T
    X = np.nextafter(X, X + rng.integers(-1, 2, X.shape).astype(dtype))
    check(booster, X[:180], X[180:], booster.predict)


def test_categories_in_any_order(check, frame):
    X, y = frame("binary")
    model = lgb.LGBMClassifier(n_estimators=8, min_data_per_group=5, **QUIET).fit(X, y)
    X["c"] = X.c.cat.set_categories(["new", *sorted(X.c.cat.categories)])
    X.loc[0, "c"] = "new"
    check(model, X[:40], X[-12:], margin(model))


def test_linear_leaves_are_sampled_with_a_warning(data):
    X, y = data()
    model = lgb.LGBMRegressor(n_estimators=3, linear_tree=True, **QUIET).fit(X, y)
    with pytest.warns(UserWarning, match="linear_tree"):
        assert shapband.explain(model, X[:1], X[-5:]).method != "tree"
    with pytest.raises(ValueError, match="linear_tree"):
        shapband.explain(model, X[:1], X[-5:], method="tree")


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_tiny_numbers_go_the_way_that_zero_does(check, data, zero_as_missing):
    X, y = data()
    model = lgb.LGBMRegressor(n_estimators=5, zero_as_missing=zero_as_missing, verbose=-1, n_jobs=1).fit(X, y)
    edge = float(np.float32(1e-35))
    rows = X[:8].copy()
    rows[:, 1] = np.outer([-1, 1], [1e-40, edge, np.nextafter(edge, 1), 1e-30]).ravel()
    check(model, rows, X[-20:], model.predict, n=8)
