"""What a second worker gains, and the memory that a long table takes. Needs the `dask` extra and two idle cores.

python benchmarks/scale.py [rows] [game] [memory]
"""

import resource
import sys
import tempfile

import numpy as np
import pandas as pd
from common import header, line, timed
from sklearn.datasets import make_friedman1
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits

import shapband

REPEATS = 5
PARTITION_ROWS = 10_000


def speed(cases):
    """Each case maps a number of workers to the call to time. The two are timed in turns."""
    for name, prepare in cases.items():
        alone, (start_up, shared) = prepare(1), timed(prepare, 2)
        seconds, results = zip(*(timed(call) for _ in range(REPEATS) for call in (alone, shared)), strict=True)
        one, two = np.median(np.reshape(seconds, (-1, 2)), axis=0)
        gap = np.abs(results[0].values - results[1].values).max()
        line(name, *(f"{number:.2f}" for number in (one, two, one / two, start_up)), f"{gap:g}")


def rows():
    X, y = make_friedman1(1000, 20, random_state=0)
    model = SVR().fit(X[:500], y[:500])
    given = {"method": "permutation", "progress": False}  # `auto` would read the model, and not call it

    def explainer(n_rows, budget):
        def prepare(workers):
            prepared = shapband.Explainer(model, X[:500], budget=budget, workers=workers, **given)
            return lambda: prepared(X[500 : 500 + n_rows])

        return prepare

    speed(
        {
            "200 rows of an SVR, 500 model rows each": explainer(200, 500),
            "1 row of an SVR, 80,000 model rows": explainer(1, 80_000),
        }
    )


def game():
    X, y = make_friedman1(3000, 20, random_state=0)

    def retrain(masks):
        def score(mask):
            tree = DecisionTreeRegressor(max_depth=8, random_state=0).fit(X[:2000, mask], y[:2000])
            return tree.score(X[2000:, mask], y[2000:])

        return [score(mask) if mask.any() else 0.0 for mask in masks]

    def prepare(workers):
        shapband.estimate(lambda masks: retrain(np.pad(masks, [(0, 0), (0, 18)])), 2, workers=workers)
        return lambda: shapband.estimate(retrain, 20, budget=300, method="kernel", workers=workers, progress=False)

    speed({"A game that refits a tree, 300 coalitions": prepare})


def memory():
    import dask.dataframe as dd
    import pyarrow.dataset
    from distributed import Client

    def part(seed, n_rows=PARTITION_ROWS):
        return pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, 10))).add_prefix("x")

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    explainer = shapband.Explainer(lambda rows: np.tanh(rows.to_numpy().sum(axis=1)), part(0, 100), budget=100)
    header("Rows", "Lines written", "Seconds", "Largest worker's peak, MiB", "Caller's peak, MiB")
    for n_rows in (100_000, 1_000_000):
        cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with Client(**cluster) as client, tempfile.TemporaryDirectory() as folder:
            lines = explainer.transform(dd.from_map(part, range(1, 1 + n_rows // PARTITION_ROWS)))
            seconds, _ = timed(lines.to_parquet, folder, write_index=False)
            figures = (
                n_rows,
                pyarrow.dataset.dataset(folder).count_rows(),
                seconds,
                max(client.run(peak).values()),
                peak(),
            )
            line(*(f"{figure:,.0f}" for figure in figures))


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["rows", "game", "memory"]
    if {"rows", "game"} & set(chosen):
        header("Work", "One worker, s", "Two, s", "Gain", "Preparing two beforehand, s", "Largest difference")
    with threadpool_limits(1):
        for name in chosen:
            {"rows": rows, "game": game, "memory": memory}[name]()
