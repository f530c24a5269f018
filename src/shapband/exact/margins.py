"""A function of sums as a game that is evaluated in compiled code. `core.margins` says what each method gives."""

from typing import Any, Protocol

import numpy as np

from shapband.adapters.links import Link, split_into_terms
from shapband.adapters.predictor import fork_safe
from shapband.adapters.structure import CombinedTrees, Composite, Linear, NotUnderstood
from shapband.adapters.tables import as_table
from shapband.exact.forest import kernel
from shapband.exact.reading import ExactProblem, Reading
from shapband.support.arrays import Bits, Floats, Ints, Masks, Steps, unpack

MOST_PLAYERS = 2**16 - 3
"""Steps are counted in 16 bits."""


class PartWalks(Protocol):
    """Walks for one part. Its `joins` and `can_move` have a last column for the fixed columns."""

    jumps: Floats

    def prepare(self, encoded: Any) -> Any:
        """Encoded rows in the form that the other methods take."""

    def mark_movers(self, own: Any, can_move: Masks) -> None: ...

    def add_changes(self, own: Any, rows: Ints, scenarios: Ints, joins: Steps, changes: Floats) -> None:
        """Add to `changes`, (outputs, walks, steps + 1), how much each step moves the part. The last is ignored."""


class MarginModel:
    """Prepared once, picklable, and safe to call from several threads."""

    def __init__(self, problem: ExactProblem, composite: Composite) -> None:
        self.link, self.are_probabilities = composite.link, problem.gives_probabilities
        self.reading = reading = Reading(problem, composite, problem.outputs)
        self.n_players = len(problem.index.weights)
        self.players = np.unique(np.concatenate([part.owners[part.owners >= 0] for part in reading.parts]))
        if not 0 < len(self.players) <= MOST_PLAYERS:
            raise NotUnderstood(f"it depends on {len(self.players):,} players")
        places = np.append(np.searchsorted(self.players, np.arange(self.n_players)), len(self.players))
        self.walkers: list[PartWalks] = [part.algorithm.walker(places) for part in reading.parts]
        self.offset = np.concatenate([part.model.offset for part in composite.parts])
        self.jumps = np.vstack([walker.jumps[:, :-1] for walker in self.walkers])
        self.starts = self.link(reading.starts)
        self.is_nearly_linear = len(self.offset) == 1 and _is_nearly_linear(self.link, reading.starts, self.jumps.max())
        self.has_trees = not all(isinstance(part.model, Linear) for part in composite.parts)
        self.has_values = not any(isinstance(part.model, CombinedTrees) for part in composite.parts)
        """Whether the margins have exact values, and a walk costs little more than one coalition."""
        self.method = "margin_walk" if self.has_values else "permutation"
        self.terms = split_into_terms(self.link)
        width, firsts = len(self.offset) // len(self.terms), {part.margins.start for part in reading.parts}
        if not firsts >= set(range(0, len(self.offset), width)):  # a part is walked whole or not at all
            self.terms = [self.link]
        self._bands: dict[bytes, list[Any]] = {}

    @fork_safe
    def __call__(self, rows: Any) -> "RowMargins":
        """Raises NotUnderstood if the model as it was read disagrees with `predict` on these native rows."""
        own = self.reading.encode(as_table(rows, "X"))
        self.reading.check(own, self.reading.margins(own.encoded))
        return RowMargins(self, own.encoded)

    def against(self, scenarios: Ints) -> list[Any]:
        """Each part's exact algorithm for some of the background, which is kept for later blocks."""
        if (key := scenarios.tobytes()) not in self._bands:
            self._bands[key] = [part.algorithm.against(scenarios) for part in self.reading.parts]
        return self._bands[key]


class RowMargins:
    def __init__(self, model: MarginModel, encoded: list[Any]) -> None:
        self._model, self._encoded = model, encoded
        self.players, self.n_margins, self.starts = model.players, len(model.offset), model.starts
        self.n_terms, self.are_probabilities, self.jumps = len(model.terms), model.are_probabilities, model.jumps
        self.has_values, self.is_nearly_linear = model.has_values, model.is_nearly_linear
        self._own = [walker.prepare(rows) for walker, rows in zip(model.walkers, encoded, strict=True)]
        can_move = np.zeros((encoded[0].shape[0], len(self.players) + 1), bool)
        for walker, own in zip(model.walkers, self._own, strict=True):
            walker.mark_movers(own, can_move)
        self.can_move = can_move[:, :-1]

    def link(self, margins: Floats, term: int | None = None) -> Floats:
        return self._model.link(margins) if term is None else self._model.terms[term](margins)

    def payoffs(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Floats:
        is_absent = ~unpack(coalitions, self._model.n_players)[:, self.players]
        return self.link(self.walk(rows, scenarios, is_absent, 1)[..., 0].T)

    def walk(self, rows: Ints, scenarios: Ints, joins: Steps | Masks, n_steps: int, term: int | None = None) -> Floats:
        model = self._model
        rows, scenarios = np.array(rows, np.intp), np.array(scenarios, np.intp)
        with_fixed = np.zeros((len(rows), len(self.players) + 1), np.uint16)
        np.minimum(joins, np.uint16(n_steps), out=with_fixed[:, :-1], casting="unsafe")
        width = self.n_margins if term is None else self.n_margins // self.n_terms
        first = width * (term or 0)
        changes = np.zeros((width, len(rows), n_steps + 1))
        for walker, own, part in zip(model.walkers, self._own, model.reading.parts, strict=True):
            start, stop = part.margins.start - first, part.margins.stop - first
            if 0 <= start < width:
                walker.add_changes(own, rows, scenarios, with_fixed, changes[start:stop])
        margins = np.empty((width, len(rows), n_steps))
        _accumulate(model.offset[first : first + width], changes, margins)
        return margins

    def values(self, scenarios: Ints) -> Floats:
        each = zip(self._model.against(scenarios), self._encoded, strict=True)
        values = np.concatenate([algorithm.values(encoded)[:, self.players] for algorithm, encoded in each], axis=2)
        return values * self._model.reading.weights[scenarios].sum()


def _is_nearly_linear(link: Link, starts: Floats, jump: float) -> bool:
    """Within a factor of 3 in slope, over the background's range and a quarter of it and two jumps either way."""
    reach = np.ptp(starts) / 4 + 2 * jump
    try:
        with np.errstate(all="ignore"):
            steps = np.abs(np.diff(link(np.linspace(starts.min() - reach, starts.max() + reach, 33)[:, None]), axis=0))
    except ValueError:  # a margin outside the link's domain
        return False
    return bool((steps.max(axis=0) < 3 * steps.min(axis=0)).all())


@kernel
def _accumulate(offset: Floats, changes: Floats, margins: Floats) -> None:
    for k in range(len(offset)):
        for walk in range(margins.shape[1]):
            total = offset[k]
            for step in range(margins.shape[2]):
                total += changes[k, walk, step]
                margins[k, walk, step] = total
