"""Known functions of trees and linear terms, against brute force through each model's own predict."""

import pickle

import numpy as np
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    IsolationForest,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression, PoissonRegressor, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from truth import all_masks, brute_force, held, table_game
from xgboost import XGBClassifier, XGBRegressor

import shapband
from shapband.adapters.curves import Curve
from shapband.exact import tree_walks

LIGHT = {"n_estimators": 12, "learning_rate": 0.3, "verbose": -1, "n_jobs": 1, "min_child_samples": 5}
CAT = {"iterations": 10, "depth": 4, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
XGB = {"n_estimators": 10, "max_depth": 4, "n_jobs": 1}


def scaled_logistic():
    return make_pipeline(StandardScaler(), LogisticRegression())


MODELS = {
    "lightgbm": ("binary", lambda: LGBMClassifier(sigmoid=1.5, **LIGHT)),
    "lightgbm softmax": ("classes", lambda: LGBMClassifier(**LIGHT)),
    "lightgbm one against all": ("classes", lambda: LGBMClassifier(objective="multiclassova", **LIGHT)),
    "lightgbm tweedie": ("positive", lambda: LGBMRegressor(objective="tweedie", **LIGHT)),
    "lightgbm square root": ("regression", lambda: LGBMRegressor(reg_sqrt=True, **LIGHT)),
    "xgboost": ("binary", lambda: XGBClassifier(**XGB)),
    "xgboost softmax": ("classes", lambda: XGBClassifier(**XGB)),
    "xgboost poisson": ("positive", lambda: XGBRegressor(objective="count:poisson", **XGB)),
    "catboost": ("binary", lambda: CatBoostClassifier(**CAT)),
    "catboost softmax": ("classes", lambda: CatBoostClassifier(**CAT)),
    "catboost one against all": ("classes", lambda: CatBoostClassifier(loss_function="MultiClassOneVsAll", **CAT)),
    "catboost poisson": ("positive", lambda: CatBoostRegressor(loss_function="Poisson", **CAT)),
    "histogram": ("classes", lambda: HistGradientBoostingClassifier(max_iter=5)),
    "histogram gamma": ("positive", lambda: HistGradientBoostingRegressor(loss="gamma", max_iter=8)),
    "exponential loss": ("binary", lambda: GradientBoostingClassifier(loss="exponential", n_estimators=10)),
    "logistic": ("binary", scaled_logistic),
    "multinomial": ("classes", scaled_logistic),
    "discriminant": ("classes", LinearDiscriminantAnalysis),
    "huber": ("classes", lambda: SGDClassifier("modified_huber", alpha=0.1, random_state=0)),
    "poisson": ("positive", PoissonRegressor),
    "one against rest": ("classes", lambda: OneVsRestClassifier(scaled_logistic())),
    "sigmoid folds": ("binary", lambda: CalibratedClassifierCV(XGBClassifier(**XGB), cv=3)),
    "isotonic folds": ("binary", lambda: CalibratedClassifierCV(LGBMClassifier(**LIGHT), method="isotonic", cv=3)),
    "isotonic classes": ("classes", lambda: CalibratedClassifierCV(scaled_logistic(), method="isotonic", cv=2)),
    "temperature": ("classes", lambda: CalibratedClassifierCV(XGBClassifier(**XGB), method="temperature", cv=2)),
    "calibrated forest": ("binary", lambda: CalibratedClassifierCV(ExtraTreesClassifier(4, random_state=0), cv=2)),
    "log target": (
        "positive",
        lambda: TransformedTargetRegressor(LGBMRegressor(**LIGHT), func=np.log, inverse_func=np.exp),
    ),
    "power target": (
        "positive",
        lambda: TransformedTargetRegressor(LGBMRegressor(**LIGHT), transformer=PowerTransformer("box-cox")),
    ),
    "adaboost": ("binary", lambda: AdaBoostClassifier(n_estimators=15, random_state=0)),
    "adaboost classes": ("classes", lambda: AdaBoostClassifier(n_estimators=15, random_state=0)),
    "adaboost median": ("regression", lambda: AdaBoostRegressor(n_estimators=7, random_state=0)),
    "isolation": ("binary", lambda: IsolationForest(n_estimators=8, max_features=0.8, random_state=0)),
    "soft vote": (
        "classes",
        lambda: VotingClassifier(
            [("a", scaled_logistic()), ("b", LGBMClassifier(**LIGHT))], voting="soft", weights=[1, 3]
        ),
    ),
    "bag": ("binary", lambda: BaggingClassifier(LogisticRegression(), 3, max_features=4, random_state=0)),
    "stack": (
        "binary",
        lambda: StackingClassifier(
            [("a", scaled_logistic()), ("gone", "drop"), ("b", LGBMClassifier(**LIGHT))], cv=2, passthrough=True
        ),
    ),
}


def own_prediction(model):
    if isinstance(model, IsolationForest):
        return model.decision_function
    if not hasattr(model, "predict_proba"):
        return model.predict
    return model.predict_proba if len(model.classes_) > 2 else lambda rows: model.predict_proba(rows)[:, 1]


def true_values(predict, rows, background, index="shapley", weights=None):
    return np.array([brute_force(table_game(predict, row, background, weights), len(row), index) for row in rows])


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model(data, name):
    if name == "temperature":
        pytest.importorskip("sklearn", "1.8")
    task, make = MODELS[name]
    X, y = data(task)
    model, rows, background = make().fit(X, y), X[:24], X[-40:]
    scale = None if name == "isolation" else "prediction"
    truth = true_values(own_prediction(model), rows, background)

    # Few coalitions in all, so these are enumerated, in compiled code.
    enumerated = shapband.explain(model, rows, background, scale=scale)
    assert enumerated.method == "exact"
    np.testing.assert_allclose(enumerated.values, truth, atol=2e-6 * max(1, np.abs(truth).max()))

    result = shapband.explain(model, rows, background, scale=scale, method="margin_walk")
    assert (result.method, set(result.stop_reason)) == ("margin_walk", {"precision"})
    assert held(result, truth).mean() >= 0.92
    assert np.square(result.values - truth).sum() < 3e-3 * np.square(truth).sum()
    np.testing.assert_allclose(
        result.values.sum(axis=1) + result.base_value, own_prediction(model)(rows), rtol=2e-5, atol=1e-6
    )


@pytest.fixture(scope="module")
def wide():
    """Ten features, of which the model ignores the last."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 10))
    X[:, 2], X[rng.random(len(X)) < 0.1, 3] = rng.integers(6, size=len(X)), np.nan
    score = X[:, 0] * X[:, 1] + np.isin(X[:, 2], [1, 4]) + np.isnan(X[:, 3]) + X[:, 4:9] @ [1.5, -1, 0.5, 0.3, 0.1]
    y = rng.random(len(X)) < expit(score - 1)
    model = LGBMClassifier(**LIGHT).fit(np.c_[X[:, :9], np.zeros(len(X))], y, categorical_feature=[2])
    return model, X[:16], X[-30:]


@pytest.mark.parametrize("index", ["shapley", "banzhaf", np.arange(1, 11) / 55])
def test_intervals_hold_for_each_player(wide, index):
    model, rows, background = wide
    weights = np.random.default_rng(1).exponential(size=len(background))
    truth, given = (
        true_values(own_prediction(model), rows, background, index, weights),
        shapband.Background(background, weights),
    )
    results = [
        shapband.explain(model, rows, given, scale="prediction", index=index, rtol=0.1, rng=s) for s in range(20)
    ]
    assert {result.method for result in results} == {"margin_walk"}
    hits = np.array([held(result, truth) for result in results])
    assert hits.mean() >= 0.95
    assert hits.mean(axis=(0, 1)).min() >= 0.92
    assert np.take_along_axis(hits, np.abs(truth).argmax(axis=1)[None, :, None], 2).mean() >= 0.93
    assert not results[0].values[:, 9].any()
    assert not results[0].standard_error[:, 9].any()


def test_groups_and_fixed_columns(wide):
    model, rows, background = wide
    players = np.array([0, 0, 1, -1, 2, 3, 4, -1, 5, 6])
    options = {"groups": {"pair": [0, 1]}, "fixed": [3, 7], "method": "margin_walk", "rtol": 0.02}
    result = shapband.explain(model, rows, background, scale="prediction", **options)
    games = [table_game(own_prediction(model), row, background) for row in rows]
    truth = [brute_force(lambda m, game=game: game(np.c_[m, np.ones(len(m), bool)][:, players]), 7) for game in games]
    assert held(result, np.array(truth)).mean() >= 0.93
    np.testing.assert_allclose(result.base_value, [game((players < 0)[None])[0] for game in games], atol=1e-12)


def test_each_row_has_its_own_class(data):
    X, y = data("classes")
    model = LGBMClassifier(**LIGHT).fit(X, y)
    result = shapband.explain(model, X[:30], X[-40:], scale="prediction", output="predicted", method="margin_walk")
    truth = true_values(model.predict_proba, X[:30], X[-40:])[np.arange(30), :, model.predict(X[:30])]
    assert held(result, truth).mean() >= 0.92


@pytest.mark.parametrize("link", ["saturated", "middle", "exponential"])
def test_a_leaf_that_one_background_row_reaches_in_mixes_alone(link):
    """The rule needs the row's first feature and one background row's second, so no whole row shows it."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(2, size=(4000, 2)), rng.normal(size=(4000, 4))]
    margin = 7 * X[:, 0] * X[:, 1] + 0.4 * np.sign(X[:, 2:]).sum(axis=1) - (link != "middle") * 6
    tree = DecisionTreeRegressor(random_state=0)
    inverse = np.exp if link == "exponential" else expit
    if link == "exponential":
        model = TransformedTargetRegressor(tree, func=np.log, inverse_func=np.exp).fit(X, inverse(margin))
        predict = model.predict
    else:
        model = XGBClassifier(n_estimators=25, max_depth=3, n_jobs=1, learning_rate=1, reg_lambda=0, min_child_weight=0)
        model.fit(np.r_[X, X], np.repeat([0, 1], len(X)), sample_weight=np.r_[1 - expit(margin), expit(margin)])
        predict = own_prediction(model)
    rows, background = X[:8].copy(), X[-400:].copy()
    rows[:, :2], background[:, :2] = [1, 0], 0
    background[123, 1] = 1
    truth = true_values(predict, rows, background)
    ends = [
        shapband.explain(model, rows, background, scale="prediction", rng=s).confidence_interval() for s in range(8)
    ]
    hits = [(low - 1e-7 <= truth) & (truth <= high + 1e-7) for low, high in ends]  # XGBoost adds in single precision
    assert np.mean(hits, axis=(0, 1)).min() >= 0.9


def test_goals_budgets_and_deadlines(wide):
    model, rows, background = wide
    explain = lambda **options: shapband.explain(model, rows, background, scale="prediction", **options)  # noqa: E731
    truth = true_values(own_prediction(model), rows, background)
    ranked = explain(top_k=2)
    assert set(ranked.stop_reason) <= {"ranking", "exact"}
    tight = explain(atol=0.004, method="margin_walk")
    assert np.ptp(tight.confidence_interval(), axis=0).max() <= 0.008
    assert held(tight, truth).mean() >= 0.92
    for budget, method in (100, "permutation"), (3000, "margin_walk"):
        capped = explain(budget=budget)
        assert (capped.method, capped.noisy) == (method, False)
        assert 0.7 * budget < capped.n_evals.min() <= capped.n_evals.max() <= budget
    with pytest.warns(shapband.GoalMissed):
        hurried = explain(deadline=0.2, rtol=1e-7, budget=10**10, method="margin_walk")
    assert set(hurried.stop_reason) == {"deadline"}


def test_a_row_gets_the_same_values_wherever_it_is_explained(wide):
    model, rows, background = wide
    explainer = shapband.Explainer(model, background, scale="prediction", method="margin_walk")
    expected = explainer(rows)
    for found in explainer(rows[5:6]), pickle.loads(pickle.dumps(explainer))(rows)[5:6]:
        np.testing.assert_allclose(found.values, expected.values[5:6], rtol=0, atol=1e-13)
        assert found.n_evals == expected.n_evals[5]
    shared = shapband.explain(model, rows, background, scale="prediction", method="margin_walk", workers=2)
    np.testing.assert_allclose(shared.values, expected.values, rtol=0, atol=1e-13)


def test_compiled_coalitions_of_deep_trees_with_many_thresholds(data, monkeypatch):
    monkeypatch.setattr(tree_walks, "MOST_THRESHOLDS", 7)
    X, y = data("classes", missing=True, n=1500)
    model = CalibratedClassifierCV(ExtraTreesClassifier(3, random_state=0), cv=2).fit(X, y)
    result = shapband.explain(model, X[:4], X[-9:])
    assert len(all_masks(5)) * 9 >= result.n_evals.max()
    np.testing.assert_allclose(result.values, true_values(model.predict_proba, X[:4], X[-9:]), atol=1e-12)


def test_a_model_that_predicts_its_own_way_is_called(data):
    class Capped(LogisticRegression):
        def predict_proba(self, X):
            return np.where(X[:, :1] > 2.9, 0.5, super().predict_proba(X))

    X, y = data("binary")
    with pytest.raises(ValueError, match="margin_walk"):
        shapband.explain(Capped().fit(X, y), X[:2], X[-9:], scale="prediction", method="margin_walk")


def test_a_refit_is_noticed(data):
    X, y = data("binary")
    model = LogisticRegression().fit(X, y)
    explainer = shapband.Explainer(model, X[-9:], scale="prediction")
    model.fit(X, X[:, 0] > 0)
    np.testing.assert_allclose(explainer(X[:3]).values, true_values(own_prediction(model), X[:3], X[-9:]), atol=1e-12)


@pytest.mark.filterwarnings("error")
def test_a_wide_model_is_not_held_to_the_cap_for_model_calls():
    X = np.random.default_rng(0).normal(size=(1000, 400))
    model = LogisticRegression().fit(X, X[:, :30].sum(axis=1) > 0)
    result = shapband.explain(model, X[:2], X[-200:], scale="prediction", rtol=0.03)
    assert (result.method, set(result.stop_reason)) == ("margin_walk", {"precision"})
    assert result.n_evals.max() > 1_000_000


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_intervals_hold_when_each_draw_walks_one_fold(data, method):
    X, y = data("binary", n=900)
    model = CalibratedClassifierCV(LGBMClassifier(**LIGHT), method=method).fit(X, y ^ (np.arange(900) % 7 == 0))
    truth = true_values(own_prediction(model), X[:40], X[-200:])
    hits = np.array(
        [held(shapband.explain(model, X[:40], X[-200:], method="margin_walk", rng=s), truth) for s in range(8)]
    )
    assert hits.mean(axis=(0, 1)).min() >= 0.93


@pytest.mark.parametrize("n_knots", [1, 2, 300])
def test_a_calibration_curve_is_numpys_interpolation(n_knots):
    rng = np.random.default_rng(0)
    knots, heights = np.sort(rng.random(n_knots) ** 8), np.sort(rng.random(n_knots))
    points = np.r_[knots, np.nextafter(knots, -1), rng.random(500) ** 8, -np.inf, np.inf, np.nan]
    expected = np.where(np.isnan(points), np.nan, np.interp(points, knots, heights))
    np.testing.assert_allclose(Curve(knots, heights)(points[:, None])[:, 0], expected, rtol=0, atol=1e-14)


def test_a_target_transformer_that_writes_over_its_input(data):
    def exp_in_place(margins):
        return np.exp(margins, out=margins)

    X, y = data("positive")
    found = []
    for inverse in np.exp, exp_in_place:
        inner = LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
        model = TransformedTargetRegressor(inner, func=np.log, inverse_func=inverse, check_inverse=False).fit(X, y)
        found.append(shapband.explain(model, X[:3], X[-40:], method="margin_walk", budget=2000).values)
    np.testing.assert_array_equal(*found)
