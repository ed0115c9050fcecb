"""Fitted functions of rows, small enough to send to workers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from dask_rff.accumulate.residuals import Residuals
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Array, Matrix, dense, row_slices
from dask_rff.engine.rows import Rows


@dataclass(frozen=True, eq=False)
class Linear:
    """z(x) coef' + intercept, for `coef` of P×D, and what follows from those P outputs."""

    # Takes X and `coef` to Z coef'.
    project: Callable[[Matrix, Array], Array]
    coef: Array
    intercept: Array | float

    def outputs(self, X: Matrix) -> Array:
        return self.project(X, self.coef) + self.intercept

    def reordered(self, order: Array) -> "Linear":
        intercept = np.broadcast_to(self.intercept, len(self.coef))
        return Linear(self.project, self.coef[order], intercept[order])

    def single_output(self, X: Matrix) -> Array:
        return self.outputs(X)[:, 0]

    def margin(self, X: Matrix) -> Array:
        return np.diff(self.outputs(X))[:, 0]

    def choices(self, X: Matrix) -> Array:
        return np.concatenate([self.outputs(X[rows]).argmax(axis=1) for rows in self._steps(X)])

    def labels(self, classes: Array, X: Matrix) -> Array:
        return classes[self.choices(X)]

    def shares(self, X: Matrix) -> Array:
        """The positive outputs as shares of their sum; equal shares where there are none."""
        positive = np.maximum(self.outputs(X), 0)
        positive[~positive.any(axis=1)] = 1
        return positive / positive.sum(axis=1, keepdims=True)

    def residuals(self, encoding: Encoding, rows: Rows) -> Residuals:
        Y, weights = encoding.responses(rows.y)[0], rows.weights_or_ones()
        steps = self._steps(rows.X)
        return reduce(
            add, (Residuals.of(dense(Y[s]), self.outputs(rows.X[s]), weights[s]) for s in steps)
        )

    def _steps(self, X: Matrix) -> list[slice]:
        """Few enough rows that their outputs stay small, however many classes there are."""
        return row_slices(X.shape[0], max(1, 2**20 // len(self.coef))) or [slice(0, 0)]
