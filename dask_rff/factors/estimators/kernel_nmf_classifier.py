"""`KernelNMFClassifier`: the factorisation of `kernel_nmf.py`, for one-hot labels."""

from typing import Any

from numpy.typing import ArrayLike

from dask_rff.engine.runner import Progress
from dask_rff.factors.estimators.base import FactorClassifier
from dask_rff.factors.estimators.non_negative import NonNegativeFactors
from dask_rff.utils.saved import saved_as


@saved_as("KernelNMFClassifier")
class KernelNMFClassifier(NonNegativeFactors, FactorClassifier):
    """`KernelNMF` on one-hot labels, with the same parameters, attributes and costs.

    Below full rank, the basis shows which classes the features cannot tell apart. The outputs
    fade away from the landmarks, so for two classes and probability="clip", `decision_function`
    is the difference of their shares, which ranks rows as the probabilities do.

    Parameters
    ----------
    probability : "clip" or "simplex"
        How `predict_proba` turns the outputs into shares: scaled to sum to 1, or moved to the
        nearest point of the simplex.

    Attributes
    ----------
    classes_ : array of P labels

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dask_rff import KernelNMFClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> KernelNMFClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | str | None = None,
        alpha: float = 0,
        l1: float = 0,
        probability: str = "clip",
        basis_constraint: str = "l1",
        ortho: float = 0,
        smooth: float = 0,
        basis_init: ArrayLike | None = None,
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
        self.basis_constraint = basis_constraint
        self.ortho = ortho
        self.smooth = smooth
        self.basis_init = basis_init
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.block_size = block_size
        self.precision = precision
        self.method = method
        self.device = device
        self.progress = progress
