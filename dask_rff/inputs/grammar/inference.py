"""Infer the format of a text column by elimination.

Each cell allows a set of formats, and the *candidates* are the intersection of those sets.

- If one candidate is left, or all of them give the same values, that is the column's format.
- If the candidates give different values, as for 1,200 or 03/04/2024, a hint from the caller must
  choose. Otherwise it is an error.
- If none is left the column is text, unless most of it looks like numbers or dates. Then the cell
  that ruled out the last candidate is an error.

Cells are judged by their *shapes*, which are their text with the digits masked (see `shapes.py`).
The callers are the CSV reader, `TableEncoder`, and the readers of partition keys and text targets.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import dates, diagnoses, shapes
from dask_rff.inputs.grammar.column_format import (
    MISSING_MARKERS,
    CellOptions,
    ColumnFormat,
    Resolution,
    clean_for_parsing,
    mask_user_markers,
)
from dask_rff.inputs.grammar.shapes import Trait
from dask_rff.utils.arrays import Array

_NUMBER_KINDS = ("integer", "whole", "number")
# Among candidates, the first kind here is preferred.
_NARROWEST_FIRST = (*_NUMBER_KINDS, "boolean", "date", "duration")
# `strptime` puts the two-digit years 50 to 68 after 2000, and spreadsheets put them in the 1900s.
_AMBIGUOUS_CENTURY_START = datetime(2050, 1, 1)
# The number of values in each block by which a column is judged to be text or not. A heuristic.
_N_SAMPLED_VALUES = 1000
# Up to this many values such as "36 months" are categories, and more are measurements. A heuristic.
_MAX_CATEGORIES_WITH_UNIT = 10
# A number with one of these units may not be on the scale of the same number without it.
_SCALING_UNITS = {"%", "‰", "k", "K", "M", "mn", "bn", "thousand", "million", "billion"}


class Cell(NamedTuple):
    """A cell's row in its column, counted from 0, and its trimmed text."""

    row: int
    value: str


@dataclass(eq=False)
class CellParseError(ValueError):
    """A column of the family "number" or "date" cannot be parsed, because of this cell."""

    family: str
    cell: Cell
    # What is wrong with the cell, as in "is not a number".
    fault: str
    remedy: str


