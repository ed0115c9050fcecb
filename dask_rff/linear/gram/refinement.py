"""Iterative refinement of a model that was solved from a rounded summary (Wilkinson 1963).

A rounded S = Z'Z may be too coarse for a small penalty, and still be an excellent preconditioner.
A pass in float64 gives the exact gradient at the coefficients C, at O(N·D·P) and not O(N·D²):

    G = (Y - Z C')' Z.

The summary's G0 = Y'Z is then replaced by G + C S, so that its own gradient at C is the exact one.
Solving it again is a Newton step, for any solver. `OnePassMethod` repeats that until C settles.

A *summary* is the means and cross-products of some rows' features and targets (a `Gram`). There are
N rows, D features and P outputs.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.features.routes.base import BackProjector
from dask_rff.fit.job import Job
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.equations import exceeds
from dask_rff.numerics.precision import REFINABLE_NOISE
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, dense

# Each pass divides the error by at least 1 / REFINABLE_NOISE, so these are enough for any start.
MAX_PASSES = 4
# After a step of this size, relative to the fitted values, the error is at most a tenth of it.
_MAX_LAST_STEP = 2e-3

# A task returns one array, with a row for each output's residual r and a last row for r = 1.
_SUM = 0  # Σ w r
_SUM_OF_SQUARES = 1  # Σ w r²
_CROSS_PRODUCTS = slice(2, None)  # Σ w r z, with a column for each raw feature


def can_refine(summary: Gram, penalty: float) -> bool:
    """Whether the summary's rounding error is small enough for the refinement to converge fast."""
    moments = summary._moments
    return exceeds(moments.centred_products(), penalty, moments.noise / REFINABLE_NOISE)


def corrected(job: Job, summary: Gram, coef: Array) -> Gram:
    """Return the summary whose gradient and squared errors at `coef` are exact. One pass."""
    moments = summary._moments
    feature_map = job.feature_map
    task = partial(
        _sum_residuals,
        job.route.back_projector(feature_map.raw, "float64"),
        summary._targets,
        feature_map.raw_coefficients(coef),
        moments.y_mean - coef @ moments.z_mean,
    )
    reduction = DaskReduction[Rows](job.dataset, job.task_size, job.runner.quieter())
    sums: Array = reduction.reduce("refine", task, np.add)

    cross_products = sums[:, _CROSS_PRODUCTS]
    if feature_map.mixing is not None:
        # Tasks sum the raw features. The map's last linear step is applied once, to the totals.
        cross_products = cross_products @ feature_map.mixing
    z_mean = cross_products[-1] / moments.weight
    residual_sums = sums[:-1, _SUM]
    gradient = cross_products[:-1] - np.outer(residual_sums, z_mean)
    rss = sums[:-1, _SUM_OF_SQUARES] - residual_sums**2 / moments.weight

    fitted_products = coef @ moments.centred_products()
    yz = gradient + fitted_products
    yy = np.maximum(rss + np.vecdot(coef, yz + gradient), 0)
    return replace(summary, _moments=replace(moments, z_mean=z_mean, yz=yz, yy=yy))


def has_converged(summary: Gram, previous_coef: Array, coef: Array) -> bool:
    """Whether the last step was small beside the variation of the fitted values."""
    S = summary._moments.centred_products()
    step = coef - previous_coef
    return bool(np.vdot(step @ S, step) <= _MAX_LAST_STEP**2 * np.vdot(coef @ S, coef))


def _sum_residuals(
    back_project: BackProjector, targets: Targets, raw_coef: Array, intercept: Array, rows: Rows
) -> Array:
    """Return one task's sums, (P + 1)×(2 + D), in the columns that are named above."""
    Y, _ = targets.responses(rows.y)
    weights = rows.weights_or_ones()
    n_outputs, n_features = raw_coef.shape
    sums = np.zeros((n_outputs + 1, _CROSS_PRODUCTS.start + n_features))

    def weighted_residuals(strip: slice, scores: Array) -> Array:
        residuals = np.ones(scores.shape)
        residuals[:, :-1] = dense(Y[strip]) - scores[:, :-1] - intercept
        sums[:, _SUM] += weights[strip] @ residuals
        sums[:, _SUM_OF_SQUARES] += weights[strip] @ np.square(residuals)
        return weights[strip, None] * residuals

    padded_coef = np.pad(raw_coef, ((0, 1), (0, 0)))
    sums[:, _CROSS_PRODUCTS] = back_project(rows.X, padded_coef, weighted_residuals)
    return sums
