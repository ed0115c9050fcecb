"""Matching columns by name."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from dask_rff.inputs.frames import is_arrow_table, is_frame
from dask_rff.inputs.opening import (
    Input,
    as_frame,
    as_matrix,
    column_names,
    is_lazy,
    join,
    open_input,
    open_targets,
    require_distinct,
    unwrap,
)
from dask_rff.utils.arrays import Array, Data, Matrix, Names

__all__ = ["open_columns", "open_named", "open_with_targets", "output_order", "require_distinct"]


def open_with_targets(
    X: Data, y: Data, *, raw: bool = False, names: Names = None
) -> tuple[Input, Input]:
    """Open X and y, where y may be the name of a column of X, which is then not a feature.

    With `names`, a raw X is cut down to those columns.
    """
    table, y = split_target(X, y)
    opened = open_columns(table, names) if raw else open_input(table)
    return _with_index_of(X, opened), open_targets(y)


def split_target(X: Data, y: Data) -> tuple[Data, Data]:
    """If y names a column of the table X, return the other columns and that one."""
    if not isinstance(y, str) or not is_frame(X := as_frame(X)):
        return X, y
    labels = {str(label): label for label in X.columns}
    if y in labels:
        return X.drop(columns=[labels[y]]), X[labels[y]]
    if "/" not in y and not Path(y).exists():
        raise ValueError(f"y={y!r} is neither a store nor a column of X: {_some(list(labels))}.")
    return X, y


def open_columns(X: Data, names: Names) -> Input:
    """Open a raw X. If it names its columns, only those with these names are taken, in order."""
    table = as_frame(X)
    table = table if is_frame(table) else open_input(table, raw=True)
    if names is None or (own := column_names(table.columns)) is None or own == names:
        return _with_index_of(X, open_input(table, raw=True))
    places = {name: position for position, name in enumerate(own)}
    if missing := [name for name in names if name not in places]:
        raise ValueError(
            f"X lacks the columns {_some(missing)}, on which the encoder was fitted. Its columns "
            f"are {_some(list(own))}."
        )
    require_distinct(filter(set(names).__contains__, own))
    picked = _pick_columns(table, own, np.array([places[name] for name in names]))
    return _with_index_of(X, replace(open_input(picked, raw=True), columns=names))


def _with_index_of(X: Data, opened: Input) -> Input:
    """Polars and Arrow tables have no index, though they come through pandas."""
    return replace(opened, index=None) if is_arrow_table(X) else opened


def _some(names: list[str]) -> str:
    return str(names) if len(names) <= 30 else f"{names[:30]} and {len(names) - 30:,} more"


def open_named(X: Data, given: Any, wanted: Container[str] | None = None) -> Input:
    """Open X with the `given` column names or its own, keeping only the `wanted` columns.

    The other columns are dropped before any value is looked at, so they may hold anything.
    """
    X = X if is_frame(X := as_frame(X)) else unwrap(X, "X", numeric=True)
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
