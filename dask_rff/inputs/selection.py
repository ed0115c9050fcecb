"""Select X, y, weights and ids from one table or AnnData, by the names of its columns.

The command line turns its flags into a `ColumnChoice`, and passes the `Selection` to an estimator.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.annotated import AnnotatedMatrix
from dask_rff.inputs.lazy_table import Part, Table
from dask_rff.inputs.names import match_names
from dask_rff.inputs.opening import Input
from dask_rff.inputs.raw import decode_dictionary
from dask_rff.storage.tables import as_text
from dask_rff.utils.arrays import Array, Data

if TYPE_CHECKING:
    import dask.dataframe as dd


@dataclass(frozen=True)
class ColumnChoice:
    """The role that a user gave to each column. In a table, names may differ in letter case."""

    # One name, or several with commas between.
    y: str | None = None
    weights: str | None = None
    batch: str | None = None
    # The column to write beside an array of results, as the ids of its rows.
    ids: str | None = None
    # The columns to copy into a table of results.
    keep: Sequence[str] = ()
    # The features. By default they are all the columns with no other role, except those in `drop`.
    columns: Sequence[str] = ()
    drop: Sequence[str] = ()
    # Whether to leave out rows with a missing feature, y or weight.
    dropna: bool = False
    # Whether to leave out rows with a missing y or weight.
    dropna_y: bool = False
    # The columns of a fitted model, which then decide the features.
    fitted_names: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Selection:
    """The inputs of a command, all with their rows in the same order."""

    X: Data
    y: Data = None
    weights: Data = None
    ids: Data = None
    # Yields the columns of `keep`, a run of rows at a time. Its argument says whether they will be
    # written to a text file.
    read_kept_columns: Callable[[bool], Iterable[pa.Table]] | None = None
    # None if the rows would have to be read to be counted.
    n_rows: int | None = None
    # The features that the user has said are text.
    text: Sequence[str] = ()
    batch: Data = None


def from_table(table: Table, choice: ColumnChoice) -> Selection:
    """Select lazy columns of a table."""
    targets = table.resolve(_split_targets(choice.y, table))
    weights = table.resolve(_as_list(choice.weights))
    batch = table.resolve(_as_list(choice.batch))
    ids = table.resolve(_as_list(choice.ids))
    keep = list(dict.fromkeys(table.resolve(choice.keep)))
    features = _choose_features(table, choice, targets, weights + batch, copied=ids + keep)
    if choice.dropna:
        table = table.dropna([*features, *targets, *weights])
    elif choice.dropna_y:
        table = table.dropna([*targets, *weights])

    used_names = list(dict.fromkeys([*features, *targets, *weights, *batch]))
    frame = _decimals_as_floats(table.to_dask(used_names))
    X = frame[list(features)]
    if any(name != model_name for name, model_name in features.items()):
        X = X.rename(columns=features)
    y = None
    if targets:
        y = frame[targets[0]] if len(targets) == 1 else frame[targets]
    return Selection(
        X,
        y,
        weights=frame[weights[0]] if weights else None,
        ids=_lazy_ids(table, ids[0]) if ids else None,
        read_kept_columns=partial(_read_copied_columns, table, keep) if keep else None,
        n_rows=None if table.required else sum(part.n_rows for part in table.parts),
        text=[name for name in features if name in table.verbatim],
        batch=frame[batch[0]] if batch else None,
    )


def from_annotated(data: AnnotatedMatrix, choice: ColumnChoice) -> Selection:
    """Select from an AnnData, whose matrix is X and whose `obs` has all the other columns."""
    y = None
    if choice.y is not None:
        names = [choice.y] if choice.y in data.obs().columns else choice.y.split(",")
        columns = [data.column(name) for name in names]
        y = columns[0] if len(columns) == 1 else pd.concat(columns, axis=1)

    def arrow_column(name: str) -> pa.Array:
        return decode_dictionary(pa.array(data.column(name)))

    copied = pa.table({name: arrow_column(name) for name in choice.keep})
    return Selection(
        Input(data.values, data.names),
        y,
        weights=data.column(choice.weights) if choice.weights else None,
        ids=_storable_ids(arrow_column(choice.ids), choice.ids) if choice.ids else None,
        read_kept_columns=(lambda for_text_output: [copied]) if choice.keep else None,
        batch=data.column(choice.batch).to_numpy() if choice.batch else None,
    )


def _as_list(name: str | None) -> list[str]:
    return [] if name is None else [name]


def _split_targets(y: str | None, table: Table) -> list[str]:
    """Return the names in `y`, which is split at its commas unless it is itself a column's name."""
    if y is None:
        return []
    return [y] if match_names([y], table.names) else y.split(",")


