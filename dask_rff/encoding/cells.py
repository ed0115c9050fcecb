"""Reading an Arrow column as numbers, dates or levels, whichever type it came in."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.raw import TEXT, as_text
from dask_rff.utils.arrays import Array, RowError

Kind: TypeAlias = Literal["number", "date", "levels"]

# What stands for a missing value among numbers or dates that are written as text, in lower case.
_GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-"], TEXT)

_CLOCK = r"^(?P<h>\d{1,2}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))?$"
# Digits with any signs, separators and currency symbols, but no letters beside an exponent.
_LIKE_NUMBER = r"^[-+−(<>~\p{Sc}\s]*[.,]?\d[\d.,'\s\x{a0}\x{202f}]*(e[-+]?\d+)?[-+)%\p{Sc}\s]*$"
_LIKE_QUANTITY = r"^[-+−]?\d[\d.,:]*\s?[\pL°][\pL/²³.]{0,7}$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LIKE_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)|(19|20)\d\d-(0\d|1[0-2])$"
    rf"|\d\d?[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})($|[t ,])"
)
_ZONE = r"\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)$"
# "36 months" beside "60 months" are levels. With more values than this they are measurements.
_FEW_VALUES = 10
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_AS_LEVELS = "If its values are categories, name it in TableEncoder(categorical=[...])."


def kind_of(column: pa.Array, label: str) -> Kind:
    """Judge a column by its type, and text by what most of its cells or values look like."""
    kind = column.type
    if pa.types.is_nested(kind):
        raise TypeError(f"Column {label} of X holds {kind}. Flatten it into columns, or drop it.")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "date"
    if kind != TEXT:
        return "levels" if pa.types.is_boolean(kind) or pa.types.is_dictionary(kind) else "number"
    texts, counts = pc.value_counts(_present(column).drop_null()).flatten()

    def mostly(pattern: str) -> bool:
        found = counts.filter(pc.match_substring_regex(texts, pattern, ignore_case=True)).to_numpy()
        # One frequent word, such as "unknown", must not hide the many numbers beside it.
        most_values = len(found) > max(_FEW_VALUES, len(texts) / 2)
        return most_values or bool(2 * found.sum() > counts.to_numpy().sum())

    if mostly(_LIKE_DATE):
        return "date"
    quantity = f"|{_LIKE_QUANTITY}" * (len(texts) > _FEW_VALUES)
    return "number" if mostly(f"{_LIKE_NUMBER}|{_CLOCK}{quantity}") else "levels"


def read_numbers(column: pa.Array, label: str) -> Array:
    """Return float64 with NaN for gaps. Durations and times of day count in seconds."""
    kind = column.type
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        ticks = column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return _floats(ticks) / _TICKS_PER_SECOND[kind.unit]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null()):
        values = _floats(column)
    else:
        # Decimals go by way of text too, which gives the float nearest to each.
        remedy = "Write numbers as in -1234.5, with no unit or separator, and leave gaps empty."
        values = _floats(_parsed(column, _parse_numbers, label, "a number", remedy))
    if (infinite := np.isinf(values)).any():
        row = int(infinite.argmax())
        problem = f"X contains infinity ({values[row]}) at column {label}"
        raise RowError(problem, row, "Replace it by a number, or by NaN for a missing value.")
    return values


def has_zone(column: pa.Array) -> bool:
    """Whether most of these dates say in which time zone they are."""
    if pa.types.is_temporal(column.type):
        return pa.types.is_timestamp(column.type) and column.type.tz is not None
    zoned = pc.match_substring_regex(_iso(_present(as_text(column))), _ZONE)
    return (pc.mean(zoned).as_py() or 0) > 0.5


def read_dates(column: pa.Array, label: str, zoned: bool) -> Array:
    """Return the seconds since 1970, in UTC if the dates are `zoned`, with NaN for gaps."""
    instant = pa.timestamp("us", "UTC" if zoned else None)
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        form = "2024-01-31 18:30:00+01:00, each with" if zoned else "2024-01-31 18:30, each without"
        remedy = f"Write dates as in {form} a time zone, or convert them with pandas.to_datetime."
        column = _parsed(column, lambda text: _cast_dates(text, instant), label, "a date", remedy)
    elif has_zone(column) != zoned and column.null_count < len(column):
        now, then = ("lack", "had one") if zoned else ("have", "had none")
        raise ValueError(
            f"The dates in column {label} of X {now} a time zone, but those on which the encoder "
            f"was fitted {then}. Make them alike with tz_localize."
        )
    return _floats(column.cast(instant, safe=False).view(pa.int64())) / 1e6


def read_levels(column: pa.Array) -> tuple[pa.Array, Array]:
    """Return the distinct values as text, with "" for a gap, and each row's position among them."""
    if not pa.types.is_dictionary(column.type):
        is_plain = pa.types.is_integer(column.type) or column.type in (pa.bool_(), pa.float64())
        column = (column if is_plain else as_text(column)).dictionary_encode()
    texts = pa.concat_arrays([as_text(column.dictionary), pa.array([""], TEXT)]).fill_null("")
    return texts, column.indices.fill_null(len(texts) - 1).to_numpy()


