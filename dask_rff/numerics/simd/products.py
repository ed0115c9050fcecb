"""Compiled floating-point products Z'Z and R'Z, added straight into float64 totals.

A *kernel* here is a compiled routine, not a statistical kernel.

Z (n×D) is a block of features, and R (n×P) a block of responses. D is called the `order` of the
cross-product matrix Z'Z, of which one triangle is held as in `numerics.packed`.

Z is first copied into *panels*: bands of columns that are one vector wide. A *tile* is the products
of `TILE_ROWS` columns of Z, or of R, with one panel. It is summed in registers over all the rows of
the panel, which are its `depth`, and then added to the totals. `numerics.products` chooses between
this module and BLAS, and `integers` reuses the tiles.

P is the number of outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from dask_rff.numerics.packed import packed_size
from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.compiler import lanes, run
from dask_rff.numerics.simd.kernels import (
    CACHE_BYTES,
    TILE_ROWS,
    empty_panels,
    pack_panels,
    require_array,
)
from dask_rff.numerics.simd.values import Index, Pointer, Value
from dask_rff.utils.arrays import Array, Matrix, row_slices

# The bytes of one feature that a tile sums before it adds them to the total: 640 rows of float32.
# With AVX-512, two float32 panels of that depth then fill half of `CACHE_BYTES`.
DEPTH_BYTES = 2560
# A tile prefetches its operands this many rows ahead. A heuristic.
_PREFETCH_ROWS = 8


class TiledProducts:
    """A `numerics.products.ProductAccumulator` for blocks of at most `max_rows` rows."""

    # Nothing is quantised.
    noise = 0.0

    def __init__(self, order: int, dtype: DTypeLike, max_rows: int) -> None:
        self._order = order
        self._depth = min(max_rows, DEPTH_BYTES // np.dtype(dtype).itemsize)
        self._panels = empty_panels(self._depth, order, dtype)

    def add(self, zz: Array, Z: Array, rz: Array, R: Matrix) -> None:
        """In place, zz += Z'Z and rz += R'Z."""
        if scipy.sparse.issparse(R):
            # SciPy takes this product, and the kernel is left with no responses.
            rz += R.T @ Z
            rz = rz[:0]
            R = Z[:, :0]
        dtype = self._panels.dtype
        require_shapes(zz, Z, rz, R, self._order, dtype)
        layout = triangle_layout(self._order, dtype)
        for rows in row_slices(len(Z), self._depth):
            Rt = R[rows].T.copy()
            n_responses, n_rows = Rt.shape
            run(_add_products, (), Z[rows], Rt, self._panels, zz, rz, n_rows, n_responses, *layout)

    def flush(self, zz: Array) -> None:
        """Do nothing, since `add` holds nothing back."""


def require_shapes(zz: Array, Z: Array, rz: Array, R: Array, order: int, dtype: np.dtype) -> None:
    """Raise unless the float64 totals, and the blocks of this dtype, fit one another."""
    require_array(zz, (packed_size(order),), np.dtype(np.float64))
    require_array(rz, (R.shape[1], order), zz.dtype)
    require_array(Z, (len(Z), order), dtype)
    require_array(R, (len(Z), R.shape[1]), dtype)


class TriangleLayout(NamedTuple):
    """The sizes that `triangle_tiles` takes, in its order."""

    order: int
    # The next two describe the rectangle that holds the triangle: see `numerics.packed`.
    half: int
    height: int
    # The number of features whose panels stay in the cache while all others pass by them.
    band_width: int


def triangle_layout(order: int, dtype: DTypeLike) -> TriangleLayout:
    """Return the layout of a packed triangle, for panels of this type."""
    panel_bytes = lanes(dtype) * DEPTH_BYTES
    # A band of panels takes half of the cache, and those that pass by it take the rest.
    panels_per_band = CACHE_BYTES // (2 * panel_bytes)
    return TriangleLayout(
        order=order,
        half=order // 2,
        height=order + 1 - order % 2,
        band_width=lanes(dtype) * panels_per_band,
    )


# The rest of this file is in the kernel language of docs/kernels.md.


class TotalRow(NamedTuple):
    """A row of a matrix of totals, of which only the columns start:stop are stored."""

    # Where column 0 would be.
    origin: Pointer
    start: Index
    stop: Value


@dataclass(frozen=True)
class Tile:
    """The products of `TILE_ROWS` columns of a left factor with one panel of Z."""

    # The rows of the totals that the products belong to, and their first column.
    total_rows: list[TotalRow]
    column: Value
    # The first entry of each column of the left factor, and the distance between its entries.
    left_columns: list[Pointer]
    left_stride: int
    panel: Pointer
    # The number of rows that one iteration of the inner loop takes. It must divide the depth.
    unroll: int = 1

    def accumulate(
        self,
        code: Code,
        multiply_add: Callable[[Value, Value, Value], Value],
        initial: Value,
        depth: Value,
        upcoming: Pointer,
    ) -> list[Value]:
        """Return a vector for each left column: `initial` plus its products with the panel.

        `multiply_add(x, w, total)` is total + x·w. Meanwhile, `TILE_ROWS` · `depth` elements from
        `upcoming` are prefetched for later tiles.
        """
        n_columns = len(self.left_columns)
        sums = [initial] * n_columns
        # Prefetching all the totals at once would stall the work. So the depth is cut into a
        # segment for each row of the totals, and each segment starts by prefetching its row.
        granule = self.unroll * n_columns
        segment_depth = (depth + granule - 1).unsigned_divide(granule) * self.unroll
        for segment, total_row in enumerate(self.total_rows):
            code.prefetch(total_row.origin + self.column)
            stop = (segment_depth * (segment + 1)).at_most(depth)
            with code.loop(segment_depth * segment, stop, self.unroll, carried=sums) as k:
                code.prefetch(upcoming + k * TILE_ROWS, n_elements=1)
                for extra in range(self.unroll):
                    panel_row = self.panel + k * code.lanes + extra * code.lanes
                    entries = [
                        left + k * self.left_stride + extra * self.left_stride
                        for left in self.left_columns
                    ]
                    # The left entries lie too far apart for the processor to prefetch by itself.
                    code.prefetch(entries[0] + _PREFETCH_ROWS * self.left_stride, n_elements=1)
                    code.prefetch(panel_row + _PREFETCH_ROWS * code.lanes)
                    w = code.load(panel_row)
                    for i, entry in enumerate(entries):
                        sums[i] = multiply_add(code.broadcast(entry), w, sums[i])
        return sums

    def add_to_totals(self, code: Code, sums: list[Value]) -> None:
        """Add a float64 vector to each row of the totals, in the columns that are stored."""
        for total_row, vector in zip(self.total_rows, sums, strict=True):
            destination = total_row.origin + self.column
            stop_lane = total_row.stop - self.column
            start_lane = total_row.start - self.column
            total = code.load(destination, start=start_lane, stop=stop_lane)
            code.store(destination, total + vector, start=start_lane, stop=stop_lane)

    def add_float_products(self, code: Code, depth: Value, upcoming: Pointer) -> None:
        """Sum the products in the panel's own floating-point type, and add them to the totals."""
        sums = self.accumulate(code, Value.fma, code.zeros(like=self.panel), depth, upcoming)
        self.add_to_totals(code, [vector.to_float64() for vector in sums])


