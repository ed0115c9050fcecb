"""The solver "als": variable projection (Golub and Pereyra 1973) for Y' ≈ W C Z'.

For a given basis W (P×Q), the objective f of `problem.py` is convex in the coefficients C. Putting
in the optimal C leaves a function of W alone. Plain alternation would zigzag along its flat
valleys, so each step on W is a short run of L-BFGS-B instead.

L-BFGS-B can keep W non-negative, but cannot fix the scale of its columns. So it moves an unscaled
matrix, which is rescaled to the constraint inside f.

This is part of NMF with covariates and the squared loss. The *basis* W has a column for each of the
Q parts, and Q is the rank. There are D features and P columns of Y.

This serves `SignedNMF`, `KernelNMF` and their classifiers, under the squared loss.
"""

from typing import NamedTuple, Protocol

import numpy as np
import scipy.optimize

from dask_rff.factors.from_gram.problem import Problem, Solution
from dask_rff.utils.arrays import Array

# The iterations of L-BFGS-B that make one step of `objective_history_`. A heuristic.
_ITERATIONS_PER_STEP = 40
# A gradient below this fraction of f is taken for rounding error. A heuristic.
_GRADIENT_TOLERANCE = 1e-9
# f is a difference of terms as large as ‖Y‖², so its rounding error is about this fraction of that.
_CANCELLATION_ERROR = 1e-14


class Profile(NamedTuple):
    """The terms of f that involve C, at the optimal C for one basis W."""

    # How much lower f is there than at C = 0.
    decrease: float
    # (G0 - W C S) C' (P×Q), which is half the gradient of that decrease in W.
    half_gradient: Array


class CoefficientSolver(Protocol):
    """Solves the convex problem in C that remains once the basis W is given."""

    # The relative accuracy of `profile`. A smaller fall of f is not worth another iteration on W.
    tolerance: float
    # The length of the first trial move of W, as a fraction of its largest entry.
    first_step_size: float

    def optimal_coef(self, W: Array) -> Array:
        """Return the C (Q×D) that minimises f."""

    def profile(self, W: Array) -> Profile:
        """Return what the optimal C does to f. This may be cheaper than finding that C."""


class VariableProjection:
    """Minimises f over W and C. `y_squares` is ‖Y‖²."""

    def __init__(self, coef_solver: CoefficientSolver, y_squares: float, problem: Problem) -> None:
        self._coef_solver = coef_solver
        self._y_squares = y_squares
        self._problem = problem

    def solve(self, start: Array) -> Solution:
        """Descend from a starting basis (P×Q). No step raises f."""
        problem = self._problem
        W = start / problem.column_scales(start)
        objective, gradient = self._objective_and_gradient(W)
        history: list[float] = []
        converged = False
        while not converged and len(history) < problem.max_iter:
            previous = objective
            if problem.constraint != "fixed" and not self._is_stationary(W, objective, gradient):
                candidate = self._run_lbfgs(W, objective)
                candidate_objective, candidate_gradient = self._objective_and_gradient(candidate)
                if candidate_objective < objective:
                    W = candidate
                    objective = candidate_objective
                    gradient = candidate_gradient
            history.append(objective)
            converged = objective == previous or problem.has_converged(previous, objective)
        return Solution(W, self._coef_solver.optimal_coef(W), history, converged)

    def _is_stationary(self, W: Array, objective: float, gradient: Array) -> bool:
        """Whether the projected gradient is no more than rounding error."""
        # An entry at zero can only rise, so only a negative gradient counts there.
        projected_gradient = np.where(W > 0, np.abs(gradient), -gradient)
        possible_decrease = projected_gradient.max() * W.max()
        rounding_error = _GRADIENT_TOLERANCE * objective + _CANCELLATION_ERROR * self._y_squares
        return bool(objective == 0 or possible_decrease <= rounding_error)

    def _run_lbfgs(self, W: Array, objective: float) -> Array:
        """Return the basis after a short run of L-BFGS-B from W, where f is `objective`."""
        # The optimiser's first move has length 1, and its tolerances suit a function of size 1.
        step_unit = W.max() * self._coef_solver.first_step_size

        def relative_objective(entries: Array) -> tuple[float, Array]:
            value, gradient = self._objective_and_gradient(entries.reshape(W.shape) * step_unit)
            return value / objective, gradient.ravel() * (step_unit / objective)

        result = scipy.optimize.minimize(
            relative_objective,
            W.ravel() / step_unit,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(0, np.inf),
            options={
                "maxiter": _ITERATIONS_PER_STEP,
                "ftol": self._coef_solver.tolerance,
                "gtol": _GRADIENT_TOLERANCE,
            },
        )
        unscaled = result.x.reshape(W.shape) * step_unit
        return unscaled / self._problem.column_scales(unscaled)

    def _objective_and_gradient(self, unscaled: Array) -> tuple[float, Array]:
        """Return f at the rescaled basis and its optimal C, and the gradient in `unscaled`."""
        problem = self._problem
        scales = problem.column_scales(unscaled)
        W = unscaled / scales
        if problem.constraint in ("l1", "l2") and not W.any(axis=0).all():
            # A column of zeros cannot be rescaled. A high value sends the line search back.
            return 2 * (self._y_squares + problem.basis_penalty(W)), np.zeros_like(W)

        profile = self._coef_solver.profile(W)
        degree_term, adjacency_term = problem.smooth_gradient_terms(W)
        gradient = 2 * (problem.ortho_half_gradient(W) - profile.half_gradient)
        gradient = gradient + degree_term - adjacency_term
        # The chain rule through the rescaling removes the component that only changes the scale.
        if problem.constraint == "l1":
            gradient -= (gradient * W).sum(axis=0)
        elif problem.constraint == "l2":
            gradient -= (gradient * W).sum(axis=0) * W
        elif problem.constraint == "total":
            gradient -= np.vdot(gradient, W)

        penalised_error = max(self._y_squares - profile.decrease, 0)
        problem.report(f"objective {penalised_error:.7g}")
        return float(penalised_error + problem.basis_penalty(W)), gradient / scales
