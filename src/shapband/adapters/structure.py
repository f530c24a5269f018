"""The forms into which every library's trees, linear models and kernel machines are read, and the numbers they take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shapband.adapters.links import Affine, Link, chain, side_by_side
from shapband.support.arrays import Bits, Floats, Ints, Masks
from shapband.support.checks import is_a

Encoder = Callable[[Any, Ints], Floats]
"""Given native rows and some features, the numbers that the library's splits see: (rows, features), NaN if missing."""

SINGLE, DOUBLE = 2.0**-24, 2.0**-53
"""The unit roundoff of single and double precision."""
_CACHED_CELLS = 2**16


class NotUnderstood(Exception):
    """A model whose structure was expected to be of use, and is not. The text says why."""


class CombinesPlayers(NotUnderstood):
    """One of the model's features is computed from several players' columns."""


@dataclass(frozen=True)
class Trees:
    """One entry for each node, in any order. A row goes left where its number is at most the threshold."""

    left: Ints
    """Negative at a leaf."""
    right: Ints
    feature: Ints
    threshold: Floats
    missing_right: Masks
    cover: Floats
    """How much of the training data reached the node."""
    values: Floats
    """(nodes, outputs of one tree), read at the leaves only."""
    categories: dict[int, Ints] = field(default_factory=dict)
    """For each categorical split, the codes that go right. Every other code goes left."""
    roots: Any = (0,)
    outputs: Any = (0,)
    """For each tree, the first output that it adds to."""

    @classmethod
    def join(cls, each: "list[Trees]", outputs: Any = 0) -> "Trees":
        """Single trees, each with its root first, as one set."""
        sizes = np.array([len(tree.left) for tree in each])
        roots = sizes.cumsum() - sizes

        # Tree by tree, since a tree's fields may share memory, which is then fetched once.
        (left, right, feature), (threshold, cover) = np.empty((3, sizes.sum()), np.int32), np.empty((2, sizes.sum()))
        missing_right, values = np.empty(len(left), bool), np.empty((len(left), each[0].values.shape[1]))
        for root, tree in zip(roots.tolist(), each, strict=True):
            own = slice(root, root + len(tree.left))
            left[own], right[own], feature[own], threshold[own] = tree.left, tree.right, tree.feature, tree.threshold
            missing_right[own], cover[own], values[own] = tree.missing_right, tree.cover, tree.values
        shift = roots.astype(np.int32).repeat(sizes)
        left += shift * (left >= 0)
        right += shift
        return cls(
            left,
            right,
            feature,
            threshold,
            missing_right,
            cover,
            values,
            {root + at: codes for root, tree in zip(roots, each, strict=True) for at, codes in tree.categories.items()},
            roots,
            np.resize(outputs, len(each)),
        )


@dataclass(frozen=True)
class Ensemble:
    """A model whose outputs are `offset` plus a sum of trees."""

    trees: Trees
    offset: Floats
    encode: Encoder
    rounding: float = DOUBLE
    """The relative error of one step of the library's own arithmetic."""
    sources: list[list[int]] | None = None
    """The model's columns that each feature is computed from. None where the features are those columns."""
    credited: list[list[int]] | None = None
    """Of those, the ones that share the feature's value when there is no background. None for all of them."""
    why_combined: str = "it splits on combinations of columns"
    """What to tell the user if a feature's sources belong to several players."""
    combined: "Callable[[], CombinedTrees] | None" = None
    """Reads the model in a form that can then still be evaluated."""

    def features(self) -> Ints:
        """Those that are split on."""
        return np.flatnonzero(np.bincount(self.trees.feature.compress(self.trees.left >= 0)))

    def select(self, outputs: Ints) -> "Ensemble":
        """`outputs` are in rising order."""
        if np.array_equal(outputs, np.arange(len(self.offset))):
            return self
        trees = self.trees
        if trees.values.shape[1] > 1:
            trees = replace(trees, values=trees.values[:, outputs])
        else:
            is_kept = np.isin(trees.outputs, outputs)
            trees = replace(trees, roots=trees.roots[is_kept], outputs=np.searchsorted(outputs, trees.outputs[is_kept]))
        return replace(self, trees=trees, offset=self.offset[outputs])


