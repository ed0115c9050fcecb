"""Reading a saved model or summary, called an archive, without trusting any size that it declares.

`load` calls this. `archive.py` describes the layout: a header with the object's tree as JSON, and a
Zarr array for each array in that tree. The files are read directly. Zarr would allocate a declared
shape, fill in absent chunks and run any codec before a checksum could be compared.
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
from typing import IO, Any, Protocol

import fsspec
import numpy as np

from dask_rff.storage.archive import FORMAT_VERSION
from dask_rff.storage.location import Location
from dask_rff.storage.reading import HEADER_KEY
from dask_rff.storage.staging import ZARR_METADATA
from dask_rff.storage.tree import ArrayDescription, json_checksum, tree_from_json
from dask_rff.storage.zipped import path_in_zip
from dask_rff.utils.arrays import Array

# Files are read in pieces of this size. A heuristic.
_READ_BYTES = 2**22
# A generous bound: the metadata that `archive.py` writes for an array has a few hundred bytes.
_MAX_ARRAY_METADATA_BYTES = 2**16
# Deflate compresses a run of one byte about 1,000 times, and real headers 3 to 100 times.
_MAX_HEADER_COMPRESSION_RATIO = 256
# Ordinary numbers hardly compress, so an array over this multiple of the zip file is suspect.
_MAX_TRUSTED_COMPRESSION_RATIO = 2
# From this version on, the checksummed content repeats the header's version number.
_FIRST_FORMAT_IN_CONTENT = 4
# An error's text may quote the file, so it is cut to this length.
_MAX_PROBLEM_CHARACTERS = 300


class NotLoadable(ValueError):
    """An error whose message names the archive already, and is passed on as it is."""


@contextmanager
def open_archive(location: Location) -> Iterator["Archive"]:
    """Open an archive. Any error that its content causes in the block becomes a `NotLoadable`."""
    try:
        with location.explaining_errors(), _open_container(location) as container:
            yield Archive(location, container)
    except (NotLoadable, MemoryError, ImportError):
        raise
    except Exception as error:
        # A damaged offset in a zip file causes an invalid seek. Other system errors, such as a lost
        # connection, do not mean that the archive is damaged.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        problem = str(error) if type(error) is ValueError else repr(error)
        problem = problem[:_MAX_PROBLEM_CHARACTERS].rstrip(".")
        raise NotLoadable(
            f"{location} is damaged: {problem}. Copy it again, or restore a backup."
        ) from error


class Archive:
    """An open archive, whose header has been read and matches its checksum."""

    def __init__(self, location: Location, container: "_Container") -> None:
        self._location = location
        self._container = container
        self._header = _read_header(location, container)
        self.version: int = self._header["format"]

    def read_skeleton(self) -> dict[str, Any]:
        """Return the tree with a placeholder of the right shape for each array. None is read."""
        seen_paths = set()

        def make_placeholder(description: ArrayDescription) -> Array:
            # A small file could otherwise claim much memory by listing one array many times.
            if description.path in seen_paths:
                raise ValueError(f"{description.path} is described twice")
            seen_paths.add(description.path)
            return description.placeholder()

        tree = tree_from_json(self._header["content"], make_placeholder)
        expected_version = self.version if self.version >= _FIRST_FORMAT_IN_CONTENT else None
        if tree.get("format") != expected_version:
            raise ValueError(f"its content is not of format version {self.version}")
        return tree

    def read_tree(self) -> dict[str, Any]:
        """Return the tree with its arrays, each verified against its checksum."""
        try:
            return tree_from_json(self._header["content"], self._read_array)
        except ValueError:
            # A concurrent save removes the old arrays, which must not be reported as damage.
            if _read_header(self._location, self._container) == self._header:
                raise
        raise NotLoadable(
            f"{self._location} was replaced while it was being loaded. Load it again."
        )

    def _read_array(self, description: ArrayDescription) -> Array:
        """Read and verify one array, without allocating its declared size in advance."""
        if description.nbytes > self._container.max_trusted_bytes:
            # Verify it once without keeping it, so that a zip bomb takes no memory.
            for _ in self._verified_pieces(description):
                pass
        # This grows only as bytes really arrive.
        content = bytearray()
        for piece in self._verified_pieces(description):
            content += piece
        flat = np.frombuffer(content, description.dtype)
        return flat.reshape(description.shape, order=description.order)

    def _verified_pieces(self, description: ArrayDescription) -> Iterator[bytes]:
        """Yield the bytes of an array, and raise at the end unless they match their checksum."""
        path = description.path
        checksum = hashlib.sha256()
        n_bytes_left = description.nbytes
        try:
            chunk_length = self._read_chunk_length(description)
            chunk_bytes = chunk_length * description.itemsize
            for number in range(math.ceil(description.size / chunk_length)):
                with self._container.open(f"{path}/c/{number}") as file:
                    for piece in _read_exactly(file, chunk_bytes, path):
                        # The last chunk ends in padding.
                        unpadded = piece[:n_bytes_left]
                        n_bytes_left -= len(unpadded)
                        checksum.update(unpadded)
                        yield unpadded
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise ValueError(f"a file of {path} is gone") from None
        if checksum.hexdigest() != description.sha256:
            raise ValueError(f"{path} does not match its checksum")

    def _read_chunk_length(self, description: ArrayDescription) -> int:
        """Return the entries per chunk, after checking the array's Zarr metadata."""
        with self._container.open(f"{description.path}/{ZARR_METADATA}") as file:
            metadata = json.loads(file.read(_MAX_ARRAY_METADATA_BYTES))
        [chunk_length] = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        is_as_described = (
            metadata["shape"] == [description.size]
            and metadata["data_type"] == np.dtype(description.dtype).name
            and [codec["name"] for codec in metadata["codecs"]] == ["bytes"]
            and 1 <= chunk_length <= max(description.size, 1)
        )
        if not is_as_described:
            raise ValueError(f"{description.path} is not stored as it is described")
        return chunk_length


