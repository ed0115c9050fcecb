"""Checking and opening the arguments that only the self-tuning estimators take.

`base.py` calls these for `AutoKernelRegressor` and `AutoKernelClassifier`. No row is read here.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from sklearn.exceptions import DataConversionWarning

from dask_rff.engine.dataset import Dataset
from dask_rff.fit.estimator import Model
from dask_rff.inputs.columns import InputRequest, open_rows, output_order
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.opening import Input, open_targets, open_vector
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.preparation import SplitRequest
from dask_rff.tabular.split import SplitKind
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, dense
from dask_rff.utils.warning import warn

# NumPy's kinds of dtype that groups and times may have: numbers, text, objects and dates.
_KEY_DTYPE_KINDS = "biufOUSTM"


def start_time_budget(time_limit: object) -> TimeBudget:
    if time_limit is None or time_limit == math.inf:
        return TimeBudget()
    return TimeBudget(arguments.number("time_limit", time_limit, positive=True))


class SplitArguments(NamedTuple):
    """The arguments of `fit` that say which rows are held out, as the user gave them."""

    groups: Data = None
    time: Data = None
    validation: object = None

    def open(self, X: Input, model: Model) -> tuple[SplitRequest, dict[str, Input]]:
        """Return the request, and the job's further input if groups or times came as an array."""
        groups, time, validation = self
        if validation is not None:
            if groups is not None or time is not None:
                raise ValueError("Give validation alone, without groups or time.")
            return SplitRequest("given", validation=_open_validation(validation, X, model)), {}
        if groups is not None and time is not None:
            names = groups if isinstance(groups, list) else [groups]
            if not all(isinstance(name, str) for name in (time, *names)):
                raise ValueError(
                    "Together, groups and time must be names of columns, by which new rows find "
                    "their series."
                )
            series = tuple(dict.fromkeys(_position("groups", name, X) for name in names))
            return SplitRequest("time", _position("time", time, X), series_columns=series), {}
        if groups is None and time is None:
            return SplitRequest(), {}
        kind: SplitKind = "groups" if time is None else "time"
        value = groups if time is None else time
        if isinstance(value, str):
            return SplitRequest(kind, key_column=_position(kind, value, X)), {}
        return SplitRequest(kind), {"folds": open_vector(value, kind, _KEY_DTYPE_KINDS)}


def _position(argument: str, name: str, X: Input) -> int:
    names = X.names or ()
    if name not in names:
        raise ValueError(f"{argument}={name!r} is no feature of X, which has {list(names)[:30]}.")
    return names.index(name)


def _open_validation(validation: object, training_X: Input, model: Model) -> Dataset:
    """Open the pair (X, y), with its columns matched to those of the training rows."""
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a pair (X, y).")
    n_columns = training_X.values.shape[1]
    wanted = InputRequest(
        True, training_X.table_format or TableFormat(), training_X.names, n_columns
    )
    X, y, _ = open_rows(validation[0], validation[1], wanted)
    if X.values.shape[1] != n_columns:
        raise ValueError(
            f"The validation X has {X.values.shape[1]} columns, but X has {n_columns}."
        )
    return Dataset.of(X, y=model._parse_targets(open_targets(y)))


def flatten_column_vector(y: Input) -> Input:
    """Return an N×1 y as a vector, with scikit-learn's warning, and any other y as it is."""
    if y.values.shape[1:] != (1,):
        return y
    warn(
        "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
        DataConversionWarning,
    )
    return replace(y, values=dense(y.values)[:, 0], columns=None)


def match_fitted_targets(y: Input, targets: Targets, n_outputs: int) -> Input:
    """Return a new y in the shape of the fitted one, with its columns in the same order."""
    is_vector = targets.flat or targets.labels
    if is_vector:
        y = flatten_column_vector(y)
    if y.values.shape[1:] != (() if is_vector else (n_outputs,)):
        raise ValueError(f"y has the shape {y.values.shape}, which is not that of the fit.")
    order = output_order(targets.names, y.names)
    return y if order is None else replace(y, values=y.values[:, order], columns=targets.names)
