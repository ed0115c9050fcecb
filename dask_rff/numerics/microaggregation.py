"""Statistics of a sample that are safe to save in a model, since none is the value of a single row.

Order statistics, such as quantiles, extremes and the median, are values of rows, so a saved model
would disclose them. Microaggregation (Defays and Nanopoulos 1993) puts the mean of a few
neighbouring values in their place. The encoder, the losses and the self-tuning models use these
functions for the knots and thresholds that they store.
"""

import numpy as np

from dask_rff.numerics.cleaning import MIN_DISTINCT_ROWS
from dask_rff.utils.arrays import Array

# The number of distinct values behind each mean. A heuristic.
GROUP_SIZE = 4
# In a column of many values, only one with this share of the rows counts as common. One that
# merely repeats may belong to a single subject with several rows. A heuristic.
_MIN_COMMON_SHARE = 0.05
# The share of the median spacing by which `enclosing_range` moves an end. A heuristic.
_RANGE_MARGIN = 1 / 16


def quantile_knots(values: Array, max_knots: int) -> Array:
    """Return ascending points that divide the values about evenly, like their quantiles.

    Each is a value that is common in the sample, or the mean of a group of the other values.
    There is at least one, and there are at most `max_knots` besides the common values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_common = counts > 1
    if len(distinct) > MIN_DISTINCT_ROWS:
        is_common &= counts >= _MIN_COMMON_SHARE * len(values)
    means = _group_means(distinct[~is_common], counts[~is_common], max_groups=max_knots)
    knots = np.union1d(distinct[is_common], means)
    if len(knots) == 0:
        return np.array([_column_means(distinct)])
    return knots


def _group_means(distinct: Array, counts: Array, max_groups: int) -> Array:
    """Return the means of disjoint groups of `GROUP_SIZE` neighbours among sorted values.

    If there could be more than `max_groups`, they are chosen at about even quantiles of the rows,
    of which `counts` gives the number with each value.
    """
    n_groups = len(distinct) // GROUP_SIZE
    if n_groups == 0:
        return np.empty(0)
    # The groups reach both ends, and the few values that are left over lie between them.
    starts = np.linspace(0, len(distinct) - GROUP_SIZE, n_groups).astype(int)
    if n_groups > max_groups:
        ranks = np.cumsum(counts)[starts]
        even_ranks = np.linspace(ranks[0], ranks[-1], max_groups)
        starts = starts[np.unique(ranks.searchsorted(even_ranks))]
    # Each column of this index is one group.
    members = starts + np.arange(GROUP_SIZE)[:, None]
    return _column_means(distinct[members])


def central_mean(values: Array) -> Array:
    """Return, for each column, the mean of the three or four values around its median."""
    n_rows = len(values)
    first_rank = max((n_rows - 1) // 2 - 1, 0)
    last_rank = min(n_rows // 2 + 1, n_rows - 1)
    partitioned = np.partition(values, [first_rank, last_rank], axis=0)
    return _column_means(partitioned[first_rank : last_rank + 1])


def point_between(low: Array | float, high: Array | float) -> Array:
    """Return a number with few binary digits in the middle half of each interval.

    An exact midpoint would let anyone who knows one end work out the other.
    """
    width = np.maximum(np.subtract(high, low), np.finfo(float).tiny)
    # The largest power of two that is at most half of the width.
    spacing = np.exp2(np.floor(np.log2(width)) - 1)
    # The quotient can overflow for an interval of no width, and is then clipped to its one point.
    with np.errstate(over="ignore"):
        midpoint = low + width / 2
        rounded = np.round(midpoint / spacing) * spacing
    return np.clip(rounded, low, high)


def enclosing_range(values: Array) -> tuple[float, float]:
    """Return the minimum and the maximum of two or more distinct values.

    An end that only one row has is moved outwards, by a small part of the median spacing.
    """
    distinct, counts = np.unique(values, return_counts=True)
    margin = np.median(np.diff(distinct)) * _RANGE_MARGIN
    low = distinct[0] - margin if counts[0] == 1 else distinct[0]
    high = distinct[-1] + margin if counts[-1] == 1 else distinct[-1]
    return float(low), float(high)


def _column_means(values: Array) -> Array:
    # Dividing first keeps numbers near the end of float64's range from overflowing.
    return (values / len(values)).sum(axis=0)
