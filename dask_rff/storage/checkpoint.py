"""A folder of finished parts of a reduction, each the arrays for a run of spans."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from dask_rff.arrays import Array
from dask_rff.storage.location import Location
from dask_rff.warning import warn

FORMAT_VERSION = 1

_DESCRIPTION = "checkpoint.json"
_PART = re.compile(r"(float\d\d|int8)-(\d+)-(\d+)\.npz")


@dataclass(frozen=True)
class PartFolder:
    """The parts for one precision. A part is written whole or not at all, and has a CRC."""

    location: Location
    precision: str

    def claim(self, job: dict[str, Any]) -> None:
        """Start a checkpoint of this job, or make sure that the one here is of the same job."""
        files, path = self.location.files()
        description = json.loads(json.dumps({"format": FORMAT_VERSION, "job": job}))
        if files.exists(path):
            for entry in files.ls(path, detail=False):
                if re.search(r"\.[0-9a-f]{32}\.unfinished$", entry):
                    files.rm_file(entry)
        if self.location.is_vacant():
            self._put(_DESCRIPTION, json.dumps(description, indent=1).encode())
            return
        try:
            found = json.loads(files.cat_file(f"{path}/{_DESCRIPTION}"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise ValueError(
                f"{self.location} exists, but is not a checkpoint. Choose a new path."
            ) from None
        if found["format"] > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint {self.location} is from a newer release. Upgrade dask-rff."
            )
        if changed := [
            key for key, value in description["job"].items() if found["job"].get(key) != value
        ]:
            raise ValueError(
                f"The checkpoint {self.location} is from another job, which differs in its "
                f"{' and '.join(changed)}. Repeat the original call, or delete the checkpoint."
            )

    def finished(self) -> set[tuple[int, int]]:
        """The runs whose parts are sound."""
        sound = set()
        for run in self._runs():
            try:
                self.read(*run)
                sound.add(run)
            except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
                message = (
                    f"{self._name(*run)} in {self.location} is damaged, and is computed again."
                )
                warn(message)
        return sound

    def read(self, start: int, stop: int) -> dict[str, Array]:
        files, path = self.location.files()
        with np.load(io.BytesIO(files.cat_file(f"{path}/{self._name(start, stop)}"))) as arrays:
            return dict(arrays)

    def write(self, start: int, stop: int, arrays: Mapping[str, Any]) -> None:
        """Store a part, and only then remove those that it includes."""
        files, path = self.location.files()
        if not files.exists(f"{path}/{_DESCRIPTION}"):
            raise FileNotFoundError(f"This worker cannot reach the checkpoint {self.location}.")
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self._put(self._name(start, stop), buffer.getvalue())
        for run in self._runs() - {(start, stop)}:
            if start <= run[0] and run[1] <= stop:
                files.rm_file(f"{path}/{self._name(*run)}")

    def _runs(self) -> set[tuple[int, int]]:
        files, path = self.location.files()
        matches = (
            _PART.fullmatch(entry.rpartition("/")[2]) for entry in files.ls(path, detail=False)
        )
        return {(int(m[2]), int(m[3])) for m in matches if m and m[1] == self.precision}

    def _name(self, start: int, stop: int) -> str:
        return f"{self.precision}-{start}-{stop}.npz"

    def _put(self, name: str, content: bytes) -> None:
        files, path = self.location.files()
        # An object store never shows half an object, but a disk does.
        first = f"{path}/{name}" + (f".{uuid4().hex}.unfinished" if self.location.is_local else "")
        files.pipe_file(first, content)
        if self.location.is_local:
            files.mv(first, f"{path}/{name}")
