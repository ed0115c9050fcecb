"""Forecasts of real and simulated panels, beside statsforecast's AutoETS and LightGBM with lags."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import panels
from benchmarks.tools import header, row, timed, with_peak_memory
from dask_rff import AutoKernelRegressor


def auto_ets(past, horizon, season):
    """Return the forecasts (dates × series) of a model that is chosen for each series."""
    from statsforecast.models import AutoETS

    model = AutoETS(season_length=season)
    return np.transpose([model.forecast(y, horizon)["mean"] for y in past.to_numpy(float).T])


def real():
    header("Panel", "Series", "Ours", "AutoETS", "90% intervals: all, smallest, largest third")
    for name, panel in panels.load().items():
        errors = []
        coverages = []
        for past, future in panels.origins(panel):
            model = AutoKernelRegressor().fit(panels.stacked(past), "y", time="date")
            new = panels.stacked(future)
            forecasts = (
                model.predict(new).reshape(future.shape),
                auto_ets(past, panel.horizon, panel.season),
                panels.seasonal_naive(past, future, panel.season),
            )
            errors.append([panels.scaled_error(past, future, panel.season, f) for f in forecasts])
            is_inside = new["y"].between(*model.predict_interval(new).T).to_numpy()
            by_size = is_inside.reshape(future.shape).mean(axis=0)[past.mean().argsort()]
            smallest, _, largest = np.array_split(by_size, 3)
            coverages.append([by_size.mean(), smallest.mean(), largest.mean()])
        *ours_and_peer, naive = np.mean(errors, axis=0)
        shares = ", ".join(f"{share:.0%}" for share in np.mean(coverages, axis=0))
        row(name, panel.table.shape[1], *(f"{e / naive:.2f}" for e in ours_and_peer), shares)


def shops(n_shops=60, n_days=760):
    """Daily sales with a wandering level, a weekly season, lasting prices and short offers."""
    rng = np.random.default_rng(0)
    shape = n_days, n_shops
    days = pd.date_range("2022-01-01", periods=n_days)
    is_weekend = (days.day_of_week > 4)[:, None]
    price_changes = rng.normal(0, 0.1, shape) * (rng.random(shape) < 0.03)
    log_prices = rng.normal(1.5, 0.3, n_shops) + price_changes.cumsum(axis=0)
    offers = rng.random(shape) < 0.1
    log_means = rng.normal(6, 1, n_shops) + rng.normal(0, 0.005, shape).cumsum(axis=0)
    log_means += rng.normal(0, 0.15, (7, n_shops))[days.day_of_week] - 1.2 * log_prices
    log_means += offers * (0.3 + 0.3 * is_weekend)
    sales = rng.poisson(np.exp(log_means + rng.normal(0, 0.05, shape)))
    table = pd.DataFrame(sales, days, [f"s{number}" for number in range(n_shops)], dtype=float)
    return table, panels.stacked(table).assign(
        price=np.exp(log_prices).round(2).ravel(), offer=offers.ravel().astype(float)
    )


def lightgbm_with_lags(past, future, horizon):
    """Return recursive forecasts from lags of the logarithms, less each series' mean."""
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean
    from mlforecast.target_transforms import LocalStandardScaler

    forecaster = MLForecast(
        LGBMRegressor(n_estimators=600, learning_rate=0.05, num_leaves=63, verbose=-1),
        freq="D",
        lags=[1, 2, 7, 14, 21, 28],
        lag_transforms={1: [RollingMean(7), RollingMean(28)]},
        date_features=["day_of_week"],
        target_transforms=[LocalStandardScaler()],
    )
    # It needs the lags of the other columns too, to tell a high level from an offer.
    table = pd.concat([past, future])
    table["y"] = np.log1p(table["y"])
    for lag in (1, 7, 28):
        earlier = table.groupby("series")[["price", "offer"]].shift(lag).bfill()
        table[f"price_change_{lag}"] = np.log(table["price"] / earlier["price"])
        table[f"offer_{lag}"] = earlier["offer"]
    forecaster.fit(table[: len(past)], id_col="series", time_col="date", static_features=[])
    found = forecaster.predict(horizon, X_df=table[len(past) :].drop(columns="y"))
    return np.expm1(future.merge(found, on=["series", "date"])["LGBMRegressor"].to_numpy())


def with_offers(horizon=28):
    header("Simulated shops", "Ours", "AutoETS", "LightGBM with lags")
    table, rows = shops()
    past = table[:-horizon]
    future = table[-horizon:]
    past_rows = rows[: past.size]
    future_rows = rows[past.size :]
    forecasts = (
        AutoKernelRegressor().fit(past_rows, "y", time="date").predict(future_rows),
        auto_ets(past, horizon, 7),
        lightgbm_with_lags(past_rows, future_rows, horizon),
        panels.seasonal_naive(past, future, 7),
    )
    *errors, naive = (
        panels.scaled_error(past, future, 7, f.reshape(future.shape)) for f in forecasts
    )
    row("Error over the naive one", *(f"{error / naive:.2f}" for error in errors))


def _fit_and_score(path, future):
    warnings.simplefilter("ignore")
    model, seconds = timed(lambda: AutoKernelRegressor().fit(path, "y", time="date"))
    is_inside = future["y"].between(*model.predict_interval(future).T)
    return np.mean(np.abs(model.predict(future) / future["y"] - 1)), is_inside.mean(), seconds


def many_series(n_series=100_000, n_months=48):
    header("Series, rows", "Relative error", "The naive one", "Coverage", "Seconds", "Peak memory")
    rng = np.random.default_rng(0)
    months = np.arange(n_months + 12)[:, None]
    logs = rng.normal(5, 1.5, n_series) + rng.normal(0, 0.01, (len(months), n_series)).cumsum(
        axis=0
    )
    logs += rng.uniform(0, 0.2, n_series) * np.sin(months * np.pi / 6 + rng.uniform(0, 6, n_series))
    logs += rng.normal(0, 0.005, n_series) * months + rng.normal(0, 0.02, logs.shape)
    dates = pd.date_range("2020", periods=len(months), freq="MS")
    table = pd.DataFrame(np.exp(logs), dates, [f"item{number}" for number in range(n_series)])
    naive = np.mean(np.abs(table[-24:-12].to_numpy() / table[-12:].to_numpy() - 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sales.parquet")
        panels.stacked(table[:-12]).to_parquet(path, row_group_size=250_000)
        future = panels.stacked(table.iloc[-12:, ::20])
        (error, coverage, seconds), peak = with_peak_memory(_fit_and_score, path, future)
    size = f"{n_series:,}, {n_series * n_months:,}"
    row(
        size,
        f"{error:.3f}",
        f"{naive:.3f}",
        f"{coverage:.0%}",
        f"{seconds:.0f}",
        f"{peak / 1e9:.2f} GB",
    )


def main():
    if panels.are_fetched():
        real()
        print()
    with_offers()
    print()
    many_series()
