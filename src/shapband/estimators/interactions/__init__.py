"""Sampled interactions of pairs, for tables and for games too large for the surrogate.

differences   a few chosen pairs, measured directly
paired        all pairs at once, from coalitions and their complements; which scenarios, and how many draws in each
fit           one scenario's terms from its draws
shared        what the scenarios have in common
games         the terms of the simple games that fits are made of
rows          how the runs of single rows share model calls
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shapband.core.estimand import Estimand
from shapband.core.protocol import Block, BlockRun, Estimator
from shapband.estimators.interactions.differences import SecondDifferences
from shapband.support.arrays import Ints

__all__ = ["PairedRegression", "SecondDifferences"]


@dataclass(frozen=True)
class PairedRegression(Estimator):
    """All values and pairs from the same coalitions, with a regression in each scenario as the control variate."""

    name: ClassVar[str] = "regression"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf")
    gives_pairs: ClassVar[bool] = True

    def least(self, block: Block) -> Ints:
        from shapband.estimators.interactions.paired import FIRST_DRAWS, FIRST_SCENARIOS  # imports SciPy

        n_sampled = min(len(block.scenarios.weights), FIRST_SCENARIOS)
        return np.full(len(block.seeds), 2 * n_sampled * -(-FIRST_DRAWS // n_sampled))

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return 2**22 + 128 * n_scenarios

    def pair_footprint(self, estimand: Estimand, n_scenarios: int, n_outputs: int) -> int:
        return 32 * estimand.n_players**2 * n_outputs * (min(n_scenarios, 512) + 64)

    def begin(self, block: Block) -> BlockRun:
        from shapband.estimators.interactions.paired import PairedRun  # imports SciPy

        return PairedRun(block)
