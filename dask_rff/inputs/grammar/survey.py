"""Finding how a column is written, by ruling out every spelling that one of its cells contradicts.

If one spelling is left, it is the column's. Several that give different values are an error, unless
a hint chooses among them. With none left the column is text, unless most of it looks otherwise.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.grammar import dates, numbers
from dask_rff.inputs.grammar.spelling import (
    GAPS,
    Grammar,
    Spelling,
    families_of,
    present,
    shapes_of,
    spellings_of,
    unmarked,
)
from dask_rff.utils.arrays import Array

_NUMBER_KINDS = ("integer", "whole", "number")
_NARROWEST_FIRST = (*_NUMBER_KINDS, "boolean", "date", "duration")
_DURATIONS = frozenset(Spelling("duration", style) for style in "hm")
# A year of two digits that `strptime` puts from here on is one that spreadsheets put in the 1900s.
_DOUBTFUL_FROM = datetime(2050, 1, 1)
# This many distinct values of each block show whether a column that cannot be read is text.
_JUDGED_VALUES = 1000
# "36 months" beside "60 months" are levels. With more values than this they are measurements.
_FEW_VALUES = 10
# A number with one of these units may not be on the scale of the same number without it.
_MULTIPLIERS = {"%", "‰", "k", "K", "M", "mn", "bn", "thousand", "million", "billion"}
# What the shape of a number can show, besides the spellings that it fits.
_TRAITS = {
    "leading zero": r"^0\d+$|^\+\d{10,}$",
    "long": r"(\d\D?){19}",
    "mark": r"\d[.,]\d",
    "comma": r"\d,\d",
    "no mark": r"^\D*1\d*\D*$",
    "trailing zero": r"\.\d\d0$",
    "amount": numbers.AMOUNT,
}


class Cell(NamedTuple):
    row: int
    value: str


@dataclass(eq=False)
class Unreadable(ValueError):
    """A column of the family "number" or "date", and the cell that keeps it from being read."""

    family: str
    cell: Cell
    # What is wrong with the cell, as in "is not a number".
    fault: str
    remedy: str


class Survey:
    """What the blocks of one column have shown so far. A model may have `expected` a spelling."""

    def __init__(self, grammar: Grammar, expected: Spelling | None = None) -> None:
        self.grammar, self.expected = grammar, expected
        self._has_gap_marks = False
        self._is_known_text = bool(expected and expected.family == "text")
        # None until there has been a value.
        self._possible: frozenset[Spelling] | None = frozenset() if self._is_known_text else None
        self._first = Cell(0, "")
        # For each family, the cell that ruled out the last of its spellings.
        self._misfits: dict[str, Cell] = {}
        # The first cell that two possible spellings read differently.
        self._fork: Cell | None = None
        # For each spelling, the first cell whose century it would have to guess.
        self._guesses: dict[Spelling, Cell] = {}
        # The first date such as Aug-03.
        self._month_and_number: Cell | None = None
        self._traits: set[str] = set()
        # For each family, the cells that look like it and their distinct values, over all blocks.
        self._n_cells: Counter[str] = Counter()
        self._n_values: Counter[str] = Counter()
        self._has_many_values = False
        learnt = expected.style if expected and "%" in expected.style else None
        self._date_format = grammar.date_format or learnt or ""

    @property
    def is_empty(self) -> bool:
        return self._possible is None and "amount" not in self._traits

    @property
    def has_gaps(self) -> bool:
        is_number = all(spelling.kind in _NUMBER_KINDS for spelling in self._possible or ())
        is_dash_zero = is_number and self._meaning_of_dash() == "zero"
        return self._has_gap_marks or ("dash" in self._traits and not is_dash_zero)

    @property
    def is_text(self) -> bool:
        return self._possible == frozenset()

    @property
    def evident_style(self) -> str:
        """The decimal mark or the order of dates, if the cells allow only one."""
        styles = {spelling.style for spelling in self._possible or ()}
        return styles.pop() if len(styles) == 1 else ""

    def add(self, cells: pa.Array, first_row: int = 0) -> None:
        if self._is_known_text:
            return
        cells = unmarked(cells, self.grammar.missing)
        if not self.is_text:
            self._rule_out(cells, first_row)
        if self._possible:
            spelling = min(self._possible, key=_rank)
            n_values = len(pc.unique(cells[:_JUDGED_VALUES]))
            family = "text" if spelling.kind == "boolean" else spelling.family
            self._n_cells[family] += len(cells) - cells.null_count
            self._n_values[family] += n_values
            self._has_many_values |= n_values > _FEW_VALUES
        elif self.is_text:
            self._count_looks(cells)

    def spelling(self, hints: Iterable[str] = (), *, trusts_points: bool = True) -> Spelling:
        """Return the column's spelling, or raise `Unreadable`.

        `hints` are styles, of which the first that is possible settles any doubt. After those,
        1.234 has a decimal point if the caller `trusts_points`.
        """
        if self._possible is None or self._is_known_text:
            return self._settled(self.expected or Spelling("number"))
        if not self._possible:
            return self._text()
        choices = {s.style: s for s in sorted(self._possible, key=_rank, reverse=True)}
        # What writes decimals would not put 950 beside 1.200. It gives 950.000, or else 1.2.
        is_doubtful = "comma" in self._traits or {"no mark", "trailing zero"} <= self._traits
        styles = [self._date_format, *hints, "." * (trusts_points and not is_doubtful)]
        hinted = [choices[style] for style in styles if style and style in choices]
        found, *others = hinted[:1] or sorted(choices.values(), key=_rank)
        if others and self._fork:
            raise _ambiguous(self._fork, [found, *others])
        self._require_century(found)
        found = replace(found, style="") if others else found
        found = self._unless_code(found) if self.expected is None else self._like_expected(found)
        return self._settled(found)

    def _settled(self, spelling: Spelling) -> Spelling:
        """Return the spelling with what the column shows of its cells that have two meanings."""
        if spelling.kind in _NUMBER_KINDS:
            return replace(spelling, settled=self._meaning_of_dash())
        cell = self._month_and_number
        if spelling.kind != "date" or "%" in spelling.style or cell is None:
            return spelling
        is_known = self.expected is not None and self.expected.settled == "month-year"
        if is_known or "year after month" in self._traits:
            return replace(spelling, settled="month-year")
        raise _month_or_day(cell, spelling)

    def _meaning_of_dash(self) -> Literal["", "zero", "gap"]:
        """A plain dash is zero among amounts and otherwise a gap, unless a fit has settled it."""
        if self.expected and self.expected.settled in ("zero", "gap"):
            return self.expected.settled
        if "amount" in self._traits:
            return "zero"
        return "gap" if "dash" in self._traits else ""

    def _require_century(self, found: Spelling) -> None:
        if (cell := self._guesses.get(found)) and "%" not in found.style:
            year = found.read(pa.array([cell.value]))[0].as_py().year
            remedy = f"Write years with four digits or, for {year}, pass a date_format with %y."
            raise Unreadable("date", cell, f"may be in {year - 100} or in {year}", remedy)

    def _rule_out(self, cells: pa.Array, first_row: int) -> None:
        def first(is_wanted: Array) -> Cell:
            row = int(is_wanted.argmax())
            return Cell(first_row + row, cells[row].as_py().strip())

        shapes, has_open_order = shapes_of(cells).dictionary_encode(), False
        codes = shapes.indices.to_numpy()
        for code, written in enumerate(shapes.dictionary.to_pylist()):
            if dash_traits := _dash_traits(written):
                self._traits |= dash_traits
                continue
            if (shape := written.strip()).lower() in GAPS:
                self._has_gap_marks = True
                continue
            fitting = _fitting(shape, self.grammar, self._date_format, self.expected)
            if self._possible is None:
                self._first = first(codes == code)
                self._keep(fitting, self._first)
            elif not self._possible <= fitting:
                self._keep(self._possible & fitting, first(codes == code))
            if not self._possible:
                return
            traits = _traits_of(shape)
            self._traits |= traits - {"long"}
            if "long" in traits and any(s.kind == "whole" for s in self._possible):
                self._traits |= {"unchecked"}
            if "mark" in traits and not self._fork and _has_both_marks(self._possible):
                self._fork = first(codes == code)
            has_open_order |= "open order" in traits
            if "month and number" in traits and self._month_and_number is None:
                self._month_and_number = first(codes == code)
        if self._month_and_number and dates.has_number_beyond_days(present(cells)):
            self._traits.add("year after month")
        self._check_length(cells)
        self._check_times(cells, has_open_order or bool(self._date_format), first)

    def _keep(self, possible: frozenset[Spelling], cell: Cell) -> None:
        self._possible = possible
        for family in {"number", "date"} - {spelling.family for spelling in possible}:
            self._misfits.setdefault(family, cell)

    def _check_length(self, cells: pa.Array) -> None:
        """Note whole numbers that are too long for int64."""
        if "unchecked" in self._traits:
            self._traits.remove("unchecked")
            try:
                [s.read(cells) for s in self._possible or () if s.kind == "whole"]
            except pa.ArrowInvalid:
                self._traits.add("too long")

    def _check_times(
        self, cells: pa.Array, may_differ: bool, first: Callable[[Array], Cell]
    ) -> None:
        """Rule out the spellings under which a day or a time does not exist."""
        possible = self._possible or frozenset()
        times = sorted((s for s in possible if s.kind in ("date", "duration")), key=_rank)
        if not times:
            return
        is_present, earlier = present(cells).is_valid(), None
        failures: dict[Spelling, Cell] = {}
        for spelling in times if may_differ else times[:1]:
            values, own = spelling.read(cells), [spelling] if may_differ else times
            if spelling.kind == "date" and (is_far := _has_doubtful_century(cells, values)).any():
                self._guesses = dict.fromkeys(own, first(is_far)) | self._guesses
            if (is_lost := pc.and_(is_present, values.is_null())).true_count:
                failures |= dict.fromkeys(own, first(np.asarray(is_lost)))
            elif earlier is None or earlier.type != values.type:
                earlier = values
            elif not self._fork and (differs := pc.not_equal(earlier, values)).true_count:
                self._fork = first(np.asarray(differs.fill_null(False)))
        if failures:
            self._keep(possible.difference(failures), max(failures.values()))

    def _count_looks(self, cells: pa.Array) -> None:
        values, counts = pc.value_counts(cells)[:_JUDGED_VALUES].flatten()
        self._has_many_values |= len(values) > _FEW_VALUES
        for shape, count in zip(shapes_of(values).to_pylist(), counts.to_pylist(), strict=True):
            if shape.strip().lower() not in GAPS and not _dash_traits(shape):
                family = _family_like(shape.strip(), self._has_many_values)
                self._n_cells[family] += count
                self._n_values[family] += 1

    def _text(self) -> Spelling:
        """Return the spelling of text, unless the column is meant to hold numbers or dates."""
        family = max(("date", "number"), key=self._n_values.__getitem__)
        most_values = 2 * self._n_values[family] >= self._n_values.total() > 0
        # One frequent word, such as "unknown", must not hide the many numbers beside it.
        most_cells = 2 * self._n_cells[family] >= self._n_cells.total() or self._has_many_values
        if self.expected is None and not (most_values and most_cells):
            return Spelling("text")
        family = self.expected.family if self.expected else family
        cell = self._misfits[family]
        is_possible = families_of([cell.value], self.grammar).get(cell.value) == family
        fault = f"is not a {family}" + " like those above it" * (is_possible and cell > self._first)
        raise Unreadable(family, cell, fault, _remedy(family, cell.value))

    def _unless_code(self, found: Spelling) -> Spelling:
        """Return text for digits that a number would not give back, and for a few named amounts."""
        is_code = found.kind in ("integer", "whole") and self._traits & {"leading zero", "too long"}
        is_named = found.family == "number" and "word" in self._traits
        return Spelling("text") if is_code or (is_named and not self._has_many_values) else found

    def _like_expected(self, found: Spelling) -> Spelling:
        """Refuse numbers whose unit may put them on another scale than those of the fit."""
        unit = self.expected.unit if self.expected else ""
        is_new = found.family == "number" and found.unit not in ("", unit)
        if is_new and (unit or _MULTIPLIERS & set(found.unit.split())):
            fault = f"is in {found.unit}, while the numbers of the fit had {unit or 'no unit'}"
            raise Unreadable("number", self._first, fault, "Write them as they were in the fit.")
        return replace(found, kind="number") if "too long" in self._traits else found


def read_like(expected: Spelling, cells: pa.Array) -> pa.Array:
    """Return the values of new text in a column that a model knows as numbers or as dates."""
    survey = Survey(Grammar(), expected)
    survey.add(cells)
    return survey.spelling([expected.style]).read(cells)


@lru_cache(maxsize=2**14)
def _fitting(
    shape: str, grammar: Grammar, date_format: str, expected: Spelling | None
) -> frozenset[Spelling]:
    fitting = spellings_of(shape, grammar)
    if date_format:
        # The user's format may suit any shape, so only reading can rule it out.
        fitting |= {Spelling("date", date_format, "UTC" * ("%z" in date_format.lower()))}
    if expected is None:
        return fitting
    if expected.kind != "duration":
        fitting -= _DURATIONS
    elif re.fullmatch(r"-?\d+\.?\d*", shape):
        fitting |= _DURATIONS
    if expected.kind == "duration" and expected.style:
        fitting -= _DURATIONS - {expected}
    return frozenset(spelling for spelling in fitting if spelling.family == expected.family)


@lru_cache(maxsize=2**14)
def _traits_of(shape: str) -> frozenset[str]:
    found = {name for name, pattern in _TRAITS.items() if re.search(pattern, shape)}
    found |= {"open order"} if dates.has_open_order(shape) else set()
    found |= {"month and number"} if dates.is_month_and_number(shape) else set()
    is_named = numbers.is_like_number(shape, with_words=True) and not numbers.is_like_number(shape)
    return frozenset(found | {"word"} if is_named else found)


@lru_cache(maxsize=2**14)
def _dash_traits(written: str) -> frozenset[str]:
    """Return what a dash shows of its column, with the spaces around it. Other cells show none."""
    if re.match(numbers.CURRENCY_DASH, written):
        return frozenset(["amount"])
    if not re.match(numbers.PLAIN_DASH, written):
        return frozenset()
    return frozenset(["dash", "amount"] if re.search(numbers.AMOUNT, written) else ["dash"])


@lru_cache(maxsize=2**14)
def _family_like(shape: str, with_words: bool) -> str:
    """Return the family that a cell of this shape seems to be of, whether or not it can be read."""
    if dates.is_like_date(shape):
        return "date"
    if re.search(_TRAITS["leading zero"], shape):
        return "text"
    is_number = dates.duration_styles(shape) or numbers.is_like_number(shape, with_words=with_words)
    return "number" if is_number else "text"


def _has_doubtful_century(cells: pa.Array, values: pa.Array) -> Array:
    is_far = pc.greater_equal(values, pa.scalar(_DOUBTFUL_FROM).cast(values.type))
    if is_far.true_count:
        is_far = pc.and_not(is_far, pc.match_substring_regex(cells, r"\d{4}"))
    return np.asarray(is_far.fill_null(False))


def _has_both_marks(possible: frozenset[Spelling]) -> bool:
    return {".", ","} <= {spelling.style for spelling in possible}


def _rank(spelling: Spelling) -> tuple[int, str]:
    return _NARROWEST_FIRST.index(spelling.kind), spelling.style


def _ambiguous(cell: Cell, choices: list[Spelling]) -> Unreadable:
    choices = [spelling for spelling in choices if spelling.style]
    values = [spelling.read(pa.array([cell.value]))[0].as_py() for spelling in choices]
    if (family := choices[0].family) == "date":
        values = [f"{value.day} {value:%B %Y}" for value in values]
        ways = [f"date_format={dates.format_of(cell.value, s.style)!r}" for s in choices]
    else:
        other = {".": ",", ",": "."}
        ways = [f"decimal={s.style!r} and thousands={other[s.style]!r}" for s in choices]
    fault = f"may be {' or '.join(map(str, values))}"
    return Unreadable(family, cell, fault, f"Say which, with {', or with '.join(ways)}.")


def _month_or_day(cell: Cell, spelling: Spelling) -> Unreadable:
    month = spelling.read(pa.array([cell.value]))[0].as_py()
    name = "%b" if len(cell.value) == len("Aug-03") else "%B"
    fault = f"may be {month:%B %Y}, or {month.year % 100} {month:%B} of a year that is not given"
    remedy = f"Say which, with date_format='{name}-%y', or with date_format='{name}-%d'."
    return Unreadable("date", cell, fault, remedy)


def _remedy(family: str, value: str) -> str:
    if not re.search(r"^[^#]*\d", value):
        return f"If that marks a missing value, pass missing={[value]}."
    if family == "date":
        return (
            "Write all the dates one way, as in 2024-01-31 18:30, and all with or all without a "
            "time zone; or name their way, as with date_format='%Y%m%d'."
        )
    return "Write all the numbers one way, as in -1234.5, with the same unit or with no unit."
