"""What comes back from the model, and when a run ends."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from truth import Counted, brute_force, network, table_game

import shapband

DATA = np.random.default_rng(0).normal(size=(60, 14))
MODEL = network(14)


def half_widths(result):
    low, high = result.confidence_interval()
    return (high - low) / 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_payoff_that_is_not_finite_shows_its_row(bad):
    with pytest.raises(ValueError, match=rf"returned {bad} for the row \(x0=1.0, x1=4.0\)"):
        shapband.explain(lambda x: np.where(x.sum(axis=1) == 5, bad, 0), [[1.0, 2]], [[0.0, 4]])
    with pytest.raises(ValueError, match=r"background row 1, the row \(x0=0.0, x1=5.0\)"):
        shapband.explain(lambda x: np.where(x.sum(axis=1) == 5, bad, 0), [[1.0, 2]], [[0.0, 0], [0, 5]])
    with pytest.raises(ValueError, match="the coalition of 'b'"):
        shapband.estimate(lambda m: np.where(m[:, 1] & ~m[:, 0], bad, 0), 2, names=["a", "b"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: np.full(len(x), "yes"), "labels such as 'yes'.*predict_proba"),
        (lambda x: np.zeros(len(x) - 1), "one number, or one row of numbers, for each of the 60"),
        (lambda x: None, "returned NoneType"),
        (lambda x: np.zeros((len(x), len(x))), "same number for every input"),
        ("model.pkl", "model is a str"),
    ],
)
def test_a_model_that_returns_the_wrong_thing_is_told_what_is_needed(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shapband.explain(model, DATA[:1], DATA)


def test_thirty_small_effects_are_all_kept():
    slopes = np.linspace(0.01, 0.02, 30)
    result = shapband.explain(lambda x: x @ slopes, np.ones((1, 30)), np.zeros((1, 30)))
    np.testing.assert_allclose(result.values[0], slopes, rtol=0.05)


@pytest.mark.parametrize("method", ["auto", "permutation", "kernel"])
def test_trivial_questions_are_exact_at_once(method):
    one = shapband.explain(lambda x: x[:, 0] ** 2, [[3.0]], [[1.0], [2]], method=method, noisy=False)
    same = shapband.explain(MODEL, DATA[:1], DATA[:1], method=method, noisy=False)
    assert one.values.tolist() == [[6.5]] and not same.values.any()
    for result in (one, same):
        assert (result.stop_reason[0], result.n_evals[0]) == ("exact", 1) and not result.standard_error.any()


def test_a_constant_model_ends_well_before_a_million_rows():
    wide = np.random.default_rng(0).normal(size=(20, 40))
    with pytest.warns(shapband.GoalMissed, match="default cap.*No payoff varied"):
        result = shapband.explain(lambda x: np.ones(len(x)), wide[:1], wide)
    assert not result.values.any() and np.isnan(result.standard_error).all() and 50_000 <= result.n_evals[0] < 150_000


def test_an_output_that_never_moves_does_not_hold_back_the_others():
    with pytest.warns(shapband.GoalMissed, match="No payoff varied"):
        result = shapband.explain(lambda x: np.c_[MODEL(x), 0 * x[:, 0]], DATA[:1], DATA)
    assert result.stop_reason[0] == "precision" and np.isfinite(result.standard_error[..., 0]).all()


@pytest.mark.parametrize("index", ["shapley", "banzhaf"])
def test_eleven_hundred_players_just_work(index):
    slopes = np.random.default_rng(0).normal(size=1100)
    result = shapband.estimate(lambda masks: masks @ slopes, 1100, index=index)
    assert np.abs(result.values - slopes).max() <= 0.1 * np.abs(slopes).max() and result.stop_reason == "precision"


def test_a_budget_fraction_is_a_share_of_the_coalitions_at_any_size():
    game = Counted(MODEL)
    shapband.estimate(game, 14, method="kernel", budget_fraction=0.1)
    assert game.rows == int(0.1 * (2**14 - 2)) + 2
    with pytest.raises(ValueError, match=r"10\^331 evaluations"):
        shapband.estimate(game, 1100, budget_fraction=0.5)
    assert shapband.estimate(lambda m: m.sum(axis=1), 1100, budget_fraction=0.5, rtol=0.1).stop_reason == "precision"


def test_an_enumeration_past_the_limit_is_refused_before_any_is_paid():
    game = Counted(lambda masks: masks.sum(axis=1))
    with pytest.raises(ValueError, match="limited to 26 players"):
        shapband.estimate(game, 40, method="exact")
    with pytest.raises(ValueError, match="limit of 100,000"):
        shapband.estimate(game, 10**9)
    assert not game.calls


def test_global_random_state_is_untouched():
    before = random.getstate(), np.random.get_state()[1].copy()  # noqa: NPY002
    shapband.explain(MODEL, DATA[:2], DATA)
    shapband.estimate(MODEL, 14)
    assert random.getstate() == before[0] and (np.random.get_state()[1] == before[1]).all()  # noqa: NPY002


def test_rows_stop_one_by_one_at_the_goal_and_share_model_calls():
    model = Counted(MODEL)
    result = shapband.explain(model, DATA[:40], DATA, rtol=0.1, atol=0.01)
    assert set(result.stop_reason) == {"precision"} and len(set(result.n_evals)) > 3
    assert (half_widths(result).max(axis=1) <= 0.01 + 0.1 * np.abs(result.values).max(axis=1)).all()
    assert model.rows == result.n_evals.sum() + 60 and len(model.calls) < model.rows / 500


def test_runs_stopped_by_the_default_goal_cover_the_truth():
    rng, hits = np.random.default_rng(0), []
    for seed in range(4):
        model, rows, background = network(11, seed), rng.normal(size=(25, 11)), rng.normal(size=(40, 11))
        low, high = shapband.explain(model, rows, background, method="permutation").confidence_interval()
        truth = shapband.explain(model, rows, background, method="exact").values
        hits.append((low <= truth) & (truth <= high))
    assert np.mean(hits) >= 0.93


def test_auto_enumerates_when_that_is_cheap_or_paid_for():
    assert shapband.estimate(network(8), 8).method == "exact"
    assert shapband.estimate(MODEL, 14, budget=2**14).method == "exact"
    assert shapband.estimate(MODEL, 14, budget=2**10).method != "exact"
    tight = shapband.explain(network(9), DATA[:1, :9], DATA[1:, :9], rtol=1e-6)
    assert tight.stop_reason[0] == "exact" and tight.n_evals[0] < 1.5 * 59 * 2**9


@pytest.mark.parametrize("index", ["shapley", "banzhaf", [0.4, 0.1, 0, 0.2, 0.25, 0.05]])
def test_enumeration_skips_equal_features_under_any_index(index):
    data, model = np.random.default_rng(0).integers(2, size=(12, 6)), Counted(network(6))
    result = shapband.explain(model, data[:3], data[3:], method="exact", index=index)
    assert model.rows < 3 * 9 * 2**6 / 3
    np.testing.assert_allclose(
        result.values, [brute_force(table_game(model, row, data[3:]), 6, index) for row in data[:3]], atol=1e-12
    )


def test_enumeration_in_several_steps():
    np.testing.assert_allclose(shapband.estimate(network(18), 18, method="exact").values, brute_force(network(18), 18))


def test_a_missed_goal_warns_once_at_the_callers_line():
    with pytest.warns(shapband.GoalMissed, match="rtol=0.001.*budget.*5 of 5 rows") as caught:
        result = shapband.explain(MODEL, DATA[:5], DATA, rtol=0.001, budget=500)
    widest = (half_widths(result).max(axis=1) / np.abs(result.values).max(axis=1)).max()
    assert f"±{100 * widest:.3g}%" in str(caught[0].message)
    assert [warning.filename for warning in caught] == [__file__] and set(result.stop_reason) == {"budget"}


@pytest.fixture
def simulated_time(monkeypatch):
    """A model that takes a millisecond a row, on a clock that nothing else moves."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def model(rows):
        now[0] += len(rows) / 1000
        return MODEL(rows)

    return model, now