def tidied(texts: pa.Array) -> pa.Array:
    """Spell each level in one way: " 1.0" as "1", "True" as "true", and accents composed."""
    texts = pc.utf8_trim_whitespace(texts)
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pa.array([normalize("NFC", text) for text in texts.to_pylist()], TEXT)
    texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    lower = pc.ascii_lower(texts)
    return pc.if_else(pc.is_in(lower, pa.array(["true", "false"], TEXT)), lower, texts)


def loosened(texts: pa.Array) -> pa.Array:
    """Drop from tidied levels what files often lose: letter case, outer zeros, boolean type."""
    texts = pc.utf8_lower(texts)
    for pattern, replacement in (
        (r"^0+(\d+)$", r"\1"),
        (r"^(-?\d+\.\d*[1-9])0+$", r"\1"),
        ("^true$", "1"),
        ("^false$", "0"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _floats(column: pa.Array) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _present(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), _GAPS), None, texts)


def _parsed(
    column: pa.Array, parse: Callable[[pa.Array], pa.Array], label: str, what: str, remedy: str
) -> pa.Array:
    """Parse a column's text, or raise a RowError for the first cell at fault."""
    texts = _present(as_text(column))
    with suppress(pa.ArrowInvalid):
        return parse(texts)

    def fails_by(row: int) -> bool:
        with suppress(pa.ArrowInvalid):
            parse(texts[: row + 1])
            return False
        return True

    row = bisect_left(range(len(texts)), True, key=fails_by)
    problem = f"X contains {texts[row].as_py()[:80]!r}, which is not {what}, at column {label}"
    raise RowError(problem, row, f"{remedy} {_AS_LEVELS}")


def _parse_numbers(texts: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.float64())
    clocks = pc.extract_regex(texts, _CLOCK)
    others = pc.if_else(clocks.is_valid(), None, texts).cast(pa.float64())
    hours, minutes, seconds = (_floats(pc.utf8_lpad(part, 1, "0")) for part in clocks.flatten())
    return pc.coalesce(others, pa.array(3600 * hours + 60 * minutes + seconds))


def _cast_dates(texts: pa.Array, instant: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return texts.cast(instant)
    return _iso(texts).cast(instant)


def _iso(texts: pa.Array) -> pa.Array:
    """Rewrite in ISO 8601 the spellings that leave no doubt about the day and the month."""
    for pattern, replacement in (
        (r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3"),
        (r"^(\d{4}-\d\d)$", r"\1-01"),
        (r"(\.\d{6})\d+", r"\1"),
        (r" ?UTC$", "Z"),
        (r" ([-+]\d\d:?\d\d)$", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