@dataclass(frozen=True)
class Linear:
    """A model whose outputs are `offset + columns @ slopes`."""

    slopes: Floats
    """(columns, outputs)."""
    offset: Floats
    encode: Encoder
    rounding: float = DOUBLE
    names: list[set[str]] | None = None
    """For a formula, the names that each column is computed from. None where the columns are the model's own."""
    why_combined: ClassVar[str] = "a term of its formula combines columns; make those one of the groups"

    def features(self) -> Ints:
        """The columns that have a slope."""
        return np.flatnonzero(self.slopes.any(axis=1))

    def select(self, outputs: Ints) -> "Linear":
        return replace(self, slopes=self.slopes[:, outputs], offset=self.offset[outputs])


@dataclass(frozen=True)
class KernelMachine:
    """Its outputs are `offset + sum_v coefficients[v] * exp(-sum_j rates[j] * |x_j - vectors[v, j]|^power)`."""

    vectors: Floats
    """(support vectors, columns)."""
    coefficients: Floats
    """(support vectors, outputs)."""
    offset: Floats
    rates: Floats
    power: int
    """2 for the RBF kernel, and 1 for the Laplacian."""
    kernel_time: float
    """Rough nanoseconds that the library takes for one row and one vector."""
    encode: Encoder
    rounding: float = DOUBLE
    why_combined: ClassVar[str] = "its kernel combines columns"

    def features(self) -> Ints:
        return np.flatnonzero(self.rates)

    def select(self, outputs: Ints) -> "KernelMachine":
        return replace(self, coefficients=self.coefficients[:, outputs], offset=self.offset[outputs])


ABOVE, ABOVE_OR_MISSING, EQUAL, CATEGORY = range(4)


class Condition(NamedTuple):
    """A test of one column against `value`. Of kind CATEGORY, it stands for the column's own number."""

    column: int
    kind: int
    value: float


class Combination(NamedTuple):
    """Splits that go by a hash of several conditions."""

    parts: list[Condition]
    keys: Bits
    """The hashes that occurred in training, in order."""
    sides: Masks
    """(splits, keys + 1): whether each goes right. The last is for any other hash."""


@dataclass(frozen=True)
class CombinedTrees:
    """`offset` plus a sum of symmetric trees. Splits are numbered through `conditions`, and then `combinations`."""

    conditions: list[Condition]
    combinations: list[Combination]
    levels: list[list[int]]
    """For each tree, the splits that give the bits of a leaf's number, from the lowest."""
    leaves: list[Floats]
    """For each tree, (leaves, outputs)."""
    offset: Floats
    encode: Encoder
    rounding: float = DOUBLE
    why_combined: ClassVar[str] = "it splits on combinations of columns"

    def features(self) -> Ints:
        parts = (part for combination in self.combinations for part in combination.parts)
        return np.unique([condition.column for condition in (*self.conditions, *parts)])

    def select(self, outputs: Ints) -> "CombinedTrees":
        return replace(self, leaves=[tree[:, outputs] for tree in self.leaves], offset=self.offset[outputs])


Structure = Ensemble | Linear | KernelMachine | CombinedTrees


class Component(NamedTuple):
    """A sum, and the transformers that the rows pass through on their way to it."""

    steps: list[Any]
    model: Structure


