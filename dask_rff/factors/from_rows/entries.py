"""Some rows of a non-negative Y, which may be sparse and may have gaps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse

from dask_rff.factors import compiled as kernels
from dask_rff.numerics.simd.compiler import run
from dask_rff.numerics.targets import checked_entries
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.caching import cached_property


@dataclass(frozen=True, eq=False)
class Entries:
    # The gaps count as zeros here. Counts are always CSR in float32.
    values: Matrix
    # A CSR matrix with a one for each gap.
    gaps: Matrix

    @classmethod
    def of(cls, y: Matrix, *, as_counts: bool) -> Self:
        values, gaps = checked_entries(y, nonnegative=True)
        if not as_counts:
            return cls(values.astype(np.float64, copy=False), gaps)
        counts = scipy.sparse.csr_array(values, dtype=np.float32, copy=True)
        counts.sum_duplicates()
        counts.eliminate_zeros()
        return cls(counts, gaps)

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, values=self.values[rows], gaps=self.gaps[rows])

    @property
    def n_columns(self) -> int:
        return self.values.shape[1]

    @cached_property
    def totals(self) -> Array:
        return (self.values @ np.ones(self.n_columns, self.values.dtype)).astype(float)

    @cached_property
    def squares(self) -> float:
        return float((self.values**2).sum())

    def scaled(self, factors: Array) -> Self:
        """Return the rows, each times its factor."""
        if (factors == 1).all():
            return self
        values = scipy.sparse.diags_array(factors.astype(self.values.dtype)) @ self.values
        return replace(self, values=values)

    def halves(self, rng: np.random.RandomState) -> tuple[Self, Self]:
        """Split each count at random, which gives two independent counts if it is Poisson."""
        first, second, counts = self.values.copy(), self.values.copy(), self.values.data
        if (counts % 1).any():
            first.data *= rng.beta(counts / 2, counts / 2)
        else:
            first.data[:] = rng.binomial(counts.astype(np.int64), 0.5)
        second.data -= first.data
        for half in (first, second):
            half.eliminate_zeros()
        return replace(self, values=first), replace(self, values=second)

    def hiding(self, share: float, rng: np.random.RandomState) -> tuple[Self, Self, Array]:
        """Return the rows with some more gaps, with only those, and the values that they hide."""
        mask = scipy.sparse.csr_array(rng.random_sample(self.gaps.shape) < share, dtype=float)
        (mask := mask - mask.multiply(self.gaps)).eliminate_zeros()
        values = scipy.sparse.csr_array(self.values)
        (rest := (values - values.multiply(mask)).astype(values.dtype)).eliminate_zeros()
        shown = replace(self, values=rest, gaps=self.gaps + mask)
        return shown, replace(shown, gaps=mask), values[mask.nonzero()]

    def at_gaps(self, B: Array, W: Array) -> Matrix:
        """Return B W' at the gaps, as a sparse matrix."""
        gaps, sizes = self.gaps.copy(), [np.abs(own).max(initial=0) or 1.0 for own in (B, W)]
        if gaps.nnz:
            B, W, out = _padded(B / sizes[0]), _padded(W / sizes[1]), np.empty(gaps.nnz, np.float32)
            run(kernels.products_at, (B.shape[1],), B, W, out, gaps.indptr, gaps.indices, len(B))
            gaps.data = out.astype(float) * sizes[0] * sizes[1]
        return gaps

    def ratio_sums(self, B: Array, W: Array, *, whole: bool = True) -> tuple[Array, Array, float]:
        """For R = Y / (B W'), return R W and, if the sums are `whole`, R'B and Σ y log R."""
        Y, rank, B, W = self.values, B.shape[1], _padded(B), _padded(W)
        if Y.shape != (len(B), len(W)):
            raise ValueError(f"Y has {Y.shape[1]:,} columns, but the model has {len(W):,}.")
        RW, RB, R = np.empty_like(B), np.zeros_like(W), np.empty(Y.nnz * whole, np.float32)
        stored = Y.indptr, Y.indices, Y.data
        run(kernels.ratio_sums, (B.shape[1], whole), B, W, RW, RB, R, *stored, len(B))
        logs = np.multiply(np.log(R, out=R), Y.data[: len(R)], out=R).sum(dtype=float)
        return RW[:, :rank].astype(float), RB[:, :rank].astype(float), float(logs)


def _padded(A: Array) -> Array:
    padded = np.zeros((len(A), max(4, 1 << (A.shape[1] - 1).bit_length())), np.float32)
    padded[:, : A.shape[1]] = A
    return padded
