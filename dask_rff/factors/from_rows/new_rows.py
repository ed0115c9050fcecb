"""What a fitted `KernelNMF` computes from rows whose outputs Y are known: amounts, and a score.

W (P×Q) is the fitted basis. `amounts_predictor` gives each row's amounts of the parts, B (n×Q),
from X alone. For counts those are shares, and the model of a row is its total times B W'.

`estimators/kernel_nmf.py` calls this. P is the number of columns of Y.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from dask_rff.engine.rows import Rows
from dask_rff.factors.basis import MIN_ENTRY, TINY, normalise_columns
from dask_rff.factors.from_rows import poisson, squared
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array, Matrix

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


def posterior_amounts(
    amounts_predictor: Predictor, W: Array, prior_counts: float | None, rows: Rows
) -> Array:
    """Return amounts (n×Q) that follow each row's own Y, shrunk towards the prediction from X.

    `prior_counts` is the strength of that prediction for counts, and None for the squared loss.
    """
    Y = Observations.of(rows.y, as_counts=prior_counts is not None)
    predicted = amounts_predictor.scores(rows.X)
    if prior_counts is None:
        return squared.shrunken_amounts(Y, W, predicted)
    return poisson.posterior_shares(Y, W, predicted, prior_counts)


def explained_deviance(rows: Reduction[Rows], amounts_predictor: Predictor, W: Array) -> float:
    """Return 1 - deviance / null deviance, where the null model gives all rows the same shares.

    It takes one pass, or two if Y has missing entries. It is 0 if the null model is exact.
    """
    summarise = partial(_deviance_sums, amounts_predictor.scores, W)
    sums = rows.reduce("score", summarise, _DevianceSums.plus)
    column_rates = sums.column_totals / np.maximum(sums.column_exposures, TINY)
    null_basis = normalise_columns(column_rates[:, None])

    if sums.n_missing:
        # A row's missing entries change the null shares of its other entries.
        summarise = partial(_deviance_sums, _unit_amounts, null_basis)
        null_half_deviance = rows.reduce("score", summarise, _DevianceSums.plus).half_deviance
    else:
        [null_log_likelihood] = sums.column_totals @ np.log(null_basis)
        null_half_deviance = sums.saturated_log_likelihood - null_log_likelihood

    if null_half_deviance > _MIN_NULL_DEVIANCE * sums.column_totals.sum():
        return float(1 - sums.half_deviance / null_half_deviance)
    return 0.0


def _unit_amounts(X: Matrix) -> Array:
    return np.ones((X.shape[0], 1))


def _deviance_sums(amounts_of: Callable[[Matrix], Array], W: Array, rows: Rows) -> _DevianceSums:
    """Score the rows of one task, with predictions scaled to each row's observed total."""
    Y = Observations.of(rows.y, as_counts=True).weighted(rows.weights, is_poisson=True)
    B = np.maximum(amounts_of(rows.X), MIN_ENTRY)
    B /= np.maximum(Y.observed_totals(B, W), _MIN_PREDICTED_TOTAL)[:, None]
    depths = Y.row_totals * B.sum(axis=1)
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
