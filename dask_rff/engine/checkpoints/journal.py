"""The checkpoint of a fit by passes: the result of every finished pass.

A resumed fit descends again from the start, and takes each result from here in place of a pass.
So no state of the optimiser is stored, and the coefficients come out to the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dask_rff.engine.checkpoints.folder import PartFolder, UnusablePart
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn


@dataclass(eq=False)
class Journal:
    """Without a folder, it records nothing."""

    folder: PartFolder | None = None
    n_finished: int = 0
    n_taken: int = 0

    @classmethod
    def open(cls, path: Any, job: dict[str, Any]) -> Self:
        folder = PartFolder.claim(Location.of(path), "float64", {"method": "passes", **job})
        runs = folder.runs()
        n_finished = next(n for n in range(len(runs) + 1) if (n, n + 1) not in runs)
        if n_finished:
            warn(f"Resuming from the checkpoint {folder.location}, after {n_finished:,} passes.")
        return cls(folder, n_finished)

    def recorded(self, run: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Return the result of the next pass: as it was stored, or else from `run`."""
        if self.folder is None:
            return run()
        part, self.n_taken = (self.n_taken, self.n_taken + 1), self.n_taken + 1
        if self.n_taken <= self.n_finished:
            try:
                return self.folder.read(*part)
            except UnusablePart as error:
                warn(f"{error}, so the passes from there on are run again.")
                self.n_finished = 0
        self.folder.write(*part, result := run())
        return result
