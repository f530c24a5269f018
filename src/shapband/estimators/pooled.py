"""A method run on one background row at a time, and averaged over the rows drawn.

On a table's mean game one coalition costs the whole background. Here it costs one model row, and the error bar comes
from the spread of the draws, so it covers the choice of background rows as well as the choice of coalitions.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import numpy as np

from shapband.core.protocol import Block, BlockRun, Estimate, Estimator, Request, Round, Scenarios
from shapband.estimators.draws import Designer, DrawRule, Gains, NeymanPilot, RelabelledDesign, to_unit_interval
from shapband.estimators.strata import GROWTH, request_length
from shapband.estimators.variance import ErrorTerms, restore_total, with_floor
from shapband.support.arrays import SPLITMIX_STEP, Bits, Floats, Ints, Masks, n_words, scramble, unpack

LEAST_DRAWS, FIRST_DRAWS = 4, 30
"""The fewest draws that give an interval, and those before a goal is first checked: with fewer, runs stop by luck."""
ROUND_COST = 2**16
"""Evaluations, and draws times players, at which a row's rounds stop growing."""
MOST_CELLS = 2**21
"""Slots times players, which bounds a row's memory."""
BIN_BITS, DRAWS_PER_BIN = 5, 8
"""Post-stratification uses up to 32 quantile bins, of about 8 draws or more each."""
MOST_DESIGN_CELLS = 2**26
"""Coalitions times players in the design of a draw, which is held whole."""
LEAST_REVISITS = 16
"""The degrees of freedom from which the variance within slots is trusted."""


class Method(Designer, Protocol):
    name: ClassVar[str]
    indices: ClassVar[tuple[str, ...]]

    def least_coalitions(self, n_players: int) -> int: ...


@dataclass(frozen=True)
class Pooled(Estimator):
    """`inner` is `MonteCarlo`, `Complementary`, `Neyman`, `Kernel` or `Gains`."""

    inner: Method | Gains

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.inner.name)
        object.__setattr__(self, "indices", self.inner.indices)
        object.__setattr__(self, "uses_endpoints", not isinstance(self.inner, Gains))

    def least(self, block: Block) -> Ints:
        if self._is_too_wide(block.n_players):
            widest = max(np.bitwise_count(block.differences(row)).sum(axis=1).max() for row in range(len(block.seeds)))
            if self._is_too_wide(int(widest)):
                raise ValueError(
                    f"method={self.name!r} would run on one background row at a time here, with memory that grows with "
                    f"the square of the players, and {widest:,} are too many. Use method='auto', or group them."
                )
        return PooledRun(block, self._rule(block)).least()

    def _is_too_wide(self, width: int) -> bool:
        return not isinstance(self.inner, Gains) and self.inner.least_coalitions(width) * width > MOST_DESIGN_CELLS

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        held = min(n_scenarios * n_players, MOST_CELLS) + 256 * n_players
        return 16 * (held * n_outputs + max(ROUND_COST, 512 * n_players) * (n_words(n_players) + 2 + n_outputs))

    def begin(self, block: Block) -> BlockRun:
        return PooledRun(block, self._rule(block))

    def _rule(self, block: Block) -> DrawRule:
        if isinstance(self.inner, Gains):
            return self.inner
        rule = NeymanPilot(self.inner) if self.name == "neyman" else RelabelledDesign(self.inner)
        return block.scenarios.memo.setdefault(f"designs {self.inner} {block.index.weights.tobytes().hex()}", rule)


@dataclass(frozen=True)
class MarginalContributions(Pooled):
    """Any index from each player's own gains, v(S + i) - v(S), on coalitions whose sizes are drawn by its weights.

    It has no settings. A draw costs 2 (d + 1) evaluations for d players that can change the payoff, and the least
    budget is four draws. A player that never matters gets exactly 0. `auto` uses it for Banzhaf values and custom
    weights, on tables and on very wide games.

    Examples
    --------
    >>> import shapband
    >>> method = shapband.MarginalContributions()
    >>> result = shapband.estimate(lambda masks: masks[:, 0] * 3, 20, method=method, index="banzhaf", budget=400)
    >>> result.values[:2].tolist()
    [3.0, 0.0]
    """

    name: ClassVar[str] = Gains.name
    indices: ClassVar[tuple[str, ...]] = Gains.indices
    inner: Gains = field(default=Gains(), init=False, repr=False)


