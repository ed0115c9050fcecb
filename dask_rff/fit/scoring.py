"""How y is read, and the passes that compare predictions with it."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.columns import output_order
from dask_rff.inputs.grammar.levels import look_alikes
from dask_rff.inputs.grammar.spelling import GAPS
from dask_rff.inputs.opening import Input, Source, holds_text, is_lazy
from dask_rff.inputs.text_numbers import parse_numbers
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import (
    Classes,
    Targets,
    check_classes,
    checked_entries,
    number_labels,
    positions_in,
)
from dask_rff.utils.arrays import Array, Matrix, dense
from dask_rff.utils.warning import warn


def choose_targets(y: Source, classes: Any) -> Targets:
    """Take y as labels if it is text or `classes` is given, and as numbers otherwise."""
    if classes is None and not holds_text(y):
        return Targets(labels=False)
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"Labels must be one column: y should be a 1d array, got shape {y.shape}.")
    found = classes is None or (isinstance(classes, str) and classes == "auto")
    return Targets(labels=True, classes=None if found else check_classes(classes))


def numeric_targets(y: Source, model_name: str) -> Targets:
    # Only reading a lazy array of objects shows whether they are numbers.
    if holds_text(y) and not (is_lazy(y) and y.dtype == object):
        raise ValueError(f"y holds text, {_needs_numbers(model_name)}")
    return Targets(labels=False)


def parsed_numeric_targets(y: Input, model_name: str) -> Input:
    """Return y with text such as "$2,104.50" as numbers, or refuse text that is labels."""
    return parse_numbers(y, "y", _needs_numbers(model_name))


def _needs_numbers(model_name: str) -> str:
    return f"but {model_name} needs numbers. Use {model_name.removesuffix('Regressor')}Classifier."


def label_targets(y: Source, classes: Any) -> Targets:
    targets = choose_targets(y, classes or "auto")
    if y.ndim == 2:
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn(message, DataConversionWarning)
    return targets


def check_class_labels(classes: Classes, remedy: str = "") -> None:
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes[0]!r}, but a classifier needs two.{remedy}")
    words = [label for label in classes if isinstance(label, str)]
    for other, first in list(look_alikes(words).items())[:1]:
        warn(
            f"y has both {first!r} and {other!r}, which count as two classes. If they are one, "
            "spell them alike."
        )
    # The marks that are left out here are often the names of real classes.
    marks = {*GAPS} - {"none", "-", "–", "—", "nat"}
    for mark in sorted(word for word in words if word.lower() in marks)[:1]:
        warn(
            f"y has {mark!r}, which counts as a class. If it marks a gap, leave out its rows; "
            f"a file can be read with missing={[mark]}."
        )


def residuals(dataset: Dataset, predictor: Predictor, size: TaskSize, runner: Runner) -> Residuals:
    """Compare the outputs with y, which is one-hot for a model of labels, in one pass."""
    y, targets, P = dataset.sources["y"], predictor.targets, predictor.n_outputs
    if targets.labels:
        targets = choose_targets(y, targets.classes)
    elif math.prod(y.shape[1:]) != P:
        raise ValueError(f"y has shape {y.shape}, but the model has {P} outputs.")
    elif (order := output_order(targets.names, dataset.outputs)) is not None:
        predictor = predictor.reordered(np.argsort(order))
    compare = partial(_residuals, predictor, targets)
    sums = run_pass(Pass("score", dataset, compare, add, size, runner.quieter()))
    require_weight(np.max(sums.weight))
    return sums


def _residuals(predictor: Predictor, targets: Targets, rows: Rows) -> Residuals:
    Y, weights = targets.responses(rows.y)[0], rows.weights_or_ones()
    steps, outputs = predictor.steps(rows.X), predictor.outputs
    gaps = checked_entries(rows.y, nonnegative=False)[1] if targets.is_lenient else None

    def of_step(own: slice) -> Residuals:
        both = dense(Y[own]), outputs(rows.X[own])
        if gaps is None or not gaps[own].nnz:
            return Residuals.of(*both, weights[own])
        return Residuals.of_present(*both, weights[own, None] * (1 - dense(gaps[own])))

    return reduce(add, map(of_step, steps))


def accuracy(
    dataset: Dataset,
    choose: Callable[[Matrix], Array],
    classes: Array,
    task_size: TaskSize,
    runner: Runner,
) -> float:
    """The weighted share of rows whose label is at the position in `classes` that is chosen."""
    choose_targets(dataset.sources["y"], "auto")
    hits = partial(_hits, choose, tuple(classes.tolist()))
    right, total = run_pass(Pass("score", dataset, hits, add, task_size, runner.quieter()))
    require_weight(total)
    return float(right / total)


def _hits(choose: Callable[[Matrix], Array], classes: Classes, rows: Rows) -> Array:
    found, codes = number_labels(dense(rows.y).ravel())
    if found and {isinstance(label, str) for label in found} != {isinstance(classes[0], str)}:
        raise ValueError(
            f"y has labels such as {found[0]!r}, but the classes are of another type, such as "
            f"{classes[0]!r}. Convert them to one type."
        )
    weights = rows.weights_or_ones()
    return np.array(
        [weights @ (positions_in(classes, found)[codes] == choose(rows.X)), weights.sum()]
    )
