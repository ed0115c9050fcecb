"""Matching columns by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from dask_rff.inputs.annotated import covariates_of, is_annotated, open_annotated
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.frames import is_arrow_table, is_frame, without_marks
from dask_rff.inputs.names import own_names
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
from dask_rff.utils.arrays import Array, Data, Matrix, Names


@dataclass(frozen=True)
class Wanted:
    """What an estimator asks of a table."""

    # Whether it has an encoder, which takes the columns as they are.
    raw: bool = False
    # How a file is to be read where it leaves that open.
    reading: Reading = field(default_factory=Reading)
    # The columns to take, in this order, and their number, once the estimator is fitted.
    names: Names = None
    width: int = 0

    def frame(self, X: Data, y: Data = None, weights: Data = None) -> Any:
        """Return any kind of table as a frame, and anything else as it is."""
        return as_frame(X, self.reading, [*(self.names or ()), *_names_in(y), *_names_in(weights)])


def open_rows(X: Data, y: Data, wanted: Wanted, weights: Data = None) -> tuple[Input, Data, Data]:
    """Open X, as numbers unless an encoder wants it raw, and return it with y and the weights.

    Either of those may name a column of X. It becomes that column, which is then not a feature.
    """
    table = wanted.frame(X := covariates_of(X, y), y, weights)
    if is_frame(table) and (marks := wanted.reading.options.missing):
        table = without_marks(table, marks)
    if isinstance(table, pd.DataFrame) and y is not None:
        warn_of_totals(table)
    table, targets, weights = split_columns(table, y, weights)
    if is_stored(X) and is_frame(table) and wanted.names and {*wanted.names} <= {*table.columns}:
        table = table[list(wanted.names)]
    opened = _open_columns(table, wanted) if wanted.raw else open_input(table)
    # Polars and Arrow tables have no index, though they come through pandas.
    index = None if is_arrow_table(X) else opened.index
    return replace(opened, index=index, held_y=targets is not y), targets, weights


def records_as_frame(X: Data, names: Names) -> Data:
    """Return a frame for a dict, a list of dicts, or a Series that is labelled by these names."""
    if isinstance(X, pd.Series) and names and not set(names).isdisjoint(map(str, X.index[:10_000])):
        X = X.to_dict()
    if isinstance(X, Mapping) and not hasattr(X, "shape"):
        return pd.DataFrame(X if all(map(pd.api.types.is_list_like, X.values())) else [X])
    if not (isinstance(X, list) and X and isinstance(X[0], Mapping)):
        return X
    for number, record in enumerate(X):
        # pandas would make a gap of a misspelt key, if another record had it right.
        if missing := sorted(set(names or ()).difference(map(str, record))):
            raise ValueError(f"Row {number} of X lacks {_some(missing)}. Write None for a gap.")
    frame = pd.DataFrame(X)
    # A gap makes floats of a column of integers, in which long ids would lose their digits.
    is_rounded = len(X) > 1 and (frame.select_dtypes("float").abs() >= 2**53).any(axis=None)
    return pd.DataFrame(X, dtype=object) if is_rounded else frame


def require_no_other_columns(wanted: Wanted, X: Data, y: Data, weights: Data) -> None:
    """Refuse to add a table to a summary whose encoder would pass over some of its columns."""
    if wanted.raw and wanted.names and is_frame(X):
        known = {*wanted.names, *_names_in(y), *_names_in(weights)}
        if others := [name for name in map(str, X.columns) if name not in known]:
            raise ValueError(
                f"X has the columns {_some(others)}, which its fitted map lacks. Drop them, or fit "
                "the map on rows that have all the columns."
            )


def _names_in(y: Data) -> list[str]:
    """Return the texts in y that could name columns. Labels could not, since they repeat."""
    given = y if isinstance(y, list) else [y]
    return (
        given if all(isinstance(own, str) for own in given) and len({*given}) == len(given) else []
    )


def split_columns(X: Data, y: Data, weights: Data = None) -> tuple[Data, Data, Data]:
    """Return X, y and the weights, with the columns that the last two name taken out of X.

    They name columns of a frame, or of an AnnData's obs.
    """
    if not (_names_in(y) or isinstance(weights, str)) or not (is_frame(X) or is_annotated(X)):
        return X, y, weights
    annotated = None if is_frame(X) else open_annotated(X)
    table = X if annotated is None else annotated.obs()
    place = "X" if annotated is None else "obs"
    y_labels = _labels_named(table, y, "y", place)
    weight_labels = _labels_named(table, weights, "sample_weight", place)
    if y_labels:
        y = table[y_labels[0] if isinstance(y, str) else y_labels]
    if weight_labels:
        weights = table[weight_labels[0]]
    if annotated is not None:
        return Input(annotated.values, annotated.names), y, weights
    taken = list(dict.fromkeys([*y_labels, *weight_labels]))
    return (X.drop(columns=taken) if taken else X), y, weights


def _labels_named(table: Any, given: Data, argument: str, place: str) -> list[Any]:
    """Return the labels of the columns that an argument names, or none if it is data or a path."""
    names = _names_in(given)
    labels = {str(label): label for label in table.columns}
    if labels.keys() >= {*names}:
        return [labels[name] for name in names]
    if isinstance(given, str) and "/" not in given and not Path(given).exists():
        raise ValueError(
            f"{argument}={given!r} is neither a store nor a column of {place}: "
            f"{_some(list(labels))}."
        )
    return []


def split_table(
    X: Data, y: Data, weights: Data, wanted: Wanted | None = None
) -> tuple[Data, Data, Data]:
    """As `split_columns` for any kind of table, which is opened only if a column is named."""
    if not (isinstance(y, str) or isinstance(weights, str)):
        return X, y, weights
    return split_columns((wanted or Wanted()).frame(X, y, weights), y, weights)


def _open_columns(X: Data, wanted: Wanted) -> Input:
    """Open a raw X. If it names its columns, only those with these names are taken, in order."""
    table = X if is_frame(X) else open_input(X, raw=True)
    # Labels that count up from 0 are no names, yet they show where each column has gone.
    own = () if table.columns is None else tuple(map(str, table.columns))
    names = wanted.names or tuple(map(str, range(wanted.width)))
    places = {name: position for position, name in enumerate(own)}
    if not places.keys() >= {*names}:
        places |= {name: places[alike] for name, alike in own_names(names, own).items()}
    missing = [name for name in names if name not in places]
    if not names or (missing and None in (wanted.names, column_names(table.columns))):
        return open_input(table, raw=True)
    if missing:
        raise ValueError(
            f"X lacks the columns {_some(missing)}, on which the encoder was fitted. Its columns "
            f"are {_some(list(own))}."
        )
    require_distinct(filter(set(names).__contains__, own))
    picked = _pick_columns(table, own, np.array([places[name] for name in names]))
    return replace(open_input(picked, raw=True), columns=wanted.names)


def _some(names: list[str]) -> str:
    return str(names) if len(names) <= 30 else f"{names[:30]} and {len(names) - 30:,} more"


def open_named(
    X: Data, given: Any, wanted: Collection[str] | None = None, known: Reading | None = None
) -> Input:
    """Open X with the `given` column names or its own, keeping only the `wanted` columns.

    The other columns are dropped before any value is looked at, so they may hold anything.
    """
    X = X if is_frame(X := as_frame(X, known, wanted or ())) else unwrap(X, "X", numeric=True)
    names = _agreed_names(column_names(X.columns), given)
    if names is None or wanted is None:
        opened = open_input(X)
    else:
        positions = np.flatnonzero([name in wanted for name in names])
        opened = open_input(_pick_columns(X, names, positions), may_lack_columns=True)
        names = tuple(names[position] for position in positions)
    if names is not None:
        _require_width(names, opened.values.shape)
    return replace(opened, columns=names)


def _agreed_names(own: Names, given: Any) -> Names:
    if given is None:
        return own
    if np.ndim(given) != 1:
        raise TypeError(f"feature_names must be a list with a name for each column, got {given!r}.")
    names = tuple(str(name) for name in np.asarray(given, dtype=object))
    if own is not None and names != own and set(names) & set(own):
        raise ValueError(
            "feature_names disagrees with the column names of X. Leave it out, or pass "
            "X's bare values."
        )
    return names


def output_order(known: Names, given: Names) -> Array | None:
    """Return where each known output stands among those given, or None to pair by position."""
    if known is None or given is None or known == given:
        return None
    if len(set(known)) < len(known) or sorted(known) != sorted(given):
        raise ValueError(
            f"The columns of y differ: {list(known)} and {list(given)}. Give them the same names, "
            "or pass bare values to pair them by position."
        )
    return np.argsort(given)[np.argsort(np.argsort(known))]


def _require_width(names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if shape[1:] != (len(names),):
        raise ValueError(
            f"feature_names has {len(names)} names, but X has shape {shape}. X needs a row for "
            "each sample and a column for each name."
        )


def _pick_columns(X: Data, names: tuple[str, ...], positions: Array) -> Data:
    """X with only the columns at these positions among `names`. The others may hold anything."""
    is_whole = np.array_equal(positions, np.arange(len(names)))
    if hasattr(X, "iloc"):
        _require_width(names, (0, len(X.columns)))
        return X if is_whole else X.iloc[:, positions.tolist()]
    values = X.values
    if not is_lazy(values):
        values = as_matrix(np.array(values, dtype=object) if isinstance(values, list) else values)
    _require_width(names, values.shape)
    if is_whole:
        return values
    if not is_lazy(values):
        return values[:, positions]
    meta, width = da.utils.meta_from_array(values), {"k": len(positions)}
    return da.blockwise(_pick, "ik", values, "ij", new_axes=width, meta=meta, positions=positions)


def _pick(across: list[Any], positions: Array) -> Matrix:
    return join([as_matrix(part) for part in across], axis=1)[:, positions]
