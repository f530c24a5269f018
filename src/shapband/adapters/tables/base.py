"""What a game needs from a container of rows, and the plainest container: an array of any rank and dtype."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from shapband.support.arrays import Bits, Floats, Ints, Masks, pack, scramble, unpack
from shapband.support.checks import is_a

Mixer = Callable[[Ints, Ints, Bits], Any]
"""Rows, background rows and the columns to take from the former, to hybrid rows in the native container."""

_MOST_COMPARED = 2**16
"""Cells at a time."""
_NAN = np.array(np.nan).view(np.uint64)


class Table(ABC):
    """The cells of a row of any shape count as its columns, in C order."""

    columns: list[Any] | None = None
    row_shape: tuple[int, ...]
    has_index = False
    """Whether the model is given the rows' labels too."""

    @property
    def n_columns(self) -> int:
        return prod(self.row_shape)

    @property
    def stored_per_row(self) -> int:
        return self.n_columns

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def native(self) -> Any:
        """The rows, in the container that the model takes."""

    @abstractmethod
    def take(self, rows: slice | Ints) -> "Table": ...

    @abstractmethod
    def array(self) -> np.ndarray:
        """(rows, columns), dense."""

    @abstractmethod
    def unify(self, other: "Table", arguments: tuple[str, str]) -> tuple["Table", "Table"]:
        """This table and one with the same columns, both in this container and in common dtypes."""

    @abstractmethod
    def mixer(self, background: Any) -> Mixer: ...

    @property
    @abstractmethod
    def cells(self) -> "Cells": ...

    def holding(self, numbers: Floats, keep_dtypes: bool) -> "Table":
        """Other rows in this container. Whole-number columns become floats unless `keep_dtypes`."""
        raise TypeError("Only imputation='marginal' keeps a sparse matrix sparse. Use it, or pass a dense array.")

    def filled(self, number: float) -> "Table":
        """One row with this number in every cell. Whole-number columns stay so, if the number is whole."""
        cells = np.full((1, self.n_columns), number)
        if number.is_integer() and ((row := self.holding(cells, keep_dtypes=True)).numbers() == number).all():
            return row
        return self.holding(cells, keep_dtypes=False)

    def select(self, columns: list[Any], argument: str) -> "Table":
        raise TypeError(f"{argument} has no column names. Pass a data frame.")

    def without_decimals(self) -> "Table":
        return self

    def parts(self, size: int) -> Iterator["Table"]:
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def labels(self) -> np.ndarray:
        return np.arange(len(self))

    def differs(self, background: Any, rows: Ints, scenarios: Ints) -> Bits:
        """The columns in which each row is not identical to its background row."""
        own, theirs, step = self.cells.codes, background.cells.codes, 1 + _MOST_COMPARED // self.n_columns
        if len(rows) <= step:
            return pack(own.take(rows, axis=0) != theirs.take(scenarios, axis=0))
        parts = (slice(start, start + step) for start in range(0, len(rows), step))
        return np.concatenate([self.differs(background, rows[part], scenarios[part]) for part in parts])

    def digests(self, strict: bool = True) -> Bits:
        """A hash of each row. Unless strict, None, NaN, NA and NaT are one value: Dask and Spark swap them."""
        codes = self.cells.codes if strict else np.where(self.cells.missing, _NAN, self.cells.codes)
        return hash_cells(codes, np.arange(self.n_columns)).sum(axis=1, dtype=np.uint64)

    def numbers(self) -> Floats:
        """(rows, columns), NaN where a cell is missing or not a number."""
        return self.cells.numbers

    def texts(self) -> dict[int, np.ndarray]:
        """The cells of the columns that do not hold numbers."""
        return self.cells.texts

    def booleans(self) -> list[int]:
        """The columns whose numbers stand for True and False."""
        return self.cells.booleans


class Dense(Table):
    def __init__(self, data: np.ndarray, wrap: Callable[[np.ndarray], Any] = np.asarray) -> None:
        self.data, self.wrap, self.row_shape = data, wrap, data.shape[1:]

    def __len__(self) -> int:
        return len(self.data)

    def native(self) -> Any:
        return self.wrap(self.data.copy())

    def take(self, rows: slice | Ints) -> "Dense":
        return Dense(self.data[rows], self.wrap)

    def array(self) -> np.ndarray:
        return self.data.reshape(len(self), -1)

    @cached_property
    def cells(self) -> "Cells":
        return Cells(self.array())

    @cached_property
    def contiguous(self) -> np.ndarray:
        return np.require(self.array(), requirements=["C", "W"])

    def holding(self, numbers: Floats, keep_dtypes: bool) -> Table:
        dtype = self.data.dtype if keep_dtypes or self.data.dtype.kind == "f" else numbers.dtype
        return Dense(numbers.astype(dtype, copy=False).reshape(-1, *self.row_shape), self.wrap)

    def unify(self, other: Table, arguments: tuple[str, str]) -> tuple[Table, Table]:
        theirs = other.data if isinstance(other, Dense) else other.array()
        if (self.data.dtype.kind in "US") != (theirs.dtype.kind in "US") and object not in (
            self.data.dtype,
            theirs.dtype,
        ):
            raise TypeError(
                f"{arguments[0]} holds {self.data.dtype} and {arguments[1]} holds {theirs.dtype}. Give both one type."
            )
        dtype = np.result_type(self.data, theirs)
        own = self if self.data.dtype == dtype else Dense(self.data.astype(dtype), self.wrap)
        if isinstance(other, Dense) and theirs.dtype == dtype and other.wrap is self.wrap:
            return own, other
        return own, Dense(theirs.astype(dtype, copy=False), self.wrap)

    def mixer(self, background: "Dense") -> Mixer:
        from shapband.adapters.tables.kernels import blend

        own, theirs = self.contiguous, background.contiguous

        def mix(rows: Ints, scenarios: Ints, present: Bits) -> Any:
            if own.dtype.kind in "biuf" and own.itemsize <= 8:
                # A new array for every call: the model may keep or change what it is given.
                mixed, raw = np.empty((len(rows), self.n_columns), own.dtype), f"u{own.itemsize}"
                blend(own.view(raw), theirs.view(raw), rows, scenarios, present, mixed.view(raw))
            else:
                mixed = np.where(unpack(present, self.n_columns), own[rows], theirs[scenarios])
            return self.wrap(mixed.reshape(-1, *self.row_shape))

        return mix


