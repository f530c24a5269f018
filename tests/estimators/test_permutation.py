from itertools import permutations

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from truth import KNOWN, Counted, brute_force, network, table_game

import shapband
from shapband import Permutation
from shapband.core.estimand import Estimand
from shapband.core.index import Index
from shapband.core.protocol import Block, Scenarios
from shapband.estimators.permutation import cubics, design
from shapband.support.arrays import pack, unpack

SETTINGS = [
    Permutation(),
    Permutation(cuts=False),
    Permutation(antithetic=False),
    Permutation(allocate=True),
]


def rows_of(count, n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, n)) + rng.normal(size=(count, 1))


def repeated(model, row, background, runs=200, **settings):
    """Independent runs in one call: a last column that the model ignores gives each copy of the row its own seed."""
    rows, weights = (background.rows, background.weights) if hasattr(background, "weights") else (background, None)
    padded = np.column_stack([rows, np.zeros(len(rows))])
    copies = np.column_stack([np.tile(row, (runs, 1)), np.arange(1, runs + 1)])
    background = padded if weights is None else shapband.Background(padded, weights)
    result = shapband.explain(lambda x: model(x[:, :-1]), copies, background, **{"method": "permutation"} | settings)
    low, high = result.confidence_interval()
    return result.values[:, :-1], low[:, :-1], high[:, :-1]


def covered(truth, low, high):
    return np.mean((low <= truth + 1e-12) & (truth - 1e-12 <= high))


def assert_unbiased(values, truth):
    assert np.abs(values.mean(axis=0) - truth).max() < 4.5 * values.std(axis=0).max() / np.sqrt(len(values))


def play(run, game, n, limit, doubtful=None):
    """One round of a single row. Returns the coalitions that it asked for."""
    steps, asked = run.round(np.array([limit]), doubtful), []
    try:
        request = next(steps)
        while True:
            asked.append(unpack(request.coalitions, n))
            request = steps.send(game(asked[-1])[:, None])
    except StopIteration:
        return np.concatenate(asked)


def begin(game, n, seed):
    empty, full = game(np.repeat([[False], [True]], n, axis=1))[:, None, None]
    differs = lambda rows, scenarios: pack(np.ones((len(rows), n), bool))  # noqa: E731
    seeds, scenarios = np.array([seed * 2**40 + 1], np.uint64), Scenarios(np.ones(1))
    return Permutation().begin(
        Block(n, Estimand(Index.of("shapley", n)), seeds, scenarios, empty[None], empty, full, differs)
    )


@pytest.mark.parametrize("method", SETTINGS, ids=str)
def test_tables_are_unbiased_and_covered(method):
    model, (row, *background) = network(9), rows_of(41, 9)
    truth = brute_force(table_game(model, row, background), 9)
    values, low, high = repeated(model, row, np.array(background), 400, budget=2000, method=method)
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.93
    if method == Permutation():
        assert np.linalg.norm((high - low).mean(axis=0)) / 2 < 1.25 * 1.96 * np.linalg.norm(values.std(axis=0))


@pytest.mark.parametrize("size", [1, 2, 10, 1500])
@pytest.mark.parametrize("budget", [73, 150, 200, 400, 3000])
def test_intervals_hold_at_any_number_of_draws(size, budget):
    inner, rows = network(8, seed=1), rows_of(size + 1, 8, seed=size)
    model = lambda x: expit(2 * inner(x))  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 8)
    assert covered(truth, *repeated(model, rows[0], rows[1:], 100, budget=budget)[1:]) > 0.92


@pytest.mark.parametrize("budget", [100, 1000])
def test_very_uneven_weights(budget):
    model, rows, weights = network(8), 2 * rows_of(7, 8), np.array([1000, 30, 10, 3, 1, 0.01])
    truth = brute_force(table_game(model, rows[0], rows[1:], weights), 8)
    values, low, high = repeated(model, rows[0], shapband.Background(rows[1:], weights), budget=budget)
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.92


