"""Sampled pairs, against brute force and closed forms."""

from itertools import combinations

import numpy as np
import pytest
import scipy.sparse
from pair_truth import INDICES, brute_force_pairs, unanimities
from truth import Counted, all_masks, brute_force, held, network, table_game

import shapband
from shapband.core.intervals import allow_for_selection
from shapband.estimators.interactions import PairedRegression, SecondDifferences
from shapband.estimators.surrogate import pair_run, run


def products(X, background, terms, weights=None):
    """A model that is a sum of features and of products of two, and each row's pairs under any index."""
    n = X.shape[1]

    def model(rows):
        return rows @ np.linspace(1, 2, n) + sum(size * rows[:, i] * rows[:, j] for (i, j), size in terms.items())

    gaps = X[:, None] - background
    means = np.average(gaps[..., None] * gaps[:, :, None], axis=1, weights=weights)
    return model, np.transpose([terms.get((i, j), 0) * means[:, i, j] for i, j in combinations(range(n), 2)])


@pytest.fixture(scope="module")
def saturating():
    """A row of 10 features, of which one is ignored and some often equal the background's; and its every payoff."""
    X, inner = np.random.default_rng(0).normal(size=(13, 10)), network(10)
    X[:, :4] = X[:, :4].round()

    def model(rows):
        return np.tanh(inner(rows * (np.arange(10) != 5)))

    payoffs = table_game(model, X[0], X[1:])(all_masks(10))
    return model, X, lambda masks: payoffs[masks @ 2 ** np.arange(10)]


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize(
    "method", [PairedRegression(), SecondDifferences(shapband.MarginalContributions())], ids=lambda one: one.name
)
def test_pairs_of_a_table_are_unbiased_and_covered(saturating, method, index):
    model, X, game = saturating
    keywords = {"interactions": True, "method": method, "budget": 3000, **INDICES[index]}
    results = [shapband.explain(model, X[:1], X[1:], rng=seed, **keywords)[0] for seed in range(8)]
    pairs, values = brute_force_pairs(game, 10, index), brute_force(game, 10, results[0].index)
    errors = np.array([result.pairs.values - pairs for result in results])
    assert 8 * np.square(errors.mean(axis=0)).sum() < 2.5 * np.square(errors).sum(axis=1).mean()
    assert np.mean([held(result.pairs, pairs) for result in results]) > 0.92
    assert np.mean([held(result, values) for result in results]) > 0.88
    assert all(result.n_evals <= 3000 for result in results)


def test_regression_is_accurate_efficient_and_gives_an_ignored_feature_zeros(saturating):
    model, X, game = saturating
    result = shapband.explain(model, X[:1], X[1:], interactions=True, method=PairedRegression(), budget=6000)[0]
    truth = brute_force_pairs(game, 10)
    assert np.square(result.pairs.values - truth).sum() < 0.01 * truth @ truth
    assert result.values.sum() == pytest.approx(result.prediction - result.base_value, abs=1e-12)
    assert not result.interaction_matrix()[5].any()


def test_a_large_weighted_background_and_true_zeros():
    rng = np.random.default_rng(0)
    X, background, weights = rng.normal(size=(6, 16)), rng.exponential(size=(3000, 16)), rng.exponential(size=3000)
    model, truth = products(X, background, {(0, 1): 1.0, (2, 9): -0.5, (1, 4): 0.3}, weights)
    result = shapband.explain(model, X, shapband.Background(background, weights), interactions=True)
    hits = held(result.pairs, truth)
    assert set(result.stop_reason) == {"precision"}
    assert hits[truth == 0].mean() > 0.95
    assert hits[truth != 0].mean() > 0.8


def test_top_k_claims_no_false_pair_among_hundreds():
    rng = np.random.default_rng(1)
    X, background = rng.normal(size=(6, 24)), rng.normal(size=(30, 24))
    model, truth = products(X, background, {(0, 1): 2.0, (2, 3): 2.0})
    result = shapband.explain(model, X, background, interactions=True, top_k=5)
    assert set(result.stop_reason) == {"ranking"}
    for row, sizes in zip(result, np.abs(truth), strict=True):
        ranking, size = row.pairs.top(), dict(zip(row.pairs.names, sizes, strict=True))
        claimed = [name for tier in ranking.tiers for name in tier] + ranking.undecided
        assert ranking.resolved
        assert all(size[name] > 0 for name in claimed)
        assert {name for name in size if size[name] > 0.1 * np.abs(row.values).max()} <= set(claimed)


