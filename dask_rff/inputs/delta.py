"""Read the transaction log of a Delta Lake table, with the `deltalake` package.

A Delta table is a folder of Parquet files and a log. The log says which files are current, which
of their rows are deleted, and what the columns are now called. `folders.py` calls this module, and
`parquet.py` then reads the files themselves.
"""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dask_rff.storage import files
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array
from dask_rff.utils.imports import import_extra

if TYPE_CHECKING:
    from deltalake import DeltaTable

LOG_FOLDER = "_delta_log"

_DELETION_VECTOR_FILE = re.compile(r"(^|/)deletion_vector_[^/]*\.bin$")
# The protocol's storage type for a deletion vector that is given by an absolute path.
_ABSOLUTE_PATH_STORAGE = "p"
# Any other reader feature of the protocol might change which rows the files stand for.
_SUPPORTED_FEATURES = {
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
    """The Parquet files of a table, with the facts that are not in the files themselves.

    It serves plain Parquet too, for which `folders.py` sets only the first two fields.
    """

    # Sorted by path, which sets the row order. Numbers in a path sort by value: 2 before 10.
    locations: list[Location]
    # For each partition column, an array with its value in each file.
    partition_values: dict[str, pa.Array]
    # For a Delta table, each current column's name in the files. Any other has been dropped.
    stored_names: dict[str, str] | None = None
    # For a file's position in `locations`, the numbers of its deleted rows in ascending order.
    deleted_rows: dict[int, Array] = field(default_factory=dict)


class _UnsupportedTableError(ValueError):
    """The log is valid, but the table's current rows cannot be read."""


def read_delta_log(location: Location) -> TableFiles:
    """Return the files of the table's latest version."""
    deltalake = import_extra("deltalake", "delta", f"The Delta table {location}")
    # With a local copy of the log, deltalake needs none of the store's credentials.
    with tempfile.TemporaryDirectory(prefix="dask-rff-") as folder:
        local_copy = Location.of(folder)
        for name in (location / LOG_FOLDER).list_files():
            files.put(local_copy / LOG_FOLDER / name, files.get(location / LOG_FOLDER / name))
        try:
            return _current_files(deltalake.DeltaTable(local_copy.address), location, local_copy)
        except (KeyboardInterrupt, MemoryError, _UnsupportedTableError):
            raise
        # In a process that was forked after using it, deltalake panics, which is not an Exception.
        except BaseException as error:
            raise ValueError(f"The log of {location} cannot be read: {error}") from None


def _current_files(table: "DeltaTable", location: Location, local_copy: Location) -> TableFiles:
    """Describe the table at `location`, whose log `table` has read from `local_copy`."""
    from dask.utils import natural_sort_key

    _require_supported_features(table, location)
    # Each "add action" describes one current file.
    actions = pa.table(table.get_add_actions(flatten=True))
    if actions.num_rows == 0:
        raise _UnsupportedTableError(f"The Delta table {location} has no rows.")
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    order = sorted(range(len(paths)), key=lambda position: natural_sort_key(paths[position]))
    actions = actions.take(order)

    locations = [_locate_data_file(location, paths[position]) for position in order]
    partition_values = {
        name.removeprefix("partition."): actions[name].combine_chunks()
        for name in actions.column_names
        if name.startswith("partition.")
    }
    stored_names = _stored_names(table)
    deleted_rows = _read_deleted_rows(table, actions, location, local_copy)
    return TableFiles(locations, partition_values, stored_names, deleted_rows)


def _require_supported_features(table: "DeltaTable", location: Location) -> None:
    """Raise if the table needs a feature of the protocol that this reader does not know."""
    features = {name.removesuffix("-preview") for name in table.protocol().reader_features or ()}
    unsupported = sorted(features - _SUPPORTED_FEATURES)
    if unsupported:
        raise _UnsupportedTableError(
            f"The Delta table {location} uses {unsupported}, so its files may not give its rows. "
            "Export it to plain Parquet."
        )


def _stored_names(table: "DeltaTable") -> dict[str, str]:
    """Map each column to its name in the files, which differs if the table maps its columns."""
    columns = table.schema().fields
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") == "none":
        return {column.name: column.name for column in columns}
    return {column.name: column.metadata["delta.columnMapping.physicalName"] for column in columns}


def _locate_data_file(table: Location, path: str) -> Location:
    """Return the location of a file that the log names.

    The path is usually relative. A shallow clone has absolute paths to the files of its source,
    which must be in the same kind of store.
    """
    is_absolute = re.search(r"^/|:/", path)
    if not is_absolute:
        return table / path
    file = Location.of(path)
    if file.is_local and table.is_local:
        return file
    has_same_scheme = path.partition(":")[0] == table.address.partition(":")[0]
    if has_same_scheme and not table.is_local:
        return Location.of(path, table.options)
    raise _UnsupportedTableError(
        f"The Delta table {table} names {path}, which is in another kind of store. Export it to "
        "plain Parquet."
    )


def _read_deleted_rows(
    table: "DeltaTable", actions: pa.Table, location: Location, local_copy: Location
) -> dict[int, Array]:
    """Return the rows that deletion vectors remove, by the position of their file in `actions`."""
    column = "deletion_vector.storageType"
    storage_types = actions[column].to_pylist() if column in actions.column_names else []
    n_vectors = sum(map(bool, storage_types))
    if n_vectors == 0:
        return {}
    if _ABSOLUTE_PATH_STORAGE in storage_types:
        raise _UnsupportedTableError(
            f"The Delta table {location} has deletion vectors outside its folder. Export it to "
            "plain Parquet."
        )
    for name in location.list_files():
        if _DELETION_VECTOR_FILE.search(name):
            files.put(local_copy / name, files.get(location / name))

    # deltalake names each data file as if it lay beside the copy of the log.
    position_by_path = {
        _posix_path(_locate_data_file(local_copy, unquote(path))): position
        for position, path in enumerate(actions["path"].to_pylist())
    }
    deleted_rows = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, selection in zip(batch["filepath"], batch["selection_vector"], strict=True):
            position = position_by_path[_posix_path(Location.of(uri.as_py()))]
            is_current = selection.values.to_numpy(zero_copy_only=False)
            deleted_rows[position] = np.flatnonzero(~is_current)
    if len(deleted_rows) != n_vectors:
        # `read_delta_log` makes a sentence of this.
        raise ValueError("a deletion vector is missing")
    return deleted_rows


def _posix_path(file: Location) -> str:
    return Path(file.address).as_posix()
