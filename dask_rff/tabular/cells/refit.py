"""Refitting boosted trees and grids on all training rows, and averaging several runs.

A run of boosting chose its splits and grids without its validation rows. Here its rounds are
repeated with those structures fixed, so that the cells' values use every row.

`ensemble.py` calls it for the self-tuning models. A grid crosses the coarsened bins of a few
columns, and a cell is one of its combinations or a leaf. There are P outputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

import numpy as np

from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.boosting import (
    BinnedRows,
    BoostingParams,
    BoostingRun,
    BoostingStep,
    GridStep,
)
from dask_rff.tabular.cells.lookup import (
    CellSums,
    Grid,
    add_cell_values,
    cell_keys,
    find_leaves,
    number_cells,
)
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.cells.trees import leaf_values
from dask_rff.tabular.cells.update import PosteriorPrecision
from dask_rff.utils.arrays import Array

# The precision of a value that must stay 0. It is finite in float32.
_FIXED = 1e30


@dataclass(eq=False)
class _FittedGrid:
    """The cells of one grid that hold several rows, and what the rounds have added to them."""

    keys: Array
    # Cells × P, each. The second sums the Hessians of a cell's rows, in the round where that is
    # largest.
    values: Array
    hessians: Array
    # For each output, Σ learning rate / penalty over the rounds: a cell's implied prior variance.
    prior_variance: Array
    # The numbers of cells with exactly one row, and two, for Good-Turing estimates of new cells.
    singletons_and_doubletons: tuple[int, int]
    gain: float

    @classmethod
    def of(
        cls, step: GridStep, keys: Array, sums: CellSums, values: Array, rate: float, n_outputs: int
    ) -> Self:
        """Return the grid of one round, which gave its cells these values at this learning rate."""
        is_shared = sums.is_shared
        n_singletons = int(np.sum(sums.n_rows == 1))
        n_doubletons = int(np.sum(sums.n_rows == 2))
        fitted = cls(
            keys=keys[is_shared],
            values=np.zeros((is_shared.sum(), n_outputs), np.float32),
            hessians=np.zeros((is_shared.sum(), n_outputs), np.float32),
            prior_variance=np.zeros(n_outputs),
            singletons_and_doubletons=(n_singletons, n_doubletons),
            gain=step.gain,
        )
        fitted.values[:, step.output] = values[is_shared]
        fitted.hessians[:, step.output] = sums.hessians[is_shared]
        fitted.prior_variance[step.output] = rate / step.penalty
        return fitted

    def add(self, other: Self) -> None:
        """Add what other rounds gave the same grid on the same rows."""
        self.values = self.values + other.values
        self.hessians = np.maximum(self.hessians, other.hessians)
        self.prior_variance = self.prior_variance + other.prior_variance
        self.gain += other.gain


@dataclass(eq=False)
class RefittedCells:
    """A weighted sum of runs of boosting. A grid that several rounds chose is stored once."""

    axes: Axes
    n_outputs: int
    _tree_splits: list[Array] = field(default_factory=list)
    _leaf_values: list[Array] = field(default_factory=list)
    _grids: dict[Grid, _FittedGrid] = field(default_factory=dict)

    @classmethod
    def of_run(
        cls, data: BinnedRows, run: BoostingRun, initial_scores: Array, weight: float
    ) -> Self:
        """Repeat the run's rounds on all blocks of `data`, and scale the values by `weight`.

        Blocks are the runs of rows that are held out as wholes. A row in no block is ignored.
        """
        refitted = cls(data.axes, data.Y.shape[1])
        scores = initial_scores.copy()
        for splits, grid_step in run.rounds:
            derivatives = data.derivatives(scores)
            [leaf_of_row] = find_leaves(data.binned, splits[None])
            newton_steps = leaf_values(derivatives, leaf_of_row, data.blocks, len(splits))
            values = run.params.learning_rate * data.clip_steps(newton_steps)
            add_cell_values(scores, values, leaf_of_row)
            refitted._tree_splits.append(splits)
            refitted._leaf_values.append((weight * values).astype(np.float32))
            if grid_step is None:
                continue
            # As in boosting, the gradients follow the tree's step to first order.
            hessians = derivatives[:, 1, grid_step.output].copy()
            tree_step = values[:, grid_step.output].take(leaf_of_row)
            gradients = derivatives[:, 0, grid_step.output] + hessians * tree_step
            rate = run.params.grid_learning_rate
            fitted = _refit_grid(data, grid_step, gradients, hessians, scores, rate, weight)
            refitted._add_grid(grid_step.grid, fitted)
        return refitted

    @classmethod
    def of_steps(
        cls, axes: Axes, n_outputs: int, steps: Iterable[BoostingStep], params: BoostingParams
    ) -> Self:
        """Collect a run that held no rows out, and so needs no refit."""
        collected = cls(axes, n_outputs)
        for step in steps:
            collected._tree_splits.append(step.splits)
            collected._leaf_values.append(step.leaf_values.astype(np.float32))
            grid_step = step.structure.grid_step
            if grid_step and step.winner and step.cell_values is not None:
                cells = step.winner.keys, step.winner.sums, step.cell_values
                fitted = _FittedGrid.of(grid_step, *cells, params.grid_learning_rate, n_outputs)
                collected._add_grid(grid_step.grid, fitted)
        return collected

    @classmethod
    def sum_of(cls, data: BinnedRows, parts: Sequence[Self]) -> Self:
        """Add up runs that were refitted on `data`. The parts must not be used afterwards."""
        total = cls(data.axes, data.Y.shape[1])
        for part in parts:
            total._tree_splits += part._tree_splits
            total._leaf_values += part._leaf_values
            for grid, fitted in part._grids.items():
                total._add_grid(grid, fitted)
        return total

    def predictor(self) -> Cells:
        """Return the trees and grids in the form that predicts and is saved."""
        grids = self._grids.values()
        # Consecutive trees of one depth form a forest, which keeps the leaves in their order.
        forests = [np.array(list(trees)) for _, trees in groupby(self._tree_splits, len)]
        missing_cell = np.zeros((1, self.n_outputs), np.float32)
        return Cells(
            axes=self.axes,
            forests=tuple(forests),
            grids=tuple(self._grids),
            gains=tuple(float(grid.gain) for grid in grids),
            sizes=tuple(len(grid.keys) for grid in grids),
            keys=np.concatenate([np.zeros(1, np.int64), *(grid.keys for grid in grids)]),
            values=np.vstack([missing_cell, *(grid.values for grid in grids), *self._leaf_values]),
        )

    def posterior_precision(self) -> PosteriorPrecision:
        """Return the precision of each grid cell's value: its rows' Hessian plus its prior's."""
        grids = self._grids.values()
        prior_variances = np.reshape([grid.prior_variance for grid in grids], (-1, self.n_outputs))
        priors = 1 / np.maximum(prior_variances, 1 / _FIXED)
        by_grid = [grid.hessians + prior for grid, prior in zip(grids, priors, strict=True)]
        missing_cell = np.full((1, self.n_outputs), _FIXED)
        rare_cells = np.reshape([grid.singletons_and_doubletons for grid in grids], (-1, 2))
        return PosteriorPrecision(
            np.vstack([missing_cell, *by_grid], dtype=np.float32), priors, rare_cells
        )

    def _add_grid(self, grid: Grid, fitted: _FittedGrid) -> None:
        if grid in self._grids:
            self._grids[grid].add(fitted)
        else:
            self._grids[grid] = fitted


def _refit_grid(
    data: BinnedRows,
    step: GridStep,
    gradients: Array,
    hessians: Array,
    scores: Array,
    learning_rate: float,
    weight: float,
) -> _FittedGrid:
    """Add one grid's step to the scores, and return its cells with their values times `weight`."""
    n_rows, n_outputs = scores.shape
    cell_of_row, keys = number_cells(cell_keys(data.binned, step.grid), n_rows)
    sums = CellSums.of(gradients, hessians, cell_of_row, len(keys), data.blocks)
    values = learning_rate * data.clip_steps(sums.newton_steps(step.penalty))
    scores[:, step.output] += values.take(cell_of_row)
    weighted_step = step._replace(gain=weight * step.gain)
    return _FittedGrid.of(
        weighted_step, keys, sums, weight * values, weight * learning_rate, n_outputs
    )
