"""What games, estimators and the loop hand to each other.

A game is a weighted mean over scenarios: a table has one per background row, a plain game has just one. An evaluation
is one coalition in one scenario. Work is done on a block of rows at once; a plain game is a block of one row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from shapband.core.estimand import Estimand
from shapband.core.index import Index
from shapband.core.margins import Margins
from shapband.support.arrays import Bits, Floats, Ints, Masks


@dataclass(frozen=True)
class Scenarios:
    """What every row of every block shares."""

    weights: Floats
    """(scenarios,), positive, summing to 1."""
    levels: Floats | None = None
    """(scenarios, players): a finite number for what stands in for each absent player, for control variates.
    None for plain games and for tables too wide to hold densely."""
    replicates: int = 0
    """If the scenarios are a sample from a distribution: how many independent, equally long runs they come in.
    The loop adds the error of that sample, so estimators may treat the scenarios as the whole population."""
    memo: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Where an estimator keeps what it derives from the above alone, so that it is paid once per explainer."""


class Game(Protocol):
    """A block of rows to explain, as the loop sees it. Attributes mean what they do in `Block`.

    A game may also have `margins`, and may set `deterministic = True`, which spares it the check for noise.
    """

    n_players: int
    scenarios: Scenarios
    levels: Floats | None
    digests: Bits
    """(rows,): a hash of each row's content."""
    streams: Bits
    """(rows,): the same, blind to how a missing value is spelt. With `rng`, it decides the row's draws."""
    starts: Floats | None
    """(scenarios, outputs), where they are the same for every row and already paid for."""
    batch_size: int
    cached: bool
    """Whether looking a coalition up is cheaper than evaluating it again. Only for one row in one scenario."""

    def differs(self, rows: Ints, scenarios: Ints) -> Bits: ...

    def call(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Floats:
        """The costly call: (len, outputs), with every output of the model."""

    def describe(self, row: int, scenario: int, coalition: Bits) -> str:
        """What the model was given, for an error message."""


@runtime_checkable
class Remembering(Protocol):
    """A game whose `call` may answer from memory, as one with an archive does."""

    def call_again(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Floats:
        """Like `call`, but each answer is one that this game has not given yet, even for inputs that occur twice.

        An archive numbers the repeats of each input from 1 and stores them, so that a later run can replay them.
        """


@dataclass(frozen=True)
class Block:
    """All that an estimator may know of some rows. The empty and full coalitions are already paid for."""

    n_players: int
    estimand: Estimand
    seeds: Bits
    """(rows,): the only source of each row's randomness."""
    scenarios: Scenarios
    starts: Floats
    """(rows, scenarios, outputs): the empty coalition's payoff in each scenario. May be a broadcast view."""
    empty: Floats
    """(rows, outputs): the weighted mean of `starts`."""
    full: Floats
    """(rows, outputs): the full coalition's payoff, the same in every scenario."""
    differs: Callable[[Ints, Ints], Bits]
    """Given equally long rows and scenarios, the players whose presence can change the payoff: (len, words)."""
    levels: Floats | None = None
    """(rows, players): each row's own level, on the scale of `scenarios.levels`."""
    margins: Margins | None = None
    """Where the model has been read as a function of sums."""
    columns: Ints = field(default_factory=lambda: np.zeros((1, 1), np.intp))
    """(rows or 1, outputs): which of the model's outputs the payoffs are."""

    @property
    def index(self) -> Index:
        return self.estimand.index

    def differences(self, row: int) -> Bits:
        """`differs` for one row in every scenario."""
        scenarios = np.arange(len(self.scenarios.weights))
        return self.differs(np.full_like(scenarios, row), scenarios)


@dataclass(frozen=True)
class Request:
    """Coalitions to evaluate. The answer has shape (len, outputs)."""

    rows: Ints
    scenarios: Ints | None
    """None asks for the mean over all scenarios, and costs one evaluation in each."""
    coalitions: Bits
    """(len, words)."""
    is_repeat: bool = False
    """Whether the game must be asked anew, even if an answer is at hand."""


@dataclass(frozen=True)
class Computation:
    """Work on a block's `margins`, which the loop runs, times and counts as it would a call of the game."""

    rows: Ints
    """Distinct."""
    evaluations: Ints
    """For each of `rows`."""
    run: Callable[[], Masks]
    """Returns whether any payoff differed from another: (len(rows), outputs)."""


@dataclass(frozen=True)
class Estimate:
    """Values and their uncertainty. Every field has a leading axis of rows when it describes a block."""

    values: Floats
    """(terms, outputs): the players, and then any pairs."""
    variance: Floats
    """Of each value. NaN where too little has been seen to tell."""
    dof: Floats
    """Degrees of freedom of each variance, for Student's t. Infinite for a normal interval."""
    factor: Floats
    """(any, terms, outputs): F such that F'F is the covariance of one output's values. Only the correlations are
    read from it, so a sum of draws in 64 or more groups will do."""
    exact: Masks
    """Without further axes: whether the values are the true ones."""

    @classmethod
    def stack(cls, each: list["Estimate"]) -> "Estimate":
        """Single rows' estimates as a block's."""
        return cls(*(np.stack([getattr(one, name) for one in each]) for name in vars(each[0])))

    def of_terms(self, terms: slice | Ints) -> "Estimate":
        at = ..., terms, slice(None)
        return Estimate(self.values[at], self.variance[at], self.dof[at], self.factor[at], self.exact)

    def followed_by(self, other: "Estimate") -> "Estimate":
        """These terms and then the other's. Correlations between the two kinds are never read."""
        values = np.concatenate([self.values, other.values], axis=-2)
        variance = np.concatenate([self.variance, other.variance], axis=-2)
        dof = np.concatenate([self.dof, other.dof], axis=-2)
        height, n_own = max(self.factor.shape[-3], other.factor.shape[-3]), self.values.shape[-2]
        factor = np.zeros((*values.shape[:-2], height, *values.shape[-2:]))
        factor[..., : self.factor.shape[-3], :n_own, :] = self.factor
        factor[..., : other.factor.shape[-3], n_own:, :] = other.factor
        return Estimate(values, variance, dof, factor, np.asarray(self.exact & other.exact))

    def plus(self, variance: Floats, dof: Floats | None = None) -> "Estimate":
        """With a further, independent error. If it has `dof`, the two are combined by Satterthwaite's formula."""
        total = self.variance + variance
        if dof is None:
            return replace(self, variance=total)
        with np.errstate(all="ignore"):
            inverse = (self.variance / total) ** 2 / self.dof + (variance / total) ** 2 / dof
            return replace(self, variance=total, dof=np.where(inverse > 0, 1 / inverse, np.inf))


Round = Generator[Request, Floats, None]


class BlockRun(Protocol):
    """One estimator's progress on one block.

    A row's coalitions and estimate depend on its seed and its payoffs alone, never on the block's other rows. Round
    sizes ignore the limits, which only cut a round short, so a run with a larger budget repeats a smaller one's
    requests before it makes new ones. That is what lets an archive resume a run.
    """

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        """Ask for the next round, in one or more steps, and spend at most `limits[row]` evaluations on each row.

        A row that asks for nothing is finished. The loop checks the goals between rounds, and may abandon the last
        round at any step. `doubtful`, (rows, terms), marks the terms that a ranking goal still has to place.
        """

    def estimate(self, rows: Ints) -> Estimate:
        """What the finished rounds say of these rows, each of which has finished at least one."""


@runtime_checkable
class Pairing(Protocol):
    """A run on a table that evaluates coalitions with their complements, in rounds that may end anywhere."""

    def expect(self, needed: Floats) -> None:
        """Size the next round: each row seems to need so many evaluations in all, which is infinite without a goal."""

    def parted(self, row: int) -> tuple[Floats, Floats]:
        """About how many pairs each scenario has had, and each output's largest jump in them, as in `RuleSearch`."""


@runtime_checkable
class Computing(Protocol):
    """A run on a block's `margins`, whose rounds yield a `Computation` in place of a `Request`."""

    def sees_rare_rules(self) -> Masks:
        """(rows,): where its estimate allows for rules that no draw has met, so that they need not be searched for."""


@runtime_checkable
class Checking(Protocol):
    """A run whose error bars rest on a fit, and that tests the fit before a row may stop on its goal."""

    def check(self, rows: Ints, limits: Ints, half_widths: Floats) -> Round:
        """Test those of `rows` that need it, for at most `limits[row]` evaluations each. Estimates may change.

        `half_widths` has the half-width that the goal asks of each of `rows`, which the test must be able to resolve.
        """

    def is_checked(self, rows: Ints) -> Masks:
        """Whether each row's estimate has had the test."""


@runtime_checkable
class CountingDraws(Protocol):
    """A run whose degrees of freedom do not tell how many chances it has had to meet a rare rule."""

    def tries_at(self, rows: Ints, jumps: Floats) -> Floats:
        """(rows, terms): those chances, or NaN where `dof` tells them. It may plan for rules as large as `jumps`."""


class Estimator(ABC):
    """Frozen settings of a method. State belongs to a run."""

    name: ClassVar[str]
    indices: ClassVar[tuple[str, ...]] = ("shapley",)
    uses_endpoints: ClassVar[bool] = True
    """Whether the block's payoffs of the empty and the full coalition enter the values."""
    discount: ClassVar[int] = 1
    """How many of its evaluations take as long as one call of the game. Its default cap is that much higher."""
    gives_pairs: ClassVar[bool] = False
    pairs_use_endpoints: ClassVar[bool] = True
    shrinks_pairs: ClassVar[bool] = False
    """Whether the pairs are a posterior's, whose intervals hold for the largest of them without further allowance."""

    @abstractmethod
    def least(self, block: Block) -> Ints:
        """The fewest evaluations, beyond the empty and full coalitions, that give each row an honest interval."""

    @abstractmethod
    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        """Roughly the most bytes that one row holds at once, requests included. It sets the size of a block."""

    def pair_footprint(self, estimand: Estimand, n_scenarios: int, n_outputs: int) -> int:
        """What the pairs add to that."""
        return 2**11 * estimand.n_pairs * n_outputs

    @abstractmethod
    def begin(self, block: Block) -> BlockRun: ...
