"""Reading an Arrow column as numbers, dates or levels, whichever type it came in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dask_rff.inputs.grammar.spelling import Grammar, Spelling
from dask_rff.inputs.grammar.survey import Survey, Unreadable, read_like
from dask_rff.inputs.raw import TEXT, as_text
from dask_rff.utils.arrays import Array, RowError

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MOST_REMEMBERED = 10_000


def spelling_of(column: pa.Array, label: str, in_file: Spelling | None) -> Spelling:
    """Judge a column by its type, and text by the grammar. `in_file` is how a file wrote it."""
    kind, types = column.type, pa.types
    if types.is_nested(kind):
        raise TypeError(f"Column {label} of X holds {kind}. Flatten it into columns, or drop it.")
    if kind == TEXT:
        with _placed(label):
            (survey := Survey(Grammar())).add(column)
            found = survey.spelling()
    elif types.is_boolean(kind) or types.is_dictionary(kind):
        found = Spelling("text")
    else:
        is_date = types.is_timestamp(kind) or types.is_date(kind)
        found = Spelling("date" if is_date else "duration" if types.is_temporal(kind) else "number")
        found = in_file if in_file and in_file.family == found.family else found
    return Spelling("text") if found.kind == "boolean" else found


def read_numbers(column: pa.Array, label: str, spelling: Spelling) -> Array:
    """Return float64 with NaN for gaps. Durations and times of day count in seconds."""
    types = pa.types
    if types.is_decimal(column.type):
        # By way of text, each becomes the float that is nearest to it.
        column = as_text(column).cast(pa.float64())
    elif not types.is_primitive(column.type) or _is_date(column):
        column = _from_text(column, label, spelling)
    if types.is_duration(kind := column.type) or types.is_time(kind):
        ticks = column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return _floats(ticks) / _TICKS_PER_SECOND[kind.unit]
    if (infinite := np.isinf(values := _floats(column))).any():
        row = int(infinite.argmax())
        problem = f"X contains infinity ({values[row]}) at column {label}"
        raise RowError(problem, row, "Replace it by a number, or by NaN for a missing value.")
    return values


def read_dates(column: pa.Array, label: str, spelling: Spelling) -> tuple[Array, bool]:
    """Return the seconds since 1970, with NaN for gaps, and whether they are in a time zone."""
    column = column if _is_date(column) else _from_text(column, label, spelling)
    zone = getattr(column.type, "tz", None)
    seconds = _floats(column.cast(pa.timestamp("us", zone), safe=False).view(pa.int64())) / 1e6
    return seconds, zone is not None


def read_levels(column: pa.Array) -> tuple[pa.Array, Array]:
    """Return the distinct values as text, with "" for a gap, and each row's position among them."""
    if not pa.types.is_dictionary(column.type):
        is_plain = pa.types.is_integer(column.type) or column.type in (pa.bool_(), pa.float64())
        column = (column if is_plain else as_text(column)).dictionary_encode()
    texts = pa.concat_arrays([as_text(column.dictionary), pa.array([""], TEXT)]).fill_null("")
    return texts, column.indices.fill_null(len(texts) - 1).to_numpy()


@dataclass(eq=False)
class ByLevel:
    """Gives each row a whole number for its level. `convert` does so for distinct texts.

    Arrow compiles each regular expression anew, which would be most of the time of predicting one
    row. So the results for single rows are remembered.
    """

    convert: Callable[[pa.Array], Array]
    _known: dict[Any, Array] = field(default_factory=dict)

    def __call__(self, column: pa.Array) -> Array:
        key = (column.type, repr(column[0].as_py())) if len(column) == 1 else None
        if (found := self._known.get(key)) is None:
            texts, positions = read_levels(column)
            found = self.convert(texts)[positions]
            if key is not None and len(self._known) < _MOST_REMEMBERED:
                self._known[key] = found
        return found


def _is_date(column: pa.Array) -> bool:
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def _from_text(column: pa.Array, label: str, spelling: Spelling) -> pa.Array:
    with _placed(label):
        return read_like(spelling, as_text(column))


@contextmanager
def _placed(label: str) -> Iterator[None]:
    """Report a cell that cannot be read as a fault in its row."""
    try:
        yield
    except Unreadable as error:
        row, value = error.cell
        raise RowError(
            f"X contains {value[:80]!r}, which {error.fault}, at column {label}",
            row,
            f"{error.remedy} Keywords go to open_table; in a frame, convert the column with "
            "pandas. If its values are categories, name it in TableEncoder(categorical=[...]).",
        ) from None


def _floats(column: pa.Array) -> Array:
    wide = column if column.type == pa.float64() else column.cast(pa.float64(), safe=False)
    return wide.to_numpy(zero_copy_only=False)
