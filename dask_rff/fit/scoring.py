"""Checks of the targets y, and the passes that compare a fitted model's predictions with them.

Estimators call the first group of functions when they open y, to decide whether it holds numbers
or class labels. Their `score` methods call the second. Each score takes one *pass* over the rows:
a task reduces each run of consecutive rows to a few sums, so no predictions are gathered.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.columns import output_order
from dask_rff.inputs.grammar.categories import find_variants
from dask_rff.inputs.grammar.column_format import MISSING_MARKERS
from dask_rff.inputs.opening import Input, Source, holds_text, is_lazy
from dask_rff.inputs.text_numbers import parse_numbers
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import (
    Classes,
    Targets,
    check_classes,
    factorise_labels,
    positions_in,
    split_missing_values,
)
from dask_rff.utils.arrays import Array, Matrix, dense
from dask_rff.utils.warning import warn

# Markers of missing values that are suspicious as labels. Those left out often name real classes.
_SUSPICIOUS_LABELS = frozenset(MISSING_MARKERS) - {"none", "-", "–", "—", "nat"}


def choose_targets(y: Source, classes: Any) -> Targets:
    """Treat y as class labels if it holds text or `classes` is given, and as numbers otherwise.

    `classes` is the user's argument: None, a list of labels, or "auto" to find them in y.
    """
    if classes is None and not holds_text(y):
        return Targets(labels=False)
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"Labels must be one column: y should be a 1d array, got shape {y.shape}.")
    if classes is None or (isinstance(classes, str) and classes == "auto"):
        return Targets(labels=True, classes=None)
    return Targets(labels=True, classes=check_classes(classes))


def numeric_targets(y: Source, model_name: str) -> Targets:
    """Treat a regressor's y as numbers, and refuse text."""
    # Only reading a lazy array of objects shows whether they are numbers.
    if holds_text(y) and not (is_lazy(y) and y.dtype == object):
        raise ValueError(f"y holds text, {_classifier_advice(model_name)}")
    return Targets(labels=False)


def parsed_numeric_targets(y: Input, model_name: str) -> Input:
    """Return y with text such as "$2,104.50" as numbers, or refuse text that is labels."""
    return parse_numbers(y, "y", _classifier_advice(model_name))


def _classifier_advice(regressor_name: str) -> str:
    """Return the end of the error for a regressor that was given labels."""
    classifier_name = regressor_name.removesuffix("Regressor") + "Classifier"
    return f"but {regressor_name} needs numbers. Use {classifier_name}."


def label_targets(y: Source, classes: Any) -> Targets:
    """Treat a classifier's y as labels. A column vector gets the warning of scikit-learn."""
    targets = choose_targets(y, classes or "auto")
    if y.ndim == 2:
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn(message, DataConversionWarning)
    return targets


def check_class_labels(classes: Classes, remedy: str = "") -> None:
    """Refuse a single class, and warn of labels that look like typos or like missing values.

    `remedy` is appended to the error.
    """
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes[0]!r}, but a classifier needs two.{remedy}")
    text_labels = [label for label in classes if isinstance(label, str)]

    first_spelling_of = find_variants(text_labels)
    if first_spelling_of:
        variant, first_spelling = next(iter(first_spelling_of.items()))
        warn(
            f"y has both {first_spelling!r} and {variant!r}, which count as two classes. If they "
            "are one, spell them alike."
        )

    missing_markers = [label for label in text_labels if label.lower() in _SUSPICIOUS_LABELS]
    if missing_markers:
        marker = min(missing_markers)
        warn(
            f"y has {marker!r}, which counts as a class. If it marks a missing value, leave out "
            f"its rows; a file can be read with missing={[marker]}."
        )


def sum_residuals(
    dataset: Dataset, predictor: Predictor, size: TaskSize, runner: Runner
) -> Residuals:
    """Return the weighted sums from which R² and the RMSE follow, in one pass.

    For a model of labels, the outputs are compared with one-hot labels. Named columns of y are
    matched with the model's outputs by name.
    """
    y = dataset.sources["y"]
    targets = predictor.targets
    if targets.labels:
        targets = choose_targets(y, targets.classes)
    else:
        if math.prod(y.shape[1:]) != predictor.n_outputs:
            raise ValueError(
                f"y has shape {y.shape}, but the model has {predictor.n_outputs} outputs."
            )
        order = output_order(targets.names, dataset.target_names)
        if order is not None:
            predictor = predictor.reordered(np.argsort(order))

    reduction: DaskReduction[Rows] = DaskReduction(dataset, size, runner.quieter())
    sums = reduction.reduce("score", partial(_compare_with_targets, predictor, targets), add)
    require_weight(np.max(sums.weight))
    return sums


def _compare_with_targets(predictor: Predictor, targets: Targets, rows: Rows) -> Residuals:
    """Compare one task's rows with their predictions, leaving out any missing entries of y."""
    Y, _ = targets.responses(rows.y)
    weights = rows.weights_or_ones()
    # A sparse matrix that marks the missing entries, for a model that allows them.
    missing = split_missing_values(rows.y, nonnegative=False)[1] if targets.allows_missing else None

    def sum_batch(batch: slice) -> Residuals:
        observed = dense(Y[batch])
        predicted = predictor.outputs(rows.X[batch])
        if missing is None or missing[batch].nnz == 0:
            return Residuals.of(observed, predicted, weights[batch])
        entry_weights = weights[batch, None] * (1 - dense(missing[batch]))
        return Residuals.of_observed(observed, predicted, entry_weights)

    # Batches keep the dense outputs small, however many columns y has.
    return reduce(add, map(sum_batch, predictor.batches(rows.X)))


def accuracy(
    dataset: Dataset,
    predict_codes: Callable[[Matrix], Array],
    classes: Array,
    task_size: TaskSize,
    runner: Runner,
) -> float:
    """Return the weighted fraction of rows that are classified correctly, in one pass.

    `predict_codes` takes rows of X to the positions of their predicted labels in `classes`.
    """
    # This refuses a y of several columns.
    choose_targets(dataset.sources["y"], "auto")
    reduction: DaskReduction[Rows] = DaskReduction(dataset, task_size, runner.quieter())
    count_correct = partial(_count_correct, predict_codes, tuple(classes.tolist()))
    correct_weight, total_weight = reduction.reduce("score", count_correct, add)
    require_weight(total_weight)
    return float(correct_weight / total_weight)


def _count_correct(predict_codes: Callable[[Matrix], Array], classes: Classes, rows: Rows) -> Array:
    """Return the weight of one task's correctly classified rows, and that of all its rows."""
    labels, label_codes = factorise_labels(dense(rows.y).ravel())
    classes_are_text = isinstance(classes[0], str)
    if any(isinstance(label, str) != classes_are_text for label in labels):
        raise ValueError(
            f"y has labels such as {labels[0]!r}, but the classes are of another type, such as "
            f"{classes[0]!r}. Convert them to one type."
        )
    true_codes = positions_in(classes, labels)[label_codes]
    is_correct = true_codes == predict_codes(rows.X)
    weights = rows.weights_or_ones()
    return np.array([weights @ is_correct, weights.sum()])
