"""Listing, reading, moving and removing files, on a local disk or an object store.

Writers, checkpoints and the readers of tables use these in place of fsspec's `rm`, `copy`, `mv` and
`cat`. Those treat `[`, `*` and `?` as glob patterns, and so does Zarr when it deletes. This module
uses only the calls that act on one file, so every path is literal.

A work file is a lock, a draft or the like, whose name begins with `WORK_PREFIX`.
"""

import os
import posixpath
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self
from uuid import uuid4

from dask_rff.storage.location import WORK_PREFIX, Location

# The number of files that are copied or removed at a time, to hide a store's latency. A heuristic.
_N_CONCURRENT_REQUESTS = 16
# Windows cannot rename over a file while a reader or a virus scanner has it open, so a rename is
# retried there for this long, and at this interval. Both are heuristics.
_RENAME_TIMEOUT_SECONDS = 10.0 if sys.platform == "win32" else 0.0
_RENAME_RETRY_SECONDS = 0.01
# The entries of fsspec's file details that change when a file is rewritten.
_VERSION_KEYS = ("size", "mtime", "ETag", "etag", "Last-Modified")


@dataclass(frozen=True)
class Snapshot:
    """A reference to one version of a file, which refuses to open any later version.

    The tasks that read parts of a table share one, so they cannot mix rows of two versions. Two
    snapshots are equal if they have the same address and version.
    """

    location: Location = field(compare=False)
    address: str
    # The file's size, modification time, ETag and so on, as far as its file system reports them.
    version: tuple[object, ...]

    @classmethod
    def of(cls, location: Location) -> Self:
        """Record the present version of a file. None of its content is read."""
        filesystem, path = location.to_fsspec()
        try:
            with location.explaining_errors():
                details = filesystem.info(path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"There is no file at {location}. On a cluster, every worker must be able to reach "
                "it by that name."
            ) from None
        version = [details.get(key) for key in _VERSION_KEYS]
        # In fsspec's memory file system, only the creation time shows that a file was rewritten.
        created = None if "mtime" in details else details.get("created")
        return cls(location, location.address, (*version, created))

    def __str__(self) -> str:
        return self.address

    def open(self, *, streaming: bool = False) -> IO[bytes]:
        """Open the file for reading, or raise if it has changed.

        By default it is opened for random access, without read-ahead. `streaming` is for reading
        from start to end, and also works on a web server that does not serve byte ranges.
        """
        if self.of(self.location) != self:
            raise ValueError(f"{self} has changed since it was opened. Open it again.")
        filesystem, path = self.location.to_fsspec()
        if not streaming:
            return filesystem.open(path, cache_type="none")
        if self.location.is_on_web:
            return filesystem.open(path, block_size=0)
        return filesystem.open(path)


def is_file(location: Location) -> bool:
    filesystem, path = location.to_fsspec()
    with location.explaining_errors():
        return filesystem.isfile(path)


def children(folder: Location) -> list[str]:
    """Return the sorted names directly inside a folder, work files included. It may be absent."""
    filesystem, path = folder.to_fsspec()
    try:
        entries = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A file lists itself, and so does a folder that has a marker key on an object store.
    entries.discard(path)
    return sorted(posixpath.basename(entry) for entry in entries)


def contents(location: Location) -> list[str]:
    """Return the relative names to give `move` or `remove` for everything at this location.

    On a disk these are the folder's children, and on an object store all the keys below it. A
    single file has the name "". Work files are left out, and so are keys that only mark a folder.
    """
    if is_file(location):
        return [""]
    with location.explaining_errors():
        names = children(location) if location.is_local else location.list_files()
    return [name for name in names if not name.startswith(WORK_PREFIX)]


def get(location: Location) -> bytes:
    """Read a whole file."""
    filesystem, path = location.to_fsspec()
    with location.explaining_errors():
        return filesystem.cat_file(path)


def put(location: Location, content: bytes) -> None:
    """Write a file atomically: readers see all of it or none."""
    if not location.is_local:
        # An object store's writes are atomic already.
        filesystem, path = location.to_fsspec()
        with location.explaining_errors():
            filesystem.pipe_file(path, content)
        return

    temporary = Path(location.parent.address, f"{WORK_PREFIX}{uuid4().hex}.unfinished")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary.write_bytes(content)
        _rename(temporary, Path(location.address))
    finally:
        temporary.unlink(missing_ok=True)


def move(source: Location, target: Location, names: list[str]) -> None:
    """Move these of the `contents` of `source` to the same names under `target`.

    On a disk each is renamed. On an object store all are copied, and then all are removed.
    """
    if source.is_local:
        for name in names:
            destination = Path(target.address, name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            _rename(Path(source.address, name), destination)
        return

    filesystem, _ = source.to_fsspec()

    def copy_file(name: str) -> None:
        _, source_path = (source / name).to_fsspec()
        _, target_path = (target / name).to_fsspec()
        filesystem.cp_file(source_path, target_path)

    _run_concurrently(copy_file, names)
    remove(source, names)


def remove(location: Location, names: list[str]) -> None:
    """Remove these of the `contents` of a location. Any that are gone already are skipped."""

    def remove_entry(name: str) -> None:
        filesystem, path = (location / name).to_fsspec()
        with suppress(FileNotFoundError):
            if location.is_local and Path(path).is_dir() and not Path(path).is_symlink():
                shutil.rmtree(path)
            else:
                filesystem.rm_file(path)

    _run_concurrently(remove_entry, names)


def discard(folder: Location) -> None:
    """Remove a whole folder as far as possible. A stray task may still be writing in it."""
    if folder.is_local:
        shutil.rmtree(folder.address, ignore_errors=True)
    else:
        remove(folder, list(folder.list_files()))


def copy_permissions(source: Location, target: Location) -> None:
    """Give a local file the mode of another, and its group and owner as far as this user may."""
    status = Path(source.address).stat()
    if sys.platform != "win32":
        # The group comes first, since an ordinary user may change that but not the owner.
        with suppress(OSError):
            os.chown(target.address, -1, status.st_gid)
            os.chown(target.address, status.st_uid, -1)
    shutil.copymode(source.address, target.address)


def restrict_folder_like(file: Location, folder: Location) -> None:
    """Make a local folder private to its owner, unless `file` is readable by everyone."""
    is_world_readable = Path(file.address).stat().st_mode & stat.S_IROTH
    if not is_world_readable:
        Path(folder.address).chmod(stat.S_IRWXU)


def _rename(source: Path, target: Path) -> None:
    """Replace the target by the source atomically. On Windows, wait for its readers to close it."""
    deadline = time.monotonic() + _RENAME_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RENAME_RETRY_SECONDS)


def _run_concurrently(request: Callable[[str], None], names: Iterable[str]) -> None:
    """Call `request` for each name in threads, and raise the first error."""
    with ThreadPoolExecutor(_N_CONCURRENT_REQUESTS) as pool:
        list(pool.map(request, names))
