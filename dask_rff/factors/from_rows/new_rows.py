"""What a fitted factorisation of counts computes from rows whose counts Y are known.

W (P×Q) is the fitted basis, and B (n×Q) holds each row's amounts of the parts. The mean of a count
is its entry of B W', times its batch's effect on its column. New rows may have only some of the
fitted columns, and then everything here is restricted to those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.factors.basis import row_shares
from dask_rff.factors.from_rows import poisson
from dask_rff.factors.from_rows.block import Block, rows_by_batch
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.utils.arrays import Array

# A part of which the given columns hold under this fraction of what they hold of another is
# penalised. Its amount is all but unidentified, and would otherwise be huge. A heuristic.
_MIN_RELATIVE_COVERAGE = 1e-3
# How often the amounts and the effects of a new batch are estimated in turn. A heuristic.
_N_EFFECT_ROUNDS = 10


@dataclass(frozen=True, eq=False)
class CountModel:
    basis: Array
    # One for each column.
    dispersions: Array
    # A row for each batch. Without batches, there is one row of ones.
    batch_effects: Array

    def on_columns(self, columns: Array) -> Self:
        return type(self)(
            self.basis[columns], self.dispersions[columns], self.batch_effects[:, columns]
        )

    def unweighted(self) -> Self:
        return replace(self, dispersions=np.ones(len(self.basis)))

    def by_batch(
        self, Y: Observations, batches: Array | None
    ) -> Iterator[tuple[Array, Observations, Array]]:
        """Yield each batch's row positions, its weighted counts, and the basis of their means."""
        Y = Y.with_columns_scaled(1 / self.dispersions)
        for batch, rows in rows_by_batch(batches, len(Y)):
            column_factors = self.batch_effects[batch] / self.dispersions
            yield rows, Y.take(rows), self.basis * column_factors[:, None]

    def amounts(self, Y: Observations, batches: Array | None) -> Array:
        """Return each row's maximum-likelihood amounts."""
        B = np.zeros((len(Y), self.basis.shape[1]))
        for rows, counts, W in self.by_batch(Y, batches):
            exposures = self._exposures(W)
            B[rows] = poisson.fit_amounts(counts, W / exposures) / exposures
        return B

    def posterior_shares(
        self, Y: Observations, batches: Array | None, predicted: Array, prior_counts: float
    ) -> Array:
        """Return each row's shares, shrunk towards those `predicted` from its features."""
        B = np.zeros_like(predicted)
        for rows, counts, W in self.by_batch(Y, batches):
            exposures = self._exposures(W)
            prior = predicted[rows] * exposures
            shares = poisson.posterior_shares(counts, W / exposures, prior, prior_counts)
            B[rows] = shares / exposures
        return row_shares(B)

    def estimate_effects(self, Y: Observations) -> Array:
        """Return the effects (P) of a batch that the fit did not have, from some of its rows."""
        block = Block(Y.with_columns_scaled(1 / self.dispersions))
        effects = np.ones((1, len(self.basis)))
        weighted_basis = self.basis / self.dispersions[:, None]
        for _ in range(_N_EFFECT_ROUNDS):
            B = replace(self, batch_effects=effects).amounts(Y, None)
            imputed_totals = block.Y.imputed(B, weighted_basis).sum(axis=0)
            expected = weighted_basis @ B.sum(axis=0) - imputed_totals
            effects = poisson.best_effects(block.batch_totals, expected)
        return effects[0]

    def _exposures(self, W: Array) -> Array:
        """Return the total count that a unit of each part brings to a row, with any penalty."""
        coverage = self.basis.sum(axis=0)
        penalties = np.maximum(1, _MIN_RELATIVE_COVERAGE * coverage.max() / coverage)
        return W.sum(axis=0) * penalties
