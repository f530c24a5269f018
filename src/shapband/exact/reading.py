"""A model as it was read: from native rows to its margins, and the check of those against the model itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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
"""How many background rows each call checks too, in case the model has changed since it was read."""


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
            self._others = background.take(np.unique(np.linspace(0, n_rows - 1, MOST_MIXES).astype(np.intp)))
            self.starts = np.hstack([part.algorithm.starts for part in self.parts])
            self.check(background, self.starts, "rows of the background", problem.starts)

    def encode(self, table: Table) -> EncodedRows:
        native = table.native()
        try:
            encoded = [part.encoder(transform(part.steps, native), part.features) for part in self.parts]
        except (IndexError, TypeError, ValueError) as error:
            self._predict(native)  # If the rows are at fault, the model says so best.
            raise NotUnderstood(f"its input could not be turned into numbers ({error})") from error
        return EncodedRows(table, encoded)

    def margins(self, encoded: list[Any]) -> Floats:
        return np.hstack([part.algorithm.predict(rows) for part, rows in zip(self.parts, encoded, strict=True)])

    def check(self, own: EncodedRows, margins: Floats, what: str, answers: Floats | None = None) -> None:
        """Raises NotUnderstood if the model disagrees on the rows, whose `answers` may be known, or on some mixes.

        Mixes reach leaves that neither rows nor background do, and show up a step that mixes columns after all.
        """
        others, n_rows, rng = self._others or own, len(own.table), np.random.default_rng(0)
        n_mixes = min(max(FEWEST_MIXES, n_rows), MOST_MIXES) if all(part.can_mix for part in self.parts) else 0
        first, second = rng.integers(n_rows, size=n_mixes), rng.integers(len(others.table), size=n_mixes)
        # The last entry is for the fixed columns, whose player is -1.
        present = rng.random((n_mixes, self._n_players + 1), np.float32) < rng.uniform(0.2, 0.8, (n_mixes, 1))
        present[:, -1] = True

        n_others = min(len(others.table), BACKGROUND_CHECKS) if self._others else 0
        alone = np.linspace(0, len(others.table) - 1, n_others).astype(np.intp)
        first, second = np.append(first, np.zeros_like(alone)), np.append(second, alone)
        present = np.vstack([present, np.zeros((n_others, self._n_players + 1), bool)])

        if answers is None and n_rows > MOST_MIXES:
            answers = self._predict(own.table.native())
        if answers is not None:
            self._compare(own.encoded, margins, answers, what)
            if not len(present):
                return
            own, first, n_rows = own.take(first), np.arange(len(first)), 0

        # A few rows share one call of the model with the mixes.
        mine, theirs = align(own.table, others.table, ("X", "background"))
        asked = np.append(np.arange(n_rows), first), np.append(np.zeros(n_rows, np.intp), second)
        taken = np.vstack([np.ones((n_rows, len(self._players)), bool), present[:, self._players]])
        answers = self._predict(mine.mixer(theirs)(*asked, pack(taken)))
        if n_rows:
            self._compare(own.encoded, margins, answers[:n_rows], what)
        if len(present):
            each = zip(self.parts, own.encoded, others.encoded, strict=True)
            mixes = [_mix(present[:, part.owners], rows[first], other[second]) for part, rows, other in each]
            self._compare(mixes, self.margins(mixes), answers[n_rows:], "mixed rows")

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
