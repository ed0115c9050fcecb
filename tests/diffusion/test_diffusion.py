import copy
import pickle
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score

from dask_rff import DiffusionClassifier, DiffusionMap
from dask_rff.diffusion import geometry
from dask_rff.engine import cache
from dask_rff.storage.scratch import SpillFile
from tests.support import CountingSource, assert_close, chunkings, unknown_lengths


def abundances(n, seed=0):
    rng = np.random.default_rng(seed)
    case = rng.random(n) < 0.4
    means = np.geomspace(0.7, 60, 12) * np.exp(0.5 * np.outer(case, np.arange(12) % 3 == 0))
    return rng.poisson(means * rng.gamma(6, 1 / 6, (n, 12))), np.where(case, "sick", "healthy")


X, LABELS = abundances(300)
NAMES = [f"miR-{i}" for i in range(12)]
FRAME = pd.DataFrame(X, columns=NAMES)
MODEL = DiffusionClassifier(5, n_landmarks=40, head="unpenalized").fit(FRAME, LABELS)
SCORES = MODEL.decision_function(X)


def dense_rclr(rows, presence=0):
    logs = np.ma.log(np.asarray(rows, dtype=float))
    return (logs - logs.mean(axis=1, keepdims=True) + presence).filled(0)


def dense_embedding(rows, landmarks, gamma, k, t):
    """From the eigenvectors of the Markov matrix itself, each up to its sign."""
    W = np.exp(-gamma * cdist(landmarks, landmarks, "sqeuclidean"))
    values, vectors = np.linalg.eig(W / W.sum(axis=1, keepdims=True))
    order = np.argsort(-values.real)[1 : k + 1]
    values, vectors = values.real[order], vectors.real[:, order]
    vectors /= np.sqrt(W.sum(axis=1) @ vectors**2)
    affinities = np.exp(-gamma * cdist(rows, landmarks, "sqeuclidean"))
    return affinities / affinities.sum(axis=1, keepdims=True) @ vectors * values ** (t - 1)


@pytest.mark.parametrize("time", [0, 1, 2.5])
@pytest.mark.parametrize("preprocess", ["auto", "rclr", None])
def test_the_embedding_equals_a_dense_calculation(time, preprocess):
    rows = X if preprocess else np.log1p(X) - 1.7e6
    model = DiffusionMap(4, n_landmarks=50, diffusion_time=time, preprocess=preprocess).fit(rows)
    points = dense_rclr(rows, 3 * (preprocess == "auto")) if preprocess else rows
    expected = dense_embedding(points, points[model.landmark_indices_], model.gamma_, 4, time)
    found = model.transform(rows)
    assert_close(found, expected * np.sign(found[0] * expected[0]), 1e-8)
    assert (np.diff(model.landmark_indices_) > 0).all()


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_the_head_is_logistic_regression():
    coordinates = MODEL.transform(X)
    standard = (coordinates - coordinates.mean(axis=0)) / coordinates.std(axis=0, ddof=1)
    expected = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(
        standard, LABELS
    )
    assert (MODEL.head_.kind, MODEL.classes_.tolist()) == ("glm", ["healthy", "sick"])
    assert_close(MODEL.head_.coef, expected.coef_[0], 1e-7)
    assert_close(MODEL.predict_proba(X), expected.predict_proba(standard), 1e-7)
    assert (MODEL.predict(X) == expected.predict(standard)).all()
    assert MODEL.score(X, LABELS) == accuracy_score(LABELS, expected.predict(standard))


def test_lda_on_unequal_classes():
    model = DiffusionClassifier(5, n_landmarks=40, head="lda").fit(X, LABELS)
    standard = (model.transform(X) - model.head_.center) / model.head_.scale
    control, case = (standard[label == LABELS] for label in model.classes_)
    pooled = sum(len(group) * group.var(axis=0) for group in (control, case)) / 298
    coef = (case.mean(axis=0) - control.mean(axis=0)) / (pooled + 1e-8)
    midpoint = (case.mean(axis=0) + control.mean(axis=0)) / 2
    assert_close(model.decision_function(X), (standard - midpoint) @ coef)


def test_separable_classes_fall_back_and_say_why():
    with pytest.warns(UserWarning, match="diagonal LDA, as .* separable"):
        model = DiffusionClassifier(5, n_landmarks=40, head="unpenalized").fit(X, SCORES > 0)
    assert (model.head_.kind, "log-odds" in model.head_.reason) == ("diag_lda", True)
    with pytest.warns(UserWarning, match="head='glm' was given, although"):
        model.set_params(head="glm").fit(X, SCORES > 0)
    assert (model.head_.kind, model.score(X, SCORES > 0)) == ("glm", 1)


