"""Chosen pairs, each from its own second differences, beside the usual estimator of the values.

A draw picks a scenario b by its weight, a chance p by the pair index, and a coalition S that holds each player with
that chance. With z = +1 for a player in S and -1 otherwise, and S^i for S with player i flipped,

    D_ij(S) = z_i z_j [v_b(S) - v_b(S^i) - v_b(S^j) + v_b(S^ij)]

has the pair's index as its mean. All pairs share S and the single flips. The complement of S is a draw at 1 - p, and
the two are averaged with the index's densities at p and 1 - p as weights, which cancels interactions of three players.

On a table, D_ij is often near a multiple of x_b, the product of the two features' distances from background row b. The
mean of x is known, so it is a control variate, with a coefficient fitted to the earlier rounds.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from shapband.core.estimand import Estimand, PairTerms
from shapband.core.protocol import Block, BlockRun, Estimate, Estimator, Round
from shapband.estimators.interactions.rows import RowRound, side_by_side
from shapband.estimators.strata import chunks
from shapband.estimators.variance import FACTOR_ROWS, ErrorTerms, rare_event_variance
from shapband.support.arrays import Bits, Floats, Ints, Masks, n_words, pack, unpack

LEAST_DRAWS = 4
_GROWTH = 0.4
"""A round adds this share to a pair's draws."""
_MOST_ROUND_CELLS = 2**18
"""Draws times terms in one row's round. It bounds the memory."""
_MEASURED_SHARE = 1 / 2
"""A round measures the pairs whose variance is at least this share of the largest."""


@dataclass(frozen=True)
class SecondDifferences(Estimator):
    """Each round goes to the values or to the pairs, whichever has the widest interval."""

    of_values: Estimator

    name: ClassVar[str] = "differences"
    indices: ClassVar[tuple[str, ...]] = ("shapley", "banzhaf")
    gives_pairs: ClassVar[bool] = True
    pairs_use_endpoints: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "uses_endpoints", self.of_values.uses_endpoints)

    def least(self, block: Block) -> Ints:
        assert block.estimand.pairs
        members = block.estimand.pairs.members
        return self.of_values.least(block) + LEAST_DRAWS * 2 * (1 + len(np.unique(members)) + len(members))

    def footprint(self, n_players: int, n_scenarios: int, n_outputs: int) -> int:
        return self.of_values.footprint(n_players, n_scenarios, n_outputs)

    def pair_footprint(self, estimand: Estimand, n_scenarios: int, n_outputs: int) -> int:
        requests = _MOST_ROUND_CELLS * (n_words(estimand.n_players) + 2 + n_outputs)
        return 8 * (3 * FACTOR_ROWS * estimand.n_terms * n_outputs + requests)

    def begin(self, block: Block) -> BlockRun:
        return _Run(block, self.of_values.begin(replace(block, estimand=Estimand(block.index))))


class _Run:
    def __init__(self, block: Block, of_values: BlockRun) -> None:
        assert block.estimand.pairs
        self.n_players, self.of_values = block.n_players, of_values
        self.rows = [_RowDraws(block, row, block.estimand.pairs) for row in range(len(block.seeds))]

    def round(self, limits: Ints, doubtful: Masks | None) -> Round:
        n, is_new = self.n_players, np.array([not row.n_rounds for row in self.rows])
        wanted = np.ones((len(limits), n + len(self.rows[0].pairs)), bool)
        if len(started := np.flatnonzero((limits > 0) & ~is_new)):
            wanted[started] = self._least_known(started, None if doubtful is None else doubtful[started])
        spent = np.array([row.spent for row in self.rows])
        measuring = np.flatnonzero((limits > 0) & wanted[:, n:].any(axis=1)).tolist()
        yield from side_by_side({row: self.rows[row].round(limits[row], wanted[row, n:]) for row in measuring})
        limits = limits - ([row.spent for row in self.rows] - spent)
        yield from self.of_values.round(limits * wanted[:, 0], None if doubtful is None else doubtful[:, :n])

    def _least_known(self, rows: Ints, doubtful: Masks | None) -> Masks:
        """(rows, terms): all the players or some of the pairs."""
        n, variance = self.n_players, np.nan_to_num(self.estimate(rows).variance, nan=np.inf).max(axis=2)
        if doubtful is not None:
            variance[~doubtful & doubtful.any(axis=1, keepdims=True)] = -1
        wanted = variance >= _MEASURED_SHARE * variance.max(axis=1, keepdims=True)
        wanted[:, :n] = (variance.argmax(axis=1) < n)[:, None]
        wanted[wanted[:, 0], n:] = False
        return wanted

    def estimate(self, rows: Ints) -> Estimate:
        of_values = self.of_values.estimate(rows)
        largest = np.abs(of_values.values).max(axis=1)
        return of_values.followed_by(
            Estimate.stack([self.rows[row].estimate(largest[k]) for k, row in enumerate(rows)])
        )

    def tries_at(self, rows: Ints, jumps: Floats) -> Floats:
        return np.array([np.r_[[np.nan] * self.n_players, self.rows[row].counts[:, 0].clip(1)] for row in rows])


