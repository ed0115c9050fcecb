"""The models that tune themselves, on tables whose true function and noise are known."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.special
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score

from dask_rff import AutoKernelClassifier, AutoKernelRegressor, KernelRegressor, load, plot, save
from dask_rff.tabular.intervals.calibration import calibration_rows
from dask_rff.tabular.intervals.predictor import ConformalMultiples
from tests.support import CountingSource, assert_close

pytestmark = pytest.mark.slow


def table(n, seed):
    """Return a raw table, the mean of y and y, whose noise grows tenfold with `size`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.uniform(0, 3, n),
            "idle": rng.lognormal(0, 2, n),
            "<b>kind": rng.choice(["a", "b", "c", None], n),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, n), "h"),
        }
    )
    mean = (np.sin(3 * X["size"]) + X["size"] + (X["<b>kind"] == "b")).to_numpy()
    X.loc[::11, "idle"] = np.nan
    return X, mean, mean + rng.normal(0, 0.05 + 0.15 * X["size"])


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


(X, MEAN, Y), (NEW, NEW_MEAN, NEW_Y) = table(2500, 0), table(8000, 1)


@pytest.fixture(scope="module")
def model():
    return AutoKernelRegressor(200).fit(X, Y)


def test_it_finds_the_function_and_its_columns(model):
    assert rms(model.predict(NEW) - NEW_MEAN) < 0.06
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_[[1, 3]].sum() < 0.05
    assert model.validation_["score"] == pytest.approx(rms(model.predict(NEW) - NEW_Y), rel=0.06)
    assert model.validation_["constant"] == pytest.approx(Y.std(), rel=0.05)
    assert plot.importances(model).get_yticklabels()[0].get_text() in ("size", "day", "idle")


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_follow_the_local_noise(model, coverage):
    low, high = model.predict_interval(NEW, coverage).T
    inside = pd.Series((low <= NEW_Y) & (high >= NEW_Y))
    assert inside.mean() == pytest.approx(coverage, abs=0.025)
    thirds = inside.groupby(NEW["size"].astype(int)).mean()
    np.testing.assert_allclose(thirds, coverage, atol=0.06)
    lazy = model.predict_interval(dd.from_pandas(NEW, npartitions=3), coverage)
    assert_close(lazy.compute(), np.column_stack([low, high]))


@pytest.mark.parametrize(("coverage", "message"), [(90, "such as 0.9"), (0.99999, "at most 0.99")])
def test_a_coverage_that_cannot_be_had_is_refused(model, coverage, message):
    with pytest.raises(ValueError, match=message):
        model.predict_interval(NEW, coverage)


def test_the_best_estimator_predicts_alone_and_refits_as_a_kernel(model, tmp_path):
    assert type(model.best_estimator_) is KernelRegressor
    save(model.best_estimator_, tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(NEW), model.predict(NEW))
    assert rms(clone(model.best_estimator_).fit(X, Y).predict(NEW) - NEW_MEAN) < 0.06


def test_the_notebook_view_keeps_names_as_text(model):
    assert "&lt;b&gt;kind" in model._repr_html_()
    assert "<b>kind" not in model._repr_html_()
    assert "not fitted" in AutoKernelRegressor()._repr_html_()


def test_a_file_gives_the_same_model(model, tmp_path):
    X.assign(y=Y).to_parquet(tmp_path / "t.parquet", row_group_size=700)
    found = AutoKernelRegressor(200).fit(tmp_path / "t.parquet", "y")
    assert_close(found.predict(NEW), model.predict(NEW), 1e-4)


def test_scores_take_a_path_and_the_name_of_a_column(model, tmp_path):
    NEW.assign(y=NEW_Y).to_parquet(tmp_path / "t.parquet")
    expected = 1 - rms(model.predict(NEW) - NEW_Y) ** 2 / NEW_Y.var()
    assert model.score(tmp_path / "t.parquet", "y") == pytest.approx(expected)
    labelled = X[:60].assign(high=Y[:60] > 2)
    found = AutoKernelClassifier(10).fit(labelled, "high")
    assert found.score(labelled, "high") == np.mean(found.predict(labelled) == labelled["high"])


