"""Detect rows that are sums of other rows.

Spreadsheets often have a row of totals, or several of subtotals. In a fit, such a row is an extreme
outlier. This module has the numerical tests, and warns of such rows in frames. For CSV files and
workbooks, `delimited/total_rows.py` applies the same tests.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.raw import RawRows
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# The number of numeric columns that are tested. A heuristic that bounds the time.
MAX_TESTED_COLUMNS = 32
# A row is compared with the others in a run of this many rows. A heuristic.
N_NEIGHBOURS = 1000
# The first subtotal is sought among this many rows. A heuristic.
_MAX_SEARCHED_ROWS = 20_000
# A value is outsized if it is over this many times as large as every neighbour. A heuristic.
_OUTSIZE_FACTOR = 2
# A spreadsheet adds its numbers before it rounds them for display, so sums are not exact.
_SUM_RELATIVE_TOLERANCE = 1e-3
# A subtotal must be the sum of this many distinct rows. Otherwise quantities of 1, 1, 1 and then 3
# would look like one, whatever their prices.
_MIN_SUBTOTAL_ROWS = 3
# A subtotal must be the sum in this many columns, since one could match by chance.
_MIN_SUBTOTAL_COLUMNS = 2

SUBTOTAL_WARNING = "is the sum of the rows above it. If it is a total, delete it and any others."


def warn_of_totals(frame: pd.DataFrame) -> None:
    """Warn if the last or first row of a frame is the sum of the others, or one is a subtotal."""
    positions = [position for position, dtype in enumerate(frame.dtypes) if dtype.kind in "iuf"]
    positions = positions[:MAX_TESTED_COLUMNS]
    if not positions or frame.empty:
        return

    def column_sums() -> Array:
        return np.array([frame.iloc[:, position].sum() for position in positions], float)

    def numbers_in(rows: slice) -> Array:
        return frame[rows].iloc[:, positions].to_numpy(float, na_value=np.nan)

    first_rows = numbers_in(slice(_MAX_SEARCHED_ROWS))
    last_rows_reversed = numbers_in(slice(None, -N_NEIGHBOURS - 1, -1))
    for end, rows in (("last", last_rows_reversed), ("first", first_rows)):
        if count_summed_columns(rows, column_sums):
            warn(f"The {end} row of X is the sum of the others. If it is a total, drop it.")
            return
    subtotal_row = find_first_subtotal(first_rows)
    if subtotal_row is not None:
        warn(f"Row {subtotal_row} of X {SUBTOTAL_WARNING}")


def warn_of_sampled_totals(X: RawRows, y: Array | None) -> None:
    """Apply `warn_of_totals` to a lazy table that fitted whole in the sample, and to its y."""
    numeric_columns = [
        column
        for column in X.columns
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    ]
    columns = [to_floats(column) for column in numeric_columns[:MAX_TESTED_COLUMNS]]
    if y is not None and y.ndim == 1 and y.dtype.kind in "iuf":
        columns.insert(0, y)
    warn_of_totals(pd.DataFrame(dict(enumerate(columns))))


def count_summed_columns(
    rows: Array, column_sums: Callable[[], Array], *, is_labelled: bool = False
) -> int:
    """Return the number of columns in which `rows[0]` is the sum of all the table's other rows.

    The result is 0 unless at least half of the row's finite values are such sums. Zeros are not
    counted, and neither are values of an ordinary size, unless the row is labelled as a total.

    Parameters
    ----------
    rows : array of shape (n_rows, n_columns)
        The suspect row, followed by its neighbours, with NaN for missing values.
    column_sums : callable
        Returns the sums over the whole table, the suspect row included. It may be expensive, so it
        is called only if the row is labelled or has an outsized value.
    is_labelled : bool
        Whether the row has a label such as "Total".
    """
    suspect = rows[0]
    with np.errstate(all="ignore"):
        largest_neighbour = np.fmax.reduce(np.abs(rows[1:N_NEIGHBOURS]), axis=0, initial=0)
        is_eligible = is_labelled | (np.abs(suspect) > _OUTSIZE_FACTOR * largest_neighbour)
        if not is_eligible.any():
            return 0
        sums_of_others = column_sums() - suspect
        is_sum = np.isclose(suspect, sums_of_others, rtol=_SUM_RELATIVE_TOLERANCE, atol=0)
    if 2 * is_sum.sum() < np.isfinite(suspect).sum():
        return 0
    return int(np.sum(is_sum & is_eligible & (suspect != 0)))


def find_first_subtotal(rows: Array) -> int | None:
    """Return the position of the first row that is the sum of all those above it, if any is."""
    rows = np.nan_to_num(rows[:_MAX_SEARCHED_ROWS])
    first_candidate = _MIN_SUBTOTAL_ROWS
    with np.errstate(all="ignore"):
        # Row i of these two arrays is about rows[first_candidate + i].
        largest_above = np.maximum.accumulate(np.abs(rows))[first_candidate - 1 : -1]
        is_outsized = np.abs(rows[first_candidate:]) > _OUTSIZE_FACTOR * largest_above

        for offset in np.flatnonzero(is_outsized.sum(axis=1) >= _MIN_SUBTOTAL_COLUMNS):
            row = first_candidate + int(offset)
            sums_so_far = partial(np.sum, rows[: row + 1], axis=0)
            if count_summed_columns(rows[row::-1], sums_so_far) < _MIN_SUBTOTAL_COLUMNS:
                continue
            distinct_rows_above = np.unique(rows[:row, is_outsized[offset]], axis=0)
            if len(distinct_rows_above) >= _MIN_SUBTOTAL_ROWS:
                return row
    return None


def to_floats(column: pa.Array) -> Array:
    """Return a numeric Arrow column as float64, with NaN for missing values."""
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
