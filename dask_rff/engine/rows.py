"""What happens inside a task, around the function that it applies to its rows.

Each task gets a *span* of consecutive rows. `RowFunction`, which `dataset.py` puts in the graph,
encodes and validates them, limits BLAS to one thread, and calls the function. If a value is bad, it
reports the row's number in the whole input instead of its position in the span.

P is the number of outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.engine.spans import Span
from dask_rff.engine.threads import one_blas_thread
from dask_rff.utils.arrays import (
    Array,
    Matrix,
    Names,
    RowEncoding,
    RowError,
    finite_numbers,
    on_host,
    row_slices,
)

T = TypeVar("T")

# About how many encoded values a task holds at once when it maps rows: 32 MiB of float64.
# A heuristic.
_MAX_ENCODED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Rows:
    """The n validated rows of one span or sample. An input that the job lacks is None."""

    # n×p finite numbers, after any encoding.
    X: Matrix
    # The n or n×P targets as the user gave them, unchecked.
    y: Matrix = None
    # n finite, non-negative float64 weights.
    weights: Array | None = None
    # The n fold or group labels that the user gave.
    folds: Matrix = None
    # The number of the first row in the whole input, if the lengths of the chunks are known.
    start: int | None = None
    # X before any encoding, if these are the rows of a span.
    raw_X: Matrix = None

    def weights_or_ones(self) -> Array:
        return np.ones(self.X.shape[0]) if self.weights is None else self.weights


class UnknownRowNumbers(ValueError):
    """A problem in chunks of unknown length. The caller should count the rows and try again.

    Either the inputs' chunks do not line up, which counting fixes, or a value is bad, and counting
    gives its row number.
    """


class UncountedMissingTargets(ValueError):
    """A pass met a missing target before any sampling read had counted the rows that lack one."""


@dataclass(frozen=True)
class RowFunction(Generic[T]):
    """A function of `Rows`, wrapped so that a task can call it on the raw values of a span.

    It is one key of the graph, which all tasks refer to. So each worker receives it only once,
    together with everything that it holds, such as a feature map.
    """

    function: Callable[[Rows], T]
    # The name of each input, in the order in which a task receives their values.
    input_names: tuple[str, ...]
    # The names of the columns of X, for error messages.
    column_names: Names = None
    # Whether an X that is on a GPU stays there. The other inputs always move to the host.
    on_gpu: bool = False
    encoding: RowEncoding | None = None
    # Whether a missing target raises `UncountedMissingTargets`. It does if such rows are to be left
    # out, but no read has found any yet.
    expects_complete_y: bool = False
    # Whether some rows are known to lack a target. They get a weight of zero.
    has_missing_y: bool = False

    def __call__(self, span: Span, values: list[Matrix]) -> T:
        """Return the function of the span, given each input's values in it."""
        if len({input_values.shape[0] for input_values in values}) > 1:
            raise UnknownRowNumbers(f"The inputs differ in length in chunk {span}.")
        inputs = {
            name: input_values if self.on_gpu and name == "X" else on_host(input_values)
            for name, input_values in zip(self.input_names, values, strict=True)
        }
        if self.has_missing_y:
            inputs = _zero_weight_missing_targets(inputs)
        elif self.expects_complete_y and "y" in inputs and missing_targets(inputs["y"]).any():
            raise UncountedMissingTargets("y has missing values. Drop those rows first.")

        first_row = span.start if isinstance(span, slice) else None
        try:
            rows = self._validated_rows(inputs, first_row)
            with one_blas_thread:
                return self.function(rows)
        except RowError as error:
            if first_row is not None:
                raise error.at(f"row {first_row + error.row}") from None
            error_in_chunk = error.at(f"row {error.row} of chunk {span}")
            raise UnknownRowNumbers(str(error_in_chunk)) from None

    def _validated_rows(self, inputs: dict[str, Matrix], first_row: int | None) -> Rows:
        """Return the inputs as `Rows`, or raise a `RowError` for a bad value in X or weights."""
        X = self._prepare_X(inputs["X"], first_row) if "X" in inputs else None
        weights = checked_weights(inputs["sample_weight"]) if "sample_weight" in inputs else None
        return Rows(X, inputs.get("y"), weights, inputs.get("folds"), first_row, inputs.get("X"))

    def _prepare_X(self, X: Matrix, first_row: int | None) -> Matrix:
        """Return X as finite numbers: encoded if it is a raw table, and otherwise just checked."""
        if self.encoding is None:
            return finite_numbers(X, "X", self.column_names)
        return self.encoding(on_host(X), _row_numbers(first_row, slice(0, X.shape[0])))


