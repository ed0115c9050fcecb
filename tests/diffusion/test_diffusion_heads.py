"""Many classes, weights, the choice of the case, and what the fitted geometry shows."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dask_rff import DiffusionClassifier, DiffusionMap, load, save
from dask_rff.diffusion import penalized_head
from dask_rff.engine import cache
from tests.support import assert_close


def abundances(n, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(n_classes, size=n)
    means = np.geomspace(2, 60, 12) * np.exp(0.6 * (np.arange(12) % n_classes == codes[:, None]))
    return rng.poisson(means * rng.gamma(4, 1 / 4, (n, 12))), np.array(list("abcd"))[codes]


X, LABELS = abundances(300, 4)
PAIR = np.where(LABELS < "c", "cancer", "healthy")
WEIGHTS = np.random.default_rng(1).integers(4, size=300)


def model(**settings):
    return DiffusionClassifier(5, n_landmarks=40, **settings)


@pytest.mark.parametrize("y", [LABELS, PAIR])
@pytest.mark.parametrize("weights", [None, WEIGHTS / 7])
def test_the_penalised_head_is_scikit_learns(y, weights):
    ours = model(head="penalized", alpha=3).fit(X, y, weights)
    standard = StandardScaler().fit_transform(ours.transform(X), sample_weight=weights)
    theirs = LogisticRegression(C=1 / 3, solver="newton-cg", tol=1e-12).fit(standard, y, weights)
    assert_close(ours.decision_function(X), theirs.decision_function(standard), 1e-6)
    assert_close(ours.predict_proba(X), theirs.predict_proba(standard), 1e-6)
    assert (ours.predict(X) == theirs.predict(standard)).all()
    assert ours.score(X, y) == theirs.score(standard, y)


@pytest.mark.parametrize(("y", "max_passes"), [(PAIR, 10), (LABELS, 18)])
@pytest.mark.parametrize("alpha", [1e-6, 1, 1e6])
def test_the_penalised_head_takes_few_passes(monkeypatch, y, max_passes, alpha):
    monkeypatch.setattr(penalized_head, "_MAX_PASSES", max_passes)
    monkeypatch.setattr(penalized_head, "_MAX_UNREPORTED_ERROR", penalized_head._TOLERANCE)
    assert model(alpha=alpha).fit(X, y).head_.reason.endswith("converged.")


@pytest.mark.parametrize("alpha", [1e-3, 1e-9])
def test_separable_classes_reach_the_minimum_of_a_tiny_penalty(alpha):
    is_case = model().fit(X, PAIR).decision_function(X) > 0
    fitted = model(alpha=alpha).fit(X, is_case)
    standard = (fitted.transform(X) - fitted.head_.center) / fitted.head_.scale
    signs = np.where(is_case, 1, -1)
    residuals = signs * expit(-signs * fitted.decision_function(X))
    # At the minimum, the gradient of the loss balances that of the penalty.
    assert_close(residuals @ standard / alpha, fitted.head_.coef, 1e-4)


@pytest.mark.parametrize("kind", ["glm", "lda", "penalized"])
def test_weights_are_repeats(kind):
    marks = np.flatnonzero(WEIGHTS)[:40]
    weighted = model(head=kind, landmark_indices=marks).fit(X, PAIR, WEIGHTS)
    repeated = model(head=kind, landmark_indices=WEIGHTS.cumsum()[marks] - 1)
    repeated.fit(X.repeat(WEIGHTS, 0), PAIR.repeat(WEIGHTS))
    assert_close(weighted.decision_function(X), repeated.decision_function(X), 1e-6)


@pytest.mark.parametrize("kind", ["glm", "lda"])
def test_weights_that_sum_to_one_change_no_unpenalised_head(kind):
    scores = model(head=kind).fit(X, PAIR, np.full(300, 1 / 300)).decision_function(X)
    assert_close(scores, model(head=kind).fit(X, PAIR).decision_function(X), 1e-8)


def test_rows_of_weight_zero_are_neither_landmarks_nor_classes():
    kept = LABELS != "b"
    weighted, dropped = model().fit(X, LABELS, kept), model().fit(X[kept], LABELS[kept])
    assert weighted.classes_.tolist() == ["a", "c", "d"]
    assert_close(weighted.predict_proba(X), dropped.predict_proba(X), 1e-6)


@pytest.mark.slow
def test_classes_and_weights_that_no_span_sees_together(monkeypatch):
    rows, labels = abundances(4000, 4)
    weights, order = np.arange(4000) % 3 * (labels != "d"), np.argsort(labels)
    expected = DiffusionClassifier(5, landmark_indices=order[::100]).fit(rows, labels, weights)
    monkeypatch.setattr(cache, "MAX_BYTES_IN_MEMORY", 1000)
    lazy = [da.from_array(part[order], chunks=400) for part in (rows, labels, weights)]
    found = DiffusionClassifier(5, landmark_indices=np.arange(0, 4000, 100)).fit(*lazy)
    scores = found.decision_function(da.from_array(rows, chunks=900))
    assert scores.shape == (4000, 3)
    assert_close(scores.compute(), expected.decision_function(rows), 1e-6)


@pytest.mark.parametrize("kind", ["glm", "lda", "penalized"])
def test_the_positive_class_has_the_higher_scores(kind):
    plain = model(head=kind).fit(X, PAIR)
    named = model(head=kind, positive_class="cancer").fit(X, PAIR)
    assert named.classes_.tolist() == ["healthy", "cancer"]
    assert_close(named.decision_function(X), -plain.decision_function(X), 1e-6)
    assert_close(named.predict_proba(X), plain.predict_proba(X)[:, ::-1], 1e-6)
    assert (named.predict(X) == plain.predict(X)).all()
    assert named.score(X, PAIR) == plain.score(X, PAIR)


def test_many_classes_on_reduced_panels_after_saving(tmp_path):
    frame = pd.DataFrame(X).add_prefix("g")
    save(fitted := model().fit(frame, LABELS), tmp_path)
    loaded = load(tmp_path)
    np.testing.assert_array_equal(loaded.predict_proba(frame), fitted.predict_proba(frame))
    with pytest.warns(UserWarning, match="1 of the model's 12 features"):
        scores = loaded.decision_function(frame.iloc[:, :0:-1])
    with pytest.warns(UserWarning, match="1 of the model's 12 features"):
        coordinates = loaded.transform(frame.iloc[:, 1:])
    assert_close(scores, fitted.head_.scores(coordinates), 1e-8)
    with pytest.raises(ValueError, match="X has 2 of the features"):
        loaded.predict_proba(frame[["g10", "g11"]])


def test_y_may_name_a_column():
    table = pd.DataFrame(X).add_prefix("g").assign(kind=LABELS)
    assert model().fit(table, "kind").score(table, "kind") == model().fit(X, LABELS).score(
        X, LABELS
    )


def test_many_classes_without_modes_are_equally_likely():
    with pytest.warns(UserWarning, match="No diffusion mode"):
        np.testing.assert_array_equal(model(eig_floor=0.99).fit(X, LABELS).predict_proba(X), 0.25)


def test_a_penalised_fit_that_stops_short_warns(monkeypatch):
    monkeypatch.setattr(penalized_head, "_MAX_PASSES", 2)
    with pytest.warns(UserWarning, match="did not converge in 2 steps"):
        model().fit(X, LABELS)


@pytest.mark.slow
def test_ten_classes_of_digits_match_a_pipeline():
    rows, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(
        DiffusionMap(30, preprocess=None), StandardScaler(), LogisticRegression(max_iter=1000)
    )
    ours, theirs = (
        candidate.fit(rows[::2], y[::2]).score(rows[1::2], y[1::2])
        for candidate in (DiffusionClassifier(30, preprocess=None), pipeline)
    )
    assert ours >= theirs - 0.01 > 0.9


def test_eigenvectors_and_degrees_are_those_of_the_markov_matrix():
    fitted = DiffusionMap(4, n_landmarks=30).fit(X)
    W = np.exp(-fitted.gamma_ * cdist(fitted.landmarks_, fitted.landmarks_, "sqeuclidean"))
    modes, degrees = fitted.eigenvectors_, fitted.degrees_
    assert_close(degrees, W.sum(axis=1))
    assert_close(W / degrees[:, None] @ modes, modes * fitted.eigenvalues_)
    assert_close(modes.T * degrees @ modes, np.eye(4))


@pytest.mark.parametrize("kind", ["glm", "lda", "penalized"])
def test_the_diffusion_time_changes_no_score(kind):
    short, long = (model(head=kind, diffusion_time=t).fit(X, PAIR) for t in (1, 3))
    assert_close(long.decision_function(X), short.decision_function(X), 1e-6)


@pytest.mark.parametrize(
    "convert", [np.asarray, scipy.sparse.csr_array, lambda a: da.from_array(a, chunks=70)]
)
def test_thinned_reads_get_a_warning(convert):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.geomspace(0.05, 50, 150) * rng.uniform(0.5, 2, (200, 1)))
    names, thinned = [f"g{i}" for i in range(150)], rng.binomial(counts, 0.1)
    fitted = model(head="lda").fit(counts, np.arange(200) % 2, feature_names=names)
    np.asarray(fitted.predict(convert(counts)))
    for rows in (thinned, thinned[:1]):
        with pytest.warns(UserWarning, match="detect far fewer features"):
            np.asarray(fitted.predict(convert(rows)))
    # A smaller panel detects fewer features too, but no fewer than the training rows did on it.
    with pytest.warns(UserWarning, match="missing from X") as caught:
        np.asarray(fitted.predict(convert(counts[:, ::3]), feature_names=names[::3]))
    assert len(caught) == 1
