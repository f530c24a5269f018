"""A model as it was read: from native rows to its margins, and the check of those against the model itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shapband.adapters import adapt
from shapband.adapters.links import Affine
from shapband.adapters.pipelines import trace_players, transform
from shapband.adapters.structure import (
    CombinedTrees,
    CombinesPlayers,
    Component,
    Composite,
    Ensemble,
    KernelMachine,
    Linear,
    NotUnderstood,
    is_sparse,
)
from shapband.adapters.tables import Table, align
from shapband.core.estimand import PairTerms
from shapband.core.index import Index
from shapband.support.arrays import Floats, Ints, pack

FEWEST_MIXES, MOST_MIXES = 16, 512
"""How many mixes of a row and a background row each call checks, beside the rows themselves."""
BACKGROUND_CHECKS = 32
"""How many background rows each call checks too, in case the model has changed. A single call adds mixes instead."""
FEWEST_FOR_WITNESSES = 2048
"""Fewer rows are all predicted, which costs less than choosing among them."""


@dataclass(frozen=True)
class ExactProblem:
    model: Any
    """The user's fitted object as given, which may be a pipeline or a search wrapper."""
    predict: Callable[[Any], Floats]
    """Native rows to (rows, chosen outputs): the model's own answer on the asked scale."""
    outputs: Ints
    """Which of the model's outputs those are: a regressor has one per target, a classifier one per class. A binary
    classifier has two, (1 - p, p) or (-margin, margin); so has a native booster with a binary objective."""
    scale: str
    """`prediction` (a probability, a GLM's response) or `margin` (the raw score, else the log-odds)."""
    index: Index
    players: Ints
    """Each input column's player, or -1 for a column that keeps the row's value and gets no credit."""
    background: Table | None
    """In the model's container and column order. None asks for the `tree_path` imputation."""
    weights: Floats | None
    """Of the background's rows, summing to 1."""
    starts: Floats | None = None
    """What `predict` has just given for the background, if that is known."""
    log_odds: bool = False
    """Whether the margin is the log-odds of the model's probabilities, for want of a score of its own."""
    gives_probabilities: bool = False
    has_offset: bool = False
    """Whether the last column is an offset on the margin."""
    pairs: PairTerms | None = None
    batch_size: int = 2**15
    is_single_call: bool = False
    """Whether the rows follow at once. Their mixes then make those of the background needless."""


class EncodedRows(NamedTuple):
    table: Table
    encoded: list[Any]
    """For each part, the numbers of the features that it uses."""

    def take(self, rows: Ints) -> "EncodedRows":
        return EncodedRows(self.table.take(rows), [part[rows] for part in self.encoded])


class ReadPart:
    """One sum: its features, their players, and its exact algorithm."""

    algorithm: Any
    """`LinearValues`, `TreeValues` or `KernelValues`. Each has the background's `starts`, and on encoded rows
    `predict`, `tolerance` (how far rounding may take the library's prediction from ours) and `explain`.
    The last two also prepare the `interactions` of pairs, as a function of encoded rows."""

    def __init__(self, problem: ExactProblem, part: Component, first_margin: int, columns: list[Any] | None) -> None:
        steps, model = part
        self.margins = slice(first_margin, first_margin + len(model.offset))
        self.steps, self.encoder, self.features = steps, model.encode, model.features()
        sources = credited = [[feature] for feature in self.features]
        if isinstance(model, Ensemble) and model.sources is not None:
            sources = credited = [model.sources[feature] for feature in self.features]
            if problem.background is None and model.credited is not None:
                credited = [model.credited[feature] for feature in self.features]
        if isinstance(model, Linear) and model.names is not None:
            named = [model.names[feature] for feature in self.features]
            sources = credited = [[at for at, name in enumerate(columns or []) if name in names] for names in named]
        self.sources = sources
        self.owners, self.shared = _find_owners(problem, steps, credited)
        can_share = problem.background is None and problem.index.name == "shapley"
        if any(not can_share or -1 in players for players in self.shared):
            raise CombinesPlayers(model.why_combined)
        # A feature of several players' columns takes values in a mix that it has in neither row.
        self.can_mix = not self.shared and credited == sources

    def prepare(self, part: Component, index: Index, background: Any, weights: Floats) -> None:
        given = self.features, self.owners, len(index.weights) + len(self.shared)
        if isinstance(part.model, Linear):
            from shapband.exact.linear import LinearValues

            self.algorithm = LinearValues(part.model, *given, background, weights)
        elif isinstance(part.model, KernelMachine):
            from shapband.exact.products import KernelValues

            self.algorithm = KernelValues(part.model, *given, index, background, weights)
        elif isinstance(part.model, CombinedTrees):
            from shapband.exact.combined import CombinedSum

            self.algorithm = CombinedSum(part.model, self.features, self.owners, background)
        else:
            from shapband.exact.trees import TreeValues

            self.algorithm = TreeValues(part.model, *given, index, background, weights)


