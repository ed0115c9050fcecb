"""Running float64 totals of Z'Z and R'Z, by the fastest products that the processor has."""

from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.maths import packed
from dask_rff.maths.simd import compiler, kernels
from dask_rff.utils.arrays import Array, Matrix

# float32 sums move to the float64 total after this many rows, or blocks if those are short.
_ROWS_PER_FLUSH = 8192
_BLOCKS_PER_FLUSH = 16


class BlasProducts:
    """Adds one thread's blocks of at most `most_rows` rows. `flush` must follow the last."""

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


class TileProducts:
    """As `BlasProducts`, by our own tiles, which add straight into the totals."""

    def __init__(self, order: int, dtype: Any, most_rows: int) -> None:
        self._tiles = kernels.Products(order, dtype, most_rows)

    def add(self, zz: Array, Z: Array, sums: Array, R: Matrix) -> None:
        if scipy.sparse.issparse(R):
            sums += R.T @ Z
            sums, R = sums[:0], Z[:, :0]
        self._tiles.add(zz, Z, sums, R)

    def flush(self, zz: Array) -> None:
        """Do nothing, since nothing is held back."""


def products_for(order: int, dtype: Any, most_rows: int) -> BlasProducts | TileProducts:
    # With AVX-512 our tiles are about as fast as OpenBLAS's, and need no float32 copy of the sums.
    # Elsewhere BLAS may have matrix units, as Apple's has.
    return (TileProducts if compiler.has_avx512() else BlasProducts)(order, dtype, most_rows)


def products_memory(order: int, dtype: Any, most_rows: int) -> int:
    """Return a bound on the bytes that either kind holds, as workers may differ from the driver."""
    return max(min(8 * most_rows, kernels.DEPTH_BYTES) * order, 2 * order**2 * (dtype == "float32"))
