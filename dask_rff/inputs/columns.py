"""Open X with its columns chosen by name. Called by the estimators.

`y` and `sample_weight` may name columns of X, which are then taken out of it. A model with an
encoder opens X *raw*, with its text and dates, and picks its fitted columns by name. So do the
diffusion models, through `open_named`. The columns of y are matched by name as well.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from dask_rff.inputs.annotated import covariates_of, is_annotated, open_annotated
from dask_rff.inputs.arrow_frames import is_arrow_table
from dask_rff.inputs.date_index import with_date_index
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.frames import Frame, is_frame, mask_missing_markers
from dask_rff.inputs.names import match_names
from dask_rff.inputs.opening import (
    Input,
    as_frame,
    as_matrix,
    column_names,
    is_lazy,
    join,
    open_input,
    require_distinct,
    unwrap,
)
from dask_rff.inputs.totals import warn_of_totals
from dask_rff.storage.reading import is_stored
from dask_rff.utils.arrays import EXACT_INTEGER_LIMIT, Array, Data, Matrix, Names

# This many labels of a Series are searched for the name of a feature. It bounds the time.
_MAX_SEARCHED_LABELS = 10_000
# An error lists at most this many names.
_MAX_LISTED_NAMES = 30


@dataclass(frozen=True)
class InputRequest:
    """How an estimator needs X to be opened."""

    # Whether it has an encoder, which takes the columns as they are.
    raw: bool = False
    # How to read a file, wherever that is ambiguous.
    table_format: TableFormat = field(default_factory=TableFormat)
    # Once the estimator is fitted: the names of its columns in order, if they had any.
    names: Names = None
    # Once the estimator is fitted: the number of its columns.
    width: int = 0
    # Whether a frame's index counts among its columns if it holds dates.
    takes_date_index: bool = False

    def open_frame(self, X: Data, y: Data = None, weights: Data = None) -> Data:
        """Return any kind of table as a pandas or Dask frame, and anything else unchanged.

        `y` and `weights` matter only if they name columns, which a file may have in another case.
        """
        names = [*(self.names or ()), *_possible_names(y), *_possible_names(weights)]
        return as_frame(X, self.table_format, names)


def open_rows(
    X: Data, y: Data, request: InputRequest, weights: Data = None
) -> tuple[Input, Data, Data]:
    """Open X as the estimator requests, and return it with y and the weights, both unopened.

    If either of those names a column of X, it becomes that column, which is then not a feature.
    """
    X = covariates_of(X, y)
    table = request.open_frame(X, y, weights)
    if request.raw and is_frame(table):
        table = with_date_index(table, request.names, is_new_fit=request.takes_date_index)
    markers = request.table_format.options.missing
    if markers and is_frame(table):
        table = mask_missing_markers(table, markers)
    if isinstance(table, pd.DataFrame) and y is not None:
        warn_of_totals(table)
    table, targets, weights = split_columns(table, y, weights)

    # A file may have more columns than the model, and in any order.
    is_file = is_stored(X) and is_frame(table)
    if is_file and request.names and set(request.names) <= set(table.columns):
        table = table[list(request.names)]
    opened = _open_raw_columns(table, request) if request.raw else open_input(table)
    # Polars and Arrow tables have no index, though they come through pandas.
    index = None if is_arrow_table(X) else opened.index
    return replace(opened, index=index, contained_y=targets is not y), targets, weights


def open_named(
    X: Data,
    feature_names: Data,
    fitted_names: Collection[str] | None = None,
    fitted_format: TableFormat | None = None,
) -> Input:
    """Open X as numbers, with the user's `feature_names` or else its own names.

    With `fitted_names`, only the columns that have one of those names are kept, in the order of X.
    The others are dropped before any value is looked at, so they may hold anything.
    """
    table = as_frame(X, fitted_format, fitted_names or ())
    if not is_frame(table):
        table = unwrap(table, "X", numeric=True)
    names = _reconcile_names(column_names(table.columns), feature_names)
    if names is None or fitted_names is None:
        opened = open_input(table)
    else:
        positions = np.flatnonzero([name in fitted_names for name in names])
        opened = open_input(_take_columns(table, names, positions), allow_no_columns=True)
        names = tuple(names[position] for position in positions)
    if names is not None:
        _require_width(names, opened.values.shape)
    return replace(opened, columns=names)


def split_columns(X: Data, y: Data, weights: Data = None) -> tuple[Data, Data, Data]:
    """Return X, y and the weights, with the columns that the last two name taken out of X.

    They may name columns of a frame, or of an AnnData's `obs`. Anything else is left unchanged.
    """
    if not _possible_names(y) and not isinstance(weights, str):
        return X, y, weights
    if is_frame(X):
        y, weights, used_labels = _extract_named_columns(X, y, weights, table_name="X")
        features = X.drop(columns=used_labels) if used_labels else X
        return features, y, weights
    if is_annotated(X):
        annotated = open_annotated(X)
        y, weights, _ = _extract_named_columns(annotated.obs(), y, weights, table_name="obs")
        return Input(annotated.values, annotated.names), y, weights
    return X, y, weights


def split_table(
    X: Data, y: Data, weights: Data, request: InputRequest | None = None
) -> tuple[Data, Data, Data]:
    """Do as `split_columns` for any kind of table, which is opened only if a column is named."""
    if not (isinstance(y, str) or isinstance(weights, str)):
        return X, y, weights
    table = (request or InputRequest()).open_frame(X, y, weights)
    return split_columns(table, y, weights)


def records_as_frame(X: Data, names: Names) -> Data:
    """Convert rows that are given as records to a frame, and return anything else unchanged.

    X may be a dict of one row's values, a dict of columns, a list of dicts, or a Series of one
    row's values that is labelled by some of the fitted `names`.
    """
    if isinstance(X, pd.Series) and names:
        labels = map(str, X.index[:_MAX_SEARCHED_LABELS])
        if not set(names).isdisjoint(labels):
            X = X.to_dict()
    # A sparse DOK matrix is a Mapping too, but has a shape.
    if isinstance(X, Mapping) and not hasattr(X, "shape"):
        holds_columns = all(map(pd.api.types.is_list_like, X.values()))
        return pd.DataFrame(X if holds_columns else [X])
    if isinstance(X, list) and X and isinstance(X[0], Mapping):
        return _frame_from_dicts(X, names)
    return X


def require_no_other_columns(request: InputRequest, X: Data, y: Data, weights: Data) -> None:
    """Raise if a table has columns that a fitted encoder would silently ignore.

    That is harmless in a prediction, but not when the table's rows are added to a fit.
    """
    if not (request.raw and request.names and is_frame(X)):
        return
    expected = {*request.names, *_possible_names(y), *_possible_names(weights)}
    unexpected = [name for name in map(str, X.columns) if name not in expected]
    if unexpected:
        raise ValueError(
            f"X has the columns {_abbreviate(unexpected)}, which its fitted map lacks. Drop them, "
            "or fit the map on rows that have all the columns."
        )


def output_order(fitted_names: Names, given_names: Names) -> Array | None:
    """Return the permutation for which `y[:, order]` has the fitted outputs in their order.

    The result is None if the outputs already pair by position, as they do without names.
    """
    if fitted_names is None or given_names is None or fitted_names == given_names:
        return None
    has_duplicates = len(set(fitted_names)) < len(fitted_names)
    if has_duplicates or sorted(fitted_names) != sorted(given_names):
        raise ValueError(
            f"The columns of y differ: {list(fitted_names)} and {list(given_names)}. Give them the "
            "same names, or pass bare values to pair them by position."
        )
    alphabetical_ranks = np.argsort(np.argsort(fitted_names))
    return np.argsort(given_names)[alphabetical_ranks]


def _frame_from_dicts(records: list[object], names: Names) -> pd.DataFrame:
    """Return a frame with a row for each dict, each of which must have all the fitted names."""
    required = set(names or ())
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise ValueError(f"Row {row} of X is {record!r}, but the first row is a dict.")
        # pandas would make a missing value of a misspelt key, if another record had it right.
        absent = sorted(required.difference(map(str, record)))
        if absent:
            raise ValueError(
                f"Row {row} of X lacks {_abbreviate(absent)}. Write None for a missing value."
            )
    frame = pd.DataFrame(records)
    # A missing value makes floats of a column of integers, in which long ids would lose digits.
    if len(records) > 1:
        may_be_rounded = frame.select_dtypes("float").abs() >= EXACT_INTEGER_LIMIT
        if may_be_rounded.any(axis=None):
            return pd.DataFrame(records, dtype=object)
    return frame


def _possible_names(argument: Data) -> list[str]:
    """Return the argument as a list of strings if it could name columns, and otherwise [].

    A list of class labels could not, since labels repeat.
    """
    values = argument if isinstance(argument, list) else [argument]
    if all(isinstance(value, str) for value in values) and len(set(values)) == len(values):
        return values
    return []


def _extract_named_columns(
    table: Frame, y: Data, weights: Data, table_name: str
) -> tuple[Data, Data, list[Hashable]]:
    """Replace y and the weights by the columns that they name, and return the labels too."""
    y_labels = _labels_named_by(y, "y", table, table_name)
    weight_labels = _labels_named_by(weights, "sample_weight", table, table_name)
    if y_labels:
        # One name gives a vector, and a list of names gives a matrix.
        y = table[y_labels[0]] if isinstance(y, str) else table[y_labels]
    if weight_labels:
        weights = table[weight_labels[0]]
    return y, weights, list(dict.fromkeys(y_labels + weight_labels))


def _labels_named_by(
    argument: Data, argument_name: str, table: Frame, table_name: str
) -> list[Hashable]:
    """Return the labels of the columns that an argument names, or [] if it is data or a path."""
    names = _possible_names(argument)
    label_by_name = {str(label): label for label in table.columns}
    if set(names) <= label_by_name.keys():
        return [label_by_name[name] for name in names]
    if isinstance(argument, str) and "/" not in argument and not Path(argument).exists():
        raise ValueError(
            f"{argument_name}={argument!r} is neither a store nor a column of {table_name}: "
            f"{_abbreviate(list(label_by_name))}."
        )
    return []


def _open_raw_columns(X: Data, request: InputRequest) -> Input:
    """Open X for an encoder. If that is fitted, take its columns by name and in its order.

    If X or the training data had no names, the columns pair by position.
    """
    table = X if is_frame(X) else open_input(X, raw=True)
    # The labels 0, 1, 2... do not count as names, yet they show where each column has moved.
    labels = () if table.columns is None else tuple(map(str, table.columns))
    fitted_names = request.names or tuple(map(str, range(request.width)))
    if not fitted_names:
        return open_input(table, raw=True)

    position_by_name = {label: position for position, label in enumerate(labels)}
    if not set(fitted_names) <= position_by_name.keys():
        for name, label in match_names(fitted_names, labels).items():
            position_by_name[name] = position_by_name[label]
    absent = [name for name in fitted_names if name not in position_by_name]
    if absent and (request.names is None or column_names(table.columns) is None):
        return open_input(table, raw=True)
    if absent:
        raise ValueError(
            f"X lacks the columns {_abbreviate(absent)}, on which the encoder was fitted. Its "
            f"columns are {_abbreviate(list(labels))}."
        )

    used_names = set(fitted_names)
    require_distinct([label for label in labels if label in used_names])
    positions = np.array([position_by_name[name] for name in fitted_names])
    opened = open_input(_take_columns(table, labels, positions), raw=True)
    return replace(opened, columns=request.names)


def _reconcile_names(names_of_X: Names, feature_names: Data) -> Names:
    """Return the user's `feature_names` if there are any, and otherwise the names that X has.

    The user's may replace those of X altogether. A partial overlap is probably a mistake of order.
    """
    if feature_names is None:
        return names_of_X
    if np.ndim(feature_names) != 1:
        raise TypeError(
            f"feature_names must be a list with a name for each column, got {feature_names!r}."
        )
    names = tuple(str(name) for name in np.asarray(feature_names, dtype=object))
    if names_of_X is not None and names != names_of_X and set(names) & set(names_of_X):
        raise ValueError(
            "feature_names disagrees with the column names of X. Leave it out, or pass "
            "X's bare values."
        )
    return names


def _require_width(names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    """Raise unless this is the shape of a matrix with a column for each name."""
    if shape[1:] != (len(names),):
        raise ValueError(
            f"feature_names has {len(names)} names, but X has shape {shape}. X needs a row for "
            "each sample and a column for each name."
        )


def _take_columns(X: Data, names: tuple[str, ...], positions: Array) -> Data:
    """Return the columns at these positions of a frame or an `Input`, whose columns are `names`.

    The other columns are not converted, so they may hold anything.
    """
    takes_all = np.array_equal(positions, np.arange(len(names)))
    if hasattr(X, "iloc"):
        _require_width(names, (0, len(X.columns)))
        return X if takes_all else X.iloc[:, positions.tolist()]

    values = X.values
    if isinstance(values, list):
        values = np.array(values, dtype=object)
    if not is_lazy(values):
        values = as_matrix(values)
    _require_width(names, values.shape)
    if takes_all:
        return values
    if not is_lazy(values):
        return values[:, positions]
    import dask.array as da

    # Each task gets all the chunks of its rows (the axis j), and returns one chunk (the axis k).
    return da.blockwise(
        _take_from_chunks,
        "ik",
        values,
        "ij",
        new_axes={"k": len(positions)},
        meta=da.utils.meta_from_array(values),
        positions=positions,
    )


def _take_from_chunks(chunks: list[Matrix], positions: Array) -> Matrix:
    """Join the chunks that lie side by side in some rows, and take the columns at the positions."""
    return join([as_matrix(chunk) for chunk in chunks], axis=1)[:, positions]


def _abbreviate(names: list[str]) -> str:
    """Return a list of names for an error, cut short if it is long."""
    if len(names) <= _MAX_LISTED_NAMES:
        return str(names)
    return f"{names[:_MAX_LISTED_NAMES]} and {len(names) - _MAX_LISTED_NAMES:,} more"
