"""Deciding from a sample which encoding one column gets."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from dask_rff.encoding import cells
from dask_rff.encoding.columns import Column, Dates, Dropped, Levels, Numbers
from dask_rff.inputs.grammar import levels as level_names
from dask_rff.inputs.grammar.dates import lacks_year
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# Text with more levels than this, and than this share of its cells, names rows and not groups.
_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE = 10, 0.9


def learn_column(
    column: pa.Array, label: str, spelling: Spelling | None, *, most_levels: int, grouped: bool
) -> Column:
    """Decide what to make of a column from a sample of it. `grouped` prepares for target means.

    A column that was declared categorical has no `spelling`.
    """
    if spelling is None or spelling.family == "text":
        return _learn_levels(column, label, most_levels, keep=spelling is None, grouped=grouped)
    learnt: Numbers | Dates
    if spelling.family == "date":
        values, zoned = cells.read_dates(column, label, spelling)
        learnt = Dates.of(values, zoned, spelling, grouped=grouped)
    else:
        learnt = Numbers.of(
            values := cells.read_numbers(column, label, spelling), spelling, grouped=grouped
        )
        _warn_of_serial_dates(values[~np.isnan(values)], label)
    if np.isnan(values).all():
        return Dropped("no values")
    return learnt if learnt.suffixes else Dropped("constant", _first_level(column))


def _learn_levels(
    column: pa.Array, label: str, most_levels: int, *, keep: bool, grouped: bool
) -> Column:
    texts, codes = cells.read_levels(column)
    counts: Counter[str] = Counter()
    tallies = np.bincount(codes, minlength=len(texts)).tolist()
    for level, count in zip(level_names.tidied(texts).to_pylist(), tallies, strict=True):
        counts[level] += count
    n_present = len(codes) - counts[""]
    if not keep and len(+counts) > max(_FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE * n_present):
        _warn_of_unread_values([level for level in counts if level][:100], label)
        return Dropped("nearly all distinct")
    seen = _by_frequency(counts if keep else _joined(counts, label))
    if len(seen) == 1:
        return Dropped("constant", seen[0]) if seen[0] else Dropped("no values")
    # The level of a single row would name that row in a saved model. A gap names no one.
    shared = [level for level in seen if counts[level] > 1 or not level]
    if not shared:
        return Dropped("nearly all distinct")
    n_marked = min(len(shared), most_levels)
    kept = shared if grouped else shared[:n_marked]
    coverage = sum(counts[level] for level in kept if level) / n_present
    return Levels(tuple(kept), n_marked, len(seen), coverage, len(seen) - len(shared))


def _first_level(column: pa.Array) -> str:
    return level_names.tidied(cells.read_levels(column[:1])[0])[0].as_py()


def _by_frequency(counts: Counter[str]) -> list[str]:
    return sorted(+counts, key=lambda level: (-counts[level], level))


def _joined(counts: Counter[str], label: str) -> Counter[str]:
    """Add each level that is a more frequent one typed in another way to that one, in place."""
    if not (alike := level_names.look_alikes(_by_frequency(counts))):
        return counts
    other, first = next(iter(alike.items()))
    if level_names.may_be_codes(counts, alike):
        verdict = (
            "which may be codes, and count as two levels. If they are one, spell them alike. If not"
        )
    else:
        verdict = "which count as one level. If they are two"
        for level, same in alike.items():
            counts[same] += counts.pop(level)
    warn(
        f"Column {label} of X has both {first[:80]!r} and {other[:80]!r}, {verdict}, name the "
        "column in TableEncoder(categorical=[...])."
    )
    return counts


def _warn_of_unread_values(levels: list[str], label: str) -> None:
    """Amounts and times in a spelling that the grammar lacks must not be dropped as ids."""
    valued = r"\D{0,4}\d[\d ]*([.,:]\d|-\d\d-\d\d\b|T\d{4})[^@]{0,24}"
    n_valued = sum(bool(re.fullmatch(valued, level)) or lacks_year(level) for level in levels)
    if 2 * n_valued > len(levels):
        warn(
            f"Column {label} of X is dropped as names of rows, but {levels[0]!r} and the rest look "
            "like numbers or dates. If they are, write them as in -1234.5 or 2024-01-31 18:30."
        )


def _warn_of_serial_dates(values: Array, label: str) -> None:
    """A spreadsheet's dates can come as days since 1900. These bounds are 1970, 2000 and 2036."""
    is_named = re.search("date|day|time|stamp|datum|fecha", label, re.IGNORECASE)
    is_varied = len(values) > 1 and np.ptp(values) > 0
    if is_varied and values.min() >= (25_569 if is_named else 36_526) and values.max() < 50_000:
        warn(
            f"Column {label} of X is taken as numbers, but {values[0]:g} and the rest look like a "
            "spreadsheet's serial dates. If they are, save them as dates, to use their weekdays."
        )
    if is_varied and values.min() >= 1900_01_01 and values.max() <= 2100_12_31:
        months, days = np.divmod(values % 10_000, 100)
        if min(months.min(), days.min()) >= 1 and months.max() <= 12 and days.max() <= 31:
            warn(
                f"Column {label} of X is taken as numbers, but {values[0]:.0f} and the rest look "
                "like dates. If they are, convert them, or open a file with date_format='%Y%m%d'."
            )
