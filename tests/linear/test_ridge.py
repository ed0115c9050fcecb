import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from sklearn import kernel_approximation, kernel_ridge
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics.pairwise import rbf_kernel

from dask_rff import (
    IdentityFeatures,
    KernelRidgeClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    gram,
)
from tests.support import (
    CountingSource,
    FixedNystrom,
    FixedRidge,
    assert_close,
    explicit,
    labelled,
    one_hot,
    regression,
)

X, Y = regression()
_, LABELS = labelled()
WEIGHTS = np.random.default_rng(0).exponential(size=300) * (np.arange(300) % 9 > 0)
FEATURES = RandomFourierFeatures(60).fit(X)
Z = explicit(FEATURES, X)
MAPS = [
    RandomFourierFeatures(60, variant="cos_sin", orthogonal=True),
    RandomFourierFeatures(60, kernel="laplacian", standardize=True),
    RandomFourierFeatures(500, kernel="matern"),
    FixedNystrom(60),
    FixedNystrom(30, landmarks="kmeans"),
    IdentityFeatures(),
]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("y", [Y, Y[:, 0]], ids=["matrix", "vector"])
def test_equals_ridge_on_explicit_features(intercept, weights, y):
    expected = Ridge(0.03, fit_intercept=intercept).fit(Z, y, weights)
    model = FixedRidge(FEATURES, alpha=0.03, fit_intercept=intercept, block_size=8)
    model.fit(da.from_array(X, chunks=70), y, weights)
    assert_close(model.coef_, expected.coef_, 1e-8)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, rtol=1e-8)
    assert_close(model.predict(X), expected.predict(Z), 1e-8)
    assert model.score(X, y, weights) == pytest.approx(expected.score(Z, y, weights), rel=1e-8)


