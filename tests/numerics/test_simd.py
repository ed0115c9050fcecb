"""The compiled kernels against exact references, with wide vectors and with narrow.

The references use Python's own arbitrary precision, since np.longdouble is only float64 on Windows
and on Arm Macs.
"""

from decimal import Decimal, localcontext
from functools import cache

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

# Fixed-point numbers, with bits enough to take whole turns off an angle of 2⁵².
FRACTION_BITS = 140
ONE = 2**FRACTION_BITS
PI = 314159265358979323846264338327950288419716939937510 * ONE // 10**50


@pytest.fixture(scope="module", autouse=True, params=[True, False], ids=["wide", "narrow"])
def _vectors(request):
    """LLVM splits vectors that are wider than the processor's, so both widths run anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "has_avx512", lambda: request.param)
        compiler._compile.cache_clear()
        yield
    compiler._compile.cache_clear()


def applied(function, values, bands=1):
    out = np.tile(values, (1, bands))
    kernels.finish_features(function, np.zeros_like(values), None, out)
    return np.split(out[0], bands)


def as_float_pairs(exact):
    """Return decimals as two rows of float64: the nearest values, and what those leave out."""
    return np.array([(float(value), float(value - Decimal(float(value)))) for value in exact]).T


def largest_error(values, float_pairs):
    high, low = float_pairs
    return np.abs((values - high) - low).max()


def exact_cosine_and_sine(angle):
    """Sum the Taylor series in fixed point, after taking off whole turns."""
    numerator, denominator = float(angle).as_integer_ratio()
    x = (numerator * ONE // denominator + PI) % (2 * PI) - PI
    # The sums of the terms whose powers are 0, 1, 2 and 3 modulo 4.
    sums, term, power = [0, 0, 0, 0], ONE, 0
    while abs(term) > ONE >> 80:
        sums[power % 4] += term
        power += 1
        term = (term * x >> FRACTION_BITS) // power
    return Decimal(sums[0] - sums[2]) / ONE, Decimal(sums[1] - sums[3]) / ONE


@cache
def angles_and_references(dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    sizes = 10 ** rng.uniform(-30, np.log10(1 / eps), 50_000)
    quarters = np.arange(-2000, 2000) * np.pi / 2
    angles = np.concatenate([sizes, -sizes, quarters, rng.uniform(-9, 9, 50_000)]).astype(dtype)
    cosines, sines = zip(*map(exact_cosine_and_sine, angles), strict=True)
    return angles, as_float_pairs(cosines), as_float_pairs(sines)


@cache
def distances_and_references(dtype):
    """Return distances, their exact exp(-x), and by nu their exact Matérn kernels."""
    x = np.append(np.geomspace(1e-20, 1e30, 50_000), 0).astype(dtype)
    exact = [Decimal(float(value)) for value in x]
    polynomials = {0.5: lambda s: 1, 1.5: lambda s: 1 + s, 2.5: lambda s: 1 + s + s * s / 3}
    matern = {}
    with localcontext(prec=25):
        decay = as_float_pairs((-value).exp() for value in exact)
        for nu, polynomial in polynomials.items():
            scaled = ((Decimal(4 * nu) * value).sqrt() for value in exact)
            matern[nu] = as_float_pairs(polynomial(s) * (-s).exp() for s in scaled)
    return x, decay, matern


def test_cosine_and_sine_over_the_whole_range_of_angles(dtype):
    angles, exact_cosine, exact_sine = angles_and_references(dtype)
    eps = np.finfo(dtype).eps
    cosine, sine = applied(functions.cosine_and_sine, angles, 2)
    assert largest_error(cosine, exact_cosine) < 5 * eps
    assert largest_error(sine, exact_sine) < 5 * eps
    np.testing.assert_array_equal(applied(functions.cosine, angles)[0], cosine)


def test_an_angle_too_large_to_hold_a_turn_still_gives_a_cosine(dtype):
    huge = np.geomspace(1 / np.finfo(dtype).eps, np.finfo(dtype).max / 2, 5000).astype(dtype)
    assert np.abs(applied(functions.cosine, huge)[0]).max() < 1 + 1e-6


def test_kernels_of_a_distance(dtype):
    x, exact_decay, exact_matern = distances_and_references(dtype)
    eps = np.finfo(dtype).eps
    assert largest_error(applied(functions.decay, x)[0], exact_decay) < 2 * eps
    for nu, exact in exact_matern.items():
        assert largest_error(applied(functions.MATERN[nu], x)[0], exact) < 4 * eps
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


@pytest.mark.parametrize("kind", [simd_products.TiledProducts, products.BlasProducts])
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
