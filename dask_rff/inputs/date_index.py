"""Making columns of a frame's index of dates, by which the self-tuning models forecast."""

import pandas as pd

from dask_rff.utils.arrays import Data, Names

# What pandas calls the column that it makes of an index without a name.
_UNNAMED = "index"


def with_date_index(table: Data, fitted_names: Names, *, is_new_fit: bool) -> Data:
    """Return the frame with a column for each level of an index that has dates. The index stays.

    A new fit takes every level that is no column yet, and a fitted model those that it has by name.
    """
    if not (is_new_fit or fitted_names):
        return table
    index = table.index
    is_nested = isinstance(index, pd.MultiIndex)
    levels = [index.get_level_values(i) for i in range(index.nlevels)] if is_nested else [index]
    if not any(
        level.dtype.kind == "M" or isinstance(level.dtype, pd.PeriodDtype) for level in levels
    ):
        return table

    present = set(map(str, table.columns))
    added = {}
    for number, level in enumerate(levels):
        default_name = f"level_{number}" if is_nested else _UNNAMED
        name = default_name if level.name is None else str(level.name)
        is_wanted = is_new_fit or name in (fitted_names or ())
        if is_wanted and name not in present:
            added[name] = level.to_timestamp() if isinstance(level.dtype, pd.PeriodDtype) else level
    return table.rename(columns=str).assign(**added) if added else table
