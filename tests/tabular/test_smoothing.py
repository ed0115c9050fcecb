"""The parts of a forecast, against plain loops and known values."""

import numpy as np
import pandas as pd
import pytest

from dask_rff.tabular.forecasts.clock import DAY, clock_of_series, is_dated, shared_clock
from dask_rff.tabular.forecasts.decomposition import Decomposition, SeriesPrior
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.smoothing import Rates, States


def seconds(dates):
    return ((dates - pd.Timestamp("1970")) / pd.Timedelta(seconds=1)).to_numpy()


def holt_winters(periods, values, drift, season, rates, horizon):
    """The textbook recursion, a period at a time, with no update where a value is missing."""
    value_of = dict(zip(periods, values, strict=True))
    season = season.copy()
    level = values[0] - season[periods[0] % len(season)]
    trend = 0.0
    count = 1
    for period in range(periods[0] + 1, periods[-1] + horizon + 1):
        trend *= rates.damping
        level += drift + trend
        slot = period % len(season)
        if period in value_of:
            count += 1
            error = value_of[period] - level - season[slot]
            rate = max(rates.level, 1 / count)
            level += rate * error
            trend += rates.level * rates.trend * error
            season[slot] += rates.season * (1 - rate) * error
    return level + season[slot]


@pytest.mark.parametrize("seed", range(5))
def test_smoothing_is_holt_winters(seed):
    rng = np.random.default_rng(seed)
    is_present = rng.random((3, 40)) < 0.7
    keys, periods = np.nonzero(is_present)
    periods -= 11
    panel = Panel.of(keys, periods, np.ones(len(keys)))
    values = rng.normal(size=len(keys))
    rates = Rates(*rng.uniform(0.1, 0.9, 4), clip=1e30)
    start = Decomposition(rng.normal(size=3), rng.normal(size=(3, 5)), np.ones(3))
    blank = States.blank(panel, values, "absolute", 1.0)
    states, _ = blank.started(start, rates).smoothed(panel, values, rates)
    for series in range(3):
        rows = keys == series
        drift = start.drifts[series]
        expected = holt_winters(periods[rows], values[rows], drift, start.seasons[series], rates, 7)
        [found] = states.forecast(np.array([series]), periods[rows][-1:] + 7, rates)
        assert found == pytest.approx(expected)


def test_one_outlier_is_clipped_and_a_shift_is_followed():
    panel = Panel.of(np.zeros(40, int), np.arange(40), np.ones(40))
    rates = Rates(level=0.5, clip=2.5)
    start = Decomposition(np.zeros(1), np.zeros((1, 1)), np.full(1, 0.1))
    levels = []
    for n_high in (1, 8):
        values = 10.0 * (np.arange(40) >= 40 - n_high)
        blank = States.blank(panel, np.ones(40), "absolute", 1.0)
        states, _ = blank.started(start, rates).smoothed(panel, values, rates)
        levels += states.forecast(np.zeros(1, int), np.array([40]), rates).tolist()
    assert levels == pytest.approx([0, 10], abs=0.15)


def test_a_decomposition_finds_the_drift_and_the_season_despite_gaps():
    periods = np.flatnonzero(np.random.default_rng(0).random(120) < 0.8)
    season = np.array([3.0, -1, 0, -4, 2, 0])
    values = 50 + 0.7 * periods + season[periods % 6]
    panel = Panel.of(np.zeros(len(periods), int), periods, np.ones(len(periods)))
    drifts, seasons, _ = SeriesPrior.learn(panel, values, 6).decompose(panel, values)
    assert drifts == pytest.approx([0.7])
    np.testing.assert_allclose(seasons[0], season, atol=0.02)


@pytest.mark.parametrize(
    ("step", "season_lengths"),
    [
        ("30min", (48, 336)),
        ("h", (24, 168)),
        ("D", (7,)),
        ("W-WED", (52,)),
        ("28D", (13,)),
        ("MS", (12,)),
        ("ME", (12,)),
        ("QE", (4,)),
        ("YS", (1,)),
    ],
)
def test_a_clock_counts_each_row_as_one_period(step, season_lengths):
    times = seconds(pd.date_range("1965-01-01", periods=100, freq=step))
    clock = clock_of_series(np.zeros(100), times, is_calendar=True)
    assert set(np.diff(clock.periods(times))) == {1}
    assert clock.season_lengths == season_lengths


def test_a_shared_clock_has_enough_rows_in_a_period():
    times = 1e9 + np.random.default_rng(0).uniform(0, 300 * DAY, 1500)
    assert shared_clock(times, 2, is_calendar=True).step == DAY
    assert shared_clock(times, 20, is_calendar=True).step == 7 * DAY


def test_missing_and_stray_times_are_not_dated():
    times = np.r_[-1, 0, 1e9 + DAY * np.arange(100), 4e9]
    assert np.flatnonzero(~is_dated(times)).tolist() == [0, 1, 102]
