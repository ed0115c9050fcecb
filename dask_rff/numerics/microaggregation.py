"""Numbers that describe a sample and are safe to save, since none is the value of a single row.

Order statistics, such as quantiles, extremes and the median, are values of rows. Microaggregation
(Defays and Nanopoulos 1993) puts the mean of a few neighbouring values in their place.
"""

import numpy as np

from dask_rff.numerics.flaws import FEWEST_ORIGINALS
from dask_rff.utils.arrays import Array

# The number of distinct values behind each mean.
GROUP_SIZE = 4
# In a column of many values, only one with this share of the rows counts as common. One that
# merely repeats may belong to a single subject with several rows.
_COMMON_SHARE = 0.05


def quantile_knots(values: Array, max_knots: int) -> Array:
    """Return ascending points that divide the values about evenly, like their quantiles.

    Each is a value that is common in the sample, or the mean of a group of the other values.
    There is at least one, and there are at most `max_knots` besides the common values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_common = counts > 1
    if len(distinct) > FEWEST_ORIGINALS:
        is_common &= counts >= _COMMON_SHARE * len(values)
    means = _group_means(distinct[~is_common], counts[~is_common], max_knots)
    knots = np.union1d(distinct[is_common], means)
    return knots if len(knots) else np.array([_mean(distinct)])


def _group_means(distinct: Array, counts: Array, max_groups: int) -> Array:
    """Return the means of disjoint runs of `GROUP_SIZE` sorted values, spread evenly by count."""
    n_groups = len(distinct) // GROUP_SIZE
    if n_groups == 0:
        return np.empty(0)
    # The runs reach both ends, and the few values that are left over lie between them.
    starts = np.linspace(0, len(distinct) - GROUP_SIZE, n_groups).astype(int)
    if n_groups > max_groups:
        rows_below = np.cumsum(counts)[starts]
        targets = np.linspace(rows_below[0], rows_below[-1], max_groups)
        starts = starts[np.unique(rows_below.searchsorted(targets))]
    return _mean(distinct[starts + np.arange(GROUP_SIZE)[:, None]])


def central_mean(values: Array) -> Array:
    """Return, for each column, the mean of the three or four values around its median."""
    n_rows = len(values)
    first, last = max((n_rows - 1) // 2 - 1, 0), min(n_rows // 2 + 1, n_rows - 1)
    return _mean(np.partition(values, [first, last], axis=0)[first : last + 1])


def point_between(low: Array | float, high: Array | float) -> Array:
    """Return a round binary number in the middle half of each interval.

    From a midpoint, anyone who knows one end can work out the other.
    """
    width = np.maximum(np.subtract(high, low), np.finfo(float).tiny)
    step = np.exp2(np.floor(np.log2(width)) - 1)
    with np.errstate(over="ignore"):
        rounded = np.round((low + width / 2) / step) * step
    return np.clip(rounded, low, high)


def enclosing_range(values: Array) -> tuple[float, float]:
    """Return the least and the greatest of two or more distinct values.

    An end that only one row has moves outwards by a small part of the usual spacing.
    """
    distinct, counts = np.unique(values, return_counts=True)
    margin = np.median(np.diff(distinct)) / 16
    low = distinct[0] - margin * (counts[0] == 1)
    high = distinct[-1] + margin * (counts[-1] == 1)
    return float(low), float(high)


def _mean(values: Array) -> Array:
    # Dividing first keeps numbers near the end of float64's range from overflowing.
    return (values / len(values)).sum(axis=0)
