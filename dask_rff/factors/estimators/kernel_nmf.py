"""`KernelNMF`: NMF with covariates, whose coefficients are non-negative too.

The model is Y' ≈ W C Z'. With features Z ≥ 0 and coefficients C ≥ 0, each row's amounts of the
parts, B = Z C', are non-negative, and so give a soft clustering. `base.py` holds the shared
methods. The squared loss is solved in `from_gram/`, and the Poisson loss in `from_rows/`.

The *basis* W has a column for each of the Q parts, and Q is the rank. There are N rows, D features
and P columns of Y.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress, Runner
from dask_rff.factors.estimators.counts import CountsMixin, CountTask, batch_inputs
from dask_rff.factors.estimators.inputs import Batches, ColumnMatch, select_layer, split_batch
from dask_rff.factors.estimators.non_negative import NonNegativeFactors
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.factors.from_gram.solver import NMFSolver
from dask_rff.factors.from_rows import squared
from dask_rff.factors.from_rows.method import TASK_SIZE, KernelPoissonMethod
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.factors.from_rows.scores import explained_deviance
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.features.transformer import map_of, open_inputs_for
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.annotated import covariates_of, is_annotated
from dask_rff.inputs.opening import Source
from dask_rff.linear.gram.estimator import GramRegressor
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import Targets
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

# With loss="poisson", these must be left at their defaults.
_SQUARED_LOSS_PARAMETERS = (
    "alpha",
    "l1",
    "basis_constraint",
    "ortho",
    "smooth",
    "basis_init",
    "precision",
    "method",
    "device",
)


def _shrunken_amounts(
    amounts_predictor: Predictor, basis: Array, columns: ColumnMatch, rows: Rows
) -> Array:
    Y = Observations.of(columns.take(rows.y), as_counts=False)
    return squared.shrunken_amounts(Y, basis, amounts_predictor.scores(rows.X))


@saved_as("KernelNMF", "prior_counts_ explained_by_x_ slide_coef_")
class KernelNMF(CountsMixin, GramRegressor, NonNegativeFactors):
    """Y' ≈ W C Z', where the basis W (P×Q), the coefficients C (Q×D), Z and Y are all at least 0.

    Minimises the objective of `SignedNMF` with C ≥ 0. Then B = Z C' is never negative either, and
    says how much of each part (a column of W) every row holds. Fitting is one pass over the rows
    and a solve that holds up to 36·D² bytes, whatever N is.

    Y may be a table, a path, an array or an AnnData. With an AnnData, X may be a key of its `obsm`.
    Y may be sparse, and NaN in it is a missing entry, for which the fit takes more passes.

    Parameters
    ----------
    features : feature map, optional
        One that is never negative: `NystromFeatures(whiten=False)`, or `IdentityFeatures()` on
        non-negative input. By default the first. Positive coefficients cannot cancel, so
        gamma="auto" chooses a narrower kernel for them than for signed ones.
    rank : int or "auto", optional
        Q, at most P. "auto" counts the directions of Y that the features explain better than they
        would noise, or for counts uses held-out rows. That is the default for counts or over 50
        outputs, and otherwise it is P.
    loss : "squared" or "poisson"
        For counts, "poisson" minimises the deviance given each row's total, so the outputs are
        scaled to sum to 1. Held-out rows choose the bandwidth, and how far the landmarks are shrunk
        to the mean. It is fitted on a sample and then by up to 30 passes, keeps no `gram_`, and
        takes no other penalties or constraints. Its default map has whiten="shares".
    dispersion : "auto" or None
        As for `NMF`.
    alpha, l1 : float
        The penalties on ‖C‖² and on the sum of C. Most entries of C are zero even without them.
    basis_constraint, ortho, smooth, basis_init, n_init, tol, max_iter, random_state,
    block_size, precision, method, device, progress
        As for `SignedNMF`.

    Attributes
    ----------
    basis_, coef_ : non-negative arrays of P×Q and Q×D
    explained_by_x_ : array of Q
        For counts: the fraction of the variance of each part's share that X predicts in held-out
        rows. Counting noise is part of that variance.
    slide_coef_ : array of K×Q×D
        With K batches and landmarks, each batch's own coefficients. `coef_` is then their mean.
    rank_curve_, dispersion_, whole_counts_, batches_, batch_effects_
        For counts, as for `NMF`.
    prior_counts_ : float
        For counts: the prior strength of the prediction from X in `transform(X, Y)`, in
        pseudo-counts.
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

    prior_counts_: float
    explained_by_x_: Array
    slide_coef_: Array

    def __init__(
        self,
        features: Any = None,
        *,
        rank: int | str | None = None,
        loss: str = "squared",
        dispersion: str | None = "auto",
        alpha: float = 0,
        l1: float = 0,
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
        self.loss = loss
        self.dispersion = dispersion
        self.alpha = alpha
        self.l1 = l1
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

    @atomic
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        batch: Data = None,
        layer: str | None = None,
        checkpoint: Any = None,
    ) -> Self:
        """Fit the model. Before its passes, it reads a sample of the rows if it needs one.

        Parameters
        ----------
        X : table, path or array of N×p, or a key of `obsm` if y is an AnnData
        y : table, path, AnnData or array of N×P, or names of columns of X
        sample_weight : N, or the name of a column of X, optional
        batch : N labels, or the name of a column of X, of y or of its obs, optional
            For counts. Each batch gets a factor for each column. With landmarks, it also gets
            coefficients of its own, so that slides share their parts but not their coordinates.
        layer : str, optional
            The layer of an AnnData to take in place of its X, or "raw".
        checkpoint : path or URL, optional
            A folder from which the same call resumes, to the same bits.

        Returns
        -------
        self
        """
        X, y, batches = self._split_inputs(X, y, batch, layer, is_poisson=self._is_poisson)
        rows, targets, weights = open_inputs_for(self.features, X, y, sample_weight)
        job = self._job(rows, targets, weights, checkpoint=checkpoint, **batch_inputs(batches))
        job, method = self._method(job)
        if batches is not None:
            method = replace(method, n_batches=len(batches.labels))
        self._assign(run(job, method))
        self._keep_batches(batches)
        return self

    def transform(
        self, X: Data, Y: Data = None, *, batch: Data = None, layer: str | None = None
    ) -> Any:
        """Return each row's amount of each part, B = Z C'. For counts they are scaled to sum to 1.

        Parameters
        ----------
        X : table, path or array of N×p, or a key of `obsm` if Y is an AnnData
        Y : table, path, AnnData or array of N×P, optional
            The rows' own outputs, or any of them by name. The amounts are then fitted to those, and
            shrunk towards the prediction from X as far as the outputs are noisy.
        batch, layer
            As for `fit`. A batch that the fit did not have needs Y.

        Returns
        -------
        array of N×Q
            Lazy for Dask or Zarr input.
        """
        if Y is None and batch is None and layer is None:
            return super().transform(X)
        if not self._was_fitted_to_counts:
            X, Y, _ = self._split_inputs(X, Y, batch, layer, is_poisson=False)
            dataset, columns = self._rows_and_columns(X, Y, None)
            basis = self.basis_[columns.fitted]
            shrunken = partial(_shrunken_amounts, self._amounts_predictor(), basis, columns)
            return map_dataset(dataset, shrunken, self.rank_, TASK_SIZE)
        dataset, task = self._open_counts(X, Y, None, batch, layer, needs_slides=Y is None)
        if Y is None:
            return map_dataset(dataset, task.predicted_shares, self.rank_, TASK_SIZE)
        posterior = partial(task.posterior_shares, self.prior_counts_)
        return map_dataset(dataset, posterior, self.rank_, TASK_SIZE)

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Any) -> Any:
        """`fit`, and then `transform` of the same X and batches."""
        self.fit(X, y, **fit_params)
        X = covariates_of(X, y)
        _, batch = split_batch(y, fit_params.get("batch"))
        return self.transform(X, batch=batch)

    def predict(self, X: Data, *, batch: Data = None) -> Any:
        """Return the outputs, or for counts their shares in each row's batch; lazy if X is."""
        if batch is None:
            return super().predict(X)
        dataset, task = self._open_counts(X, None, None, batch, None, needs_slides=True)
        return map_dataset(dataset, task.predicted_outputs, len(self.basis_), TASK_SIZE)

    def memberships(self, X: Data, *, batch: Data = None) -> Any:
        """Return each row's share in each part (N×Q), which is uniform where B is all zero."""
        if batch is None:
            return super().memberships(X)
        dataset, task = self._open_counts(X, None, None, batch, None, needs_slides=True)
        return map_dataset(dataset, task.predicted_shares, self.rank_, TASK_SIZE)

    def clusters(self, X: Data, *, batch: Data = None) -> Any:
        """Return the part in which each row has its largest membership, or -1 where B is zero."""
        if batch is None:
            return super().clusters(X)
        return self.memberships(X, batch=batch).argmax(axis=1)

    def score(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        batch: Data = None,
        layer: str | None = None,
    ) -> float:
        """Return R², or for counts the fraction of the deviance explained. No rows are gathered."""
        if not self._was_fitted_to_counts:
            X, y, _ = self._split_inputs(X, y, batch, layer, is_poisson=False)
            return super().score(X, y, sample_weight)
        dataset, task = self._open_counts(X, y, sample_weight, batch, layer, needs_slides=True)
        runner = Runner(self._options().progress).quieter()
        return explained_deviance(DaskReduction(dataset, TASK_SIZE, runner), task.fitted_counts)

    def annotate(
        self,
        adata: Data,
        X: Data,
        *,
        key: str = "nmf",
        batch: Data = None,
        layer: str | None = None,
    ) -> None:
        """Store `transform(X, adata)` in `adata.obsm["X_" + key]`, and the basis in `varm[key]`."""
        self._check_anndata(adata)
        self._store_in_anndata(adata, self.transform(X, adata, batch=batch, layer=layer), key)

    def _split_inputs(
        self, X: Data, Y: Data, batch: Data, layer: str | None, *, is_poisson: bool
    ) -> tuple[Data, Data, Batches | None]:
        """Return X, Y and the batches, after looking up any of them that is given by its name."""
        X = covariates_of(X, Y)
        if not isinstance(Y, str) or is_annotated(Y):
            Y, batch = split_batch(Y, batch)
        X, batch = split_batch(X, batch)
        Y = select_layer(Y, layer, needs_counts=is_poisson)
        return X, Y, self._open_batches(batch, is_poisson=is_poisson)

    def _open_counts(
        self, X: Data, Y: Data, weights: Data, batch: Data, layer: str | None, *, needs_slides: bool
    ) -> tuple[Dataset, CountTask]:
        """Open new rows, whose Y may be None. With `needs_slides`, refuse a slide that is new."""
        check_is_fitted(self)
        is_poisson = self._was_fitted_to_counts
        X, Y, batches = self._split_inputs(X, Y, batch, layer, is_poisson=is_poisson)
        if Y is None:
            dataset = Dataset.of(self._open(X), None, **batch_inputs(batches))
            columns = ColumnMatch(None, np.arange(len(self.basis_)))
        else:
            dataset, columns = self._rows_and_columns(X, Y, weights, **batch_inputs(batches))
        predictors = self._predictors_of(batches)
        if needs_slides and batches is not None and None in predictors:
            label = batches.labels[predictors.index(None)]
            raise ValueError(
                f"The fit had no batch {label!r}, so its coordinates tell nothing. Use "
                "transform(X, Y), or fit it with the others."
            )
        return dataset, replace(self._count_task(dataset, columns, batches), predictors=predictors)

    def _predictors_of(self, batches: Batches | None) -> tuple[Predictor | None, ...]:
        """Return what gives the amounts from X in each batch, or None for a slide that is new."""
        if batches is None:
            return (self._amounts_predictor(),)
        feature_map = map_of(self.features_)
        shared = replace(self._predictor, basis=None)
        if not isinstance(feature_map, LandmarkKernel):
            return (shared,) * len(batches.labels)
        slide_coefs = getattr(self, "slide_coef_", [self.coef_])
        return tuple(
            None if position < 0 else replace(shared, coef=slide_coefs[position])
            for position in self._fitted_positions(batches)
        )

    def _routed(self) -> Predictor:
        if hasattr(self, "slide_coef_"):
            raise ValueError(
                "The model was fitted to several batches, each with coordinates of its own. Pass "
                "batch to transform, predict, memberships, clusters, score or annotate, or to "
                "plot.parts."
            )
        return super()._routed()

    @property
    def _is_poisson(self) -> bool:
        """Whether `loss`, as it is set now, is the Poisson loss. Refuses an unknown loss."""
        return arguments.choice("loss", self.loss, LOSSES) == "poisson"

    @property
    def _was_fitted_to_counts(self) -> bool:
        """Whether the fit used the Poisson loss, whatever `loss` has been set to since."""
        return hasattr(self, "prior_counts_")

    def _features_or_default(self, features: Any) -> Any:
        if features is None and self.loss == "poisson":
            return NystromFeatures(whiten="shares")
        return super()._features_or_default(features)

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return replace(super()._read_targets(y, classes), nonnegative=True)

    def _method(self, job: Job) -> tuple[Job, Any]:
        """Choose the method by the loss: one pass and a solve, or EM over the rows."""
        if not self._is_poisson:
            return super()._method(job)
        defaults = KernelNMF().get_params(deep=False)
        for name in _SQUARED_LOSS_PARAMETERS:
            if not np.array_equal(getattr(self, name), defaults[name]):
                raise ValueError(f"{name} has no meaning with loss='poisson'. Leave it out.")
        return job, KernelPoissonMethod(self._row_settings(is_poisson=True))

    def _solver(self) -> NMFSolver:
        self._require_squared_loss()
        return super()._solver()

    def _add_rows(self, X: Data, y: Data, weights: Data, classes: Any) -> Self:
        # The first batch of `partial_fit` is an ordinary fit, which would accept either loss.
        self._require_squared_loss()
        return super()._add_rows(X, y, weights, classes)

    def _require_squared_loss(self) -> None:
        """Refuse the Poisson loss in whatever works from cross-products alone."""
        if self._is_poisson:
            raise ValueError(
                "loss='poisson' needs passes over the rows, so it has no partial_fit, fit_gram or "
                "search. Use fit, which chooses the bandwidth and the rank."
            )

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        if self._was_fitted_to_counts:
            raise ValueError("A fit with loss='poisson' gives shares, and no residuals. Use score.")
        return super()._residuals(X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        # scikit-learn scores on a linear function, which positive sums of kernels fit badly.
        tags.regressor_tags.poor_score = True
        return tags
