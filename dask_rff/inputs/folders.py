"""List the Parquet files that hold a table's rows, and parse the partition columns in their paths.

In Hive's partitioning, a folder named dose=0.5 gives the column `dose` that value in every file
below it. Called by `parquet.py`, and by `is_table`.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import pyarrow as pa

from dask_rff.inputs import delta
from dask_rff.inputs.grammar.column_format import CellOptions, ColumnFormat
from dask_rff.inputs.grammar.inference import CellParseError, FormatInferrer
from dask_rff.inputs.raw import TEXT
from dask_rff.storage import files
from dask_rff.storage.location import Location

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|brotli|snappy|zst|zstd|lz4))?$", re.I)
# Backups, and files that are still being written.
_TEMPORARY_NAME = re.compile(r"(\.(tmp|temp|bak|part|partial|inprogress|_COPYING_)|~)$", re.I)
# Every Parquet file begins with these bytes.
_PARQUET_MAGIC = b"PAR1"
# Hive's folder name for a missing value.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# The table formats that keep deleted rows in their files, each with a path that gives it away.
_TRANSACTION_LOGS = {
    "a Delta table": rf"{delta.LOG_FOLDER}/",
    "a Hudi table": r"\.hoodie/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
}


def has_parquet_name(name: str) -> bool:
    return bool(_PARQUET_NAME.search(name))


def find_parquet_files(location: Location) -> Iterator[Location]:
    """Yield the Parquet files at or below a location, with part 2 before part 10.

    A file without a Parquet suffix counts if it begins as a Parquet file does.
    """
    import pyarrow.dataset
    from dask.utils import natural_sort_key

    file_system, root = location.to_fsspec()
    if file_system.isfile(root):
        paths = [root]
    elif file_system.isdir(root):
        # Arrow skips the files and folders whose names begin with "." or "_".
        dataset = pyarrow.dataset.dataset(
            root, schema=pa.schema([]), format="parquet", filesystem=file_system
        )
        paths = dataset.files
    else:
        return
    for path in sorted(paths, key=natural_sort_key):
        file = location / path.removeprefix(root).lstrip("/")
        if has_parquet_name(file.file_name):
            yield file
        elif path == root or not _TEMPORARY_NAME.search(path):
            with file_system.open(path, block_size=len(_PARQUET_MAGIC)) as stream:
                is_parquet = stream.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
            if is_parquet:
                yield file


def list_table_files(location: Location, expected: Mapping[str, ColumnFormat]) -> delta.TableFiles:
    """Return the current files of a Parquet file, a Parquet folder or a Delta table.

    `expected` has the formats that a fitted model, or the user, requires of any partition columns.
    """
    file_system, path = location.to_fsspec()
    if not location.is_on_web and file_system.isdir(path):
        if delta.LOG_FOLDER in files.children(location):
            return delta.read_delta_log(location)
        _refuse_transaction_logs(location)

    locations = list(find_parquet_files(location))
    keys_of_files = [_partition_keys(file, location) for file in locations]
    names = dict.fromkeys(name for keys in keys_of_files for name in keys)
    partition_values = {}
    for name in names:
        texts = [keys.get(name) for keys in keys_of_files]
        partition_values[name] = _parse_partition_column(texts, expected.get(name))
    return delta.TableFiles(locations, partition_values)


def _partition_keys(file: Location, root: Location) -> dict[str, str | None]:
    """Return the name=value pairs among the folders from the root to a file, as text."""
    keys = {}
    for folder in posixpath.dirname(file.relative_to(root)).split("/"):
        name, equals_sign, value = folder.partition("=")
        if equals_sign:
            keys[unquote(name)] = None if value == _NULL_PARTITION else unquote(value)
    return keys


def _parse_partition_column(keys: list[str | None], expected: ColumnFormat | None) -> pa.Array:
    """Return the keys as numbers, booleans or dates, or as text if that would lose or merge any."""
    texts = pa.array(keys, TEXT)
    # Months, days and hours are padded so that they sort. Their zero does not make an identifier.
    unpadded = pa.array([key and re.sub(r"^0(\d)$", r"\1", key) for key in keys], TEXT)
    inferrer = FormatInferrer(CellOptions(decimal="."), expected)
    inferrer.add(unpadded)
    try:
        column_format = inferrer.infer()
    except CellParseError:
        return texts
    values = column_format.read(unpadded)
    merges_keys = len(values.unique()) != len(texts.unique())
    loses_keys = values.null_count != texts.null_count
    if merges_keys or loses_keys or column_format.unit or column_format.family == "text":
        return texts
    return values


def _refuse_transaction_logs(location: Location) -> None:
    """Raise if a folder holds, or is a partition of, a table whose log may delete rows."""
    paths = list(location.list_files())
    table_root = location
    while "=" in table_root.name and table_root.parent is not table_root:
        table_root = table_root.parent
    if table_root is not location:
        paths += [f"{name}/" for name in files.children(table_root)]
    for description, pattern in _TRANSACTION_LOGS.items():
        if any(re.search(f"(^|/){pattern}", path) for path in paths):
            raise ValueError(
                f"{location} holds or lies in {description}, whose files may hold deleted rows. "
                "Open a Delta table by its own folder, and export any other to plain Parquet."
            )
