"""One block of rows, from its endpoints to the end of its last row: ask, evaluate, tell, check.

A row is enumerated if that is cheap, and otherwise sampled round by round. After a round it may get an interim check of
its goal. Before it stops on a goal or as exact, the claim is tested: for noise, for rare rules on a table, and by the
estimator itself if its error bars rest on a fit.
"""

import time
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from shapband.adapters.outputs import Outputs
from shapband.core.goals import Interim, StoppingDecision
from shapband.core.intervals import allow_for_selection
from shapband.core.outcome import Outcome
from shapband.core.protocol import Block, BlockRun, Checking, Computing, Estimate, Game, Pairing, Round
from shapband.estimators.coalitions import CoalitionEstimator
from shapband.estimators.exact import Exact
from shapband.loop.clock import Clock
from shapband.loop.evaluator import Batch, Evaluator
from shapband.loop.noise import MOST_REPEATS, REPEATS_IF_CONSTANT, NoiseCheck
from shapband.loop.plan import Plan
from shapband.loop.rare_rules import RuleSearch
from shapband.loop.repeats import CoalitionRepeats, EndpointRepeats, Repeats, RowRepeats, with_one_payoff_per_input
from shapband.support.arrays import Floats, Ints, Masks, scramble

_LONGEST_SKIP = 3
"""Times the evaluations at the last check."""


class Schedule:
    """Goes by evaluations and never by the clock, so that a run can be repeated."""

    def __init__(self, n_rows: int) -> None:
        self.shortfall = np.ones(n_rows)
        """At the last check: about how many times the evaluations the goal would take."""
        self.needed = np.zeros(n_rows)
        """The same as a number of evaluations; zero before the first check."""
        self.next_check = np.zeros(n_rows)

    def note(self, rows: Ints, spent: Ints, shortfall: Floats, may_skip: bool) -> None:
        """No check is due while intervals that narrowed in step with the evaluations would still be twice too wide."""
        self.shortfall[rows] = np.maximum(shortfall, 1)
        self.needed[rows] = spent * self.shortfall[rows]
        if may_skip:
            self.next_check[rows] = spent * np.minimum(np.sqrt(shortfall) / 2, _LONGEST_SKIP)

    def next_round(self, spent: Ints) -> Ints:
        """For a run that can size its rounds freely: most of the way to the goal, since early shortfalls run high."""
        wanted = np.maximum(0.9 * self.needed - spent, spent / 8)
        return np.where(self.needed > 0, np.minimum(wanted, 2.0**60), 2.0**60).astype(np.intp)


Steps = Generator[Batch, Floats, None]

_ENUMERATION_STEP = 2**20
_MOST_IF_CONSTANT = 50_000
"""The default cap for a table's row whose payoffs have all been equal: no goal can be claimed for it."""
_MOST_RECALLS = 8
"""A run whose requests are nearly all served from the cache ends when it has asked for this many times its cap."""


class _NoiseFound(Exception):
    """Ends the attempt to treat the game as deterministic."""


