"""What the factorisations share: their solver, their parameters and the methods on B."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning

from dask_rff.maths.nmf.fit import Factoriser
from dask_rff.maths.nmf.problem import CONSTRAINTS, Settings
from dask_rff.maths.nmf.rank import Spectrum, signal_spectrum
from dask_rff.maths.residuals import Diagnostics
from dask_rff.maths.rounding import coef_is_inexact
from dask_rff.models.gram_model import SPECTRAL_MATRICES, GramClassifier, GramModel, Solved, System
from dask_rff.models.scoring import Linear
from dask_rff.summary.job import CHOLESKY_MATRICES
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# From this many classes on, a step on a basis of more entries than this takes many seconds.
_MANY_CLASSES, _LARGEST_BASIS = 1000, 20_000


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

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        given, settings = self.factoriser, self.factoriser.settings
        if self.finds_rank:
            return SPECTRAL_MATRICES
        if n_outputs is not None:
            self._check_size(n_outputs, n_components)
        plain = given.solver == "als" and given.rank in (None, n_outputs) and given.n_init == 1
        plain = plain and given.basis_init is None and settings.constraint == "l1"
        plain = plain and not settings.smooth and not settings.is_sparse
        return CHOLESKY_MATRICES if plain else SPECTRAL_MATRICES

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
        if not self.finds_rank:
            return self._solve(system)
        spectrum = spectrum_of(system)
        factoriser = replace(self.factoriser, rank=max(spectrum.rank, 1))
        solved = replace(self, factoriser=factoriser)._solve(system)
        found = {"spectrum_": spectrum.values, "noise_edge_": spectrum.edge}
        return replace(solved, attributes=solved.attributes | found)

    def _solve(self, system: System) -> Solved:
        self._check_size(*system.equations.G0.shape)
        solution, truncated = self.factoriser.solve(system.equations)
        settings, penalty = self.factoriser.settings, self.factoriser.ridge_penalty(solution.basis)
        warning = ConvergenceWarning(
            f"The objective was still changing by more than tol={settings.tol} after "
            f"max_iter={settings.max_iter} steps. Raise max_iter or tol."
        )
        # Terms of one sign cannot cancel, so they do not amplify float64's rounding error.
        can_be_inexact = settings.signed or system.precision != "float64"
        return Solved(
            coef=solution.basis @ solution.coef,
            intercept=np.zeros(len(solution.basis)),
            inexact_coef=can_be_inexact
            and coef_is_inexact(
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


def spectrum_of(system: System) -> Spectrum:
    """Return the spectrum of the signal in these uncentred equations, and its noise edge."""
    moments, n_rows = system.moments, float(system.moments.n_weighted)
    if moments.weight_squares > 0:
        # Uneven weights average the noise out as fewer rows would.
        n_rows = min(n_rows, max(moments.weight**2 / moments.weight_squares, 1))
    return signal_spectrum(system.equations, n_rows)


@saved_as(None, "basis_ objective_ objective_history_ n_iter_ converged_ spectrum_ noise_edge_")
class Factors(ClassNamePrefixFeaturesOutMixin, TransformerMixin, GramModel):
    """Y' ≈ X C Z'. Each public class has its own constructor, which scikit-learn reads."""

    rank: Any
    alpha: Any
    l1: Any
    basis_constraint: Any
    ortho: Any
    smooth: Any
    basis_init: Any
    n_init: Any
    tol: Any
    max_iter: Any
    random_state: Any
    basis_: Array

    _tunable = ("alpha", "l1", "rank")
    # Whether C may be negative.
    _signed: ClassVar[bool]

    def transform(self, X: Data) -> Any:
        """Each row's amount of each component, B' = Z C', rebuilt block by block.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×Q
            Lazy for Dask or Zarr input.
        """
        self._output_kind(rows := self._open(X))
        return self._map_rows(rows, self._linear(self.coef_).outputs, (self.rank_,))

    def diagnostics(self, X: Data, y: Data, sample_weight: Data = None) -> Diagnostics:
        """Measure how closely the model fits these rows, in one pass.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        Diagnostics
            With the attributes `sse`, `rmse`, `mae`, `r2_correlation`, `r2_uncentered` and
            `r2_centered`.
        """
        return self._residuals(X, y, sample_weight).diagnostics()

    @property
    def rank_(self) -> int:
        return len(self.coef_)

    @property
    def _n_features_out(self) -> int:
        return self.rank_

    def _keep_arguments(self, given: dict[str, Any]) -> None:
        """Store each of a constructor's arguments under its own name."""
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    def _store(self, solved: Solved) -> None:
        found = solved.attributes
        for name in ("spectrum_", "noise_edge_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(found)
        if "spectrum_" in found and found["spectrum_"][0] <= found["noise_edge_"]:
            warn(
                "rank='auto' found nothing in y above the noise, and takes rank 1. Try another "
                "gamma, or more rows."
            )
        if self.l1 and not self.coef_.any():
            warn(f"l1={self.l1} makes every coefficient zero, and so every output. Lower l1.")

    def _outputs(self) -> tuple[Array, Array]:
        return self.basis_ @ self.coef_, np.zeros(len(self.basis_))

    def _solver(self) -> NMFSolver:
        settings = Settings(
            alpha=arguments.number("alpha", self.alpha),
            constraint=arguments.choice("basis_constraint", self.basis_constraint, CONSTRAINTS),
            ortho=arguments.number("ortho", self.ortho),
            smooth=arguments.number("smooth", self.smooth),
            tol=arguments.number("tol", self.tol),
            max_iter=arguments.integer("max_iter", self.max_iter),
            l1=arguments.number("l1", self.l1),
            signed=self._signed,
        )
        basis, rank = self.basis_init, self.rank
        if finds_rank := isinstance(rank, str) and rank == "auto":
            rank = None
        if basis is not None:
            basis = arguments.finite_array("basis_init", basis, (None, None))
        solver, coef_init = self._algorithm()
        if finds_rank and not (basis is None and coef_init is None):
            raise ValueError("A given start fixes the rank. Leave out the start, or rank='auto'.")
        factoriser = Factoriser(
            settings=settings,
            solver=solver,
            rank=None if rank is None else arguments.integer("rank", rank),
            basis_init=basis,
            coef_init=coef_init,
            n_init=arguments.integer("n_init", self.n_init),
            seed=arguments.seed(self.random_state),
        )
        return NMFSolver(factoriser, is_classifier(self), finds_rank)

    def _algorithm(self) -> tuple[str, Any]:
        """Return the name of the solver, and any start for C."""
        return "als", None


class FactorClassifier(GramClassifier, Factors):
    """A factorisation of one-hot labels."""

    probability: Any

    def predict_proba(self, X: Data) -> Any:
        """The outputs as shares that sum to 1, by `probability`.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×P
            In the order of `classes_`. Lazy for Dask or Zarr input.
        """
        rows, scores = self._open(X), self._scores()
        function = scores.shares if self._clips() else partial(_on_simplex, scores)
        return self._map_rows(rows, function, (len(self.basis_),))

    def _margin(self, scores: Linear) -> Callable[[Matrix], Array]:
        return scores.margin_of_shares if self._clips() else scores.margin

    def _clips(self) -> bool:
        return arguments.choice("probability", self.probability, ("clip", "simplex")) == "clip"

    def _solver(self) -> NMFSolver:
        self._clips()
        return super()._solver()


def _on_simplex(scores: Linear, X: Matrix) -> Array:
    """Return the point nearest to each row's outputs whose entries are at least 0 and sum to 1."""
    outputs = scores.outputs(X)
    outputs -= outputs.max(axis=1, keepdims=True)
    # Each count of kept classes implies a shift, and the right one is the largest.
    totals = np.sort(outputs, axis=1)[:, ::-1].cumsum(axis=1)
    shifts = (totals - 1) / np.arange(1, outputs.shape[1] + 1)
    return np.maximum(outputs - shifts.max(axis=1, keepdims=True), 0)