def _choose_features(
    table: Table,
    choice: ColumnChoice,
    targets: list[str],
    other_roles: list[str],
    copied: list[str],
) -> dict[str, str]:
    """Map each of the table's columns that is a feature to the name that the model is to see.

    `copied` are the ids and the other columns that go into the results. They are not features in a
    new fit unless they are listed, but a fitted model may use them.
    """
    listed = table.resolve(choice.columns)
    leaked = sorted(set(listed) & set(targets))
    if leaked:
        raise ValueError(
            f"{leaked} cannot be both in columns={list(choice.columns)} and predicted."
        )
    excluded = {*targets, *other_roles, *table.resolve(choice.drop)}
    if choice.fitted_names is None:
        excluded.update(copied)
        features = listed or [name for name in table.columns if name not in excluded]
        return {name: name for name in features}

    allowed = set(listed) if listed else set(table.names) - excluded
    allowed.update(copied)
    matches = match_names(choice.fitted_names, table.names)
    model_names = {name: model_name for model_name, name in matches.items() if name in allowed}
    if not model_names:
        raise ValueError(
            f"{table.location} has none of the model's columns, such as "
            f"{choice.fitted_names[0]!r}. " + table.describe_columns()
        )
    return model_names


def _decimals_as_floats(frame: "dd.DataFrame") -> "dd.DataFrame":
    """Cast the columns of Arrow's decimal types to float64."""
    decimal_names = [
        name
        for name, dtype in frame.dtypes.items()
        if isinstance(dtype, pd.ArrowDtype) and pa.types.is_decimal(dtype.pyarrow_dtype)
    ]
    return frame.astype(dict.fromkeys(decimal_names, "float64")) if decimal_names else frame


def _read_copied_columns(
    table: Table, names: list[str], for_text_output: bool
) -> Iterable[pa.Table]:
    """Yield these columns of each part in turn, as the file holds them."""
    for part in table.parts:
        yield table.read_for_copying(part, names, for_text_output=for_text_output)


def _lazy_ids(table: Table, name: str) -> da.Array:
    """Return a column of ids as a Dask array, with a chunk of unknown length for each part."""
    first_ids = table.read_for_copying(table.parts[0], [name])[name]
    dtype = _storable_ids(first_ids[:0], name).dtype
    # With `traverse=False`, Dask does not search the table and the parts for other collections.
    read = dask.delayed(partial(_read_ids, table.without_parts(), name), traverse=False)
    chunks = [
        da.from_delayed(read(dask.delayed(part, traverse=False)), shape=(math.nan,), dtype=dtype)
        for part in table.parts
    ]
    return da.concatenate(chunks)


def _read_ids(table: Table, name: str, part: Part) -> Array:
    return _storable_ids(table.read_for_copying(part, [name])[name], name)


def _storable_ids(ids: pa.Array | pa.ChunkedArray, name: str) -> Array:
    """Return ids in a type that Zarr stores: their own if it can, and otherwise text."""
    is_naive_timestamp = pa.types.is_timestamp(ids.type) and ids.type.tz is None
    # NumPy has NaT or NaN for a missing value in these types.
    can_hold_missing = (
        is_naive_timestamp or pa.types.is_duration(ids.type) or pa.types.is_floating(ids.type)
    )
    if ids.null_count and not can_hold_missing:
        raise ValueError(
            f"The column {name!r} has missing values, which an array of ids cannot hold. Write "
            f"Parquet or CSV, with keep={[name]}."
        )
    if not (can_hold_missing or pa.types.is_integer(ids.type) or pa.types.is_boolean(ids.type)):
        ids = as_text(ids)
    return np.asarray(ids.to_numpy(zero_copy_only=False))
