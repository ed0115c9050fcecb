import ctypes
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from dask_rff.numerics import lapack
from tests.support import assert_close


@given(st.integers(1, 70), st.integers(0, 99))
def test_routines_agree_with_numpy(order, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(order + 3, order))
    S = rows.T @ rows + np.eye(order)
    L = S.copy(order="F")
    assert lapack.cholesky(L)
    assert_close(L, np.linalg.cholesky(S))
    assert_close(lapack.solve_lower(L, rows, b"N"), rows @ np.linalg.inv(L).T)
    assert_close(lapack.solve_lower(L, rows, b"T"), rows @ np.linalg.inv(L))
    assert_close(lapack.invert_lower(L.copy(order="F")), np.linalg.inv(L))
    assert not lapack.cholesky(np.asfortranarray(-S))

    values, vectors = lapack.eigenpairs(S.copy(order="F"))
    assert_close(vectors * values @ vectors.T, S)
    values, vectors = lapack.low_memory_eigenpairs(S.copy(order="F"))
    assert_close(vectors * values @ vectors.T, S)
    diagonal, below = rows[:2]
    T = scipy.sparse.diags([below[:-1], diagonal, below[:-1]], [-1, 0, 1]).toarray()
    values, vectors = lapack.tridiagonal_eigenpairs(diagonal, below)
    assert_close(vectors * values @ vectors.T, T)


def test_a_matrix_in_c_order_is_refused():
    with pytest.raises(ValueError, match="Fortran order"):
        lapack.cholesky(np.eye(3))


@given(st.integers(1, 40), st.integers(1, 12))
def test_tiles_of_any_size_give_the_same_factor_and_products(order, tile):
    rows = np.random.default_rng(order).normal(size=(order + 3, order))
    S = rows.T @ rows + np.eye(order)
    L, indefinite = S.copy(order="F"), S.copy(order="F")
    indefinite[-1, -1] = -1
    with patch.object(lapack, "_TILE_ORDER", tile):
        assert lapack.cholesky(L)
        assert not lapack.cholesky(indefinite)
        assert_close(lapack.column_products(rows), rows.T @ rows)
    assert_close(L, np.linalg.cholesky(S))


def test_a_lapack_with_64_bit_integers_is_refused():
    def wide_version(*addresses):
        for address in addresses:
            ctypes.c_int64.from_address(address).value = 3

    lapack._checked_routine.cache_clear()
    with (
        patch.object(lapack, "_load_routine", lambda *_: wide_version),
        pytest.raises(RuntimeError, match="ILP64"),
    ):
        lapack.cholesky(np.ones((1, 1)))
