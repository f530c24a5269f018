"""Table files as frames with the columns, order and types that the model expects."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapband.adapters import Input, Inputs
from shapband.cli.columns import Column, as_text, settle
from shapband.cli.tables import Chunk, ReadOptions, TableFile, fold, open_table
from shapband.support.checks import listed

KINDS = ("number", "text", "category", "boolean", "date")


class Source:
    """One file. It is read twice: a scan finds every fault before the work starts, and fixes the types."""

    def __init__(self, table: TableFile, positions: dict[str, int], id_position: int | None, stop: int | None) -> None:
        """`positions` are those of the model's inputs in the file. `stop` is how many rows can be wanted."""
        self.table, self.positions, self.id_position, self.stop = table, positions, id_position, stop

    def scan(self, inputs: dict[str, Input]) -> None:
        self.columns = {name: Column(name, self.table, wanted) for name, wanted in inputs.items()}
        self.n_rows = 0
        for chunk in self._chunks():
            for name, at in self.positions.items():
                try:
                    self.columns[name].scan(chunk.columns[at], chunk.lines)
                except pa.ArrowNotImplementedError:
                    kind = chunk.columns[at].type
                    raise TypeError(f"Column {name!r} of {self.table.path} holds {kind}, not single values.") from None
            self.n_rows += len(self._ids(chunk, 0))
            if self.stop is not None and self.n_rows >= self.stop:
                break
        if not self.n_rows:
            raise ValueError(f"{self.table.path} has a header but no rows.")

    def _chunks(self) -> Iterator[Chunk]:
        return self.table.chunks([at for at in {*self.positions.values(), self.id_position} if at is not None])

    def _ids(self, chunk: Chunk, start: int) -> pd.Index:
        if self.id_position is None:
            return pd.RangeIndex(start, start + len(chunk.lines))
        cells = chunk.columns[self.id_position]
        text = pc.utf8_trim_whitespace(as_text(cells)).fill_null("")
        if (blank := pc.index(text, "").as_py()) >= 0:
            where = self.table.where(chunk.lines[blank])
            raise ValueError(f"{where} has no id. Give it one, or leave out --id to number the rows.")
        return pd.Index((cells if pa.types.is_integer(cells.type) else text).to_pandas())

    def frames(self, rows: range) -> Iterator[pd.DataFrame]:
        """The chosen rows in order, indexed by their ids or else by their positions."""
        stop = 0
        for chunk in self._chunks():
            start, stop = stop, stop + len(chunk.lines)
            if here := rows[len(range(rows.start, start, rows.step)) : len(range(rows.start, stop, rows.step))]:
                frame = pd.DataFrame({name: self._series(name, chunk) for name in self.columns})
                yield frame.set_axis(self._ids(chunk, start)).iloc[here.start - start : here.stop - start : here.step]
            if stop > rows[-1]:
                break

    def _series(self, name: str, chunk: Chunk) -> pd.Series:
        cells = chunk.columns[self.positions[name]] if name in self.positions else pa.nulls(len(chunk.lines))
        values = self.columns[name].convert(cells)
        # Without a stated dtype pandas would turn None into NaN, which an encoder tells apart.
        return pd.Series(values, dtype=values.dtype, copy=False)

    def frame(self, rows: range | None = None) -> pd.DataFrame:
        return pd.concat(self.frames(range(self.n_rows) if rows is None else rows))

    def other_columns(self, names: list[str], wanted: Input, rows: range, option: str) -> pd.DataFrame:
        """Columns of the same file that need not be the model's inputs, such as the target."""
        return self._scanned(names, wanted, option).frame(rows)

    def add_column(self, name: str, wanted: Input, key: str) -> None:
        """From now on, frames end in this other column, under `key`: the option that names it."""
        other = self._scanned([name], wanted, key)
        self.positions[key], self.columns[key] = other.positions[name], other.columns[name]

    def _scanned(self, names: list[str], wanted: Input, option: str) -> "Source":
        positions = dict(zip(names, find(names, self.table.names, option, self.table.path), strict=True))
        source = Source(self.table, positions, self.id_position, self.stop)
        source.scan(dict.fromkeys(names, wanted))
        settle([list(source.columns.values())])
        return source


def read_files(model: Inputs, paths: list[Path], options: ReadOptions, stop: int | None = None) -> list[Source]:
    """The data, then the background if it has a file of its own. `stop` is how many rows of the data can be wanted."""
    tables = [open_table(path, options, model.names or list(options.columns)) for path in paths]
    id_position = find([options.id], tables[0].names, "--id", paths[0])[0] if options.id else None
    names, headers = _choose_columns(model, tables[0], id_position)
    inputs = dict(zip(names, model.each or [Input()] * len(names), strict=True))
    for name, kind in options.types.items():
        if kind not in KINDS and "%" not in kind:
            raise ValueError(f"--type: {kind!r} is unknown. Use {', '.join(KINDS)} or a date's form, like %d/%m/%Y.")
        (at,) = find([name], names, "--type", "the model's inputs")
        inputs[names[at]] = Input(kind) if kind in KINDS else Input("date", date_format=kind)

    found = [_positions(inputs, headers, table) for table in tables]
    # A column that the model lists but never uses may be absent. It is then blank in both files.
    found = [{name: own[name] for name in own if all(name in other for other in found)} for own in found]
    sources = [Source(tables[0], found[0], id_position, stop if len(paths) > 1 else None)]
    if len(paths) > 1:
        sources.append(Source(tables[1], found[1], None, None))
    for source in sources:
        source.scan(inputs)
    if model.spare_labels:
        inputs = _assign_spare_labels(model, inputs, sources)
        for source in sources:
            source.scan(inputs)
    settle([list(source.columns.values()) for source in sources])
    return sources


