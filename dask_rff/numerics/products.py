"""Running float64 totals of Z'Z and R'Z, by the fastest products that the processor has."""

from typing import Any

import numpy as np

from dask_rff.numerics import lapack, packed
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.simd import compiler, integers, products
from dask_rff.utils.arrays import Array, Matrix, Precision, dense

# float32 sums move to the float64 total after this many rows, or blocks if those are short.
_ROWS_PER_FLUSH = 8192
_BLOCKS_PER_FLUSH = 16
# The rows in which the common directions of some features are found.
COMMON_ROWS = 160


class BlasProducts:
    """Adds one thread's blocks of at most `most_rows` rows. `flush` must follow the last."""

    noise: Any = 0.0

    def __init__(self, order: int, dtype: Any, most_rows: int) -> None:
        self._period = min(max(1, _ROWS_PER_FLUSH // most_rows), _BLOCKS_PER_FLUSH)
        self._recent = np.empty(packed.packed_size(order) * (dtype == "float32"), np.float32)
        self._n_recent = 0

    def add(self, zz: Array, Z: Array, sums: Array, R: Matrix) -> None:
        """In place, zz += Z'Z for a packed zz, and sums += R'Z."""
        sums += R.T @ Z
        if Z.dtype == zz.dtype:
            packed.add_products(zz, Z)
            return
        packed.add_products(self._recent, Z, keep=self._n_recent > 0)
        self._n_recent += 1
        if self._n_recent == self._period:
            self.flush(zz)

    def flush(self, zz: Array) -> None:
        if self._n_recent:
            zz += self._recent
        self._n_recent = 0


class WithoutCommonPart:
    """Rounds only what is left of Z without its part in a few directions, which is summed apart.

    Affinities to landmarks mostly rise and fall together, and a model lives on their small
    differences. So those get all the bits. For Z = A U + E, Z'Z = E'E + U'A'E + E'A U + U'A'A U.
    """

    def __init__(self, rest: Any, directions: Array) -> None:
        self._rest, self._U = rest, directions
        self._AE, self._AA = np.zeros(directions.shape), np.zeros((len(directions),) * 2)

    @property
    def noise(self) -> Array:
        return self._rest.noise

    def add(self, zz: Array, Z: Array, sums: Array, R: Matrix) -> None:
        """As `BlasProducts.add`, but Z is overwritten."""
        A, R = Z @ self._U.T, dense(R)
        lapack.subtract_product(Z, A, self._U)
        both, wide = np.zeros((len(sums) + len(self._U), Z.shape[1])), A.astype(np.float64)
        self._rest.add(zz, Z, both, np.hstack([R, A]))
        sums += both[: len(sums)] + R.T @ wide @ self._U
        self._AE += both[len(sums) :]
        self._AA += wide.T @ wide

    def flush(self, zz: Array) -> None:
        # The rest is U'B + B'U, which is half the difference of two squares.
        U = self._U.astype(np.float64)
        B = self._AE + self._AA @ U / 2
        size = float(np.sqrt(np.linalg.norm(B) / np.linalg.norm(U))) or 1.0
        for sign in (1, -1):
            packed.add_products(zz, U * size + sign * B / size, sign / 2)


def common_directions(Z: Array, count: int) -> Array:
    """Return, as orthonormal rows in float32, about the leading directions of a few rows."""
    Z = np.subtract(Z, Z.mean(axis=0), dtype=np.float64)
    leading = lapack.eigenpairs((Z @ Z.T).T)[1][:, ::-1][:, :count]
    return np.ascontiguousarray(np.linalg.qr(Z.T @ leading)[0].T, np.float32)


def products_for(order: int, precision: Precision, most_rows: int) -> Any:
    """Return what adds products. Its `noise` is what any rounding to integers has added."""
    rounding = ROUNDINGS[precision]
    # Eight bits are asked for only to gain speed, which without the instructions they would lose.
    if rounding.bits == 16 or (rounding.bits and integers.best_instruction()):
        return integers.Products(order, rounding.bits, most_rows)
    # With AVX-512 our tiles are about as fast as OpenBLAS's, and need no float32 copy of the sums.
    # Elsewhere BLAS may have matrix units, as Apple's has.
    return (products.Products if compiler.has_avx512() else BlasProducts)(
        order, rounding.real, most_rows
    )


def products_memory(order: int, precision: Precision, most_rows: int) -> int:
    """Return a bound on the bytes that any kind holds, as workers may differ from the driver."""
    panels = min(8 * most_rows, products.DEPTH_BYTES) * order * (1 + (precision == "int8"))
    return max(panels, 2 * order**2 * (precision in ("float32", "int8")))