class Reading:
    """`outputs` picks, from those of the composite's link, the ones that `problem.predict` gives."""

    starts: Floats
    """(background rows, margins)."""

    def __init__(self, problem: ExactProblem, composite: Composite, outputs: Ints) -> None:
        self._link, self._outputs = composite.link, outputs
        self._predict, self._players, self._n_players = problem.predict, problem.players, len(problem.index.weights)
        self._rounding = max(1e-12, *(16 * part.model.rounding for part in composite.parts))
        self._batch_size, self._is_single_call = problem.batch_size, problem.is_single_call
        is_one_forest = [type(part.model) for part in composite.parts] == [Ensemble]
        self._is_plain = is_one_forest and adapt(problem.model).has_plain_trees()
        table = problem.background
        firsts = np.cumsum([0, *(len(part.model.offset) for part in composite.parts)]).tolist()
        columns = table.columns if table else None
        self.parts = [ReadPart(problem, *each, columns) for each in zip(composite.parts, firsts, strict=False)]

        background, n_rows = table and self.encode(table), len(table or ())
        self.weights = np.ones(n_rows) / n_rows if problem.weights is None else np.array(problem.weights)
        for at, part in enumerate(self.parts):
            part.prepare(composite.parts[at], problem.index, background and background.encoded[at], self.weights)
        self._others = None
        if background:
            self._others = background if n_rows <= MOST_MIXES else background.take(_spread(n_rows, MOST_MIXES))
            self.starts = np.hstack([part.algorithm.starts for part in self.parts])
            answers = self._answers(background.table) if problem.starts is None else problem.starts
            self._compare(background.encoded, self.starts, answers, "rows of the background")
            if not self._is_single_call:
                self._check_mixes(self._others, len(self._others.table), 0)

    def encode(self, table: Table) -> EncodedRows:
        native = self._native(table)
        try:
            encoded = [part.encoder(transform(part.steps, native), part.features) for part in self.parts]
        except (IndexError, TypeError, ValueError) as error:
            self._predict(native)  # If the rows are at fault, the model says so best.
            raise NotUnderstood(f"its input could not be turned into numbers ({error})") from error
        return EncodedRows(table, encoded)

    def margins(self, encoded: list[Any]) -> Floats:
        return np.hstack([part.algorithm.predict(rows) for part, rows in zip(self.parts, encoded, strict=True)])

    def check(self, own: EncodedRows, margins: Floats) -> None:
        """Raises NotUnderstood if the model disagrees on the rows, which have these margins, or on some mixes."""
        n_rows, n_others = len(own.table), BACKGROUND_CHECKS if self._others else 0
        n_mixes = max(FEWEST_MIXES, n_rows)
        if self._is_single_call:
            n_mixes, n_others = n_mixes + BACKGROUND_CHECKS, 0
        if n_rows <= MOST_MIXES:  # A few rows share one call of the model with the mixes.
            self._check_mixes(own, n_mixes, n_others, margins)
            return
        if (witnesses := self._witnesses(own, margins)) is None:
            self._compare(own.encoded, margins, self._answers(own.table), "rows")
        else:
            chosen = own.take(witnesses)
            self._compare(chosen.encoded, margins[witnesses], self._answers(chosen.table), "rows that were tried")
        self._check_mixes(own.take(_spread(n_rows, MOST_MIXES)), n_mixes, n_others)

    def _witnesses(self, own: EncodedRows, margins: Floats) -> Ints | None:
        """Rows that would expose a misreading that touches any of these. None if all must be predicted."""
        table, part, link = own.table, self.parts[0], self._link
        if not self._is_plain or len(table) < FEWEST_FOR_WITNESSES or is_sparse(table.take(slice(1)).native()):
            return None
        # A link that flattens, or a margin that no output shows, could hide a wrong leaf.
        if not (isinstance(link, Affine) and np.abs(link.slopes[:, self._outputs]).max(axis=1).min() >= 1):
            return None
        columns = np.array(part.sources, np.intp).ravel()
        if not part.algorithm.has_few_witnesses(len(table)) or table.texts().keys() & set(columns.tolist()):
            return None
        found = part.algorithm.witnesses(own.encoded[0], table.numbers(), columns)
        return np.union1d(found, [margins.argmin(axis=0), margins.argmax(axis=0)])

    def _check_mixes(self, own: EncodedRows, n_mixes: int, n_others: int, margins: Floats | None = None) -> None:
        """Also checks `n_others` whole rows of the background and, given their `margins`, the rows themselves.

        Mixes reach leaves that neither rows nor background do, and show up a step that mixes columns after all.
        """
        others, rng = self._others or own, np.random.default_rng(0)
        n_mixes = min(n_mixes, MOST_MIXES) if all(part.can_mix for part in self.parts) else 0
        n_whole, alone = 0 if margins is None else len(margins), _spread(len(others.table), n_others)
        first = np.concatenate([np.arange(n_whole), np.arange(n_mixes) % len(own.table), np.zeros_like(alone)])
        second = np.concatenate([np.zeros(n_whole, np.intp), rng.integers(len(others.table), size=n_mixes), alone])
        if not len(first):
            return
        # The last entry is for the fixed columns, whose player is -1.
        present = np.ones((len(first), self._n_players + 1), bool)
        shares = rng.uniform(0.2, 0.8, (n_mixes, 1))
        present[n_whole : n_whole + n_mixes, :-1] = rng.random((n_mixes, self._n_players), np.float32) < shares
        present[n_whole + n_mixes :] = False

        mine, theirs = align(own.table, others.table, ("X", "background"))
        answers = self._predict(mine.mixer(theirs)(first, second, pack(present[:, self._players])))
        if margins is not None:
            self._compare(own.encoded, margins, answers[:n_whole], "rows")
        if len(first) > n_whole:
            first, second, present = first[n_whole:], second[n_whole:], present[n_whole:]
            each = zip(self.parts, own.encoded, others.encoded, strict=True)
            mixes = [_mix(present[:, part.owners], rows[first], other[second]) for part, rows, other in each]
            self._compare(mixes, self.margins(mixes), answers[n_whole:], "mixed rows")

    def _answers(self, table: Table) -> Floats:
        return np.concatenate([self._predict(self._native(part)) for part in table.parts(self._batch_size)])

    def _native(self, table: Any) -> Any:
        """A library's own trees leave their input as it is, so a pandas frame or an array needs no copy."""
        is_lent = self._is_plain and (table.has_index or getattr(table, "wrap", None) is np.asarray)
        return table.data if is_lent else table.native()

    def _compare(self, encoded: list[Any], margins: Floats, theirs: Floats, what: str) -> None:
        """The outputs may differ by their own rounding, and by what the link makes of the margins' rounding."""
        outputs = self._link(margins)
        ours, slack = outputs[:, self._outputs], self._rounding * np.abs(outputs).max(axis=1, keepdims=True)
        doubtful = np.flatnonzero(~(np.abs(ours - theirs) <= slack).all(axis=1))
        if not len(doubtful):
            return
        margins, ours, theirs, slack = (array[doubtful] for array in (margins, ours, theirs, slack))
        tolerances = np.empty(margins.shape)
        for part, rows in zip(self.parts, encoded, strict=True):
            tolerances[:, part.margins] = part.algorithm.tolerance(rows[doubtful])
        if isinstance(link := self._link, Affine):
            slack = slack + (tolerances if link.is_identity else tolerances @ np.abs(link.slopes))[:, self._outputs]
        else:
            for margin in range(margins.shape[1]):
                shift = tolerances * (np.arange(margins.shape[1]) == margin)
                moves = [np.abs(link(margins + sign * shift)[:, self._outputs] - ours) for sign in (-1, 1)]
                slack = slack + np.fmax(*moves)
        is_close = np.abs(ours - theirs) <= slack
        if not is_close.all():
            row, output = np.argwhere(~is_close)[0]
            raise NotUnderstood(
                f"as it was read, it disagrees with its own predictions on {(~is_close).any(axis=1).sum()} of "
                f"{len(outputs)} {what}: {ours[row, output]:.9g} against {theirs[row, output]:.9g}, for one"
            )


def _spread(n_rows: int, count: int) -> Ints:
    """The positions of `count` evenly spaced rows, or of all if there are no more."""
    return np.linspace(0, n_rows - 1, min(count, n_rows)).astype(np.intp)


def _mix(take: Any, own: Any, others: Any) -> Any:
    if is_sparse(own) or is_sparse(others):
        from scipy.sparse import csr_array

        return csr_array(own * take + others * ~take)
    return np.where(take, own, others)


def _find_owners(problem: ExactProblem, steps: list[Any], sources: list[list[int]]) -> tuple[Ints, list[list[int]]]:
    """The player of each feature. `sources` lists the columns of the last step's output that each is computed from.

    A feature of several players gets an extra player after the real ones, whose value they share equally. The second
    result lists the real players behind each extra one.
    """
    used = [column for columns in sources for column in columns]
    of_column = trace_players(steps, problem.players, used) if steps else problem.players
    n_players, owners = len(problem.index.weights), []
    shared: dict[tuple[int, ...], int] = {}
    for columns in sources:
        players = tuple(sorted({int(of_column[column]) for column in columns}))
        owners.append(players[0] if len(players) == 1 else shared.setdefault(players, n_players + len(shared)))
    return np.array(owners, np.intp), [list(players) for players in shared]
