"""What a task does around its function: check the rows, place errors, hold BLAS to one thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dask_rff.engine.spans import Span
from dask_rff.engine.threads import one_blas_thread
from dask_rff.utils.arrays import Array, Matrix, Names, RowError, finite_numbers, on_host

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Rows:
    """One span. X is finite, and the weights are finite, non-negative and float64."""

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


@dataclass(frozen=True)
class RowFunction(Generic[T]):
    """The function and all it holds are one key of the graph, so a worker receives them once."""

    function: Callable[[Rows], T]
    names: tuple[str, ...]
    labels: Names = None
    on_gpu: bool = False

    def __call__(self, span: Span, values: list[Matrix]) -> T:
        if len({part.shape[0] for part in values}) > 1:
            raise UnknownRowNumbers(f"The inputs differ in length in chunk {span}.")
        named = {
            name: part if self.on_gpu and name == "X" else on_host(part)
            for name, part in zip(self.names, values, strict=True)
        }
        try:
            X = finite_numbers(named["X"], "X", self.labels) if "X" in named else None
            weights = _checked_weights(named["sample_weight"]) if "sample_weight" in named else None
            start = span.start if isinstance(span, slice) else None
            rows = Rows(X, named.get("y"), weights, named.get("folds"), start)
            with one_blas_thread:
                return self.function(rows)
        except RowError as error:
            if isinstance(span, slice):
                raise error.at(f"row {span.start + error.row}") from None
            raise UnknownRowNumbers(str(error.at(f"row {error.row} of chunk {span}"))) from None


def call_shared(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def _checked_weights(values: Array) -> Array:
    weights = finite_numbers(values, "sample_weight").astype(np.float64, copy=False)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        problem = f"sample_weight contains the negative value {weights[row]}"
        raise RowError(problem, row, "Weights must be at least 0.")
    return weights
