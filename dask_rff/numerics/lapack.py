"""SciPy's own LAPACK routines as C calls, since its Python wrappers hold the GIL.

Held through a long solve, the GIL would freeze a client's connection, and a local cluster's
scheduler and dashboard. Matrices are in Fortran order, and are overwritten. They are float64,
except that a Cholesky factor may be float32.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from dask_rff.utils.arrays import Array, row_slices

# The workspace of an eigendecomposition must be counted in a 32-bit integer.
_LARGEST_SPECTRUM = 32_766
# OpenBLAS's threaded symmetric product (syrk, which its Cholesky calls) overruns a fixed buffer
# from an order of about 16,000 with its AVX-512 kernels, or 24,000 with its AVX2 ones. Tiles of
# this order stay far below that, and still use every core.
_TILE = 4096
_PREFIXES = {"f": "s", "d": "d"}


def cholesky(A: Array) -> bool:
    """Make A its lower Cholesky factor. False if it is not positive definite."""
    order, one, kind = len(_checked(A, "fd")), A.dtype.type(1), _PREFIXES[A.dtype.char]
    for tile in row_slices(order, _TILE):
        start, stop, width = tile.start, tile.stop, tile.stop - tile.start
        corner, panel = (A[start:, start:], order), (A[stop:, start:], order)
        if _status(f"{kind}potrf", b"L", width, *corner):
            return False
        call(f"{kind}trsm", b"R", b"L", b"T", b"N", order - stop, width, one, *corner, *panel)
        _add_lower(A[stop:, stop:], A[stop:, tile], order, -1.0)
    for column in range(1, order):
        A[:column, column] = 0
    return True


def add_lower_products(A: Array, rows: Array, factor: float = 1.0) -> None:
    """In place, add factor · rows'rows to the lower triangle of A."""
    rows = np.require(rows, _checked(A, "fd").dtype, ["C_CONTIGUOUS", "ALIGNED"])
    _add_lower(A, rows.reshape(-1, len(A)).T, len(A), factor)


def _add_lower(A: Array, columns: Array, stride: int, factor: float) -> None:
    """Add factor · columns columns' by tiles. The columns of both lie `stride` numbers apart."""
    kind, one, scale = _PREFIXES[A.dtype.char], A.dtype.type(1), A.dtype.type(factor)
    for tile in row_slices(len(A), _TILE):
        top, bottom, size, depth = tile.start, tile.stop, tile.stop - tile.start, columns.shape[1]
        left, below = (columns[top:], stride), (columns[bottom:], stride)
        call(f"{kind}syrk", b"L", b"N", size, depth, scale, *left, one, A[top:, top:], stride)
        sizes, target = (len(A) - bottom, size, depth), (A[bottom:, top:], stride)
        call(f"{kind}gemm", b"N", b"T", *sizes, scale, *below, *left, one, *target)


def subtract_product(C: Array, A: Array, B: Array) -> None:
    """In place, C -= A B, for C-ordered matrices of one type."""
    (n_rows, depth), width, real = A.shape, B.shape[1], C.dtype.type
    if C.shape != (n_rows, width) or len(B) != depth or not C.flags.carray:
        raise ValueError(f"Expected a C-ordered matrix of {n_rows, width}, got {C.shape}.")
    A, B = np.ascontiguousarray(A, real), np.ascontiguousarray(B, real)
    sizes, factors = (width, n_rows, depth), (real(-1), B, width, A, depth)
    call(f"{_PREFIXES[C.dtype.char]}gemm", b"N", b"N", *sizes, *factors, real(1), C, width)


def column_products(A: Array) -> Array:
    """Return A'A for a matrix of any order and floating type, safely on any number of threads."""
    products = np.empty((A.shape[1], A.shape[1]), dtype=A.dtype)
    for tile in row_slices(len(products), _TILE):
        products[tile, : tile.stop] = A[:, tile].T @ A[:, : tile.stop]
        products[: tile.start, tile] = products[tile, : tile.start].T
    return products


