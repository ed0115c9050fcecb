"""The Fourier-sum route against dense NumPy and against the BLAS route."""

import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import dask_rff as rff
from dask_rff import GramSearchCV, KernelRidge, RandomFourierFeatures, gram, plan
from tests.support import (
    CountingSource,
    assert_close,
    chunkings,
    explicit,
    labelled,
    one_hot,
    regression,
    unknown_lengths,
)

X, Y = regression(600, p=2)
FEATURES = RandomFourierFeatures(40, gamma=0.5).fit(X)
# Long enough for several spans, and wide enough for "auto" to take the lattice.
LONG_X, LONG_Y = regression(100_000, p=2, outputs=1)
WIDE = RandomFourierFeatures(300, gamma=0.5).fit(X)


def lazy(values, rows=10_000):
    return da.from_array(values, chunks=(rows, *values.shape[1:]), name=False)


def assert_same_summary(g, expected):
    assert (g.n_samples, g.total_weight) == (
        expected.n_samples,
        pytest.approx(expected.total_weight),
    )
    assert_close(g.S, expected.S)
    assert_close(g.G0, expected.G0)


@pytest.mark.slow
@given(
    p=st.integers(1, 3),
    variant=st.sampled_from(["cos", "cos_sin"]),
    outputs=st.sampled_from([1, 2, 5, "labels"]),
    weighted=st.booleans(),
    standardize=st.booleans(),
    offset=st.sampled_from([0.0, -300.0]),
    chunks=chunkings(200),
    seed=st.integers(0, 99),
)
def test_the_sums_are_those_of_the_explicit_features(
    p, variant, outputs, weighted, standardize, offset, chunks, seed
):
    X, y = labelled(200, p, seed) if outputs == "labels" else regression(200, p, outputs, seed)
    X, weights = X + offset, np.arange(200) % 4 * 0.7 if weighted else np.ones(200)
    features = RandomFourierFeatures(
        30, gamma=0.3, variant=variant, standardize=standardize, random_state=seed
    )
    source = da.from_array(X, chunks=(chunks, p))
    g = gram(source, y, features, sample_weight=weights if weighted else None, method="nufft")
    Z, Y = explicit(g.features, X), one_hot(y, g.classes) if outputs == "labels" else y
    assert (g.method, g.precision, g.n_samples) == ("nufft", "float64", 200)
    assert_close(g.S, Z.T * weights @ Z)
    assert_close(g.G0, Y.T * weights @ Z)


@pytest.mark.slow
@given(
    p=st.integers(1, 3),
    variant=st.sampled_from(["cos", "cos_sin"]),
    outputs=st.integers(1, 3),
    offset=st.sampled_from([0.0, 1.7e9]),
    seed=st.integers(0, 99),
)
def test_models_predict_as_on_the_blas_route(p, variant, outputs, offset, seed):
    X, Y = regression(200, p, outputs, seed)
    X, Y = X + offset, Y + offset / 170
    features = RandomFourierFeatures(30, gamma=0.3, variant=variant, random_state=seed)
    fast, usual = (KernelRidge(features, alpha=1e-3, method=m).fit(X, Y) for m in ("nufft", "blas"))
    np.testing.assert_allclose(fast.predict(X), usual.predict(X), rtol=0, atol=1e-7)


def test_b_and_labels_come_from_the_lattice_too():
    X, y = labelled(600, p=2)
    model = rff.SignedNMFClassifier(FEATURES, rank=3, method="nufft").fit(X, y)
    B = explicit(FEATURES, X) @ model.coef_.T
    assert_close(model.transform(unknown_lengths(X, (0, 1, 599))).compute(), B)
    assert model.predict(X).tolist() == model.classes_[(B @ model.basis_.T).argmax(1)].tolist()


@pytest.mark.parametrize("convert", [np.float32, np.int16, scipy.sparse.csr_array])
def test_other_types_of_rows(convert):
    rows = convert(X.round())
    assert_same_summary(gram(rows, Y, FEATURES, method="nufft"), gram(X.round(), Y, FEATURES))


@pytest.mark.parametrize("rows", [X[:1], np.ones((50, 2)), X * [1, 0]])
def test_rows_that_span_no_area(rows):
    y = Y[: len(rows)]
    assert_same_summary(gram(rows, y, FEATURES, method="nufft"), gram(rows, y, FEATURES))


def test_sorted_rows_and_late_classes_add_up_in_one_pass():
    order = LONG_X[:, 0].argsort()
    rows, y = LONG_X[order], np.digitize(LONG_X[order, 0], [-1, 0.2, 1]) * 7 % 5
    source = CountingSource(rows)
    g = gram(source.lazy(10_000), y, WIDE, classes="auto")
    assert (g.method, source.passes) == ("nufft", 1)
    assert_same_summary(g, gram(rows, y, WIDE, classes="auto", method="blas"))


