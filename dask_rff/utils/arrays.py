"""The array types that every layer shares, and the checks on their values."""

from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Rows in memory: a NumPy array or a SciPy CSR array; for a task on a GPU, perhaps a CuPy array.
Matrix: TypeAlias = Any
# What users pass as X, y or weights.
Data: TypeAlias = Any
# The names of the columns of X, if it has any.
Names: TypeAlias = tuple[str, ...] | None
Shape: TypeAlias = tuple[int, ...]
Precision: TypeAlias = Literal["float32", "float64", "int16", "int8"]

ENCODER_REMEDY = "A feature map takes text, dates and gaps if it is given encoder=TableEncoder()."


class Encode(Protocol):
    """A fitted function from rows of a table, as they came, to finite numbers."""

    @property
    def width(self) -> int:
        """The number of encoded columns."""

    @property
    def spellings(self) -> tuple[Any, ...]:
        """For each input column, the `Spelling` in which any text in it is expected."""

    def for_new_rows(self) -> "Encode":
        """Return the same function, which warns the caller of columns that it cannot match."""

    def strict(self) -> "Encode":
        """Return the same function, which refuses values that a new encoder would have kept."""

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        """Return n×width float64. Only rows that are being fitted need their numbers in X."""

    def definition(self) -> tuple[Any, ...]:
        """The values and arrays that fix the function."""


class RowError(ValueError):
    """A bad value, at a row counted from the start of the array that was checked."""

    def __init__(self, problem: str, row: int, remedy: str) -> None:
        super().__init__(problem, row, remedy)
        self.problem, self.row, self.remedy = problem, row, remedy

    def at(self, place: str) -> ValueError:
        """The error for users, with the row's place in the whole input."""
        return ValueError(f"{self.problem} in {place}. {self.remedy}")

    def __str__(self) -> str:
        return str(self.at(f"row {self.row}"))


def dense(rows: Matrix) -> Array:
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


def stacked(parts: list[Matrix], axis: int = 0) -> Matrix:
    """Concatenate dense or sparse matrices."""
    if any(map(scipy.sparse.issparse, parts)):
        stack = scipy.sparse.hstack if axis else scipy.sparse.vstack
        return stack([scipy.sparse.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts, axis=axis)


def is_on_gpu(values: Any) -> bool:
    """Whether this is a CuPy array."""
    return hasattr(values, "get") and hasattr(type(values), "__cuda_array_interface__")


def on_host(values: Matrix) -> Matrix:
    return values.get() if is_on_gpu(values) else values


def spaced_rows(X: Matrix, about: int) -> Matrix:
    return on_host(X[:: max(1, X.shape[0] // about)])


def typical_row(X: Matrix) -> Array:
    """A centre for some rows, which an outlier among them does not move."""
    return np.median(dense(spaced_rows(X, 5)).astype(np.float64), axis=0)


def row_slices(n_rows: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def finite_numbers(values: Matrix, name: str, labels: Names = None) -> Matrix:
    """`values` with a numeric type, or a RowError for the first NaN or infinity."""
    advice = f" {ENCODER_REMEDY}" if name == "X" else ""
    if values.dtype.kind == "O":
        try:
            values = values.astype(np.float64)
        except ValueError as error:
            raise ValueError(f"{name} must hold numbers: {error}.{advice}") from None
    if values.dtype.kind != "f":
        return values
    stored = values.data if scipy.sparse.issparse(values) else values
    # NaN and infinity survive into the extremes, which need no temporary array.
    if stored.size == 0 or (np.isfinite(stored.min()) and np.isfinite(stored.max())):
        return values
    value, row, column = locate(on_host(values), ~np.isfinite(on_host(stored)))
    found = "NaN" if np.isnan(value) else f"infinity ({value})"
    where = f" at column {column_name(column, labels)}" if values.ndim == 2 else ""
    remedy = f"Drop or impute such rows first.{advice if np.isnan(value) else ''}"
    raise RowError(f"{name} contains {found}{where}", row, remedy)


def locate(values: Matrix, marked: Array) -> tuple[Any, int, int]:
    """The value, row and column of the first marked entry, among those that are stored."""
    first = int(np.argmax(marked))
    if scipy.sparse.issparse(values):
        row = int(np.searchsorted(values.indptr, first, side="right")) - 1
        return values.data[first], row, int(values.indices[first])
    return values.flat[first], *divmod(first, values.size // len(values))


def column_name(column: int, labels: Names) -> str:
    return str(column) if labels is None else repr(labels[column])


def default_block_size(n_components: int) -> int:
    """Rows whose features stay in the last-level cache, yet enough to keep BLAS at full speed."""
    # OpenBLAS walks the rows in panels of 320 or more, and is slower on the remainder.
    panels = min(max(2**20 // (320 * n_components), 2), 25)
    return max(1, min(320 * panels, 2**25 // n_components))
