"""Finds out whether players who have shown no effect have one. Until they do, their values are exactly zero."""

from typing import NamedTuple

import numpy as np

from shapband.core.protocol import Request, Round
from shapband.estimators.permutation.guards import Guards
from shapband.estimators.permutation.layout import RowLayouts
from shapband.estimators.permutation.sampling import affordable
from shapband.estimators.permutation.sweep import Evaluated
from shapband.estimators.strata import request_length
from shapband.support.arrays import Bits, Floats, Ints, Masks, count_bits, pack, unpack

_FIRST_TIME, _GROWTH, _LONGEST_WAIT = 32.0, 1.5, 4096
"""The time of the first probes; the wait for the next, as a share of the time so far; and its limit, which bounds the
memory. Fixed times keep a run the start of a longer one."""
_ALL_UNTIL = 80
"""Until this time every portion gives a probe, and then every second one."""
_SEARCH_SHARE = 0.25
"""Of a row's recent evaluations: the most that go on finding out which player moved a payoff."""


class _Known(NamedTuple):
    """Evaluations that probes can start from."""

    rows: Ints
    scenarios: Ints
    coalitions: Bits
    payoffs: Floats

    def select(self, kept: Masks | Ints | slice) -> "_Known":
        return _Known._make(np.asarray(field)[kept] for field in self)


class Probes:
    """A probe flips all of a row's unseen players at once, in a coalition whose payoff is known."""

    def __init__(self, guards: Guards, layouts: RowLayouts) -> None:
        self.guards, self.layouts = guards, layouts
        self.times = np.full(len(guards.seen), _FIRST_TIME)
        """Of each row's next probes. Infinite once it has no unseen players."""
        self.candidates: list[_Known] = []
        self._retire()

    def note(self, evaluated: Evaluated) -> None:
        times = self.times[evaluated.rows]
        is_probed = ((evaluated.scenarios + evaluated.numbers) & 1 == 0) | (times <= _ALL_UNTIL)
        if len(portions := (is_probed & (times < np.inf)).nonzero()[0]):
            rows, scenarios, at = evaluated.rows[portions], evaluated.scenarios[portions], evaluated.edges[portions]
            self.candidates.append(_Known(rows, scenarios, evaluated.coalitions[at, 0], evaluated.payoffs[at, 0]))

    def run(self, due: Masks, left: Ints) -> Round:
        """Probe the rows that are `due`. What it costs is taken off `left`."""
        guards, n_rows, n = self.guards, len(due), self.layouts.block.n_players
        most_flips = np.maximum(
            _SEARCH_SHARE * np.minimum(self.times, _LONGEST_WAIT) * self.layouts.dealer.portion_costs, n
        )
        self.times[due] += np.minimum(_GROWTH * self.times[due], _LONGEST_WAIT)
        if not self.candidates:
            return
        known = _Known._make(map(np.concatenate, zip(*self.candidates, strict=True)))
        is_due = due[known.rows]
        self.candidates, chosen = [known.select(~is_due)], is_due.nonzero()[0]
        known = known.select(chosen[known.rows[chosen].argsort(kind="stable")])
        flipped = self.layouts.differs(known.rows, known.scenarios) & pack(~guards.seen)[known.rows]
        costs = np.asarray(flipped.any(axis=1), np.intp)
        kept = np.arange(len(costs))[affordable(costs, known.rows, left)]
        guards.n_probes += np.bincount(known.rows[kept], minlength=n_rows)
        if not len(kept := kept[costs[kept] > 0]):
            return
        known, flipped = known.select(kept), flipped[kept]
        changes = (yield Request(known.rows, known.scenarios, known.coalitions ^ flipped)) - known.payoffs
        left -= np.bincount(known.rows, minlength=n_rows)

        if (moved := guards.exceeds_rounding(known.rows, changes)).any():
            yield from self._locate(known.select(moved), flipped[moved], most_flips.astype(np.intp), left)

    def _locate(self, known: _Known, flipped: Bits, most_flips: Ints, left: Ints) -> Round:
        """Flip one by one the players who moved these payoffs together."""
        guards, n = self.guards, self.layouts.block.n_players
        kept = np.arange(len(flipped))[affordable(count_bits(flipped), known.rows, np.minimum(most_flips, left))]
        probes, players = np.nonzero(unpack(flipped[kept], n))
        for start in range(0, len(probes), request_length(n)):
            part = slice(start, start + request_length(n))
            singles, single = known.select(kept[probes[part]]), players[part]
            singles.coalitions[np.arange(len(single)), single >> 6] ^= np.uint64(1) << (single & 63).astype(np.uint64)
            changes = (yield Request(singles.rows, singles.scenarios, singles.coalitions)) - singles.payoffs
            left -= np.bincount(singles.rows, minlength=len(left))
            moved = guards.exceeds_rounding(singles.rows, changes)
            guards.seen[singles.rows[moved], single[moved]] = True
            guards.has_unlocated_effect[singles.rows[moved]] = False
        # A probe that was not searched may have been moved by anyone, unless all of its players have now been seen.
        is_open = count_bits(flipped & pack(~guards.seen)[known.rows]) > 0
        is_open[kept] = ~(flipped[kept] & pack(guards.seen)[known.rows[kept]]).any(axis=1)
        guards.has_unlocated_effect[known.rows[is_open]] = True
        self._retire()

    def _retire(self) -> None:
        self.times[(self.guards.seen | ~self.guards.possible).all(axis=1)] = np.inf
