"""Finding numeric columns that only identify the rows, such as a running customer number.

In a file that is sorted by its label, such a column predicts the training rows perfectly and new
ones not at all. Its values alone cannot tell it from a count of days, so it is dropped only if its
name, or that sorting, shows what it is. `preparation.py` calls this for the self-tuning models.
"""

import re
from dataclasses import replace

import numpy as np

from dask_rff.encoding import column_values as cells
from dask_rff.encoding.columns import DroppedColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.raw import RawRows
from dask_rff.numerics.cleaning import row_groups
from dask_rff.utils.arrays import Array, Matrix, column_name
from dask_rff.utils.warning import warn

# Among fewer rows, whole numbers are often distinct by chance.
_MIN_ROWS = 50
# A file may repeat a few of its rows.
_MIN_DISTINCT_SHARE = 0.98
# A target with more distinct values is no label, and may truly rise with a column.
_MAX_LABELS = 32
# "Unnamed: 0" is what pandas calls the index of a CSV file that it wrote itself.
_IDENTIFIER_WORDS = {"id", "no", "nr", "key", "row", "rownames", "serial", "unnamed"}
_IDENTIFIER_NAMES = {"index", "idx"}
_TIME_WORDS = {"t", "time", "timestamp", "date", "year", "month", "week", "day", "hour", "period"}


def without_row_numbers(
    encoding: Encoding, X: Matrix, Y: Array, time_column: int | None
) -> Encoding:
    """Return the encoding with such columns of the raw rows X dropped. Y (n×P) stands for y."""
    if len(Y) < _MIN_ROWS:
        return encoding
    columns = list(encoding.columns)
    n_used = sum(bool(column.suffixes) for column in columns)
    for position, values in enumerate(RawRows.of(X).columns):
        column = columns[position]
        words = _words(encoding.names[position]) if encoding.names else []
        is_time = position == time_column or bool(_TIME_WORDS.intersection(words))
        if not isinstance(column, NumericColumn) or is_time or n_used == 1:
            continue
        label = column_name(position, encoding.names)
        x = cells.read_numbers(values, label, column.column_format)
        if (x % 1).any() or len(np.unique(x)) < _MIN_DISTINCT_SHARE * len(x):
            continue
        if not _is_named_as_identifier(words):
            if not _is_sorted_by_label(Y[np.argsort(x)]):
                continue
            warn(
                f"Column {label} of X is dropped, since it seems to number the rows of a table "
                "that is sorted by y. If it is a time, name it in time=."
            )
        columns[position] = DroppedColumn("row identifiers")
        n_used -= 1
    return replace(encoding, columns=tuple(columns))


def _words(name: str) -> list[str]:
    """Split a name such as "customerID" or "row_no" into words, in lower case."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_named_as_identifier(words: list[str]) -> bool:
    """A body mass index is a measurement, so "index" counts only as the whole name."""
    return " ".join(words) in _IDENTIFIER_NAMES or bool(_IDENTIFIER_WORDS.intersection(words[-1:]))


def _is_sorted_by_label(Y: Array) -> bool:
    """Whether the rows hold a few labels, each in one unbroken run."""
    labels = row_groups(Y)
    n_labels = labels.max() + 1
    return 1 < n_labels <= _MAX_LABELS and np.count_nonzero(np.diff(labels)) == n_labels - 1
