"""The checkpoint of an iterative fit: a log of the result of every finished pass over the rows.

`DaskReduction` keeps one. A resumed fit runs its optimiser again from the start, and replays each
result from the log instead of reading the rows. So no state of the optimiser needs to be stored,
and the coefficients come out bit-for-bit the same.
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
    """The results of passes 0, 1, 2 and so on. Pass i is stored as the part `(i, i + 1)`."""

    # None for a fit without a checkpoint, whose journal records nothing.
    folder: PartFolder | None = None
    # The number of passes, counted from the first, that can be replayed.
    n_finished: int = 0
    # The index of the pass that will be asked for next.
    next_pass: int = 0

    @classmethod
    def open(cls, path: Any, job: dict[str, Any]) -> Self:
        """Start a journal at `path`, or resume the one there with a warning.

        `job` is a JSON description of everything that decides the results. A journal of another job
        is refused.
        """
        folder = PartFolder.claim(Location.of(path), "float64", {"method": "passes", **job})
        stored_parts = folder.part_ranges()
        n_finished = 0
        while (n_finished, n_finished + 1) in stored_parts:
            n_finished += 1
        if n_finished:
            warn(f"Resuming from the checkpoint {folder.location}, after {n_finished:,} passes.")
        return cls(folder, n_finished)

    def replay_or_run(self, run: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Return the stored result of the next pass, or else call `run` and store its result."""
        if self.folder is None:
            return run()

        index = self.next_pass
        self.next_pass += 1
        if index < self.n_finished:
            try:
                return self.folder.read(index, index + 1)
            except UnusablePart as error:
                warn(f"{error}, so the passes from there on are run again.")
                self.n_finished = 0

        result = run()
        self.folder.write(index, index + 1, result)
        return result
