"""NMF with covariates whose coefficients are non-negative too, so that B is a soft clustering."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from dask_rff.engine.mapping import map_dataset
from dask_rff.engine.runner import Progress, Runner
from dask_rff.factors.estimators.base import FactorClassifier, Factors, shares
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.factors.from_rows.method import (
    TASK_SIZE,
    FactorPasses,
    explained_deviance,
    own_amounts,
)
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.features.transformer import open_for
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted, run
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.opening import Source
from dask_rff.linear.gram.estimator import GramRegressor
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import SIGNED_Y, Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

_SQUARED_ONLY = "alpha l1 basis_constraint ortho smooth basis_init precision method device"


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


@saved_as("KernelNMF", "prior_counts_")
class KernelNMF(GramRegressor, _NonNegativeFactors):
    """Y' ≈ X C Z', where the basis X (P×Q), the coefficients C (Q×D), Z and Y are all at least 0.

    Minimises the objective of `SignedNMF` with C ≥ 0. Then B = C Z' is never negative either, and
    says how much of each component every row holds. Fitting is one pass over the rows and a
    solve that holds up to 36·D² bytes, whatever N is. Y may be sparse, and NaN in it is a missing
    entry, for which the fit takes more passes.

    Parameters
    ----------
    features : feature map, optional
        One that is never negative: `NystromFeatures(whiten=False)`, or `IdentityFeatures()` on
        non-negative input. By default the first. Positive coefficients cannot cancel, so
        gamma="auto" chooses a narrower kernel for them than for signed ones.
    rank : int or "auto", optional
        Q, at most P. "auto" counts the directions of Y that the features explain better than they
        would noise. That is the default for counts or over 50 outputs, and otherwise it is P.
    loss : "squared" or "poisson"
        For counts, "poisson" minimises Σ w (m - y log m), where m is a row's total count times its
        outputs. So the outputs are shares, whatever the depth. It is fitted on a sample and then by
        up to 30 passes, keeps no `gram_`, and takes no penalties or constraints. Its default map
        has whiten="shares", and its objective is reported as half the deviance.
    alpha, l1 : float
        The penalties on ‖C‖² and on the sum of C. Most entries of C are zero even without them.
    basis_constraint, ortho, smooth, basis_init, n_init, tol, max_iter, random_state,
    block_size, precision, method, device, progress
        As for `SignedNMF`.

    Attributes
    ----------
    basis_, coef_ : non-negative arrays of P×Q and Q×D
    prior_counts_ : float
        For counts, how many of a row's own its features are worth in `transform(X, Y)`.
    rank_, stability_, spectrum_, noise_edge_, objective_, objective_history_, n_iter_, converged_,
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
        loss: str = "squared",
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

    loss: str
    prior_counts_: float

    @atomic
    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : table, path or array of N×p, or a key of `obsm` if y is an AnnData
        y : table, path, AnnData or array of N×P
        sample_weight : N, or the name of a column of X, optional
        checkpoint : path or URL, optional
            A folder from which the same call resumes, to the same bits.

        Returns
        -------
        self
        """
        if not self._is_poisson:
            return super().fit(X, y, sample_weight, checkpoint=checkpoint)
        job = self._job(*open_for(self.features, X, y, sample_weight), checkpoint=checkpoint)
        choice = run(*self._method(job))
        job, (order, shown) = choice.job, self._shown(choice.factored)
        coef, zeros = choice.factored.point[0].T[order], np.zeros(len(order))
        parts = job.features._encoding, job.feature_map, coef, zeros, None, job.fitted_targets
        predictor = replace(Predictor.of(*parts, "float64"), basis=shown["basis_"])
        shown |= {"coef_": coef, "precision_": "float32", "prior_counts_": choice.prior}
        return self._assign(Fitted(predictor, job.features, shown))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², or for counts the share of the deviance that is explained. No rows are gathered."""
        if not hasattr(self, "prior_counts_"):
            return super().score(X, y, sample_weight)
        dataset, basis = self._with_outputs(X, y, sample_weight)
        runner = Runner(self._options().progress).quieter()
        return explained_deviance(dataset, self._components(), basis, runner)

    def _own_amounts(self, X: Data, Y: Data) -> Any:
        dataset, basis = self._with_outputs(X, Y, None)
        prior = getattr(self, "prior_counts_", None)
        function = partial(own_amounts, self._components(), basis, prior)
        return map_dataset(dataset, function, self.rank_, TASK_SIZE)

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        if hasattr(self, "prior_counts_"):
            raise ValueError("A fit with loss='poisson' gives shares, and no residuals. Use score.")
        return super()._residuals(X, y, sample_weight)

    @property
    def _is_poisson(self) -> bool:
        return arguments.choice("loss", self.loss, LOSSES) == "poisson"

    def _or_default(self, features: Any) -> Any:
        if features is None and self.loss == "poisson":
            return NystromFeatures(whiten="shares")
        return super()._or_default(features)

    def _method(self, job: Job) -> tuple[Job, Any]:
        if not self._is_poisson:
            return super()._method(job)
        usual = KernelNMF().get_params(deep=False)
        for name in _SQUARED_ONLY.split():
            if not np.array_equal(getattr(self, name), usual[name]):
                raise ValueError(f"{name} has no meaning with loss='poisson'. Leave it out.")
        return job, FactorPasses(self._factoring(is_poisson=True), has_features=True)

    def _add_rows(self, X: Data, y: Data, weights: Data, classes: Any) -> Self:
        self._solver()
        return super()._add_rows(X, y, weights, classes)

    def _solver(self) -> Any:
        if self._is_poisson:
            raise ValueError(
                "loss='poisson' needs passes over the rows, so it has no partial_fit, fit_gram or "
                "search. Use fit, which chooses the bandwidth and the rank."
            )
        return super()._solver()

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