class TilePosition(NamedTuple):
    """The place of one tile in Z'Z."""

    total_rows: list[TotalRow]
    # The feature of each of the tile's rows. A row beyond the matrix repeats the last feature.
    features: list[Value]
    first_row: Value
    first_column: Value


@contextmanager
def triangle_tiles(
    code: Code, zz: Pointer, order: Value, half: Value, height: Value, band_width: Value
) -> Iterator[TilePosition]:
    """Loop over the tiles that overlap the stored entries of a packed symmetric matrix.

    In the packed format, a row a < half has its columns a:half together in memory, and any later
    row has its columns 0:a + 1.
    """

    def total_row(row: Value) -> TotalRow:
        is_in_first_half = row < half
        origin = is_in_first_half.select(row * height + half + 1, (row - half) * height)
        stop = (row < order).select(is_in_first_half.select(half, row + 1), 0)
        return TotalRow(zz + origin, start=is_in_first_half.select(row, 0), stop=stop)

    with (
        code.loop(0, order, band_width) as band_start,
        code.loop(0, order, TILE_ROWS) as first_row,
        code.loop(band_start, (band_start + band_width).at_most(order), code.lanes) as column,
    ):
        stop_row = first_row + TILE_ROWS
        rows = [first_row + i for i in range(TILE_ROWS)]
        meets_first_half = (first_row < half) & (first_row < column + code.lanes) & (column < half)
        meets_second_half = (half < stop_row) & (column < stop_row)
        with code.when(meets_first_half | meets_second_half):
            total_rows = [total_row(row) for row in rows]
            features = [row.at_most(order - 1) for row in rows]
            yield TilePosition(total_rows, features, first_row, column)


def feature_in_panels(code: Code, panels: Pointer, feature: Value, depth: Value) -> Pointer:
    """Return the position of a feature's first entry. Its others follow a vector apart."""
    lane = feature & (code.lanes - 1)
    return panels + ((feature - lane) * depth + lane)


def add_response_products(
    code: Code,
    Rt: Pointer,
    panel: Pointer,
    rz: Pointer,
    column: Value,
    depth: Value,
    n_responses: Value,
    order: Value,
) -> None:
    """Add to rz (P×D) the products of R with the one panel of Z that starts at `column`.

    R comes transposed, as P×depth. The step between its entries is then a constant, and the inner
    loop's pointers all fit in registers.
    """
    with code.loop(0, n_responses, TILE_ROWS) as first_response:
        responses = [first_response + i for i in range(TILE_ROWS)]
        # A row beyond the last response repeats that response, and stores no columns.
        total_rows = [
            TotalRow(rz + response * order, start=0, stop=(response < n_responses).select(order, 0))
            for response in responses
        ]
        left_columns = [Rt + response.at_most(n_responses - 1) * depth for response in responses]
        tile = Tile(total_rows, column, left_columns, left_stride=1, panel=panel)
        tile.add_float_products(code, depth, upcoming=Rt)


def _add_products(
    code: Code,
    Z: Pointer,
    Rt: Pointer,
    panels: Pointer,
    zz: Pointer,
    rz: Pointer,
    depth: Value,
    n_responses: Value,
    order: Value,
    half: Value,
    height: Value,
    band_width: Value,
) -> None:
    """Add Z'Z to zz and R'Z to rz, for `depth` rows. `panels` is workspace."""
    pack_panels(code, Z, panels, depth, order)
    with code.loop(0, order, code.lanes) as column:
        panel = panels + column * depth
        add_response_products(code, Rt, panel, rz, column, depth, n_responses, order)
    with triangle_tiles(code, zz, order, half, height, band_width) as position:
        left_columns = [
            feature_in_panels(code, panels, feature, depth) for feature in position.features
        ]
        # Between them, the tiles whose rows come from one panel prefetch the next panel in order.
        upcoming = panels + (position.first_row + code.lanes) * depth
        tile = Tile(
            position.total_rows,
            position.first_column,
            left_columns,
            left_stride=code.lanes,
            panel=panels + position.first_column * depth,
        )
        tile.add_float_products(code, depth, upcoming)
