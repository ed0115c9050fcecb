"""The sparse part of the self-tuning models, its passes, and the splits that choose it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.metrics import log_loss

from dask_rff import AutoKernelClassifier, AutoKernelRegressor, load, save
from tests.support import assert_close

pytestmark = pytest.mark.slow


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def sales(n_rows, seed):
    """Return a table whose mean has a term for each pair of 60 shops and 12 items, and the mean."""
    rng, pairs = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(60, 12))
    shop, item, x = rng.integers(0, 60, n_rows), rng.integers(0, 12, n_rows), rng.random(n_rows)
    mean = pairs[shop, item] + np.sin(6 * x)
    table = pd.DataFrame({"shop": [f"s{i}" for i in shop], "item": [f"i{i}" for i in item], "x": x})
    return table.assign(y=mean + rng.normal(0, 0.5, n_rows)), mean


(TABLE, MEAN), (NEW, NEW_MEAN) = sales(20_000, 0), sales(3000, 1)


@pytest.fixture(scope="module")
def model():
    return AutoKernelRegressor(50).fit(TABLE[:8000], "y")


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", 3000)


def test_grids_find_a_term_of_two_many_levelled_columns(model):
    assert rms(model.predict(NEW) - NEW_MEAN) < 0.25
    assert set(model.grids_["columns"][0].split(" × ")) == {"shop", "item"}
    assert model.grids_["columns"][0] in model._repr_html_()


def test_noise_gets_no_grid():
    noise = np.random.default_rng(0).normal(size=2000)
    assert AutoKernelRegressor(50).fit(TABLE[:2000].assign(y=noise), "y").grids_.empty


def test_a_saved_model_predicts_the_same(model, tmp_path):
    save(model, tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(NEW), model.predict(NEW))
    np.testing.assert_array_equal(load(tmp_path).predict_interval(NEW), model.predict_interval(NEW))


def test_the_order_of_the_columns_does_not_matter(model):
    found = AutoKernelRegressor(50).fit(TABLE[:8000][["x", "y", "item", "shop"]], "y")
    assert_close(found.predict(NEW), model.predict(NEW), 1e-3)


def test_rows_beyond_the_sample_lower_the_error(small_sample):
    few, many = (AutoKernelRegressor(50).fit(TABLE[:n_rows], "y") for n_rows in (3000, 20_000))
    assert rms(many.predict(NEW) - NEW_MEAN) < 0.5 * rms(few.predict(NEW) - NEW_MEAN)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_rows_beyond_the_sample_lower_the_log_loss(small_sample, n_classes):
    cuts = np.quantile(TABLE["y"], np.arange(1, n_classes) / n_classes)
    table, labels = TABLE.assign(y=np.digitize(TABLE["y"], cuts)), np.digitize(NEW["y"], cuts)
    few, many = (
        log_loss(labels, AutoKernelClassifier(50).fit(table[:n_rows], "y").predict_proba(NEW))
        for n_rows in (3000, 20_000)
    )
    assert many < 0.9 * few


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_rows_beyond_the_sample_with_other_losses(small_sample, loss):
    rng = np.random.default_rng(0)
    y = (
        rng.poisson(np.exp(MEAN + 1))
        if loss == "poisson"
        else MEAN + 0.3 * rng.standard_t(1, 20_000)
    )
    found = AutoKernelRegressor(50, loss=loss).fit(TABLE.assign(y=y), "y").predict(NEW)
    assert rms((np.log(found) - 1 if loss == "poisson" else found) - NEW_MEAN) < 0.3


def test_workers_give_the_model_of_threads(small_sample, cluster):
    lazy = dd.from_pandas(TABLE, npartitions=4)
    expected = AutoKernelRegressor(50).fit(lazy, "y").predict(NEW)
    with Client(cluster):
        found = AutoKernelRegressor(50).fit(lazy, "y")
    np.testing.assert_array_equal(found.predict(NEW), expected)


def test_a_checkpoint_resumes_and_refuses_other_rows(small_sample, tmp_path):
    model = AutoKernelRegressor(50)
    expected = model.fit(TABLE, "y", checkpoint=tmp_path).predict(NEW)
    with pytest.warns(UserWarning, match="Resuming"):
        model.fit(TABLE, "y", checkpoint=tmp_path)
    np.testing.assert_array_equal(model.predict(NEW), expected)
    with pytest.raises(ValueError, match="checkpoint"):
        model.fit(TABLE.assign(y=-TABLE["y"]), "y", checkpoint=tmp_path)


def visits(n_subjects, seed):
    rng = np.random.default_rng(seed)
    subject, x = np.arange(n_subjects).repeat(20), rng.random(20 * n_subjects)
    y = rng.normal(size=n_subjects)[subject] + 2 * x + rng.normal(0, 0.2, len(x))
    return pd.DataFrame({"subject": [f"{seed}-{i}x" for i in subject], "x": x, "y": y})


def covered(model, table):
    low, high = model.predict_interval(table).T
    assert ((low <= model.predict(table)) & (model.predict(table) <= high)).all()
    return np.mean((low <= table["y"]) & (table["y"] <= high))


def test_intervals_and_scores_hold_for_new_subjects():
    table, strangers = visits(150, 0), visits(300, 1)
    model = AutoKernelRegressor(50).fit(table, "y")
    with pytest.warns(UserWarning, match="matches no category"):
        assert 0.84 < covered(model, strangers) < 0.96
    assert model.validation_["split"] == "random"
    assert model.validation_["score"] < 0.3
    for groups in ("subject", table["subject"].to_numpy()):
        found = model.fit(table, "y", groups=groups).validation_
        assert found["split"] == "groups"
        assert found["score"] == pytest.approx(1, abs=0.2)


def test_intervals_widen_after_the_last_date():
    rng, days = np.random.default_rng(0), pd.date_range("2020-01-01", periods=1200).repeat(3)
    table = pd.DataFrame({"day": days, "y": np.arange(3600) / 500 + rng.normal(0, 0.2, 3600)})
    model = AutoKernelRegressor(50).fit(table[:3000], "y", time="day")
    assert model.validation_["split"] == "time"
    assert covered(model, table[3000:]) > 0.85
    assert np.diff(model.predict_interval(table[1000:2000])).mean() < 1.3


def test_given_rows_validate_and_are_not_fitted():
    shifted = NEW.assign(y=NEW["y"] + 100)
    model = AutoKernelRegressor(50).fit(TABLE[:3000], "y", validation=(shifted, "y"))
    assert (model.validation_["split"], model.validation_["n_rows"]) == ("given", 3000)
    assert model.validation_["score"] > 90
    assert abs(model.predict(NEW).mean()) < 1
    with pytest.raises(ValueError, match="validation alone"):
        model.fit(TABLE, "y", groups="shop", validation=(NEW, "y"))


def test_each_tail_leaves_out_its_half():
    rng = np.random.default_rng(0)
    x = rng.random((12_000, 1))
    y = 5 * x[:, 0] + rng.exponential(size=12_000)
    low, high = AutoKernelRegressor(20).fit(x[:4000], y[:4000]).predict_interval(x[4000:]).T
    assert [np.mean(y[4000:] < low), np.mean(y[4000:] > high)] == pytest.approx(
        [0.05] * 2, abs=0.02
    )


def test_a_table_without_layers_is_fitted_on_a_cluster(cluster):
    expected = AutoKernelRegressor(20).fit(TABLE[:300], "y").predict(NEW)
    with Client(cluster):
        found = AutoKernelRegressor(20).fit(TABLE[:300], "y")
    np.testing.assert_array_equal(found.predict(NEW), expected)
