"""Compiled loops that compute a feature matrix, for the Fourier and landmark feature maps.

A *kernel* here is a compiled routine, not a statistical kernel. These ones serve
`RandomFourierFeatures` and `NystromFeatures`, whose features approximate a statistical kernel.

The feature of a row x and a point w (a frequency or a landmark) is

    function(offset + Σₖ term(xₖ, wₖ)) - shift.

The sum has the structure of a matrix product, and is organised as BLAS organises one. The points
are held in *panels*: bands of columns that are one vector wide, so that memory is read in order.
A *tile* is the sums of `TILE_ROWS` rows with one panel, which stay in registers until the function
has been applied to them.

D is the number of features.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dask_rff.numerics.simd.code import CACHE_LINE_BYTES, Code
from dask_rff.numerics.simd.compiler import lanes, run
from dask_rff.numerics.simd.functions import Function, cosine_and_sine
from dask_rff.numerics.simd.values import Pointer, Value
from dask_rff.utils.arrays import Array

# What is summed over the columns of a row x and a point w: x·w, (x - w)² or |x - w|.
Term: TypeAlias = Literal["product", "square", "absolute"]

# Six vectors fill 24 of the 32 registers of AVX-512 or Arm, and 12 of the 16 of AVX2.
TILE_ROWS = 6
# The bytes of panels that are expected to stay in a core's own (L2) cache. A heuristic.
CACHE_BYTES = 640 * 2**10
# With fewer rows than this, tiles have one row, since a full one would be mostly padding.
_MIN_ROWS_FOR_FULL_TILE = 3
# If the panels do not all fit in the cache, each serves this many tiles in turn. A heuristic.
_TILES_PER_PANEL = 8
# Packing prefetches this many rows ahead. A heuristic.
_PREFETCH_ROWS = 4


@dataclass(frozen=True, eq=False)
class Panels:
    """A matrix of p×`width`, as `values` of n_panels×p×lanes. The last panel ends in zeros."""

    values: Array
    width: int

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike) -> Self:
        """Copy a matrix into panels of this type."""
        n_rows, width = matrix.shape
        values = empty_panels(n_rows, width, dtype)
        run(pack_panels, (), np.ascontiguousarray(matrix, values.dtype), values, n_rows, width)
        return cls(values, width)


def fill_features(
    function: Function,
    term: Term,
    X: Array,
    points: Panels,
    offset: Array,
    shift: Array | None,
    out: Array,
) -> None:
    """Write function(offset + Σ term(x, w)) - shift to `out`, for each row x and point w.

    X is n×p, `points` is p×M, and `offset` has M entries. `out` is n×D and `shift` has D entries,
    where D is M, or 2M for `cosine_and_sine`. All but `shift` have the dtype of `out`.
    """
    n_rows, n_columns = X.shape
    require_array(X, (len(out), points.values.shape[1]), out.dtype)
    require_array(points.values, points.values.shape, out.dtype)
    shift = _check_output(function, offset, shift, out, points.width)

    tile_rows = 1 if n_rows < _MIN_ROWS_FOR_FULL_TILE else TILE_ROWS
    fits_in_cache = points.values.nbytes <= CACHE_BYTES
    group_rows = TILE_ROWS if fits_in_cache else TILE_ROWS * _TILES_PER_PANEL
    run(
        _fill_features,
        (function, term, tile_rows),
        out,
        X,
        points.values,
        offset,
        shift,
        n_rows,
        n_columns,
        points.width,
        out.shape[1],
        group_rows,
    )


def finish_features(function: Function, offset: Array, shift: Array | None, out: Array) -> None:
    """As `fill_features`, when the first M columns of `out` already hold the sums of terms."""
    n_points = len(offset)
    shift = _check_output(function, offset, shift, out, n_points)
    run(_finish_features, (function,), out, offset, shift, len(out), n_points, out.shape[1])


def require_array(array: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise unless an array is exactly as a kernel expects it, since kernels check no index."""
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(
            f"Expected a C-ordered {dtype} array of shape {shape}, got a {array.dtype} array of "
            f"shape {array.shape} with strides {array.strides}."
        )


