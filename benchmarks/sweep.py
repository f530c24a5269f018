"""Default calls on generated inputs, one axis at a time, beside the default call of each peer.

    python benchmarks/sweep.py [axes] [parts] [growth] [width] [start]

Needs shap, shapiq, lightshap and polars.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import Network, header, line, quickest, timed
from scipy import sparse

import shapband

CHECKED = 6
"""Rows on which errors are measured. Peers take rows one by one, so they get only these and their time is scaled."""


def numbers(n_rows, n_features, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_features))


def strings(n_rows):
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    codes = np.random.default_rng(0).integers(8, size=(n_rows, 20))
    frame = pd.DataFrame(codes).map("label {}".format).add_prefix("s")
    model = make_pipeline(OneHotEncoder(), MLPRegressor(hidden_layer_sizes=32, max_iter=30, random_state=0))
    model.fit(frame, Network(20)(codes - 3.5))
    return (lambda rows: model.predict(pd.DataFrame(rows, columns=frame.columns))), frame


def cases():
    for n in (3, 40, 300, 2000):
        yield f"{n:,} features", Network(n), numbers(110 if n < 300 else 102, n)
    yield "1 row a call", Network(40), numbers(100 + CHECKED, 40)
    yield "1,000 rows", Network(40), numbers(1100, 40)
    yield "10 outputs", Network(40, 10), numbers(110, 40)
    yield "20 string columns", *strings(110)
    yield "sparse, 5,000 columns", Network(5000), sparse.random(102, 5000, 20 / 5000, "csr", rng=0)


def with_shap(model, rows, background):
    import shap

    if not isinstance(rows, np.ndarray):  # the default explainer takes neither sparse matrices nor strings
        return shap.KernelExplainer(model, background).shap_values(rows, l1_reg=False, silent=True)
    return shap.Explainer(model, background)(rows, max_evals=max(500, 2 * rows.shape[1] + 1), silent=True).values


def with_lightshap(model, rows, background):
    import lightshap

    return lightshap.explain_any(model, rows, background, random_state=0, verbose=False).shap_values


def with_shapiq(model, rows, background):
    import shapiq

    n = rows.shape[1]
    explainer = shapiq.TabularExplainer(model, background, index="SV", max_order=1, sample_size=100, random_state=0)
    found = (explainer.explain(row, budget=min(2**n, max(512, 4 * n))) for row in rows)
    return np.array([[values[(player,)] for player in range(n)] for values in found])


def peers(name):
    """Those that take the input, and that need less than a minute for it."""
    wide = "2,000" in name or "sparse" in name
    return {
        "shap": with_shap,
        "lightshap": None if wide or "300" in name else with_lightshap,
        "shapiq": None if wide or "outputs" in name or "string" in name else with_shapiq,
    }


def axes():
    """A peer's time is scaled to our error as if its squared error fell as 1 / time."""
    header("Input", "Time a row", "Model rows", "Squared error", *(f"{peer}: time at our error" for peer in peers("")))
    for name, model, data in cases():
        background, rows = data[:100], data[100:]
        shapband.Explainer(model, background)  # compiles
        seconds, result = quickest(shapband.explain, model, rows, background)
        if alone := name.startswith("1 row"):
            seconds = sum(quickest(shapband.explain, model, row, background)[0] for row in rows)
        each, few = seconds / rows.shape[0], rows[: 1 if data.shape[1] > 1000 else CHECKED]
        truth = shapband.explain(model, few, background, budget=10 * int(result.n_evals[:CHECKED].max()), rng=1).values

        def error(values, truth=truth):
            return np.square(values[: len(truth)] - truth).sum() / np.square(truth).sum() + 1e-20

        cells = []
        for run in peers(name).values():
            if run is None:
                cells.append("")
                continue
            if data.shape[1] <= 40:  # the first call may compile
                run(model, few[:1], background)
            theirs, values = quickest(run, model, few, background)
            if alone:
                theirs = sum(quickest(run, model, row[None], background)[0] for row in few)
            worse = error(values) / error(result.values) if result.method != "exact" else 1
            cells.append(f"{theirs / few.shape[0] * worse / each:,.1f} times")
        line(name, f"{1000 * each:,.2f} ms", f"{result.n_evals.mean():,.0f}", f"{error(result.values):.1e}", *cells)


