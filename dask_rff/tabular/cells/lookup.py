"""Finding each row's cell, and moving values between rows and cells.

A tree or a grid partitions the rows into *cells*: a tree's are its leaves, and a grid's are the
combinations of bins that hold rows. These functions wrap the loops of `compiled.py`, which check
no index. `binned` is always the output of `Axes`: int32, axes × n.

Only the self-tuning models use them. `predictor.py` describes trees and grids, and `axes.py` bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled
from dask_rff.utils.arrays import Array

# One axis of a grid: (axis, shift, dropped bits). A bin falls in piece (bin + shift) >> bits.
GridTerm: TypeAlias = tuple[int, int, int]
Grid: TypeAlias = tuple[GridTerm, ...]

# So many descents of trees fit in the processor's registers at once.
_INTERLEAVED_ROWS = 8
# A single row waits for each tree to arrive from memory, so it gains from descending more at once.
_INTERLEAVED_TREES = 32


def cell_keys(binned: Array, grid: Grid) -> Array:
    """Return a 64-bit hash of each row's cell in the grid (n)."""
    n_rows = binned.shape[1]
    keys = np.empty(n_rows, np.int64)
    run(compiled.hash_cells, (), keys, binned, n_rows, np.array(grid, np.int64), len(grid))
    return keys


def number_cells(keys: Array, max_cells: int) -> tuple[Array, Array]:
    """Number the distinct keys from 1 as they appear. There must be at most `max_cells` of them.

    Return each row's cell (n, int32), and each cell's key, after a 0 for the unused cell 0.
    """
    max_cells = min(max_cells, len(keys))
    bits = _hash_table_bits(max_cells)
    slots = np.zeros(2**bits, np.int32)
    cell_of_row = np.empty(len(keys), np.int32)
    key_of_cell = np.zeros(max_cells + 1, np.int64)
    n_cells = np.zeros(1, np.int64)
    run(compiled.number_cells, (), cell_of_row, keys, len(keys), slots, bits, key_of_cell, n_cells)
    return cell_of_row, key_of_cell[: n_cells[0] + 1]


@dataclass(frozen=True, eq=False)
class GridIndex:
    """An open-addressing hash table for each of several grids, from a cell's key to its number."""

    # The terms of all grids, one after another (terms × 3).
    terms: Array
    # For each grid: its first term, its number of terms, its first slot, and log₂ of its slots.
    layout: Array
    slots: Array
    key_of_cell: Array

    @classmethod
    def build(cls, grids: Sequence[Grid], sizes: Sequence[int], key_of_cell: Array) -> Self:
        """Index grids whose `sizes` cells follow one another in `key_of_cell`, from cell 1 on."""
        bits = [_hash_table_bits(size) for size in sizes]
        first_slots = np.cumsum([0, *(2**n_bits for n_bits in bits)])
        first_cells = np.cumsum([1, *sizes])
        slots = np.zeros(first_slots[-1], np.int32)
        # The loop numbers new keys on from `last_cell`, and writes each one back to its place.
        rewritten_keys = key_of_cell.copy()
        for grid, size in enumerate(sizes):
            keys = key_of_cell[first_cells[grid] : first_cells[grid + 1]]
            last_cell = np.array([first_cells[grid] - 1], np.int64)
            table = slots[first_slots[grid] :], bits[grid], rewritten_keys, last_cell
            run(compiled.number_cells, (), np.empty(size, np.int32), keys, size, *table)

        n_terms = [len(grid) for grid in grids]
        first_terms = np.cumsum([0, *n_terms])
        layout = np.column_stack([first_terms[:-1], n_terms, first_slots[:-1], bits])
        terms = np.array([term for grid in grids for term in grid], np.int64)
        return cls(terms, layout.astype(np.int64), slots, key_of_cell)

    def find(self, binned: Array, grids: slice) -> Array:
        """Return each row's cell in these grids (grids × n), or 0 where a grid has no such cell."""
        n_rows = binned.shape[1]
        layout = self.layout[grids]
        cells = np.empty((len(layout), n_rows), np.int32)
        scratch = np.empty(n_rows, np.int64)
        tables = self.terms, layout, len(layout), self.slots, self.key_of_cell
        run(compiled.find_cells, (), cells, binned, n_rows, *tables, scratch)
        return cells


def _hash_table_bits(n_cells: int) -> int:
    """Return log₂ of the size of a hash table that these cells fill at most half of."""
    return max(2, (2 * n_cells).bit_length())


def find_leaves(binned: Array, trees: Array, first_leaf: int = 0) -> Array:
    """Return each row's leaf in each tree (trees × n), with all leaves numbered from `first_leaf`.

    `trees` is trees × 2^depth × 2, as in `Cells.forests`.
    """
    n_rows = binned.shape[1]
    depth = trees.shape[1].bit_length() - 1
    leaves = np.empty((len(trees), n_rows), np.int32)
    interleaving = (1, 1)
    if n_rows >= _INTERLEAVED_ROWS:
        interleaving = (1, _INTERLEAVED_ROWS)
    elif len(trees) >= _INTERLEAVED_TREES:
        interleaving = (_INTERLEAVED_TREES, 1)
    run(
        compiled.find_leaves,
        interleaving,
        leaves,
        binned,
        n_rows,
        trees,
        len(trees),
        depth,
        first_leaf,
    )
    return leaves


def add_cell_values(scores: Array, values: Array, cells: Array) -> None:
    """Do scores[i] += values[cells[k, i]] for every partition k. One partition may be 1-D."""
    n_rows, n_outputs = scores.shape
    run(compiled.gather, (n_outputs,), scores, values, cells, n_rows, cells.size // n_rows)


def add_to_cells(sums: Array, entries: Array, cells: Array, ranges: Array) -> None:
    """Do sums[cells[k, i]] += entries[i] for every partition k, and each row i in the ranges."""
    n_rows, width = entries.shape
    n_partitions = cells.size // n_rows
    run(compiled.scatter, (width,), sums, entries, cells, n_rows, n_partitions, ranges, len(ranges))


class CellSums(NamedTuple):
    """For one output, sums over the rows of each cell of a grid."""

    # Cells × 4, as the compiled loops take it. The properties name its columns.
    table: Array

    @classmethod
    def of(
        cls, gradients: Array, hessians: Array, cell_of_row: Array, n_cells: int, ranges: Array
    ) -> "CellSums":
        """Sum the weighted derivatives (n each) of the rows in these ranges."""
        table = np.zeros((n_cells, 4))
        run(compiled.tally, (), table, gradients, hessians, cell_of_row, ranges, len(ranges))
        return cls(table)

    @property
    def gradients(self) -> Array:
        return self.table[:, 0]

    @property
    def hessians(self) -> Array:
        return self.table[:, 1]

    @property
    def n_rows(self) -> Array:
        return self.table[:, 3]

    @property
    def is_shared(self) -> Array:
        """Whether a cell has several rows. One of a single row would store that row's residual."""
        return self.n_rows > 1

    def newton_steps(self, penalty: float) -> Array:
        """Return -G / (H + penalty) for each shared cell, and 0 for the others."""
        return -self.gradients / (self.hessians + penalty) * self.is_shared
