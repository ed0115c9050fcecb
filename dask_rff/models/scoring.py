"""The fitted function that tasks evaluate, and what classifiers share in reading labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from dask_rff.inputs.grammar.levels import look_alikes
from dask_rff.inputs.opening import Source
from dask_rff.maths.moments import require_weight
from dask_rff.maths.residuals import Residuals
from dask_rff.maths.targets import Classes, Targets, number_labels, positions_in
from dask_rff.routes.base import Projector
from dask_rff.summary.job import choose_targets
from dask_rff.utils.arrays import Array, Matrix, dense, row_slices
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Linear:
    """z(x) coef' + intercept, for `coef` of P×D, and what follows from those P outputs."""

    project: Projector
    coef: Array
    intercept: Array | float
    # What turns the linear scores into outputs, such as counts or probabilities.
    inverse_link: Callable[[Array], Array] | None = None

    def outputs(self, X: Matrix) -> Array:
        scores = self.project(X, self.coef) + self.intercept
        return scores if self.inverse_link is None else self.inverse_link(scores)

    def reordered(self, order: Array) -> "Linear":
        intercept = np.broadcast_to(self.intercept, len(self.coef))
        return replace(self, coef=self.coef[order], intercept=intercept[order])

    def single_output(self, X: Matrix) -> Array:
        return self.outputs(X)[:, 0]

    def margin(self, X: Matrix) -> Array:
        return np.diff(self.outputs(X))[:, 0]

    def choices(self, X: Matrix) -> Array:
        return np.concatenate([self.outputs(X[rows]).argmax(axis=1) for rows in self.steps(X)])

    def labels(self, classes: Array, X: Matrix) -> Array:
        return classes[self.choices(X)]

    def shares(self, X: Matrix) -> Array:
        """The positive outputs as shares of their sum; equal shares where there are none."""
        return _shares(self.outputs(X))

    def margin_of_shares(self, X: Matrix) -> Array:
        """The second share less the first, which goes on beyond ±1 as an output turns negative."""
        outputs = self.outputs(X)
        return np.diff(_shares(outputs) + np.minimum(outputs, 0))[:, 0]

    def residuals(self, targets: Targets, rows: Rows) -> Residuals:
        Y, weights = targets.responses(rows.y)[0], rows.weights_or_ones()
        steps = self.steps(rows.X)
        return reduce(
            add, (Residuals.of(dense(Y[s]), self.outputs(rows.X[s]), weights[s]) for s in steps)
        )

    def steps(self, X: Matrix) -> list[slice]:
        """Few enough rows that their outputs stay small, however many classes there are."""
        return row_slices(X.shape[0], max(1, 2**20 // len(self.coef))) or [slice(0, 0)]


def _shares(outputs: Array) -> Array:
    positive = np.maximum(outputs, 0)
    positive[~positive.any(axis=1)] = 1
    return positive / positive.sum(axis=1, keepdims=True)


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
    for mark in sorted(
        {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"} & {*words}
    )[:1]:
        warn(
            f"y has {mark!r}, which counts as a class. If it marks a gap, leave out its rows; "
            f"a file can be read with missing={[mark]}."
        )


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
