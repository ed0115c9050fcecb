"""Forecasts from a date: of single series, of panels, and of tables that have no series."""

import dask.dataframe as dd
import holidays
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from mlforecast import MLForecast
from scipy.special import expit

import dask_rff as rff
from dask_rff import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.tabular import sample_size
from dask_rff.tabular.forecasts import sources
from tests.support import assert_close
from tests.tabular.test_grids import rms

pytestmark = pytest.mark.slow


def daily(seed=0):
    """Five years of three shops with trends of their own, and a weekly and a yearly season."""
    table = pd.DataFrame({"day": pd.date_range("2019-01-01", "2023-12-31").repeat(3)})
    shop, years = np.arange(len(table)) % 3, np.arange(len(table)) / 3 / 365.25
    mean = (
        20
        + 2 * shop * years
        + 3 * np.sin(2 * np.pi * years)
        + 2 * (table["day"].dt.day_of_week > 4)
    )
    noise = np.random.default_rng(seed).normal(0, 0.5, len(table))
    return table.assign(shop=np.array(["a", "b", "c"])[shop], y=mean + noise), mean


def shops_of_many_sizes():
    rng = np.random.default_rng(0)
    months = pd.date_range("2020-01-01", periods=40, freq="MS")
    table = pd.DataFrame({"month": months.repeat(12), "shop": np.tile(list("abcdefghijkl"), 40)})
    return table.assign(y=np.tile(np.geomspace(10, 1000, 12), 40) * rng.normal(1, 0.03, 480))


def test_a_new_series_gets_an_interval_as_wide_as_the_series_differ():
    model = AutoKernelRegressor(30).fit(shops_of_many_sizes(), "y")
    rows = pd.DataFrame({"month": pd.Timestamp("2023-06-01"), "shop": ["new", "f"]})
    [[low, high], [known_low, known_high]] = model.predict_interval(rows)
    assert low < 15
    assert high > 800
    assert known_high < 1.3 * known_low


def test_rows_that_a_series_has_passed_are_reported():
    table = shops_of_many_sizes()
    model = AutoKernelRegressor(30).fit(table[:-36], "y").partial_fit(table[-12:], "y")
    with pytest.warns(UserWarning, match="24 of the new rows are ignored"):
        model.partial_fit(table[-36:-12], "y")


def test_a_date_carries_trend_and_seasons_on():
    table, mean = daily()
    past, future = table[table["day"] < "2023"], table[table["day"] >= "2023"]
    model = AutoKernelRegressor(300).fit(past, "y")
    assert rms(model.predict(future) - mean[future.index]) < 0.6
    low, high = model.predict_interval(future).T
    assert np.mean((low <= future["y"]) & (future["y"] <= high)) > 0.85
    assert_close(model.predict(future[-1:]), model.predict(future)[-1:], 1e-9)


def drifting(seed=0, walk=0.0):
    rng, table = (
        np.random.default_rng(seed),
        pd.DataFrame({"day": pd.date_range("2021", periods=1100)}),
    )
    mean = 0.2 * table.index + 20 * (table["day"].dt.day_of_week > 4)
    return table.assign(y=mean + rng.normal(0, 2, 1100) + rng.normal(0, walk, 1100).cumsum())


@pytest.mark.parametrize(
    ("batches", "jump"),
    [([(999, 1000)], 0), ([(700, 1000)], 30), ([(i, i + 30) for i in range(700, 1000, 30)], 30)],
)
def test_later_rows_keep_a_forecast_on_course(batches, jump, tmp_path):
    table = drifting()
    table.loc[800:, "y"] += jump
    model = AutoKernelRegressor(100).fit(table[:700], "y")
    for start, stop in batches:
        model.partial_fit(table[start:stop], "y")
    rff.save(model, tmp_path / "model.zip")
    model, future = rff.load(tmp_path / "model.zip"), table[1000:]
    assert rms(model.predict(future) - future["y"]) < 4
    assert future["y"].between(*model.predict_interval(future).T).mean() > 0.85


