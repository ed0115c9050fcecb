"""The effects of single days of the year, such as 25 December, which a few years must establish.

A day is named in three ways: by its date, as the fourth Thursday of November, and as the last
Monday of May. Few days have any effect, so each one's mean error is shrunk by the non-negative
garrote (Breiman 1995), at the universal threshold for 366 tests (Donoho and Johnstone 1994). A day
whose years disagree has a large standard error, and so gets no effect.
"""

import numpy as np

from dask_rff.utils.arrays import Array

# The shape of a table of effects: the ways of naming a day, and room for 35 days in each month.
_DAYS_PER_MONTH = 5 * 7
TABLE_SHAPE = 3, 12 * _DAYS_PER_MONTH
_THRESHOLD = np.sqrt(2 * np.log(366))
# The standard deviation of a normal distribution, over its median absolute deviation.
_DEVIATION_PER_MAD = 1.4826
# Each way is fitted to what the others leave, this many times.
_N_SWEEPS = 2


def day_numbers(times: Array) -> Array:
    """Return the number of each time's day in each of the three ways (3×n)."""
    dates = np.floor(times).astype("datetime64[s]").astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    days_before = (dates - months).astype(int)
    days_left = (months + 1 - dates).astype(int) - 1
    weekdays = dates.astype(int) % 7
    in_month = days_before, days_before // 7 * 7 + weekdays, days_left // 7 * 7 + weekdays
    return _DAYS_PER_MONTH * (months.astype(int) % 12) + np.array(in_month)


def effects_at(table: Array, times: Array) -> Array:
    return np.take_along_axis(table, day_numbers(times), axis=1).sum(axis=0)


def fit_special_days(times: Array, errors: Array, weights: Array) -> tuple[Array, Array]:
    """Return the table of effects, and each row's effect by the other years alone."""
    days = day_numbers(times)
    years = np.floor(times).astype("datetime64[s]").astype("datetime64[Y]")
    _, year_numbers = np.unique(years, return_inverse=True)
    table = np.zeros(TABLE_SHAPE)
    held_out = np.zeros(days.shape)
    for way in list(range(len(table))) * _N_SWEEPS:
        table[way] = 0
        remainders = errors - np.take_along_axis(table, days, axis=1).sum(axis=0)
        means = _yearly_means(year_numbers, days[way], remainders, weights)
        noise = _DEVIATION_PER_MAD * np.median(np.abs(means.compressed()))
        table[way] = _shrunk(means, noise)
        others = ~np.eye(len(means), dtype=bool)
        by_year = np.array([_shrunk(means[is_other], noise) for is_other in others])
        held_out[way] = by_year[year_numbers, days[way]]
    return table, held_out.sum(axis=0)


def _yearly_means(years: Array, days: Array, errors: Array, weights: Array) -> np.ma.MaskedArray:
    """Return the mean error of each year and day, which is masked where there is no row."""
    shape = years.max() + 1, TABLE_SHAPE[1]
    cells = np.ravel_multi_index((years, days), shape)
    totals = np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells, weights * errors, totals.size).reshape(shape)
    return np.ma.masked_array(sums / np.where(totals > 0, totals, 1), mask=totals == 0)


def _shrunk(means: np.ma.MaskedArray, noise: float) -> Array:
    """Return the effect of each day, from its mean errors (years × days)."""
    counts = means.count(axis=0)
    effects = means.mean(axis=0).filled(0)
    variances = np.maximum(means.var(axis=0).filled(0), noise**2) / np.maximum(counts, 1)
    shares = 1 - _THRESHOLD**2 * variances / np.maximum(effects**2, 1e-300)
    return effects * np.maximum(shares, 0) * (counts > 1)
