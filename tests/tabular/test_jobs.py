"""New rows, costs, quantiles, several targets, text, decisions and time limits."""

import os
import signal
import threading
import zipfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance, r2_score
from sklearn.pipeline import make_pipeline

import dask_rff as rff
from dask_rff import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.engine.threads import map_in_threads, raise_if_interrupted
from dask_rff.tabular.time_budget import TimeBudget
from tests.platforms import needs_signals
from tests.support import FixedFourier, assert_close, explicit, labelled, regression
from tests.tabular.test_forecasts import covered, drifting
from tests.tabular.test_grids import NEW, NEW_MEAN, TABLE, rms

pytestmark = pytest.mark.slow


def test_intervals_hold_beside_a_few_heavy_rows_and_on_a_wide_table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(1600, 200))).add_prefix("x")
    table["y"] = 2 * table["x0"] + rng.normal(size=1600)
    narrow, weights = table[["x0", "x1", "y"]], np.where(np.arange(600) < 3, 1000, 1)
    assert covered(AutoKernelRegressor(60).fit(narrow[:600], "y", weights), narrow[600:]) > 0.85
    model = AutoKernelRegressor().fit(table[:80], "y")
    assert covered(model, table[80:]) > 0.8
    assert model.validation_["score"] > 0.85


@pytest.mark.filterwarnings("ignore:Column 'age' of X matches no category")
@pytest.mark.parametrize("form", ["ids", "traits", "groups"])
def test_intervals_hold_for_new_subjects_that_have_only_numbers(form):
    shares = []
    for rng in map(np.random.default_rng, range(2)):
        ids = np.arange(3000) // 6
        table = pd.DataFrame({"age": rng.normal(size=500)[ids], "x": rng.normal(size=3000)})
        table["y"] = table["x"] + rng.normal(0, 2, 500)[ids] + rng.normal(0, 0.3, 3000)
        table = table.assign(age=ids) if form == "ids" else table
        groups = ids[:750] if form == "groups" else None
        model = AutoKernelRegressor(60).fit(table[:750], "y", groups=groups)
        shares.append(covered(model, table[750:]))
        assert rms(model.predict(table[750:]) - table["y"][750:]) < (2.4 if form == "ids" else 3.5)
    assert 0.82 < np.mean(shares) < 0.98


def test_targets_by_name_and_rows_that_are_refused():
    table = drifting()[:100].assign(z=np.arange(100.0), x=np.arange(100) % 7)
    model = rff.KernelRidge(FixedFourier(encoder=rff.TableEncoder()), alpha=1)
    expected = model.fit(table[["day", "x"]], table[["z", "y"]]).predict(table)
    assert_close(model.fit(table, ["z", "y"]).predict(table), expected, 1e-12)
    with pytest.raises(ValueError, match=r"Row 1 of X lacks \['x'"):
        model.predict([{"day": "2021-01-05", "x": 1}, {"day": "2021-01-05", "X": 1}])
    with pytest.raises(ValueError, match="no rows"):
        model.fit(table[:0], "y")
    with pytest.raises(ValueError, match="NaN in row 3"):
        model.fit(table, table["y"].mask(table.index == 3))


def test_new_rows_add_to_what_was_learnt():
    model = AutoKernelRegressor(50).fit(TABLE[:3000], "y")
    before, widths = rms(model.predict(NEW) - NEW_MEAN), np.diff(model.predict_interval(NEW))
    model.partial_fit(TABLE[3000:3030], "y")
    assert rms(model.predict(NEW) - NEW_MEAN) < 1.02 * before
    model.partial_fit(dd.from_pandas(TABLE[3030:], npartitions=3), "y")
    assert rms(model.predict(NEW) - NEW_MEAN) < 0.5 * before
    assert_close(np.diff(model.predict_interval(NEW)), widths, 0.1)


