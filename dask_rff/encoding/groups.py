"""Target-encoding groups for a column of numbers or calendar days.

A group is a set of rows that share one target mean (see `means.py`). For a categorical column the
groups are its categories. A numeric column has groups only if its values repeat often, as round
prices do. The encoders of numbers and dates use these functions to find them.

This is part of `TableEncoder`.
"""

import numpy as np

from dask_rff.utils.arrays import Array

# With two groups, a target mean is an affine function of the column's own encoding.
MIN_GROUPS = 3


def repeated_values(values: Array, *, min_rows_per_value: int) -> Array | None:
    """Return the sorted values that occur at least twice, ignoring NaN.

    Return None if the column does not suit target encoding: fewer than `MIN_GROUPS` values repeat,
    or the distinct values have fewer than `min_rows_per_value` rows each on average.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_repeated = counts > 1
    if is_repeated.sum() < MIN_GROUPS or counts.sum() < min_rows_per_value * len(distinct):
        return None
    return distinct[is_repeated]


def find_group(value: float, group_values: Array | None) -> int:
    """Do as `find_groups` for one value. Without groups, return 0."""
    if group_values is None:
        return 0
    index = int(group_values.searchsorted(value))
    is_present = index < len(group_values) and group_values[index] == value
    return index if is_present else len(group_values)


def find_groups(values: Array, group_values: Array) -> Array:
    """Return each value's index in the sorted `group_values`, or their length if it is absent."""
    # Leaving out the last one keeps every index in range.
    indices = np.searchsorted(group_values[:-1], values)
    return np.where(group_values[indices] == values, indices, len(group_values))