def empty_panels(n_rows: int, n_columns: int, dtype: DTypeLike) -> Array:
    """Allocate the panels of a matrix. They start on a cache line, so no register straddles two."""
    n_lanes = lanes(dtype)
    shape = (math.ceil(n_columns / n_lanes), n_rows, n_lanes)
    size = math.prod(shape)
    element_bytes = np.dtype(dtype).itemsize
    buffer = np.empty(size + CACHE_LINE_BYTES // element_bytes, dtype)
    bytes_to_next_line = -buffer.ctypes.data % CACHE_LINE_BYTES
    start = bytes_to_next_line // element_bytes
    return buffer[start : start + size].reshape(shape)


def _check_output(
    function: Function, offset: Array, shift: Array | None, out: Array, n_points: int
) -> Array:
    """Check the shapes on the output's side. Return the shift in its dtype, with zeros for None."""
    n_features = 2 * n_points if function is cosine_and_sine else n_points
    shift = np.zeros(n_features, out.dtype) if shift is None else shift.astype(out.dtype)
    require_array(out, (len(out), n_features), out.dtype)
    require_array(offset, (n_points,), out.dtype)
    require_array(shift, (n_features,), out.dtype)
    return shift


# The rest of this file is in the kernel language of docs/kernels.md.


def pack_panels(
    code: Code, matrix: Pointer, panels: Pointer, n_rows: Value, n_columns: Value
) -> None:
    """Copy a matrix into panels."""
    with code.loop(0, n_rows) as row, code.loop(0, n_columns, code.lanes) as column:
        code.prefetch(matrix + ((row + _PREFETCH_ROWS) * n_columns + column))
        vector = code.load(matrix + (row * n_columns + column), stop=n_columns - column)
        code.store(panels + (column * n_rows + row * code.lanes), vector)


def _fill_features(
    code: Code,
    function: Function,
    term: Term,
    tile_rows: int,
    out: Pointer,
    X: Pointer,
    panels: Pointer,
    offset: Pointer,
    shift: Pointer,
    n_rows: Value,
    n_columns: Value,
    n_points: Value,
    n_features: Value,
    group_rows: Value,
) -> None:
    """Compute the features tile by tile. Each panel serves `group_rows` rows before the next."""
    with (
        code.loop(0, n_rows, group_rows) as group_start,
        code.loop(0, n_points, code.lanes) as point,
        code.loop(group_start, (group_start + group_rows).at_most(n_rows), tile_rows) as tile_start,
    ):
        # A tile that extends beyond the last row computes that row again.
        rows = [(tile_start + i).at_most(n_rows - 1) for i in range(tile_rows)]
        n_points_left = n_points - point
        sums = [code.load(offset + point, stop=n_points_left)] * tile_rows
        panel = panels + point * n_columns
        for row in rows:
            code.prefetch(out + (row * n_features + point))

        x_rows = [X + row * n_columns for row in rows]
        with code.loop(0, n_columns, carried=sums) as column:
            w = code.load(panel + column * code.lanes)
            for i, x_row in enumerate(x_rows):
                sums[i] = _add_term(term, code.broadcast(x_row + column), w, sums[i])

        features = [function(total) for total in sums]
        for row, bands in zip(rows, features, strict=True):
            _store_features(code, bands, out + row * n_features, shift, point, n_points)


def _add_term(term: Term, x: Value, w: Value, total: Value) -> Value:
    """Return total + term(x, w)."""
    if term == "product":
        return x.fma(w, total)
    difference = x - w
    if term == "square":
        return difference.fma(difference, total)
    return total + abs(difference)


def _finish_features(
    code: Code,
    function: Function,
    out: Pointer,
    offset: Pointer,
    shift: Pointer,
    n_rows: Value,
    n_points: Value,
    n_features: Value,
) -> None:
    """Replace the sums in `out` with features."""
    with code.loop(0, n_rows) as row, code.loop(0, n_points, code.lanes) as point:
        out_row = out + row * n_features
        n_points_left = n_points - point
        sums = code.load(out_row + point, stop=n_points_left)
        offsets = code.load(offset + point, stop=n_points_left)
        _store_features(code, function(sums + offsets), out_row, shift, point, n_points)


def _store_features(
    code: Code, bands: list[Value], out_row: Pointer, shift: Pointer, point: Value, n_points: Value
) -> None:
    """Write features minus their shift, a vector in each band of `n_points` columns."""
    for band, features in enumerate(bands):
        column = point + n_points * band
        n_points_left = n_points - point
        destination = out_row + column
        shifted = features - code.load(shift + column, stop=n_points_left)
        code.store(destination, shifted, stop=n_points_left)
