"""Which columns of a table move together, which never move, and each player's value as one number."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from shapband.adapters.tables import Table
from shapband.adapters.tables.base import Mixer, textual
from shapband.support.arrays import Bits, Floats, Ints, pack, unpack
from shapband.support.checks import listed, repeated
from shapband.support.terminal import written
from shapband.support.threads import in_threads

_MOST_SHOWN = 4
"""The most columns that a group may have for its reason to list their values."""
_CACHED_CELLS, _MANY_CELLS = 2**17, 2**22
_TRUTHS = np.array(["False", "True", ""], object)


@dataclass(frozen=True)
class Players:
    names: list[str]
    of_column: Ints
    """Each column's player, or -1 for a fixed column."""
    column_names: list[str]
    label_is_fixed: bool = False
    """Whether the model reads a pandas frame's index, so that a row's label stays with it like a fixed column."""

    @classmethod
    def of(cls, table: Table, groups: Any, fixed: Any, known_as: list[str] | None = None) -> "Players":
        """`known_as` names the columns of a table that has no names of its own."""
        labels = (
            table.columns
            or known_as
            or ["x" + "_".join(at) for at in product(*(map(str, range(n)) for n in table.row_shape))]
        )
        column_names, find = [str(label) for label in labels], _Finder(labels)
        owner: list[Any] = list(range(len(labels)))  # a column's own position, or its group's name
        if isinstance(groups, Mapping):
            for name, members in groups.items():
                for at in find(members, f"groups[{name!r}]"):
                    if owner[at] not in (at, str(name)):
                        raise ValueError(
                            f"groups {owner[at]!r} and {name!r} both hold column {labels[at]!r}. Keep it in one."
                        )
                    owner[at] = str(name)
        elif groups is not None:
            owner = [f"group {number}" for number in _segments(groups, table.row_shape)]
        for at in [] if fixed is None else find(fixed, "fixed", may_be_empty=True):
            if isinstance(groups, Mapping) and isinstance(owner[at], str):
                raise ValueError(f"Column {labels[at]!r} is both fixed and in group {owner[at]!r}. Choose one.")
            owner[at] = None
        players = list(dict.fromkeys(player for player in owner if player is not None))
        if groups is not None and not isinstance(groups, Mapping):
            players.sort(key=lambda name: int(name.split()[1]))
        if not players:
            raise ValueError("fixed holds every column, which leaves nothing to explain. Free at least one.")
        names = [player if isinstance(player, str) else column_names[player] for player in players]
        if twice := repeated(names):
            raise ValueError(f"More than one player is named {listed(twice)}. Rename the group or the column.")
        number = {player: at for at, player in enumerate(players)}
        return cls(names, np.array([number.get(player, -1) for player in owner]), column_names)

    @cached_property
    def are_columns(self) -> bool:
        return np.array_equal(self.of_column, np.arange(len(self.of_column)))

    @property
    def any_fixed(self) -> bool:
        return self.label_is_fixed or bool((self.of_column < 0).any())

    def mixer(self, rows: Table, background: Table) -> Mixer:
        """`rows.mixer`, which takes coalitions in place of columns."""
        mix = rows.mixer(background)
        labels = rows.native().index if self.label_is_fixed else None

        def mix_players(own: Ints, others: Ints, coalitions: Bits) -> Any:
            mixed = mix(own, others, self.to_columns(coalitions))
            return mixed if labels is None else mixed.set_axis(labels[own])

        return mix_players

    @cached_property
    def _sorted(self) -> tuple[Ints, Ints]:
        """The columns in order of player, and where each player's begin."""
        columns = np.argsort(self.of_column, kind="stable")[(self.of_column < 0).sum() :]
        return columns, np.searchsorted(self.of_column[columns], np.arange(len(self.names)))

    @cached_property
    def members(self) -> list[Ints]:
        return np.split(self._sorted[0], self._sorted[1][1:])

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.of_column[self.of_column >= 0])

    @property
    def first_columns(self) -> Ints:
        return self._sorted[0][self._sorted[1]]

    def sum(self, by_column: np.ndarray) -> np.ndarray:
        """(rows, columns) to (rows, players)."""
        return np.add.reduceat(by_column[:, self._sorted[0]], self._sorted[1], axis=1, dtype=by_column.dtype)

    def to_columns(self, coalitions: Bits) -> Bits:
        """The columns that keep the row's value."""
        if self.are_columns:
            return coalitions
        present = np.ones((len(coalitions), len(self.names) + 1), bool)
        present[:, :-1] = unpack(coalitions, len(self.names))
        return pack(present.take(self.of_column, axis=1))

    def from_columns(self, columns: Bits) -> Bits:
        """The players that hold any of these columns."""
        if self.are_columns:
            return columns
        parts = np.array_split(columns, 1 + len(columns) * len(self.of_column) // 2**24)
        return np.concatenate([pack(self.sum(unpack(part, len(self.of_column)))) for part in parts])

    def shown(self, table: Table) -> dict[str, Any]:
        """The fields of a result that describe the players: `feature_values`, `feature_texts`, `groups` and `fixed`.

        A missing cell of any type has the text "". A small group's text names its cells, and a large one has none.
        """
        numbers = table.numbers()
        texts = {at: _TRUTHS[np.nan_to_num(numbers[:, at], nan=2).astype(np.intp)] for at in table.booleans()}
        texts |= table.texts()
        single = self.sizes == 1
        values, any_missing = _copy(numbers if self.are_columns else numbers[:, self.first_columns])
        values[:, ~single] = np.nan
        small, words = np.flatnonzero(~single & (self.sizes <= _MOST_SHOWN)), None
        if texts or len(small) or (any_missing and np.isnan(values)[:, single].any()):
            words = np.empty_like(values, object)  # of None
            words[np.isnan(values) & single] = ""
            for column, cells in texts.items():
                if (player := self.of_column[column]) >= 0 and single[player]:
                    words[:, player] = cells
            for player in small:
                named = [self._named_cells(at, texts.get(at), numbers[:, at]) for at in self.members[player]]
                words[:, player] = [", ".join(row) for row in zip(*named, strict=True)]
        # The cells of an image have no names worth listing, and the result's `segments` says what is whose.
        grouped = np.flatnonzero(~single & (len(table.row_shape) == 1))
        groups = {self.names[player]: [self.column_names[at] for at in self.members[player]] for player in grouped}
        fixed = [self.column_names[at] for at in np.flatnonzero(self.of_column < 0)]
        return {"feature_values": values, "feature_texts": words, "groups": groups or None, "fixed": fixed or None}

    def _named_cells(self, column: int, texts: Any, numbers: Floats) -> list[str]:
        """Such as "age = 41", for each row."""
        if texts is None:
            distinct, which = np.unique(numbers, return_inverse=True)
            texts = np.array(["" if np.isnan(number) else written(number) for number in distinct.tolist()], object)[
                which
            ]
        return [f"{self.column_names[column]} = {text or '(missing)'}" for text in texts]


def _copy(numbers: Floats) -> tuple[Floats, bool]:
    """Also says whether any is NaN. It goes by parts that stay in the cache, and on threads for a large table."""
    copy = np.empty_like(numbers)
    source, target = (numbers, copy) if copy.flags.c_contiguous else (numbers.T, copy.T)
    step = 1 + _CACHED_CELLS // source.shape[1]

    def fill(start: int) -> bool:
        target[start : start + step] = source[start : start + step]
        return np.isnan(target[start : start + step].max())

    return copy, any(list(in_threads(fill, range(0, len(source), step), copy.size > _MANY_CELLS)))


class _Finder:
    """Columns by name, or else by position."""

    def __init__(self, labels: list[Any]) -> None:
        self.labels = labels
        self.places = {at: at for at in range(len(labels))} | {label: at for at, label in enumerate(labels)}

    def __call__(self, wanted: Any, argument: str, may_be_empty: bool = False) -> list[int]:
        wanted = [wanted] if np.isscalar(wanted) else list(wanted)
        if not wanted and not may_be_empty:
            raise ValueError(f"{argument} is empty. List its columns, or leave it out.")
        if any(isinstance(label, bool | np.bool_ | list | np.ndarray) for label in wanted):
            raise TypeError(f"{argument} must list column names or positions, not a mask or further lists.")
        if unknown := [label for label in wanted if label not in self.places]:
            raise ValueError(f"{argument} names {listed(unknown)}, but the model's columns are {listed(self.labels)}.")
        return [self.places[label] for label in wanted]


def _segments(groups: Any, row_shape: tuple[int, ...]) -> list[int]:
    wanted = f"Pass a dict of names to columns, integers shaped like one row, {row_shape}, or a list of such arrays."
    try:
        numbers = np.asarray(groups)
        if numbers.shape == row_shape[:-1] != row_shape[1:] and numbers.ndim > 1:  # an image with its channels last
            numbers = numbers[..., None]
        if numbers.dtype.kind in "iu":
            return np.broadcast_to(numbers, row_shape).ravel().tolist()
    except ValueError:
        raise ValueError(f"groups is not shaped like a row. {wanted}") from None
    raise TypeError(f"groups is a {type(groups).__name__} that does not hold integers. {wanted}")


class Levels:
    """One finite number for each player and row, which estimators may use to predict contributions.

    Numbers are standardised, with a missing one below all others. Texts are numbered by falling frequency.
    """

    def __init__(self, background: Table, players: Players) -> None:
        self.players = players
        self.categorical = textual(background)[players.first_columns] & (players.sizes == 1)
        self.ranks = {}
        for column in background.texts():
            codes, counts = np.unique(background.cells.codes[:, column], return_counts=True)
            self.ranks[column] = codes, np.argsort(np.argsort(-counts, kind="stable"))
        numbers = np.clip(background.numbers(), -1e100, 1e100)
        seen = ~np.isnan(numbers)
        count = np.maximum(seen.sum(axis=0), 1)
        self.centre = numbers.sum(axis=0, where=seen) / count
        spread = np.sqrt(np.square(numbers - self.centre).sum(axis=0, where=seen) / count)
        self.spread = np.where(spread > 1e-100, spread, 1.0)
        self.missing = (
            numbers.min(axis=0, where=seen, initial=1e100).clip(max=self.centre) - self.centre
        ) / self.spread - 1

    def __call__(self, table: Table) -> Floats:
        levels = np.clip((table.numbers() - self.centre) / self.spread, -1e6, 1e6)
        np.copyto(levels, self.missing, where=np.isnan(levels))
        for column, (codes, ranks) in self.ranks.items():
            own = table.cells.codes[:, column]
            at = np.minimum(np.searchsorted(codes, own), len(codes) - 1)
            levels[:, column] = np.where(codes[at] == own, ranks[at], len(codes))
        return levels if self.players.are_columns else self.players.sum(levels) / self.players.sizes
