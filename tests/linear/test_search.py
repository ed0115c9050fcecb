import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from scipy.linalg import LinAlgWarning
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, make_scorer, mean_absolute_error, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, PredefinedSplit

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelRidge,
    KernelRidgeClassifier,
    SignedNMF,
    SignedNMFClassifier,
)
from dask_rff.engine import memory
from dask_rff.linear.search import scoring
from dask_rff.numerics.splitter import Splitter
from tests.support import (
    CountingSource,
    FixedFourier,
    FixedNystrom,
    FixedRidge,
    assert_close,
    chunkings,
    labelled,
    one_hot,
    regression,
    unknown_lengths,
)

X, Y = regression(240)
_, LABELS = labelled(240)
WEIGHTS = np.random.default_rng(0).exponential(size=240)
FOLDS = np.random.default_rng(1).integers(-1, 3, size=240)
MAPS = {"features__gamma": [0.05, 0.4], "features__n_components": [10, 30]}
GRID = MAPS | {"alpha": list(np.logspace(-4, 1, 8))}
RIDGE = FixedRidge(FixedFourier(20))


def brute_force(search, y, folds, weights):
    """Refit each candidate on each split, with its map fitted on all of X."""
    Y = one_hot(y, np.unique(y)) if y.dtype.kind == "U" else y
    scores = []
    for params in search.cv_results_["params"]:
        model = clone(search.estimator).set_params(**params)
        Z = model.features.fit_transform(X)
        if isinstance(model, KernelRidge | KernelRidgeClassifier):
            model = Ridge(model.alpha, fit_intercept=model.fit_intercept)
        else:
            model = SignedNMF(IdentityFeatures(), rank=model.rank, alpha=model.alpha, tol=model.tol)
        errors = []
        for train, test in PredefinedSplit(folds).split():
            squares = (
                model.fit(Z[train], Y[train], weights[train]).predict(Z[test]) - Y[test]
            ) ** 2
            errors.append(np.average(squares, axis=0, weights=weights[test]).mean())
        scores.append(errors)
    return -np.array(scores)