class FormatInferrer:
    """Infers the format of one column. Call `add` with each block of cells, and then `infer`.

    `options` are the user's keywords. `expected` is the column's format in a fitted model, if there
    is one. New cells must then be of its family, though they may be in another style.
    """

    def __init__(self, options: CellOptions, expected: ColumnFormat | None = None) -> None:
        self.options = options
        self.expected = expected
        self._expects_text = expected is not None and expected.family == "text"
        fitted_date_format = expected.style if expected and "%" in expected.style else ""
        self._date_format = options.date_format or fitted_date_format

        # The formats that every cell so far allows, or None until there has been a value.
        self._candidates: frozenset[ColumnFormat] | None = (
            frozenset() if self._expects_text else None
        )
        self._traits: set[Trait] = set()
        self._has_missing_markers = False
        self._overflows_int64 = False
        self._has_year_after_month = False

        # The cells that an error may have to quote.
        self._first_value = Cell(0, "")
        # For each family, the cell that ruled out the last of its candidates.
        self._eliminating_cells: dict[str, Cell] = {}
        # The first cell to which two candidates give different values.
        self._ambiguous_cell: Cell | None = None
        # For each candidate, the first cell whose century it would have to guess.
        self._ambiguous_century_cells: dict[ColumnFormat, Cell] = {}
        # The first date such as Aug-03.
        self._month_and_number_cell: Cell | None = None

        # For each family, the cells that look like it, and their distinct values within each block.
        self._n_cells: Counter[str] = Counter()
        self._n_distinct: Counter[str] = Counter()
        self._has_many_values = False

    @property
    def is_empty(self) -> bool:
        """Whether every cell so far is missing. An accountant's dash is a zero, and so a value."""
        return self._candidates is None and Trait.MONEY not in self._traits

    @property
    def has_missing(self) -> bool:
        """Whether a missing value has been seen. Not tracked once the column is known as text."""
        if self._has_missing_markers:
            return True
        is_numeric = all(candidate.kind in _NUMBER_KINDS for candidate in self._candidates or ())
        is_dash_zero = is_numeric and self._meaning_of_dash() == "zero"
        return Trait.DASH in self._traits and not is_dash_zero

    @property
    def is_text(self) -> bool:
        """Whether every format but text has been ruled out."""
        return self._candidates == frozenset()

    @property
    def proven_style(self) -> str:
        """The decimal mark or the order of dates if the cells allow only one, and otherwise ""."""
        styles = {candidate.style for candidate in self._candidates or ()}
        return styles.pop() if len(styles) == 1 else ""

    def add(self, cells: pa.Array, first_row: int = 0) -> None:
        """Take a block of cells into account. `first_row` is its position in the whole column."""
        if self._expects_text:
            return
        cells = mask_user_markers(cells, self.options.missing)
        if not self.is_text:
            self._eliminate_candidates(cells, first_row)
        if self._candidates:
            self._count_parsable_cells(cells, min(self._candidates, key=_preference))
        elif self.is_text:
            self._count_by_appearance(cells)

    def infer(
        self, hints: Iterable[str] = (), *, assume_decimal_point: bool = True
    ) -> ColumnFormat:
        """Return the column's format, or raise `CellParseError`.

        `hints` are styles, such as "," or "dmy". The first that the cells allow resolves any
        ambiguity. Failing that, with `assume_decimal_point` the point in 1.234 is a decimal point.
        """
        if self._candidates is None or self._expects_text:
            return self._resolve_ambiguous_cells(self.expected or ColumnFormat("number"))
        if not self._candidates:
            self._require_text_is_intended()
            return ColumnFormat("text")
        chosen = self._choose_candidate(self._candidates, hints, assume_decimal_point)
        if self.expected is not None:
            self._require_compatible_unit(chosen, self.expected)
            if self._overflows_int64:
                chosen = replace(chosen, kind="number")
        elif self._holds_labels(chosen):
            chosen = ColumnFormat("text")
        return self._resolve_ambiguous_cells(chosen)

    def _eliminate_candidates(self, cells: pa.Array, first_row: int) -> None:
        """Drop the candidates that a block contradicts, and record the traits of its cells."""
        encoded = shapes.shapes_of(cells).dictionary_encode()
        shape_codes = encoded.indices.to_numpy()
        block_traits: set[Trait] = set()

        def first_cell_with(code: int) -> Cell:
            return _first_cell(cells, shape_codes == code, first_row)

        # Shapes come in the order of their first cells, so errors name the earliest cell.
        for code, untrimmed_shape in enumerate(encoded.dictionary.to_pylist()):
            dash_traits = shapes.dash_traits_of(untrimmed_shape)
            if dash_traits:
                self._traits |= dash_traits
                continue
            shape = untrimmed_shape.strip()
            if shape.lower() in MISSING_MARKERS:
                self._has_missing_markers = True
                continue

            allowed = shapes.allowed_formats(shape, self.options, self._date_format, self.expected)
            if self._candidates is None:
                self._first_value = first_cell_with(code)
                self._narrow_to(allowed, self._first_value)
            elif not self._candidates <= allowed:
                self._narrow_to(self._candidates & allowed, first_cell_with(code))
            if not self._candidates:
                return

            traits = shapes.traits_of(shape)
            self._traits |= traits
            block_traits |= traits
            may_be_first_ambiguous = Trait.MARK in traits and self._ambiguous_cell is None
            if may_be_first_ambiguous and _has_both_decimal_marks(self._candidates):
                self._ambiguous_cell = first_cell_with(code)
            if Trait.MONTH_AND_NUMBER in traits and self._month_and_number_cell is None:
                self._month_and_number_cell = first_cell_with(code)

        # The remaining checks depend on the digits, which shapes do not show.
        if self._month_and_number_cell and dates.has_year_after_month(clean_for_parsing(cells)):
            self._has_year_after_month = True
        if Trait.MANY_DIGITS in block_traits:
            self._check_int64_range(cells)
        may_disagree = Trait.AMBIGUOUS_ORDER in block_traits or bool(self._date_format)
        self._eliminate_invalid_times(cells, first_row, may_disagree)

    def _narrow_to(self, candidates: frozenset[ColumnFormat], cause: Cell) -> None:
        """Keep only these candidates, and blame the cell for each family that has none left."""
        self._candidates = candidates
        remaining_families = {candidate.family for candidate in candidates}
        for family in ("number", "date"):
            if family not in remaining_families:
                self._eliminating_cells.setdefault(family, cause)

    def _check_int64_range(self, cells: pa.Array) -> None:
        """Record whether a block of whole numbers has one that is too large for int64."""
        try:
            for candidate in self._candidates or ():
                if candidate.kind == "whole":
                    candidate.read(cells)
        except pa.ArrowInvalid:
            self._overflows_int64 = True

    def _eliminate_invalid_times(self, cells: pa.Array, first_row: int, may_disagree: bool) -> None:
        """Parse a block, and drop the candidates under which a date or a time does not exist.

        Unless the candidates `may_disagree` on this block, the first is parsed for all of them.
        """
        candidates = self._candidates or frozenset()
        temporal = [candidate for candidate in candidates if candidate.kind in ("date", "duration")]
        if not temporal:
            return
        temporal.sort(key=_preference)
        groups = [[candidate] for candidate in temporal] if may_disagree else [temporal]

        is_present = clean_for_parsing(cells).is_valid()
        invalid_cells: dict[ColumnFormat, Cell] = {}
        reference_values = None
        for group in groups:
            values = group[0].read(cells)
            if group[0].kind == "date":
                is_guessed = _has_ambiguous_century(cells, values)
                if is_guessed.any():
                    cell = _first_cell(cells, is_guessed, first_row)
                    for candidate in group:
                        self._ambiguous_century_cells.setdefault(candidate, cell)

            is_invalid = pc.and_(is_present, values.is_null())
            if is_invalid.true_count:
                cell = _first_cell(cells, np.asarray(is_invalid), first_row)
                invalid_cells |= dict.fromkeys(group, cell)
            elif reference_values is None or reference_values.type != values.type:
                reference_values = values
            elif self._ambiguous_cell is None:
                differs = pc.not_equal(reference_values, values).fill_null(False)
                if differs.true_count:
                    self._ambiguous_cell = _first_cell(cells, np.asarray(differs), first_row)

        if invalid_cells:
            # The candidate that lasted longest is the most likely one, so its failure is reported.
            self._narrow_to(candidates.difference(invalid_cells), max(invalid_cells.values()))

    def _count_parsable_cells(self, cells: pa.Array, candidate: ColumnFormat) -> None:
        """Count a block that this candidate can parse, in case a later block rules it out."""
        n_distinct = len(pc.unique(cells[:_N_SAMPLED_VALUES]))
        # A stray word among booleans makes the column text, and is no error.
        family = "text" if candidate.kind == "boolean" else candidate.family
        self._n_cells[family] += len(cells) - cells.null_count
        self._n_distinct[family] += n_distinct
        self._has_many_values |= n_distinct > _MAX_CATEGORIES_WITH_UNIT

    def _count_by_appearance(self, cells: pa.Array) -> None:
        """Count the cells that look like each family, in a block that no format can parse."""
        values, counts = pc.value_counts(cells)[:_N_SAMPLED_VALUES].flatten()
        self._has_many_values |= len(values) > _MAX_CATEGORIES_WITH_UNIT
        value_shapes = shapes.shapes_of(values).to_pylist()
        for untrimmed_shape, count in zip(value_shapes, counts.to_pylist(), strict=True):
            shape = untrimmed_shape.strip()
            if shape.lower() in MISSING_MARKERS or shapes.dash_traits_of(untrimmed_shape):
                continue
            family = shapes.apparent_family(shape, self._has_many_values)
            self._n_cells[family] += count
            self._n_distinct[family] += 1

    def _choose_candidate(
        self, candidates: frozenset[ColumnFormat], hints: Iterable[str], assume_decimal_point: bool
    ) -> ColumnFormat:
        """Return the narrowest candidate in the hinted style, or raise if the style is in doubt."""
        narrowest_by_style: dict[str, ColumnFormat] = {}
        for candidate in sorted(candidates, key=_preference):
            narrowest_by_style.setdefault(candidate.style, candidate)

        styles = [self._date_format, *hints]
        # A program that writes decimals would give 950.000 or 1.2, and not 950 beside 1.200.
        looks_like_thousands = {Trait.NO_MARK, Trait.TRAILING_ZERO} <= self._traits
        if assume_decimal_point and not looks_like_thousands and Trait.COMMA not in self._traits:
            styles.append(".")
        hinted_styles = [style for style in styles if style and style in narrowest_by_style]
        if hinted_styles:
            finalists = [narrowest_by_style[hinted_styles[0]]]
        else:
            finalists = list(narrowest_by_style.values())

        if len(finalists) > 1 and self._ambiguous_cell:
            raise _ambiguous_style_error(self._ambiguous_cell, finalists)
        chosen = finalists[0]
        cell = self._ambiguous_century_cells.get(chosen)
        if cell and "%" not in chosen.style:
            raise CellParseError("date", cell, *diagnoses.ambiguous_century(cell.value, chosen))
        # If several styles give the same values, later data remains free to show its own.
        return replace(chosen, style="") if len(finalists) > 1 else chosen

    def _require_text_is_intended(self) -> None:
        """Raise if a column that no format can parse seems meant to hold numbers or dates."""
        family = self.expected.family if self.expected else self._majority_family()
        if family == "text":
            return
        cell = self._eliminating_cells[family]
        cell_family = shapes.families_of([cell.value], self.options).get(cell.value)
        is_valid_alone = cell_family == family and cell > self._first_value
        diagnosis = diagnoses.mismatch(cell.value, family, is_valid_alone=is_valid_alone)
        raise CellParseError(family, cell, *diagnosis)

    def _majority_family(self) -> str:
        """Return "date" or "number" if at least half of the column looks like it, else "text"."""
        family = "date" if self._n_distinct["date"] >= self._n_distinct["number"] else "number"
        has_most_values = 2 * self._n_distinct[family] >= self._n_distinct.total() > 0
        has_most_cells = 2 * self._n_cells[family] >= self._n_cells.total()
        # One frequent word, such as "unknown", must not hide the many numbers beside it.
        if has_most_values and (has_most_cells or self._has_many_values):
            return family
        return "text"

    def _holds_labels(self, chosen: ColumnFormat) -> bool:
        """Whether the numbers are really identifiers, or a few categories such as "36 months"."""
        would_lose_digits = Trait.IDENTIFIER in self._traits or self._overflows_int64
        if chosen.kind in ("integer", "whole") and would_lose_digits:
            return True
        has_words = chosen.family == "number" and Trait.WORD in self._traits
        return has_words and not self._has_many_values

    def _require_compatible_unit(self, chosen: ColumnFormat, expected: ColumnFormat) -> None:
        """Refuse numbers whose unit may put them on another scale than those of the fit."""
        if chosen.family != "number" or chosen.unit in ("", expected.unit):
            return
        if expected.unit or _SCALING_UNITS.intersection(chosen.unit.split()):
            diagnosis = diagnoses.changed_unit(chosen.unit, expected.unit)
            raise CellParseError("number", self._first_value, *diagnosis)

    def _resolve_ambiguous_cells(self, chosen: ColumnFormat) -> ColumnFormat:
        """Return the format with its `resolution`: the meaning of a dash, or of Aug-03."""
        if chosen.kind in _NUMBER_KINDS:
            return replace(chosen, resolution=self._meaning_of_dash())
        cell = self._month_and_number_cell
        if chosen.kind != "date" or "%" in chosen.style or cell is None:
            return chosen
        was_year_in_fit = self.expected is not None and self.expected.resolution == "month-year"
        if was_year_in_fit or self._has_year_after_month:
            return replace(chosen, resolution="month-year")
        raise CellParseError("date", cell, *diagnoses.ambiguous_year_or_day(cell.value, chosen))

    def _meaning_of_dash(self) -> Resolution:
        """A dash means what it did in the fit. Otherwise it is zero among money, or missing."""
        if self.expected and self.expected.resolution in ("zero", "gap"):
            return self.expected.resolution
        if Trait.MONEY in self._traits:
            return "zero"
        return "gap" if Trait.DASH in self._traits else ""


