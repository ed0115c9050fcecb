"""`Encoding`: the fitted function from the raw rows of a table to a float64 matrix.

It is what a fitted `TableEncoder` holds, what is saved, and what each task applies to its rows. It
implements the `RowEncoding` protocol of `utils/arrays.py`. A group is a set of rows, such as those
of one category, that share a target mean.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from dask_rff.encoding.column_values import MAX_QUOTED_CHARACTERS
from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.encoding.means import TargetMeans
from dask_rff.engine.cluster import warn_from_task
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.raw import RawRows, column_of
from dask_rff.inputs.record import Record
from dask_rff.utils.arrays import Array, Matrix, Names, RowError, column_name
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import CallSite


@saved_as("table_encoding", "columns names means")
@dataclass(frozen=True, eq=False)
class Encoding:
    """Encodes each column of a table, in the order of the inputs, and appends any target means."""

    # One fitted encoder for each input column.
    columns: tuple[ColumnEncoder, ...]
    # The names of the input columns. Without them, messages give their positions.
    names: Names
    means: TargetMeans | None = None
    # The user's line of code to which warnings point, or None for no warnings. See `for_new_rows`.
    call_site: CallSite | None = None
    # See `strict`.
    is_strict: bool = False
    # The positions of the inputs that are times, which new rows are expected to go beyond.
    time_inputs: tuple[int, ...] = ()

    @cached_property
    def sources(self) -> list[tuple[int, str]]:
        """For each encoded column, the position of its input column and the suffix of its name."""
        sources = []
        for position, encoder in enumerate(self.columns):
            sources += [(position, suffix) for suffix in encoder.suffixes]
        if self.means is not None:
            for position in self.means.input_positions:
                sources += [(position, f":{name}") for name in self.means.output_names]
        return sources

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.sources)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each encoded column's position in a canonical order, by distribution and then by name.

        Random draws for the columns follow this order, so that reordering the columns of a table
        does not change a model.
        """

        def sort_key(encoded_position: int) -> tuple[tuple[float, ...], str, int]:
            input_position, _ = self.sources[encoded_position]
            name = self.names[input_position].casefold() if self.names else ""
            return self.columns[input_position].sort_key, name, encoded_position

        canonical_order = sorted(range(self.width), key=sort_key)
        return tuple(np.argsort(canonical_order).tolist())

    @property
    def column_formats(self) -> tuple[ColumnFormat, ...]:
        """For each input column, the format in which its text is parsed."""
        return tuple(encoder.column_format for encoder in self.columns)

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        """Return the n × width encoded rows. Only target means in training need `row_numbers`."""
        encoded, groups_by_input = self.encode_without_means(X)
        if self.means is not None:
            means_start = self._offsets[-1]
            groups = [groups_by_input[position] for position in self.means.input_positions]
            encoded[:, means_start:] = self.means(groups, encoded[:, :means_start], row_numbers)
        return encoded

    def encode_without_means(self, X: Matrix) -> tuple[Array, dict[int, Array]]:
        """Return the n × width encoded rows, with any columns of target means left at zero.

        Also return the rows' groups in each input column that has any, by its position.
        """
        if isinstance(X, Record) and not self.is_strict:
            return self._encode_record(X)
        rows = RawRows.of(X)
        encoded = np.zeros((rows.n_rows, self.width))
        groups_by_input = {}
        for position, (encoder, values) in enumerate(zip(self.columns, rows.columns, strict=True)):
            groups = self._encode_column(position, values, encoded)
            if groups is not None and encoder.n_groups:
                groups_by_input[position] = groups
        return encoded, groups_by_input

    def _encode_record(self, record: Record) -> tuple[Array, dict[int, Array]]:
        """Do `encode_without_means` for one row of Python values."""
        offsets = self._offsets
        encoded = np.zeros((1, self.width))
        groups_by_input = {}
        for position, (encoder, value) in enumerate(zip(self.columns, record.values, strict=True)):
            out = encoded[0, offsets[position] : offsets[position + 1]]
            group = encoder.encode_value(value, out)
            if group is None:
                groups = self._encode_column(position, column_of(value), encoded)
            else:
                groups = np.array([group])
            if groups is not None and encoder.n_groups:
                groups_by_input[position] = groups
        return encoded, groups_by_input

    def _encode_column(self, position: int, values: pa.Array, encoded: Array) -> Array | None:
        """Write one input's columns of `encoded`, and return the rows' groups if it has any."""
        encoder = self.columns[position]
        label = column_name(position, self.names)
        out = encoded[:, self._offsets[position] : self._offsets[position + 1]]
        groups = encoder.encode_into(values, label, out)
        if self.is_strict:
            _require_represented(encoder, values, groups, label)
        if self.call_site:
            mismatch = encoder.describe_mismatch(values, groups)
            if not mismatch and position not in self.time_inputs:
                mismatch = encoder.describe_extrapolation(values)
            if mismatch:
                warn_from_task(self.call_site, f"Column {label} of X {mismatch}")
        return groups

    def for_new_rows(self, time_inputs: tuple[int, ...] = ()) -> "Encoding":
        """Return a copy that warns of columns which are unlike those of the training rows."""
        # This runs for every prediction, so the copy shares the cached properties. `replace` would
        # compute them again.
        encoding = copy.copy(self)
        vars(encoding).update(sources=self.sources, _offsets=self._offsets)
        object.__setattr__(encoding, "call_site", CallSite.current())
        object.__setattr__(encoding, "time_inputs", time_inputs)
        return encoding

    def strict(self) -> "Encoding":
        """Return a copy that raises on a value which it loses, but a refitted encoder would not."""
        return replace(self, is_strict=True)

    def out_of_fold(self) -> "Encoding":
        """Return the encoding for training rows, in any order: no target mean holds a row's y."""
        if self.means is None:
            return self
        return replace(self, means=self.means.out_of_fold())

    def definition(self) -> tuple[Array | str | int, ...]:
        """Return a flat list of the values that determine the function, to compare or to hash."""
        return tuple(_flatten((self.columns, self.means)))

    def same_as(self, other: "Encoding") -> bool:
        """Whether both have the same `definition`."""
        values = self.definition()
        other_values = other.definition()
        return len(values) == len(other_values) and all(map(np.array_equal, values, other_values))

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each input's encoded columns start, followed by where the target means start."""
        return [0, *accumulate(len(encoder.suffixes) for encoder in self.columns)]


def _require_represented(
    encoder: ColumnEncoder, values: pa.Array, groups: Array | None, label: str
) -> None:
    """Raise at the first value that the encoder loses, but a refitted one would keep."""
    row = encoder.first_unrepresented_row(values, groups)
    if row is not None:
        text = str(values[row])[:MAX_QUOTED_CHARACTERS]
        raise RowError(
            f"X contains {text!r}, which its fitted encoder has no place for, at column {label}",
            row,
            "Fit one feature map on rows that have each category twice, and use it for all parts.",
        )


def _flatten(value: object) -> Iterator[Array | str | int]:
    """Yield the leaves of nested dataclasses and tuples: arrays as they are, others as their repr.

    The length of each tuple comes before its items, so that different nestings stay different. A
    tuple of only text or floats, which may be long, counts as one leaf.
    """
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value) if field.compare)
    if isinstance(value, tuple) and not all(isinstance(item, str | float) for item in value):
        yield len(value)
        for item in value:
            yield from _flatten(item)
    elif isinstance(value, np.ndarray):
        yield value
    else:
        yield repr(value)
