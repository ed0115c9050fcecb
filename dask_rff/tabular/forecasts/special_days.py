"""The effects of single days of the year, such as 25 December, which a few years must establish.

Few days have any effect, so each day's mean error is shrunk by the non-negative garrote (Breiman
1995), at the universal threshold for 366 tests (Donoho and Johnstone 1994). A day whose years
disagree, as for a holiday that moves, has a large standard error, and so gets no effect.
"""

import numpy as np

from dask_rff.utils.arrays import Array

# A "calendar day" is 31 · month + day, from 0.
N_CALENDAR_DAYS = 12 * 31
_THRESHOLD = np.sqrt(2 * np.log(366))
# The standard deviation of a normal distribution, over its median absolute deviation.
_DEVIATION_PER_MAD = 1.4826


def special_days(days: Array, years: Array, errors: Array, weights: Array) -> tuple[Array, Array]:
    """Return each calendar day's effect, and each row's effect by the other years alone."""
    _, year_numbers = np.unique(years, return_inverse=True)
    shape = year_numbers.max() + 1, N_CALENDAR_DAYS
    cells = np.ravel_multi_index((year_numbers, days), shape)
    totals = np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells, weights * errors, totals.size).reshape(shape)
    means = np.ma.masked_array(sums / np.where(totals > 0, totals, 1), mask=totals == 0)
    noise = _DEVIATION_PER_MAD * np.median(np.abs(means.compressed()))
    without_year = [_shrunk(means[np.arange(shape[0]) != year], noise) for year in range(shape[0])]
    return _shrunk(means, noise), np.array(without_year)[year_numbers, days]


def _shrunk(means: np.ma.MaskedArray, noise: float) -> Array:
    """Return the effect of each day, from its mean errors (years × days)."""
    counts = means.count(axis=0)
    effects = means.mean(axis=0).filled(0)
    variances = np.maximum(means.var(axis=0).filled(0), noise**2) / np.maximum(counts, 1)
    shares = 1 - _THRESHOLD**2 * variances / np.maximum(effects**2, 1e-300)
    return effects * np.maximum(shares, 0) * (counts > 1)