@pytest.mark.filterwarnings("ignore:Column 0 of X is around")
@pytest.mark.parametrize("is_labelled", [False, True])
def test_rows_of_a_new_region_leave_the_old_one_as_it_was(is_labelled, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, [3, 1], (3000, 2))
    y = np.sin(4 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.1, 3000)
    y, is_old, is_test = y > 0.5 if is_labelled else y, X[:, 0] < 2, np.arange(3000) % 3 == 0
    first = (AutoKernelClassifier if is_labelled else AutoKernelRegressor)(100)
    rff.save(first.fit(X[is_old & ~is_test], y[is_old & ~is_test]), tmp_path / "model.zip")
    model = rff.load(tmp_path / "model.zip").partial_fit(
        X[~is_old & ~is_test], y[~is_old & ~is_test]
    )
    old, new = ((X[own & is_test], y[own & is_test]) for own in (is_old, ~is_old))
    assert model.score(*old) > first.score(*old) - 0.03
    assert first.score(*new) < 0.75 < 0.88 < model.score(*new)


@pytest.mark.filterwarnings("ignore:Column 'kind' of X matches no category")
def test_a_new_level_is_learnt_and_leaves_the_old_ones_as_they_were():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=1200), "kind": rng.choice(list("abc"), 1200)})
    table.loc[600::5, "kind"] = "new"
    mean = 2 * table["x"] + table["kind"].map({"a": 2, "b": 0, "c": 0, "new": 20})
    y, model = mean + rng.normal(0, 0.3, 1200), AutoKernelRegressor(60)
    for batch in (slice(600), slice(600, 610, 5), slice(610, 750), slice(750, 900)):
        model.partial_fit(table[batch], y[batch])
    errors = (model.predict(table[900:]) - mean[900:]).groupby(table["kind"]).agg(rms)
    assert errors.drop("new").max() < 0.15
    assert errors["new"] < 1


@pytest.mark.parametrize("sign", [1, -1])
def test_the_natural_range_holds_on_either_side_and_widens_with_new_rows(sign):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 1, 300), rng.uniform(0, 2, 2000)][:, None]
    y = sign * np.round(1 + 3 * x[:, 0] + rng.normal(0, 0.1, 2300))
    model = AutoKernelRegressor(40).fit(x[:300], y[:300])
    assert np.abs(model.predict_interval(x, 0.99)).max() == 4
    assert model.partial_fit(x[300:], y[300:]).predict([[2.0]]) == pytest.approx(7 * sign, abs=0.5)
    model.fit(x, sign * np.exp(4 * x[:, 0] + rng.normal(size=2300)))
    assert (sign * model.predict_interval(x, 0.99)).min() >= 0


def test_refused_classes_leave_a_model_as_it_was():
    X = np.random.default_rng(0).normal(size=(200, 2))
    model = AutoKernelClassifier(20).fit(X, X[:, 0] > 0)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="not those of the fit"):
        model.partial_fit(X, X[:, 0] < 0, classes=[0, 1, 2])
    np.testing.assert_array_equal(model.predict_proba(X), before)


def claims(n_rows, seed):
    rng = np.random.default_rng(seed)
    X, exposure = rng.normal(size=(n_rows, 3)), rng.uniform(0.2, 1, n_rows)
    rate = np.exp(0.7 * np.sin(2 * X[:, 0]) + 0.3 * X[:, 1])
    return X, rng.gamma(2 * rng.poisson(rate * exposure), 500) / exposure, exposure, 1000 * rate


@pytest.mark.parametrize("power", [1.2, 1.7, 2])
def test_the_tweedie_loss_is_scikit_learn_s(power):
    X, y, weights, _ = claims(600, 0)
    y = y + 50 * (power == 2)
    model = rff.KernelRegressor(FixedFourier(30), loss="tweedie", power=power, alpha=3, tol=1e-7)
    Z = explicit(model.fit(X, y, weights).features_, X)
    oracle = TweedieRegressor(
        power=power, link="log", alpha=3 / weights.sum(), tol=1e-12, solver="newton-cholesky"
    )
    assert_close(model.predict(X), oracle.fit(Z, y, weights).predict(Z), 1e-5)


