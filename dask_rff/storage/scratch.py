"""Temporary files for rows that do not fit in memory.

The files have no name, so the operating system frees them even if the process is killed.
"""

import errno
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Literal

import dask
import numpy as np

from dask_rff.utils.arrays import Array, Shape

# A full disk, an exhausted quota, and a limit on the size of a file.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Arrays start on a cache line, as the compiled loops and BLAS prefer.
_ALIGNMENT = 64
_REMEDY = (
    "Choose another folder with dask.config.set({'temporary-directory': folder}), or with the "
    "environment variable DASK_TEMPORARY_DIRECTORY."
)


class ScratchError(OSError):
    """The temporary folder is full, or cannot be written."""


def scratch_file() -> IO[bytes]:
    """Return an empty file in Dask's temporary folder. Write it inside `reporting_full_disk`."""
    try:
        return tempfile.TemporaryFile(dir=_folder(), prefix="dask-rff-")
    except OSError as error:
        message = f"No temporary file can be made in {_folder()}: {error.strerror}. {_REMEDY}"
        raise ScratchError(error.errno, message) from None


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Add the temporary folder, and how to choose another, to the error of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or isinstance(error, ScratchError):
            raise
        message = f"The temporary folder {_folder()} has no room: {error.strerror}. {_REMEDY}"
        raise ScratchError(error.errno, message) from None


def _folder() -> str:
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


class SpillFile:
    """Holds arrays one after another in a scratch file. Threads of one process may share it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # All threads share the position in the file.
        self._lock = threading.Lock()

    def write(self, array: Array) -> "SpilledArray":
        """Append a numeric array that is not empty."""
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        with self._lock, reporting_full_disk():
            end = self._file.seek(0, 2)
            offset = end + self._file.write(bytes(-end % _ALIGNMENT))
            self._file.write(array.ravel(order).data)
            self._file.flush()
        return SpilledArray(self, offset, array.shape, array.dtype, order)

    def read(self, spilled: "SpilledArray") -> Array:
        """Map the array into memory, read-only, for as long as the result is referred to."""
        with self._lock:
            return np.memmap(
                self._file, spilled.dtype, "r", spilled.offset, spilled.shape, spilled.order
            )


@dataclass(frozen=True, eq=False)
class SpilledArray:
    """The place and the layout of one array in a `SpillFile`."""

    file: SpillFile
    offset: int
    shape: Shape
    dtype: np.dtype[np.generic]
    order: Literal["C", "F"]

    def read(self) -> Array:
        return self.file.read(self)
