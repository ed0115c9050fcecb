"""Z'Z and R'Z by tiles, which add straight into float64 totals in the format of `maths.packed`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from dask_rff.numerics.simd.compiler import Code, Value, lanes, run
from dask_rff.numerics.simd.kernels import CACHE_BYTES, TILE_ROWS, aligned, pack, require
from dask_rff.utils.arrays import Array, Matrix, row_slices

# A row of a total: where its column 0 would be, and the start and stop of the columns that it has.
Line: TypeAlias = tuple[Value, Any, Value]

# The bytes of one feature that a tile sums before it adds them to the total: 640 rows of float32.
DEPTH_BYTES = 2560


class Products:
    """As `maths.products.BlasProducts`, with nothing held back."""

    noise = 0.0

    def __init__(self, order: int, dtype: Any, most_rows: int) -> None:
        self._order, self._depth = order, min(most_rows, DEPTH_BYTES // np.dtype(dtype).itemsize)
        self._panels = aligned((-(-order // lanes(dtype)), self._depth, lanes(dtype)), dtype)

    def flush(self, packed: Array) -> None:
        pass

    def add(self, packed: Array, Z: Array, sums: Array, R: Matrix) -> None:
        if scipy.sparse.issparse(R):
            sums += R.T @ Z
            sums, R = sums[:0], Z[:, :0]
        require_shapes(packed, Z, sums, R, self._order, real := self._panels.dtype)
        for rows in row_slices(len(Z), self._depth):
            arrays = Z[rows], R[rows].T.copy(), self._panels, packed, sums
            sizes = rows.stop - rows.start, R.shape[1], *layout(self._order, real)
            run(_products, (), *arrays, *sizes)


def require_shapes(packed: Array, Z: Array, sums: Array, R: Array, order: int, real: Any) -> None:
    require(packed, (order * (order + 1) // 2,), np.dtype(np.float64))
    require(sums, (R.shape[1], order), packed.dtype)
    require(Z, (len(Z), order), real)
    require(R, (len(Z), R.shape[1]), real)


def layout(order: int, dtype: Any) -> tuple[int, int, int, int]:
    """Return the sizes that `tiles` takes."""
    # A band of panels takes half of the cache, and those that pass by it take the rest.
    band = lanes(dtype) * (CACHE_BYTES // (2 * lanes(dtype) * DEPTH_BYTES))
    return order, order // 2, order + 1 - order % 2, band


@dataclass(frozen=True)
class Tile:
    """The products of a few `rows`, whose entries are `step` apart, with one panel."""

    lines: list[Line]
    column: Value
    rows: list[Value]
    step: int
    panel: Value
    # The entries of a row that one turn of the loop takes. It must divide their number.
    unrolled: int = 1

    def summed(
        self, code: Code, multiply: Callable[..., Value], first: Value, depth: Value, ahead: Value
    ) -> list[Value]:
        """Return each row's sums. `multiply` takes two factors and a sum to the next sum."""
        sums, turn = [first] * len(self.rows), self.unrolled * len(self.rows)
        part = (depth + turn - 1) // turn * self.unrolled
        # The totals are fetched a line at a time during the work, since all at once would stall it.
        for number, (origin, _, _) in enumerate(self.lines):
            code.prefetch(origin + self.column)
            stop = (part * (number + 1)).at_most(depth)
            with code.loop(part * number, stop, self.unrolled, sums) as k:
                code.prefetch(ahead + k * TILE_ROWS, 1)
                for extra in range(self.unrolled):
                    panel = self.panel + k * code.lanes + extra * code.lanes
                    entries = [row + k * self.step + extra * self.step for row in self.rows]
                    # The rows' entries lie too far apart for the processor to foresee them.
                    code.prefetch(entries[0] + 8 * self.step, 1)
                    code.prefetch(panel + 8 * code.lanes)
                    w = code.load(panel)
                    for i, entry in enumerate(entries):
                        sums[i] = multiply(code.broadcast(entry), w, sums[i])
        return sums

    def add(self, code: Code, sums: list[Value]) -> None:
        for (origin, start, stop), total in zip(self.lines, sums, strict=True):
            place, ends = (
                origin + self.column,
                (stop - self.column, code.integer(start) - self.column),
            )
            code.store(place, code.load(place, *ends) + total, *ends)

    def add_reals(self, code: Code, depth: Value, ahead: Value) -> None:
        sums = self.summed(code, Value.fma, code.zeros(self.panel), depth, ahead)
        self.add(code, list(map(code.widened, sums)))


@contextmanager
def tiles(
    code: Code, packed: Value, order: Value, half: Value, height: Value, band: Value
) -> Iterator[tuple[list[Line], list[Value], Value, Value]]:
    """Loop over the tiles of a triangle: yield one's lines, their features, its top and left."""

    def stored(a: Value) -> Line:
        is_early = a < half
        origin = is_early.choose(a * height + half + 1, (a - half) * height)
        stop = (a < order).choose(is_early.choose(half, a + 1), 0)
        return packed + origin, is_early.choose(a, 0), stop

    with (
        code.loop(0, order, band) as first,
        code.loop(0, order, TILE_ROWS) as top,
        code.loop(first, (first + band).at_most(order), code.lanes) as column,
    ):
        bottom, features = top + TILE_ROWS, [top + r for r in range(TILE_ROWS)]
        has_early = (top < half) & (top < column + code.lanes) & (column < half)
        with code.when(has_early | ((half < bottom) & (column < bottom))):
            yield list(map(stored, features)), [a.at_most(order - 1) for a in features], top, column


def in_panels(code: Code, panels: Value, feature: Value, depth: Value) -> Value:
    """Return the place of a feature's first entry."""
    lane = feature & (code.lanes - 1)
    return panels + ((feature - lane) * depth + lane)


def add_responses(code: Code, R: Value, panel: Value, sums: Value, *sizes: Value) -> None:
    """Add the products of R with one panel of Z, which starts at this column.

    R comes transposed. With a fixed step between its entries, the loop needs no spilled pointers.
    """
    column, depth, width, order = sizes
    with code.loop(0, width, TILE_ROWS) as top:
        outputs = [top + r for r in range(TILE_ROWS)]
        lines: list[Line] = [(sums + a * order, 0, (a < width).choose(order, 0)) for a in outputs]
        rows = [R + a.at_most(width - 1) * depth for a in outputs]
        Tile(lines, column, rows, 1, panel).add_reals(code, depth, R)


def _products(code: Code, *arguments: Value) -> None:
    Z, R, panels, packed, sums, depth, width, order, *rest = arguments
    pack(code, Z, panels, depth, order, order)
    with code.loop(0, order, code.lanes) as column:
        add_responses(code, R, panels + column * depth, sums, column, depth, width, order)
    with tiles(code, packed, order, *rest) as (lines, features, top, column):
        rows = [in_panels(code, panels, a, depth) for a in features]
        # Between them, the tiles of one panel fetch the next panel in order.
        ahead = panels + (top + code.lanes) * depth
        Tile(lines, column, rows, code.lanes, panels + column * depth).add_reals(code, depth, ahead)
