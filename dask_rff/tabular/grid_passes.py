"""The passes that update a self-tuned model's grids with the new rows of `partial_fit`.

X is read once. Each row is binned and scored by the rest of the model, and that result is
cached, on disk if need be. The passes of `cells/update.py` then run over the cache.
"""

from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.cache import cached
from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, pass_counter
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.job import Job
from dask_rff.tabular.cells.predictor import MAX_CELLS, Cells
from dask_rff.tabular.cells.update import BinnedBlock, add_new_cells, update_values
from dask_rff.tabular.forecasts.predictor import SeriesForecast
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.warm_start import WarmStartState

# The kernel and the grids are updated in turn, so each may take half of a step that they share.
N_TERMS = 2
# A task returns four bytes for each cell, so it takes enough rows to outweigh that.
TASK_SIZE = TaskSize(block_size=4096, min_rows=2**17, max_rows=2**18, max_bytes=2**27)


def grid_pass_needs(n_values: int) -> MemoryNeeds:
    """Return the memory of the passes of `cells/update.py`, for this many cells times outputs."""
    # A gradient and a Hessian for each cell, in float32. The multiples below count copies of it.
    partial_bytes = 2 * 4 * n_values
    return MemoryNeeds(
        partial=partial_bytes,
        buffers=2 * partial_bytes,
        driver=12 * partial_bytes,
        shared=3 * partial_bytes,
    )


def memory_budget(job: Job, sample_bytes: float = 0) -> Budget:
    """Return the budget of the passes, and of a driver that first needs `sample_bytes`."""
    needs = grid_pass_needs(MAX_CELLS)
    needs = replace(needs, driver=max(sample_bytes, needs.driver), per_row=16 * job.encoder.width)
    return plan_budget(job.dataset, TASK_SIZE, needs)


def update_grids(job: Job, model: TabularModel, one_sidedness: float) -> TabularModel:
    """Update the grids' values on the job's rows. `partial_fit.py` explains `one_sidedness`."""
    predictor = model.predictor
    state = model.state
    grids = predictor.cells.grids_only()
    trees = predictor.cells.trees_only()
    if not grids.grids:
        return model

    # The passes work on the transformed targets, and the predictor is in the units of y.
    unit = np.float32(state.scaling.unit)
    grids = grids.with_values(grids.values / unit)
    # Only a forecast needs the grids, which every worker would otherwise be sent.
    sent = predictor if predictor.forecast is not None else replace(predictor, cells=trees)
    binner = _Binner(sent, trees, state)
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
        growth = 1 + job.dataset.X.shape[0] / state.total_weight
        grids, precision = add_new_cells(
            grids, state.precision, growth, rows, MAX_CELLS // grids.n_outputs
        )
        overlap = 1 + one_sidedness * (N_TERMS * len(grids.grids) - 1)
        grids, precision = update_values(grids, precision, state.loss, rows, overlap)
    cells = grids.with_values(grids.values * unit).with_trees(trees)
    predictor = replace(predictor, cells=cells)
    state = replace(state, precision=precision)
    return replace(model, predictor=predictor, state=state, n_passes=rows.n_passes)


@dataclass(frozen=True, eq=False)
class _Binner:
    """The task that bins and scores its encoded rows."""

    predictor: TabularPredictor
    trees: Cells
    state: WarmStartState

    def __call__(self, rows: Rows) -> BinnedBlock:
        new = self.state.transform_rows(self.predictor.targets, rows)
        forecast = self.predictor.forecast
        if isinstance(forecast, SeriesForecast):
            new = replace(new, weights=new.weights * ~forecast.has_series_state(new.X))

        X, forecast_offsets = self.predictor.within_training_dates(new.X)
        binned = self.trees.axes(X)
        scores = replace(self.predictor, cells=self.trees).scores_of_binned(X, binned)
        scores += forecast_offsets
        return BinnedBlock(binned, self.state.standardise(scores), new.Y, new.weights)
