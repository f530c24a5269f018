"""From a draw's payoffs to its estimate f of the scenario's values, for one output. The formula is in `design`."""

from typing import NamedTuple

import numpy as np

from shapband.estimators.permutation.control import TINY, Fitted
from shapband.estimators.permutation.cubics import cubic, regressors
from shapband.estimators.permutation.design import Matrices, Players, load_pair
from shapband.support.arrays import Floats, Ints, Singles
from shapband.support.compiling import vectorised

_OPENNESS = np.float32(0.2)
"""A prediction's variance follows the squared gap, whose mean is 1, plus this."""
_SHORTEST = np.float32(1e-12)
"""Added to what a cubic term's weights are divided by, so that their squares stay within single precision."""


class Sample(NamedTuple):
    """A row's evaluated pairs. A *visit* is a scenario that has any. Draws are in the order of their visits.

    Here and below, an axis of players ends with nobody, who fills the columns that are left over.
    """

    first_draws: Ints  # (visits + 1,)
    first_portions: Ints  # (draws + 1,)
    order: Ints  # (portions,): where each stands in the order of evaluation
    first_pairs: Ints  # (portions + 1,): in that order
    pairs: Ints  # (pairs,): which of the design's each is
    players: Players  # (draws, columns)
    shares: Singles  # (draws,): k, how much of the design each has covered
    gaps: Singles  # (players, visits): as in `Regression`
    gap_sizes: Singles  # (players,): what the gaps were divided by
    seen: Singles  # (players,): 1 for those who have changed a payoff, nearly 0 for the others, and 0 for nobody


class Settings(NamedTuple):
    """What a pass takes from the passes before it."""

    number: int  # of the pass. The first has no cubic terms
    is_first: bool  # whether no pass for any output has gone before
    trust: float  # the weight of another whole draw in a draw's h, where g has 1
    weights: Singles  # (visits,): one over the squared spread
    coefficients: Singles  # (2, draws): of the cubic terms
    deviations: Singles  # (draws,): times A_i r_i, that term's standard deviation in the estimate. Last pass only


class Found(NamedTuple):
    """What a pass gives."""

    second_terms: Singles  # (pairs,): the second cubic term, which is the same in every pass
    of_draws: Singles  # (draws, columns): k h + the sum of A_i r_i. It comes with those of the pass before
    of_visits: Singles  # (players, visits): f
    sums: Singles  # (rows, draws): as `cubics` lays them out
    agreement: Floats  # (2,): with d a draw's f - g in the pass before: the sums of d . (the others' d), and of d . d
    variances: Floats  # (2, players): from the choice of pairs, by single pairs and by whole draws. It is added to
    factor: Singles  # (groups, players): as in `Estimate`. It is added to


