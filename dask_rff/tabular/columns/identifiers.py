"""Finding numeric columns whose values name subjects, such as patient or shop numbers.

In such a column each value has its own effect on y, unrelated to the effects of the values next to
it. In a true quantity, neighbouring values have similar effects.

The self-tuning models re-encode such columns (`preparation.py`), and widen their intervals for new
values of them (`backtests.py`).
"""

from dataclasses import replace

import numpy as np

from dask_rff.encoding import column_values as cells
from dask_rff.encoding.column_choice import fit_column
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.raw import RawRows
from dask_rff.tabular.rows import every_nth
from dask_rff.utils.arrays import Array, Matrix, column_name

# A column with this many categories is likely to have new ones later. A heuristic.
MIN_SUBJECTS = 15
# Trees and grids see every category, so the kernel needs one-hot columns for only this many.
MAX_ONE_HOT_CATEGORIES = 12
# Subjects have several rows each on average, and none has a large share of the table.
_MIN_ROWS_PER_SUBJECT = 3
_MAX_SHARE_OF_ONE_SUBJECT = 0.2
# The documented share of the variance of y from which ids are treated as categories.
_MIN_EXPLAINED_SHARE = 0.05
# A subject's mean must be two thirds signal. This is an effect size and no test: trees overfit on
# categories whose means are noisier, however significant their effects are.
_MIN_SIGNAL_TO_NOISE = 2
# This many rows estimate the variances well enough.
_MAX_ROWS = 100_000
# For normal effects, the mean of the squared steps is 2.2 times their median. This allows more.
_MAX_MEAN_OVER_MEDIAN = 4
# Larger floats are written with exponents, and would not match their own text as categories.
_MAX_IDENTIFIER = 1e15


def subject_variance(x: Array, y: Array) -> float:
    """Return the variance of the effects on y that neighbouring values of x do not share.

    It is 0 unless the values look like subjects: that variance is over half of all that x
    explains, and large beside the sampling variance of one value's mean.
    """
    rows = every_nth(len(x), _MAX_ROWS)
    x = x[rows]
    y = y[rows]
    _, value_of_row, counts = np.unique(x, return_inverse=True, return_counts=True)
    if not MIN_SUBJECTS <= len(counts) <= len(x) / _MIN_ROWS_PER_SUBJECT:
        return 0.0
    if counts.max() > _MAX_SHARE_OF_ONE_SUBJECT * len(x):
        return 0.0
    means = np.bincount(value_of_row, y) / counts
    within_variance = np.square(y - means[value_of_row]).sum() / (len(x) - len(counts))

    # Half the squared step between neighbouring means estimates that variance (von Neumann 1941),
    # plus the sampling variance of a mean. A few sharp peaks, as at the rush hours, would inflate
    # the mean step, so the median bounds it.
    half_squared_steps = np.diff(means) ** 2 / 2
    harmonic_counts = 2 / (1 / counts[1:] + 1 / counts[:-1])
    step_variance = min(
        np.average(half_squared_steps, weights=harmonic_counts),
        _MAX_MEAN_OVER_MEDIAN * np.median(half_squared_steps),
    )
    sampling_variance = within_variance / harmonic_counts.mean()
    unshared_variance = step_variance - sampling_variance
    explained_variance = y.var() - within_variance
    min_variance = max(explained_variance / 2, _MIN_SIGNAL_TO_NOISE * sampling_variance)
    return float(unshared_variance) if unshared_variance > min_variance else 0.0


def with_identifiers_as_categories(
    encoding: Encoding, X: Matrix, y: Array, time_column: int | None
) -> Encoding:
    """Return the encoding in which columns of whole numbers that name subjects are categories.

    As a number, each id would get a narrow bump of the kernel, and a new id any score at all.
    `X` holds raw rows, and `y` one numeric target.
    """
    columns = list(encoding.columns)
    for position, values in enumerate(RawRows.of(X).columns):
        column = columns[position]
        if not isinstance(column, NumericColumn) or position == time_column:
            continue
        label = column_name(position, encoding.names)
        x = cells.read_numbers(values, label, column.column_format)
        if np.nan_to_num(x % 1).any() or (np.abs(x) >= _MAX_IDENTIFIER).any():
            continue
        if subject_variance(x, y) > _MIN_EXPLAINED_SHARE * y.var():
            columns[position] = fit_column(
                values, label, None, max_categories=MAX_ONE_HOT_CATEGORIES, with_groups=False
            )
    return replace(encoding, columns=tuple(columns))
