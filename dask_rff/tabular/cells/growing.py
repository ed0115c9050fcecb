"""The compiled loop that grows one tree of gradient boosting, level by level, from histograms.

It is written in the kernel language of docs/kernels.md, and `trees.py` calls it. `compiled.py`
describes the arrays of axes, splits and ranges.
"""

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value
from dask_rff.tabular.cells.compiled import BINS, BITS, child_node, loop_over_ranges

# One sweep over the rows fills the histograms of this many axes. Rows with equal values wait for
# each other's sums, and the other axes fill that time. One scan then searches all of them.
AXES_PER_SWEEP = 4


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
    """Choose the splits of a tree on the rows in `ranges`.

    `derivatives` is n_rows×2: each row's gradient and Hessian.
    Each level tries its row of `candidate_axes` (depth×n_candidates). The bins of an axis are first
    coarsened: they move up by a fraction `shifts` / `BINS` of a coarse bin, and lose the level's
    `dropped_bits`. `limits` is as in `_best_splits`. `histograms` and `nodes` are workspace.

    A node's entries of `gains` and `splits` are replaced wherever a split gains more, so the caller
    initialises both.
    """
    with loop_over_ranges(code, ranges, n_ranges) as row:
        nodes[row] = 1
    with code.loop(0, depth) as level:
        # The level's nodes are n_nodes to 2 n_nodes - 1.
        n_nodes = 1 << level
        n_dropped = dropped_bits[level]
        # The shift can move a row into one more coarse bin.
        n_bins = code.integer(BINS).unsigned_shift(n_dropped) + 1

        def try_candidates(first: Value, count: int) -> None:
            tried_axes = [candidate_axes[first + i] for i in range(count)]
            offsets = [shifts[first + i].unsigned_shift(BITS - n_dropped) for i in range(count)]
            # The histograms are n_nodes×n_bins×count×2, with sums of gradients and of Hessians.
            bin_size = 2 * count
            node_size = n_bins * bin_size
            # Where the histogram of node 0 would be, so that a node's number can index them.
            by_node = histograms - n_nodes * node_size

            code.lanes = bin_size
            with code.loop(0, n_nodes * node_size, bin_size) as entry:
                code.store(histograms + entry, code.zeros(histograms))

            code.lanes = 2
            columns = [axes + axis * n_rows for axis in tried_axes]
            with loop_over_ranges(code, ranges, n_ranges) as row:
                histogram = by_node + nodes[row] * node_size
                pair = code.load(derivatives + row * 2)
                for i in range(count):
                    coarse_bin = (columns[i][row] + offsets[i]).unsigned_shift(n_dropped)
                    sums = histogram + coarse_bin * bin_size + 2 * i
                    code.store(sums, code.load(sums) + pair)

            code.lanes = bin_size
            with code.loop(n_nodes, n_nodes * 2) as node:
                histogram = by_node + node * node_size
                best_gains, best_bins = _best_splits(code, histogram, n_bins, limits)
                # The histogram has served, so its first two bins pass the vectors' lanes on.
                code.store(histogram, best_gains)
                code.store(histogram + bin_size, best_bins)
                for i in range(count):
                    with code.when(histogram[2 * i] > gains[node]):
                        gains[node] = histogram[2 * i]
                        splits[node * 2] = tried_axes[i]
                        last_left = histogram[bin_size + 2 * i].to_int64()
                        # The last of the original bins that falls in that coarse bin.
                        splits[node * 2 + 1] = ((last_left + 1) << n_dropped) - offsets[i] - 1

        start = level * n_candidates
        middle = start + n_candidates // AXES_PER_SWEEP * AXES_PER_SWEEP
        with code.loop(start, middle, AXES_PER_SWEEP) as candidate:
            try_candidates(candidate, AXES_PER_SWEEP)
        with code.loop(middle, start + n_candidates) as candidate:
            try_candidates(candidate, 1)
        with code.when(level + 1 < depth), loop_over_ranges(code, ranges, n_ranges) as row:
            nodes[row] = child_node(nodes[row], splits, axes + row, n_rows)


def _best_splits(
    code: Code, histogram: Pointer, n_bins: Value, limits: Pointer
) -> tuple[Value, Value]:
    """Return the largest gain of a split of one node on each axis, and the last bin to its left.

    A bin is one vector, with each axis's sum of gradients G in an even lane and its sum of Hessians
    H in the next. The results are in the even lanes.

    `limits` holds the L2 penalty λ, and the H that each child must exceed. A node scores
    G² / (H + λ). The gain is the children's scores minus the parent's, as in XGBoost (Chen and
    Guestrin 2016). It is at most 0 if no split is allowed.
    """
    penalty = code.broadcast(limits)
    min_child_hessian = code.broadcast(limits + 1)
    zero = code.zeros(histogram)

    totals = [zero]
    with code.loop(0, n_bins, carried=totals) as b:
        totals[0] += code.load(histogram + b * code.lanes)
    [G] = totals
    H = code.swap_pairs(G)

    state = [zero, zero, zero]
    with code.loop(0, n_bins, carried=state) as b:
        G_left, best_score, best_bin = state
        G_left += code.load(histogram + b * code.lanes)
        H_left = code.swap_pairs(G_left)
        G_right = G - G_left
        H_right = H - H_left
        # The children's scores are put over a common denominator, to save a division.
        left_denominator = H_left + penalty
        right_denominator = H_right + penalty
        numerator = G_left * G_left * right_denominator + G_right * G_right * left_denominator
        score = numerator / (left_denominator * right_denominator)
        is_allowed = (H_left > min_child_hessian) & (H_right > min_child_hessian)
        is_best = is_allowed & (score > best_score)
        this_bin = code.splat(b.to_float64())
        state[:] = [G_left, is_best.select(score, best_score), is_best.select(this_bin, best_bin)]
    _, best_score, best_bin = state
    return best_score - G * G / (H + penalty), best_bin
