"""Shapley values from random orderings of the players, each with a background row of its own.

A table's game is a weighted mean of one game v_b for each scenario (background row) b, so phi = sum_b w_b phi_b. A
*draw* picks one scenario and estimates its phi_b without bias. In a scenario, a player is *active* if the row and the
background row differ in it, and the *total* T_b = v_b(everyone) - v_b(nobody) is known. In the order of reading:

sampling    walks along random orderings, in scenarios drawn at random
guards      the mean of the draws, and what is added to its variance
walk_run    the rounds of a run that only walks
design      a fixed design of paired coalitions, which gives more than a walk for the same evaluations
allocation  how the pairs are shared among the scenarios
control     a control variate: a prediction of phi_b, which a draw only has to correct
cubics      control terms that remove noise from the pairs
correction  a draw's estimate, from its pairs
survey      the row's estimate, from its draws
layout      what the pilot settles for each row
sweep       the order in which pairs are evaluated
probes      whether players who have shown no effect have one
pair_run    the rounds of a run on a table
"""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from shapband.core.protocol import Block, BlockRun, Estimator
from shapband.estimators.permutation.sampling import MAX_ROUND_EVALUATIONS, least_cost
from shapband.estimators.permutation.walk_run import OrderingRun
from shapband.support.arrays import Ints, n_words


@dataclass(frozen=True)
class Permutation(Estimator):
    """Average each player's marginal contribution over random orderings.

    On a table, with these defaults, only the first few orderings are walked from end to end. Later ones are read
    through coalitions and their complements, and each such pair informs all players at once. Changing any
    setting makes every ordering a walk.

    Parameters
    ----------
    antithetic : bool, default True
        Walk each ordering in reverse too, and count the two as one draw.
    allocate : bool, default False
        Measure each player in a share of the orderings that follows the spread of its contributions.
    truncation : float, default 0
        End a walk once its payoff is this close to the full coalition's, as a share of the largest distance from an
        empty coalition's. This biases the values.
    cuts : bool, default True
        On tables, go from walks to paired coalitions.

    Examples
    --------
    >>> import shapband
    >>> method = shapband.Permutation(antithetic=False)
    >>> result = shapband.estimate(lambda masks: masks.sum(axis=1) ** 2, 20, method=method, budget=2000)
    >>> round(float(result.values.sum()))
    400
    """

    antithetic: bool = True
    allocate: bool = False
    truncation: float = 0.0
    cuts: bool = True

    name: ClassVar[str] = "permutation"

    def __post_init__(self) -> None:
        for switch in ("antithetic", "allocate", "cuts"):
            if getattr(self, switch) not in (True, False):
                raise TypeError(f"{switch}={getattr(self, switch)!r} is not a switch. Use True or False.")
        if not isinstance(self.truncation, Real) or not 0 <= self.truncation < 1:
            raise ValueError(f"truncation={self.truncation!r} is not a share. Use a number from 0 (off) to below 1.")

    def least(self, block: Block) -> Ints:
        return least_cost(block, 1 + self.antithetic)

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        requests = max(MAX_ROUND_EVALUATIONS, 8 * n_players) * (64 + 32 * n_words(n_players) + 24 * n_outputs)
        return requests + 8 * n_outputs * (256 * n_players + 6 * n_scenarios)

    def begin(self, block: Block) -> BlockRun:
        if self == Permutation() and block.levels is not None:
            from shapband.estimators.permutation.pair_run import TableRun

            return TableRun(block)
        return OrderingRun(block, 1 + self.antithetic, self.allocate, self.truncation)