def invert_lower(L: Array) -> Array:
    _require("dtrtri", b"L", b"N", len(L), _checked(L), len(L))
    return L


def solve_lower(L: Array, rows: Array, transpose: bytes) -> Array:
    """rows L⁻ᵀ for b"N", and rows L⁻¹ for b"T". Leaves both arguments as they are."""
    result, order = np.array(rows, dtype=_checked(L, "fd").dtype, order="C"), len(L)
    name = f"{_PREFIXES[L.dtype.char]}trtrs"
    _require(name, b"L", transpose, b"N", order, len(rows), L, order, result, order)
    return result


def eigenpairs(A: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues of a symmetric A, and A as their eigenvectors."""
    values, order = np.empty(len(A)), len(A)
    _require("dsyevd", b"V", b"L", order, _checked(A), order, values, *_workspace(order, 2))
    return values, A


def lean_eigenpairs(A: Array) -> tuple[Array, Array]:
    """As `eigenpairs` with no square workspace, overwriting only the lower triangle of A."""
    order, unused = len(_checked(A)), np.float64(0)
    values, vectors = np.empty(order), np.empty((order, order), order="F")
    found, support, integers = (np.empty(k * order, dtype=np.intc) for k in (1, 2, 10))
    reals, bounds = np.empty(70 * order), (unused, unused, 0, 0, unused)
    results = found, values, vectors, order, support, reals, len(reals), integers, len(integers)
    _require("dsyevr", b"V", b"A", b"L", order, A, order, *bounds, *results)
    return values, vectors


def tridiagonal_eigenpairs(diagonal: Array, below: Array) -> tuple[Array, Array]:
    """Leaves both arguments as they are."""
    values, order = diagonal.copy(), len(diagonal)
    vectors = np.empty((order, order), order="F")
    _require("dstevd", b"V", order, values, below.copy(), vectors, order, *_workspace(order, 1))
    return values, vectors


def call(name: str, *arguments: Any) -> None:
    """Pass bytes as they are, Python integers as C integers, and NumPy values by address."""
    held: list[Any] = [np.intc(value) if type(value) is int else value for value in arguments]
    held = [value if isinstance(value, bytes) else np.asarray(value) for value in held]
    _routine(name, len(held))(*(v if isinstance(v, bytes) else v.ctypes.data for v in held))


def _status(name: str, *arguments: Any) -> int:
    status = np.zeros(1, dtype=np.intc)
    call(name, *arguments, status)
    return int(status[0])


def _require(name: str, *arguments: Any) -> None:
    if status := _status(name, *arguments):
        raise np.linalg.LinAlgError(f"LAPACK's {name} failed with status {status}.")


def _checked(A: Array, types: str = "d") -> Array:
    if A.dtype.char not in types or A.shape != (len(A), len(A)) or not A.flags.f_contiguous:
        raise ValueError("Expected a square float64 matrix in Fortran order.")
    return A


def _workspace(order: int, matrices: int) -> tuple[Any, ...]:
    if order > _LARGEST_SPECTRUM:
        raise ValueError(
            f"This solve needs eigenvectors, for which n_components must be at most "
            f"{_LARGEST_SPECTRUM:,}; got {order:,}."
        )
    reals = np.empty(matrices * order**2 + 6 * order + 1)
    integers = np.empty(5 * order + 3, dtype=np.intc)
    return reals, len(reals), integers, len(integers)


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    # Integers of 32 bits leave the upper half of each entry, and so its sign, as it was.
    version = np.full((3, 1), -1, dtype=np.int64)
    _function("ilaver", 3)(*(part.ctypes.data for part in version))
    if (version >= 0).all():
        raise RuntimeError(
            "This SciPy was built with 64-bit LAPACK integers (ILP64), which dask_rff does not "
            "support. Install SciPy's usual build from PyPI or conda-forge."
        )
    return _function(name, n_arguments)


def _function(name: str, n_arguments: int) -> Callable[..., None]:
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
