"""The non-negative factorisations, and the classifiers' scores and probabilities."""

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelNMF,
    KernelNMFClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    SignedNMFClassifier,
    gram,
)
from tests.support import CountingSource, assert_close, labelled, reference, regression

X, SIGNED = regression()
Y, LABELS = np.abs(SIGNED), labelled()[1]
FEATURES = NystromFeatures(30, gamma=0.5, whiten=False).fit(X)
IRIS = reference("nmf_nonnegative")


@pytest.mark.parametrize("case", IRIS["cases"], ids=lambda case: f"l1={case['l1']}")
def test_the_objective_is_below_rs(case):
    features = NystromFeatures(landmarks=IRIS["landmarks"], gamma=IRIS["gamma"], whiten=False)
    model = KernelNMF(features, rank=case["rank"], l1=case["l1"]).fit(IRIS["X"], IRIS["y"])
    Z = np.exp(-IRIS["gamma"] * cdist(IRIS["X"], IRIS["landmarks"], "sqeuclidean"))

    def objective(basis, coef):
        return np.sum((IRIS["y"] - Z @ (np.array(basis) @ coef).T) ** 2) + case["l1"] * np.sum(coef)

    assert objective(case["basis"], case["coef"]) == pytest.approx(case["objective"])
    assert objective(model.basis_, model.coef_) == pytest.approx(model.objective_)
    assert model.objective_ < case["objective"]
    assert model.basis_.min() == model.coef_.min() == 0


def test_memberships_are_the_shares_of_b_and_stay_lazy():
    model, source = KernelNMF(FEATURES, rank=2).fit(X, Y), CountingSource(X)
    B = np.exp(-0.5 * cdist(X, FEATURES.landmarks_, "sqeuclidean")) @ model.coef_.T
    soft, hard = model.memberships(source.lazy(64)), model.clusters(source.lazy(64))
    assert source.passes == 0
    assert_close(soft.compute(), B / B.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(hard.compute(), B.argmax(axis=1), strict=True)


def test_a_row_without_any_component_is_in_no_cluster():
    model = KernelNMF(IdentityFeatures()).fit(np.eye(2), np.eye(2))
    assert model.clusters([[0, 0], [0, 3]]).tolist() == [-1, 1]
    assert model.memberships([[0, 0], [0, 3]]).tolist() == [[0.5, 0.5], [0, 1]]


def test_planted_clusters_and_their_profiles_are_recovered():
    rng = np.random.default_rng(0)
    group, profiles = rng.integers(3, size=400), np.kron(np.eye(3), [0.7, 0.3])
    rows = 6 * np.eye(3)[group] + rng.normal(size=(400, 3))
    model = KernelNMF(rank=3).set_params(features__n_components=60)
    model.fit(rows, rng.poisson(30 * profiles[group]))
    assert adjusted_rand_score(group, model.clusters(rows)) == 1
    np.testing.assert_allclose(model.basis_, profiles.T, atol=0.03)


@pytest.mark.slow
def test_the_default_kernel_is_narrow_enough_for_digits():
    rows, y = load_digits(return_X_y=True)
    assert KernelNMFClassifier().fit(rows[::2], y[::2]).score(rows[1::2], y[1::2]) > 0.94


def test_one_pass_a_summary_and_batches_agree():
    source = CountingSource(X)
    model = KernelNMFClassifier(FEATURES).fit(source.lazy(70), LABELS)
    assert source.passes == 1
    assert_close(KernelNMFClassifier().fit_gram(gram(X, LABELS, FEATURES)).coef_, model.coef_, 1e-8)
    batches = KernelNMFClassifier(FEATURES).partial_fit(X[:99], LABELS[:99])
    assert_close(batches.partial_fit(X[99:], LABELS[99:]).coef_, model.coef_, 1e-8)


def test_a_search_varies_l1_on_the_default_map():
    grid = {"l1": [0, 30], "features__n_components": [20]}
    search = GramSearchCV(KernelNMF(), grid, cv=2).fit(X, Y)
    assert search.best_params_["l1"] == 0
    assert search.best_estimator_.features_.whiten is False


@pytest.mark.parametrize("features", [RandomFourierFeatures(8), NystromFeatures(8)])
def test_a_signed_map_is_refused_before_any_row_is_read(features):
    source = CountingSource(X)
    with pytest.raises(ValueError, match=r"non-negative features.* or SignedNMF\."):
        KernelNMF(features).fit(source.lazy(50), Y)
    assert source.passes == 0
    with pytest.raises(ValueError, match="or SignedNMFClassifier"):
        KernelNMFClassifier().fit_gram(gram(X, LABELS, features))


def test_one_negative_value_is_refused():
    spoiled = Y.copy()
    spoiled[211, 1] = -1e-3
    with pytest.raises(ValueError, match=r"negative value -0\.001 at column 1 in row 211"):
        KernelNMF(FEATURES).fit(X, da.from_array(spoiled, chunks=50))
    with pytest.raises(ValueError, match="y has negative values"):
        KernelNMF().fit_gram(gram(X, Y, FEATURES) + gram(X, spoiled, FEATURES))
    with pytest.raises(ValueError, match="non-negative features"):
        KernelNMF(IdentityFeatures()).fit(spoiled, Y)


def test_an_l1_that_leaves_nothing_warns():
    with pytest.warns(UserWarning, match="makes every coefficient zero"):
        assert not SignedNMF(FEATURES, l1=1e6).fit(X, Y).predict(X).any()


@pytest.mark.parametrize("cls", [SignedNMFClassifier, KernelNMFClassifier])
def test_scores_and_their_projection_on_the_simplex(cls):
    model = cls(FEATURES, probability="simplex").fit(X, LABELS)
    scores = model.transform(X) @ model.basis_.T
    assert_close(model.decision_function(da.from_array(X, chunks=70)).compute(), scores)

    def projected(row):
        shift = scipy.optimize.brentq(lambda s: np.maximum(row - s, 0).sum() - 1, -9, 9)
        return np.maximum(row - shift, 0)

    assert_close(model.predict_proba(X), np.array([projected(row) for row in scores]))
    pair = model.fit(X, LABELS == "cat")
    assert_close(pair.decision_function(X), pair.transform(X) @ pair.basis_.T @ [-1, 1])


def test_two_non_negative_scores_rank_rows_as_their_shares_do():
    model = KernelNMFClassifier(FEATURES).fit(X, LABELS == "cat")
    outputs = model.transform(X) @ model.basis_.T
    assert_close(model.decision_function(X), outputs @ [-1, 1] / outputs.sum(axis=1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probability": "softmax"}, "probability must be one of 'clip', 'simplex'"),
        ({"l1": -1}, "l1 must be finite and at least 0"),
        ({"l1": 1, "solver": "mu"}, "needs solver='als'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        SignedNMFClassifier(FEATURES, **settings).fit(X, LABELS)
