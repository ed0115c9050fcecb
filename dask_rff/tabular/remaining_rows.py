"""The passes that move a self-tuned model's grids: over rows beyond its sample, or new ones."""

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
from dask_rff.fit.losses import Loss
from dask_rff.fit.pieces import Responses
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.glm.method import piece_of
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.cells.predictor import MOST_CELLS, Cells
from dask_rff.tabular.cells.update import MOST_PASSES, Binned, Firmness, Update, with_new_cells
from dask_rff.tabular.clock import Clock
from dask_rff.tabular.examples import Examples
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# A span returns four bytes for each cell, which so many rows outweigh.
TASK_SIZE = TaskSize(block_size=4096, shortest=2**17, longest=2**18, most_bytes=2**27)


@saved_as("tuning_evidence", "loss responses unit weight penalty firmness")
@dataclass(frozen=True, eq=False)
class Evidence:
    """What a model keeps of its rows, by which others are weighed against them."""

    # The loss for the standardised responses.
    loss: Loss
    responses: Responses
    # The mean weight in the sample, and in that unit the weight behind the kernel.
    unit: float
    weight: float
    penalty: float
    firmness: Firmness

    def examples(self, targets: Targets, rows: Rows) -> Examples:
        """Return the rows that have some weight, as the loss takes them."""
        piece = piece_of(replace(targets, classes=self.responses.classes), self.loss, rows)
        Y, weights = self.responses.whole(piece)
        return Examples(piece.X, Y, weights / self.unit, targets.labels)

    def standardised(self, scores: Array) -> Array:
        """Return a predictor's scores as the loss takes them. Two classes have just one."""
        own = self.responses
        return (scores[:, -len(own.mean) :] - own.centre) / own.unit


def memory_of(job: Job, sample_bytes: float = 0) -> Budget:
    """Return the budget of the passes, and of the driver as it tunes and as it descends."""
    cells = 4 * MOST_CELLS * 2
    driver = max(sample_bytes, 12 * cells)
    needs = MemoryNeeds(cells, 2 * cells, driver, per_row=16 * job.encoder.width, shared=3 * cells)
    return budget(job.dataset, TASK_SIZE, needs)


@dataclass(frozen=True, eq=False)
class Binner:
    """Takes a span's encoded rows to the `Binned` of those that were not `sampled`."""

    evidence: Evidence
    sampled: Array
    smooth: Predictor
    trees: Cells
    # The whole model, if it forecasts.
    whole: Predictor | None

    def __call__(self, rows: Rows) -> Binned:
        start, weights = rows.start or 0, rows.weights_or_ones().copy()
        own = self.sampled[slice(*np.searchsorted(self.sampled, [start, start + len(weights)]))]
        weights[own - start] = 0
        new = self.evidence.examples(self.smooth.targets, replace(rows, weights=weights))
        X, ahead = (new.X, 0.0) if self.whole is None else self.whole.taken_back(new.X)
        binned = self.trees.axes(X)
        scores = self.smooth.scores(X[:, : self.trees.axes.n_plain]) + ahead
        scores[:, -self.trees.n_outputs :] += self.trees.of_bins(binned)
        return Binned(binned, self.evidence.standardised(scores), new.Y, new.weights)


def updated(
    job: Job, predictor: Predictor, evidence: Evidence, sampled: Array, clock: Clock
) -> tuple[Predictor, Evidence, int]:
    """Return both as the job's other rows leave them, and the number of passes. X is read once."""
    assert predictor.cells is not None
    (grids, trees), unit = predictor.cells.apart(), np.float32(evidence.responses.unit)
    n_others = job.dataset.X.shape[0] - len(sampled)
    # A row takes about this long to read and to score.
    seconds = n_others * (2e-6 + 5e-9 * (trees.n_trees + 3 * len(grids.grids)))
    if not (grids.grids and n_others and clock.allows(seconds, "the passes over all rows")):
        return predictor, evidence, 0
    smooth = replace(predictor, cells=None, forecast=None)
    binner = Binner(evidence, sampled, smooth, trees, predictor if predictor.forecast else None)
    runner, passes = Runner(job.options.progress, memory_of(job)).quieter(), count(1)
    row_bytes = 4 * len(grids.axes.axes) + 16 * grids.n_outputs + 8
    with (
        cached(job.dataset, binner, row_bytes, TASK_SIZE, runner, "bin") as cache,
        counter(job.options.progress, "Passes") as report,
    ):

        def run(name: str, function: Callable[[Any], Any], merge: Any) -> Any:
            report(f"{name}, pass {next(passes)}")
            return run_pass(Pass(name, cache, function, merge, TASK_SIZE, runner))

        growth, journal = 1 + n_others / evidence.weight, Journal()
        grids, firmness = with_new_cells(
            grids.with_values(grids.values / unit), evidence.firmness, growth, run
        )
        if job.checkpoint is not None:
            description = {"data": run("digest", _digest, add), "model": digest(grids.values)}
            journal = Journal.open(job.checkpoint, description)
        each = 1e-8 * n_others * len(grids.grids)
        most = (
            MOST_PASSES
            if clock.allows(MOST_PASSES * each, "the passes")
            else int(clock.left / each)
        )
        update = Update(
            grids, firmness, evidence.loss, lambda *own: journal.recorded(partial(run, *own))
        )
        grids, firmness = update.solved(max(most, 2))
    cells = grids.with_values(grids.values * unit).with_trees(trees)
    return replace(predictor, cells=cells), replace(evidence, firmness=firmness), next(passes) - 1


def _digest(piece: Any) -> int:
    return int(digest(*piece)[:32], 16)
