"""Coordinates E with E'(S + penalty·I)E = I, in which ridge problems are elementwise."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from dask_rff import lapack
from dask_rff.arrays import Array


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