def parse_as_fitted(expected: ColumnFormat, cells: pa.Array) -> pa.Array:
    """Parse new text in a column that a fitted model knows as numbers or as dates.

    The cells may be in any format of the `expected` family. Where they are ambiguous, they are read
    as in the fit. Raises `CellParseError` for a cell that cannot be parsed.
    """
    inferrer = FormatInferrer(CellOptions(), expected)
    inferrer.add(cells)
    return inferrer.infer(hints=[expected.style]).read(cells)


def _preference(candidate: ColumnFormat) -> tuple[int, str]:
    """Return a sort key that puts the narrowest kind first, and breaks ties by style."""
    return _NARROWEST_FIRST.index(candidate.kind), candidate.style


def _first_cell(cells: pa.Array, mask: Array, first_row: int) -> Cell:
    """Return the first cell of a block at which the mask is true."""
    position = int(mask.argmax())
    return Cell(first_row + position, cells[position].as_py().strip())


def _has_both_decimal_marks(candidates: frozenset[ColumnFormat]) -> bool:
    return {".", ","} <= {candidate.style for candidate in candidates}


def _has_ambiguous_century(cells: pa.Array, timestamps: pa.Array) -> Array:
    """Return which cells have a year of two digits that was parsed as 2050 or later."""
    threshold = pa.scalar(_AMBIGUOUS_CENTURY_START).cast(timestamps.type)
    is_ambiguous = pc.greater_equal(timestamps, threshold)
    if is_ambiguous.true_count:
        has_full_year = pc.match_substring_regex(cells, r"\d{4}")
        is_ambiguous = pc.and_not(is_ambiguous, has_full_year)
    return np.asarray(is_ambiguous.fill_null(False))


def _ambiguous_style_error(cell: Cell, finalists: list[ColumnFormat]) -> CellParseError:
    """Return the error for a cell to which these formats give different values."""
    formats = [finalist for finalist in finalists if finalist.style]
    if formats[0].family == "date":
        return CellParseError("date", cell, *diagnoses.ambiguous_date_order(cell.value, formats))
    return CellParseError("number", cell, *diagnoses.ambiguous_decimal_mark(cell.value, formats))