def test_a_rare_extreme_background_row_is_not_missed():
    rows = rows_of(3001, 6)
    rows[7, 2] = 3000
    model = lambda x: x @ np.arange(1.0, 7)  # noqa: E731
    truth = (rows[0] - rows[1:].mean(axis=0)) * np.arange(1, 7)
    _, low, high = repeated(model, rows[0], rows[1:], budget=600)
    assert covered(truth[2], low[:, 2], high[:, 2]) > 0.92


def test_stopping_at_the_default_goal_keeps_coverage():
    inner, rows = network(10, seed=2), rows_of(61, 10)
    model = lambda x: expit(3 * inner(x))  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 10)
    assert covered(truth, *repeated(model, rows[0], rows[1:])[1:]) > 0.93


def test_pairs_beat_walks():
    inner, rows = network(30), rows_of(110, 30)
    model = lambda x: np.abs(inner(x))  # noqa: E731
    errors = [
        np.square(shapband.explain(model, rows[:10], rows[10:], budget=12000, method=method).standard_error).sum()
        for method in (Permutation(), Permutation(cuts=False))
    ]
    assert 1.3 * errors[0] < errors[1]


@pytest.mark.parametrize("method", [*SETTINGS, Permutation(truncation=0.1)], ids=str)
def test_null_players_are_zero_and_the_rest_sum_up_within_the_budget(method):
    inner, rows = network(10), rows_of(55, 14)
    rows[:, 13] = 1
    model = Counted(lambda x: np.column_stack([inner(x[:, :10]), x[:, 0] * x[:, 1] * x[:, 13]]))
    result = shapband.explain(model, rows[:5], rows[5:], budget=3000, method=method)
    assert not result.values[:, 10:].any()
    assert (result.standard_error[:, 10:13] > 0).all()
    assert not result.standard_error[:, 13].any()
    np.testing.assert_allclose(result.values.sum(axis=1), result.prediction - result.base_value, atol=1e-12)
    assert (result.n_evals > 2950).all()
    assert (result.n_evals <= 3000).all()
    assert model.rows == result.n_evals.sum() + 50


def test_each_output_has_its_own_values():
    first, second, rows = network(8), network(8, seed=1), rows_of(31, 8)
    model = lambda x: np.column_stack([first(x), 1e-9 * second(x), 1e9 * x[:, 0] * x[:, 1]])  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 8)
    values, low, high = repeated(model, rows[0], rows[1:], budget=1500)
    for output in range(3):
        assert_unbiased(values[..., output], truth[:, output])
    assert np.mean((low <= truth) & (truth <= high), axis=(0, 1)).min() > 0.93


def test_a_player_that_the_pilot_missed_is_found():
    rows = rows_of(201, 8)
    rows[0, 6:] = 0
    model = lambda x: x[:, :6].sum(axis=1) + 20.0 * (x[:, 7] > np.sort(rows[:, 7])[-7])  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 8)
    values, low, high = repeated(model, rows[0], rows[1:], budget=3000)
    assert np.mean(values[:, 7] != 0) > 0.98
    assert not values[:, 6].any()
    assert covered(truth[7], low[:, 7], high[:, 7]) > 0.9


@pytest.mark.parametrize("method", SETTINGS[:2], ids=str)
def test_a_larger_budget_repeats_a_smaller_one(method):
    inner, rows = network(9), rows_of(31, 12)

    def asked(budget):
        calls = []

        def model(x):
            calls.extend(map(bytes, x))
            return inner(x[:, :9]) + (x[:, 9] > 2)

        shapband.explain(model, rows[:1], rows[1:], budget=budget, method=method)
        return set(calls)

    most = asked(3000)
    assert all(asked(budget) <= most for budget in range(90, 2000, 83))


