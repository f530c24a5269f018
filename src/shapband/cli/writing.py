"""What becomes of a result: printed, and written to `--out`."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from shapband.api.lookup import KEY, UNLISTED, VERSION, Unlisted, unlisted_line
from shapband.core.result import reached
from shapband.present.pairs import file_lines
from shapband.present.printing import first_reasons
from shapband.result import Result, TextResults
from shapband.support.storage import replacing
from shapband.support.terminal import plain

LINE_SUFFIXES = (".csv", ".parquet", ".json", ".jsonl")
SUFFIXES = (*LINE_SUFFIXES, ".html", ".shapband")
GROUP_LINES = 65_536


def holds_lines(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in LINE_SUFFIXES


def shown(result: Result | TextResults) -> str:
    """Several rows always come with their first reasons. With `top_k`, the printed form already has them."""
    if isinstance(result, TextResults) or len(result) == 1 or result.top_k:
        return str(result)
    return f"{result}\n\n{first_reasons(result, len(result))}"


@contextmanager
def naming(out: Path) -> Iterator[None]:
    """A failed write, as on a full disk, names no file, or only the temporary one."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{out} could not be written: {os.strerror(error.errno) if error.errno else error}.") from None


def finish(
    result: Result | TextResults, out: Path | None, every_row: bool, title: str | None = None, by: Any = None
) -> None:
    parts = list(result) if isinstance(result, TextResults) else [result]
    if any("interrupted" in np.atleast_1d(part.stop_reason) for part in parts):
        print(shown(result))
        unwritten = f", and {out} was not written" if out else ""
        print(plain(f"Interrupted: this is what was known{unwritten}."), file=sys.stderr)
        raise KeyboardInterrupt
    if out and holds_lines(out):
        # A text of one word has no pairs, but its lines need the same columns.
        pair_index = next((part.pair_index for part in parts if part.pair_index), None)
        write_lines((lines_of(replace(part, pair_index=pair_index), every_row) for part in parts), out, every_row)
    elif out:
        with naming(out):
            if out.suffix.lower() == ".html":
                result.to_html(out, title=title, **({} if by is None else {"by": by}))
            else:
                result.save(out)
    print(shown(result) + (f"\n\nWrote {plain(out)}." if out else ""))


def lines_of(result: Result, every_row: bool) -> pa.Table:
    """The result's frame or its reasons, with those of any pairs.

    The metadata says what the values are, and which rows have no reasons.
    """
    about = {name: getattr(result, name) for name in ("method", "index", "scale", "imputation", "confidence")}
    if result.pair_index:
        about["pair_index"] = result.pair_index
    if result.top_k is None:
        frame, unlisted = file_lines(result), ""
    else:
        frame = file_lines(result, Result.reasons)
        about |= {"top_k": result.top_k, "direction": result.direction}
        unlisted = _unlisted(result, set(map(str, frame["row"].unique().tolist())))
        if every_row:
            answers = result.to_frame()[["row", "output", "base_value", "prediction", "stop_reason"]]
            joined = answers.drop_duplicates().merge(frame, how="left")
            frame = joined[frame.columns].astype({"rank": "Int64", "tier": "Int64"})
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    # Text has one type in every part of a job, even a part in which it is all missing or has no lines.
    texts = (pa.types.is_dictionary, pa.types.is_null, pa.types.is_large_string)
    fields = [(f.name, pa.string() if any(is_text(f.type) for is_text in texts) else f.type) for f in table.schema]
    return table.cast(pa.schema(fields, {KEY: json.dumps({"version": VERSION, **about}), UNLISTED: unlisted}))


def _unlisted(result: Result, with_lines: set[str]) -> str:
    """Records of the other rows, by which `lookup` tells them from unknown ones."""
    ids = map(str, np.ravel(result.row_labels).tolist())
    rows = zip(ids, np.ravel(result.stop_reason).tolist(), reached(result), strict=True)
    return "".join(unlisted_line(id, stop if known else None) for id, stop, known in rows if id not in with_lines)


def check_paths(out: Path | None, archive: Path | None, inputs: Sequence[Path | None]) -> None:
    """Refuse, before the work, what could not be written after it."""
    if archive:
        _check_writable(archive, inputs, "--archive")
    if out:
        _check_writable(out, [*inputs, archive], "--out")
        if out.suffix.lower() not in SUFFIXES:
            raise ValueError(f"--out {out}: the suffix picks the format. Use one of {', '.join(SUFFIXES)}.")


