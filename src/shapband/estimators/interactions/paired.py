"""All the values and pairs of a table's row, from coalitions and their complements in single scenarios.

The estimate has two stages. `fit.py` estimates the terms Y_b of each sampled scenario b, with the variances V_b.
`shared.py` predicts every scenario's terms, m_b, without its own draws. If b is sampled with the chance q_b, then

    estimate = sum over all b of w_b m_b + sum over sampled b of (w_b / q_b) (Y_b - m_b),
    variance = sum over sampled b of (w_b / q_b)^2 [(1 - q_b) (Y_b - m_b)^2 + q_b V_b].

This is the model-assisted Horvitz-Thompson estimator (Särndal, Swensson and Wretman 1992). Scenarios are taken by
priority sampling (Duffield, Lund and Thorup 2007), so the sample only ever grows, until every q is 1. A round takes
more scenarios or more draws in each, by which part of the variance is the trouble.

Fitting costs about as much as a cheap model, so it waits until an estimate is asked for. Only the fits at fixed stages
plan the draws and give later fits their priors. The draws thus never depend on when the goal was checked.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from shapband.core.protocol import Block, Estimate, Round
from shapband.estimators.interactions.fit import BatchPrior, ScenarioDraws, fit_batch
from shapband.estimators.interactions.games import size_design
from shapband.estimators.interactions.rows import RowRound, side_by_side
from shapband.estimators.interactions.shared import SharedDesign, SharedFit
from shapband.estimators.variance import rare_event_variance
from shapband.support.arrays import Bits, Floats, Ints, Masks, n_words, pack, unpack
from shapband.support.threads import limited

FIRST_SCENARIOS, FIRST_DRAWS = 32, 64
"""In the first round."""
LEAST_DRAWS = 2
"""In a sampled scenario, so that it has a variance."""
USUAL_SCENARIOS = 128
"""So many are sampled before any gets more draws, since the variance between scenarios may lie in a few."""
BETWEEN_SHARE = 1 / 4
"""The most variance between scenarios, against that within them. It has few degrees of freedom and falls slowly."""
GROWTH = 2**0.5
"""Of the draws, in a round."""
FIRST_STAGE, STAGE_GROWTH = 700, 3.4
"""The draws at the first stage, and their growth from one to the next."""
BATCH = 256
"""Draws in one fit, whose time for each draw grows as the square of this."""
EVEN_SHARE = 0.3
"""Of the draws, spread evenly. The rest follow Neyman's allocation, which may miss what it has not seen."""
PRIOR_DRAWS = 8
"""A scenario's variance is shrunk towards the mean one by this many draws."""
MOST_STORED_CELLS, MOST_ROUND_CELLS, CHUNK_CELLS = 2**24, 2**22, 2**18
"""Scenarios times terms that a row holds; draws times players in a round; elements in a working array."""
FACTOR_ROWS = 64
"""Of the errors between scenarios. Those within one are nearly uncorrelated among the terms."""
FLIP_EVERY, LEAST_FLIPS, MOST_SEARCHES = 16, 16, 4
"""Which draws test the players that have had no effect so far, and how many failed tests a round follows up."""
ROUNDING = 1e-6
"""A move under this share of the largest total may be the model's rounding, which can depend on the batch."""

# The draws depend on the fits, whose rounding depends on the number of threads. One thread keeps runs repeatable.
_BLAS = ThreadpoolController().select(user_api="blas")


class PairedRun:
    def __init__(self, block: Block) -> None:
        self.rows = [_PairedRow(block, row) for row in range(len(block.seeds))]

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        rows = {row: self.rows[row] for row in np.flatnonzero(limits).tolist()}
        if due := [one for one in rows.values() if one.is_stage_due or one.has_full_batch]:
            with limited(_BLAS, 1):
                for one in due:
                    one.catch_up()
        return side_by_side({row: one.round(int(limits[row])) for row, one in rows.items()})

    def estimate(self, rows: Ints) -> Estimate:
        with limited(_BLAS, 1):
            return Estimate.stack([self.rows[row].estimate() for row in rows])

    def tries_at(self, rows: Ints, jumps: Floats) -> Floats:
        for row, jump in zip(rows, jumps, strict=True):
            self.rows[row].largest_jump = max(self.rows[row].largest_jump, jump)
        return np.array([[self.rows[row].n_tries] for row in rows])


