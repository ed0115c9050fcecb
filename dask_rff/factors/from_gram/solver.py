"""An NMF as a solver on a summary, with its rank found if need be."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_rff.factors.from_gram.fit import Factoriser
from dask_rff.factors.from_gram.rank import Spectrum, signal_spectrum
from dask_rff.linear.gram.system import CHOLESKY_MATRICES, SPECTRAL_MATRICES, Solved, System
from dask_rff.numerics.precision import coef_is_inexact
from dask_rff.numerics.trials import Trial, non_negative_trial, ridge_trial

# From this many classes on, a step on a basis of more entries than this takes many seconds.
_MANY_CLASSES, _LARGEST_BASIS = 1000, 20_000
# Beyond so many outputs, the rank is chosen unless it is given.
WIDE = 50


@dataclass(frozen=True)
class NMFSolver:
    factoriser: Factoriser
    classifies: bool
    finds_rank: bool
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
        if not self.factoriser.settings.signed:
            return non_negative_trial
        return partial(ridge_trial, penalty=self.penalty, centred=False)

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        given, settings = self.factoriser, self.factoriser.settings
        if self.finds_rank:
            return SPECTRAL_MATRICES
        if n_outputs is not None:
            self._check_size(n_outputs, n_components)
        plain = given.solver == "als" and given.rank in (None, n_outputs) and given.n_init == 1
        plain = plain and given.basis_init is None and settings.constraint == "l1"
        plain = plain and not self._finds_rank(n_outputs or 0)
        plain = plain and not settings.smooth and not settings.is_sparse
        return CHOLESKY_MATRICES if plain else SPECTRAL_MATRICES

    def _finds_rank(self, n_outputs: int) -> bool:
        """A part for each of very many outputs would explain nothing, and take hours."""
        given = self.factoriser
        is_open = given.rank is None and given.basis_init is None and given.coef_init is None
        return self.finds_rank or (is_open and not self.classifies and n_outputs > WIDE)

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
        if system.start is not None:
            known = system.start.attributes
            warm = replace(self.factoriser, rank=None, basis_init=known["basis_"], n_init=1)
            solved = replace(self, factoriser=warm)._solve(system)
            return replace(solved, attributes=known | solved.attributes)
        if not self._finds_rank(len(system.equations.G0)):
            return self._solve(system)
        spectrum = spectrum_of(system)
        factoriser = replace(self.factoriser, rank=max(spectrum.rank, 1))
        solved = replace(self, factoriser=factoriser)._solve(system)
        found = {"spectrum_": spectrum.values, "noise_edge_": spectrum.edge}
        return replace(solved, attributes=solved.attributes | found)

    def _solve(self, system: System) -> Solved:
        self._check_size(*system.equations.G0.shape)
        solution, truncated = self.factoriser.solve(system.equations, system.report)
        settings, penalty = self.factoriser.settings, self.factoriser.ridge_penalty(solution.basis)
        unconverged = (
            f"The objective was still changing by more than tol={settings.tol} after "
            f"max_iter={settings.max_iter} steps. Raise max_iter or tol."
        )
        # Terms of one sign cannot cancel, so they do not amplify float64's rounding error.
        can_be_inexact = settings.signed or system.precision != "float64"
        return Solved(
            coef=(coef := solution.basis @ solution.coef),
            intercept=np.zeros(len(solution.basis)),
            inexact_coef=can_be_inexact
            and coef_is_inexact(
                system.moments, system.equations, coef, penalty, system.precision, truncated
            ),
            attributes={
                "basis_": solution.basis,
                "coef_": solution.coef,
                "objective_": solution.history[-1],
                "objective_history_": np.array(solution.history),
                "n_iter_": len(solution.history),
                "converged_": solution.converged,
            }
            | ({} if solution.stability is None else {"stability_": solution.stability}),
            unconverged=None if solution.converged or settings.tol == 0 else unconverged,
        )


def spectrum_of(system: System) -> Spectrum:
    """Return the spectrum of the signal in these uncentred equations, and its noise edge."""
    moments, n_rows = system.moments, float(system.moments.n_weighted)
    if moments.weight_squares > 0:
        # Uneven weights average the noise out as fewer rows would.
        n_rows = min(n_rows, max(moments.weight**2 / moments.weight_squares, 1))
    return signal_spectrum(system.equations, n_rows)
