"""The encoding of a self-tuning model: the encoder's columns, followed by *codes*.

The kernel needs a few standardised columns, which `TableEncoder` gives it. Trees and grids can use
much more: every category however rare, and each calendar part of a date. A code is one such part
of one input column, as a plain number. `coders.py` lists the parts.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.encoding.categorical_column import CategoricalColumn
from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.encoding.date_column import DateColumn
from dask_rff.encoding.numeric_column import NumericColumn
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.raw import TEXT, RawRows
from dask_rff.inputs.record import Record
from dask_rff.tabular.cells.axes import ColumnRoles
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.tabular.columns.coders import Coder, NumberCoder, make_coder, number_part
from dask_rff.utils.arrays import Array, Matrix, column_name
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# The parts whose values are only equal or unequal. The others have an order.
_EXACT_PARTS = ("level", "value", "day", "instant")
# The parts of a date that recur.
CALENDAR_PARTS = ("calendar day", "day of month", "days left", "time of day")
_DATE_PARTS = ("time", "day", "instant", *CALENDAR_PARTS)
# An exact code with more distinct values than this share of the rows only identifies them.
_MAX_DISTINCT_SHARE = 0.98


class _NumberCodes(NamedTuple):
    """The codes of one part, over all numeric inputs that have it."""

    part: str
    # For each code: its encoded column, and the position, mean and standard deviation of its input.
    columns: Array
    positions: Array
    means: Array
    stds: Array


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
                coder = make_coder(column, column_name(position, plain.names), parts)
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
        [code] = make_coder(self.columns[position], label, [part])(values)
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
        if isinstance(rows, Record):
            self._code_record(rows, encoded[0])
            return encoded
        for position, (columns, coder) in self._coders.items():
            for column, values in zip(columns, coder(rows.columns[position]), strict=True):
                encoded[:, column] = values
        return encoded

    def _code_record(self, record: Record, encoded: Array) -> None:
        """Write the codes of one row. Its numbers are coded together, across the columns."""
        numbers = np.empty(len(record.values))
        for position, (columns, coder) in self._coders.items():
            value = record.values[position]
            if isinstance(coder, NumberCoder):
                numbers[position] = coder.read_value(value)
                continue
            for column, code in zip(columns, coder.of_value(value), strict=True):
                encoded[column] = code
        for codes in self._number_codes:
            inputs = numbers[codes.positions]
            encoded[codes.columns] = number_part(inputs, codes.part, codes.means, codes.stds)

    @cached_property
    def _number_codes(self) -> list[_NumberCodes]:
        entries_of_part: dict[str, list[tuple[int, int, float, float]]] = {}
        for position, (columns, coder) in self._coders.items():
            if isinstance(coder, NumberCoder):
                for column, part in zip(columns, coder.parts, strict=True):
                    entries_of_part.setdefault(part, []).append((column, position, *coder.moments))
        return [
            _NumberCodes(part, *map(np.array, zip(*entries, strict=True)))
            for part, entries in entries_of_part.items()
        ]

    @cached_property
    def _coders(self) -> dict[int, tuple[list[int], Coder]]:
        """For each input that has codes, their encoded columns and the function that gives them."""
        parts_of_input: dict[int, dict[int, str]] = {}
        for column, (position, part) in enumerate(self.codes, start=self.plain.width):
            parts_of_input.setdefault(position, {})[column] = part
        coders = {}
        for position, parts in parts_of_input.items():
            label = column_name(position, self.plain.names)
            coder = make_coder(self.columns[position], label, list(parts.values()))
            coders[position] = list(parts), coder
        return coders

    def for_new_rows(self) -> "CodedEncoding":
        """Return the encoding for predictions, which warns of rows unlike those of the fit."""
        time_inputs = tuple(position for position, part in self.codes if part == "time")
        watched = replace(self, plain=self.plain.for_new_rows(time_inputs))
        # A single row's prediction would otherwise spend most of its time rebuilding these.
        vars(watched).update(
            sources=self.sources, _coders=self._coders, _number_codes=self._number_codes
        )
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
