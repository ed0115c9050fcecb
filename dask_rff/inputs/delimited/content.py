"""Random access to the bytes of a text, in UTF-8. Used by the CSV and JSON Lines readers.

A plain file is read where it is. One that is compressed, in another encoding, transposed or on a
web server can only be read from its start, so each process unpacks it once, into a temporary file.
"""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import threading
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from pathlib import PurePosixPath
from typing import IO, Self

import numpy as np
import pyarrow as pa

from dask_rff.storage.files import Snapshot
from dask_rff.storage.scratch import reporting_full_disk, scratch_file
from dask_rff.utils.arrays import Array

# The number of cells that transposing holds as Python strings at once. A heuristic.
_CELLS_PER_BAND = 1_000_000
# The sizes of the first read of a stream, which shows its encoding, and of later ones. Heuristics.
_FIRST_READ_BYTES = 2**12
_READ_BYTES = 2**20
# The longest byte-order mark, that of UTF-32.
_MAX_BOM_BYTES = 4
# The number of unpacked texts that a process keeps on its disk. A heuristic.
_MAX_UNPACKED_COPIES = 8
# An error quotes this many bytes on each side of one that cannot be decoded.
_CONTEXT_BYTES = 20


def _open_only_member(stream: IO[bytes]) -> IO[bytes]:
    """Open the one file in a zip archive. Folders and macOS's metadata do not count."""
    archive = zipfile.ZipFile(stream)
    names = [
        name
        for name in archive.namelist()
        if not name.startswith("__MACOSX") and not name.endswith("/")
    ]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {names[:10]}, where one file is expected")
    return archive.open(names[0])


# For each suffix, the function that wraps a compressed stream in one of the decompressed bytes.
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], IO[bytes] | io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_only_member,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": partial(pa.CompressedInputStream, compression="lz4"),
}


class TextSource(ABC):
    """A recipe for making a UTF-8 text from a file.

    Subclasses are frozen dataclasses, so that they can be sent to workers, and can be the keys
    under which each process caches its unpacked copies.
    """

    file: Snapshot

    def __str__(self) -> str:
        return str(self.file)

    def read(self, start: int, size: int) -> bytes:
        """Return `size` bytes from the offset `start`, or fewer at the end of the text."""
        return _unpacked_copy(self, os.getpid()).read(start, size)

    @abstractmethod
    def unpack(self, target: IO[bytes]) -> None:
        """Write the whole text in UTF-8."""


@dataclass(frozen=True)
class FileText(TextSource):
    """A file's text. Without an `encoding` it is UTF-8, or what its byte-order mark says."""

    file: Snapshot
    encoding: str | None = None
    # Whether the bytes of the file are those of the text, so that it needs no unpacking.
    is_plain: bool = False

    @classmethod
    def of(cls, file: Snapshot, encoding: str | None) -> Self:
        """Return the text of a file, which is read in place if that is possible."""
        packed = cls(file, encoding)
        if packed._suffix in DECOMPRESSORS or file.location.is_on_web:
            return packed
        plain = cls(file, is_plain=True)
        codec = codecs.lookup(encoding or json.detect_encoding(plain.read(0, _MAX_BOM_BYTES)))
        return plain if codec.name in ("utf-8", "utf-8-sig") else packed

    def read(self, start: int, size: int) -> bytes:
        if not self.is_plain:
            return super().read(start, size)
        with self.file.open() as stream:
            stream.seek(start)
            return stream.read(size)

    def unpack(self, target: IO[bytes]) -> None:
        target.writelines(self._utf8_chunks())

    def _utf8_chunks(self) -> Iterator[bytes]:
        """Yield the text in pieces.

        This is a generator so that a failure to write a piece, such as a full disk, is not caught
        here and reported as a damaged file.
        """
        decompress = DECOMPRESSORS.get(self._suffix)
        # A zip archive has its directory at its end, so it needs a stream that can seek.
        with self.file.open(streaming=self._suffix != ".zip") as stream:
            try:
                source = decompress(stream) if decompress else stream
                first_chunk = source.read(_FIRST_READ_BYTES)
                later_chunks = iter(partial(source.read, _READ_BYTES), b"")
                encoding = self.encoding or json.detect_encoding(first_chunk)
                for text in codecs.iterdecode(chain([first_chunk], later_chunks), encoding):
                    yield text.encode()
            except UnicodeDecodeError as error:
                raise _decoding_error(self.file, error) from None
            except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{self.file} cannot be unpacked: {error}.") from None

    @property
    def _suffix(self) -> str:
        return PurePosixPath(self.file.location.file_name.lower()).suffix


