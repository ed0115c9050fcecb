"""The weights that allow for counts which vary more than Poisson's.

A column with the *dispersion* φ has the variance φ·mean. Its quasi-Poisson deviance is the Poisson
deviance of the column divided by φ, so the weighted fit is a plain fit to rescaled counts, which
stay sparse. Very deep rows are scaled down too: beyond some depth, more counts tell no more about
the parts, and one wild count would otherwise outweigh all other rows.

Y is n×P, and the model of it is B W' times each batch's effects on the columns.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.factors.basis import TINY
from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows.block import Block, rows_by_batch
from dask_rff.factors.from_rows.observations import Observations, product_at
from dask_rff.utils.arrays import Array

# No row weighs more than one with this many times the total at this quantile. A heuristic.
_MAX_DEPTH_RATIO = 3
_DEPTH_QUANTILE = 0.9


@dataclass(frozen=True, eq=False)
class CountWeights:
    """How the counts are rescaled before they are fitted."""

    # One for each column, of at least 1.
    dispersions: Array
    # Deeper rows are scaled down to this total.
    max_depth: float = np.inf

    @classmethod
    def for_depths(cls, Y: Observations) -> Self:
        """Return the weights that only limit the depth of rows like these."""
        totals = Y.row_totals[Y.row_totals > 0]
        typical_depth = np.quantile(totals, _DEPTH_QUANTILE, method="lower")
        return cls(np.ones(Y.n_columns), _MAX_DEPTH_RATIO * float(typical_depth))

    def apply(self, Y: Observations) -> Observations:
        row_scales = np.minimum(1, self.max_depth / np.maximum(Y.row_totals, 1))
        return Y.weighted(row_scales, is_poisson=True).with_columns_scaled(1 / self.dispersions)

    def refined(self, block: Block, fit: Iterate) -> Self:
        """Return the weights that the residuals of a fit imply. The block has these weights."""
        dispersions = self.dispersions * _residual_dispersions(block, fit)
        return type(self)(np.maximum(dispersions, 1), self.max_depth)


def _residual_dispersions(block: Block, fit: Iterate) -> Array:
    """Return Σ (y - m)² / Σ m over each column's observed entries, for a fit without features.

    This ratio of sums is steadier than the mean squared Pearson residual, in which a lone count
    with a tiny mean decides.
    """
    B = fit.coef
    squared_errors = np.zeros(block.Y.n_columns)
    mean_totals = np.zeros(block.Y.n_columns)
    for batch, rows in rows_by_batch(block.batches, len(block.Y)):
        Y = block.Y.take(rows)
        W = fit.basis_in_batch(batch)
        counts = Y.values.astype(float)
        imputed = product_at(Y.missing, B[rows], W)
        mean_squares = np.vecdot(W @ (B[rows].T @ B[rows]), W) - (imputed**2).sum(axis=0)
        cross_products = np.vecdot(counts.T @ B[rows], W)
        squared_errors += (counts**2).sum(axis=0) - 2 * cross_products + mean_squares
        mean_totals += W @ B[rows].sum(axis=0) - imputed.sum(axis=0)
    # An empty column has the ratio 0.
    return squared_errors / np.maximum(mean_totals, TINY) * (block.Y.values.sum(axis=0) > 0)
