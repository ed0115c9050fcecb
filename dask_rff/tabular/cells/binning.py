"""The compiled loop behind `Axes`, in the kernel language of docs/kernels.md."""

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value

# The kinds of `Axis`. A layout gives each by its position here.
AXIS_KINDS = ("ranked", "ordered", "exact")
# The integers in one row of a layout.
_LAYOUT_SIZE = 4
# Every axis goes through this many rows in turn, which stay in the processor's cache.
_ROWS_PER_BATCH = 256


def find_bins(
    code: Code,
    binned: Pointer,
    X: Pointer,
    n_rows: Value,
    width: Value,
    layout: Pointer,
    n_axes: Value,
    knots: Pointer,
    bins: Pointer,
) -> None:
    """Write the bin of each row of X (n_rows×width) on each axis to `binned` (n_axes×n_rows).

    A row of `layout` has an axis's column, its kind, the position of its first knot, and its number
    of knots. Each axis's knots are followed by infinity, so that it has as many entries as bins.
    """
    with code.loop(0, n_rows, _ROWS_PER_BATCH) as start, code.loop(0, n_axes) as axis:
        column, kind, first, n_knots = (
            layout[axis * _LAYOUT_SIZE + i] for i in range(_LAYOUT_SIZE)
        )
        n_steps = code.count_while(0, lambda bits: n_knots.unsigned_shift(bits) > 0)
        with code.loop(start, (start + _ROWS_PER_BATCH).at_most(n_rows)) as row:
            value = X[row * width + column]
            position = _count_below(code, value, knots + first, n_knots, n_steps)
            is_unknown = (kind == AXIS_KINDS.index("ordered")) & (knots[first + position] != value)
            binned[axis * n_rows + row] = bins[first + is_unknown.select(n_knots, position)]
            with code.when(kind == AXIS_KINDS.index("exact")):
                binned[axis * n_rows + row] = value.to_int64()


def _count_below(code: Code, value: Value, knots: Pointer, n_knots: Value, n_bits: Value) -> Value:
    """Return how many sorted knots are below the value, by a binary search without branches."""
    count = [code.integer(0)]
    with code.loop(0, n_bits, carried=count) as bit:
        # This may reach the final infinity, which is below no value.
        candidate = (count[0] + (1 << (n_bits - 1 - bit))).at_most(n_knots + 1)
        count[0] = (knots[candidate - 1] < value).select(candidate, count[0])
    return count[0]