@pytest.mark.parametrize("split", ["time", "validation"])
def test_later_held_out_rows_are_scored_by_the_forecast(split):
    table = drifting()
    given = {"time": "day", "validation": (table[700:800], "y")}
    model = AutoKernelRegressor(100).fit(table[:700], "y", **{split: given[split]})
    assert 1.5 < model.validation_["score"] < 4
    assert np.diff(model.predict_interval(table[700:800])).mean() < 16


def test_intervals_allow_for_a_random_walk():
    shares, first_errors = [], []
    for table in (drifting(seed, walk=1) for seed in range(6)):
        model, future = AutoKernelRegressor(60).fit(table[:730], "y"), table[730:910]
        shares.append(future["y"].between(*model.predict_interval(future).T).mean())
        first_errors.append((model.predict(future) - future["y"])[:30].mean())
    assert np.mean(shares) > 0.8
    # A year's trend is 73. A day of the year that stood in for it would pull January down.
    assert abs(np.mean(first_errors)) < 10


def covered(model, table):
    return table["y"].between(*model.predict_interval(table).T).mean()


@pytest.mark.parametrize("stray", [None, "2099-12-31", "1970-01-01"])
def test_a_few_missing_or_stray_dates_leave_a_forecast_on_course(stray):
    table = drifting()[:500]
    table.loc[[5, 100, 205], "day"] = pd.Timestamp(stray)
    model, future = AutoKernelRegressor(100).fit(table[:440], "y"), table[440:]
    assert rms(model.predict(future) - future["y"]) < 3
    assert covered(model, future) > 0.8


@pytest.mark.parametrize("form", ["months", "categories", "numbers"])
def test_a_short_series_is_forecast_however_its_times_are_held(form):
    months, y = pd.date_range("2015", periods=48, freq="MS"), 3.0 * np.arange(48)
    times = {"months": months, "categories": pd.Categorical(months), "numbers": np.arange(48) / 12}
    table = pd.DataFrame({"t": times[form], "y": y + np.random.default_rng(0).normal(size=48)})
    model = AutoKernelRegressor().fit(table[:40], "y", time="t" if form == "numbers" else None)
    assert rms(model.predict(table[40:]) - y[40:]) < 3
    assert table["y"][40:].between(*model.predict_interval(table[40:], 0.75).T).mean() > 0.6


@pytest.mark.parametrize("time", [None, "day"])
def test_a_level_that_has_lately_shifted_is_kept(time):
    rng, days = np.random.default_rng(2), pd.date_range("2022", periods=1030)
    table = pd.DataFrame(rng.normal(size=(1030, 3)), columns=list("abc")).assign(day=days)
    mean = table["a"] + 6 * (table.index > 850)
    model = AutoKernelRegressor(100).fit(
        table[:1000], mean[:1000] + rng.normal(size=1000), time=time
    )
    assert rms(model.predict(table[1000:]) - mean[1000:]) < 1.2


