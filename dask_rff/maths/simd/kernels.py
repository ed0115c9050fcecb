"""Features and their products, a tile of six vectors at a time, which stays in registers.

The right-hand matrix of each product is held in panels: bands of columns that are one vector
wide, so that a tile reads its memory in order.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from dask_rff.maths.simd.compiler import Code, Value, lanes, run
from dask_rff.maths.simd.functions import Function, cosine_and_sine
from dask_rff.utils.arrays import Array, row_slices

# What is summed over the columns of a row x and a point w: x·w, (x - w)² or |x - w|.
Term: TypeAlias = Literal["product", "square", "absolute"]
# A row of a total: where its column 0 would be, and the start and stop of the columns that it has.
_Line: TypeAlias = tuple[Value, Any, Value]

_TILE_ROWS = 6
# Panels are used again while about this much of them is in a core's own cache.
_CACHE_BYTES = 5 * 2**17
# The bytes of one feature that a tile sums before it adds them to the total: 640 rows of float32.
DEPTH_BYTES = 2560


@dataclass(frozen=True, eq=False)
class Panels:
    """A matrix of p×M, as panels of p×lanes that are padded with zeros."""

    values: Array
    width: int

    @classmethod
    def of(cls, matrix: Array, dtype: Any) -> Self:
        (depth, width), step = matrix.shape, lanes(dtype)
        values = _aligned((-(-width // step), depth, step), dtype)
        matrix = np.ascontiguousarray(matrix, values.dtype)
        run(_pack, (), matrix, values, depth, width, width)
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
    _require(X, (len(out), points.values.shape[1]), out.dtype)
    _require(points.values, points.values.shape, out.dtype)
    shift = _checked_shift(function, offset, shift, out, width)
    # Few panels stay in cache by themselves. Many are each used for several tiles at once.
    group = _TILE_ROWS * (1 if points.values.nbytes <= _CACHE_BYTES else 8)
    arrays = out, X, points.values, offset, shift
    height = 1 if n_rows < 3 else _TILE_ROWS
    run(_features, (function, term, height), *arrays, n_rows, depth, width, out.shape[1], group)


def finish_features(function: Function, offset: Array, shift: Array | None, out: Array) -> None:
    """As `fill_features`, where the sums are in the first columns of `out` already."""
    shift = _checked_shift(function, offset, shift, out, len(offset))
    run(_finish, (function,), out, offset, shift, len(out), len(offset), out.shape[1])


class Products:
    """Adds Z'Z to a float64 matrix in the format of `maths.packed`, for one thread's blocks."""

    def __init__(self, order: int, dtype: Any, most_rows: int) -> None:
        size, step = np.dtype(dtype).itemsize, lanes(dtype)
        self._order, self._depth = order, min(most_rows, DEPTH_BYTES // size)
        # A band of panels takes half of the cache, and those that pass by it take the rest.
        self._band = step * (_CACHE_BYTES // (2 * step * DEPTH_BYTES))
        self._panels = _aligned((-(-order // step), self._depth, step), dtype)

    def add(self, packed: Array, Z: Array, sums: Array, R: Array) -> None:
        """In place, packed += Z'Z and sums += R'Z."""
        order, width, real = self._order, R.shape[1], self._panels.dtype
        _require(packed, (order * (order + 1) // 2,), np.dtype(np.float64))
        _require(sums, (width, order), packed.dtype)
        _require(Z, (len(Z), order), real)
        _require(R, (len(Z), width), real)
        layout = order, order // 2, order + 1 - order % 2, self._band
        for rows in row_slices(len(Z), self._depth):
            arrays = Z[rows], R[rows], self._panels, packed, sums
            run(_products, (), *arrays, rows.stop - rows.start, width, *layout)


def _tile(
    code: Code, term: Term, rows: list[Value], step: Any, panel: Value, k: Value, sums: list[Value]
) -> None:
    """Add, to the sums of each row, the terms of its entry k with the panel's row k."""
    w = code.load(panel + k * code.lanes)
    for number, row in enumerate(rows):
        x = code.broadcast(row + k * step)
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
            _tile(code, term, inputs, 1, panel, k, sums)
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


