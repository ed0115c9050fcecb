"""Where a Zarr array or group is, in a form that any worker can open again."""

import json
import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import unquote

import fsspec
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.zip import ZipFileSystem
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, ZipStore

# The names of locks, drafts and other work files begin with this. They never count as content.
WORK_PREFIX = ".dask-rff-"

READABLE_FORMATS = (
    "The formats that are read are Zarr, Parquet, Delta, CSV and TSV (.csv, .tsv, .tab, .txt), "
    "Feather and Arrow (.feather, .arrow), JSON Lines (.jsonl, .ndjson), Excel and OpenDocument "
    "workbooks (.xlsx, .xls, .ods), AnnData (.h5ad), and 10x folders that hold matrix.mtx. Convert "
    "it to one of these, or end its name as its format asks."
)

_WEB = ("http://", "https://")
_LOCAL_SCHEMES = ("file:/", "local://")
_OTHER_FORMATS = (".zip", ".parquet", ".csv", ".h5ad", ".npy")


# Each task reads only the archive's directory and its own chunks, so it should not read far ahead.
_READ_AHEAD = 2**16


@dataclass(frozen=True, eq=False)
class Location:
    """An absolute path or a URL; or else a store that is already open, and a path inside it.

    A local `address` is spelt as the operating system spells it. fsspec has forward slashes on
    every system, so the names that it lists must be compared with the path from `files`.
    """

    address: str
    options: dict[str, Any] | None = None
    store: Any = None

    @classmethod
    def of(cls, where: Any, options: dict[str, Any] | None = None) -> Self:
        if isinstance(where, cls):
            return where
        if isinstance(where, zarr.Array | zarr.Group):
            store: Any = where.store
            # A subclass or wrapper may change what is read, so only plain stores are replaced.
            if type(store) is LocalStore:
                return cls.of(store.root / where.path)
            if type(store) is ZipStore:
                return cls.of(store.path / where.path)
            if type(store) is FsspecStore and "file" in store.fs.protocol:
                return cls.of(Path(store.path) / where.path)
            return cls(where.path, store=store)
        text = os.fspath(where)
        text = _path_in_uri(text) if text.startswith(_LOCAL_SCHEMES) else text
        if "://" in text:
            return cls(text.rstrip("/"), options or None)
        if options:
            raise ValueError(f"storage_options are for URLs, but {text} is a local path.")
        return cls(str(Path(text).expanduser().resolve()))

    def __str__(self) -> str:
        return self.address if self.store is None else f"{self.store}/{self.address}"

    @property
    def is_local(self) -> bool:
        return self.store is None and "://" not in self.address

    @property
    def name(self) -> str:
        return Path(self.address).name

    @property
    def is_on_web(self) -> bool:
        return self.address.startswith(_WEB)

    @property
    def file_name(self) -> str:
        """The name that shows a file's format, without a web address's query or a chain's rest."""
        path = self.address if self.is_local else self.address.partition("::")[0]
        return posixpath.basename(path.partition("?")[0] if self.is_on_web else path)

    @property
    def parent(self) -> Self:
        """The folder above. A bucket is its own parent, like the root of a disk."""
        address = Path(self.address).parent if self.is_local else posixpath.dirname(self.address)
        is_root = "://" in self.address and "://" not in str(address)
        return self if is_root else replace(self, address=str(address))

    def __truediv__(self, name: str) -> Self:
        """Return the place of a relative name, whose parts are joined by forward slashes."""
        if not name:
            return self
        address = Path(self.address, name) if self.is_local else posixpath.join(self.address, name)
        return replace(self, address=str(address))

    def relative_to(self, folder: "Location") -> str:
        """Return the name that `/` joins to a folder above this place, or "" for the same place."""
        own_path, folder_path = (Path(place.address).as_posix() for place in (self, folder))
        return own_path.removeprefix(folder_path).strip("/")

    def overlaps(self, other: "Location") -> bool:
        """Whether one is the other, or lies inside it."""
        return self.store is other.store and (self._lies_in(other) or other._lies_in(self))

    def _lies_in(self, other: "Location") -> bool:
        path, folder = Path(self.address), Path(other.address)
        if self.is_local and other.is_local and folder.exists():
            # Windows and macOS ignore letter case, so only the file system can tell.
            return any(part.exists() and part.samefile(folder) for part in (path, *path.parents))
        return path.is_relative_to(folder)

    def files(self) -> tuple[Any, str]:
        """An fsspec file system, and this location's path in it."""
        if self.is_local:
            return LocalFileSystem(auto_mkdir=True), LocalFileSystem._strip_protocol(self.address)
        return fsspec.url_to_fs(self.address, **self._uncached_options())

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Add this path to the errors of a store's client, which say no more than "Forbidden"."""
        try:
            yield
        except Exception as error:
            is_clients = type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp"))
            is_refusal = isinstance(error, PermissionError) and "://" not in str(error)
            if self.is_local or not (is_clients or is_refusal):
                raise
            kind = ConnectionError if is_clients else PermissionError
            raise kind(
                f"{self} cannot be reached: {str(error).rstrip('.') or repr(error)}. Check the "
                "credentials and the endpoint in storage_options."
            ) from None

    def listing(self) -> dict[str, dict[str, Any]]:
        """What is known of each file here or below, by its relative name. Folders are left out."""
        try:
            if self.store is None:
                files, path = self.files()
                found = files.find(path, detail=True)
            else:
                path = posixpath.join(self.store.path, self.address).rstrip("/")
                found = sync(self.store.fs._find(path, detail=True))
        except FileNotFoundError:
            return {}
        return {
            name.removeprefix(path).removeprefix("/"): found[name]
            for name in sorted(found)
            if found[name]["type"] != "directory" and not name.endswith("/")
        }

    def check_writable(self) -> None:
        if self.name.lower().endswith(_OTHER_FORMATS):
            raise ValueError(f"Results are written as Zarr folders, so {self.name} would mislead.")
        self.check_access()

    def check_access(self) -> None:
        """Raise unless files can be made here. For a URL, the only way to know is to make one."""
        if self.is_local:
            own = Path(self.address)
            folder = own if own.is_dir() else next(part for part in own.parents if part.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise PermissionError(f"{self} cannot be written: {folder} is no writable folder.")
            return
        files, probe = (self / f"{WORK_PREFIX}probe").files()
        with self.reaching():
            try:
                files.pipe_file(probe, b"")
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"{self} cannot be written: {error}.") from error
        with suppress(FileNotFoundError):
            files.rm_file(probe)

    def versions(self) -> list[Any]:
        """What changes when any of the files here is written again, or [] if that is not known."""
        if not (self.store is None or type(self.store) is FsspecStore):
            return []
        if (self.address if self.store is None else self.store.path).startswith(_WEB):
            return []
        return [
            [info.get(mark) for mark in ("size", "mtime", "ETag", "etag")]
            for name, info in (self.zip_file() or self).listing().items()
            if not name.startswith(WORK_PREFIX)
        ]

    def zarr_arguments(self) -> dict[str, Any]:
        if self.store is not None:
            return {"store": self.store, "path": self.address}
        if self.is_local:
            return {"store": Path(self.address)}
        return {"store": self.address, "storage_options": self._uncached_options()}

    @contextmanager
    def open(self, mode: Literal["r", "r+"] = "r") -> Iterator[Any]:
        """The array or group. Each task opens its own, since a lost store reads as zeros."""
        archive = self.zip_file()
        if archive is None:
            with self.reaching():
                yield self._node(mode, **self.zarr_arguments())
            return
        inner = self.relative_to(archive)
        try:
            with (
                self.reaching(),
                (
                    _zip_on_disk(archive.address, inner)
                    if self.is_local
                    else _zip_behind_url(*archive.files(), inner)
                ) as arguments,
            ):
                yield self._node(mode, **arguments)
        except zipfile.BadZipFile as error:
            if not archive.name.lower().endswith(".zip"):
                raise ValueError(f"{archive} is in no known format. {READABLE_FORMATS}") from None
            raise ValueError(f"{archive} is damaged, or is no zip archive: {error}.") from error

    def attributes(self) -> dict[str, Any] | None:
        """The attributes, or None if there is no array or group to be read here."""
        try:
            with self.open() as node:
                return dict(node.attrs)
        except (FileNotFoundError, PermissionError):
            return None

    def _uncached_options(self) -> dict[str, Any]:
        # Other processes write behind a file system object's back, so it must not keep listings.
        return {**(self.options or {}), "use_listings_cache": False}

    def _node(self, mode: Literal["r", "r+"], **arguments: Any) -> Any:
        try:
            node = zarr.open(mode=mode, **arguments)
            if isinstance(node, zarr.Group):
                # Consolidated metadata is a copy, and may be out of date.
                node = zarr.open_group(mode=mode, use_consolidated=False, **arguments)
        except json.JSONDecodeError as error:
            raise ValueError(f"{self} is damaged: its metadata is not valid JSON.") from error
        except (FileNotFoundError, zarr.errors.NodeNotFoundError):
            node = None
        except zarr.errors.ContainsArrayError:
            # A writer has just moved its array into the place of the group.
            return self._node(mode, **arguments)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The metadata of {self} cannot be read: {error!r}.") from error
        if node is None:
            # Zarr's error cannot be unpickled. Chained to ours, it would reach a cluster's client
            # as a bare Exception.
            raise FileNotFoundError(
                f"There is no Zarr array or group at {self}. On a cluster, every worker must be "
                "able to reach it by that name."
            )
        refuse_pickle(node)
        return node

    def zip_file(self) -> Self | None:
        """The zip file that this is, or lies in."""
        if not self.is_local:
            # A chained URL, such as zip://X::s3://bucket/data.zip, is fsspec's to open.
            plain = self.store is None and "::" not in self.address
            ends = re.finditer(r"\.zip(?=/|$)", self.address if plain else "", re.IGNORECASE)
            places = (replace(self, address=self.address[: end.end()]) for end in ends)
            return next((p for p in places if p.files()[0].isfile(p.files()[1])), None)
        path = Path(self.address)
        file = next((part for part in (path, *path.parents) if part.is_file()), None)
        return None if file is None else replace(self, address=str(file))


