"""Running float64 totals of Z'Z and R'Z, by the fastest products that the processor has.

Z (n×D) is a block of features and R (n×P) a block of responses. D is called the `order` of the
cross-product matrix Z'Z, of which one triangle is held as in `packed`. Each task of a fit gets an
accumulator from `make_accumulator`, and feeds it one block of rows after another.

P is the number of outputs.
"""

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from dask_rff.numerics import lapack, packed
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.simd.compiler import has_avx512
from dask_rff.numerics.simd.integers import QuantisedProducts, best_instruction
from dask_rff.numerics.simd.products import DEPTH_BYTES, TiledProducts
from dask_rff.utils.arrays import Array, Matrix, Precision, dense

# float32 sums move to the float64 total after about this many rows, which bounds their rounding
# error. A heuristic.
_ROWS_PER_FLUSH = 8192
# Each block rounds the sums once more, so short blocks move after this many. A heuristic.
_MAX_BLOCKS_PER_FLUSH = 16
# The number of rows from which callers estimate `principal_directions`. A heuristic.
N_DEFLATION_ROWS = 160


class ProductAccumulator(Protocol):
    """Adds the products of one thread's blocks to totals that the caller holds."""

    @property
    def noise(self) -> Array | float:
        """What quantisation, if any, is expected to have added to the diagonal of Z'Z."""

    def add(self, zz: Array, Z: Array, rz: Array, R: Matrix) -> None:
        """In place, zz += Z'Z and rz += R'Z. A part of zz may be held back until `flush`."""

    def flush(self, zz: Array) -> None:
        """Add whatever was held back. Call this once, after the last block."""


class BlasProducts:
    """A `ProductAccumulator` that uses BLAS, for blocks of at most `max_rows` rows."""

    noise = 0.0

    def __init__(self, order: int, dtype: DTypeLike, max_rows: int) -> None:
        self._blocks_per_flush = min(max(1, _ROWS_PER_FLUSH // max_rows), _MAX_BLOCKS_PER_FLUSH)
        # BLAS adds float32 products only to a float32 matrix, so they wait in one.
        pending_size = packed.packed_size(order) if np.dtype(dtype) == np.float32 else 0
        self._pending = np.empty(pending_size, np.float32)
        self._n_pending_blocks = 0

    def add(self, zz: Array, Z: Array, rz: Array, R: Matrix) -> None:
        rz += R.T @ Z
        if Z.dtype == zz.dtype:
            packed.add_products(zz, Z)
            return
        packed.add_products(self._pending, Z, keep=self._n_pending_blocks > 0)
        self._n_pending_blocks += 1
        if self._n_pending_blocks == self._blocks_per_flush:
            self.flush(zz)

    def flush(self, zz: Array) -> None:
        if self._n_pending_blocks:
            zz += self._pending
        self._n_pending_blocks = 0


class DeflatedProducts:
    """A `ProductAccumulator` that projects a few directions out of Z before `rest` quantises it.

    Kernel values at landmarks mostly rise and fall together, and a model depends on their small
    differences. Deflation gives those differences all the bits. With the orthonormal rows U (k×D)
    of `directions`, the scores A = Z U' and the residual E = Z - A U,

        Z'Z = E'E + U'A'E + E'A U + U'A'A U.

    `rest` sums E'E and A'E, and the other terms follow in float64.
    """

    def __init__(self, rest: ProductAccumulator, directions: Array) -> None:
        self._residual_products = rest
        self._U = directions
        self._AtE = np.zeros(directions.shape)
        self._AtA = np.zeros((len(directions), len(directions)))

    @property
    def noise(self) -> Array | float:
        return self._residual_products.noise

    def add(self, zz: Array, Z: Array, rz: Array, R: Matrix) -> None:
        """Add a block's products. Z is overwritten with its residual E."""
        R = dense(R)
        A = Z @ self._U.T
        lapack.subtract_product(Z, A, self._U)

        # With A as further responses, one call gives both R'E and A'E.
        n_responses = len(rz)
        with_residual = np.zeros((n_responses + len(self._U), Z.shape[1]))
        self._residual_products.add(zz, Z, with_residual, np.hstack([R, A]))

        A = A.astype(np.float64)
        rz += with_residual[:n_responses] + R.T @ A @ self._U
        self._AtE += with_residual[n_responses:]
        self._AtA += A.T @ A

    def flush(self, zz: Array) -> None:
        """Add the terms of Z'Z other than E'E."""
        # They are U'B + B'U, which is half of (U + B)'(U + B) - (U - B)'(U - B).
        U = self._U.astype(np.float64)
        B = self._AtE + self._AtA @ U / 2
        # Scaling U and B to equal norms keeps that difference from losing digits.
        balance = float(np.sqrt(np.linalg.norm(B) / np.linalg.norm(U))) or 1.0
        for sign in (1, -1):
            packed.add_products(zz, U * balance + sign * B / balance, factor=sign / 2)


def principal_directions(Z: Array, count: int) -> Array:
    """Return the first `count` principal axes of a few rows Z, as orthonormal float32 rows."""
    centred = np.subtract(Z, Z.mean(axis=0), dtype=np.float64)
    # With few rows, the n×n eigenproblem is the smaller one. `.T` gives LAPACK's Fortran order.
    _, eigenvectors = lapack.eigenpairs((centred @ centred.T).T)
    leading = eigenvectors[:, ::-1][:, :count]
    axes, _ = np.linalg.qr(centred.T @ leading)
    return np.ascontiguousarray(axes.T, np.float32)


def make_accumulator(order: int, precision: Precision, max_rows: int) -> ProductAccumulator:
    """Return the fastest accumulator for this precision, and blocks of at most `max_rows` rows."""
    rounding = ROUNDINGS[precision]
    # int8 is asked for only to gain speed, which it would lose without the instructions.
    if precision == "int16" or (precision == "int8" and best_instruction() is not None):
        return QuantisedProducts(order, rounding.bits, max_rows)
    # With AVX-512 our tiles are about as fast as OpenBLAS's, and need no float32 copy of the sums.
    # Elsewhere BLAS may have matrix units, as Apple's has.
    if has_avx512():
        return TiledProducts(order, rounding.real, max_rows)
    return BlasProducts(order, rounding.real, max_rows)


def accumulator_bytes(order: int, precision: Precision, max_rows: int) -> int:
    """Return a bound on the bytes that an accumulator holds.

    It covers every kind, since a worker's processor may differ from the one that plans the job.
    """
    float64_bytes = 8
    panel_bytes = min(float64_bytes * max_rows, DEPTH_BYTES) * order
    if precision == "int8":
        # The panels are held twice: signed and unsigned.
        panel_bytes *= 2
    if precision in ("float32", "int8"):
        # `BlasProducts` holds a triangle of D² / 2 float32 in place of panels.
        return max(panel_bytes, 2 * order**2)
    return panel_bytes