def test_a_coordinate_without_spread_is_not_identified():
    with pytest.warns(UserWarning, match="not identified"):
        model = DiffusionClassifier(n_landmarks=40, diffusion_time=40, head="unpenalized").fit(
            X, LABELS
        )
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize(("rows", "floor"), [(X, 0.99), (np.ones((300, 12)), 1e-6)])
def test_no_modes_give_the_neutral_score(rows, floor):
    with pytest.warns(UserWarning, match="No diffusion mode"):
        model = DiffusionClassifier(eig_floor=floor).fit(rows, LABELS, feature_names=NAMES)
    assert model.head_.kind == "constant"
    assert model.transform(da.from_array(X, chunks=99)).compute().shape == (300, 0)
    np.testing.assert_array_equal(model.predict_proba(X), 0.5)
    for mode in ("align", "rederive"):
        with pytest.warns(UserWarning, match="missing"):
            assert (
                not model.set_params(missing_features=mode)
                .decision_function(FRAME[NAMES[:6]])
                .any()
            )


def test_the_floor_limits_the_modes():
    floor = MODEL.eigenvalues_[2:4].mean()
    assert_close(
        DiffusionMap(n_landmarks=40, eig_floor=floor).fit(X).eigenvalues_, MODEL.eigenvalues_[:3]
    )


def test_far_rows_keep_their_nearest_landmark_until_all_underflow():
    model = DiffusionMap(1, gamma=1.0, preprocess=None).fit([[0.0], [1.0], [1.5]])
    near, subnormal, lost, huge = model.transform([[20.0], [28.7], [40.0], [1e200]])[:, 0]
    W = np.exp(-(np.subtract.outer([0, 1, 1.5], [0, 1, 1.5]) ** 2))
    modes = model.transform([[0.0], [1.0], [1.5]])[:, 0] / model.eigenvalues_[0]
    assert W.sum(axis=1) @ modes**2 == pytest.approx(1)
    assert (near, subnormal) == pytest.approx((modes[2], modes[2]), rel=1e-7)
    assert (lost, huge) == pytest.approx((modes.mean(), modes.mean()))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_an_empty_row_scores_like_an_even_one_or_like_a_remote_one(convert):
    rows = convert(np.outer([0, 3], np.ones(12)))
    plain = DiffusionMap(5, n_landmarks=40, preprocess="rclr").fit(X)
    with pytest.warns(UserWarning, match="all zero"):
        empty, even = plain.transform(rows)
    assert_close(empty, even)
    default = DiffusionMap(5, n_landmarks=40).fit(X)
    with pytest.warns(UserWarning, match="all zero"):
        assert_close(default.transform(rows)[0], default.eigenvectors_.mean(axis=0))


def test_stored_zeros_and_repeated_entries_of_a_sparse_row():
    messy = scipy.sparse.csr_array(([2.0, 0, 5, 3], [4, 1, 0, 4], [0, 4]), shape=(1, 12))
    assert_close(MODEL.decision_function(messy), MODEL.decision_function(messy.toarray()))
    assert messy.nnz == 4


@given(
    st.lists(st.integers(0, 299), min_size=1, max_size=20),
    st.permutations(NAMES),
    st.integers(-200, 200),
)
def test_a_score_ignores_batch_scale_and_column_order(rows, order, power):
    scales = 10.0 ** np.linspace(0, power, len(rows))[:, None]
    np.testing.assert_allclose(
        MODEL.decision_function(FRAME.iloc[rows][order] * scales), SCORES[rows], atol=1e-9
    )


@pytest.mark.slow
@given(chunkings(300), chunkings(12), chunkings(300), st.booleans())
def test_a_fit_ignores_the_chunking(rows, columns, y_rows, unknown):
    lazy = unknown_lengths(X, rows) if unknown else da.from_array(X, chunks=(rows, columns))
    model = DiffusionClassifier(5, n_landmarks=40, head="unpenalized").fit(
        lazy, da.from_array(LABELS, chunks=(y_rows,))
    )
    assert_close(model.decision_function(lazy).compute(), SCORES, 1e-9)


def test_global_random_state_is_untouched():
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    DiffusionMap(random_state=None).fit_transform(X)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.fixture(scope="module")
def many():
    """Sorted by class, so that most spans see only one."""
    rows, labels = abundances(6000)
    return rows[np.argsort(labels)], np.sort(labels)


