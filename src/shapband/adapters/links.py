"""The functions that turn margins into a model's outputs. Each maps (rows, margins) to (rows, outputs), row by row.

They are called on millions of rows, in column-major order, so they work a column at a time. None uses a matrix product,
whose rounding would depend on a row's place: equal margins must give equal outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shapband.support.arrays import Floats

Link = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Affine:
    """`margins @ slopes + offset`. Only through such a link do exact values stay exact."""

    slopes: Floats
    offset: Floats

    @classmethod
    def of(cls, slopes: Floats) -> "Affine":
        return cls(np.array(slopes, float), np.zeros(slopes.shape[1]))

    def __call__(self, margins: Floats) -> Floats:
        if self.is_identity:
            return margins
        out = np.empty((len(margins), len(self.offset)), order="F")
        each = zip(out.T, self.slopes.T, self._sources, self.offset, strict=True)
        for column, slopes, (first, *others), offset in each:
            np.multiply(margins[:, first], slopes[first], out=column)
            for margin in others:
                column += slopes[margin] * margins[:, margin]
            if offset:
                column += offset
        return out

    @cached_property
    def _sources(self) -> list[list[int]]:
        """The margins that each output depends on, and at least one."""
        return [np.flatnonzero(slopes).tolist() or [0] for slopes in np.ascontiguousarray(self.slopes.T != 0)]

    @cached_property
    def selects(self) -> bool:
        """Whether each output is just one of the margins."""
        is_sparse = np.count_nonzero(self.slopes) == len(self.offset)
        return bool(is_sparse and (self.slopes.max(axis=0) == 1).all() and not self.offset.any())

    @cached_property
    def is_identity(self) -> bool:
        return len(self.slopes) == len(self.offset) and bool((self.slopes.diagonal() == 1).all()) and self.selects


@dataclass(frozen=True)
class Chain:
    first: Link
    second: Link

    def __call__(self, margins: Floats) -> Floats:
        return self.second(self.first(margins))


@dataclass(frozen=True)
class SideBySide:
    """Each link takes the next so many margins."""

    links: list[Link]
    widths: list[int]

    def __call__(self, margins: Floats) -> Floats:
        spans = pairwise(np.cumsum([0, *self.widths]))
        outputs = [link(margins[:, start:stop]).T for link, (start, stop) in zip(self.links, spans, strict=True)]
        return np.concatenate(outputs).T


def chain(first: Link, second: Link) -> Link:
    if second is identity:
        return first
    if isinstance(first, Affine) and first.is_identity:
        return second
    if isinstance(first, Affine) and isinstance(second, Affine):
        return Affine(first.slopes @ second.slopes, first.offset @ second.slopes + second.offset)
    if isinstance(first, Chain) and isinstance(first.second, Affine) and isinstance(second, Affine):
        return Chain(first.first, chain(first.second, second))
    if isinstance(first, Chain) and isinstance(second, Affine) and second.selects and _is_sigmoid(first.second):
        return Chain(chain(first.first, second), first.second)  # which spares the columns that are dropped
    return Chain(first, second)


def _is_sigmoid(link: Link) -> bool:
    return getattr(link, "func", link) is sigmoid


def split_into_terms(link: Link) -> list[Link]:
    """Functions whose sum is the link, each of the next equally many margins: one for each fold or voter, say."""
    if not (isinstance(link, Chain) and isinstance(link.first, SideBySide) and isinstance(link.second, Affine)):
        return [link]
    members, top = link.first, link.second
    if len(set(members.widths)) > 1:
        return [link]
    ends = np.cumsum([member(np.zeros((1, members.widths[0]))).shape[1] for member in members.links])
    each = zip(members.links, np.split(top.slopes, ends[:-1]), strict=True)
    return [chain(member, Affine(slopes, top.offset / len(members.links))) for member, slopes in each]


def side_by_side(links: list[Link], widths: list[int]) -> Link:
    from scipy.linalg import block_diag

    if len(links) == 1:
        return links[0]
    affine = [link for link in links if isinstance(link, Affine)]
    if len(affine) < len(links):
        return SideBySide(links, widths)
    return Affine(block_diag(*(link.slopes for link in affine)), np.concatenate([link.offset for link in affine]))


def identity(margins: Floats) -> Floats:
    return margins


def sigmoid(margins: Floats, steepness: float = 1.0) -> Floats:
    """On a binary classifier's margins, (-m, m), this gives (1 - p, p)."""
    out = margins * -steepness
    with np.errstate(over="ignore"):
        np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def softmax(margins: Floats, steepness: float = 1.0) -> Floats:
    out = margins - margins.max(axis=1, keepdims=True)
    out *= steepness
    np.exp(out, out=out)
    out /= out.sum(axis=1, keepdims=True)
    return out


def normalize(scores: Floats) -> Floats:
    """Shares of each row's sum, or equal ones where it is zero."""
    total = scores.sum(axis=1, keepdims=True)
    return np.divide(scores, total, out=np.full_like(scores, 1 / scores.shape[1]), where=total != 0)
