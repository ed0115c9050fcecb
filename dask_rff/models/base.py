"""A fitted model is coefficients on a feature map, however they were found."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows, needs_no_task
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.columns import output_order
from dask_rff.inputs.opening import Input, Source, holds_text, is_lazy
from dask_rff.inputs.schema import Estimator
from dask_rff.maps.features import Features, map_of, wanted_for
from dask_rff.maps.fourier import or_default
from dask_rff.maths.moments import require_weight
from dask_rff.maths.residuals import Residuals
from dask_rff.maths.targets import Targets, class_array
from dask_rff.models.scoring import Linear, accuracy, label_targets
from dask_rff.routes.base import Route
from dask_rff.routes.options import Options
from dask_rff.summary.job import choose_targets
from dask_rff.utils.arrays import Array, Data, Encode, Matrix, Precision, Shape, real_type
from dask_rff.utils.saved import saved_as


@saved_as(None, "precision_")
class Model(Estimator, ABC):
    """Predicts and scores. A subclass fits, and gives `features_`, `coef_` and `precision_`."""

    features: Any
    block_size: Any
    precision: Any
    method: Any
    device: Any
    progress: Any
    precision_: Precision
    coef_: Array
    intercept_: Any

    @property
    @abstractmethod
    def features_(self) -> Features: ...

    @property
    @abstractmethod
    def _fitted_targets(self) -> Targets:
        """How y was read when fitting, with its classes if it was labels."""

    @abstractmethod
    def _read_targets(self, y: Source, classes: Any) -> Targets: ...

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
        return self.features_._encoding

    def _or_default(self, features: Any) -> Any:
        """Return the map, or this model's default for None."""
        return or_default(features)

    def _scored_rows(self, X: Data, y: Data, sample_weight: Data) -> Dataset:
        rows, targets = self._open_with_targets(X, y)
        return Dataset.of(rows, sample_weight, y=targets)

    def _options(self) -> Options:
        return Options.checked(
            self.block_size, self.precision, self.method, self.device, self.progress
        )

    def _route(self) -> Route:
        """Return the route of predictions, which use unrounded features after a fit in int8."""
        options = Options.checked(self.block_size, "auto", self.method, self.device, self.progress)
        return options.route(self.features_)

    def _outputs(self) -> tuple[Array, Array]:
        """Return the fitted coefficients (P×D) and intercepts (P)."""
        return np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)

    def _scores(self) -> Linear:
        return self._linear(*self._outputs())

    def _linear(self, coef: Array, intercept: Array | float = 0.0) -> Linear:
        feature_map = map_of(self.features_)
        project = self._route().projector(feature_map.raw, real_type(self.precision_))
        return Linear(project, feature_map.raw_coefficients(coef), intercept)

    def _task_size(self) -> TaskSize:
        return self._route().task_size(map_of(self.features_).raw.n_components)

    def _map_rows(
        self, X: Input, function: Callable[[Matrix], Array], row: Shape, dtype: Any = float
    ) -> Any:
        if needs_no_task(X):
            return function(X.values)
        return map_rows(X, function, row, dtype, self._task_size(), "predict")

    def _residuals(self, X: Data, y: Data, sample_weight: Data) -> Residuals:
        """Compare the outputs with y, which is one-hot for a model of labels, in one pass."""
        dataset = self._scored_rows(X, y, sample_weight)
        y, scores, targets = dataset.sources["y"], self._scores(), self._fitted_targets
        if targets.labels:
            targets = choose_targets(y, targets.classes)
        elif math.prod(y.shape[1:]) != len(scores.coef):
            raise ValueError(
                f"y has shape {y.shape}, but the model has {len(scores.coef)} outputs."
            )
        elif (order := output_order(targets.names, dataset.outputs)) is not None:
            scores = scores.reordered(np.argsort(order))
        compare, runner = partial(scores.residuals, targets), Runner(self._options().progress)
        sums = run_pass(Pass("score", dataset, compare, add, self._task_size(), runner.quieter()))
        require_weight(sums.weight)
        return sums


class Regressor(RegressorMixin, Model):
    """A model whose y is numbers."""

    def predict(self, X: Data) -> Any:
        """Predictions, N or N×P as y was; lazy for Dask or Zarr input."""
        return self._predict(self._open(X))

    def _predict(self, rows: Input) -> Any:
        scores = self._scores()
        if self._fitted_targets.flat:
            return self._map_rows(rows, scores.single_output, ())
        return self._map_rows(rows, scores.outputs, (len(scores.coef),))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², averaged over the outputs, in one pass that gathers no rows."""
        return self._residuals(X, y, sample_weight).r2()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Source, classes: Any) -> Targets:
        return numeric_targets(y, type(self).__name__)


def numeric_targets(y: Source, model_name: str) -> Targets:
    # Only reading a lazy array of objects shows whether they are numbers.
    if holds_text(y) and not (is_lazy(y) and y.dtype == object):
        other = model_name.removesuffix("Regressor") + "Classifier"
        raise ValueError(f"y holds text, but {model_name} needs numbers. Use {other}.")
    return Targets(labels=False)


class Classifier(ClassifierMixin, Model):
    """A model whose y is labels."""

    def predict(self, X: Data) -> Any:
        """The class with the largest output, for each row; lazy for Dask or Zarr input."""
        rows, classes = self._open(X), self.classes_
        return self._map_rows(rows, partial(self._scores().labels, classes), (), classes.dtype)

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
        rows, scores = self._open(X), self._scores()
        if len(self.classes_) == 2:
            return self._map_rows(rows, self._margin(scores), ())
        return self._map_rows(rows, scores.outputs, (len(self.classes_),))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Accuracy, in one pass that gathers no rows."""
        dataset = self._scored_rows(X, y, sample_weight)
        runner = Runner(self._options().progress)
        return accuracy(dataset, self._scores().choices, self.classes_, self._task_size(), runner)

    @property
    def classes_(self) -> Array:
        check_is_fitted(self)
        return class_array(self._fitted_targets.classes or ())

    def _read_targets(self, y: Source, classes: Any) -> Targets:
        return label_targets(y, classes)

    def _margin(self, scores: Linear) -> Callable[[Matrix], Array]:
        return scores.margin
