"""The log of a Delta table: its current files, their deleted rows, and the names of its columns."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from dask.utils import natural_sort_key

from dask_rff.storage import files
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array
from dask_rff.utils.extras import import_extra

LOG = "_delta_log"

_DELETION_VECTOR = re.compile(r"(^|/)deletion_vector_[^/]*\.bin$")
_PHYSICAL_NAME = "delta.columnMapping.physicalName"
# Any other feature of the protocol might change which rows the files stand for.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantType",
}


@dataclass(frozen=True)
class TableFiles:
    """The Parquet files of a table, with what they do not say themselves."""

    places: list[Location]
    # Each partition column, with its value for each file.
    keys: dict[str, pa.Array]
    # For a Delta table, the name in the files of each current column. Any other has been dropped.
    stored_names: dict[str, str] | None = None
    # By a file's position, the ascending numbers of its deleted rows.
    deleted_rows: dict[int, Array] = field(default_factory=dict)


def delta_files(location: Location) -> TableFiles:
    """Return the files of the table's latest version."""
    deltalake = import_extra("deltalake", "delta", f"The Delta table {location}")
    # From a copy of the log, deltalake needs none of the store's credentials.
    with tempfile.TemporaryDirectory(prefix="dask-rff-") as folder:
        copy = Location.of(folder)
        for name in (location / LOG).listing():
            files.put(copy / LOG / name, files.get(location / LOG / name))
        try:
            return _current_files(deltalake.DeltaTable(copy.address), location, copy)
        except (KeyboardInterrupt, MemoryError, _Refusal):
            raise
        # In a process that was forked after using it, deltalake panics, which is no Exception.
        except BaseException as error:
            raise ValueError(f"The log of {location} cannot be read: {error}") from None


class _Refusal(ValueError):
    """A log that is sound, of a table whose current rows cannot be given."""


def _current_files(table: Any, location: Location, copy: Location) -> TableFiles:
    features = {name.removesuffix("-preview") for name in table.protocol().reader_features or ()}
    if unknown := sorted(features - _KNOWN_FEATURES):
        raise _Refusal(
            f"The Delta table {location} uses {unknown}, so its files may not give its rows. "
            "Export it to plain Parquet."
        )
    added = pa.table(table.get_add_actions(flatten=True))
    if added.num_rows == 0:
        raise _Refusal(f"The Delta table {location} has no rows.")
    paths = [unquote(path) for path in added["path"].to_pylist()]
    order = sorted(range(len(paths)), key=lambda position: natural_sort_key(paths[position]))
    added = added.take(order)
    places = [_data_file(location, paths[position]) for position in order]
    keys = {
        name.removeprefix("partition."): added[name].combine_chunks()
        for name in added.column_names
        if name.startswith("partition.")
    }
    is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    stored_names = {
        column.name: column.metadata[_PHYSICAL_NAME] if is_mapped else column.name
        for column in table.schema().fields
    }
    deleted_rows = _deleted_rows(table, added, location, copy)
    return TableFiles(places, keys, stored_names, deleted_rows)


def _data_file(table: Location, path: str) -> Location:
    """A shallow clone names the files of its source, which must be in the same kind of store."""
    if not re.search(r"^/|:/", path):
        return table / path
    file = Location.of(path)
    if file.is_local and table.is_local:
        return file
    if not table.is_local and path.partition(":")[0] == table.address.partition(":")[0]:
        return Location.of(path, table.options)
    raise _Refusal(
        f"The Delta table {table} names {path}, which is in another kind of store. Export it to "
        "plain Parquet."
    )


def _deleted_rows(
    table: Any, added: pa.Table, location: Location, copy: Location
) -> dict[int, Array]:
    """Return the rows that deletion vectors remove, by the position of their file in `added`."""
    column = "deletion_vector.storageType"
    storage_types = added[column].to_pylist() if column in added.column_names else []
    if not any(storage_types):
        return {}
    if "p" in storage_types:
        raise _Refusal(
            f"The Delta table {location} has deletion vectors outside its folder. Export it to "
            "plain Parquet."
        )
    for name in filter(_DELETION_VECTOR.search, location.listing()):
        files.put(copy / name, files.get(location / name))
    positions = {
        Path(_data_file(copy, unquote(path)).address).as_posix(): position
        for position, path in enumerate(added["path"].to_pylist())
    }
    deleted_rows = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            position = positions[Path(Location.of(uri.as_py()).address).as_posix()]
            deleted_rows[position] = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
    if len(deleted_rows) != sum(map(bool, storage_types)):
        raise ValueError("a deletion vector is missing")
    return deleted_rows