@dataclass(frozen=True)
class RowMapper(RowFunction[Array]):
    """A `RowFunction` that leaves a raw X unencoded, for `encode_and_apply` to take in pieces."""

    def _prepare_X(self, X: Matrix, first_row: int | None) -> Matrix:
        return X if self.encoding else super()._prepare_X(X, first_row)


def encode_and_apply(
    function: Callable[[Matrix], Array], encoding: RowEncoding | None, rows: Rows
) -> Array:
    """Apply a function that has one result for each row of X.

    A raw X can grow many times larger when it is encoded, so it is processed in pieces.
    """
    if encoding is None:
        return function(rows.X)

    X = on_host(rows.X)
    rows_per_piece = 1 + _MAX_ENCODED_VALUES // encoding.width
    # An empty span still needs one call, which gives the result its shape and dtype.
    pieces = row_slices(X.shape[0], rows_per_piece) or [slice(0, 0)]
    results = []
    for piece in pieces:
        try:
            results.append(function(encoding(X[piece], _row_numbers(rows.start, piece))))
        except RowError as error:
            raise RowError(error.problem, piece.start + error.row, error.remedy) from None
    return np.concatenate(results) if len(results) > 1 else results[0]


def call_shared(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that is a key of the graph. Dask resolves keys only among the arguments."""
    return function(*arguments)


def checked_weights(values: Array) -> Array:
    """Return sample weights as float64, or raise a `RowError` if one is negative or not finite."""
    weights = finite_numbers(values, "sample_weight").astype(np.float64, copy=False)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        problem = f"sample_weight contains the negative value {weights[row]}"
        raise RowError(problem, row, "Weights must be at least 0.")
    return weights


def missing_targets(y: Matrix) -> Array:
    """Return a boolean mask of the rows in which every target is missing or an empty string."""
    n_rows = y.shape[0]
    if scipy.sparse.issparse(y) or n_rows == 0:
        return np.zeros(n_rows, bool)
    is_missing = pd.isna(y)
    if y.dtype == object:
        # Missing values are replaced first, because comparing pd.NA gives neither True nor False.
        is_missing = np.where(is_missing, "", y) == ""
    return is_missing.reshape(n_rows, -1).all(axis=1)


def _zero_weight_missing_targets(inputs: dict[str, Matrix]) -> dict[str, Matrix]:
    """Return the inputs with a weight of zero for each row that has no target.

    Those rows are not removed, since errors name rows by position. Their other values may be
    missing too, so they are overwritten with the first row that has a target. Only their folds are
    kept. If no row has a target, the result has no rows.
    """
    is_missing = missing_targets(inputs["y"])
    if not is_missing.any():
        return inputs
    if is_missing.all():
        return {name: values[:0] for name, values in inputs.items()}

    first_with_target = is_missing.argmin()
    source_rows = np.where(is_missing, first_with_target, np.arange(len(is_missing)))
    filled = {name: values[source_rows] for name, values in inputs.items() if name != "folds"}
    filled["sample_weight"] = np.where(is_missing, 0, inputs.get("sample_weight", 1.0))
    return inputs | filled


def _row_numbers(first_row: int | None, piece: slice) -> Array | None:
    """Return the numbers in the whole input of a piece of a span, if the span's start is known."""
    return None if first_row is None else first_row + np.arange(piece.start, piece.stop)