@pytest.mark.parametrize("features", MAPS, ids=repr)
def test_every_map_with_every_model(features):
    model = FixedRidge(features, block_size=16).fit(X, Y)
    explicit_features = model.features_.transform(X)
    expected = Ridge(0.1).fit(explicit_features, Y)
    assert_close(model.coef_, expected.coef_, 1e-8)
    assert_close(model.predict(X), expected.predict(explicit_features), 1e-8)
    nmf = SignedNMF(features, rank=2, tol=1e-12).fit(X, Y)
    explicit_features = nmf.features_.transform(X)
    direct = SignedNMF(IdentityFeatures(), rank=2, tol=1e-12).fit(explicit_features, Y)
    assert_close(nmf.predict(X), direct.predict(explicit_features), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("p", range(1, 9))
@pytest.mark.parametrize("alpha", [1e-3, 0.1])
def test_nystrom_on_few_dimensions(p, alpha):
    rows, y = regression(3000, p, 1, seed=p)
    model = FixedRidge(FixedNystrom(300), alpha=alpha).fit(rows, y[:, 0])
    own = model.features_.transform(rows)
    assert_close(model.predict(rows), Ridge(alpha).fit(own, y[:, 0]).predict(own), 1e-4)


def test_nystrom_equals_that_of_scikit_learn():
    theirs = kernel_approximation.Nystroem(gamma=0.5, n_components=80, random_state=0).fit(X)
    expected = Ridge(0.1).fit(theirs.transform(X), Y).predict(theirs.transform(X))
    model = FixedRidge(FixedNystrom(gamma=0.5, landmarks=theirs.components_)).fit(X, Y)
    assert_close(model.predict(X), expected, 1e-8)


def test_nystrom_on_every_row_is_exact_kernel_ridge():
    exact = kernel_ridge.KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(X, Y)
    model = FixedRidge(FixedNystrom(gamma=0.5), fit_intercept=False).fit(X, Y)
    assert_close(model.predict(X + 0.1), exact.predict(X + 0.1), 1e-6)


@pytest.mark.parametrize("features", [FEATURES, FixedNystrom(50).fit(X)], ids=["rff", "nystrom"])
def test_partial_fit_and_fit_gram_equal_one_fit(features):
    expected, model = FixedRidge(features).fit(X, Y, WEIGHTS), FixedRidge(features)
    for rows in np.split(np.arange(300), [2, 100]):
        model.partial_fit(X[rows], Y[rows], WEIGHTS[rows])
    pooled = FixedRidge().fit_gram(gram(X, Y, features, sample_weight=WEIGHTS))
    for other in (model, pooled):
        assert_close(other.coef_, expected.coef_, 1e-8)
        assert_close(other.predict(X, True)[1], expected.predict(X, True)[1], 1e-8)


def bayesian_std(Z, Y, weights, alpha, intercept, remainder=0):
    """The posterior under a normal prior on the coefficients, and a flat one on the intercept."""
    design = np.column_stack([Z, np.ones(len(Z))]) if intercept else Z
    prior = np.diag([alpha] * Z.shape[1] + [0] * intercept)
    covariance = np.linalg.inv(design.T @ (design * weights[:, None]) + prior)
    hat = design @ covariance @ design.T * weights
    variance = weights @ (Y - hat @ Y) ** 2 / (np.count_nonzero(weights) - np.trace(hat))
    return np.sqrt(np.multiply.outer(np.diag(design @ covariance @ design.T) + remainder, variance))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", [np.ones(300), WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("y", [Y, Y[:, 0]], ids=["matrix", "vector"])
@pytest.mark.parametrize("features", [FEATURES, FixedNystrom(40).fit(X)], ids=["rff", "nystrom"])
def test_std_equals_the_dense_posterior(intercept, weights, y, features):
    model = FixedRidge(features, fit_intercept=intercept).fit(X, y, weights)
    Z = features.transform(X)
    remainder = (1 - np.square(Z).sum(axis=1)) / 0.1 if isinstance(features, NystromFeatures) else 0
    expected = bayesian_std(Z, y, weights, 0.1, intercept, remainder)
    assert_close(model.predict(X, return_std=True)[1], expected, 1e-8)


def test_nystrom_std_equals_the_exact_gaussian_process_near_and_far():
    x, y, new = X[:40, :1], Y[:40, 0], np.linspace(-9, 9, 13)[:, None]
    K, k = rbf_kernel(x, gamma=2), rbf_kernel(new, x, gamma=2)
    inverse = np.linalg.inv(K + 0.1 * np.eye(40))
    noise = np.square(y - K @ inverse @ y).sum() / (40 - np.trace(K @ inverse))
    expected = np.sqrt(noise / 0.1 * (1 - np.diag(k @ inverse @ k.T)))
    model = FixedRidge(FixedNystrom(40, gamma=2.0), fit_intercept=False).fit(x, y)
    assert_close(model.predict(new, return_std=True)[1], expected, 1e-3)


def test_std_is_lazy_and_shares_the_read():
    model, source = FixedRidge(FEATURES).fit(X, Y), CountingSource(X)
    size = len(pickle.dumps(model))
    lazy = model.predict(source.lazy(70), return_std=True)
    assert source.passes == 0
    assert_close(da.compute(*lazy), model.set_params(alpha=9).predict(X, return_std=True))
    assert source.passes == 1
    assert len(pickle.dumps(model)) < 1.1 * size


def test_std_needs_a_degree_of_freedom():
    model = FixedRidge(RandomFourierFeatures(60, gamma=1.0), alpha=0).fit(X[:20], Y[:20])
    assert_close(model.predict(X[:20]), Y[:20], 1e-8)
    with pytest.raises(ValueError, match="Raise alpha"):
        model.predict(X, return_std=True)


@pytest.mark.parametrize("features", [MAPS[0], *MAPS[3:]], ids=repr)
def test_offsets_cost_nothing(features):
    # An offset rotates each cos and sin pair, which ridge does not see.
    expected = FixedRidge(features).fit(X, Y).predict(X, return_std=True)
    mean, std = FixedRidge(features).fit(X + 1.7e9, Y + 1e7).predict(X + 1.7e9, return_std=True)
    assert_close(mean - 1e7, expected[0], 1e-5)
    assert_close(std, expected[1], 1e-5)


def test_columns_of_any_scale():
    scales = np.array([1e-8, 1, 1e4, 1e9])
    model = FixedRidge(IdentityFeatures(), alpha=0).fit(X * scales, Y)
    assert_close(model.coef_ * scales, Ridge(0).fit(X, Y).coef_, 1e-10)


def test_singular_summaries_give_a_right_answer_or_a_warning():
    doubled = np.hstack([X, X, np.ones((300, 1))])
    model = FixedRidge(IdentityFeatures(), alpha=0).fit(doubled, Y)
    half = Ridge(0).fit(X, Y).coef_ / 2
    assert_close(model.coef_, np.hstack([half, half, np.zeros((3, 1))]), 1e-8)
    with pytest.warns(LinAlgWarning, match="raise alpha to"):
        model.set_params(alpha=1e-30).fit(doubled, Y)
    assert_close(model.coef_[:, :4], half, 1e-8)


def test_constant_inputs_predict_the_mean():
    model = FixedRidge(RandomFourierFeatures(8, gamma=1.0), alpha=0).fit(np.ones((300, 2)), Y)
    assert_close(model.predict([[1.0, 1.0]])[0], Y.mean(axis=0))


def test_the_classifier_is_ridge_on_indicators():
    model = KernelRidgeClassifier(FEATURES, alpha=0.1).fit(X, LABELS, WEIGHTS)
    expected = Ridge(0.1).fit(Z, one_hot(LABELS, model.classes_), WEIGHTS)
    assert_close(model.decision_function(X), expected.predict(Z), 1e-8)
    assert (model.predict(X) == RidgeClassifier(0.1).fit(Z, LABELS, WEIGHTS).predict(Z)).all()
    binary = KernelRidgeClassifier(FEATURES, alpha=0.1).fit(X, LABELS == "bee")
    expected = RidgeClassifier(0.1).fit(Z, LABELS == "bee").decision_function(Z)
    assert_close(binary.decision_function(X), expected, 1e-8)


def test_a_timestamp_beside_dependent_and_constant_columns():
    design = np.column_stack(
        [1.7e9 + 1e8 * X[:, 0], one_hot(LABELS, np.unique(LABELS)), 1e-3 * X[:, 1]]
    )
    model = FixedRidge(IdentityFeatures(), alpha=0, block_size=8)
    rows = np.column_stack([design, np.full(300, 37.77)])
    standard = (design - design.mean(axis=0)) / design.std(axis=0)
    expected = Ridge(1e-10).fit(standard, Y, WEIGHTS).predict(standard)
    assert_close(model.fit(rows, Y, WEIGHTS).predict(rows), expected, 1e-7)


def test_a_fill_value_of_weight_zero_changes_no_score():
    model, filled = FixedRidge(FEATURES).fit(X, Y), np.where(WEIGHTS[:, None] > 0, Y, 1e20)
    assert model.score(X, filled, WEIGHTS) == pytest.approx(model.score(X, Y, WEIGHTS))


def test_refitting_a_summarys_map_leaves_its_models_alone():
    g = gram(X, Y, RandomFourierFeatures(20))
    model = FixedRidge().fit_gram(g)
    expected = model.predict(X)
    g.features.fit(9 * X)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_labels_of_many_classes_are_predicted_in_little_memory():
    model = KernelRidgeClassifier(FEATURES).fit(np.tile(X, (4, 1)), np.arange(1200))
    tracemalloc.start()
    try:
        model.predict(da.ones((30_000, 4), chunks=-1)).compute()
        assert tracemalloc.get_traced_memory()[1] < 8 * 30_000 * 1200 / 4
    finally:
        tracemalloc.stop()


def test_the_noise_variance_is_the_residual_squares_over_their_degrees_of_freedom():
    rows, responses = regression(200)
    model = FixedRidge(RandomFourierFeatures(30), alpha=0.5).fit(rows, responses)
    Z = model.features_.transform(rows)
    Z -= Z.mean(axis=0)
    used = 1 + np.trace(Z @ np.linalg.solve(Z.T @ Z + 0.5 * np.eye(30), Z.T))
    squares = np.square(responses - model.predict(rows)).sum(axis=0)
    assert_close(model.noise_variance_, squares / (200 - used))
