"""What a task does around its function: check the rows, place errors, hold BLAS to one thread."""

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
    Encode,
    Matrix,
    Names,
    RowError,
    finite_numbers,
    on_host,
    row_slices,
)

T = TypeVar("T")

# The most encoded numbers that a task holds at once when it maps rows.
_PIECE_SIZE = 2**22


@dataclass(frozen=True, eq=False)
class Rows:
    """One span. X is encoded and finite, and the weights are finite, non-negative and float64."""

    X: Matrix
    y: Matrix = None
    weights: Array | None = None
    folds: Matrix = None
    # The number of the first row, if the lengths of the chunks are known.
    start: int | None = None

    def weights_or_ones(self) -> Array:
        return np.ones(self.X.shape[0]) if self.weights is None else self.weights


class UnknownRowNumbers(ValueError):
    """A fault in chunks of unknown length, which counting them would mend or locate."""


class UncountedMissingTargets(ValueError):
    """A pass met a row without a y before any read had counted such rows."""


@dataclass(frozen=True)
class RowFunction(Generic[T]):
    """The function and all it holds are one key of the graph, so a worker receives them once."""

    function: Callable[[Rows], T]
    names: tuple[str, ...]
    labels: Names = None
    on_gpu: bool = False
    encoding: Encode | None = None
    # Whether rows without a y are to be left out, and whether the sampling read found any.
    may_lack_y: bool = False
    lacks_y: bool = False

    def __call__(self, span: Span, values: list[Matrix]) -> T:
        if len({part.shape[0] for part in values}) > 1:
            raise UnknownRowNumbers(f"The inputs differ in length in chunk {span}.")
        named = {
            name: part if self.on_gpu and name == "X" else on_host(part)
            for name, part in zip(self.names, values, strict=True)
        }
        if self.lacks_y:
            named = _with_targets(named)
        elif self.may_lack_y and "y" in named and missing_targets(named["y"]).any():
            raise UncountedMissingTargets("y has missing values. Drop those rows first.")
        try:
            start = span.start if isinstance(span, slice) else None
            X = self._numbers(named["X"], start) if "X" in named else None
            weights = checked_weights(named["sample_weight"]) if "sample_weight" in named else None
            with one_blas_thread:
                return self.function(Rows(X, named.get("y"), weights, named.get("folds"), start))
        except RowError as error:
            if isinstance(span, slice):
                raise error.at(f"row {span.start + error.row}") from None
            raise UnknownRowNumbers(str(error.at(f"row {error.row} of chunk {span}"))) from None

    def _numbers(self, X: Matrix, start: int | None) -> Matrix:
        if self.encoding is None:
            return finite_numbers(X, "X", self.labels)
        return self.encoding(on_host(X), _row_numbers(start, slice(0, X.shape[0])))


@dataclass(frozen=True)
class RowMapper(RowFunction[Array]):
    """For a function with a result for each row of X, which can take a long span in pieces."""

    def _numbers(self, X: Matrix, start: int | None) -> Matrix:
        return X if self.encoding else super()._numbers(X, start)


def missing_targets(y: Matrix) -> Array:
    """Return which rows have no value at all in y."""
    if scipy.sparse.issparse(y):
        return np.zeros(y.shape[0], bool)
    is_gap = pd.isna(y)
    if y.dtype == object:
        is_gap = np.where(is_gap, "", y) == ""
    return is_gap.reshape(y.shape[0], -1).all(axis=1) if y.shape[0] else np.zeros(0, bool)


def _with_targets(inputs: dict[str, Matrix]) -> dict[str, Matrix]:
    """Give the rows without a y no weight. They keep their places, by which errors name rows.

    Their other values may be missing too, so they become copies of a row that has a y.
    """
    is_missing = missing_targets(inputs["y"])
    if not is_missing.any():
        return inputs
    if is_missing.all():
        return {name: values[:0] for name, values in inputs.items()}
    sources = np.where(is_missing, is_missing.argmin(), np.arange(len(is_missing)))
    filled = {name: values[sources] for name, values in inputs.items() if name != "folds"}
    filled["sample_weight"] = np.where(is_missing, 0, inputs.get("sample_weight", 1.0))
    return inputs | filled


def of_each_row(function: Callable[[Matrix], Array], encoding: Encode | None, rows: Rows) -> Array:
    """Apply the function to X. Raw rows are encoded in pieces, since they may grow many times."""
    if encoding is None:
        return function(rows.X)
    X, results = on_host(rows.X), []
    for piece in row_slices(X.shape[0], 1 + _PIECE_SIZE // encoding.width) or [slice(0, 0)]:
        try:
            results.append(function(encoding(X[piece], _row_numbers(rows.start, piece))))
        except RowError as error:
            raise RowError(error.problem, piece.start + error.row, error.remedy) from None
    return np.concatenate(results) if len(results) > 1 else results[0]


def _row_numbers(start: int | None, piece: slice) -> Array | None:
    return None if start is None else start + np.arange(piece.start, piece.stop)


def call_shared(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def checked_weights(values: Array) -> Array:
    weights = finite_numbers(values, "sample_weight").astype(np.float64, copy=False)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        problem = f"sample_weight contains the negative value {weights[row]}"
        raise RowError(problem, row, "Weights must be at least 0.")
    return weights
