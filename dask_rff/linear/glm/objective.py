"""The penalised loss of a generalised linear model on features, as an objective for L-BFGS.

Each evaluation is one pass over the rows, through a `Reduction`. So the same code fits all rows in
Dask (`glm/method.py`) and a sample in memory (`glm/hyperparameters.py`).

A *point* is an array of P×(D + 1): for each output, the coefficients of the D features and then the
intercept. The features are z(x) = raw(x) @ mixing, where only Nyström features have a mixing. Tasks
compute only raw(x), so the mixing is applied here: to the coefficients before a pass, and to the
gradient after it.

P is the number of outputs.

This serves `KernelRegressor` and `KernelClassifier`, and the self-tuning models that build on them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.fit.training_rows import ResponseEncoder, TrainingRows
from dask_rff.linear.glm.cost_model import CostModel
from dask_rff.linear.glm.gradient import GradientKernel, GradientSums, GradientTask
from dask_rff.linear.glm.lbfgs import Evaluation, InverseHessian, LBFGSResult, minimise_lbfgs
from dask_rff.linear.glm.preconditioner import Preconditioner, PrioritySample
from dask_rff.numerics.precision import float32_factor_suffices
from dask_rff.numerics.reduction import NamedArrays, Reduction
from dask_rff.utils.arrays import Array, Matrix, Precision

# The rows on which the scores in float32 are compared with those in float64. A heuristic.
_N_PROBE_ROWS = 128
# The largest difference between the two that is accepted. A heuristic, which leaves a margin below
# the 1e-3 that precision="auto" promises.
_MAX_FLOAT32_SCORE_ERROR = 3e-4
# A floor on the mean second derivative of the loss, which underflows if every row is fitted with
# certainty. The solver divides by it.
_MIN_MEAN_CURVATURE = 1e-30


@dataclass(frozen=True)
class GLMProblem:
    """Minimise Σ w ℓ(y, z(x) A + c) + (penalty/2) ‖A‖² over the coefficients A and intercepts c."""

    loss: Loss
    penalty: float
    # Whether c is fitted. If not, it is 0.
    centred: bool = True
    # The root mean square error of the scores z(x) A + c at which to stop.
    tol: float = 1e-4
    # The limit on evaluations of the gradient.
    max_iter: int = 500
    # Whether `penalty` is only a placeholder, until one is chosen on a sample.
    chooses_penalty: bool = False


@dataclass(frozen=True, eq=False)
class GLMFit:
    """The result of a minimisation."""

    # P×D and P, in the units of y.
    coef: Array
    intercept: Array
    # The solver's own result, whose point is for the standardised y.
    lbfgs: LBFGSResult


def _cpu_kernel(feature_map: FeatureMap, precision: Precision) -> GradientKernel:
    return partial(feature_map.back_project, precision=precision)


@dataclass(eq=False)
class GLMObjective:
    """The penalised loss of all rows. It implements the `Objective` of `glm/lbfgs.py`."""

    rows: Reduction[TrainingRows]
    feature_map: FeatureMap
    # `Loss.prepare` gives both the problem's loss and the `responses`, which convert y to the Y of
    # that loss: standardised numbers, or one-hot labels.
    problem: GLMProblem
    responses: ResponseEncoder
    # It also holds the precision of the passes.
    cost_model: CostModel
    # Returns the function with which tasks compute the gradient, on the CPU or on a GPU.
    make_kernel: Callable[[FeatureMap, Precision], GradientKernel] = _cpu_kernel
    # Takes D to a context that sets the threads for factorising D×D matrices.
    factorisation_threads: Callable[[int], AbstractContextManager[object]] = nullcontext
    # Called after each evaluation with the objective per unit of weight, for a progress bar.
    on_evaluation: Callable[[float], None] | None = None
    # A few rows of X from the first preconditioner's sample, for `is_inexact`.
    _probe_rows: Matrix = None

    def minimise(self, warm_start: GLMFit | None = None) -> GLMFit:
        """Run L-BFGS from the best constant model, or from another fit to the same rows."""
        responses = self.responses
        start = self._constant_point() if warm_start is None else warm_start.lbfgs.point
        result = minimise_lbfgs(self, start, self.problem.tol, self.problem.max_iter)
        # Undo the standardisation of y.
        rescaled = result.point * np.reshape(responses.unit, (-1, 1))
        coef = rescaled[:, :-1]
        intercept = rescaled[:, -1] + responses.centre
        return GLMFit(coef, intercept, result)

    def with_precision(self, precision: Precision) -> "GLMObjective":
        """Return the same objective, with its passes in another precision."""
        return replace(self, cost_model=replace(self.cost_model, precision=precision))

    def is_inexact(self, result: LBFGSResult) -> bool:
        """Whether rounding stalled the solver, or float32 gives other scores than float64 does."""
        if result.n_evaluations >= self.problem.max_iter:
            # The solver ran out of passes, which a finer precision would not mend.
            return False
        if result.error > self.problem.tol:
            return True
        raw_map = self.feature_map.raw
        raw_coef = self.feature_map.raw_coefficients(result.point[:, :-1])
        float32_scores = raw_map.project(self._probe_rows, raw_coef, "float32", _N_PROBE_ROWS)
        float64_scores = raw_map.project(self._probe_rows, raw_coef, "float64", _N_PROBE_ROWS)
        return bool(np.abs(float32_scores - float64_scores).max() > _MAX_FLOAT32_SCORE_ERROR)

    @property
    def is_quadratic(self) -> bool:
        return self.problem.loss.is_quadratic

    @property
    def passes_per_inverse(self) -> float:
        return self.cost_model.preconditioner_cost_in_passes

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        """Sum the loss and its gradient in one pass, and add the penalty's."""
        point, sums = self._run_gradient_pass(point, with_sample)
        coef = point[:, :-1]
        penalty = self.problem.penalty

        # Too long a trial step may overflow. The line search then rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            coef_gradient = sums.gradient[:, :-1]
            if self.feature_map.mixing is not None:
                coef_gradient = coef_gradient @ self.feature_map.mixing
            coef_gradient = coef_gradient + penalty * coef
        intercept_gradient = sums.gradient[:, -1] if self.problem.centred else np.zeros(len(coef))
        gradient = np.column_stack([coef_gradient, intercept_gradient])
        value = sums.loss + penalty / 2 * float(np.vdot(coef, coef))

        total_weight = self.responses.weight
        if self.on_evaluation is not None:
            self.on_evaluation(value / total_weight)
        curvature = np.maximum(sums.curvature, _MIN_MEAN_CURVATURE * total_weight)
        return Evaluation(point, value, gradient, curvature, sums.sample)

    def inverse(self, at: Evaluation) -> InverseHessian:
        """Build the preconditioner from the rows that this evaluation sampled."""
        sample: PrioritySample = at.sample
        if self._probe_rows is None:
            stride = max(1, sample.X.shape[0] // _N_PROBE_ROWS)
            # A copy, so that the whole sample can be freed.
            self._probe_rows = sample.X[::stride].copy()

        # The cost model judged float32 by the weights, but counts can have far more curvature.
        hessian_diagonal = at.curvature.mean() / at.point.shape[1]
        is_float32_safe = float32_factor_suffices(self.problem.penalty, hessian_diagonal)
        precision = self.cost_model.factor_precision if is_float32_safe else "float64"
        with self.factorisation_threads(self.feature_map.n_components):
            preconditioner = Preconditioner.build(
                self.feature_map,
                sample,
                at.curvature,
                penalty=self.problem.penalty,
                centred=self.problem.centred,
                precision=precision,
            )
        # A softmax ignores a shift of all its scores, so steps in that direction are removed.
        return lambda gradient: self.problem.loss.minimum_norm(preconditioner(gradient))

    def _constant_point(self) -> Array:
        """Return the point with zero coefficients that predicts the mean, given an intercept."""
        mean = self.responses.mean
        point = np.zeros((len(mean), self.feature_map.n_components + 1))
        if self.problem.centred:
            point[:, -1] = self.problem.loss.link(mean)
        return point

    def _run_gradient_pass(self, point: Array, with_sample: bool) -> tuple[Array, GradientSums]:
        """Return the point that was evaluated and its sums, from a pass or from a checkpoint.

        The point is stored with the sums. If a machine with other cores wrote the checkpoint, its
        point differs from this one in the last bits, and the solver must continue from that.
        """
        task = self._gradient_task(point, with_sample)
        merge = partial(GradientSums.merge, sample_size=task.sample_size)

        def to_arrays(sums: GradientSums) -> NamedArrays:
            return {"point": point, **sums.to_arrays()}

        arrays = self.rows.reduce_to_arrays("gradient", task, merge, to_arrays)
        return arrays["point"], GradientSums.from_arrays(arrays)

    def _gradient_task(self, point: Array, with_sample: bool) -> GradientTask:
        """Return the function that a pass at this point applies to each task's rows."""
        raw_map = self.feature_map.raw
        precision = self.cost_model.precision
        coef = point[:, :-1]
        # If no output's curvature varies between rows, their Hessians are proportional.
        is_curvature_constant = self.is_quadratic or not coef.any()
        return GradientTask(
            loss=self.problem.loss,
            responses=self.responses,
            kernel=self.make_kernel(raw_map, precision),
            amplitude=raw_map.amplitude,
            precision=precision,
            coef=self.feature_map.raw_coefficients(coef),
            intercept=point[:, -1],
            sample_size=self.cost_model.sample_size if with_sample else 0,
            shares_factor=is_curvature_constant or not self.cost_model.allows_factor_per_score,
        )
