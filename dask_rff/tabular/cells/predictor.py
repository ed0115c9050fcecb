"""The frozen sparse part: a sum of look-ups, one in each tree and one in each grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled as kernels
from dask_rff.tabular.cells.axes import Axes
from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as

# For each axis of a grid: the axis, the shift of its bins, and the number of low bits dropped.
Grid: TypeAlias = tuple[tuple[int, int, int], ...]

# The most cells times outputs that the grids of one model hold. Each is saved in 12 bytes.
MOST_CELLS = 2**22
# So many rows meet so many partitions at a time, which keeps their cells in the cache.
_BLOCK_ROWS, _BLOCK_CELLS = 4096, 2**17


@saved_as("cells", "axes forests grids gains sizes keys values")
@dataclass(frozen=True, eq=False)
class Cells:
    """Cell 0 stands for any that a grid lacks. The grids' cells follow, and then the leaves."""

    axes: Axes
    # Each is trees × nodes × 2: a node's axis, and its last bin to the left. The root is node 1.
    forests: tuple[Array, ...]
    grids: tuple[Grid, ...]
    # How much each grid lowered the loss, in units of what one row gains by chance.
    gains: tuple[float, ...]
    # The number of cells of each grid, and the key of cell 0 and of each of those.
    sizes: tuple[int, ...]
    keys: Array
    # Cells × outputs, in float32.
    values: Array

    __getstate__ = fields_alone

    @property
    def n_outputs(self) -> int:
        return self.values.shape[1]

    @property
    def n_trees(self) -> int:
        return sum(map(len, self.forests))

    def with_values(self, values: Array) -> "Cells":
        """Return the same cells with other values. They share the hash tables."""
        other = replace(self, values=values)
        other.__dict__["_tables"] = self._tables
        return other

    def apart(self) -> tuple["Cells", "Cells"]:
        """Return the grids alone, and the trees alone."""
        n_keys = len(self.keys)
        leaves = np.vstack([self.values[:1], self.values[n_keys:]])
        trees = Cells(self.axes, self.forests, (), (), (), self.keys[:1], leaves)
        return replace(self, forests=(), values=self.values[:n_keys]), trees

    def with_trees(self, trees: "Cells") -> "Cells":
        return replace(
            self, forests=trees.forests, values=np.vstack([self.values, trees.values[1:]])
        )

    def __call__(self, X: Array) -> Array:
        return self.of_bins(self.axes(X))

    def of_bins(self, axes: Array) -> Array:
        scores = np.zeros((axes.shape[1], self.n_outputs))
        for rows in row_slices(len(scores), _BLOCK_ROWS):
            for cells in self.of(np.ascontiguousarray(axes[:, rows])):
                gather(scores[rows], self.values, cells)
        return scores

    def of(self, axes: Array) -> Iterator[Array]:
        """Yield the cells of some rows, as partitions × rows, for a few partitions at a time."""
        n_rows, step = axes.shape[1], max(1, _BLOCK_CELLS // axes.shape[1])
        (terms, layout, slots), keys = self._tables, np.empty(n_rows, np.int64)
        for some in row_slices(len(self.grids), step):
            cells = np.empty((some.stop - some.start, n_rows), np.int32)
            tables = terms, layout[some], len(cells), slots, self.keys
            run(kernels.find_cells, (), cells, axes, n_rows, *tables, keys)
            yield cells
        first = len(self.keys)
        for forest in self.forests:
            for some in row_slices(len(forest), step):
                yield leaves_of(axes, forest[some], first + some.start * forest.shape[1])
            first += forest[..., 0].size

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """The terms of all grids, the layout that `find_cells` takes, and the hash tables."""
        bits = [_bits_for(size) for size in self.sizes]
        n_terms, starts = list(map(len, self.grids)), np.cumsum([0, *(2**own for own in bits)])
        layout = np.column_stack([np.cumsum([0, *n_terms])[:-1], n_terms, starts[:-1], bits])
        slots, known, count = (
            np.zeros(starts[-1], np.int32),
            self.keys.copy(),
            np.zeros(1, np.int64),
        )
        for first, size, start, own in zip(
            np.cumsum([1, *self.sizes]), self.sizes, starts, bits, strict=False
        ):
            keys, count[0] = self.keys[first : first + size], first - 1
            run(
                kernels.number_cells,
                (),
                np.empty(size, np.int32),
                keys,
                size,
                slots[start:],
                own,
                known,
                count,
            )
        terms = np.array([term for grid in self.grids for term in grid], np.int64)
        return terms, layout.astype(np.int64), slots


def _bits_for(n_cells: int) -> int:
    """Return the bits of a hash table that so many cells fill at most half of."""
    return max(2, (2 * n_cells).bit_length())


def keys_of(axes: Array, grid: Grid) -> Array:
    """Return the key of each row's cell."""
    keys = np.empty(n_rows := axes.shape[1], np.int64)
    run(kernels.hash_cells, (), keys, axes, n_rows, np.array(grid, np.int64), len(grid))
    return keys


def numbered(keys: Array, most_cells: int) -> tuple[Array, Array]:
    """Return each row's cell, counting from 1, and the keys of the cells, of which so many fit."""
    n_rows, bits = len(keys), _bits_for(most_cells := min(most_cells, len(keys)))
    cells, known = np.empty(n_rows, np.int32), np.zeros(most_cells + 1, np.int64)
    slots, count = np.zeros(2**bits, np.int32), np.zeros(1, np.int64)
    run(kernels.number_cells, (), cells, keys, n_rows, slots, bits, known, count)
    return cells, known[: count[0] + 1]


def leaves_of(axes: Array, splits: Array, first: int = 0) -> Array:
    """Return each row's leaf in each of these trees, counting on from `first`."""
    cells, depth = (
        np.empty((len(splits), axes.shape[1]), np.int32),
        splits.shape[1].bit_length() - 1,
    )
    run(kernels.find_leaves, (), cells, axes, axes.shape[1], splits, len(splits), depth, first)
    return cells


def gather(scores: Array, values: Array, cells: Array) -> None:
    """Add, to the scores of each row, the values of its cell in each partition."""
    run(
        kernels.gather,
        (scores.shape[1],),
        scores,
        values,
        cells,
        len(scores),
        cells.size // len(scores),
    )


def scatter(sums: Array, entries: Array, cells: Array, ranges: Array) -> Array:
    """Add the entries of the rows in these ranges to the sums of their cells, and return those."""
    shape = len(entries), cells.size // len(entries), ranges, len(ranges)
    run(kernels.scatter, (entries.shape[1],), sums, entries, cells, *shape)
    return sums
