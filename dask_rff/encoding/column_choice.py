"""Choosing and fitting the encoder of one column, from a sample of its values.

`fitting.py` calls `fit_column` for every column of a table. This module also warns of columns that
were probably meant to be read in another way.

This is part of `TableEncoder`.
"""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from dask_rff.encoding.categorical_column import CategoricalColumn, category_hashes
from dask_rff.encoding.column_values import (
    MAX_QUOTED_CHARACTERS,
    local_zone,
    read_categories,
    read_dates,
    read_numbers,
)
from dask_rff.encoding.columns import ColumnEncoder, DroppedColumn
from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.inputs.grammar.categories import find_variants, may_be_case_sensitive, normalize
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.grammar.dates import lacks_year
from dask_rff.inputs.raw import TEXT
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# Text is dropped as row identifiers if its distinct values exceed this share of its non-missing
# values. A heuristic.
_MAX_DISTINCT_SHARE = 0.9
# Up to this many distinct values are never taken for identifiers, as in a tiny table. A heuristic.
_MAX_CATEGORIES_WITHOUT_ID_CHECK = 10
# The number of a dropped column's values that are checked for unparsed numbers. A heuristic.
_N_VALUES_TO_INSPECT = 100
# A short prefix such as a currency, digits, then a decimal part, a date or a time, and a short
# suffix. Ruling out "@" keeps e-mail addresses from matching.
_NUMBER_OR_DATE_PATTERN = r"\D{0,4}\d[\d ]*([.,:]\d|-\d\d-\d\d\b|T\d{4})[^@]{0,24}"

_DATE_NAME_PATTERN = "date|day|time|stamp|datum|fecha"
# Spreadsheets store a date as a serial number, the days since 1900. These are some in those years.
_SERIAL_DATE_1970 = 25_569
_SERIAL_DATE_2000 = 36_526
_SERIAL_DATE_2036 = 50_000
# The range in which an integer may be a date written as YYYYMMDD.
_MIN_YYYYMMDD = 1900_01_01
_MAX_YYYYMMDD = 2100_12_31


def fit_column(
    column: pa.Array,
    label: str,
    column_format: ColumnFormat | None,
    *,
    max_categories: int,
    with_groups: bool,
) -> ColumnEncoder:
    """Return a fitted encoder for a sample of one column.

    `label` names the column in messages. `column_format` is its kind and text format, or None if it
    was declared categorical. A categorical column gets at most `max_categories` indicators.
    `with_groups` keeps the repeated values and rarer categories that target means need.
    """
    if column_format is None or column_format.family == "text":
        return _fit_categorical(
            column,
            label,
            max_categories=max_categories,
            is_declared=column_format is None,
            with_groups=with_groups,
        )

    encoder: NumericColumn | DateColumn
    if column_format.family == "date":
        zone = local_zone(column)
        values, has_time_zone = read_dates(column, label, column_format, zone)
        encoder = DateColumn.fit(
            values, column_format, zone, has_time_zone=has_time_zone, with_groups=with_groups
        )
    else:
        values = read_numbers(column, label, column_format)
        encoder = NumericColumn.fit(values, column_format, with_groups=with_groups)
        _warn_of_numeric_dates(values[~np.isnan(values)], label)

    if np.isnan(values).all():
        return DroppedColumn("no values")
    if not encoder.suffixes:
        first_texts, _ = read_categories(column[:1])
        return DroppedColumn("constant", normalize(first_texts)[0].as_py())
    return encoder


def _fit_categorical(
    column: pa.Array, label: str, *, max_categories: int, is_declared: bool, with_groups: bool
) -> ColumnEncoder:
    """Fit a one-hot encoder, or drop a column that is constant or holds row identifiers.

    A column that `is_declared` categorical skips the check for identifiers, and keeps apart the
    categories that differ only in case or spacing.
    """
    counts = _count_categories(column)
    n_present = len(column) - counts[""]
    if not is_declared:
        if len(counts) > max(_MAX_CATEGORIES_WITHOUT_ID_CHECK, _MAX_DISTINCT_SHARE * n_present):
            texts = [category for category in counts if category]
            _warn_of_unparsed_values(texts[:_N_VALUES_TO_INSPECT], label)
            return DroppedColumn("nearly all distinct")
        _merge_typing_variants(counts, label)

    categories = _sort_by_frequency(counts)
    if categories == [""]:
        return DroppedColumn("no values")
    if len(categories) == 1:
        return DroppedColumn("constant", categories[0])

    # In a saved model, a category of one row would identify that row. A missing value would not.
    storable = [category for category in categories if counts[category] > 1 or category == ""]
    if not storable:
        return DroppedColumn("nearly all distinct")
    n_indicators = min(len(storable), max_categories)
    stored = storable if with_groups else storable[:n_indicators]
    others = storable[len(stored) :]
    n_covered = sum(counts[category] for category in storable if category != "")
    return CategoricalColumn(
        tuple(stored),
        n_indicators,
        n_seen=len(categories),
        coverage=n_covered / n_present,
        n_singletons=len(categories) - len(storable),
        other_hashes=category_hashes(pa.array(others, TEXT)) if others else None,
    )


