import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel

from dask_rff import NystromFeatures, bandwidth, gram
from tests.support import CountingSource, assert_close, regression

X, Y = regression(400)


@pytest.mark.parametrize("landmarks", ["random", "kmeans"])
def test_converges_to_the_exact_kernel(landmarks):
    errors = []
    for m in (10, 100, 400):
        Z = NystromFeatures(m, gamma=0.2, landmarks=landmarks).fit_transform(X)
        errors.append(np.abs(Z @ Z.T - rbf_kernel(X, gamma=0.2)).mean())
    assert errors[0] > 10 * errors[1]
    assert errors[2] < 1e-7


@pytest.mark.parametrize("p", [1, 2, 4])
def test_weak_modes_are_dropped(p):
    features = NystromFeatures(100).fit(X[:, :p])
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
        NystromFeatures(20, landmarks=landmarks, standardize=standardize),
        CountingSource(X),
    )
    expected = features.fit_transform(X)
    assert features.gamma_ == bandwidth(X, standardize=standardize).gamma
    np.testing.assert_array_equal(features.fit(source.lazy(33)).transform(X), expected)
    assert source.passes == 1
    assert_close(features.fit_transform(scipy.sparse.csr_array(X)), expected, 1e-9)


def test_standardize_undoes_units():
    features = NystromFeatures(20, standardize=True)
    assert_close(features.fit_transform(X * [1e-5, 1, 10, 1e7]), features.fit_transform(X), 1e-9)


def test_kmeans_finds_better_landmarks():
    rows, _ = make_blobs(800, centers=5, random_state=0)
    random, placed = (
        NystromFeatures(100, landmarks=kind).fit(rows) for kind in ("random", "kmeans")
    )
    errors = [cdist(rows, f.landmarks_, "sqeuclidean").min(axis=1).mean() for f in (random, placed)]
    assert errors[1] < 0.7 * errors[0]


def test_a_year_of_seconds_keeps_its_minutes():
    times = 1.7e9 + np.array([[0.0], [30], [3e7], [3e7 + 45], [1.5e7]])
    Z = NystromFeatures(gamma=1 / 7200).fit_transform(times)
    assert_close(Z @ Z.T, np.exp(-((times - times.T) ** 2) / 7200), 1e-9)


def test_the_summary_is_that_of_the_features_in_float64():
    features = NystromFeatures(30, gamma=0.5).fit(X)
    g = gram(da.from_array(X.astype("f4"), chunks=70), Y, features, block_size=8)
    Z = g.feature_block(slice(None))
    assert g.precision == "float64"
    assert_close(g.S, Z.T @ Z)
    assert_close(g.G0, Y.T @ Z)
    with pytest.raises(ValueError, match="different feature maps"):
        g + gram(X, Y, NystromFeatures(30, gamma=0.5, random_state=1))


def test_bad_settings():
    with pytest.raises(ValueError, match=r"landmarks must have shape \(any, 4\)"):
        NystromFeatures(landmarks=X[:5, :2]).fit(X)
    with pytest.raises(ValueError, match="'random', 'kmeans'"):
        NystromFeatures(landmarks="grid").fit(X)
    with pytest.raises(MemoryError, match="Lower n_components"):
        NystromFeatures(10**6).fit(da.zeros((10**7, 2)))