def test_a_row_gets_the_same_answer_alone():
    rows = rows_of(46, 12)
    model = lambda x: np.tanh(x[:, :6].sum(axis=1)) * x[:, 6] + (x[:, 7] > 2)  # noqa: E731
    together = shapband.explain(model, rows[:6], rows[6:], method="permutation")
    alone = shapband.explain(model, rows[4:5], rows[6:], method="permutation")
    np.testing.assert_allclose(together.values[4], alone.values[0], rtol=1e-12)
    assert together.n_evals[4] == alone.n_evals[0]


@pytest.mark.parametrize("method", SETTINGS[1:], ids=str)
def test_published_values_of_a_voting_game(method):
    game, truth = KNOWN["security_council"]
    results = [shapband.estimate(game, 15, budget=1500, method=method, rng=seed) for seed in range(40)]
    assert_unbiased(np.array([result.values for result in results]), truth)
    assert np.mean([covered(truth, *result.confidence_interval()) for result in results]) > 0.93
    assert all(result.standard_error.all() for result in results)


def test_a_pair_of_walks_is_exact_for_pairwise_interactions():
    pairs = np.triu(rows_of(20, 20))
    game = lambda masks: np.einsum("mi,ij,mj->m", masks, pairs, masks)  # noqa: E731
    truth = (pairs + pairs.T).sum(axis=1) / 2
    np.testing.assert_allclose(shapband.estimate(game, 20, budget=400, method="permutation").values, truth)
    one_way = shapband.estimate(game, 20, budget=400, method=Permutation(antithetic=False))
    assert np.abs(one_way.values - truth).max() > 0.1


def test_allocation_favours_the_noisy_players():
    game = lambda masks: masks.sum(axis=1) + 30.0 * masks[:, :3].all(axis=1) * masks[:, 3]  # noqa: E731
    even, steered = (
        shapband.estimate(game, 40, budget=40000, method=Permutation(allocate=allocate)).standard_error[:4].mean()
        for allocate in (False, True)
    )
    assert steered < 0.7 * even


def test_truncation_saves_evaluations_where_the_payoff_levels_off():
    game = lambda masks: 1 - 0.5 ** masks.sum(axis=1)  # noqa: E731
    whole, short = (shapband.estimate(game, 60, atol=0.02, method=Permutation(truncation=t)) for t in (0, 0.01))
    assert short.n_evals < whole.n_evals / 4
    assert covered(1 / 60, *short.confidence_interval()) > 0.85


def test_doubtful_players_are_measured_alone_and_stay_unbiased():
    game, doubtful, values, errors = network(14), np.arange(14)[None] < 2, [], []
    for seed in range(100):
        run = begin(game, 14, seed)
        for _ in range(4):
            play(run, game, 14, 10**6)
        before = run.estimate(np.array([0]))
        asked = sum(len(play(run, game, 14, 10**6, doubtful)) for _ in range(3))
        after = run.estimate(np.array([0]))
        assert after.dof[0, 0, 0] - before.dof[0, 0, 0] >= asked / 8
        assert after.dof[0, 5, 0] == before.dof[0, 5, 0]
        values.append(after.values[0, :, 0])
        errors.append(np.square(after.factor[0, :, :, 0]).sum(axis=0))
    assert_unbiased(np.array(values), brute_force(game, 14))
    np.testing.assert_allclose(np.sqrt(np.mean(errors, axis=0)), np.std(values, axis=0), rtol=0.3)


def test_a_ranking_on_a_table_is_covered():
    slopes = np.r_[3, 2.8, np.full(38, 0.2)]
    background = rows_of(50, 40)
    model = lambda x: x @ slopes + 5 * np.sin(x[:, 2:5]).prod(axis=1)  # noqa: E731
    truth = slopes * (1 - background.mean(axis=0))
    _, low, high = repeated(model, np.ones(40), background, 100, top_k=1, tie_tol=0.01)
    assert covered(truth[:2], low[:, :2], high[:, :2]) > 0.92


