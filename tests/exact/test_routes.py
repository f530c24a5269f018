"""Every route to a tree's values, under every kind of question."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier
from sklearn.tree import DecisionTreeRegressor
from truth import brute_force, table_game

import shapband
from shapband.exact import full_tables, interventional, pattern_tables, trees

QUIET = {"verbose": -1, "n_jobs": 1, "min_child_samples": 2}


@pytest.fixture(params=["tabulated", "tabulated in turn", "kept", "counted again", "walked"])
def route(request, monkeypatch):
    """Limits so low that small models take the routes of large ones."""
    monkeypatch.setattr(interventional, "WORTH_WALKING", np.inf)
    monkeypatch.setattr(interventional, "WORTH_COMPILING", -np.inf)
    monkeypatch.setattr(trees, "WORTH_TABULATING", np.inf)
    if request.param == "tabulated in turn":
        monkeypatch.setattr(full_tables, "MOST_CELLS", 2000)
        monkeypatch.setattr(full_tables, "BLOCK", 24)
    if "tabulated" not in request.param:
        monkeypatch.setattr(full_tables, "MOST_SLOTS", -1)
    if request.param == "counted again":
        monkeypatch.setattr(pattern_tables, "MOST_KEPT", 0)
        monkeypatch.setattr(pattern_tables, "MOST_IN_SPAN", 500)
        monkeypatch.setattr(pattern_tables, "WORTH_PREPARING", 0)
        monkeypatch.setattr(trees, "BLOCK_CELLS", 600)
    if request.param == "walked":
        monkeypatch.setattr(interventional, "MOST_SLOTS", 0)


@pytest.mark.parametrize("seed", range(6))
def test_random_questions(check, data, route, seed):
    rng = np.random.default_rng(seed)
    X, y = data("classes", seed, missing=True)
    X = np.c_[X, rng.normal(size=(len(X), 3))]
    if seed % 2:
        model = ExtraTreesClassifier(3, random_state=seed).fit(X, y)
        predict = model.predict_proba
    else:
        model = LGBMClassifier(n_estimators=3, num_leaves=60, min_data_per_group=2, **QUIET).fit(
            X, y, categorical_feature=[2]
        )
        predict = lambda rows: model.predict(rows, raw_score=True)  # noqa: E731
    players, options = [
        (range(8), {}),
        ([0, 1, 1, 2, 3, 1, 3, 4], {"groups": {"g": [1, 2, 5], "h": [4, 6]}}),
        ([-1, 0, 0, -1, 1, 2, 3, 4], {"groups": {"g": [1, 2]}, "fixed": [0, 3]}),
    ][seed % 3]
    index = ["shapley", "banzhaf", rng.dirichlet(np.ones(max(players) + 1))][seed // 2]
    weights = rng.exponential(size=150) * (rng.random(150) > 0.1)
    check(model, X[:200], X[-150:], predict, players=players, weights=weights, index=index, n=2, **options)


def test_many_patterns_on_one_leaf(check, route):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 10))
    model = ExtraTreesRegressor(1, max_features=1, random_state=0).fit(X, rng.normal(size=len(X)))
    check(model, X[:30], X[-300:], model.predict, n=1)


@pytest.mark.parametrize("depth", [45, 150])
def test_a_different_column_at_every_level(depth):
    """The model gives the worth of the first column that is set, in the order of their splits."""
    worth = 1 + np.random.default_rng(0).random(depth)
    X = np.vstack([np.eye(depth), np.zeros(depth)])
    model = DecisionTreeRegressor(random_state=0).fit(sparse.csr_matrix(X), [*worth, 0])
    assert model.get_depth() == depth
    order = model.tree_.feature[model.tree_.feature >= 0]
    # Of the first k + 1 columns in that order, column k wins if it alone is present.
    wins = worth[order] / np.arange(1, depth + 1)
    blocked = np.append(np.cumsum((wins[1:] / np.arange(1, depth))[::-1])[::-1], 0)
    result = shapband.explain(model, np.ones((30, depth)), np.zeros((1, depth)), method="tree")
    np.testing.assert_allclose(result.values[0, order], wins - blocked, rtol=0, atol=1e-12)
    by_path = shapband.explain(model, X)
    np.testing.assert_allclose(by_path.values.sum(axis=1) + by_path.base_value, model.predict(X), rtol=0, atol=1e-11)


def test_players_that_return_far_down_a_long_path():
    """Rows differ from the background in eight columns, so brute force is within reach."""
    rng = np.random.default_rng(0)
    X = np.vstack([np.eye(90), 2 * np.eye(90), np.zeros(90)])
    model = DecisionTreeRegressor(random_state=0).fit(X, [*1 + rng.random(180), 0])
    order = list(dict.fromkeys(model.tree_.feature[model.tree_.feature >= 0]))
    depths = model.tree_.compute_node_depths()
    live = sorted(order, key=lambda column: depths[model.tree_.feature == column].min())[-8:]
    assert depths[model.tree_.feature == live[0]].min() > 70
    rows = np.zeros((12, 90))
    rows[:, live] = rng.integers(3, size=(12, 8))
    result = shapband.explain(model, rows[:3], rows[3:], method="tree")

    def predict(some):
        return model.predict(some @ np.eye(90)[live])

    for row, found in zip(rows[:3], result.values, strict=True):
        np.testing.assert_allclose(
            found[live], brute_force(table_game(predict, row[live], rows[3:, live]), 8), atol=1e-12
        )


def test_a_forest_deeper_than_sixty(check, route):
    rng = np.random.default_rng(0)
    X = np.arange(140)[:, None] + rng.random((140, 7)) / 2
    model = RandomForestClassifier(2, bootstrap=False, random_state=0).fit(X, np.arange(140) % 2)
    assert min(tree.get_depth() for tree in model) > 100
    rows = rng.uniform(0, 140, (60, 7))
    check(model, rows[:40], rows[40:], lambda rows: model.predict_proba(rows)[:, 1], tol=1e-12)


def test_columns_that_cannot_matter_get_exactly_zero(data, route):
    X, y = data()
    model = ExtraTreesRegressor(3, random_state=0).fit(np.c_[X, np.zeros(len(X))], y)
    X = np.c_[X, X[:, 0]]
    X[:, 3] = 0.3
    result = shapband.explain(model, X[:100], X[100:])
    assert not result.values[:, [3, 5]].any()
    assert result.values[:, 0].all()


def test_the_sampled_values_answer_the_same_question(data):
    X, y = data(missing=True)
    model = LGBMRegressor(n_estimators=10, **QUIET).fit(X, y)
    exact, enumerated = (shapband.explain(model, X[:3], X[-20:], method=m, fixed=[1]) for m in ("tree", "exact"))
    np.testing.assert_allclose(exact.values, enumerated.values, atol=1e-12)
    np.testing.assert_allclose(exact.base_value, enumerated.base_value, atol=1e-12)


def test_chosen_outputs(data):
    X, y = data("classes")
    for model in LGBMClassifier(n_estimators=3, **QUIET).fit(X, y), ExtraTreesClassifier(2).fit(X, y):
        whole = shapband.explain(model, X[:9], X[-20:]).values
        some = shapband.explain(model, X[:9], X[-20:], output=[2, 0], method="tree").values
        np.testing.assert_allclose(some, whole[..., [2, 0]], atol=1e-12)
    binary = LGBMClassifier(n_estimators=3, **QUIET).fit(X, y > 0)
    second, both = (shapband.explain(binary, X[:9], X[-20:], output=o, method="tree").values for o in (None, "all"))
    np.testing.assert_array_equal(both, np.stack([-second, second], axis=-1))


def explain_again(explainer, rows, answers):
    answers.put(explainer(rows).values)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("has_background", [True, False])
def test_a_row_gets_the_same_digits_wherever_it_is_explained(data, has_background):
    X, y = data()
    explainer = shapband.Explainer(ExtraTreesRegressor(4, random_state=0).fit(X, y), X[:99] if has_background else None)
    expected = explainer(X).values
    np.testing.assert_array_equal(explainer(X[7:8]).values, expected[7:8])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(explainer))(X).values, expected)

    def on_threads(count):
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        return explainer(X).values

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(on_threads, [1, 2, 3]):
            np.testing.assert_array_equal(found, expected)
    if "fork" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("fork")
        answers = context.Queue()
        context.Process(target=explain_again, args=(explainer, X, answers), daemon=True).start()
        np.testing.assert_array_equal(answers.get(timeout=60), expected)


@pytest.mark.parametrize("has_background", [True, False])
@pytest.mark.parametrize("depth", [1, 4, 9, 14])
def test_full_tables_agree_with_the_route_for_any_depth(monkeypatch, depth, has_background):
    """Thirty columns, so that keys are as long as the trees are deep, which brute force could not follow."""
    X = np.random.default_rng(0).normal(size=(400, 30))
    model = ExtraTreesRegressor(2, max_depth=depth, random_state=0).fit(X, np.exp(X[:, :2] * X[:, 2:4]))
    given = model, X[:50], X[-60:] if has_background else None
    monkeypatch.setattr(trees, "WORTH_TABULATING", np.inf)
    with monkeypatch.context() as patch:
        patch.setattr(trees.TreeShap, "_at_any_depth", None)
        tabulated = shapband.explain(*given).values
    monkeypatch.setattr(full_tables, "MOST_SLOTS", -1)
    np.testing.assert_allclose(tabulated, shapband.explain(*given).values, rtol=0, atol=1e-11)
