"""Checking and opening the arguments that only the self-tuning estimators take.

`base.py` calls these for `AutoKernelRegressor` and `AutoKernelClassifier`. No row is read here.
"""

import math
from dataclasses import replace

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


def chosen_split(groups: Data, time: Data, validation: object) -> tuple[SplitKind, Data]:
    """Return the kind of split that these arguments of `fit` ask for, and the one that does."""
    options: dict[SplitKind, Data] = {"groups": groups, "time": time, "given": validation}
    given = [(kind, value) for kind, value in options.items() if value is not None]
    if len(given) > 1:
        raise ValueError("Give only one of groups, time and validation.")
    return given[0] if given else ("random", None)


def open_split(
    kind: SplitKind, value: Data, X: Input, model: Model
) -> tuple[SplitRequest, dict[str, Input]]:
    """Return the request, and the further input of the job if groups or times came as an array."""
    if kind == "random":
        return SplitRequest(), {}
    if kind == "given":
        return SplitRequest(kind, validation=_open_validation(value, X, model)), {}
    if not isinstance(value, str):
        return SplitRequest(kind), {"folds": open_vector(value, kind, _KEY_DTYPE_KINDS)}
    names = X.names or ()
    if value not in names:
        raise ValueError(f"{kind}={value!r} is no feature of X, which has {list(names)[:30]}.")
    return SplitRequest(kind, key_column=names.index(value)), {}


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