@pytest.mark.parametrize("table", [False, True])
def test_thousands_of_players(table):
    slopes = np.random.default_rng(0).exponential(size=1500) ** 3
    if table:
        background = rows_of(20, 1500)
        result = shapband.explain(lambda x: x @ slopes, np.ones((1, 1500)), background, budget=60000)[0]
        slopes = slopes * (1 - background.mean(axis=0))
    else:
        result = shapband.estimate(lambda masks: masks @ slopes, 1500, budget=30000, method="permutation")
    assert covered(slopes, *result.confidence_interval()) > 0.93
    assert np.corrcoef(slopes, result.values)[0, 1] > 0.95


def test_cost_follows_the_columns_that_differ():
    rows = sparse.random(31, 5000, density=10 / 5000, format="csr", random_state=0)
    slopes = np.random.default_rng(0).normal(size=5000)
    result = shapband.explain(lambda x: x @ slopes, rows[:1], rows[1:], budget=4000, method="permutation")[0]
    truth = slopes * (rows[0].toarray()[0] - rows[1:].toarray().mean(axis=0))
    assert not result.values[truth == 0].any()
    assert np.corrcoef(truth, result.values)[0, 1] > 0.99


@pytest.mark.parametrize(
    ("setting", "error"),
    [({"truncation": 1}, ValueError), ({"truncation": "a"}, ValueError), ({"allocate": "yes"}, TypeError)],
)
def test_bad_settings_are_named(setting, error):
    with pytest.raises(error, match=next(iter(setting))):
        Permutation(**setting)


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_the_scale_of_the_payoffs_does_not_matter(scale):
    model, rows = network(12), rows_of(41, 12)
    plain, scaled = (
        shapband.explain(lambda x, by=by: by * model(x), rows[:1], rows[1:], budget=2000, method="permutation")
        for by in (1, scale)
    )
    assert (np.abs(scaled.values / scale - plain.values) < 4 * plain.standard_error).all()
    np.testing.assert_allclose(scaled.standard_error / scale, plain.standard_error, rtol=0.5)


@pytest.mark.parametrize("size", [30, 300])
def test_a_few_extreme_background_rows_are_inside_the_intervals(size):
    background = np.random.default_rng(1).normal(size=(5000, 14))
    background[:, 13] = np.arange(5000) % 1000 == 0

    def model(rows):
        return np.tanh(rows[:, 0] + rows[:, 1] * rows[:, 2]) + size * rows[:, 13]

    low, high = shapband.explain(model, background[1:201], background).confidence_interval()
    assert np.mean((low[:, 13] <= -size / 1000) & (-size / 1000 <= high[:, 13])) >= 0.92


def pairwise_model(n):
    """Each scenario's odd parts are linear in the players, with slopes that no principal component predicts."""
    products = np.random.default_rng(0).normal(size=(n, n))
    return lambda x: np.einsum("ri,ij,rj->r", np.sin(2 * x), products, np.sin(2 * x)), products


@pytest.mark.parametrize(("cells", "gain"), [(2**21, 100), (0, 30)], ids=["one sweep", "several"])
def test_whole_draws_nearly_solve_a_model_of_pairwise_terms(cells, gain, monkeypatch):
    (model, products), rows = pairwise_model(16), rows_of(41, 16)
    own, others = np.sin(2 * rows[0]), np.sin(2 * rows[1:])
    truth = ((own - others) * ((own + others) @ (products + products.T)) / 2).mean(axis=0)
    monkeypatch.setattr("shapband.estimators.permutation.pair_run._SWEEP_CELLS", cells)
    values, low, high = repeated(model, rows[0], rows[1:], 30, budget=20000)
    walked = repeated(model, rows[0], rows[1:], 30, budget=20000, method=Permutation(cuts=False))[0]
    assert gain * np.square(values - truth).mean() < np.square(walked - truth).mean()
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.93


