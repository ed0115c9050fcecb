"""Models that are solved from a `Gram`: validate, summarise, solve, assign."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from scipy.linalg import LinAlgWarning
from sklearn.frozen import FrozenEstimator

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.threads import driver_threads
from dask_rff.inputs.opening import Input
from dask_rff.maps.features import Features, PendingFeatures, open_for
from dask_rff.maths.equations import Equations
from dask_rff.maths.moments import Moments, require_weight
from dask_rff.maths.rounding import safe_penalty, tolerance, warn_if_cancelled
from dask_rff.maths.targets import Targets, check_classes
from dask_rff.models.base import Classifier, Model, Regressor
from dask_rff.models.scoring import check_class_labels
from dask_rff.routes.options import Options
from dask_rff.storage.checkpoint import check_place
from dask_rff.summary.job import Job
from dask_rff.summary.precision import (
    Outcome,
    expected_precision,
    prepared,
    repeat_if_inexact,
    sample_for,
)
from dask_rff.summary.result import Gram, Plan
from dask_rff.utils.arrays import Array, Data, Precision
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# D×D float64 matrices on the driver when eigenvectors are needed, and LAPACK's room for them.
SPECTRAL_MATRICES = 4.5


@dataclass(frozen=True, eq=False)
class System:
    """The equations of some rows: about their means, for a model with an intercept."""

    moments: Moments
    precision: Precision
    equations: Equations

    @classmethod
    def of(
        cls, moments: Moments, precision: Precision, *, centred: bool, shared: bool = False
    ) -> "System":
        if centred:
            sums = moments.centred_products(), moments.yz, moments.yy
        else:
            sums = moments.feature_products(), moments.cross_products(), moments.response_squares()
        return cls(moments, precision, Equations(*sums, moments.noise, shared))


@dataclass(frozen=True, eq=False)
class Solved:
    """The outputs z(x) coef' + intercept, and whether the summary was too coarse to give them."""

    coef: Array
    intercept: Array
    inexact_coef: bool = False
    # Whether the model reports residuals, and they are lost in rounding.
    inexact_residuals: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    warning: Warning | None = None


class Solver(Protocol):
    """A model's checked settings."""

    @property
    def penalty(self) -> float:
        """What is expected to be added to the diagonal of S."""

    @property
    def centred(self) -> bool:
        """Whether the model has an intercept."""

    @property
    def reports_residuals(self) -> bool:
        """Whether users see a figure that rests on the residual sum of squares."""

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        """The D×D matrices that solving holds. Refuses settings that do not suit these sizes."""

    def solve(self, system: System) -> Solved: ...


