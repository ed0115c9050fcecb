"""The encoding of a self-tuning model: the encoder's columns, followed by *codes*.

The kernel needs a few standardised columns, which `TableEncoder` gives it. Trees and grids can use
much more: every category however rare, and each calendar part of a date. A code is one such part
of one input column, as a plain number.

| Input    | Part                                       | Value                                    |
|----------|--------------------------------------------|------------------------------------------|
| Category | "level"                                    | A 31-bit hash of its name                |
| Number   | "value"                                    | A 31-bit hash of the number              |
| Either   | "key"                                      | A 52-bit hash, if it names series        |
| Number   | "z-score"                                  | (x - mean) / standard deviation          |
| Number   | "time"                                     | The number, if `time=` names it          |
| Date     | "time", "day"                              | Local seconds and days since 1970        |
| Date     | "instant"                                  | The seconds, modulo 2³¹                  |
| Date     | "calendar day"                             | 31 · month + day, the same in leap years |
| Date     | "day of month", "days left", "time of day" | Days or seconds from 0                   |
| Date     | "day of year"                              | Only in models of format 3               |

The names of the parts are saved with a model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.encoding import column_values as cells
from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.grammar.categories import normalize
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.raw import TEXT, RawRows
from dask_rff.tabular.cells.axes import ColumnRoles
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.utils.arrays import Array, Matrix, column_name
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

_SECONDS_PER_DAY = 86_400
# The parts whose values are only equal or unequal. The others have an order.
_EXACT_PARTS = ("level", "value", "day", "instant")
# The parts of a date that recur.
CALENDAR_PARTS = ("calendar day", "day of month", "days left", "time of day")
_DATE_PARTS = ("time", "day", "instant", *CALENDAR_PARTS)
# The bits of a hash. An axis holds an int32. A key must tell many more values apart, in a float64.
_CODE_BITS = 31
_KEY_BITS = 52
# An exact code with more distinct values than this share of the rows only identifies them.
_MAX_DISTINCT_SHARE = 0.98

# A wild value must not give a wild prediction, so a z-score is clipped here.
_MAX_Z_SCORE = 10.0

# Takes the values of one input column to an array for each of its codes.
_Coder: TypeAlias = Callable[[pa.Array], list[Array]]


@saved_as("coded_encoding", "plain codes")
@dataclass(frozen=True, eq=False)
class CodedEncoding:
    """The frozen function from raw rows to the encoder's columns and then the codes."""

    plain: Encoding
    # For each code, the position of its input column and the name of its part.
    codes: tuple[tuple[int, str], ...]

    __getstate__ = state_without_caches

    @classmethod
    def of(cls, plain: Encoding, X: Matrix, time_column: int | None = None) -> Self:
        """Return the encoding with every code that is informative in these raw rows.

        The input at the position `time_column` gets a "time" code even if it holds numbers.
        """
        codes = []
        for position, values in enumerate(RawRows.of(X).columns):
            column = plain.columns[position]
            parts = _candidate_parts(column, values)
            if position == time_column and isinstance(column, NumericColumn):
                parts.append("time")
            if parts:
                coder = _coder(column, column_name(position, plain.names), parts)
                coded = dict(zip(parts, coder(values), strict=True))
                codes += [(position, part) for part in _informative_parts(coded)]
        return cls(plain, tuple(codes))

    @cached_property
    def sources(self) -> list[tuple[int, str]]:
        """For each encoded column, its input column and a suffix, such as ":weekday" or ":time"."""
        return [*self.plain.sources, *((position, f":{part}") for position, part in self.codes)]

    @cached_property
    def ranks(self) -> list[tuple[int, int]]:
        """Sort keys of the encoded columns, for an order that does not depend on the table's."""
        inputs = [position for position, _ in self.plain.sources]
        rank_of_input = dict(zip(inputs, self.plain.ranks, strict=True))
        code_ranks = [
            (rank_of_input.get(position, -1), number)
            for number, (position, _) in enumerate(self.codes, start=1)
        ]
        return [*((rank, 0) for rank in self.plain.ranks), *code_ranks]

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def columns(self) -> tuple[ColumnEncoder, ...]:
        return self.plain.columns

    @property
    def column_formats(self) -> tuple[ColumnFormat, ...]:
        return self.plain.column_formats

    def columns_of_part(self, *parts: str) -> list[int]:
        """Return the encoded columns that hold these kinds of code, in the canonical order."""
        numbered = enumerate(self.codes, start=self.plain.width)
        columns = [column for column, (_, part) in numbered if part in parts]
        return sorted(columns, key=self.ranks.__getitem__)

    def columns_of_input(self, position: int) -> list[int]:
        """Return the encoded columns, codes included, that come from one input column."""
        return [column for column, (source, _) in enumerate(self.sources) if source == position]

    def with_keys(self, positions: tuple[int, ...]) -> Self:
        """Return the encoding with a "key" code for each of these inputs."""
        return replace(self, codes=(*self.codes, *((position, "key") for position in positions)))

    def code(self, position: int, part: str, values: pa.Array) -> Array:
        """Return one part of an input column's values, even if the encoding lacks that code."""
        label = column_name(position, self.plain.names)
        [code] = _coder(self.columns[position], label, [part])(values)
        return code

    def with_z_scores(self) -> Self:
        """Return the encoding with one more code for each number that varies."""
        codes = [
            (position, "z-score")
            for position, column in enumerate(self.columns)
            if isinstance(column, NumericColumn) and column.scaler is not None
        ]
        return replace(self, codes=(*self.codes, *codes))

    def linear_columns(self) -> Array:
        """Return the encoder's columns in the canonical order, or any z-scores in their place."""
        z_score_of_input = {self.sources[j][0]: j for j in self.columns_of_part("z-score")}
        columns = [
            z_score_of_input.get(position, column) if suffix == "" else column
            for column, (position, suffix) in enumerate(self.plain.sources)
        ]
        return np.array(columns)[np.argsort(self.plain.ranks)]

    def column_roles(self) -> ColumnRoles:
        """Return how trees and grids bin each encoded column.

        Codes replace the encoder's one-hot columns and the sines and cosines of its dates. In the
        canonical order, nothing that is drawn at random depends on the order of the table.
        """
        ranked = self.columns_of_part(*(part for part in _DATE_PARTS if part not in _EXACT_PARTS))
        for column, (position, suffix) in enumerate(self.plain.sources):
            source = self.columns[position]
            is_date_wave = isinstance(source, DateColumn) and suffix not in (":weekday", ":missing")
            if not (isinstance(source, CategoricalColumn) or is_date_wave):
                ranked.append(column)
        return ColumnRoles(
            ranked=sorted(ranked, key=self.ranks.__getitem__),
            ordered=self.columns_of_part("level"),
            exact=self.columns_of_part(*_EXACT_PARTS),
            n_kernel_columns=self.plain.width,
        )

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        """Return raw rows as float64 (n × width)."""
        rows = RawRows.of(X)
        encoded = np.empty((rows.n_rows, self.width))
        encoded[:, : self.plain.width] = self.plain(rows)
        for position, (columns, coder) in self._coders.items():
            for column, values in zip(columns, coder(rows.columns[position]), strict=True):
                encoded[:, column] = values
        return encoded

    @cached_property
    def _coders(self) -> dict[int, tuple[list[int], _Coder]]:
        """For each input that has codes, their encoded columns and the function that gives them."""
        parts_of_input: dict[int, dict[int, str]] = {}
        for column, (position, part) in enumerate(self.codes, start=self.plain.width):
            parts_of_input.setdefault(position, {})[column] = part
        coders = {}
        for position, parts in parts_of_input.items():
            label = column_name(position, self.plain.names)
            coder = _coder(self.columns[position], label, list(parts.values()))
            coders[position] = list(parts), coder
        return coders

    def for_new_rows(self) -> "CodedEncoding":
        """Return the encoding for predictions, which warns of rows unlike those of the fit."""
        time_inputs = tuple(position for position, part in self.codes if part == "time")
        watched = replace(self, plain=self.plain.for_new_rows(time_inputs))
        # A single row's prediction would otherwise spend most of its time rebuilding these.
        vars(watched).update(sources=self.sources, _coders=self._coders)
        return watched

    def strict(self) -> "CodedEncoding":
        return self

    def definition(self) -> tuple[object, ...]:
        """Return all that decides the function, for the digest of a checkpoint."""
        return *self.plain.definition(), repr(self.codes)


