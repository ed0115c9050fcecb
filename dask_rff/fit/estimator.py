"""What the models on a feature map share: each runs the pipeline, and keeps its predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows, needs_no_task
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.features.fourier import or_default
from dask_rff.features.routes.base import Route
from dask_rff.features.routes.options import Options
from dask_rff.features.transformer import Features, open_for, wanted_for
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted, Method, run
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import (
    accuracy,
    label_targets,
    numeric_targets,
    parsed_numeric_targets,
    residuals,
)
from dask_rff.inputs.opening import Input, Source
from dask_rff.inputs.schema import Estimator
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, Data, Encode, Matrix, Precision, Shape
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as, saved_fields


@saved_as(None, "precision_ coef_ intercept_", predictor="_predictor", features="features_")
class Model(Estimator, ABC):
    """A subclass gives the `Method` by which it is fitted."""

    features: Any
    block_size: Any
    precision: Any
    method: Any
    device: Any
    progress: Any
    features_: Features
    precision_: Precision
    coef_: Array
    intercept_: Any
    _predictor: Predictor

    @abstractmethod
    def _read_targets(self, y: Source, classes: Any = None) -> Targets: ...

    @abstractmethod
    def _method(self, job: Job) -> tuple[Job, Method[Any, Fitted]]:
        """Check the settings, and return the method that they ask for with its job."""

    @atomic
    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Fit the model. Before its passes, it reads a sample of the rows if it needs one.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X
            Numbers, or for a classifier N labels. A column that is y is not a feature.
        sample_weight : N, or the name of a column of X, optional
            Non-negative weights of the rows.
        checkpoint : path or URL, optional
            A folder from which the same call resumes, to the same bits.

        Returns
        -------
        self
        """
        job = self._job(*open_for(self.features, X, y, sample_weight), checkpoint=checkpoint)
        return self._assign(run(*self._method(job)))

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """What `fit` with these arguments will cost, and in which precision. Reads no rows.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        Plan
            Print it for the passes, tasks and memory, which are its attributes too. For a fit by
            passes that cannot keep its rows, `n_passes` is an upper bound, from `max_iter`.
        """
        job, method = self._method(self._job(*open_for(self.features, X, y, sample_weight)))
        return method.plan(job)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. With `features=None`, `features__<name>` sets up the default map."""
        features = self._or_default(params.get("features", self.features))
        if isinstance(features, Features) and any(key.startswith("features__") for key in params):
            # A fitted map may serve other models, so it is left as it is.
            params["features"] = clone(features) if features.__sklearn_is_fitted__() else features
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "precision_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = wanted_for(self.features).raw
        return tags

    @property
    def _encoding(self) -> Encode | None:
        return self._predictor.encoding

    def _or_default(self, features: Any) -> Any:
        """Return the map, or this model's default for None."""
        return or_default(features)

    def _scored_rows(self, X: Data, y: Data, sample_weight: Data) -> Dataset:
        rows, targets, weights = self._open_with_targets(X, y, sample_weight)
        return Dataset.of(rows, weights, y=targets)

    def _options(self) -> Options:
        return Options.checked(
            self.block_size, self.precision, self.method, self.device, self.progress
        )

    def _job(self, X: Input, y: Input, weights: Data, classes: Any = None, **others: Any) -> Job:
        read, features = (
            partial(self._read_targets, classes=classes),
            self._or_default(self.features),
        )
        return Job.open(
            X, self._parsed_targets(y), weights, read, features, self._options(), **others
        )

    def _assign(self, fitted: Fitted) -> Self:
        for name in saved_fields(type(self)).values():
            if name.endswith("_"):
                self.__dict__.pop(name, None)
        self.__dict__.update(fitted.attributes)
        # Predictions come from the predictor, so a change to them would be lost in silence.
        self.coef_.flags.writeable = False
        self._predictor, self.features_ = fitted.predictor, (features := fitted.features)
        self._set_schema(features.n_features_in_, features._names, features._reading)
        return self

    def _route(self) -> Route:
        """Return the route of predictions, which use unrounded features after a fit in integers."""
        options = Options.checked(self.block_size, "auto", self.method, self.device, self.progress)
        return options.route(self.features_)

    def _routed(self) -> Predictor:
        """Return the predictor on the route and the device that are set now."""
        own, settings = self._predictor, (self.block_size, self.method, self.device)
        return own.routed(settings, lambda: self._route().projector(own.feature_map, own.precision))

    def _task_size(self) -> TaskSize:
        return self._route().task_size(self._predictor.feature_map.n_components)

    def _map_rows(
        self, X: Input, function: Callable[[Matrix], Array], row: Shape, dtype: Any = float
    ) -> Any:
        if needs_no_task(X):
            return function(X.values)
        return map_rows(X, function, row, dtype, self._task_size(), "predict")

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        dataset, runner = self._scored_rows(X, y, sample_weight), Runner(self._options().progress)
        return residuals(dataset, self._routed(), self._task_size(), runner)


class Regressor(RegressorMixin, Model):
    """A model whose y is numbers."""

    def predict(self, X: Data) -> Any:
        """Predictions, N or N×P as y was; lazy for Dask or Zarr input."""
        return self._predict(self._open(X))

    def _predict(self, rows: Input) -> Any:
        scores = self._routed()
        if self._predictor.targets.flat:
            return self._map_rows(rows, scores.single_output, ())
        return self._map_rows(rows, scores.outputs, (scores.n_outputs,))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², averaged over the outputs, in one pass that gathers no rows."""
        return self._residuals(X, y, sample_weight).r2()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return numeric_targets(y, type(self).__name__)

    def _parsed_targets(self, y: Input) -> Input:
        return parsed_numeric_targets(y, type(self).__name__)


def flattened(fitted: Fitted) -> Fitted:
    """Return the fit with a vector of coefficients and one intercept, if y was a vector."""
    if not fitted.predictor.targets.flat:
        return fitted
    coef, intercept = fitted.attributes["coef_"][0], fitted.attributes["intercept_"][0].item()
    return replace(fitted, attributes=fitted.attributes | {"coef_": coef, "intercept_": intercept})


class Classifier(ClassifierMixin, Model):
    """A model whose y is labels."""

    def predict(self, X: Data) -> Any:
        """The class with the largest output, for each row; lazy for Dask or Zarr input."""
        rows, classes = self._open(X), self.classes_
        return self._map_rows(rows, partial(self._routed().labels, classes), (), classes.dtype)

    def decision_function(self, X: Data) -> Any:
        """Each class's score; for two classes, the second less the first.

        A score is the class's fitted indicator, or under the log loss its log odds. For two classes
        under an NMF's probability="clip", positive indicators are first scaled to sum to 1, so that
        rows rank as their probabilities do.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×P, or N for two classes
            Lazy for Dask or Zarr input.
        """
        rows, scores = self._open(X), self._routed()
        if len(self.classes_) == 2:
            return self._map_rows(rows, self._margin(scores), ())
        return self._map_rows(rows, scores.scores, (len(self.classes_),))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Accuracy, in one pass that gathers no rows."""
        dataset = self._scored_rows(X, y, sample_weight)
        runner = Runner(self._options().progress)
        return accuracy(dataset, self._routed().choices, self.classes_, self._task_size(), runner)

    @property
    def classes_(self) -> Array:
        check_is_fitted(self)
        return class_array(self._predictor.targets.classes or ())

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return label_targets(y, classes)

    def _margin(self, scores: Predictor) -> Callable[[Matrix], Array]:
        return scores.margin
