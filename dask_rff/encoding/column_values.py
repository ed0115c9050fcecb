"""Reading one Arrow column as numbers, dates or categories, whatever its Arrow type.

The same values can arrive as a typed column or as text, such as "1,200.50" or "2024-01-31". A
`ColumnFormat` says what kind of value a column holds and how its text is formatted. The column
encoders, the self-tuning models and the plots all read raw columns through this module. In every
function, `label` is the name by which error messages refer to the column.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.grammar.categories import CategoryKeys, plain_keys
from dask_rff.inputs.grammar.column_format import CellOptions, ColumnFormat
from dask_rff.inputs.grammar.inference import CellParseError, FormatInferrer, parse_as_fitted
from dask_rff.inputs.raw import TEXT, as_text, column_of
from dask_rff.utils.arrays import EXACT_INTEGER_LIMIT, Array, RowError

# Messages quote at most this many characters of a cell, which is about one line.
MAX_QUOTED_CHARACTERS = 80
# The units in which Arrow counts durations and times.
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Bounds the memory of each `CategoryLookup`'s cache. A heuristic.
_MAX_CACHED_VALUES = 10_000
# An ISO date from 1900 to 2099, with or without a time, and without a time zone.
_PLAIN_DATE = re.compile(r"(19|20)\d\d-\d\d-\d\d([T ][0-2]\d:\d\d(:\d\d)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)


def infer_format(column: pa.Array, label: str, in_file: ColumnFormat | None) -> ColumnFormat:
    """Infer whether a column holds numbers, dates, durations or categories ("text").

    A text column is judged by its contents, and any other by its Arrow type. Booleans count as
    categories. `in_file` is the format in which a text file wrote the column before it was parsed,
    if it came from one. It is kept, so that text in later rows is parsed in the same way.
    """
    arrow_type = column.type
    if pa.types.is_nested(arrow_type):
        raise TypeError(
            f"Column {label} of X holds {arrow_type}. Flatten it into columns, or drop it."
        )
    if pa.types.is_boolean(arrow_type) or pa.types.is_dictionary(arrow_type):
        return ColumnFormat("text")

    if arrow_type == TEXT:
        with _reporting_unreadable_cells(label):
            inferrer = FormatInferrer(CellOptions())
            inferrer.add(column)
            column_format = inferrer.infer()
    else:
        column_format = _format_of_type(column)
        if in_file is not None and in_file.family == column_format.family:
            column_format = in_file
    return ColumnFormat("text") if column_format.kind == "boolean" else column_format


def _format_of_type(column: pa.Array) -> ColumnFormat:
    if _is_date(column):
        return ColumnFormat("date")
    if pa.types.is_temporal(column.type):
        return ColumnFormat("duration")
    return ColumnFormat("number")


def read_numbers(column: pa.Array, label: str, column_format: ColumnFormat) -> Array:
    """Return the column as float64, with NaN for missing values. Infinity is an error.

    Durations and times of day are in seconds.
    """
    if pa.types.is_decimal(column.type):
        # Going through text rounds each decimal to the nearest float.
        column = as_text(column).cast(pa.float64())
    elif not pa.types.is_primitive(column.type) or _is_date(column):
        column = _parse_text(column, label, column_format)

    arrow_type = column.type
    if pa.types.is_duration(arrow_type) or pa.types.is_time(arrow_type):
        ticks = column.view(pa.int32() if arrow_type.bit_width == 32 else pa.int64())
        return _to_float64(ticks) / _TICKS_PER_SECOND[arrow_type.unit]

    values = _to_float64(column)
    is_infinite = np.isinf(values)
    if is_infinite.any():
        row = int(is_infinite.argmax())
        problem = f"X contains infinity ({values[row]}) at column {label}"
        raise RowError(problem, row, "Replace it by a number, or by NaN for a missing value.")
    return values


def read_dates(
    column: pa.Array, label: str, column_format: ColumnFormat, zone: str | None = None
) -> tuple[Array, bool]:
    """Return the seconds since 1970 (NaN if missing), and whether the dates have a time zone.

    Dates with a time zone are counted as the clocks of `zone` show them, or else in UTC.
    """
    if not _is_date(column):
        column = _parse_text(column, label, column_format)
    time_zone = getattr(column.type, "tz", None)
    instants = column.cast(pa.timestamp("us", time_zone), safe=False)
    if time_zone and zone:
        # pandas has the database of time zones on every platform, which Arrow lacks on Windows.
        local_times = instants.cast(pa.timestamp("us", zone)).to_pandas().dt.tz_localize(None)
        instants = pa.array(local_times, pa.timestamp("us"))
    microseconds = instants.view(pa.int64())
    seconds = _to_float64(microseconds) / _TICKS_PER_SECOND["us"]
    return seconds, time_zone is not None


def plain_number(value: object) -> float | None:
    """Do as `read_numbers` for one Python value, or return None unless it is a plain number."""
    if value is None:
        return math.nan
    if isinstance(value, float | np.floating):
        return None if math.isinf(value) else float(value)
    if isinstance(value, int | np.int64) and not isinstance(value, bool):
        return float(value) if abs(int(value)) < EXACT_INTEGER_LIMIT else None
    return None


def plain_seconds(value: object, column_format: ColumnFormat) -> float | None:
    """Do as `read_dates` for one Python value, or return None unless it is a plain local time."""
    # A style is an order of days and months or the user's format, which the full parser applies.
    if isinstance(value, str) and not column_format.style and _PLAIN_DATE.fullmatch(value):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if not isinstance(value, datetime) or value is pd.NaT or value.tzinfo is not None:
        return None
    if isinstance(value, pd.Timestamp) and value.nanosecond:
        return None
    microseconds = (value - _EPOCH) // timedelta(microseconds=1)
    return float(microseconds) / _TICKS_PER_SECOND["us"]


def local_zone(column: pa.Array) -> str | None:
    """Return the name of a column's time zone, or None if it has none or is in UTC."""
    zone = getattr(column.type, "tz", None)
    return None if zone == "UTC" else zone