def possible_parts(column: ColumnEncoder) -> tuple[str, ...]:
    """Return the parts of a column of this type that can be codes."""
    if isinstance(column, DateColumn):
        return (*_DATE_PARTS, "day of year", "key")
    if isinstance(column, NumericColumn):
        return ("value", "time", "key", *(["z-score"] if column.scaler else []))
    return ("level", "key")


def _candidate_parts(column: ColumnEncoder, values: pa.Array) -> list[str]:
    if isinstance(column, DateColumn):
        return list(_DATE_PARTS)
    if isinstance(column, NumericColumn):
        return ["value"]
    # The encoder drops text with very many categories, which its smaller sample takes for ids.
    is_text = values.type == TEXT or pa.types.is_dictionary(values.type)
    return ["level"] if isinstance(column, CategoricalColumn) or is_text else []


def _informative_parts(coded: dict[str, Array]) -> list[str]:
    """Return the parts of one column that say more than the others, and do not identify rows."""
    n_distinct = {part: len(pd.unique(values)) for part, values in coded.items()}
    # Ranked bins already tell this many numbers apart, and "day" this many instants.
    n_already_known = {"value": BINS, "instant": n_distinct.get("day", 0)}
    informative = []
    for part, values in coded.items():
        is_id = part in _EXACT_PARTS and n_distinct[part] > _MAX_DISTINCT_SHARE * len(values)
        if n_distinct[part] > n_already_known.get(part, 1) and not is_id:
            informative.append(part)
    return informative


