"""Files as people save them give the clean file's frame, or a message that names the cause."""

import gzip
import json
import re
import warnings
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shapband.adapters import Input, Inputs
from shapband.cli import tables
from shapband.cli.frames import read_files
from shapband.cli.tables import ReadOptions

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")

NAMED = Inputs(["income", "region", "zip"], [Input("number"), Input("text", ("NA", "none", "São, P")), Input("text")])
CLEAN = 'income,region,zip\n1234.5,NA,007\n,none,12\n-0.25,"São, P",012\n'
EXPECTED = {"income": [1234.5, np.nan, -0.25], "region": ["NA", "none", "São, P"], "zip": ["007", "12", "012"]}


@pytest.fixture
def read(tmp_path):
    def read(content, model=NAMED, name="data.csv", background=None, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if background:
            (tmp_path / "background.csv").write_text(background)
        paths = [path, tmp_path / "background.csv"] if background else [path]
        frames = [source.frame() for source in read_files(model, paths, ReadOptions(**options))]
        return frames if background else frames[0]

    return read


def assert_clean(frame):
    np.testing.assert_equal({name.strip(): list(column) for name, column in frame.items()}, EXPECTED)


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Report for May,,\n,,\n# exported today\n" + CLEAN,
    "blank lines": CLEAN.replace("\n", "\n\n  \n") + ",,\n",
    "separator hint": "sep=,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "income,region,zip\n" + CLEAN.partition("\n")[2].replace("\n", ",\n"),
    "decimal commas": "income;region;zip\n1234,5;NA;007\n;none;12\n-0,25;São, P;012\n",
    "thousands points": "income;region;zip\n1.234,5;NA;007\n ;none;12\n\u22120,25;São, P;012\n",
    "thousands spaces": "income\tregion\tzip\n1\xa0234,5\tNA\t007\nn/a\tnone\t12\n-2,5e-1\tSão, P\t012\n",
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "pandas index": ',income,region,zip\n0,1234.5,NA,007\n1,,none,12\n2,-0.25,"São, P",012\n',
    "spaces after commas": 'income, region, zip\n1234.5, NA, 007\n, none, 12\n-0.25, "São, P", 012\n',
}


@pytest.mark.parametrize("model", [NAMED, Inputs()], ids=["named", "unnamed"])
@pytest.mark.parametrize("variant", SAME)
def test_layouts_and_spellings(read, variant, model):
    assert_clean(read(SAME[variant], model))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("income,region,zip", " Income ,'REGION',Zip "),
        'zip,target,region,income\n007,1,NA,1234.5\n12,0,none,\n012,1,"São, P",-0.25\n',
        CLEAN.replace("none", " none ").replace("ã", "a\u0303"),
    ],
)
def test_a_model_that_names_its_inputs_finds_them(read, content):
    assert_clean(read(content))


