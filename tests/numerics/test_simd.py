"""The compiled kernels against NumPy in higher precision, with wide vectors and with narrow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from dask_rff.numerics import packed, products
from dask_rff.numerics.simd import compiler, functions, kernels
from dask_rff.numerics.simd import products as simd_products
from tests.support import assert_close

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(scope="module", autouse=True, params=[True, False], ids=["wide", "narrow"])
def _vectors(request):
    """LLVM splits vectors that are wider than the processor's, so both widths run anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "has_avx512", lambda: request.param)
        compiler._compiled.cache_clear()
        yield
    compiler._compiled.cache_clear()


def applied(function, values, bands=1):
    out = np.tile(values, (1, bands))
    kernels.finish_features(function, np.zeros_like(values), None, out)
    return np.split(out[0], bands)


def test_cosine_and_sine_over_the_whole_range_of_angles(dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    sizes = 10 ** rng.uniform(-30, np.log10(1 / eps), 50_000)
    quarters = np.arange(-2000, 2000) * np.pi / 2
    angles = np.concatenate([sizes, -sizes, quarters, rng.uniform(-9, 9, 50_000)]).astype(dtype)
    exact = angles.astype(np.longdouble)
    cosine, sine = applied(functions.cosine_and_sine, angles, 2)
    assert np.abs(cosine - np.cos(exact)).max() < 5 * eps
    assert np.abs(sine - np.sin(exact)).max() < 5 * eps
    np.testing.assert_array_equal(applied(functions.cosine, angles)[0], cosine)


def test_an_angle_too_large_to_hold_a_turn_still_gives_a_cosine(dtype):
    huge = np.geomspace(1 / np.finfo(dtype).eps, np.finfo(dtype).max / 2, 5000).astype(dtype)
    assert np.abs(applied(functions.cosine, huge)[0]).max() < 1 + 1e-6


def test_kernels_of_a_distance(dtype):
    eps, x = np.finfo(dtype).eps, np.append(np.geomspace(1e-20, 1e30, 50_000), 0).astype(dtype)
    exact = x.astype(np.longdouble)
    assert np.abs(applied(functions.decay, x)[0] - np.exp(-exact)).max() < 2 * eps
    for nu, polynomial in {0.5: [1], 1.5: [1, 1], 2.5: [1 / 3, 1, 1]}.items():
        s = np.sqrt(4 * nu * exact)
        found = applied(functions.MATERN[nu], x)[0]
        assert np.abs(found - np.polyval(polynomial, s) * np.exp(-s)).max() < 4 * eps
    edges = applied(functions.decay, np.array([-1e-7, np.inf, np.nan], dtype))[0]
    np.testing.assert_allclose(edges, [1, 0, 0], atol=1e-15)
    assert np.square(edges).min() > np.finfo(dtype).tiny


@pytest.mark.parametrize("term", ["product", "square", "absolute"])
@given(n=st.integers(0, 20), p=st.integers(1, 9), width=st.integers(1, 150))
def test_features_of_any_shape_stay_inside_their_array(dtype, term, n, p, width):
    rng = np.random.default_rng(n)
    X, W, offset, shift = (rng.random(s).astype(dtype) for s in ((n, p), (p, width), width, width))
    metric = {"square": "sqeuclidean", "absolute": "cityblock"}.get(term)
    sums = cdist(X, W.T, metric) if metric else X.astype(float) @ W
    fenced, points = np.full((n + 2, width), 7, dtype), kernels.Panels.of(W, dtype)
    kernels.fill_features(functions.cosine, term, X, points, offset, shift, fenced[1:-1])
    bound = 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(fenced[1:-1], np.cos(sums + offset) - shift, atol=bound)
    assert (fenced[[0, -1]] == 7).all()


@pytest.mark.parametrize("kind", [simd_products.Products, products.BlasProducts])
@given(n=st.sampled_from([1, 7, 321, 700]), order=st.integers(1, 300), width=st.integers(1, 14))
def test_products_of_any_shape(dtype, kind, n, order, width):
    rng = np.random.default_rng(order)
    Z, R = (rng.normal(1, 1, (n, size)).astype(dtype) for size in (order, width))
    fenced, sums = np.zeros(packed.packed_size(order) + 200), np.zeros((width + 2, order))
    adder, zz = kind(order, dtype, n), fenced[100:-100]
    for _ in range(2):
        adder.add(zz, Z, sums[1:-1], R)
    adder.flush(zz)
    wide, bound = Z.astype(float), 20 * np.finfo(dtype).eps
    assert_close(packed.unpack(zz, order), 2 * wide.T @ wide, bound)
    assert_close(sums[1:-1], 2 * R.T @ wide, bound)
    assert not np.concatenate([fenced[:100], fenced[-100:], sums[0], sums[-1]]).any()


def test_an_array_of_another_layout_is_refused(dtype):
    points, offset = kernels.Panels.of(np.ones((3, 4)), dtype), np.zeros(4, dtype)
    X, out = np.ones((5, 3), dtype, order="F"), np.empty((5, 4), dtype)
    with pytest.raises(ValueError, match="C-ordered"):
        kernels.fill_features(functions.cosine, "product", X, points, offset, None, out)