@pytest.mark.parametrize("n_draws", [0.5, 0.9, 1.1, 1.4, 2, 4])
def test_each_player_is_covered_around_one_draw_a_scenario(n_draws):
    """There the variance goes from counting all of a residual to counting its noise alone."""
    inner, rows = network(11, seed=3), rows_of(61, 11)
    model = lambda x: expit(2 * inner(x))  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 11)
    values, low, high = repeated(model, rows[0], rows[1:], 300, budget=100 + int(n_draws * 60 * 22))
    assert_unbiased(values, truth)
    assert np.mean((low <= truth) & (truth <= high), axis=0).min() > 0.91


@pytest.mark.parametrize("n_scenarios", [1, 30])
def test_a_design_too_wide_to_search_is_unbiased_and_covered(n_scenarios):
    rng, n = np.random.default_rng(0), 300
    row, background, slopes = rng.normal(size=n), rng.normal(size=(n_scenarios, n)), rng.normal(size=n) / 3
    core = lambda x: 3 * np.tanh(x[:, :6].sum(axis=1)) * x[:, 6]  # noqa: E731
    truth = slopes * (row - background.mean(axis=0))
    truth[:7] += brute_force(table_game(core, row[:7], background[:, :7]), 7)
    values, low, high = repeated(lambda x: x @ slopes + core(x), row, background, 30, budget=24000)
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.93
    assert covered(truth[:7], low[:, :7], high[:, :7]) > 0.9


@pytest.mark.parametrize("by_ridge", [False, True])
@pytest.mark.parametrize("n", [2, 3, 6])
def test_the_design_gives_shapley_values_on_average_over_all_deals(n, by_ridge):
    payoffs, matrices = np.random.default_rng(n).normal(size=2**n), design.matrices_for(np.array([n]), by_ridge)[0]
    game = lambda masks: payoffs[masks @ (1 << np.arange(n))]  # noqa: E731
    total, found = payoffs[-1] - payoffs[0], []
    for columns in map(list, permutations(range(n))):
        signs = matrices.signs[:, columns]
        residuals = (game(signs > 0) - game(signs < 0)) / 2 - signs.sum(axis=1) * total / n
        found.append(total / n + residuals @ matrices.weights[:, columns])
    np.testing.assert_allclose(np.mean(found, axis=0), brute_force(game, n), atol=1e-6)


@pytest.mark.parametrize("budget", [500, 1500, 5000])
def test_scenarios_that_differ_in_few_or_many_players_are_unbiased_and_covered(budget):
    rng, inner = np.random.default_rng(0), network(12, seed=2)
    background = 1.0 * (rng.random((80, 12)) < rng.random((80, 1)))
    model = lambda x: expit(3 * inner(x))  # noqa: E731
    truth = brute_force(table_game(model, np.zeros(12), background), 12)
    values, low, high = repeated(model, np.zeros(12), background, budget=budget)
    assert_unbiased(values, truth)
    assert np.mean((low <= truth) & (truth <= high), axis=0).min() > 0.9


def test_rare_classes_do_not_make_a_default_call_dear():
    """A rare class's payoff is tiny in all scenarios but one, so its fits must not be stretched to that one."""
    rng = np.random.default_rng(0)
    slopes, rows = rng.normal(size=(30, 60)) / 3, rng.normal(size=(104, 30))
    assert shapband.explain(lambda x: softmax(x @ slopes, axis=1), rows[:4], rows[4:]).n_evals.mean() < 20_000


@pytest.mark.parametrize("steepness", [3, 12, 60])
def test_payoffs_of_very_different_sizes(steepness):
    """Whole rows have probabilities as small as 1e-200, and only a few mixes of two have large ones."""
    rng = np.random.default_rng(0)
    signs = np.r_[np.ones(5), -np.ones(5)]
    rows = rng.normal(size=(41, 10)) / 4 + np.r_[-1, np.ones(40)][:, None] * signs
    model = lambda x: expit(steepness * (x.sum(axis=1) - 7))  # noqa: E731
    truth = brute_force(table_game(model, rows[0], rows[1:]), 10)
    values, low, high = repeated(model, rows[0], rows[1:], 500, budget=3000)
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.92


