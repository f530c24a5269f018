"""Weights that need few coalitions, budgets that pay for few, and games too wide to hold all of theirs."""

import tracemalloc
from math import comb

import numpy as np
import pytest
from truth import Counted, assert_coverage, brute_force, held, network, table_game

import shapband


def weights_on(sizes, n):
    return np.bincount(sizes, minlength=n) / len(sizes)


def test_leave_one_out_takes_one_evaluation_a_player():
    slopes = np.linspace(-1, 1.1, 200) / 9
    game = Counted(lambda masks: np.tanh(masks @ slopes))
    result = shapband.estimate(game, 200, index=weights_on([199], 200), noisy=False)
    assert (result.method, result.n_evals, game.rows) == ("exact", 202, 202)
    np.testing.assert_allclose(result.values, np.tanh(slopes.sum()) - np.tanh(slopes.sum() - slopes), atol=1e-14)


def test_leave_one_out_on_a_wide_table():
    rng = np.random.default_rng(0)
    (row, *background), slopes = rng.normal(size=(6, 200)), rng.normal(size=200) / 9
    index, background = weights_on([199], 200), np.array(background)
    result = shapband.explain(lambda rows: np.tanh(rows @ slopes), row[None], background, index=index, noisy=False)[0]
    assert (result.method, result.n_evals) == ("exact", 1 + 5 * 200)
    truth = np.tanh(row @ slopes) - np.tanh(row @ slopes - slopes * (row - background)).mean(axis=0)
    np.testing.assert_allclose(result.values, truth, atol=1e-14)


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize("sizes", [[0], [9], [0, 9], [4], [5], [1, 2, 8]], ids=str)
def test_weights_with_zeros_cost_only_their_sizes(sizes, method):
    game, index, rng = network(10), weights_on(sizes, 10), np.random.default_rng(0)
    result = shapband.estimate(lambda m: np.outer(game(m), [1, -2]), 10, index=index, method=method, noisy=False)
    assert result.n_evals == sum(comb(10, size) for size in {0, 10, *sizes, *np.add(sizes, 1)})
    np.testing.assert_allclose(result.values, np.outer(brute_force(game, 10, index), [1, -2]), atol=1e-12)

    # Rows of a table differ from each background row in other columns.
    rows, background, weights = rng.integers(3, size=(3, 10)), rng.integers(3, size=(7, 10)), rng.random(7)
    result = shapband.explain(game, rows, shapband.Background(background, weights), index=index, method=method)
    truth = [brute_force(table_game(game, row, background, weights), 10, index) for row in rows]
    np.testing.assert_allclose(result.values, truth, atol=1e-12)


def test_sampling_keeps_to_the_sizes_that_the_weights_need():
    index, hits, sizes = weights_on([6, 7], 14), [], set()
    for seed in range(20):
        game = network(14, seed)
        watched = lambda masks, game=game: (sizes.update(masks.sum(axis=1).tolist()), game(masks))[1]  # noqa: E731
        hits += list(
            held(shapband.estimate(watched, 14, index=index, budget=300, rng=seed), brute_force(game, 14, index))
        )
    assert sizes == {0, 6, 7, 8, 14}
    assert_coverage(hits, 0.95, 20)


@pytest.mark.parametrize("method", ["auto", "montecarlo", "marginal_contributions"])
def test_finishing_by_enumeration_keeps_to_the_budget(method):
    game = Counted(network(14))
    budget = comb(14, 3) + comb(14, 4) + 20
    result = shapband.estimate(game, 14, index=weights_on([3], 14), method=method, budget=budget)
    assert game.rows == result.n_evals <= budget


@pytest.mark.parametrize("method", ["complementary", "neyman"])
@pytest.mark.parametrize(("n", "fraction"), [(10, 0.05), (10, 0.003), (7, 0.1), (12, 0.01)])
def test_a_small_fraction_gives_an_estimate_with_unknown_errors(method, n, fraction):
    game = Counted(network(n))
    with pytest.warns(shapband.GoalMissed, match="too small"):
        result = shapband.estimate(game, n, method=method, budget_fraction=fraction)
    assert game.rows <= fraction * (2**n - 2) + 2
    assert np.isnan(result.standard_error).all()
    assert result.values.sum() == pytest.approx(result.prediction - result.base_value)


@pytest.mark.filterwarnings("ignore::shapband.GoalMissed")
def test_one_covering_round_is_unbiased():
    game = network(10)
    runs = np.array([shapband.estimate(game, 10, method="complementary", budget=48, rng=k).values for k in range(200)])
    assert (np.abs(runs.mean(axis=0) - brute_force(game, 10)) < 4 * runs.std(axis=0) / np.sqrt(200)).all()
    assert runs.std(axis=0).max() < np.abs(brute_force(game, 10)).max()