@vectorised
def correct(
    design: Matrices,
    design_starts: Ints,
    sample: Sample,
    odd_parts: Singles,
    totals: Singles,
    fitted: Fitted,
    settings: Settings,
    found: Found,
    by_player: Singles,
    by_column: Singles,
) -> None:
    """One pass over the draws. The last two arrays are room: (4, players) and (5, columns), zeroed.

    A visit's additive game is g, with what it lacks of the known total shared out by how uncertain each player's
    prediction is. For the factor, the residuals get alternate signs, which cancels what the design cancels.
    """
    completed, others, distances, doubt = by_player[0], by_player[1], by_player[2], by_player[3]
    h, distance, summed, squares, signed = by_column[0], by_column[1], by_column[2], by_column[3], by_column[4]
    players, nobody, n_groups, group = sample.players, len(others) - 1, len(found.factor), 0
    found.agreement[0] = found.agreement[1] = 0
    for visit in range(len(totals)):
        # Complete g, and sum how far the visit's draws were from that in the pass before.
        first, last = sample.first_draws[visit], sample.first_draws[visit + 1]
        borrows = settings.number > 0 and last - first > 1
        lack, openness, covered = totals[visit], TINY * TINY, np.float32(0)
        span, span_squares, n_active = _SHORTEST, np.float32(0), TINY
        for column in range(len(h)):
            j = players[first, column]
            gap = sample.gaps[j, visit]
            doubt[j] = sample.seen[j] * fitted.unexplained[j] * (gap * gap + _OPENNESS)
            completed[j], distances[j] = fitted.predicted[j, visit], abs(gap) * sample.gap_sizes[j]
            lack -= completed[j]
            openness += doubt[j]
            span += distances[j]
            span_squares += distances[j] * distances[j]
            n_active += np.float32(j < nobody)
        for column in range(len(h)):
            j = players[first, column]
            completed[j] += lack * (doubt[j] / openness)
            others[j] = found.of_visits[j, visit] = 0
        for draw in range(first, last):
            covered += sample.shares[draw]
            for column in range(len(h) if borrows else 0):
                j = players[draw, column]
                found.of_draws[draw, column] -= sample.shares[draw] * completed[j]
                others[j] += found.of_draws[draw, column]

        for draw in range(first, last):
            # h moves toward what the other draws found, most for the players of whom g is least sure.
            known = covered - sample.shares[draw] if covered - sample.shares[draw] > 1 else np.float32(1)
            trust = n_active * settings.trust / (openness + TINY)
            total = products = own_squares = np.float32(0)
            for column in range(len(h) if borrows else 0):
                j, own = players[draw, column], found.of_draws[draw, column]
                other = others[j] - own
                h[column] = other * (trust * doubt[j] / (known * trust * doubt[j] + np.float32(1)))
                total += h[column]
                products += own * other
                own_squares += own * own
            found.agreement[0] += settings.weights[visit] * products
            found.agreement[1] += settings.weights[visit] * own_squares
            excess, total, total_squares, length = total / openness, np.float32(0), np.float32(0), _SHORTEST
            for column in range(len(h)):
                j = players[draw, column]
                own = h[column] = completed[j] + (h[column] - excess * doubt[j] if borrows else np.float32(0))
                distance[column], summed[column] = distances[j], 0
                total += own
                total_squares += own * own
                length += abs(own)

            # f and s are the first and the second cubic term, and r is the residual.
            ff = fs = ss = fr = sr = rr = count = np.float32(0)
            for portion in range(sample.first_portions[draw], sample.first_portions[draw + 1]):
                stored = np.uint64(sample.order[portion])
                for at in range(sample.first_pairs[stored], sample.first_pairs[stored + np.uint64(1)]):
                    pair = design_starts[visit] + sample.pairs[at]
                    i, precision = load_pair(design, pair), design.precisions[np.uint64(pair)]
                    u = q = np.float32(0)
                    if settings.is_first:
                        for column in range(len(h)):
                            u += design.signs[i, column] * distance[column]
                            q += design.signs[i, column] * distance[column] * distance[column]
                        found.second_terms[at] = cubic(u, q, span - _SHORTEST, span_squares, np.float32(1) / span)
                        u = q = np.float32(0)
                    for column in range(len(h)):
                        u += design.signs[i, column] * h[column]
                        q += design.signs[i, column] * h[column] * h[column]
                    r = odd_parts[at] - u
                    if settings.number:
                        f, s = cubic(u, q, total, total_squares, np.float32(1) / length), found.second_terms[at]
                        ff += precision * f * f
                        fs += precision * f * s
                        ss += precision * s * s
                        fr += precision * f * r
                        sr += precision * s * r
                        rr += precision * r * r
                        count += np.float32(1)
                        r -= settings.coefficients[0, draw] * f + settings.coefficients[1, draw] * s
                    for column in range(len(h)):
                        summed[column] += design.weights[i, column] * r
                    if len(settings.deviations):
                        r *= settings.deviations[draw] if at & 1 else -settings.deviations[draw]
                        for column in range(len(h)):
                            term = design.weights[i, column] * r
                            squares[column] += term * term
                            signed[column] += term
                ends_group = len(players) < n_groups or portion + 1 == sample.first_portions[draw + 1]
                if len(settings.deviations) and ends_group:
                    group = (group + 1) % n_groups
                    for column in range(len(h)):
                        found.variances[0, players[draw, column]] += squares[column]
                        found.factor[group, players[draw, column]] += signed[column]
                        squares[column] = signed[column] = 0
            extent = (total * total + np.float32(3) * total_squares) / (length * length)
            known_of_draw = regressors(length, extent, span / n_active, totals[visit])
            for k, each in enumerate((ff, fs, fs, ss, fr, sr, rr, count, *known_of_draw)):
                found.sums[k, draw] = each

            spare = np.float32(0)  # what fell to nobody goes back to the players
            deviation = settings.deviations[draw] if len(settings.deviations) else np.float32(0)
            for column in range(len(h)):
                spare += summed[column] * np.float32(players[draw, column] == nobody)
            for column in range(len(h)):
                j = players[draw, column]
                own = (sample.shares[draw] * h[column] + summed[column] + spare / n_active) * np.float32(j < nobody)
                found.of_draws[draw, column] = own
                found.of_visits[j, visit] += own / covered
                found.variances[1, j] += summed[column] * deviation * summed[column] * deviation
