"""The array types that every layer shares, helpers that work on any of them, and value checks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

# A NumPy array of any dtype.
Array: TypeAlias = NDArray[Any]

# Rows that are in memory, along the first axis. This is one of:
# - a NumPy array, which is 2-d for X, and may be 1-d for targets, weights and folds;
# - a `scipy.sparse.csr_array`;
# - a `RawRows` (see `inputs/raw.py`), for a table that has not been encoded yet;
# - a CuPy array, if the user's rows are on a GPU.
# All have `shape` and `dtype`, and can be indexed by a slice or an array of row numbers. The alias
# is not a union because a type checker cannot narrow one by `scipy.sparse.issparse`: SciPy ships no
# types, so it would reject every use of `nnz` or `indptr`.
Matrix: TypeAlias = Any

# What a user passes as X, y or weights, before `inputs/opening.py` has checked it. This may be:
# - a NumPy, SciPy sparse, CuPy, Dask, Zarr or xarray array, or a nested list;
# - a pandas, Dask, Arrow or Polars table or column, or an AnnData;
# - the path or URL of a store or a table file;
# - for y and weights, the names of columns of X, or None.
# They share no base class, and several come from optional packages. The code tells them apart by
# their attributes, which `object` would not allow.
Data: TypeAlias = Any

# The names of the columns of an input, or None if it has none.
Names: TypeAlias = tuple[str, ...] | None
Shape: TypeAlias = tuple[int, ...]
# The number type in which features are multiplied. The integer types quantise them first.
Precision: TypeAlias = Literal["float32", "float64", "int16", "int8"]

# The size of one float64.
FLOAT64_BYTES = 8
# float64 has 53 significant bits, so from here on one float stands for several integers.
EXACT_INTEGER_LIMIT = 2**53
# Appended to errors about values of X that are not numbers.
ENCODER_REMEDY = (
    "A feature map takes text, dates and missing values if it is given encoder=TableEncoder()."
)

# About how many rows `median_row` looks at: enough to outvote an outlier. A heuristic.
_N_MEDIAN_ROWS = 5
# OpenBLAS works through the rows in panels of this many or more, and is slower on the remainder.
_BLAS_PANEL_ROWS = 320
# The fewest panels in a block, to keep BLAS at full speed. A heuristic.
_MIN_PANELS_PER_BLOCK = 2
# The most panels in a block, which applies when there are few features. A heuristic.
_MAX_PANELS_PER_BLOCK = 25
# The number of feature values that are expected to stay in the last-level cache. A heuristic.
_CACHED_BLOCK_VALUES = 2**20
# The most feature values in a block, which applies when there are very many features. A heuristic.
_MAX_BLOCK_VALUES = 2**25


class RowEncoding(Protocol):
    """A fitted function from raw rows of a table to finite numbers.

    `encoding/table.py` implements it. The protocol lets lower layers call it without importing it.
    """

    @property
    def width(self) -> int:
        """The number of encoded columns."""

    @property
    def column_formats(self) -> tuple[Any, ...]:
        """For each input column, the format in which any text in it is expected to be written."""

    def for_new_rows(self) -> "RowEncoding":
        """Return a copy for prediction, which warns of columns that do not match those fitted."""

    def strict(self) -> "RowEncoding":
        """Return a copy that refuses values which it would lose, but a new encoder would keep."""

    def __call__(self, X: Matrix, row_numbers: Array | None = None) -> Array:
        """Return the n encoded rows as an n×width float64 array.

        `row_numbers` are their positions in the whole input. Only training rows need them.
        """

    def definition(self) -> tuple[Any, ...]:
        """Return the values and arrays that determine the function, for comparing and hashing."""


class RowError(ValueError):
    """A bad value, in a row that is counted from the start of the array that was checked.

    That array is usually a small part of the user's input. The caller that knows which part catches
    this, and raises `error.at(...)` with the row's real number.
    """

    def __init__(self, problem: str, row: int, remedy: str) -> None:
        # Passing all three lets the error be pickled, and so travel from a worker.
        super().__init__(problem, row, remedy)
        self.problem = problem
        self.row = row
        self.remedy = remedy

    def at(self, place: str) -> ValueError:
        """Return the error for users, where `place` is such as "row 431"."""
        return ValueError(f"{self.problem} in {place}. {self.remedy}")

    def __str__(self) -> str:
        return str(self.at(f"row {self.row}"))


class MatrixEntry(NamedTuple):
    """One value of a matrix, and where it is."""

    value: Any
    row: int
    column: int


def dense(rows: Matrix) -> Array:
    """Return sparse rows as a NumPy array, and any others as they are."""
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


def stacked(parts: list[Matrix], axis: int = 0) -> Matrix:
    """Concatenate matrices along an axis. The result is a CSR array if any of them is sparse."""
    if any(map(scipy.sparse.issparse, parts)):
        stack = scipy.sparse.hstack if axis else scipy.sparse.vstack
        return stack([scipy.sparse.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts, axis=axis)


def is_on_gpu(values: object) -> bool:
    """Whether this is a CuPy array. CuPy is not imported to find out."""
    return hasattr(values, "get") and hasattr(type(values), "__cuda_array_interface__")


def on_host(values: Matrix) -> Matrix:
    """Return a CuPy array as a NumPy copy, and anything else as it is."""
    return values.get() if is_on_gpu(values) else values


def spaced_rows(X: Matrix, about: int) -> Matrix:
    """Return evenly spaced rows of X, on the host: from `about` to twice as many, or else all."""
    stride = max(1, X.shape[0] // about)
    return on_host(X[::stride])


def median_row(X: Matrix) -> Array:
    """Return the column-wise median of a few evenly spaced rows: a cheap, robust centre of X."""
    rows = dense(spaced_rows(X, _N_MEDIAN_ROWS))
    return np.median(rows.astype(np.float64), axis=0)


def row_slices(n_rows: int, step: int) -> list[slice]:
    """Return consecutive slices of `step` rows that cover `n_rows`. The last may be shorter."""
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def chunk_slices(lengths: Sequence[int]) -> list[slice]:
    """Return the slice of rows that each of some consecutive chunks of these lengths holds."""
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def finite_numbers(values: Matrix, name: str, labels: Names = None) -> Matrix:
    """Return the values, or raise a `RowError` for the first NaN or infinity among them.

    An array of Python objects is converted to float64 first. For the errors, `name` is that of the
    input, such as "X", and `labels` are the names of its columns.
    """
    encoder_advice = f" {ENCODER_REMEDY}" if name == "X" else ""
    if values.dtype.kind == "O":
        try:
            values = values.astype(np.float64)
        except ValueError as error:
            raise ValueError(f"{name} must hold numbers: {error}.{encoder_advice}") from None
    if values.dtype.kind != "f":
        return values

    stored = values.data if scipy.sparse.issparse(values) else values
    # Any NaN or infinity shows in the minimum or the maximum, which need no temporary array.
    if stored.size == 0 or (np.isfinite(stored.min()) and np.isfinite(stored.max())):
        return values

    entry = first_marked_entry(on_host(values), ~np.isfinite(on_host(stored)))
    remedy = "Drop or impute such rows first."
    if np.isnan(entry.value):
        problem = f"{name} contains NaN"
        remedy += encoder_advice
    else:
        problem = f"{name} contains infinity ({entry.value})"
    if values.ndim == 2:
        problem += f" at column {column_name(entry.column, labels)}"
    raise RowError(problem, entry.row, remedy)


def first_marked_entry(values: Matrix, marked: Array) -> MatrixEntry:
    """Return the first entry, in row-major order, at which the boolean mask `marked` is true.

    For dense values the mask has their shape. For a CSR matrix it has the shape of `values.data`.
    """
    position = int(np.argmax(marked))
    if scipy.sparse.issparse(values):
        row = int(np.searchsorted(values.indptr, position, side="right")) - 1
        return MatrixEntry(values.data[position], row, column=int(values.indices[position]))
    n_columns = values.size // len(values)
    row, column = divmod(position, n_columns)
    return MatrixEntry(values.flat[position], row, column)


def column_name(column: int, labels: Names) -> str:
    """Return how a message refers to a column: by its quoted name, or else by its number."""
    return str(column) if labels is None else repr(labels[column])


def default_block_size(n_components: int) -> int:
    """Return how many rows to compute `n_components` features for at a time.

    A block should be small enough that its features stay in the last-level cache, but large enough
    to keep BLAS at full speed.
    """
    panels_in_cache = _CACHED_BLOCK_VALUES // (_BLAS_PANEL_ROWS * n_components)
    n_panels = min(max(panels_in_cache, _MIN_PANELS_PER_BLOCK), _MAX_PANELS_PER_BLOCK)
    max_rows = _MAX_BLOCK_VALUES // n_components
    return max(1, min(_BLAS_PANEL_ROWS * n_panels, max_rows))
