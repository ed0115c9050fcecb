"""A fit in one pass to a y with gaps, which further passes fill with the model's own outputs.

This is the EM algorithm. Z'Z stays as it is, so each further pass sums only Y'Z.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.fit.job import Job
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.targets import checked_entries
from dask_rff.utils.arrays import Array, row_slices

MOST_PASSES = 30
# The passes end once the coefficients move the outputs by less than this share.
_TOLERANCE = 2e-3


def refilled(job: Job, g: Gram, predictor: Predictor) -> Gram:
    """Return the summary in which each gap holds what the predictor gives there."""
    task = partial(_sums, predictor)
    sums = run_pass(Pass("gaps", job.dataset, task, np.add, job.task_size, job.runner.quieter()))
    moments, mixing = g._moments, job.feature_map.mixing
    products, mean = (
        sums[:, 2:] if mixing is None else sums[:, 2:] @ mixing,
        sums[:, 0] / moments.weight,
    )
    yz = products - moments.weight * np.outer(mean, moments.z_mean)
    yy = np.maximum(sums[:, 1] - moments.weight * mean**2, 0)
    return replace(g, _moments=replace(moments, y_mean=mean, yz=yz, yy=yy))


def has_settled(g: Gram, before: Array, after: Array) -> bool:
    S = g._moments.feature_products()
    moved, size = (np.vdot(C @ S, C) for C in (after - before, after))
    return bool(moved <= _TOLERANCE**2 * size)


def _sums(predictor: Predictor, rows: Rows) -> Array:
    """Return, for each output, the sums of w·y and w·y² and then those of w·y·z."""
    Y, gaps = checked_entries(rows.y, nonnegative=False)
    sums, weights = np.zeros((Y.shape[1], 2 + predictor.coef.shape[1])), rows.weights_or_ones()
    for own in row_slices(Y.shape[0], 512):
        Z = predictor.feature_map.transform(rows.X[own])
        filled = Y[own].astype(float) + gaps[own].multiply(Z @ predictor.coef.T).tocsr()
        sums[:, 0] += filled.T @ weights[own]
        sums[:, 1] += (filled**2).T @ weights[own]
        sums[:, 2:] += filled.T @ (Z * weights[own, None])
    return sums