def test_newton_steps_do_not_read_again_and_spill_to_the_same_bits(many, monkeypatch, tmp_path):
    expected = DiffusionClassifier().fit(da.from_array(many[0], chunks=500), many[1])
    x, y, spilled, write = CountingSource(many[0]), CountingSource(many[1]), [], SpillFile.write
    monkeypatch.setattr(cache, "MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(SpillFile, "write", lambda *a: spilled.append(len(a[1])) or write(*a))
    with dask.config.set({"temporary-directory": tmp_path}):
        model = DiffusionClassifier().fit(x.lazy(500), y.lazy(700))
    # The landmarks' labels show whether the classes differ in depth.
    assert (x.passes, y.passes) == (2, 2)
    np.testing.assert_array_equal(model.head_.coef, expected.head_.coef)
    assert sum(spilled) >= len(many[1])
    assert not list(tmp_path.iterdir())


def test_a_cluster_gives_the_bits_of_threads(many, client):
    lazy = da.from_array(many[0], chunks=500)
    model = DiffusionClassifier().fit(lazy, many[1])
    with dask.config.set(scheduler="threads"):
        np.testing.assert_array_equal(
            model.head_.coef, DiffusionClassifier().fit(lazy, many[1]).head_.coef
        )
    with pytest.raises(ValueError, match=r"missing label.* in row 5999"):
        model.fit(lazy, da.from_array(np.array([*many[1][:-1], None]), chunks=500))


@pytest.mark.slow
def test_wide_sparse_counts_are_never_made_dense():
    rng = np.random.default_rng(0)
    counts = scipy.sparse.random_array((2000, 20_000), density=0.05, format="csr", rng=rng)
    chunks = [da.from_delayed(dask.delayed(counts), counts.shape, meta=counts[:0])]
    tracemalloc.start()
    try:
        model = DiffusionClassifier(2, n_landmarks=20).fit(chunks[0], np.arange(2000) % 2)
        scores = model.decision_function(chunks[0]).compute()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2000 * 20_000 / 2
    assert_close(scores[:9], model.decision_function(counts[:9].toarray()), 1e-8)


WITH_NOTES = FRAME[NAMES[::-1]].assign(site="Oslo", unmeasured=np.nan, batch=-1)


@pytest.mark.parametrize(
    ("data", "names"),
    [
        (WITH_NOTES, None),
        (dd.from_pandas(WITH_NOTES, npartitions=3), None),
        (WITH_NOTES.to_numpy(), WITH_NOTES.columns),
        (WITH_NOTES.to_numpy().tolist(), WITH_NOTES.columns),
        (xr.DataArray(WITH_NOTES.drop(columns="site")), None),
        (xr.DataArray(WITH_NOTES.drop(columns="site")).chunk(5), None),
        (
            da.from_array(np.hstack([-X, X]), chunks=(99, 5)).map_blocks(scipy.sparse.csr_array),
            ["other"] * 12 + NAMES,
        ),
        (pd.DataFrame(X), None),
    ],
)
def test_columns_are_matched_by_name(data, names):
    assert_close(np.asarray(MODEL.decision_function(data, feature_names=names)), SCORES)


def test_one_specimen_as_a_series():
    assert_close(MODEL.decision_function(WITH_NOTES.iloc[7]), SCORES[7:8])


def test_numbered_features_are_names_too():
    frame = pd.DataFrame(X, columns=range(100, 112))
    model = DiffusionClassifier(5, n_landmarks=40, head="unpenalized").fit(frame, LABELS)
    assert_close(model.decision_function(frame.iloc[:, ::-1]), SCORES)


def test_alignment_equals_a_dense_calculation_and_is_derived_once(monkeypatch):
    present, calls, spectrum = [9, 0, 3, 4, 6, 7, 11], [], geometry._leading_modes
    monkeypatch.setattr(geometry, "_leading_modes", lambda *a: calls.append(a) or spectrum(*a))
    lazy, names = da.from_array(X[:, present], chunks=50), FRAME.columns[present]
    with pytest.warns(UserWarning, match="5 of the model's 12 features are missing") as caught:
        scores = MODEL.decision_function(lazy, feature_names=names).compute()
    assert (len(caught), len(calls)) == (1, 1)

    points, marks = dense_rclr(X[:, present], MODEL.presence_), MODEL.landmark_indices_
    new = np.column_stack(
        [np.ones(300), dense_embedding(points, points[marks], MODEL.gamma_, 10, 1)]
    )
    assert_close(scores, new @ np.linalg.lstsq(new[marks], SCORES[marks])[0], 1e-8)


@pytest.mark.parametrize("columns", [["site", *NAMES[:2]], ["site"]])
@pytest.mark.parametrize("convert", [lambda f: f, lambda f: dd.from_pandas(f, npartitions=2)])
@pytest.mark.filterwarnings("ignore:X has a specimen")
def test_too_few_features_are_refused_or_score_zero_as_in_r(columns, convert):
    with pytest.raises(ValueError, match=r"min_features=3\. It lacks .*'miR-2'"):
        MODEL.decision_function(convert(WITH_NOTES[columns]))
    original = copy.copy(MODEL).set_params(missing_features="rederive")
    with pytest.warns(UserWarning, match="Fewer than min_features=3 are left, so every score is 0"):
        scores = original.decision_function(convert(WITH_NOTES[columns]))
    assert np.asarray(scores).tolist() == [0] * 300


def spoiled(value):
    result = X.astype(float)
    result[211, 4] = value
    return result


@pytest.mark.parametrize(
    "convert", [np.asarray, scipy.sparse.csr_array, lambda a: da.from_array(a, chunks=50)]
)
@pytest.mark.parametrize("n_landmarks", [2, 300])
@pytest.mark.parametrize(
    ("value", "found"), [(-1, "Negative values in data: X contains -1.0"), (np.nan, "NaN")]
)
def test_bad_values_give_their_place(convert, n_landmarks, value, found):
    with pytest.raises(ValueError, match=f"{found} at column 4 in row 211"):
        DiffusionClassifier(n_landmarks=n_landmarks).fit(convert(spoiled(value)), LABELS)
    with pytest.raises(ValueError, match=f"{found} at column 'miR-4' in row 211"):
        np.asarray(MODEL.predict(convert(spoiled(value)), feature_names=NAMES))
    with pytest.raises(ValueError, match=f"{found} at column 'miR-4' in row 211"):
        DiffusionClassifier(n_landmarks=n_landmarks).fit(
            convert(spoiled(value)), LABELS, feature_names=NAMES
        )


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"feature_names": ["a", *NAMES[:10], "a"]}, r"duplicate feature names: \['a'\]"),
        ({}, {"feature_names": NAMES[1:]}, r"11 names, but X has shape \(300, 12\)"),
        ({}, {"X": FRAME, "feature_names": NAMES[::-1]}, "disagrees"),
        ({}, {"y": ["a"] * 300}, "one class, 'a'"),
        ({"head": "glm"}, {"y": np.arange(300) % 3}, "more than two classes.* head='penalized'"),
        ({"positive_class": "ill"}, {}, "positive_class='ill' must be one of .*'healthy', 'sick'"),
        ({"positive_class": 1}, {"y": np.arange(300) % 3}, "exactly two classes, but y has 3"),
        ({"alpha": 0}, {}, "alpha must be finite and above 0"),
        ({}, {"sample_weight": np.zeros(300)}, "every sample weight is zero"),
        ({}, {"sample_weight": LABELS == "sick"}, "one class, 'sick'"),
        ({}, {"sample_weight": np.arange(300) == 7}, "Only 1 sample"),
        ({}, {"X": X[:, :2]}, "n_features=2, below min_features=3"),
        ({}, {"X": X[:1], "y": da.zeros(1)}, "at least 2 rows"),
        ({"n_landmarks": 1}, {}, "n_landmarks must be at least 2"),
        ({"landmark_indices": [0, 300]}, {}, "from 0 to 299"),
        ({"landmark_indices": [4, 4, 5]}, {}, "distinct"),
        ({"head": "svm"}, {}, "head must be one of"),
        ({"missing_features": "zero"}, {}, "missing_features must be one of"),
    ],
)
def test_bad_fits(settings, changes, message):
    with pytest.raises(ValueError, match=message):
        DiffusionClassifier(**settings).fit(**{"X": X, "y": LABELS, **changes})


def test_three_classes_that_no_span_sees_together(many):
    with pytest.raises(ValueError, match="more than two classes"):
        DiffusionClassifier(head="lda").fit(many[0], da.arange(6000) // 2048)


def test_bad_panels():
    with pytest.raises(
        ValueError, match="X has 11 features, but DiffusionClassifier is expecting 12"
    ):
        MODEL.predict(X[:, 1:])
    with pytest.raises(ValueError, match="duplicate feature names"):
        MODEL.predict(FRAME[[*NAMES, NAMES[0]]])
    with pytest.raises(ValueError, match="none of the model's features"):
        DiffusionMap().fit(FRAME).transform(FRAME.add_prefix("hsa-"))
    with pytest.raises(MemoryError, match="Lower n_landmarks"):
        DiffusionMap(n_landmarks=10**6).fit(da.ones((10**6, 3)))
