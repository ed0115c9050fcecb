"""The checkpoint of an iterative fit: the result of every finished pass.

A resumed fit descends again from the start, and takes each result from here in place of a pass.
So no state of the optimiser is stored, and the coefficients come out to the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dask_rff.models.iterative.passes import Sums
from dask_rff.storage.checkpoint import PartFolder, UnusablePart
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

    def recorded(self, point: Array, run: Callable[[Array], Sums]) -> tuple[Array, Sums]:
        """Return the next pass's point and sums.

        A stored point is returned in place of the given one, from which it differs in its last
        bits if another machine wrote it.
        """
        if self.folder is None:
            return point, run(point)
        part, self.n_taken = (self.n_taken, self.n_taken + 1), self.n_taken + 1
        if self.n_taken <= self.n_finished:
            try:
                arrays = self.folder.read(*part)
                return arrays["point"], Sums.from_arrays(arrays)
            except UnusablePart as error:
                warn(f"{error}, so the passes from there on are run again.")
                self.n_finished = 0
        sums = run(point)
        self.folder.write(*part, {"point": point, **sums.to_arrays()})
        return point, sums
