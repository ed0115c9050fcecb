"""A zipped Zarr folder as a store, on a disk or behind a URL."""

import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.zip import ZipFileSystem
from zarr.storage import FsspecStore, ZipStore

# Each task reads only the archive's directory and its own chunks, so it should not read far ahead.
_READ_AHEAD = 2**16


@contextmanager
def on_disk(archive: str, inner: str) -> Iterator[dict[str, Any]]:
    """Zarr's arguments for the path `inner` of the archive."""
    with zipfile.ZipFile(archive) as opened:
        path = _inside(opened, inner)
    with ZipStore(Path(archive), mode="r") as store:
        yield {"store": store, "path": path}


@contextmanager
def behind_url(files: Any, archive: str, inner: str) -> Iterator[dict[str, Any]]:
    """The same for an archive in an fsspec file system, since ZipStore takes only local paths."""
    with (
        files.open(archive, block_size=_READ_AHEAD) as file,
        closing(ZipFileSystem(file, skip_instance_cache=True)) as members,
    ):
        wrapped = AsyncFileSystemWrapper(members, asynchronous=True, skip_instance_cache=True)
        absent = (FileNotFoundError, KeyError)
        store = FsspecStore(wrapped, read_only=True, path="", allowed_exceptions=absent)
        yield {"store": store, "path": _inside(members.zip, inner)}


def _inside(archive: zipfile.ZipFile, inner: str) -> str:
    """The path in the archive. Zipping a folder usually puts its name in front."""
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    tops = {name.partition("/")[0] for name in names}
    if (
        len(tops) == 1
        and all("/" in name for name in names)
        and inner.partition("/")[0] not in tops
    ):
        return posixpath.join(*tops, inner).rstrip("/")
    return inner
