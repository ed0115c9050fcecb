"""The rare values of each column, which a sample would miss, from a glance at every row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.raw import RawRows, decoded
from dask_rff.utils.arrays import Matrix

# A column with more distinct values than this is no flag, and has no room for its rare levels.
_MOST_VALUES = 32


@dataclass(frozen=True, eq=False)
class Census:
    """Each column's distinct values, gaps included. A column of many has none here.

    A value is listed twice if several rows have it, and once if only one row does.
    """

    values: tuple[pa.Array | None, ...]

    @classmethod
    def of(cls, X: Matrix) -> "Census":
        # The first rows show most columns to have many values.
        columns = RawRows.of(X).columns
        return cls(tuple(None if _few(c[:1024]) is None else _few(c) for c in columns))

    def __add__(self, other: "Census") -> "Census":
        pairs = zip(self.values, other.values, strict=True)
        return Census(
            tuple(None if a is None or b is None else _few(_both(a, b)) for a, b in pairs)
        )

    def completed(self, position: int, sampled: pa.Array) -> pa.Array:
        """Return a column of the sample, followed by the values that it holds too seldom."""
        listed = self.values[position]
        if listed is None or pa.types.is_null(sampled.type):
            return sampled if listed is None else _both(sampled, listed)
        both = decoded(_both(sampled, listed))
        distinct, n_listed = pc.value_counts(both[len(sampled) :]).flatten()
        positions = pc.index_in(both[: len(sampled)], distinct).drop_null().to_numpy()
        n_sampled = np.bincount(positions, minlength=len(distinct))
        n_lacking = np.maximum(n_listed.to_numpy() - n_sampled, 0)
        lacking = distinct.take(np.repeat(np.arange(len(distinct)), n_lacking))
        return _both(sampled, lacking) if len(lacking) else sampled


def _few(column: pa.Array | None) -> pa.Array | None:
    if column is None or pa.types.is_nested(column.type) or column.type == pa.float16():
        return None
    distinct, counts = pc.value_counts(column).flatten()
    if len(distinct) > _MOST_VALUES:
        return None
    repeats = np.minimum(counts.to_numpy(), 2)
    return decoded(distinct).take(np.repeat(np.arange(len(distinct)), repeats))


def _both(first: pa.Array, second: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(first.type):
        return _both(decoded(first), second).dictionary_encode()
    return RawRows.joined([RawRows((own,), len(own)) for own in (first, second)]).columns[0]
