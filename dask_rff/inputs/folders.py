"""Which Parquet files of a folder hold its rows, and the columns that their paths give."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset
from dask.utils import natural_sort_key

from dask_rff.inputs import delta
from dask_rff.inputs.grammar.spelling import Grammar, Spelling
from dask_rff.inputs.grammar.survey import Survey, Unreadable
from dask_rff.inputs.raw import TEXT
from dask_rff.storage import files as storage
from dask_rff.storage.location import Location

_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gz|gzip|brotli|snappy|zst|zstd|lz4))?$", re.I)
_UNFINISHED_NAME = re.compile(r"(\.(tmp|temp|bak|part|partial|inprogress|_COPYING_)|~)$", re.I)
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
# Formats that keep deleted rows in their files, by a path that each of them has.
_LOGS = {
    "a Delta table": rf"{delta.LOG}/",
    "a Hudi table": r"\.hoodie/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
}


def has_parquet_name(name: str) -> bool:
    return bool(_PARQUET_NAME.search(name))


def parquet_files(location: Location) -> Iterator[Location]:
    """Yield the Parquet files here or below, with part 2 before part 10."""
    files, path = location.files()
    if files.isfile(path):
        found = [path]
    elif files.isdir(path):
        # Arrow passes over the files and folders whose names begin with "." or "_".
        found = pyarrow.dataset.dataset(path, pa.schema([]), "parquet", files).files
    else:
        return
    for name in sorted(found, key=natural_sort_key):
        file = location / name.removeprefix(path).lstrip("/")
        if has_parquet_name(file.file_name):
            yield file
        elif name == path or not _UNFINISHED_NAME.search(name):
            with files.open(name, block_size=4) as opened:
                is_parquet = opened.read(4) == b"PAR1"
            if is_parquet:
                yield file


def current_files(location: Location, expected: Mapping[str, Spelling]) -> delta.TableFiles:
    """Return the files of a table, and each partition column with its value for each file."""
    files, path = location.files()
    if not location.is_on_web and files.isdir(path):
        if delta.LOG in storage.children(location):
            return delta.delta_files(location)
        _refuse_logs(location)
    places, keys = list(parquet_files(location)), []
    for place in places:
        folders = posixpath.dirname(place.relative_to(location)).split("/")
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        keys.append({unquote(k): None if v == _NULL_KEY else unquote(v) for k, v in pairs})
    names = dict.fromkeys(name for own in keys for name in own)
    columns = {name: _typed([row.get(name) for row in keys], expected.get(name)) for name in names}
    return delta.TableFiles(places, columns)


def _typed(keys: list[str | None], expected: Spelling | None) -> pa.Array:
    """Return the keys as numbers, booleans or dates, unless that would lose or join any."""
    texts = pa.array(keys, TEXT)
    # Months, days and hours are padded so that they sort, and are no codes.
    cells = pa.array([key and re.sub(r"^0(\d)$", r"\1", key) for key in keys], TEXT)
    (survey := Survey(Grammar(decimal="."), expected)).add(cells)
    try:
        spelling = survey.spelling()
    except Unreadable:
        return texts
    values = spelling.read(cells)
    is_whole = len(values.unique()) == len(texts.unique()) and values.null_count == texts.null_count
    return values if is_whole and spelling.family != "text" and not spelling.unit else texts


def _refuse_logs(location: Location) -> None:
    """Refuse a folder that holds, or is a partition of, a table whose log deletes rows."""
    root, names = location, list(location.listing())
    while "=" in root.name and root.parent is not root:
        root = root.parent
    names += [f"{name}/" for name in storage.children(root)] if root is not location else []
    for kind, pattern in _LOGS.items():
        if any(re.search(f"(^|/){pattern}", name) for name in names):
            raise ValueError(
                f"{location} holds or lies in {kind}, whose files may hold deleted rows. Open a "
                "Delta table by its own folder, and export any other to plain Parquet."
            )
