"""Table files as chunks of cells, before anything is known of what the cells mean. There is a class for each format."""

import codecs
import csv
import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shapband.api.lookup import open_parquet

CHUNK_CELLS = 400_000
LEAST_CHUNK_ROWS = 1000
HEAD_LINES = 100
"""How many lines are searched for the header."""
TOTALS = {"Total", "TOTAL", "total", "Totals", "Grand Total", "Grand total", "Sum"}

Record = tuple[int, list[str]]
"""A row that is not blank: its line in the file, and its cells."""


@dataclass(frozen=True)
class ReadOptions:
    """What the user said of the files, under the names of the command's options."""

    encoding: str = "utf-8-sig"
    header: int | None = None
    sheet: str | None = None
    decimal: str | None = None
    id: str | None = None
    columns: Sequence[str] = ()
    not_inputs: dict[str, Sequence[str]] = field(default_factory=dict)
    """By the option that names them, such as `--drop`."""
    types: dict[str, str] = field(default_factory=dict)
    missing: Sequence[str] = ()

    @classmethod
    def of(cls, given: Any, **more: Any) -> "ReadOptions":
        """From the options that every command with a table has."""
        try:
            encoding = codecs.lookup(given.encoding).name
        except LookupError:
            raise ValueError(f"--encoding {given.encoding} is unknown. Try utf-8, cp1252 or utf-16.") from None
        return cls("utf-8-sig" if encoding == "utf-8" else encoding, given.header, given.sheet, id=given.id, **more)


class Chunk(NamedTuple):
    columns: dict[int, pa.Array]
    """By their position in the file."""
    lines: np.ndarray
    """Where each row is in the file, counting from 1."""


