"""Rows of totals, which a spreadsheet adds to a table and which are no samples."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.raw import RawRows
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# What a row of totals or subtotals is called, wherever it stands.
TOTAL = r"(?i)^\s*(grand |sub-? ?)?totals?:?\s*$"
# What else a last row may be called that sums up the others.
_SUMMARY = (
    r"(?i)\s*(.{0,30}\b(total\w{0,2}|totaal|sum|summ?[ae]|somme|(ins)?gesamt\w*|итого)\b.{0,30}"
    r"|[合总總]?[计計]|합계|all|average|avg|mean|median)\W*"
)
# This many columns of numbers, and this many rows beside it, are enough to suspect a row.
_JUDGED_COLUMNS, _NEAR_ROWS = 32, 1000
# A table with subtotals has its first among so many rows.
_SEARCHED_ROWS = 20_000
_SUBTOTAL = "is the sum of the rows above it. If it is a total, delete it and any others."


def ends_in_totals(reader: Any, blocks: Sequence[Any], may_drop: bool) -> bool:
    """Whether the last row of a text file is to be left out. Any doubt is warned of or refused."""
    file, fields = reader.layout.text, list(reader.schema)[: 2 * _JUDGED_COLUMNS]
    names = [f.name for f in fields if f.type in (pa.int64(), pa.float64())]
    names = [name for name in names if name not in reader.problems][:_JUDGED_COLUMNS]
    if sum(map(len, blocks)) < 2 or not names:
        return False

    def numbers(block: Any) -> Array:
        return np.column_stack([_floats(column) for column in reader.read(block, names, ())])

    def sums() -> Array:
        return np.sum([np.nansum(numbers(block), axis=0) for block in blocks], axis=0)

    every = [field.name for field in fields]
    label = _last_label(reader.read(blocks[-1], every, every))
    is_named = bool(re.fullmatch(f"{_SUMMARY}|{TOTAL[4:]}", label))
    last = np.vstack([numbers(block) for block in blocks[-1 - (len(blocks[-1]) < _NEAR_ROWS) :]])
    n_sums = _count_sums(last[::-1], sums, is_named)
    if may_drop and n_sums >= 2 - is_named:
        warn(
            f"The last row of {file} holds the totals of the others, and is left out. If it is a "
            "sample, pass skip_footer=0."
        )
        return True
    if is_named or n_sums:
        message = (
            f"The last row of {file} begins with {label!r}, and looks like a row of totals. Pass "
            "skip_footer=1 to leave it out, or skip_footer=0 if it is a sample."
        )
        if may_drop and re.fullmatch(f"{TOTAL}|sum:?", label):
            raise ValueError(message)
        warn(message)
    if _count_sums(head := last if len(blocks) == 1 else numbers(blocks[0]), sums):
        warn(f"The first row of {file} is the sum of the others. If it is a total, delete it.")
    elif (row := _first_subtotal(head[: -1 if len(blocks) == 1 else None])) is not None:
        warn(f"Row {row + 1:,} of {file} {_SUBTOTAL}")
    return False


def warn_of_totals(frame: pd.DataFrame) -> None:
    """Warn if a row of a frame in memory is the sum of the others, or of those above it."""
    numeric = [i for i, kind in enumerate(frame.dtypes) if kind.kind in "iuf"][:_JUDGED_COLUMNS]

    def sums() -> Array:
        return np.array([frame.iloc[:, i].sum() for i in numeric], float)

    def numbers(rows: slice) -> Array:
        return frame[rows].iloc[:, numeric].to_numpy(float, na_value=np.nan)

    if not numeric or frame.empty:
        return
    head = numbers(slice(_SEARCHED_ROWS))
    for name, near in (("last", numbers(slice(None, -_NEAR_ROWS - 1, -1))), ("first", head)):
        if _count_sums(near, sums):
            return warn(f"The {name} row of X is the sum of the others. If it is a total, drop it.")
    if (row := _first_subtotal(head)) is not None:
        warn(f"Row {row} of X {_SUBTOTAL}")


def warn_of_sampled_totals(X: RawRows, y: Any) -> None:
    """As `warn_of_totals`, for all the rows of a lazy table and any y that was read with them."""
    kinds = pa.types.is_integer, pa.types.is_floating
    columns = [c for c in X.columns if any(is_kind(c.type) for is_kind in kinds)]
    is_numeric = y is not None and y.ndim == 1 and y.dtype.kind in "iuf"
    numbers = [*[y] * is_numeric, *map(_floats, columns[:_JUDGED_COLUMNS])]
    warn_of_totals(pd.DataFrame(dict(enumerate(numbers))))


def _first_subtotal(rows: Array) -> int | None:
    """Return the first row that in most columns, and two at least, is the sum of all above it."""
    rows = np.nan_to_num(rows[:_SEARCHED_ROWS])
    with np.errstate(all="ignore"):
        dwarfs = np.abs(rows[3:]) > 2 * np.maximum.accumulate(np.abs(rows))[2:-1]
        for row in np.flatnonzero(dwarfs.sum(axis=1) >= 2) + 3:
            is_sum = _count_sums(rows[row::-1], partial(np.sum, rows[: row + 1], axis=0)) >= 2
            # Quantities of 1, 1, 1 and then 3 are no total, whatever their prices.
            if is_sum and len(np.unique(rows[:row, dwarfs[row - 3]], axis=0)) >= 3:
                return int(row)
    return None


def _count_sums(rows: Array, sums: Callable[[], Array], is_named: bool = False) -> int:
    """Return in how many columns the first of these rows is the sum of all the table's others.

    Unless the row is named like a total, only values count that dwarf those beside them.
    """
    row, near = rows[0], np.abs(rows[1:_NEAR_ROWS])
    with np.errstate(all="ignore"):
        counts = is_named | (np.abs(row) > 2 * np.fmax.reduce(near, axis=0, initial=0))
        if not counts.any():
            return 0
        # A spreadsheet adds up its numbers before it rounds them for display.
        is_sum = np.isclose(row, sums() - row, rtol=1e-3, atol=0)
    is_most = 2 * is_sum.sum() >= np.isfinite(row).sum()
    return int(np.sum(is_sum & counts & (row != 0))) if is_most else 0


def _last_label(columns: list[pa.Array]) -> str:
    """Return the first cell of the last row that has a value, unless its column repeats it."""
    for column in columns:
        *above, last = column[-_NEAR_ROWS:].to_pylist()
        if last and last.strip():
            return "" if last in above else last.strip()
    return ""


def _floats(column: pa.Array) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
