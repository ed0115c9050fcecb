"""The passes that update a self-tuned model's grids, over rows beyond its sample or new ones.

X is read once. Each row is binned and scored by the kernel and the trees, and that result is
cached, on disk if need be. The passes of `cells/update.py` then run over the cache.
"""

from dataclasses import dataclass, replace
from operator import add

import numpy as np

from dask_rff.engine.cache import cached
from dask_rff.engine.checkpoints.provenance import additive_digest, digest
from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, pass_counter
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.job import Job
from dask_rff.tabular.cells.predictor import MAX_CELLS, Cells
from dask_rff.tabular.cells.update import MAX_PASSES, BinnedBlock, add_new_cells, update_values
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

# A task returns four bytes for each cell, so it takes enough rows to outweigh that.
TASK_SIZE = TaskSize(block_size=4096, min_rows=2**17, max_rows=2**18, max_bytes=2**27)
# A rough model of a row's time on two cores, which only `time_limit` uses.
_SECONDS_TO_READ = 2e-6
_SECONDS_PER_TREE = 5e-9
_SECONDS_TO_COUNT_GRID = 1.5e-8
_SECONDS_PER_GRID_AND_PASS = 1e-8
# One step of the solver takes two gradients.
_MIN_PASSES = 2


def memory_budget(job: Job, sample_bytes: float = 0) -> Budget:
    """Return the budget of the passes, and of a driver that first needs `sample_bytes`."""
    # A gradient and a Hessian for each cell, in float32. The multiples below count copies of it.
    partial_bytes = 2 * 4 * MAX_CELLS
    needs = MemoryNeeds(
        partial_bytes,
        2 * partial_bytes,
        max(sample_bytes, 12 * partial_bytes),
        per_row=16 * job.encoder.width,
        shared=3 * partial_bytes,
    )
    return plan_budget(job.dataset, TASK_SIZE, needs)


def update_grids(
    job: Job, model: TabularModel, fitted_rows: Array, time_budget: TimeBudget
) -> TabularModel:
    """Update the grids' values on the job's rows, except the ascending `fitted_rows`."""
    predictor = model.predictor
    state = model.state
    grids = predictor.cells.grids_only()
    trees = predictor.cells.trees_only()
    n_grids = len(grids.grids)
    n_rows = job.dataset.X.shape[0] - len(fitted_rows)
    row_seconds = (
        _SECONDS_TO_READ + _SECONDS_PER_TREE * trees.n_trees + _SECONDS_TO_COUNT_GRID * n_grids
    )
    if n_grids == 0 or n_rows == 0:
        return model
    if not time_budget.allows(n_rows * row_seconds, "the passes over all rows"):
        return model

    # The passes work on the transformed targets, and the predictor is in the units of y.
    unit = np.float32(state.scaling.unit)
    grids = grids.with_values(grids.values / unit)
    # Only a forecast needs the grids, which every worker would otherwise be sent.
    sent = predictor if predictor.forecast is not None else replace(predictor, cells=trees)
    binner = _Binner(sent, trees, state, fitted_rows)
    runner = Runner(job.options.progress, memory_budget(job)).quieter()
    row_bytes = 4 * len(grids.axes.axes) + 16 * grids.n_outputs + 8
    with (
        cached(job.dataset, binner, row_bytes, TASK_SIZE, runner, "bin") as cache,
        pass_counter(job.options.progress, "Passes") as report,
    ):
        rows = DaskReduction(
            cache,
            TASK_SIZE,
            runner,
            to_block=BinnedBlock._make,
            on_pass=lambda name, number: report(f"{name}, pass {number}"),
        )
        growth = 1 + n_rows / state.total_weight
        grids, precision = add_new_cells(grids, state.precision, growth, rows)
        if job.checkpoint is not None:
            data_digest = rows.reduce("digest", _digest, add)
            rows.open_checkpoint(
                job.checkpoint, {"data": data_digest, "model": digest(grids.values)}
            )
        max_passes = _affordable_passes(_SECONDS_PER_GRID_AND_PASS * n_rows * n_grids, time_budget)
        grids, precision = update_values(grids, precision, state.loss, rows, max_passes)
    cells = grids.with_values(grids.values * unit).with_trees(trees)
    predictor = replace(predictor, cells=cells)
    state = replace(state, precision=precision)
    return replace(model, predictor=predictor, state=state, n_passes=rows.n_passes)


@dataclass(frozen=True, eq=False)
class _Binner:
    """The task that bins and scores those of its encoded rows that are not among `fitted_rows`."""

    predictor: TabularPredictor
    trees: Cells
    state: WarmStartState
    fitted_rows: Array

    def __call__(self, rows: Rows) -> BinnedBlock:
        start = rows.start or 0
        weights = rows.weights_or_ones().copy()
        first, last = np.searchsorted(self.fitted_rows, [start, start + len(weights)])
        weights[self.fitted_rows[first:last] - start] = 0
        new = self.state.transform_rows(self.predictor.targets, replace(rows, weights=weights))

        X, forecast_offsets = self.predictor.within_training_dates(new.X)
        binned = self.trees.axes(X)
        scores = self.predictor.kernel_scores(X) + forecast_offsets
        scores[:, -self.trees.n_outputs :] += self.trees.scores_of_bins(binned)
        return BinnedBlock(binned, self.state.standardise(scores), new.Y, new.weights)


def _affordable_passes(seconds_per_pass: float, time_budget: TimeBudget) -> int:
    if time_budget.allows(MAX_PASSES * seconds_per_pass, "the passes"):
        return MAX_PASSES
    return max(int(time_budget.seconds_left / seconds_per_pass), _MIN_PASSES)


def _digest(block: BinnedBlock) -> int:
    return additive_digest(*block)
