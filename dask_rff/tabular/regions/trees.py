"""Fitting a layer of regional trees and grids: each region is a task, and a run of boosting.

The regions of a *regional* layer are cut along the most important columns, and get deep trees.
Those of a *pooled* layer are random subsets of the rows, which get shallow trees that are averaged.
So an effect that all rows share is estimated from all of them, and not once in each region.

`cells/` has the boosting, which is that of the sample. An *axis* is a binned column, and there are
P outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dask_rff.engine.shuffle import Columns
from dask_rff.fit.losses import Loss
from dask_rff.numerics.splitter import Splitter
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.boosting import BinnedRows, BoostingParams, boosting_steps
from dask_rff.tabular.cells.grid_proposals import MAX_AXES
from dask_rff.tabular.cells.lookup import Grid
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.cells.refit import RefittedCells
from dask_rff.tabular.regions.limits import MAX_TASKS, Limits
from dask_rff.tabular.regions.partitions import ColumnCuts, column_cuts
from dask_rff.tabular.regions.predictor import LayerInputs, TreeLayer, find_column_regions
from dask_rff.tabular.regions.rows import CachedRows
from dask_rff.utils.arrays import Array

# No region stops early, since rows that earlier layers have fitted cannot validate this one.
# Layers are short instead, and the held-out rows choose their steps and their number.
_REGIONAL_ROUNDS = 60
_POOLED_ROUNDS = 30
# A regional tree has a leaf for about every 2⁹ rows, and a pooled one is this much shallower.
_ROWS_PER_LEAF_BITS = 9
_POOLED_LEVELS_FEWER = 3
_MIN_DEPTH = 3
_MAX_PROPOSALS = 8
# Every subset of a pooled layer scores every row, so there are at most this many.
_MAX_POOLED_SUBSETS = 8
# Each tree is grown on half of this many blocks of a region's shuffled rows.
_N_BLOCKS = 32
# A region with fewer rows keeps the scores that it has.
_MIN_REGION_ROWS = 2 * _N_BLOCKS
# A grid's region, size and terms, in int32.
_BYTES_PER_GRID = 4 * (2 + 3 * MAX_AXES)


class TreeSettings(NamedTuple):
    """What the search decides for one layer."""

    learning_rate: float
    # The axes along which regions are cut, in order of preference. None makes a pooled layer.
    cut_axes: Sequence[int] | None
    # Grids that have been useful before, from which each region's search starts.
    known_grids: Sequence[Grid]


@dataclass(frozen=True, eq=False)
class TreeLayerFitter:
    """The steps of one layer's shuffle. Tasks run `assign`, `columns` and `process`."""

    loss: Loss
    axes: Axes
    params: BoostingParams
    seed: int
    n_tasks: int
    # None for a pooled layer.
    partition: ColumnCuts | None

    layer_type = TreeLayer

    @classmethod
    def plan(
        cls,
        settings: TreeSettings,
        sample: LayerInputs,
        axes: Axes,
        loss: Loss,
        limits: Limits,
        seed: int,
    ) -> Self | None:
        """Cut the rows into regions by a sample. Return None if there is no room for a layer."""
        n_rounds = _POOLED_ROUNDS if settings.cut_axes is None else _REGIONAL_ROUNDS
        cell_bytes = limits.cell_bytes
        min_region_bytes = n_rounds * (2 * 2**_MIN_DEPTH * cell_bytes + _BYTES_PER_GRID)
        max_regions = min(limits.layer_bytes // min_region_bytes, MAX_TASKS)
        n_tasks = min(limits.n_tasks, max_regions)
        if n_tasks == 0:
            return None

        partition = None
        if settings.cut_axes is None:
            n_tasks = min(n_tasks, _MAX_POOLED_SUBSETS)
        else:
            share = max(limits.max_task_rows / 2 / limits.n_rows, 1 / n_tasks / 2)
            partition = column_cuts(sample.binned, settings.cut_axes, share)
            while partition.n_regions > max_regions:
                share *= 2
                partition = column_cuts(sample.binned, settings.cut_axes, share)
            n_tasks = partition.n_regions

        region_rows = min(limits.n_rows / n_tasks, limits.max_task_rows)
        depth = round(math.log2(region_rows)) - _ROWS_PER_LEAF_BITS
        depth -= _POOLED_LEVELS_FEWER if partition is None else 0
        n_cells = (limits.layer_bytes // n_tasks - n_rounds * _BYTES_PER_GRID) // cell_bytes
        # The leaves get at most half of a region's room, and the grids the rest.
        depth = min(max(depth, _MIN_DEPTH), (n_cells // (2 * n_rounds)).bit_length() - 1)
        params = BoostingParams(
            learning_rate=settings.learning_rate,
            max_rounds=n_rounds,
            depth=depth,
            max_proposals=_MAX_PROPOSALS,
            max_cells=(n_cells - n_rounds * 2**depth) * limits.n_outputs,
            known_grids=settings.known_grids,
        )
        return cls(loss, axes, params, seed, n_tasks, partition)

    def assign(self, rows: CachedRows) -> Array:
        if self.partition is None:
            return Splitter(self.n_tasks, self.seed).by_hash(rows.row_numbers)
        return find_column_regions(rows.binned, *self.partition)

    def columns(self, rows: CachedRows) -> Columns:
        return rows.binned.T, rows.Y, rows.weights, rows.scores

    def process(self, task: int, rows: Columns) -> Cells:
        """Boost one region's rows from their present scores."""
        rng = np.random.RandomState([self.seed, task])
        shuffled = rng.permutation(len(rows[0]))
        bins, *others = rows
        Y, weights, scores = (array.take(shuffled, axis=0) for array in others)
        if len(Y) < _MIN_REGION_ROWS:
            return self._cells_without_effect(Y.shape[1])
        edges = np.linspace(0, len(Y), _N_BLOCKS + 1).astype(np.int64)
        blocks = np.column_stack([edges[:-1], edges[1:]])
        binned = np.ascontiguousarray(bins.take(shuffled, axis=0).T)
        data = BinnedRows(self.axes, binned, Y, weights / weights.mean(), self.loss, blocks)
        steps = boosting_steps(data, scores, blocks, self.params, rng)
        cells = RefittedCells.of_steps(self.axes, Y.shape[1], steps, self.params).predictor()
        # The driver has the axes already.
        return replace(cells, axes=Axes((), 0))

    def assemble(self, regions: list[Cells]) -> TreeLayer:
        if self.partition is None:
            return TreeLayer.pooled(regions)
        return TreeLayer.of(*self.partition, regions)

    def _cells_without_effect(self, n_outputs: int) -> Cells:
        forest = np.zeros((self.params.max_rounds, 2**self.params.depth, 2), np.int32)
        values = np.zeros((1 + forest[..., 0].size, n_outputs), np.float32)
        return Cells(Axes((), 0), (forest,), (), (), (), np.zeros(1, np.int64), values)
