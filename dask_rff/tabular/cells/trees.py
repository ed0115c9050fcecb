"""One regression tree of Newton boosting: its splits by histograms, and its leaves' values.

A tree is complete, and is grown level by level. With G and H the sums of the rows' gradients and
Hessians in a node, a split maximises the sum of G² / (H + penalty) over the two children (Chen
and Guestrin 2016).

`boosting.py` and `refit.py` call these for the self-tuning models. An *axis* is a binned column
(`axes.py`), and there are n rows and P outputs.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import growing
from dask_rff.tabular.cells.compiled import BINS, BITS
from dask_rff.tabular.cells.lookup import add_to_cells, find_leaves
from dask_rff.utils.arrays import Array

# Each level tries a random half of the axes, within these bounds. The upper one bounds the time.
_MIN_AXES_TRIED = 3
_MAX_AXES_TRIED = 40
# The L2 penalty on a node's value, in units of a row's mean Hessian. A heuristic.
_PENALTY_ROWS = 5.0
# A child needs more Hessian than this many average rows have, so at least three such rows.
_MIN_CHILD_ROWS = 2.5
# A histogram has about one bin for every 2³ rows of its node, and never fewer than 2³ bins.
_ROWS_PER_BIN_BITS = 3
_MIN_HISTOGRAM_BITS = 3
# The nodes of the first four levels, whose axes are offered to the search for grids.
_TOP_NODES = slice(1, 16)
# Keeps a penalty positive where every Hessian is zero.
_TINY = 1e-12


class Tree(NamedTuple):
    """A tree as it was grown."""

    # 2^depth × 2, as one tree of `Cells.forests`. A node without a split sends every row left.
    splits: Array
    leaf_of_row: Array
    # The axes of the splits near the root, and their gains.
    top_axes: Array
    top_gains: Array


class AxisSampler:
    """Draws the axes that each level of a tree tries.

    If there are too many to try half of them, half of the chance goes by their gains so far. So the
    few that matter among hundreds are nearly always tried.
    """

    def __init__(self, n_axes: int, rng: np.random.RandomState) -> None:
        self._rng = rng
        self._gains = np.zeros(n_axes)
        self._n_wanted = min(n_axes, max(_MIN_AXES_TRIED, math.ceil(n_axes / 2)))

    def draw(self, depth: int) -> Array:
        """Return depth × tried axes, drawn without replacement by exponential keys."""
        keys = self._rng.standard_exponential((depth, len(self._gains)))
        if self._n_wanted > _MAX_AXES_TRIED:
            keys /= self._gains + self._gains.mean() + _TINY
        return keys.argsort(axis=1)[:, : min(self._n_wanted, _MAX_AXES_TRIED)].copy()

    def record(self, tree: Tree) -> None:
        np.add.at(self._gains, tree.top_axes, tree.top_gains)


def grow_tree(
    binned: Array,
    tried_axes: Array,
    derivatives: Array,
    blocks: Array,
    rng: np.random.RandomState,
) -> Tree:
    """Grow a tree on a random half of these blocks of rows, and find the leaf of every row.

    `binned` is axes × n, and `tried_axes` has a row for each level. `derivatives` (n×2) has one
    output's weighted gradients and Hessians. `blocks` holds a start and a stop in each row.
    """
    drawn_blocks = blocks[rng.permutation(len(blocks))[: math.ceil(len(blocks) / 2)]]
    n_drawn_rows = int((drawn_blocks[:, 1] - drawn_blocks[:, 0]).sum())
    depth, n_tried = tried_axes.shape

    # A small node gets a coarse histogram, so that scanning it costs no more than filling it.
    # Random shifts move the coarse edges, so that over many trees every edge is tried.
    levels = np.arange(depth)
    histogram_bits = n_drawn_rows.bit_length() - levels - _ROWS_PER_BIN_BITS
    dropped_bits = BITS - np.clip(histogram_bits, _MIN_HISTOGRAM_BITS, BITS)
    shifts = rng.randint(BINS, size=tried_axes.shape, dtype=np.int64)
    bins_per_level = ((BINS >> dropped_bits) + 1) << levels
    histograms = np.empty(2 * growing.AXES_PER_SWEEP * int(bins_per_level.max()))

    mean_hessian = max(derivatives[:, 1].mean(), _TINY)
    limits = mean_hessian * np.array([_PENALTY_ROWS, _MIN_CHILD_ROWS])
    splits = np.zeros((2**depth, 2), np.int32)
    splits[:, 1] = BINS
    gains = np.zeros(2**depth)
    node_of_row = np.empty(len(derivatives), np.int32)
    rows = derivatives, binned, len(derivatives), drawn_blocks, len(drawn_blocks)
    candidates = tried_axes, n_tried, shifts, dropped_bits
    results = gains, splits, node_of_row
    run(growing.grow, (), *rows, depth, *candidates, limits, histograms, *results)

    [leaf_of_row] = find_leaves(binned, splits[None])
    is_split = gains[_TOP_NODES] > 0
    return Tree(splits, leaf_of_row, splits[_TOP_NODES, 0][is_split], gains[_TOP_NODES][is_split])


def leaf_values(derivatives: Array, leaf_of_row: Array, blocks: Array, n_leaves: int) -> Array:
    """Return each leaf's Newton step (leaves × P), from the rows in these blocks.

    `derivatives` is n×2×P: weighted gradients, and Hessians. A node's value is shrunk towards its
    parent's, and not towards 0: v = (penalty · v_parent - G) / (H + penalty).
    """
    n_outputs = derivatives.shape[2]
    leaf_sums = np.zeros((n_leaves, 2 * n_outputs))
    add_to_cells(leaf_sums, derivatives.reshape(len(derivatives), -1), leaf_of_row, blocks)
    sums_by_level = [leaf_sums]
    while len(sums_by_level[-1]) > 1:
        children = sums_by_level[-1]
        sums_by_level.append(children[::2] + children[1::2])

    n_rows = (blocks[:, 1] - blocks[:, 0]).sum()
    root_hessians = sums_by_level[-1][0, n_outputs:]
    penalty = _PENALTY_ROWS * root_hessians.mean() / n_rows + _TINY
    values = np.zeros((1, n_outputs))
    for sums in reversed(sums_by_level):
        parent_values = values.repeat(len(sums) // len(values), axis=0)
        values = (penalty * parent_values - sums[:, :n_outputs]) / (sums[:, n_outputs:] + penalty)
    return values