def test_weights_that_leave_almost_nothing_to_the_other_rows():
    rows, slopes = rows_of(30, 20), np.arange(20.0)
    background = shapband.Background(rows, np.r_[1, np.full(29, 1e-40)])
    result = shapband.explain(lambda x: x @ slopes, rows[:2], background, budget=3000, method="permutation")
    np.testing.assert_allclose(result.values, (rows[:2] - rows[0]) * slopes, atol=1e-2)
    assert np.isfinite(result.standard_error).all()


def test_an_extreme_background_row_of_a_small_output_is_inside_its_intervals():
    rows = rows_of(3001, 6)
    rows[7, 2] = 3000
    model = lambda x: np.column_stack([1e6 * x[:, 0], x[:, 1] + np.maximum(x[:, 2] - 100, 0)])  # noqa: E731
    _, low, high = repeated(model, rows[0], rows[1:], budget=600)
    assert covered(-2900 / 3000, low[:, 2, 1], high[:, 2, 1]) > 0.92


def test_wild_values_in_a_few_background_rows_do_not_upset_the_control_variate():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2001, 20))
    rows[:, 10:] = np.exp(2 * rows[:, 10:])
    rows /= rows.std(axis=0)
    model = lambda x: np.exp(-np.square(x - 0.3).mean(axis=1))  # noqa: E731
    errors = np.square((values := repeated(model, rows[0], rows[1:], 60, budget=6000)[0]) - values.mean(axis=0))
    assert errors.sum(axis=1).max() < 6 * np.median(errors.sum(axis=1))


@pytest.mark.parametrize("goal", [{"budget": 8000}, {"rtol": 0.03}], ids=str)
def test_intervals_hold_where_a_scenario_has_a_part_of_a_draw(goal):
    """There a draw must be left out of its own scenario's prediction."""
    (inner, _), rows = pairwise_model(9), rows_of(1201, 9)
    model = lambda x: np.tanh(inner(x) / 12)  # noqa: E731
    weights = np.random.default_rng(0).uniform(0.2, 1, 1200)
    truth = brute_force(table_game(model, rows[0], rows[1:], weights), 9)
    values, low, high = repeated(model, rows[0], shapband.Background(rows[1:], weights), 150, **goal)
    assert_unbiased(values, truth)
    assert covered(truth, low, high) > 0.93


def test_a_rule_that_few_background_rows_meet_keeps_a_run_from_stopping_early():
    rng = np.random.default_rng(1)
    rows, slopes = rng.normal(size=(500, 12)), rng.normal(size=12) / 10
    model = lambda x: x @ slopes + 3.0 * (x[:, :4] > 0).all(axis=1)  # noqa: E731
    truth = brute_force(table_game(model, rows[-6], rows[:100]), 12)
    assert covered(truth, *repeated(model, rows[-6], rows[:100], 100)[1:]) > 0.94


def test_cubic_control_terms_have_no_shapley_values():
    weights = np.random.default_rng(0).normal(size=7)

    def game(masks):
        signs = masks - 0.5
        return cubics.cubic.py_func(signs @ weights, signs @ weights**2, weights.sum(), weights @ weights, 0.3)

    assert np.abs(game(np.tri(7, dtype=bool))).max() > 0.01
    np.testing.assert_allclose(brute_force(game, 7), 0, atol=1e-14)


def test_bins_predict_the_effects_of_category_codes(monkeypatch):
    rng = np.random.default_rng(0)
    rows, effects = rng.integers(0, 5, size=(3005, 20)).astype(float), rng.normal(size=(20, 5))

    def variance():
        model = lambda x: np.tanh(effects[np.arange(20), x.astype(int)].sum(axis=1) / 8)  # noqa: E731
        return np.square(shapband.explain(model, rows[:5], rows[5:], budget=12000).standard_error).sum()

    with_bins = variance()
    monkeypatch.setattr("shapband.estimators.permutation.control._BIN_PRIOR", 1e-12)
    assert 2 * with_bins < variance()
