"""The passes of a self-tuned model over the rows that its sample left out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import add
from typing import Any

import numpy as np

from dask_rff.engine.cache import cached
from dask_rff.engine.checkpoints.journal import Journal
from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.memory import Budget, MemoryNeeds, budget
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, counter
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.job import Job
from dask_rff.fit.many_passes import piece_of
from dask_rff.fit.tuning.recipe import Tuned
from dask_rff.solvers.grids.cells import MOST_CELLS, Cells
from dask_rff.solvers.grids.update import Binned, Update, with_new_cells
from dask_rff.solvers.losses import Loss
from dask_rff.solvers.pieces import Responses
from dask_rff.utils.arrays import Array

# A span returns four bytes for each cell, which so many rows outweigh.
TASK_SIZE = TaskSize(block_size=4096, shortest=2**17, longest=2**18, most_bytes=2**27)


def memory_of(job: Job, sample_bytes: float = 0) -> Budget:
    """Return the budget of the passes, and of the driver as it tunes and as it descends."""
    cells = 4 * MOST_CELLS * 2
    driver = max(sample_bytes, 12 * cells)
    needs = MemoryNeeds(cells, 2 * cells, driver, per_row=16 * job.encoder.width, shared=3 * cells)
    return budget(job.dataset, TASK_SIZE, needs)


@dataclass(frozen=True, eq=False)
class Binner:
    """Takes a span's encoded rows to the `Binned` of those that are not in the sample."""

    to_piece: Callable[[Rows], Any]
    responses: Responses
    sampled: Array
    # The mean weight in the sample.
    unit: float
    trees: Cells
    smooth: Callable[[Array], Array]

    def __call__(self, rows: Rows) -> Binned:
        start, weights = rows.start or 0, rows.weights_or_ones() / self.unit
        own = self.sampled[slice(*np.searchsorted(self.sampled, [start, start + len(weights)]))]
        weights[own - start] = 0
        piece = self.to_piece(replace(rows, weights=weights))
        Y, weights = self.responses.whole(piece)
        axes = self.trees.axes
        binned, scores = axes(piece.X), self.smooth(piece.X[:, : axes.n_plain])
        return Binned(binned, scores + self.trees.of_bins(binned), Y, weights)


def updated(
    job: Job, tuned: Tuned, loss: Loss, responses: Responses, sampled: Array, unit: float
) -> tuple[Cells, int]:
    """Return the cells as all rows give them, and the number of passes. X is read once."""
    table, feature_map = tuned.replay.table, tuned.kernel.feature_map
    smooth = partial(
        _smooth_scores,
        feature_map.raw,
        feature_map.raw_coefficients(tuned.coef[:, :-1]),
        tuned.coef[:, -1],
    )
    trees = replace(tuned.replay, grids={}).frozen()
    binner = Binner(partial(piece_of, job.targets, loss), responses, sampled, unit, trees, smooth)
    runner, passes = Runner(job.options.progress, memory_of(job)).quieter(), count(1)
    row_bytes = 4 * len(table.axes.axes) + 16 * table.Y.shape[1] + 8
    with (
        cached(job.dataset, binner, row_bytes, TASK_SIZE, runner, "bin") as cache,
        counter(job.options.progress, "Passes") as report,
    ):

        def run(name: str, function: Callable[[Any], Any], merge: Any) -> Any:
            report(f"{name}, pass {next(passes)}")
            return run_pass(Pass(name, cache, function, merge, TASK_SIZE, runner))

        cells, firmness = with_new_cells(tuned.replay, job.dataset.X.shape[0] / len(sampled), run)
        journal = Journal()
        if job.checkpoint is not None:
            description = {
                "data": run("digest", _digest, add),
                "model": digest(cells.values, firmness),
            }
            journal = Journal.open(job.checkpoint, description)
        update = Update(
            cells, firmness, table.loss, lambda *own: journal.recorded(partial(run, *own))
        )
        values = np.vstack([update.solved().values, trees.values[1:]])
        return replace(cells, forests=trees.forests, values=values), next(passes) - 1


def _smooth_scores(raw: Any, coef: Array, intercept: Array, X: Array) -> Array:
    return raw.project(X, coef, "float64", TASK_SIZE.block_size) + intercept


def _digest(piece: Any) -> int:
    return int(digest(*piece)[:32], 16)
