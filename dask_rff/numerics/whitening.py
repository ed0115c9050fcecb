"""Coordinates E with E'(S + penalty·I)E = I, in which ridge problems are elementwise."""

from abc import ABC, abstractmethod

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dtbtrs

from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property


class Whitening(ABC):
    """`target` is G0 E, and the ridge solution is `restore(target)`."""

    penalty: float
    target: Array
    # Whether directions lost in rounding error are left out: the minimum-norm solution.
    truncated: bool = False

    @abstractmethod
    def restore(self, rows: Array) -> Array:
        """Coefficients for the original features: rows E'."""

    @abstractmethod
    def matrix(self) -> Array:
        """E, newly allocated."""

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """The eigenvalues of E'E, which other penalties need."""

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        """Rows in the eigenvectors of E'E, or back from them."""
        return rows


class CholeskyWhitening(Whitening):
    """The fastest for one penalty, and exact whatever the scales of the features."""

    def __init__(self, factor: Array, G0: Array, penalty: float) -> None:
        self._factor, self.penalty = factor, penalty
        self.target = lapack.solve_lower(factor, G0, b"N")

    def restore(self, rows: Array) -> Array:
        return lapack.solve_lower(self._factor, rows, b"T")

    def matrix(self) -> Array:
        return lapack.invert_lower(self._factor.copy(order="F")).T

    @property
    def lengths(self) -> Array:
        return self._spectrum[0]

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        return rows @ (self._spectrum[1].T if back else self._spectrum[1])

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        E = self.matrix()
        product = lapack.column_products(E)
        del E
        lengths, rotation = lapack.eigenpairs(product.T)
        return np.maximum(lengths, 0), rotation


class SpectralWhitening(Whitening):
    """From some eigenpairs of a singular S."""

    def __init__(self, values: Array, vectors: Array, G0: Array, penalty: float) -> None:
        self._vectors, self._roots = vectors, 1 / np.sqrt(values + penalty)
        self.penalty, self.target = penalty, G0 @ vectors * self._roots
        self.truncated = len(values) < len(vectors)

    def restore(self, rows: Array) -> Array:
        return rows * self._roots @ self._vectors.T

    def matrix(self) -> Array:
        return self._vectors * self._roots

    @property
    def lengths(self) -> Array:
        return self._roots**2


class Tridiagonal:
    def __init__(self, S: Array, G0: Array) -> None:
        D, status = len(S), np.zeros(1, dtype=np.intc)
        self.Q = np.array(S.T, dtype=np.float64, order="F")
        self.diagonal, self.below, factors = np.zeros((3, D))
        # With room for its blocks, and valid sizes, neither routine can fail.
        work = np.empty(64 * D)
        tail = factors, work, len(work), status
        lapack.call("dsytrd", b"L", D, self.Q, D, self.diagonal, self.below, *tail)
        lapack.call("dorgtr", b"L", D, self.Q, D, *tail)
        self.rotated = G0 @ self.Q
        self.smallest, self.largest = (self._eigenvalue(index) for index in (0, D - 1))

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of T."""
        return lapack.tridiagonal_eigenpairs(self.diagonal, self.below)

    def _eigenvalue(self, index: int) -> float:
        bands = self.diagonal, self.below[:-1]
        return float(scipy.linalg.eigvalsh_tridiagonal(*bands, "i", (index, index))[0])


class TridiagonalWhitening(Whitening):
    """E = Q L⁻ᵀ, where L L' = T + penalty·I, which must be positive definite."""

    def __init__(self, reduced: Tridiagonal, penalty: float) -> None:
        self._reduced, self.penalty = reduced, penalty
        bands = np.stack([reduced.diagonal + penalty, reduced.below])
        self._factor = scipy.linalg.cholesky_banded(bands, lower=True)
        self.target = self._divide(reduced.rotated, "N")

    def restore(self, rows: Array) -> Array:
        return self._divide(rows, "T") @ self._reduced.Q.T

    def matrix(self) -> Array:
        return self._divide(self._reduced.Q, "N")

    @property
    def lengths(self) -> Array:
        return 1 / (self._reduced.spectrum[0] + self.penalty)

    def rotate(self, rows: Array, *, back: bool = False) -> Array:
        vectors, roots = self._reduced.spectrum[1], np.sqrt(self.lengths)
        if back:
            return self._divide(rows / roots @ vectors.T, "N")
        return self._divide(rows, "T") @ vectors / roots

    def _divide(self, rows: Array, transpose: str) -> Array:
        """rows L⁻ᵀ for "N", and rows L⁻¹ for "T"."""
        return dtbtrs(self._factor, rows.T, uplo="L", trans=transpose)[0].T
