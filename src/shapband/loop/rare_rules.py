"""Looks for rules in a table's model that few background rows trigger, before a row may stop on its goal.

A run that has not drawn such a row looks precise and is wrong. A rule shows as an interaction: for a background row b
and any coalition S, an additive model has

    jump = v_b(S) + v_b(not S) - v_b(everyone) - v_b(nobody) = 0,

and a rule of two conditions that S parts makes this the rule's size. The search finds the largest jump J. After m draws
a rule that one draw in m triggers may still be unseen, so (J / m)^2 is added to the variances. A large rule therefore
keeps the run going until the ordinary draws have met it often enough to measure it.
"""

import numpy as np

from shapband.core.protocol import Block, BlockRun, CountingDraws, Estimate, Pairing, Request, Round, Scenarios
from shapband.support.arrays import Bits, Floats, Ints, pack, scramble

_SWEPT_IN_FULL = 128
"""Up to this many background rows, every two players are parted in every row. More rows share the same effort."""
_RARE = 0.1
_MOST_VALUES = 64
"""A player with at most this many values is searched at each one that is rare, and any other at its extremes."""


class RuleSearch:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.done = np.zeros(len(block.seeds), bool)
        self.jumps = np.zeros(block.full.shape)
        """(rows, outputs)."""

    def round(self, run: BlockRun, rows: Ints, limits: Ints) -> Round:
        """Search those of `rows` whose limits cover a whole search. The run's own pairs may do for a part of it."""
        block = self.block
        scenarios, coalitions, enough = _design(block.scenarios, block.n_players)
        wanted = np.ones((len(rows), len(scenarios)), bool)
        if isinstance(run, Pairing):
            for place, row in enumerate(rows.tolist()):
                n_pairs, self.jumps[row] = run.parted(row)
                wanted[place] = n_pairs[scenarios] < enough
        places, at = np.nonzero(wanted)
        owners = rows[places]
        live = block.differs(owners, scenarios[at])
        inside, outside = live & coalitions[at], live & ~coalitions[at]
        kept = np.asarray(inside.any(axis=1) & outside.any(axis=1))
        affordable = 2 * np.bincount(owners[kept], minlength=len(limits)) <= limits
        kept &= affordable[owners]
        if kept.any():
            owners, scenarios = owners[kept], scenarios[at[kept]]
            sides = np.stack([inside[kept], outside[kept]], axis=1).reshape(-1, live.shape[1])
            payoffs = yield Request(owners.repeat(2), scenarios.repeat(2), sides)
            jumps = payoffs[::2] + payoffs[1::2] - block.full[owners] - block.starts[owners, scenarios]
            firsts = np.flatnonzero(np.diff(owners, prepend=-1))
            largest = np.maximum.reduceat(np.abs(jumps), firsts)
            self.jumps[owners[firsts]] = np.maximum(self.jumps[owners[firsts]], largest)
        self.done[rows] = affordable[rows]

    def widen(self, run: BlockRun, estimate: Estimate, rows: Ints, evaluations: Ints) -> Estimate:
        """A player who differs in no background row stays exactly zero."""
        if not self.done[rows].any():
            return estimate
        # Two lower bounds on the draws: the degrees of freedom, and what draws of four evaluations a term would be.
        n_draws = np.maximum(estimate.dof + 1, evaluations[:, None, None] / (4 * self.block.estimand.n_terms))
        if isinstance(run, CountingDraws):
            tries = run.tries_at(rows, self.jumps[rows].max(axis=1))[..., None]
            n_draws = np.where(np.isnan(tries), n_draws, tries)
        jumps = self.jumps[rows] * self.done[rows, None]
        return estimate.plus((estimate.variance > 0) * (jumps[:, None] / n_draws) ** 2)


def _design(scenarios: Scenarios, n_players: int) -> tuple[Ints, Bits, Floats]:
    """The background rows to search, which all rows share; for each, one side of a pair of coalitions; and how many
    random pairs there would do as well. Twice as many part nearly every two players, at many more sizes."""
    if "rule search" not in scenarios.memo:
        swept, halves = _sweep(len(scenarios.weights), n_players)
        unusual, players = _unusual(scenarios, max(len(swept), 2**21 // n_players))
        singles = pack(players[:, None] == np.arange(n_players))
        enough = np.concatenate([2 * np.bincount(swept)[swept], np.full(len(unusual), np.inf)])
        scenarios.memo["rule search"] = np.concatenate([swept, unusual]), np.concatenate([halves, singles]), enough
    return scenarios.memo["rule search"]


def _sweep(n_scenarios: int, n_players: int) -> tuple[Ints, Bits]:
    """Each background row numbers the players in an order of its own, and each binary digit of those numbers makes a
    coalition. Any two players differ in some digit."""
    n_digits = (n_players - 1).bit_length()
    digits, turns = np.divmod(np.arange(n_digits * min(n_scenarios, _SWEPT_IN_FULL)), n_scenarios)
    order = np.argsort(scramble(np.arange(n_scenarios, dtype=np.uint64)))[: len(turns)]
    numbers = np.random.default_rng(0).permuted(np.tile(np.arange(n_players, dtype=np.int32), (len(order), 1)), axis=1)
    halves = np.concatenate(
        [pack(numbers[turns[digits == digit]] >> digit & 1 == 1) for digit in range(digits[-1] + 1)]
    )
    return order[turns], halves


def _unusual(scenarios: Scenarios, most: int) -> tuple[Ints, Ints]:
    """Background rows that hold a player's extreme or rare values, and those players; at most `most`, rarest first.

    The player alone takes that row's value, so the explained row supplies any number of further conditions.
    """
    if scenarios.levels is None:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    # A run of equal levels in a sorted column is one value.
    order = scenarios.levels.T.argsort(axis=1)
    levels, is_first = np.take_along_axis(scenarios.levels.T, order, axis=1), np.ones(order.shape, bool)
    is_first[:, 1:] = levels[:, 1:] != levels[:, :-1]
    firsts = np.flatnonzero(is_first)
    players, shares = firsts // order.shape[1], np.add.reduceat(scenarios.weights[order].ravel(), firsts)
    counts = np.bincount(players)
    ranks, n_values = np.arange(len(firsts)) - (counts.cumsum() - counts)[players], counts[players]
    # A missing value lies below all numbers, so the lowest number may be the second value.
    is_extreme = (ranks < 2) | (ranks == n_values - 1)
    wanted = np.flatnonzero((n_values > 1) & (is_extreme | ((shares < _RARE) & (n_values <= _MOST_VALUES))))
    rarest = wanted[np.argsort(shares[wanted].round(12), kind="stable")[:most]]
    return np.minimum.reduceat(order.ravel(), firsts)[rarest], players[rarest]
