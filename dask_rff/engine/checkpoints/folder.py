"""The files of a checkpoint, which `tree.py` and `journal.py` read and write.

A checkpoint is a folder, local or remote, that holds:

- `checkpoint.json`, which describes the job. A call with another description is refused.
- *Parts*, named `<precision>-<start>-<stop>.npz`. Each holds the arrays of one finished result. For
  `tree.py` it is the sum over the spans of rows in `range(start, stop)`, and for `journal.py` it is
  the result of pass number `start`.
"""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from dask_rff.storage import files
from dask_rff.storage.location import WORK_PREFIX, Location
from dask_rff.storage.locking import locked
from dask_rff.utils.arrays import Array

# The `start` and `stop` of a part.
PartRange: TypeAlias = tuple[int, int]

# The version of this layout. A folder with any other version is refused and left as it is.
_FORMAT_VERSION = 2
_DESCRIPTION_FILE = "checkpoint.json"
_PART_FILE = re.compile(r"(?P<precision>float\d\d|int8|int16)-(?P<start>\d+)-(?P<stop>\d+)\.npz")
# The temporary name of a file that is being written, or whose writer was killed.
_UNFINISHED_FILE = re.compile(r".*[0-9a-f]{32}\.unfinished")


class UnusablePart(ValueError):
    """A part that is missing, damaged or left by another job."""


def check_checkpoint_path(path: Any) -> None:
    """Raise now, before any row is read, if a new checkpoint could not be written at this path."""
    if path is None:
        return
    location = Location.of(path)
    if _is_empty(location):
        location.check_access()


@dataclass(frozen=True)
class PartFolder:
    """The parts of one job in one precision. Each is written atomically, and has CRC checksums."""

    location: Location
    # The precision of the sums, such as "float32". A fit may repeat its pass in a finer one.
    precision: str
    # The SHA-256 of the job's description. Every part holds it, since the folder could be deleted
    # and claimed by another job while a task of this one is still writing.
    job_digest: str

    @classmethod
    def claim(cls, location: Location, precision: str, job: dict[str, Any]) -> Self:
        """Start a checkpoint of this job, or check that the existing one is of the same job.

        `job` is a JSON description of everything that decides the results. The error for another
        job lists the keys that differ, so they should be words that a user would recognise.
        """
        description = json.dumps({"format": _FORMAT_VERSION, "job": job}, indent=1)
        if _is_empty(location):
            with locked(location / f"{WORK_PREFIX}lock"):
                # Another process may have claimed the folder while this one waited for the lock.
                if _is_empty(location):
                    files.put(location / _DESCRIPTION_FILE, description.encode())

        stored_job = _read_job_description(location)
        # Both jobs are compared as JSON gives them back, where tuples have become lists.
        current_job = json.loads(description)["job"]
        differences = [key for key, value in current_job.items() if stored_job.get(key) != value]
        if differences:
            raise ValueError(
                f"The checkpoint {location} is from another job, which differs in its "
                f"{' and '.join(differences)}. Repeat the original call, or delete the checkpoint."
            )

        unfinished = [name for name in files.children(location) if _UNFINISHED_FILE.fullmatch(name)]
        files.remove(location, unfinished)
        job_digest = hashlib.sha256(json.dumps(stored_job).encode()).hexdigest()
        return cls(location, precision, job_digest)

    def part_ranges(self) -> set[PartRange]:
        """Return the range of each part in the folder, whether or not the part is intact."""
        ranges = set()
        for name in files.children(self.location):
            match = _PART_FILE.fullmatch(name)
            if match and match["precision"] == self.precision:
                ranges.add((int(match["start"]), int(match["stop"])))
        return ranges

    def read(self, start: int, stop: int) -> dict[str, Array]:
        """Return the arrays of a part, or raise `UnusablePart`."""
        try:
            content = files.get(self.location / self._file_name(start, stop))
        except FileNotFoundError:
            raise self.unusable(start, stop, "is gone") from None
        try:
            arrays = _parse_npz(content)
        except MemoryError:
            raise
        except Exception:
            # The bytes are already in memory, so any other error means that they are corrupt.
            raise self.unusable(start, stop, "is damaged") from None
        if arrays.pop("job", None) != self.job_digest:
            raise self.unusable(start, stop, "is from another job")
        return arrays

    def write(self, start: int, stop: int, arrays: Mapping[str, Array]) -> None:
        """Store a part, and only then remove the smaller parts that lie within its range."""
        if _DESCRIPTION_FILE not in files.children(self.location):
            raise FileNotFoundError(f"This worker cannot reach the checkpoint {self.location}.")

        members: dict[str, Any] = {"job": self.job_digest, **arrays}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, members=len(members), **members)

        # A second run of the same job removes unfinished files as it starts. If it removes this
        # one, the only loss is that this part is not stored.
        with suppress(FileNotFoundError):
            files.put(self.location / self._file_name(start, stop), buffer.getvalue())
            superseded = [
                self._file_name(other_start, other_stop)
                for other_start, other_stop in self.part_ranges() - {(start, stop)}
                if start <= other_start and other_stop <= stop
            ]
            files.remove(self.location, superseded)

    def unusable(self, start: int, stop: int, problem: str) -> UnusablePart:
        """Return the error for a part, where `problem` completes the sentence, as "is damaged"."""
        return UnusablePart(f"{self._file_name(start, stop)} in {self.location} {problem}")

    def _file_name(self, start: int, stop: int) -> str:
        return f"{self.precision}-{start}-{stop}.npz"


def _is_empty(location: Location) -> bool:
    """Whether there is nothing at this location, apart from any unfinished files."""
    return all(map(_UNFINISHED_FILE.fullmatch, files.contents(location)))


def _read_job_description(location: Location) -> dict[str, Any]:
    """Return the job in `checkpoint.json`, or raise if this release cannot resume the folder."""
    try:
        description = json.loads(files.get(location / _DESCRIPTION_FILE))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(
            f"{location} exists, but is not a checkpoint. Choose a new path."
        ) from None
    except ValueError:
        # It is not JSON, which is reported below like any other damage.
        description = None

    match description:
        case {"format": int(version)} if version > _FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint {location} is from a newer release. Upgrade dask-rff."
            )
        case {"format": int(version)} if version < _FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint {location} is from an earlier release, and is left as it is. "
                "Finish its job with that release, or choose a new path."
            )
        case {"format": int(), "job": dict(job)}:
            return job
    raise ValueError(
        f"The checkpoint {location} is damaged: {_DESCRIPTION_FILE} cannot be read. Delete the "
        "checkpoint to start again."
    )


def _parse_npz(content: bytes) -> dict[str, Array]:
    """Return the arrays in the bytes of a part, after verifying that none is corrupt or missing."""
    with np.load(io.BytesIO(content)) as archive:
        # NumPy reads only as far as an array's header says, so it may never reach the CRC check.
        corrupt_member = archive.zip.testzip()
        if corrupt_member:
            raise zipfile.BadZipFile(f"{corrupt_member} fails its CRC check")
        arrays = dict(archive)
    # No CRC covers the archive's directory, so the first member records how many others there are.
    n_written = arrays.pop("members", None)
    if n_written != len(arrays):
        raise zipfile.BadZipFile(f"{n_written} members were written")
    return arrays