class PooledRun:
    """A draw's scenario and coalitions follow from the row's seed and the draw's number."""

    def __init__(self, block: Block, rule: DrawRule) -> None:
        self.block, self.rules = block, [rule] * len(block.seeds)
        self.means = [ScenarioMean(block.scenarios, block.n_players, int(seed)) for seed in block.seeds]

    def least(self) -> Ints:
        return np.array([self._next(row, LEAST_DRAWS)[-1].sum() for row in range(len(self.means))])

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        block, planned = self.block, []
        for row in np.flatnonzero(limits > 0).tolist():
            done = self.means[row].count
            wanted = min(int(GROWTH * done) + 1, 4 * ROUND_COST // block.n_players + 1) if done else FIRST_DRAWS
            scenarios, differs, keys, costs = self._next(row, wanted)
            allowed = min(limits[row], max(ROUND_COST, costs[:FIRST_DRAWS].sum()))
            if kept := np.searchsorted(costs.cumsum(), allowed, "right"):
                plan = self.rules[row].plan(differs[:kept], keys[:kept], block.index)
                planned.append((row, scenarios[:kept], plan))
        if not planned:
            return
        costs = np.array([len(plan.draws) for *_, plan in planned])
        rows, offsets = np.repeat([row for row, *_ in planned], costs), costs.cumsum() - costs
        drawn = np.concatenate([scenarios[plan.draws] for _, scenarios, plan in planned])
        answers, step = [], request_length(block.n_players)
        for start in range(0, len(rows), step):
            bounds = np.maximum([start, start + step] - offsets[:, None], 0).tolist()
            bits = [plan.coalitions(slice(*bound)) for (*_, plan), bound in zip(planned, bounds, strict=True)]
            answers.append(
                (yield Request(rows[start : start + step], drawn[start : start + step], np.concatenate(bits)))
            )
        payoffs = np.concatenate(answers)
        for (row, scenarios, plan), part in zip(planned, np.split(payoffs, offsets[1:]), strict=True):
            starts = block.starts[row, scenarios]
            self.means[row].add(scenarios, plan.combine(part - starts[plan.draws], block.full[row] - starts))
            if isinstance(rule := self.rules[row], NeymanPilot) and self.means[row].count >= FIRST_DRAWS:
                self.rules[row] = rule.allocate(plan, part, block.n_players)

    def estimate(self, rows: Ints) -> Estimate:
        return Estimate.stack([self._estimate(row) for row in rows])

    def _estimate(self, row: int) -> Estimate:
        mean = self.means[row]
        found = mean.estimate()
        if self.block.index.name == "shapley":
            found = restore_total(found, self.block.full[row] - self.block.empty[row])
        # One draw, as large as the largest seen, stands for the rare events that have not been.
        return with_floor(found, (mean.largest / mean.count) ** 2)

    def _next(self, row: int, count: int) -> tuple[Ints, Masks, Bits, Ints]:
        """The scenarios, differing players, random keys and costs of the row's next draws."""
        n, numbers = self.block.n_players, self.means[row].count + np.arange(count)
        counters = np.arange(numbers[0] * (n + 2), (numbers[-1] + 1) * (n + 2), dtype=np.uint64).reshape(count, n + 2)
        keys = scramble(self.block.seeds[row] + counters * SPLITMIX_STEP)
        scenarios = self.means[row].choose(numbers, to_unit_interval(keys[:, 0]))
        differs = unpack(self.block.differs(np.full(count, row), scenarios), n)
        return scenarios, differs, keys[:, 1:], self.rules[row].costs(differs.sum(axis=1), self.block.index)


class ScenarioMean:
    """The mean of draws over a weighted background, with as little noise from the choice of rows as they allow.

    The background's weight is cut into K equal slots, which are visited in a random order, over and over. Until each
    has had its visit, a player's draws are post-stratified by its own background value. After that the slots are
    strata: the variance is s^2 / K^2 times the sum over slots of 1 / visits, where s^2 is pooled within slots. None of
    it comes from the background, if the rows weigh the same and have a slot each.
    """

    def __init__(self, scenarios: Scenarios, n_players: int, seed: int) -> None:
        self.scenarios, self.count = scenarios, 0
        n_rows = len(scenarios.weights)
        n_slots = max(min(n_rows * -(-LEAST_REVISITS // n_rows), MOST_CELLS // n_players), LEAST_REVISITS)
        self.order = np.random.default_rng(seed).permutation(n_slots)

    def choose(self, numbers: Ints, chances: Floats) -> Ints:
        """The scenarios of the draws with these numbers, given a uniform number for each."""
        memo = self.scenarios.memo
        if "pooled edges" not in memo:
            memo["pooled edges"] = self.scenarios.weights.cumsum()[:-1]
        points = (self.order[numbers % len(self.order)] + chances) / len(self.order)
        return np.searchsorted(memo["pooled edges"], points, "right")

    def add(self, scenarios: Ints, draws: Floats) -> None:
        """The next draws, (draws, players, outputs)."""
        if not self.count:
            self.visited, self.means = scenarios[:0], draws[:0]
            self.within, self.largest = ErrorTerms(draws.shape[1:]), np.zeros(draws.shape[2])
        self.largest = np.maximum(self.largest, np.abs(draws).max(axis=(0, 1)))
        steps = []
        while len(draws):
            visits, slot = divmod(self.count, len(self.order))
            part, draws = np.split(draws, [len(self.order) - slot])
            if visits:
                # Welford's update: each step is an independent sample of the noise within a slot.
                means = self.means[slot : slot + len(part)]
                steps.append((part - means) * np.sqrt(visits / (visits + 1)))
                means += (part - means) / (visits + 1)
            else:
                self.visited = np.concatenate([self.visited, scenarios[: len(part)]])
                self.means = np.concatenate([self.means, part])
            self.count += len(part)
        if steps:
            self.within.add(np.concatenate(steps))

    def estimate(self) -> Estimate:
        n_slots, revisits = len(self.order), self.count - len(self.order)
        if revisits < LEAST_REVISITS:
            return self._post_stratified()
        visits, ahead = divmod(self.count, n_slots)
        scale = (ahead / (visits + 1) + (n_slots - ahead) / visits) / (revisits * n_slots**2)
        found = self.within.estimate(self.means.mean(axis=0))
        return replace(found, variance=found.variance * scale, factor=found.factor * np.sqrt(scale))

    def _post_stratified(self) -> Estimate:
        """The mean, plus the sum over bins of (mass - share of the draws) (bin's mean - mean) (Holt and Smith 1979)."""
        count, n_players, _ = self.means.shape
        values = self.means.mean(axis=0)
        residuals, inflation = self.means - values, np.full((count, n_players), count / (count - 1))
        bits = min((count // (2 * DRAWS_PER_BIN)).bit_length(), BIN_BITS)
        if self.scenarios.levels is not None and bits and count < len(self.order):
            codes, masses = _bins(self.scenarios)
            masses = masses.reshape(n_players << bits, -1).sum(axis=1)
            cells = ((codes[self.visited] >> (BIN_BITS - bits)) + (np.arange(n_players) << bits)).ravel()
            members = np.bincount(cells, minlength=len(masses))
            # Which bins count is settled by their mass, not their luck, which would bias the mean.
            used = (masses * count >= 0.7 * DRAWS_PER_BIN) & (members > 1)
            by_output = residuals.reshape(len(cells), -1).T
            sums = np.transpose([np.bincount(cells, column, len(masses)) for column in by_output])
            bin_means = sums * (used / np.maximum(members, 1))[:, None]
            values += (bin_means * (masses - members / count)[:, None]).reshape(n_players, 1 << bits, -1).sum(axis=1)
            residuals -= bin_means[cells].reshape(residuals.shape)
            weight = np.where(used, (masses * count) ** 2 / np.maximum(members * (members - 1), 1), count / (count - 1))
            inflation = weight[cells].reshape(inflation.shape)
        found = ErrorTerms(values.shape).add(residuals * (np.sqrt(inflation) / count)[..., None]).estimate(values)
        return replace(found, dof=np.minimum(found.dof, count - 1))


def _bins(scenarios: Scenarios) -> tuple[np.ndarray, Floats]:
    """Each scenario's quantile bin for each player, (scenarios, players), and the bins' weights, (players, bins)."""
    if "pooled bins" not in scenarios.memo:
        assert scenarios.levels is not None
        n_bins, codes, masses = 2**BIN_BITS, [], []
        for column in scenarios.levels.T:
            _, level = np.unique(column, return_inverse=True)
            weights = np.bincount(level, scenarios.weights)
            codes.append(np.minimum((weights.cumsum() - weights / 2) * n_bins, n_bins - 1).astype(np.uint8)[level])
            masses.append(np.bincount(codes[-1], scenarios.weights, n_bins))
        scenarios.memo["pooled bins"] = np.column_stack(codes), np.array(masses)
    return scenarios.memo["pooled bins"]
