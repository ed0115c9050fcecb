"""The non-negative quadratic programme that `active_set.py` solves in each of its rounds.

This serves `SignedNMF`, `KernelNMF` and their classifiers, under the squared loss.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize

from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array

# The fraction of its diagonal that is first added to a matrix, so that a singular one still has a
# Cholesky factor. It is a few hundred times the rounding error of float64.
_FIRST_JITTER = 1e-13
# The jitter is multiplied by this whenever the factorisation fails. A heuristic.
_JITTER_GROWTH = 100
# SciPy's default of 3 is raised, since reaching the limit is an error. A heuristic.
_NNLS_ITERATIONS_PER_UNKNOWN = 100


@dataclass(frozen=True, eq=False)
class NonNegativeQuadratic:
    """Maximise the decrease 2 g·s - s'Hs of an objective, over steps s with start + s ≥ 0."""

    # Half the Hessian of the objective: n×n, and positive semi-definite.
    H: Array
    # Half its negative gradient at the start.
    g: Array
    start: Array

    def improve(self) -> tuple[Array, float]:
        """Return a better point and its decrease, or the start if rounding hides any better one.

        Setting to zero every entry that turns negative is quick, but may raise the objective. Only
        then are the zeros of the optimum found exactly.
        """
        point = self._solve_with_zeros(np.zeros(len(self.H), dtype=bool))
        decrease = self._decrease_at(point)
        if decrease > 0:
            return point, decrease
        point = self._solve_with_zeros(self._optimal_zeros())
        decrease = self._decrease_at(point)
        if decrease > 0:
            return point, decrease
        return self.start, 0.0

    def _decrease_at(self, point: Array) -> float:
        step = point - self.start
        return float(step @ (2 * self.g - self.H @ step))

    def _optimal_zeros(self) -> Array:
        """Mark the entries that are zero at the optimum: those with positive Lagrange multipliers.

        With H = L L' and the unconstrained optimum u, the multipliers μ ≥ 0 minimise
        ‖L⁻¹μ + L'u‖. Few are positive, so Lawson and Hanson's NNLS is quick on this dual problem.
        """
        L = _jittered_cholesky(self.H)
        unconstrained = self.start + _cholesky_solve(L, self.g)
        response = -unconstrained @ L
        design = lapack.invert_lower(L)
        # Scaling leaves the signs of the multipliers as they are, and helps the conditioning.
        design /= np.linalg.norm(design, axis=0)
        response /= np.linalg.norm(response) or 1.0
        max_iterations = _NNLS_ITERATIONS_PER_UNKNOWN * len(L)
        multipliers, _ = scipy.optimize.nnls(design, response, maxiter=max_iterations)
        return multipliers > 0

    def _solve_with_zeros(self, is_zero: Array) -> Array:
        """Return the optimum with the marked entries at zero, marking any that turn negative."""
        point = np.zeros(len(is_zero))
        while not is_zero.all():
            free = np.flatnonzero(~is_zero)
            # Moving the marked entries to zero changes the gradient of the others.
            g = self.g + self.H @ (self.start * is_zero)
            L = _jittered_cholesky(self.H.take(free, axis=0).take(free, axis=1))
            values = self.start[free] + _cholesky_solve(L, g[free])
            if values.min() >= 0:
                point[free] = values
                break
            is_zero[free[values < 0]] = True
        return point


def _jittered_cholesky(H: Array) -> Array:
    """Return the lower Cholesky factor of H, with as little jitter as its rounding allows."""
    jitter = _FIRST_JITTER
    while True:
        factor = H.T.copy(order="F")
        factor[np.diag_indices_from(factor)] *= 1 + jitter
        if lapack.cholesky(factor):
            return factor
        jitter *= _JITTER_GROWTH


def _cholesky_solve(L: Array, vector: Array) -> Array:
    """Return (L L')⁻¹ vector."""
    half_solved = lapack.solve_lower(L, vector[None], b"N")
    return lapack.solve_lower(L, half_solved, b"T")[0]
