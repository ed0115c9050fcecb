"""Self-tuning models of tables that are longer than their sample, from fit to saved file."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

import dask_rff as rff
from dask_rff import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.cli.main import main
from dask_rff.fit.losses import Logistic, Squared
from dask_rff.tabular import method, sample_size
from dask_rff.tabular.kernel.selection import default_n_components
from dask_rff.tabular.regions import fitting, kernels, trees
from dask_rff.tabular.regions.limits import Limits
from dask_rff.tabular.time_budget import TimeBudget
from tests.saving.stores import Store
from tests.saving.test_privacy import contents, found_among
from tests.support import assert_close
from tests.tabular.layered import NOISE, mean_of, small_limits, table
from tests.tabular.test_grids import rms

pytestmark = pytest.mark.slow

TABLE = table(24_000, seed=0)
MEAN = mean_of(TABLE)
NEW = table(3000, seed=1)
NEW_MEAN = mean_of(NEW)


@pytest.fixture(autouse=True, scope="module")
def _small_limits():
    with small_limits():
        yield


@pytest.fixture(scope="module")
def model(_small_limits):
    return AutoKernelRegressor(30).fit(TABLE, "y")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "model.zip"
    rff.save(model, path)
    return path


def error(model):
    return rms(model.predict(NEW) - NEW_MEAN)


def test_the_error_falls_with_the_rows(model):
    short, longer = (AutoKernelRegressor(30).fit(TABLE[:n_rows], "y") for n_rows in (1500, 6000))
    assert short.layers_.empty
    assert error(model) < 0.9 * error(longer) < 0.7 * error(short)
    assert "kernels" in set(model.layers_["kind"])


def test_layers_beat_boosting_on_a_fine_surface_with_little_noise():
    rng = np.random.default_rng(0)
    X = rng.random((27_000, 2))
    mean = np.sin(25 * X[:, 0] + 20 * X[:, 1] ** 2)
    y = mean[3000:] + rng.normal(0, 0.05, 24_000)
    models = AutoKernelRegressor(30), HistGradientBoostingRegressor(max_iter=500, random_state=0)
    # On a busy machine, OpenMP's threads spin for minutes.
    with threadpool_limits(1, "openmp"):
        found, peer = (rms(m.fit(X[3000:], y).predict(X[:3000]) - mean[:3000]) for m in models)
    assert found < peer


def test_the_score_and_the_intervals_are_those_of_the_layers(model):
    assert model.validation_["score"] == pytest.approx(rms(model.predict(NEW) - NEW["y"]), rel=0.06)
    held_out = model.held_out_
    assert_close(held_out["y"], TABLE["y"][held_out.index])
    assert_close(held_out["prediction"], model.predict(TABLE.loc[held_out.index]), 1e-5)
    low, high = model.predict_interval(NEW, coverage=0.9).T
    assert NEW["y"].between(low, high).mean() == pytest.approx(0.9, abs=0.03)
    assert np.mean(high - low) < 1.4 * 2 * 1.645 * NOISE


@pytest.mark.parametrize("n_copies", [1, 4])
def test_noise_gets_no_layer_even_in_duplicates(n_copies):
    noise = TABLE[: 24_000 // n_copies].assign(y=lambda rows: rows["y"] - mean_of(rows))
    found = AutoKernelRegressor(30).fit(pd.concat([noise] * n_copies, ignore_index=True), "y")
    assert found.layers_.empty
    assert found.validation_["score"] == pytest.approx(NOISE, rel=0.1)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_approach_the_true_ones(n_classes):
    def probabilities(mean):
        return softmax(np.outer(mean, np.linspace(-2, 2, n_classes)), axis=1)

    def labels(mean):
        draws = np.random.default_rng(0).random((len(mean), 1))
        return (probabilities(mean).cumsum(axis=1) < draws).sum(axis=1)

    def excess_loss(n_rows):
        found = AutoKernelClassifier(30).fit(TABLE.assign(y=labels(MEAN))[:n_rows], "y")
        best = log_loss(labels(NEW_MEAN), probabilities(NEW_MEAN))
        return log_loss(labels(NEW_MEAN), found.predict_proba(NEW)) - best

    assert excess_loss(24_000) < 0.4 * excess_loss(1500)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "huber"])
def test_other_losses_gain_too(loss):
    rng = np.random.default_rng(0)
    y = MEAN + 0.2 * rng.standard_t(1, 24_000) if loss == "huber" else rng.poisson(np.exp(MEAN + 2))

    def score_error(n_rows):
        found = AutoKernelRegressor(30, loss=loss).fit(TABLE.assign(y=y)[:n_rows], "y").predict(NEW)
        return rms((found if loss == "huber" else np.log(found) - 2) - NEW_MEAN)

    assert score_error(24_000) < 0.6 * score_error(1500)


def test_each_target_has_its_own_units_and_steps():
    noise = np.random.default_rng(0).normal(size=24_000)
    Y = np.column_stack([1e6 * TABLE["y"], 7 + noise])
    found = AutoKernelRegressor(30).fit(TABLE.drop(columns="y"), Y).predict(NEW)
    assert rms(found[:, 0] / 1e6 - NEW_MEAN) < 0.2
    assert rms(found[:, 1] - 7) < 0.15


def test_rows_without_weight_or_target_have_no_say():
    rows = TABLE.assign(weight=1.0)
    rows.loc[::3, ["y", "weight"]] = 1000.0, 0.0
    rows.loc[1::7, "y"] = np.nan
    # Some spans then have no row at all.
    rows.loc[2000:4500, "y"] = np.nan
    with pytest.warns(UserWarning, match="have no target"):
        found = AutoKernelRegressor(30).fit(dd.from_pandas(rows, npartitions=20), "y", "weight")
    assert error(found) < 0.25


def test_layers_do_not_learn_the_groups_that_they_are_to_do_without():
    rng = np.random.default_rng(0)
    subjects = np.arange(24_000) // 8
    traits = rng.random((3000, 2))[subjects]
    y = rng.normal(size=3000)[subjects] + rng.normal(0, 0.5, 24_000)
    rows = pd.DataFrame(traits, columns=["a", "b"]).assign(c=rng.random(24_000), y=y)
    assert not AutoKernelRegressor(30).fit(rows, "y").layers_.empty
    assert AutoKernelRegressor(30).fit(rows, "y", groups=subjects).layers_.empty


@pytest.mark.parametrize("split", ["groups", "time", "validation"])
def test_every_split_gets_layers(split):
    days = pd.date_range("2020-01-01", periods=600).repeat(40)
    given = {"groups": np.arange(24_000) % 50, "time": "day", "validation": None}[split]
    new = NEW.assign(day=days[-1] + pd.Timedelta(days=3))
    arguments = {split: (new, "y") if given is None else given}
    found = AutoKernelRegressor(30).fit(TABLE.assign(day=days.astype(str)), "y", **arguments)
    assert rms(found.predict(new) - NEW_MEAN) < 0.3
    if split == "validation":
        scored = new.iloc[found.held_out_.index]
        assert len(scored) == found.validation_["n_rows"] > 300
        assert found.validation_["score"] == pytest.approx(rms(found.predict(scored) - scored["y"]))


def test_no_task_gets_more_rows_than_the_limit_however_skewed_they_are(monkeypatch):
    received = []

    def counting(process):
        def counted(self, task, rows):
            received.append(len(rows[0]))
            return process(self, task, rows)

        return counted

    for fitter in (kernels.KernelLayerFitter, trees.TreeLayerFitter):
        monkeypatch.setattr(fitter, "process", counting(fitter.process))
    rows = TABLE.copy()
    rows.loc[rows.index % 4 > 0, ["a", "b", "shop", "item"]] = 0.5, 0.5, "s1", "i1"
    rows["y"] += mean_of(rows) - MEAN
    found = AutoKernelRegressor(30).fit(rows, "y")
    assert 4000 < max(received) <= 8000
    assert error(found) < 0.45


def test_the_layers_keep_to_the_limit_on_their_size(model, monkeypatch):
    limit = model.layers_["bytes"].sum() // 3
    monkeypatch.setattr(
        "dask_rff.tabular.regions.start.Limits", lambda *shape: Limits(*shape, free_bytes=limit)
    )
    assert 0 < AutoKernelRegressor(30).fit(TABLE, "y").layers_["bytes"].sum() <= limit
    assert model.plan(TABLE, "y").max_layers_size == 256e6
    assert "256 MB" in repr(model.plan(TABLE, "y"))
    assert model.plan(TABLE[:1500], "y").max_layers_size is None


@pytest.mark.parametrize("loss", [Squared(), Logistic()])
def test_a_longer_table_never_gets_a_smaller_kernel(loss):
    sizes = [default_n_components(int(n_rows), 1, loss) for n_rows in np.geomspace(10, 1e9, 200)]
    assert sizes == sorted(sizes)


def test_a_kernel_on_some_of_the_rows_keeps_the_share_of_a_rare_class(monkeypatch):
    monkeypatch.setattr("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", 20_000)
    monkeypatch.setattr("dask_rff.tabular.kernel.selection.MAX_DESIGN_ENTRIES", 30 * 2000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 2))
    chance = expit(1.5 * X[:, 0] - 4)
    found = AutoKernelClassifier(30).fit(X, rng.random(12_000) < chance).predict_proba(X)[:, 1]
    assert found.mean() == pytest.approx(chance.mean(), rel=0.12)
    assert rms(found - chance) < 0.02


@pytest.mark.parametrize(("share", "n_sampled"), [(0.3, 500), (0.05, 1000), (0.01, 1500)])
def test_a_rare_class_gets_a_larger_sample(share, n_sampled, monkeypatch):
    monkeypatch.setattr(sample_size, "_LONG_TABLE_SAMPLE_ROWS", 500)
    monkeypatch.setattr(sample_size, "_MIN_MINORITY_ROWS", 50)
    sizes = []

    def without_layers(model, ensemble, sample, *others):
        sizes.append(len(sample.rows))

    monkeypatch.setattr(method, "plan_layers", without_layers)
    AutoKernelClassifier(10).fit(TABLE[["a", "b"]], np.quantile(MEAN, share) > MEAN)
    assert sizes == [pytest.approx(n_sampled, rel=0.25)]


def test_spilling_and_chunks_and_workers_change_no_prediction(model, cluster, monkeypatch):
    lazy = dd.from_pandas(TABLE, npartitions=7)
    monkeypatch.setattr("dask_rff.engine.cache.MAX_BYTES_IN_MEMORY", 0)
    expected = AutoKernelRegressor(30).fit(lazy, "y").predict(NEW)
    assert rms(expected - model.predict(NEW)) < 0.5 * error(model)
    with Client(cluster):
        found = AutoKernelRegressor(30).fit(lazy, "y")
    np.testing.assert_array_equal(found.predict(NEW), expected)


def test_an_interrupted_fit_resumes_without_repeating_a_layer(model, monkeypatch, tmp_path):
    fit_layer = fitting._LayerStack._fit_layer
    calls = []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == fatal_call:
            raise KeyboardInterrupt
        return fit_layer(*arguments)

    monkeypatch.setattr(fitting._LayerStack, "_fit_layer", failing_once)
    fatal_call = None
    AutoKernelRegressor(30).fit(TABLE, "y")
    n_layers_tried = len(calls)
    fatal_call = n_layers_tried + 4
    with pytest.raises(KeyboardInterrupt):
        AutoKernelRegressor(30).fit(TABLE, "y", checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="Resuming .* after 3"):
        found = AutoKernelRegressor(30).fit(TABLE, "y", checkpoint=tmp_path)
    assert len(calls) == 2 * n_layers_tried + 1
    np.testing.assert_array_equal(found.predict(NEW), model.predict(NEW))


def test_a_time_limit_stops_after_a_whole_layer(model, monkeypatch):
    # The clock stands still until one kind of layer has been tried.
    seconds_left = [1e4]
    record = fitting.LayerSearch.record

    def recorded_late(*arguments):
        seconds_left[0] = -1.0
        record(*arguments)

    monkeypatch.setattr(TimeBudget, "seconds_left", property(lambda _: seconds_left[0]))
    monkeypatch.setattr(fitting.LayerSearch, "record", recorded_late)
    found = AutoKernelRegressor(30, time_limit=1e4).fit(TABLE, "y")
    assert found.cut_short_ == ["the layers", "the intervals"]
    pd.testing.assert_frame_equal(found.layers_, model.layers_[:1])


def test_progress_shows_the_layer_the_loss_and_the_time_left(capsys):
    AutoKernelRegressor(30, progress=True).fit(TABLE[:6000], "y")
    last_line = capsys.readouterr().err.rsplit("Layers: ", 1)[1]
    assert all(part in last_line for part in (" layers", " kept", "held-out RMSE 0.", " left"))


def test_explanations_include_the_layers(model):
    found = np.asarray(rff.contributions(model, NEW[:40].drop(columns="y")))
    assert np.ptp(found.sum(axis=1) - model.predict(NEW[:40])) < 1e-5
    assert model.feature_importances_.min() > 0.1
    assert "of kernels" in model._repr_html_()


def test_new_rows_do_not_outweigh_those_of_the_layers(model, saved):
    updated = rff.load(saved).partial_fit(table(1500, seed=2), "y")
    assert error(updated) < 1.03 * error(model)
    shifted = table(24_000, seed=3).assign(y=lambda rows: rows["y"] + 1)
    change = updated.partial_fit(shifted, "y").predict(NEW) - NEW_MEAN
    assert 0.45 < change.mean() < 1


def test_a_saved_model_predicts_the_same_and_holds_no_row(model, saved, tmp_path):
    loaded = rff.load(saved)
    np.testing.assert_array_equal(loaded.predict_interval(NEW), model.predict_interval(NEW))
    assert_close(loaded.predict(NEW[:1]), model.predict(NEW)[:1], 1e-6)
    numbers, _ = contents(model, tmp_path)
    assert found_among(numbers, TABLE[["a", "b", "y"]].to_numpy().ravel()) == []


@pytest.mark.parametrize(
    ("kind", "field", "change"),
    [
        ("kernel_layer", "hyperplanes", lambda array: array[:, 1:]),
        ("kernel_layer", "landmarks", lambda array: array[..., 1:]),
        ("kernel_layer", "coef", lambda array: array.astype(float)),
        ("kernel_layer", "gammas", lambda array: array[1:]),
        ("projection", "matrix", lambda array: array[:, :1]),
        ("layers", "steps", lambda array: array[1:]),
        ("tree_layer", "cuts", lambda array: array + np.int32([99, 0])),
        ("tree_layer", "forests", lambda array: array - np.int32([99, 0])),
        ("tree_layer", "region_of_leaf", lambda array: array + np.int32(999)),
        ("tree_layer", "leaf_values", lambda array: array[:, 1:]),
        ("tree_layer", "grid_terms", lambda array: array + np.int32([99, 0, 0])),
        ("tree_layer", "grid_sizes", lambda array: array + np.int32(1)),
    ],
)
def test_a_misshapen_layer_is_refused(kind, field, change, saved, tmp_path):
    store = Store(saved)
    description = store.fields(kind)[field]["array"]
    store.replace(description, change(store.read(description)))
    with pytest.raises(ValueError, match=r"layer|grid|leaf"):
        rff.load(store.write(tmp_path / "odd.zip"))


def test_the_command_line_fits_and_reports_layers(tmp_path, capsys):
    TABLE[:8000].to_parquet(tmp_path / "rows.parquet", row_group_size=2000)
    path = str(tmp_path / "model.zip")
    main(["fit", str(tmp_path / "rows.parquet"), "y", "--auto", "-o", path])
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("layers")]
    assert rff.load(path).layers_["kind"][0] in line