def refuse_pickle(node: Any) -> None:
    if isinstance(node, zarr.Array):
        described = node.metadata.to_dict()
        if "pickle" in repr([described.get(key) for key in ("codecs", "filters", "compressor")]):
            raise ValueError(f"{node.store_path} uses the pickle codec, which can run code.")


def _path_in_uri(uri: str) -> str:
    """Escapes such as %20 are decoded, unless a file or folder has them in its very name."""
    uri = re.sub("^file://localhost/", "file:///", uri)
    path = LocalFileSystem._strip_protocol(uri)
    escaped = re.match(".*%[^/]*", path)
    if escaped and Path(escaped[0]).exists():
        return path
    return LocalFileSystem._strip_protocol(unquote(uri))


@contextmanager
def _zip_on_disk(archive: str, inner: str) -> Iterator[dict[str, Any]]:
    """Zarr's arguments for the path `inner` of the archive."""
    with zipfile.ZipFile(archive) as opened:
        path = path_in_zip(opened, inner)
    with ZipStore(Path(archive), mode="r") as store:
        yield {"store": store, "path": path}


@contextmanager
def _zip_behind_url(files: Any, archive: str, inner: str) -> Iterator[dict[str, Any]]:
    """The same for an archive in an fsspec file system, since ZipStore takes only local paths."""
    with (
        files.open(archive, block_size=_READ_AHEAD) as file,
        closing(ZipFileSystem(file, skip_instance_cache=True)) as members,
    ):
        wrapped = AsyncFileSystemWrapper(members, asynchronous=True, skip_instance_cache=True)
        absent = (FileNotFoundError, KeyError)
        store = FsspecStore(wrapped, read_only=True, path="", allowed_exceptions=absent)
        yield {"store": store, "path": path_in_zip(members.zip, inner)}


def path_in_zip(archive: zipfile.ZipFile, inner: str) -> str:
    """Return where `inner` stands in the archive. Zipping a folder puts its path in front."""
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if not inner:
        folders = {posixpath.dirname(name.lstrip("/")) for name in names if name[-1:] != "/"}
        return posixpath.commonpath(list(folders or {""}))
    tops = {name.partition("/")[0] for name in names}
    has_one_folder = len(tops) == 1 and all("/" in name for name in names)
    if has_one_folder and inner.partition("/")[0] not in tops:
        return posixpath.join(*tops, inner)
    return inner
