"""The estimators' choice among int16, float32 and float64 products."""

import sys
import warnings
from functools import partial

import dask.array as da
import numpy as np
import pytest
from scipy.linalg import LinAlgWarning

import dask_rff
from dask_rff import GramSearchCV, IdentityFeatures, NystromFeatures, RandomFourierFeatures
from dask_rff.features.routes.blas import BlasRoute
from tests.support import CountingSource, FixedNystrom, assert_close, regression, relative_error

# Flat inputs would otherwise take the Fourier-sum route, which has no products to round.
KernelRidge, SignedNMF, gram = (
    partial(call, method="blas")
    for call in (dask_rff.KernelRidge, dask_rff.SignedNMF, dask_rff.gram)
)
WIDE, Y = regression(70_000, p=16, outputs=2)
FLAT = WIDE[:, :2]
SURFACE = np.sin(FLAT[:, 0] * np.cos(FLAT[:, 1]))
SMOOTH = np.sin(WIDE[:, :2]) + 0.2 * Y
FEATURES = RandomFourierFeatures(256, gamma=0.05)


@pytest.fixture(autouse=True, params=["int16", "float32"])
def rounded(request, monkeypatch):
    """The precision that "auto" tries first, which depends on the processor."""
    monkeypatch.setattr(BlasRoute, "favours_integers", lambda _: request.param == "int16")
    return request.param


def assert_matches_float64(model, X, y, **more):
    exact = SignedNMF(model.features, alpha=model.alpha, precision="float64").fit(X, y, **more)
    assert_close(model.predict(X[:5000]), exact.predict(X[:5000]), 1e-3)


def test_a_small_job_takes_float64():
    assert SignedNMF(FEATURES).fit(WIDE[:500].astype("f4"), Y[:500]).precision_ == "float64"


@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_a_large_well_conditioned_job_is_rounded(rounded, alpha, offset):
    model = SignedNMF(FEATURES, alpha=alpha).fit(WIDE + offset, SMOOTH)
    assert model.precision_ == rounded
    assert_matches_float64(model, WIDE + offset, SMOOTH)
    assert model.partial_fit(WIDE[:9] + offset, Y[:9]).precision_ == rounded


def test_the_pilot_sees_an_ill_conditioned_job_coming():
    source = CountingSource(FLAT)
    model = SignedNMF(RandomFourierFeatures(256), alpha=1e-6).fit(source.lazy(10_000), SURFACE)
    assert (model.precision_, source.passes) == ("float64", 2)


def test_large_projections_take_float64():
    seconds = np.random.default_rng(0).uniform(0, 3e7, size=(70_000, 1))
    model = SignedNMF(RandomFourierFeatures(256, gamma=1 / 7200)).fit(seconds, Y)
    assert model.precision_ == "float64"


def test_a_failed_check_repeats_the_pass():
    # Lazy weights are not seen by the pilot.
    weights = da.full(70_000, 1e7, chunks=10_000)
    with pytest.warns(LinAlgWarning, match="repeated in float64"):
        model = SignedNMF(FEATURES, alpha=1).fit(FLAT, SURFACE, weights)
    assert model.precision_ == "float64"
    assert_matches_float64(model, FLAT, SURFACE, sample_weight=weights)


@pytest.mark.parametrize("alpha", [0, 1e-8])
def test_a_coarse_summary_warns(alpha):
    g = gram(FLAT[:5000], SURFACE[:5000], FEATURES, precision="float32")
    with pytest.warns(LinAlgWarning, match="too coarse.*precision='float64', or raise alpha"):
        model = SignedNMF(alpha=alpha).fit_gram(g)
    assert model.score(FLAT[:5000], SURFACE[:5000]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (1.7e9, 1e7)])
@pytest.mark.parametrize("rows", [WIDE, FLAT], ids=["wide", "flat"])
@pytest.mark.filterwarnings("ignore:The best .* edge of the grid")
def test_a_rounded_ridge_keeps_its_std_and_its_scores(rounded, rows, x_offset, y_offset):
    X, y, grid = rows + x_offset, Y + y_offset, {"alpha": [0.1, 1, 10]}
    found, expected = (
        GramSearchCV(KernelRidge(FEATURES, precision=precision), grid).fit(X, y)
        for precision in ("auto", "float64")
    )
    # So little of y can be told from two of its columns that integers would move the fit too far.
    assert found.best_estimator_.precision_ in (rounded, "float32")
    scores = [search.cv_results_["mean_test_score"] for search in (found, expected)]
    np.testing.assert_allclose(*scores, rtol=1e-3)
    (mean, std), exact = (s.predict(X[:5000], return_std=True) for s in (found, expected))
    assert_close(mean - y_offset, exact[0] - y_offset, 1e-3)
    np.testing.assert_allclose(std, exact[1], rtol=1e-3)


def test_residuals_that_float32_would_lose_take_float64(rounded):
    y = da.from_array(np.sin(0.3 * FLAT[:, 0]), chunks=9000)
    assert SignedNMF(FEATURES).fit(FLAT, y).precision_ == rounded
    assert KernelRidge(FEATURES).fit(FLAT, y).precision_ == "float64"
    model = KernelRidge(FEATURES, precision="float32").fit(FLAT, y)
    with pytest.warns(LinAlgWarning, match="return_std may be off.*precision='float64'"):
        model.predict(FLAT[:9], return_std=True)


def test_residuals_that_even_float64_loses_warn():
    x = 1e6 * FLAT[:5000, :1]
    model, y = KernelRidge(IdentityFeatures()), x[:, 0] + 1e-3 * Y[:5000, 0]
    with pytest.warns(LinAlgWarning, match="float64 summary"):
        model.fit(x, y).predict(x, return_std=True)
    with pytest.warns(LinAlgWarning, match="may be off"):
        GramSearchCV(model, {"alpha": [1]}).fit(x, y)