def parts():
    import polars as pl
    import pyarrow as pa

    model, data = Network(20), numbers(150, 20)
    frame = pd.DataFrame(data).add_prefix("x")
    mixed = frame.astype({"x0": np.float32})
    slopes = np.arange(20.0)
    choices = {
        "array": (model, data, {}),
        "pandas": (lambda rows: model(rows.to_numpy()), frame, {}),
        "pandas, mixed dtypes": (lambda rows: model(rows.to_numpy()), mixed, {}),
        "Polars": (lambda rows: model(rows.to_numpy()), pl.from_pandas(frame), {}),
        "Arrow": (lambda rows: model(np.column_stack(rows.columns)), pa.Table.from_pandas(frame), {}),
        "sparse": (model, sparse.csr_array(data), {}),
        "`groups`": (model, data, {"groups": {"first": [0, 1, 2]}}),
        '`index="banzhaf"`': (model, data, {"index": "banzhaf"}),
        **{
            f'`method="{m}"`': (model, data, {"method": m}) for m in ("montecarlo", "complementary", "neyman", "kernel")
        },
        '`imputation="regression"`, linear model': (lambda rows: rows @ slopes, data, {"imputation": "regression"}),
        **{f'`imputation="{name}"`': (model, data, {"imputation": name}) for name in ("gaussian", "copula")},
    }
    header("20 features, 50 rows", "Time a row", "Evaluations a row", "Time an evaluation")
    for name, (predict, table, settings) in choices.items():
        explainer = shapband.Explainer(predict, table[:100], **settings)
        seconds, result = quickest(explainer, table[100:])
        line(
            name,
            f"{20 * seconds:,.1f} ms",
            f"{result.n_evals.mean():,.0f}",
            f"{1e9 * seconds / result.n_evals.sum():,.0f} ns",
        )
    data = numbers(1000, 16)
    explainer = shapband.Explainer(lambda rows: rows @ slopes[:16], data, imputation="regression", method="exact")
    seconds = min(timed(explainer, data[:1])[0] for _ in range(5))
    print(f"\nAll 65,536 regressions of a 16-feature row, and its values from them: {1000 * seconds:.1f} ms.")