def test_claims_with_exposure():
    (X, y, weights, _), (new, new_y, new_weights, mean) = claims(4000, 0), claims(8000, 1)
    model = AutoKernelRegressor(100, loss="tweedie").fit(X, y, weights)
    found, best = (
        mean_tweedie_deviance(new_y, m, sample_weight=new_weights, power=1.5)
        for m in (model.predict(new), mean)
    )
    assert found < 1.02 * best
    held_out = model.held_out_
    assert model.validation_["score"] == pytest.approx(
        mean_tweedie_deviance(
            held_out["y"], held_out["prediction"], sample_weight=held_out["weight"], power=1.5
        )
    )


def test_quantiles_follow_skew_and_spread_and_never_cross():
    rng, levels = np.random.default_rng(0), np.array([0.95, 0.05, 0.5, 0.51])
    x = rng.uniform(0.2, 2, (9000, 1))
    model = AutoKernelRegressor(30).fit(
        x[:8000], (3 * x + x * rng.exponential(size=x.shape))[:8000, 0]
    )
    found = model.predict_quantiles(x[8000:], levels)
    assert_close(found, x[8000:] * (3 + scipy.stats.expon.ppf(levels)), 0.04)
    assert (np.diff(found[:, levels.argsort()]) >= 0).all()
    for wrong in (0, [0.5, 1]):
        with pytest.raises(ValueError, match="between 0 and 1"):
            model.predict_quantiles(x, wrong)


def test_several_targets_in_their_own_units():
    X, Y = regression(1500, 2, 2)
    Y = pd.DataFrame(Y * [1, 1000] + [0, 5e4], columns=["small", "large"])
    model = AutoKernelRegressor(100).fit(X[:1000], Y[:1000])
    assert r2_score(Y[1000:], model.predict(X[1000:]), multioutput="raw_values").min() > 0.6
    low, high = model.predict_interval(X[1000:]).transpose(2, 0, 1)
    np.testing.assert_allclose(((low <= Y[1000:]) & (Y[1000:] <= high)).mean(), 0.9, atol=0.05)
    assert model.predict_quantiles(X[:4], [0.1, 0.5, 0.9]).shape == (4, 2, 3)
    np.testing.assert_allclose(model.validation_["score"], [0.1, 100], rtol=0.15)
    assert model.partial_fit(X[1000:], Y[1000:][["large", "small"]]).score(X, Y) > 0.6


def reviews(n_rows, seed):
    rng, tones = np.random.default_rng(seed), np.random.default_rng(9).normal(size=400)
    words = rng.integers(0, 400, (n_rows, 8))
    text = [" ".join(f"wörd{i}" for i in row).capitalize() + "!" for row in words]
    names = [f"Name{a} Kin{b}" for a, b in rng.integers(0, 300, (n_rows, 2))]
    table = pd.DataFrame(
        {"text": text, "name": names, "id": [f"{seed}-{i}x" for i in range(n_rows)]}
    )
    return table, tones[words].sum(axis=1) + rng.logistic(size=n_rows) > 0


def test_text_without_spaces_is_used():
    rng, y = np.random.default_rng(0), np.arange(1000) % 2
    filler = ["".join(map(chr, own)) for own in rng.integers(0x4E00, 0x4EC8, (1000, 12))]
    texts = [
        own[:6] + ["糟糕", "很好"][label] + own[6:] for own, label in zip(filler, y, strict=True)
    ]
    table = pd.DataFrame({"text": texts})
    assert AutoKernelClassifier(20).fit(table[:700], y[:700]).score(table[700:], y[700:]) > 0.95