@saved_as(None, "gram_ coef_ intercept_")
class GramModel(Model):
    """A subclass gives its `Solver`. Only this kind of model holds matrices of D×D."""

    gram_: Gram
    # The parameters that change only the solve, so that a search can vary them at no cost.
    _tunable: tuple[str, ...] = ("alpha",)

    @abstractmethod
    def _solver(self) -> Solver: ...

    def _store(self, solved: Solved) -> None:
        """Set the fitted attributes that are particular to the model."""
        self.coef_, self.intercept_ = solved.coef, solved.intercept

    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Fit in one pass, plus one sampling read if the map needs it.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X
            Numbers, or for a classifier N labels. A column that is y is not a feature.
        sample_weight : N, optional
            Non-negative weights of the rows.
        checkpoint : path or URL, optional
            A folder from which the same call resumes, as for `gram`.

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, None, checkpoint)

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """What `fit` with these arguments will cost, and in which precision. Reads no rows.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        Plan
            Print it for the passes, tasks and memory, which are its attributes too.
        """
        X, y = open_for(self.features, X, y)
        job = self._job(X, y, sample_weight, None, self.features, self._options())
        matrices = self._solver().matrices(job.n_outputs, job.pending.n_fitted)
        return job.plan(expected_precision(job), matrices)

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
        return self._assign(g, self._solve(g))

    @property
    def features_(self) -> Features:
        return self.gram_.features

    @property
    def _fitted_targets(self) -> Targets:
        classes = self.gram_._moments.classes
        return Targets(classes is not None, classes, self.gram_._flat, self.gram_.output_names)

    def _with(self, params: dict[str, Any]) -> Self:
        """An unfitted copy with these parameters. Unlike a clone, it keeps a fitted map."""
        own = self.get_params(deep=False) | {"features": copy.copy(self.features)}
        return type(self)(**own).set_params(**params)

    def _job(
        self, X: Input, y: Input, weights: Data, classes: Any, features: Any, options: Options
    ) -> Job:
        penalty, dataset = self._solver().penalty, Dataset.of(X, weights, y=y)
        targets = self._read_targets(dataset.sources["y"], classes)
        pending = PendingFeatures(self._or_default(features), X)
        return Job.of(dataset, targets, pending, options, penalty)

    def _fit(self, X: Data, y: Data, weights: Data, classes: Any, checkpoint: Any = None) -> Self:
        solver, options = self._solver(), self._options()
        job = self._job(*open_for(self.features, X, y), weights, classes, self.features, options)
        job.budget(solver.matrices(job.n_outputs, job.pending.n_fitted))
        check_place(checkpoint)
        [job], sample = sample_for([job], with_y=solver.reports_residuals)
        job = prepared(job, sample)
        del sample

        def attempt(jobs: list[Job]) -> Iterator[Outcome[Solved]]:
            solved = self._solve(g := jobs[0].run(checkpoint))
            yield Outcome(jobs[0], g, solved.inexact_coef or solved.inexact_residuals, solved)

        [outcome] = repeat_if_inexact([job], attempt)
        return self._assign(outcome.g, outcome.result)

    def _add_rows(self, X: Data, y: Data, weights: Data, classes: Any) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, weights, classes)
        options = replace(self._options(), precision=self.precision_)
        X, y = self._open_with_targets(X, y)
        job = self._job(X, y, weights, classes, FrozenEstimator(self.features_), options)
        return self.fit_gram(self.gram_ + prepared(job, None).run())

    def _solve(self, g: Gram) -> Solved:
        solver = self._solver()
        warn_if_cancelled(g._moments, g.precision, solver.penalty)
        self._check_summary(g._moments)
        with driver_threads():
            return solver.solve(System.of(g._moments, g.precision, centred=solver.centred))

    def _check_summary(self, moments: Moments) -> None:
        require_weight(moments.weight)

    def _assign(self, g: Gram, solved: Solved) -> Self:
        self.gram_ = replace(g, features=copy.copy(g.features), _source=None)
        self.precision_ = g.precision
        self._set_schema(g.features.n_features_in_, g.features._names, g.features._reading)
        self._store(solved)
        if solved.inexact_coef:
            exact = "Rescale X" if g.method == "blas" else "Pass method='blas'"
            remedy = exact if g.precision == "float64" else "Pass precision='float64'"
            safe = safe_penalty(g._moments, g.precision)
            enough = f" to {safe:.1g} or more" if safe > self._solver().penalty else ""
            warn(
                f"The {g.precision} summary is too coarse for so small an alpha: rounding error "
                f"may change predictions by more than {tolerance(g.precision)}. {remedy}, or raise "
                f"alpha{enough}.",
                LinAlgWarning,
            )
        if solved.warning is not None:
            warn(str(solved.warning), type(solved.warning))
        return self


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

    def _check_summary(self, moments: Moments) -> None:
        super()._check_summary(moments)
        if moments.classes is None:
            raise ValueError(
                "This summary took y as numbers, but a classifier needs labels. Make it with "
                "gram(..., classes='auto')."
            )
        check_class_labels(
            moments.classes, " For a first batch, list them in partial_fit(classes=...)."
        )
