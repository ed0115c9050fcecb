"""SciPy's own BLAS and LAPACK routines as C calls, since its Python wrappers hold the GIL.

Held through a long solve, the GIL would freeze a Dask client's connection, and a local cluster's
scheduler and dashboard. So the large factorisations of every model come here.

Unless a function says otherwise, its matrices are float64 and in Fortran order, and it overwrites
them. For a symmetric matrix in C order, pass its transpose. A matrix's `order` is its number of
rows, and its `stride` (LAPACK's "leading dimension") is the distance between its columns in memory.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from dask_rff.utils.arrays import Array, row_slices

# An option letter, a size, a typed scalar or an array.
Argument: TypeAlias = bytes | int | np.generic | Array

# The largest order for which the workspace of dsyevd, about 2 order², fits a 32-bit integer.
_MAX_EIGEN_ORDER = 32_766
# OpenBLAS's threaded symmetric product (syrk, which its Cholesky calls) overruns a fixed buffer
# from an order of about 16,000 with its AVX-512 kernels, or 24,000 with its AVX2 ones. Tiles of
# this order stay far below that, and still use every core.
_TILE_ORDER = 4096
# The workspace per row of the tridiagonal reduction, with room for LAPACK's blocks of columns.
_TRIDIAGONAL_WORK_PER_ROW = 64
# The same for dsyevr, whose documented minimum is 26.
_DSYEVR_WORK_PER_ROW = 70
# The integers per row that dsyevr documents as its workspace.
_DSYEVR_INTEGERS_PER_ROW = 10
# The first letter of a routine's name, by NumPy's character for float32 and float64.
_PREFIXES = {"f": "s", "d": "d"}


class Tridiagonalisation(NamedTuple):
    """S = Q T Q', with Q orthogonal and T symmetric tridiagonal."""

    Q: Array
    diagonal: Array
    # As long as the diagonal, with a zero at the end.
    subdiagonal: Array


def cholesky(A: Array) -> bool:
    """Overwrite A with its lower Cholesky factor, and return whether it is positive definite.

    A may be float32. The algorithm is the right-looking blocked one.
    """
    _require_square_fortran(A, allow_float32=True)
    order = len(A)
    one = A.dtype.type(1)
    for tile in row_slices(order, _TILE_ORDER):
        width = tile.stop - tile.start
        diagonal_block = A[tile, tile]
        below = A[tile.stop :, tile]
        if _call_for_status(routine_name("potrf", A), b"L", width, diagonal_block, order):
            return False
        # below = below L⁻ᵀ, for the factor L of the diagonal block.
        call(
            routine_name("trsm", A),
            b"R", b"L", b"T", b"N", len(below), width,
            one, diagonal_block, order,
            below, order,
        )  # fmt: skip
        _update_lower(A[tile.stop :, tile.stop :], below, stride=order, factor=-1.0)
    for column in range(1, order):
        A[:column, column] = 0
    return True


def add_lower_products(A: Array, rows: Array, factor: float = 1.0) -> None:
    """In place, add factor · rows'rows to the lower triangle of A, which may be float32."""
    _require_square_fortran(A, allow_float32=True)
    rows = np.require(rows, A.dtype, ["C_CONTIGUOUS", "ALIGNED"])
    _update_lower(A, rows.reshape(-1, len(A)).T, stride=len(A), factor=factor)


def _update_lower(A: Array, B: Array, stride: int, factor: float) -> None:
    """Add factor · B B' to the lower triangle of A, tile by tile. Both have this stride."""
    alpha = A.dtype.type(factor)
    beta = A.dtype.type(1)
    rank = B.shape[1]
    for tile in row_slices(len(A), _TILE_ORDER):
        width = tile.stop - tile.start
        B_below = B[tile.stop :]
        # The block on the diagonal, and then all that is below it.
        call(
            routine_name("syrk", A),
            b"L", b"N", width, rank,
            alpha, B[tile], stride,
            beta, A[tile, tile], stride,
        )  # fmt: skip
        call(
            routine_name("gemm", A),
            b"N", b"T", len(B_below), width, rank,
            alpha, B_below, stride, B[tile], stride,
            beta, A[tile.stop :, tile], stride,
        )  # fmt: skip


