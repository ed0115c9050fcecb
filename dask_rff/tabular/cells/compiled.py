"""Compiled loops that grow trees, find each row's cell in trees and grids, and sum over cells.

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
from typing import NamedTuple

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value

# The resolution of a ranked axis, in bits and in bins. A heuristic.
BITS = 10
BINS = 2**BITS
# One sweep over the rows fills the histograms of this many axes. Rows with equal values wait for
# each other's sums, and the other axes fill that time.
AXES_PER_SWEEP = 4
# The multiplier of Fibonacci hashing: 2⁶⁴ over the golden ratio, as a signed integer.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
# The integers in one term of a grid.
_TERM_SIZE = 3
# The integers in one row of the `layout` of `find_cells`.
_LAYOUT_SIZE = 4
# The sums that `tally` keeps for each cell.
_N_CELL_SUMS = 4


@contextmanager
def _loop_over_ranges(code: Code, ranges: Pointer, n_ranges: Value) -> Iterator[Value]:
    with code.loop(0, n_ranges) as i, code.loop(ranges[i * 2], ranges[i * 2 + 1]) as row:
        yield row


# Trees.


class _Candidate(NamedTuple):
    """An axis that one level of a tree tries."""

    axis: Value
    shift: Value
    # Where the histogram of node 0 would be, so that a node's number can index the histograms.
    by_node: Pointer


def grow(
    code: Code,
    derivatives: Pointer,
    axes: Pointer,
    n_rows: Value,
    ranges: Pointer,
    n_ranges: Value,
    depth: Value,
    candidate_axes: Pointer,
    n_candidates: Value,
    shifts: Pointer,
    dropped_bits: Pointer,
    limits: Pointer,
    histograms: Pointer,
    gains: Pointer,
    splits: Pointer,
    nodes: Pointer,
) -> None:
    """Grow one tree of gradient boosting, level by level, from histograms of the rows in `ranges`.

    `derivatives` is n_rows×2: each row's gradient and Hessian.
    Each level tries its row of `candidate_axes` (depth×n_candidates). The bins of an axis are first
    coarsened: they move up by a fraction `shifts` / `BINS` of a coarse bin, and lose the level's
    `dropped_bits`. `limits` is as in `_best_split`, and `histograms` is workspace.

    A node's entries of `gains` and `splits` are replaced wherever a split gains more, so the caller
    initialises both. `nodes` receives the leaf of every row, whether or not it is in `ranges`.
    """
    # A vector holds a gradient and a Hessian.
    code.lanes = 2
    with code.loop(0, n_rows) as row:
        nodes[row] = 1
    with code.loop(0, depth) as level:
        # The level's nodes are n_nodes to 2 n_nodes - 1.
        n_nodes = 1 << level
        n_dropped = dropped_bits[level]
        # The shift can move a row into one more coarse bin.
        n_bins = code.integer(BINS).unsigned_shift(n_dropped) + 1
        # An axis's histograms are n_nodes×n_bins×2, with sums of gradients and of Hessians.
        size = n_nodes * n_bins * 2

        def try_candidates(first: Value, count: int) -> None:
            tried = [
                _Candidate(
                    axis=candidate_axes[first + i],
                    shift=shifts[first + i].unsigned_shift(BITS - n_dropped),
                    by_node=histograms + (size * i - size),
                )
                for i in range(count)
            ]
            with code.loop(0, size * count, 2) as entry:
                code.store(histograms + entry, code.zeros(histograms))
            columns = [axes + candidate.axis * n_rows for candidate in tried]
            with _loop_over_ranges(code, ranges, n_ranges) as row:
                first_bin = nodes[row] * n_bins
                pair = code.load(derivatives + row * 2)
                for (_, shift, by_node), bins in zip(tried, columns, strict=True):
                    coarse_bin = (bins[row] + shift).unsigned_shift(n_dropped)
                    sums = by_node + (first_bin + coarse_bin) * 2
                    code.store(sums, code.load(sums) + pair)

            for axis, shift, by_node in tried:
                with code.loop(n_nodes, n_nodes * 2) as node:
                    gain, last_left = _best_split(code, by_node + node * n_bins * 2, n_bins, limits)
                    with code.when(gain > gains[node]):
                        gains[node] = gain
                        splits[node * 2] = axis
                        # The last of the original bins that falls in the coarse bin `last_left`.
                        splits[node * 2 + 1] = ((last_left + 1) << n_dropped) - shift - 1

        start = level * n_candidates
        middle = start + n_candidates // AXES_PER_SWEEP * AXES_PER_SWEEP
        with code.loop(start, middle, AXES_PER_SWEEP) as candidate:
            try_candidates(candidate, AXES_PER_SWEEP)
        with code.loop(middle, start + n_candidates) as candidate:
            try_candidates(candidate, 1)
        _descend_one_level(code, axes, n_rows, splits, nodes)


def _best_split(
    code: Code, histogram: Pointer, n_bins: Value, limits: Pointer
) -> tuple[Value, Value]:
    """Return the largest gain of a split of one node's histogram, and the last bin to its left.

    `limits` holds the L2 penalty λ, and the sum of Hessians that each child must exceed. For sums G
    of gradients and H of Hessians, a node scores G² / (H + λ). The gain is the children's scores
    minus the parent's, as in XGBoost (Chen and Guestrin 2016). It is at most 0 if no split is
    allowed.
    """
    penalty = limits[0]
    min_child_hessian = limits[1]
    zero = code.real(0.0)

    totals = [zero, zero]
    with code.loop(0, n_bins, carried=totals) as b:
        totals[0] += histogram[b * 2]
        totals[1] += histogram[b * 2 + 1]
    G, H = totals

    is_too_small = min_child_hessian * 2.0 > H
    n_bins_to_scan = is_too_small.select(code.integer(0), n_bins)
    state = [zero, zero, zero, code.integer(0)]
    with code.loop(0, n_bins_to_scan, carried=state) as b:
        G_left, H_left, best_score, best_bin = state
        G_left += histogram[b * 2]
        H_left += histogram[b * 2 + 1]
        G_right = G - G_left
        H_right = H - H_left
        # The children's scores are put over a common denominator, to save a division.
        left_denominator = H_left + penalty
        right_denominator = H_right + penalty
        numerator = G_left * G_left * right_denominator + G_right * G_right * left_denominator
        score = numerator / (left_denominator * right_denominator)
        is_best = (
            (score > best_score) & (H_left > min_child_hessian) & (H_right > min_child_hessian)
        )
        state[:] = [G_left, H_left, is_best.select(score, best_score), is_best.select(b, best_bin)]
    _, _, best_score, best_bin = state
    return best_score - G * G / (H + penalty), best_bin


def _descend_one_level(
    code: Code, axes: Pointer, n_rows: Value, splits: Pointer, nodes: Pointer
) -> None:
    """Move each row from its node to the child that the node's split sends it to."""
    with code.loop(0, n_rows) as row:
        # Twice a node's number is both its left child and the start of its row of `splits`.
        left_child = nodes[row] * 2
        last_left_bin = splits[left_child + 1]
        axis = splits[left_child]
        goes_right = axes[axis * n_rows + row] > last_left_bin
        nodes[row] = left_child + goes_right.to_indicator()


def find_leaves(
    code: Code,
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
    """
    with code.loop(0, n_trees) as tree:
        nodes = cells + tree * n_rows
        n_leaves = 1 << depth
        with code.loop(0, n_rows) as row:
            nodes[row] = 1
        with code.loop(0, depth):
            _descend_one_level(code, axes, n_rows, splits + tree * n_leaves * 2, nodes)
        # A tree's first leaf is its node n_leaves.
        with code.loop(0, n_rows) as row:
            nodes[row] += first_cell + (tree - 1) * n_leaves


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
        _loop_over_ranges(code, ranges, n_ranges) as row,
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
    with _loop_over_ranges(code, ranges, n_ranges) as row:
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
