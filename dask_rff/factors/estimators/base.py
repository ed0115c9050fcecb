"""The base classes of NMF with covariates: of `SignedNMF`, `KernelNMF` and their classifiers.

The model is Y' ≈ W C Z', for the features Z (N×D) of X, the basis W (`basis_`, P×Q) and the
coefficients C (`coef_`, Q×D). Each row's *amounts* of the Q parts are B = Z C'. Fitting and
prediction come from `GramModel`, which sums the rows into cross-product matrices (a `Gram`) and
hands those to the solver that is built here.

The *basis* W has a column for each of the Q parts, and Q is the rank. There are N rows, D features
and P columns of Y.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.factors.basis import row_shares
from dask_rff.factors.estimators.inputs import ColumnMatch
from dask_rff.factors.estimators.parts import PartsMixin
from dask_rff.factors.from_gram.factoriser import Factoriser
from dask_rff.factors.from_gram.problem import CONSTRAINTS, Problem
from dask_rff.factors.from_gram.solver import NMFSolver
from dask_rff.features.identity import IdentityFeatures
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import sum_residuals
from dask_rff.inputs.annotated import covariates_of
from dask_rff.inputs.opening import Input
from dask_rff.linear.gram.estimator import GramClassifier, GramModel
from dask_rff.numerics.residuals import Diagnostics, Residuals
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as(None, "spectrum_ noise_edge_")
class FactorModel(PartsMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, GramModel):
    """Y' ≈ W C Z'. Each public subclass has its own constructor, which scikit-learn reads."""

    # The constructor's arguments, which are checked only when the model is fitted.
    alpha: float
    l1: float
    basis_constraint: str
    ortho: float
    smooth: float
    basis_init: ArrayLike | None

    _tunable = ("alpha", "l1", "rank")
    # Whether C may be negative.
    _signed: ClassVar[bool]

    def transform(self, X: Data, Y: Data = None) -> Any:
        """Return each row's amount of each part, B = Z C'.

        Parameters
        ----------
        X : table, path or array of N×p
        Y : None
            Only `KernelNMF` takes the rows' own outputs.

        Returns
        -------
        array of N×Q
            Lazy for Dask or Zarr input.
        """
        if Y is not None:
            raise TypeError(
                f"{type(self).__name__}.transform takes X alone. Only KernelNMF takes Y."
            )
        rows = self._open(X)
        # This refuses a choice of `set_output` that would gather a lazy X.
        self._output_kind(rows)
        return self._map_rows(rows, self._amounts_predictor().scores, (self.rank_,))

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Any) -> Any:
        """`fit`, and then `transform` of the same X."""
        return self.fit(X, y, **fit_params).transform(covariates_of(X, y))

    def annotate(self, adata: Data, X: Data, *, key: str = "nmf") -> None:
        """Store the amounts in `adata.obsm["X_" + key]`, and the basis in `adata.varm[key]`.

        Parameters
        ----------
        adata : AnnData
        X : a key of `adata.obsm`, or a table or array of N×p
        key : str
        """
        self._check_anndata(adata)
        amounts = self.transform(covariates_of(X, adata))
        self._store_in_anndata(adata, amounts, key)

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

    def _method(self, job: Job) -> tuple[Job, Any]:
        # Missing entries of y are imputed by further passes. Only `fit` comes through here: a
        # search, or a later batch of `partial_fit`, cannot read its rows again.
        targets = replace(job.targets, allows_missing=True)
        return super()._method(replace(job, targets=targets))

    def _solver(self) -> NMFSolver:
        """Check the constructor's arguments, and return the solver that they describe."""
        problem = Problem(
            alpha=arguments.number("alpha", self.alpha),
            constraint=arguments.choice("basis_constraint", self.basis_constraint, CONSTRAINTS),
            ortho=arguments.number("ortho", self.ortho),
            smooth=arguments.number("smooth", self.smooth),
            tol=arguments.number("tol", self.tol),
            max_iter=arguments.integer("max_iter", self.max_iter),
            l1=arguments.number("l1", self.l1),
            signed=self._signed,
        )
        basis_init = None
        if self.basis_init is not None:
            basis_init = arguments.finite_array("basis_init", self.basis_init, (None, None))
        solver, coef_init = self._solver_name_and_coef_init()
        if self._is_rank_auto and (basis_init is not None or coef_init is not None):
            raise ValueError("A given start fixes the rank. Leave out the start, or rank='auto'.")
        factoriser = Factoriser(
            problem=problem,
            solver=solver,
            rank=self._checked_rank(),
            basis_init=basis_init,
            coef_init=coef_init,
            n_init=arguments.integer("n_init", self.n_init),
            seed=arguments.seed(self.random_state),
        )
        return NMFSolver(factoriser, is_classifier(self), self._is_rank_auto)

    def _solver_name_and_coef_init(self) -> tuple[str, ArrayLike | None]:
        """Return the two settings that only the signed models let users choose."""
        return "als", None

    def _assign(self, fitted: Fitted) -> Self:
        """Keep the fit, and warn if it found nothing."""
        super()._assign(fitted)
        attributes = fitted.attributes
        if "spectrum_" in attributes and attributes["spectrum_"][0] <= attributes["noise_edge_"]:
            warn(
                "rank='auto' found nothing in y above the noise, and takes rank 1. Try another "
                "gamma, or more rows."
            )
        if self.l1 and not self.coef_.any():
            warn(f"l1={self.l1} makes every coefficient zero, and so every output. Lower l1.")
        return self

    def _amounts_predictor(self) -> Predictor:
        """Return the predictor whose scores are the amounts B, and not the outputs B W'."""
        coef = map_of(self.features_).raw_coefficients(self.coef_)
        return replace(self._routed(), coef=coef, intercept=np.zeros(len(coef)), basis=None)

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        """Sum the residuals as any model does, but leave out missing entries of a numeric y."""
        dataset = self._open_for_scoring(X, y, sample_weight)
        predictor = self._routed()
        targets = replace(predictor.targets, allows_missing=not predictor.targets.labels)
        runner = Runner(self._options().progress)
        return sum_residuals(
            dataset, replace(predictor, targets=targets), self._task_size(), runner
        )

    def _rows_and_columns(
        self, X: Data, Y: Data, weights: Data, **others: Input
    ) -> tuple[Dataset, ColumnMatch]:
        """Open rows with their outputs, and pair the columns of Y with the rows of the basis."""
        rows, targets, weights = self._open_with_targets(X, Y, weights)
        dataset = Dataset.of(rows, weights, y=targets, **others)
        if self._predictor.targets.labels:
            return dataset, ColumnMatch(None, np.arange(len(self.basis_)))
        return dataset, self._match_columns(targets.names, math.prod(targets.values.shape[1:]))

    @property
    def _output_names(self) -> tuple[Any, ...] | None:
        """The classes, or the names of the columns of Y if it had any."""
        targets = self._predictor.targets
        return targets.classes or targets.names

    @property
    def _feature_labels(self) -> list[str] | list[int]:
        """The names of the columns of X if those are the features, and otherwise numbers."""
        features = self.features_
        if isinstance(features, IdentityFeatures):
            encoder = features.encoder_
            names = features._names if encoder is None else encoder.get_feature_names_out()
            if names is not None:
                return list(names)
        return list(range(self.coef_.shape[1]))