def split_scores(search):
    return np.transpose(
        [search.cv_results_[f"split{i}_test_score"] for i in range(search.n_splits_)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "y", "grid"),
    [
        (FixedRidge(FixedFourier()), Y, GRID),
        (FixedRidge(FixedFourier(variant="cos_sin"), fit_intercept=False), Y[:, 0], GRID),
        (FixedRidge(FixedFourier(orthogonal=True, kernel="matern")), Y, MAPS),
        (FixedRidge(FixedNystrom(standardize=True)), Y, GRID),
        (FixedRidge(IdentityFeatures()), Y, {"alpha": [0, 1, 10]}),
        (KernelRidgeClassifier(FixedNystrom(landmarks="kmeans"), alpha=0.1), LABELS, MAPS),
        (SignedNMF(FixedFourier(20), tol=1e-12), Y, {"rank": [1, 2, 3], "alpha": [0, 1]}),
        (
            SignedNMFClassifier(FixedFourier(), tol=1e-12),
            LABELS,
            MAPS | {"rank": [2, None]},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The best .* edge of the grid")
@pytest.mark.filterwarnings("ignore:Cross-validation favours the largest rank")
def test_scores_and_the_refit_equal_brute_force(estimator, y, grid):
    search = GramSearchCV(clone(estimator).set_params(block_size=4), grid)
    search.fit(da.from_array(X, chunks=50), y, folds=FOLDS, sample_weight=WEIGHTS)
    expected = brute_force(search, y, FOLDS, WEIGHTS)
    np.testing.assert_allclose(split_scores(search), expected, rtol=1e-7)
    assert search.best_index_ == expected.mean(axis=1).argmax()
    refit = clone(estimator).set_params(**search.best_params_).fit(X, y, WEIGHTS)
    assert_close(search.best_estimator_.coef_, refit.coef_, 1e-6)
    assert search.score(X, y) == pytest.approx(refit.score(X, y))


@pytest.mark.slow
def test_results_follow_scikit_learn():
    grid = [GRID, {"alpha": [1, 2]}]
    estimator = FixedRidge(FixedFourier(20, gamma=0.1))
    ours = GramSearchCV(estimator, grid).fit(X, Y, folds=FOLDS)
    theirs = GridSearchCV(
        estimator, grid, scoring="neg_mean_squared_error", cv=PredefinedSplit(FOLDS)
    )
    expected = pd.DataFrame(theirs.fit(X, Y).cv_results_).filter(regex="^(?!.*_time$)")
    pd.testing.assert_frame_equal(pd.DataFrame(ours.cv_results_), expected, rtol=1e-7)
    assert (ours.best_params_, ours.n_splits_) == (theirs.best_params_, theirs.n_splits_)
    assert ours.best_score_ == pytest.approx(theirs.best_score_)


@pytest.mark.slow
@given(chunkings(240), chunkings(240))
def test_seeded_folds_do_not_depend_on_chunks(x_chunks, y_chunks):
    search = GramSearchCV(clone(RIDGE).set_params(block_size=2), {"alpha": [0.1]}, cv=3)
    search.fit(unknown_lengths(X, x_chunks), da.from_array(Y, chunks=(y_chunks, 3)))
    expected = brute_force(search, Y, Splitter(3, 0).by_row(np.arange(240)), np.ones(240))
    np.testing.assert_allclose(split_scores(search), expected, rtol=1e-7)


def test_seeded_folds_are_even_and_break_periods():
    rows = np.arange(70_003)
    folds = Splitter(7, seed=0).by_row(rows)
    assert np.ptp(np.bincount(folds)) == 1
    assert np.ptp(np.bincount(folds[::7])) < 200
    assert 0.13 < np.mean(folds == Splitter(7, seed=1).by_row(rows)) < 0.16


def test_one_read_serves_the_grid_and_the_refit():
    x, y = CountingSource(X), CountingSource(Y)
    search = GramSearchCV(FixedRidge(), GRID).fit(x.lazy(50), y.lazy(70))
    assert (x.passes, y.passes, search.n_passes_) == (1, 1, 1)
    assert isinstance(search.predict(x.lazy(50)), da.Array)
    x = CountingSource(X)
    GramSearchCV(FixedRidge(FixedNystrom()), GRID).fit(x.lazy(50), Y)
    assert x.passes == 2


@pytest.mark.parametrize("convert", [list, pd.Series, lambda f: da.from_array(f, chunks=33)])
def test_groups_may_be_text(convert):
    groups = np.array(["east", "north", "west"])[FOLDS % 3]
    search = GramSearchCV(RIDGE, {"alpha": [0.1]})
    expected = split_scores(search.fit(X, Y, folds=FOLDS % 3))
    assert_close(split_scores(search.fit(X, Y, folds=convert(groups))), expected)


def test_a_plain_validation_split():
    folds = np.where(np.arange(240) < 200, -1, 0)
    search = GramSearchCV(RIDGE, {"alpha": [0.1, 1]}).fit(X, Y, folds=folds)
    assert_close(split_scores(search), brute_force(search, Y, folds, np.ones(240)), 1e-7)
    assert search.best_estimator_.gram_.n_samples == 240


def test_a_class_that_one_fold_holds_alone():
    labels = np.where(FOLDS == 0, "rare", LABELS)
    search = GramSearchCV(KernelRidgeClassifier(RIDGE.features), {"alpha": [1]}).fit(
        X, labels, folds=FOLDS
    )
    assert_close(split_scores(search), brute_force(search, labels, FOLDS, np.ones(240)), 1e-7)


def test_offsets_change_no_score():
    search = GramSearchCV(FixedRidge(FixedNystrom()), GRID)
    expected = split_scores(search.fit(X, Y))
    np.testing.assert_allclose(split_scores(search.fit(X + 1.7e9, Y + 1e7)), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The best .* edge of the grid")
def test_short_memory_takes_more_passes_for_the_same_bits(monkeypatch):
    grid = {"features__gamma": [0.1, 0.2, 0.3, 0.4]}
    search = GramSearchCV(FixedRidge(FixedFourier(512)), grid, cv=20)
    expected, source = split_scores(search.fit(X, Y)), CountingSource(X)
    # Each map's folds take 21 MB, and a solve 13 MB.
    monkeypatch.setattr(scoring, "N_CORES", 1)
    monkeypatch.setattr(memory, "free_memory", lambda: 65e6)
    with pytest.warns(UserWarning, match="reads the data 2 times"):
        search.fit(source.lazy(240), Y)
    assert (search.n_passes_, source.passes) == (2, 2)
    np.testing.assert_array_equal(split_scores(search), expected)
    monkeypatch.setattr(memory, "free_memory", lambda: 25e6)
    with pytest.raises(MemoryError, match="fewer components or folds"):
        search.fit(source.lazy(240), Y)
    assert source.passes == 2


@pytest.mark.parametrize("wrap", [lambda f: f, FrozenEstimator])
def test_a_fitted_map_is_used_as_it_is(wrap):
    features = FixedFourier(20).fit(3 * X)
    search = GramSearchCV(FixedRidge(wrap(features)), {"alpha": [0.1, 1]}).fit(X, Y)
    assert search.best_estimator_.features_.gamma_ == features.gamma_


def test_an_unseeded_map_is_drawn_once():
    estimator = FixedRidge(FixedFourier(random_state=None))
    search = GramSearchCV(estimator, {"features__n_components": [20, 230], "alpha": [1e-9]})
    best = search.fit(X[:, :3], np.sign(Y)).best_estimator_
    assert best.features_.n_components_ == 20
    assert_close(
        best.coef_, FixedRidge(best.features_, alpha=1e-9).fit(X[:, :3], np.sign(Y)).coef_, 1e-5
    )
    assert estimator.features.n_components == 1024


def test_doubtful_scores_are_named():
    estimator = FixedRidge(FixedFourier(100), precision="float32")
    with pytest.warns(LinAlgWarning, match=r"1 candidates, such as \{'alpha': 1e-12\}"):
        GramSearchCV(estimator, {"alpha": [1e-12, 0.1]}).fit(X[:, :1], np.sign(Y))


def test_on_a_cluster(client):
    search = GramSearchCV(FixedRidge(FixedNystrom(), block_size=4), MAPS)
    search.fit(
        da.from_array(X, chunks=50), Y, folds=da.from_array(FOLDS, chunks=70), sample_weight=WEIGHTS
    )
    assert_close(split_scores(search), brute_force(search, Y, FOLDS, WEIGHTS), 1e-7)


@pytest.mark.parametrize(
    ("estimator", "grid", "more", "error", "message"),
    [
        (RIDGE, {"fit_intercept": [True]}, {}, ValueError, r"cannot vary \['fit_intercept'\]"),
        (RIDGE, {"rank": [1]}, {}, ValueError, r"it can vary \['alpha', 'features__gamma'"),
        (FixedRidge(IdentityFeatures()), MAPS, {}, ValueError, "cannot vary"),
        (FixedRidge(FixedNystrom(landmarks=X[:5])), MAPS, {}, ValueError, "n_components'] for"),
        (Ridge(), {"alpha": [1]}, {}, TypeError, "GridSearchCV takes any estimator"),
        (RIDGE, {"alpha": [1, -1]}, {}, ValueError, "alpha must be"),
        (RIDGE, {"features__gamma": [1, 0]}, {}, ValueError, "gamma must be"),
        (SignedNMF(), {"rank": [1, 9]}, {}, ValueError, "rank=9"),
        (RIDGE, [], {}, ValueError, "no candidates"),
        (RIDGE, {}, {"folds": np.zeros(240)}, ValueError, "needs two folds"),
        (RIDGE, {}, {"folds": FOLDS[1:]}, ValueError, "folds has 239"),
        (
            RIDGE,
            {},
            {"folds": np.where(FOLDS, FOLDS, np.nan)},
            ValueError,
            "folds contains a missing",
        ),
    ],
)
def test_bad_searches_read_nothing(estimator, grid, more, error, message):
    source = CountingSource(X)
    with pytest.raises(error, match=message):
        GramSearchCV(estimator, grid).fit(source.lazy(50), Y, **more)
    assert source.passes == 0


def test_faults_in_the_rows():
    search = GramSearchCV(RIDGE, {"alpha": [1]})
    with pytest.raises(ValueError, match="y contains NaN at column 0 in row 101"):
        search.fit(X, np.where(np.arange(240)[:, None] == 101, np.nan, Y))
    with pytest.raises(ValueError, match="Fold 1 has 0 of"):
        search.fit(X, Y, folds=FOLDS, sample_weight=FOLDS != 1)
    with pytest.raises(ValueError, match="more than 1,000 distinct"):
        search.fit(np.tile(X, (5, 1)), np.tile(Y, (5, 1)), folds=np.arange(1200))


def pinball(y, predicted):
    return np.maximum(0.8 * (y - predicted), 0.2 * (predicted - y))


@pytest.mark.parametrize(
    ("estimator", "y", "name", "metric"),
    [
        (RIDGE, Y, "neg_mean_absolute_error", lambda *a, **k: -mean_absolute_error(*a, **k)),
        (RIDGE, Y[:, 0], pinball, lambda *a, **k: -mean_pinball_loss(*a, **k, alpha=0.8)),
        (
            KernelRidgeClassifier(FixedFourier(variant="cos_sin")),
            LABELS,
            "accuracy",
            accuracy_score,
        ),
        (
            KernelRidgeClassifier(FixedNystrom()),
            LABELS,
            np.not_equal,
            lambda *a, **k: accuracy_score(*a, **k) - 1,
        ),
    ],
)
def test_other_scores_equal_scikit_learns_from_one_more_read(estimator, y, name, metric):
    source, grid = CountingSource(y), MAPS | {"alpha": [0.01, 30.0]}
    search = GramSearchCV(estimator, grid, scoring=name).fit(
        X, source.lazy(70), folds=FOLDS, sample_weight=WEIGHTS
    )
    assert search.n_passes_ == source.passes == 2
    means = []
    for number, params in enumerate(search.cv_results_["params"]):
        model = clone(estimator).set_params(**params)
        model.set_params(features=FrozenEstimator(model.features.fit(X)))
        expected = []
        for train, test in PredefinedSplit(FOLDS).split():
            predicted = model.fit(X[train], y[train], WEIGHTS[train]).predict(X[test])
            expected.append(metric(y[test], predicted, sample_weight=WEIGHTS[test]))
        assert_close(
            [search.cv_results_[f"split{k}_test_score"][number] for k in range(3)], expected, 1e-7
        )
        means.append(np.mean(expected))
    assert search.best_index_ == np.argmax(means)
    best = clone(estimator).set_params(**search.best_params_)
    best.set_params(features=FrozenEstimator(best.features.fit(X))).fit(X, y, WEIGHTS)
    assert_close(search.best_estimator_.coef_, best.coef_, 1e-6)


def test_a_squared_loss_for_each_row_gives_the_summaries_scores():
    model, rows = SignedNMF(FixedFourier(20), rank=2), da.from_array(X, 50)
    plain, by_rows = (
        GramSearchCV(model, MAPS, scoring=loss).fit(rows, Y).cv_results_["mean_test_score"]
        for loss in (None, lambda y, predicted: (y - predicted) ** 2)
    )
    assert_close(by_rows, plain)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("accuracy", "scoring must be one of"),
        ("r2", "not a mean over rows"),
        (make_scorer(mean_absolute_error), "returns the loss of each row"),
        (mean_absolute_error, "Leave out the mean"),
        (lambda y, predicted: np.where(y > 0, np.nan, 0), "no finite loss for y="),
    ],
)
def test_a_score_that_is_no_loss_for_each_row_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        GramSearchCV(RIDGE, {"alpha": [1.0]}, scoring=name).fit(X, Y[:, 0])


@pytest.mark.parametrize("features", [FixedFourier(20), FixedNystrom(20)])
def test_the_kernel_can_be_searched(features):
    grid = {"features__kernel": ["rbf", "laplacian", "matern"]}
    search = GramSearchCV(FixedRidge(features), grid).fit(X, Y, folds=FOLDS)
    found = [search.cv_results_[f"split{k}_test_score"] for k in range(3)]
    assert_close(np.transpose(found), brute_force(search, Y, FOLDS, np.ones(240)), 1e-7)
