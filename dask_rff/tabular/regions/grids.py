"""Fitting the layer that corrects the global model's grids of categories, by passes over all rows.

A category such as a user may have a few rows in every region, and too few in each to show its
effect. So these grids are not cut into regions. Their cells, and those that only rows beyond the
sample fall in, are solved for jointly by `cells/update.py`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, plan_budget
from dask_rff.fit.losses import Loss
from dask_rff.numerics.reduction import Reduction
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.cells.update import (
    BinnedBlock,
    PosteriorPrecision,
    add_new_cells,
    update_values,
)
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.regions.limits import Limits
from dask_rff.tabular.regions.predictor import TreeLayer
from dask_rff.tabular.regions.rows import CachedRows


class GridSettings(NamedTuple):
    """The grids to correct, with values of zero, and what the sample has shown of each cell."""

    grids: Cells
    precision: PosteriorPrecision
    # The table's rows over the sample's.
    growth: float

    @classmethod
    def of(
        cls, predictor: TabularPredictor, precision: PosteriorPrecision, growth: float
    ) -> Self | None:
        """Select the grids that have an exact category or date. Return None if there is none."""
        cells = predictor.cells
        columns = predictor.encoding.columns_of_part("level", "day", "instant")
        is_category = [axis.kind == "exact" and axis.column in columns for axis in cells.axes.axes]
        is_chosen = [any(is_category[axis] for axis, _, _ in grid) for grid in cells.grids]
        chosen = np.flatnonzero(is_chosen)
        if len(chosen) == 0:
            return None
        # Cell 0 belongs to no grid, and always stays.
        has_cell = np.repeat([True, *is_chosen], [1, *cells.sizes])
        grids = Cells(
            axes=cells.axes,
            forests=(),
            grids=tuple(cells.grids[grid] for grid in chosen),
            gains=tuple(cells.gains[grid] for grid in chosen),
            sizes=tuple(cells.sizes[grid] for grid in chosen),
            keys=cells.keys[has_cell],
            values=np.zeros((has_cell.sum(), cells.n_outputs), np.float32),
        )
        rare_cells = precision.singletons_and_doubletons[chosen]
        chosen_precision = PosteriorPrecision(
            precision.cells[has_cell], precision.priors[chosen], rare_cells
        )
        return cls(grids, chosen_precision, growth)


@dataclass(frozen=True, eq=False)
class GridLayerFitter:
    """The passes of this layer."""

    settings: GridSettings
    loss: Loss
    limits: Limits

    layer_type = TreeLayer

    @classmethod
    def plan(cls, settings: GridSettings, loss: Loss, limits: Limits) -> Self | None:
        """Return None if there is no room even for the cells that the sample has."""
        has_room = len(settings.grids.keys) <= limits.max_grid_cells
        return cls(settings, loss, limits) if has_room else None

    def memory_budget(self, dataset: Dataset) -> Budget:
        return plan_budget(dataset, self.limits.span_size, self.limits.needs_of_grid_passes)

    @staticmethod
    def block(rows: CachedRows) -> BinnedBlock:
        return BinnedBlock(rows.binned, rows.scores, rows.Y, rows.weights)

    def fit(self, rows: Reduction[BinnedBlock]) -> TreeLayer:
        """Return the changes of the cells' values, as one pooled region whose tree is empty."""
        grids, precision, growth = self.settings
        grids, precision = add_new_cells(grids, precision, growth, rows, self.limits.max_grid_cells)
        grids, _ = update_values(grids, precision, self.loss, rows)
        one_leaf = np.zeros((1, 1, 2), np.int32)
        values = np.pad(grids.values, ((0, 1), (0, 0)))
        return TreeLayer.pooled([replace(grids, forests=(one_leaf,), values=values)])
