"""Values from about one evaluation a player, or fewer, for games in which a few players do most.

`prior` has the Gaussian process, and `run` averages over its parameters and chooses the next coalitions.
"""

from dataclasses import dataclass
from typing import ClassVar

from shapband.estimators.coalitions import CoalitionEstimator, RowRun, Task

MOST_COALITIONS = 4096
"""A fit takes cubic time, so a run ends here."""


@dataclass(frozen=True)
class Sparse(CoalitionEstimator):
    """Shapley or Banzhaf values from very few evaluations, where a few players do most.

    It suits long prompts, in which a few sentences or words decide the answer. Where many players matter, its intervals
    are wide. It has no settings. It takes from 18 evaluations, or a quarter of one a player, up to 4,096.

    See Also
    --------
    Surrogate : More precise from about ten evaluations a player.

    Notes
    -----
    The game has a Gaussian process prior with a heavy-tailed relevance for each player. The values and their variance
    are averaged over the relevances by Hamiltonian Monte Carlo, which takes seconds. Each round evaluates the
    coalitions that most reduce that variance or, under `top_k`, the variance of the players that are still in doubt.

    References
    ----------
    Eriksson and Jankowiak (2021), High-dimensional Bayesian optimization with sparse axis-aligned subspaces.

    Examples
    --------
    >>> import shapband
    >>> result = shapband.estimate(lambda masks: 3 * masks[:, 7] + masks[:, 40], 60, method="sparse", budget=40)
    >>> result.top(2).tiers
    [['x7'], ['x40']]
    """

    name: ClassVar[str] = "sparse"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf")
    most_players: ClassVar[int] = 4096

    def least_coalitions(self, n_players: int) -> int:
        return min(max(16, n_players // 4), 2 ** min(n_players, 16) - 2, MOST_COALITIONS // 4)

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return 2**26 + super().footprint(n_players, n_scenarios, n_outputs)

    def start(self, task: Task) -> RowRun:
        from shapband.estimators.sparse.run import SparseRun  # imports SciPy

        return SparseRun(task, self.least_coalitions(task.n_players), MOST_COALITIONS)
