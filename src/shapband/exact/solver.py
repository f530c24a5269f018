"""Which route a model's structure offers, and the exact one: for a model that is a sum of parts with exact values."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shapband.adapters.composites import read
from shapband.adapters.links import Affine
from shapband.adapters.offset import OffsetTerm, read_with_offset
from shapband.adapters.predictor import fork_safe, log_odds_of
from shapband.adapters.structure import (
    CombinedTrees,
    CombinesPlayers,
    Component,
    Composite,
    Ensemble,
    KernelMachine,
    Linear,
    NotUnderstood,
)
from shapband.adapters.tables import Table
from shapband.core.estimand import PairTerms
from shapband.exact.reading import ExactProblem, Reading, ReadPart
from shapband.support.arrays import Floats, Ints

if TYPE_CHECKING:
    from shapband.exact.margins import MarginModel

METHODS = {Ensemble: "tree", Linear: "linear", KernelMachine: "quadrature"}
"""The name of each kind of part's algorithm. A model with several kinds is a `sum`."""
_SAMPLER_TIME, _NEGLIGIBLE_TIME = 300, 2e7
"""In rough nanoseconds: what an estimator adds to each evaluation, and a row's cost that is not worth saving."""


@fork_safe
def prepare(problem: ExactProblem, as_game: bool = False) -> "Solver | MarginModel | None":
    """A solver for a sum, a compiled game for another function of sums, and None for any other model.

    With `as_game` a sum is a compiled game too. Raises NotUnderstood for a sum that cannot be read.
    """
    if callable(problem.model):
        return None
    try:
        if problem.has_offset:
            composite = read_with_offset(problem.model, problem.scale, len(problem.players))
        else:
            composite = read(problem.model, "prediction" if problem.log_odds else problem.scale)
    except (AttributeError, LookupError, ValueError) as error:
        # The adapters rely on formats and attributes that a new release of a library may change.
        raise NotUnderstood(f"it is stored in a form that is not known ({error!r})") from error
    if composite is None:
        return None
    try:
        return _route(problem, composite, as_game)
    except CombinesPlayers:
        if problem.background is None or not any(getattr(part.model, "combined", None) for part in composite.parts):
            if isinstance(composite.link, Affine) and not as_game:
                raise
            return None
    return _route(problem, replace(composite, parts=[_as_combined(part) for part in composite.parts]), as_game)


def _route(problem: ExactProblem, composite: Composite, as_game: bool) -> "Solver | MarginModel | None":
    kinds = {type(part.model) for part in composite.parts} - {OffsetTerm}
    if isinstance(composite.link, Affine) and (as_game or CombinedTrees in kinds):
        composite = composite.then(_exact_certainties) if problem.gives_probabilities else composite
    elif isinstance(composite.link, Affine):
        # Rounding in a sum of chances could turn the log-odds of 0, which is refused, into a number.
        is_exact = not problem.log_odds and (problem.background is not None or kinds == {Ensemble})
        return Solver(problem, composite.parts, composite.link) if is_exact else None
    if problem.background is None or KernelMachine in kinds:
        return None
    from shapband.exact.margins import MarginModel

    try:
        return MarginModel(problem, composite.then(log_odds_of) if problem.log_odds else composite)
    except NotUnderstood as cause:
        if isinstance(cause, CombinesPlayers) and CombinedTrees not in kinds:
            raise
        return None  # Its own predict gives the same game, only more slowly.


def _as_combined(part: Component) -> Component:
    return Component(part.steps, combined()) if (combined := getattr(part.model, "combined", None)) else part


class Solution(NamedTuple):
    values: Floats  # (rows, players, outputs)
    pairs: Floats  # (rows, pairs, outputs), with no pairs unless some are asked for
    base: Floats  # (rows, outputs)
    prediction: Floats  # (rows, outputs)


def _exact_certainties(chances: Floats) -> Floats:
    """A sum of chances that is 0 or 1 but for rounding is made so, since its logarithm would tell them apart."""
    nearest = chances.round()
    return np.where(np.abs(chances - nearest) < 1e-12, nearest, chances)


