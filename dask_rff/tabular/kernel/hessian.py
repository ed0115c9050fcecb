"""The Hessian Z' diag(h) Z of a kernel GLM in memory, and what follows from its Cholesky factor.

The Hessian is summed in 16-bit integers or float32. That is enough, since it only preconditions
exact gradients, and estimates leverages and degrees of freedom.

`glm.py` uses it for the self-tuning models. Z is n rows × D features, and there are P outputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from dask_rff.numerics import lapack, packed
from dask_rff.numerics.products import make_accumulator
from dask_rff.numerics.reduction import MapFunction
from dask_rff.numerics.simd import integers
from dask_rff.utils.arrays import Array, Precision, row_slices

# The rows whose features are multiplied at once. Fewer are not worth a second thread.
ROWS_PER_BATCH = 4096
# Narrower panels of a triangular matrix would skip more zeros, but multiply more slowly.
_COLUMNS_PER_PANEL = 256
# Rows with less than this share of the mean Hessian, such as easy negatives, are left out.
_MIN_HESSIAN_SHARE = 0.02
# The diagonal is first raised by about the rounding error of float32, and by an absolute floor.
_RELATIVE_JITTER = 1e-6
_ABSOLUTE_JITTER = 1e-9
# Products of smaller entries would be subnormal in float32, which is many times slower.
_SMALLEST_ENTRY = 1e-10


def weighted_cross_products(
    Z: Array, hessians: Array, map_function: MapFunction = map, rows: Array | bool = True
) -> Array:
    """Return Z' diag(hessians) Z (D×D) for float32 features (n×D), or for a mask of their rows."""
    D = Z.shape[1]
    precision: Precision = "int16" if integers.best_instruction() else "float32"
    batch_size = integers.max_rows_per_step(16)

    def packed_sum(part: Array) -> Array:
        total = np.zeros(packed.packed_size(D))
        no_targets = np.zeros((0, D))
        products = make_accumulator(D, precision, batch_size)
        for batch in row_slices(len(part), batch_size):
            scaled = Z[part[batch]]
            scaled *= np.sqrt(hessians[part[batch], None]).astype(np.float32)
            products.add(total, scaled, no_targets, scaled[:, :0])
        products.flush(total)
        return total

    used_rows = np.flatnonzero(rows & (hessians > _MIN_HESSIAN_SHARE * hessians.mean()))
    # The number of parts is fixed, so that the sum does not depend on the number of threads.
    n_parts = 2 if len(used_rows) > ROWS_PER_BATCH else 1
    parts = map_function(packed_sum, np.array_split(used_rows, n_parts))
    return packed.unpack(reduce(add, parts), D)


@dataclass(frozen=True, eq=False)
class FactorisedHessian:
    """H⁻¹ = R'R for each of P outputs, where R is the inverse of H's lower Cholesky factor.

    The outputs are taken as independent, so for a softmax this is only the block diagonal.
    """

    inverse_factors: list[Array]

    @classmethod
    def of(cls, cross_products: Iterable[Array], penalties: Array | float) -> Self:
        """Factorise each D×D matrix, with `penalties` added to its diagonal."""
        factors = (positive_definite_factor(matrix, penalties) for matrix in cross_products)
        return cls([lapack.invert_lower(factor) for factor in factors])

    def __call__(self, gradient: Array) -> Array:
        """Return H⁻¹ g for each row g of a P×D gradient."""
        pairs = zip(self.inverse_factors, gradient, strict=True)
        return np.array([R.T @ (R @ row) for R, row in pairs])

    def degrees_of_freedom(self, penalties: Array) -> float:
        """Return Σ (1 - penaltyⱼ H⁻¹ⱼⱼ) over the outputs and the penalised coefficients j."""
        shrinkage = sum(np.square(R).sum(axis=0) @ penalties for R in self.inverse_factors)
        return float(len(self.inverse_factors) * np.count_nonzero(penalties) - shrinkage)

    def score_variances(self, Z: Array, map_function: MapFunction = map) -> Array:
        """Return z H⁻¹ z' for each row and output (n×P). Times a row's Hessian, it is leverage."""
        return np.column_stack([_squared_norms(Z, R, map_function) for R in self.inverse_factors])


def as_float32(matrix: Array) -> Array:
    """Return the matrix in float32, without entries whose products would be subnormal."""
    return np.where(np.abs(matrix) > _SMALLEST_ENTRY, matrix, 0).astype(np.float32)


def times_upper_triangular(A: Array, U: Array) -> Array:
    """Return A @ U for an upper triangular U, in little more than half the operations."""
    product = np.empty(A.shape, A.dtype)
    for columns in row_slices(len(U), _COLUMNS_PER_PANEL):
        np.matmul(A[:, : columns.stop], U[: columns.stop, columns], out=product[:, columns])
    return product


def positive_definite_factor(cross_products: Array, penalties: Array | float) -> Array:
    """Return the lower Cholesky factor of a matrix with `penalties` added to its diagonal.

    Rounding can leave the matrix indefinite, so a jitter grows until it factorises.
    """
    diagonal = cross_products.diagonal()
    jitter = _RELATIVE_JITTER * np.abs(diagonal) + _ABSOLUTE_JITTER
    while np.isfinite(jitter).all():
        factor = cross_products.copy(order="F")
        np.fill_diagonal(factor, diagonal + penalties + jitter)
        if lapack.cholesky(factor):
            return factor
        with np.errstate(over="ignore"):
            jitter = 10 * jitter
    raise np.linalg.LinAlgError("The Hessian of a kernel model is not finite.")


def _squared_norms(Z: Array, inverse_factor: Array, map_function: MapFunction) -> Array:
    whitening = as_float32(inverse_factor.T)

    def of_batch(rows: slice) -> Array:
        whitened = times_upper_triangular(Z[rows], whitening)
        return np.vecdot(whitened, whitened)

    return np.concatenate(list(map_function(of_batch, row_slices(len(Z), ROWS_PER_BATCH))))
