"""The base classes of the estimators that are solved from a `Gram`: the ridge and NMF models.

A `Gram` is the summary of the rows, S = Z'Z and G0 = Y'Z for the features Z. A subclass of
`GramRegressor` or `GramClassifier` supplies only a `Solver`, and inherits `fit`, `fit_gram`,
`partial_fit`, `plan`, prediction and scoring.

There are D features and P outputs.
"""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.features.transformer import open_inputs_for
from dask_rff.fit.estimator import Classifier, Model, Regressor
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.scoring import check_class_labels
from dask_rff.inputs.columns import require_no_other_columns
from dask_rff.linear.gram.method import OnePassMethod, SummaryMethod
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solved, Solver, sum_squared_errors
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.targets import check_classes
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as(None, "gram_")
class GramModel(Model):
    """A model that is solved from a summary. It keeps that D×D summary as `gram_`."""

    gram_: Gram
    # The parameters that `GramSearchCV` may vary. They must affect only `Solver.solve`, and
    # neither the summary nor `Solver.centred`, since all their values share one `System`.
    _tunable: tuple[str, ...] = ("alpha",)

    @abstractmethod
    def _solver(self) -> Solver:
        """Validate the estimator's parameters, and return the `Solver` that they describe.

        This is called before any row is read, and may be called several times for one fit. A
        search calls it on an unfitted copy for each candidate. So it should be cheap, read only
        the constructor's parameters, and raise ValueError or TypeError for a bad one.
        """

    def _check_summary(self, g: Gram) -> None:
        """Raise ValueError if the model cannot be fitted on this summary. By default any will do.

        This runs before the solve, both in `fit` and on a summary that the user passes to
        `fit_gram`. An override should also call the method of its base class.
        """

    @atomic
    def fit_gram(self, g: Gram) -> Self:
        """Fit on a summary from `gram`, reading no rows. The summary's map becomes `features_`.

        Parameters
        ----------
        g : Gram
            From `gram`, or another model's `gram_`.

        Returns
        -------
        self
        """
        if not isinstance(g, Gram):
            raise TypeError(f"fit_gram takes the result of gram(), got {type(g).__name__}.")
        return self._assign(self._one_pass_method().fit_summary(g))

    def score_gram(self, g: Gram) -> float:
        """Return R² on the rows of a summary of this model's map, reading none of them.

        It is averaged over the outputs. For a classifier it is the R² of the one-hot labels, since
        a summary cannot give accuracy.
        """
        check_is_fitted(self)
        moments = self._moments_to_score(g)
        # An NMF model stores its P×D coefficients as the product of two factors.
        coef = self.basis_ @ self.coef_ if hasattr(self, "basis_") else np.atleast_2d(self.coef_)
        [errors] = sum_squared_errors(moments, [Solved(coef, self._predictor.intercept)])
        # As in scikit-learn, a constant output scores 1 if it is predicted exactly, and else 0.
        unexplained = (errors > 0).astype(float)
        np.divide(errors, moments.yy, out=unexplained, where=moments.yy > 0)
        return float(1 - unexplained.mean())

    def _moments_to_score(self, summary: Gram) -> Moments:
        """Return a summary's moments with the outputs or classes of this model, in its order."""
        moments = self.gram_._aligned_moments(summary)
        classes = self.gram_._moments.classes
        if classes is None:
            return moments
        unknown_classes = set(moments.classes or ()) - set(classes)
        if unknown_classes:
            raise ValueError(
                f"The summary has the classes {sorted(unknown_classes)}, which the model lacks."
            )
        return moments.with_classes(classes)

    def _copy_with_params(self, params: Mapping[str, object]) -> Self:
        """Return an unfitted copy with these parameters. Unlike a clone, it keeps a fitted map."""
        current_params = self.get_params(deep=False) | {"features": copy.copy(self.features)}
        return type(self)(**current_params).set_params(**params)

    def _method(self, job: Job) -> tuple[Job, OnePassMethod]:
        return job, self._one_pass_method()

    def _one_pass_method(self) -> OnePassMethod:
        return OnePassMethod(self._solver(), self._check_summary, self._options().progress)

    @atomic
    def _add_rows(self, X: Data, y: Data, weights: Data, classes: Sequence[object] | None) -> Self:
        """Implement `partial_fit`: fit on a first batch, or add a later one to the summary."""
        if self.__sklearn_is_fitted__():
            batch_summary = self._summarise_batch(X, y, weights, classes)
            return self.fit_gram(self.gram_._add_allowing_overlap(batch_summary))
        X, y, weights = open_inputs_for(self.features, X, y, weights)
        job, method = self._method(self._job(X, y, weights, classes))
        return self._assign(run(job, replace(method, may_refine=False)))

    def _summarise_batch(
        self, X: Data, y: Data, weights: Data, classes: Sequence[object] | None
    ) -> Gram:
        """Return the summary of new rows, with the feature map and the precision of the fit."""
        X = self._input_request.open_frame(X, y, weights)
        require_no_other_columns(self._input_request, X, y, weights)
        X, y, weights = self._open_with_targets(X, y, weights)
        read_targets = partial(self._read_targets, classes=classes)
        options = replace(self._options(), precision=self.precision_)
        job = Job.open(X, y, weights, read_targets, FrozenEstimator(self.features_), options)
        job = replace(job, penalty=self._solver().penalty)
        return run(job, SummaryMethod())


class GramRegressor(Regressor, GramModel):
    """The base class of a regressor that is solved from a `Gram`, as `KernelRidge` is.

    A subclass needs three things:

    - A constructor that only stores its arguments. These must include `features`, `block_size`,
      `precision`, `method`, `device` and `progress`, with the meanings that `KernelRidge` gives.
    - `_solver`, which validates the other arguments and returns a `Solver`.
    - `_tunable`, the names of those arguments that `GramSearchCV` may vary, unless that is
      `("alpha",)`.

    It may override `_check_summary` to refuse some summaries. Declare it with `@saved_as` if it is
    to be saved.
    """

    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Add rows to the summary and solve again: exactly the fit on all rows so far.

        The first call fixes the map and the precision.

        Parameters
        ----------
        X, y, sample_weight
            The new rows, as for `fit`.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, sample_weight, classes=None)


class GramClassifier(Classifier, GramModel):
    """The base class of a classifier that is solved from a `Gram`, as `KernelRidgeClassifier` is.

    A subclass is written as for `GramRegressor`. Its solver sees the labels as a one-hot Y, with a
    column for each class even if there are two. The class with the largest output is predicted.
    """

    def partial_fit(
        self,
        X: Data,
        y: Data,
        classes: Sequence[object] | Array | None = None,
        sample_weight: Data = None,
    ) -> Self:
        """Add rows to the summary and solve again: exactly the fit on all rows so far.

        The first call fixes the map and the precision. New labels become new classes, so
        `classes` is needed only if the first batch holds a single one.

        Parameters
        ----------
        X, y, sample_weight
            The new rows, as for `fit`.
        classes : list of labels, optional

        Returns
        -------
        self
        """
        sorted_classes = None if classes is None else sorted(check_classes(classes))
        return self._add_rows(X, y, sample_weight, sorted_classes)

    def _check_summary(self, g: Gram) -> None:
        """Refuse a summary of a numeric y, or of fewer than two classes."""
        super()._check_summary(g)
        classes = g._moments.classes
        if classes is None:
            raise ValueError(
                "This summary took y as numbers, but a classifier needs labels. Make it with "
                "gram(..., classes='auto')."
            )
        check_class_labels(classes, " For a first batch, list them in partial_fit(classes=...).")