@dataclass(frozen=True)
class Composite:
    """A model whose outputs are `link` of its margins, which are the outputs of its parts, side by side."""

    parts: list[Component]
    link: Link

    @classmethod
    def of(cls, model: Structure) -> "Composite":
        return cls([Component([], model)], Affine(np.eye(len(model.offset)), np.zeros(len(model.offset))))

    @classmethod
    def join(cls, members: "list[Composite | None]") -> "Composite | None":
        """The members' outputs side by side. None if any member is."""
        known = [member for member in members if member]
        if len(known) < len(members):
            return None
        link = side_by_side([member.link for member in known], [member.n_margins for member in known])
        return cls([part for member in known for part in member.parts], link)

    @property
    def n_margins(self) -> int:
        return sum(len(part.model.offset) for part in self.parts)

    @property
    def n_outputs(self) -> int:
        return self.link(np.concatenate([part.model.offset for part in self.parts])[None]).shape[1]

    def after(self, steps: list[Any]) -> "Composite":
        return replace(self, parts=[Component([*steps, *part.steps], part.model) for part in self.parts])

    def then(self, link: Link) -> "Composite":
        return replace(self, link=chain(self.link, link))

    def select(self, outputs: Any) -> "Composite":
        return self.then(Affine.of(np.eye(self.n_outputs)[:, outputs]))


def plain(rows: Any) -> Any:
    """A frame of any library as a pandas frame, a sparse matrix by rows, and anything else as an array."""
    if is_sparse(rows):
        from scipy.sparse import csr_array

        return csr_array(rows)
    if is_a(rows, "polars", "DataFrame") or is_a(rows, "pyarrow", "Table"):
        return rows.to_pandas()
    return rows if is_a(rows, "pandas", "DataFrame") else np.asarray(rows)


def is_sparse(rows: Any) -> bool:
    return is_a(rows, "scipy.sparse", "spmatrix", "sparray")


def categorical_columns(rows: Any) -> list[int]:
    """Given `plain` rows."""
    return [at for at, dtype in enumerate(getattr(rows, "dtypes", [])) if is_a(dtype, "pandas", "CategoricalDtype")]


def numbers(
    rows: Any, columns: Ints, precision: Any, absent: float = 0.0, categories: Mapping[int, Sequence[Any]] | None = None
) -> Floats:
    """Some columns rounded to `precision`, in a new array.

    `absent` stands for the cells that a sparse matrix leaves out. A frame's column that is listed in `categories`
    becomes each cell's place in that list, or NaN.
    """
    rows = plain(rows)
    with np.errstate(over="ignore"):
        if is_sparse(rows):
            cells = rows[:, columns].tocoo()
            cells.sum_duplicates()
            out = np.full(cells.shape, absent)
            out[cells.row, cells.col] = cells.data.astype(precision)
            return out
        if isinstance(rows, np.ndarray):
            return _rounded(rows, columns, precision)
        if not categories and _has_one_plain_dtype(rows):
            return _rounded(rows.to_numpy(), columns, precision)
        coded = np.isin(columns, list(categories := categories or {}))
        out = np.empty((len(rows), len(columns)), order="F")
        out[:, ~coded] = rows.take(columns[~coded], axis=1).to_numpy(precision, na_value=np.nan)
    import pandas as pd

    for place in np.flatnonzero(coded):
        column = rows.iloc[:, columns[place]].array
        known = pd.Index(categories[columns[place]]).get_indexer(column.categories)
        # The code of a missing cell is -1, which picks the last entry.
        out[:, place] = np.append(np.where(known < 0, np.nan, known), np.nan)[column.codes]
    return out


def _has_one_plain_dtype(frame: Any) -> bool:
    first, *others = set(frame.dtypes.tolist())
    return not others and isinstance(first, np.dtype) and first.kind in "biuf"


def _rounded(rows: np.ndarray, columns: Ints, precision: Any) -> Floats:
    """A few rows at a time, so that the steps between stay in the cache."""
    is_by_column = rows.strides[0] < rows.strides[1]
    out = np.empty((len(rows), len(columns)), order="F" if is_by_column else "C")
    step = 1 + _CACHED_CELLS // (len(columns) + 1)
    for part in (slice(start, start + step) for start in range(0, len(rows), step)):
        taken = rows[part][:, columns] if is_by_column else rows[part].take(columns, axis=1)
        out[part] = taken.astype(precision, copy=False)
    return out


def set_bits(words: Any) -> Ints:
    """The members of a set that is stored in 32-bit words."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))
