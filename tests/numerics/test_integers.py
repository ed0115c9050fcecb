"""Sums in integers: every instruction that this processor has, and the portable path."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rff.numerics import packed
from dask_rff.numerics.simd import compiler, integers
from tests.support import assert_close

FEATURES = {instruction.feature: instruction for instruction in integers.INSTRUCTIONS}
FEATURES["portable"] = None
pytestmark = pytest.mark.parametrize("bits", [16, 8])


@pytest.fixture(scope="module", autouse=True, params=FEATURES)
def _instruction(request):
    instruction = FEATURES[request.param]
    # AVX-512 has the instructions of AVX-VNNI too.
    names = {request.param, request.param.replace("avxvnni", "avx512vnni")}
    if instruction and not any(map(compiler.has_feature, names)):
        pytest.skip(f"needs {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(integers, "best_instruction", lambda: instruction)
        patch.setattr(compiler, "has_avx512", lambda: request.param.startswith("avx512"))
        compiler._compile.cache_clear()
        yield
    compiler._compile.cache_clear()


def summed(Z, R, bits):
    order, adder = Z.shape[1], integers.QuantisedProducts(Z.shape[1], bits, len(Z))
    fenced, sums = np.zeros(packed.packed_size(order) + 200), np.zeros((R.shape[1] + 2, order))
    adder.add(fenced[100:-100], Z.astype("f4"), sums[1:-1], R.astype("f4"))
    assert not np.concatenate([fenced[:100], fenced[-100:], sums[0], sums[-1]]).any()
    return packed.unpack(fenced[100:-100], order), sums[1:-1], adder


@settings(max_examples=15)
@given(st.sampled_from([1, 7, 322, 1279]), st.integers(1, 150), st.integers(1, 8), st.booleans())
def test_the_sums_are_exactly_those_of_the_rounded_features(bits, n, order, width, is_sparse):
    rng = np.random.default_rng(order)
    Z = (rng.normal(1, 1, (n, order)) * np.geomspace(1e-3, 1e3, order)).astype("f4")
    R = rng.normal(size=(n, width))
    S, sums, adder = summed(Z, scipy.sparse.csr_array(R) if is_sparse else R, bits)
    steps = adder._steps[:order]
    whole = np.rint(Z * (1 / steps.astype("f4"))).astype(np.int64)
    assert np.abs(whole).max() < 2 ** (bits - 1)
    np.testing.assert_allclose(S, whole.T @ whole * np.outer(steps, steps), rtol=1e-14)
    assert_close(sums, R.T @ (whole * steps), 1e-5)


@pytest.mark.parametrize("size", [1e-13, 1.0, 1e17])
@pytest.mark.parametrize("n_filled", [1, 2, 3, 1280, 6000])
def test_constant_rows_at_the_extremes_do_not_overflow(bits, size, n_filled):
    Z = np.zeros((6000, 3))
    Z[:n_filled] = size * np.array([1, -1, 1])
    assert_close(summed(Z, np.ones((6000, 1)), bits)[0], Z.T @ Z, 1e-3)


def test_the_noise_is_what_rounding_adds(bits):
    Z = np.cos(np.random.default_rng(0).uniform(0, 7, (1280, 40))).astype("f4")
    _, rounded, adder = summed(Z, np.eye(1280), bits)
    assert_close(adder.noise, np.square(rounded - Z).sum(axis=0), 0.05)
    if bits == 16:
        assert_close(adder.noise, integers.expected_noise(np.square(Z).sum(axis=0)), 1e-3)
