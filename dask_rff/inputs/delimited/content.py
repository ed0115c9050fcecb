"""The bytes of a text file in UTF-8, any range of which a worker can read.

A plain file is read where it is. One that is compressed, in another encoding, transposed or on the
web can only be read from its start, so each process unpacks it once, into a temporary file.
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
from typing import IO, Any, Self

import pyarrow as pa

from dask_rff.storage.files import Snapshot
from dask_rff.storage.scratch import reporting_full_disk, scratch_file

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


class Unpacked(ABC):
    """A text that is made from a file once in each process. Subclasses are frozen dataclasses."""

    file: Snapshot

    def __str__(self) -> str:
        return str(self.file)

    def read(self, start: int, size: int) -> bytes:
        """Return this many bytes, or fewer at the end of the text."""
        return _copy_of(self, os.getpid()).read(start, size)

    @abstractmethod
    def unpack(self, target: IO[bytes]) -> None:
        """Write the whole text in UTF-8."""


@dataclass(frozen=True)
class Content(Unpacked):
    """A file's text. Without an `encoding` it is UTF-8, or what its byte-order mark says."""

    file: Snapshot
    encoding: str | None = None
    # Whether the bytes of the file are those of the text.
    is_plain: bool = False

    @classmethod
    def of(cls, file: Snapshot, encoding: str | None) -> Self:
        if (packed := cls(file, encoding))._decompressor or file.location.is_on_web:
            return packed
        plain = cls(file, is_plain=True)
        found = codecs.lookup(encoding or json.detect_encoding(plain.read(0, 4)))
        return plain if found.name in ("utf-8", "utf-8-sig") else packed

    def read(self, start: int, size: int) -> bytes:
        if not self.is_plain:
            return super().read(start, size)
        with self.file.open() as file:
            file.seek(start)
            return file.read(size)

    def unpack(self, target: IO[bytes]) -> None:
        target.writelines(self._utf8_chunks())

    def _utf8_chunks(self) -> Iterator[bytes]:
        with self.file.open(streaming=self._decompressor is not _only_member) as file:
            try:
                source = self._decompressor(file) if self._decompressor else file
                head = source.read(2**12)
                chunks = chain([head], iter(partial(source.read, 2**20), b""))
                encoding = self.encoding or json.detect_encoding(head)
                yield from map(str.encode, codecs.iterdecode(chunks, encoding))
            except UnicodeDecodeError as error:
                raise _undecodable(self.file, error) from None
            except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{self.file} cannot be unpacked: {error}.") from None

    @property
    def _decompressor(self) -> Callable[[Any], Any] | None:
        return DECOMPRESSORS.get(PurePosixPath(self.file.location.file_name.lower()).suffix)


def require_utf8(text: Unpacked, data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        raise _undecodable(text.file, error) from None


def _undecodable(file: Snapshot, error: UnicodeDecodeError) -> ValueError:
    near = error.object[max(0, error.start - 20) : error.end + 20]
    return ValueError(
        f"{file} is not {error.encoding.upper()} text, near {near!r}. Name its encoding, as with "
        "encoding='cp1252'."
    )


@dataclass(frozen=True)
class Transposed(Unpacked):
    """The text of a table turned on its side, with commas between fields."""

    file: Snapshot
    # Yields the records of the table as it is stored, which are all equally long.
    records: Callable[[], Iterator[Sequence[str | None]]]

    def unpack(self, target: IO[bytes]) -> None:
        """Turn a band of records at a time, and then join the pieces of each new line."""
        records, bands = self.records(), []
        with scratch_file() as pieces:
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


def _line(cells: tuple[str | None, ...]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode()


class _Copy:
    """A text that is unpacked when it is first read."""

    def __init__(self, text: Unpacked) -> None:
        self._text, self._lock = text, threading.Lock()
        self._file: IO[bytes] | None = None

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            if self._file is None:
                with reporting_full_disk(), ExitStack() as on_error:
                    file = on_error.enter_context(scratch_file())
                    self._text.unpack(file)
                    file.flush()
                    on_error.pop_all()
                # A buffer would move the position when it is closed, even in a forked child.
                self._file = io.FileIO(file.fileno(), closefd=False)
                weakref.finalize(self, file.close)
            self._file.seek(start)
            return self._file.read(size)


@lru_cache(maxsize=8)
def _copy_of(text: Unpacked, process: int) -> _Copy:
    """A forked process needs its own copy, as it shares its parent's position in an open file."""
    return _Copy(text)
