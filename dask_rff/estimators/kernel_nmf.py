"""NMF with covariates whose coefficients are non-negative too, so that B is a soft clustering."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dask_rff.engine.runner import Progress
from dask_rff.estimators.factors import FactorClassifier, Factors, shares
from dask_rff.estimators.gram_model import GramRegressor
from dask_rff.fit.job import Job
from dask_rff.fit.summary import Gram
from dask_rff.inputs.opening import Source
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.maths.targets import SIGNED_Y, Targets
from dask_rff.predictor import Predictor
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.saved import saved_as


class _NonNegativeFactors(Factors):
    _signed = False

    def memberships(self, X: Data) -> Any:
        """Each row's share in each component: its row of `transform`, scaled to sum to 1.

        Parameters
        ----------
        X : table or array of N×p

        Returns
        -------
        array of N×Q
            Uniform for a row whose B is all zero. Lazy for Dask or Zarr input.
        """
        return self._map_rows(self._open(X), partial(shares, self._components()), (self.rank_,))

    def clusters(self, X: Data) -> Any:
        """The component in which each row has its largest membership.

        Parameters
        ----------
        X : table or array of N×p

        Returns
        -------
        array of N integers
            Numbers of columns of `basis_`; -1 for a row whose B is all zero. Lazy if X is.
        """
        return self._map_rows(self._open(X), partial(_largest, self._components()), (), int)

    def _or_default(self, features: Any) -> Any:
        return NystromFeatures(whiten=False) if features is None else features

    def _job(self, *arguments: Any, **others: Any) -> Job:
        if (job := super()._job(*arguments, **others)).spec.signed:
            raise self._signed_features(job.features)
        return job

    def _check_summary(self, g: Gram) -> None:
        if g.signed:
            raise self._signed_features(g.features)
        if g._signed_targets:
            raise ValueError(f"The summary's y has negative values. {SIGNED_Y}")
        super()._check_summary(g)

    def _signed_features(self, features: Any) -> ValueError:
        name = type(self).__name__
        return ValueError(
            f"{name} needs non-negative features, but {features!r} gives signed ones, some of "
            "them negative. Use NystromFeatures(whiten=False), IdentityFeatures() on an X of at "
            f"least 0, or {name.replace('Kernel', 'Signed')}."
        )


def _largest(components: Predictor, X: Matrix) -> Array:
    B = components.outputs(X)
    return np.where(B.max(axis=1) > 0, B.argmax(axis=1), -1)


@saved_as("KernelNMF")
class KernelNMF(GramRegressor, _NonNegativeFactors):
    """Y' ≈ X C Z', where the basis X (P×Q), the coefficients C (Q×D), Z and Y are all at least 0.

    Minimises the objective of `SignedNMF` with C ≥ 0. Then B = C Z' is never negative either, and
    says how much of each component every row holds. Fitting is one pass over the rows and a
    solve that holds up to 36·D² bytes, whatever N is.

    Parameters
    ----------
    features : feature map, optional
        One that is never negative: `NystromFeatures(whiten=False)`, or `IdentityFeatures()` on
        non-negative input. By default the first. Positive coefficients cannot cancel, so
        gamma="auto" chooses a narrower kernel for them than for signed ones.
    rank : int or "auto", optional
        Q, at most P. By default P, or the width of `basis_init`. "auto" counts the directions of
        Y that the features explain better than they would noise.
    alpha, l1 : float
        The penalties on ‖C‖² and on the sum of C. Most entries of C are zero even without them.
    basis_constraint, ortho, smooth, basis_init, n_init, tol, max_iter, random_state,
    block_size, precision, method, device, progress
        As for `SignedNMF`.

    Attributes
    ----------
    basis_, coef_ : non-negative arrays of P×Q and Q×D
    rank_, spectrum_, noise_edge_, objective_, objective_history_, n_iter_, converged_,
    features_, precision_, gram_
        As for `SignedNMF`.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import KernelNMF
    >>> X = np.linspace(0, 1, 200)[:, None]
    >>> Y = np.where(X < 0.5, [3.0, 1.0, 0.0], [0.0, 1.0, 1.0])
    >>> model = KernelNMF(rank=2).fit(X, Y)
    >>> model.clusters([[0.1], [0.9]]).tolist(), model.memberships([[0.1]]).round(1).tolist()
    ([0, 1], [[1.0, 0.0]])
    """

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | str | None = None,
        alpha: float = 0,
        l1: float = 0,
        basis_constraint: str = "l1",
        ortho: float = 0,
        smooth: float = 0,
        basis_init: Any = None,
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
        self._keep_arguments(locals())

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return replace(super()._read_targets(y, classes), nonnegative=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # Positive sums of bumps follow a straight line badly, and scikit-learn scores on one.
        tags.target_tags.positive_only = tags.regressor_tags.poor_score = True
        return tags


@saved_as("KernelNMFClassifier")
class KernelNMFClassifier(_NonNegativeFactors, FactorClassifier):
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
        basis_init: Any = None,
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
        self._keep_arguments(locals())
