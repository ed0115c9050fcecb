"""The frozen trees and grids of a model: a sum of table look-ups, one in each of them.

Each tree or grid partitions the binned rows into *cells*, and each cell holds a value for every
output. A tree's cells are its leaves. A grid crosses the coarsened bins of a few columns, as random
binning does (Rahimi and Recht 2007), and stores only the cells that held several training rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.lookup import Grid, GridIndex, add_cell_values, find_leaves
from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# The documented limit on the grids' cells times outputs. At 12 bytes each, it is 50 MB.
MAX_CELLS = 2**22
# The bins of this many rows, and this many of their cells (512 kB), stay in the processor's cache.
ROWS_PER_BATCH = 4096
_LOOKUPS_PER_BATCH = 2**17


@saved_as("cells", "axes forests grids gains sizes keys values")
@dataclass(frozen=True, eq=False)
class Cells:
    """All trees and grids, with their cells in one numbering.

    Cell 0 has the value 0, and stands for any cell that a grid lacks. The cells of each grid
    follow, and then the leaves of each tree.
    """

    axes: Axes
    # Each holds complete trees of one depth, as trees × 2^depth × 2. Node k has the children 2k
    # and 2k + 1, and the root is node 1. A node holds its axis, and the last bin that goes left.
    forests: tuple[Array, ...]
    grids: tuple[Grid, ...]
    # For each grid, the sum of its `ScoredGrid.gain` over the rounds that chose it.
    gains: tuple[float, ...]
    # For each grid, its number of cells.
    sizes: tuple[int, ...]
    # The hash of cell 0 and of each of the grids' cells.
    keys: Array
    # Cells × outputs, in float32.
    values: Array

    __getstate__ = state_without_caches

    @property
    def n_outputs(self) -> int:
        return self.values.shape[1]

    @property
    def n_trees(self) -> int:
        return sum(len(forest) for forest in self.forests)

    def with_values(self, values: Array) -> "Cells":
        """Return the same cells with other values. They share the hash tables."""
        other = replace(self, values=values)
        other.__dict__["_grid_index"] = self._grid_index
        return other

    def grids_only(self) -> "Cells":
        return replace(self, forests=(), values=self.values[: len(self.keys)])

    def trees_only(self) -> "Cells":
        values = np.vstack([self.values[:1], self.values[len(self.keys) :]])
        return replace(self, grids=(), gains=(), sizes=(), keys=self.keys[:1], values=values)

    def with_trees(self, trees: "Cells") -> "Cells":
        """Join the results of `grids_only` and `trees_only` again."""
        values = np.vstack([self.values, trees.values[1:]])
        return replace(self, forests=trees.forests, values=values)

    def __call__(self, X: Array) -> Array:
        """Return the scores (n×P) of encoded rows."""
        return self.scores_of_bins(self.axes(X))

    def scores_of_bins(self, binned: Array) -> Array:
        """Return the scores (n×P) of rows that `axes` has binned."""
        scores = np.zeros((binned.shape[1], self.n_outputs))
        for rows in row_slices(len(scores), ROWS_PER_BATCH):
            for cells in self.find(np.ascontiguousarray(binned[:, rows])):
                add_cell_values(scores[rows], self.values, cells)
        return scores

    def find(self, binned: Array) -> Iterator[Array]:
        """Yield the cells of binned rows (partitions × n), for a few grids or trees at a time."""
        batch_size = max(1, _LOOKUPS_PER_BATCH // binned.shape[1])
        for batch in row_slices(len(self.grids), batch_size):
            yield self._grid_index.find(binned, batch)
        first_leaf = len(self.keys)
        for forest in self.forests:
            n_trees, n_leaves, _ = forest.shape
            for batch in row_slices(n_trees, batch_size):
                yield find_leaves(binned, forest[batch], first_leaf + batch.start * n_leaves)
            first_leaf += n_trees * n_leaves

    @cached_property
    def _grid_index(self) -> GridIndex:
        return GridIndex.build(self.grids, self.sizes, self.keys)
