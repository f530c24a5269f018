"""Imputations that respect the dependence between features, by conditioning the absent ones on the present ones.

Columns are standardised, and G is their correlation matrix in the background. S stands for a coalition's columns.
"""

from collections.abc import Callable

import numpy as np

from shapband.adapters.predictor import Predictor
from shapband.adapters.tables import Table
from shapband.core.protocol import Scenarios
from shapband.games.conditioning import Covariance, quantiles, regress
from shapband.games.function import FunctionGame, everyone
from shapband.games.players import Players
from shapband.games.tabular import Imputation, describe_row
from shapband.support.arrays import Bits, Floats, Ints, unpack
from shapband.support.checks import listed

MOST_COLUMNS = 2000
REPLICATES, PAIRS = 16, 128
_FEW_VALUES = 20
"""Whole numbers with no more distinct values than this are taken for codes, however they are numbered."""


class RegressionImputation:
    """v(S) = mean(f) + x_S' G_SS^-1 cov(X_S, f): the least-squares prediction of the model's output from S alone.

    For a linear model, or a GLM on its link scale, the full coalition gives the model back. No coalition calls it.
    """

    def __init__(self, predict: Predictor, players: Players, background: Table, weights: Floats, batch: int) -> None:
        if predict.has_link:
            raise ValueError(
                "imputation='regression' is linear, and this model is linear only on its margin. Pass scale='margin', "
                "or use imputation='gaussian' or 'copula' for the prediction."
            )
        _check_size(background.n_columns, "regression")
        self.predict, self.players, self.reference, self.weights = predict, players, background, weights
        self.scenarios, self.batch_size = Scenarios(np.ones(1)), batch
        numbers = background.numbers()
        self.numeric = np.setdiff1d(np.arange(background.n_columns), list(background.texts()))
        # A category, or being missing, is a column of its own that belongs to its feature's player.
        self.categories = {at: np.unique(background.cells.codes[:, at]) for at in background.texts()}
        self.gappy = self.numeric[np.isnan(numbers[:, self.numeric]).any(axis=0)]
        counts = [len(codes) for codes in self.categories.values()]
        self.source = np.concatenate([self.numeric, self.gappy, np.repeat(list(self.categories), counts)]).astype(int)
        _check_size(len(self.source), "regression")
        matrix = self._encode(background, "background")
        self.covariance = Covariance.of(matrix, weights, players.of_column[self.source], len(players.names))
        self.weighted = self.covariance.standardise(matrix).T * weights
        none = np.zeros(0, np.intp)  # an empty call compiles the loop now, and not during the first row
        self.game(background.take(slice(1)), background, weights[:, None]).call(none, none, everyone(1, 0))

    def _encode(self, table: Table, argument: str) -> Floats:
        numbers = table.numbers()
        unusable = np.isinf(numbers) | (np.isnan(numbers) & ~np.isin(np.arange(table.n_columns), self.gappy))
        if len(columns := self.numeric[unusable[:, self.numeric].any(axis=0)]):
            names = listed([self.players.column_names[at] for at in columns])
            raise ValueError(
                f"{argument} has infinite values, or missing ones where the background has none, in {names}. Fill them "
                "in, or use imputation='marginal'."
            )
        dummies = [table.cells.codes[:, at, None] == codes for at, codes in self.categories.items()]
        return np.hstack([np.nan_to_num(numbers[:, self.numeric]), np.isnan(numbers[:, self.gappy]), *dummies])

    def game(self, rows: Table, background: Table, starts: Floats) -> "RegressionGame":
        return RegressionGame(self, rows, self.covariance.standardise(self._encode(rows, "X")), starts)

    def check(self, rows: Table, starts: Floats) -> None:
        game, each = self.game(rows, self.reference, starts), np.arange(len(rows))
        self.covariance.check(game.own, "regression", [self.players.column_names[at] for at in self.source])
        predicted = np.concatenate([self.predict(part.native()) for part in rows.parts(self.batch_size)])
        gaps = np.abs(predicted - game.call(each, each, game.differs(each, each)))
        # There is room for the rounding of a model in single precision.
        if not (gaps <= 1e-3 * starts.std(axis=0) + 1e-6 * np.abs(predicted).max(axis=0)).all():
            raise ValueError(
                f"imputation='regression' needs a model that is linear on the background and on X, and the linear fit "
                f"is up to {gaps.max():.4g} from this one's output. Use 'marginal', 'gaussian' or 'copula'. If it is "
                "linear, give a background that varies in every column that X does."
            )


