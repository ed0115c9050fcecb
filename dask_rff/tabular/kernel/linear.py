"""The linear member of a self-tuning model: a ridge GLM on the leading principal components.

A kernel's distances are ruled by the directions of most variance. Spectra, for one, have their
signal in a direction of very little, where only a linear model finds it.

`ensemble.py` blends it with the others. There are n rows, k components and P outputs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.linalg

from dask_rff.fit.losses import Loss
from dask_rff.numerics.trials import leave_one_out_errors
from dask_rff.tabular.rows import EncodedRows, every_nth
from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.saved import saved_as

# The components come from this many rows for each, or from all.
_ROWS_PER_COMPONENT = 2
# A component with a smaller share of the first one's variance is rounding error.
_MIN_RELATIVE_VARIANCE = 1e-12
_ROWS_PER_BATCH = 4096
# The first penalty is chosen on this many rows.
_MAX_TRIAL_ROWS = 600


@saved_as("linear_term", "columns coef")
@dataclass(frozen=True, eq=False)
class LinearTerm:
    """X[:, columns] @ coef', for encoded rows X."""

    columns: Array
    # P × columns.
    coef: Array

    def __call__(self, X: Array) -> Array:
        return X[:, self.columns] @ self.coef.T

    def times(self, factors: Array | float) -> Self:
        """Return the term with each output's scores multiplied by its factor."""
        return replace(self, coef=np.reshape(factors, (-1, 1)) * self.coef)


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """Features with a total variance of 1, as a kernel's have. No target affects them."""

    columns: Array
    centre: Array
    # Columns × k.
    rotation: Array

    @classmethod
    def learn(cls, rows: EncodedRows, columns: Array, max_components: int) -> Self:
        n_rows = _ROWS_PER_COMPONENT * max_components
        X = rows.X[every_nth(len(rows), n_rows + 1)][:, columns]
        centre = X.mean(axis=0)
        variances, directions = _principal_axes(X - centre)
        n_distinct = np.sum(variances > _MIN_RELATIVE_VARIANCE * variances[0])
        n_components = int(np.clip(n_distinct, 1, max_components))
        unit = np.sqrt(variances.sum()) or 1.0
        return cls(columns, centre, directions[:, :n_components] / unit)

    @property
    def n_features(self) -> int:
        return self.rotation.shape[1]

    def design_matrix(self, X: Array) -> Array:
        """Return the components of encoded rows, and a column of ones: n×(k + 1), in float32."""
        Z = np.ones((len(X), self.n_features + 1), np.float32)
        for rows in row_slices(len(X), _ROWS_PER_BATCH):
            Z[rows, :-1] = (X[rows, self.columns] - self.centre) @ self.rotation
        return Z

    def first_penalty(self, Z: Array, Y: Array, weights: Array, loss: Loss) -> float:
        """Return where the search for the penalty starts: the best for one Newton step.

        From a large penalty it would never find a signal that only the smallest components have.
        """
        rows = every_nth(len(Z), _MAX_TRIAL_ROWS)
        constant = np.broadcast_to(loss.best_constant(Y, weights), Y[rows].shape)
        gradients, hessians = loss.newton_derivatives(Y[rows], constant)
        _, penalty = leave_one_out_errors(Z[rows, :-1].astype(float), gradients, weights[rows])
        return penalty * float(hessians.mean())

    def scores(self, X: Array, coef: Array) -> Array:
        """Return `design_matrix(X) @ coef.T`."""
        term, intercepts = self.as_term(coef)
        return term(X) + intercepts

    def as_term(self, coef: Array) -> tuple[LinearTerm, Array]:
        """Return the term and the intercepts (P) that these coefficients (P×(k + 1)) amount to."""
        column_coef = coef[:, :-1] @ self.rotation.T
        return LinearTerm(self.columns, column_coef), coef[:, -1] - column_coef @ self.centre


def _principal_axes(X: Array) -> tuple[Array, Array]:
    """Return the descending variances of centred rows, and their directions as columns."""
    is_wide = X.shape[1] > len(X)
    squares, vectors = scipy.linalg.eigh(X @ X.T if is_wide else X.T @ X, driver="evd")
    squares = np.maximum(squares[::-1], 0)
    vectors = vectors[:, ::-1]
    if is_wide:
        vectors = X.T @ vectors / np.sqrt(np.where(squares > 0, squares, 1))
    return squares / len(X), vectors
