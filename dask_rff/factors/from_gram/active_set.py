"""The optimal coefficients C for a basis W, where C ≥ 0 or `l1` applies, for `alternating.py`.

With S = Z'Z and G0 = Y'Z, the terms of the objective f that involve C (Q×D) are

    ⟨C, W'W C S⟩ - 2⟨W'G0, C⟩ + alpha ‖C‖² + l1 Σ|C|.

Once it is known which entries of C are not zero (the *support*) and what their signs are, this is
a linear system in those entries. So each *round* of this active-set method adds the most promising
entries to the support, solves the system, and drops the entries that change sign.

Kernel features are so nearly collinear that gradient or coordinate descent would need many
thousands of sweeps to get as far. But a large support comes from features that overlap less. There
coordinate descent does most of the work, and rounds only finish it.

This is part of NMF with covariates and the squared loss. The *basis* W has a column for each of the
Q parts, and Q is the rank. D is the number of features.

This serves `SignedNMF`, `KernelNMF` and their classifiers, under the squared loss.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from dask_rff.factors import compiled
from dask_rff.factors.basis import MIN_ENTRY, normalise_columns
from dask_rff.factors.descent import Iterate, descend, extrapolate_linearly, sweep_columns
from dask_rff.factors.from_gram.alternating import Profile
from dask_rff.factors.from_gram.problem import Problem, Solution
from dask_rff.factors.from_gram.quadratic import NonNegativeQuadratic
from dask_rff.numerics.equations import Equations
from dask_rff.numerics.simd.compiler import run
from dask_rff.utils.arrays import Array

# All of the constants here are heuristics.

# An entry that could lower f by less than this fraction of ‖Y‖² is at its optimum.
_NEGLIGIBLE_DECREASE = 1e-22
# Inner solves are held to this fraction of the user's `tol`, so that their error cannot end a fit.
_INNER_TOLERANCE_RATIO = 1e-2
# No tolerance is finer than this, which is near the rounding error of f.
_MIN_TOLERANCE = 1e-14
# A round may add this many entries to the support, or one for each `_SUPPORT_PER_ADDED` in it.
_MIN_ADDED = 32
_SUPPORT_PER_ADDED = 4
# A linear system has at most this many unknowns, or D. Beyond that, rows of C are solved singly.
_MAX_UNKNOWNS = 2048
# The most rounds for one basis.
_MAX_ROUNDS = 2000
# Beyond a support of this size, coordinate descent takes the place of a round.
_LARGE_SUPPORT = 400
# The sweeps of coordinate descent that stand in for one round.
_SWEEPS_PER_ROUND = 3
# Sweeps converge more slowly than rounds, so their tolerance is this many times finer.
_SWEEP_TOLERANCE_DIVISOR = 10
# An exact solve goes over to rounds once sweeps lower f by less than this fraction of it.
_STALLED_SWEEP_DECREASE = 1e-9
# A rough solve takes at most this many steps, and this many for each of the user's `max_iter`.
_MAX_ROUGH_STEPS = 300
_ROUGH_STEPS_PER_ITERATION = 40
# Its tolerance is this many times finer than the user's, since each of its steps does little.
_ROUGH_TOLERANCE_DIVISOR = 100
# C S is computed from the used rows of S alone if D is over this many times their number.
_MIN_SPARSITY_FOR_GATHER = 4


class _BasisProducts(NamedTuple):
    """All that the problem in C needs to know of the basis."""

    # W'W, Q×Q.
    WtW: Array
    # W'G0, Q×D.
    target: Array


class SparseCoefficients:
    """A `CoefficientSolver` that starts from its last C, so a small move of W costs few rounds."""

    # A long move of W would change many zeros of C, which takes many rounds.
    first_step_size = 0.05

    def __init__(self, equations: Equations, problem: Problem, rank: int) -> None:
        self._S = equations.S
        self._G0 = equations.G0
        self._y_squares = float(equations.y_squares.sum())
        self._problem = problem
        self._max_unknowns = max(_MAX_UNKNOWNS, len(self._S))
        # The current C, and the product C S. Every update changes both, in place.
        self._C = np.zeros((rank, len(self._S)))
        self._CS = np.zeros((rank, len(self._S)))
        self.tolerance = max(_INNER_TOLERANCE_RATIO * problem.tol, _MIN_TOLERANCE)

    def optimal_coef(self, W: Array) -> Array:
        self._minimise(W, tolerance=0.0)
        return self._C.copy()

    def profile(self, W: Array) -> Profile:
        self._minimise(W, self.tolerance)
        C = self._C
        G0_Ct = self._G0 @ C.T
        W_CSCt = W @ (self._CS @ C.T)
        explained = np.vdot(W, 2 * G0_Ct - W_CSCt)
        penalty = self._problem.alpha * np.vdot(C, C) + self._problem.l1 * np.abs(C).sum()
        return Profile(float(explained - penalty), G0_Ct - W_CSCt)

    def solve_roughly(self, start_basis: Array) -> Solution:
        """Alternate single updates of C and of W, whose columns are kept summing to 1.

        These steps are far cheaper than finding the optimal C for every W, so they serve to compare
        starts. They ignore `ortho` and `smooth`.
        """
        problem = self._problem
        descent = descend(
            self._alternate_once,
            Iterate.of_basis(start_basis),
            extrapolate_linearly,
            tol=problem.tol / _ROUGH_TOLERANCE_DIVISOR,
            max_steps=min(_MAX_ROUGH_STEPS, _ROUGH_STEPS_PER_ITERATION * problem.max_iter),
        )
        W = descent.iterate.basis
        # Entries at the floor of `normalise_columns` are really zeros.
        W = np.where(W > 2 * MIN_ENTRY, W, 0)
        return Solution(W, self._C, descent.losses, descent.converged)

    def _alternate_once(self, iterate: Iterate) -> tuple[Iterate, float]:
        """Update C and then W. Return the new basis, and f between the two updates."""
        problem = self._problem
        W = normalise_columns(iterate.basis)
        products = self._products_of(W)
        if self._has_large_support():
            self._sweep_coordinates(products)
        else:
            self._run_round(products)

        C = self._C
        l1_penalties = problem.l1 * np.abs(C).sum(axis=1)
        ridge_penalties = problem.alpha * np.vecdot(C, C)
        objective = self._residual_squares(products) + sum(l1_penalties + ridge_penalties)
        problem.report(f"objective {objective:.7g}")

        # If a column of W grows, normalising it moves that growth into a row of C, and raises the
        # row's penalties. The two subtracted terms are half the derivatives of that cost.
        target = self._G0 @ C.T - l1_penalties / 2 - ridge_penalties
        new_W = sweep_columns(W, target, self._CS @ C.T)
        # A column that has vanished could not be normalised, so it stays as it was.
        new_W = np.where(new_W.any(axis=0), new_W, W)
        column_sums = new_W.sum(axis=0)
        self._C *= column_sums[:, None]
        self._CS *= column_sums[:, None]
        return Iterate.of_basis(normalise_columns(new_W)), float(objective)

    def _minimise(self, W: Array, tolerance: float) -> None:
        """Update C until f falls by under `tolerance` times the residual sum of squares.

        A tolerance of 0 asks for the exact optimum.
        """
        products = self._products_of(W)
        for _ in range(_MAX_ROUNDS):
            if self._has_large_support():
                decrease = self._sweep_coordinates(products)
                residual_squares = self._residual_squares(products)
                if tolerance == 0 and decrease <= _STALLED_SWEEP_DECREASE * residual_squares:
                    decrease = self._run_round(products)
                threshold = tolerance * residual_squares / _SWEEP_TOLERANCE_DIVISOR
            else:
                threshold = tolerance * self._residual_squares(products)
                decrease = self._run_round(products)
            if decrease <= max(threshold, _NEGLIGIBLE_DECREASE * self._y_squares):
                return

    def _products_of(self, W: Array) -> _BasisProducts:
        return _BasisProducts(W.T @ W, W.T @ self._G0)

    def _has_large_support(self) -> bool:
        return bool(np.count_nonzero(self._C) > _LARGE_SUPPORT)

    def _residual_squares(self, products: _BasisProducts) -> float:
        """Return ‖Y' - W C Z'‖² at the current C."""
        explained = np.vdot(self._C, 2 * products.target - products.WtW @ self._CS)
        return self._y_squares - explained

    def _sweep_coordinates(self, products: _BasisProducts) -> float:
        """Run a few sweeps of coordinate descent over all of C. Return the decrease of f."""
        problem = self._problem
        lower_bound = -np.inf if problem.signed else 0
        penalties = np.array([problem.alpha, problem.l1 / 2, lower_bound])
        decrease = np.zeros(1)
        rank, n_features = self._C.shape
        run(
            compiled.sweep_entries,
            (),
            self._C,
            self._CS,
            np.ascontiguousarray(self._S, float),
            np.ascontiguousarray(products.WtW, float),
            np.ascontiguousarray(products.target, float),
            penalties,
            decrease,
            rank,
            n_features,
            _SWEEPS_PER_ROUND,
        )
        return float(decrease[0])

    def _run_round(self, products: _BasisProducts) -> float:
        """Run one active-set round on every row of C. Return the decrease of f."""
        return sum(self._update_rows(products, rows) for rows in self._row_groups(products.WtW))

    def _row_groups(self, WtW: Array) -> list[Array]:
        """Return the groups of rows of C that are solved together.

        Rows interact only if their columns of W overlap. A group whose system would be too large
        is split into single rows.
        """
        n_groups, group_of_row = connected_components(WtW != 0, directed=False)
        groups: list[Array] = []
        for group in range(n_groups):
            rows = np.flatnonzero(group_of_row == group)
            if np.count_nonzero(self._C[rows]) < self._max_unknowns - _MIN_ADDED:
                groups.append(rows)
            else:
                groups.extend(rows[:, None])
        return groups

    def _update_rows(self, products: _BasisProducts, rows: Array) -> float:
        """Enlarge the support of these rows of C, and solve on it. Return the decrease of f.

        The unknowns are the magnitudes |C|. With the signs fixed, f is quadratic in those.
        """
        S = self._S
        problem = self._problem
        WtW = products.WtW
        C = self._C[rows]

        # Half the negative gradient: of the smooth terms of f in C, and then of all of f in |C|.
        downhill = products.target[rows] - WtW[rows] @ self._CS - problem.alpha * C
        entering_signs = np.sign(downhill) if problem.signed else 1.0
        signs = np.where(C != 0, np.sign(C), entering_signs)
        downhill = signs * downhill - problem.l1 / 2

        # How far f would fall if each entry alone took a Newton step.
        hessian_diagonal = np.outer(WtW.diagonal()[rows], S.diagonal()) + problem.alpha
        can_move = ((C != 0) | (downhill > 0)) & (hessian_diagonal > 0)
        decreases = np.divide(downhill**2, hessian_diagonal, out=np.zeros_like(C), where=can_move)
        if decreases.max() <= _NEGLIGIBLE_DECREASE * self._y_squares:
            return 0.0

        # Unknown i is entry (q[i], d[i]), and H[i, j] is W'W[q[i], q[j]]·S[d[i], d[j]] with signs.
        q, d = np.nonzero(self._enlarged_support(C, decreases))
        support_signs = signs[q, d]
        H = S.take(d, axis=0).take(d, axis=1)
        H *= (WtW[np.ix_(rows, rows)][:, q] * support_signs).take(q, axis=0)
        H *= support_signs[:, None]
        H[np.diag_indices_from(H)] += problem.alpha

        magnitudes, decrease = NonNegativeQuadratic(H, downhill[q, d], np.abs(C[q, d])).improve()
        C[q, d] = np.where(magnitudes > 0, support_signs * magnitudes, 0.0)
        self._store_rows(rows, C)
        return decrease

    def _enlarged_support(self, C: Array, decreases: Array) -> Array:
        """Mark the entries that are not zero, and the zeros that promise the largest decreases."""
        support = C != 0
        support_size = np.count_nonzero(support)
        n_added = max(_MIN_ADDED, support_size // _SUPPORT_PER_ADDED)
        n_added = min(n_added, self._max_unknowns - support_size)
        is_promising = decreases > _NEGLIGIBLE_DECREASE * self._y_squares
        candidates = np.flatnonzero(~support & is_promising)
        best_first = np.argsort(-decreases.flat[candidates], kind="stable")
        support.flat[candidates[best_first[:n_added]]] = True
        return support

    def _store_rows(self, rows: Array, values: Array) -> None:
        """Set these rows of C, and bring C S up to date."""
        S = self._S
        self._C[rows] = values
        used_features = np.flatnonzero(values.any(axis=0))
        if _MIN_SPARSITY_FOR_GATHER * len(used_features) < len(S):
            self._CS[rows] = values[:, used_features] @ S[used_features]
        else:
            self._CS[rows] = values @ S