@pytest.mark.parametrize("goal", [{}, {"top_k": 3}])
def test_an_additive_model_ends_quickly_with_no_pair(goal):
    X, slopes = np.random.default_rng(0).normal(size=(103, 30)), np.linspace(0.1, 3, 30)
    table = shapband.explain(lambda rows: np.sin(rows) @ slopes, X[:3], X[3:], interactions=True, **goal)
    game = shapband.estimate(lambda masks: masks @ slopes, 30, interactions=True, **goal)
    assert table.n_evals.max() < 30_000
    assert game.n_evals < 1000
    for result in (table, game):
        assert set(np.ravel(result.stop_reason)) <= {"precision", "ranking"}
        assert result.pairs.reasons().empty


def test_intervals_hold_for_the_largest_of_many_estimates():
    rng, hits = np.random.default_rng(0), []
    for truth in rng.normal(size=(200, 400)) * rng.choice([0, 0.5, 2], (200, 1)):
        found = truth + rng.normal(size=400)
        half, top = 1.96 * np.sqrt(allow_for_selection(found, np.ones(400))), np.abs(found).argmax()
        hits.append([abs(found - truth)[top] <= width for width in (1.96, half[top])])
    plain, widened = np.mean(hits, axis=0)
    assert plain < 0.5
    assert widened > 0.9


def test_a_rule_of_one_background_row_is_found():
    rng = np.random.default_rng(0)
    background, X = rng.normal(size=(400, 14)), rng.normal(size=(6, 14))
    background[7, 0], X[:, 1] = 9, 5

    def model(rows):
        return rows.sum(axis=1) + 400.0 * ((rows[:, 0] > 8) & (rows[:, 1] > 4))

    pairs = shapband.explain(model, X, background, interactions=True).pairs
    low, high = pairs.confidence_interval()
    assert np.count_nonzero((low[:, 0] <= -1) & (high[:, 0] >= -1)) >= 5
    assert (high[:, 0] < 0).all()


def test_the_pairs_of_a_vote_are_not_shrunk():
    """Its odd and even parts go together, so a fit to one can give away a draw's own payoff in the other."""
    errors = []
    for seed in (4, 7, 20):
        rng = np.random.default_rng(seed)
        votes = np.ceil(5 * rng.exponential(size=15))
        quota, X = int(rng.uniform(0.5, 0.7) * votes.sum()), rng.normal(size=(21, 15))
        given = (lambda rows, votes=votes, quota=quota: 1.0 * ((rows > 0) @ votes >= quota)), X[:1], X[1:]
        truth = shapband.explain(*given, interactions=True, method="exact").pairs.values[0]
        found = shapband.explain(*given, interactions=True, rng=seed)[0].pairs
        errors.append(((found.values - truth) / found.standard_error)[np.abs(truth).argmax()])
    assert np.abs(errors).max() < 3


def test_one_background_row_may_dwarf_the_rest():
    X = np.random.default_rng(0).normal(size=(42, 12))
    X[5, :2] = 4

    def model(rows):
        return np.exp(3 * rows[:, 0] * rows[:, 1])

    truth = shapband.explain(model, X[:2, :2], X[2:, :2], interactions=True, method="exact").pairs.values[:, 0]
    found = shapband.explain(model, X[:2], X[2:], interactions=True, method=PairedRegression(), budget=6000)
    np.testing.assert_allclose(found.pairs.values[:, 0], truth, rtol=0.01)


def test_the_draws_do_not_depend_on_when_the_goal_is_checked():
    X, model = np.random.default_rng(0).normal(size=(21, 16)), network(16)
    keywords = {"interactions": True, "budget": 7000, "noisy": False}
    unchecked = shapband.explain(model, X[:1], X[1:], **keywords)
    with pytest.warns(shapband.GoalMissed):
        checked = shapband.explain(model, X[:1], X[1:], rtol=0.001, **keywords)
    np.testing.assert_array_equal(checked.pairs.values, unchecked.pairs.values)


def test_a_noisy_table():
    rng = np.random.default_rng(0)
    X, background = rng.normal(size=(8, 5)), rng.normal(size=(6, 5))
    model, truth = products(X, background, {(0, 1): 1.0})
    result = shapband.explain(
        lambda rows: model(rows) + rng.normal(size=len(rows)), X, background, interactions=True, budget=4000
    )
    assert result.noisy
    assert result.pairs.standard_error.max() < 0.2
    assert held(result.pairs, truth).mean() > 0.88


def test_a_noisy_game_too_large_to_enumerate():
    (game, _, pairs), noise = unanimities(16, 0), np.random.default_rng(0)
    result = shapband.estimate(
        lambda masks: game(masks) + noise.normal(0, 0.2, len(masks)), 16, interactions=True, budget=900
    )
    assert result.noisy
    assert held(result.pairs, pairs["shapley"]).mean() > 0.9
    assert np.square(result.pairs.values - pairs["shapley"]).sum() < 0.3 * np.square(pairs["shapley"]).sum()