def in_new_process(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", code]
    folder = Path(__file__).parent
    return timed(subprocess.run, command, cwd=folder, env=os.environ | environment, check=True, capture_output=True)


GROWTH = """
import json, resource, numpy as np, shapband
from common import Network, timed
rng, model = np.random.default_rng(0), Network(40)
rows, background = rng.normal(size=({}, 40)), rng.normal(size=({}, 40))
shapband.explain(model, rows[:1], background[:100], budget=1000)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
seconds, result = timed(shapband.explain, model, rows, background, budget=1000)
kept = sum(field.nbytes for field in vars(result).values() if isinstance(field, np.ndarray))
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - kept]))
"""


def growth():
    header("Rows", "Background rows", "Time, `budget=1000`", "Memory beyond inputs and result")
    for n_rows, n_background in ((1000, 100), (10_000, 100), (100_000, 100), (100, 10_000), (100, 100_000)):
        seconds, memory = json.loads(in_new_process(GROWTH.format(n_rows, n_background))[1].stdout)
        line(f"{n_rows:,}", f"{n_background:,}", f"{seconds:.2f} s", f"{max(memory, 0) / 1e6:,.0f} MB")


WIDTH = """
import json, resource, numpy as np, shapband
from common import timed
from scipy.special import softmax
rng, n, n_outputs = np.random.default_rng(0), {}, {}
slopes, rows = rng.normal(size=(n, n_outputs)) / n**0.5, rng.normal(size=({} + 1, n))
model = lambda x: softmax(2 * x @ slopes, axis=1) if n_outputs > 1 else np.tanh(x @ slopes)
if n < 100:
    shapband.explain(model, rows[:1], rows[1:101], budget=1000)
if len(rows) > 1:
    seconds, result = timed(shapband.explain, model, rows[:1], rows[1:], budget={budget})
else:
    seconds, result = timed(shapband.estimate, model, n, budget={budget})
print(json.dumps([seconds, int(np.sum(result.n_evals)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
"""


def width():
    header("Input", "Evaluations", "Time", "Time an evaluation", "Peak memory of the process")
    for name, shape, budget in (
        ("a game of 24,000 players", (24_000, 1, 0), 240_000),
        ("a row of 50,000 features, 10 background rows", (50_000, 1, 10), 600_000),
        ("a row of 30 features, 100 classes", (30, 100, 100), 20_000),
        ("the same, 1,000 classes", (30, 1000, 100), 20_000),
        ("a row of 40 features, 100 background rows", (40, 1, 100), 100_000),
        ("the same, 1,000 background rows", (40, 1, 1000), 100_000),
        ("the same, 10,000 background rows", (40, 1, 10_000), 100_000),
    ):
        seconds, n_evals, memory = json.loads(in_new_process(WIDTH.format(*shape, budget=budget))[1].stdout)
        line(name, f"{n_evals:,}", f"{seconds:.2f} s", f"{1e6 * seconds / n_evals:,.2f} µs", f"{memory / 1e6:,.0f} MB")


FIRST = "import numpy as np, {}; from common import Network; X = np.random.default_rng(0).normal(size=(101, 40)); "
OURS = FIRST.format("shapband") + "shapband.explain(Network(40), X[:1], X[1:])"
THEIRS = FIRST.format("shap") + "shap.Explainer(Network(40), X[1:])(X[:1])"


def start():
    header("In a fresh process", "shapband", "shap")

    def both(title, ours, theirs, repeats=1, **environment):
        seconds = (min(in_new_process(code, **environment)[0] for _ in range(repeats)) for code in (ours, theirs))
        line(title, *(f"{s:.2f} s" for s in seconds))

    both("import", "import shapband", "import shap", 3)
    with tempfile.TemporaryDirectory() as folder:
        both("first answer, nothing compiled yet", OURS, THEIRS, NUMBA_CACHE_DIR=folder)
        both("first answer, after that", OURS, THEIRS, 2, NUMBA_CACHE_DIR=folder)
        # A file where the cache's folder should be stops even root from writing one.
        shutil.copytree(
            Path(shapband.__file__).parent,
            locked := Path(folder, "locked", "shapband"),
            ignore=lambda *_: ["__pycache__"],
        )
        for package in list(locked.rglob("__init__.py")):
            package.with_name("__pycache__").touch()
        for title, home in (
            ("a read-only install, after the first", folder),
            ("the same, with no home folder to write", os.devnull),
        ):
            both(title, OURS, THEIRS, 2, PYTHONPATH=str(locked.parent), HOME=home, XDG_CACHE_HOME=home)
        pd.DataFrame(numbers(1000, 40)).add_prefix("x").to_csv(data := Path(folder, "data.csv"), index=False)
        Path(folder, "model.py").write_text(
            "from common import Network\nnet = Network(40)\nmodel = lambda x: net(x.to_numpy())"
        )
        for rows, out in (("0", "values.csv"), ("0:1000", "values.csv"), ("0:1000", "report.html")):
            words = [
                "shapband",
                "explain",
                f"{folder}/model.py:model",
                str(data),
                "--rows",
                rows,
                "--out",
                f"{folder}/{out}",
            ]
            seconds, _ = in_new_process(
                f"import sys; from shapband.cli import main; sys.argv = {words}; main()", NUMBA_CACHE_DIR=folder
            )
            line(f"`shapband explain --rows {rows} --out {out}`", f"{seconds:.2f} s", "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    known = {part.__name__: part for part in (axes, parts, growth, width, start)}
    for name in sys.argv[1:] or known:
        known[name]()
