"""A whole NMF: check the starts, solve from each, keep the best."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_rff.factors.from_gram.active_set import SparseCoefficients
from dask_rff.factors.from_gram.alternating import AlternatingLeastSquares
from dask_rff.factors.from_gram.multiplicative import MultiplicativeUpdates
from dask_rff.factors.from_gram.problem import (
    Settings,
    Solution,
    leading_basis,
    random_basis,
    random_parts,
    spanning_basis,
    split_signed,
)
from dask_rff.factors.from_gram.ridge import RidgeCoefficients
from dask_rff.factors.from_rows.starts import stability
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.equations import Equations
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array

SOLVERS = ("als", "mu")
# A ridge fit that only suggests starts takes at least this share of the trace of S as its penalty.
_STARTING_PENALTY = 1e-9
# With more features, every start gets only a rough solve, and the best of those an exact one.
_MANY_FEATURES = 256


@dataclass(frozen=True, eq=False)
class Factoriser:
    """Every choice that a fit makes, apart from the data."""

    settings: Settings
    solver: str
    rank: int | None
    basis_init: Array | None
    coef_init: Any
    n_init: int
    seed: int

    def __post_init__(self) -> None:
        basis = self.basis_init
        if self.solver == "mu" and self.settings.is_sparse:
            raise ValueError(
                f"l1={self.settings.l1} needs solver='als': multiplicative updates never reach "
                "an exact zero."
            )
        if basis is None and self.settings.constraint == "fixed":
            raise ValueError("basis_constraint='fixed' needs the basis: pass basis_init (P×Q).")
        if basis is not None and (basis.min() < 0 or not basis.any(axis=0).all()):
            raise ValueError(
                "basis_init must be non-negative with no column of zeros; its smallest entry is "
                f"{basis.min()} and its smallest column sum {basis.sum(axis=0).min()}."
            )

    def checked_rank(self, n_outputs: int, n_components: int | None) -> int:
        """Q, once it and the given starts are known to suit P outputs and D features."""
        rank = self.rank or (n_outputs if self.basis_init is None else self.basis_init.shape[1])
        if rank > n_outputs:
            raise ValueError(
                f"rank={rank} is above the number of outputs or classes, {n_outputs}. "
                "Lower rank, or leave it as None."
            )
        if self.basis_init is not None:
            arguments.finite_array("basis_init", self.basis_init, (n_outputs, rank))
        self._given_parts(rank, n_components)
        return rank

    def ridge_penalty(self, basis: Array | None = None) -> float:
        """The least penalty that X C feels: for this basis, or as expected before the fit."""
        if basis is None and self.settings.constraint == "none":
            # An unconstrained X grows and C shrinks, until alpha has no effect.
            return 0.0
        if basis is None and self.settings.constraint == "fixed":
            basis = self.basis_init
        stretch = 1.0 if basis is None else float(np.linalg.norm(basis, 2)) or 1.0
        return self.settings.alpha / stretch**2

    def solve(self, equations: Equations, report: Callable[[str], None]) -> tuple[Solution, bool]:
        """The best solution, and whether directions of S were left out as rounding error."""
        return replace(self, settings=replace(self.settings, report=report))._best(equations)

    def _best(self, equations: Equations) -> tuple[Solution, bool]:
        S, G0, y_squares = equations.S, equations.G0, float(equations.y_squares.sum())
        rank = self.checked_rank(*G0.shape)
        rng = generator(self.seed, Stream.STARTS)
        first = leading_basis(G0, rank) if self.basis_init is None else self.basis_init
        truncated = False
        solutions: Iterator[Solution]
        if self.solver == "mu":
            solutions = self._multiplicative(S, G0, y_squares, first, rng)
        elif self.settings.is_sparse:
            solutions = self._sparse(equations, y_squares, first, rng)
        else:
            penalty = self.ridge_penalty(first / self.settings.column_sizes(first))
            whitening = equations.whiten(penalty)
            truncated = whitening.truncated
            coefficients = RidgeCoefficients(whitening, self.settings.alpha)
            solver = AlternatingLeastSquares(coefficients, y_squares, self.settings)
            solutions = map(solver.solve, self._starts(first, lambda: whitening.target, rng))
        best, *others = sorted(solutions, key=lambda solution: solution.history[-1])
        if self.settings.constraint != "fixed":
            order = np.argsort(np.arange(1, len(G0) + 1) @ best.basis, kind="stable")
            best = replace(best, basis=best.basis[:, order], coef=best.coef[order])
        if self.n_init > 1 and others:
            best = replace(best, stability=stability(best.basis, [own.basis for own in others]))
        return best, truncated

    def _multiplicative(
        self, S: Array, G0: Array, y_squares: float, basis: Array, rng: np.random.RandomState
    ) -> Iterator[Solution]:
        solver = MultiplicativeUpdates(S, G0, y_squares, self.settings)
        parts = self._given_parts(basis.shape[1], len(S))
        for restart in range(self.n_init):
            if restart and self.settings.constraint != "fixed":
                basis = random_basis(basis.shape, rng)
            if restart or parts is None:
                parts = random_parts(S, G0, basis, rng)
            yield solver.solve(basis, parts[0], parts[1])

    def _sparse(
        self, equations: Equations, y_squares: float, first: Array, rng: np.random.RandomState
    ) -> Iterator[Solution]:
        penalty = max(self.settings.alpha, _STARTING_PENALTY * np.trace(equations.S)) or 1.0
        settings, (n_outputs, rank) = self.settings, first.shape
        bases = self._starts(first, lambda: equations.whiten(penalty).target, rng)
        starts = ((SparseCoefficients(equations, settings, rank), basis) for basis in bases)
        is_plain = settings.constraint == "l1" and not (settings.ortho or settings.smooth)
        if not (is_plain and rank < n_outputs and len(equations.S) > _MANY_FEATURES):
            for own, basis in starts:
                yield AlternatingLeastSquares(own, y_squares, settings).solve(basis)
            return
        rough = [(own, own.alternated(basis)) for own, basis in starts]
        (own, best), *others = sorted(rough, key=lambda pair: pair[1].history[-1])
        yield AlternatingLeastSquares(own, y_squares, settings).solve(best.basis)
        yield from (replace(solution, history=[np.inf]) for _, solution in others)

    def _starts(
        self, first: Array, ridge_fit: Callable[[], Array], rng: np.random.RandomState
    ) -> Iterator[Array]:
        """Yield the bases to start from. `ridge_fit` gives a whitened ridge fit of each output."""
        n_outputs, rank = first.shape
        yield first
        if self.basis_init is None and rank < n_outputs:
            # Below full rank there are local minima.
            fitted = ridge_fit()
            yield leading_basis(fitted, rank)
            yield spanning_basis(fitted, rank)
        if self.settings.constraint != "fixed":
            for _ in range(self.n_init - 1):
                yield random_basis(first.shape, rng)

    def _given_parts(self, rank: int, n_components: int | None) -> Array | None:
        if self.coef_init is None:
            return None
        if np.ndim(self.coef_init) != 3:
            signed = arguments.finite_array("coef_init", self.coef_init, (rank, n_components))
            return split_signed(signed)
        parts = arguments.finite_array("coef_init", self.coef_init, (2, rank, n_components))
        if parts.min() < 0:
            raise ValueError(
                f"The pair coef_init=(Cp, Cn) must be non-negative, but holds {parts.min()}. "
                "Pass a signed start as one matrix."
            )
        return parts
