"""Encoded rows followed by codes: the exact levels, and the parts of dates, that grids cut by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.encoding import cells
from dask_rff.encoding.columns import Column, Dates, Levels, Numbers
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.grammar.levels import tidied
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import TEXT, RawRows
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.utils.arrays import Array, Matrix, column_name
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

_DAY = 86_400
# The codes whose values are only equal or not. The others have an order.
EXACT_PARTS = ("level", "value", "day", "instant")
_DATE_PARTS = ("time", "day", "instant", "day of year", "day of month", "time of day")
# A column in which more of the rows than this have a value of their own only names them.
_MOST_DISTINCT = 0.98


@saved_as("coded_encoding", "plain codes")
@dataclass(frozen=True, eq=False)
class Coded:
    plain: Encoding
    # For each code, the position of its input column and the part of it that is taken.
    codes: tuple[tuple[int, str], ...]

    @classmethod
    def of(cls, plain: Encoding, X: Matrix, time: int | None = None) -> Self:
        """Return the encoding with those codes that tell something of these raw rows.

        The column at the position `time` is a time, even if it holds numbers.
        """
        codes = []
        for i, (column, values) in enumerate(
            zip(plain.columns, RawRows.of(X).columns, strict=True)
        ):
            parts = _parts_of(column, values) + ["time"] * (i == time and column.kind == "number")
            found = _coder(column, column_name(i, plain.names), parts)(values) if parts else []
            counts = {part: len(pd.unique(own)) for part, own in zip(parts, found, strict=True)}
            # Ranked bins already tell fewer values apart.
            fewest = {"value": BINS, "instant": counts.get("day", 0)}
            for part, count in counts.items():
                is_naming = part in EXACT_PARTS and count > _MOST_DISTINCT * len(values)
                codes += [(i, part)] * (count > fewest.get(part, 1) and not is_naming)
        return cls(plain, tuple(codes))

    @cached_property
    def sources(self) -> list[tuple[int, str]]:
        return [*self.plain.sources, *((i, f":{part}") for i, part in self.codes)]

    @cached_property
    def ranks(self) -> list[tuple[int, int]]:
        """What sorts the columns into an order that does not depend on that of the table."""
        ranks = dict(zip((i for i, _ in self.plain.sources), self.plain.ranks, strict=True))
        own = [(ranks.get(i, -1), 1 + position) for position, (i, _) in enumerate(self.codes)]
        return [*((rank, 0) for rank in self.plain.ranks), *own]

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.plain.columns

    @property
    def spellings(self) -> tuple[Spelling, ...]:
        return self.plain.spellings

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        rows = RawRows.of(X)
        out, position = np.empty((rows.n_rows, self.width)), self.plain.width
        out[:, :position] = self.plain(rows)
        for coder, i in self._coders:
            for values in coder(rows.columns[i]):
                out[:, position], position = values, position + 1
        return out

    __getstate__ = fields_alone

    @cached_property
    def _coders(self) -> list[tuple[Callable[[pa.Array], list[Array]], int]]:
        parts = {i: [part for j, part in self.codes if j == i] for i, _ in self.codes}
        names = self.plain.names
        return [
            (_coder(self.columns[i], column_name(i, names), own), i) for i, own in parts.items()
        ]

    def for_new_rows(self) -> "Coded":
        watched = replace(self, plain=self.plain.for_new_rows())
        vars(watched).update(sources=self.sources, _coders=self._coders)
        return watched

    def strict(self) -> "Coded":
        return self

    def definition(self) -> tuple[Any, ...]:
        return *self.plain.definition(), repr(self.codes)


def possible_parts(column: Column) -> tuple[str, ...]:
    """Return the parts of a column of this type that can be codes."""
    if isinstance(column, Dates):
        return _DATE_PARTS
    return ("value", "time") if isinstance(column, Numbers) else ("level",)


def _parts_of(column: Column, values: pa.Array) -> list[str]:
    if isinstance(column, Dates | Numbers):
        return list(_DATE_PARTS) if isinstance(column, Dates) else ["value"]
    # Text with a million levels looks like names to the encoder's smaller sample.
    is_text = values.type == TEXT or pa.types.is_dictionary(values.type)
    return ["level"] * (isinstance(column, Levels) or is_text)


def _coder(column: Column, label: str, parts: list[str]) -> Callable[[pa.Array], list[Array]]:
    """Return what gives these parts of a column. A gap has the code -1, or as a level its own."""
    levels = cells.ByLevel(partial(_level_codes, column))

    def codes(values: pa.Array) -> list[Array]:
        if isinstance(column, Dates):
            seconds = cells.read_dates(values, label, column.spelling)[0]
            days, rest = np.divmod(np.where(is_gap := np.isnan(seconds), 0, seconds), _DAY)
            return [np.where(is_gap, -1, _of_date(days, rest, part)) for part in parts]
        if isinstance(column, Numbers):
            numbers = cells.read_numbers(values, label, column.spelling)
            each = (numbers if part == "time" else _hashed(numbers + 0.0) for part in parts)
            return [np.where(np.isnan(numbers), -1, own) for own in each]
        return [levels(values)]

    return codes


def _level_codes(column: Column, texts: pa.Array) -> Array:
    names = tidied(texts).to_numpy(zero_copy_only=False)
    if isinstance(column, Levels):
        # A frequent level has one code however it is typed.
        is_known = (found := column.find(texts)) < len(column.levels)
        names[is_known] = np.array(column.levels, object)[found[is_known]]
    return _hashed(names)


def _of_date(days: Array, seconds: Array, part: str) -> Array:
    if part in ("day of year", "day of month"):
        dates = days.astype("datetime64[D]")
        return (dates - dates.astype(f"datetime64[{'Y' if 'year' in part else 'M'}]")).astype(float)
    time = days * _DAY + seconds
    return {"time": time, "day": days, "time of day": seconds, "instant": time % 2**31}[part]


def _hashed(values: Array) -> Array:
    """Return 31 bits for each value, which are the same in every process."""
    return (pd.util.hash_array(values, categorize=False) >> np.uint64(33)).astype(np.int64)
