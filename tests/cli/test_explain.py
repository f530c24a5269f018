"""The command's options, output and errors."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import skops.io
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

import shapband
from shapband.cli import writing
from shapband.core.options import Options

BASE = "explain model.py:predict data.csv --background background.csv --id key"
KEYWORDS = {
    "": {},
    "--rtol 0.2 --atol 0.01 --confidence 0.8 --seed 3": {"rtol": 0.2, "atol": 0.01, "confidence": 0.8, "rng": 3},
    "--budget 900 --batch-size 50 --rng 4": {"budget": 900, "batch_size": 50, "rng": 4},
    "--method montecarlo --index banzhaf --budget-fraction 0.01": {
        "method": "montecarlo",
        "index": "banzhaf",
        "budget_fraction": 0.01,
    },
    "--groups 'pair=X0, x1' --groups rest=x2,x3,x4,x5,x6 --fixed x7,x8,x9 --fixed x10,x11 --index 0.4,0.3,0.2,0.1": {
        "groups": {"pair": ["x0", "x1"], "rest": ["x2", "x3", "x4", "x5", "x6"]},
        "fixed": ["x7", "x8", "x9", "x10", "x11"],
        "index": [0.4, 0.3, 0.2, 0.1],
    },
    "--top-k 2 --direction negative --tie-tol 0.2": {"top_k": 2, "direction": "negative", "tie_tol": 0.2},
}


def assert_same(found, expected):
    assert list(found) == list(expected)
    assert list(found.row) == list(expected.row) and list(found.feature) == list(expected.feature)
    for name in ("value", "low", "high", "base_value", "prediction"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-9)


@pytest.mark.parametrize("options", KEYWORDS)
def test_options_mirror_the_keywords(command, wide, options):
    predict, frame = wide
    keywords = KEYWORDS[options]
    ended = command(f"{BASE} --rows 2:5 --out out.parquet {options}")
    result = shapband.explain(predict, frame[2:5], frame[:20], **keywords)
    assert_same(pd.read_parquet("out.parquet"), result.reasons(2) if "top_k" in keywords else result.to_frame())
    assert "Row 014, from" in ended.out and str(result[0].top()).splitlines()[0] in ended.out


def test_a_methods_settings(command, wide):
    predict, frame = wide
    for options, method in (
        ("kernel --setting variance=symmetric --setting replicates=30", shapband.Kernel("symmetric", 30)),
        ("permutation --setting antithetic=False", shapband.Permutation(antithetic=False)),
    ):
        command(f"{BASE} --rows -1 --budget 2000 --out out.parquet --method {options}")
        result = shapband.explain(predict, frame[-1:], frame[:20], method=method, budget=2000)
        assert_same(pd.read_parquet("out.parquet"), result.to_frame())


def test_all_of_the_data_is_the_background_whichever_rows_are_explained(command, wide):
    predict, frame = wide
    command("explain model.py:predict data.csv --drop key --rows 3 --out out.csv")
    found = pd.read_csv("out.csv")
    assert set(found.row) == {3}
    assert found.base_value[0] == pytest.approx(predict(frame).mean())


@pytest.mark.parametrize("rows", ["0:2", "0:20"])
def test_formats_hold_the_same_frame(command, wide, rows):
    predict, frame = wide
    readers = {
        "csv": lambda path: pd.read_csv(path, dtype={"row": str}),
        "parquet": pd.read_parquet,
        "json": lambda path: pd.DataFrame(json.loads(Path(path).read_text())),
        "jsonl": lambda path: pd.DataFrame(map(json.loads, Path(path).read_text().splitlines())),
        "shapband": lambda path: shapband.load(path).to_frame(),
    }
    expected = shapband.explain(predict, frame[: int(rows[2:])], frame[:20], budget=600).to_frame()
    for suffix, read in readers.items():
        command(f"{BASE} --rows {rows} --budget 600 --out out.{suffix}")
        assert_same(read(f"out.{suffix}"), expected)
    assert not [name for name in os.listdir() if "unfinished" in name or "partial" in name]


def test_an_output_is_a_label_before_it_is_a_position(command):
    Path("model.py").write_text(
        "import pandas, sklearn.linear_model\n"
        "model = sklearn.linear_model.LogisticRegression().fit(pandas.DataFrame({'x': [0, 1, 2]}), ['1', '2', '3'])\n"
    )
    Path("data.csv").write_text("x\n0\n2\n")
    for output, labels in (("1", {1}), ("0", {1}), ("2,3", {2, 3}), ("all", {1, 2, 3}), ("predicted", {1, 3})):
        command(f"explain model.py:model data.csv --output {output} --out out.csv")
        assert set(pd.read_csv("out.csv").output) == labels


def test_users_text_stays_text(command):
    Path("model.py").write_text("def predict(rows):\n    return -rows.iloc[:, 0].str.len() + rows.x\n")
    rows = [["id", "=cmd\x1b[2J", "x"], ["@me", "=1+1", -3.5], ["-7", "\x1b]0;title\x07", 1], ["+a", "-2+3", 9]]
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    shown = [command(f"explain model.py:predict data.csv --id id --out {out}") for out in ("out.csv", "out.parquet")]
    shown += [command("lookup out.parquet -- -7"), command("explain model.py:predict data.csv --id other", code=1)]
    assert all("\x1b" not in ended.out + ended.err and "\\x1b[2J" in ended.out + ended.err for ended in shown)
    written = pd.read_csv("out.csv", dtype=str)
    assert list(written.row[::2]) == ["'@me", "-7", "'+a"]
    assert list(written.feature_text[[0, 4]]) == ["'=1+1", "'-2+3"] and written.feature_value[1] == "-3.5"
    assert written.feature[0] == "'=cmd\x1b[2J" and written.value[1].startswith("-5.6")
    assert pd.read_parquet("out.parquet").feature_text[0] == "=1+1"


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("data.csv", "would overwrite the input"),
        ("./folder.csv/../background.csv", "would overwrite the input"),
        ("link.csv", "would overwrite the input"),
        ("hard.csv", "would overwrite the input"),
        ("folder.csv", "is a folder"),
        ("nowhere/out.csv", "no folder nowhere"),
        ("out.docx", "the suffix picks the format"),
        ("x" * 245 + ".csv", "cannot be written"),
        ("same.csv --archive same.csv", "would overwrite"),
    ],
)
def test_a_bad_out_is_refused_before_the_model_is_loaded(command, wide, out, message):
    Path("model.py").write_text("raise SystemExit(9)")
    Path("folder.csv").mkdir()
    Path("link.csv").symlink_to("data.csv")
    Path("hard.csv").hardlink_to("data.csv")
    assert message in command(f"{BASE} --out {out}", code=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rows 100:200", "has 60 rows"),
        ("--rows a:b", "START:STOP"),
        ("--method magic", "magic"),
        ("--method kernel --setting colour=red", "kernel: variance"),
        ("--method permutation --setting antithetic=maybe", "like the default, true"),
        ("--groups x0", "needs a name and a value"),
        ("--fixed x99", "no 'x99'"),
        ("--budget 2", "budget"),
        ("--confidence 95", "between 0 and 1"),
        ("--output values.csv", "--out values.csv"),
        ("--background none.csv", "no file none.csv"),
        ("--type x0=money", "'money' is unknown"),
        ("--encoding klingon", "klingon is unknown"),
        ("--workers 2 --scheduler somewhere", "Give one of them"),
    ],
)
def test_errors_are_one_line(command, wide, options, message):
    ended = command(f"{BASE} {options}", code=1)
    assert ended.err.startswith("Error: ") and ended.err.count("\n") == 1 and message in ended.err
    assert ended.out == ""


def test_a_failure_leaves_the_old_output_as_it_was(command, wide):
    Path("out.csv").write_text("old")
    Path("model.py").write_text("def predict(rows):\n    return rows.x0 + 1 // (len(rows) <= 20)\n")
    assert "model.py, line 2" in command(f"{BASE} --out out.csv", code=1).err
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["background.csv", "data.csv", "model.py", "out.csv"]


def test_ctrl_c_shows_what_is_known(command, wide):
    with open("model.py", "a") as file:
        file.write(
            "seen = 0\n"
            "def slow(rows):\n"
            "    global seen\n"
            "    if (seen := seen + len(rows)) > 5000:\n"
            "        raise KeyboardInterrupt\n"
            "    return predict(rows)\n"
        )
    ended = command(BASE.replace(":predict", ":slow") + " --rows 0 --rtol 1e-9 --out out.csv", code=130)
    assert "x13" in ended.out and "nan" not in ended.out and "out.csv was not written" in ended.err
    assert not Path("out.csv").exists()


def test_help_and_version_import_nothing_heavy():
    for option, expected in (("--help", "explain"), ("--version", "shapband 0.")):
        ended = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "shapband", option], capture_output=True, text=True, check=True
        )
        assert expected in ended.stdout
        imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
        assert "click" in imported and not imported & {"pandas", "pyarrow", "sklearn", "numba", "scipy.stats"}


def test_the_demo_writes_only_over_its_own_report(command):
    Path("report.html").write_text("mine")
    for _ in range(2):
        ended = command("demo")
        assert "Wrote report-2.html" in ended.out and "permutation" in ended.out and ended.err == ""
    assert "worst radius" in Path("report-2.html").read_text(encoding="utf-8")
    assert "not the demo's own" in command("demo --out report.html", code=1).err
    assert Path("report.html").read_text() == "mine"


def test_a_report_has_a_title_and_classes_have_names(command, wide):
    frame = wide[1].reset_index(drop=True)
    skops.io.dump(LogisticRegression().fit(frame, 1 * (frame.x0 > 0)), "model.skops")
    line = "explain model.skops data.csv --id key --rows :3"
    command(f"{line} --title 'Who will leave' --class-names 1=leaves --out report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<title>Who will leave</title>" in page and "“leaves”" in page
    assert "Class stays." in command(f"{line} --class-names stays,leaves --output stays").out
    assert "--out report.html" in command(f"{line} --title Lost", code=1).err
    assert "one name for each of 0, 1" in command(f"{line} --class-names a,b,c", code=1).err


def test_groups_and_fixed_columns_have_their_names_for_a_model_of_arrays(command):
    Path("data.csv").write_text("age,debt,rent,pets\n30,1,2,1\n40,3,5,0\n")
    Path("model.py").write_text("def predict(rows):\n    return rows[:, 1] + rows[:, 3] / 9\n")
    ended = command("explain model.py:predict data.csv --groups costs=debt,rent --fixed age")
    assert "1. costs (debt = 1, rent = 2) lowers" in ended.out and "Held fixed: age." in ended.out


def test_a_report(command, wide):
    command(f"{BASE} --rows :12 --budget 600 --out report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "x13" in page and "007" in page


@pytest.mark.filterwarnings("ignore::shapband.GoalMissed")
@pytest.mark.parametrize("imputation", ["gaussian", "tree_path"])
def test_imputations(command, wide, imputation):
    frame, background = wide[1].iloc[:, :4], "--background background.csv" * (imputation != "tree_path")
    model = DecisionTreeRegressor(max_depth=3).fit(frame, frame.x0 * frame.x1)
    skops.io.dump(model, "model.skops")
    command(
        f"explain model.skops data.csv {background} --id key --rows :10 --imputation {imputation} --out out.parquet"
    )
    result = shapband.explain(model, frame[:10], frame[:20] if background else None, imputation=imputation)
    assert_same(pd.read_parquet("out.parquet"), result.to_frame())


def test_a_summary_of_the_background(command, wide):
    predict, frame = wide
    ended = command(f"{BASE} --rows 0 --summarize 5 --out out.parquet")
    assert "against 5 background rows" in ended.out
    result = shapband.explain(predict, frame[:1], shapband.summarize(frame[:20], 5))
    assert_same(pd.read_parquet("out.parquet"), result.to_frame())


def test_a_deadline_that_reaches_no_row_is_null_in_json(command, wide):
    ended = command(f"{BASE} --deadline 1e-9 --out out.json")
    assert ended.err.startswith("Warning:") and ended.err.count("\n") == 1
    lines = json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)
    assert len(lines) == 60 * 14 and {(line["value"], line["stop_reason"]) for line in lines} == {(None, "deadline")}


def test_an_archive_spares_the_model(command, wide):
    with open("model.py", "a") as file:
        file.write("def counted(rows):\n    print('.' * len(rows))\n    return predict(rows)\n")
    line = BASE.replace(":predict", ":counted") + " --rows :2 --budget 5000 --archive paid.db --out "
    first, second = (command(line + out).out.count(".") for out in ("first.csv", "second.csv"))
    assert second < first / 5
    assert Path("first.csv").read_bytes() == Path("second.csv").read_bytes()


def test_a_pilot_prices_the_whole_table_and_writes_nothing(command, wide):
    pd.concat([wide[1]] * 50).to_csv("data.csv")
    assert "3,000 rows" in command(f"{BASE} --budget 600 --pilot --out out.csv").out
    assert not list(Path().glob("out*"))


def test_processes_and_a_dask_cluster_give_the_same_numbers(command, wide):
    from distributed import LocalCluster

    line = f"{BASE} --rows :20 --budget 600 --out out.parquet"
    command(line)
    expected = pd.read_parquet("out.parquet")
    command(f"{line} --workers 2")
    assert_same(pd.read_parquet("out.parquet"), expected)
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        command(f"{line} --scheduler {cluster.scheduler_address}")
        assert cluster.scheduler.n_tasks > 0
    assert_same(pd.read_parquet("out.parquet"), expected)


def test_a_lone_row_is_not_its_own_background(command, wide):
    wide[1][:1].to_csv("one.csv", index=False)
    assert "--background" in command("explain model.py:predict one.csv --out out.csv", code=1).err
    assert not Path("out.csv").exists()
    command("explain model.py:predict one.csv --background background.csv --budget 600")


@pytest.mark.parametrize(
    ("options", "times"),
    [("1", 0), ("1 --top-k 2", 1), (":3", 3), (":3 --top-k 2", 3), (":12 --top-k 2 --out out.csv", 5)],
)
def test_each_rows_reasons_are_printed_once(command, wide, options, times):
    assert command(f"{BASE} --budget 600 --rows {options}").out.count("\n  1. ") == times


@pytest.mark.parametrize(("option", "noisy"), [("", None), ("--noisy", True), ("--no-noisy", False)])
def test_noisy_reaches_the_library(command, wide, monkeypatch, option, noisy):
    given, of = [], Options.of
    monkeypatch.setattr(Options, "of", lambda keywords: given.append(keywords["noisy"]) or of(keywords))
    Path("words.py").write_text("def length(texts):\n    return [len(text) for text in texts]\n")
    command(f"{BASE} --rows 0 --budget 600 {option}")
    command(f"text words.py:length 'two words' --budget 600 {option}")
    assert given == [noisy, noisy]


@pytest.mark.parametrize("out", ["out.csv", "out.shapband"])
@pytest.mark.parametrize("has_names", [True, False])
def test_each_row_has_its_own_target(command, has_names, out):
    X, y = load_iris(return_X_y=True, as_frame=True)
    X, y = X[::5], np.array(["rose", "tulip", "aster"])[y[::5]]
    model = LogisticRegression().fit(given := X if has_names else X.to_numpy(), y)
    skops.io.dump(model, "model.skops")
    X.assign(kind=y).to_csv("data.csv", index=False)
    command(f"explain model.skops data.csv --target kind --scale prediction --out {out}")
    frame = pd.read_csv(out) if out == "out.csv" else shapband.load(out).to_frame()
    for row, label in enumerate(y):
        column, own = list(model.classes_).index(label), frame[frame.row == row]
        assert set(own.output) == {label}
        np.testing.assert_allclose(own.value.sum() + own.base_value, model.predict_proba(given)[row, column])
    X.assign(kind=["daisy", *y[1:]]).to_csv("data.csv", index=False)
    assert "in the row 0" in command("explain model.skops data.csv --target kind", code=1).err
    for name in ("explain", "loss"):
        assert "--target: there is no 'sort'" in command(f"{name} model.skops data.csv --target sort", code=1).err


def test_a_baseline_and_names_for_a_file_without_a_header(command):
    Path("model.py").write_text("def price(rows):\n    return 2 * rows.lines + rows.data / 10\n")
    Path("data.csv").write_text("3,51\n")
    command("explain model.py:price data.csv --header 0 --columns lines,data --baseline 1 --out out.csv")
    assert pd.read_csv("out.csv").set_index("feature").value.to_dict() == pytest.approx({"lines": 4, "data": 5})


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_json_holds_the_frame_to_the_last_digit(command, monkeypatch, suffix):
    monkeypatch.setattr(writing, "GROUP_LINES", 4)
    Path("model.py").write_text("def f(rows):\n    return rows.a.clip(upper=1e30).fillna(0) / 3 + rows.b.str.len()\n")
    Path("data.csv").write_text('a,b\n2,"say ""é"""\n-1e22,back\\slash\n,x\n1e-7,y\ninf,z\n', "utf-8")
    for out in (suffix, "parquet"):
        command(f"explain model.py:f data.csv --out out.{out}")
    text = Path(f"out.{suffix}").read_text("utf-8")
    lines = json.loads(text) if suffix == "json" else list(map(json.loads, text.splitlines()))
    expected = pq.read_table("out.parquet").to_pylist()
    expected[8]["feature_value"] = None
    assert repr(lines) == repr(expected)
