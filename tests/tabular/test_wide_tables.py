"""Tables of many columns, classes or scripts: their accuracy, their plan and their time limit."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.linear_model import RidgeCV

import dask_rff as rff
from dask_rff import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.engine.rows import Rows
from dask_rff.fit.permutation import PermutationSums
from dask_rff.tabular import sample_size
from dask_rff.tabular.importance import importance_shares
from dask_rff.tabular.kernel.screening import has_marginal_effect
from dask_rff.tabular.time_budget import TimeBudget
from tests.tabular.test_grids import TABLE, rms

pytestmark = pytest.mark.slow


def test_screening_agrees_with_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (2000, 30)).astype(float)
    y = (X[:, :10] == 1) @ np.linspace(0.02, 0.3, 10) + rng.normal(size=2000)
    p_values = [scipy.stats.f_oneway(*(y[x == k] for k in range(4))).pvalue for x in X.T]
    expected = scipy.stats.false_discovery_control(p_values) < 0.2
    found = has_marginal_effect(X, (y - y.mean())[:, None], np.ones((2000, 1)))
    assert expected.sum() > 3
    np.testing.assert_array_equal(found, expected)


def test_useless_columns_cost_little():
    rng = np.random.default_rng(1)
    X = rng.uniform(-1, 1, (3000, 250))
    mean = np.sin(4 * X[:, 0]) * (1 + X[:, 1]) + X[:, 1] + X[:, 2] ** 2
    y = mean + rng.normal(0, 0.3, 3000)
    model = AutoKernelRegressor().fit(X[:1500], y[:1500])
    assert rms(model.predict(X[1500:]) - mean[1500:]) < 0.12


def test_an_interaction_without_marginal_effects_survives_the_screening():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (2500, 20))
    mean = 2 * X[:, 0] * X[:, 1] + X[:, 2]
    model = AutoKernelRegressor().fit(X[:1500], (mean + rng.normal(0, 0.2, 2500))[:1500])
    assert rms(model.predict(X[1500:]) - mean[1500:]) < 0.1


@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_small_linear_signal_on_a_large_baseline_is_found(is_labelled, tmp_path):
    rng = np.random.default_rng(0)
    wavelengths = np.linspace(0, 1, 60)
    amount = rng.uniform(0, 10, 500)
    X = rng.lognormal(1, 0.3, (500, 1)) + rng.normal(0, 0.3, (500, 1)) * np.cos(2 * wavelengths)
    X += 0.005 * amount[:, None] * np.exp(-(((wavelengths - 0.6) / 0.1) ** 2))
    X += rng.normal(0, 0.001, X.shape)
    y = amount > 5 if is_labelled else amount + rng.normal(0, 0.3, 500)
    fitted = (AutoKernelClassifier if is_labelled else AutoKernelRegressor)().fit(X[:120], y[:120])
    rff.save(fitted, tmp_path / "model.zip")
    found = rff.load(tmp_path / "model.zip").predict(X[120:])
    np.testing.assert_array_equal(found, fitted.predict(X[120:]))
    if is_labelled:
        assert np.mean(found == y[120:]) > 0.93
    else:
        ridge = RidgeCV(np.logspace(-8, 2, 30)).fit(X[:120], y[:120])
        assert rms(found - y[120:]) < 1.15 * rms(ridge.predict(X[120:]) - y[120:])


@pytest.mark.parametrize(
    ("first_letter", "separator", "good", "bad"),
    [
        # These differ only in their vowel signs, which Python does not count as letters.
        (0x0915, " ", "किला", "कुली"),
        (0x1780, "", "ល្អណាស់", "អាក្រក់"),
        (0x1000, "", "ကောင်း", "ဆိုး"),
        (0xAC00, " ", "좋아요", "싫어요"),
        (0x0627, " ", "ممتاز", "سيئ"),
        (0x0061, "", "lovely", "broken"),
    ],
)
def test_text_is_used_in_any_script(first_letter, separator, good, bad, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.random(1000) < 0.5
    texts = []
    for label, letters in zip(y, first_letter + rng.integers(0, 18, (1000, 4, 3)), strict=True):
        words = ["".join(map(chr, word)) for word in letters]
        words.insert(rng.integers(5), good if label else bad)
        texts.append(separator.join(words))
    table = pd.DataFrame({"text": texts})
    rff.save(AutoKernelClassifier(20).fit(table[:700], y[:700]), tmp_path / "model.zip")
    assert rff.load(tmp_path / "model.zip").score(table[700:], y[700:]) > 0.97


def test_the_characters_of_a_sorted_id_are_not_learnt():
    rng = np.random.default_rng(0)
    ids = [f"customeraccount{number:05}" for number in range(1000)]
    table = pd.DataFrame({"who": ids, "x": rng.normal(size=1000)})
    model = AutoKernelClassifier(20).fit(table, np.arange(1000) >= 500)
    assert model.best_estimator_.features_.encoder_.report_["kind"]["who"] == "dropped"


def test_the_plan_grows_with_the_outputs_and_allows_for_unread_classes():
    X = np.zeros((20_000, 3))
    labels = np.arange(20_000)
    two, many = (AutoKernelClassifier().plan(X, labels % k).peak_memory for k in (2, 400))
    unread = AutoKernelClassifier().plan(X, da.from_array(labels % 400)).peak_memory
    one, several = (
        AutoKernelRegressor().plan(X, y).peak_memory for y in (X[:, 0], X.repeat(30, 1))
    )
    # Twenty copies of the scores are the least that a fit holds.
    assert many - two > 20 * 8 * 20_000 * 400
    assert several - one > 20 * 8 * 20_000 * 90
    assert unread > 0.95 * many
    with pytest.raises(ValueError, match="at most 1,000"):
        AutoKernelClassifier().plan(X, labels % 1001)


def test_many_classes_get_a_smaller_sample_that_has_them_all(monkeypatch):
    monkeypatch.setattr(sample_size, "_MAX_SCORES", 12 * 500)
    rng = np.random.default_rng(0)
    y = np.r_[rng.integers(0, 11, 2997), 11, 11, 11]
    X = rng.normal(size=(12, 3))[y] + rng.normal(0, 0.1, (3000, 3))
    model = AutoKernelClassifier(30).fit(X, y)
    assert model.classes_.tolist() == list(range(12))
    assert model.validation_["n_rows"] < 600
    lazy = AutoKernelClassifier(30).fit(X, da.from_array(y))
    np.testing.assert_allclose(lazy.predict_proba(X), model.predict_proba(X), atol=1e-6)


def test_importances_are_those_of_plain_permutation():
    model = AutoKernelRegressor(30).fit(TABLE[:1500], "y").best_estimator_
    predictor = model._predictor
    X = predictor.encoding(model._open(TABLE[:100]).values)
    inputs = np.array([position for position, _ in predictor.encoding.sources])
    totals = PermutationSums(predictor.scores, X, inputs, inputs.max() + 1, seed=0)(Rows(X))
    found = importance_shares(predictor, np.ones(predictor.encoding.plain.width), X, TimeBudget())
    np.testing.assert_allclose(found, totals / totals.sum())


def test_every_phase_of_a_wide_fit_looks_at_the_clock(monkeypatch):
    # The time runs out just after the rows have been read.
    readings = iter([0.5])
    monkeypatch.setattr(TimeBudget, "seconds_left", property(lambda _: next(readings, -1.0)))
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 300))
    model = AutoKernelRegressor(time_limit=1).fit(X, X[:, 200] + rng.normal(0, 0.1, 3000))
    phases = (
        "length scales",
        "linear model",
        "trees and grids",
        "layers",
        "intervals",
        "importances",
    )
    assert {f"the {phase}" for phase in phases} <= set(model.cut_short_)
    assert model.feature_importances_.argmax() == 200
