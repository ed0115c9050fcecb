"""Word the errors of format inference: what is wrong with a cell, and what the user can do.

`FormatInferrer` puts a diagnosis in a `CellParseError`. Whoever catches that adds the file, the
column and the row, as in "... has '1,200' in row 3, which {fault}. {remedy}".
"""

import re
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa

from dask_rff.inputs.grammar import dates
from dask_rff.inputs.grammar.column_format import ColumnFormat


class Diagnosis(NamedTuple):
    """Why a cell cannot be parsed."""

    # A clause that follows "which", such as "is not a number".
    fault: str
    # Whole sentences.
    remedy: str


def ambiguous_decimal_mark(cell: str, formats: list[ColumnFormat]) -> Diagnosis:
    """Explain a number such as 1,200, which has a different value in each of these formats."""
    values = []
    keywords = []
    for candidate in formats:
        values.append(str(candidate.read(pa.array([cell]))[0].as_py()))
        thousands = "," if candidate.style == "." else "."
        keywords.append(f"decimal={candidate.style!r} and thousands={thousands!r}")
    return _offer_choice(values, keywords)


def ambiguous_date_order(cell: str, formats: list[ColumnFormat]) -> Diagnosis:
    """Explain a date such as 03/04/2024, which has a different value in each of these formats."""
    values = []
    keywords = []
    for candidate in formats:
        day = _parse_date(cell, candidate)
        values.append(f"{day.day} {day:%B %Y}")
        keywords.append(f"date_format={dates.strptime_format(cell, candidate.style)!r}")
    return _offer_choice(values, keywords)


def ambiguous_century(cell: str, date_format: ColumnFormat) -> Diagnosis:
    """Explain a date whose year of two digits may be in either of two centuries."""
    year = _parse_date(cell, date_format).year
    return Diagnosis(
        fault=f"may be in {year - 100} or in {year}",
        remedy=f"Write years with four digits or, for {year}, pass a date_format with %y.",
    )


def ambiguous_year_or_day(cell: str, date_format: ColumnFormat) -> Diagnosis:
    """Explain a date such as Aug-03, whose number may be a year or a day."""
    month = _parse_date(cell, date_format)
    directives = {f"{month:%B}": "%B", f"{month:%b}": "%b", f"{month:%b}.": "%b."}
    month_name = cell.rpartition("-")[0].title()
    directive = directives.get(month_name, "%b")
    # No directive reads a form such as "Sept".
    advice = "Say" if month_name in directives else f"Write {month_name} as {month:%b}, and say"
    return Diagnosis(
        fault=f"may be {month:%B %Y}, or {month.year % 100} {month:%B} of a year that is not given",
        remedy=(
            f"{advice} which, with date_format='{directive}-%y', or with "
            f"date_format='{directive}-%d'."
        ),
    )


def changed_unit(unit: str, fitted_unit: str) -> Diagnosis:
    """Explain numbers whose unit differs from that of the training data."""
    return Diagnosis(
        fault=f"is in {unit}, while the numbers of the fit had {fitted_unit or 'no unit'}",
        remedy="Write them as they were in the fit.",
    )


def mismatch(cell: str, family: str, *, is_valid_alone: bool) -> Diagnosis:
    """Explain a cell that does not fit a column of the family "number" or "date".

    It `is_valid_alone` if it is of that family, but in another format than the cells above it.
    """
    fault = f"is not a {family} like those above it" if is_valid_alone else f"is not a {family}"
    # The digit in a spreadsheet's error, such as #DIV/0!, does not count.
    has_digit = re.search(r"^[^#]*\d", cell)
    if not has_digit:
        remedy = f"If that marks a missing value, pass missing={[cell]}."
    elif family == "date":
        remedy = (
            "Write all the dates one way, as in 2024-01-31 18:30, and all with or all without a "
            "time zone; or name their way, as with date_format='%Y%m%d'."
        )
    else:
        remedy = "Write all the numbers one way, as in -1234.5, with the same unit or with no unit."
    return Diagnosis(fault, remedy)


def _offer_choice(values: list[str], keywords: list[str]) -> Diagnosis:
    return Diagnosis(
        fault=f"may be {' or '.join(values)}",
        remedy=f"Say which, with {', or with '.join(keywords)}.",
    )


def _parse_date(cell: str, date_format: ColumnFormat) -> datetime:
    return date_format.read(pa.array([cell]))[0].as_py()
