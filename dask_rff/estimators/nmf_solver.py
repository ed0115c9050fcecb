"""Signed NMF as a solver of summaries."""

from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dask_rff.estimators.solving import SPECTRAL_MATRICES, Solved, System
from dask_rff.solvers.nmf.fit import Factoriser
from dask_rff.summary.job import CHOLESKY_MATRICES
from dask_rff.summary.precision import is_too_coarse

# From this many classes on, a step on a basis of more entries than this takes many seconds.
_MANY_CLASSES, _LARGEST_BASIS = 1000, 20_000


@dataclass(frozen=True)
class NMFSolver:
    factoriser: Factoriser
    classifies: bool
    centred = False
    reports_residuals = False

    @property
    def penalty(self) -> float:
        return self.factoriser.ridge_penalty()

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        given, settings = self.factoriser, self.factoriser.settings
        if n_outputs is not None:
            self._check_size(n_outputs, n_components)
        plain = given.solver == "als" and given.rank in (None, n_outputs) and given.n_init == 1
        plain = plain and given.basis_init is None and settings.constraint == "l1"
        return CHOLESKY_MATRICES if plain and not settings.smooth else SPECTRAL_MATRICES

    def _check_size(self, n_outputs: int, n_components: int | None) -> None:
        rank = self.factoriser.checked_rank(n_outputs, n_components)
        most = max(1, _LARGEST_BASIS // n_outputs)
        if self.classifies and n_outputs >= _MANY_CLASSES and rank > most:
            raise ValueError(
                f"y has {n_outputs:,} classes, and a basis of rank={rank:,} for so many would take "
                f"minutes to hours. If y is not an identifier, lower rank to {most} or use "
                "KernelRidgeClassifier."
            )

    def solve(self, system: System) -> Solved:
        self._check_size(*system.equations.G0.shape)
        solution, truncated = self.factoriser.solve(system.equations)
        settings, penalty = self.factoriser.settings, self.factoriser.ridge_penalty(solution.basis)
        warning = ConvergenceWarning(
            f"The objective was still changing by more than tol={settings.tol} after "
            f"max_iter={settings.max_iter} steps. Raise max_iter or tol."
        )
        return Solved(
            coef=solution.basis @ solution.coef,
            intercept=np.zeros(len(solution.basis)),
            coarse=is_too_coarse(
                system.moments, system.equations, penalty, system.precision, truncated
            ),
            attributes={
                "basis_": solution.basis,
                "coef_": solution.coef,
                "objective_": solution.history[-1],
                "objective_history_": np.array(solution.history),
                "n_iter_": len(solution.history),
                "converged_": solution.converged,
            },
            warning=None if solution.converged or settings.tol == 0 else warning,
        )
