"""X, y, weights and ids from one stored source, chosen by the names of its columns."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.annotated import Annotated
from dask_rff.inputs.names import own_names
from dask_rff.inputs.opening import Input
from dask_rff.inputs.raw import decoded
from dask_rff.inputs.tables import Table
from dask_rff.storage.tables import as_text
from dask_rff.utils.arrays import Array, Data


@dataclass(frozen=True)
class Choice:
    """The names that a user gave. Each may differ from that of its column in letter case."""

    # One name, or several with commas between.
    y: str | None = None
    weights: str | None = None
    ids: str | None = None
    keep: Sequence[str] = ()
    columns: Sequence[str] = ()
    drop: Sequence[str] = ()
    # Whether to leave out the rows that lack any value in use, or only those that lack y.
    dropna: bool = False
    dropna_y: bool = False
    # The columns of a fitted model, which then decide the features.
    known: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Selection:
    """The inputs of a job, with their rows in one order."""

    X: Data
    y: Data = None
    weights: Data = None
    ids: Data = None
    # Yields the columns to carry along, a run of rows at a time. Its argument tells whether they
    # are to be written as text.
    kept: Callable[[bool], Iterable[pa.Table]] | None = None
    n_rows: int | None = None
    # The features that the user has said are text.
    text: Sequence[str] = ()


def from_table(table: Table, choice: Choice) -> Selection:
    """Select from a table. Unless they are chosen, the features are the columns with no role."""
    whole_y = choice.y is None or bool(own_names([choice.y], table.names))
    targets = table.resolve(_listed(choice.y) if whole_y else str(choice.y).split(","))
    weights, ids = table.resolve(_listed(choice.weights)), table.resolve(_listed(choice.ids))
    keep = list(dict.fromkeys(table.resolve(choice.keep)))
    features = _features(table, choice, targets, weights, [*ids, *keep])
    if choice.dropna or choice.dropna_y:
        table = table.dropna([*(features if choice.dropna else ()), *targets, *weights])
    frame = _with_floats(table.frame(list(dict.fromkeys([*features, *targets, *weights]))))
    X = frame[list(features)]
    if any(own != known for own, known in features.items()):
        X = X.rename(columns=features)
    return Selection(
        X,
        frame[targets[0] if len(targets) == 1 else targets] if targets else None,
        frame[weights[0]] if weights else None,
        _lazy_ids(table, ids[0]) if ids else None,
        partial(_kept, table, keep) if keep else None,
        None if table.required else sum(part.n_rows for part in table.parts),
        [name for name in features if name in table.verbatim],
    )


def from_annotated(data: Annotated, choice: Choice) -> Selection:
    """Select from AnnData, whose X is the features and whose obs has all the rest."""
    y = None
    if choice.y is not None:
        names = [choice.y] if choice.y in data.obs().columns else choice.y.split(",")
        y = data.column(names[0]) if len(names) == 1 else pd.concat(map(data.column, names), axis=1)
    kept = pa.table({name: decoded(pa.array(data.column(name))) for name in choice.keep})
    return Selection(
        Input(data.values, data.names),
        y,
        data.column(choice.weights) if choice.weights else None,
        _ids(decoded(pa.array(data.column(choice.ids))), choice.ids) if choice.ids else None,
        (lambda _: [kept]) if choice.keep else None,
    )


def _listed(name: str | None) -> list[str]:
    return [] if name is None else [name]


def _features(
    table: Table, choice: Choice, targets: list[str], weights: list[str], carried: list[str]
) -> dict[str, str]:
    """Return the columns of X, each with the name that the model is to see."""
    columns = table.resolve(choice.columns)
    if leaked := sorted(set(columns) & set(targets)):
        raise ValueError(
            f"{leaked} cannot be both in columns={list(choice.columns)} and predicted."
        )
    others = {*targets, *weights, *table.resolve(choice.drop)}
    if choice.known is None:
        others.update(carried)
        chosen = columns or [name for name in table.columns if name not in others]
        return {name: name for name in chosen}
    available = {*(columns or set(table.names) - others), *carried}
    found = {own: n for n, own in own_names(choice.known, table.names).items() if own in available}
    if not found:
        raise ValueError(
            f"{table.location} has none of the model's columns, such as {choice.known[0]!r}. "
            + table.listing()
        )
    return found


def _with_floats(frame: Any) -> Any:
    decimals = [
        name
        for name, kind in frame.dtypes.items()
        if isinstance(kind, pd.ArrowDtype) and pa.types.is_decimal(kind.pyarrow_dtype)
    ]
    return frame.astype(dict.fromkeys(decimals, "float64")) if decimals else frame


def _kept(table: Table, names: list[str], for_text: bool) -> Iterable[pa.Table]:
    return (table.exact(part, names, as_text=for_text) for part in table.parts)


def _lazy_ids(table: Table, name: str) -> da.Array:
    read = dask.delayed(partial(_read_ids, replace(table, parts=()), name), traverse=False)
    dtype = _ids(table.exact(table.parts[0], [name])[name][:0], name).dtype
    parts = (read(dask.delayed(part, traverse=False)) for part in table.parts)
    return da.concatenate([da.from_delayed(part, (math.nan,), dtype) for part in parts])


def _read_ids(table: Table, name: str, part: Any) -> Array:
    return _ids(table.exact(part, [name])[name], name)


def _ids(values: Any, name: str) -> Array:
    """Return ids in a type that Zarr stores: their own if it can, and otherwise text."""
    kind, types = values.type, pa.types
    is_time = types.is_duration(kind) or (types.is_timestamp(kind) and kind.tz is None)
    if values.null_count and not (is_time or types.is_floating(kind)):
        raise ValueError(
            f"The column {name!r} has missing values, which an array of ids cannot hold. Write "
            f"Parquet or CSV, with keep={[name]}."
        )
    if not (is_time or types.is_integer(kind) or types.is_floating(kind) or kind == pa.bool_()):
        values = as_text(values)
    return np.asarray(values.to_numpy(zero_copy_only=False))
