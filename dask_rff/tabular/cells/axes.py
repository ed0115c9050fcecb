"""The axes along which trees and grids cut: ranks of numbers, exact levels, and ordered levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.numerics.microaggregation import point_between
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

# Trees tell levels apart only if they have this many rows, and only the most frequent of those.
_FEWEST_ROWS, _MOST_LEVELS = 10, BINS - 1
# A level's mean is drawn towards that of all rows as if by this many rows.
_SMOOTHING = 20.0
_MOST_ORDERS, _KNOT_ROWS = 3, 100_000
# The saved knots around a bin of one row would pin its value down. A leaf needs as many rows.
_MIN_ROWS_PER_BIN = 3


@saved_as("axis", "column kind knots bins")
@dataclass(frozen=True, eq=False)
class Axis:
    """Takes one encoded column to whole numbers.

    If it is "ranked", a value gets the bin of its place among the knots. If it is "ordered", the
    knots are levels with a bin each, and any other gets the last bin. An "exact" axis takes a code
    as it is.
    """

    column: int
    kind: str
    knots: tuple[float, ...] = ()
    bins: tuple[int, ...] = ()

    @property
    def n_values(self) -> int:
        return len(self.bins)


@saved_as("axes", "axes n_plain")
@dataclass(frozen=True, eq=False)
class Axes:
    axes: tuple[Axis, ...]
    # How many encoded columns stand before the codes.
    n_plain: int

    @classmethod
    def of(
        cls,
        X: Array,
        Y: Array,
        ranked: Sequence[int],
        exact: Sequence[int],
        levels: Sequence[int],
        n_plain: int,
        known: Array | slice = slice(None),
    ) -> Self:
        """Learn axes for these columns. `levels` are also ordered by their `known` means of Y."""
        axes = [_ranked(column, X[:_KNOT_ROWS, column], X[:, column]) for column in ranked]
        responses = Y[:, np.argsort(-Y.var(axis=0), kind="stable")[:_MOST_ORDERS]]
        for column in levels:
            axes += _ordered(column, X[:, column], responses, known)
        axes = [axis for axis in axes if len(set(axis.bins)) > 1] or [Axis(0, "ranked", (), (0,))]
        return cls((*axes, *(Axis(column, "exact") for column in exact)), n_plain)

    __getstate__ = fields_alone

    @cached_property
    def n_binned(self) -> int:
        """The number of axes, which come first, that trees can cut."""
        return sum(axis.kind != "exact" for axis in self.axes)

    def centre(self, width: int) -> Array:
        """Return an encoded row with typical numbers and dates, and with unknown codes."""
        row = np.where(np.arange(width) < self.n_plain, 0.0, -2.0)
        for axis in self.axes:
            if axis.kind == "ranked" and axis.knots and axis.column >= self.n_plain:
                row[axis.column] = axis.knots[len(axis.knots) // 2]
        return row

    def __call__(self, X: Array) -> Array:
        """Return int32, with a row for each axis and a column for each row of X."""
        out = np.empty((len(self.axes), len(X)), np.int32)
        for axis, (knots, bins), own in zip(self.axes, self._arrays, out, strict=True):
            values = np.ascontiguousarray(X[:, axis.column])
            if axis.kind == "exact":
                own[:] = values
                continue
            places = knots.searchsorted(values)
            if axis.kind == "ordered":
                places[knots.take(places, mode="clip") != values] = -1
            own[:] = bins[places]
        return out

    @cached_property
    def _arrays(self) -> list[tuple[Array, Array]]:
        return [(np.array(axis.knots), np.array(axis.bins, np.int32)) for axis in self.axes]


def _ranked(column: int, some: Array, values: Array) -> Axis:
    """Cut between values, and spread the pieces over the bins by their rank."""
    extremes = values.min(), values.max()
    distinct, counts = np.unique(np.r_[some, extremes], return_counts=True)
    # A rare value gets room of its own, which it would not by its share of the rows alone.
    sizes = counts / counts.sum() + 1 / len(counts)
    bins = ((np.cumsum(sizes) - sizes / 2) * (BINS / 2)).astype(int)
    counts[[0, -1]] = [np.count_nonzero(values == extreme) for extreme in extremes]
    last = _cuts_with_enough_rows(np.flatnonzero(np.diff(bins)), np.cumsum(counts))
    knots = point_between(distinct[last], distinct[last + 1])
    return Axis(column, "ranked", tuple(knots.tolist()), tuple(bins[[*last, -1]].tolist()))


def _cuts_with_enough_rows(cuts: Array, rows_up_to: Array) -> Array:
    """Drop the cuts that would leave a bin too few rows. A cut is the last value to its left."""
    kept, rows_before, last_allowed = [], 0, int(rows_up_to[-1]) - _MIN_ROWS_PER_BIN
    for cut, rows_left in zip(cuts.tolist(), rows_up_to[cuts].tolist(), strict=True):
        if rows_before + _MIN_ROWS_PER_BIN <= rows_left <= last_allowed:
            kept.append(cut)
            rows_before = rows_left
    return np.array(kept, int)


def _ordered(column: int, codes: Array, Y: Array, known: Array | slice) -> list[Axis]:
    levels, positions, counts = np.unique(codes, return_inverse=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
    if len(kept := np.sort(kept[counts[kept] >= _FEWEST_ROWS])) == 0:
        return []
    axes, counts = [], np.bincount(positions := positions[known], minlength=len(levels))
    for y in Y[known].T[: 1 if len(levels) == 2 else None]:
        means = np.bincount(positions, y - y.mean(), len(levels)) / (counts + _SMOOTHING)
        ranks = np.append(means[kept], 0).argsort(kind="stable").argsort()
        bins = ((ranks + 0.5) * BINS / len(ranks)).astype(int)
        axes.append(Axis(column, "ordered", tuple(levels[kept].tolist()), tuple(bins.tolist())))
    return axes
