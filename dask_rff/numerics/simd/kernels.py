"""Features, a tile of six vectors at a time, which stays in registers.

The right-hand matrix of each product is held in panels: bands of columns that are one vector
wide, so that a tile reads its memory in order.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from dask_rff.numerics.simd.compiler import Code, Value, lanes, run
from dask_rff.numerics.simd.functions import Function, cosine_and_sine
from dask_rff.utils.arrays import Array

# What is summed over the columns of a row x and a point w: x·w, (x - w)² or |x - w|.
Term: TypeAlias = Literal["product", "square", "absolute"]

TILE_ROWS = 6
# Panels are used again while about this much of them is in a core's own cache.
CACHE_BYTES = 5 * 2**17


@dataclass(frozen=True, eq=False)
class Panels:
    """A matrix of p×M, as panels of p×lanes that are padded with zeros."""

    values: Array
    width: int

    @classmethod
    def of(cls, matrix: Array, dtype: Any) -> Self:
        (depth, width), step = matrix.shape, lanes(dtype)
        values = aligned((-(-width // step), depth, step), dtype)
        matrix = np.ascontiguousarray(matrix, values.dtype)
        run(pack, (), matrix, values, depth, width, width)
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
    """Write function(offset + Σ term(x, w)) - shift to `out`, for each row x and point w."""
    (n_rows, depth), width = X.shape, points.width
    require(X, (len(out), points.values.shape[1]), out.dtype)
    require(points.values, points.values.shape, out.dtype)
    shift = _checked_shift(function, offset, shift, out, width)
    # Few panels stay in cache by themselves. Many are each used for several tiles at once.
    group = TILE_ROWS * (1 if points.values.nbytes <= CACHE_BYTES else 8)
    arrays = out, X, points.values, offset, shift
    height = 1 if n_rows < 3 else TILE_ROWS
    run(_features, (function, term, height), *arrays, n_rows, depth, width, out.shape[1], group)


def finish_features(function: Function, offset: Array, shift: Array | None, out: Array) -> None:
    """As `fill_features`, where the sums are in the first columns of `out` already."""
    shift = _checked_shift(function, offset, shift, out, len(offset))
    run(_finish, (function,), out, offset, shift, len(out), len(offset), out.shape[1])


def _tile(
    code: Code, term: Term, rows: list[Value], panel: Value, k: Value, sums: list[Value]
) -> None:
    """Add, to the sums of each row, the terms of its entry k with the panel's row k."""
    w = code.load(panel + k * code.lanes)
    for number, row in enumerate(rows):
        x = code.broadcast(row + k)
        if term == "absolute":
            sums[number] += abs(x - w)
        else:
            first, second = (x, w) if term == "product" else [x - w] * 2
            sums[number] = first.fma(second, sums[number])


def _features(code: Code, function: Function, term: Term, height: int, *arguments: Value) -> None:
    out, X, panels, offset, shift, n_rows, depth, width, stride, group = arguments
    with (
        code.loop(0, n_rows, group) as first,
        code.loop(0, width, code.lanes) as column,
        code.loop(first, (first + group).at_most(n_rows), height) as top,
    ):
        # A tile that passes the last row computes that row again.
        rows, count = [(top + r).at_most(n_rows - 1) for r in range(height)], width - column
        sums, panel = [code.load(offset + column, count)] * height, panels + column * depth
        for row in rows:
            code.prefetch(out + (row * stride + column))
        inputs = [X + row * depth for row in rows]
        with code.loop(0, depth, carried=sums) as k:
            _tile(code, term, inputs, panel, k, sums)
        features = [function(total) for total in sums]
        for row, values in zip(rows, features, strict=True):
            _write(code, values, out + row * stride, shift, column, width)


def _finish(code: Code, function: Function, *arguments: Value) -> None:
    out, offset, shift, n_rows, width, stride = arguments
    with code.loop(0, n_rows) as row, code.loop(0, width, code.lanes) as column:
        line, count = out + row * stride, width - column
        total = code.load(line + column, count) + code.load(offset + column, count)
        _write(code, function(total), line, shift, column, width)


def _write(
    code: Code, values: list[Value], line: Value, shift: Value, column: Value, width: Value
) -> None:
    for band, value in enumerate(values):
        place, count = column + width * band, width - column
        code.store(line + place, value - code.load(shift + place, count), count)


def pack(code: Code, *arguments: Value) -> None:
    matrix, panels, depth, width, stride = arguments
    with code.loop(0, depth) as row, code.loop(0, width, code.lanes) as column:
        code.prefetch(matrix + ((row + 4) * stride + column))
        vector = code.load(matrix + (row * stride + column), width - column)
        code.store(panels + (column * depth + row * code.lanes), vector)


def _checked_shift(
    function: Function, offset: Array, shift: Array | None, out: Array, width: int
) -> Array:
    n_features = width * (2 if function is cosine_and_sine else 1)
    shift = np.zeros(n_features, out.dtype) if shift is None else shift.astype(out.dtype)
    require(out, (len(out), n_features), out.dtype)
    require(offset, (width,), out.dtype)
    require(shift, (n_features,), out.dtype)
    return shift


def require(array: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(f"Expected a C-ordered {dtype} array of {shape}, got {array.shape}.")


def aligned(shape: tuple[int, int, int], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no vector straddles two."""
    size, kind = shape[0] * shape[1] * shape[2], np.dtype(dtype)
    spare = np.empty(size + 64 // kind.itemsize, kind)
    start = -spare.ctypes.data % 64 // kind.itemsize
    return spare[start : start + size].reshape(shape)
