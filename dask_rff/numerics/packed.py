"""Symmetric matrices as one triangle, in LAPACK's rectangular full packed (RFP) format.

A packed matrix of `order` D is a flat vector of D(D+1)/2 numbers. It takes half the memory and
network traffic of a square one, is added with `+`, and is still updated at the speed of a matrix
product. Every cross-product matrix Z'Z that tasks sum is held in this way.

The vector is a rectangle in Fortran order, whose `height` is D if D is odd and otherwise D + 1.
With `half` = D // 2, the entry (i, j) of the upper triangle lies at

    (j - half) · height + i        if j ≥ half, and
    i · height + half + 1 + j      otherwise.

This is LAPACK's variant TRANSR="N", UPLO="U".
"""

import numpy as np
from scipy.linalg.lapack import dtfttr, dtrttf

from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array, row_slices

# The largest D for which D(D+1), which LAPACK computes, fits a 32-bit integer.
MAX_ORDER = 46_340
# `unpack` mirrors this many rows at a time, so that it needs no second matrix. A heuristic.
_MIRRORED_ROWS = 64


def packed_size(order: int) -> int:
    return order * (order + 1) // 2


def add_products(packed: Array, rows: Array, factor: float = 1.0, *, keep: bool = True) -> None:
    """In place, packed += factor · rows'rows, for n×D rows. `keep=False` overwrites instead."""
    rows = np.require(rows, packed.dtype, ["C_CONTIGUOUS", "ALIGNED"])
    n_rows, order = rows.shape
    if packed.shape != (packed_size(order),) or not packed.flags.carray:
        raise ValueError(f"Expected a writeable packed matrix of order {order}.")
    # LAPACK computes C = alpha A A' + beta C. In its Fortran order, `rows` is the D×n matrix A.
    alpha = rows.dtype.type(factor)
    beta = rows.dtype.type(1 if keep else 0)
    routine = lapack.routine_name("sfrk", rows)
    lapack.call(routine, b"N", b"U", b"N", order, n_rows, alpha, rows, order, beta, packed)


def diagonal(packed: Array, order: int) -> Array:
    """Return a copy of the diagonal."""
    half = order // 2
    height = order + 1 - order % 2
    j = np.arange(order)
    return packed[np.where(j < half, j * height + half + 1 + j, (j - half) * height + j)]


def pack(symmetric: Array) -> Array:
    """Return a symmetric matrix in the packed format, in float64."""
    # The transpose is the same matrix in Fortran order, which SciPy need not copy.
    packed, _ = dtrttf(symmetric.T, transr="N", uplo="U")
    return packed


def unpack(packed: Array, order: int) -> Array:
    """Return the full symmetric matrix in C order, newly allocated."""
    full, _ = dtfttr(order, packed, transr="N", uplo="U")
    # LAPACK fills only the upper triangle.
    for band in row_slices(order, _MIRRORED_ROWS):
        diagonal_block = np.triu(full[band, band])
        full[band, band] = diagonal_block + np.triu(diagonal_block, 1).T
        full[band, : band.start] = full[: band.start, band].T
    return full.T