def read_categories(column: pa.Array) -> tuple[pa.Array, Array]:
    """Dictionary-encode a column: return its distinct values as text, and each row's index there.

    The last text is always "", and the rows with a missing value point to it.
    """
    if not pa.types.is_dictionary(column.type):
        # These types are encoded first, so that only their distinct values are turned into text.
        is_simple = pa.types.is_integer(column.type) or column.type in (pa.bool_(), pa.float64())
        if not is_simple:
            column = as_text(column)
        column = column.dictionary_encode()
    texts = pa.concat_arrays([as_text(column.dictionary), pa.array([""], TEXT)]).fill_null("")
    return texts, column.indices.fill_null(len(texts) - 1).to_numpy()


@dataclass(eq=False)
class CategoryLookup:
    """Maps each row of a column to an integer code, by applying `convert` to its distinct texts.

    Results for single values are cached. `convert` runs regular expressions, which Arrow compiles
    on every call, and that would be most of the time of predicting one row.
    """

    convert: Callable[[pa.Array], Array]
    # Does the same for one value that has `plain_keys`.
    convert_plain: Callable[[CategoryKeys], int]
    _cache: dict[tuple[object, str], int] = field(default_factory=dict)

    def __call__(self, column: pa.Array) -> Array:
        if len(column) != 1:
            return self._look_up(column)
        value = column[0].as_py()
        return np.array([self._cached(column.type, value, lambda: column)])

    def of_value(self, value: object) -> int:
        """Return the code of one Python value."""
        return self._cached(type(value), value, lambda: column_of(value))

    def _cached(self, kind: object, value: object, make_column: Callable[[], pa.Array]) -> int:
        cache_key = (kind, repr(value))
        code = self._cache.get(cache_key)
        if code is None:
            keys = plain_keys(value)
            code = self.convert_plain(keys) if keys else int(self._look_up(make_column())[0])
            if len(self._cache) < _MAX_CACHED_VALUES:
                self._cache[cache_key] = code
        return code

    def _look_up(self, column: pa.Array) -> Array:
        texts, text_of_row = read_categories(column)
        return self.convert(texts)[text_of_row]


def _is_date(column: pa.Array) -> bool:
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def _parse_text(column: pa.Array, label: str, column_format: ColumnFormat) -> pa.Array:
    """Parse the column's text as the kind of value that `column_format` describes."""
    with _reporting_unreadable_cells(label):
        return parse_as_fitted(column_format, as_text(column))


@contextmanager
def _reporting_unreadable_cells(label: str) -> Iterator[None]:
    """Turn a parser's error into a `RowError` with the cell's value, column and row."""
    try:
        yield
    except CellParseError as error:
        row, value = error.cell
        raise RowError(
            f"X contains {value[:MAX_QUOTED_CHARACTERS]!r}, which {error.fault}, at column {label}",
            row,
            f"{error.remedy} Keywords go to open_table; in a frame, convert the column with "
            "pandas. If its values are categories, name it in TableEncoder(categorical=[...]).",
        ) from None


def _to_float64(column: pa.Array) -> Array:
    """Return a numeric column as a NumPy array, with NaN for Arrow's nulls."""
    if column.type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)