def _pack(code: Code, *arguments: Value) -> None:
    matrix, panels, depth, width, stride = arguments
    with code.loop(0, depth) as row, code.loop(0, width, code.lanes) as column:
        code.prefetch(matrix + ((row + 4) * stride + column))
        vector = code.load(matrix + (row * stride + column), width - column)
        code.store(panels + (column * depth + row * code.lanes), vector)


def _products(code: Code, *arguments: Value) -> None:
    Z, R, panels, packed, sums, depth, width, order, half, height, band = arguments

    def feature(a: Value) -> Value:
        lane = a & a.like(code.lanes - 1)
        return panels + ((a - lane) * depth + lane)

    def stored(a: Value) -> _Line:
        is_early = a < half
        origin = is_early.choose(a * height + half + 1, (a - half) * height)
        stop = (a < order).choose(is_early.choose(half, a + 1), 0)
        return packed + origin, is_early.choose(a, 0), stop

    _pack(code, Z, panels, depth, order, order)
    with code.loop(0, order, band) as first:
        last = (first + band).at_most(order)
        with code.loop(0, order, _TILE_ROWS) as top, code.loop(first, last, code.lanes) as column:
            bottom, panel = top + _TILE_ROWS, panels + column * depth
            has_early = (top < half) & (top < column + code.lanes) & (column < half)
            with code.when(has_early | ((half < bottom) & (column < bottom))):
                lines = [stored(top + r) for r in range(_TILE_ROWS)]
                rows = [feature((top + r).at_most(order - 1)) for r in range(_TILE_ROWS)]
                # Between them, the tiles of one panel fetch the next panel in order.
                ahead = panels + (top + code.lanes) * depth
                _add_tile(code, lines, column, rows, code.lanes, panel, depth, ahead)
        with code.loop(0, width, _TILE_ROWS) as top, code.loop(first, last, code.lanes) as column:
            outputs, panel = [top + r for r in range(_TILE_ROWS)], panels + column * depth
            lines = [(sums + a * order, 0, (a < width).choose(order, 0)) for a in outputs]
            rows = [R + a.at_most(width - 1) for a in outputs]
            _add_tile(code, lines, column, rows, width, panel, depth, R)


def _add_tile(
    code: Code,
    lines: list[_Line],
    column: Value,
    rows: list[Value],
    step: Any,
    panel: Value,
    depth: Value,
    ahead: Value,
) -> None:
    sums, part = [code.load(panel).like(0.0)] * len(rows), (depth + len(rows) - 1) // len(rows)
    # The totals are fetched a line at a time during the work, since all at once would stall it.
    for number, (origin, _, _) in enumerate(lines):
        code.prefetch(origin + column)
        with code.loop(part * number, (part * (number + 1)).at_most(depth), carried=sums) as k:
            code.prefetch(ahead + k * _TILE_ROWS, 1)
            _tile(code, "product", rows, step, panel, k, sums)
    for (origin, start, stop), total in zip(lines, sums, strict=True):
        place, ends = origin + column, (stop - column, code.integer(start) - column)
        code.store(place, code.load(place, *ends) + code.widened(total), *ends)


def _checked_shift(
    function: Function, offset: Array, shift: Array | None, out: Array, width: int
) -> Array:
    n_features = width * (2 if function is cosine_and_sine else 1)
    shift = np.zeros(n_features, out.dtype) if shift is None else shift.astype(out.dtype)
    _require(out, (len(out), n_features), out.dtype)
    _require(offset, (width,), out.dtype)
    _require(shift, (n_features,), out.dtype)
    return shift


def _require(array: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(f"Expected a C-ordered {dtype} array of {shape}, got {array.shape}.")


def _aligned(shape: tuple[int, int, int], dtype: Any) -> Array:
    """Return an empty array that starts on a cache line, so that no vector straddles two."""
    size, kind = shape[0] * shape[1] * shape[2], np.dtype(dtype)
    spare = np.empty(size + 64 // kind.itemsize, kind)
    start = -spare.ctypes.data % 64 // kind.itemsize
    return spare[start : start + size].reshape(shape)
