"""Exact values for trees: wall time and memory beside woodelf, shap and XGBoost's own contributions.

    python benchmarks/trees.py [CASE ...]
    python benchmarks/trees.py shapes

Needs xgboost, lightgbm, catboost, shap and woodelf-explainer. Each tool runs in a fresh process on all cores, after a
small call that loads its code. Its values must agree with shapband's, unless it answers another question.
`shapes` varies the model and the data, and compares with woodelf alone, in one process.
"""

import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
import pandas as pd
from common import header, line, quickest

N_FEATURES, N_TRAINING, N_BACKGROUND = 40, 10_000, 2_000


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    n_rows: int
    peers: dict[str, int]
    """How many of the rows each is given. A peer that takes the rows one by one gets fewer, and its time is scaled."""
    n_background: int = N_BACKGROUND
    is_prepared: bool = False


CASES = {
    "boosted": Case("XGBoost, 200 trees of depth 6", "xgboost", 10_000, {"woodelf": 10_000, "shap-100": 200}),
    "one-row": Case("the same, prepared", "xgboost", 1, {"woodelf": 1, "shap": 1}, is_prepared=True),
    "one-row-once": Case("the same, not prepared, 100 background rows", "xgboost", 1, {"shap": 1}, 100),
    "tree-path": Case(
        "the same, `tree_path`, no background",
        "xgboost",
        10_000,
        {"pred_contribs": 2_000, "woodelf": 10_000, "shap": 2_000},
        0,
    ),
    "leafwise": Case("LightGBM, 20 trees of 255 leaves", "lightgbm", 1_000, {"woodelf": 1_000, "shap": 20}),
    "deep": Case("one fully grown tree", "one-tree", 300, {"woodelf": 300, "shap": 50}),
    "forest": Case("forest of 100 fully grown trees", "forest", 100, {"shap": 2}),
    "forest-row": Case("the same, prepared", "forest", 1, {"shap": 1}, is_prepared=True),
    "forest-once": Case("the same, not prepared, 100 background rows", "forest", 1, {"shap": 1}, 100),
    "symmetric": Case("CatBoost, 200 trees, `tree_path`", "catboost", 10_000, {"shap": 10_000}, 0),
}


# The library, rounds, depth, features, rows, background rows (0 for `tree_path`) and classes.
TUNED_SHAPES = [
    ("XGBoost", 200, 6, 40, 10_000, 2_000, 0),
    ("XGBoost", 150, 5, 33, 10_000, 1_000, 0),
    ("XGBoost", 20, 3, 8, 100, 100, 0),
    ("XGBoost", 20, 3, 8, 100_000, 100, 0),
    ("XGBoost", 100, 4, 300, 20_000, 1_000, 0),
    ("LightGBM", 20, 4, 300, 100_000, 1_000, 0),
    ("LightGBM", 1_000, 3, 30, 10_000, 1_000, 0),
    ("LightGBM", 100, 6, 50, 100_000, 10_000, 0),
]
OTHER_SHAPES = [
    ("XGBoost", 300, 6, 70, 4_000, 700, 0),
    ("XGBoost", 80, 8, 18, 15_000, 0, 0),
    ("XGBoost", 50, 4, 120, 60_000, 200, 0),
    ("XGBoost", 100, 6, 14, 1_500, 1_500, 3),
    ("LightGBM", 200, 7, 36, 8_000, 400, 0),
    ("LightGBM", 600, 4, 22, 200, 0, 0),
    ("LightGBM", 60, 5, 28, 200_000, 2_500, 0),
    ("histogram boosting", 150, 6, 55, 25_000, 800, 0),
    ("histogram boosting", 30, 9, 200, 700, 0, 0),
    ("random forest", 70, 6, 12, 6_000, 4_000, 0),
    ("random forest", 15, 9, 90, 40_000, 0, 0),
]


def make_data(n_features=N_FEATURES, n_training=N_TRAINING, n_background=N_BACKGROUND, n_rows=10_000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_training + n_background + n_rows, n_features)).astype(np.float32).astype(float)
    first = rng.normal(size=(n_features, 16)) * rng.exponential(size=(n_features, 1)) / np.sqrt(0.9 * n_features)
    y = np.tanh(X @ first) @ rng.normal(size=16) + 0.1 * rng.normal(size=len(X))
    X = pd.DataFrame(X, columns=[f"x{i}" for i in range(n_features)])
    return X[:n_training], y[:n_training], X[n_training:][:n_background], X[n_training + n_background :]


def make_model(name):
    from catboost import CatBoostRegressor
    from lightgbm import LGBMRegressor
    from sklearn.ensemble import RandomForestRegressor
    from xgboost import XGBRegressor

    return {
        "xgboost": XGBRegressor(n_estimators=200, max_depth=6, learning_rate=0.1),
        "lightgbm": LGBMRegressor(n_estimators=20, num_leaves=255, learning_rate=0.3, verbose=-1),
        "one-tree": RandomForestRegressor(1, max_features=0.3, random_state=0),
        "forest": RandomForestRegressor(100, max_features=0.3, random_state=0, n_jobs=-1),
        "catboost": CatBoostRegressor(iterations=200, verbose=0, allow_writing_files=False),
        "small": XGBRegressor(n_estimators=2, max_depth=2),
    }[name]