class FactorClassifier(GramClassifier, FactorModel):
    """A factorisation of one-hot labels. Its outputs are fitted indicators of the classes."""

    probability: str

    def predict_proba(self, X: Data) -> Any:
        """Return the outputs as shares that sum to 1, in the way that `probability` names.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×P
            In the order of `classes_`. Lazy for Dask or Zarr input.
        """
        rows = self._open(X)
        to_probabilities = predict_shares if self._clips_probabilities() else _predict_on_simplex
        return self._map_rows(rows, partial(to_probabilities, self._routed()), (len(self.basis_),))

    def _margin(self, predictor: Predictor) -> Callable[[Matrix], Array]:
        return (
            partial(_margin_of_shares, predictor)
            if self._clips_probabilities()
            else predictor.margin
        )

    def _clips_probabilities(self) -> bool:
        """Check `probability`, and return whether it is "clip"."""
        return arguments.choice("probability", self.probability, ("clip", "simplex")) == "clip"

    def _solver(self) -> NMFSolver:
        # A bad `probability` is refused before the fit, and not at the first prediction.
        self._clips_probabilities()
        return super()._solver()


def predict_shares(predictor: Predictor, X: Matrix) -> Array:
    """Return the positive outputs as shares of their sum, or equal shares where there are none."""
    return row_shares(predictor.outputs(X))


def _margin_of_shares(predictor: Predictor, X: Matrix) -> Array:
    """Return the second class's share less the first's, for `decision_function`.

    Negative outputs are added to the shares, so that rows whose shares are 0 and 1 still differ.
    """
    outputs = predictor.outputs(X)
    extended_shares = row_shares(outputs) + np.minimum(outputs, 0)
    return extended_shares[:, 1] - extended_shares[:, 0]


def _predict_on_simplex(predictor: Predictor, X: Matrix) -> Array:
    """Return the Euclidean projection of each row's outputs onto the probability simplex.

    It is max(outputs - t, 0), for the threshold t at which that sums to 1.
    """
    outputs = predictor.outputs(X)
    # A shift leaves the projection as it is, and this one avoids cancellation.
    outputs -= outputs.max(axis=1, keepdims=True)
    # Keeping the k largest outputs implies a threshold. The right one is the largest over k.
    cumulative_sums = np.sort(outputs, axis=1)[:, ::-1].cumsum(axis=1)
    thresholds = (cumulative_sums - 1) / np.arange(1, outputs.shape[1] + 1)
    return np.maximum(outputs - thresholds.max(axis=1, keepdims=True), 0)
