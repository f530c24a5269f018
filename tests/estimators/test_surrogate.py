"""The surrogate's closed forms against sums over every pair, and its intervals against known values."""

from dataclasses import replace
from math import comb

import numpy as np
import pytest
from scipy.special import expit
from truth import KNOWN, all_masks, brute_force, network, voting

import shapband
from shapband.core.index import Index
from shapband.estimators.coalitions import Task
from shapband.estimators.sparse.prior import Coalitions, Grid, SizeTables
from shapband.estimators.surrogate import Surrogate
from shapband.estimators.surrogate.calibration import LeaderProbes
from shapband.estimators.surrogate.learning import gradient_terms
from shapband.estimators.surrogate.link import SigmoidLink
from shapband.estimators.surrogate.process import OWN_SLOPES, SMOOTH, GamePosterior, Prior
from shapband.estimators.surrogate.sizes import Sizes
from shapband.estimators.surrogate.tilted import TiltedPrior, TiltedProcess

both_indices = pytest.mark.parametrize("index", ["shapley", "banzhaf"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def estimate(game, n, **settings):
    return shapband.estimate(game, n, method="surrogate", **settings)


def held(result, truth):
    low, high = result.confidence_interval()
    return (low <= truth) & (truth <= high)


def error(result, truth):
    return np.linalg.norm(result.values - truth) / np.linalg.norm(truth)


def start(game, n, index="shapley", seed=0):
    empty, full = game(np.array([[False] * n, [True] * n])).reshape(2, -1)
    return Surrogate().start(Task(n, Index.of(index, n), empty, full, np.random.default_rng(seed)))


def play(run, game, budget):
    """The coalitions asked for."""
    asked = []
    while len(masks := run.ask(budget - len(asked))):
        run.tell(game(masks).reshape(len(masks), -1))
        asked += [mask.tobytes() for mask in masks]
    return asked


def every_pair(n):
    masks = all_masks(n)
    sizes = 2 * masks.sum(axis=1)
    return 2.0 * masks[(sizes < n) | ((sizes == n) & ~masks[:, -1])] - 1


def rule(inside, outside, n):
    """Pays 1 when all of `inside` and none of `outside` are present. Returns it with its Shapley values."""
    a, b, truth = len(inside), len(outside), np.zeros(n)
    truth[inside] = 1 / (a * comb(a + b, a))
    truth[outside] = -1 / (max(b, 1) * comb(a + b, a))
    return lambda masks: 1.0 * (masks[:, inside].all(axis=1) & ~masks[:, outside].any(axis=1)), truth


def rich_prior(n, index):
    """Every part switched on, none negligible."""
    rng, sizes = np.random.default_rng(n), Sizes(Index.of(index, n))
    prior, link = Prior.initial(sizes), SigmoidLink(rng.normal(size=n), 0.7, 4.0, unit=0.3)
    return replace(
        prior,
        amplitudes=rng.uniform(0.5, 1.5, len(prior.amplitudes)),
        relevance=rng.dirichlet(np.ones(n)),
        sparse_sets=np.arange(n) < np.array([[3], [5]]),
        sparse_variances=np.array([0.4, 0.8]),
        link=link,
        link_values=link.values(sizes),
    )


@pytest.fixture
def frozen_early(monkeypatch):
    """Reaches the sampling stage without the seconds of fitting before it."""
    for module in ("surrogate.run", "surrogate.rounds"):
        monkeypatch.setattr(f"shapband.estimators.{module}.most_fitted", lambda n_players: 40)


@both_indices
@pytest.mark.parametrize("n", [2, 3, 7, 8])
def test_pair_weights_give_the_values(index, n):
    game, z = network(n), every_pair(n)
    values = Sizes(Index.of(index, n)).weights(z).T @ (game(z > 0) - game(z < 0)) / 2
    np.testing.assert_allclose(values, brute_force(game, n, index), atol=1e-12)


@both_indices
@pytest.mark.parametrize("n", [7, 8])
def test_covariances_of_the_values_equal_sums_over_every_pair(index, n):
    prior, z = rich_prior(n, index), every_pair(n)
    weights, gram = prior.sizes.weights(z), prior.gram(z)
    np.testing.assert_allclose(prior.cross_covariance(z), gram @ weights, atol=2e-5)
    np.testing.assert_allclose(prior.value_covariance(z, z), weights.T @ gram @ weights, atol=2e-5)


def test_the_quick_prediction_is_the_posterior_mean():
    prior, z = rich_prior(8, "shapley"), np.random.default_rng(0).permutation(every_pair(8))
    y = np.random.default_rng(1).normal(size=(50, 2)) * [1, 1e3]
    mean = prior.kernel(z[50:], z[:50]) @ np.linalg.solve(prior.gram(z[:50]), y)
    np.testing.assert_allclose(GamePosterior(prior, z[:50], y).predict(z[50:]) / [1, 1e3], mean / [1, 1e3], atol=1e-5)


def test_own_slopes_have_the_covariance_of_their_definition():
    """Each player has a slope in each size, independent of the others', on its centred sign."""
    prior, z = rich_prior(7, "shapley"), every_pair(7)
    without = replace(prior, amplitudes=prior.amplitudes * (np.arange(len(prior.amplitudes)) != OWN_SLOPES))
    sizes, centred = (z > 0).sum(axis=1), z - z.mean(axis=1, keepdims=True)
    expected = prior.own_slope[np.ix_(sizes, sizes)] * np.einsum("ai,i,bi->ab", centred, prior.relevance, centred)
    assert np.abs(expected).max() > 0.3
    np.testing.assert_allclose(prior.kernel(z, z) - without.kernel(z, z), expected, atol=1e-5)


@pytest.mark.parametrize("field", ["amplitudes", "relevance", "sparse_variances"])
def test_learning_follows_the_gradient_of_the_marginal_likelihood(field):
    prior, z = replace(rich_prior(8, "shapley"), jitter=0), np.random.default_rng(0).permutation(every_pair(8))[:60]
    posterior = GamePosterior(prior, z, np.random.default_rng(1).normal(size=(60, 1)))
    alpha, precision, start = posterior.dual_coefficients[:, 0], np.linalg.inv(prior.gram(z)), getattr(prior, field)
    found = getattr(gradient_terms(posterior), field.removesuffix("_variances"))

    def gram(step):
        moved = replace(prior, **{field: start * np.exp(step)})
        amplitudes = moved.amplitudes.copy()
        amplitudes[SMOOTH] *= np.prod((1 + moved.theta) / (1 + prior.theta))  # holds its normalising constant
        return replace(moved, amplitudes=amplitudes).gram(z)

    for k, step in enumerate(0.01 * np.eye(len(start))):
        part = (gram(step) - gram(-step)) / 0.02
        np.testing.assert_allclose(found[:, k], [alpha @ part @ alpha, np.sum(precision * part)], rtol=2e-3, atol=2e-3)


@both_indices
@pytest.mark.parametrize("n", [7, 8])
def test_probes_are_unbiased_for_the_leaders(index, n):
    game, z = network(n), every_pair(n)

    def odd_part(z):
        return (game(z > 0) - game(z < 0)) / 2

    posterior, truth = GamePosterior(rich_prior(n, index), z[:1], odd_part(z[:1])[:, None]), brute_force(game, n, index)
    posterior.values, posterior.z = np.arange(n)[:, None], z[:2]
    probes = LeaderProbes(Index.of(index, n), np.random.default_rng(0))
    probes.draw(posterior, 20_000)
    probes.record(z)
    assert len(probes) == 20_000 and np.isnan(probes.weights[:, :-3]).all()
    # A fit that is 0 except at the pairs seen leaves these residuals, and has these values.
    terms = probes.weights[:, -3:] * (odd_part(z)[probes.places] * (probes.places >= 0))[:, None]
    fitted = posterior.prior.sizes.weights(z[:2]).T @ odd_part(z[:2])
    errors = terms.std(axis=0) / np.sqrt(len(terms))
    assert (np.abs(fitted[-3:] + terms.mean(axis=0) - truth[-3:]) < 3.5 * errors).all()
    assert (np.abs(fitted - truth)[-3:] > 10 * errors).any()


def test_leave_one_out_errors_and_added_sets_equal_refits():
    prior, z = rich_prior(8, "shapley"), np.random.default_rng(0).permutation(every_pair(8))[:40]
    y = np.random.default_rng(1).normal(size=(40, 2))
    posterior = GamePosterior(prior, z, y).with_sets(np.arange(8) > np.array([[4], [0]]), np.array([0.5, 2]))
    np.testing.assert_allclose(posterior.values, GamePosterior(posterior.prior, z, y).values, atol=1e-6)
    without_first = GamePosterior(posterior.prior, z[1:], y[1:])
    np.testing.assert_allclose(posterior.leave_one_out_errors[:1], y[:1] - without_first.predict(z[:1]), atol=1e-4)


def test_the_tilted_process_has_the_gradient_and_the_mean_of_its_kernel():
    rng, tables = np.random.default_rng(0), SizeTables(Index.of("shapley", 7))
    z, relevance, f = rng.permutation(every_pair(7)), rng.dirichlet(np.ones(7)), rng.normal(size=(40, 2))
    process, others = TiltedProcess(tables, relevance, z[:20], f), Coalitions.of(np.r_[z[20:], -z[20:]] > 0)
    kernel = process.prior.parts(Grid(tables, others, process.seen))[-1]
    np.testing.assert_allclose(process.predict(z[20:]), kernel @ process.dual, atol=1e-5)

    def density(point):
        return TiltedPrior(tables, relevance, point).log_posterior(Grid(tables, process.seen, process.seen), f)

    point = rng.normal(size=len(process.prior.point)) / 2
    differences = [density(point + step)[0] - density(point - step)[0] for step in 1e-4 * np.eye(len(point))]
    np.testing.assert_allclose(density(point)[1], np.array(differences) / 2e-4, rtol=2e-3, atol=5e-3)


@both_indices
def test_averaging_lowers_the_error_on_a_saturated_probability(index):
    gains = []
    for seed in range(6):
        rng, inner = np.random.default_rng(seed), network(12, seed)
        slopes = 3 * rng.normal(size=12)

        def game(masks, inner=inner, slopes=slopes):
            return expit((masks - 0.5) @ slopes + 3 * inner(masks) - 3 * inner(np.full((1, 12), 0.5)))

        run, truth = start(game, 12, index, seed), brute_force(game, 12, index)
        play(run, game, 200)
        gains.append(np.divide(*(np.sum((one.values[:, 0] - truth) ** 2) for one in (run.posterior, run.estimate()))))
    assert np.mean(np.log(gains)) > np.log(1.2)


def test_the_least_budget_is_at_most_four_a_player():
    assert all(Surrogate().least_coalitions(n) + 2 <= min(4 * n, 2**n) for n in range(2, 1200))


@both_indices
@pytest.mark.parametrize("n", [2, 3, 5, 8])
def test_a_run_left_alone_ends_in_an_enumeration(index, n, frozen_early):
    game = network(n)
    run = start(game, n, index)
    asked, found = play(run, game, 10_000), run.estimate()
    assert len(asked) == len(set(asked)) == 2**n - 2
    assert found.exact and not found.variance.any()
    np.testing.assert_allclose(found.values[:, 0], brute_force(game, n, index), atol=1e-12)


def test_a_larger_budget_repeats_a_smaller_one_in_both_stages(frozen_early):
    game = network(10)
    longest = play(start(game, 10), game, 900)
    for budget in (44, 70, 84, 500):
        assert play(start(game, 10), game, budget) == longest[:budget]


@both_indices
def test_intervals_hold_and_shrink_after_the_surrogate_is_frozen(index, frozen_early):
    budgets, hits, widths = (84, 200, 1000, 4000), [], []
    for seed in range(8):
        game = network(12, seed)
        truth = brute_force(game, 12, index)
        results = [estimate(game, 12, index=index, budget=budget, rng=seed) for budget in budgets]
        hits.append([held(result, truth) for result in results])
        widths.append([np.linalg.norm(result.standard_error) / np.linalg.norm(truth) for result in results])
    assert (np.mean(hits, axis=(0, 2)) >= 0.88).all()
    assert (np.diff(np.mean(widths, axis=0)) < 0).all() and np.mean(widths, axis=0)[-1] < 0.003


def hard_games(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 12, 14)
    vote = voting(weights, rng.uniform(0.5, 0.8) * weights.sum())
    yield "vote", vote, brute_force(vote, 14)
    yield "council", *KNOWN["security_council"]
    yield "unanimity", *rule(list(rng.permutation(20)[: 6 + seed]), [], 20)
    small = network(6, seed)
    yield "six", small, brute_force(small, 6)


@pytest.mark.parametrize("settings", [lambda n: {"budget": 4 * n}, lambda n: {"budget": min(16 * n, 2**n - 10)}])
def test_intervals_hold_on_thresholds_and_small_games(settings):
    hits = {}
    for seed in range(8):
        for name, game, truth in hard_games(seed):
            result = estimate(game, len(truth), rng=seed, **settings(len(truth)))
            hits.setdefault(name, []).extend(held(result, truth))
    coverage = {name: np.mean(each) for name, each in hits.items()}
    assert min(coverage.values()) >= 0.86 and np.mean(list(coverage.values())) >= 0.93, coverage


def test_a_player_who_matters_once_in_500_orderings_is_not_written_off():
    rare, truth = rule([0, 1, 2, 3], [4, 5, 6, 7, 8], 16)
    assert truth[0] == pytest.approx(1 / 504)
    slopes = np.r_[np.zeros(9), np.ones(7)]
    for seed in range(6):
        result = estimate(lambda masks: masks @ slopes + rare(masks), 16, budget=100 + 60 * seed, rng=seed)
        assert held(result, truth + slopes).all() and result.standard_error.min() > 1 / 1000


def test_an_additive_game_is_solved_by_the_least_budget():
    slopes = np.random.default_rng(0).normal(size=30)
    result = estimate(lambda masks: masks @ slopes, 30, budget=92)
    assert error(result, slopes) < 1e-3 and result.standard_error.min() > 0


def test_games_with_nothing_to_fit():
    with pytest.warns(shapband.GoalMissed, match="No payoff varied"):
        constant = estimate(lambda masks: np.full(len(masks), 0.1), 20, budget=200)
    assert not constant.values.any() and np.isnan(constant.standard_error).all()
    agreement = estimate(lambda masks: 1.0 * (masks[:, 0] == masks[:, 1]), 20, budget=200)
    assert not agreement.values.any() and (agreement.standard_error > 0).all()


@pytest.mark.parametrize(("scale", "offset"), [(1e100, 0), (1e-100, 0), (-1, 1e9)])
def test_scale_and_offset_do_not_matter(scale, offset):
    game = network(12)
    truth = brute_force(game, 12)
    plain, moved = estimate(game, 12, budget=200), estimate(lambda m: scale * game(m) + offset, 12, budget=200)
    assert error(moved, scale * truth) < 2 * error(plain, truth)
    np.testing.assert_allclose(moved.standard_error / abs(scale), plain.standard_error, rtol=0.5)


def test_an_easy_output_does_not_spoil_a_hard_one():
    hard = network(12)
    truth = brute_force(hard, 12)
    together = estimate(lambda masks: np.c_[hard(masks), masks[:, 3], 1e-6 * network(12, 1)(masks)], 12, budget=200)
    assert error(together.select(0), truth) < 2.5 * error(estimate(hard, 12, budget=200), truth)
    assert held(together.select(1), np.eye(12)[3]).all()
    assert held(together.select(2), 1e-6 * brute_force(network(12, 1), 12)).mean() > 0.8


def test_the_factor_has_the_correlations_of_the_real_errors():
    """Products of real errors, regressed on the claimed correlations, have a slope of 1 if those are right."""
    upper, products, claims = np.triu_indices(12, 1), [], []
    for seed in range(24):
        game = network(12, seed)
        run = start(game, 12, seed=seed)
        play(run, game, 46)
        found = run.estimate()
        factor = found.factor[..., 0]
        np.testing.assert_allclose(factor.sum(axis=1), 0, atol=0.02 * np.abs(factor).max())
        spread = np.linalg.norm(factor, axis=0)
        real = (found.values[:, 0] - brute_force(game, 12)) / spread
        products.extend(np.outer(real, real)[upper] / np.mean(real**2))
        claims.extend((factor.T @ factor / np.outer(spread, spread))[upper])
    assert 0.6 < np.polyfit(claims, products, 1)[0] < 1.4


def test_intervals_on_differences_hold_where_few_players_interact():
    """Here the claimed correlations are about twice the real ones, and rankings must still be safe."""
    core, rest = network(5, 3), np.linspace(0.1, 0.5, 7)

    def game(masks):
        return core(3.0 * masks[:, :5]) + masks[:, 5:] @ rest

    (first, second), truth, hits = np.triu_indices(12, 1), brute_force(game, 12), []
    for seed in range(24):
        run = start(game, 12, seed=seed)
        play(run, game, 46)
        found = run.estimate()
        miss, variance, factor = found.values[:, 0] - truth, found.variance[:, 0], found.factor[..., 0]
        spread = np.sqrt(variance[first] + variance[second] - 2 * (factor.T @ factor)[first, second])
        hits.extend(np.abs(miss[first] - miss[second]) <= 1.96 * spread)
    assert np.mean(hits) >= 0.93


def test_rules_are_found_among_many_players():
    rules = [rule([3 * k, 3 * k + 1], [3 * k + 2], 30) for k in range(5)]
    game, truth = lambda masks: sum(pay(masks) for pay, _ in rules), sum(values for _, values in rules)
    kernel = shapband.estimate(game, 30, method="kernel", budget=600)
    assert error(estimate(game, 30, budget=600), truth) < error(kernel, truth) / 30


def test_a_vote_is_learnt_far_sooner_than_by_regression():
    game = voting(np.arange(1, 17), 80)
    truth, kernel = brute_force(game, 16), shapband.estimate(game, 16, method="kernel", budget=600)
    assert error(estimate(game, 16, budget=600), truth) < error(kernel, truth) / 3


def test_two_hundred_players():
    slopes, (pay, values) = np.random.default_rng(0).exponential(size=200) / 10, rule([0, 1, 2], [3, 4], 200)
    result = estimate(lambda masks: masks @ slopes + pay(masks), 200, budget=800)
    assert held(result, slopes + values).mean() > 0.9 and error(result, slopes + values) < 0.15
    assert result.values.sum() == pytest.approx(slopes.sum())
