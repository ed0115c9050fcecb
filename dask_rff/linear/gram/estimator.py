"""The estimators that are solved from a `Gram`."""

import copy
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.features.transformer import open_for
from dask_rff.fit.estimator import Classifier, Model, Regressor
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.scoring import check_class_labels
from dask_rff.inputs.columns import require_no_other_columns
from dask_rff.linear.gram.method import OnePass, Summarise
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solved, Solver
from dask_rff.linear.search.scoring import fold_errors
from dask_rff.numerics.targets import check_classes
from dask_rff.utils.arrays import Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as(None, "gram_")
class GramModel(Model):
    """A subclass gives its `Solver`. Only this kind of model holds matrices of D×D."""

    gram_: Gram
    # The parameters that change only the solve, so that a search can vary them at no cost.
    _tunable: tuple[str, ...] = ("alpha",)

    @abstractmethod
    def _solver(self) -> Solver: ...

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
        return self._assign(self._one_pass().solve_summary(g))

    def score_gram(self, g: Gram) -> float:
        """Return R² on the rows of a summary of this model's map, reading none of them.

        For a classifier it is the R² of the one-hot labels, since a summary cannot give accuracy.
        """
        check_is_fitted(self)
        held_out, own = self.gram_._aligned(g), self.gram_._moments
        if own.classes is not None:
            if unknown := set(held_out.classes or ()) - set(own.classes):
                raise ValueError(
                    f"The summary has the classes {sorted(unknown)}, which the model lacks."
                )
            held_out = held_out.over(own.classes)
        coef = self.basis_ @ self.coef_ if hasattr(self, "basis_") else np.atleast_2d(self.coef_)
        [errors] = fold_errors(held_out, [Solved(coef, self._predictor.intercept)])
        lost = np.divide(errors, held_out.yy, out=(errors > 0).astype(float), where=held_out.yy > 0)
        return float(1 - lost.mean())

    def _with(self, params: dict[str, Any]) -> Self:
        """An unfitted copy with these parameters. Unlike a clone, it keeps a fitted map."""
        own = self.get_params(deep=False) | {"features": copy.copy(self.features)}
        return type(self)(**own).set_params(**params)

    def _method(self, job: Job) -> tuple[Job, OnePass]:
        return job, self._one_pass()

    def _one_pass(self) -> OnePass:
        return OnePass(self._solver(), self._check_summary, self._options().progress)

    def _check_summary(self, g: Gram) -> None:
        """Refuse a summary that does not suit the model."""

    @atomic
    def _add_rows(self, X: Data, y: Data, weights: Data, classes: Any) -> Self:
        if not self.__sklearn_is_fitted__():
            job = self._job(*open_for(self.features, X, y, weights), classes)
            return self._assign(run(*self._method(job)))
        X = self._wanted.frame(X, y, weights)
        require_no_other_columns(self._wanted, X, y, weights)
        X, y, weights = self._open_with_targets(X, y, weights)
        read = partial(self._read_targets, classes=classes)
        options = replace(self._options(), precision=self.precision_)
        job = Job.open(X, y, weights, read, FrozenEstimator(self.features_), options)
        job = replace(job, penalty=self._solver().penalty)
        return self.fit_gram(self.gram_._plus(run(job, Summarise())))


class GramRegressor(Regressor, GramModel):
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
        return self._add_rows(X, y, sample_weight, None)


class GramClassifier(Classifier, GramModel):
    def partial_fit(
        self, X: Data, y: Data, classes: Any = None, sample_weight: Data = None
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
        listed = None if classes is None else sorted(check_classes(classes))
        return self._add_rows(X, y, sample_weight, listed)

    def _check_summary(self, g: Gram) -> None:
        super()._check_summary(g)
        if (classes := g._moments.classes) is None:
            raise ValueError(
                "This summary took y as numbers, but a classifier needs labels. Make it with "
                "gram(..., classes='auto')."
            )
        check_class_labels(classes, " For a first batch, list them in partial_fit(classes=...).")