class RegressionGame(FunctionGame):
    cached = False

    def __init__(self, shared: RegressionImputation, rows: Table, own: Floats, predictions: Floats) -> None:
        self.names, self.n_players, self.scenarios = shared.players.names, len(shared.players.names), shared.scenarios
        self.digests, self.streams = rows.digests(), rows.digests(strict=False)
        self.batch_size, self.own = 2**16, own
        self.correlations = shared.covariance.correlations
        self.mean = shared.weights @ predictions
        self.moments = np.ascontiguousarray((shared.weighted @ (predictions - self.mean)).T)

    def call(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Floats:
        return self.mean + regress(self.correlations, self.moments, self.own, rows, coalitions)


class GaussianImputation:
    """Absent features are drawn from a normal distribution, given the present ones.

    A scenario is one unconditional draw z. Then z + G[:, S] G_SS^-1 (x_S - z_S) is a draw given x_S (Matheron's rule),
    so all coalitions share their randomness and most of it cancels in a contribution.
    """

    name = "gaussian"
    keeps_dtypes = False

    def __init__(self, predict: Predictor, players: Players, background: Table, weights: Floats, batch: int) -> None:
        _check_size(background.n_columns, self.name)
        self.predict, self.players, self.batch_size = predict, players, batch
        numbers = self._numbers(background, "background")
        scores = self._fit(numbers, weights)
        self.covariance = Covariance.of(scores, weights, players.of_column, len(players.names))
        gram = self.covariance.correlations.gram
        sizes, directions = np.linalg.eigh(gram)
        root = directions * np.sqrt(np.where(sizes > 1e-10, sizes, 0))
        # The first Sobol coordinates are the most even, so they go to the directions that vary most.
        self.draws = _normal_draws(background.n_columns) @ root[:, ::-1].T * (gram.diagonal() > 0)
        uniform = np.full(len(self.draws), 1 / len(self.draws))
        self.scenarios = Scenarios(uniform, self.levels(self.draws), REPLICATES)
        # Fixed columns are never drawn, so the model sees only real values of them here too.
        real = numbers[np.arange(len(self.draws)) % len(numbers)]
        drawn = np.where(players.of_column < 0, real, self.from_scores(self.draws))
        self.reference = background.holding(drawn, self.keeps_dtypes)

    def _fit(self, numbers: Floats, weights: Floats) -> Floats:
        free = np.flatnonzero(self.players.of_column >= 0)
        if coded := [self.players.column_names[at] for at in free if _holds_codes(numbers[:, at])]:
            raise ValueError(
                f"imputation='gaussian' would give the model fractions in {listed(coded)}, where the background holds "
                "codes or counts. Use imputation='copula', which draws only values that the background holds, or "
                "'marginal'."
            )
        return numbers

    def to_scores(self, numbers: Floats) -> Floats:
        return self.covariance.standardise(numbers)

    def from_scores(self, scores: Floats) -> Floats:
        return self.covariance.centre + self.covariance.spread * scores

    def levels(self, scores: Floats) -> Floats:
        return self.players.sum(scores) / self.players.sizes

    def _numbers(self, table: Table, argument: str) -> Floats:
        numbers = table.numbers()
        if len(columns := np.union1d(np.flatnonzero(~np.isfinite(numbers).all(axis=0)), list(table.texts()))):
            raise ValueError(
                f"imputation={self.name!r} needs finite numbers, and {argument} has categories, missing or infinite "
                f"values in {listed([self.players.column_names[int(at)] for at in columns])}. Use imputation="
                "'marginal', or 'regression' for a linear model."
            )
        return numbers

    def game(self, rows: Table, background: Table, starts: Floats) -> "GaussianGame":
        return GaussianGame(self, rows, starts)

    def check(self, rows: Table, starts: Floats) -> None:
        self.covariance.check(self.to_scores(self._numbers(rows, "X")), self.name, self.players.column_names)


class CopulaImputation(GaussianImputation):
    """The same on each column's normal scores. Draws are mapped back to values that the background holds."""

    name = "copula"
    keeps_dtypes = True

    def _fit(self, numbers: Floats, weights: Floats) -> Floats:
        from scipy.special import ndtri

        self.margins, edges = [], []
        for column in numbers.T:
            values, which = np.unique(column, return_inverse=True)
            mass = np.bincount(which, weights)
            below = np.cumsum(mass)
            # With equal weights this is the mid-rank over (rows + 1).
            self.margins.append((values, ndtri(((below - mass / 2) * len(column) + 0.5) / (len(column) + 1))))
            edges.append(ndtri(np.minimum(np.r_[0, below[:-1]], 1)))
        values = np.concatenate([values for values, _ in self.margins])
        self.steps = np.concatenate(edges), values, np.cumsum([0, *map(len, edges)])
        return self._scores(numbers)

    def _scores(self, numbers: Floats) -> Floats:
        columns = zip(numbers.T, self.margins, strict=True)
        return np.stack([np.interp(column, *margin) for column, margin in columns], axis=1)

    def to_scores(self, numbers: Floats) -> Floats:
        return self.covariance.standardise(self._scores(numbers))

    def from_scores(self, scores: Floats) -> Floats:
        return quantiles(*self.steps, scores)


class GaussianGame:
    cached = False

    def __init__(self, shared: GaussianImputation, rows: Table, starts: Floats) -> None:
        self.shared, self.rows, self.numbers = shared, rows, rows.numbers()
        self.scores = shared.to_scores(self.numbers)
        self.n_players, self.scenarios, self.batch_size = len(shared.players.names), shared.scenarios, shared.batch_size
        self.levels: Floats | None = shared.levels(self.scores)
        self.digests = self.streams = rows.digests()
        self.starts = None if shared.players.any_fixed else starts

    def differs(self, rows: Ints, scenarios: Ints) -> Bits:
        return everyone(self.n_players, len(rows))

    def _mix(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Table:
        shared, draws = self.shared, self.shared.draws[scenarios]
        draws += shared.covariance.expected(self.scores[rows] - draws, coalitions)
        present = unpack(shared.players.to_columns(coalitions), self.rows.n_columns)
        mixed = np.where(present, self.numbers[rows], shared.from_scores(draws))
        return self.rows.holding(mixed, shared.keeps_dtypes)

    def call(self, rows: Ints, scenarios: Ints, coalitions: Bits) -> Floats:
        return self.shared.predict(self._mix(rows, scenarios, coalitions).native())

    def describe(self, row: int, scenario: int, coalition: Bits) -> str:
        return describe_row(self._mix(np.array([row]), np.array([scenario]), coalition[None]), self.shared.players)


def _holds_codes(column: Floats) -> bool:
    """Whole numbers that take few values, or that are numbered from 0 or 1 with at least half the numbers in use."""
    values = np.unique(column)
    if len(values) == 1 or (values % 1).any():
        return False
    return len(values) <= _FEW_VALUES or bool(values[0] in (-1, 0, 1) and values[-1] < 2 * len(values))


def _normal_draws(n_columns: int) -> Floats:
    """Independent replicates of scrambled Sobol points and their negatives: exact for any linear model."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    halves = (ndtri(qmc.Sobol(n_columns, seed=seed).random(PAIRS) + 2.0**-31) for seed in range(REPLICATES))
    return np.concatenate([side * half for half in halves for side in (1, -1)])


def _check_size(n_columns: int, imputation: str) -> None:
    if n_columns > MOST_COLUMNS:
        raise ValueError(
            f"imputation={imputation!r} is limited to {MOST_COLUMNS:,} columns, counting each category as one, and the "
            f"background has {n_columns:,}. Drop columns such as ids, or use imputation='marginal'."
        )


CONDITIONAL: dict[str, Callable[..., Imputation]] = {
    "regression": RegressionImputation,
    "gaussian": GaussianImputation,
    "copula": CopulaImputation,
}
