"""Runs that each look after one row, and ask for coalitions in single scenarios."""

from collections.abc import Generator

import numpy as np

from shapband.core.protocol import Request, Round
from shapband.support.arrays import Bits, Floats, Ints

RowRound = Generator[tuple[Ints, Bits], Floats, None]
"""Yields scenarios and coalitions, and is sent their payoffs."""


def side_by_side(rounds: dict[int, RowRound]) -> Round:
    """Play the rounds of several rows step by step, so that they share model calls."""
    asked = {row: step for row, one in rounds.items() if (step := next(one, None))}
    while asked:
        rows, counts = list(asked), [len(scenarios) for scenarios, _ in asked.values()]
        scenarios, coalitions = (np.concatenate(parts) for parts in zip(*asked.values(), strict=True))
        payoffs = yield Request(np.repeat(rows, counts), scenarios, coalitions)
        for row, part in zip(rows, np.split(payoffs, np.cumsum(counts)[:-1]), strict=True):
            try:
                asked[row] = rounds[row].send(part)
            except StopIteration:
                del asked[row]