def _count_categories(column: pa.Array) -> Counter[str]:
    """Count the rows of each category that occurs, by its normalised text. "" is missing."""
    texts, text_of_row = read_categories(column)
    text_counts = np.bincount(text_of_row, minlength=len(texts)).tolist()
    counts: Counter[str] = Counter()
    for category, count in zip(normalize(texts).to_pylist(), text_counts, strict=True):
        counts[category] += count
    # Unary plus drops the zero counts, such as those of a categorical type's unused categories.
    return +counts


def _sort_by_frequency(counts: Counter[str]) -> list[str]:
    """Return the categories, most frequent first. Ties go by text, and not by the order of rows."""
    return sorted(counts, key=lambda category: (-counts[category], category))


def _merge_typing_variants(counts: Counter[str], label: str) -> None:
    """Merge variants such as "ely" into the more frequent "Ely", in place and with a warning.

    They stay apart if letter case seems to carry meaning, as in the genotypes "Aa" and "AA".
    """
    main_form_of = find_variants(_sort_by_frequency(counts))
    if not main_form_of:
        return
    if may_be_case_sensitive(counts, main_form_of):
        outcome = (
            "which may be codes, and count as two categories. If they are one, spell them alike. "
            "If not"
        )
    else:
        outcome = "which count as one category. If they are two"
        for variant, main_form in main_form_of.items():
            counts[main_form] += counts.pop(variant)

    variant, main_form = next(iter(main_form_of.items()))
    warn(
        f"Column {label} of X has both {main_form[:MAX_QUOTED_CHARACTERS]!r} and "
        f"{variant[:MAX_QUOTED_CHARACTERS]!r}, {outcome}, name the column in "
        "TableEncoder(categorical=[...])."
    )


def _warn_of_unparsed_values(texts: list[str], label: str) -> None:
    """Warn if most of these supposed identifiers are numbers or dates in an unsupported format."""
    n_matching = sum(
        bool(re.fullmatch(_NUMBER_OR_DATE_PATTERN, text)) or lacks_year(text) for text in texts
    )
    if n_matching > len(texts) / 2:
        warn(
            f"Column {label} of X is dropped as row identifiers, but {texts[0]!r} and the rest "
            "look like numbers or dates. If they are, write them as in -1234.5 or 2024-01-31 18:30."
        )


def _warn_of_numeric_dates(values: Array, label: str) -> None:
    """Warn if these numbers, none of them NaN, look like serial dates or like YYYYMMDD."""
    if len(values) < 2 or np.ptp(values) == 0:
        return
    if _look_like_serial_dates(values, label):
        warn(
            f"Column {label} of X is taken as numbers, but {values[0]:g} and the rest look like a "
            "spreadsheet's serial dates. If they are, save them as dates, to use their weekdays."
        )
    if _look_like_yyyymmdd(values):
        warn(
            f"Column {label} of X is taken as numbers, but {values[0]:.0f} and the rest look "
            "like dates. If they are, convert them, or open a file with date_format='%Y%m%d'."
        )


def _look_like_serial_dates(values: Array, label: str) -> bool:
    """Whether all lie in a recent range of serial dates. A name such as "date" widens the range."""
    has_date_name = re.search(_DATE_NAME_PATTERN, label, re.IGNORECASE)
    earliest = _SERIAL_DATE_1970 if has_date_name else _SERIAL_DATE_2000
    return values.min() >= earliest and values.max() < _SERIAL_DATE_2036


def _look_like_yyyymmdd(values: Array) -> bool:
    """Whether all are eight digits, of which the last four can be a month and a day."""
    if values.min() < _MIN_YYYYMMDD or values.max() > _MAX_YYYYMMDD:
        return False
    months, days = np.divmod(values % 10_000, 100)
    return months.min() >= 1 and months.max() <= 12 and days.min() >= 1 and days.max() <= 31
