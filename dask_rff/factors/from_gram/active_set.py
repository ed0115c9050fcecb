"""The best C for a basis X where C ≥ 0 or `l1` applies, by an active-set method.

Once it is known which entries of C are zero and what signs the others have (a face), the problem
is a linear system in those others. Each round lets in the entries whose slopes are steepest,
solves, and lets out those that changed sign. Kernel features are so nearly collinear that
gradient or coordinate steps would need many thousands of sweeps to get as far. But a large face
comes of features that overlap less. There coordinate steps do the work, and rounds only end it.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.sparse.csgraph import connected_components

from dask_rff.factors import compiled as kernels
from dask_rff.factors.from_gram.problem import Settings, Solution
from dask_rff.factors.from_rows import updates as steps
from dask_rff.numerics import lapack
from dask_rff.numerics.equations import Equations
from dask_rff.numerics.simd.compiler import run
from dask_rff.utils.arrays import Array

# An entry that could lower f by less than this share of ‖Y‖² is at its optimum.
_SETTLED = 1e-22
# This share of the diagonal is added to a system, so that a singular one still gives a step.
_DAMPING = 1e-13
_FEWEST_ENTERING = 32
# A system has at most this many unknowns, or D. Beyond that, the rows of C take turns.
_LARGEST_SYSTEM = 2048
_MOST_ROUNDS, _MOST_TURNS = 2000, 300
# Beyond so many entries, so many sweeps stand in for a round, until they gain under this share.
_LARGE_FACE, _SWEEPS, _SWEPT = 400, 3, 1e-9


class SparseCoefficients:
    """Each solve starts from the last C, so that a small move of X costs a round or two."""

    # A long move of X would change many zeros of C, which takes many rounds.
    first_step = 0.05

    def __init__(self, equations: Equations, settings: Settings, rank: int) -> None:
        self._S, self._G0, self._settings = equations.S, equations.G0, settings
        self._y_squares = float(equations.y_squares.sum())
        self._C, self._CS = np.zeros((2, rank, len(self._S)))
        self.precision = max(1e-2 * settings.tol, 1e-14)

    def best(self, X: Array) -> Array:
        self._minimise(X, 0.0)
        return self._C.copy()

    def gain(self, X: Array) -> tuple[float, Array]:
        self._minimise(X, self.precision)
        C, settings = self._C, self._settings
        targets, squares = self._G0 @ C.T, self._CS @ C.T
        explained = np.vdot(X, 2 * targets - X @ squares)
        penalty = settings.alpha * np.vdot(C, C) + settings.l1 * np.abs(C).sum()
        return float(explained - penalty), targets - X @ squares

    def alternated(self, X: Array) -> Solution:
        """Return a rough solution by taking turns on C and on X, whose columns sum to 1.

        Its steps are far cheaper than those that find the best C for every X.
        """
        settings = self._settings

        def step(point: steps.Point) -> tuple[steps.Point, float]:
            M, target = (X := steps.unit_columns(point[1])).T @ X, X.T @ self._G0
            if np.count_nonzero(self._C) > _LARGE_FACE:
                self._sweep(M, target)
            else:
                self._rounds(M, target)
            C, squares = self._C, self._CS @ self._C.T
            # These are the penalties of the C that would make up for a longer column of X.
            sizes, lengths = settings.l1 * np.abs(C).sum(axis=1), settings.alpha * np.vecdot(C, C)
            value = self._y_squares - np.vdot(C, 2 * target - M @ self._CS) + sum(sizes + lengths)
            settings.report(f"objective {value:.7g}")
            moved = steps.swept(X, self._G0 @ C.T - sizes / 2 - lengths, squares)
            moved = np.where(moved.any(axis=0), moved, X)
            for own in (self._C, self._CS):
                own *= moved.sum(axis=0)[:, None]
            return (point[0], steps.unit_columns(moved)), float(value)

        limits = settings.tol / 100, min(_MOST_TURNS, 40 * settings.max_iter)
        (_, X), history, converged = steps.descend(step, (X[:0], X), steps.in_line, *limits)
        return Solution(np.where(X > 2 * steps.FLOOR, X, 0), self._C, history, converged)

    def _rounds(self, M: Array, target: Array) -> float:
        return sum(self._round(M, target, rows) for rows in self._groups(M))

    def _minimise(self, X: Array, enough: float) -> None:
        """Run rounds until one lowers f by no more than the share `enough` of what is left."""
        M, target = X.T @ X, X.T @ self._G0
        for _ in range(_MOST_ROUNDS):
            gained, is_large = 0.0, np.count_nonzero(self._C) > _LARGE_FACE
            if is_large:
                gained = self._sweep(M, target)
            left = self._y_squares - np.vdot(self._C, 2 * target - M @ self._CS)
            if not is_large or (not enough and gained <= _SWEPT * left):
                gained = self._rounds(M, target)
            if gained <= max(enough * left / (1 + 9 * is_large), _SETTLED * self._y_squares):
                return

    def _sweep(self, M: Array, target: Array) -> float:
        """Move each entry of C in turn to its best, a few times over. Return how far f fell."""
        settings, gained = self._settings, np.zeros(1)
        penalties = np.array([settings.alpha, settings.l1 / 2, -np.inf if settings.signed else 0])
        given = (np.ascontiguousarray(own, float) for own in (self._S, M, target))
        arrays = self._C, self._CS, *given, penalties, gained
        run(kernels.sweep_entries, (), *arrays, *self._C.shape, _SWEEPS)
        return float(gained[0])

    def _groups(self, M: Array) -> list[Array]:
        """Return the rows of C that are solved together: those whose basis columns overlap."""
        count, labels = connected_components(M != 0, directed=False)
        groups: list[Array] = []
        for rows in (np.flatnonzero(labels == label) for label in range(count)):
            fits = np.count_nonzero(self._C[rows]) < self._most_unknowns - _FEWEST_ENTERING
            groups.extend([rows] if fits else rows[:, None])
        return groups

    @property
    def _most_unknowns(self) -> int:
        return max(_LARGEST_SYSTEM, len(self._S))

    def _round(self, M: Array, target: Array, rows: Array) -> float:
        """Move these rows of C to the minimum of a better face, and return how far f fell."""
        S, settings, C = self._S, self._settings, self._C[rows]
        # Half the downhill slope of the smooth part of f, and then of all of it.
        pull = target[rows] - M[rows] @ self._CS - settings.alpha * C
        signs = np.where(C != 0, np.sign(C), np.sign(pull) if settings.signed else 1.0)
        pull = signs * pull - settings.l1 / 2
        curvature = np.outer(M.diagonal()[rows], S.diagonal()) + settings.alpha
        free = ((C != 0) | (pull > 0)) & (curvature > 0)
        promise = np.divide(pull**2, curvature, out=np.zeros_like(C), where=free)
        if promise.max() <= _SETTLED * self._y_squares:
            return 0.0
        q, d = np.nonzero(self._face(C, promise))
        H = S.take(d, axis=0).take(d, axis=1)
        H *= (M[np.ix_(rows, rows)][:, q] * signs[q, d]).take(q, axis=0)
        H *= signs[q, d][:, None]
        H[np.diag_indices_from(H)] += settings.alpha
        sizes, gained = _Face(H, pull[q, d], np.abs(C[q, d])).descend()
        C[q, d] = np.where(sizes > 0, signs[q, d] * sizes, 0.0)
        used = np.flatnonzero(C.any(axis=0))
        self._C[rows] = C
        self._CS[rows] = C[:, used] @ S[used] if 4 * len(used) < len(S) else C @ S
        return gained

    def _face(self, C: Array, promise: Array) -> Array:
        """Mark the entries that are not zero, and the most promising of the others."""
        face, waiting = C != 0, np.flatnonzero((C == 0) & (promise > _SETTLED * self._y_squares))
        held = np.count_nonzero(face)
        room = min(max(_FEWEST_ENTERING, held // 4), self._most_unknowns - held)
        face.flat[waiting[np.argsort(-promise.flat[waiting], kind="stable")[:room]]] = True
        return face


@dataclass(frozen=True, eq=False)
class _Face:
    """The gain 2 pull·s - s'Hs of a step s from `start`, where start + s must stay at least 0."""

    H: Array
    pull: Array
    start: Array

    def descend(self) -> tuple[Array, float]:
        """Return a better point and its gain; the start, if rounding hides any better one.

        Setting every entry that turns negative to zero is quick, but may end higher. Then the
        exact zeros are found.
        """
        for exact in (False, True):
            point = self._with_zeros(self._zeros() if exact else np.zeros(len(self.H), dtype=bool))
            step = point - self.start
            if (gain := float(step @ (2 * self.pull - self.H @ step))) > 0:
                return point, gain
        return self.start, 0.0

    def _zeros(self) -> Array:
        """Mark the entries that are zero at the best point: those with a positive multiplier.

        Few entries leave in a round, so Lawson and Hanson's method is quick on the dual problem.
        """
        L = _factor(self.H)
        target = -(self.start + _solve(L, self.pull)) @ L
        inverse = lapack.invert_lower(L)
        inverse /= np.linalg.norm(inverse, axis=0)
        target /= np.linalg.norm(target) or 1.0
        return scipy.optimize.nnls(inverse, target, maxiter=100 * len(L))[0] > 0

    def _with_zeros(self, zeros: Array) -> Array:
        """Return the best point with these zeros, adding each entry that would be negative."""
        point = np.zeros(len(zeros))
        while len(kept := np.flatnonzero(~zeros)):
            pull = self.pull + self.H @ (self.start * zeros)
            L = _factor(self.H.take(kept, axis=0).take(kept, axis=1))
            values = self.start[kept] + _solve(L, pull[kept])
            if values.min() >= 0:
                point[kept] = values
                break
            zeros[kept[values < 0]] = True
        return point


def _factor(H: Array) -> Array:
    """Return the lower Cholesky factor of H, with as little damping as its rounding allows."""
    damping = _DAMPING
    while True:
        factor = H.T.copy(order="F")
        factor[np.diag_indices_from(factor)] *= 1 + damping
        if lapack.cholesky(factor):
            return factor
        damping *= 100


def _solve(L: Array, pull: Array) -> Array:
    return lapack.solve_lower(L, lapack.solve_lower(L, pull[None], b"N"), b"T")[0]
