"""Linear interpolation in compiled code. NumPy searches all the knots for each point, which takes far longer."""

import numpy as np

from shapband.support.arrays import Floats, Ints
from shapband.support.compiling import compiled

_CELLS = 4096


class Curve:
    """The link `np.interp(points, knots, heights)`, for one column. Cells of equal width say where to start looking."""

    def __init__(self, knots: Floats, heights: Floats) -> None:
        knots, self._heights = np.array(knots, float), np.array(heights, float)
        self._knots, self._slopes, gaps = np.append(knots, np.inf), np.zeros(len(knots)), np.diff(knots)
        np.divide(np.diff(self._heights), gaps, out=self._slopes[:-1], where=gaps > 0)
        self._scale = _CELLS / max(np.ptp(knots), 1e-300)
        cells = ((knots - knots[0]) * self._scale).astype(np.intp)
        self._firsts = np.maximum(np.searchsorted(cells, np.arange(_CELLS + 1)) - 1, 0)
        """For each cell, the last knot of an earlier one."""

    def __call__(self, points: Floats) -> Floats:
        out = np.clip(points.ravel(), self._knots[0], self._knots[-2])
        _interpolate(self._knots, self._heights, self._slopes, self._firsts, self._scale, out)
        return out[:, None]


@compiled(_nrt=False)
def _interpolate(knots: Floats, heights: Floats, slopes: Floats, firsts: Ints, scale: float, points: Floats) -> None:
    """In place."""
    lowest = knots[0]
    for i in range(len(points)):
        point = points[i]
        at = firsts[np.uintp((point - lowest) * scale if point > lowest else 0.0)]
        while knots[np.uintp(at + 1)] <= point:
            at += 1
        points[i] = heights[np.uintp(at)] + slopes[np.uintp(at)] * (point - knots[np.uintp(at)])
