"""Reading what `archive.py` wrote, without trusting any size that it declares.

The files are read directly. Zarr would allocate a declared shape, fill in absent chunks and run
any codec before a checksum could be compared.
"""

import errno
import hashlib
import json
import math
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from dask_rff.storage.archive import FORMAT_VERSION
from dask_rff.storage.location import Location, path_in_zip
from dask_rff.storage.reading import OWN_KEY
from dask_rff.storage.staging import METADATA
from dask_rff.storage.tree import ArrayDescription, decode, digest
from dask_rff.utils.arrays import Array

_READ_BYTES = 2**22
_MAX_ARRAY_METADATA_BYTES = 2**16
# Deflate packs a run of one byte about 1,000 times. Real descriptions pack 3 to 100 times.
_MAX_DESCRIPTION_EXPANSION = 256
_FIRST_FORMAT_IN_CONTENT = 4


class NotLoadable(ValueError):
    """A refusal whose message names the store already."""


@contextmanager
def open_archive(location: Location) -> Iterator["Archive"]:
    """Open a saved object. Whatever goes wrong with its content in the block is a ValueError."""
    try:
        with location.reaching(), _open_members(location) as members:
            yield Archive(location, members)
    except (NotLoadable, MemoryError, ImportError):
        raise
    except Exception as error:
        # A damaged offset in a zip file is an invalid seek. Other system errors are not its fault.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        problem = str(error) if type(error) is ValueError else repr(error)
        raise NotLoadable(
            f"{location} is damaged: {problem[:300].rstrip('.')}. Copy it again, or restore a "
            "backup."
        ) from error


class Archive:
    """A saved object whose description has been read, and matches its checksum."""

    def __init__(self, location: Location, members: "_Folder | _Zip") -> None:
        self._location = location
        self._members = members
        self._header = _read_header(location, members)
        self.version: int = self._header["format"]

    def outline(self) -> Any:
        """Return the tree with a placeholder for each array. No array is read."""
        paths = set()

        def placeholder(description: ArrayDescription) -> Array:
            if description.path in paths:
                raise ValueError(f"{description.path} is described twice")
            paths.add(description.path)
            return description.placeholder()

        tree = decode(self._header["content"], placeholder)
        repeated_version = self.version if self.version >= _FIRST_FORMAT_IN_CONTENT else None
        if tree.get("format") != repeated_version:
            raise ValueError(f"its content is not of format version {self.version}")
        return tree

    def tree(self) -> Any:
        """Return the tree with its arrays."""
        try:
            return decode(self._header["content"], self._read_array)
        except ValueError:
            if _read_header(self._location, self._members) == self._header:
                raise
        raise NotLoadable(
            f"{self._location} was replaced while it was being loaded. Load it again."
        )

    def _read_array(self, description: ArrayDescription) -> Array:
        if description.size * np.dtype(description.dtype).itemsize > self._members.trusted_bytes:
            # Check the array once without keeping it, so that a wrong one takes no memory.
            for _ in self._verified_pieces(description):
                pass
        # This grows only as bytes really arrive, whatever size was declared.
        content = bytearray()
        for piece in self._verified_pieces(description):
            content += piece
        flat = np.frombuffer(content, description.dtype)
        return flat.reshape(description.shape, order=description.order)

    def _verified_pieces(self, description: ArrayDescription) -> Iterator[bytes]:
        """Yield the bytes of an array, and raise at the end unless they match their checksum."""
        path, itemsize = description.path, np.dtype(description.dtype).itemsize
        checksum, n_left = hashlib.sha256(), description.size * itemsize
        try:
            chunk_size = self._chunk_size(description)
            for number in range(math.ceil(description.size / chunk_size)):
                with self._members.open(f"{path}/c/{number}") as file:
                    for piece in _exactly(file, chunk_size * itemsize, path):
                        unpadded = piece[:n_left]
                        n_left -= len(unpadded)
                        checksum.update(unpadded)
                        yield unpadded
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise ValueError(f"a file of {path} is gone") from None
        if checksum.hexdigest() != description.sha256:
            raise ValueError(f"{path} does not match its checksum")

    def _chunk_size(self, description: ArrayDescription) -> int:
        with self._members.open(f"{description.path}/{METADATA}") as file:
            metadata = json.loads(file.read(_MAX_ARRAY_METADATA_BYTES))
        [chunk_size] = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        is_as_described = (
            metadata["shape"] == [description.size]
            and metadata["data_type"] == np.dtype(description.dtype).name
            and [codec["name"] for codec in metadata["codecs"]] == ["bytes"]
            and 1 <= chunk_size <= max(description.size, 1)
        )
        if not is_as_described:
            raise ValueError(f"{description.path} is not stored as it is described")
        return chunk_size


