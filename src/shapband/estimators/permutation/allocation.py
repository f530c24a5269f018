"""How noisy each scenario's pairs are likely to be, from what is known before any is evaluated.

A scenario gets pairs in proportion to its weight times this *spread* (Neyman 1934). A poor guess costs variance, and
adds no bias. The constants were set with those of `control`.
"""

import numpy as np

from shapband.support.arrays import Floats

_DISTANCE_POWER, _DISTANCE_FLOOR = 0.35, 0.05
"""A spread follows this power of the squared distance from the row, plus this share of the mean of that."""
_SLOPE_FLOOR = 0.3
"""It also follows the root of the link's slope, plus this share of the mean slope: mixed rows may lie anywhere."""
_REACH = 0.2
"""How far mixed rows are taken to go beyond the margins of the two that they are mixed from, in standard deviations."""
_ALIKE = 1e-5
"""Payoffs that differ by less than this share of their range count as equal."""
_FEWEST_RANKED = 16
_OUTLYING = 3
"""A scenario whose total is over this many times the mean size gets a spread in proportion to it."""


class AssumedLink:
    """A guess at a model's link function: the one that would give its background payoffs from normal margins.

    Where it is flat, as among probabilities near 0, mixing two rows changes little.
    """

    def __init__(self, payoffs: Floats) -> None:
        from scipy.special import ndtri

        self.sorted, self.margins = np.sort(payoffs), ndtri((np.arange(len(payoffs)) + 0.5) / len(payoffs))
        self.is_known = len(payoffs) >= _FEWEST_RANKED and self.sorted[0] < self.sorted[-1]
        self.near = _ALIKE * (self.sorted[-1] - self.sorted[0]) * np.array([[-1], [1]])
        self.ends = self._around(payoffs)

    def slopes(self, payoffs: Floats) -> Floats:
        """(payoffs, scenarios): the mean slope between each of these and each scenario's."""
        if not self.is_known:
            return np.ones((len(payoffs), len(self.sorted)))
        own, theirs = self._around(payoffs)[..., None], self.ends[:, :, None]
        run, rise = np.maximum(theirs[:, 1], own[:, 1]) - np.minimum(theirs[:, 0], own[:, 0])
        return rise / run

    def _around(self, payoffs: Floats) -> Floats:
        """(2, 2, payoffs): margins and then payoffs, a little below and a little above these."""
        margins = np.interp(payoffs + self.near, self.sorted, self.margins) + np.array([[-_REACH], [_REACH]])
        margins = np.minimum(np.maximum(margins, self.margins[0]), self.margins[-1])
        return np.array([margins, np.interp(margins, self.margins, self.sorted)])


def spreads(weights: Floats, squared_distances: np.ndarray, slopes: Floats, sizes: Floats) -> Floats:
    """(rows, scenarios), with a weighted mean of 1. `sizes` are those of the totals, summed over the outputs."""

    def relative(amounts: np.ndarray) -> Floats:
        return amounts / ((amounts * weights).sum(axis=1, keepdims=True) + 1e-300)

    by_distance = (relative(squared_distances) + _DISTANCE_FLOOR) ** _DISTANCE_POWER
    usual = relative(by_distance * np.sqrt(relative(slopes) + _SLOPE_FLOOR))
    return relative(np.maximum(usual, relative(sizes) / _OUTLYING))
