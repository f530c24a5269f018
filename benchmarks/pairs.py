"""Pairs: the wall time of exact ones for trees, and of sampled ones for a black box, beside their peers.

    python benchmarks/pairs.py [trees] [black-box]

Needs Python 3.12 with XGBoost, LightGBM, woodelf-explainer and shapiq. Times include preparation, after a small
call that loads the code. The error of a row's sampled pairs is their squared distance from the exact ones, over the
squared length of those; rows are combined by geometric mean.
"""

import sys
import warnings
from functools import partial
from itertools import combinations

import numpy as np
from common import header, line, quickest, timed
from scipy.stats import gmean
from trees import make_data, make_model

import shapband

CHOSEN = {"one feature's 39 pairs": "x0", "one pair": [("x0", "x1")]}
SHAPIQ = {
    "ProxySHAP": ("ProxySHAP", {}),
    "ProxySHAP, linear": ("ProxySHAP", {"proxy_model": "linear"}),
    "KernelSHAP-IQ": ("KernelSHAPIQ", {"pairing_trick": True}),
}
N_ROWS, N_BACKGROUND, COALITIONS_PER_FEATURE = 3, 100, 64


def woodelf(model, rows, background):
    from woodelf import WoodelfExplainer

    return WoodelfExplainer(model, background).shap_interaction_values(rows, verbose=False)


def pred_interactions(model, rows, background):
    from xgboost import DMatrix

    return model.get_booster().predict(DMatrix(rows), pred_interactions=True)[:, :-1, :-1]


def trees():
    """Every tool gives the values and all 780 pairs. A peer that takes rows one by one gets fewer, and is scaled."""
    X, y, background, rows = make_data()
    boosted = make_model("xgboost").fit(X, y)
    leafwise = make_model("lightgbm").set_params(num_leaves=63).fit(X, y)
    cases = [
        ("XGBoost, 200 trees of depth 6", boosted, 10_000, background, woodelf, 10_000),
        ("the same", boosted, 100, background, woodelf, 100),
        ("the same, `tree_path`, no background", boosted, 10_000, None, pred_interactions, 500),
        ("LightGBM, 20 trees of 63 leaves", leafwise, 1_000, background, woodelf, 1_000),
    ]
    header("Model", "Rows", "Tool", "Seconds", "Times shapband's", "Largest difference")
    for title, model, n_rows, given, peer, n_given in cases:
        peer(make_model("small").fit(X[:100], y[:100]), rows[:2], given)
        shapband.explain(model, rows[:2], given, interactions=True)
        ours, result = quickest(shapband.explain, model, rows[:n_rows], given, interactions=True)
        line(title, f"{n_rows:,}", "shapband", f"{ours:.3g}", "1.0", "")
        for label, chosen in CHOSEN.items() if n_rows == len(rows) else ():
            seconds = quickest(shapband.explain, model, rows, given, interactions=chosen)[0]
            line(title, f"{n_rows:,}", f"shapband, {label}", f"{seconds:.3g}", f"{seconds / ours:.1f}", "")
        seconds, matrix = timed(peer, model, rows[:n_given], given)
        seconds *= n_rows / n_given
        gap = np.abs(matrix - result[:n_given].interaction_matrix()).max()
        label = peer.__name__ + f", scaled from {n_given} rows" * (n_given < n_rows)
        line(title, f"{n_rows:,}", label, f"{seconds:.3g}", f"{seconds / ours:,.1f}", f"{gap:.0e}")


def black_boxes():
    """Models whose pairs can also be read exactly. The samplers get only their `predict`."""
    from lightgbm import LGBMRegressor
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale
    from sklearn.svm import SVR

    X, y = (np.asarray(part) for part in make_data()[:2])
    yield "LightGBM, 20 features", LGBMRegressor(num_leaves=15, verbose=-1).fit(X[:, :20], y), X[:, :20]
    X, y = load_breast_cancer(return_X_y=True)
    yield "SVR, 30 features", SVR(epsilon=0.2).fit(scale(X), y), np.random.default_rng(0).permutation(scale(X))


def with_shapiq(name, predict, rows, background, n_coalitions):
    from shapiq import approximator

    (kind, settings), n = SHAPIQ[name], rows.shape[1]
    found = []
    for row in rows:

        def game(masks, row=row):
            return predict(np.where(masks[:, None], row, background).reshape(-1, n)).reshape(len(masks), -1).mean(1)

        sampler = getattr(approximator, kind)(n=n, max_order=2, index="k-SII", random_state=0, **settings)
        result = sampler.approximate(n_coalitions, game)
        found.append([result[pair] for pair in combinations(range(n), 2)])
    return np.array(found)


def with_shapband(predict, rows, background, budget, rng):
    return shapband.explain(predict, rows, background, interactions=True, budget=budget, rng=rng).pairs.values


def error(pairs, truth):
    return gmean(np.square(pairs - truth).sum(axis=1) / np.square(truth).sum(axis=1))


def black_box():
    """shapband's budget grows until it is as accurate as shapiq's best sampler. It is then timed with another seed."""
    header("Model", "Tool", "Model rows a row", "Error", "Seconds", "Times shapband's")
    for title, model, X in black_boxes():
        rows, background, n = X[:N_ROWS], X[N_ROWS:][:N_BACKGROUND], X.shape[1]
        truth = shapband.explain(model, rows, background, interactions=True).pairs
        assert not truth.standard_error.any()
        given, theirs = (lambda rows, model=model: model.predict(rows), rows, background), {}
        for name in SHAPIQ:
            with_shapiq(name, given[0], rows[:1], background[:1], 8 * n)
            seconds, pairs = timed(with_shapiq, name, *given, COALITIONS_PER_FEATURE * n)
            theirs[name] = error(pairs, truth.values), seconds
        their_budget = COALITIONS_PER_FEATURE * n * N_BACKGROUND
        ours, budget = partial(with_shapband, *given), their_budget // 16
        goal = min(theirs.values())[0]
        while (missed := error(ours(budget, 1), truth.values)) > goal and budget < 2 * their_budget:
            budget = round(budget * np.clip((missed / goal) ** 0.4, 1.1, 2))
        our_seconds, pairs = quickest(ours, budget, 2)
        line(title, "shapband", f"{budget:,}", f"{error(pairs, truth.values):.1e}", f"{our_seconds:.3g}", "1.0")
        for name, (missed, seconds) in sorted(theirs.items(), key=lambda item: item[1]):
            line(title, name, f"{their_budget:,}", f"{missed:.1e}", f"{seconds:.3g}", f"{seconds / our_seconds:.1f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ["trees", "black-box"]:
        {"trees": trees, "black-box": black_box}[name]()
