"""Cutting the space of rows into regions of about equal numbers of rows, by a sample of them.

`kernels.py` cuts along random directions, and `trees.py` along single columns. Both trees are
complete, with the root as node 1 and the children of node k as 2k and 2k + 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_rff.numerics.microaggregation import point_between
from dask_rff.utils.arrays import Array

# A node's direction and median come from this many of its rows, which gives halves within 5%.
_ROWS_PER_CUT = 512
# A node with fewer rows is not cut, so that no hyperplane describes a few rows alone.
_MIN_ROWS_TO_CUT = 8
# A cut along a column must leave this share of the rows on each side, or another column is tried.
_MIN_SHARE = 0.2
# Such uneven cuts get this many levels more than even ones would need.
_SPARE_LEVELS = 3
# No bin or code exceeds this, so a node that holds it sends every row to the left.
_NO_CUT = np.iinfo(np.int32).max


def random_hyperplanes(points: Array, depth: int, rng: np.random.RandomState) -> Array:
    """Return a tree of hyperplanes, as `KernelLayer` holds one, that halves the points each time.

    The points (n×k) must be in random order. A normal vector is drawn from their covariance, and
    then takes one step of the power iteration. So regions are compact, but differ between layers.
    """
    hyperplanes = np.zeros((2**depth, points.shape[1] + 1), np.float32)
    pending = [(1, points[: _ROWS_PER_CUT << max(depth - 1, 0)])]
    while pending:
        node, members = pending.pop()
        if node >= len(hyperplanes) or len(members) < _MIN_ROWS_TO_CUT:
            continue
        centred = members[:_ROWS_PER_CUT].astype(float)
        centred -= centred.mean(axis=0)
        normal = rng.standard_normal(len(centred)) @ centred
        normal = (centred @ normal) @ centred
        normal = (normal / (np.linalg.norm(normal) or 1.0)).astype(np.float32)
        products = members @ normal
        threshold = _cut_near_median(products[:_ROWS_PER_CUT])
        if threshold is None:
            pending.append((2 * node, members))
            continue
        hyperplanes[node, :-1] = normal
        hyperplanes[node, -1] = threshold
        if 2 * node < len(hyperplanes):
            goes_right = products > threshold
            pending += [(2 * node, members[~goes_right]), (2 * node + 1, members[goes_right])]
    return hyperplanes


class ColumnCuts(NamedTuple):
    """A partition along binned columns, as `TreeLayer` holds it."""

    cuts: Array
    region_of_leaf: Array

    @property
    def n_regions(self) -> int:
        return int(self.region_of_leaf.max()) + 1


def column_cuts(binned: Array, axes: Sequence[int], max_share: float) -> ColumnCuts:
    """Cut the rows (axes × n) until no region has more than `max_share` of them, where possible.

    Each cut is along the first of `axes` that can divide its rows fairly evenly.
    """
    n_rows = binned.shape[1]
    depth = max(int(np.ceil(-np.log2(max_share))), 0) + _SPARE_LEVELS
    cuts = np.zeros((2**depth, 2), np.int32)
    cuts[:, 1] = _NO_CUT
    region_of_leaf = np.zeros(2**depth, np.int32)
    n_regions = 0
    pending = [(1, np.arange(n_rows))]
    while pending:
        node, rows = pending.pop()
        is_large = len(rows) > max(max_share * n_rows, _MIN_ROWS_TO_CUT)
        cut = _first_even_cut(binned, rows, axes) if is_large and node < len(cuts) else None
        if cut is None:
            # The rows go on to the left at every remaining level.
            leaf = node << (depth + 1 - node.bit_length())
            region_of_leaf[leaf - len(cuts)] = n_regions
            n_regions += 1
            continue
        cuts[node] = cut
        axis, last_left_bin = cut
        goes_right = binned[axis, rows] > last_left_bin
        pending += [(2 * node + 1, rows[goes_right]), (2 * node, rows[~goes_right])]
    return ColumnCuts(cuts, region_of_leaf)


def _first_even_cut(binned: Array, rows: Array, axes: Sequence[int]) -> tuple[int, int] | None:
    for axis in axes:
        bins = binned[axis, rows].astype(float)
        threshold = _cut_near_median(bins)
        if threshold is not None and _MIN_SHARE <= np.mean(bins > threshold) <= 1 - _MIN_SHARE:
            return axis, int(np.floor(threshold))
    return None


def _cut_near_median(values: Array) -> float | None:
    """Return the point between two distinct values that halves them best, if they differ."""
    ordered = np.sort(values)
    n_below = 1 + np.flatnonzero(ordered[1:] > ordered[:-1])
    if len(n_below) == 0:
        return None
    best = n_below[np.abs(n_below - len(values) / 2).argmin()]
    return float(point_between(float(ordered[best - 1]), float(ordered[best])))