def test_dates_that_thin_out_are_no_strays():
    days = np.r_[np.arange(970) // 10, np.arange(120, 720, 20)]
    table = pd.DataFrame({"day": pd.Timestamp("2020") + pd.to_timedelta(days, "D")})
    mean = np.sin(days / 100)
    model = AutoKernelRegressor().fit(table, mean + np.random.default_rng(0).normal(0, 0.05, 1000))
    assert rms(model.predict(table[970:]) - mean[970:]) < 0.1


def test_a_later_row_counts_by_its_weight():
    table = drifting()
    model = AutoKernelRegressor(60).fit(table[:400], "y")
    before = model.predict_interval(table[401:460])
    model.partial_fit(table[400:401].assign(y=1000), "y", sample_weight=[1e-7])
    np.testing.assert_allclose(model.predict_interval(table[401:460]), before, atol=0.01)


def test_a_series_that_shifts_leaves_the_others_where_they_were(tmp_path):
    days, series = np.divmod(np.arange(1200), 4)
    mean = 100 * series + 0.1 * days + 30 * (series == 0) * (days >= 240)
    table = pd.DataFrame({"day": pd.date_range("2020", periods=300)[days]})
    table = table.assign(shop=np.array(list("abcd"))[series])
    table["y"] = mean + np.random.default_rng(0).normal(size=1200)
    model = AutoKernelRegressor(60).fit(table[:960], "y")
    for start in range(960, 1080, 12):
        model.partial_fit(table[start : start + 12], "y")
    rff.save(model, tmp_path / "model.zip")
    errors = rff.load(tmp_path / "model.zip").predict(table[1080:]) - mean[1080:]
    assert np.abs(errors.reshape(-1, 4).mean(axis=0)).max() < 1.5


def panel(n_series=30, n_months=72, seed=0):
    """Monthly series of very unlike sizes, each with its own drift, season and random walk."""
    rng = np.random.default_rng(seed)
    months = np.arange(n_months)[:, None]
    logs = np.linspace(2, 10, n_series) + rng.normal(0.003, 0.003, n_series) * months
    logs += 0.1 * np.sin(months * np.pi / 6 + rng.uniform(0, 6, n_series))
    logs += rng.normal(0, 0.007, logs.shape).cumsum(axis=0) + rng.normal(0, 0.01, logs.shape)
    dates = pd.date_range("2016", periods=n_months, freq="MS")
    shops = np.tile([f"s{number}" for number in range(n_series)], n_months)
    table = pd.DataFrame(
        {"month": dates.repeat(n_series), "shop": shops, "y": np.exp(logs).ravel()}
    )
    return table[table["month"] < dates[-12]], table[table["month"] >= dates[-12]]


def relative_error(model, table):
    return np.mean(np.abs(model.predict(table) / table["y"] - 1))


PAST, FUTURE = panel()


@pytest.fixture(scope="module")
def panel_model():
    return AutoKernelRegressor(40).fit(PAST, "y", time="month")


def test_each_series_has_its_own_forecast_and_interval(panel_model):
    naive = np.mean(np.abs(PAST["y"][-len(FUTURE) :].to_numpy() / FUTURE["y"] - 1))
    assert relative_error(panel_model, FUTURE) < 0.55 * naive
    low, high = panel_model.predict_interval(FUTURE).T
    is_inside = FUTURE["y"].between(low, high).to_numpy().reshape(12, 3, 10)
    np.testing.assert_allclose(is_inside.mean(axis=(0, 2)), 0.9, atol=0.09)
    widths = ((high - low) / FUTURE["y"]).to_numpy().reshape(12, 30)
    assert widths.max() < 0.25
    assert (widths[-1] > 1.2 * widths[0]).all()
    quantiles = panel_model.predict_quantiles(FUTURE, [0.95, 0.05])
    assert_close(quantiles, np.column_stack([high, low]), 1e-9)


def test_the_backtest_stands_beside_the_seasonal_naive_forecast(panel_model):
    held_out = panel_model.held_out_
    assert held_out.index.tolist() == PAST.index[-360:].tolist()
    naive = PAST["y"].shift(360)[-360:]
    assert panel_model.validation_["naive"] == pytest.approx(rms(naive - held_out["y"]))
    assert panel_model.validation_["score"] == pytest.approx(
        rms(held_out["prediction"] - held_out["y"])
    )
    assert panel_model.validation_["score"] < panel_model.validation_["naive"]


def test_a_month_is_a_period_whichever_day_names_it(panel_model):
    expected = panel_model.predict(FUTURE)
    ends = FUTURE.assign(month=FUTURE["month"] + pd.offsets.MonthEnd(0))
    assert_close(panel_model.predict(ends), expected, 1e-12)
    days = pd.to_timedelta(np.arange(len(PAST)) % 30 % 2 * 27, "D")
    mixed = AutoKernelRegressor(40).fit(PAST.assign(month=PAST["month"] + days), "y", time="month")
    assert_close(mixed.predict(FUTURE), expected, 1e-9)


@pytest.mark.parametrize("form", ["two columns", "whole numbers", "named", "index", "shuffled"])
def test_series_are_found_however_they_are_named(panel_model, form, tmp_path):
    def changed(table):
        numbers = table["shop"].str[1:].astype(int)
        return {
            "two columns": table.assign(shop=[f"r{n // 6}" for n in numbers], item=numbers % 6),
            "whole numbers": table.assign(shop=1000 + 7 * numbers),
            "named": table.assign(shop=numbers / 4),
            "index": table.set_index(["shop", "month"]),
            "shuffled": table.sample(frac=1, random_state=0),
        }[form]

    named = {"groups": ["shop"], "time": "month"} if form == "named" else {}
    rff.save(AutoKernelRegressor(40).fit(changed(PAST), "y", **named), tmp_path / "model.zip")
    found = relative_error(rff.load(tmp_path / "model.zip"), changed(FUTURE))
    assert found == pytest.approx(relative_error(panel_model, FUTURE), rel=0.05)


def test_groups_and_time_together_must_be_names():
    with pytest.raises(ValueError, match="must be names of columns"):
        AutoKernelRegressor().fit(PAST, "y", groups=PAST["shop"].to_numpy(), time="month")


@pytest.mark.filterwarnings("ignore:Column 'shop' of X matches no category")
def test_young_broken_and_unknown_series_are_forecast():
    rng = np.random.default_rng(0)
    season = np.tile(np.exp(0.3 * np.cos(np.arange(12) * np.pi / 6)).repeat(30), 6)
    past, future = (t.assign(y=t["y"] * season[t.index]) for t in (PAST, FUTURE))
    is_young = (past["shop"] == "s3") & (past["month"] < "2020-09")
    is_young |= (past["shop"] == "s4") & (past["month"] < "2020-12")
    has_ended = (past["shop"] == "s5") & (past["month"] > "2020-03")
    is_gap = (rng.random(len(past)) < 0.15) & ~past["shop"].isin(["s3", "s4"])
    model = AutoKernelRegressor(40).fit(past[~(is_young | has_ended | is_gap)], "y", time="month")
    errors = (model.predict(future) / future["y"] - 1).abs().groupby(future["shop"]).mean()
    # The young series borrow the common season, without which they would err by over 30%.
    assert errors[["s3", "s4"]].max() < 0.17
    assert errors.drop(["s3", "s4"]).max() < 0.1
    assert np.isfinite(model.predict_interval(future.assign(shop="new"))).all()


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_intermittent_series_are_forecast_at_their_means(loss):
    rng = np.random.default_rng(0)
    rates = np.geomspace(0.05, 1, 40)
    weeks = pd.date_range("2020-01-06", periods=113, freq="7D").repeat(40)
    table = pd.DataFrame({"week": weeks, "part": np.tile([f"p{n}" for n in range(40)], 113)})
    table["y"] = 5.0 * rng.poisson(np.tile(rates, 113))
    model = AutoKernelRegressor(40, loss=loss).fit(table[:4000], "y", time="week")
    found = model.predict(table[4000:]).reshape(13, 40).mean(axis=0) / 5
    assert found.sum() == pytest.approx(rates.sum(), rel=0.1)
    assert rms(found - rates) < 0.12
    assert covered(model, table[4000:]) > 0.88


def test_prices_offers_and_holidays_count(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-06-01", "2023-06-15")
    shape = len(days), 4
    prices = np.exp(1 + (rng.normal(0, 0.1, shape) * (rng.random(shape) < 0.05)).cumsum(axis=0))
    table = pd.DataFrame({"day": days.repeat(4), "shop": np.tile(list("abcd"), len(days))})
    table = table.assign(price=prices.ravel(), offer=rng.random(len(table)) < 0.1)
    calendar = holidays.country_holidays("GB", subdiv="ENG")
    table["holiday"] = [calendar.get(day, "none") for day in table["day"]]
    levels = np.array([3, 5, 7, 9]) + rng.normal(0, 0.003, shape).cumsum(axis=0)
    logs = levels.ravel() - np.log(table["price"]) - 0.8 * (table["holiday"] == "Good Friday")
    logs += table["offer"] * (0.2 + 0.3 * (table["day"].dt.day_of_week > 4))
    logs += 0.3 * table["day"].dt.is_month_end
    table["y"] = np.exp(logs + rng.normal(0, 0.03, len(table)))
    future = table[table["day"] >= "2023-04-01"]
    rff.save(AutoKernelRegressor(40).fit(table.drop(future.index), "y", time="day"), tmp_path)
    errors = np.log(rff.load(tmp_path).predict(future)) - logs[future.index]
    assert rms(errors) < 0.07
    assert rms(errors[(future["holiday"] == "Good Friday") | future["day"].dt.is_month_end]) < 0.15


def test_one_day_of_each_year_is_forecast():
    days = pd.date_range("2019-01-01", "2024-12-31")
    y = 50 + 40 * ((days.month == 10) & (days.day == 31))
    table = pd.DataFrame({"day": days, "y": y + np.random.default_rng(0).normal(0, 2, len(days))})
    found = (
        AutoKernelRegressor(40).fit(table[days.year < 2024], "y").predict(table[days.year == 2024])
    )
    assert np.abs(found - y[days.year == 2024]).max() < 8


def test_the_calendar_is_that_of_the_column_s_zone(tmp_path):
    times = pd.date_range("2023-09-01", "2023-11-20", freq="h", tz="America/New_York")
    mean = 10 + 5 * (times.hour == 9) * (times.day_of_week < 5)
    table = pd.DataFrame(
        {"time": times, "y": mean + np.random.default_rng(0).normal(0, 0.2, len(times))}
    )
    is_past = times < "2023-11-03"
    rff.save(AutoKernelRegressor(40).fit(table[is_past], "y"), tmp_path / "model.zip")
    model = rff.load(tmp_path / "model.zip")
    found = model.predict(table[~is_past])
    assert np.abs(found - mean[~is_past]).max() < 0.6
    in_utc = table[~is_past].assign(time=times[~is_past].tz_convert("UTC"))
    np.testing.assert_array_equal(model.predict(in_utc), found)


@pytest.mark.parametrize("form", ["unnamed", "periods", "dask"])
def test_dates_in_the_index_are_used(form):
    days = pd.date_range("2022", periods=260)
    table = pd.DataFrame({"x": np.arange(260) % 3, "y": np.arange(260.0)}, days)
    past, future = table[:240], table[240:]
    if form == "periods":
        past, future = past.to_period(), future.to_period()
    if form == "dask":
        past, future = (dd.from_pandas(part, npartitions=2) for part in (past, future))
    found = AutoKernelRegressor(20).fit(past, "y").predict(future)
    np.testing.assert_allclose(np.asarray(found), np.arange(240, 260), atol=0.5)


def test_a_plateau_at_the_end_is_no_ceiling_but_a_capacity_is():
    table = pd.DataFrame({"day": pd.date_range("2022", periods=700), "y": np.arange(700) // 25})
    assert AutoKernelRegressor(20).fit(table[:600], "y").predict(table[600:])[-1] > 25
    table["y"] = np.minimum(np.random.default_rng(0).normal(95, 8, 700), 100)
    assert AutoKernelRegressor(20).fit(table[:600], "y").predict_interval(table[600:]).max() == 100


@pytest.mark.filterwarnings("ignore:Column 'shop' of X matches no category")
def test_later_rows_move_each_state_on_in_any_batches(panel_model, tmp_path):
    rff.save(panel_model, tmp_path / "model.zip")
    later = pd.concat([FUTURE, FUTURE[FUTURE["shop"] == "s7"].assign(shop="new")])
    later = later.assign(y=later["y"] * np.where(later["shop"] == "s0", 1.5, 1))
    first = later[later["month"] < "2021-10"]
    last = later[later["month"] >= "2021-10"]
    at_once = rff.load(tmp_path / "model.zip").partial_fit(first, "y")
    by_month = rff.load(tmp_path / "model.zip")
    for _, batch in first.groupby("month"):
        by_month.partial_fit(batch, "y")
    known = last[last["shop"] != "new"]
    assert_close(by_month.predict(known), at_once.predict(known), 1e-9)
    errors = (at_once.predict(last) / last["y"] - 1).abs().groupby(last["shop"]).mean()
    assert errors["new"] < 0.25
    assert errors.drop("new").max() < 0.08
    assert_close(at_once.predict(PAST), panel_model.predict(PAST), 1e-6)


def test_a_long_table_gets_the_states_that_it_would_in_memory(monkeypatch, cluster):
    monkeypatch.setattr(sources, "_MAX_ROWS", 1200)
    expected = AutoKernelRegressor(40).fit(PAST, "y", time="month").predict(FUTURE)
    monkeypatch.setattr(sample_size, "MAX_SAMPLE_ROWS", 900)
    monkeypatch.setattr(sources, "_ROWS_PER_GROUP", 500)
    lazy = dd.from_pandas(PAST, npartitions=5)
    found = AutoKernelRegressor(40).fit(lazy, "y", time="month").predict(FUTURE)
    np.testing.assert_allclose(found, expected, rtol=0.03)
    with Client(cluster):
        model = AutoKernelRegressor(40).fit(lazy, "y", time="month")
    np.testing.assert_array_equal(model.predict(FUTURE), found)


def test_several_targets_are_forecast():
    past, future = (table.assign(z=-2 * table["y"]) for table in (PAST, FUTURE))
    model = AutoKernelRegressor(40).fit(past, ["y", "z"], time="month")
    assert np.abs(model.predict(future) / future[["y", "z"]] - 1).mean().max() < 0.035
    assert model.predict_interval(future).shape == (360, 2, 2)
    assert len(model.validation_["naive"]) == 2


@pytest.mark.parametrize("loss", ["squared", "poisson", "log"])
def test_rows_without_series_share_one_trend(loss):
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(0, 460, 12_000))
    table = pd.DataFrame({"day": pd.Timestamp("2022") + pd.to_timedelta(days, "D")})
    table["x"] = rng.normal(size=len(days))
    scores = np.sin(2 * table["x"]) + days / 200 - 1.5
    mean = {"squared": scores, "poisson": np.exp(scores), "log": expit(scores)}[loss]
    y = {
        "squared": scores + rng.normal(size=len(days)),
        "poisson": rng.poisson(np.exp(scores)),
        "log": rng.random(len(days)) < expit(scores),
    }[loss]
    is_past = days < 400
    model = AutoKernelClassifier(60) if loss == "log" else AutoKernelRegressor(60, loss=loss)
    model.fit(table[is_past], y[is_past], time="day")
    found = model.predict_proba(table)[:, 1] if loss == "log" else model.predict(table)
    assert np.mean(found[~is_past]) == pytest.approx(mean[~is_past].mean(), rel=0.12)
    assert np.corrcoef(found[~is_past], mean[~is_past])[0, 1] > 0.95
    assert model.held_out_.index.min() > 0.75 * is_past.sum()
    if loss != "log":
        assert 0.8 < covered(model, table.assign(y=y)[~is_past]) < 0.97


def test_the_regressor_works_inside_mlforecast():
    table = pd.concat(panel(6, 84))
    forecaster = MLForecast(
        AutoKernelRegressor(40), "MS", lags=[1, 12, 13], date_features=["month"]
    )
    table = table.rename(columns={"shop": "unique_id", "month": "ds"}).assign(y=np.log(table["y"]))
    found = forecaster.fit(table[:-18]).predict(3).merge(table)
    assert rms(found["AutoKernelRegressor"] - found["y"]) < 0.1