class _RowDraws:
    """The pairs of one row."""

    def __init__(self, block: Block, row: int, pairs: PairTerms) -> None:
        self.block, self.row, self.pairs = block, row, pairs
        self.players, places = np.unique(pairs.members, return_inverse=True)
        self.first, self.second = places.reshape(-1, 2).T
        """Each pair's places among `players`."""
        self.n_rounds = self.spent = 0
        self.counts = np.zeros((len(pairs), 1))
        self.sums, self.cross_sums, self.square_sums = np.zeros((3, len(pairs), block.full.shape[1]))
        """Of the controlled draws; of D times the centred x; and of D^2."""
        self.control_squares = np.zeros((len(pairs), 1))
        self.errors = ErrorTerms(self.sums.shape)
        self.largest = np.zeros(block.full.shape[1])

        weights = block.scenarios.weights
        self.control_mean, self.can_interact = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
        for part in chunks(len(weights), block.estimand.n_terms):
            is_live, control = self._describe(np.arange(len(weights))[part])
            self.control_mean += weights[part] @ control
            self.can_interact |= is_live.any(axis=0)

    def _describe(self, scenarios: Ints) -> tuple[Masks, Floats]:
        """(scenarios, pairs): whether both players differ from the background row, and x."""
        block = self.block
        live = unpack(block.differs(np.full(len(scenarios), self.row), scenarios), block.n_players)[:, self.players]
        gaps = 1.0 * live
        if block.levels is not None and block.scenarios.levels is not None:
            gaps *= block.levels[self.row, self.players] - block.scenarios.levels[scenarios[:, None], self.players]
        return live[:, self.first] & live[:, self.second], gaps[:, self.first] * gaps[:, self.second]

    def round(self, limit: int, wanted: Masks) -> RowRound:
        block, index, n_flips = self.block, self.pairs.index, len(self.players)
        rng = np.random.default_rng([int(block.seeds[self.row]), self.n_rounds])
        self.n_rounds += 1
        usual = min(int(_GROWTH * self.counts[wanted].min()), _MOST_ROUND_CELLS // block.estimand.n_terms)
        count = max(usual, LEAST_DRAWS)
        scenarios = rng.choice(len(block.scenarios.weights), count, p=block.scenarios.weights)
        p = index.draw(rng, count)
        present = rng.random((count, block.n_players)) < p[:, None]
        is_live, control = self._describe(scenarios)
        is_live &= wanted

        # A draw's places are S, then its single flips, then its double flips.
        needed = np.c_[is_live.any(axis=1), np.zeros((count, n_flips), bool), is_live]
        needed[0, 0] = True  # a row that asked for nothing would be taken to be finished
        draws, pairs = np.nonzero(is_live)
        needed[draws, 1 + self.first[pairs]] = needed[draws, 1 + self.second[pairs]] = True
        if not (count := int(np.searchsorted(2 * needed.sum(axis=1).cumsum(), limit, "right"))):
            return
        draws, places = np.nonzero(needed[:count])
        coalitions = self._flipped(pack(present)[draws], places)
        live = block.differs(np.full(len(draws), self.row), scenarios[draws])
        sides = np.stack([coalitions & live, ~coalitions & live], axis=1).reshape(2 * len(draws), -1)
        payoffs = yield scenarios[draws].repeat(2), sides
        self.spent += len(payoffs)

        table = np.zeros((count, needed.shape[1], 2, payoffs.shape[1]))
        table[draws, places] = payoffs.reshape(len(draws), 2, -1)
        base, singles, doubles = table[:, :1], table[:, 1 : 1 + n_flips], table[:, 1 + n_flips :]
        differences = (base - singles[:, self.first]) - (singles[:, self.second] - doubles)
        signs = np.where(self.pairs.held(present[:count]) == 1, -1.0, 1.0) * is_live[:count]
        shares = index.density(np.c_[p, 1 - p][:count])
        shares /= shares.sum(axis=1, keepdims=True)
        self._add(np.einsum("dpso,dp,ds->dpo", differences, signs, shares), control[:count], wanted[:, None])

    def _flipped(self, coalitions: Bits, places: Ints) -> Bits:
        nobody = np.full(1 + len(self.players), -1)
        for flips in (np.r_[-1, self.players, self.pairs.members[:, 0]], np.r_[nobody, self.pairs.members[:, 1]]):
            at = np.flatnonzero(flips[places] >= 0)
            words, bits = np.divmod(flips[places[at]], 64)
            coalitions[at, words] ^= np.uint64(1) << bits.astype(np.uint64)
        return coalitions

    def _add(self, differences: Floats, control: Floats, wanted: Masks) -> None:
        """Take D, (draws, pairs, outputs), which is zero for the pairs that were not `wanted`."""
        centred = (control - self.control_mean)[..., None] * wanted
        # The least-squares coefficient, shrunk by the positive-part James-Stein factor 1 - 1/F.
        explained = self.cross_sums**2 / (self.control_squares + 1e-300)
        noise = (self.square_sums - explained) / np.maximum(self.counts - 1, 1)
        trust = np.maximum(1 - noise / (explained + 1e-300), 0).clip(max=1) * (self.control_squares > 1e-20)
        draws = differences - centred * (trust * self.cross_sums / (self.control_squares + 1e-20))

        self.counts += len(draws) * wanted
        self.sums += draws.sum(axis=0)
        self.errors.add((draws - self.sums / self.counts) * wanted)
        self.cross_sums += (differences * centred).sum(axis=0)
        self.square_sums += np.square(differences).sum(axis=0)
        self.control_squares += np.square(centred).sum(axis=0)
        self.largest = np.maximum(self.largest, np.abs(differences).max(axis=(0, 1)))

    def estimate(self, largest_value: Floats) -> Estimate:
        """The variance leaves room for an unseen event as large as the largest value or second difference."""
        counts = self.counts.clip(1)
        found, scale = self.errors.estimate(self.sums / counts), counts * np.maximum(counts - 1, 1)
        rare = rare_event_variance(np.maximum(self.largest, largest_value), counts) * self.can_interact[:, None]
        dof = np.minimum(found.dof, np.maximum(counts - 1, 1))
        found = replace(found, variance=found.variance / scale, dof=dof, factor=found.factor / np.sqrt(scale))
        both = found.plus(rare, np.full_like(rare, np.inf))
        return replace(both, dof=np.minimum(both.dof, np.maximum(counts - 1, 1)))
