import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from dask_rff import bandwidth, gram
from tests.support import (
    CountingSource,
    FixedFourier,
    FixedNystrom,
    FixedRidge,
    assert_close,
    regression,
)

X, Y = regression(400)


@pytest.mark.parametrize("landmarks", ["random", "kmeans"])
def test_converges_to_the_exact_kernel(landmarks):
    rows = points = X
    if landmarks == "kmeans":
        # A centre is a mean of several rows, so it meets a point only if rows cluster there.
        points = X[:40]
        rows = points.repeat(20, axis=0) + np.random.default_rng(0).normal(0, 1e-6, (800, 4))
    errors = []
    for m in (10, 100, 400):
        Z = FixedNystrom(m, gamma=0.2, landmarks=landmarks).fit(rows).transform(points)
        errors.append(np.abs(Z @ Z.T - rbf_kernel(points, gamma=0.2)).mean())
    assert errors[0] > 10 * errors[1]
    assert errors[2] < 1e-7


@pytest.mark.parametrize("p", [1, 2, 4])
def test_weak_modes_are_dropped(p):
    features = FixedNystrom(100).fit(X[:, :p])
    values, vectors = np.linalg.eigh(rbf_kernel(features.landmarks_, gamma=features.gamma_))
    kept = values >= 1e-8 * values[-1]
    assert features.n_components_ == kept.sum()
    affinities = rbf_kernel(X[:, :p], features.landmarks_, features.gamma_)
    expected, Z = (
        affinities @ vectors[:, kept] / np.sqrt(values[kept]),
        features.transform(X[:, :p]),
    )
    assert_close(Z @ Z.T, expected @ expected.T, 1e-7)


@pytest.mark.parametrize("landmarks", ["random", "kmeans"])
@pytest.mark.parametrize("standardize", [False, True])
def test_the_map_is_the_same_for_any_input(landmarks, standardize):
    features, source = (
        FixedNystrom(20, landmarks=landmarks, standardize=standardize),
        CountingSource(X),
    )
    expected = features.fit_transform(X)
    assert features.gamma_ == bandwidth(X, standardize=standardize).gamma
    np.testing.assert_array_equal(features.fit(source.lazy(33)).transform(X), expected)
    assert source.passes == 1
    assert_close(features.fit_transform(scipy.sparse.csr_array(X)), expected, 1e-9)


def test_standardize_undoes_units():
    features = FixedNystrom(20, standardize=True)
    assert_close(features.fit_transform(X * [1e-5, 1, 10, 1e7]), features.fit_transform(X), 1e-9)


def test_kmeans_finds_better_landmarks():
    rows, _ = make_blobs(800, centers=5, random_state=0)
    random, placed = (FixedNystrom(100, landmarks=kind).fit(rows) for kind in ("random", "kmeans"))
    errors = [cdist(rows, f.landmarks_, "sqeuclidean").min(axis=1).mean() for f in (random, placed)]
    assert errors[1] < 0.7 * errors[0]


def test_a_year_of_seconds_keeps_its_minutes():
    times = 1.7e9 + np.array([[0.0], [30], [3e7], [3e7 + 45], [1.5e7]])
    Z = FixedNystrom(gamma=1 / 7200).fit_transform(times)
    assert_close(Z @ Z.T, np.exp(-((times - times.T) ** 2) / 7200), 1e-9)


def test_the_summary_is_that_of_the_features_in_float64():
    features = FixedNystrom(30, gamma=0.5).fit(X)
    g = gram(da.from_array(X.astype("f4"), chunks=70), Y, features, block_size=8)
    Z = g.feature_block(slice(None))
    assert g.precision == "float64"
    assert_close(g.S, Z.T @ Z)
    assert_close(g.G0, Y.T @ Z)
    with pytest.raises(ValueError, match="different feature maps"):
        g + gram(X, Y, FixedNystrom(30, gamma=0.5, random_state=1))


def test_bad_settings():
    with pytest.raises(ValueError, match=r"landmarks must have shape \(any, 4\)"):
        FixedNystrom(landmarks=X[:5, :2]).fit(X)
    with pytest.raises(ValueError, match="'random', 'kmeans'"):
        FixedNystrom(landmarks="grid").fit(X)
    with pytest.raises(MemoryError, match="Lower n_components"):
        FixedNystrom(10**6).fit(da.zeros((10**7, 2)))


KERNELS = [
    ({}, lambda A, B: rbf_kernel(A, B, gamma=0.2)),
    ({"kernel": "laplacian"}, lambda A, B: laplacian_kernel(A, B, gamma=0.2)),
    *(({"kernel": "matern", "nu": nu}, Matern(0.4**-0.5, nu=nu)) for nu in (0.5, 1.5, 2.5, 0.8, 4)),
]
LENGTHS = np.array([0.5, 1, 2, 30])


@pytest.mark.parametrize(("settings", "exact"), KERNELS)
@pytest.mark.parametrize("convert", [np.asarray, np.float32, scipy.sparse.csr_array])
def test_every_kernel_with_length_scales(settings, exact, convert):
    features = FixedNystrom(70, gamma=0.2, length_scales=LENGTHS, whiten=False, **settings)
    expected = exact(X / LENGTHS, features.fit(X).landmarks_ / LENGTHS)
    bound = 1e-5 if convert is np.float32 else 1e-10
    np.testing.assert_allclose(features.transform(convert(X)), expected, atol=bound)


@pytest.mark.parametrize(("settings", "exact"), KERNELS[:4])
@pytest.mark.parametrize("whiten", [True, "damped"])
def test_with_every_row_a_landmark_the_model_is_exact_kernel_ridge(settings, exact, whiten):
    rows, new = X[:100], X[100:]
    features = FixedNystrom(100, gamma=0.2, whiten=whiten, **settings)
    model = FixedRidge(features, alpha=0.5, fit_intercept=False).fit(rows, Y[:100])
    expected = exact(new, rows) @ np.linalg.solve(exact(rows, rows) + 0.5 * np.eye(100), Y[:100])
    assert_close(model.predict(new), expected, 1e-5)


@pytest.mark.parametrize("kind", [FixedNystrom, FixedFourier])
def test_length_scales_divide_the_columns_before_a_rule_chooses_gamma(kind):
    scaled = kind(30, length_scales=LENGTHS).fit_transform(X)
    assert_close(scaled, kind(30).fit_transform(X / LENGTHS), 1e-8)
    for bad in ([1, 2], [1, 1, 0, 1], [1, 1, np.nan, 1]):
        with pytest.raises(ValueError, match="length_scales"):
            kind(length_scales=bad).fit(X)


def test_coefficients_cannot_be_changed_behind_the_predictor():
    model = FixedRidge(FixedNystrom(20), fit_intercept=False).fit(X, Y)
    with pytest.raises(ValueError, match="read-only"):
        model.coef_ *= 2