@pytest.mark.slow
def test_an_outlier_goes_to_blas_alone_and_is_an_error_if_forced():
    rows = LONG_X.copy()
    rows[[5, 70_000]] = [[1e7, 0], [0, -3e5]]
    g = gram(rows, LONG_Y, WIDE)
    assert g.method == "mixed"
    assert_same_summary(g, gram(rows, LONG_Y, WIDE, method="blas"))
    with pytest.raises(ValueError, match=r"needs a grid of .* outliers"):
        gram(rows, LONG_Y, WIDE, method="nufft")
    model = KernelRidge().fit_gram(g)
    assert_close(model.predict(rows), model.set_params(method="blas").predict(rows))
    with pytest.raises(ValueError, match="needs a grid of"):
        model.set_params(method="nufft").predict(rows)


@pytest.mark.slow
def test_spans_too_far_apart_for_one_lattice():
    rows = LONG_X + 1e6 * (np.arange(100_000) // 30_000)[:, None]
    g = gram(lazy(rows, 30_000), LONG_Y, WIDE, method="nufft")
    assert g.method == "nufft"
    assert_same_summary(g, gram(lazy(rows, 30_000), LONG_Y, WIDE, method="blas"))


@pytest.mark.parametrize(
    ("rows", "features"),
    [
        (LONG_X, RandomFourierFeatures(300, gamma=5.0, kernel="laplacian")),
        (LONG_X[:50], WIDE),
        (np.c_[LONG_X, LONG_X], RandomFourierFeatures(30, gamma=0.5)),
    ],
    ids=["heavy tails", "few rows", "four inputs"],
)
def test_auto_stays_on_blas(rows, features):
    assert gram(rows, LONG_Y[: len(rows)], features).method == "blas"


def test_auto_stays_on_blas_for_a_penalty_below_the_lattice_s_error():
    fits = [KernelRidge(WIDE, alpha=alpha).fit(LONG_X, LONG_Y) for alpha in (1e-3, 0)]
    assert [fit.gram_.method for fit in fits] == ["nufft", "blas"]


def test_the_route_is_planned_recorded_and_saved(tmp_path):
    assert plan(LONG_X, LONG_Y, WIDE).method == "nufft"
    fast, usual = gram(X, Y, FEATURES, method="nufft"), gram(X[9:], Y[9:], FEATURES)
    more = gram(X[:9], Y[:9], FEATURES, method="nufft")
    rff.save(fast, tmp_path / "g")
    assert rff.load(tmp_path / "g").method == "nufft"
    assert [g.method for g in (usual, fast + usual, fast + more)] == ["blas", "mixed", "nufft"]
    assert_same_summary(fast + usual - fast, usual)


@pytest.mark.parametrize("folds", [None, np.arange(600) // 150 - 1])
def test_a_search_scores_as_on_the_blas_route(folds):
    grid = {"alpha": [1e-3, 1], "features__gamma": [0.2, 1], "features__n_components": [20, 40]}
    fast, usual = (
        GramSearchCV(KernelRidge(method=method), grid).fit(
            X, Y, folds=folds, sample_weight=np.arange(600) % 3
        )
        for method in ("nufft", "blas")
    )
    assert fast.best_estimator_.gram_.method == "nufft"
    scores = [search.cv_results_["mean_test_score"] for search in (fast, usual)]
    np.testing.assert_allclose(*scores, rtol=1e-7)
    assert_close(fast.predict(X), usual.predict(X), 1e-7)


def test_a_cluster_resumes_a_checkpoint_to_the_bits_of_threads(tmp_path, client):
    rows = LONG_X.copy()
    rows[5] = 1e7
    bad = rows.copy()
    bad[65_000] = np.nan
    with pytest.raises(ValueError, match="row 65000"):
        gram(lazy(bad), LONG_Y, WIDE, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="Resuming from the checkpoint"):
        resumed = [gram(lazy(rows), LONG_Y, WIDE, checkpoint=tmp_path) for _ in range(2)]
    with pytest.raises(ValueError, match="method"):
        gram(lazy(rows), LONG_Y, WIDE, checkpoint=tmp_path, method="blas")
    with dask.config.set(scheduler="threads"):
        expected = gram(lazy(rows), LONG_Y, WIDE)
    for g in resumed:
        assert g.method == "mixed"
        np.testing.assert_array_equal(g.S, expected.S)
        np.testing.assert_array_equal(g.G0, expected.G0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.c_[X, X]}, "takes 1 to 3 input dimensions; X has 4"),
        ({"features": rff.NystromFeatures(5)}, "needs RandomFourierFeatures; got Nystrom"),
        ({"precision": "int8"}, "runs on the CPU in float64"),
        ({"X": X * 1e300}, "needs a grid of inf points"),
        ({"method": "fft"}, "method must be"),
    ],
)
def test_a_forced_route_that_cannot_apply(changes, message):
    job = {"X": X, "y": Y, "features": RandomFourierFeatures(8, gamma=1.0), "method": "nufft"}
    with pytest.raises(ValueError, match=message):
        gram(**job | changes)


@pytest.mark.slow
def test_without_the_extra(monkeypatch):
    fast = KernelRidge(WIDE).fit(LONG_X, LONG_Y)
    expected = fast.predict(LONG_X)
    monkeypatch.setitem(sys.modules, "finufft", None)
    assert gram(LONG_X, LONG_Y, WIDE).method == "blas"
    assert_close(fast.predict(LONG_X), expected)
    with pytest.raises(ImportError, match=r"dask-rff\[nufft\]"):
        gram(X, Y, FEATURES, method="nufft")
