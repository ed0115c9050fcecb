"""Temporary files for data that does not fit in memory, such as the rows that a fit caches.

The engine's cache and the reader of delimited text use them. The files have no name, so the
operating system frees them even if the process is killed.
"""

import errno
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np

from dask_rff.utils.arrays import Array, Shape

# A full disk, an exhausted quota, and a limit on the size of a file.
_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The size of a cache line. The compiled loops and BLAS prefer arrays that start on one.
_ALIGNMENT_BYTES = 64
_REMEDY = (
    "Choose another folder with dask.config.set({'temporary-directory': folder}), or with the "
    "environment variable DASK_TEMPORARY_DIRECTORY."
)


class ScratchError(OSError):
    """The temporary folder is full, or cannot be written."""


def scratch_file() -> IO[bytes]:
    """Return an empty file in Dask's temporary folder. Write it inside `reporting_full_disk`."""
    folder = _temporary_folder()
    try:
        return tempfile.TemporaryFile(dir=folder, prefix="dask-rff-")
    except OSError as error:
        message = f"No temporary file can be made in {folder}: {error.strerror}. {_REMEDY}"
        raise ScratchError(error.errno, message) from None


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Add the temporary folder, and how to choose another, to the error of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE_ERRNOS or isinstance(error, ScratchError):
            raise
        folder = _temporary_folder()
        message = f"The temporary folder {folder} has no room: {error.strerror}. {_REMEDY}"
        raise ScratchError(error.errno, message) from None


def _temporary_folder() -> str:
    import dask

    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


class SpillFile:
    """Holds arrays one after another in a scratch file. Threads of one process may share it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # All threads share the position in the file.
        self._lock = threading.Lock()

    def write(self, array: Array) -> "SpilledArray":
        """Append a non-empty numeric array, and return the handle by which to read it back."""
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        with self._lock, reporting_full_disk():
            end = self._file.seek(0, os.SEEK_END)
            n_padding_bytes = -end % _ALIGNMENT_BYTES
            self._file.write(bytes(n_padding_bytes))
            self._file.write(array.ravel(order).data)
            self._file.flush()
        return SpilledArray(self, end + n_padding_bytes, array.shape, array.dtype, order)

    def read(self, spilled: "SpilledArray") -> Array:
        """Return a read-only memory map of the array, which lasts as long as it is referenced."""
        with self._lock:
            return np.memmap(
                self._file,
                dtype=spilled.dtype,
                mode="r",
                offset=spilled.offset,
                shape=spilled.shape,
                order=spilled.order,
            )


@dataclass(frozen=True, eq=False)
class SpilledArray:
    """The position and the layout of one array in a `SpillFile`."""

    file: SpillFile
    # In bytes from the start of the file.
    offset: int
    shape: Shape
    dtype: np.dtype[np.generic]
    order: Literal["C", "F"]

    def read(self) -> Array:
        return self.file.read(self)
