"""The coefficients that minimise a penalised loss, by passes over pieces of the rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.fit.pieces import Piece, Responses
from dask_rff.linear.glm.gradient import GradientTask, Sums, merge_sums
from dask_rff.linear.glm.lbfgs import Descent, Evaluation, Inverse, descend
from dask_rff.linear.glm.preconditioner import Preconditioner
from dask_rff.linear.glm.schedule import Tactics
from dask_rff.numerics.precision import float32_factor_suffices
from dask_rff.utils.arrays import Array, Matrix, Precision

_PROBED_ROWS = 128
_TYPES: tuple[Precision, ...] = ("float32", "float64")


@dataclass(frozen=True)
class Problem:
    """Σ w ℓ(y, z(x) A + c) + (penalty/2) ‖A‖², where c is 0 unless the model is `centred`."""

    loss: Loss
    penalty: float
    centred: bool = True
    tol: float = 1e-4
    max_iter: int = 500
    # Whether the penalty is only a guess, until one is chosen on a sample.
    finds_penalty: bool = False


class Passes:
    """Passes over pieces in memory. For rows that stay with the workers, a fit overrides these."""

    def __init__(self, pieces: Sequence[Piece], each: Callable[..., Iterable[Any]] = map) -> None:
        self._pieces, self._each = pieces, each

    def run(self, name: str, function: Callable[[Piece], Any], merge: Any) -> Any:
        return reduce(merge, self._each(function, self._pieces))

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> Any:
        return partial(feature_map.back_project, precision=precision)

    def recorded(self, point: Array, run: Callable[[], Sums]) -> tuple[Array, Sums]:
        """Return the next gradient pass's point and sums, which a checkpoint may have stored."""
        return point, run()

    def on_driver(self, order: int) -> AbstractContextManager[Any]:
        """Return the context in which matrices of this order are factorised."""
        return nullcontext()

    def report(self, loss: float) -> None:
        """Take note of the mean loss after a pass."""


@dataclass(frozen=True, eq=False)
class Minimum:
    # In the units of y: P×D, and P.
    coef: Array
    intercept: Array
    descent: Descent


@dataclass(eq=False)
class Objective:
    """The penalised loss of all rows, at points of P×(D + 1) whose last column is the intercept.

    The problem's loss has been posed, which gave the `responses`.
    """

    passes: Passes
    feature_map: FeatureMap
    problem: Problem
    responses: Responses
    tactics: Tactics
    # A few rows on which to compare the precisions.
    probe: Matrix = None

    def minimum(self, start: Minimum | None = None) -> Minimum:
        """Descend from the best constant, or from the minimum of a problem on the same rows."""
        responses, problem = self.responses, self.problem
        point = np.zeros((len(responses.mean), self.feature_map.n_components + 1))
        point[:, -1] = problem.loss.link(responses.mean) if problem.centred else 0.0
        found = descend(
            self, start.descent.point if start else point, problem.tol, problem.max_iter
        )
        scaled = found.point * np.reshape(responses.unit, (-1, 1))
        return Minimum(scaled[:, :-1], scaled[:, -1] + responses.centre, found)

    def in_precision(self, precision: Precision) -> "Objective":
        return replace(self, tactics=replace(self.tactics, precision=precision))

    def is_inexact(self, found: Descent) -> bool:
        """Whether rounding stopped the descent, or float32 gives other scores than float64."""
        if found.n_evaluations >= self.problem.max_iter:
            return False
        raw, coef = self.feature_map.raw, self.feature_map.raw_coefficients(found.point[:, :-1])
        single, double = (raw.project(self.probe, coef, t, _PROBED_ROWS) for t in _TYPES)
        return found.error > self.problem.tol or bool(np.abs(single - double).max() > 3e-4)

    @property
    def is_quadratic(self) -> bool:
        return self.problem.loss.is_quadratic

    @property
    def passes_per_inverse(self) -> float:
        return self.tactics.passes_per_inverse

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        point, sums = self.passes.recorded(point, partial(self._sums, point, with_sample))
        coef, mixing, penalty = point[:, :-1], self.feature_map.mixing, self.problem.penalty
        with np.errstate(over="ignore", invalid="ignore"):
            own = sums.gradient[:, :-1] if mixing is None else sums.gradient[:, :-1] @ mixing
            intercepts = sums.gradient[:, -1] if self.problem.centred else np.zeros(len(own))
            gradient = np.column_stack([own + penalty * coef, intercepts])
        value = sums.value + penalty / 2 * float(np.vdot(coef, coef))
        self.passes.report(value / self.responses.weight)
        curvature = np.maximum(sums.curvature, 1e-30 * self.responses.weight)
        return Evaluation(point, value, gradient, curvature, sums.sample)

    def inverse(self, at: Evaluation) -> Inverse:
        if self.probe is None:
            self.probe = at.sample.X[:: max(1, at.sample.X.shape[0] // _PROBED_ROWS)].copy()
        # Counts can have far more curvature than the weights let the plan foresee.
        diagonal, penalty = at.curvature.mean() / at.point.shape[1], self.problem.penalty
        is_safe = float32_factor_suffices(penalty, diagonal)
        settings = penalty, self.problem.centred, self.tactics.factor_type if is_safe else "float64"
        with self.passes.on_driver(self.feature_map.n_components):
            divide = Preconditioner.of(self.feature_map, at.sample, at.curvature, *settings)
        return lambda gradient: self.problem.loss.normalised(divide(gradient))

    def _sums(self, point: Array, with_sample: bool) -> Sums:
        raw, tactics = self.feature_map.raw, self.tactics
        # One factor serves all outputs for as long as their curvatures are alike.
        is_constant = self.is_quadratic or not point[:, :-1].any()
        task = GradientTask(
            self.problem.loss,
            self.responses,
            self.passes.back_projector(raw, tactics.precision),
            raw.amplitude,
            tactics.precision,
            coef=self.feature_map.raw_coefficients(point[:, :-1]),
            intercept=point[:, -1],
            sample_size=tactics.sample_size * with_sample,
            is_shared=is_constant or not tactics.has_room_for(len(point)),
        )
        return self.passes.run("gradient", task, partial(merge_sums, task.sample_size))