class Solver:
    """Prepared once, picklable, and safe to call from several threads."""

    def __init__(self, problem: ExactProblem, parts: list[Component], link: Affine) -> None:
        methods = {METHODS[type(part.model)] for part in parts if not isinstance(part.model, OffsetTerm)}
        self.method = methods.pop() if len(methods) == 1 else "sum"
        self._n_players = len(problem.index.weights)
        parts, self._link = _needed(parts, link, problem.outputs)
        self.reading = Reading(problem, Composite(parts, self._link), np.arange(len(problem.outputs)))
        self._n_pairs = len(problem.pairs or ())
        # A linear part is additive, so its pairs are zero.
        self._pairs = {
            at: _PartPairs(part, problem.pairs, self._n_players, self._link.slopes[part.margins])
            for at, part in enumerate(self.reading.parts)
            if problem.pairs and not isinstance(parts[at].model, Linear)
        }

    @property
    def is_quick(self) -> bool:
        """Whether a row takes only microseconds, as it does in trees that have full tables."""
        trees = [getattr(part.algorithm, "tree_shap", None) for part in self.reading.parts]
        return not self._pairs and all(one and one.is_quick for one in trees)

    def prepare_for_many(self) -> None:
        """Do now what pays only over many calls."""
        for part in self.reading.parts:
            if tree_shap := getattr(part.algorithm, "tree_shap", None):
                tree_shap.prepare_for_many()

    @fork_safe
    def __call__(self, rows: Table) -> Solution:
        """Raises NotUnderstood if the model as it was read disagrees with `predict` on these rows."""
        own, parts = self.reading.encode(rows), self.reading.parts
        is_bare = len(parts) == 1 and self._link.is_identity
        total = np.zeros((0 if is_bare else len(rows), self._n_players, len(self._link.offset)))
        bases, predictions = [], []
        for part, encoded in zip(parts, own.encoded, strict=True):
            values, base, prediction = part.algorithm.explain(encoded)
            for place, players in enumerate(part.shared, self._n_players):
                values[:, players] += values[:, place, None] / len(players)
            values, slopes = values[:, : self._n_players], self._link.slopes[part.margins]
            if is_bare:
                total = values
            else:
                for margin, output in zip(*np.nonzero(slopes), strict=True):
                    total[..., output] += slopes[margin, output] * values[..., margin]
            bases.append(base)
            predictions.append(prediction)
        margins = np.hstack(predictions)
        self.reading.check(own, margins)
        each = [of_part(own.encoded[at]) for at, of_part in self._pairs.items()]
        pairs = sum(each[1:], each[0]) if each else np.zeros((len(total), self._n_pairs, total.shape[2]))
        return Solution(total, pairs, self._link(np.hstack(bases)), self._link(margins))

    def sampling_is_cheaper(self, n_evaluations: float) -> bool:
        """Whether so many calls of the model would take under half as long as a row's exact values.

        Only the cost of a kernel machine grows in step with the background.
        """
        machines = [part.algorithm for part in self.reading.parts if hasattr(part.algorithm, "row_time")]
        sampling = n_evaluations * (_SAMPLER_TIME + sum(machine.call_time for machine in machines))
        return sum(machine.row_time for machine in machines) > max(2 * sampling, _NEGLIGIBLE_TIME)


class _PartPairs:
    """What one part adds to the pairs, (rows, pairs, outputs). `slopes` go from its margins to the outputs.

    A feature of several players' columns is one more player of the part. They share its pairs as they share its value.
    """

    def __init__(self, part: ReadPart, pairs: PairTerms, n_players: int, slopes: Floats) -> None:
        self._slopes, self._sharing = slopes, None
        if part.shared:
            from scipy.sparse import csr_array

            shares = [{player: 1.0} for player in range(n_players)]
            for extra, players in enumerate(part.shared, n_players):
                for player in players:
                    shares[player][extra] = 1 / len(players)
            terms = [
                (at, one, other, shares[first][one] * shares[second][other])
                for at, (first, second) in enumerate(pairs.members.tolist())
                for one, other in product(shares[first], shares[second])
                if one != other
            ]
            places, ones, others, amounts = zip(*terms, strict=True)
            members, sources = np.unique(np.column_stack([ones, others]), axis=0, return_inverse=True)
            self._sharing, pairs = csr_array((amounts, (places, sources.ravel()))), replace(pairs, members=members)
        self._interactions = part.algorithm.interactions(pairs)

    def __call__(self, encoded: Any) -> Floats:
        found = self._interactions(encoded)
        if self._sharing is not None:
            found = np.stack([self._sharing @ row for row in found])
        if np.array_equal(self._slopes, np.eye(len(self._slopes))):
            return found
        return np.einsum("rpm,mo->rpo", found, self._slopes)


def _needed(parts: list[Component], link: Affine, outputs: Ints) -> tuple[list[Component], Affine]:
    """The model for these outputs, without the margins that none depends on. At least one is kept."""
    if link.is_identity and np.array_equal(outputs, np.arange(len(link.offset))):
        return parts, link
    link = Affine(link.slopes.take(outputs, axis=1), link.offset[outputs])
    is_used = np.asarray(link.slopes.any(axis=1))
    is_used[0] |= not is_used.any()
    by_part = np.split(is_used, np.cumsum([len(part.model.offset) for part in parts]))
    each = zip(parts, by_part, strict=False)
    kept = [Component(part.steps, part.model.select(np.flatnonzero(used))) for part, used in each if used.any()]
    return kept, Affine(link.slopes[is_used], link.offset)
