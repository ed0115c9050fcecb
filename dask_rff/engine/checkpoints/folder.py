"""A folder of finished parts of a reduction, each the arrays for a run of spans."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_rff.storage import files
from dask_rff.storage.location import WORK_PREFIX, Location
from dask_rff.storage.locking import locked
from dask_rff.utils.arrays import Array

_FORMAT_VERSION = 2

_DESCRIPTION = "checkpoint.json"
_PART = re.compile(r"(float\d\d|int8|int16)-(\d+)-(\d+)\.npz")
_UNFINISHED = re.compile(r".*[0-9a-f]{32}\.unfinished")


class UnusablePart(ValueError):
    """A part that is gone, damaged or left by another job."""


def check_place(path: Any) -> None:
    """Raise now, before any row is read, if a checkpoint could not be started at this path."""
    if path is not None and _is_vacant(location := Location.of(path)):
        location.check_access()


@dataclass(frozen=True)
class PartFolder:
    """The parts for one precision. A part is written whole or not at all, and has a CRC."""

    location: Location
    precision: str
    # A digest of the description. Each part holds it, since the folder may pass to another job.
    job: str

    @classmethod
    def claim(cls, location: Location, precision: str, job: dict[str, Any]) -> Self:
        """Start a checkpoint of this job, or make sure that the one here is of the same job."""
        text = json.dumps({"format": _FORMAT_VERSION, "job": job}, indent=1)
        if _is_vacant(location):
            with locked(location / f"{WORK_PREFIX}lock"):
                if _is_vacant(location):
                    files.put(location / _DESCRIPTION, text.encode())
        found = _described_job(location)
        if changed := [k for k, value in json.loads(text)["job"].items() if found.get(k) != value]:
            raise ValueError(
                f"The checkpoint {location} is from another job, which differs in its "
                f"{' and '.join(changed)}. Repeat the original call, or delete the checkpoint."
            )
        files.remove(location, list(filter(_UNFINISHED.fullmatch, files.children(location))))
        return cls(location, precision, hashlib.sha256(json.dumps(found).encode()).hexdigest())

    def runs(self) -> set[tuple[int, int]]:
        """The runs of spans that have a part, be it sound or not."""
        matches = map(_PART.fullmatch, files.children(self.location))
        return {(int(m[2]), int(m[3])) for m in matches if m and m[1] == self.precision}

    def read(self, start: int, stop: int) -> dict[str, Array]:
        try:
            content = files.get(self.location / self._name(start, stop))
        except FileNotFoundError:
            raise self.unusable(start, stop, "is gone") from None
        try:
            arrays = _unpacked(content)
        except MemoryError:
            raise
        except Exception:
            # The bytes are in memory, so whichever parser fails, the fault is in them.
            raise self.unusable(start, stop, "is damaged") from None
        if arrays.pop("job", None) != self.job:
            raise self.unusable(start, stop, "is from another job")
        return arrays

    def write(self, start: int, stop: int, arrays: Mapping[str, Any]) -> None:
        """Store a part, and only then remove those that it includes."""
        if _DESCRIPTION not in files.children(self.location):
            raise FileNotFoundError(f"This worker cannot reach the checkpoint {self.location}.")
        buffer, arrays = io.BytesIO(), {"job": self.job, **arrays}
        np.savez(buffer, allow_pickle=False, members=len(arrays), **arrays)
        # A second run of the job removes unfinished files as it starts, which costs only this part.
        with suppress(FileNotFoundError):
            files.put(self.location / self._name(start, stop), buffer.getvalue())
            inner = {run for run in self.runs() if start <= run[0] and run[1] <= stop}
            files.remove(self.location, [self._name(*run) for run in inner - {(start, stop)}])

    def unusable(self, start: int, stop: int, problem: str) -> UnusablePart:
        return UnusablePart(f"{self._name(start, stop)} in {self.location} {problem}")

    def _name(self, start: int, stop: int) -> str:
        return f"{self.precision}-{start}-{stop}.npz"


def _is_vacant(location: Location) -> bool:
    return all(map(_UNFINISHED.fullmatch, files.contents(location)))


def _described_job(location: Location) -> dict[str, Any]:
    try:
        found = json.loads(files.get(location / _DESCRIPTION))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(
            f"{location} exists, but is not a checkpoint. Choose a new path."
        ) from None
    except ValueError:
        found = None
    match found:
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
        f"The checkpoint {location} is damaged: {_DESCRIPTION} cannot be read. Delete the "
        "checkpoint to start again."
    )


def _unpacked(content: bytes) -> dict[str, Array]:
    with np.load(io.BytesIO(content)) as stored:
        # NumPy stops where a member's header tells it to, which may be short of the CRC.
        if stored.zip.testzip():
            raise zipfile.BadZipFile
        arrays = dict(stored)
    # No CRC covers the archive's list of members, so the first member counts the others.
    if (members := arrays.pop("members", None)) != len(arrays):
        raise zipfile.BadZipFile(f"{members} members were written")
    return arrays