def _read_exactly(file: IO[bytes], n_bytes: int, array_path: str) -> Iterator[bytes]:
    """Yield a chunk's file a piece at a time, and raise unless it has exactly `n_bytes`."""
    n_bytes_left = n_bytes
    while n_bytes_left:
        piece = file.read(min(n_bytes_left, _READ_BYTES))
        if not piece:
            raise ValueError(f"a chunk of {array_path} is too short")
        n_bytes_left -= len(piece)
        yield piece
    if file.read(1):
        raise ValueError(f"a chunk of {array_path} is too long")


def _read_header(location: Location, container: "_Container") -> dict[str, Any]:
    """Return the header, if it is complete, of a known version, and matches its checksum."""
    try:
        metadata = json.loads(container.read_group_metadata())
    except (FileNotFoundError, NotADirectoryError):
        if not container.exists():
            raise FileNotFoundError(f"There is no saved model or summary at {location}.") from None
        metadata = {}
    except json.JSONDecodeError:
        raise ValueError("its metadata is not valid JSON") from None

    header = metadata.get("attributes", {}).get(HEADER_KEY, {})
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
    if json_checksum(header.get("content")) != header.get("sha256"):
        raise ValueError("its description does not match its checksum")
    return header


class _Container(Protocol):
    """The folder or the zip file that holds the files of an archive."""

    @property
    def max_trusted_bytes(self) -> float:
        """The size up to which an array may be read into memory before it has been verified."""

    def exists(self) -> bool:
        """Whether there is anything at the archive's path."""

    def open(self, name: str) -> IO[bytes]:
        """Open a file by its name relative to the archive, or raise FileNotFoundError."""

    def read_group_metadata(self) -> bytes:
        """Return the archive's own zarr.json, which holds the header."""


@contextmanager
def _open_container(location: Location) -> Iterator[_Container]:
    zip_location = location.zip_file()
    if zip_location is None:
        filesystem, path = location.to_fsspec()
        yield _FolderContainer(filesystem, path)
        return
    filesystem, path = zip_location.to_fsspec()
    with filesystem.open(path) as file, zipfile.ZipFile(file) as zip_file:
        root = path_in_zip(zip_file, location.relative_to(zip_location))
        yield _ZipContainer(zip_file, root)


@dataclass(frozen=True)
class _FolderContainer:
    """An archive as a folder. Nothing is compressed, so no array is larger than its files."""

    filesystem: fsspec.AbstractFileSystem
    root: str
    max_trusted_bytes = math.inf

    def exists(self) -> bool:
        return self.filesystem.exists(self.root)

    def open(self, name: str) -> IO[bytes]:
        return self.filesystem.open(posixpath.join(self.root, name))

    def read_group_metadata(self) -> bytes:
        return self.filesystem.cat_file(posixpath.join(self.root, ZARR_METADATA))


@dataclass(frozen=True)
class _ZipContainer:
    """An archive in a zip file, whose members may unpack to far more than the file's size."""

    zip_file: zipfile.ZipFile
    # The archive's path among the members, which may be empty.
    root: str

    @property
    def _total_compressed_bytes(self) -> int:
        """The real size of all the members, whatever they declare: the directory follows them."""
        return self.zip_file.start_dir

    @property
    def max_trusted_bytes(self) -> float:
        return _MAX_TRUSTED_COMPRESSION_RATIO * self._total_compressed_bytes

    def exists(self) -> bool:
        return not self.root or any(name.startswith(self.root) for name in self.zip_file.namelist())

    def open(self, name: str) -> IO[bytes]:
        return self.zip_file.open(self._find_member(name))

    def read_group_metadata(self) -> bytes:
        member = self._find_member(ZARR_METADATA)
        compressed_bytes = min(member.compress_size, self._total_compressed_bytes)
        if member.file_size > _MAX_HEADER_COMPRESSION_RATIO * compressed_bytes:
            raise ValueError(f"its description would unpack to {member.file_size:,} bytes")
        with self.zip_file.open(member) as file:
            return file.read(member.file_size)

    def _find_member(self, name: str) -> zipfile.ZipInfo:
        """Return the entry of a file in the zip directory, if it is safe to unpack."""
        try:
            member = self.zip_file.getinfo(posixpath.join(self.root, name))
        except KeyError:
            raise FileNotFoundError(name) from None
        # For the other methods, Python puts no bound on what one read unpacks.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by a method other than deflate")
        return member