@dataclass(frozen=True)
class TransposedText(TextSource):
    """The transpose of a table, as CSV with commas. It serves `samples_in_columns=True`."""

    file: Snapshot
    # Yields the records of the table as it is stored, which all have the same number of fields.
    records: Callable[[], Iterator[Sequence[str | None]]]

    def unpack(self, target: IO[bytes]) -> None:
        """Transpose in bounded memory.

        Each band of consecutive records is transposed into a temporary file, where it gives one
        piece of every output line. Each line is then joined from its pieces.
        """
        with scratch_file() as pieces:
            band_offsets = self._write_transposed_bands(pieces)
            n_lines = len(band_offsets[0]) - 1
            for line in range(n_lines):
                separator = b""
                for offsets in band_offsets:
                    pieces.seek(offsets[line])
                    target.write(separator + pieces.read(offsets[line + 1] - offsets[line]))
                    separator = b","
                target.write(b"\n")

    def _write_transposed_bands(self, pieces: IO[bytes]) -> list[Array]:
        """Return, for each band, the offsets that bound its piece of each output line."""
        records = self.records()
        band_offsets = []
        for first_record in records:
            band = [first_record, *islice(records, _CELLS_PER_BAND // len(first_record))]
            lines = [_csv_fields(column) for column in zip(*band, strict=True)]
            offsets = accumulate(map(len, lines), initial=pieces.tell())
            band_offsets.append(np.fromiter(offsets, np.int64))
            pieces.writelines(lines)
        return band_offsets


def require_utf8(text: TextSource, data: bytes) -> None:
    """Raise an error that asks for the encoding, unless these bytes of the text are UTF-8."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        raise _decoding_error(text.file, error) from None


def _decoding_error(file: Snapshot, error: UnicodeDecodeError) -> ValueError:
    context = error.object[max(0, error.start - _CONTEXT_BYTES) : error.end + _CONTEXT_BYTES]
    return ValueError(
        f"{file} is not {error.encoding.upper()} text, near {context!r}. Name its encoding, as "
        "with encoding='cp1252'."
    )


def _csv_fields(cells: tuple[str | None, ...]) -> bytes:
    """Return the cells as one CSV record, without a line ending."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n").encode()


class _UnpackedCopy:
    """A temporary file with a text, which is written on the first read. Threads may share it."""

    def __init__(self, text: TextSource) -> None:
        self._text = text
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def read(self, start: int, size: int) -> bytes:
        """Return `size` bytes from the offset `start`, or fewer at the end of the text."""
        with self._lock:
            if self._file is None:
                self._file = self._unpack()
            self._file.seek(start)
            return self._file.read(size)

    def _unpack(self) -> IO[bytes]:
        """Write the temporary file, which lasts as long as this object, and return its reader."""
        with reporting_full_disk(), ExitStack() as close_on_error:
            file = close_on_error.enter_context(scratch_file())
            self._text.unpack(file)
            file.flush()
            close_on_error.pop_all()
        weakref.finalize(self, file.close)
        # A buffered reader would move the shared position when closed, even in a forked child.
        return io.FileIO(file.fileno(), closefd=False)


@lru_cache(maxsize=_MAX_UNPACKED_COPIES)
def _unpacked_copy(text: TextSource, process_id: int) -> _UnpackedCopy:
    """Return this process's copy of a text.

    `process_id` is only part of the cache's key. A forked process needs a copy of its own, since it
    shares its parent's position in an open file.
    """
    return _UnpackedCopy(text)