def test_a_deadline_is_used_and_kept(simulated_time):
    model, now = simulated_time
    with pytest.warns(shapband.GoalMissed, match="deadline"):
        result = shapband.explain(model, DATA[:1], DATA, rtol=1e-4, deadline=5)
    assert 4 < now[0] <= 5 and result.stop_reason[0] == "deadline" and np.isfinite(result.standard_error).all()
    assert result.values.sum() == pytest.approx(result.prediction[0] - result.base_value[0])


def test_rows_that_a_deadline_never_reached_are_nan(simulated_time):
    model, now = simulated_time
    with pytest.warns(shapband.GoalMissed, match="NaN"):
        result = shapband.explain(model, DATA, DATA, rtol=0.3, deadline=10)
    assert now[0] <= 10 and result.stop_reason[0] == "precision" and result.stop_reason[-1] == "deadline"
    assert np.isnan(result.values[-1]).all() and result.n_evals[-1] == 0
    assert np.isfinite(result.importance().importance).all() and result.top_k is None
    assert f"over the {np.isfinite(result.values[:, 0]).sum()} rows that were reached" in str(result)
    assert 59 not in result.reasons(2).row.tolist() and result[-1].top(2).tiers == []


def test_a_deadline_holds_during_the_pass_over_the_background(simulated_time):
    model, now = simulated_time
    with pytest.warns(shapband.GoalMissed):
        result = shapband.explain(model, DATA[:1], np.tile(DATA, (100, 1)), deadline=1)
    assert now[0] <= 1 and np.isnan(result.values).all()


