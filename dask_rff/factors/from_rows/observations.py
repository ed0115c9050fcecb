"""Rows of a non-negative matrix Y in memory, which may be sparse and may have missing entries.

All of `from_rows/` holds Y in this form. The model is Y ≈ B W', for amounts B (n×Q) and a basis W
(P×Q). The dense product B W' is never formed: compiled loops evaluate it only at the entries that
are needed, so the cost follows the number of non-zero and missing entries.

This is part of `NMF` and of the Poisson `KernelNMF`. The *basis* W has a column for each of the Q
parts, and Q is the rank. There are D features and P columns of Y.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from dask_rff.factors import compiled
from dask_rff.factors.basis import TINY, normalise_columns
from dask_rff.numerics.simd.compiler import run
from dask_rff.numerics.targets import split_missing_values
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.caching import cached_property

# The narrowest vector of the compiled loops: four float32 numbers fill 128 bits.
_MIN_VECTOR_WIDTH = 4
# The least fraction of a row that is taken to be observed, where missing entries are allowed for.
_MIN_OBSERVED_FRACTION = 1e-9


class RatioSums(NamedTuple):
    """Sums over the non-zero entries of Y, of the ratios R = Y / (B W')."""

    # R W, n×Q.
    RW: Array
    # R'B, P×Q.
    RtB: Array
    # Σ y log R.
    log_ratio_sum: float


@dataclass(frozen=True, eq=False)
class Observations:
    """n rows of Y."""

    # n×P, with zeros for the missing entries. Counts are always CSR in float32, with no stored
    # zeros. For the squared loss it is float64, and dense or sparse as it came.
    values: Matrix
    # n×P, with a one for each missing entry.
    missing: scipy.sparse.csr_array

    @classmethod
    def of(cls, y: Matrix, *, as_counts: bool) -> Self:
        """Take NaN in y as missing, and refuse a negative or infinite entry."""
        values, missing = split_missing_values(y, nonnegative=True)
        if not as_counts:
            return cls(values.astype(np.float64, copy=False), missing)
        counts = scipy.sparse.csr_array(values, dtype=np.float32, copy=True)
        counts.sum_duplicates()
        counts.eliminate_zeros()
        return cls(counts, missing)

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def n_columns(self) -> int:
        return self.values.shape[1]

    @cached_property
    def row_totals(self) -> Array:
        """The sum of each row's observed entries."""
        return (self.values @ np.ones(self.n_columns, self.values.dtype)).astype(float)

    @cached_property
    def sum_of_squares(self) -> float:
        return float((self.values**2).sum())

    def take(self, rows: Array) -> Self:
        """Return the rows at these positions."""
        return replace(self, values=self.values[rows], missing=self.missing[rows])

    def with_columns_scaled(self, scales: Array) -> Self:
        """Return counts with each column multiplied by its scale."""
        if (scales == 1).all():
            return self
        values = self.values.copy()
        values.data *= scales.astype(values.dtype)[values.indices]
        return replace(self, values=values)

    def mean_profile_and_depths(self) -> tuple[Array, Array]:
        """Return each column's share of all counts, and each row's total if none were missing."""
        # For each column, the total of the rows in which it is observed.
        exposures = np.maximum(self.row_totals.sum() - self.missing.T @ self.row_totals, TINY)
        column_rates = self.values.T @ np.ones(len(self)) / exposures
        mean_profile = normalise_columns(column_rates[:, None])[:, 0]
        observed_fractions = np.maximum(1 - self.missing @ mean_profile, _MIN_OBSERVED_FRACTION)
        return mean_profile, self.row_totals / observed_fractions

    def weighted(self, weights: Array | None, *, is_poisson: bool) -> Self:
        """Return rows whose unweighted loss is the weighted loss of these.

        Scaling a row and its amounts by s multiplies its Poisson deviance by s, and its squared
        error by s².
        """
        if weights is None:
            return self
        scales = weights if is_poisson else np.sqrt(weights)
        if (scales == 1).all():
            return self
        values = scipy.sparse.diags_array(scales.astype(self.values.dtype)) @ self.values
        return replace(self, values=values)

    def has_fractional_counts(self) -> bool:
        return bool((self.values.data % 1).any())

    def split_counts(self, rng: np.random.RandomState) -> tuple[Self, Self]:
        """Split each count in two by binomial thinning. A Poisson count's halves are independent.

        If any count is fractional, all are split by beta fractions, as for gamma variables.
        """
        counts = self.values.data
        first = self.values.copy()
        if self.has_fractional_counts():
            first.data *= rng.beta(counts / 2, counts / 2)
        else:
            first.data[:] = rng.binomial(counts.astype(np.int64), 0.5)
        second = self.values.copy()
        second.data -= first.data
        first.eliminate_zeros()
        second.eliminate_zeros()
        return replace(self, values=first), replace(self, values=second)

    def imputed(self, B: Array, W: Array) -> scipy.sparse.csr_array:
        """Return an n×P matrix that holds B W' at the missing entries, and zero elsewhere."""
        return product_at(self.missing, B, W)

    def observed_totals(self, B: Array, W: Array) -> Array:
        """Return each row's sum of B W' over its observed entries."""
        return (B * (W.sum(axis=0) - self.missing @ W)).sum(axis=1)

    def ratio_sums(self, B: Array, W: Array, *, rows_only: bool = False) -> RatioSums:
        """Return the sums of R = Y / (B W') for counts. With `rows_only`, all but R W are zero."""
        Y = self.values
        rank = B.shape[1]
        # The compiled loop checks no index.
        if Y.shape != (len(B), len(W)):
            raise ValueError(f"Y has {Y.shape[1]:,} columns, but the model has {len(W):,}.")
        B = _pad_to_vector_width(B)
        W = _pad_to_vector_width(W)
        RW = np.empty_like(B)
        RtB = np.zeros_like(W)
        ratios = np.empty(0 if rows_only else Y.nnz, np.float32)
        constants = (B.shape[1], not rows_only)
        run(
            compiled.ratio_sums,
            constants,
            B,
            W,
            RW,
            RtB,
            ratios,
            Y.indptr,
            Y.indices,
            Y.data,
            len(B),
        )
        # This is done in place, since the array is as large as Y.
        terms = np.log(ratios, out=ratios)
        terms *= Y.data[: len(terms)]
        log_ratio_sum = float(terms.sum(dtype=float))
        return RatioSums(RW[:, :rank].astype(float), RtB[:, :rank].astype(float), log_ratio_sum)


def product_at(pattern: scipy.sparse.csr_array, B: Array, W: Array) -> scipy.sparse.csr_array:
    """Return a sparse matrix that holds B W' at the stored entries of `pattern`."""
    result = pattern.copy()
    if result.nnz == 0:
        return result
    # The loop works in float32, whose range the units of Y might exceed.
    B_scale = np.abs(B).max(initial=0) or 1.0
    W_scale = np.abs(W).max(initial=0) or 1.0
    B = _pad_to_vector_width(B / B_scale)
    W = _pad_to_vector_width(W / W_scale)
    products = np.empty(result.nnz, np.float32)
    run(compiled.products_at, (B.shape[1],), B, W, products, result.indptr, result.indices, len(B))
    result.data = products.astype(float) * B_scale * W_scale
    return result


def _pad_to_vector_width(factor: Array) -> Array:
    """Return a float32 copy, with columns of zeros up to a power of two: a row is one vector."""
    rank = factor.shape[1]
    next_power_of_two = 1 << (rank - 1).bit_length()
    padded = np.zeros((len(factor), max(_MIN_VECTOR_WIDTH, next_power_of_two)), np.float32)
    padded[:, :rank] = factor
    return padded
