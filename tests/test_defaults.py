"""With no settings, results are right: whatever the units, and whatever a sample misses."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss, roc_auc_score

from dask_rff import (
    AutoKernelRegressor,
    DiffusionClassifier,
    IdentityFeatures,
    KernelClassifier,
    KernelNMF,
    KernelRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    TableEncoder,
    gram,
    importance,
    load,
    save,
)
from dask_rff.diffusion.rarefaction import rarefy
from tests.support import assert_close, explicit

_rng = np.random.default_rng(0)
X = _rng.uniform(-2, 2, (900, 3))
MEAN = 3 + np.sin(2 * X[:, 0]) * np.cos(X[:, 1])
Y = MEAN + _rng.normal(0, 0.1, 900)
MODELS = {
    "ridge": (KernelRidge(RandomFourierFeatures(200)), Y),
    "landmarks": (KernelRidge(NystromFeatures(200, kernel="matern")), Y),
    "ridge classifier": (KernelRidgeClassifier(RandomFourierFeatures(200)), MEAN > 3),
    "logistic": (KernelClassifier(RandomFourierFeatures(200)), MEAN > 3),
    "huber": (KernelRegressor(RandomFourierFeatures(200), loss="huber"), Y),
    "signed NMF": (SignedNMF(RandomFourierFeatures(200)), Y),
    "NMF": (KernelNMF(NystromFeatures(200, whiten=False)), Y - Y.min()),
    "self-tuning": (AutoKernelRegressor(100), Y),
}


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=3)
@given(st.integers(0, 2), st.sampled_from([1e-5, 1e4]), st.sampled_from([0, -300, 1e5]))
def test_accuracy_does_not_depend_on_a_column_s_unit_or_origin(name, column, unit, origin):
    (model, y), changed = MODELS[name], X.copy()
    changed[:, column] = (changed[:, column] + origin) * unit
    before, after = (model.fit(A[:600], y[:600]).score(A[600:], y[600:]) for A in (X, changed))
    assert before > (0.5 if name == "NMF" else 0.7)
    assert after == pytest.approx(before, abs=0.01)


def test_a_given_bandwidth_is_in_the_columns_own_units():
    features = KernelRidge(RandomFourierFeatures(50, gamma=0.3)).fit(100 * X, Y).features_
    assert (features.gamma_, features.scale_) == (0.3, None)


def test_the_chosen_penalty_is_the_most_likely_one():
    model = KernelRidge(RandomFourierFeatures(200, gamma=1.0)).fit(X, Y)
    oracle = BayesianRidge().fit(explicit(model.features_, X), Y)
    assert 1 / 1.6 < model.alpha_ / (oracle.lambda_ / oracle.alpha_) < 1.6
    again = KernelRidge(model.features_, alpha=model.alpha_).fit(X, Y)
    assert_close(again.predict(X), model.predict(X))


def test_huber_s_delta_follows_the_unit_of_y():
    spoilt = Y + 50 * (np.arange(900) % 30 == 0)
    small, large = (
        KernelRegressor(RandomFourierFeatures(200), loss="huber").fit(X, unit * spoilt)
        for unit in (1, 1e5)
    )
    assert 0.1 < small.delta_ < 0.4
    assert large.delta_ == pytest.approx(1e5 * small.delta_, rel=1e-3)
    assert_close(large.predict(X) / 1e5, MEAN, 0.03)


@pytest.mark.parametrize("n_rows", [12, 900])
def test_default_landmarks_are_no_one_s_record(n_rows):
    landmarks = NystromFeatures(100).fit(X[:n_rows]).landmarks_
    assert len(landmarks) <= n_rows / 2
    assert cdist(landmarks, X).min() > 1e-3
    assert cdist(NystromFeatures(9, landmarks="random").fit(X).landmarks_, X).min(1).max() == 0


@pytest.mark.parametrize("lazy", [False, True])
def test_a_flag_and_a_level_that_the_sample_misses_are_learnt(lazy):
    table = pd.DataFrame({"x": X[:, 0], "flag": 0.0, "kind": np.where(X[:, 1] > 0, "a", "b")})
    table.loc[[401, 402], "flag"], table.loc[[700, 701], "kind"] = 1.0, "rare"
    table["y"] = table["x"] + 5 * table["flag"] - 7 * (table["kind"] == "rare")
    model = KernelRidge(IdentityFeatures(encoder=TableEncoder(sample_size=40)))
    model.fit(dd.from_pandas(table, npartitions=5) if lazy else table, "y")
    np.testing.assert_allclose(model.predict(table), table["y"], atol=0.6)


def test_indexes_in_another_order_are_refused():
    table, y = pd.DataFrame(X), pd.Series(Y)
    with pytest.raises(ValueError, match="same labels in another order"):
        KernelRidge().fit(table.sample(frac=1, random_state=0), y)


@pytest.mark.parametrize("lazy", [False, True])
def test_rows_without_a_target_are_left_out_and_counted(lazy):
    table = pd.DataFrame(X).add_prefix("x").assign(y=np.where(np.arange(900) % 9, Y, np.nan))
    model = KernelRidge(RandomFourierFeatures(50, encoder=TableEncoder()))
    expected = model.fit(table.dropna(), "y").predict(table)
    with pytest.warns(UserWarning, match="100 of 900 rows have no target"):
        model.fit(dd.from_pandas(table, npartitions=4) if lazy else table, "y")
    assert_close(model.predict(table), expected, 1e-6)


def test_a_column_that_is_all_gaps_is_not_taken_for_its_centre_in_silence():
    table = pd.DataFrame(X).add_prefix("x")
    model = KernelRidge(RandomFourierFeatures(50, encoder=TableEncoder())).fit(table, Y)
    with pytest.warns(UserWarning, match="x1.* only missing values"):
        model.predict(table.assign(x1=np.nan))


def test_a_later_day_takes_the_target_mean_of_its_weekday():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=84).repeat(20)})
    y = 10.0 * (days["day"].dt.day_of_week == 5) + np.resize(Y - MEAN, len(days))
    encoder = TableEncoder(target_means=True).fit(days[:1400], y[:1400])
    means = encoder.transform(days[1400:])[
        :, list(encoder.get_feature_names_out()).index("day:mean")
    ]
    assert np.corrcoef(means, y[1400:])[0, 1] > 0.99


def test_a_second_site_loses_nothing_and_counts_once():
    first = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b"), "site": 1.0})
    g = gram(first, Y, RandomFourierFeatures(20, encoder=TableEncoder()))
    for changed in ({"kind": "c"}, {"site": 2.0}, {"dose": 1.0}):
        with pytest.raises(ValueError, match=next(iter(changed))):
            gram(first.assign(**changed), Y, g.features)
    other = gram(first[:100], Y[:100], g.features)
    with pytest.raises(ValueError, match="holds the other"):
        (g + other) + other
    assert ((g + other) - other + other).n_samples == 1000


def counts(depths, seed):
    """Return reads of 300 features, most of them rare, whose composition is alike in all rows."""
    rng = np.random.default_rng(seed)
    shares = np.geomspace(1, 1e-5, 300) * rng.lognormal(0, 0.4, (len(depths), 300))
    return rng.poisson(shares / shares.sum(axis=1, keepdims=True) * depths[:, None])


def test_diffusion_does_not_read_depth_as_disease():
    is_case = np.arange(600) % 2
    reads = counts(30_000 * (1 + is_case), 0)

    def tested(**given):
        model = DiffusionClassifier(**given).fit(reads[:300], is_case[:300])
        return model.predict_proba(reads[300:])[:, 1]

    assert roc_auc_score(is_case[300:], tested(preprocess="rclr")) > 0.8
    assert roc_auc_score(is_case[300:], tested()) < 0.6
    assert log_loss(is_case[300:], tested()) < 0.75


@pytest.mark.parametrize("depths", [(2000, 3000), (1000, 100_000), (20_000, 200_000)])
def test_classes_of_unequal_depth_are_thinned_to_one(depths, tmp_path):
    is_case = np.arange(900) % 3 == 0
    reads = pd.DataFrame(counts(np.where(is_case, *depths), 0)).add_prefix("g")
    save(DiffusionClassifier().fit(reads[:300], is_case[:300]), tmp_path)
    scores = (model := load(tmp_path)).decision_function(new := reads[300:])
    assert model.depth_ == pytest.approx(depths[0], rel=0.05)
    assert roc_auc_score(is_case[300:], scores) == pytest.approx(0.5, abs=0.08)
    np.testing.assert_allclose(model.decision_function(new.iloc[7:9, ::-1]), scores[7:9])
    sparse = scipy.sparse.csr_array(new.to_numpy())
    np.testing.assert_allclose(model.decision_function(sparse), scores, atol=1e-9)
    reads.loc[is_case, "g3":"g12"] *= 2
    model.fit(reads[:300], is_case[:300])
    assert roc_auc_score(is_case[300:], model.decision_function(reads[300:])) > 0.9
    few = rarefy(reads[:100].to_numpy(), model._geometry.target_reads)
    np.testing.assert_allclose(importance(model, reads[:100]), importance(model, few), atol=1e-9)
    assert model.fit(counts(np.full(300, 2000), 0), is_case[:300]).depth_ is None


@pytest.mark.parametrize("model", [KernelRidge, KernelRegressor])
def test_a_fill_value_in_a_few_rows_does_not_hide_its_column(model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3))
    y = 2 * X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(0, 0.1, 900)
    X[:600:30, 0] = -999_999
    assert model().fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.9


def test_large_values_that_tell_of_y_are_no_fill_values():
    rng = np.random.default_rng(0)
    X = rng.random((1500, 3))
    X[::12, 0] = rng.uniform(100, 1000, 125)
    y = X[:, 0] / 100 + X[:, 1] + rng.normal(0, 0.1, 1500)
    assert KernelRidge().fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.97


def test_copies_of_rows_do_not_make_a_model_learn_the_noise():
    rng = np.random.default_rng(1)
    X, new = rng.normal(size=(2, 200, 4))
    y, twice = X @ [2, 1, 0, 0] + rng.normal(size=200), np.arange(400) // 2
    assert KernelRidge().fit(X[twice], y[twice]).score(new, new @ [2, 1, 0, 0]) > 0.98
    found = KernelClassifier().fit(X[twice], y[twice] > 0).predict_proba(new)
    assert log_loss(new @ [2, 1, 0, 0] + rng.normal(size=200) > 0, found) < 0.4


def test_the_repeated_rows_of_a_subject_are_no_landmark():
    people = np.random.default_rng(0).normal(size=(100, 3))
    assert cdist(NystromFeatures(200).fit(people.repeat(5, axis=0)).landmarks_, people).min() > 1e-3
    cells = np.indices((6, 6)).reshape(2, -1).T
    assert (
        cdist(cells, NystromFeatures(200).fit(cells.repeat(30, axis=0)).landmarks_).min(1).max()
        < 0.1
    )
