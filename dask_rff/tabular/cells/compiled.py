"""Compiled loops over the cells of trees and grids: growing, hashing, gathering and scattering.

`axes` is int32, with a row for each axis and a column for each row of the table. A ranked axis
holds bins from 0 to `BINS` - 1. `ranges` lists pairs of start and stop among the table's rows.
Nothing here checks an index, so only `solvers.grids` calls it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from dask_rff.numerics.simd.compiler import Code, Value

BITS = 10
BINS = 2**BITS
# An odd number whose bits look random: 2⁶⁴ over the golden ratio, as a signed integer.
_MIXER = 0x9E3779B97F4A7C15 - 2**64
# The numbers that describe one axis of a grid: the axis, its shift, and the low bits that it drops.
TERM_SIZE = 3


@contextmanager
def _rows_in(code: Code, ranges: Value, n_ranges: Value) -> Iterator[Value]:
    with code.loop(0, n_ranges) as r, code.loop(ranges[r * 2], ranges[r * 2 + 1]) as row:
        yield row


def grow(code: Code, *arguments: Value) -> None:
    """Grow a tree level by level, on the slopes and curvatures of the rows in `ranges`.

    Node k has the children 2k and 2k + 1, and `splits` gets its axis and its last bin to the left.
    Each level tries `n_tried` axes, whose bins are shifted and then joined by dropping low bits.
    """
    slopes, curvatures, axes, n_rows, ranges, n_ranges, depth, *rest = arguments
    tried, n_tried, shifts, dropped, limits, sums, gains, splits, nodes = rest
    with code.loop(0, n_rows) as row:
        nodes[row] = 1
    with code.loop(0, depth) as level:
        first, bits = code.integer(1) << level, dropped[level]
        width = (code.integer(BINS) >> bits) + 1
        with code.loop(level * n_tried, (level + 1) * n_tried) as turn:
            axis, shift = tried[turn], shifts[turn] >> (code.integer(BITS) - bits)
            with code.loop(0, first * width * 2) as entry:
                sums[entry] = 0.0
            bins, own = axes + axis * n_rows, sums + (code.integer(0) - first * width * 2)
            with _rows_in(code, ranges, n_ranges) as row:
                entry = (nodes[row] * width + ((bins[row] + shift) >> bits)) * 2
                own[entry] += slopes[row]
                own[entry + 1] += curvatures[row]
            with code.loop(first, first * 2) as node:
                gain, last = _best_cut(code, own + node * width * 2, width, limits)
                with code.when(gains[node] < gain):
                    gains[node], splits[node * 2] = gain, axis
                    splits[node * 2 + 1] = ((last + 1) << bits) - shift - 1
        _step_down(code, axes, n_rows, splits, nodes)


def _best_cut(code: Code, sums: Value, width: Value, limits: Value) -> tuple[Value, Value]:
    """Return the largest gain of a cut in this histogram, and the last bin to its left."""
    penalty, least, zero = limits[0], limits[1], code.number(0.0)
    total = [zero, zero]
    with code.loop(0, width, carried=total) as b:
        total[:] = total[0] + sums[b * 2], total[1] + sums[b * 2 + 1]
    (G, H), state = total, [zero, zero, zero, code.integer(0)]
    with code.loop(0, (least * 2.0 > H).choose(code.integer(0), width), carried=state) as b:
        left_g, left_h = state[0] + sums[b * 2], state[1] + sums[b * 2 + 1]
        right_g, right_h = G - left_g, H - left_h
        left, right = left_h + penalty, right_h + penalty
        gain = (left_g * left_g * right + right_g * right_g * left) / (left * right)
        is_best = (state[2] < gain) & (least < left_h) & (least < right_h)
        state[:] = left_g, left_h, is_best.choose(gain, state[2]), is_best.choose(b, state[3])
    return state[2] - G * G / (H + penalty), state[3]


def _step_down(code: Code, axes: Value, n_rows: Value, splits: Value, nodes: Value) -> None:
    with code.loop(0, n_rows) as row:
        node = nodes[row] * 2
        nodes[row] = node + (splits[node + 1] < axes[splits[node] * n_rows + row]).counted()


def find_leaves(code: Code, *arguments: Value) -> None:
    """Write, for each tree and row, the number of its leaf among those of all the trees."""
    cells, axes, n_rows, splits, n_trees, depth, offset = arguments
    with code.loop(0, n_trees) as tree:
        nodes, size = cells + tree * n_rows, code.integer(1) << depth
        with code.loop(0, n_rows) as row:
            nodes[row] = 1
        with code.loop(0, depth):
            _step_down(code, axes, n_rows, splits + tree * size * 2, nodes)
        with code.loop(0, n_rows) as row:
            nodes[row] += offset + (tree - 1) * size


def hash_cells(code: Code, *arguments: Value) -> None:
    """Write a 64-bit key for the cell of each row, in the grid that these terms describe."""
    keys, axes, n_rows, terms, n_terms = arguments
    with code.loop(0, n_rows) as row:
        keys[row] = 1
    with code.loop(0, n_terms * TERM_SIZE, TERM_SIZE) as term:
        bins, shift, bits = axes + terms[term] * n_rows, terms[term + 1], terms[term + 2]
        with code.loop(0, n_rows) as row:
            keys[row] = (keys[row] + ((bins[row] + shift) >> bits)) * _MIXER


def _slot(code: Code, key: Value, slots: Value, bits: Value, known: Value) -> Value:
    """Return the slot that holds this key's cell, or else the empty one where it would go."""
    mask = (code.integer(1) << bits) - 1

    def is_taken_by_another(slot: Value) -> Value:
        cell = slots[slot & mask]
        return cell.differs(0) & known[cell].differs(key)

    return code.first_from(key >> (code.integer(64) - bits), is_taken_by_another) & mask


