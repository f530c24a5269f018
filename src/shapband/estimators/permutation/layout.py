"""What the pilot settles for each row of a block: its design, its scenarios' rates, and its regressors."""

import numpy as np

from shapband.estimators.permutation.allocation import spreads
from shapband.estimators.permutation.control import Covariates, Regression
from shapband.estimators.permutation.design import MOST_SEARCHED, Dealer, padded
from shapband.estimators.permutation.guards import Guards
from shapband.estimators.permutation.survey import PilotFit, Visits
from shapband.support.arrays import Bits, Floats, Ints, count_bits

_GLANCE = 128
"""Scenarios that suffice to show how many players are usually active."""


class RowLayouts:
    """Arrays have a leading axis of rows, and each row's part depends on that row alone.

    The pilot's contributions, (rows, walks, outputs, players), were `walked` in the scenarios `walked_in`.
    """

    def __init__(self, guards: Guards, walked_in: Ints, walked: Floats) -> None:
        block = self.block = guards.block
        assert block.levels is not None
        self.covariates, self.walked_in = Covariates.of(block.scenarios), walked_in
        n_rows, is_shared = len(walked), block.starts.strides[0] == 0
        self.predictors = [self.covariates.predictors(starts) for starts in block.starts[: 1 if is_shared else None]]
        self.predictors *= n_rows if is_shared else 1
        self.levels = self.covariates.standardised(block.levels)
        """x."""
        self.bins = self.covariates.binned(self.levels)
        self.gap_sizes = np.zeros((n_rows, block.n_players + 1), np.float32)
        """The root mean square of x - z. Nobody comes last, as in all that the compiled loops read."""
        squares = self.levels * (self.levels - 2 * self.covariates.mean_levels) + self.covariates.mean_squares
        self.gap_sizes[:, :-1] = np.sqrt(np.maximum(squares, 1e-6))

        scale = np.maximum(guards.largest_total, guards.largest_contribution)
        self.scales = np.where(scale > 0, scale, np.abs(block.full) + (block.full == 0))
        """(rows, outputs): what the pilot's contributions are divided by."""
        self.pilots = self._pilots(walked * guards.seen[:, None, None] / self.scales[:, None, :, None])
        self.dealer = self._dealer()
        self.spreads = self._spreads(is_shared)
        self.rates = self.spreads * block.scenarios.weights

    def differs(self, rows: Ints, scenarios: Ints) -> Bits:
        if len(self.block.scenarios.weights) > _GLANCE:
            return self.block.differs(rows, scenarios)
        return self._glance.take(rows * len(self.block.scenarios.weights) + scenarios, axis=0)

    def regression(self, row: int, visits: Visits) -> Regression:
        """The scenarios of the pilot's walks follow the visits, and then come observations of no weight."""
        covariates, predictors, n_visits = self.covariates, self.predictors[row], len(visits.scenarios)
        x, gap_sizes, pilot = (
            self.levels[row],
            self.gap_sizes[row, :-1],
            slice(n_visits, n_visits + self.walked_in.shape[1]),
        )
        scenarios = np.zeros(padded(pilot.stop), np.intp)
        scenarios[:n_visits], scenarios[pilot] = visits.scenarios, self.walked_in[row]
        shares, weights, scenario_weights = np.zeros((3, len(scenarios)), np.float32)
        shares[:n_visits], shares[pilot] = np.minimum(visits.coverage, 1), 1
        weights[:n_visits], weights[pilot] = shares[:n_visits] * visits.precisions, 1
        scenario_weights[:n_visits] = visits.weights
        gaps = np.zeros((len(x) + 1, len(scenarios)), np.float32)
        gaps[:-1] = ((x - covariates.levels.take(scenarios, axis=0)) / gap_sizes).T
        traits = predictors.traits.take(scenarios, axis=0).T.copy()
        bins = covariates.bins.take(scenarios, axis=0).T.copy()
        means = predictors.means.copy()
        means[0] += x
        means[: len(traits)] /= gap_sizes
        return Regression(
            shares, weights, scenario_weights, gaps, traits, bins, self.bins[row], means, predictors.penalties
        )

    def _pilots(self, walked: Floats) -> PilotFit:
        n_rows, n_walks, n_outputs, n = walked.shape
        found = np.zeros((n_rows, n_outputs, n + 1, n_walks), np.float32)
        found[:, :, :n] = walked.transpose(0, 2, 3, 1)
        gaps = np.zeros((n_rows, 1, n + 1, n_walks), np.float32)
        gaps[:, 0, :n] = (self.levels[:, None] - self.covariates.levels[self.walked_in]).mT / self.gap_sizes[
            :, :n, None
        ]
        slopes, squares = (gaps * found).sum(axis=3) / (np.square(gaps).sum(axis=3) + 1), np.square(found).sum(axis=3)
        return PilotFit(found, slopes, squares + (squares.sum(axis=2, keepdims=True) / n + 1e-12))

    def _dealer(self) -> Dealer:
        block, n_rows, n_scenarios = self.block, len(self.levels), len(self.block.scenarios.weights)
        n_glanced = min(n_scenarios, _GLANCE)
        self._glance = block.differs(*np.divmod(np.arange(n_rows * n_glanced), n_glanced))
        n_active = count_bits(self._glance).reshape(n_rows, -1)
        most_active = n_active.max(axis=1)
        if n_scenarios > _GLANCE and block.n_players <= MOST_SEARCHED:
            most_active[:] = block.n_players
        elif n_scenarios > _GLANCE:  # it matters whether any scenario is too wide to search for
            for row in np.flatnonzero(most_active < block.n_players).tolist():
                most_active[row] = count_bits(block.differences(row)).max()
        return Dealer(block.n_players, most_active, n_active)

    def _spreads(self, is_shared: bool) -> Floats:
        block, covariates, x = self.block, self.covariates, self.levels
        weights, sizes = block.scenarios.weights, np.abs(block.full[:, None] - block.starts)
        lengths = covariates.lengths + np.square(x).sum(axis=1, keepdims=True)
        distances = np.abs(lengths - 2 * np.einsum("sj,rj->rs", covariates.levels, x))
        # The link is that of the output in which the row is furthest from the background.
        outputs, slopes = np.einsum("s,rso->ro", weights, sizes).argmax(axis=1), np.empty(distances.shape)
        kinds = outputs if is_shared else np.arange(len(x))
        for kind in set(kinds.tolist()):
            row, *_ = rows = np.flatnonzero(kinds == kind)
            slopes[rows] = self.predictors[row].link(outputs[row]).slopes(block.full[rows, outputs[row]])
        return spreads(weights, distances, slopes, sizes.sum(axis=2))