def as_array(data: Any) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
    """An array or tensor as an array, and the function that turns such an array back."""
    if not is_a(data, "torch", "Tensor"):
        return np.asarray(data), np.asarray
    # NumPy has no bfloat16, and single precision holds each of its values.
    lacking = data.dtype if str(data.dtype) == "torch.bfloat16" else None
    return (data.float() if lacking else data).detach().cpu().numpy(), partial(_tensor, data.device, lacking)


def _tensor(device: Any, dtype: Any, array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array).to(device, dtype)


class Cells:
    """A table's content apart from its container. Two cells have one code only if they are identical."""

    def __init__(self, columns: np.ndarray | list[np.ndarray]) -> None:
        """Takes a matrix, or a list of columns."""
        self.texts: dict[int, np.ndarray] = {}
        self.missing: Masks = np.zeros((1, 1), bool)
        """Cells that are missing, where that is not the number NaN."""
        self.booleans: list[int] = []
        self._columns = columns
        self._object_codes: dict[int, Bits] = {}
        if isinstance(columns, np.ndarray) and columns.dtype.kind in "biuf":
            self.numbers = np.asarray(columns, float)
            self.booleans = list(range(columns.shape[1])) if columns.dtype == bool else []
            return
        self._columns = columns = list(columns.T) if isinstance(columns, np.ndarray) else columns
        self.numbers = np.empty((len(columns[0]), len(columns)), order="F")
        self.missing = np.zeros(self.numbers.shape, bool)
        for at, column in enumerate(columns):
            if column.dtype.kind in "biuf":
                self.numbers[:, at] = column
                self.booleans += [at] * (column.dtype == bool)
            else:
                self._read_objects(at, column)

    @cached_property
    def codes(self) -> Bits:
        """(rows, columns). Exact values never ask for those of X."""
        if isinstance(self._columns, np.ndarray):
            return number_codes(self._columns)
        known = self._object_codes
        return np.column_stack([known[at] if at in known else number_codes(c) for at, c in enumerate(self._columns)])

    def _read_objects(self, at: int, column: np.ndarray) -> None:
        import pandas as pd

        column = pd.Series(column).to_numpy(object) if column.dtype.kind in "mM" else column.astype(object)
        missing = self.missing[:, at] = pd.isna(column)
        present = column[~missing]
        codes = self._object_codes[at] = np.empty(len(column), np.uint64)
        self.numbers[:, at] = np.nan
        kind = pd.api.types.infer_dtype(present)
        # None, NaN and NA are told apart, as are 1 and "1": a model may tell them apart.
        codes[missing] = _hashes(map(repr, column[missing]))
        if kind in ("integer", "floating", "mixed-integer-float", "boolean", "empty"):
            numbers = np.array(present.tolist())
            if numbers.dtype != object:
                self.numbers[~missing, at], codes[~missing] = numbers, number_codes(numbers)
                self.booleans += [at] * (kind == "boolean")
                return
        if kind in ("string", "datetime", "date"):
            which, distinct = pd.factorize(present)
            texts = [str(item).removesuffix(" 00:00:00") if kind != "string" else item for item in distinct]
            codes[~missing], shown = _hashes(repr(str(t)) for t in texts)[which], np.array(texts, object)[which]
        else:
            codes[~missing], shown = _hashes(map(repr, present)), np.frompyfunc(str, 1, 1)(present)
        if kind == "decimal":
            self.numbers[~missing, at] = present.astype(float)
        else:
            self.texts[at] = np.full(len(column), "", object)
            self.texts[at][~missing] = shown


def number_codes(numbers: np.ndarray) -> Bits:
    """The bits of each number as a double, so that 1 and 1.0 agree. All NaNs are one value."""
    doubles = np.array(numbers, float, order="C")
    codes = doubles.view(np.uint64)
    if numbers.dtype.kind == "f":
        doubles[np.isnan(doubles)] = np.nan
    elif (rounded := np.abs(doubles) >= 2**53).any():
        codes[rounded] = scramble(numbers[rounded].astype(np.uint64))
    return codes


def hash_cells(codes: Bits, columns: Ints) -> Bits:
    """Summed over a row, these give its digest. A zero adds nothing, so that sparse and dense rows agree."""
    return scramble(scramble(codes) * (2 * scramble(columns.astype(np.uint64) + np.uint64(1)) + np.uint64(1)))


def textual(table: Table) -> Masks:
    return np.isin(np.arange(table.n_columns), list(table.texts()))


def _hashes(texts: Iterable[str]) -> Bits:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), np.uint64)