class BlockLoop:
    """`steps` yields batches and is sent their payoffs. `snapshot` may be called at any step."""

    def __init__(self, game: Game, plan: Plan, clock: Clock, outputs: Outputs | None = None) -> None:
        self.game, self.plan, self.clock, self.goal = game, plan, clock, plan.options.goal
        self.noisy = False if getattr(game, "deterministic", False) else plan.options.noisy
        """None until it has been found out."""
        self.evaluator = Evaluator(game, clock, outputs, keeps_first=self.noisy is not False)
        n_rows = len(game.streams)
        blank = np.zeros((n_rows, 1))
        self.block = Block(
            n_players=game.n_players,
            estimand=plan.estimand,
            seeds=scramble(game.streams + np.uint64(plan.options.rng)),
            scenarios=game.scenarios,
            starts=np.broadcast_to(0.0, (n_rows, len(game.scenarios.weights), 1)),
            empty=blank,
            full=blank,
            differs=game.differs,
            levels=game.levels,
            margins=getattr(game, "margins", None),
        )
        self.allowance = plan.allow(self.block, self.evaluator.endpoint_cost, game.cached)
        self.open = np.ones(n_rows, bool)
        self.stale = np.zeros(n_rows, bool)
        """Rows whose latest rounds are not yet in the outcome."""
        self.sampled = np.zeros(n_rows, np.intp)
        """What the estimator has asked for."""
        self.schedule = Schedule(n_rows)
        self.floor = np.zeros(n_rows)
        """The share of each row's largest variance that comes from the scenarios being a sample."""
        self.doubtful: Masks | None = None
        self.checking = 0.0
        """The seconds that the round's estimate took."""
        self.outcome = self._blank(len(outputs.names) if outputs else 1)
        self.noise_check: NoiseCheck | None = None
        """While it is not known whether the game is noisy."""
        self.repeats: Repeats | None = None
        """Once it is known to be."""
        self.rule_search: RuleSearch | None = None
        self.run: BlockRun

    @property
    def rows_done(self) -> float:
        most = np.where(self.allowance.enumerated, self.allowance.enumeration + 1, self.allowance.cap)
        expected = np.where(self.schedule.needed > 0, np.minimum(self.schedule.needed, most), most)
        return float(np.where(self.open, np.minimum(self.evaluator.spent / expected, 0.99), 1).sum())

    def steps(self) -> Steps:
        self.clock.start_block()
        self.block = block = yield from self.evaluator.open(self.block)
        self.outcome = self._blank(block.full.shape[1])
        self.outcome.base[:], self.outcome.prediction[:] = block.empty, block.full
        self.outcome.columns[:] = self.evaluator.columns
        if self.noisy:
            yield from self._solve_noisy(np.zeros((0, block.full.shape[1])))
            return
        if self.noisy is None:
            self.noise_check = self.evaluator.noise_check = NoiseCheck(block, self.game.cached)
        try:
            yield from self._enumerate(np.flatnonzero(self.allowance.enumerated))
            if self.open.any():
                self._begin()
                yield from self._sample()
        except _NoiseFound as found:
            yield from self._solve_noisy(found.args[0])

    def snapshot(self, reason: str) -> Outcome:
        """What is known now, with `reason` for the rows that are still open."""
        self._refresh(np.flatnonzero(self.open))
        self.outcome.stop_reason[self.open] = reason
        self.outcome.end(self.evaluator.spent)
        return self.outcome

    @property
    def _left(self) -> Ints:
        return np.maximum(self.allowance.cap - self.evaluator.spent, 0)

    def _begin(self) -> None:
        self.run, self.sampled[:] = self.plan.estimator.begin(self.block), 0
        if isinstance(self.run, Pairing):  # its first round is only a pilot
            self.schedule.next_check[:] = self.evaluator.spent + 2 * self.allowance.least
        draws_scenarios = not isinstance(self.plan.estimator, CoalitionEstimator | Exact)
        if draws_scenarios and len(self.block.scenarios.weights) > 1 and self.block.n_players > 1:
            self.rule_search = RuleSearch(self.block)
            if isinstance(self.run, Computing):
                self.rule_search.done |= self.run.sees_rare_rules()

    def _sample(self) -> Steps:
        evaluator, least = self.evaluator, self.allowance.least
        while self.open.any():
            began, before = time.perf_counter(), evaluator.asked.copy()
            limits = np.where(self.open & (before // _MOST_RECALLS < self.allowance.cap), self._left, 0)
            if isinstance(self.run, Computing):
                limits = np.minimum(limits, self.schedule.next_round(evaluator.spent))
            elif isinstance(self.run, Pairing):
                self.run.expect(self._needed)
            rationed = self.clock.ration(limits, least)
            active = yield from self._round(rationed)
            self.stale |= active
            if self.noise_check:
                # Each row's first check comes as soon as it has a first estimate.
                rows = np.flatnonzero(self.open & (self.sampled >= least) & (self.noise_check.n_repeated == 0))
                yield from self._check_noise(rows, np.minimum(self._left[rows], self._first_repeats))
            due = self.open & (~active | (bool(self.goal) & (evaluator.spent >= self.schedule.next_check)))
            # Under a deadline a costly estimate is kept up to date, since no time is left for it at the end.
            due |= self.open & (self.clock.running and isinstance(self.run, Pairing))
            self.checking = 0.0
            yield from self._check(np.flatnonzero(due & self.stale))
            self._stop(np.flatnonzero(self.open & ~active & (rationed < limits)), "deadline")
            idle = self.open & ~active
            self.clock.note_round(int((evaluator.asked - before).sum()), time.perf_counter() - began, self.checking)
            if len(rows := np.flatnonzero(self.open & self._enumeration_pays(idle))):
                yield from self._enumerate(rows)
                idle[rows] = False
            self._stop(np.flatnonzero(self.open & idle), "budget")

    @property
    def _needed(self) -> Floats:
        """A noisy game's repeats come between rounds, so its rounds stay short even without a goal."""
        if self.goal:
            return self.schedule.needed
        return self.evaluator.spent.astype(float) * (1.4 if self.repeats else np.inf)

    @property
    def _first_repeats(self) -> int:
        """Repeats in the first check for noise: about 3% of a small budget."""
        return min(max(self.allowance.cap // 32, 2), MOST_REPEATS)

    def _round(self, limits: Ints) -> Generator[Batch, Floats, Masks]:
        """One round of the estimator, and of a noisy game's repeats. Returns which rows asked for anything."""
        evaluator, unstarted = self.evaluator, self.sampled < self.allowance.least
        active, spent = np.zeros(len(limits), bool), evaluator.spent.copy()
        if self.repeats:
            active = yield from self._play(self.repeats.round(spent, limits * ~unstarted, active))
        limits = limits - (evaluator.spent - spent)
        if self.repeats or self.noise_check:  # leave room for the first repeats, if the first estimate does
            reserved = np.maximum(limits - self._first_repeats, np.minimum(self.allowance.least - self.sampled, limits))
            limits = np.where(unstarted, reserved, limits)
        before = evaluator.asked.copy()
        active |= yield from self._play(self.run.round(limits, self.doubtful))
        self.sampled += evaluator.asked - before
        if self.repeats:
            active |= yield from self._play(self.repeats.round(spent, limits * (~active & (self.sampled > 0)), ~active))
        return active

    def _check(self, rows: Ints) -> Steps:
        """Stop the rows that are exact, or that meet their goal and still do after the checks that guard it."""
        if not len(rows):
            return
        began = time.perf_counter()
        interim = self._update(self.run, rows)
        self.checking = time.perf_counter() - began
        yield from self._claim(rows[interim.exact], "exact")
        if not self.goal:
            return
        met = rows[self._decide(rows, interim).met & ~interim.exact]
        if not len(met):
            return
        before, limits = self.evaluator.asked.copy(), self._left if self.clock.has_slack else 0 * self._left
        checked = np.ones(len(met), bool)
        if self.rule_search and not self.rule_search.done[met].all():
            yield from self._play(self.rule_search.round(self.run, met[~self.rule_search.done[met]], limits))
            checked &= self.rule_search.done[met]
        if isinstance(self.run, Checking):
            yield from self._play(
                self.run.check(met, limits, self.goal.resolution(interim.largest[np.isin(rows, met)]))
            )
            checked &= self.run.is_checked(met)
        if len(changed := met[self.evaluator.asked[met] > before[met]]):
            interim = self._update(self.run, changed)
            yield from self._claim(changed[interim.exact], "exact")
            checked[np.searchsorted(met, changed)] &= self._decide(changed, interim).met
        yield from self._claim(met[checked & self.open[met]], self.goal.reason)

    def _decide(self, rows: Ints, interim: Interim) -> StoppingDecision:
        decision = self.goal.decide(interim, self.evaluator.varied[rows])
        if not (self.game.cached or self.plan.options.budgeted):
            enough = np.maximum(_MOST_IF_CONSTANT, 32 * self.allowance.least[rows])
            is_constant = ~self.evaluator.varied[rows].any(axis=1) & (self.evaluator.spent[rows] >= enough)
            self._stop(rows[is_constant & self.open[rows] & ~interim.exact], "budget")
        # Evaluations cannot lower the floor, so stop where it is most of the error and alone misses the goal.
        self._give_up(rows[~decision.met & (self.floor[rows] > 0.8) & (decision.shortfall * self.floor[rows] > 1)])
        may_skip = decision.doubtful is None and not self.game.cached
        self.schedule.note(rows, self.evaluator.spent[rows], decision.shortfall, may_skip)
        if decision.doubtful is not None:
            if self.doubtful is None:
                self.doubtful = np.zeros((len(self.open), self.plan.estimand.n_terms), bool)
            self.doubtful[rows] = decision.doubtful
        return decision

    def _claim(self, rows: Ints, reason: str) -> Steps:
        """Stop rows whose question is settled, unless a last check finds that the game is noisy after all."""
        if self.noise_check and len(rows):
            repeated = self.noise_check.n_repeated[rows]
            if reason == "exact":  # these may go beyond the cap
                counts = np.maximum(MOST_REPEATS - repeated, np.minimum(MOST_REPEATS // 2, self._left[rows]))
                constant = ~self.evaluator.varied[rows].any(axis=1) & self.game.cached
                counts[constant] = np.maximum(counts, np.minimum(REPEATS_IF_CONSTANT, self._left[rows]))[constant]
            else:
                counts = np.minimum(MOST_REPEATS // 2, self._left[rows])
            yield from self._check_noise(rows, counts)
        self._stop(rows, reason)

    def _check_noise(self, rows: Ints, counts: Ints) -> Steps:
        if self.noise_check and counts.any():
            yield from self._play(self.noise_check.repeat(rows, counts))
            if len(self.noise_check.gaps):
                raise _NoiseFound(self.noise_check.gaps)

    def _solve_noisy(self, gaps: Floats) -> Steps:
        """Open every row again, and go on with repeats beside the estimator's rounds."""
        block, outcome, evaluator = self.block, self.outcome, self.evaluator
        has_run = hasattr(self, "run") and (self.game.cached or not outcome.enumerated.any())
        self.noise_check = evaluator.noise_check = None
        self.open[:], outcome.noisy[:], evaluator.noisy = True, True, True
        outcome.forget_errors(slice(None))
        self.plan, self.allowance = self.plan.for_noise(
            self.allowance, block, evaluator.endpoint_cost, self.game.cached
        )
        estimator, rows = self.plan.estimator, range(len(self.open))
        each: list[RowRepeats]
        if self.game.cached or isinstance(estimator, CoalitionEstimator):
            each = [CoalitionRepeats(block, row, gaps) for row in rows]
        else:
            if not has_run or (self._left >= self.allowance.least).all():
                self.block = with_one_payoff_per_input(block)
                has_run &= self.block is block
            each = [EndpointRepeats(self.block, row, gaps, estimator) for row in rows]
        self.repeats = Repeats(each)
        if has_run:
            self.stale = self.sampled > 0
        elif self.allowance.enumerated.any():
            yield from self._enumerate(np.flatnonzero(self.allowance.enumerated))
        else:
            evaluator.first_payoffs.clear()
            outcome.enumerated[:], self.stale[:] = False, False
            self._begin()
            self._stop(np.flatnonzero(self._left < self.allowance.least), "budget")
        yield from self._sample()

    def _give_up(self, rows: Ints) -> None:
        self.outcome.used_up[rows[self.open[rows]]] = True
        self._stop(rows, "budget")

    def _enumeration_pays(self, idle: Masks) -> Masks:
        """Whether to finish by enumeration: sampling has cost as much, or is on course to."""
        evaluator, enumeration = self.evaluator, self.allowance.enumeration
        if self.game.cached:
            # A noisy game's repeats count against an enumeration, and the checks for noise do not.
            repeated = evaluator.repeated if self.repeats else 0
            fits = enumeration + evaluator.endpoint_cost + repeated <= self.allowance.cap
            affordable = fits & ((self.sampled >= enumeration) | idle | self.plan.automatic)
        else:
            affordable = (self.plan.may_enumerate and not self.repeats) & (enumeration <= self._left)
        # An early shortfall is a poor guess, so it is trusted only so far.
        on_course = self.sampled / self.plan.estimator.discount * np.minimum(self.schedule.shortfall, 4) >= enumeration
        return affordable & (idle | on_course) & ~self.outcome.enumerated

    def _enumerate(self, rows: Ints) -> Steps:
        if not len(rows):
            return
        self._refresh(rows)
        if self.noise_check and not self.game.cached:  # a noisy table is sampled, so find out before paying
            unchecked = rows[self.noise_check.n_repeated[rows] == 0]
            yield from self._check_noise(unchecked, np.full(len(unchecked), MOST_REPEATS // 2))
        enumeration = Exact().begin(self.block)
        # A few rows at a time, so that an interruption loses little.
        chunk = np.cumsum(self.allowance.enumeration[rows]) // _ENUMERATION_STEP
        for part in np.split(rows, np.flatnonzero(np.diff(chunk)) + 1):
            limits = np.zeros(len(self.open), np.intp)
            limits[part] = self.allowance.cap
            yield from self._play(enumeration.round(limits, None), remember=False)
            self.outcome.enumerated[part] = True
            if self.game.cached or self.repeats:  # if the game is noisy, repeats go on from here
                self.run, self.sampled[part] = enumeration, np.maximum(self.allowance.least[part], 1)
            interim = self._update(enumeration, part)
            yield from self._claim(part[interim.exact], "exact")
            if not (interim.exact.all() or self.repeats):  # the scenarios are a sample, and have no more to tell
                if self.goal:
                    yield from self._claim(
                        part[self.goal.decide(interim, self.evaluator.varied[part]).met], self.goal.reason
                    )
                self._give_up(part)

    def _play(self, round_: Round, remember: bool = True) -> Generator[Batch, Floats, Masks]:
        """Returns which rows asked for anything."""
        active = np.zeros(len(self.open), bool)
        try:
            request = next(round_)
            while True:
                active[request.rows] = True
                request = round_.send((yield from self.evaluator.answer(request, remember)))
        except StopIteration:
            pass
        while self.repeats and self.evaluator.first_payoffs:
            self.repeats.add(*self.evaluator.first_payoffs.pop(0))
        return active

    def _estimate(self, run: BlockRun, rows: Ints) -> Estimate:
        estimate, replicates = run.estimate(rows), self.block.scenarios.replicates
        if self.rule_search:
            estimate = self.rule_search.widen(run, estimate, rows, self.sampled[rows])
        if self.repeats:
            estimate = self.repeats.correct(estimate, rows)
            for row in rows:
                self.outcome.base[row], self.outcome.prediction[row] = self.repeats.rows[row].ends()
        if not replicates:
            return estimate
        # The values' errors from a finite set of scenarios sum to the base value's, which the replicates show. Each
        # value, being an average over many coalitions, is given all of it.
        starts = self.block.starts[rows].reshape(len(rows), replicates, -1, self.block.full.shape[1])
        noise = starts.mean(axis=2).var(axis=1, ddof=1)[:, None] / replicates
        noise[noise < 1e-14 * starts.var(axis=(1, 2))[:, None]] = 0
        dof = np.where(noise > estimate.variance / 2, np.minimum(estimate.dof, replicates - 1), estimate.dof)
        self.floor[rows] = noise.max(axis=(1, 2)) / ((estimate.variance + noise).max(axis=(1, 2)) + 1e-300)
        exact = estimate.exact & ~noise.any(axis=(1, 2))
        return replace(estimate, variance=estimate.variance + noise, dof=dof, exact=exact)

    def _refresh(self, rows: Ints) -> None:
        if len(rows := rows[self.stale[rows]]):
            self._update(self.run, rows)

    def _update(self, run: BlockRun, rows: Ints) -> Interim:
        """Bring these rows' outcome up to date."""
        estimate = self._estimate(run, rows)
        if self.repeats or not self.plan.estimator.shrinks_pairs:
            estimate = _with_selection(estimate, self.block.n_players)
        interim = self.goal.assess(estimate, self.plan.estimand)
        # Without one payoff that differs from the rest, the spread of the draws says nothing.
        self.outcome.put(rows, interim.evidence, (self.evaluator.varied[rows] | interim.exact[:, None])[:, None])
        self.outcome.note(rows, self.evaluator.spent[rows], interim.relative_width)
        self.stale[rows] = False
        return interim

    def _stop(self, rows: Ints, reason: str) -> None:
        if len(rows):
            self._refresh(rows)
            rows = rows[self.open[rows]]
            self.outcome.stop_reason[rows], self.open[rows] = reason, False

    def _blank(self, n_outputs: int) -> Outcome:
        return Outcome.blank(len(self.game.streams), self.plan.estimand, n_outputs, self.goal)


def _with_selection(estimate: Estimate, n_players: int) -> Estimate:
    """Readers look at the largest of many pairs, so the pairs' intervals must hold for those too."""
    if not estimate.variance[:, n_players:].any():
        return estimate
    variance = estimate.variance.copy()
    for row, output in np.ndindex(variance.shape[::2]):
        at = row, slice(n_players, None), output
        variance[at] = allow_for_selection(estimate.values[at], variance[at])
    return replace(estimate, variance=variance)
