"""`SignedNMF` and its classifier: NMF with covariates, whose coefficients may be negative.

Only the basis is non-negative, as in semi-NMF (Ding, Li and Jordan 2010). `base.py` holds the
methods, and `from_gram/` the solvers.

The model is Y' ≈ W C Z', for features Z and coefficients C. The *basis* W has a column for each of
the Q parts, and Q is the rank. There are N rows, D features and P columns of Y.
"""

from typing import Any

from numpy.typing import ArrayLike

from dask_rff.engine.runner import Progress
from dask_rff.factors.estimators.base import FactorClassifier, FactorModel
from dask_rff.factors.from_gram.factoriser import SOLVERS
from dask_rff.linear.gram.estimator import GramRegressor
from dask_rff.utils import arguments
from dask_rff.utils.saved import saved_as


class _SignedFactors(FactorModel):
    """What the regressor and the classifier share: a choice of solver, and a start for C."""

    solver: str
    coef_init: ArrayLike | None

    _signed = True

    def _solver_name_and_coef_init(self) -> tuple[str, ArrayLike | None]:
        return arguments.choice("solver", self.solver, SOLVERS), self.coef_init


@saved_as("SignedNMF")
class SignedNMF(GramRegressor, _SignedFactors):
    """Y' ≈ W C Z', with a basis W ≥ 0 (P×Q), signed coefficients C (Q×D) and features Z of X.

    Minimises ‖Y' - W C Z'‖² + alpha ‖C‖² + l1 Σ|C| + (ortho/2) ‖offdiag(W'W)‖²
    + (smooth/2) Σ ‖W[i+1] - W[i]‖². The Q columns of W are the parts. Y may be signed, and there
    is no intercept. Fitting is one pass over the rows and a solve that holds 20·D² to 36·D² bytes,
    whatever N is. Predicting and transforming are one pass that holds a block of features at a
    time.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. A fitted map, or one in `FrozenEstimator`, is used
        as it is; an unfitted one is cloned and fitted.
    rank : int or "auto", optional
        Q, at most P. By default P, or the width of `basis_init`. "auto" counts the directions of
        Y that the features explain better than they would noise, and is the default for over 50
        outputs.
    alpha, l1, ortho, smooth : float
        The penalties above. `l1` sets coefficients to exactly zero, and needs "als".
    solver : "als" or "mu"
        Variable projection, which finds the optimal C inside each step on W; or multiplicative
        updates, which reproduce R's nmfkc.
    basis_constraint : "l1", "l2", "total", "none" or "fixed"
        Columns of W that sum to 1, or have unit length; entries that sum to 1; no constraint;
        or W left at `basis_init`.
    basis_init : array of P×Q, optional
    coef_init : array of Q×D or a pair (Cp, Cn) of non-negative ones, optional
        The start of "mu". "als" needs none.
    n_init : int
        Starts to try; those after the first are random. The lowest objective wins.
    tol, max_iter : float and int
        Stop once a step changes the objective by less than the fraction `tol`, or after `max_iter`
        steps.
    random_state : int
        Seeds the starts. The map has its own seed.
    block_size, method, device, progress
        As for `gram`. They apply to predictions too.
    precision : "auto", "float64", "float32", "int16" or "int8"
        "auto" rounds the products of a large job where that keeps results within 1e-3 of float64.

    Attributes
    ----------
    basis_, coef_ : arrays of P×Q and Q×D
    rank_ : int
        The rank that was used.
    stability_ : array of Q
        With `n_init` above 1, each part's mean correlation with its match in the other starts.
    spectrum_, noise_edge_ : array of P, and float
        With rank="auto": the eigenvalue of each fitted direction of Y, in units of the noise
        variance, and the largest that noise alone would give.
    objective_, objective_history_, n_iter_, converged_
    features_ : the fitted map
    precision_ : "float64", "float32", "int16" or "int8"
    gram_ : Gram
        The cross-products of all rows seen, from which `fit_gram` can solve other models.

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

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | str | None = None,
        alpha: float = 0.1,
        l1: float = 0,
        solver: str = "als",
        basis_constraint: str = "l1",
        ortho: float = 0,
        smooth: float = 0,
        basis_init: ArrayLike | None = None,
        coef_init: ArrayLike | None = None,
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
        self.l1 = l1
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


@saved_as("SignedNMFClassifier")
class SignedNMFClassifier(_SignedFactors, FactorClassifier):
    """`SignedNMF` on one-hot labels, with the same parameters, attributes and costs.

    Parameters
    ----------
    probability : "clip" or "simplex"
        How `predict_proba` turns the outputs into shares: clipped at 0 and scaled to sum to 1,
        and uniform where none is positive; or moved to the nearest point of the simplex.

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

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | str | None = None,
        alpha: float = 0.1,
        l1: float = 0,
        probability: str = "clip",
        solver: str = "als",
        basis_constraint: str = "l1",
        ortho: float = 0,
        smooth: float = 0,
        basis_init: ArrayLike | None = None,
        coef_init: ArrayLike | None = None,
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
        self.l1 = l1
        self.probability = probability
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