class WatchedFile:
    """A file may be read several times, and over hours. What is read must all come from one version of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def check_unchanged(self) -> None:
        if self._stamp() != self.stamp:
            raise ValueError(
                f"{self.path} changed while it was in use, so nothing was written. Run the command again. With the "
                "file as it was, a job carries on from its finished parts."
            )


class TableFile(WatchedFile):
    """A format supplies `_open` and `_chunks`."""

    unit = "line"
    separator: str | None = None
    """None where the format has numbers of its own, which say nothing of how those in text are spelled."""

    def __init__(self, path: Path, options: ReadOptions, wanted: list[str]) -> None:
        """`wanted` are names that the header is likely to hold."""
        super().__init__(path)
        self.options = options
        self.header = self._open(wanted)
        # Blank names become what pandas calls them, which is how a model fitted on them knows them.
        self.names = [name if name.strip() else f"Unnamed: {at}" for at, name in enumerate(self.header)]
        self.chunk_rows = max(LEAST_CHUNK_ROWS, CHUNK_CELLS // len(self.names))

    def _open(self, wanted: list[str]) -> list[str]:
        """Find the file's layout, and return its header."""
        raise NotImplementedError

    def _chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        raise NotImplementedError

    def chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        """The columns at these positions, from the top."""
        try:
            for chunk in self._chunks(positions):
                self.check_unchanged()
                yield chunk
        except Exception:
            self.check_unchanged()  # If it changed, that is the cause.
            raise
        self.check_unchanged()

    def where(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        """Arrow undoes any compression."""
        encoding = self.options.encoding
        with decoding(self.path, encoding), io.TextIOWrapper(pa.input_stream(self.path), encoding, newline="") as file:
            yield file

    def _find_header(self, records: Iterable[Record], wanted: list[str]) -> Record:
        stated = self.options.header
        head = dict(islice(records, HEAD_LINES + max(0, stated or 0)))
        if not head:
            raise ValueError(f"{self.path} is empty.")
        if stated == 0:
            width = len(head[min(head)])
            return 0, wanted if len(wanted) == width else [f"x{at}" for at in range(width)]
        if stated is not None:
            if stated not in head:
                raise ValueError(f"--header {stated}: that line of {self.path} holds nothing.")
            return stated, head[stated]
        for line, cells in head.items():
            if 2 * _shared_names(cells, wanted) > len(wanted):
                return line, cells
        # Titles and notes fill few cells. A header may leave one blank, above an index.
        filled = {line: [cell.strip() for cell in cells if cell.strip()] for line, cells in head.items()}
        most = max(map(len, filled.values()))
        for line, names in filled.items():
            if 2 * len(names) > most or (len(names) == most - 1 and not head[line][0]):
                break
        is_numbered = sum(name == str(at) for at, name in enumerate(names)) >= max(2, len(names) - 2)
        numbers = [name for name in names if re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", name, re.IGNORECASE)]
        if numbers and not is_numbered:
            raise ValueError(
                f"{self.path}, line {line} should name the columns but holds the number {numbers[0]}. "
                f"Pass --header {line} if it does name them, or --header 0 if the file has no header."
            )
        return line, head[line]

    def _data_rows(self, records: Iterable[Record]) -> Iterator[Record]:
        """Each as wide as the header, and without a last row of totals."""
        width = len(self.header)
        n_named = max((at + 1 for at, name in enumerate(self.header) if name.strip()), default=width)
        n_totals, last = 0, None
        for line, cells in records:
            if len(cells) != width:
                if len(cells) < n_named or "".join(cells[width:]).strip():
                    raise ValueError(
                        f"{self.where(line)} has {len(cells)} cell{'s' * (len(cells) > 1)} where the header has "
                        f"{n_named}. Complete or remove the line, or put quotes around any cell that holds "
                        f"{self.separator!r}."
                    )
                cells = (cells + [""] * width)[:width]
            if last:
                yield last
            n_totals += cells[0] in TOTALS
            last = line, cells
        if last and n_totals == 1 and last[1][0] in TOTALS:
            warnings.warn(f"{self.where(last[0])} is a row of totals and is left out.", stacklevel=1)
        elif last:
            yield last

    def _as_chunks(self, records: Iterator[Record], positions: Sequence[int]) -> Iterator[Chunk]:
        while some := list(islice(records, self.chunk_rows)):
            lines, rows = zip(*some, strict=True)
            cells = pa.array(rows, pa.list_(pa.string())).flatten()
            yield Chunk({at: cells[at :: len(self.names)] for at in positions}, np.array(lines))


@contextmanager
def decoding(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16, or save it as UTF-8."
        ) from None


def fold(name: str) -> str:
    """What is left of a name without its case, spacing and enclosing quotes."""
    name = unicodedata.normalize("NFKC", name).casefold().strip().strip("'\"")
    return re.sub(r"[\s_]|(?<=[^\W\d])-(?=[^\W\d])", "", name)


def _shared_names(cells: list[str], wanted: list[str]) -> int:
    return len(set(map(fold, cells)) & set(map(fold, wanted))) if wanted else 0


class Delimited(TableFile):
    """CSV and its kin. Arrow parses it, and `csv`, which knows line numbers, takes over where it is irregular."""

    separator: str

    def _open(self, wanted: list[str]) -> list[str]:
        with self._text() as file:
            head = list(islice(file, HEAD_LINES))
        csv.field_size_limit(2**30)  # Too low for a column of documents, and it can only be set for the process.

        def agreement(separator: str) -> tuple[int, int]:
            widths = Counter(len(cells) for cells in csv.reader(head, delimiter=separator, skipinitialspace=True))
            # In a file of one column, a few texts may hold any separator.
            usual = [(count, width) for width, count in widths.items() if width > 1 and 2 * count >= widths[1]]
            return max(usual, default=(0, 0))

        self.separator = max(",\t;|", key=agreement)
        # Spaces after separators are otherwise kept, since the model may have been fitted on them.
        self.is_padded = any(f'{self.separator} "' in line for line in head)
        line, header = self._find_header(self._records(0), wanted)
        self.header_end = line + sum(len(re.findall(r"\r\n?|\n", name)) for name in header)
        return header

    def _records(self, skip: int) -> Iterator[Record]:
        with self._text() as file:
            lines, line = islice(file, skip, None), skip + 1
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_padded, strict=True)
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = skip + reader.line_num + 1
            except csv.Error as error:
                raise ValueError(f"{self.where(line)}: a quote is out of place or never closed ({error}).") from None

    def _chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        done = self.header_end
        with self._text() as file:
            lines = islice(file, done, None)
            while len(block := list(islice(lines, self.chunk_rows))) > self.chunk_rows // 10:
                if not (columns := self._parse_regular(block, positions)):
                    break
                yield Chunk(columns, done + 1 + np.arange(len(block)))
                done += len(block)
        yield from self._as_chunks(self._data_rows(self._records(done)), positions)

    def _parse_regular(self, lines: list[str], positions: Sequence[int]) -> dict[int, pa.Array] | None:
        """The columns, if every line is one whole row of data."""
        names, blank = [str(at) for at in range(len(self.names))], self.separator + ' \t\r\n\xa0"'
        if self.is_padded or lines[-1].count('"') % 2 or not all(line.strip(blank) for line in lines):
            return None
        # Arrow reads ahead in a thread. If that held Python's bytes as the interpreter exits, the process would abort.
        copy = pa.BufferOutputStream()
        copy.write("".join(lines).encode())
        types = {names[at]: pa.string() for at in (0, *positions)}
        try:
            table = pyarrow.csv.read_csv(
                copy.getvalue(),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**30),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        is_regular = len(table) == len(lines) and TOTALS.isdisjoint(table["0"].to_pylist())
        return {at: table[names[at]].combine_chunks() for at in positions} if is_regular else None


class Parquet(TableFile):
    """The one format whose columns have types of their own."""

    unit = "row"

    def _open(self, wanted: list[str]) -> list[str]:
        with open_parquet(self.path) as file:
            self.stored = file.schema_arrow.names
        # pandas stores an index that has no name as a column.
        return [re.sub(r"^__index_level_(\d+)__$", r"Unnamed: \1", name) for name in self.stored]

    def _chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        line, names = 1, [self.stored[at] for at in positions]
        with open_parquet(self.path) as file:
            for batch in file.iter_batches(self.chunk_rows, columns=names, use_threads=False):
                yield Chunk({at: batch[self.stored[at]] for at in positions}, line + np.arange(len(batch)))
                line += len(batch)


class Json(TableFile):
    """JSON Lines, or one list of objects. Arrow's reader refuses a key that is a number here and text there."""

    def _open(self, wanted: list[str]) -> list[str]:
        names = list(dict.fromkeys(name for _, item in self._objects() for name in item))
        if not names:
            raise ValueError(f"{self.path} is empty.")
        return names

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        # Numbers keep their spelling, so that they are typed by the same rules as in every other text file.
        number = (lambda text: text.replace(".", ",")) if self.options.decimal == "," else str
        decode = json.JSONDecoder(parse_float=number, parse_int=str, parse_constant=str).decode
        with self._text() as file:
            for line, text in enumerate(file, 1):
                if not text.strip():
                    continue
                try:
                    items = decode(text + file.read()) if text.lstrip().startswith("[") else [decode(text)]
                except json.JSONDecodeError as error:
                    where = self.where(line + error.doc.rstrip()[: error.pos].count("\n"))
                    raise ValueError(f"{where} is not JSON ({error.msg}). Give one object a line.") from None
                if not all(isinstance(item, dict) for item in items):
                    raise ValueError(f'{self.where(line)}: a row must be an object, such as {{"age": 41}}.')
                yield from enumerate(items, line)

    def _chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        def cells(item: dict[str, Any]) -> list[str]:
            return [x if type(x) is str else "" if x is None else json.dumps(x) for x in map(item.get, self.header)]

        return self._as_chunks(((line, cells(item)) for line, item in self._objects()), positions)


class Formula(str):
    """The text of a formula that has no stored result."""


class Workbook(TableFile):
    """Excel. openpyxl's quick mode does not show merged cells, so they are found in the sheet's XML."""

    unit = "row"

    def _open(self, wanted: list[str]) -> list[str]:
        import openpyxl

        with self.path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions that are not read.
            try:
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            except Exception as error:
                raise ValueError(f"{self.path} is not a readable Excel workbook ({error}).") from None
            heads = {sheet.title: list(islice(self._records(sheet, {}), HEAD_LINES)) for sheet in book.worksheets}
            self.sheet = self._choose_sheet(heads, wanted)
            with book[self.sheet]._get_source() as source:
                xml = source.read()
            has_formulas = re.search(rb"<(\w+:)?f[ >/]", xml)
            formulas = self._uncomputed_formulas(file, book[self.sheet]) if has_formulas else {}
            rows = dict(self._records(book[self.sheet], formulas))
        width = max(map(len, rows.values()), default=0)
        rows = {line: cells + [""] * (width - len(cells)) for line, cells in rows.items()}
        top, header = self._find_header(rows.items(), wanted)
        self.rows = {line: cells for line, cells in rows.items() if line > top}
        # A cell merged down a column stands for each of its rows, but is stored in the first alone.
        for span in re.findall(rb'mergeCell ref="([A-Z0-9:]+)"', xml):
            column, first, _, last = openpyxl.utils.range_boundaries(span.decode())
            for line in range(first + 1, last + 1):
                if first in self.rows and line in self.rows and column <= width:
                    self.rows[line][column - 1] = self.rows[first][column - 1]
        return header

    def _choose_sheet(self, heads: dict[str, list[Record]], wanted: list[str]) -> str:
        if self.options.sheet in heads:
            return self.options.sheet
        titles = [title for title, head in heads.items() if head] or list(heads)
        if self.options.sheet is None and len(titles) > 1:
            # Notes beside the data have none of the model's names, or only a single column.
            fits = {
                title: max(_shared_names(row, wanted) if wanted else sum(map(bool, row)) > 1 for _, row in head)
                for title, head in heads.items()
                if head
            }
            titles = [title for title in fits if fits[title] == max(fits.values())] or titles
        if len(titles) > 1:
            raise ValueError(f"{self.path} has the sheets {', '.join(map(repr, titles))}. Choose one with --sheet.")
        return titles[0]

    def _records(self, sheet: Any, formulas: dict[tuple[int, int], str]) -> Iterator[Record]:
        def text(cell: Any) -> str:
            if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
                return str(cell.value).zfill(len(cell.number_format))
            if type(cell.value) is float:
                return repr(cell.value).removesuffix(".0").replace(".", self.options.decimal or ".")
            return "" if cell.value is None else str(cell.value)

        sheet.reset_dimensions()  # Some programs store a wrong size.
        for line, row in enumerate(sheet.iter_rows(), 1):
            cells = [formulas.get((line, column)) or text(cell) for column, cell in enumerate(row, 1)]
            if any(map(str.strip, cells)):
                yield line, cells

    def _uncomputed_formulas(self, file: BinaryIO, results: Any) -> dict[tuple[int, int], str]:
        """By row and column: the formulas that a program wrote and no spreadsheet has worked out since."""
        import openpyxl

        # XlsxWriter, which pandas prefers, stores 0 for every formula, and asks that all be computed on opening.
        with ZipFile(file) as archive:
            settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        no_results = (None, 0) if re.search(rb'fullCalcOnLoad="(1|true)"', settings) else (None,)
        formulas = openpyxl.load_workbook(file, read_only=True)[self.sheet]  # It gives formulas or results, never both.
        formulas.reset_dimensions()
        return {
            (cell.row, cell.column): Formula(getattr(cell.value, "text", cell.value))
            for cell, result in zip(chain.from_iterable(formulas), chain.from_iterable(results), strict=True)
            # A result that is empty text has no value either, but has the type of text.
            if cell.data_type == "f" and result.data_type == "n" and result.value in no_results
        }

    def _chunks(self, positions: Sequence[int]) -> Iterator[Chunk]:
        from openpyxl.utils import get_column_letter

        records = list(self._data_rows(self.rows.items()))
        for line, cells in records:
            for at in positions:
                if isinstance(cells[at], Formula):
                    raise ValueError(
                        f"{self.path}, cell {get_column_letter(at + 1)}{line} of sheet {self.sheet!r} (column "
                        f"{self.names[at]!r}) is the formula {cells[at][:80]!r}, with no stored result. Recalculate "
                        "the workbook in Excel or LibreOffice and save it, or write values in place of formulas."
                    )
        return self._as_chunks(iter(records), positions)


def open_table(path: Path, options: ReadOptions, wanted: list[str]) -> TableFile:
    suffix = Path(path.stem).suffix if path.suffix in (".gz", ".bz2", ".zst") else path.suffix
    for format, suffixes in _SUFFIXES.items():
        if suffix.lower() in suffixes:
            return format(path, options, wanted)
    raise ValueError(f"{path} is not a kind of table that can be read. Use .csv, .tsv, .xlsx, .parquet or .jsonl.")


_SUFFIXES = {
    Delimited: (".csv", ".tsv", ".tab", ".txt"),
    Parquet: (".parquet", ".pq"),
    Workbook: (".xlsx", ".xlsm"),
    Json: (".jsonl", ".ndjson", ".json"),
}
