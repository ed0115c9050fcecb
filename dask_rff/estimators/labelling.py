"""What every classifier does with labels."""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from dask_rff.accumulate.labels import Classes, number_labels, positions_in
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Array, Matrix, dense
from dask_rff.engine.inputs import Source
from dask_rff.engine.reduction import reduce_rows
from dask_rff.engine.rows import Rows
from dask_rff.engine.running import Runner
from dask_rff.engine.spans import Grain
from dask_rff.engine.table import Table
from dask_rff.summary.supervision import choose_encoding, require_weight
from dask_rff.warning import warn


def label_encoding(y: Source, classes: Any) -> Encoding:
    encoding = choose_encoding(y, classes or "auto")
    if y.ndim == 2:
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn(message, DataConversionWarning)
    return encoding


def require_two_classes(classes: Classes, remedy: str = "") -> None:
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes[0]!r}, but a classifier needs two.{remedy}")


def accuracy(
    table: Table, choose: Callable[[Matrix], Array], classes: Array, grain: Grain, runner: Runner
) -> float:
    """The weighted share of rows whose label is at the position in `classes` that is chosen."""
    choose_encoding(table.sources["y"], "auto")
    hits = partial(_hits, choose, tuple(classes.tolist()))
    right, total = reduce_rows(table, hits, add, grain, runner.quieter(), "score")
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
