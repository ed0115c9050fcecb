"""Many classes, singular systems and int8 stay within what the manual promises."""

import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

from dask_rff import (
    IdentityFeatures,
    KernelRidge,
    KernelRidgeClassifier,
    RandomFourierFeatures,
    SignedNMFClassifier,
    gram,
)
from tests.support import CountingSource, assert_close, explicit, one_hot, regression

FEATURES = RandomFourierFeatures(32, gamma=0.3)


def allocated(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("int8", 1e-2)]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_many_classes_give_the_dense_sums(precision, tolerance, weighted):
    (X, _), y = regression(900), np.arange(900) % 200
    weights = np.arange(900) % 4 if weighted else None
    g = gram(X, y, FEATURES, classes="auto", sample_weight=weights, precision=precision)
    Y = one_hot(y, range(200)) * (1 if weights is None else weights[:, None])
    assert_close(g.G0, Y.T @ explicit(g.features, X), tolerance)


def test_many_classes_stay_within_the_plan():
    X, y, model = regression(20_000)[0], np.arange(20_000) % 3000, KernelRidgeClassifier(FEATURES)
    planned = model.plan(X, y)
    assert allocated(lambda: model.fit(X, y)) < planned.worker_memory + planned.driver_memory


@pytest.mark.parametrize("scale", [1, 1e7])
def test_a_singular_solve_holds_two_matrices_beside_the_summary(scale):
    X, Y = regression(200, 600)
    X[:, 0] *= scale
    g, model = gram(X, Y, IdentityFeatures()), KernelRidge(alpha=0)
    assert allocated(lambda: model.fit_gram(g)) < 18 * 600**2
    assert_close(model.predict(X), Y, 1e-8)


def test_nmf_refuses_a_huge_basis_before_the_pass_and_solves_a_thin_one():
    source, y = CountingSource(regression(2000)[0]), np.arange(2000) % 1000
    with pytest.raises(ValueError, match=r"1,000 classes.*lower rank to 20"):
        SignedNMFClassifier(FEATURES).fit(source.lazy(500), y)
    assert source.passes == 0
    with pytest.raises(ValueError, match="1,000 classes"):
        SignedNMFClassifier(FEATURES).fit(source.values, da.from_array(y))
    assert SignedNMFClassifier(FEATURES, rank=2).fit(source.values, y).basis_.shape == (1000, 2)


@pytest.mark.slow
@given(
    st.integers(0, 999), st.sampled_from([60, 600]), st.floats(-2, 1), st.sampled_from([0, 1, 4])
)
def test_int8_is_within_two_percent_or_warns(seed, n_rows, log_alpha, unevenness):
    (X, Y), rng = regression(n_rows, 3, 1, seed), np.random.default_rng(seed)
    weights = 100 * rng.random(n_rows) ** unevenness
    model = KernelRidge(FEATURES, alpha=100 * 10**log_alpha / 30, method="blas")
    exact = model.fit(X, Y, weights).predict(X)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", LinAlgWarning)
        rounded = model.set_params(precision="int8").fit(X, Y, weights).predict(X)
    spreads = [np.cov(v[:, 0], aweights=weights) for v in (rounded - exact, exact)]
    assert seen or spreads[0] < 0.02**2 * spreads[1]


@pytest.mark.parametrize(("n_rows", "dtype"), [(30_000, "float64"), (300, "float32")])
def test_a_plan_gives_the_precision_that_the_fit_takes(n_rows, dtype):
    X, Y = regression(n_rows, 8)
    X, model = X.astype(dtype), KernelRidge(RandomFourierFeatures(512), alpha=10)
    taken = model.fit(X, Y).precision_
    assert taken != dtype
    assert model.plan(X, Y).precision == taken