def find(wanted: Sequence[str], names: Sequence[str], option: str, where: object) -> list[int]:
    """The positions of the names that an option gives, which must all be there."""
    found = _locate(wanted, names, where)
    if absent := [name for name in wanted if name not in found]:
        raise ValueError(f"{option}: there is no {listed(absent)} in {where}. The columns are {listed(names, 40)}.")
    return [found[name] for name in wanted]


def _locate(wanted: Sequence[str], names: Sequence[str], where: object) -> dict[str, int]:
    """The position of each wanted name that is found. An exact match goes before a looser one."""
    found: dict[str, int] = {}
    for key in (lambda name: name, str.strip, fold):
        free, taken = defaultdict(list), set(found.values())
        for at, name in enumerate(names):
            if at not in taken:
                free[key(name)].append(at)
        left = [name for name in dict.fromkeys(wanted) if name not in found]
        rivals = Counter(map(key, left))
        for name in left:
            positions = free[key(name)]
            if len(positions) > 1:
                both = " and ".join(f"{names[at]!r} (column {at + 1})" for at in positions)
                raise ValueError(f"In {where}, {name!r} could be any of {both}. Rename or remove all but one.")
            if positions and rivals[key(name)] == 1:
                found[name] = positions[0]
    return found


def _choose_columns(model: Inputs, table: TableFile, id_position: int | None) -> tuple[list[str], list[str]]:
    """The inputs' names for the model, and in the files."""
    columns = table.options.columns
    dropped = {id_position}
    for option, names in table.options.not_inputs.items():
        dropped.update(find(names, table.names, option, table.path))
    if columns:
        headers = [table.names[at] for at in find(columns, table.names, "--columns", table.path)]
    elif model.names:
        return model.names, model.names
    else:
        headers = [x for at, x in enumerate(table.names) if at not in dropped and not re.fullmatch(r"Unnamed: \d+", x)]
    if not headers or (model.each and len(headers) != len(model.each)):
        raise ValueError(
            f"The model takes {len(model.each) if model.each else 'some'} columns"
            f"{'' if model.names else ' but does not name them'}, and {table.path} gives it {len(headers)}: "
            f"{listed(headers, 40)}. Leave out the target and other extras with --drop, name an id with --id, "
            "or list the model's inputs in order with --columns."
        )
    _locate(headers, table.names, table.path)  # To refuse a name that the file has twice.
    if len(set(headers)) < len(headers):
        raise ValueError(f"--columns names a column twice: {listed(headers, 40)}.")
    if model.names:
        # The list renames by position, so the model's own names in another order would swap its inputs.
        for name, at in _locate(model.names, headers, "--columns").items():
            if name != model.names[at]:
                raise ValueError(
                    f"--columns puts {headers[at]!r} where the model takes {model.names[at]!r}. List them in the "
                    f"model's order, {listed(model.names, 40)}, or leave out --columns to find them by name."
                )
        return model.names, headers
    if columns:
        return list(columns), headers
    # The model's inputs are known by position alone, so a name is only shown, and is better without stray spaces.
    trimmed = [header.strip() for header in headers]
    return trimmed if model.each and len(set(trimmed)) == len(headers) else headers, headers


def _positions(inputs: dict[str, Input], headers: list[str], table: TableFile) -> dict[str, int]:
    found = _locate(headers, table.names, table.path)
    pairs = list(zip(inputs, headers, strict=True))
    if absent := [header for name, header in pairs if header not in found and inputs[name].kind != "unused"]:
        others = [name for at, name in enumerate(table.names) if at not in found.values()]
        raise ValueError(
            f"{table.path} lacks the model's column{'s' * (len(absent) > 1)} {listed(absent)}."
            + (f" It has {listed(others)}: rename them, or list the inputs in order with --columns." if others else "")
        )
    return {name: found[header] for name, header in pairs if header in found}


def _assign_spare_labels(model: Inputs, inputs: dict[str, Input], sources: list[Source]) -> dict[str, Input]:
    """Give LightGBM's lists of labels to the columns that are declared categorical or hold text."""
    with_words = {name for source in sources for name, column in source.columns.items() if "word" in column.first}
    names = [name for name, wanted in inputs.items() if wanted.kind == "category" or name in with_words]
    if len(names) != len(model.spare_labels):
        raise ValueError(
            f"The model was fitted on {len(model.spare_labels)} categorical columns but does not say which, and "
            f"{len(names)} were found: {listed(names, 40)}. Name the others, as in --type COLUMN=category."
        )
    assigned = dict.fromkeys(inputs, Input("number"))
    for name, labels in zip(names, model.spare_labels, strict=True):
        assigned[name] = Input("category", labels, takes_missing=True)
    return assigned
