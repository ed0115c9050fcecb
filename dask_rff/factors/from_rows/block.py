"""`Block`: the rows that one task of a pass works on, or all rows of the sample.

It holds Y (n×P) with any features Z (n×D) and batches, and takes the products that EM needs. The
amounts of the Q parts are B = Z A. Tissue *slides* are batches whose coordinates are unrelated: the
same X on two of them is not the same place. So each slide has a separate D×Q matrix of
coefficients, and A stacks those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse

from dask_rff.factors.basis import MIN_ENTRY
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.utils.arrays import Array, dense
from dask_rff.utils.caching import cached_property


def rows_by_batch(batches: Array | None, n_rows: int) -> Iterator[tuple[int, Array]]:
    """Yield each batch that occurs, with the positions of its rows. None puts all in batch 0."""
    codes = np.zeros(n_rows, int) if batches is None else batches
    for batch in np.unique(codes):
        yield int(batch), np.flatnonzero(codes == batch)


@dataclass(frozen=True, eq=False)
class Block:
    Y: Observations
    # The features, in float32, or None for a model without them.
    Z: Array | None = None
    # Each row's batch, from 0 to `n_batches` - 1. None puts all rows in one.
    batches: Array | None = None
    n_batches: int = 1
    batches_are_slides: bool = False

    def take(self, rows: Array) -> Self:
        """Return the rows at these positions."""
        Z = None if self.Z is None else self.Z[rows]
        return replace(self, Y=self.Y.take(rows), Z=Z, batches=self.batch_codes[rows])

    @property
    def batch_codes(self) -> Array:
        return np.zeros(len(self.Y), int) if self.batches is None else self.batches

    @property
    def n_slides(self) -> int:
        return self.n_batches if self.batches_are_slides else 1

    def batch_sums(self, values: Array | scipy.sparse.csr_array) -> Array:
        """Sum the rows of a matrix within each batch."""
        return dense(self._batch_indicators @ values)

    @cached_property
    def batch_totals(self) -> Array:
        """The total of each column of Y in each batch."""
        return self.batch_sums(self.Y.values)

    def without_effects(self, batch_effects: Array | None) -> Observations:
        """Return the counts divided by their batches' effects."""
        if batch_effects is None:
            return self.Y
        values = self.at_entries(self.Y.values, 1 / batch_effects).astype(np.float32)
        values.data *= self.Y.values.data
        return replace(self.Y, values=values)

    def at_entries(
        self, pattern: scipy.sparse.csr_array, by_batch: Array
    ) -> scipy.sparse.csr_array:
        """Return `by_batch` for the batch and the column of each stored entry of a pattern."""
        entry_batches = np.repeat(self.batch_codes, np.diff(pattern.indptr))
        contents = (by_batch[entry_batches, pattern.indices], pattern.indices, pattern.indptr)
        return scipy.sparse.csr_array(contents, shape=pattern.shape)

    def amounts(self, coef: Array) -> Array:
        """Return B (n×Q), which without features is `coef` itself."""
        if self.Z is None:
            return coef
        B = np.empty((len(self.Y), coef.shape[1]))
        slide_coefs = np.split(coef.astype(self.Z.dtype), self.n_slides)
        for (rows, Z), A in zip(self._slides, slide_coefs, strict=True):
            B[rows] = Z @ A
        return np.maximum(B, MIN_ENTRY)

    def feature_sums(self, values: Array) -> Array:
        """Return Z' values, with the rows of one slide after those of another, as in A."""
        products = [(values[rows].astype(Z.dtype).T @ Z).T for rows, Z in self._slides]
        return np.vstack(products, dtype=float)

    @cached_property
    def _batch_indicators(self) -> scipy.sparse.csr_array:
        n_rows = len(self.Y)
        entries = (np.ones(n_rows), (self.batch_codes, np.arange(n_rows)))
        return scipy.sparse.csr_array(entries, shape=(self.n_batches, n_rows))

    @cached_property
    def _slides(self) -> list[tuple[Array | slice, Array]]:
        """The rows of each slide, with their features."""
        assert self.Z is not None
        if self.n_slides == 1:
            return [(slice(None), self.Z)]
        slide_rows = [np.flatnonzero(self.batches == slide) for slide in range(self.n_slides)]
        return [(rows, self.Z[rows]) for rows in slide_rows]
