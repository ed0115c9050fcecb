"""Signed NMF with covariates, for numbers and for labels: the solver and the estimators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.runner import Progress
from dask_rff.maths.nmf.fit import SOLVERS, Factoriser
from dask_rff.maths.nmf.problem import CONSTRAINTS, Settings
from dask_rff.maths.residuals import Diagnostics
from dask_rff.maths.rounding import coef_is_inexact
from dask_rff.models.gram_model import (
    SPECTRAL_MATRICES,
    GramClassifier,
    GramModel,
    GramRegressor,
    Solved,
    System,
)
from dask_rff.summary.job import CHOLESKY_MATRICES
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.saved import saved_as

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
            inexact_coef=coef_is_inexact(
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


@saved_as(None, "basis_ objective_ objective_history_ n_iter_ converged_")
class _SignedFactors(ClassNamePrefixFeaturesOutMixin, TransformerMixin, GramModel):
    basis_: Array
    _tunable = ("alpha", "rank")

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | None = None,
        alpha: float = 0.1,
        solver: str = "als",
        basis_constraint: str = "l1",
        ortho: float = 0,
        smooth: float = 0,
        basis_init: Any = None,
        coef_init: Any = None,
        n_init: int = 1,
        tol: float = 1e-4,
        max_iter: int = 5000,
        random_state: Any = 0,
        block_size: int | None = None,
        precision: str = "auto",
        method: str = "auto",
        device: str = "cpu",
        progress: Progress = "auto",
    ) -> None:
        self.features = features
        self.rank = rank
        self.alpha = alpha
        self.solver = solver
        self.basis_constraint = basis_constraint
        self.ortho = ortho
        self.smooth = smooth
        self.basis_init = basis_init
        self.coef_init = coef_init
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.block_size = block_size
        self.precision = precision
        self.method = method
        self.device = device
        self.progress = progress

    def transform(self, X: Data) -> Any:
        """B' = Z C' (N×Q), rebuilt block by block; lazy for Dask or Zarr input."""
        self._output_kind(rows := self._open(X))
        return self._map_rows(rows, self._linear(self.coef_).outputs, (len(self.coef_),))

    def diagnostics(self, X: Data, y: Data, sample_weight: Data = None) -> Diagnostics:
        """sse, rmse, mae, r2_correlation, r2_uncentered and r2_centered, in one pass."""
        return self._residuals(X, y, sample_weight).diagnostics()

    @property
    def _n_features_out(self) -> int:
        return len(self.coef_)

    def _store(self, solved: Solved) -> None:
        self.__dict__.update(solved.attributes)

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
        )
        basis = self.basis_init
        if basis is not None:
            basis = arguments.finite_array("basis_init", basis, (None, None))
        factoriser = Factoriser(
            settings=settings,
            solver=arguments.choice("solver", self.solver, SOLVERS),
            rank=None if self.rank is None else arguments.integer("rank", self.rank),
            basis_init=basis,
            coef_init=self.coef_init,
            n_init=arguments.integer("n_init", self.n_init),
            seed=arguments.seed(self.random_state),
        )
        return NMFSolver(factoriser, is_classifier(self))


@saved_as("SignedNMF")
class SignedNMF(GramRegressor, _SignedFactors):
    """Y' ≈ X C Z', with a basis X ≥ 0 (P×Q), signed coefficients C (Q×D) and features Z.

    Minimises ‖Y' - X C Z'‖² + alpha ‖C‖² + (ortho/2) ‖offdiag(X'X)‖²
    + (smooth/2) Σ ‖X[i+1] - X[i]‖². Y may be signed, and there is no intercept. Fitting is one
    pass over the rows and a solve that holds 20·D² to 36·D² bytes, whatever N is. Predicting and
    transforming are one pass that holds a block of features at a time.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. A fitted map, or one in `FrozenEstimator`, is used
        as it is; an unfitted one is cloned and fitted.
    rank : int, optional
        Q, at most P. By default P, or the width of `basis_init`.
    alpha, ortho, smooth : float
        The penalties above.
    solver : "als" or "mu"
        Closed-form C inside steps on X; or multiplicative updates, which reproduce R's nmfkc.
    basis_constraint : "l1", "l2", "total", "none" or "fixed"
        Columns of X that sum to 1, or have unit length; entries that sum to 1; no constraint;
        or X left at `basis_init`.
    basis_init : array of P×Q, optional
    coef_init : array of Q×D or a pair (Cp, Cn) of non-negative ones, optional
        The start of "mu". "als" needs none.
    n_init : int
        Starts to try; those after the first are random. The lowest objective wins.
    tol, max_iter : float and int
        Stop once a step changes the objective by less than this share, or after so many steps.
    random_state : int
        Seeds the starts. The map has its own seed.
    block_size, method, device, progress
        As for `gram`. They apply to predictions too.
    precision : "auto", "float32", "float64" or "int8"
        "auto" takes float32 for a large job where that keeps predictions within 1e-3 of float64.

    Attributes
    ----------
    basis_, coef_ : arrays of P×Q and Q×D
    objective_, objective_history_, n_iter_, converged_
    features_ : the fitted map
    precision_ : "float32", "float64" or "int8"
    gram_ : Gram
        The summary of all rows seen, from which `fit_gram` can solve other models.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import SignedNMF
    >>> X = np.linspace(0, 3, 200)[:, None]
    >>> Y = np.sin(X) * [1.0, 3.0]
    >>> model = SignedNMF(rank=1, alpha=1e-3).fit(X, Y)
    >>> model.basis_.round(2).tolist(), model.transform(X).shape
    ([[0.25], [0.75]], (200, 1))
    """


@saved_as("SignedNMFClassifier")
class SignedNMFClassifier(GramClassifier, _SignedFactors):
    """`SignedNMF` on one-hot labels, with the same parameters, attributes and costs.

    Attributes
    ----------
    classes_ : array of P labels

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dask_rff import SignedNMFClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> SignedNMFClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def predict_proba(self, X: Data) -> Any:
        """The outputs clipped at 0 and scaled to sum to 1 (N×P); uniform where none is positive."""
        rows = self._open(X)
        return self._map_rows(rows, self._scores().shares, (len(self.basis_),))
