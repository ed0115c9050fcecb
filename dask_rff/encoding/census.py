"""A census of the distinct values of low-cardinality columns, taken over all rows.

The encoder is fitted on a random sample, which can miss a rare flag or a rare category. So the
read that draws the sample also takes a `Census` of each chunk, and adds them up. The values that
the sample missed are then appended to it before each column's encoder is fitted.

`fitting.py` calls this, for `TableEncoder`.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.raw import RawRows, decode_dictionary
from dask_rff.utils.arrays import Matrix

# Columns with more distinct values than this get no census. It is a heuristic, just above the
# default `max_categories` of 30, beyond which a rare category gets no indicator anyway.
_MAX_DISTINCT_VALUES = 32
# Most other columns exceed that limit in their first rows, which saves counting the rest.
_N_PROBE_ROWS = 1024
# The encoder asks only whether a value occurs once or several times.
_MAX_COUNT = 2


@dataclass(frozen=True, eq=False)
class Census:
    """The distinct values of each column, including the missing value.

    A value is listed once if one row has it, and twice if several do. A column has None if it has
    too many distinct values, or a type that Arrow cannot count.
    """

    values: tuple[pa.Array | None, ...]

    @classmethod
    def of(cls, X: Matrix) -> "Census":
        """Take the census of one chunk of rows."""
        values = []
        for column in RawRows.of(X).columns:
            may_have_few_values = _list_values(column[:_N_PROBE_ROWS]) is not None
            values.append(_list_values(column) if may_have_few_values else None)
        return cls(tuple(values))

    def __add__(self, other: "Census") -> "Census":
        """Return the census of both sets of rows together."""
        merged: list[pa.Array | None] = []
        for left, right in zip(self.values, other.values, strict=True):
            if left is None or right is None:
                merged.append(None)
            else:
                merged.append(_list_values(_concatenate(left, right)))
        return Census(tuple(merged))

    def extend_sample(self, position: int, sampled: pa.Array) -> pa.Array:
        """Append values to a sampled column until it has each as often as the census lists it."""
        listed = self.values[position]
        if listed is None:
            return sampled
        if pa.types.is_null(sampled.type):
            return _concatenate(sampled, listed)

        # Concatenating brings both to a common type, in which they can be compared.
        combined = decode_dictionary(_concatenate(sampled, listed))
        distinct, n_listed = pc.value_counts(combined[len(sampled) :]).flatten()
        sampled_indices = pc.index_in(combined[: len(sampled)], distinct).drop_null().to_numpy()
        n_sampled = np.bincount(sampled_indices, minlength=len(distinct))
        n_to_add = np.maximum(n_listed.to_numpy() - n_sampled, 0)
        additions = distinct.take(np.repeat(np.arange(len(distinct)), n_to_add))
        return _concatenate(sampled, additions) if len(additions) else sampled


def _list_values(column: pa.Array) -> pa.Array | None:
    """Return one column's entry in a `Census`."""
    if pa.types.is_nested(column.type) or column.type == pa.float16():
        return None
    distinct, counts = pc.value_counts(column).flatten()
    if len(distinct) > _MAX_DISTINCT_VALUES:
        return None
    capped_counts = np.minimum(counts.to_numpy(), _MAX_COUNT)
    return decode_dictionary(distinct).take(np.repeat(np.arange(len(distinct)), capped_counts))


def _concatenate(first: pa.Array, second: pa.Array) -> pa.Array:
    """Join two columns whose types may differ. The result is categorical if the first one is."""
    if pa.types.is_dictionary(first.type):
        return _concatenate(decode_dictionary(first), second).dictionary_encode()
    tables = [RawRows((column,), len(column)) for column in (first, second)]
    return RawRows.concatenate(tables).columns[0]