def _exactly(file: IO[bytes], n_bytes: int, name: str) -> Iterator[bytes]:
    """Yield the content of a file, which must be this long, a piece at a time."""
    while n_bytes:
        piece = file.read(min(n_bytes, _READ_BYTES))
        if not piece:
            raise ValueError(f"a chunk of {name} is too short")
        n_bytes -= len(piece)
        yield piece
    if file.read(1):
        raise ValueError(f"a chunk of {name} is too long")


def _read_header(location: Location, members: "_Folder | _Zip") -> dict[str, Any]:
    """Return this library's attribute of the group, once it is known to be readable and whole."""
    try:
        metadata = json.loads(members.read_description())
    except (FileNotFoundError, NotADirectoryError):
        if not members.exists():
            raise FileNotFoundError(f"There is no saved model or summary at {location}.") from None
        metadata = {}
    except json.JSONDecodeError:
        raise ValueError("its metadata is not valid JSON") from None
    header = metadata.get("attributes", {}).get(OWN_KEY, {})
    version = header.get("format")
    if type(version) is not int or version < 1:
        raise NotLoadable(
            f"{location} is not a saved model or summary, or is damaged. Arrays need open_array()."
        )
    if version > FORMAT_VERSION:
        raise NotLoadable(
            f"{location} has format version {version}, from a newer release; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade dask-rff."
        )
    if not header.get("complete"):
        raise NotLoadable(f"{location} is incomplete: saving it was interrupted. Save it again.")
    if digest(header.get("content")) != header.get("sha256"):
        raise ValueError("its description does not match its checksum")
    return header


@contextmanager
def _open_members(location: Location) -> Iterator["_Folder | _Zip"]:
    zip_file = location.zip_file()
    if zip_file is None:
        yield _Folder(*location.files())
        return
    system, path = zip_file.files()
    with system.open(path) as file, zipfile.ZipFile(file) as zipped:
        yield _Zip(zipped, path_in_zip(zipped, location.relative_to(zip_file)))


@dataclass(frozen=True)
class _Folder:
    """The files of a saved object in an fsspec file system."""

    system: Any
    root: str
    # An array of up to this size is read at once. No file here is smaller than its content.
    trusted_bytes = math.inf

    def exists(self) -> bool:
        return self.system.exists(self.root)

    def open(self, name: str) -> IO[bytes]:
        return self.system.open(posixpath.join(self.root, name))

    def read_description(self) -> bytes:
        return self.system.cat_file(posixpath.join(self.root, METADATA))


@dataclass(frozen=True)
class _Zip:
    """The members of a saved object in a zip file, which may be far larger than the file."""

    zipped: zipfile.ZipFile
    root: str

    @property
    def trusted_bytes(self) -> float:
        """As for a folder. Ordinary numbers hardly compress, so they are read only once."""
        return 2 * self.zipped.start_dir

    def exists(self) -> bool:
        return any(name.startswith(self.root) for name in self.zipped.namelist()) or not self.root

    def open(self, name: str) -> IO[bytes]:
        return self.zipped.open(self._info(name))

    def read_description(self) -> bytes:
        info = self._info(METADATA)
        packed_size = min(info.compress_size, self.zipped.start_dir)
        if info.file_size > _MAX_DESCRIPTION_EXPANSION * packed_size:
            raise ValueError(f"its description would unpack to {info.file_size:,} bytes")
        with self.zipped.open(info) as file:
            return file.read(info.file_size)

    def _info(self, name: str) -> zipfile.ZipInfo:
        try:
            info = self.zipped.getinfo(posixpath.join(self.root, name))
        except KeyError:
            raise FileNotFoundError(name) from None
        # Python puts no bound on what one read of the other methods unpacks.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is packed by another method than deflate")
        return info