def _check_writable(path: Path, inputs: Iterable[Path | None], option: str) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{option} {path} is a folder or a device. Name a file.")
    if not path.parent.is_dir():
        raise ValueError(f"{option} {path}: there is no folder {path.parent}. Create it, or choose another path.")
    for other in filter(None, inputs):
        if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
            raise ValueError(f"{option} {path} would overwrite the input {other}. Choose another path.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{option} {path} is read-only. Choose another path.")
    try:
        # The name that is written first is longer than the final one, and may be too long.
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", suffix=".partial").close()
    except OSError as error:
        raise ValueError(f"{option} {path} cannot be written ({error.strerror}). Choose another path.") from None


def write_lines(parts: Iterable[pa.Table], out: Path, every_row: bool) -> None:
    """One file from the `lines_of` any number of results, with one of them in memory at a time."""
    unlisted, suffix = Unlisted(), out.suffix.lower()
    tables = _regrouped(parts, unlisted)
    # The file is Arrow's own kind, for the reason that `open_parquet` gives.
    with naming(out), replacing(out) as temporary, pa.output_stream(temporary, None, buffer_size=2**16) as file:
        first = next(tables)
        schema, tables = first.schema, chain([first], tables)
        if suffix == ".parquet":
            # Nearly every one of these numbers is different, so a dictionary of them only costs time.
            repeating = [name for name in schema.names if name not in ("value", "low", "high", "feature_value")]
            with pq.ParquetWriter(file, schema, use_dictionary=repeating, write_statistics=["row"]) as writer:
                for table in tables:
                    writer.write_table(table)
                writer.add_key_value_metadata(unlisted.metadata())
        elif suffix == ".csv":
            with pyarrow.csv.CSVWriter(file, schema) as writer:
                for table in tables:
                    writer.write_table(_without_formulas(table))
        else:
            _write_json(tables, file, as_list=suffix == ".json")
    if unlisted.count and not every_row and suffix != ".parquet":
        way_out = " Pass --every-row to give each a line with its prediction and stop_reason."
        some = f"{unlisted.count:,} rows have" if unlisted.count > 1 else "1 row has"
        warnings.warn(f"{some} no reasons, and so no line in {out}.{way_out}", stacklevel=1)


def _write_json(tables: Iterable[pa.Table], file: BinaryIO, as_list: bool) -> None:
    """Column by column, which is several times as fast as an object at a time."""
    between, skipped = ",\n" if as_list else "\n", 1 + as_list
    file.write(b"[\n" * as_list)
    for table in filter(len, tables):
        pieces: list[Any] = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            pieces += [f"{', ' if pieces else between + '{'}{json.dumps(name)}: ", _as_json(column.chunk(0))]
        lines = pc.binary_join_element_wise(*pieces, "}", "")
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()[skipped:])
        skipped = 0
    file.write(b"\n]\n" if as_list else b"\n")


def _as_json(cells: pa.Array) -> pa.Array:
    """Each cell's text. JSON has no NaN or infinity, so they are null."""
    coded = cells.dictionary_encode()
    if pa.types.is_floating(cells.type):
        numbers = coded.dictionary.cast(pa.float64())
        texts = pc.if_else(pc.is_finite(numbers), numbers, None).cast(pa.string())
        # Arrow writes 2.0 as 2, which a reader would take for an integer.
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        texts = pc.binary_join_element_wise(texts, pc.if_else(is_whole, ".0", ""), "")
    else:
        texts = pa.array(map(json.JSONEncoder(ensure_ascii=False).encode, coded.dictionary.to_pylist()), pa.string())
    return texts.take(coded.indices).fill_null("null")


def _regrouped(parts: Iterable[pa.Table], unlisted: Unlisted) -> Iterator[pa.Table]:
    """Tables of equal length, so that a file does not depend on its parts. Rows with no line go to `unlisted`."""
    held: Any = None
    for part in parts:
        metadata = part.schema.metadata
        unlisted.add(metadata.pop(UNLISTED))
        table = part.replace_schema_metadata(metadata)
        held = table if held is None else pa.concat_tables([held, table.cast(held.schema)])
        while len(held) > GROUP_LINES:
            yield held[:GROUP_LINES].combine_chunks()
            held = held[GROUP_LINES:]
    yield held.combine_chunks()


def _without_formulas(table: pa.Table) -> pa.Table:
    """Put an apostrophe before text that a spreadsheet would run as a formula. A signed number is no formula."""
    for at, column in enumerate(table.columns):
        if pa.types.is_string(column.type):
            texts = column.unique()
            is_number = pc.match_substring_regex(texts, r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
            formulas = texts.filter(
                pc.and_not(pc.match_substring_regex(texts, r"^([\t\r\n]|\s*[-=+@＝＋－＠])"), is_number)
            )
            if len(formulas):
                active = pc.is_in(column, formulas)
                guarded = pc.if_else(active, pc.binary_join_element_wise("'", column, ""), column)
                table = table.set_column(at, table.field(at), guarded)
    return table