def _coder(column: ColumnEncoder, label: str, parts: list[str]) -> _Coder:
    """Return the function that gives these parts of a column. `label` names it in errors."""
    if isinstance(column, DateColumn):
        return partial(_date_codes, column, label, parts)
    if isinstance(column, NumericColumn):
        return partial(_number_codes, column, label, parts)
    bits = [_KEY_BITS if part == "key" else _CODE_BITS for part in parts]
    lookups = [cells.CategoryLookup(partial(_category_codes, column, n_bits)) for n_bits in bits]
    return lambda values: [lookup(values) for lookup in lookups]


def _date_codes(column: DateColumn, label: str, parts: list[str], values: pa.Array) -> list[Array]:
    times = cells.read_dates(values, label, column.column_format, column.zone)[0]
    is_missing = np.isnan(times)
    days, seconds = np.divmod(np.where(is_missing, 0, times), _SECONDS_PER_DAY)
    return [np.where(is_missing, MISSING_CODE, _date_part(days, seconds, part)) for part in parts]


def _date_part(days: Array, seconds: Array, part: str) -> Array:
    """Return one part of the dates that are these days since 1970, and seconds since midnight."""
    if part in ("day of year", "calendar day", "day of month", "days left"):
        dates = days.astype("datetime64[D]")
        if part == "day of year":
            return (dates - dates.astype("datetime64[Y]")).astype(float)
        months = dates.astype("datetime64[M]")
        if part == "days left":
            return (months + 1 - dates).astype(float) - 1
        days_of_month = (dates - months).astype(float)
        return days_of_month + (31 * (months.astype(int) % 12) if part == "calendar day" else 0)
    if part == "day":
        return days
    if part == "time of day":
        return seconds
    times = days * _SECONDS_PER_DAY + seconds
    return times % 2**31 if part == "instant" else times


def _number_codes(
    column: NumericColumn, label: str, parts: list[str], values: pa.Array
) -> list[Array]:
    numbers = cells.read_numbers(values, label, column.column_format)
    return [_number_part(column, numbers, part) for part in parts]


def _number_part(column: NumericColumn, numbers: Array, part: str) -> Array:
    if part == "z-score":
        assert column.scaler is not None
        with np.errstate(over="ignore"):
            z_scores = (numbers - column.scaler.mean) / column.scaler.std
        return np.nan_to_num(z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
    # Adding 0 makes -0.0 hash as 0.0 does.
    n_bits = _KEY_BITS if part == "key" else _CODE_BITS
    code = numbers if part == "time" else hash_codes(numbers + 0.0, n_bits)
    return np.where(np.isnan(numbers), MISSING_CODE, code)


def _category_codes(column: ColumnEncoder, n_bits: int, texts: pa.Array) -> Array:
    names = normalize(texts).to_numpy(zero_copy_only=False)
    if isinstance(column, CategoricalColumn):
        # A frequent category has one code, however it is spelt.
        positions = column.find(texts)
        is_known = positions < len(column.categories)
        names[is_known] = np.array(column.categories, object)[positions[is_known]]
    return hash_codes(names, n_bits)


def hash_codes(values: Array, n_bits: int = _CODE_BITS) -> Array:
    """Return a hash of each value, which is the same in every process."""
    return (pd.util.hash_array(values, categorize=False) >> np.uint64(64 - n_bits)).astype(np.int64)
