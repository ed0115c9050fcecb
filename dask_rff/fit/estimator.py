"""The base classes of every model on a feature map: `Model`, `Regressor` and `Classifier`.

`Model.fit` opens the inputs as a `Job`, runs the pipeline with the `Method` that a subclass
chooses, and keeps the resulting `Predictor`: a frozen function from rows to outputs. Prediction
applies that function, lazily for lazy input. Scoring sums its errors in one pass over the rows.

X is N×p, and there are P outputs or classes. A *route* is how the features are computed: with BLAS,
with Fourier sums, or on a GPU.

A *method* supplies one family's steps to `fit/pipeline.py`. N is the number of rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from numpy.typing import DTypeLike
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import few_encoded_rows, map_rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.features.fourier import features_or_default
from dask_rff.features.routes.base import Route
from dask_rff.features.routes.options import Options
from dask_rff.features.transformer import Features, input_request_of, open_inputs_for
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted, Method, run
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import (
    accuracy,
    label_targets,
    numeric_targets,
    parsed_numeric_targets,
    sum_residuals,
)
from dask_rff.inputs.opening import Input, Source
from dask_rff.inputs.schema import Estimator
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import Targets, class_array
from dask_rff.utils.arrays import Array, Data, Matrix, Precision, RowEncoding, Shape
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as(None, "precision_ coef_ intercept_", predictor="_predictor", features="features_")
class Model(Estimator, ABC):
    """A model on a feature map. A subclass says how y is read, and which method fits it."""

    # The arguments of every subclass's constructor, as the user gave them. They are checked when
    # they are used.
    features: Any
    block_size: Any
    precision: Any
    method: Any
    device: Any
    progress: Any

    features_: Features
    precision_: Precision
    coef_: Array
    # An array of P, or a float if y was a vector.
    intercept_: Any
    _predictor: Predictor

    @abstractmethod
    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        """Check the type and the shape of y, and return how it is read. `classes` lists labels."""

    @abstractmethod
    def _method(self, job: Job) -> tuple[Job, Method[Any, Fitted]]:
        """Check the settings. Return the job, adjusted if need be, and the method that fits it."""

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
        rows, targets, weights = open_inputs_for(self.features, X, y, sample_weight)
        job, method = self._method(self._job(rows, targets, weights, checkpoint=checkpoint))
        return self._assign(run(job, method))

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what `fit` with these arguments will cost, and its precision. Reads no rows.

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
        rows, targets, weights = open_inputs_for(self.features, X, y, sample_weight)
        job, method = self._method(self._job(rows, targets, weights))
        return method.plan(job)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. With `features=None`, `features__<name>` sets up the default map."""
        features = self._features_or_default(params.get("features", self.features))
        changes_map = any(name.startswith("features__") for name in params)
        if changes_map and isinstance(features, Features):
            # A fitted map may serve other models, so it is left as it is.
            params["features"] = clone(features) if features.__sklearn_is_fitted__() else features
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "precision_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        has_encoder = input_request_of(self.features).raw
        tags.input_tags.allow_nan = has_encoder
        tags.input_tags.string = has_encoder
        return tags

    @property
    def _encoding(self) -> RowEncoding | None:
        return self._predictor.encoding

    def _features_or_default(self, features: Any) -> Any:
        """Return the user's feature map, or this model's default if that is None."""
        return features_or_default(features)

    def _options(self) -> Options:
        """Check the arguments that say how a pass runs."""
        return Options.checked(
            self.block_size, self.precision, self.method, self.device, self.progress
        )

    def _job(self, X: Input, y: Input, weights: Data, classes: Any = None, **others: Any) -> Job:
        """Open a job on these inputs. `others` holds any `checkpoint`, and inputs such as folds."""
        read_targets = partial(self._read_targets, classes=classes)
        features = self._features_or_default(self.features)
        parsed_y = self._parse_targets(y)
        return Job.open(X, parsed_y, weights, read_targets, features, self._options(), **others)

    def _assign(self, fitted: Fitted) -> Self:
        """Keep the result of a fit, in place of all that an earlier fit left."""
        self._replace_fitted_attributes(fitted.attributes)
        # Predictions come from the predictor, so a change to `coef_` would silently do nothing.
        self.coef_.flags.writeable = False
        features = fitted.features
        self._predictor = fitted.predictor
        self.features_ = features
        self._set_schema(features.n_features_in_, features._names, features._table_format)
        return self

    def _route(self) -> Route:
        """Return the route of predictions, which use unrounded features after a fit in integers."""
        options = Options.checked(self.block_size, "auto", self.method, self.device, self.progress)
        return options.route(self.features_)

    def _routed(self) -> Predictor:
        """Return the predictor, on the route and the device that the parameters name now.

        The predictor caches the result until those parameters change.
        """
        predictor = self._predictor
        route_settings = (self.block_size, self.method, self.device)
        return predictor.with_projector(
            route_settings,
            lambda: self._route().projector(predictor.feature_map, predictor.precision),
        )

    def _task_size(self) -> TaskSize:
        """Return the bounds on the rows of one task of prediction or scoring."""
        return self._route().task_size(self._predictor.feature_map.n_components)

    def _map_rows(
        self, X: Input, function: Callable[[Matrix], Array], row: Shape, dtype: DTypeLike = float
    ) -> Any:
        """Apply a function of encoded rows to X. Its result for each row has the shape `row`.

        Returns a Dask array if X is lazy, and otherwise a NumPy array.
        """
        # Finding the size of a task would take longer than predicting a few rows.
        few_rows = few_encoded_rows(X)
        if few_rows is not None:
            return function(few_rows)
        return map_rows(X, function, row, dtype, self._task_size(), "predict")

    def _open_for_scoring(self, X: Data, y: Data, sample_weight: Data) -> Dataset:
        """Open new rows with their targets and weights, and check them against the fit."""
        rows, targets, weights = self._open_with_targets(X, y, sample_weight)
        return Dataset.of(rows, weights, y=targets)

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        """Return the sums of the residuals on these rows, from one pass."""
        dataset = self._open_for_scoring(X, y, sample_weight)
        runner = Runner(self._options().progress)
        return sum_residuals(dataset, self._routed(), self._task_size(), runner)


