"""Compiled loops that find each row's cell in trees and grids, and sum over cells.

They are written in the kernel language of docs/kernels.md. No index is checked, so only the
modules of this package call them, with arrays of the shapes given here.

- An *axis* is one encoded column as integers, its *bins*. `axes` is int32, n_axes×n_rows. A ranked
  axis holds bins from 0 to `BINS` - 1.
- A *grid* cuts a few axes into intervals. Each of its *terms* is (axis, shift, dropped bits), and
  puts a row in the interval (bin + shift) >> dropped bits.
- A *partition* is a tree or a grid, and a *cell* is a tree's leaf or a grid's box.
- A tree is complete. Its root is node 1, and node k has the children 2k and 2k + 1. `splits` has a
  row for each node: its axis, and the last bin that goes to the left.
- `ranges` is n_ranges×2, and gives the start and stop of each run of rows that is to be used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value

# The resolution of a ranked axis, in bits and in bins. A heuristic.
BITS = 10
BINS = 2**BITS
# The multiplier of Fibonacci hashing: 2⁶⁴ over the golden ratio, as a signed integer.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
# The integers in one term of a grid.
_TERM_SIZE = 3
# The integers in one row of the `layout` of `find_cells`.
_LAYOUT_SIZE = 4
# The sums that `tally` keeps for each cell.
_N_CELL_SUMS = 4


@contextmanager
def loop_over_ranges(code: Code, ranges: Pointer, n_ranges: Value) -> Iterator[Value]:
    with code.loop(0, n_ranges) as i, code.loop(ranges[i * 2], ranges[i * 2 + 1]) as row:
        yield row


def weigh_derivatives(
    code: Code,
    n_outputs: int,
    derivatives: Pointer,
    gradients: Pointer,
    hessians: Pointer,
    weights: Pointer,
    n_rows: Value,
) -> None:
    """Write each row's gradients and then its Hessians, times its weight, to n_rows×2×n_outputs."""
    with code.loop(0, n_rows) as row:
        weight = weights[row]
        first = row * n_outputs
        with code.loop(0, n_outputs) as output:
            derivatives[first * 2 + output] = weight * gradients[first + output]
            derivatives[first * 2 + n_outputs + output] = weight * hessians[first + output]


# Trees.


def child_node(node: Value, splits: Pointer, row_bins: Pointer, n_rows: Value) -> Value:
    """Return the child to which a node's split sends the row whose first bin is at `row_bins`."""
    # Twice a node's number is both its left child and the start of its row of `splits`.
    left_child = node * 2
    axis = splits[left_child]
    last_left_bin = splits[left_child + 1]
    goes_right = row_bins[axis * n_rows] > last_left_bin
    return left_child + goes_right.to_indicator()


def find_leaves(
    code: Code,
    trees_at_once: int,
    rows_at_once: int,
    cells: Pointer,
    axes: Pointer,
    n_rows: Value,
    splits: Pointer,
    n_trees: Value,
    depth: Value,
    first_cell: Value,
) -> None:
    """Write each row's leaf in each tree to `cells` (n_trees×n_rows).

    `splits` is n_trees×2^depth×2. The leaves of all trees are numbered in turn from `first_cell`.
    Each step down a tree waits for the one before, so several descents are interleaved. There must
    be at least `trees_at_once` trees and `rows_at_once` rows.
    """
    n_leaves = 1 << depth
    with code.loop(0, n_trees, trees_at_once) as tree, code.loop(0, n_rows, rows_at_once) as row:
        # The last group overlaps the one before it.
        first_tree = tree.at_most(n_trees - trees_at_once)
        first_row = row.at_most(n_rows - rows_at_once)
        trees = [first_tree + i for i in range(trees_at_once)]
        tree_splits = [splits + number * n_leaves * 2 for number in trees]
        row_bins = axes + first_row
        descents = list(product(range(trees_at_once), range(rows_at_once)))

        nodes = [code.integer(1)] * len(descents)
        with code.loop(0, depth, carried=nodes):
            for k, (i, j) in enumerate(descents):
                nodes[k] = child_node(nodes[k], tree_splits[i], row_bins + j, n_rows)
        for node, (i, j) in zip(nodes, descents, strict=True):
            # A tree's first leaf is its node n_leaves.
            cells[trees[i] * n_rows + first_row + j] = node + first_cell + (trees[i] - 1) * n_leaves


# Grids. Most of a grid's boxes are empty, so those that hold rows are kept in a hash table.


def hash_cells(
    code: Code, keys: Pointer, axes: Pointer, n_rows: Value, terms: Pointer, n_terms: Value
) -> None:
    """Write to `keys` (int64) a hash of each row's cell, in the grid that has these terms."""
    with code.loop(0, n_rows) as row:
        keys[row] = 1
    with code.loop(0, n_terms * _TERM_SIZE, _TERM_SIZE) as term:
        bins = axes + terms[term] * n_rows
        shift = terms[term + 1]
        n_dropped = terms[term + 2]
        with code.loop(0, n_rows) as row:
            key = keys[row]
            interval = (bins[row] + shift).unsigned_shift(n_dropped)
            keys[row] = (key + interval) * _HASH_MULTIPLIER


def _find_slot(
    code: Code, key: Value, slots: Pointer, slot_bits: Value, cell_keys: Pointer
) -> Value:
    """Return the slot that holds this key's cell, or else the empty slot where it would go.

    The search is by linear probing, from the slot that a hash of the key names. It ends only if
    the table has an empty slot.
    """
    mask = (1 << slot_bits) - 1

    def holds_another_key(slot: Value) -> Value:
        cell = slots[slot & mask]
        return (cell != 0) & (cell_keys[cell] != key)

    # A grid that runs out of room keeps its smallest keys, whose own top bits would all be alike.
    first_slot = (key * _HASH_MULTIPLIER).unsigned_shift(64 - slot_bits)
    return code.count_while(first_slot, holds_another_key) & mask


