"""For users who evaluate the coalitions themselves: any estimator by ask and tell, and Neyman's in two batches."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapband.adapters.outputs import as_payoffs
from shapband.api.estimate import game_result, player_names
from shapband.api.keywords import with_shared_keywords
from shapband.api.results import warn_if_short
from shapband.core.options import Options
from shapband.core.outcome import Outcome
from shapband.core.protocol import Estimate, Estimator
from shapband.estimators.coalitions import Task
from shapband.estimators.complementary import Neyman, NeymanRun, covering_rounds
from shapband.estimators.strata import masks_of, with_complements
from shapband.games.function import FunctionGame
from shapband.loop.block import BlockLoop
from shapband.loop.clock import Clock
from shapband.loop.evaluator import Batch, check_finite
from shapband.loop.plan import Plan
from shapband.result import Result
from shapband.support.arrays import Floats, Masks, unpack
from shapband.support.checks import check_count


@with_shared_keywords
class Sampler:
    """`estimate`, for coalitions that you evaluate yourself: `ask` for them and `tell` their payoffs until `done`.

    The same payoffs give the same result as `estimate` does.

    Parameters
    ----------
    noisy : bool or None, default False
        Whether the same coalition can pay differently. Unless this is True, or None to find out, no coalition is asked
        for twice.

    Examples
    --------
    >>> import shapband
    >>> sampler = shapband.Sampler(3)
    >>> while not sampler.done:
    ...     masks = sampler.ask()
    ...     sampler.tell(masks @ [50, 30, 20] >= 51)
    >>> sampler.result().values.round(3).tolist()
    [0.667, 0.167, 0.167]
    """

    def __init__(
        self,
        n_players: int,
        *,
        names: Sequence[Any] | None = None,
        method: str | Estimator = "auto",
        index: str | ArrayLike = "shapley",
        interactions: bool | str | Iterable[tuple[Any, Any]] = False,
        pair_index: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        top_k: int | None = None,
        direction: str = "absolute",
        tie_tol: float = 0.05,
        budget: int | None = None,
        budget_fraction: float | None = None,
        confidence: float = 0.95,
        noisy: bool | None = False,
        rng: int | np.random.Generator | None = 0,
        batch_size: int | None = None,
    ) -> None:
        options = Options.of(locals())
        self._game = FunctionGame(np.asarray, player_names(n_players, names), options.batch_size)
        self._loop = BlockLoop(self._game, Plan.of(options, self._game.names, None), Clock(None))
        self._steps = self._loop.steps()
        self._open: Batch | None = next(self._steps)

    @property
    def done(self) -> bool:
        """Whether the goals are met or a cap is reached."""
        return self._open is None

    def ask(self) -> Masks:
        """Give the coalitions to evaluate next. They stay the same until their payoffs are told.

        Returns
        -------
        ndarray of bool, of shape (coalitions, n_players)
            True marks a player who is present. There are no coalitions once the run is done.
        """
        n_players = self._game.n_players
        return np.zeros((0, n_players), bool) if self._open is None else unpack(self._open[2], n_players)

    def tell(self, payoffs: ArrayLike) -> None:
        """Take the payoffs of the coalitions that `ask` gave.

        Parameters
        ----------
        payoffs : array_like of shape (coalitions,) or (coalitions, outputs)
            Finite numbers, in the order of the coalitions. If they are refused, the run is unchanged: tell again.

        Warns
        -----
        GoalMissed
            If these payoffs end the run before its goal is met.
        """
        if self._open is None:
            raise ValueError("The run is done, so there is nothing to tell. Call result().")
        checked = as_payoffs(payoffs, len(self._open[2]), "payoffs: the evaluation")
        self._loop.evaluator.check_width(checked)
        check_finite(self._game, self._open, checked)
        try:
            self._open = self._steps.send(checked)
        except StopIteration:
            self._open = None
            warn_if_short(self._loop.snapshot("interrupted"), self._loop.plan.options)

    def result(self) -> Result:
        """Give what is known so far. The run can go on afterwards.

        Returns
        -------
        Result
            Before the run is done, its `stop_reason` is "interrupted".
        """
        return game_result(deepcopy(self._loop.snapshot("interrupted")), self._loop.plan, self._game.names)


@with_shared_keywords
class NeymanSteps:
    """Shapley values by Neyman allocation, from two batches of coalitions that you evaluate yourself.

    Call `sample_masks`, `begin_allocation`, `sample_allocation_masks` and `result`, in that order. The first batch
    measures how much payoffs vary at each size of coalition, and the second spends the rest of the budget accordingly.

    Parameters
    ----------
    budget : int
        The most coalitions in the two batches together. They are distinct, and include the empty and the full one.
    m_init : int, default 2
        How many draws the first batch aims to give each player at each size.

    See Also
    --------
    Sampler : Any method, in as many batches as it needs.

    Examples
    --------
    >>> import shapband
    >>> def game(masks):
    ...     return masks @ range(10)
    >>> steps = shapband.NeymanSteps(10, budget=300)
    >>> steps.begin_allocation(game(steps.sample_masks()))
    >>> result = steps.result(game(steps.sample_allocation_masks()))
    >>> result.values.shape, int(result.n_evals)
    ((10,), 300)
    """

    def __init__(
        self,
        n_players: int,
        budget: int,
        *,
        m_init: int = 2,
        names: Sequence[Any] | None = None,
        confidence: float = 0.95,
        rng: int | np.random.Generator | None = 0,
    ) -> None:
        self._names, self._method = player_names(n_players, names), Neyman(m_init)
        n_players, budget = len(self._names), check_count("budget", budget)
        if n_players < 2:
            raise ValueError("n_players=1 leaves nothing to allocate. The value is v(all) - v(empty).")
        if budget < 4:
            raise ValueError(f"budget={budget} is too small for one pair of coalitions. The least budget is 4.")
        options = Options.of({"method": self._method, "budget": budget, "confidence": confidence, "rng": rng})
        self._plan, self._pairs = Plan.of(options, self._names, None), budget // 2
        pilot = np.zeros((1, 3), np.intp)  # the empty coalition
        for pairs in covering_rounds(n_players, m_init, np.random.default_rng(options.rng)):
            pilot = np.concatenate([pilot, pairs])[: self._pairs]
            if len(pilot) == self._pairs:
                break
        self._pilot = with_complements(masks_of(pilot, n_players))
        self._allocation: Masks | None = None

    def sample_masks(self) -> Masks:
        """Give the coalitions of phase one.

        Returns
        -------
        ndarray of bool, of shape (coalitions, n_players)
            The empty and full coalitions, then complementary pairs that cover each player and size `m_init` times, if
            the budget allows.
        """
        return self._pilot.copy()

    def begin_allocation(self, payoffs: ArrayLike) -> None:
        """Take the payoffs of phase one, and share out the rest of the budget.

        Parameters
        ----------
        payoffs : array_like of shape (coalitions,) or (coalitions, outputs)
            For the coalitions of `sample_masks`, in their order.
        """
        self._pilot_payoffs = checked_payoffs(payoffs, len(self._pilot))
        run = self._after_pilot()
        self._allocation = run.ask(2 * run.rest)

    def sample_allocation_masks(self) -> Masks:
        """Give the coalitions of phase two.

        Returns
        -------
        ndarray of bool, of shape (coalitions, n_players)
            There are none if phase one spent the budget or saw every coalition.
        """
        if self._allocation is None:
            raise ValueError("Phase two depends on phase one. Pass its payoffs to begin_allocation() first.")
        return self._allocation.copy()

    def result(self, payoffs: ArrayLike | None = None) -> Result:
        """Give the values.

        Parameters
        ----------
        payoffs : array_like of shape (coalitions,) or (coalitions, outputs), optional
            For the coalitions of `sample_allocation_masks`, in their order. Without them, phase one alone is used.

        Returns
        -------
        Result
            A value and an interval for each player.
        """
        count, run = len(self.sample_allocation_masks()), self._after_pilot()
        if payoffs is not None and (count or np.size(payoffs)):
            told = checked_payoffs(payoffs, count)
            if told.shape[1] != len(run.total):
                raise ValueError(f"payoffs has {told.shape[1]} outputs, where phase one had {len(run.total)}.")
            run.ask(count)
            run.tell(told)
        task = run.task
        outcome = outcome_of(run.estimate(), task.empty, task.full, 2 * int(run.counts.sum()) + 2, self._plan)
        warn_if_short(outcome, self._plan.options)
        return game_result(outcome, self._plan, self._names)

    def _after_pilot(self) -> "_AtOnce":
        """A run that has been told phase one. The seed makes it ask for the same coalitions."""
        empty, full, left = self._pilot_payoffs[0], self._pilot_payoffs[1], self._pilot_payoffs[2:]
        task = Task(len(self._names), self._plan.index, empty, full, np.random.default_rng(self._plan.options.rng))
        run = _AtOnce(task, self._method.m_init)
        run.rest = self._pairs - len(self._pilot) // 2
        while len(left):
            told, left = np.split(left, [len(run.ask(len(left)))])
            run.tell(told)
        return run


class _AtOnce(NeymanRun):
    rest: int

    def round_size(self) -> int:
        return self.rest

    def batch_size(self) -> int:
        return 2**62


def outcome_of(estimate: Estimate, empty: Floats, full: Floats, n_evals: int, plan: Plan) -> Outcome:
    """For one game's estimate that was made outside the loop."""
    goal, row = plan.options.goal, np.zeros(1, np.intp)
    outcome = Outcome.blank(1, plan.estimand, len(full), goal)
    outcome.put(row, goal.assess(Estimate.stack([estimate]), plan.estimand).evidence, np.ones(1, np.bool_))
    outcome.base[0], outcome.prediction[0], outcome.n_evals[0] = empty, full, n_evals
    outcome.stop_reason[0] = "exact" if estimate.exact else "budget"
    return outcome


def checked_payoffs(payoffs: ArrayLike, count: int) -> Floats:
    if np.shape(payoffs)[:1] != (count,):
        raise ValueError(f"payoffs has shape {np.shape(payoffs)}. Give one number or row for each of {count} masks.")
    checked = as_payoffs(payoffs, count, "The game")
    if not np.isfinite(checked).all():
        at = np.argwhere(~np.isfinite(checked))[0, 0]
        raise ValueError(f"payoffs[{at}] is not finite. Values need a number for every coalition.")
    return checked
