"""Listing, moving and removing files, on a disk or an object store.

fsspec's `rm`, `copy`, `mv` and `cat` take `[`, `*` and `?` for patterns, and so does Zarr when it
deletes. Only the calls that act on one file are used here, so every path is literal.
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
from typing import IO, Any, Self
from uuid import uuid4

from dask_rff.storage.location import WORK_PREFIX, Location

_REQUESTS_AT_ONCE = 16
# Windows cannot rename over a file while a reader or a virus scanner has it open.
_RENAME_PATIENCE_SECONDS = 10.0 if sys.platform == "win32" else 0.0


@dataclass(frozen=True)
class Snapshot:
    """A file as it was when it was first opened. It compares equal to others of that state."""

    location: Location = field(compare=False)
    address: str
    version: tuple[Any, ...]

    @classmethod
    def of(cls, location: Location) -> Self:
        files, path = location.files()
        try:
            with location.reaching():
                info = files.info(path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"There is no file at {location}. On a cluster, every worker must be able to reach "
                "it by that name."
            ) from None
        marks = ("size", "mtime", "ETag", "etag", "Last-Modified")
        # A file in fsspec's memory has no other sign of being written again than its creation.
        version = (*map(info.get, marks), None if "mtime" in info else info.get("created"))
        return cls(location, location.address, version)

    def __str__(self) -> str:
        return self.address

    def open(self, *, streaming: bool = False) -> IO[bytes]:
        """Open the file to read, unless it has changed. `streaming` suits any web server."""
        if self.of(self.location) != self:
            raise ValueError(f"{self} has changed since it was opened. Open it again.")
        files, path = self.location.files()
        if streaming and self.location.is_on_web:
            return files.open(path, block_size=0)
        return files.open(path) if streaming else files.open(path, cache_type="none")


def children(folder: Location) -> list[str]:
    """The names directly inside a folder, including those of work files."""
    files, path = folder.files()
    try:
        found = {entry.rstrip("/") for entry in files.ls(path, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(posixpath.basename(entry) for entry in found - {path})


def contents(location: Location) -> list[str]:
    """The names that must move for all the content to move. A single file has the name "".

    On a disk these are the folder's children, and on an object store all the keys below it. Work
    files are not content, and neither are the keys that only mark a folder.
    """
    if is_file(location):
        return [""]
    with location.reaching():
        names = children(location) if location.is_local else location.listing()
    return [name for name in names if not name.startswith(WORK_PREFIX)]


def get(location: Location) -> bytes:
    files, path = location.files()
    with location.reaching():
        return files.cat_file(path)


def put(location: Location, content: bytes) -> None:
    """Write a file, which readers see whole or not at all."""
    if not location.is_local:
        files, path = location.files()
        with location.reaching():
            files.pipe_file(path, content)
        return
    unfinished = Path(location.parent.address, f"{WORK_PREFIX}{uuid4().hex}.unfinished")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        unfinished.write_bytes(content)
        _rename(unfinished, Path(location.address))
    finally:
        unfinished.unlink(missing_ok=True)


def move(source: Location, target: Location, names: list[str]) -> None:
    """Move some of the `contents` of one place to another."""
    if source.is_local:
        for name in names:
            (path := Path(target.address, name)).parent.mkdir(parents=True, exist_ok=True)
            _rename(Path(source.address, name), path)
        return
    files, _ = source.files()
    _each(lambda name: files.cp_file((source / name).files()[1], (target / name).files()[1]), names)
    remove(source, names)


def _rename(source: Path, target: Path) -> None:
    """Put the source in the target's place in one step."""
    deadline = time.monotonic() + _RENAME_PATIENCE_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.01)


def is_file(location: Location) -> bool:
    files, path = location.files()
    with location.reaching():
        return files.isfile(path)


def copy_permissions(source: Location, target: Location) -> None:
    """Give a local file the mode of another, and its group and owner as far as this user may."""
    status = Path(source.address).stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(target.address, -1, status.st_gid)
            os.chown(target.address, status.st_uid, -1)
    shutil.copymode(source.address, target.address)


def hide_like(file: Location, folder: Location) -> None:
    """Close a local folder to all but its owner, unless everyone may read the file."""
    if not Path(file.address).stat().st_mode & stat.S_IROTH:
        Path(folder.address).chmod(stat.S_IRWXU)


def remove(location: Location, names: list[str]) -> None:
    """Remove some of the `contents` of a place. Those that are gone already are passed over."""

    def remove_one(name: str) -> None:
        files, path = (location / name).files()
        with suppress(FileNotFoundError):
            if location.is_local and Path(path).is_dir() and not Path(path).is_symlink():
                shutil.rmtree(path)
            else:
                files.rm_file(path)

    _each(remove_one, names)


def discard(folder: Location) -> None:
    """Remove a folder that is of no more use, though a stray task may still be writing in it."""
    if folder.is_local:
        shutil.rmtree(folder.address, ignore_errors=True)
    else:
        remove(folder, list(folder.listing()))


def _each(request: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, names))
