import pickle

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score

from dask_rff import IdentityFeatures, RandomFourierFeatures, SignedNMF, SignedNMFClassifier, gram
from tests.support import CountingSource, assert_close, explicit, labelled, regression

X, Y = regression()
_, LABELS = labelled()
WEIGHTS = np.arange(300) % 3
FEATURES = RandomFourierFeatures(40).fit(X)


def test_outputs_follow_from_the_factors():
    model = SignedNMF(FEATURES, rank=2, block_size=16).fit(X, Y)
    B = explicit(FEATURES, X) @ model.coef_.T
    assert_close(model.transform(X), B)
    assert_close(model.predict(X), B @ model.basis_.T)
    assert model.get_feature_names_out().tolist() == ["signednmf0", "signednmf1"]


@pytest.mark.parametrize("shape", [(300,), (300, 1)])
def test_predictions_have_the_shape_of_y(shape):
    model = SignedNMF(FEATURES).fit(X, Y[:, 0].reshape(shape))
    assert model.predict(X).shape == model.predict(da.from_array(X)).compute().shape == shape


@pytest.mark.parametrize("method", ["transform", "predict", "predict_proba"])
def test_nothing_is_read_until_computed(method):
    model, source = SignedNMFClassifier(FEATURES).fit(X, LABELS), CountingSource(X)
    lazy = getattr(model, method)(source.lazy(64))
    assert (source.passes, lazy.chunks[0]) == (0, (64, 64, 64, 64, 44))
    expected = getattr(model, method)(X)
    model.fit(X[:50], LABELS[:50])
    result = lazy.compute()
    assert source.passes == 1
    assert result.dtype == lazy.dtype == expected.dtype
    assert result.ravel().tolist() == pytest.approx(expected.ravel().tolist())


def test_a_fit_is_one_pass():
    x, y = CountingSource(X), CountingSource(LABELS)
    SignedNMFClassifier(FEATURES, block_size=8).fit(x.lazy(50), y.lazy(70))
    assert sorted(x.reads) == sorted(y.reads) == list(range(300))


def test_the_summary_route_equals_the_explicit_matrix():
    Z = explicit(FEATURES, X)
    direct = SignedNMF(IdentityFeatures(), rank=2, solver="mu").fit(Z, Y)
    model = SignedNMF(rank=2, solver="mu").fit_gram(gram(X, Y, FEATURES, block_size=7))
    assert_close(model.predict(X), direct.predict(Z), 1e-8)


def test_weights_are_repeats():
    weighted = SignedNMF(FEATURES).fit(X, Y, WEIGHTS)
    repeated = SignedNMF(FEATURES).fit(X.repeat(WEIGHTS, 0), Y.repeat(WEIGHTS, 0))
    assert_close(weighted.coef_, repeated.coef_)


def test_partial_fit_equals_one_fit_as_classes_appear():
    model, order = SignedNMFClassifier(FEATURES), np.argsort(LABELS)[::-1]
    model.partial_fit(X[order[:5]], LABELS[order[:5]], classes=["cat", "bee"])
    for rows in np.array_split(order[5:], 4):
        model.partial_fit(X[rows], LABELS[rows])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X, LABELS, sample_weight=np.zeros(300))
    assert model.classes_.tolist() == ["ant", "bee", "cat"]
    assert_close(model.coef_, SignedNMFClassifier(FEATURES).fit(X, LABELS).coef_)


def test_a_failed_partial_fit_leaves_the_model_as_it_was():
    model = SignedNMF(FEATURES).fit(X, Y)
    with pytest.raises(ValueError, match="3 numeric outputs and the other's 2"):
        model.partial_fit(X, Y[:, :2])
    assert model.gram_.n_samples == 300


@pytest.mark.parametrize("offset", [0, 1e7])
def test_scores_match_scikit_learn(offset):
    lazy = da.from_array(X, chunks=41)
    model = SignedNMF(FEATURES, block_size=8).fit(X, Y + offset)
    expected = r2_score(Y + offset, model.predict(X), sample_weight=WEIGHTS)
    assert model.score(lazy, Y + offset, WEIGHTS) == pytest.approx(expected, rel=1e-8)
    classifier = SignedNMFClassifier(FEATURES, block_size=8).fit(X, LABELS)
    truth = np.where(np.arange(300) < 9, "new", LABELS)
    expected = accuracy_score(truth, classifier.predict(X), sample_weight=WEIGHTS)
    assert classifier.score(lazy, truth, WEIGHTS) == pytest.approx(expected)


def test_the_default_map_takes_nested_parameters():
    model = SignedNMF().set_params(features__gamma=0.25, features__n_components=12)
    fitted = clone(model).fit(X, Y).features_
    assert (fitted.gamma_, fitted.n_components_) == (0.25, 12)


def test_new_settings_reach_a_fitted_map():
    assert SignedNMF(FEATURES).set_params(features__gamma=9.0).fit(X, Y).features_.gamma_ == 9
    assert FEATURES.gamma == "auto"


def test_a_frozen_map_survives_cloning():
    model = clone(SignedNMF(FrozenEstimator(FEATURES))).fit(3 * X, Y)
    assert model.features_.gamma_ == FEATURES.gamma_


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": -1}, "alpha must be finite and at least 0"),
        ({"solver": "cd"}, "solver must be one of 'als', 'mu'"),
        ({"basis_constraint": "fixed"}, "pass basis_init"),
        ({"basis_init": -np.eye(3)}, "non-negative"),
        ({"basis_init": np.ones((4, 2))}, r"basis_init must have shape \(3, 2\)"),
        ({"coef_init": np.ones((3, 5))}, r"coef_init must have shape \(3, 40\)"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        SignedNMF(FEATURES, **settings).fit(X, Y)


def test_the_wrong_kind_of_y():
    with pytest.raises(ValueError, match="Use SignedNMFClassifier"):
        SignedNMF(FEATURES).fit(X, LABELS)
    with pytest.raises(ValueError, match="classes='auto'"):
        SignedNMFClassifier().fit_gram(gram(X, WEIGHTS, FEATURES))
    with pytest.raises(ValueError, match="the model has 3 outputs"):
        SignedNMF(FEATURES).fit(X, Y).score(X, Y[:, 0])
    with pytest.raises(ValueError, match="another type"):
        SignedNMFClassifier(FEATURES).fit(X, LABELS).score(X, WEIGHTS)
