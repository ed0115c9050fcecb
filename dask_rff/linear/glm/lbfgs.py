"""Preconditioned L-BFGS (Nocedal 1980): the one solver of penalised generalised linear models.

It is built for a convex objective whose every evaluation is a pass over all rows, so it spends
other work to save evaluations. The objective supplies a preconditioner, an approximate inverse
Hessian, which takes the place of L-BFGS's initial matrix and is rebuilt when it goes stale. On a
quadratic, the exact line search costs no further evaluation, and the method is then preconditioned
conjugate gradients.

A caller implements `Objective` and calls `minimise_lbfgs`, as `glm/objective.py` does. A *score* is
the model's linear predictor for one row and output.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dask_rff.utils.arrays import Array

# Multiplies a gradient by an approximate inverse of the Hessian, and returns a new array.
InverseHessian: TypeAlias = Callable[[Array], Array]

# The past steps that L-BFGS remembers by default. A heuristic.
DEFAULT_HISTORY_SIZE = 30
# The preconditioner is stale once the objective has fallen by this share of the total curvature.
# Moving every score by d lowers it by about d²/2 of that, so this is a move of 0.2. A heuristic.
_STALE_DECREASE = 0.02

# The limit on the evaluations of one line search. A heuristic.
_MAX_LINE_SEARCH_STEPS = 12
# The customary constant of Armijo's condition of sufficient decrease.
_ARMIJO_FRACTION = 1e-4
# The approximate Wolfe conditions, after Hager and Zhang (2005): the value may rise by this share
# of itself, and the slope may turn upwards by this share of its size at the start.
_MAX_RELATIVE_RISE = 1e-6
_MAX_SLOPE_REVERSAL = 0.8
# The bounds on the factor by which a rejected step is shortened. Heuristics.
_MIN_BACKTRACK = 0.05
_MAX_BACKTRACK = 0.5


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The objective and its derivatives at one point."""

    point: Array
    value: float
    # Of the same shape as the point.
    gradient: Array
    # For each output, the loss's second derivative by the score, summed over the weighted rows.
    # The solver uses only its sum, the *total curvature*, which must be positive.
    curvature: Array
    # Whatever `Objective.inverse` needs, such as a sample of rows, or None if it was not asked for.
    # The solver only tests it against None.
    sample: Any = None


class Objective(Protocol):
    """A smooth convex function of an array of any shape, with a preconditioner."""

    @property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is constant. If so, the preconditioner is built only once."""

    @property
    def passes_per_inverse(self) -> float:
        """The cost of `inverse`, in evaluations. Its calls are at least that far apart."""

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        """Return the value and the gradient, and a `sample` that is not None if `with_sample`.

        The value may be infinite or NaN after too long a step, which is then shortened.
        """

    def inverse(self, at: Evaluation) -> InverseHessian:
        """Return a symmetric positive definite preconditioner, from an evaluation with a sample."""


@dataclass(frozen=True, eq=False)
class LBFGSResult:
    """Where the solver stopped. It converged if `error` is at most the tolerance."""

    point: Array
    n_evaluations: int
    # The estimated root mean square distance of the scores from the optimal ones, with rows
    # weighted by their curvature: sqrt(g' H⁻¹ g / total curvature), a scaled Newton decrement.
    error: float
    # The point before the last short step, which is taken without evaluating the objective.
    last_accepted_point: Array


class _Correction(NamedTuple):
    """One of L-BFGS's correction pairs, which textbooks call s and y."""

    step: Array
    gradient_change: Array


def minimise_lbfgs(
    objective: Objective,
    start: Array,
    tol: float,
    max_iter: int,
    memory: int = DEFAULT_HISTORY_SIZE,
) -> LBFGSResult:
    """Minimise the objective from the point `start`, remembering the last `memory` steps.

    It stops when the estimated error of the scores is at most `tol`, after `max_iter` evaluations,
    or when rounding error prevents any further decrease. It never warns: the caller can tell these
    apart from the result.
    """
    current = objective.evaluate(start, True)
    n_evaluations = 1
    corrections: deque[_Correction] = deque(maxlen=memory)
    while True:
        if current.sample is not None:
            # The old factor may be most of the memory, so it is released first.
            preconditioner = None
            preconditioner = objective.inverse(current)
            evaluations_at_rebuild = n_evaluations
            value_at_rebuild = current.value
            current = replace(current, sample=None)
            corrections.clear()
        assert preconditioner is not None

        step = -_two_loop_recursion(current.gradient, corrections, preconditioner)
        total_curvature = current.curvature.sum()
        error = float(np.sqrt(abs(np.vdot(current.gradient, step)) / total_curvature))
        if error <= tol:
            # So short a step is safe to take without evaluating it.
            return LBFGSResult(current.point + step, n_evaluations, error, current.point)

        is_stale = value_at_rebuild - current.value > _STALE_DECREASE * total_curvature
        should_rebuild = (
            not objective.is_quadratic
            and is_stale
            and n_evaluations - evaluations_at_rebuild >= objective.passes_per_inverse
        )
        accepted, n_tried = _line_search(
            objective,
            current,
            step,
            with_sample=should_rebuild,
            max_evaluations=max_iter - n_evaluations,
        )
        n_evaluations += n_tried
        if accepted is None:
            return LBFGSResult(current.point, n_evaluations, error, current.point)

        correction = _Correction(
            step=accepted.point - current.point,
            gradient_change=accepted.gradient - current.gradient,
        )
        # The curvature condition, which keeps the estimate of the Hessian positive definite.
        if np.vdot(correction.step, correction.gradient_change) > 0:
            corrections.append(correction)
        current = accepted