def test_other_formats(read, tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.to_parquet(tmp_path / "data.parquet")
    frame.set_index("zip").to_parquet(tmp_path / "indexed.parquet")
    frame.to_json(tmp_path / "data.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "data.json", orient="records", indent=2)
    frame.to_csv(tmp_path / "data.tsv", sep="\t", index=False)
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"Notes": ["Exported today"]}).to_excel(book, sheet_name="Read me", index=False)
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    for name in ("data.parquet", "data.jsonl", "data.json", "data.tsv", "data.xlsx"):
        assert_clean(read(None, name=name))
        assert_clean(read(None, Inputs(), name))
    assert_clean(read(None, name="indexed.parquet"))
    assert_clean(read(gzip.compress(CLEAN.encode()), name="data.csv.gz"))
    assert_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))
    assert_clean(read(CLEAN.partition("\n")[2], header=0))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("income,region,zip\n", "no rows"),
        ("income,region,postcode\n1,NA,2\n", "lacks the model's column 'zip'. It has 'postcode'"),
        ("income,region,zip,zip\n1,NA,2,3\n", "'zip' (column 3) and 'zip' (column 4)"),
        ("income,region,Zip,ZIP\n1,NA,2,3\n", "'Zip' (column 3) and 'ZIP' (column 4)"),
        (CLEAN + "5,NA\n", "line 5 has 2 cells where the header has 3"),
        (CLEAN + "5,5,NA,1\n", "line 5 has 4 cells"),
        (CLEAN + '5,"NA,1\n6,NA,2\n', "line 5: a quote"),
        (CLEAN + "about 5,NA,1\n", "line 5, column 'income': 'about 5' is not a number"),
        (CLEAN + "0x10,NA,1\n", "'0x10' is not a number"),
        (CLEAN + '"2,5",NA,1\n', "'2,5' has a decimal comma, but '1234.5' on line 2"),
        ("income;region;zip\n1.234;NA;1\n", "'1.234' has a mark that could be for decimals or for thousands"),
        ('income,region,zip\n"1,234",NA,1\n', "--decimal"),
        (CLEAN.partition("\n")[2], "--header 0"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


@pytest.mark.parametrize("name", ["data.parquet", "data.xlsx", "data.jsonl", "data.doc"])
def test_a_file_that_is_not_what_its_suffix_says(read, name):
    with pytest.raises(ValueError, match=name):
        read(CLEAN, name=name)


def test_a_doubtful_mark_is_settled_by_the_rest_of_the_file_or_by_the_user(read, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_CELLS", 0)
    monkeypatch.setattr(tables, "LEAST_CHUNK_ROWS", 100)
    doubtful = "a;b\n" + "1.234;1\n" * 250
    assert read(doubtful + "5;2,5\n", Inputs()).a[0] == 1234
    assert read(doubtful + "5;2.5\n", Inputs()).a[0] == 1.234
    assert read(doubtful, Inputs(), decimal=",").a[0] == 1234
    assert read(doubtful.replace(";", ","), Inputs()).a[0] == 1.234


def test_types_that_the_model_leaves_open_follow_the_cells_of_both_files(read):
    header = "count,half,gap,flag,maybe,day,code,continent\n"
    data, background = read(
        header + "9007199254740993,1,2,TRUE,true,2024-01-02,12,NA\n",
        Inputs(),
        background=header + "2,1.5,NA,false,,2024-03-04 10:30,007,EU\n",
    )
    assert list(map(str, data.dtypes)) == [
        *["int64", "float64", "float64", "bool", "object", "datetime64[us]", "object", "object"]
    ]
    assert data.dtypes.equals(background.dtypes)
    assert list(data.iloc[0]) == [9007199254740993, 1, 2, True, True, pd.Timestamp(2024, 1, 2), "12", "NA"]
    assert background.gap.isna().all() and background.maybe.isna().all() and background.code[0] == "007"


def test_a_word_among_numbers_needs_a_decision(read):
    content = "a,b\n1,0\n2,0\n?,0\n"
    with pytest.raises(ValueError, match=r"line 4, column 'a'.*--missing.*a=text"):
        read(content, Inputs())
    np.testing.assert_equal(read(content, Inputs(), missing=["?"]).a.to_numpy(), [1, 2, np.nan])
    np.testing.assert_equal(read("a\n-9\n-9.0\n9\n", Inputs(), missing=["-9"]).a.to_numpy(), [np.nan, np.nan, 9])
    assert list(read(content, Inputs(), types={"a": "text"}).a) == ["1", "2", "?"]
    assert list(read(content, Inputs(), types={"a": "category"}).a.cat.categories) == ["1", "2", "?"]


def test_dates(read):
    second = pd.Timestamp(2024, 2, 1)
    assert read("d,x\n01/02/2024,1\n31/01/2024,2\n", Inputs()).d[0] == second
    assert read("d,x\n2/1/2024,1\n1/31/2024,2\n", Inputs()).d[0] == second
    assert read("d,x\n1 Feb 2024,1\n,2\n", Inputs()).d[0] == second
    assert read("d,x\n2024-02-01T05:30+05:30,1\n", Inputs()).d[0] == second.tz_localize("UTC")
    with pytest.raises(ValueError, match="'01/02/2024' could have the day or the month first"):
        read("d,x\n01/02/2024,1\n", Inputs())
    assert read("d,x\n01/02/2024,1\n", Inputs(), types={"d": "%d/%m/%Y"}).d[0] == second
    with pytest.raises(ValueError, match="line 3, column 'd': '2024-02-30' is not a date"):
        read("d,x\n2024-02-01,1\n2024-02-30,1\n", Inputs(), types={"d": "date"})


def test_labels_that_the_model_does_not_know_are_pointed_out(read):
    with pytest.warns(UserWarning, match=r"'NONE' .* is read as 'none'; .* not know 'Mars' .*line 6"):
        frame = read(CLEAN + "1,NONE,1\n1,Mars,1\n")
    assert list(frame.region[3:]) == ["none", "Mars"]


def test_doubtful_cells_are_pointed_out_where_the_model_knows_no_labels(read):
    with pytest.warns(UserWarning, match=r"line 3, column 'x': 'inf' is infinite.*'gold' and 'Gold'.*line 3"):
        assert list(read("x,plan\n1,gold\ninf,Gold\n", Inputs()).plan) == ["gold", "Gold"]


def test_a_row_of_totals_is_left_out_but_a_label_called_total_is_not(read):
    with pytest.warns(UserWarning, match="line 4 is a row of totals"):
        assert list(read("who,x\na,1\nb,2\nTotal,3\n", Inputs()).x) == [1, 2]
    assert len(read("who,x\nTotal,1\nb,2\nTotal,3\n", Inputs())) == 3


def test_extra_columns_need_naming_when_the_model_only_counts_its_inputs(read):
    model, content = Inputs(None, [Input("number")] * 2), "key,a,b,y\n007,1,2,0\n1e3,3,4,1\n"
    with pytest.raises(ValueError, match=r"takes 2 columns but does not name them.*--drop.*--id.*--columns"):
        read(content, model)
    frame = read(content, model, id="KEY", not_inputs={"--drop": ["y"]})
    assert frame.to_dict("index") == {"007": {"a": 1, "b": 2}, "1e3": {"a": 3, "b": 4}}
    data, background = read(content, model, background="b,a\n5,6\n", columns=["A", "b"])
    assert list(data) == list(background) == ["A", "b"] and list(background.iloc[0]) == [6, 5]
    with pytest.raises(ValueError, match="line 4 has no id"):
        read(content + " ,5,6,0\n", model, id="key", not_inputs={"--drop": ["y"]})


def test_workbooks(read, tmp_path):
    book = openpyxl.Workbook()
    for sheet, x in ((book.active, 1.234), (book.create_sheet("Second"), "#DIV/0!")):
        sheet.append(["id", "x", "day"])
        sheet.append([7, x, pd.Timestamp(2024, 2, 1)])
        sheet["A2"].number_format = "000"
    book.save(tmp_path / "data.xlsx")
    model = Inputs(["x", "day"], [Input("number"), Input()])
    with pytest.raises(ValueError, match=r"'Sheet', 'Second'. Choose one with --sheet"):
        read(None, model, "data.xlsx")
    frame = read(None, model, "data.xlsx", sheet="Sheet", decimal=",", id="id")
    assert frame.to_dict("index") == {"007": {"x": 1.234, "day": pd.Timestamp(2024, 2, 1)}}
    with pytest.raises(ValueError, match="row 2, column 'x': '#DIV/0!'"):
        read(None, model, "data.xlsx", sheet="Second")


def test_json_keys_may_be_absent_or_in_any_order(read):
    rows = [{"b": True}, {"a": 1.5, "b": False}]
    frame = read("\n".join(map(json.dumps, rows)), Inputs(["a", "b"], [Input("number")] * 2), "data.jsonl")
    np.testing.assert_equal(frame.to_numpy(), [[np.nan, 1], [1.5, 0]])


def test_parquet_keeps_its_own_types(read, tmp_path):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical(["low", "high"], ["low", "mid", "high"]),
            "level": pd.Categorical([5, 3]),
            "single": np.float32([0.1, 0.2]),
            "digits": pd.Series(["1", "2"], dtype=object),
            "flag": [True, False],
            "at": pd.to_datetime(["2024-01-01", "2024-06-01"]).tz_localize("Europe/Paris"),
        }
    )
    frame.to_parquet(tmp_path / "data.parquet")
    found = read(None, Inputs(), "data.parquet")
    pd.testing.assert_frame_equal(found.drop(columns="level"), frame.drop(columns="level"))
    assert list(found.level) == [5, 3]