def prepare(tool, model, background, is_kept=False):
    """A function from rows to values."""
    if tool == "shapband":
        import shapband

        if not is_kept:
            return lambda rows: shapband.explain(model, rows, background, method="tree").values
        explainer = shapband.Explainer(model, background, method="tree")
        return lambda rows: explainer(rows).values
    if tool == "woodelf":
        from woodelf import WoodelfExplainer

        explainer = WoodelfExplainer(model, background)
        return lambda rows: explainer.shap_values(rows, verbose=False)
    if tool == "pred_contribs":
        from xgboost import DMatrix

        return lambda rows: model.get_booster().predict(DMatrix(rows), pred_contribs=True)[:, :-1]
    import shap

    size = 100 if tool == "shap-100" else N_BACKGROUND
    explainer = shap.TreeExplainer(model, None if background is None else shap.maskers.Independent(background, size))
    return lambda rows: explainer.shap_values(rows, check_additivity=False)


def measure(tool, case, model, n_rows):
    """Seconds for all the case's rows, the process's peak memory in MB, and the values."""
    warnings.simplefilter("ignore")
    X, y, background, rows = make_data()
    background = background[: case.n_background] if case.n_background else None
    prepare(tool, make_model("small").fit(X[:100], y[:100]), background)(rows[:2])
    if tool == "shapband":
        prepare(tool, model, background)(rows[:1])  # Deep trees have a kernel of their own to load.
    times = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        explain = prepare(tool, model, background, case.is_prepared)
        ready = time.perf_counter()
        values = explain(rows[:n_rows])
        explaining = (time.perf_counter() - ready) * case.n_rows / n_rows
        times.append(explaining if case.is_prepared else ready - start + explaining)
    return np.median(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, np.asarray(values)


def in_new_process(function, *arguments):
    """From a small server, since a process that is spawned inherits its parent's peak memory."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main(names):
    X, y, _, _ = make_data()
    models = {name: make_model(name).fit(X, y) for name in {CASES[name].model for name in names}}
    header("Model", "Rows", "Tool", "Seconds", "µs a row", "Times shapband's", "Peak MB", "Largest difference")
    for case in (CASES[name] for name in names):
        for tool, n_rows in {"shapband": case.n_rows, **case.peers}.items():
            seconds, memory, values = in_new_process(measure, tool, case, models[case.model], n_rows)
            if tool == "shapband":
                our_seconds, our_values = seconds, values
            gap = "" if tool in ("shapband", "shap-100") else f"{np.abs(values - our_values[:n_rows]).max():.0e}"
            label = tool if n_rows == case.n_rows else f"{tool}, scaled from {n_rows:,} rows"
            times = f"{seconds:.3g}", f"{seconds / case.n_rows * 1e6:,.0f}", f"{seconds / our_seconds:,.1f}"
            line(case.title, f"{case.n_rows:,}", label, *times, f"{memory:,.0f}", gap)


def fit_shape(library, n_rounds, depth, n_classes, X, y):
    from lightgbm import LGBMRegressor
    from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
    from xgboost import XGBClassifier, XGBRegressor

    if n_classes:
        classes = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
        return XGBClassifier(n_estimators=n_rounds, max_depth=depth, learning_rate=0.1).fit(X, classes)
    return {
        "XGBoost": XGBRegressor(n_estimators=n_rounds, max_depth=depth, learning_rate=0.1),
        "LightGBM": LGBMRegressor(n_estimators=n_rounds, max_depth=depth, num_leaves=2**depth, verbose=-1),
        "histogram boosting": HistGradientBoostingRegressor(max_iter=n_rounds, max_depth=depth, early_stopping=False),
        "random forest": RandomForestRegressor(n_rounds, max_depth=depth, max_features=0.3, random_state=0),
    }[library].fit(X, y)


def explain_once(tool, model, rows, background):
    """woodelf explains only the first class of a classifier, so shapband is asked for the same."""
    if tool == "shapband" and hasattr(model, "classes_"):
        import shapband

        return shapband.explain(model, rows, background, output=0, method="tree").values
    return prepare(tool, model, background)(rows)


def shapes():
    """Each time includes the preparation, and shapband's check of the model."""
    warnings.simplefilter("ignore")
    sizes = "Rounds", "Depth", "Features", "Rows", "Background"
    header("Model", *sizes, "Tuned on", "ms", "woodelf", "Times as fast", "Largest difference")
    for shape in OTHER_SHAPES + TUNED_SHAPES:
        library, n_rounds, depth, n_features, n_rows, n_background, n_classes = shape
        X, y, background, rows = make_data(n_features, 5_000, n_background, n_rows)
        model = fit_shape(library, n_rounds, depth, n_classes, X, y)
        given = model, rows, background if n_background else None
        explain_once("shapband", *given)  # which loads the compiled code
        (ours, values), (theirs, their_values) = (quickest(explain_once, t, *given) for t in ("shapband", "woodelf"))
        gap = f"{np.abs(values - their_values).max():.0e}"
        title, tuned = library + f", {n_classes} classes" * bool(n_classes), "yes" if shape in TUNED_SHAPES else "no"
        times = (f"{1e3 * seconds:,.0f}" for seconds in (ours, theirs))
        counts = (f"{count:,}" if count else "none" for count in shape[1:6])
        line(title, *counts, tuned, *times, f"{theirs / ours:.1f}", gap)


if __name__ == "__main__":
    if sys.argv[1:] == ["shapes"]:
        shapes()
    else:
        main(sys.argv[1:] or list(CASES))