class Regressor(RegressorMixin, Model):
    """A model whose y is numbers."""

    def predict(self, X: Data) -> Any:
        """Return predictions, N or N×P as y was; lazy for Dask or Zarr input."""
        return self._predict(self._open(X))

    def _predict(self, rows: Input) -> Any:
        """`predict` for rows that are already open."""
        predictor = self._routed()
        if self._predictor.targets.flat:
            return self._map_rows(rows, predictor.single_output, ())
        return self._map_rows(rows, predictor.outputs, (predictor.n_outputs,))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return R², averaged over the outputs, from one pass that gathers no rows."""
        return self._residuals(X, y, sample_weight).r2()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return numeric_targets(y, type(self).__name__)

    def _parse_targets(self, y: Input) -> Input:
        return parsed_numeric_targets(y, type(self).__name__)


def squeeze_single_output(fitted: Fitted) -> Fitted:
    """If y was a vector, make `coef_` a vector and `intercept_` a float, as scikit-learn does."""
    if not fitted.predictor.targets.flat:
        return fitted
    single_output = {
        "coef_": fitted.attributes["coef_"][0],
        "intercept_": fitted.attributes["intercept_"][0].item(),
    }
    return replace(fitted, attributes=fitted.attributes | single_output)


class Classifier(ClassifierMixin, Model):
    """A model whose y is labels. It has an output for each class."""

    def predict(self, X: Data) -> Any:
        """Return each row's class with the largest output; lazy for Dask or Zarr input."""
        rows = self._open(X)
        classes = self.classes_
        predict_labels = partial(self._routed().labels, classes)
        return self._map_rows(rows, predict_labels, (), classes.dtype)

    def decision_function(self, X: Data) -> Any:
        """Return each class's score; for two classes, the second less the first.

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
        rows = self._open(X)
        predictor = self._routed()
        n_classes = len(self.classes_)
        if n_classes == 2:
            return self._map_rows(rows, self._margin(predictor), ())
        return self._map_rows(rows, predictor.scores, (n_classes,))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the accuracy, from one pass that gathers no rows."""
        dataset = self._open_for_scoring(X, y, sample_weight)
        runner = Runner(self._options().progress)
        return accuracy(
            dataset, self._routed().class_positions, self.classes_, self._task_size(), runner
        )

    @property
    def classes_(self) -> Array:
        """The labels, in the order of the outputs."""
        check_is_fitted(self)
        return class_array(self._predictor.targets.classes or ())

    def _read_targets(self, y: Source, classes: Any = None) -> Targets:
        return label_targets(y, classes)

    def _margin(self, predictor: Predictor) -> Callable[[Matrix], Array]:
        """Return the function that computes `decision_function` for two classes."""
        return predictor.margin