def test_ctrl_c_returns_what_is_known():
    counted = Counted(MODEL)

    def model(rows):
        if counted.rows > 20_000:
            os.kill(os.getpid(), signal.SIGINT)
        return counted(rows)

    with pytest.warns(shapband.GoalMissed, match="interrupted"):
        result = shapband.explain(model, DATA[:2], DATA, rtol=1e-4)
    assert set(result.stop_reason) == {"interrupted"} and np.isfinite(result.standard_error).all()
    np.testing.assert_allclose(result.values.sum(axis=1), result.prediction - result.base_value)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_progress_is_shown_when_asked_and_silent_off_a_terminal(capsys):
    shapband.explain(MODEL, DATA[:2], DATA)
    assert capsys.readouterr().err == ""
    shapband.explain(MODEL, DATA[:2], DATA, progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_sampler_takes_payoffs_again_after_refusing_them():
    sampler = shapband.Sampler(3)
    for bad in ([1.0], [np.nan, 0]):
        with pytest.raises(ValueError, match="returned"):
            sampler.tell(bad)
    while len(masks := sampler.ask()):
        sampler.tell(masks @ [1.0, 2, 3])
    np.testing.assert_allclose(sampler.result().values, [1, 2, 3])


def test_importing_the_package_loads_no_heavy_library():
    heavy = "{'numba', 'pandas', 'sklearn', 'scipy', 'matplotlib', 'torch', 'pyarrow'}"
    code = f"import sys, shapband; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from shapband.support.compiling import compiled\n@compiled()\ndef one(): return 1"
    )
    # Files in the folders' places stop even root.
    (blocked := tmp_path / "__pycache__").touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    code = "import kernel; print(kernel.one(), kernel.one.stats.cache_path)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | places, text=True)
    assert printed.split() == ["1", "None"]


def test_skipped_looks_do_not_delay_the_goal(monkeypatch):
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(140, 20)), rng.normal(size=20)
    given = (lambda rows: np.tanh(rows @ slopes / 3), X[100:], X[:100])
    skipping = shapband.explain(*given, method="kernel", rtol=0.02)
    monkeypatch.setattr("shapband.loop.block._LONGEST_SKIP", 0)
    looking = shapband.explain(*given, method="kernel", rtol=0.02)
    np.testing.assert_array_equal(skipping.n_evals, looking.n_evals)
    assert np.isfinite(skipping.history).sum() < 0.8 * np.isfinite(looking.history).sum()


def test_a_row_stops_where_the_imputations_draws_alone_miss_the_goal():
    background = np.random.default_rng(0).lognormal(size=(200, 12))
    with pytest.warns(shapband.GoalMissed, match="draws were used up"):
        result = shapband.explain(
            lambda x: x[:, :3].prod(axis=1), np.ones(12), background, imputation="copula", rtol=1e-3
        )
    assert result.n_evals[0] < 500_000
