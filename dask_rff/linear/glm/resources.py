"""The precision, memory and cache of a fit by gradient passes, each of which reads all rows.

`glm/method.py` asks for these before any row is read, to refuse a job that cannot fit, and again
once the feature map is fitted. The *driver* is the process that called `fit`. A *mixing* is the
last linear step of a feature map, such as the whitening of Nyström features.

This serves `KernelRegressor` and `KernelClassifier`. There are N rows and D features.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dask_rff.engine.dataset import row_bytes
from dask_rff.engine.memory import Budget, MemoryNeeds, free_memory
from dask_rff.features.transformer import MIXING_MATRICES
from dask_rff.fit.job import ASSUMED_CLASSES, Job
from dask_rff.linear.glm.cost_model import (
    MAX_CACHED_FEATURE_BYTES,
    MAX_CACHED_ROW_BYTES,
    CostModel,
    feature_flops,
)
from dask_rff.linear.glm.lbfgs import DEFAULT_HISTORY_SIZE
from dask_rff.linear.glm.preconditioner import HESSIAN_BLOCK_ROWS
from dask_rff.numerics.precision import float32_gradient_suffices
from dask_rff.utils.arrays import Precision
from dask_rff.utils.caching import cached_property

# Below this many operations a pass takes milliseconds even in float64. A heuristic.
MIN_FLOPS_FOR_FLOAT32 = 1e9
# The squared norm of the error in z that a unit error in each raw feature is taken to cause,
# unless a mixing makes it larger. A heuristic.
_MIN_ERROR_GAIN = 2.0
# The N that is planned for until the rows have been counted. A guess.
_ASSUMED_ROWS = 10**7

_FLOAT64_BYTES = 8
# The rest are estimates of working memory.
# Arrays of the size of the coefficients that a task holds.
_N_TASK_COEF_ARRAYS = 4
# Those that the driver holds, beside two for each step that L-BFGS remembers.
_N_DRIVER_COEF_ARRAYS = 10
# The rows of Z that a task holds at once.
_STRIP_ROWS = 192
# A task's batches of scores and of their derivatives.
_SCORE_BUFFER_BYTES = 2**23
# What a task holds for each row beside X and y: its weight, and its priority for sampling.
_ROW_OVERHEAD_BYTES = 48
# What the preconditioner's sample holds for each row beside X.
_SAMPLED_ROW_OVERHEAD_BYTES = 24
# For each entry of a block of sampled features: the block and its scaled copies.
_HESSIAN_BLOCK_ENTRY_BYTES = 20


def choose_gradient_precision(job: Job, tol: float) -> Precision:
    """Return the precision of passes that must bring the scores within `tol` of the optimum.

    "auto" is float32 for a large job whose penalty outweighs the rounding error. A mixing amplifies
    that error, so the answer may change to float64 once the map is fitted.
    """
    if job.options.precision:
        return job.options.precision
    workload = job.workload
    n_components = job.map_spec.n_components
    n_rows = workload.dataset.n_rows or math.inf
    flops = n_rows * n_components * feature_flops(workload.n_inputs)
    if flops <= MIN_FLOPS_FOR_FLOAT32 or not job.map_spec.tries_float32:
        return "float64"

    error_gain = _MIN_ERROR_GAIN
    mixing = job.feature_map.mixing if job.features.__sklearn_is_fitted__() else None
    if mixing is not None:
        error_gain = max(error_gain, float(np.vdot(mixing, mixing)))
    # Features have a norm of about 1, so this is a typical diagonal entry of the Hessian.
    hessian_diagonal = workload.total_weight / n_components
    is_safe = float32_gradient_suffices(job.penalty, tol, error_gain, hessian_diagonal)
    return "float32" if is_safe else "float64"


class CachePlan(NamedTuple):
    """What stays in memory between passes."""

    # "features" is the rows and their Z. With None, every pass reads the input again.
    contents: Literal["features", "rows"] | None
    n_bytes: int


@dataclass(frozen=True, eq=False)
class Resources:
    """What gradient passes over the rows of this job need, in this precision."""

    job: Job
    precision: Precision

    @cached_property
    def cost_model(self) -> CostModel:
        """The job's sizes, with a guess for any that only the rows can tell."""
        job = self.job
        n_outputs = job.n_outputs or ASSUMED_CLASSES
        is_binary = job.targets.labels and n_outputs == 2
        return CostModel(
            n_rows=job.workload.dataset.n_rows or _ASSUMED_ROWS,
            n_inputs=job.workload.n_inputs,
            n_components=job.workload.n_components,
            n_scores=1 if is_binary else n_outputs,
            has_mixing=bool(job.map_spec.mixing_order),
            precision=self.precision,
            penalty=job.penalty,
            total_weight=job.workload.total_weight,
        )

    @cached_property
    def budget(self) -> Budget:
        """The memory of the tasks and of the driver. Raises MemoryError if the job cannot fit."""
        sizes = self.cost_model
        D = sizes.n_components
        coef_bytes = _FLOAT64_BYTES * sizes.n_scores * (D + 1)
        sampled_x_bytes = min(_FLOAT64_BYTES * sizes.n_inputs, self._x_row_bytes)
        sample_bytes = sizes.sample_size * (sampled_x_bytes + _SAMPLED_ROW_OVERHEAD_BYTES)
        strip_bytes = _FLOAT64_BYTES * _STRIP_ROWS * D
        block_bytes = _HESSIAN_BLOCK_ENTRY_BYTES * HESSIAN_BLOCK_ROWS * D
        lbfgs_bytes = (2 * DEFAULT_HISTORY_SIZE + _N_DRIVER_COEF_ARRAYS) * coef_bytes
        map_bytes = self.job.map_bytes
        needs = MemoryNeeds(
            partial=coef_bytes + sample_bytes,
            buffers=_N_TASK_COEF_ARRAYS * coef_bytes + strip_bytes + _SCORE_BUFFER_BYTES,
            driver=self._matrix_bytes + block_bytes + lbfgs_bytes + 2 * sample_bytes + map_bytes,
            per_row=self._x_row_bytes + 2 * self._y_row_bytes + _ROW_OVERHEAD_BYTES,
            shared=map_bytes,
        )
        return self.job.budget(needs)

    @cached_property
    def cache_plan(self) -> CachePlan:
        """Cache the features if they are costly and fit, or else the rows if those fit."""
        budget = self.budget
        weight_bytes = _FLOAT64_BYTES
        rows_bytes = self.cost_model.n_rows * (self._x_row_bytes + self._y_row_bytes + weight_bytes)
        feature_bytes = self.cost_model.feature_bytes
        if budget.n_workers:
            # A cluster's workers manage the cache themselves, and spill it if they must.
            spare_bytes = math.inf
        else:
            spare_bytes = (free_memory() - budget.driver_bytes - budget.worker_bytes) / 2

        # Features that need no matrix product, or that a GPU computes, are cheap to recompute.
        are_features_costly = self.job.map_spec.n_weights > 0 and self.job.options.device == "cpu"
        total_bytes = feature_bytes + rows_bytes
        features_fit = feature_bytes <= MAX_CACHED_FEATURE_BYTES and total_bytes <= spare_bytes
        if are_features_costly and features_fit:
            return CachePlan("features", int(total_bytes))
        n_processes = max(budget.n_workers, 1)
        if rows_bytes <= min(MAX_CACHED_ROW_BYTES * n_processes, spare_bytes):
            return CachePlan("rows", int(rows_bytes))
        return CachePlan(None, 0)

    @property
    def _matrix_bytes(self) -> float:
        """The peak size of the driver's D×D matrices: the Cholesky factors, and any mixing."""
        sizes = self.cost_model
        factor_itemsize = np.dtype(sizes.factor_precision).itemsize
        entry_bytes: float = factor_itemsize
        if sizes.has_mixing:
            # The mixing is computed before any factor exists. Afterwards it is held in float64,
            # and again in the type of the factor.
            while_computing = _FLOAT64_BYTES * MIXING_MATRICES
            entry_bytes = max(while_computing, _FLOAT64_BYTES + 2 * factor_itemsize)
        if sizes.allows_factor_per_score:
            entry_bytes += factor_itemsize * (sizes.n_scores - 1)
        return entry_bytes * sizes.n_components**2

    @property
    def _x_row_bytes(self) -> float:
        """The size of one row of X as tasks hold it, which is after any encoding."""
        if self.job.encoder.encoder is not None:
            return _FLOAT64_BYTES * self.cost_model.n_inputs
        return row_bytes(self.job.dataset.X)

    @property
    def _y_row_bytes(self) -> int:
        """The size of one row of y. A label is held as the number of its class."""
        return _FLOAT64_BYTES * (1 if self.job.targets.labels else self.cost_model.n_scores)
