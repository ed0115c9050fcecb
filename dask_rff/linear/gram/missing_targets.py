"""The E-step of the EM algorithm, for a least-squares model whose y has missing values.

The first pass over the rows takes the missing entries of Y as zero. `OnePassMethod` then alternates
between solving (the M-step) and `impute`, which replaces those entries by the model's predictions
(Dempster, Laird and Rubin 1977). Z'Z does not depend on Y, so each further pass sums only the
terms of the summary that do, at O(N·D·P).

A *summary* is the means and cross-products of some rows' features and targets (a `Gram`). There are
N rows, D features and P outputs.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.features.base import FeatureMap
from dask_rff.fit.job import Job
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.targets import split_missing_values
from dask_rff.utils.arrays import Array, row_slices

# The limit on EM iterations, each of which reads all rows. A heuristic.
MAX_EM_PASSES = 30
# EM stops once an iteration changes the fitted values by less than this, relative to their norm.
# A heuristic.
_RELATIVE_TOLERANCE = 2e-3
# The rows whose features a task holds at once. A heuristic.
_BLOCK_ROWS = 512

# A task returns one array with a row for each output. These are its columns.
_SUM_Y = 0  # Σ w y
_SUM_Y_SQUARED = 1  # Σ w y²
_SUM_YZ = slice(2, None)  # Σ w y z, with a column for each raw feature


def impute(job: Job, summary: Gram, coef: Array) -> Gram:
    """Return the summary of the rows with each missing y replaced by z(x) @ coef.T. One pass.

    `coef` is P×D. There is no intercept, since only the NMF models accept missing targets.
    """
    feature_map = job.feature_map
    task = partial(_sum_imputed_targets, feature_map.raw, feature_map.raw_coefficients(coef))
    reduction = DaskReduction[Rows](job.dataset, job.task_size, job.runner.quieter())
    sums: Array = reduction.reduce("impute", task, np.add)

    cross_products = sums[:, _SUM_YZ]
    if feature_map.mixing is not None:
        # Tasks sum the raw features. The map's last linear step is applied once, to the totals.
        cross_products = cross_products @ feature_map.mixing

    # A summary holds its sums about the means.
    moments = summary._moments
    y_mean = sums[:, _SUM_Y] / moments.weight
    yz = cross_products - moments.weight * np.outer(y_mean, moments.z_mean)
    yy = np.maximum(sums[:, _SUM_Y_SQUARED] - moments.weight * y_mean**2, 0)
    return replace(summary, _moments=replace(moments, y_mean=y_mean, yz=yz, yy=yy))


def has_converged(summary: Gram, previous_coef: Array, coef: Array) -> bool:
    """Whether the fitted values have all but stopped changing, by ‖Z C'‖² = trace(C S C')."""
    S = summary._moments.feature_products()
    change = coef - previous_coef
    squared_change = np.vdot(change @ S, change)
    squared_norm = np.vdot(coef @ S, coef)
    return bool(squared_change <= _RELATIVE_TOLERANCE**2 * squared_norm)


def _sum_imputed_targets(raw_map: FeatureMap, raw_coef: Array, rows: Rows) -> Array:
    """Return one task's sums, P×(2 + D), in the columns that are named above."""
    # Y has zeros in place of the missing values, and the mask is sparse.
    Y, is_missing = split_missing_values(rows.y, nonnegative=False)
    weights = rows.weights_or_ones()
    n_rows, n_outputs = Y.shape
    sums = np.zeros((n_outputs, _SUM_YZ.start + raw_coef.shape[1]))
    for block in row_slices(n_rows, _BLOCK_ROWS):
        Z = raw_map.transform(rows.X[block])
        imputed = is_missing[block].multiply(Z @ raw_coef.T).tocsr()
        completed = Y[block].astype(float) + imputed
        sums[:, _SUM_Y] += completed.T @ weights[block]
        sums[:, _SUM_Y_SQUARED] += (completed**2).T @ weights[block]
        sums[:, _SUM_YZ] += completed.T @ (Z * weights[block, None])
    return sums
