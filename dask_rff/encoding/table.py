"""The frozen function from the rows of a table to numbers, which tasks apply."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from dask_rff.encoding.columns import Column
from dask_rff.encoding.means import TargetMeans
from dask_rff.engine.cluster import warn_from_task
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import RawRows
from dask_rff.utils.arrays import Array, Matrix, Names, RowError, column_name
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import CallSite


@saved_as("table_encoding", "columns names means")
@dataclass(frozen=True, eq=False)
class Encoding:
    """The encoded columns stand in the order of their inputs, with any target means last."""

    columns: tuple[Column, ...]
    # What errors call the columns, if not by their numbers.
    names: Names
    means: TargetMeans | None = None
    # For new rows, the user's line at which to warn of a column that matches nothing.
    caller: CallSite | None = None
    is_strict: bool = False

    @cached_property
    def sources(self) -> list[tuple[int, str]]:
        """For each encoded column, the position of its input and what its name adds to that's."""
        own = [(i, suffix) for i, column in enumerate(self.columns) for suffix in column.suffixes]
        if self.means is None:
            return own
        return own + [(i, f":{name}") for i in self.means.inputs for name in self.means.outputs]

    @property
    def width(self) -> int:
        return len(self.sources)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each encoded column's place in an order that stays the same if the table's is changed.

        Whatever is drawn at random for each column goes by this order.
        """

        def key(position: int) -> tuple[Any, ...]:
            source = self.sources[position][0]
            name = self.names[source].casefold() if self.names else ""
            return self.columns[source].outline, name, position

        return tuple(np.argsort(sorted(range(self.width), key=key)).tolist())

    @property
    def spellings(self) -> tuple[Spelling, ...]:
        return tuple(column.spelling for column in self.columns)

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        out, groups = self.without_means(X)
        if self.means is not None:
            n_own, own_groups = self._starts[-1], [groups[i] for i in self.means.inputs]
            out[:, n_own:] = self.means(own_groups, out[:, :n_own], row_numbers)
        return out

    def without_means(self, X: Matrix) -> tuple[Array, dict[int, Array]]:
        """Return the rows with any target means left at zero, and their groups by input column."""
        rows, starts, groups = RawRows.of(X), self._starts, {}
        out = np.zeros((rows.n_rows, self.width))
        for i, (column, values) in enumerate(zip(self.columns, rows.columns, strict=True)):
            label = column_name(i, self.names)
            codes = column.fill(values, label, out[:, starts[i] : starts[i + 1]])
            if self.is_strict and (row := column.first_lost(values, codes)) is not None:
                raise RowError(
                    f"X contains {str(values[row])[:80]!r}, which its fitted encoder has no place "
                    f"for, at column {label}",
                    row,
                    "Fit one map on rows that have each level twice, and use it for all parts.",
                )
            if self.caller and (doubt := column.doubt(values, codes)):
                warn_from_task(self.caller, f"Column {label} of X {doubt}")
            if codes is not None and column.n_groups:
                groups[i] = codes
        return out, groups

    def for_new_rows(self) -> "Encoding":
        watched = copy.copy(self)
        vars(watched).update(sources=self.sources, _starts=self._starts)
        object.__setattr__(watched, "caller", CallSite.current())
        return watched

    def strict(self) -> "Encoding":
        return replace(self, is_strict=True)

    def out_of_fold(self) -> "Encoding":
        """Return the encoding for rows that are being fitted, in whatever order they come."""
        return self if self.means is None else replace(self, means=self.means.out_of_fold())

    def definition(self) -> tuple[Any, ...]:
        return tuple(_flattened((self.columns, self.means)))

    def same_as(self, other: "Encoding") -> bool:
        mine, theirs = self.definition(), other.definition()
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(column.suffixes) for column in self.columns)]


def _flattened(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value) if field.compare)
    if isinstance(value, tuple) and not all(isinstance(item, str | float) for item in value):
        yield len(value)
        for item in value:
            yield from _flattened(item)
    else:
        yield value if isinstance(value, np.ndarray) else repr(value)
