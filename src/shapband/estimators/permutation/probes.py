"""Finds out whether players who have shown no effect have one. Until they do, their values are exactly zero."""

from collections.abc import Generator

import numpy as np

from shapband.estimators.permutation.guards import Guards
from shapband.estimators.permutation.sweep import Evaluated, RowPlan
from shapband.support.arrays import Bits, Floats, Ints, Masks, pack, unpack

_FIRST_TIME, _GROWTH = 32.0, 2.5
"""The time of the first probes, and the factor to each next. Fixed times keep a run the start of a longer one."""
_ALL_UNTIL = 80
"""Until this time every portion gives a probe, and then every second one."""
_SEARCH_SHARE = 0.25
"""Of a row's evaluations: the most that go on finding out which player moved a payoff."""


class Probes:
    """Of one row. A probe flips all unseen players at once, in a coalition whose payoff is known."""

    def __init__(self, guards: Guards, plan: RowPlan) -> None:
        self.guards, self.plan, self.time = guards, plan, _FIRST_TIME
        self.candidates: list[tuple[Ints, Bits, Floats]] = []
        """Scenarios, coalitions and payoffs."""

    @property
    def unseen(self) -> Masks:
        return self.guards.possible[self.plan.row] & ~self.guards.seen[self.plan.row]

    def note(self, evaluated: Evaluated) -> None:
        portions = evaluated.portions
        is_probed = ((portions.scenarios + portions.numbers) % 2 == 0) | (self.time <= _ALL_UNTIL)
        at = (portions.counts.cumsum() - portions.counts)[is_probed]
        self.candidates.append((evaluated.scenarios[at], evaluated.coalitions[at, 0], evaluated.payoffs[at, 0]))

    def run(self, limit: int) -> Generator[tuple[Ints, Bits], Floats, int]:
        """Where a probe moves a payoff, its players are flipped one by one. Returns the evaluations."""
        guards, row, n = self.guards, self.plan.row, self.plan.block.n_players
        most_flips = max(int(_SEARCH_SHARE * self.time * self.plan.portion_cost), n)
        candidates, self.candidates, self.time = self.candidates, [], self.time * _GROWTH
        if not candidates:
            return 0
        scenarios, coalitions, payoffs = (np.concatenate(each) for each in zip(*candidates, strict=True))
        flipped = self.plan.differs(scenarios) & pack(self.unseen)
        wanted = np.flatnonzero(flipped.any(axis=1))
        kept = wanted[:limit]
        guards.n_probes[row] += len(scenarios) - len(wanted) + len(kept)
        if not len(kept):
            return 0
        changes = (yield scenarios[kept], coalitions[kept] ^ flipped[kept]) - payoffs[kept]

        affordable = min(most_flips, limit - len(kept))
        moved = kept[guards.exceeds_rounding(np.array(row), changes)]
        n_flips = np.bitwise_count(flipped[moved]).sum(axis=1, dtype=np.intp)
        guards.has_unlocated_effect[row] = n_flips.sum() > affordable
        moved = moved[n_flips.cumsum() - n_flips < affordable]
        probes, players = (each[:affordable] for each in np.nonzero(unpack(flipped[moved], n)))
        if len(probes := moved[probes]):
            singles = coalitions[probes]
            singles[np.arange(len(probes)), players >> 6] ^= np.uint64(1) << (players & 63).astype(np.uint64)
            changes = (yield scenarios[probes], singles) - payoffs[probes]
            guards.seen[row, players[guards.exceeds_rounding(np.array(row), changes)]] = True
        return len(kept) + len(probes)