class _PairedDraws(NamedTuple):
    places: Ints
    """Of their scenarios, in the sample."""
    coalitions: Bits
    gains: Floats


class _Batches(NamedTuple):
    """All that is kept of fitted batches. Each field has an entry for each sampled scenario."""

    counts: Floats
    weights: Floats
    sums: Floats
    """(scenarios, terms, outputs), weighted."""
    variances: Floats
    guesses: Floats
    """From the last batch, for the next."""

    def widened(self, n_scenarios: int) -> "_Batches":
        """A copy, with zeros for the scenarios that are new."""
        return _Batches._make(np.concatenate([a, np.zeros((n_scenarios - len(a), *a.shape[1:]))]) for a in self)


@dataclass(frozen=True)
class _SampleFit:
    """What the draws so far say. Arrays go by a scenario's place in the sample."""

    counts: Ints
    terms: Floats
    variances: Floats
    shared: SharedFit


class _PairedRow:
    def __init__(self, block: Block, row: int) -> None:
        assert block.estimand.pairs
        self.block, self.row, self.pairs = block, row, block.estimand.pairs
        self.rng, self.design = np.random.default_rng(int(block.seeds[row])), SharedDesign(block, row)
        n, n_outputs, weights = block.n_players, block.full.shape[1], block.scenarios.weights
        self.totals = block.full[row] - block.starts[row]

        # Scenarios whose prediction is far from the row's carry much of the variance.
        sizes = np.abs(self.totals).max(axis=1) + 1e-300
        self.importance = weights * (2 + sizes / (weights @ sizes))
        self.priorities = self.rng.random(len(weights)) / self.importance
        self.order = np.argsort(self.priorities, kind="stable")
        nothing = np.zeros((0, len(self.design.can_act), n_outputs))
        self.most_scenarios = min(len(weights), max(MOST_STORED_CELLS // np.prod(nothing.shape[1:]), FIRST_SCENARIOS))

        self.counts, self.wanted = np.zeros((2, 0), np.intp)
        """Draws, by a scenario's place in the sample."""
        self.depth = float(-(-FIRST_DRAWS // min(len(weights), FIRST_SCENARIOS)))
        """The mean number of draws that a scenario is meant to have."""
        self.full = _Batches(np.zeros(0), np.zeros(0), nothing, nothing, nothing)
        self.open = _PairedDraws(
            np.zeros(0, np.intp), np.zeros((0, n_words(n)), np.uint64), np.zeros((0, 2, n_outputs))
        )
        """The draws that are not yet in a full batch, sorted by place."""
        self.stage = self.latest = _SampleFit(
            self.counts, nothing, nothing, SharedFit(self.design, self.counts, nothing)
        )
        """The fit that gives the priors, and the last one made."""
        self.largest_jump = 0.0
        self.is_unseen = self.design.can_act[:n].copy()
        """The players that are not known to have changed a payoff."""
        self.n_flips = 0
        """How many tests in a row have found that they change nothing."""
        self.rounding = ROUNDING * np.abs(self.totals).max(axis=0)

    # Choosing and evaluating draws

    def round(self, limit: int) -> RowRound:
        if len(self.counts) == len(self.wanted) and (self.counts >= self.wanted).all():
            self.wanted = self._plan()
        n, counts = self.block.n_players, np.pad(self.counts, (0, len(self.wanted) - len(self.counts)))
        places = np.repeat(np.arange(len(counts)), self.wanted - counts)[: max(MOST_ROUND_CELLS // n, BATCH)]
        live = self.design.live(self.order[places])
        present = self._draw(live)
        kept = min(len(places), limit // 2)
        if kept and np.count_nonzero(places[:kept] == places[kept - 1]) + counts[places[kept - 1]] < LEAST_DRAWS:
            kept -= 1
        if not kept:
            return
        places, scenarios = places[:kept], self.order[places[:kept]]
        sides = pack(np.stack([present, live & ~present], axis=1)[:kept])
        payoffs = (yield scenarios.repeat(2), sides.reshape(2 * kept, -1)).reshape(kept, 2, -1)
        yield from self._find_effects(scenarios, sides[:, 0], payoffs[:, 0], limit - 2 * kept)
        self._add(_PairedDraws(places, sides[:, 0], payoffs - self.block.starts[self.row, scenarios, None]))

    def _plan(self) -> Ints:
        """The draws that each scenario will have after the next round."""
        n_sampled = len(self.counts)
        is_few = n_sampled < USUAL_SCENARIOS
        if n_sampled < self.most_scenarios and (is_few or self._needs_scenarios()):
            n_wanted = max(2 * n_sampled, FIRST_SCENARIOS) if is_few else int(GROWTH * n_sampled)
            return np.r_[self.counts, np.full(min(n_wanted, self.most_scenarios) - n_sampled, round(self.depth))]
        # Each scenario's variance for one draw, shrunk towards the mean. Those that the stage has not seen get that.
        counts, noise = np.zeros((2, n_sampled))
        counts[: len(self.stage.counts)] = self.stage.counts
        noise[: len(self.stage.counts)] = self.stage.variances.mean(axis=(1, 2)) * self.stage.counts
        usual = noise.sum() / max(len(self.stage.counts), 1) + 1e-300
        expansions = self._expansions(n_sampled)[0]
        neyman = expansions * np.sqrt((counts * noise + PRIOR_DRAWS * usual) / (counts + PRIOR_DRAWS))
        shares = n_sampled * (EVEN_SHARE * expansions / expansions.sum() + (1 - EVEN_SHARE) * neyman / neyman.sum())
        wanted = self.counts
        while wanted.sum() < (1 + GROWTH) / 2 * self.counts.sum():
            self.depth *= GROWTH
            wanted = np.maximum(_rounded(self.depth * shares), self.counts)
        return wanted

    def _needs_scenarios(self) -> bool:
        """Whether too much of the variance lies between them. Both parts are scaled from the stage's sample to this."""
        stage, n_sampled = self.stage, len(self.counts)
        if not len(stage.counts):
            return False
        (expansions, chances), (now, chances_now) = self._expansions(len(stage.counts)), self._expansions(n_sampled)
        unsure, excess = expansions**2 * (1 - chances), np.square(stage.terms - stage.shared.held_out) - stage.variances
        between = np.tensordot(unsure, excess, 1).max() * (now**2 @ (1 - chances_now)) / unsure.sum()
        within = np.tensordot(expansions**2, stage.variances, 1).max() * stage.counts.sum() / self.counts.sum()
        # The loop leaves room for a rule as large as the largest jump, in the scenarios not sampled.
        return bool(between + (self.largest_jump / n_sampled) ** 2 > BETWEEN_SHARE * within)

    def _draw(self, live: Masks) -> Masks:
        """A size by the design, and then so many of the live players at random."""
        n_live, sizes = live.sum(axis=1), np.zeros(len(live), np.intp)
        for count in np.unique(n_live[n_live > 1]).tolist():
            chances = size_design(self.block.index.name, self.pairs.index, count)[0].chances
            sizes[n_live == count] = self.rng.choice(count + 1, np.count_nonzero(n_live == count), p=chances)
        keys = self.rng.random(live.shape) + ~live
        return keys < np.take_along_axis(np.sort(keys, axis=1), sizes[:, None], axis=1)

    def _find_effects(self, scenarios: Ints, coalitions: Bits, payoffs: Floats, limit: int) -> RowRound:
        """Flip all the unseen players at once in some draws. Where the payoff moves, flip them one by one."""
        tests = np.arange(0, len(scenarios), min(FLIP_EVERY, max(len(scenarios) // LEAST_FLIPS, 1)))[:limit]
        if not (self.is_unseen.any() and len(tests)):
            return
        live = self.block.differs(np.full(len(tests), self.row), scenarios[tests])
        flipped = yield scenarios[tests], (coalitions[tests] ^ pack(self.is_unseen)) & live
        limit -= len(tests)
        failed = np.flatnonzero((np.abs(flipped - payoffs[tests]) > self.rounding).any(axis=1))
        self.n_flips = 0 if len(failed) else self.n_flips + len(tests)
        for at in failed[:: len(failed) // MOST_SEARCHES + 1]:
            players = np.flatnonzero(self.is_unseen & unpack(live[at], self.block.n_players))
            if not 0 < len(players) <= limit:
                continue
            # A walk from the draw to its flip, so that some step must account for the move.
            steps = pack(np.logical_or.accumulate(players[:, None] == np.arange(self.block.n_players)))
            walked = yield scenarios[tests[at]].repeat(len(players)), coalitions[tests[at]] ^ steps
            moves = np.diff(walked, axis=0, prepend=payoffs[tests[at], None])
            self.is_unseen[players] = (np.abs(moves) <= self.rounding).all(axis=1)
            limit -= len(players)

    # Fitting

    def _add(self, new: _PairedDraws) -> None:
        counts = np.bincount(new.places, minlength=len(self.counts))
        self.counts = counts + np.pad(self.counts, (0, len(counts) - len(self.counts)))
        jumps = new.gains.sum(axis=1) - self.totals[self.order[new.places]]
        self.largest_jump = max(self.largest_jump, np.abs(jumps).max())
        by_place = np.argsort(np.r_[self.open.places, new.places], kind="stable")
        self.open = _PairedDraws._make(np.concatenate(both)[by_place] for both in zip(self.open, new, strict=True))

    @property
    def has_full_batch(self) -> bool:
        return bool((np.bincount(self.open.places) >= BATCH).any())

    @property
    def is_stage_due(self) -> bool:
        return bool(self.counts.sum() >= max(FIRST_STAGE, STAGE_GROWTH * self.stage.counts.sum()))

    def catch_up(self) -> None:
        """Make the fits that are due before a round."""
        self._fit_full_batches()
        if self.is_stage_due:
            self.stage = self._fit()

    def _fit_full_batches(self) -> None:
        """A full batch is fitted once and then forgotten, which bounds the memory."""
        draws, waiting = self.open, np.arange(len(self.open.places))
        while ((n_open := np.bincount(draws.places[waiting])) >= BATCH).any():
            picks = (n_open.cumsum() - n_open)[n_open >= BATCH, None] + np.arange(BATCH)
            self.full = self.full.widened(len(self.counts))
            self._fit_batches(self.full, draws, waiting[picks])
            waiting = np.delete(waiting, picks)
        self.open = _PairedDraws._make(field[waiting] for field in draws)

    def _fit(self) -> _SampleFit:
        if self.latest.counts is not self.counts:
            self.latest = self.stage  # which frees the memory of any later fit
            self._fit_full_batches()
            batches, n_open = self.full.widened(len(self.counts)), np.bincount(self.open.places)
            for size in np.unique(n_open[n_open >= LEAST_DRAWS]).tolist():
                self._fit_batches(batches, self.open, (n_open.cumsum() - size)[n_open == size, None] + np.arange(size))
            terms, variances, weights = batches.sums, batches.variances, batches.weights[:, None, None]
            terms /= weights
            variances /= weights**2
            self.latest = _SampleFit(
                self.counts, terms, variances, SharedFit(self.design, self.order[: len(terms)], terms)
            )
        return self.latest

    def _fit_batches(self, batches: _Batches, draws: _PairedDraws, picks: Ints) -> None:
        """Add to `batches` one more for each line of `picks`, which holds the numbers of some of a scenario's draws."""
        n, size, places = self.block.n_players, picks.shape[1], draws.places[picks[:, 0]]
        live = self.design.live(self.order[places])
        # Later batches start from a better guess, so they weigh more.
        weights = size * np.sqrt(1 + batches.counts[places])
        alone = live.sum(axis=1) < 2  # a single live player gets the whole total
        totals = self.totals[self.order[places[alone]], None]
        batches.sums[places[alone], :n] += (weights[:, None] * live)[alone, :, None] * totals
        many, step = np.flatnonzero(~alone), max(CHUNK_CELLS // (max(size, n) * n), 1)
        for part in (many[start : start + step] for start in range(0, len(many), step)):
            at, weight, present = places[part], weights[part, None], unpack(draws.coalitions[picks[part]], n)
            scenarios, n_earlier = self.order[at], batches.counts[at]
            gaps, guesses = self.design.gaps(scenarios), self.stage.shared.guesses(at, scenarios)
            guesses[n_earlier > 0] = batches.guesses[at[n_earlier > 0]]
            for output in range(guesses.shape[2]):
                totals, gains = self.totals[scenarios, output], draws.gains[picks[part], :, output]
                metric = self.stage.shared.metric(at, gaps, output)
                found = fit_batch(
                    ScenarioDraws(live[part], gaps, totals, present, gains),
                    BatchPrior(self.design.square(guesses[..., output]), metric, 1 + n_earlier),
                    self.block.index.name,
                    self.pairs.index,
                )
                batches.sums[at, :, output] += weight * self.design.flat(found.mean)
                batches.variances[at, :, output] += weight**2 * self.design.flat(found.variance)
                batches.guesses[at, :, output] = self.design.flat(found.guess)
        batches.counts[places] += 1
        batches.weights[places] += weights

    # Estimating

    def _expansions(self, n_sampled: int) -> tuple[Floats, Floats]:
        """w / q and q, for a sample of so many scenarios."""
        sampled, rest = np.split(self.order, [n_sampled])
        chances = np.minimum(self.importance[sampled] * (self.priorities[rest[0]] if len(rest) else np.inf), 1)
        return self.block.scenarios.weights[sampled] / chances, chances

    @property
    def n_tries(self) -> float:
        """A rule shows in about a third of its scenario's draws, and never in a scenario that is not sampled."""
        in_draws = 1 / float(3 * self._expansions(len(self.counts))[0] ** 2 @ (1 / self.counts))
        return min(in_draws, len(self.counts)) if len(self.counts) < len(self.order) else in_draws

    def estimate(self) -> Estimate:
        block, n, fit = self.block, self.block.n_players, self._fit()
        expansions, chances = (array[:, None, None] for array in self._expansions(len(self.counts)))
        residuals = fit.terms - fit.shared.held_out
        values = (expansions * residuals).sum(axis=0) + fit.shared.mean
        errors, within = expansions * np.sqrt(1 - chances) * residuals, expansions**2 * chances * fit.variances
        variance = (errors**2 + within).sum(axis=0)
        # Satterthwaite's degrees of freedom. One scenario's residual has one, and a batch one fewer than its draws.
        uncertainty = (errors**4 + within**2 / (self.counts[:, None, None] - 1)).sum(axis=0)
        dof = np.divide(variance**2, uncertainty, out=np.full_like(variance, np.inf), where=uncertainty > 0)
        factor = np.pad(errors, ((0, -len(errors) % FACTOR_ROWS), (0, 0), (0, 0)))
        factor = factor.reshape(-1, FACTOR_ROWS, *values.shape).sum(axis=0)

        n_draws, jump = self.counts.sum(), np.abs(values[:n]).max(axis=0)
        if self.n_flips:
            is_zero = np.r_[self.is_unseen, self.is_unseen[self.design.first] | self.is_unseen[self.design.second]]
            variance[is_zero] = np.minimum(values**2 + variance, rare_event_variance(jump, self.n_flips))[is_zero]
            values[is_zero], factor[:, is_zero] = 0, 0
        if block.index.name == "shapley":
            shares = variance[:n] * ~(self.is_unseen[:, None] & (self.n_flips > 0)) + 1e-300 * (values[:n] != 0)
            gap = block.full[self.row] - block.empty[self.row] - values[:n].sum(axis=0)
            values[:n] += gap * np.divide(shares, shares.sum(axis=0), out=np.zeros_like(shares), where=shares > 0)
        rare = rare_event_variance(jump, n_draws) * self.design.can_act[:, None]
        found = Estimate(values, variance, dof, factor, np.array(False)).plus(rare, np.full_like(rare, np.inf))
        found = replace(found, dof=np.minimum(found.dof + 2, n_draws))
        low, high = np.sort(self.pairs.members, axis=1).T
        return found.of_terms(np.r_[:n, n + low * (2 * n - low - 3) // 2 + high - 1])


def _rounded(counts: Floats) -> Ints:
    """To a few sizes, so that many scenarios are fitted at once: powers of the growth, and then whole batches."""
    powers = GROWTH ** np.round(np.log(counts.clip(LEAST_DRAWS)) / np.log(GROWTH))
    return np.where(counts < BATCH, np.round(powers), BATCH * np.round(counts / BATCH)).astype(np.intp)
