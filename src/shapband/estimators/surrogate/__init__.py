"""A Gaussian process on the game, fitted as payoffs arrive, that chooses the next coalitions itself.

The modules, in reading order:

sizes        complementary pairs, and the weight of each in the values
rounds       how many pairs each round adds
process      the prior's covariances, and the posterior of the values
link         the prior's part for games that saturate
learning     the prior's variances, fitted to the payoffs
design       which pairs to evaluate next, before and after the last fit
tilted       a process on the whole game, which only predicts
averaging    the average of the process with three of those
calibration  the error bar, and the probes that test the fit
run          the order in which all that happens
pair_process, pair_run    the same for the interactions of pairs of players
"""

from dataclasses import dataclass
from typing import ClassVar

from shapband.core.estimand import Estimand
from shapband.estimators.coalitions import CoalitionEstimator, RowRun, Task
from shapband.estimators.surrogate.rounds import least_pairs

MOST_MODELLED_PAIRS = 2**13
"""Of players: all those of 128. The fit holds a matrix of these by up to 4,096 coalitions."""


@dataclass(frozen=True)
class Surrogate(CoalitionEstimator):
    """Shapley or Banzhaf values from a Gaussian process that is fitted to the payoffs.

    It spends up to seconds of arithmetic to need fewer evaluations, so it suits games whose evaluations are costly.
    It has no settings. The least budget is about 3 evaluations a player.

    See Also
    --------
    Kernel : Quicker arithmetic, for games whose evaluations take microseconds.

    Notes
    -----
    Each round evaluates the complementary pairs that most reduce the values' posterior variance, and some random ones
    that test the fit. The posterior mean is averaged with other models, on scales that suit probabilities. Its
    variance is scaled by how well earlier fits forecast later ones.

    References
    ----------
    Rasmussen and Williams (2006), Gaussian Processes for Machine Learning.

    Examples
    --------
    >>> import numpy as np
    >>> import shapband
    >>> votes = np.arange(1, 21)
    >>> result = shapband.estimate(lambda masks: masks @ votes >= 120, 20, method=shapband.Surrogate(), budget=200)
    >>> round(float(result.values.sum()), 6)
    1.0
    """

    name: ClassVar[str] = "surrogate"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf")
    most_players: ClassVar[int] = 4096
    gives_pairs: ClassVar[bool] = True
    shrinks_pairs: ClassVar[bool] = True

    def least_coalitions(self, n_players: int) -> int:
        return 2 * least_pairs(n_players)

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return 2**26 + super().footprint(n_players, n_scenarios, n_outputs)

    def pair_footprint(self, estimand: Estimand, n_scenarios: int, n_outputs: int) -> int:
        return 2**26 + 2**16 * estimand.n_pairs

    def start(self, task: Task) -> RowRun:
        from shapband.estimators.surrogate.pair_run import PairSurrogateRun
        from shapband.estimators.surrogate.run import SurrogateRun  # imports SciPy

        return PairSurrogateRun(task) if task.pairs else SurrogateRun(task)
