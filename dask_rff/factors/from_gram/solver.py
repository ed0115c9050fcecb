"""Plugs NMF into the one-pass models of `linear/gram/`, as a `Solver`.

That package sums the rows into cross-product matrices, and hands them over as a `System`. This
module chooses the rank if need be, has the `Factoriser` fit Y' ≈ W C Z', and returns W C as the
coefficients of a linear model, with W and C among the fitted attributes.

This is part of NMF with covariates and the squared loss: `SignedNMF`, `KernelNMF` and their
classifiers. The *basis* W has a column for each of the Q parts, and Q is the rank. There are D
features and P columns of Y.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_rff.factors.from_gram.factoriser import Factoriser
from dask_rff.factors.from_gram.problem import Solution
from dask_rff.factors.from_gram.rank import Spectrum, signal_spectrum
from dask_rff.linear.gram.system import CHOLESKY_MATRICES, SPECTRAL_MATRICES, Solved, System
from dask_rff.numerics.precision import coef_is_inexact
from dask_rff.numerics.trials import Trial, non_negative_trial, ridge_trial

# From this many classes on, the size of the basis is limited. A heuristic.
_MANY_CLASSES = 1000
# That limit on P·Q. One step on a larger basis takes many seconds.
_MAX_BASIS_ENTRIES = 20_000
# With more outputs than this, rank=None means "auto" and not P. A part for each of very many
# outputs would explain nothing, and take hours. A heuristic.
_MAX_OUTPUTS_AT_FULL_RANK = 50


@dataclass(frozen=True)
class NMFSolver:
    """The `Solver` of the factorisations with covariates and the squared loss."""

    factoriser: Factoriser
    is_classifier: bool
    # Whether the user asked for rank="auto".
    is_rank_auto: bool

    # There is no intercept, and no attribute that rests on the residual sum of squares.
    centred = False
    reports_residuals = False

    @property
    def penalty(self) -> float:
        return self.factoriser.ridge_penalty()

    @property
    def chooses_penalty(self) -> bool:
        return False

    @property
    def trial(self) -> Trial:
        """The quick fit that scores each candidate for gamma="auto"."""
        if not self.factoriser.problem.signed:
            return non_negative_trial
        return partial(ridge_trial, penalty=self.penalty, centred=False)

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        """Return how many D×D matrices the solve holds, after checking the settings against P."""
        if self.is_rank_auto:
            return SPECTRAL_MATRICES
        if n_outputs is not None:
            self._check_size(self.factoriser, n_outputs, n_components)
        return CHOLESKY_MATRICES if self._is_like_ridge(n_outputs) else SPECTRAL_MATRICES

    def solve(self, system: System) -> Solved:
        if system.start is not None:
            return self._solve_from(system.start, system)
        if not self._chooses_rank(n_outputs=len(system.equations.G0)):
            return self._factorise(self.factoriser, system)
        spectrum = spectrum_of(system)
        solved = self._factorise(replace(self.factoriser, rank=max(spectrum.rank, 1)), system)
        rank_attributes = {"spectrum_": spectrum.values, "noise_edge_": spectrum.edge}
        return replace(solved, attributes=solved.attributes | rank_attributes)

    def _solve_from(self, previous: Solved, system: System) -> Solved:
        """Warm-start from the basis of an earlier solve, keeping its spectrum and stability."""
        basis = previous.attributes["basis_"]
        factoriser = replace(self.factoriser, rank=None, basis_init=basis, n_init=1)
        solved = self._factorise(factoriser, system)
        return replace(solved, attributes=previous.attributes | solved.attributes)

    def _factorise(self, factoriser: Factoriser, system: System) -> Solved:
        """Fit at the factoriser's rank, and check that rounding has not spoilt the result."""
        n_outputs, n_features = system.equations.G0.shape
        self._check_size(factoriser, n_outputs, n_features)
        solution, is_truncated = factoriser.solve(system.equations, system.report)
        problem = factoriser.problem
        coef = solution.basis @ solution.coef

        # Terms of one sign cannot cancel, so they do not amplify float64's rounding error.
        is_inexact = False
        if problem.signed or system.precision != "float64":
            penalty = factoriser.ridge_penalty(solution.basis)
            is_inexact = coef_is_inexact(
                system.moments, system.equations, coef, penalty, system.precision, is_truncated
            )

        # With tol=0 the user has asked for exactly `max_iter` steps.
        convergence_warning = None
        if not solution.converged and problem.tol != 0:
            convergence_warning = (
                f"The objective was still changing by more than tol={problem.tol} after "
                f"max_iter={problem.max_iter} steps. Raise max_iter or tol."
            )
        return Solved(
            coef=coef,
            intercept=np.zeros(n_outputs),
            inexact_coef=is_inexact,
            attributes=_fitted_attributes(solution),
            unconverged=convergence_warning,
        )

    def _is_like_ridge(self, n_outputs: int | None) -> bool:
        """Whether the solve starts at W = I, where one Cholesky factor gives C, as in ridge."""
        factoriser = self.factoriser
        problem = factoriser.problem
        return (
            factoriser.solver == "als"
            and factoriser.rank in (None, n_outputs)
            and factoriser.n_init == 1
            and factoriser.basis_init is None
            and problem.constraint == "l1"
            and not problem.smooth
            and not problem.is_sparse
            and not self._chooses_rank(n_outputs or 0)
        )

    def _chooses_rank(self, n_outputs: int) -> bool:
        """Whether the rank comes from the spectrum: by request, or by default for a wide Y."""
        if self.is_rank_auto:
            return True
        factoriser = self.factoriser
        is_unspecified = (
            factoriser.rank is None
            and factoriser.basis_init is None
            and factoriser.coef_init is None
        )
        return is_unspecified and not self.is_classifier and n_outputs > _MAX_OUTPUTS_AT_FULL_RANK

    def _check_size(self, factoriser: Factoriser, n_outputs: int, n_features: int | None) -> None:
        """Refuse a rank or a start that does not suit P and D, or a basis that would take hours."""
        rank = factoriser.checked_rank(n_outputs, n_features)
        max_rank = max(1, _MAX_BASIS_ENTRIES // n_outputs)
        if self.is_classifier and n_outputs >= _MANY_CLASSES and rank > max_rank:
            raise ValueError(
                f"y has {n_outputs:,} classes, and a basis of rank={rank:,} for them would take "
                f"minutes to hours. If y is not an identifier, lower rank to {max_rank} or use "
                "KernelRidgeClassifier."
            )


def spectrum_of(system: System) -> Spectrum:
    """Return the spectrum of the signal in an uncentred system, and its noise edge."""
    moments = system.moments
    n_rows = float(moments.n_weighted)
    if moments.weight_squares > 0:
        # Uneven weights average out the noise as fewer rows would: Kish's effective sample size.
        effective_n_rows = moments.weight**2 / moments.weight_squares
        n_rows = min(n_rows, max(effective_n_rows, 1))
    return signal_spectrum(system.equations, n_rows)


def _fitted_attributes(solution: Solution) -> dict[str, object]:
    attributes: dict[str, object] = {
        "basis_": solution.basis,
        "coef_": solution.coef,
        "objective_": solution.history[-1],
        "objective_history_": np.array(solution.history),
        "n_iter_": len(solution.history),
        "converged_": solution.converged,
    }
    if solution.stability is not None:
        attributes["stability_"] = solution.stability
    return attributes
