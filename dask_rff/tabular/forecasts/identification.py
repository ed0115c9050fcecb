"""Finding the columns that name a table's series: those that leave one row for each time.

`tabular/preparation.py` calls this on the raw sample of `AutoKernelRegressor`.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.encoding.column_values import read_numbers
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.inputs.raw import RawRows
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.tabular.forecasts.keys import series_keys
from dask_rff.utils.arrays import Array, Matrix

# The documented limit on the columns that are found to name series together.
_MAX_KEY_COLUMNS = 3
# Bounds on the time of the search.
_MAX_CANDIDATES = 10
_MAX_INSPECTED_COLUMNS = 200
_MAX_ROWS = 100_000
# This share of the rows may repeat another's series and time, as the hour does when clocks go back.
_MAX_REPEATED_SHARE = 0.02
# On average a series has at least this many rows.
_MIN_ROWS_PER_SERIES = 4


class SeriesColumns(NamedTuple):
    """The positions of the input column of times, and of those that name the series."""

    time: int
    keys: tuple[int, ...]
    # Whether the user named them. If not, they must also prove to be regular.
    is_named: bool


def find_series(
    encoding: CodedEncoding, X: Matrix, n_rows: int, time_input: int | None
) -> SeriesColumns | None:
    """Return the columns that give the fewest series, or None. X is a raw sample of `n_rows`."""
    time_inputs = [encoding.sources[column][0] for column in encoding.columns_of_part("time")]
    if time_input is not None:
        time_inputs = [position for position in time_inputs if position == time_input]
    if not time_inputs:
        return None
    rows = RawRows.of(X[:_MAX_ROWS])
    candidates = _candidate_codes(encoding, rows, n_rows, time_inputs)
    # Of two rows that repeat each other, a sample rarely has both.
    max_repeated = _MAX_REPEATED_SHARE * rows.n_rows**2 / n_rows

    found: dict[SeriesColumns, int] = {}
    for position in time_inputs:
        times = encoding.code(position, "time", rows.columns[position])
        is_present = times != MISSING_CODE
        time_numbers, distinct_times = pd.factorize(times[is_present])
        for size in range(_MAX_KEY_COLUMNS + 1):
            for chosen in combinations(candidates, size):
                codes = [candidates[key][is_present] for key in chosen]
                max_series = math.prod(int(column.max(initial=0)) + 1 for column in codes)
                is_superset = any(set(known.keys) < set(chosen) for known in found)
                if (
                    is_superset
                    or max_series * len(distinct_times) < len(time_numbers) - max_repeated
                ):
                    continue
                keys = series_keys(np.reshape(codes, (size, len(time_numbers))).T)
                if len(keys) - len(pd.unique(keys + time_numbers)) <= max_repeated:
                    found[SeriesColumns(position, chosen, is_named=False)] = len(pd.unique(keys))
    best = min(found, key=found.__getitem__, default=None)
    return best if best is not None and _MIN_ROWS_PER_SERIES * found[best] <= n_rows else None


def _candidate_codes(
    encoding: CodedEncoding, rows: RawRows, n_rows: int, time_inputs: list[int]
) -> dict[int, Array]:
    """Return the values, numbered from 0, of columns of categories and then of whole numbers."""
    positions = [encoding.sources[column][0] for column in encoding.columns_of_part("level")]
    for column in np.argsort(encoding.plain.ranks)[:_MAX_INSPECTED_COLUMNS]:
        position, suffix = encoding.sources[column]
        source = encoding.columns[position]
        if isinstance(source, NumericColumn) and not suffix and position not in time_inputs:
            numbers = read_numbers(rows.columns[position], "", source.column_format)
            if not (numbers % 1).any():
                positions.append(position)

    candidates = {}
    for position in positions:
        numbers, distinct = pd.factorize(encoding.code(position, "key", rows.columns[position]))
        if _MIN_ROWS_PER_SERIES * len(distinct) <= n_rows:
            candidates[position] = numbers
        if len(candidates) == _MAX_CANDIDATES:
            break
    return candidates
