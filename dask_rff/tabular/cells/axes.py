"""Binning: the encoded columns as integers, which are all that trees and grids see.

An *axis* is one binned column. A number is binned by its rank. A category has two kinds of axis:
its exact code, for grids, and its position in the order of the categories' mean targets, so that
a tree can separate them with one split (Fisher 1958).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from dask_rff.numerics.microaggregation import point_between
from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import binning
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# Rarer categories share one bin in trees, since their means are mostly noise. A heuristic.
_MIN_ROWS_PER_CATEGORY = 10
# A category's mean is shrunk to the overall mean as if by this many rows. A heuristic.
_PRIOR_ROWS = 20.0
# With several outputs, categories are ordered once for each of this many: those that vary most.
_MAX_ORDERINGS = 3
# Quantiles are estimated on this many rows, which is about 100 for each bin.
_QUANTILE_ROWS = 100_000
# The saved edges of a bin of one row would pin its value down. A leaf needs as many rows.
_MIN_ROWS_PER_BIN = 3
# No category has this code: hashes are at least 0, and a missing value is -1.
_UNKNOWN_CODE = -2.0


@saved_as("axis", "column kind knots bins")
@dataclass(frozen=True, eq=False)
class Axis:
    """Takes one encoded column to integers.

    "ranked": a value between knots i - 1 and i gets `bins[i]`.
    "ordered": the knots are the codes of categories. Code i gets `bins[i]`, any other the last.
    "exact": the column already holds integer codes, which are taken as they are.

    Bins lie in [0, BINS) and need not be consecutive. They are spread over that range, so that
    dropping their low bits merges neighbours into pieces of similar size.
    """

    column: int
    kind: Literal["ranked", "ordered", "exact"]
    knots: tuple[float, ...] = ()
    bins: tuple[int, ...] = ()


class ColumnRoles(NamedTuple):
    """The positions of the encoded columns that get each kind of axis."""

    ranked: Sequence[int]
    ordered: Sequence[int]
    exact: Sequence[int]
    # The encoder's own columns, which come before the codes.
    n_kernel_columns: int


@saved_as("axes", "axes n_plain", n_plain="n_kernel_columns")
@dataclass(frozen=True, eq=False)
class Axes:
    """All the axes of a model. The exact ones come last, and trees do not use them."""

    axes: tuple[Axis, ...]
    n_kernel_columns: int

    __getstate__ = state_without_caches

    @classmethod
    def learn(cls, X: Array, Y: Array, roles: ColumnRoles) -> Self:
        """Learn the bins and the categories' order from X (n×p) and Y."""
        ranked_axes = [_ranked_axis(column, X[:, column]) for column in roles.ranked]
        return cls._with_categories(ranked_axes, X, Y, roles, slice(None))

    def reordered(self, X: Array, Y: Array, roles: ColumnRoles, training: Array) -> Self:
        """Return the same axes, with the categories' order learnt from the `training` rows."""
        ranked_axes = [axis for axis in self.axes if axis.kind == "ranked"]
        return self._with_categories(ranked_axes, X, Y, roles, training)

    @classmethod
    def _with_categories(
        cls, axes: list[Axis], X: Array, Y: Array, roles: ColumnRoles, training: Array | slice
    ) -> Self:
        leading_outputs = np.argsort(-Y.var(axis=0), kind="stable")[:_MAX_ORDERINGS]
        for column in roles.ordered:
            axes += _ordered_axes(column, X[:, column], Y[:, leading_outputs], training)
        axes = [axis for axis in axes if len(set(axis.bins)) > 1]
        if not axes:
            # The compiled loops need an axis, even if no column varies.
            axes = [Axis(0, "ranked", (), (0,))]
        exact_axes = [Axis(column, "exact") for column in roles.exact]
        return cls((*axes, *exact_axes), roles.n_kernel_columns)

    @cached_property
    def n_tree_axes(self) -> int:
        """The number of axes that trees can split."""
        return sum(axis.kind != "exact" for axis in self.axes)

    def typical_row(self, width: int) -> Array:
        """Return an encoded row with central numbers and dates, and with unknown categories."""
        row = np.where(np.arange(width) < self.n_kernel_columns, 0.0, _UNKNOWN_CODE)
        for axis in self.axes:
            if axis.kind == "ranked" and axis.knots and axis.column >= self.n_kernel_columns:
                row[axis.column] = axis.knots[len(axis.knots) // 2]
        return row

    def rebinned(self, X: Array, binned: Array, changed: Sequence[int]) -> Array:
        """Return `self(X)`, given bins that are right for all but the `changed` axes."""
        binned = binned.copy()
        binned[changed] = replace(self, axes=tuple(self.axes[axis] for axis in changed))(X)
        return binned

    def __call__(self, X: Array) -> Array:
        """Return the bins of encoded rows (n×p) as int32, transposed: axes × n."""
        layout, knots, bins = self._tables
        n_rows, width = X.shape
        if width <= self._last_column:
            raise ValueError(f"The axes need over {self._last_column} columns, but X has {width}.")
        binned = np.empty((len(self.axes), n_rows), np.int32)
        X = np.asarray(X, np.float64)
        run(binning.find_bins, (), binned, X, n_rows, width, layout, len(layout), knots, bins)
        return binned

    @cached_property
    def _last_column(self) -> int:
        return max((axis.column for axis in self.axes), default=-1)

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """The `layout`, `knots` and `bins` of `binning.find_bins`."""
        layout = []
        knots: list[float] = []
        bins: list[int] = []
        for axis in self.axes:
            kind = binning.AXIS_KINDS.index(axis.kind)
            layout.append((axis.column, kind, len(knots), len(axis.knots)))
            knots += [*axis.knots, np.inf]
            bins += axis.bins or [0]
        return np.array(layout, np.int64), np.array(knots), np.array(bins, np.int32)


def _ranked_axis(column: int, values: Array) -> Axis:
    """Bin a numeric column by rank, with each knot between two observed values."""
    extremes = values.min(), values.max()
    distinct, counts = np.unique(np.r_[values[:_QUANTILE_ROWS], extremes], return_counts=True)
    # Half of the range is shared out by rows, and half equally among the distinct values. By
    # quantiles alone, the rare values of a column that is mostly zero would share a few bins.
    widths = counts / counts.sum() + 1 / len(counts)
    bins = ((np.cumsum(widths) - widths / 2) * (BINS / 2)).astype(int)
    counts[[0, -1]] = [np.count_nonzero(values == extreme) for extreme in extremes]
    last_in_bin = _edges_with_enough_rows(np.flatnonzero(np.diff(bins)), np.cumsum(counts))
    knots = point_between(distinct[last_in_bin], distinct[last_in_bin + 1])
    return Axis(column, "ranked", tuple(knots.tolist()), tuple(bins[[*last_in_bin, -1]].tolist()))


def _edges_with_enough_rows(edges: Array, cumulative_counts: Array) -> Array:
    """Drop the edges that would leave a bin too few rows. Edge i follows distinct value i."""
    rows_per_bin = np.diff(np.r_[0, cumulative_counts[edges], cumulative_counts[-1]])
    if rows_per_bin.min() >= _MIN_ROWS_PER_BIN:
        return edges
    accepted = []
    rows_in_earlier_bins = 0
    max_rows_to_left = int(cumulative_counts[-1]) - _MIN_ROWS_PER_BIN
    for edge, rows_to_left in zip(edges.tolist(), cumulative_counts[edges].tolist(), strict=True):
        if rows_in_earlier_bins + _MIN_ROWS_PER_BIN <= rows_to_left <= max_rows_to_left:
            accepted.append(edge)
            rows_in_earlier_bins = rows_to_left
    return np.array(accepted, int)


def _ordered_axes(column: int, codes: Array, Y: Array, training: Array | slice) -> list[Axis]:
    """Return an axis for each column of Y, which ranks the categories by their shrunk means."""
    categories, category_of_row, counts = np.unique(codes, return_inverse=True, return_counts=True)
    # One bin is left for all other categories.
    frequent = np.argsort(-counts, kind="stable")[: BINS - 1]
    frequent = np.sort(frequent[counts[frequent] >= _MIN_ROWS_PER_CATEGORY])
    if len(frequent) == 0:
        return []
    if len(categories) == 2:
        # Every order gives the same split.
        Y = Y[:, :1]

    category_of_row = category_of_row[training]
    training_counts = np.bincount(category_of_row, minlength=len(categories))
    knots = tuple(categories[frequent].tolist())
    axes = []
    for y in Y[training].T:
        sums = np.bincount(category_of_row, y - y.mean(), len(categories))
        effects = sums / (training_counts + _PRIOR_ROWS)
        # The other categories are ranked as having no effect.
        ranks = np.append(effects[frequent], 0).argsort(kind="stable").argsort()
        bins = ((ranks + 0.5) * BINS / len(ranks)).astype(int)
        axes.append(Axis(column, "ordered", knots, tuple(bins.tolist())))
    return axes
