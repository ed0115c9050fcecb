import numpy as np
import pytest

from dask_rff.numerics import packed
from tests.support import assert_close


@pytest.mark.parametrize("order", [1, 2, 3, 8, 65, 130])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_products_match_the_dense_ones(order, dtype, tolerance):
    A, B = np.random.default_rng(order).normal(size=(2, 9, order))
    total = np.full(packed.packed_size(order), np.nan, dtype=dtype)
    packed.add_products(total, A, keep=False)
    packed.add_products(total, B, 0.5)
    expected = A.T @ A + 0.5 * B.T @ B
    assert_close(packed.unpack(total.astype(float), order), expected, tolerance)
    assert_close(packed.diagonal(total, order), expected.diagonal(), tolerance)


def test_a_buffer_of_the_wrong_size_never_reaches_lapack():
    with pytest.raises(ValueError, match="order 4"):
        packed.add_products(np.zeros(6), np.ones((2, 4)))