def test_rows_workers_and_the_archive_change_nothing(tmp_path):
    def two_outputs(rows):
        return np.c_[np.tanh(rows[:, :8].sum(axis=1) / 3), rows[:, 0] * rows[:, 9]]

    X = np.random.default_rng(0).normal(size=(24, 14))
    keywords = {"background": X[4:], "interactions": True, "noisy": False}
    straight = shapband.explain(two_outputs, X[:4], budget=3000, **keywords)
    alone = shapband.explain(two_outputs, X[2:3], budget=3000, **keywords)
    np.testing.assert_array_equal(alone.pairs.values[0], straight.pairs.values[2])
    shared = shapband.explain(two_outputs, X[:4], budget=3000, workers=2, **keywords)
    np.testing.assert_allclose(shared.pairs.values, straight.pairs.values, atol=1e-12)

    model = Counted(two_outputs)
    shapband.explain(model, X[:4], budget=2000, archive=tmp_path / "archive", **keywords)
    model.calls.clear()
    resumed = shapband.explain(model, X[:4], budget=3000, archive=tmp_path / "archive", **keywords)
    np.testing.assert_array_equal(resumed.pairs.values, straight.pairs.values)
    assert model.rows < 4 * 1300


def test_a_few_pairs_cost_less_than_all():
    X, model = np.random.default_rng(0).normal(size=(42, 20)), network(20)
    chosen, every = (shapband.explain(model, X[:2], X[2:], interactions=pairs) for pairs in ([("x0", "x1")], True))
    assert chosen.n_evals.sum() < every.n_evals.sum()


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_chosen_pairs_among_thousands_of_features(container):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(41, 3000)) * (rng.random((41, 3000)) < 0.005)
    X[:, :3] = rng.normal(size=(41, 3))

    def model(rows):
        first = rows[:, :3] if container is np.asarray else rows[:, :3].toarray()
        return np.ravel(rows.sum(axis=1)) + 2 * first[:, 0] * first[:, 1]

    result = shapband.explain(model, container(X[:1]), container(X[1:]), interactions=[("x0", "x1"), ("x1", "x2")])[0]
    assert (result.method, result.stop_reason) == ("differences", "precision")
    assert held(result.pairs, [2 * np.mean((X[0, 0] - X[1:, 0]) * (X[0, 1] - X[1:, 1])), 0]).all()


@pytest.mark.parametrize("index", INDICES)
def test_the_surrogate_needs_few_evaluations_and_its_intervals_hold(index):
    hits, errors = [], []
    for seed in range(2):
        game = network(13, seed)
        truth = brute_force_pairs(game, 13, index)
        result = shapband.estimate(game, 13, interactions=True, budget=400, rng=seed, **INDICES[index])
        hits.append(held(result.pairs, truth))
        errors.append(np.square(result.pairs.values - truth).sum() / (truth @ truth))
    assert result.method == "surrogate"
    assert max(errors) < 0.05
    assert np.mean(hits) > 0.9


@pytest.mark.parametrize("index", ["shapley", "taylor"])
def test_the_surrogate_goes_on_past_its_last_fit_and_ends_exact(monkeypatch, index):
    for module in (run, shapband.estimators.surrogate.rounds):
        monkeypatch.setattr(module, "most_fitted", lambda n_players: 60)
    game, keywords = network(11), {"interactions": True, "method": "surrogate", **INDICES[index]}
    truth = brute_force_pairs(game, 11, index)
    fitted, later = (shapband.estimate(game, 11, budget=budget, **keywords).pairs for budget in (120, 1400))
    assert np.linalg.norm(later.values - truth) < np.linalg.norm(fitted.values - truth) / 3
    assert held(later, truth).mean() > 0.85

    plan = shapband.loop.plan.Plan.of(shapband.core.options.Options.of(keywords), list("abcdefghijk"), None)
    empty, full = game(np.repeat([[False], [True]], 11, axis=1))[:, None]
    task = shapband.estimators.coalitions.Task(
        11, plan.index, empty, full, np.random.default_rng(0), plan.estimand.pairs
    )
    whole = pair_run.PairSurrogateRun(task)
    while len(masks := whole.ask(10**6)):
        whole.tell(game(masks)[:, None])
    np.testing.assert_allclose(whole.estimate().values[11:, 0], truth, atol=1e-10)


def test_all_pairs_of_a_game_too_large_for_the_surrogate():
    game, values, pairs = unanimities(140, 0, most=3)
    result = shapband.estimate(game, 140, interactions=True, budget=6000)
    assert result.method == "regression"
    assert held(result.pairs, pairs["shapley"]).mean() > 0.94
    assert held(result, values).mean() > 0.88
    with pytest.raises(ValueError, match="limited to 8,192 pairs"):
        shapband.estimate(game, 140, interactions=True, method="surrogate")
