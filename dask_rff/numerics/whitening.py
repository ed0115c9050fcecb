"""Whitening of a ridge system: a matrix E with E'(S + penalty·I)E = I.

S = Z'Z (D×D) is the cross-product matrix of the features, and G0 = Y'Z (P×D). In the features Z E,
the penalised cross-product matrix is the identity, so ridge and reduced-rank problems are solved
entry by entry. `Equations.whiten` chooses among the three factorisations here, and the solvers of
ridge and NMF use the result through `Whitening`. Coefficients are rows throughout.

There are D features and P outputs.
"""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dtbtrs

from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property


class Whitening(ABC):
    """A factorisation that applies E. The ridge coefficients are `restore(target)`."""

    penalty: float
    # G0 E: the ridge coefficients of the whitened features.
    target: Array
    # Whether eigenvectors of S that are lost in rounding error are left out, so that E has fewer
    # than D columns. That gives the minimum-norm solution.
    truncated: bool = False

    @abstractmethod
    def restore(self, rows: Array) -> Array:
        """Return rows E', which turns coefficients of the whitened features into those of Z."""

    @abstractmethod
    def matrix(self) -> Array:
        """Return E, newly allocated."""

    @property
    @abstractmethod
    def inverse_eigenvalues(self) -> Array:
        """The eigenvalues of E'E, which are 1 / (s + penalty) for the eigenvalues s of S.

        With `rotate`, they give the solution for another penalty without a new factorisation.
        """

    @abstractmethod
    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        """Return rows V, or with `back` rows V', where V holds the eigenvectors of E'E."""


class CholeskyWhitening(Whitening):
    """E = L⁻ᵀ, for the lower Cholesky `factor` L of S + penalty·I.

    This is the fastest for one penalty, and is accurate whatever the scales of the features.
    """

    def __init__(self, factor: Array, G0: Array, penalty: float) -> None:
        self._factor = factor
        self.penalty = penalty
        self.target = lapack.solve_lower(factor, G0, transpose=b"N")

    def restore(self, rows: Array) -> Array:
        return lapack.solve_lower(self._factor, rows, transpose=b"T")

    def matrix(self) -> Array:
        return lapack.invert_lower(self._factor.copy(order="F")).T

    @property
    def inverse_eigenvalues(self) -> Array:
        eigenvalues, _ = self._eigenpairs
        return eigenvalues

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        _, eigenvectors = self._eigenpairs
        return rows @ (eigenvectors.T if back else eigenvectors)

    @cached_property
    def _eigenpairs(self) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of E'E."""
        # E has no name here, so that it is freed before the eigensolver takes its workspace.
        EtE = lapack.column_products(self.matrix())
        eigenvalues, eigenvectors = lapack.eigenpairs(EtE.T)
        return np.maximum(eigenvalues, 0), eigenvectors


class SpectralWhitening(Whitening):
    """E = U diag(s + penalty)^(-1/2), for some eigenvalues s and eigenvectors U of a singular S."""

    def __init__(self, eigenvalues: Array, eigenvectors: Array, G0: Array, penalty: float) -> None:
        self._eigenvectors = eigenvectors
        self._scales = 1 / np.sqrt(eigenvalues + penalty)
        self.penalty = penalty
        self.target = (G0 @ eigenvectors) * self._scales
        self.truncated = len(eigenvalues) < len(eigenvectors)

    def restore(self, rows: Array) -> Array:
        return (rows * self._scales) @ self._eigenvectors.T

    def matrix(self) -> Array:
        return self._eigenvectors * self._scales

    @property
    def inverse_eigenvalues(self) -> Array:
        return self._scales**2

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        # E'E is diagonal already.
        return rows


class TridiagonalForm:
    """S = Q T Q', with Q orthogonal and T tridiagonal, by Householder reduction.

    The reduction takes O(D³) time, but less than an eigendecomposition. After it, the solve for
    each penalty takes only O(P D²).
    """

    def __init__(self, S: Array, G0: Array) -> None:
        # The subdiagonal of T has D - 1 entries, and is padded with a zero.
        self.Q, self.diagonal, self.subdiagonal = lapack.tridiagonalise(S)
        self.G0Q = G0 @ self.Q
        self.smallest_eigenvalue = self._eigenvalue(0)
        self.largest_eigenvalue = self._eigenvalue(len(S) - 1)

    @cached_property
    def eigenpairs(self) -> tuple[Array, Array]:
        """The ascending eigenvalues of T, which are those of S, and T's eigenvectors."""
        return lapack.tridiagonal_eigenpairs(self.diagonal, self.subdiagonal)

    def _eigenvalue(self, index: int) -> float:
        """Return one of the ascending eigenvalues, by bisection, without the others."""
        (eigenvalue,) = scipy.linalg.eigvalsh_tridiagonal(
            self.diagonal, self.subdiagonal[:-1], select="i", select_range=(index, index)
        )
        return float(eigenvalue)


class TridiagonalWhitening(Whitening):
    """E = Q L⁻ᵀ, where L L' = T + penalty·I, which must be positive definite."""

    def __init__(self, form: TridiagonalForm, penalty: float) -> None:
        self._form = form
        self.penalty = penalty
        bands = np.stack([form.diagonal + penalty, form.subdiagonal])
        self._banded_factor = scipy.linalg.cholesky_banded(bands, lower=True)
        self.target = self._solve(form.G0Q, transpose="N")

    def restore(self, rows: Array) -> Array:
        return self._solve(rows, transpose="T") @ self._form.Q.T

    def matrix(self) -> Array:
        return self._solve(self._form.Q, transpose="N")

    @property
    def inverse_eigenvalues(self) -> Array:
        eigenvalues, _ = self._form.eigenpairs
        return 1 / (eigenvalues + self.penalty)

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        # For the eigenvectors U of T, those of E'E are V = L⁻¹ U diag(scales)⁻¹.
        _, U = self._form.eigenpairs
        scales = np.sqrt(self.inverse_eigenvalues)
        if back:
            return self._solve((rows / scales) @ U.T, transpose="N")
        return (self._solve(rows, transpose="T") @ U) / scales

    def _solve(self, rows: Array, transpose: Literal["N", "T"]) -> Array:
        """Return rows L⁻ᵀ for "N", and rows L⁻¹ for "T"."""
        solution, _ = dtbtrs(self._banded_factor, rows.T, uplo="L", trans=transpose)
        return solution.T
