"""Fits Y' ≈ W C Z' at a given rank: chooses the algorithm, runs it from each start, keeps the best.

`solver.py` calls it with the `Equations` of the rows: S = Z'Z (D×D), G0 = Y'Z (P×D) and each
output's sum of squares. `problem.py` states the objective in the basis W (P×Q) and the
coefficients C (Q×D).

This is part of NMF with covariates and the squared loss: `SignedNMF`, `KernelNMF` and their
classifiers. The *basis* W has a column for each of the Q parts, and Q is the rank. There are D
features and P columns of Y.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dask_rff.factors.basis import part_order, part_stability
from dask_rff.factors.from_gram import starts
from dask_rff.factors.from_gram.active_set import SparseCoefficients
from dask_rff.factors.from_gram.alternating import VariableProjection
from dask_rff.factors.from_gram.multiplicative import MultiplicativeUpdates
from dask_rff.factors.from_gram.problem import Problem, Solution
from dask_rff.factors.from_gram.ridge import RidgeCoefficients
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.equations import Equations
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array

# Variable projection, and multiplicative updates.
SOLVERS = ("als", "mu")
# The least penalty of a ridge fit that only suggests starts, as a fraction of tr S. A heuristic.
_MIN_STARTING_PENALTY = 1e-9
# With more features than this, sparse solves from every start are too slow. A heuristic.
_MAX_FEATURES_FOR_EXACT_STARTS = 256


@dataclass(frozen=True, eq=False)
class Factoriser:
    """The settings of a fit, with the meanings that they have in `SignedNMF`."""

    problem: Problem
    # One of `SOLVERS`.
    solver: str
    # None stands for the width of `basis_init`, or else for P.
    rank: int | None
    basis_init: Array | None
    # As the user gave it, since its shape can be checked only once D is known.
    coef_init: ArrayLike | None
    n_init: int
    seed: int

    def __post_init__(self) -> None:
        basis = self.basis_init
        if self.solver == "mu" and self.problem.is_sparse:
            raise ValueError(
                f"l1={self.problem.l1} needs solver='als': multiplicative updates never reach "
                "an exact zero."
            )
        if basis is None and self.problem.constraint == "fixed":
            raise ValueError("basis_constraint='fixed' needs the basis: pass basis_init (P×Q).")
        if basis is not None and (basis.min() < 0 or not basis.any(axis=0).all()):
            raise ValueError(
                "basis_init must be non-negative with no column of zeros; its smallest entry is "
                f"{basis.min()} and its smallest column sum {basis.sum(axis=0).min()}."
            )

    def checked_rank(self, n_outputs: int, n_features: int | None) -> int:
        """Return Q, after checking it and any given starts against P and, if it is known, D."""
        default_rank = n_outputs if self.basis_init is None else self.basis_init.shape[1]
        rank = self.rank or default_rank
        if rank > n_outputs:
            raise ValueError(
                f"rank={rank} is above the number of outputs or classes, {n_outputs}. "
                "Lower rank, or leave it as None."
            )
        if self.basis_init is not None:
            arguments.finite_array("basis_init", self.basis_init, (n_outputs, rank))
        self._checked_coef_pair(rank, n_features)
        return rank

    def ridge_penalty(self, basis: Array | None = None) -> float:
        """Return the least ridge penalty that alpha ‖C‖² puts on the product W C: alpha / ‖W‖₂².

        Without a basis, return what is to be expected before the fit.
        """
        if basis is None and self.problem.constraint == "none":
            # An unconstrained W grows and C shrinks, until alpha has no effect.
            return 0.0
        if basis is None and self.problem.constraint == "fixed":
            basis = self.basis_init
        if basis is None:
            return self.problem.alpha
        spectral_norm = float(np.linalg.norm(basis, 2)) or 1.0
        return self.problem.alpha / spectral_norm**2

    def solve(self, equations: Equations, report: Callable[[str], None]) -> tuple[Solution, bool]:
        """Return the best solution, and whether directions of S were dropped as rounding error.

        `report` takes a line of text for the progress bar.
        """
        problem = replace(self.problem, report=report)
        n_outputs, n_features = equations.G0.shape
        rank = self.checked_rank(n_outputs, n_features)
        first_basis = self.basis_init
        if first_basis is None:
            first_basis = starts.clipped_svd_basis(equations.G0, rank)

        is_truncated = False
        if self.solver == "mu":
            solutions = self._solve_multiplicative(problem, equations, first_basis)
        elif problem.is_sparse:
            solutions = self._solve_sparse(problem, equations, first_basis)
        else:
            solutions, is_truncated = self._solve_ridge(problem, equations, first_basis)
        return self._best_of(solutions), is_truncated

    def _best_of(self, solutions: list[Solution]) -> Solution:
        """Return the solution of lowest objective, with its parts in order and their stability."""
        best, *others = sorted(solutions, key=_final_objective)
        if self.problem.constraint != "fixed":
            order = part_order(best.basis)
            best = replace(best, basis=best.basis[:, order], coef=best.coef[order])
        if self.n_init > 1 and others:
            other_bases = [solution.basis for solution in others]
            best = replace(best, stability=part_stability(best.basis, other_bases))
        return best

    def _solve_multiplicative(
        self, problem: Problem, equations: Equations, first_basis: Array
    ) -> list[Solution]:
        """Run multiplicative updates from the first start, and from `n_init` - 1 random ones."""
        rng = generator(self.seed, Stream.STARTS)
        solver = MultiplicativeUpdates(equations.S, equations.G0, _y_squares(equations), problem)
        basis = first_basis
        coef_pair = self._checked_coef_pair(basis.shape[1], len(equations.S))
        solutions = []
        for start in range(self.n_init):
            if start > 0 and problem.constraint != "fixed":
                basis = starts.random_basis(basis.shape, rng)
            if start > 0 or coef_pair is None:
                coef_pair = starts.random_coef_pair(equations.S, equations.G0, basis, rng)
            solutions.append(solver.solve(basis, coef_pair[0], coef_pair[1]))
        return solutions

    def _solve_ridge(
        self, problem: Problem, equations: Equations, first_basis: Array
    ) -> tuple[list[Solution], bool]:
        """Solve for a signed C without `l1`. Also return whether directions of S were dropped."""
        penalty = self.ridge_penalty(first_basis / problem.column_scales(first_basis))
        whitening = equations.whiten(penalty)
        coef_solver = RidgeCoefficients(whitening, problem.alpha)
        solver = VariableProjection(coef_solver, _y_squares(equations), problem)
        bases = self._starting_bases(first_basis, lambda: whitening.target)
        return [solver.solve(basis) for basis in bases], whitening.truncated

    def _solve_sparse(
        self, problem: Problem, equations: Equations, first_basis: Array
    ) -> list[Solution]:
        """Solve from each start by the active-set method, where C ≥ 0 or `l1` applies."""
        n_outputs, rank = first_basis.shape
        penalty = max(problem.alpha, _MIN_STARTING_PENALTY * np.trace(equations.S)) or 1.0
        bases = self._starting_bases(first_basis, lambda: equations.whiten(penalty).target)

        def solve_exactly(coef_solver: SparseCoefficients, basis: Array) -> Solution:
            return VariableProjection(coef_solver, _y_squares(equations), problem).solve(basis)

        can_solve_roughly = problem.constraint == "l1" and not (problem.ortho or problem.smooth)
        is_slow = rank < n_outputs and len(equations.S) > _MAX_FEATURES_FOR_EXACT_STARTS
        if not (can_solve_roughly and is_slow):
            return [
                solve_exactly(SparseCoefficients(equations, problem, rank), basis)
                for basis in bases
            ]

        # Every start gets a rough solve, and only the best of them an exact one.
        rough_fits = []
        for basis in bases:
            coef_solver = SparseCoefficients(equations, problem, rank)
            rough_fits.append((coef_solver.solve_roughly(basis), coef_solver))
        rough_fits.sort(key=lambda fit: _final_objective(fit[0]))
        best_rough, best_coef_solver = rough_fits[0]
        # The others count towards the stability, but an infinite objective keeps them from winning.
        others = [replace(solution, history=[np.inf]) for solution, _ in rough_fits[1:]]
        return [solve_exactly(best_coef_solver, best_rough.basis), *others]

    def _starting_bases(
        self, first_basis: Array, whitened_ridge_fit: Callable[[], Array]
    ) -> Iterator[Array]:
        """Yield the first basis, two from a ridge fit below full rank, and then any random ones.

        `whitened_ridge_fit` returns a matrix with a row for each output. It may factorise S, so it
        is called only if it is needed.
        """
        n_outputs, rank = first_basis.shape
        yield first_basis
        if self.basis_init is None and rank < n_outputs:
            # Below full rank there are local minima.
            responses = whitened_ridge_fit()
            yield starts.clipped_svd_basis(responses, rank)
            yield starts.spanning_svd_basis(responses, rank)
        if self.problem.constraint != "fixed":
            rng = generator(self.seed, Stream.STARTS)
            for _ in range(self.n_init - 1):
                yield starts.random_basis(first_basis.shape, rng)

    def _checked_coef_pair(self, rank: int, n_features: int | None) -> Array | None:
        """Return `coef_init` as non-negative Cp and Cn (2×Q×D), or None if it was not given."""
        if self.coef_init is None:
            return None
        is_pair = np.ndim(self.coef_init) == 3
        if not is_pair:
            coef = arguments.finite_array("coef_init", self.coef_init, (rank, n_features))
            return starts.split_into_coef_pair(coef)
        pair = arguments.finite_array("coef_init", self.coef_init, (2, rank, n_features))
        if pair.min() < 0:
            raise ValueError(
                f"The pair coef_init=(Cp, Cn) must be non-negative, but holds {pair.min()}. "
                "Pass a signed start as one matrix."
            )
        return pair


def _y_squares(equations: Equations) -> float:
    return float(equations.y_squares.sum())


def _final_objective(solution: Solution) -> float:
    return solution.history[-1]
