"""`Location`: the address of a file, a folder or a Zarr node, in a form that any worker can reopen.

Every path or URL that a user gives becomes a `Location`. It holds no open file, so it can travel in
a Dask graph. A Zarr node is an array or a group.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_rff.storage.zipped import open_local_zip, open_remote_zip
from dask_rff.utils.imports import is_instance

if TYPE_CHECKING:
    import zarr
    from zarr.abc.store import Store

ZarrArray: TypeAlias = "zarr.Array[Any]"
ZarrNode: TypeAlias = "ZarrArray | zarr.Group"

# Work files (locks, drafts and the like) have names that begin with this. They are never content.
WORK_PREFIX = ".dask-rff-"

# The remedy in the error about a file of an unknown format.
READABLE_FORMATS = (
    "The formats that are read are Zarr, Parquet, Delta, CSV and TSV (.csv, .tsv, .tab, .txt), "
    "Feather and Arrow (.feather, .arrow), JSON Lines (.jsonl, .ndjson), Excel and OpenDocument "
    "workbooks (.xlsx, .xls, .ods), AnnData (.h5ad), and 10x folders that hold matrix.mtx. Convert "
    "it to one of these, or end its name as its format asks."
)

_WEB_SCHEMES = ("http://", "https://")
_LOCAL_SCHEMES = ("file:/", "local://")
# A Zarr folder is never written under a name with one of these endings.
_OTHER_FORMAT_SUFFIXES = (".zip", ".parquet", ".csv", ".h5ad", ".npy")
# The packages behind s3fs and HTTP, whose errors do not say which path they concern.
_CLIENT_PACKAGES = ("botocore", "aiobotocore", "aiohttp")
# The entries of fsspec's file details that change when a file is rewritten.
_VERSION_KEYS = ("size", "mtime", "ETag", "etag")


@dataclass(frozen=True, eq=False)
class Location:
    """An absolute local path, a URL, or a path inside a Zarr store that the user opened.

    A local `address` has the operating system's separators. fsspec uses forward slashes on every
    system, so compare the names that it lists with the path from `to_fsspec`, not with `address`.
    """

    address: str
    # For a URL, the `storage_options` of its fsspec file system.
    options: dict[str, Any] | None = None
    # The user's open store, if no path can stand for it. `address` is then relative to it.
    store: Store | None = None

    @classmethod
    def of(cls, where: Any, options: dict[str, Any] | None = None) -> Self:
        """Return the location of a user's path, URL, or open Zarr array or group."""
        if isinstance(where, cls):
            return where
        if is_zarr_node(where):
            return cls._of_node(where)

        text = os.fspath(where)
        if text.startswith(_LOCAL_SCHEMES):
            text = _local_path_of_uri(text)
        if "://" in text:
            return cls(text.rstrip("/"), options or None)
        if options:
            raise ValueError(f"storage_options are for URLs, but {text} is a local path.")
        return cls(str(Path(text).expanduser().resolve()))

    @classmethod
    def _of_node(cls, node: ZarrNode) -> Self:
        """Return the local path of an open node if it has one, or else keep its store."""
        from zarr.storage import FsspecStore, LocalStore, ZipStore

        store = node.store
        # A subclass or a wrapper may change what is read, so only these exact types are replaced.
        if type(store) is LocalStore:
            return cls.of(store.root / node.path)
        if type(store) is ZipStore:
            return cls.of(store.path / node.path)
        if type(store) is FsspecStore and "file" in store.fs.protocol:
            return cls.of(Path(store.path) / node.path)
        return cls(node.path, store=store)

    def __str__(self) -> str:
        return self.address if self.store is None else f"{self.store}/{self.address}"

    # Path arithmetic.

    @property
    def is_local(self) -> bool:
        return self.store is None and "://" not in self.address

    @property
    def is_on_web(self) -> bool:
        return self.address.startswith(_WEB_SCHEMES)

    @property
    def name(self) -> str:
        return Path(self.address).name

    @property
    def file_name(self) -> str:
        """The name whose ending shows a file's format.

        It leaves out a web address's query, and all but the first link of a chained fsspec URL
        such as "zip://a.csv::s3://bucket/data.zip".
        """
        path = self.address
        if not self.is_local:
            path = path.partition("::")[0]
        if self.is_on_web:
            path = path.partition("?")[0]
        return posixpath.basename(path)

    @property
    def parent(self) -> Self:
        """The enclosing folder. A bucket is its own parent, like the root of a disk."""
        if self.is_local:
            return replace(self, address=str(Path(self.address).parent))
        parent_address = posixpath.dirname(self.address)
        is_bucket = "://" in self.address and "://" not in parent_address
        return self if is_bucket else replace(self, address=parent_address)

    def __truediv__(self, name: str) -> Self:
        """Append a relative name, whose parts are separated by forward slashes. "" adds nothing."""
        if not name:
            return self
        if self.is_local:
            return replace(self, address=str(Path(self.address, name)))
        return replace(self, address=posixpath.join(self.address, name))

    def relative_to(self, folder: Location) -> str:
        """Return the name for which `folder / name` is this location. `folder` must contain it."""
        path = Path(self.address).as_posix()
        folder_path = Path(folder.address).as_posix()
        return path.removeprefix(folder_path).strip("/")

    def overlaps(self, other: Location) -> bool:
        """Whether the two are the same, or one lies inside the other."""
        return self.store is other.store and (self._is_within(other) or other._is_within(self))

    def _is_within(self, other: Location) -> bool:
        """Whether this is `other`, or lies inside it."""
        path = Path(self.address)
        folder = Path(other.address)
        if self.is_local and other.is_local and folder.exists():
            # Windows and macOS ignore letter case, so only the file system can tell.
            return any(part.exists() and part.samefile(folder) for part in (path, *path.parents))
        return path.is_relative_to(folder)

    # Access as files, through fsspec.

    def to_fsspec(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return an fsspec file system, and this location's path in it."""
        if self.is_local:
            return LocalFileSystem(auto_mkdir=True), LocalFileSystem._strip_protocol(self.address)
        return fsspec.url_to_fs(self.address, **self._uncached_options())

    def _uncached_options(self) -> dict[str, Any]:
        # Other processes write to the same folders, so a file system must not cache its listings.
        return {**(self.options or {}), "use_listings_cache": False}

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add this URL and a remedy to a remote client's errors, which may say only "Forbidden"."""
        try:
            yield
        except Exception as error:
            is_client_error = type(error).__module__.startswith(_CLIENT_PACKAGES)
            is_bare_refusal = isinstance(error, PermissionError) and "://" not in str(error)
            if self.is_local or not (is_client_error or is_bare_refusal):
                raise
            error_type = ConnectionError if is_client_error else PermissionError
            reason = str(error).rstrip(".") or repr(error)
            raise error_type(
                f"{self} cannot be reached: {reason}. Check the credentials and the endpoint in "
                "storage_options."
            ) from None

    def list_files(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of each file here or below, sorted by relative name.

        Folders are left out, and so are the keys by which an object store marks one.
        """
        from zarr.core.sync import sync
        from zarr.storage import FsspecStore

        try:
            if self.store is None:
                filesystem, path = self.to_fsspec()
                details = filesystem.find(path, detail=True)
            else:
                assert isinstance(self.store, FsspecStore)
                path = posixpath.join(self.store.path, self.address).rstrip("/")
                # A store's file system is asynchronous, and belongs to Zarr's event loop.
                details = sync(self.store.fs._find(path, detail=True))
        except FileNotFoundError:
            return {}
        return {
            name.removeprefix(path).removeprefix("/"): details[name]
            for name in sorted(details)
            if details[name]["type"] != "directory" and not name.endswith("/")
        }

    def versions(self) -> list[list[object]]:
        """Return the size, time and ETag of each file here, by which checkpoints detect a change.

        The list is empty if they are unknown, as on the web or in a custom store.
        """
        from zarr.storage import FsspecStore

        if self.store is None:
            root = self.address
        elif type(self.store) is FsspecStore:
            root = self.store.path
        else:
            return []
        if root.startswith(_WEB_SCHEMES):
            return []
        container = self.zip_file() or self
        return [
            [details.get(key) for key in _VERSION_KEYS]
            for name, details in container.list_files().items()
            if not name.startswith(WORK_PREFIX)
        ]

    def check_zarr_target(self) -> None:
        """Raise unless a Zarr folder can be written here, under a name that does not mislead."""
        if self.name.lower().endswith(_OTHER_FORMAT_SUFFIXES):
            raise ValueError(
                f"Results are written as Zarr folders, so {self.name} would mislead. End the name "
                "in .zarr."
            )
        self.check_access()

    def check_access(self) -> None:
        """Raise unless files can be created here. For a URL, this writes and removes a probe."""
        if self.is_local:
            folder = Path(self.address)
            if not folder.is_dir():
                folder = next(ancestor for ancestor in folder.parents if ancestor.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise PermissionError(f"{self} cannot be written: {folder} is no writable folder.")
            return

        filesystem, probe_path = (self / f"{WORK_PREFIX}probe").to_fsspec()
        with self.explaining_errors():
            try:
                filesystem.pipe_file(probe_path, b"")
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"{self} cannot be written: {error}.") from error
        # Another writer's check may have removed the same probe.
        with suppress(FileNotFoundError):
            filesystem.rm_file(probe_path)

    # Access as a Zarr node.

    def zarr_arguments(self) -> dict[str, Any]:
        """Return the keywords that point `zarr.open` or `zarr.create_array` at this location."""
        if self.store is not None:
            return {"store": self.store, "path": self.address}
        if self.is_local:
            return {"store": Path(self.address)}
        return {"store": self.address, "storage_options": self._uncached_options()}

    @contextmanager
    def open(self, mode: Literal["r", "r+"] = "r") -> Iterator[Any]:
        """Yield the `zarr.Array` or `zarr.Group` that is here, which may lie in a zip file.

        Every task opens it again. An open array whose folder has gone would read as fill values.
        """
        zip_file = self.zip_file()
        if zip_file is None:
            with self.explaining_errors():
                yield self._open_node(mode, **self.zarr_arguments())
            return

        inner_path = self.relative_to(zip_file)
        try:
            with self.explaining_errors():
                if self.is_local:
                    zip_store = open_local_zip(zip_file.address, inner_path)
                else:
                    filesystem, zip_path = zip_file.to_fsspec()
                    zip_store = open_remote_zip(filesystem, zip_path, inner_path)
                with zip_store as (store, path):
                    yield self._open_node(mode, store=store, path=path)
        except zipfile.BadZipFile as error:
            if not zip_file.name.lower().endswith(".zip"):
                raise ValueError(f"{zip_file} is in no known format. {READABLE_FORMATS}") from None
            raise ValueError(f"{zip_file} is damaged, or is no zip archive: {error}.") from error

    def _open_node(self, mode: Literal["r", "r+"], **zarr_arguments: Any) -> ZarrNode:
        """Call `zarr.open`, and turn its errors into ones that name this location."""
        import zarr

        node: ZarrNode | None
        try:
            node = zarr.open(mode=mode, **zarr_arguments)
            if isinstance(node, zarr.Group):
                # Consolidated metadata is a copy, and may be out of date.
                node = zarr.open_group(mode=mode, use_consolidated=False, **zarr_arguments)
        except json.JSONDecodeError as error:
            raise ValueError(f"{self} is damaged: its metadata is not valid JSON.") from error
        except (FileNotFoundError, zarr.errors.NodeNotFoundError):
            node = None
        except zarr.errors.ContainsArrayError:
            # Between the two calls above, a writer replaced its placeholder group by the array.
            return self._open_node(mode, **zarr_arguments)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The metadata of {self} cannot be read: {error!r}.") from error

        if node is None:
            # This is raised outside the handler because Zarr's error cannot be unpickled. With
            # that error as its context, ours would reach a cluster's client as a bare Exception.
            raise FileNotFoundError(
                f"There is no Zarr array or group at {self}. On a cluster, every worker must be "
                "able to reach it by that name."
            )
        refuse_pickle(node)
        return node

    def attributes(self) -> dict[str, Any] | None:
        """Return the node's attributes, or None if there is no readable array or group here."""
        try:
            with self.open() as node:
                return dict(node.attrs)
        except (FileNotFoundError, PermissionError):
            return None

    def zip_file(self) -> Self | None:
        """Return the zip file that this location is or lies in, or None.

        On a disk, any file along the path is taken for one. In a URL its name must end in ".zip".
        """
        if self.is_local:
            path = Path(self.address)
            for candidate_path in (path, *path.parents):
                if candidate_path.is_file():
                    return replace(self, address=str(candidate_path))
            return None

        # fsspec itself opens a chained URL, such as zip://X::s3://bucket/data.zip.
        if self.store is not None or "::" in self.address:
            return None
        for suffix in re.finditer(r"\.zip(?=/|$)", self.address, re.IGNORECASE):
            candidate = replace(self, address=self.address[: suffix.end()])
            filesystem, remote_path = candidate.to_fsspec()
            if filesystem.isfile(remote_path):
                return candidate
        return None


def is_zarr_node(value: object) -> bool:
    return is_instance(value, "zarr", "Array", "Group")


def refuse_pickle(node: ZarrNode) -> None:
    """Raise if this is an array whose chunks would be unpickled."""
    import zarr

    if not isinstance(node, zarr.Array):
        return
    metadata = node.metadata.to_dict()
    # Format 3 has "codecs", and format 2 the other two keys.
    codecs = [metadata.get(key) for key in ("codecs", "filters", "compressor")]
    if "pickle" in repr(codecs):
        raise ValueError(f"{node.store_path} uses the pickle codec, which can run code.")


def _local_path_of_uri(uri: str) -> str:
    """Return the path in a file:// URI.

    Escapes such as %20 are decoded, unless a file or folder exists that has them in its name.
    """
    uri = re.sub("^file://localhost/", "file:///", uri)
    literal_path = LocalFileSystem._strip_protocol(uri)
    through_last_escape = re.match(".*%[^/]*", literal_path)
    if through_last_escape and Path(through_last_escape[0]).exists():
        return literal_path
    return LocalFileSystem._strip_protocol(unquote(uri))