def subtract_product(C: Array, A: Array, B: Array) -> None:
    """In place, C -= A B, for a float32 or float64 matrix C in C order."""
    n_rows, rank = A.shape
    n_columns = B.shape[1]
    if C.shape != (n_rows, n_columns) or len(B) != rank or not C.flags.carray:
        raise ValueError(f"Expected a C-ordered matrix of {n_rows, n_columns}, got {C.shape}.")
    A = np.ascontiguousarray(A, C.dtype)
    B = np.ascontiguousarray(B, C.dtype)
    alpha = C.dtype.type(-1)
    beta = C.dtype.type(1)
    # BLAS sees the transpose of each matrix, and so computes C' -= B'A'.
    call(
        routine_name("gemm", C),
        b"N", b"N", n_columns, n_rows, rank,
        alpha, B, n_columns, A, rank,
        beta, C, n_columns,
    )  # fmt: skip


def column_products(A: Array) -> Array:
    """Return A'A in C order, for any floating-point matrix, which is left as it is.

    Unlike `A.T @ A`, this is safe at any size and number of threads: see `_TILE_ORDER`.
    """
    order = A.shape[1]
    products = np.empty((order, order), dtype=A.dtype)
    for tile in row_slices(order, _TILE_ORDER):
        products[tile, : tile.stop] = A[:, tile].T @ A[:, : tile.stop]
        products[: tile.start, tile] = products[tile, : tile.start].T
    return products


def invert_lower(L: Array) -> Array:
    """Overwrite a lower triangular matrix with its inverse, and return it."""
    _require_square_fortran(L)
    _call_or_raise("dtrtri", b"L", b"N", len(L), L, len(L))
    return L


def solve_lower(L: Array, rows: Array, transpose: bytes) -> Array:
    """Solve L x = row (for b"N") or L'x = row (for b"T") for each row, in a new array.

    That is rows L⁻ᵀ or rows L⁻¹. L is lower triangular, may be float32, and is left as it is.
    """
    _require_square_fortran(L, allow_float32=True)
    order = len(L)
    # LAPACK sees rows in C order as the columns that it solves for.
    solution = np.array(rows, dtype=L.dtype, order="C")
    routine = routine_name("trtrs", L)
    _call_or_raise(routine, b"L", transpose, b"N", order, len(rows), L, order, solution, order)
    return solution