@pytest.mark.filterwarnings("ignore::shapband.GoalMissed")
@pytest.mark.parametrize("n_background", [1, 2, 5, 40])
def test_a_small_fraction_works_on_tables(n_background):
    rows = np.random.default_rng(0).normal(size=(42, 10))
    result = shapband.explain(network(10), rows[:2], rows[2:][:n_background], method="neyman", budget_fraction=0.05)
    assert (result.n_evals <= 53 * n_background).all()
    np.testing.assert_allclose(result.values.sum(axis=1), result.prediction - result.base_value)


def test_auto_keeps_the_surrogate_past_256_players():
    slopes = np.random.default_rng(0).normal(size=300)
    result = shapband.estimate(lambda masks: masks @ slopes, 300, budget=1000)
    assert result.method == "surrogate"
    np.testing.assert_allclose(result.values, slopes, atol=0.01)


@pytest.mark.parametrize("index", ["banzhaf", weights_on([15_999], 16_000)], ids=["banzhaf", "leave-one-out"])
def test_a_wide_game_never_holds_all_its_coalitions(index, monkeypatch):
    monkeypatch.setattr("shapband.estimators.strata.ROUND_BYTES", 2**22)
    tracemalloc.start()
    result = shapband.estimate(lambda masks: masks[:, 7] + 2.0 * masks[:, -1], 16_000, index=index, budget=130_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.values, np.bincount([7, 15_999, 15_999]), atol=1e-12)
    assert peak < 200e6  # the 128,000 coalitions of four draws take 256 MB, packed


@pytest.mark.filterwarnings("ignore::shapband.GoalMissed")
@pytest.mark.parametrize("method", ["montecarlo", "complementary", "neyman"])
def test_stratified_methods_hold_no_array_of_sizes_by_players(method, monkeypatch):
    monkeypatch.setattr("shapband.estimators.strata.ROUND_BYTES", 2**21)
    tracemalloc.start()
    result = shapband.estimate(lambda masks: masks.sum(axis=1), 5000, method=method, budget=15_010)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.values.sum() == pytest.approx(5000) and result.n_evals >= 15_000
    assert peak < 200e6  # one such array takes that much


@pytest.mark.parametrize("method", ["montecarlo", "neyman", "kernel"])
def test_batches_and_rebuilt_masks_change_nothing(method, monkeypatch):
    game, n = network(520), 520
    whole = shapband.estimate(game, n, method=method, budget=14_000)
    for name, value in {"ROUND_BYTES": 2**17, "MOST_STORED_PLAYERS": 0, "CHUNK": 1}.items():
        monkeypatch.setattr(f"shapband.estimators.strata.{name}", value)
    in_parts = shapband.estimate(game, n, method=method, budget=14_000)
    np.testing.assert_allclose(in_parts.values, whole.values, atol=1e-10)
    np.testing.assert_allclose(in_parts.standard_error, whole.standard_error, rtol=0.02)


@pytest.mark.parametrize("n", [66, 67, 140])
def test_covers_of_every_size_fill_every_cell(n):
    masks = shapband.NeymanSteps(n, budget=10**5, m_init=3).sample_masks()
    counts = shapband.complementary_cells(masks, np.zeros(len(masks))).counts
    assert len(np.unique(masks, axis=0)) == len(masks) and (counts[:, 2:-1] >= 3).all()


@pytest.mark.parametrize("method", ["kernel", "surrogate", "sparse"])
def test_a_method_with_quadratic_memory_refuses_a_wide_game_at_once(method):
    game = Counted(lambda masks: masks[:, 0])
    with pytest.raises(ValueError, match=r"is limited to [\d,]+ players.*24,000 here"):
        shapband.estimate(game, 24_000, method=method)
    assert game.rows == 0


def test_a_pooled_design_is_refused_only_if_many_players_differ():
    rows, model = np.random.default_rng(0).normal(size=(41, 6000)), Counted(lambda rows: rows[:, 0])
    with pytest.raises(ValueError, match="6,000 are too many"):
        shapband.explain(model, rows[:1], rows[1:], method="montecarlo")
    assert model.rows <= 41
    rows[:, 5:] = 0
    result = shapband.explain(model, rows[:1], rows[1:], method="montecarlo", budget=2000)
    assert result.values[0, 0] == pytest.approx(rows[0, 0] - rows[1:, 0].mean(), abs=0.3)