def _two_loop_recursion(
    gradient: Array, corrections: Sequence[_Correction], preconditioner: InverseHessian
) -> Array:
    """Return the gradient times L-BFGS's inverse Hessian. The corrections come oldest first."""
    result = gradient.copy()
    alphas = []
    for step, gradient_change in reversed(corrections):
        alpha = np.vdot(step, result) / np.vdot(step, gradient_change)
        result -= alpha * gradient_change
        alphas.append(alpha)

    result = preconditioner(result)
    if corrections:
        # Rescale the preconditioner to match the curvature along the latest step.
        step, gradient_change = corrections[-1]
        predicted_step = preconditioner(gradient_change)
        result *= np.vdot(step, gradient_change) / np.vdot(gradient_change, predicted_step)

    for (step, gradient_change), alpha in zip(corrections, reversed(alphas), strict=True):
        beta = np.vdot(gradient_change, result) / np.vdot(step, gradient_change)
        result += (alpha - beta) * step
    return result


def _line_search(
    objective: Objective, start: Evaluation, step: Array, *, with_sample: bool, max_evaluations: int
) -> tuple[Evaluation | None, int]:
    """Backtrack along `step`. Return an acceptable point or None, and the evaluations spent."""
    max_tries = min(max_evaluations, _MAX_LINE_SEARCH_STEPS)
    for n_tried in range(1, max_tries + 1):
        trial = objective.evaluate(start.point + step, with_sample)
        # The step as it was really taken: rounded, or to a point that a checkpoint stored.
        step = trial.point - start.point
        start_slope = float(np.vdot(start.gradient, step))
        trial_slope = float(np.vdot(trial.gradient, step))
        if not start_slope < 0:
            # The direction does not descend, or the slope is NaN.
            return None, n_tried
        if objective.is_quadratic and start_slope < trial_slope < np.inf:
            return _quadratic_minimum(start, trial, start_slope, trial_slope), n_tried

        rise = trial.value - start.value
        meets_armijo = rise <= _ARMIJO_FRACTION * start_slope
        # Near the optimum the values differ by less than their rounding, and only slopes can tell.
        meets_approximate_wolfe = (
            rise <= _MAX_RELATIVE_RISE * abs(start.value)
            and trial_slope <= -_MAX_SLOPE_REVERSAL * start_slope
        )
        if np.isfinite(trial.gradient).all() and (meets_armijo or meets_approximate_wolfe):
            return trial, n_tried
        step = step * _backtracking_factor(start_slope, rise)
    return None, max_tries


def _backtracking_factor(start_slope: float, rise: float) -> float:
    """Return the share of a rejected step to try next.

    It is the minimum of the parabola that has this slope at 0, and has risen by `rise` at 1.
    """
    is_convex = rise > start_slope
    if not is_convex:
        return _MAX_BACKTRACK
    minimum = start_slope / (2 * (start_slope - rise))
    return float(np.clip(np.nan_to_num(minimum), _MIN_BACKTRACK, _MAX_BACKTRACK))


def _quadratic_minimum(
    start: Evaluation, trial: Evaluation, start_slope: float, trial_slope: float
) -> Evaluation:
    """Return the exact minimum of a quadratic objective on the line through two points.

    The gradient is linear along that line, so it is interpolated and needs no evaluation.
    """
    fraction = start_slope / (start_slope - trial_slope)
    point = start.point + fraction * (trial.point - start.point)
    gradient = start.gradient + fraction * (trial.gradient - start.gradient)
    value = start.value + fraction * start_slope / 2
    return Evaluation(point, value, gradient, start.curvature)
