"""Opening a Zarr store that lies inside a zip file.

`Location` opens zipped data with this. `archive_reader.py`, which reads saved models for `load`,
uses only `path_in_zip`.

A path such as "data.zip/X" has two parts: the zip file, and the inner path "X".
"""

from __future__ import annotations

import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.zip import ZipFileSystem

if TYPE_CHECKING:
    from zarr.abc.store import Store

# A task reads only the zip file's directory and its own chunks, so it should not read far ahead.
# A heuristic.
_READ_AHEAD_BYTES = 2**16


@contextmanager
def open_local_zip(zip_path: str, inner_path: str) -> Iterator[tuple[Store, str]]:
    """Yield a read-only Zarr store on a local zip file, and the path of the node within it."""
    import zarr

    with zipfile.ZipFile(zip_path) as zip_file:
        node_path = path_in_zip(zip_file, inner_path)
    with zarr.storage.ZipStore(Path(zip_path), mode="r") as store:
        yield store, node_path


@contextmanager
def open_remote_zip(
    filesystem: fsspec.AbstractFileSystem, zip_path: str, inner_path: str
) -> Iterator[tuple[Store, str]]:
    """Like `open_local_zip`, in an fsspec file system. Zarr's `ZipStore` takes only local paths."""
    import zarr

    with (
        filesystem.open(zip_path, block_size=_READ_AHEAD_BYTES) as file,
        closing(ZipFileSystem(file, skip_instance_cache=True)) as members,
    ):
        async_members = AsyncFileSystemWrapper(members, asynchronous=True, skip_instance_cache=True)
        # These are the errors that mean an absent key. The zipfile module raises KeyError for one.
        absent_key_errors = (FileNotFoundError, KeyError)
        store = zarr.storage.FsspecStore(
            async_members, read_only=True, path="", allowed_exceptions=absent_key_errors
        )
        yield store, path_in_zip(members.zip, inner_path)


def path_in_zip(zip_file: zipfile.ZipFile, inner_path: str) -> str:
    """Return the full name of `inner_path` among the members of a zip file.

    Zipping a folder puts that folder's path before every member's name, and users may leave
    some of it out. An empty `inner_path` stands for the deepest folder that holds all the files.
    Any other may omit only one top folder, and only if that folder holds every member.
    """
    # The Finder of macOS adds a folder of metadata.
    names = [name for name in zip_file.namelist() if not name.startswith("__MACOSX")]
    if not inner_path:
        folders = {posixpath.dirname(name.lstrip("/")) for name in names if not name.endswith("/")}
        return posixpath.commonpath(list(folders)) if folders else ""

    top_level_names = {name.partition("/")[0] for name in names}
    is_one_folder = len(top_level_names) == 1 and all("/" in name for name in names)
    if is_one_folder and inner_path.partition("/")[0] not in top_level_names:
        [folder] = top_level_names
        return posixpath.join(folder, inner_path)
    return inner_path