def test_the_first_rows_of_sorted_data_do_not_mislead_the_pilot():
    times = da.linspace(0, 10, 100_000, chunks=10_000)[:, None]
    y = np.random.default_rng(0).normal(size=100_000)
    model = KernelRidge(RandomFourierFeatures(256, gamma=1.0), alpha=1e-2)
    assert model.fit(times, y).precision_ == "float64"


@pytest.mark.slow
def test_a_search_repeats_only_the_maps_that_failed():
    weights, grid = da.full(70_000, 1e4, chunks=10_000), {"features__gamma": [0.05, 1e3]}
    with pytest.warns(LinAlgWarning, match="repeated in float64"):
        search = GramSearchCV(KernelRidge(FEATURES, alpha=1), grid).fit(
            FLAT, Y, sample_weight=weights
        )
    assert (search.n_passes_, search.best_estimator_.precision_) == (2, "float64")


@pytest.mark.slow
def test_nystrom_takes_float64_and_warns_where_float32_is_forced():
    model = KernelRidge(NystromFeatures(256), alpha=1e-2)
    assert model.fit(FLAT.astype("f4"), Y).precision_ == "float64"
    with pytest.warns(LinAlgWarning, match="precision='float64'"):
        model.set_params(precision="float32").fit(FLAT, Y)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["matern", "laplacian"])
def test_a_rougher_nystrom_kernel_is_rounded_where_that_is_safe(rounded, kernel):
    model = KernelRidge(FixedNystrom(256, kernel=kernel), alpha=10).fit(WIDE, SMOOTH)
    assert model.precision_ == rounded
    exact = KernelRidge(model.features, alpha=10, precision="float64").fit(WIDE, SMOOTH)
    assert_close(model.predict(WIDE[:5000]), exact.predict(WIDE[:5000]), 1e-3)
    assert KernelRidge(NystromFeatures(256), alpha=10).plan(WIDE, Y).precision == "float64"


def test_the_pilot_sees_what_whitening_does_to_rounding_error():
    source, features = CountingSource(FLAT), FixedNystrom(256, kernel="matern", nu=2.5)
    model = KernelRidge(features, alpha=1e-4).fit(source.lazy(10_000), Y)
    assert (model.precision_, source.passes) == ("float64", 2)


@pytest.mark.parametrize("kernel", ["matern", "laplacian"])
def test_landmarks_take_integers_at_the_usual_penalty(rounded, kernel):
    model = KernelRidge(NystromFeatures(300, gamma="median", kernel=kernel), alpha=0.1)
    weights, y = np.random.default_rng(0).exponential(size=len(Y)), SURFACE + 0.1 * Y[:, 0]
    if model.fit(WIDE, y, weights).precision_ != "int16":
        assert rounded == "float32"
    exact = KernelRidge(model.features_, alpha=0.1, precision="float64").fit(WIDE, y, weights)
    assert_close(model.predict(WIDE[:5000]), exact.predict(WIDE[:5000]), 3e-4)


def test_the_pilot_keeps_pure_noise_from_integers():
    noise = np.random.default_rng(0).normal(size=len(Y))
    model = KernelRidge(RandomFourierFeatures(256, gamma=0.003), alpha=0.01).fit(WIDE, noise)
    assert model.precision_ == "float32"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_integers_are_within_their_tolerance_or_warn(rounded, seed):
    rng, precision = np.random.default_rng(seed), {"int16": "int16", "float32": "int8"}[rounded]
    X, kind = WIDE[:8000, : rng.integers(2, 16)], (RandomFourierFeatures, NystromFeatures)[seed % 2]
    y, alpha = (
        np.sin(X[:, 0]) + 10 ** rng.uniform(-2, 1) * rng.normal(size=8000),
        10 ** rng.uniform(-3, 2),
    )
    features = kind(200, gamma="median", kernel="matern").fit(X)
    exact = KernelRidge(features, alpha=alpha, precision="float64").fit(X, y).predict(X)
    with warnings.catch_warnings(record=True, action="always") as seen:
        found = KernelRidge(features, alpha=alpha, precision=precision).fit(X, y).predict(X)
    assert seen or relative_error(found, exact) < (1e-3 if precision == "int16" else 0.02)


def test_integers_need_no_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    labels = np.arange(3000) % 70
    exact, rough = (
        gram(WIDE[:3000], labels, FEATURES, classes="auto", precision=p)
        for p in ("float64", "int8")
    )
    assert_close(rough.S, exact.S, 1e-3)
    assert_close(rough.G0, exact.G0, 5e-3)


def test_a_lazy_input_is_rounded_at_a_small_penalty_as_one_in_memory_is(rounded):
    model, lazy = KernelRidge(FEATURES, alpha=1e-3), da.from_array(WIDE, chunks=(10_000, -1))
    assert model.fit(WIDE, SMOOTH).precision_ == model.fit(lazy, SMOOTH).precision_ == rounded
    exact = KernelRidge(FEATURES, alpha=1e-3, precision="float64").fit(WIDE, SMOOTH)
    assert_close(model.predict(WIDE[:5000]), exact.predict(WIDE[:5000]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.3, 0.03])
@pytest.mark.filterwarnings("ignore:The rounded summary turned out too coarse")
def test_rounding_costs_a_chosen_penalty_next_to_nothing(noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120_000, 10))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 3 + rng.normal(0, noise, len(X))
    models = (KernelRidge(RandomFourierFeatures(600), precision=p) for p in ("auto", "float64"))
    found, exact = (1 - m.fit(X[20_000:], y[20_000:]).score(X[:20_000], y[:20_000]) for m in models)
    assert found < 1.003 * exact