def number_cells(
    code: Code,
    cells: Pointer,
    keys: Pointer,
    n_rows: Value,
    slots: Pointer,
    slot_bits: Value,
    cell_keys: Pointer,
    last_cell: Pointer,
) -> None:
    """Insert the keys in a hash table, and write each one's cell number to `cells`.

    Each of the 2^slot_bits `slots` holds a cell number, or 0 if it is empty. A new key takes the
    number after `last_cell[0]`, which counts up, and is recorded at that index of `cell_keys`.
    """
    with code.loop(0, n_rows) as row:
        slot = _find_slot(code, keys[row], slots, slot_bits, cell_keys)
        with code.when(slots[slot] < 1):
            last_cell[0] += 1
            new_cell = last_cell[0]
            key = keys[row]
            slots[slot] = new_cell
            cell_keys[last_cell[0]] = key
        cells[row] = slots[slot]


def find_cells(
    code: Code,
    cells: Pointer,
    axes: Pointer,
    n_rows: Value,
    terms: Pointer,
    layout: Pointer,
    n_grids: Value,
    slots: Pointer,
    cell_keys: Pointer,
    keys: Pointer,
) -> None:
    """Write each row's cell in each grid to `cells` (n_grids×n_rows), or 0 for an unknown cell.

    `terms` and `slots` hold those of all the grids, and each grid's row of `layout` says where its
    own are. The hash tables are those of `number_cells`. `keys` is workspace for n_rows int64.
    """
    with code.loop(0, n_grids) as grid:
        first_term, n_terms, first_slot, slot_bits = (
            layout[grid * _LAYOUT_SIZE + i] for i in range(_LAYOUT_SIZE)
        )
        hash_cells(code, keys, axes, n_rows, terms + first_term * _TERM_SIZE, n_terms)
        grid_slots = slots + first_slot
        grid_cells = cells + grid * n_rows
        with code.loop(0, n_rows) as row:
            slot = _find_slot(code, keys[row], grid_slots, slot_bits, cell_keys)
            grid_cells[row] = grid_slots[slot]


# Sums over cells, of trees and grids alike.


def gather(
    code: Code,
    n_outputs: int,
    scores: Pointer,
    values: Pointer,
    cells: Pointer,
    n_rows: Value,
    n_partitions: Value,
) -> None:
    """Add values[cells[partition, row]] to scores[row], for each partition and row.

    `scores` is n_rows×n_outputs, and `values` is n_cells×n_outputs.
    """
    with code.loop(0, n_partitions) as partition, code.loop(0, n_rows) as row:
        row_scores = scores + row * n_outputs
        cell_values = values + cells[partition * n_rows + row] * n_outputs
        for output in range(n_outputs):
            row_scores[output] += cell_values[output]


def scatter(
    code: Code,
    width: int,
    sums: Pointer,
    entries: Pointer,
    cells: Pointer,
    n_rows: Value,
    n_partitions: Value,
    ranges: Pointer,
    n_ranges: Value,
) -> None:
    """Add entries[row] to sums[cells[partition, row]], for each partition and each row in `ranges`.

    `entries` is n_rows×width, and `sums` is n_cells×width. This is the transpose of `gather`.
    """
    with (
        code.loop(0, n_partitions) as partition,
        loop_over_ranges(code, ranges, n_ranges) as row,
    ):
        row_entries = entries + row * width
        cell_sums = sums + cells[partition * n_rows + row] * width
        for column in range(width):
            cell_sums[column] += row_entries[column]


def tally(
    code: Code,
    sums: Pointer,
    gradients: Pointer,
    hessians: Pointer,
    cells: Pointer,
    ranges: Pointer,
    n_ranges: Value,
) -> None:
    """Add to `sums` (n_cells×4) each cell's gradients, Hessians, squared gradients and count."""
    with loop_over_ranges(code, ranges, n_ranges) as row:
        cell_sums = sums + cells[row] * _N_CELL_SUMS
        gradient = gradients[row]
        terms: list[Value | float] = [gradient, hessians[row], gradient * gradient, 1.0]
        for column, term in enumerate(terms):
            cell_sums[column] += term


def left_out_gains(
    code: Code, n_penalties: int, gains: Pointer, penalties: Pointer, sums: Pointer, n_cells: Value
) -> None:
    """Write, for each L2 penalty, twice the leave-one-out reduction of the loss by a partition.

    Each row takes the Newton step that is fitted to the other rows of its cell, with the cell's
    mean Hessian for every row. A cell of n rows has the sums G, H and Q of `tally`. With
    R = H (n - 1) / n, it gains, to second order,

        2 (G² - Q) / (R + penalty) - (H / n) ((n - 2) G² + Q) / (R + penalty)².
    """
    totals = [code.real(0.0)] * n_penalties
    with code.loop(0, n_cells, carried=totals) as cell:
        G, H, Q, n = (sums[cell * _N_CELL_SUMS + i] for i in range(_N_CELL_SUMS))
        mean_hessian = H / n.at_least(1.0)
        # The count is a float, and a cell of fewer than two rows gains nothing.
        has_other_rows = n > 1.5
        linear = has_other_rows.select((G * G - Q) * 2.0, 0.0)
        quadratic = has_other_rows.select(mean_hessian * ((n - 2.0) * G * G + Q), 0.0)
        for i in range(n_penalties):
            inverse = 1.0 / (H - mean_hessian + penalties[i])
            totals[i] += inverse * (linear - quadratic * inverse)
    for i, total in enumerate(totals):
        gains[i] = total