def test_free_text_is_used_and_ids_are_not(tmp_path):
    (table, y), (new, new_y) = reviews(3000, 0), reviews(2000, 1)
    table.loc[::50, "text"] = None
    rff.save(fitted := AutoKernelClassifier(30).fit(table, y), tmp_path)
    model = rff.load(tmp_path)
    assert model.best_estimator_.features_.encoder_.report_["kind"].tolist() == [
        "text",
        "dropped",
        "dropped",
    ]
    peers = (make_pipeline(TfidfVectorizer(), LogisticRegression(C=C)) for C in (1, 3, 10, 30))
    best = min(
        log_loss(new_y, own.fit(table["text"].fillna(""), y).predict_proba(new["text"]))
        for own in peers
    )
    assert log_loss(new_y, model.predict_proba(new)) < 1.1 * best
    held_out = fitted.held_out_
    assert list(held_out) == ["y", "probability_False", "probability_True", "weight"]
    assert log_loss(held_out["y"], held_out["probability_True"]) == pytest.approx(
        model.validation_["score"]
    )
    with pytest.raises(ValueError, match="No column of X can be used"):
        AutoKernelClassifier().fit(table[["id", "name"]], y)


def test_a_model_is_one_small_file(tmp_path):
    model = AutoKernelRegressor(600).fit(TABLE[:2000], "y")
    rff.save(model, path := tmp_path / "model.zip")
    assert [own.name for own in tmp_path.iterdir() if not own.name.startswith(".")] == ["model.zip"]
    assert sum(own.file_size for own in zipfile.ZipFile(path).infolist()) < 8 * 600**2
    np.testing.assert_array_equal(rff.load(path).predict(NEW), model.predict(NEW))
    with pytest.raises(FileExistsError, match="overwrite"):
        rff.save(model, path)


def test_a_time_limit_says_what_it_cut_short(monkeypatch):
    # This clock loses a hundredth of a second whenever it is read.
    readings = iter(range(10**6))
    monkeypatch.setattr(
        TimeBudget, "seconds_left", property(lambda own: own.limit - next(readings) / 100)
    )
    model = AutoKernelRegressor(time_limit=1).fit(TABLE[:6000], "y")
    assert {"the trees and grids", "the kernel's size and the folds"} <= set(model.cut_short_)
    assert rms(model.predict(NEW) - NEW_MEAN) < 0.7 * NEW_MEAN.std()
    assert AutoKernelRegressor(10, time_limit=1e5).fit(TABLE[:200], "y").cut_short_ == []


@needs_signals
def test_an_interrupt_stops_the_threads():
    def endless(number):
        if number == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            raise_if_interrupted()

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(endless, range(5))


@pytest.mark.parametrize("is_labelled", [False, True])
def test_sites_search_and_score_from_their_summaries(is_labelled):
    X, y = labelled(600) if is_labelled else regression(600)
    kind, sites = (
        rff.KernelRidgeClassifier if is_labelled else rff.KernelRidge,
        np.arange(600) // 200,
    )
    features, grid = FixedFourier(40).fit(X), {"alpha": [1e-3, 1]}
    summaries = [rff.gram(X[sites == k], y[sites == k], features) for k in range(3)]
    found = rff.GramSearchCV(kind(), grid).fit_gram(summaries)
    expected = rff.GramSearchCV(kind(features), grid).fit(X, y, folds=sites)
    for key in ("split0_test_score", "split2_test_score", "mean_test_score"):
        assert_close(found.cv_results_[key], expected.cv_results_[key], 1e-8)
    model = kind(alpha=0.1).fit_gram(summaries[0])
    Y = y[400:, None] == model.classes_ if is_labelled else y[400:]
    outputs = (model.decision_function if is_labelled else model.predict)(X[400:])
    assert model.score_gram(summaries[2]) == pytest.approx(r2_score(Y, outputs))
    with pytest.raises(ValueError, match="only the keys"):
        rff.GramSearchCV(kind(), {"features__gamma": [1]}).fit_gram(summaries)
