"""The choices of --write in `predict` and `transform`: what each computes, and its column names.

Each result is a vector, or a matrix with one row for each row of X. It is a Dask array if X is one.
`writing.py` stores it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from sklearn.base import BaseEstimator

import dask_rff as rff
from dask_rff.inputs.opening import Input
from dask_rff.utils.arrays import Array, Shape

Values: TypeAlias = Array | da.Array
# The keyword arguments for a result, from flags such as --coverage.
Options: TypeAlias = Mapping[str, Any]
# The names of a model's outputs or its classes, or None if it has none.
Labels: TypeAlias = Sequence[object] | None

# The default of --quantiles: the median, and the ends of the central 90% interval.
_DEFAULT_QUANTILES = (0.05, 0.5, 0.95)


def _no_labels(model: BaseEstimator) -> Labels:
    return None


def _output_names(model: BaseEstimator) -> Labels:
    """Return the names of the columns of y. A plain NMF reconstructs X, so it has those of X."""
    return model._predictor.targets.names if hasattr(model, "_predictor") else model._names


def _class_labels(model: BaseEstimator) -> Labels:
    return getattr(model, "classes_", None)


@dataclass(frozen=True)
class Result:
    """One thing that a model can compute for each row. By default it is one method's result."""

    # The name of the method that a model must have.
    method: str
    # The name of the result's column or, if there are several, the start of each name.
    column_prefix: str
    # Gives the labels that tell several columns apart. Without labels they are numbered.
    get_labels: Callable[[BaseEstimator], Labels] = _no_labels

    def is_offered_by(self, model: BaseEstimator) -> bool:
        return hasattr(model, self.method)

    def compute(self, model: BaseEstimator, X: Input, options: Options) -> Values:
        return getattr(model, self.method)(X, **options)

    def column_names(
        self, model: BaseEstimator, X: Input, shape: Shape, options: Options
    ) -> list[str]:
        """Return a name for each column of a result that has this shape."""
        if len(shape) == 1:
            return [self.column_prefix]
        labels = self.get_labels(model)
        if labels is None or len(labels) != shape[1]:
            labels = range(shape[1])
        return [f"{self.column_prefix}_{label}" for label in labels]


class _StandardDeviation(Result):
    """The posterior standard deviation of each prediction, which only kernel ridge gives."""

    def is_offered_by(self, model: BaseEstimator) -> bool:
        return isinstance(model, rff.KernelRidge)

    def compute(self, model: BaseEstimator, X: Input, options: Options) -> Values:
        _, standard_deviation = model.predict(X, return_std=True)
        return standard_deviation


class _Interval(Result):
    """For each output, the prediction and the lower and upper bounds of its interval."""

    def compute(self, model: BaseEstimator, X: Input, options: Options) -> Values:
        bounds = model.predict_interval(X, **options)
        prediction = model.predict(X)[..., None]
        return _flatten_rows(np.concatenate([prediction, bounds], axis=-1))

    def column_names(
        self, model: BaseEstimator, X: Input, shape: Shape, options: Options
    ) -> list[str]:
        return _repeat_for_outputs(model, ["prediction", "lower", "upper"], n_columns=shape[1])


class _Quantiles(Result):
    """For each output, the predictive quantiles that --quantiles lists."""

    def compute(self, model: BaseEstimator, X: Input, options: Options) -> Values:
        probabilities = options.get("quantiles", _DEFAULT_QUANTILES)
        return _flatten_rows(model.predict_quantiles(X, probabilities))

    def column_names(
        self, model: BaseEstimator, X: Input, shape: Shape, options: Options
    ) -> list[str]:
        probabilities = options.get("quantiles", _DEFAULT_QUANTILES)
        names = [f"quantile_{probability:g}" for probability in probabilities]
        return _repeat_for_outputs(model, names, n_columns=shape[1])


class _Contributions(Result):
    """For each output, the contribution of each column of X to the prediction."""

    def compute(self, model: BaseEstimator, X: Input, options: Options) -> Values:
        contributions = rff.contributions(model, X)
        if contributions.ndim != 2:
            # From (rows, columns, outputs), so that the columns of one output stay together.
            contributions = contributions.transpose(0, 2, 1)
        return _flatten_rows(contributions)

    def column_names(
        self, model: BaseEstimator, X: Input, shape: Shape, options: Options
    ) -> list[str]:
        input_columns = X.names or range(model.n_features_in_)
        names = [f"contribution_{column}" for column in input_columns]
        return _repeat_for_outputs(model, names, n_columns=shape[1])


def _flatten_rows(values: Values) -> Values:
    return values.reshape(values.shape[0], -1)


def _repeat_for_outputs(model: BaseEstimator, names: list[str], n_columns: int) -> list[str]:
    """Return one output's column names or, for several, those names with each output's label."""
    if n_columns == len(names):
        return names
    labels = _class_labels(model)
    if labels is None:
        labels = _output_names(model)
    if labels is None:
        labels = range(n_columns // len(names))
    return [f"{name}_{label}" for label in labels for name in names]


# The choices of --write for `predict`. The first is the default.
PREDICTIONS = {
    "predict": Result("predict", "prediction", _output_names),
    "predict_proba": Result("predict_proba", "probability", _class_labels),
    "decision_function": Result("decision_function", "score", _class_labels),
    "std": _StandardDeviation("predict", "std", _output_names),
    "interval": _Interval("predict_interval", "interval"),
    "quantiles": _Quantiles("predict_quantiles", "quantile"),
    "contributions": _Contributions("predict", "contribution"),
}
# The choices of --write for `transform`. The first is the default.
TRANSFORMS = {
    "transform": Result("transform", "component"),
    "memberships": Result("memberships", "membership"),
    "clusters": Result("clusters", "cluster"),
}
