import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.preprocessing import StandardScaler

from dask_rff import RandomFourierFeatures
from tests.support import CountingSource, assert_close, explicit, regression

VARIANTS = pytest.mark.parametrize("variant", ["cos", "cos_sin"])
X, _ = regression(60)


KERNELS = [
    ({}, rbf_kernel(X, gamma=0.3)),
    ({"orthogonal": True}, rbf_kernel(X, gamma=0.3)),
    ({"kernel": "laplacian"}, laplacian_kernel(X, gamma=0.3)),
    ({"kernel": "matern"}, Matern(1 / np.sqrt(0.6), nu=1.5)(X)),
    ({"kernel": "matern", "nu": 0.5, "orthogonal": True}, Matern(1 / np.sqrt(0.6), nu=0.5)(X)),
]


def kernel_error(exact, D, **settings):
    Z = RandomFourierFeatures(D, **{"gamma": 0.3, **settings}).fit_transform(X)
    return np.sqrt(np.mean((Z @ Z.T - exact) ** 2))


@VARIANTS
@pytest.mark.parametrize(("settings", "exact"), KERNELS)
@pytest.mark.parametrize("D", [200, 20_000])
def test_converges_to_the_exact_kernel(variant, settings, exact, D):
    assert kernel_error(exact, D, variant=variant, **settings) < 1.5 / np.sqrt(D)


def test_orthogonal_frequencies_are_orthogonal_and_closer():
    W = RandomFourierFeatures(10, orthogonal=True).fit(X).frequencies_
    for block in np.split(W, [4, 8], axis=1):
        assert_close(block.T @ block, np.diag((block**2).sum(axis=0)), 1e-14)
    settings = {"exact": rbf_kernel(X, gamma=0.05), "D": 64, "gamma": 0.05, "variant": "cos_sin"}
    plain, orthogonal = (
        np.mean([kernel_error(**settings, orthogonal=o, random_state=s) for s in range(30)])
        for o in (False, True)
    )
    assert orthogonal < 0.9 * plain


@pytest.mark.parametrize("settings", [settings for settings, _ in KERNELS])
def test_every_kernel_nests(settings):
    small, large = (RandomFourierFeatures(D, **settings).fit(X) for D in (6, 50))
    assert_close(large.frequencies_[:, :6], small.frequencies_, 1e-14)


def test_heavy_tails_keep_their_phase_in_float32():
    features, single = RandomFourierFeatures(5000, kernel="laplacian").fit(X), X.astype("f4")
    assert_close(features.transform(single), explicit(features, single), 1e-5)


@VARIANTS
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_matches_the_formula(variant, standardize, convert):
    features = RandomFourierFeatures(32, variant=variant, standardize=standardize).fit(convert(X))
    assert_close(features.transform(convert(X)), explicit(features, X), 1e-13)
    single = features.transform(convert(X.astype(np.float32)))
    assert single.dtype == np.float32
    assert_close(single, explicit(features, X), 1e-5)


@VARIANTS
def test_draws_nest_and_gamma_only_scales_them(variant):
    small = RandomFourierFeatures(10, gamma=1, variant=variant).fit(X)
    large = RandomFourierFeatures(50, gamma=4, variant=variant).fit(X)
    M = small.frequencies_.shape[1]
    assert_close(large.frequencies_[:, :M], 2 * small.frequencies_, 1e-15)
    if variant == "cos":
        np.testing.assert_array_equal(large.phases_[:M], small.phases_)


def test_a_seed_gives_the_same_map_in_every_release():
    features = RandomFourierFeatures(2, gamma=0.5, random_state=0).fit(X[:, :2])
    assert_close(
        features.frequencies_,
        [[-0.15671742047707707, -0.6393835023916311], [0.37795357973504884, 0.3797098147190795]],
        1e-15,
    )
    assert_close(features.phases_, [4.254953341814156, 1.5267307682835949], 1e-15)


def test_standardize_is_a_standard_scaler_in_front():
    wild = np.column_stack([X * [1e-6, 1, 1e3, 1e6] + 50, np.full(len(X), 0.1)])
    Z = RandomFourierFeatures(32, standardize=True).fit_transform(wild)
    scaled = StandardScaler().fit_transform(wild)
    assert_close(Z, RandomFourierFeatures(32).fit_transform(scaled), 1e-6)


def test_a_fixed_gamma_reads_nothing_and_transform_is_lazy():
    source = CountingSource(X)
    Z = RandomFourierFeatures(8, gamma=1.0).fit_transform(source.lazy(16))
    assert isinstance(Z, da.Array)
    assert source.passes == 0
    assert_close(Z.compute(), RandomFourierFeatures(8, gamma=1.0).fit_transform(X), 1e-14)
    assert source.passes == 1


def test_a_drawn_map_pickles_without_its_frequencies():
    features = RandomFourierFeatures(1000, gamma=1.0).fit(np.zeros((2, 1000)))
    W, stored = features.frequencies_, pickle.dumps(features)
    assert len(stored) < W.nbytes / 100
    np.testing.assert_array_equal(pickle.loads(stored).frequencies_, W)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components must be at least 1, got 0"),
        ({"n_components": 2.5}, TypeError, "n_components must be an integer"),
        ({"n_components": 7, "variant": "cos_sin"}, ValueError, "even n_components, got 7"),
        ({"gamma": -1}, ValueError, "gamma must be finite and above 0, got -1"),
        ({"gamma": "best"}, ValueError, "'median', 'narrow', 'nearest', 'scale'; got 'best'"),
        ({"kernel": "laplacian", "orthogonal": True}, ValueError, "same in every direction"),
        ({"kernel": "matern", "nu": 0}, ValueError, "nu must be finite and above 0"),
        ({"kernel": "poly"}, ValueError, "kernel must be one of"),
        ({"variant": "sin"}, ValueError, "variant must be one of"),
        ({"frequencies": np.ones((3, 5)), "phases": np.ones(5)}, ValueError, r"\(4, any\)"),
        ({"frequencies": np.ones((4, 5))}, ValueError, "needs phases"),
        ({"frequencies": np.ones((4, 5)), "phases": np.ones(6)}, ValueError, "phases must have"),
        ({"phases": np.ones(5)}, ValueError, "both, or neither"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        RandomFourierFeatures(**settings).fit(X)


@pytest.mark.parametrize("fill", [1e9, 1e20, 9.97e36])
def test_an_outlier_leaves_the_other_rows_alone(fill):
    features, single = RandomFourierFeatures(64).fit(X), X.astype("f4")
    single[0, 0] = fill
    assert_close(features.transform(single)[1:], explicit(features, X[1:]), 1e-5)