@pytest.mark.parametrize("rows", [range(350), range(99, 201), range(5, 340, 7), range(349, 350)])
def test_rows_keep_their_positions_across_chunks(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(tables, "CHUNK_CELLS", 0)
    monkeypatch.setattr(tables, "LEAST_CHUNK_ROWS", 100)
    pd.DataFrame({"x": range(350), "y": 0}).to_csv(tmp_path / "data.csv", index=False)
    frame = read_files(Inputs(), [tmp_path / "data.csv"], ReadOptions())[0].frame(rows)
    assert list(frame.index) == list(frame.x) == list(rows)


@pytest.mark.parametrize("at", [0, 99, 100, 250, 300])
@pytest.mark.parametrize("odd", ["", "\n", ",\n", '7,"two\nlines"\n', '7,"a, ""b"""\r\n', "7,b,\n"])
def test_long_files_read_as_short_ones_do(read, monkeypatch, at, odd):
    lines = [f"{number},t{number}\n" for number in range(300)]
    content = "".join(['Title\nx,"long\nname"\n', *lines[:at], odd, *lines[at:]])
    whole = read(content, Inputs())
    assert len(whole) == 300 + odd.startswith("7")
    monkeypatch.setattr(tables, "CHUNK_CELLS", 0)
    monkeypatch.setattr(tables, "LEAST_CHUNK_ROWS", 100)
    pd.testing.assert_frame_equal(read(content, Inputs()), whole)
    with pytest.raises(ValueError, match=f"line {content.count(chr(10)) + 1}, column 'x'"):
        read(content + "many,t\n" + "".join(lines), Inputs())


def formulas(path, stored, asks_to_compute):
    """A workbook whose cell B3 is a formula, with `stored` as that cell's type and result."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = asks_to_compute
    for row in (["=TODAY()"], ["a", "b"], [1, "=A3-1"], [2, 5], ["Total", "=SUM(B3:B4)"]):
        book.active.append(row)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in members.items():
            cell = '<c r="B3" t="{}"><f>A3-1</f><v>{}</v></c>'.format(*stored)
            archive.writestr(name, re.sub('<c r="B3".*?</c>', cell, xml))


@pytest.mark.parametrize(
    ("stored", "asks_to_compute", "expected"),
    [
        (("n", ""), True, None),
        (("n", ""), None, None),
        (("n", 0), True, None),
        (("n", 0), None, 0),
        (("n", 3), True, 3),
        (("str", ""), None, np.nan),
    ],
)
def test_a_formula_counts_only_with_its_result(read, tmp_path, stored, asks_to_compute, expected):
    warnings.filterwarnings("ignore", ".*row of totals")
    formulas(tmp_path / "data.xlsx", stored, asks_to_compute)
    assert list(read(None, Inputs(), "data.xlsx", not_inputs={"--drop": ["b"]}).a) == [1, 2]
    if expected is None:
        with pytest.raises(ValueError, match=r"cell B3 of sheet 'Sheet' .*'=A3-1', with no stored result"):
            read(None, Inputs(), "data.xlsx")
    else:
        np.testing.assert_equal(read(None, Inputs(), "data.xlsx").b.to_numpy(), [expected, 5])


def test_a_merged_cell_stands_for_each_of_its_rows(read, tmp_path):
    frame = pd.DataFrame({"region": list("nnnss"), "shop": list("abcde"), "x": [1, 2, np.nan, 4, 5]})
    frame.set_index(["region", "shop"]).to_excel(tmp_path / "data.xlsx", engine="openpyxl")
    assert len(openpyxl.load_workbook(tmp_path / "data.xlsx").active.merged_cells.ranges) == 2
    np.testing.assert_equal(read(None, Inputs(), "data.xlsx").to_dict("list"), frame.to_dict("list"))


def test_columns_renames_a_models_inputs_but_never_swaps_them(read):
    model = Inputs(["a", "b"], [Input("number")] * 2)
    assert read("c,b\n1,2\n", model, columns=["c", "b"]).to_dict("list") == {"a": [1], "b": [2]}
    with pytest.raises(ValueError, match="puts 'b' where the model takes 'a'"):
        read("b,A\n1,2\n", model, columns=["b", "A"])


@pytest.mark.parametrize("start", ["1", "0.5"])
@pytest.mark.parametrize(("late", "expected"), [("2.5", 2.5), (" 7 ", 7), ("", np.nan), ("nan", np.nan), ("1e3", 1000)])
def test_a_late_cell_unlike_the_first_ones(read, start, late, expected):
    found = read("x,y\n" + f"{start},0\n" * 500 + f"{late},0\n", Inputs()).x
    np.testing.assert_equal(found.to_numpy(), [float(start)] * 500 + [expected])


@pytest.mark.parametrize("name", ["data.csv", "data.xlsx"])
def test_a_point_beside_decimal_commas_is_not_taken_for_one(read, tmp_path, name):
    frame = pd.DataFrame({"price": ["2,5"], "visits": ["3.000"]})
    (frame.to_csv if name.endswith("csv") else frame.to_excel)(tmp_path / name, index=False)
    with pytest.raises(ValueError, match=r"'3\.000' has a mark that could be"):
        read(None, Inputs(), name)
    assert list(read(None, Inputs(), name, decimal=",").iloc[0]) == [2.5, 3000]


@pytest.mark.parametrize("kind", [pa.decimal128(9, 2), pa.decimal128(38, 18), pa.decimal256(50, 30)])
def test_a_parquet_decimal_is_the_nearest_float(read, tmp_path, kind):
    texts = [f"{cents / 100:.2f}" for cents in range(-500, 500)]
    pq.write_table(pa.table({"x": pa.array([*map(Decimal, texts), None], kind)}), tmp_path / "data.parquet")
    np.testing.assert_equal(read(None, Inputs(), "data.parquet").x.to_numpy(), [*map(float, texts), np.nan])


def test_a_missing_mark_is_found_in_single_precision(read, tmp_path):
    pd.DataFrame({"x": np.float32([-99.9, 1])}).to_parquet(tmp_path / "data.parquet")
    np.testing.assert_equal(read(None, Inputs(), "data.parquet", missing=["-99.9"]).x.to_numpy(), [np.nan, 1])
