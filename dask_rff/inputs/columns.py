"""Matching columns by name."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from dask_rff.inputs.opening import (
    Input,
    as_matrix,
    column_names,
    is_lazy,
    join,
    open_input,
    unwrap,
)
from dask_rff.utils.arrays import Array, Data, Matrix, Names


def open_named(X: Data, given: Any, wanted: Container[str] | None = None) -> Input:
    """Open X with the `given` column names or its own, keeping only the `wanted` columns.

    The other columns are dropped before any value is looked at, so they may hold anything.
    """
    X = X if hasattr(X, "iloc") and X.ndim == 2 else unwrap(X, "X", numeric=True)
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


def require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"X has duplicate feature names: {repeated[:10]}. Sum, rename or drop those columns."
        )


def _require_width(names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if shape[1:] != (len(names),):
        raise ValueError(
            f"feature_names has {len(names)} names, but X has shape {shape}. X needs a row for "
            "each sample and a column for each name."
        )


def _pick_columns(X: Data, names: tuple[str, ...], positions: Array) -> Data:
    """X with only the columns at these positions among `names`. The others may hold anything."""
    if hasattr(X, "iloc"):
        _require_width(names, (0, len(X.columns)))
        return X if len(positions) == len(names) else X.iloc[:, positions.tolist()]
    values = X.values
    if not is_lazy(values):
        values = as_matrix(np.array(values, dtype=object) if isinstance(values, list) else values)
    _require_width(names, values.shape)
    if len(positions) == len(names):
        return values
    if not is_lazy(values):
        return values[:, positions]
    meta, width = da.utils.meta_from_array(values), {"k": len(positions)}
    return da.blockwise(_pick, "ik", values, "ij", new_axes=width, meta=meta, positions=positions)


def _pick(across: list[Any], positions: Array) -> Matrix:
    return join([as_matrix(part) for part in across], axis=1)[:, positions]
