"""The command end to end: wall time and peak memory of each of its jobs, on a small input and a large one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, line

MAKE = """
from pathlib import Path
import joblib, lightgbm, numpy as np, pandas as pd, pyarrow as pa, pyarrow.csv
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(1_000_000, 40)).round(4)).add_prefix("x")
y = np.tanh(X @ np.linspace(-1, 1, 40)) + X.x0 * X.x1
lightgbm.LGBMRegressor(max_depth=5, verbose=-1).fit(X[-5000:], y[-5000:]).booster_.save_model("model.txt")
table = pa.Table.from_pandas(X.assign(y=y, id=[f"C{number:07}" for number in rng.permutation(len(X))]))
for rows in (100, 10_000, 100_000, 1_000_000):
    pyarrow.csv.write_csv(table[:rows], f"{rows}.csv")
pyarrow.csv.write_csv(table[:100], "background.csv")
words = np.array([f"w{number}" for number in range(500)])
texts = [" ".join(rng.choice(words, rng.integers(5, 40))) for _ in range(2000)]
labels = [sum(int(word[1:]) - 250 for word in text.split()) > 0 for text in texts]
joblib.dump(make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, labels), "words.joblib")
Path("words.py").write_text("import joblib\\nmodel = joblib.load('words.joblib')")
for count in (1, 100):
    Path(f"{count}.txt").write_text("\\n".join(texts[:count]))
Path("id").write_text(table["id"][50].as_py())
"""
SHARED = " --background background.csv --id id"
JOBS = [
    ("explain model.txt {}.csv" + SHARED + " --out out.csv", 100, 100_000),
    ("explain model.txt {}.csv" + SHARED + " --out out.jsonl", 100, 100_000),
    ("explain model.txt {}.csv" + SHARED + " --out out.html", 100, 10_000),
    ("explain model.txt {}.csv" + SHARED + " --top-k 4 --out {}.parquet", 100, 1_000_000),
    ("lookup {}.parquet ID", 100, 1_000_000),
    ("loss model.txt {}.csv --target y", 100, 100_000),
    ("text words.py:model --texts {}.txt --out out.csv", 1, 100),
]


def measure(command):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "shapband", *command.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - began, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    # pip compiles what it installs. Where nothing has, every start would be spent compiling pandas and the rest.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", folder)
    subprocess.run([sys.executable, "-c", MAKE], check=True)
    header("`shapband ...`", "N, small", "Time", "N, large", "Time", "Peak memory")
    for job, small, large in JOBS:
        first, second = (job.replace("{}", str(size)).replace("ID", Path("id").read_text()) for size in (small, large))
        measure(first)  # Fills the caches of compiled code.
        soon, (late, peak) = measure(first)[0], measure(second)
        shown = job.replace(SHARED, "").replace("{}", "N")
        line(f"`{shown}`", f"{small:,}", f"{soon:.1f} s", f"{large:,}", f"{late:.1f} s", f"{peak:.0f} MB")