def eigenpairs(A: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues of a symmetric A, and A overwritten with its eigenvectors.

    The algorithm is divide and conquer, whose workspace is two more matrices.
    """
    _require_square_fortran(A)
    order = len(A)
    eigenvalues = np.empty(order)
    work, integer_work = _divide_and_conquer_workspace(order, n_matrices=2)
    _call_or_raise(
        "dsyevd",
        b"V", b"L", order, A, order, eigenvalues,
        work, len(work), integer_work, len(integer_work),
    )  # fmt: skip
    return eigenvalues, A


def low_memory_eigenpairs(A: Array) -> tuple[Array, Array]:
    """As `eigenpairs`, but with new eigenvectors, and overwriting only the lower triangle of A.

    The algorithm is that of relatively robust representations, whose workspace is O(order).
    """
    _require_square_fortran(A)
    order = len(A)
    eigenvalues = np.empty(order)
    eigenvectors = np.empty((order, order), order="F")
    n_found = np.empty(1, dtype=np.intc)
    support = np.empty(2 * order, dtype=np.intc)
    work = np.empty(_DSYEVR_WORK_PER_ROW * order)
    integer_work = np.empty(_DSYEVR_INTEGERS_PER_ROW * order, dtype=np.intc)
    # With b"A", for all eigenvalues, the bounds on their values and indices are ignored.
    unused_bound = np.float64(0)
    default_tolerance = np.float64(0)
    _call_or_raise(
        "dsyevr",
        b"V", b"A", b"L", order, A, order,
        unused_bound, unused_bound, 0, 0, default_tolerance,
        n_found, eigenvalues, eigenvectors, order, support,
        work, len(work), integer_work, len(integer_work),
    )  # fmt: skip
    return eigenvalues, eigenvectors


def tridiagonalise(S: Array) -> Tridiagonalisation:
    """Reduce a symmetric matrix in C order by Householder reflections. S is left as it is."""
    order = len(S)
    Q = np.array(S.T, dtype=np.float64, order="F")
    diagonal, subdiagonal, reflector_scales = np.zeros((3, order))
    work = np.empty(_TRIDIAGONAL_WORK_PER_ROW * order)
    # The first routine leaves the reflectors in Q, and the second multiplies them out.
    _call_or_raise(
        "dsytrd", b"L", order, Q, order, diagonal, subdiagonal, reflector_scales, work, len(work)
    )
    _call_or_raise("dorgtr", b"L", order, Q, order, reflector_scales, work, len(work))
    return Tridiagonalisation(Q, diagonal, subdiagonal)


def tridiagonal_eigenpairs(diagonal: Array, subdiagonal: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric tridiagonal matrix.

    Both arguments are left as they are.
    """
    order = len(diagonal)
    eigenvalues = diagonal.copy()
    eigenvectors = np.empty((order, order), order="F")
    work, integer_work = _divide_and_conquer_workspace(order, n_matrices=1)
    _call_or_raise(
        "dstevd",
        b"V", order, eigenvalues, subdiagonal.copy(), eigenvectors, order,
        work, len(work), integer_work, len(integer_work),
    )  # fmt: skip
    return eigenvalues, eigenvectors


def _divide_and_conquer_workspace(order: int, n_matrices: int) -> tuple[Array, Array]:
    """Return the floats and integers that dsyevd (2 matrices) or dstevd (1) documents as enough."""
    if order > _MAX_EIGEN_ORDER:
        raise ValueError(
            f"This solve needs eigenvectors, for which n_components must be at most "
            f"{_MAX_EIGEN_ORDER:,}; got {order:,}."
        )
    work = np.empty(n_matrices * order**2 + 6 * order + 1)
    integer_work = np.empty(5 * order + 3, dtype=np.intc)
    return work, integer_work


def _require_square_fortran(A: Array, *, allow_float32: bool = False) -> None:
    """Raise unless LAPACK can take A's address as that of a square matrix."""
    has_valid_type = A.dtype.char == "d" or (allow_float32 and A.dtype.char == "f")
    if not has_valid_type or A.shape != (len(A), len(A)) or not A.flags.f_contiguous:
        raise ValueError(
            f"Expected a square float64 matrix in Fortran order, got a {A.dtype} array of shape "
            f"{A.shape} with strides {A.strides}."
        )


# The calls themselves.


def routine_name(stem: str, like: Array) -> str:
    """Return a routine's name for an array's type, such as "sgemm" for "gemm" and float32."""
    return _PREFIXES[like.dtype.char] + stem


def call(name: str, *arguments: Argument) -> None:
    """Call a BLAS or LAPACK routine without the GIL. Nothing about the arguments is checked.

    Fortran takes every argument by address. Bytes are option letters, Python integers become C
    integers, and an array stands for the address of its first element.
    """
    # This list keeps the converted scalars alive until the call returns.
    values = [_to_addressable(argument) for argument in arguments]
    addresses = [value if isinstance(value, bytes) else value.ctypes.data for value in values]
    _checked_routine(name, len(addresses))(*addresses)


def _to_addressable(argument: Argument) -> bytes | Array:
    """Return a scalar as an array of no dimensions, which has an address."""
    if isinstance(argument, bytes):
        return argument
    return np.asarray(np.intc(argument) if type(argument) is int else argument)


def _call_for_status(name: str, *arguments: Argument) -> int:
    """Call a routine whose last argument is INFO, and return that. It is 0 on success."""
    status = np.zeros(1, dtype=np.intc)
    call(name, *arguments, status)
    return int(status[0])


def _call_or_raise(name: str, *arguments: Argument) -> None:
    """Call a routine whose last argument is INFO, and raise LinAlgError if it fails."""
    status = _call_for_status(name, *arguments)
    if status != 0:
        raise np.linalg.LinAlgError(f"LAPACK's {name} failed with status {status}.")


@cache
def _checked_routine(name: str, n_arguments: int) -> Callable[..., None]:
    """Return a routine, after checking that this LAPACK's integers have 32 bits."""
    # ilaver writes the three parts of LAPACK's version. Integers of 32 bits leave the upper half
    # of each entry here, and so its sign, as it was.
    version = np.full((3, 1), -1, dtype=np.int64)
    _load_routine("ilaver", 3)(*(part.ctypes.data for part in version))
    if (version >= 0).all():
        raise RuntimeError(
            "This SciPy was built with 64-bit LAPACK integers (ILP64), which dask_rff does not "
            "support. Install SciPy's usual build from PyPI or conda-forge."
        )
    return _load_routine(name, n_arguments)


def _load_routine(name: str, n_arguments: int) -> Callable[..., None]:
    """Return a routine as a C function of pointers, from the capsules that SciPy gives Cython."""
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    get_name_type = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_name = get_name_type(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = get_pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))
    address = get_pointer(capsule, get_name(capsule))
    # Unlike a PYFUNCTYPE, a CFUNCTYPE releases the GIL during the call.
    routine_type = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)
    return routine_type(address)
