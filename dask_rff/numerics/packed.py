"""Symmetric matrices as one triangle, in LAPACK's rectangular full packed format.

A packed matrix is a flat vector of D(D+1)/2 numbers: half the memory and traffic of a square
one, added with `+`, and still updated at the speed of a matrix product.
"""

import numpy as np
from scipy.linalg.lapack import dtfttr, dtrttf

from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array, row_slices

# LAPACK computes D(D+1) in a 32-bit integer.
LARGEST_ORDER = 46_340


def packed_size(order: int) -> int:
    return order * (order + 1) // 2


def add_products(packed: Array, rows: Array, factor: float = 1.0, *, keep: bool = True) -> None:
    """In place, packed += factor · rows'rows; without `keep`, the old contents are dropped."""
    rows = np.require(rows, packed.dtype, ["C_CONTIGUOUS", "ALIGNED"])
    n_rows, order = rows.shape
    if packed.shape != (packed_size(order),) or not packed.flags.carray:
        raise ValueError(f"Expected a writeable packed matrix of order {order}.")
    name, real = {"f": "ssfrk", "d": "dsfrk"}[rows.dtype.char], rows.dtype.type
    lapack.call(
        name, b"N", b"U", b"N", order, n_rows, real(factor), rows, order, real(keep), packed
    )


def diagonal(packed: Array, order: int) -> Array:
    half, height = order // 2, order + 1 - order % 2
    j = np.arange(order)
    return packed[np.where(j < half, half + 1 + j + j * height, j + (j - half) * height)]


def pack(symmetric: Array) -> Array:
    return dtrttf(symmetric.T, transr="N", uplo="U")[0]


def unpack(packed: Array, order: int) -> Array:
    """The full symmetric matrix, newly allocated."""
    full, _ = dtfttr(order, packed, transr="N", uplo="U")
    for band in row_slices(order, 64):
        corner = np.triu(full[band, band])
        full[band, band] = corner + np.triu(corner, 1).T
        full[band, : band.start] = full[: band.start, band].T
    return full.T