def number_cells(code: Code, *arguments: Value) -> None:
    """Give each new key the next cell after `count`, and write the cell of every key.

    `slots` is a hash table of 2^bits cells, in which 0 is empty, and `known` has each cell's key.
    """
    cells, keys, n_rows, slots, bits, known, count = arguments
    with code.loop(0, n_rows) as row:
        slot = _slot(code, keys[row], slots, bits, known)
        with code.when(slots[slot] < 1):
            count[0] += 1
            slots[slot], known[count[0]] = count[0], keys[row]
        cells[row] = slots[slot]


def find_cells(code: Code, *arguments: Value) -> None:
    """Write the cell of each row in each grid, or 0 if it is in none that the grid has.

    A row of `layout` has a grid's first term, its number of terms, its first slot and their bits.
    """
    cells, axes, n_rows, terms, layout, n_grids, slots, known, keys = arguments
    with code.loop(0, n_grids) as grid:
        first, n_terms, start, bits = (layout[grid * 4 + i] for i in range(4))
        hash_cells(code, keys, axes, n_rows, terms + first * TERM_SIZE, n_terms)
        own, found = slots + start, cells + grid * n_rows
        with code.loop(0, n_rows) as row:
            found[row] = own[_slot(code, keys[row], own, bits, known)]


def gather(code: Code, n_outputs: int, *arguments: Value) -> None:
    """Add the values of its cell in each partition to each row's scores."""
    scores, values, cells, n_rows, n_partitions = arguments
    with code.loop(0, n_partitions) as partition, code.loop(0, n_rows) as row:
        own, cell = scores + row * n_outputs, values + cells[partition * n_rows + row] * n_outputs
        for output in range(n_outputs):
            own[output] += cell[output]


def scatter(code: Code, width: int, *arguments: Value) -> None:
    """Add the entries of each row in `ranges` to the sums of its cell in each partition."""
    sums, entries, cells, n_rows, n_partitions, ranges, n_ranges = arguments
    with code.loop(0, n_partitions) as partition, _rows_in(code, ranges, n_ranges) as row:
        own, cell = entries + row * width, sums + cells[partition * n_rows + row] * width
        for entry in range(width):
            cell[entry] += own[entry]


def tally(code: Code, *arguments: Value) -> None:
    """Add up the slopes, the curvatures, the squared slopes and the number of rows in each cell."""
    sums, slopes, curvatures, cells, ranges, n_ranges = arguments
    with _rows_in(code, ranges, n_ranges) as row:
        cell, slope = sums + cells[row] * 4, slopes[row]
        for entry, value in enumerate([slope, curvatures[row], slope * slope, 1.0]):
            cell[entry] += value


def left_out_gains(code: Code, n_penalties: int, *arguments: Value) -> None:
    """For each penalty, write twice the fall in the loss if each row gets its cell's other rows.

    A cell of n rows has the sums G, H and Q of `tally`. With R = H (n - 1) / n, it gains
    2 (G² - Q) / (R + penalty) - (H / n) ((n - 2) G² + Q) / (R + penalty)².
    """
    gains, penalties, sums, n_cells = arguments
    totals = [code.number(0.0)] * n_penalties
    with code.loop(0, n_cells, carried=totals) as cell:
        G, H, Q, n = (sums[cell * 4 + i] for i in range(4))
        mean, is_shared = H / n.at_least(1.0), n.like(1.5) < n
        linear = is_shared.choose((G * G - Q) * 2.0, 0.0)
        square = is_shared.choose(mean * ((n - 2.0) * G * G + Q), 0.0)
        for i in range(n_penalties):
            inverse = H.like(1.0) / (H - mean + penalties[i])
            totals[i] += inverse * (linear - square * inverse)
    for i, total in enumerate(totals):
        gains[i] = total
