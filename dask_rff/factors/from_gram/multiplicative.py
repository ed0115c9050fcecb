"""The solver "mu": multiplicative updates for Y' ≈ W C Z', after Ding, Li and Jordan (2010).

It reproduces R's nmfkc, and otherwise "als" is better. The signed coefficients are written as
C = Cp - Cn, with both terms non-negative. The gradient of the objective f of `problem.py`, in Cp,
Cn or W, is split into a positive and a negative term. Each factor is then multiplied, entry by
entry, by the negative term over the positive one, which keeps it non-negative.

S = Z'Z (D×D) and G0 = Y'Z (P×D). For any matrix, A₊ = max(A, 0) and A₋ = max(-A, 0).

This is part of NMF with covariates and the squared loss. The *basis* W has a column for each of the
Q parts, and Q is the rank. There are D features and P columns of Y.

This serves `SignedNMF` and `SignedNMFClassifier`.
"""

from typing import NamedTuple

import numpy as np

from dask_rff.factors.from_gram.problem import Problem, Solution
from dask_rff.utils.arrays import Array

# Added to each denominator, so that 0 / 0 gives 0.
_DENOMINATOR_OFFSET = 1e-16


class _CoefTerm(NamedTuple):
    """Cp or Cn, with its products by S₊ and S₋, which several updates reuse. All are Q×D."""

    values: Array
    times_S_plus: Array
    times_S_minus: Array

    def scale_rows(self, scales: Array) -> "_CoefTerm":
        return _CoefTerm(*(matrix * scales[:, None] for matrix in self))


class MultiplicativeUpdates:
    """Minimises f, slowly, at four Q×D×D products a step. `y_squares` is ‖Y‖²."""

    def __init__(self, S: Array, G0: Array, y_squares: float, problem: Problem) -> None:
        self._S_plus, self._S_minus = _split_by_sign(S)
        self._G0 = G0
        self._y_squares = y_squares
        self._problem = problem

    def solve(self, start_basis: Array, start_Cp: Array, start_Cn: Array) -> Solution:
        """Descend from a basis (P×Q) and two non-negative arrays of Q×D."""
        problem = self._problem
        # The rows of C make up for each rescaling of W, so that W C stays as it is.
        scales = problem.column_scales(start_basis)
        W = start_basis / scales
        Cp = self._with_products(start_Cp * scales[:, None])
        Cn = self._with_products(start_Cn * scales[:, None])

        objective = self._objective(W, Cp, Cn)
        history: list[float] = []
        converged = False
        while not converged and len(history) < problem.max_iter:
            WtW = W.T @ W
            target_plus, target_minus = _split_by_sign(W.T @ self._G0)
            Cp = self._update_term(Cp, Cn, WtW, target_plus, target_minus)
            Cn = self._update_term(Cn, Cp, WtW, target_minus, target_plus)
            if problem.constraint != "fixed":
                W = self._update_basis(W, Cp, Cn)
                scales = problem.column_scales(W)
                W = W / scales
                Cp = Cp.scale_rows(scales)
                Cn = Cn.scale_rows(scales)
            previous = objective
            objective = self._objective(W, Cp, Cn)
            history.append(objective)
            converged = problem.has_converged(previous, objective)
        return Solution(W, Cp.values - Cn.values, history, converged)

    def _with_products(self, values: Array) -> _CoefTerm:
        return _CoefTerm(values, values @ self._S_plus, values @ self._S_minus)

    def _update_term(
        self,
        term: _CoefTerm,
        opposite: _CoefTerm,
        WtW: Array,
        same_sign_target: Array,
        opposite_sign_target: Array,
    ) -> _CoefTerm:
        """Update Cp, given Cn, (W'G0)₊ and (W'G0)₋; or Cn, given Cp and those two swapped."""
        alpha = self._problem.alpha
        numerator = (
            same_sign_target
            + WtW @ (term.times_S_minus + opposite.times_S_plus)
            + alpha * opposite.values
        )
        denominator = (
            opposite_sign_target
            + WtW @ (term.times_S_plus + opposite.times_S_minus)
            + alpha * term.values
        )
        return self._with_products(term.values * numerator / (denominator + _DENOMINATOR_OFFSET))

    def _update_basis(self, W: Array, Cp: _CoefTerm, Cn: _CoefTerm) -> Array:
        """Update W, in which the residual sum of squares has the half gradient W C S C' - G0 C'."""
        problem = self._problem
        C, CS = _combine_terms(Cp, Cn)
        target_plus, target_minus = _split_by_sign(self._G0 @ C.T)
        hessian_plus, hessian_minus = _split_by_sign(CS @ C.T)
        degree_term, adjacency_term = problem.smooth_gradient_terms(W)
        numerator = target_plus + W @ hessian_minus + adjacency_term
        denominator = target_minus + W @ hessian_plus + problem.ortho_half_gradient(W) + degree_term
        return W * numerator / (denominator + _DENOMINATOR_OFFSET)

    def _objective(self, W: Array, Cp: _CoefTerm, Cn: _CoefTerm) -> float:
        C, CS = _combine_terms(Cp, Cn)
        residual_squares = self._y_squares + np.vdot(C, W.T @ W @ CS - 2 * W.T @ self._G0)
        penalty = self._problem.alpha * np.vdot(C, C) + self._problem.basis_penalty(W)
        return float(max(residual_squares, 0) + penalty)


def _split_by_sign(A: Array) -> tuple[Array, Array]:
    """Return A₊ and A₋."""
    positive = np.maximum(A, 0)
    return positive, positive - A


def _combine_terms(Cp: _CoefTerm, Cn: _CoefTerm) -> tuple[Array, Array]:
    """Return C and C S."""
    C_S_plus = Cp.times_S_plus - Cn.times_S_plus
    C_S_minus = Cp.times_S_minus - Cn.times_S_minus
    return Cp.values - Cn.values, C_S_plus - C_S_minus
