"""Iterative refinement of a model whose rounded summary is too coarse for its penalty."""

import dask.array as da
import numpy as np
import pytest

from dask_rff import KernelRidge, KernelRidgeClassifier, NystromFeatures, RandomFourierFeatures
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.linear.gram import precision, refinement
from tests.support import CountingSource, assert_close, one_hot, regression, relative_error

X, Y = regression(20_000, p=5, outputs=3)
WEIGHTS = np.random.default_rng(1).exponential(size=len(X))


def dense_ridge(Z, Y, alpha, weights, *, has_intercept=True):
    z_mean = has_intercept * np.average(Z, axis=0, weights=weights)
    y_mean = has_intercept * np.average(Y, axis=0, weights=weights)
    weighted = (Z - z_mean).T * weights
    coef = np.linalg.solve(
        weighted @ (Z - z_mean) + alpha * np.eye(Z.shape[1]), weighted @ (Y - y_mean)
    )
    return (Z - z_mean) @ coef + y_mean


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("is_classifier", [True, False])
def test_refinement_mends_what_the_pilot_misjudged(monkeypatch, is_classifier, has_intercept):
    monkeypatch.setattr(precision, "choose_precision", lambda *_, **__: "int16")
    labels = Y.argmax(axis=1)
    y, targets = (labels, one_hot(labels, range(3))) if is_classifier else (Y, Y)
    kind = KernelRidgeClassifier if is_classifier else KernelRidge
    features = RandomFourierFeatures(100, gamma=0.02).fit(X)
    source = CountingSource(X)
    model = kind(features, alpha=3e-4, fit_intercept=has_intercept, method="blas")
    model.fit(source.lazy(3000), da.from_array(y), WEIGHTS)
    assert model.precision_ == "int16"
    assert 1 < source.passes <= 1 + refinement.MAX_PASSES

    Z = features.transform(X)
    expected = dense_ridge(Z, targets, 3e-4, WEIGHTS, has_intercept=has_intercept)
    assert_close(Z @ model.coef_.T + model.intercept_, expected, 1e-4)
    if not is_classifier:
        assert model.score_gram(model.gram_) == pytest.approx(model.score(X, y, WEIGHTS), abs=1e-5)


@pytest.mark.slow
def test_matern_landmarks_keep_integers_at_a_small_penalty(monkeypatch):
    monkeypatch.setattr(BlasRoute, "favours_integers", lambda _: True)
    rows, y = regression(30_000, p=8, outputs=1)
    features = NystromFeatures(800, kernel="matern", gamma=0.002).fit(rows)
    model = KernelRidge(features, alpha=0.003).fit(rows, y)
    exact = KernelRidge(features, alpha=0.003, precision="float64").fit(rows, y)
    assert model.precision_ == "int16"
    prediction, std = model.predict(rows[:1000], return_std=True)
    exact_prediction, exact_std = exact.predict(rows[:1000], return_std=True)
    assert relative_error(prediction, exact_prediction) < 1e-4
    assert relative_error(std, exact_std) < 1e-3

    # Later batches could not be refined, so a first one is summed exactly.
    assert KernelRidge(features, alpha=0.003).partial_fit(rows, y).precision_ == "float64"
