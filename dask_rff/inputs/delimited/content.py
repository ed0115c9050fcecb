"""The bytes of a text file in UTF-8, any range of which a worker can read.

A plain file is read where it is. One that is compressed, in another encoding, transposed or on the
web can only be read from its start, so each process unpacks it once, into a temporary file.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, islice
from pathlib import PurePosixPath
from typing import IO, Any

import dask
import pyarrow as pa

from dask_rff.storage.files import Snapshot

_CELLS_AT_ONCE = 1_000_000


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not n.startswith("__MACOSX") and n[-1] != "/"]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {names[:10]}, where one file is expected")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": partial(pa.CompressedInputStream, compression="lz4"),
}


@dataclass(frozen=True)
class Content:
    """A file's text. `encoding` is None if the file is in UTF-8 already."""

    file: Snapshot
    encoding: str | None = None

    def read(self, start: int, size: int) -> bytes:
        """Return this many bytes, or fewer at the end of the text."""
        if self._decompressor or self.encoding or self.file.location.is_on_web:
            return _copy_of(self).read(start, size)
        with self.file.open() as file:
            file.seek(start)
            return file.read(size)

    def unpack(self, target: IO[bytes]) -> None:
        with self.file.open(streaming=self._decompressor is not _only_member) as file:
            try:
                source = self._decompressor(file) if self._decompressor else file
                chunks: Iterator[bytes] = iter(partial(source.read, 2**20), b"")
                if self.encoding:
                    chunks = map(str.encode, codecs.iterdecode(chunks, self.encoding))
                target.writelines(chunks)
                return
            except UnicodeError as error:
                problem = f"is not in encoding={self.encoding!r} ({error})"
            except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
                problem = f"cannot be unpacked: {error}"
        raise ValueError(f"{self.file} {problem}.")

    @property
    def _decompressor(self) -> Callable[[Any], Any] | None:
        return DECOMPRESSORS.get(PurePosixPath(self.file.location.file_name.lower()).suffix)


@dataclass(frozen=True)
class Transposed:
    """The text of a table turned on its side, with commas between fields."""

    # Yields the records of the table as it is stored, which are all equally long.
    records: Callable[[], Iterator[list[str]]]

    def read(self, start: int, size: int) -> bytes:
        return _copy_of(self).read(start, size)

    def unpack(self, target: IO[bytes]) -> None:
        """Turn a band of records at a time, and then join the pieces of each new line."""
        records, bands = self.records(), []
        with _temporary_file() as pieces:
            for first in records:
                band = [first, *islice(records, _CELLS_AT_ONCE // len(first))]
                lines = list(map(_line, zip(*band, strict=True)))
                bands.append(
                    pa.array(accumulate(map(len, lines), initial=pieces.tell())).to_numpy()
                )
                pieces.writelines(lines)
            for line in range(len(bands[0]) - 1):
                for number, starts in enumerate(bands):
                    pieces.seek(starts[line])
                    target.write(b"," * bool(number) + pieces.read(starts[line + 1] - starts[line]))
                target.write(b"\n")


def _line(cells: tuple[str, ...]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode()


def _temporary_file() -> IO[bytes]:
    """Return a file without a name, which goes with its process even if that is killed."""
    return tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None))


class _Copy:
    """A text that is unpacked when it is first read."""

    def __init__(self, text: Content | Transposed) -> None:
        self._text, self._lock = text, threading.Lock()
        self._file: IO[bytes] | None = None

    def read(self, start: int, size: int) -> bytes:
        with self._unpacked() as file:
            file.seek(start)
            return file.read(size)

    @contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        with self._lock:
            if self._file is None:
                with ExitStack() as on_error:
                    self._text.unpack(file := on_error.enter_context(_temporary_file()))
                    on_error.pop_all()
                self._file = file
                weakref.finalize(self, file.close)
            yield self._file


_recent_copies, _copies_lock = lru_cache(maxsize=8)(_Copy), threading.Lock()


def _copy_of(text: Content | Transposed) -> _Copy:
    with _copies_lock:
        return _recent_copies(text)
