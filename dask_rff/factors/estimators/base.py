"""The one implementation behind the four factorisations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, is_classifier

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.factors.estimators.parts import Parts
from dask_rff.factors.from_gram.fit import Factoriser
from dask_rff.factors.from_gram.problem import CONSTRAINTS, Settings
from dask_rff.factors.from_gram.solver import NMFSolver
from dask_rff.features.identity import IdentityFeatures
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import residuals
from dask_rff.inputs.annotated import covariates_of
from dask_rff.inputs.columns import output_order
from dask_rff.linear.gram.estimator import GramClassifier, GramModel
from dask_rff.numerics.residuals import Diagnostics, Residuals
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@saved_as(None, "spectrum_ noise_edge_")
class Factors(Parts, ClassNamePrefixFeaturesOutMixin, TransformerMixin, GramModel):
    """Y' ≈ X C Z'. Each public class has its own constructor, which scikit-learn reads."""

    alpha: Any
    l1: Any
    basis_constraint: Any
    ortho: Any
    smooth: Any
    basis_init: Any

    _tunable = ("alpha", "l1", "rank")
    # Whether C may be negative.
    _signed: ClassVar[bool]

    def transform(self, X: Data, Y: Data = None) -> Any:
        """Each row's amount of each component, B' = Z C', rebuilt block by block.

        Parameters
        ----------
        X : table, path or array of N×p
        Y : array of N×P, optional
            For `KernelNMF`, the rows' own outputs. The amounts then follow them as far as they are
            more than noise, and otherwise follow X.

        Returns
        -------
        array of N×Q
            Lazy for Dask or Zarr input.
        """
        if Y is not None:
            return self._own_amounts(X, Y)
        self._output_kind(rows := self._open(X))
        return self._map_rows(rows, self._components().scores, (self.rank_,))

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Any) -> Any:
        """`fit`, and then `transform` of the same X."""
        return self.fit(X, y, **fit_params).transform(covariates_of(X, y))

    def annotate(self, adata: Any, X: Data, *, key: str = "nmf") -> None:
        """Store the amounts in `adata.obsm["X_" + key]`, and the basis in `adata.varm[key]`.

        Parameters
        ----------
        adata : AnnData
            Its matrix is Y. A `KernelNMF` uses it as `transform(X, Y)` does.
        X : a key of `adata.obsm`, or a table or array of N×p
        key : str
        """
        self._require_own_columns(adata)
        X = covariates_of(X, adata)
        self._store(adata, self.transform(X, None if self._signed else adata), key)

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        dataset, own = self._scored_rows(X, y, sample_weight), self._routed()
        own = replace(own, targets=replace(own.targets, is_lenient=not own.targets.labels))
        return residuals(dataset, own, self._task_size(), Runner(self._options().progress))

    def _own_amounts(self, X: Data, Y: Data) -> Any:
        raise TypeError(f"{type(self).__name__}.transform takes X alone. Only KernelNMF takes Y.")

    def _with_outputs(self, X: Data, Y: Data, weights: Data) -> tuple[Dataset, Array]:
        """Return new rows, and the basis in the order of their outputs."""
        dataset, targets, W = self._scored_rows(X, Y, weights), self._predictor.targets, self.basis_
        if not targets.labels and np.prod(shape := dataset.sources["y"].shape[1:]) != len(W):
            raise ValueError(f"Y has rows of shape {shape}, but the model has {len(W)} outputs.")
        order = output_order(targets.names, dataset.outputs)
        return dataset, W if order is None else W[np.argsort(order)]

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
    def _output_names(self) -> Any:
        return self._predictor.targets.classes or self._predictor.targets.names

    @property
    def _feature_labels(self) -> list[Any]:
        """The names of the columns of X if those are the features, and otherwise numbers."""
        features, names = self.features_, None
        if isinstance(features, IdentityFeatures):
            encoder = getattr(features, "encoder_", None)
            names = features._names if encoder is None else encoder.get_feature_names_out()
        return list(range(self.coef_.shape[1]) if names is None else names)

    def _method(self, job: Job) -> tuple[Job, Any]:
        # Only a whole fit can come back to fill the gaps of y, which a search or a batch cannot.
        return super()._method(replace(job, targets=replace(job.targets, is_lenient=True)))

    def _assign(self, fitted: Fitted) -> Self:
        super()._assign(fitted)
        found = fitted.attributes
        if "spectrum_" in found and found["spectrum_"][0] <= found["noise_edge_"]:
            warn(
                "rank='auto' found nothing in y above the noise, and takes rank 1. Try another "
                "gamma, or more rows."
            )
        if self.l1 and not self.coef_.any():
            warn(f"l1={self.l1} makes every coefficient zero, and so every output. Lower l1.")
        return self

    def _components(self) -> Predictor:
        """Return the predictor whose scores are the rows of B'."""
        coef = map_of(self.features_).raw_coefficients(self.coef_)
        return replace(self._routed(), coef=coef, intercept=np.zeros(len(coef)), basis=None)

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
        rows, function = (
            self._open(X),
            partial(shares if self._clips() else _on_simplex, self._routed()),
        )
        return self._map_rows(rows, function, (len(self.basis_),))

    def _margin(self, scores: Predictor) -> Callable[[Matrix], Array]:
        return partial(_margin_of_shares, scores) if self._clips() else scores.margin

    def _clips(self) -> bool:
        return arguments.choice("probability", self.probability, ("clip", "simplex")) == "clip"

    def _solver(self) -> NMFSolver:
        self._clips()
        return super()._solver()


def shares(scores: Predictor, X: Matrix) -> Array:
    """Return the positive outputs as shares of their sum, or equal shares where there are none."""
    return _shares(scores.outputs(X))


def _margin_of_shares(scores: Predictor, X: Matrix) -> Array:
    """Return the second share less the first, going on beyond ±1 as an output turns negative."""
    outputs = scores.outputs(X)
    return np.diff(_shares(outputs) + np.minimum(outputs, 0))[:, 0]


def _shares(outputs: Array) -> Array:
    positive = np.maximum(outputs, 0)
    positive[~positive.any(axis=1)] = 1
    return positive / positive.sum(axis=1, keepdims=True)


def _on_simplex(scores: Predictor, X: Matrix) -> Array:
    """Return the point nearest to each row's outputs whose entries are at least 0 and sum to 1."""
    outputs = scores.outputs(X)
    outputs -= outputs.max(axis=1, keepdims=True)
    # Each count of kept classes implies a shift, and the right one is the largest.
    totals = np.sort(outputs, axis=1)[:, ::-1].cumsum(axis=1)
    shifts = (totals - 1) / np.arange(1, outputs.shape[1] + 1)
    return np.maximum(outputs - shifts.max(axis=1, keepdims=True), 0)
