"""The interface of the fitted encoder of one table column, and the encoder of a dropped column.

The others are in `numeric_column.py`, `date_column.py`, `categorical_column.py` and `words.py`.

`column_choice.py` chooses and fits one for each column, and `Encoding` applies them. They are
frozen, and are saved with a model. An encoder can also assign rows to groups: sets of rows, such
as those of one category, that share a target mean (see `means.py`).

This is part of `TableEncoder`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa

from dask_rff.encoding.column_values import read_categories
from dask_rff.inputs.grammar.categories import normalize
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.utils.arrays import Array
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# New rows cause a warning if rows like the training rows would look that way with at most this
# probability. A heuristic.
MISMATCH_P_VALUE = 1e-3


class ColumnEncoder(ABC):
    """A fitted function from one Arrow column of n rows to an n × len(suffixes) matrix.

    Subclasses are frozen dataclasses. A field with `compare=False` is ignored in deciding whether
    two encodings are the same.
    """

    # The column's kind in `TableEncoder.report_`.
    kind: ClassVar[str]
    # The format in which text in this column is parsed.
    column_format = ColumnFormat("text")

    __getstate__ = state_without_caches

    @property
    @abstractmethod
    def suffixes(self) -> list[str]:
        """For each encoded column, what is appended to the input's name, such as ":missing"."""

    @property
    def n_groups(self) -> int:
        """The number of groups that can have a target mean."""
        return 0

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Numbers that tell this column from most others, whatever its name, position or units."""
        return ()

    @abstractmethod
    def encode_into(self, column: pa.Array, label: str, out: Array) -> Array | None:
        """Write the encoded columns into `out`, which holds zeros. `label` is for error messages.

        Return each row's group, or None if the encoder has none. The index after the last group
        stands for a value that belongs to none.
        """

    def encode_value(self, value: object, out: Array) -> int | None:
        """Do `encode_into` for one Python value, without Arrow. `out` is a vector of zeros.

        Return its group, or 0 if the encoder has none. Return None, and write nothing, for a value
        that needs parsing or may deserve a warning. It then goes through `encode_into`.
        """
        return None

    def describe_mismatch(self, column: pa.Array, groups: Array | None) -> str | None:
        """Return a warning if these new rows are unlike the training rows as a whole, or None.

        `groups` is the result of `encode_into`. The text continues "Column 'name' of X ...".
        """
        return None

    def describe_extrapolation(self, column: pa.Array) -> str | None:
        """As `describe_mismatch`, for rows that lie almost wholly outside the training range."""
        return None

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        """Return the first row whose value this encoder loses but a refitted one would keep.

        `groups` is the result of `encode_into`. Return None if there is no such row.
        """
        return None

    @abstractmethod
    def describe(self) -> str:
        """Return the column's `detail` in `TableEncoder.report_`."""


def first_true(mask: Array) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def describe_all_missing(column: pa.Array, read: Callable[[pa.Array], Array]) -> str | None:
    """Return a warning if `read` gives NaN for every row, for a column that had none in the fit."""
    # The first row alone nearly always shows that there is a value.
    if len(column) == 0 or not np.isnan(read(column[:1])).all():
        return None
    if not np.isnan(read(column)).all():
        return None
    return (
        "has only missing values in a whole chunk of rows, and had none in the fit. They are "
        "predicted as if they had a typical value."
    )


@saved_as("dropped_column", "reason value")
@dataclass(frozen=True, eq=False)
class DroppedColumn(ColumnEncoder):
    """A column that gives no features."""

    # "no values", "constant", "nearly all distinct" or "row identifiers".
    reason: str
    # The value of a constant column, as normalised text.
    value: str | None = field(default=None, compare=False)
    kind = "dropped"

    @property
    def suffixes(self) -> list[str]:
        return []

    def encode_into(self, column: pa.Array, label: str, out: Array) -> None:
        return None

    def encode_value(self, value: object, out: Array) -> int:
        return 0

    def first_unrepresented_row(self, column: pa.Array, groups: Array | None) -> int | None:
        """Return the first row that shows an empty or constant column to vary after all."""
        if self.reason != "no values" and self.value is None:
            return None
        texts, text_of_row = read_categories(column)
        categories = np.array(normalize(texts).to_pylist())
        is_new = ~np.isin(categories, [self.value or "", ""])
        return first_true(is_new[text_of_row])

    def describe(self) -> str:
        return self.reason
