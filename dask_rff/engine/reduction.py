"""The `Reduction` over rows in Dask: a task for each span, and a tree of merges.

A *span* is the consecutive rows that one task processes. Every model family makes its passes over
the rows through this, except for the pass that sums a `Gram`. `numerics/reduction.py` has the
interface.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask_rff.engine.cache import Cache
from dask_rff.engine.checkpoints.journal import Journal
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.numerics.reduction import Block, NamedArrays, Reduction, Result


@dataclass(eq=False)
class DaskReduction(Reduction[Block]):
    """Passes over a `Dataset`, whose blocks are `Rows`, or over a `Cache` of an earlier pass."""

    rows: Dataset | Cache
    task_size: TaskSize
    runner: Runner = field(default_factory=Runner)
    # Runs in each task, and turns its span into the block that `summarise` takes.
    to_block: Callable[[Any], Block] | None = None
    # Called on the driver before each pass, with its name and its number from 1.
    on_pass: Callable[[str, int], None] | None = None
    # The passes that have really run. Those that a checkpoint supplied do not count.
    n_passes: int = field(default=0, init=False)
    _journal: Journal = field(default_factory=Journal, init=False)

    def open_checkpoint(self, path: Any, description: dict[str, Any]) -> None:
        """Store each later result of `reduce_to_arrays` in a folder, or resume from that folder.

        `description` holds all that decides those results. A folder with another is refused.
        """
        self._journal = Journal.open(path, description)

    def reduce(
        self,
        name: str,
        summarise: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result],
    ) -> Result:
        self.n_passes += 1
        if self.on_pass is not None:
            self.on_pass(name, self.n_passes)
        task = summarise if self.to_block is None else partial(_compose, summarise, self.to_block)
        return run_pass(Pass(name, self.rows, task, merge, self.task_size, self.runner))

    def reduce_to_arrays(
        self,
        name: str,
        summarise: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result],
        to_arrays: Callable[[Result], NamedArrays],
    ) -> NamedArrays:
        return self._journal.replay_or_run(lambda: to_arrays(self.reduce(name, summarise, merge)))


def _compose(
    summarise: Callable[[Block], Result], to_block: Callable[[Any], Block], span: Any
) -> Result:
    return summarise(to_block(span))
