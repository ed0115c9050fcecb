"""The fraction of the deviance, or of the variance, that a factorisation explains.

Both are measured from the model that gives every row the same composition, or the same values.
They take one pass, and neither makes a sparse Y dense. Y is n×P, and its model is B W'.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import xlogy

from dask_rff.engine.rows import Rows
from dask_rff.factors.basis import MIN_ENTRY, TINY, normalise_columns
from dask_rff.factors.from_rows import squared
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array

# Takes the rows of a task to weighted counts with their B and W, in one group for each batch.
FittedCounts: TypeAlias = Callable[[Rows], Iterable[tuple[Observations, Array, Array]]]

# Stands in for a zero total of a row's predictions.
_MIN_PREDICTED_TOTAL = 1e-30
# A null deviance below this fraction of the total count is taken for rounding error.
_MIN_NULL_DEVIANCE = 1e-9


class _DevianceSums(NamedTuple):
    """Weighted sums over some rows of counts."""

    half_deviance: float
    # Σ y log(y / row total), the log likelihood of the saturated multinomial model.
    saturated_log_likelihood: float
    n_missing: int
    column_totals: Array
    # For each column, the total depth of the rows in which it is observed. A row's depth is its
    # total count, with what the model expects of its missing entries.
    column_exposures: Array

    def plus(self, other: "_DevianceSums") -> "_DevianceSums":
        return _DevianceSums._make(map(add, self, other))


def explained_deviance(rows: Reduction[Rows], fitted_counts: FittedCounts) -> float:
    """Return 1 - deviance / null deviance, given each row's total.

    It takes one pass, or two if Y has missing entries. It is 0 if the null model is exact.
    """
    sums = rows.reduce("score", partial(_task_sums, fitted_counts, None), _DevianceSums.plus)
    column_rates = sums.column_totals / np.maximum(sums.column_exposures, TINY)
    null_basis = normalise_columns(column_rates[:, None])

    if sums.n_missing:
        # A row's missing entries change the null shares of its other entries.
        summarise = partial(_task_sums, fitted_counts, null_basis)
        null_half_deviance = rows.reduce("score", summarise, _DevianceSums.plus).half_deviance
    else:
        [null_log_likelihood] = sums.column_totals @ np.log(null_basis)
        null_half_deviance = sums.saturated_log_likelihood - null_log_likelihood

    if null_half_deviance > _MIN_NULL_DEVIANCE * sums.column_totals.sum():
        return float(1 - sums.half_deviance / null_half_deviance)
    return 0.0


def _task_sums(fitted_counts: FittedCounts, null_basis: Array | None, rows: Rows) -> _DevianceSums:
    """Score the rows of one task, by the fitted model or else by the null model of this basis."""
    groups = fitted_counts(rows)
    if null_basis is not None:
        groups = ((Y, np.ones((len(Y), 1)), null_basis) for Y, _, _ in groups)
    nothing = _DevianceSums(0.0, 0.0, 0, np.zeros(1), np.zeros(1))
    return reduce(_DevianceSums.plus, (_deviance_sums(*group) for group in groups), nothing)


def _deviance_sums(Y: Observations, B: Array, W: Array) -> _DevianceSums:
    """Score counts by B W', scaled to each row's observed total."""
    B = np.maximum(B, MIN_ENTRY)
    B /= np.maximum(Y.observed_totals(B, W), _MIN_PREDICTED_TOTAL)[:, None]
    depths = Y.row_totals * (B @ W.sum(axis=0))
    counts = Y.values.astype(float)
    # This is Σ y log(row total), which turns the shares in each logarithm into counts.
    totals_term = xlogy(Y.row_totals, Y.row_totals).sum()
    return _DevianceSums(
        half_deviance=Y.ratio_sums(B, W).log_ratio_sum - totals_term,
        saturated_log_likelihood=xlogy(counts.data, counts.data).sum() - totals_term,
        n_missing=Y.missing.nnz,
        column_totals=counts.sum(axis=0),
        column_exposures=depths.sum() - Y.missing.T @ depths,
    )


def explained_variance(
    rows: Reduction[Rows], read: Callable[[Rows], Observations], W: Array
) -> float:
    """Return 1 - residual sum of squares / sum of squares about the columns' means."""
    sums = rows.reduce("score", partial(_square_sums, read, W), add)
    residual_squares, squares = sums[:2]
    totals, weights = np.split(sums[2:], 2)
    null_squares = squares - np.sum(totals**2 / np.maximum(weights, TINY))
    if null_squares > _MIN_NULL_DEVIANCE * squares:
        return float(1 - residual_squares / null_squares)
    return 0.0


def _square_sums(read: Callable[[Rows], Observations], W: Array, rows: Rows) -> Array:
    """Return the residual and the total sum of squares, then each column's total and weight."""
    Y = read(rows)
    weights = np.ones(len(Y)) if rows.weights is None else rows.weights
    weighted = Y.weighted(weights, is_poisson=False)
    residual_squares = squared.block_statistics(W, Block(weighted)).loss
    column_weights = weights.sum() - Y.missing.T @ weights
    return np.r_[residual_squares, weighted.sum_of_squares, Y.values.T @ weights, column_weights]