def test_bounds_are_negative_only_if_some_target_is():
    amounts = np.maximum(Y[:200] - 2, 0)
    assert AutoKernelRegressor(20).fit(X[:200], amounts).predict_interval(NEW).min() == 0
    assert AutoKernelRegressor(20).fit(X[:200], Y[:200] - 2).predict_interval(NEW).min() < -0.1


def test_the_plan_counts_the_reads():
    source = CountingSource(X[["size"]].to_numpy()[:300])
    plan = AutoKernelRegressor(30).plan(source.lazy(100), Y[:300])
    assert source.passes == 0
    AutoKernelRegressor(30).fit(source.lazy(100), Y[:300])
    assert source.passes == plan.n_passes


@pytest.mark.parametrize("seed", range(3))
def test_twenty_rows(seed):
    rows = np.random.default_rng(seed).normal(size=(520, 3))
    y = 2 * rows[:, 0] + np.random.default_rng(9).normal(0, 0.2, 520)
    assert AutoKernelRegressor().fit(rows[:20], y[:20]).score(rows[20:], y[20:]) > 0.8
    assert AutoKernelClassifier().fit(rows[:20], y[:20] > 0).score(rows[20:], y[20:] > 0) > 0.8


def test_a_thousand_columns():
    rows = np.random.default_rng(0).normal(size=(1500, 1000))
    y = rows[:, 5] + np.sin(2 * rows[:, 700])
    found = AutoKernelRegressor(200).fit(rows[:1000], y[:1000])
    assert found.score(rows[1000:], y[1000:]) > 0.6
    assert found.feature_importances_.argmax() == 5


def test_sorted_rows_beyond_the_sample(monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", 800)
    order = np.argsort(Y)
    found = AutoKernelRegressor(100).fit(
        dd.from_pandas(X.iloc[order].reset_index(drop=True), 5), Y[order]
    )
    # The rows that chose the layers come from the whole range of y.
    assert found.held_out_["y"].mean() == pytest.approx(Y.mean(), abs=0.3 * Y.std())
    assert rms(found.predict(NEW) - NEW_MEAN) < 0.1


def test_copies_of_rows_do_not_pass_for_held_out_ones():
    copies = np.tile(np.arange(300), 4)
    found = AutoKernelRegressor().fit(X.iloc[copies], Y[copies] + 0.01 * (np.arange(1200) < 5))
    assert found.validation_["score"] == pytest.approx(rms(found.predict(NEW) - NEW_Y), rel=0.2)
    assert rms(found.predict(NEW) - NEW_MEAN) < 0.17


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_weights_silence_rows_in_any_unit(unit):
    weights = np.tile([1, 0, 2, 1e-6], 150)
    found = AutoKernelRegressor(100).fit(X[:600], Y[:600] + 5 * (weights < 1), weights * unit)
    assert rms(found.predict(NEW) - NEW_MEAN) < 0.17


def test_levels_that_say_nothing_are_not_learnt_from_their_own_targets():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": rng.integers(0, 300, 3000).astype(str), "x": rng.random(3000)})
    y = rng.normal(size=3000)
    found = AutoKernelRegressor(100, categorical=["shop"]).fit(rows[:1500], y[:1500])
    assert found.score(rows[1500:], y[1500:]) > -0.02
    assert found.validation_["score"] > 0.98 * found.validation_["constant"]


def test_counts_and_outliers():
    rng, rows = np.random.default_rng(0), X[:1000]
    counts = AutoKernelRegressor(100, loss="poisson").fit(
        rows, rng.poisson(np.exp(MEAN[:1000] - 1))
    )
    assert rms(np.log(counts.predict(NEW)) - (NEW_MEAN - 1)) < 0.2
    assert counts.predict_interval(NEW).min() == 0
    spoilt = Y[:1000] + 300 * (rng.random(1000) < 0.03)
    robust = AutoKernelRegressor(100, loss="huber").fit(rows, spoilt)
    assert rms(robust.predict(NEW) - NEW_MEAN) < 0.2


def test_probabilities_of_three_classes():
    def drawn(mean):
        shares = scipy.special.softmax(np.outer(mean - 2, [-2, 0, 2]), axis=1)
        draws = np.random.default_rng(len(mean)).random((len(mean), 1))
        return shares, np.array(["a", "b", "c"])[(draws > shares.cumsum(axis=1)).sum(axis=1)]

    found = AutoKernelClassifier(100).fit(X[:1500], drawn(MEAN[:1500])[1])
    shares, labels = drawn(NEW_MEAN)
    assert log_loss(labels, found.predict_proba(NEW)) < 1.04 * log_loss(labels, shares)


def test_a_class_of_one_row_in_a_hundred():
    rare, new_rare = (y > np.quantile(Y, 0.99) for y in (Y, NEW_Y))
    shares = AutoKernelClassifier(100).fit(X, rare).predict_proba(NEW)[:, 1]
    assert roc_auc_score(new_rare, shares) > 0.97
    assert shares.mean() == pytest.approx(rare.mean(), rel=0.2)


def test_rates_in_a_tiny_unit():
    counts = np.random.default_rng(0).poisson(np.exp(MEAN[:500] - 1))
    found = AutoKernelRegressor(50, loss="poisson").fit(X[:500], 1e-8 * counts)
    assert rms(np.log(1e8 * found.predict(NEW)) - (NEW_MEAN - 1)) < 0.3


def test_two_counts_among_zeros_are_never_held_out_together():
    for other in range(1, 6):
        y = np.isin(np.arange(10), [0, other]).astype(float)
        assert AutoKernelRegressor(3, loss="poisson").fit(X[:10], y).predict(X[:10]).min() > 0


def test_a_weight_for_a_class_that_the_sample_lacks(monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", 50)
    labels = np.where(np.arange(2500) == 7, "rare", np.where(MEAN > 2, "high", "low"))
    found = AutoKernelClassifier(10, class_weight={"rare": 10}).fit(X, labels)
    assert found.classes_.tolist() == ["high", "low", "rare"]
    with pytest.raises(ValueError, match="spelling"):
        AutoKernelClassifier(10, class_weight={"Rare": 10}).fit(X, labels)


def test_a_constant_target():
    found = AutoKernelRegressor().fit(X[:50], np.full(50, 3.0))
    np.testing.assert_allclose(found.predict_interval(NEW[:5]), 3)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (AutoKernelRegressor(time_limit=1e-6), Y[:50], "too short for one pass"),
        (AutoKernelRegressor(loss="tweedie"), np.arange(50) - 1.0, "negative value -1.0 in row"),
        (AutoKernelRegressor(loss="tweedie", power=2), np.arange(50.0), "needs y above 0"),
        (AutoKernelRegressor(loss="tweedie", power=3), Y[:50], "power must be"),
        (AutoKernelRegressor(), np.array(["a", "b"] * 25), "AutoKernelClassifier"),
        (AutoKernelRegressor(loss="poisson"), np.arange(50) - 1.0, "negative"),
        (AutoKernelRegressor(loss="log"), Y[:50], "loss must be"),
        (AutoKernelRegressor(), np.where(np.arange(50) == 7, np.inf, 1), "in row 7"),
        (AutoKernelClassifier(), np.zeros(50), "one class"),
        (AutoKernelClassifier(), Y[:50], "continuous"),
        (AutoKernelClassifier(), np.arange(50), "rows to hold out"),
    ],
)
def test_bad_input_names_its_cause(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X[:50], y)


@pytest.mark.parametrize("n_held_out", [20_000, 30_001, 39_000, 50_000])
def test_more_held_out_rows_never_support_less_coverage(n_held_out):
    rows = calibration_rows(n_held_out)
    assert len(set(rows)) == len(rows)
    residuals = np.random.default_rng(0).normal(size=n_held_out)[rows]
    assert ConformalMultiples.calibrate(residuals, np.ones(len(rows))).coverages.max() == 0.9999
