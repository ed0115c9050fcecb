"""Rows whose date is missing or stray, which must not decide how a trend is fitted."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.tabular.columns.codes import Coded
from dask_rff.tabular.examples import Examples
from dask_rff.utils.arrays import Array

_ROWS_PER_PERIOD, _MOST_PERIODS, _LEAST_WEIGHT = 8, 100, 1e-3
# A date that leaves more than this share of the variance of y is not missed much.
_MOST_UNEXPLAINED = 0.5
# Undated rows that are rarer than this are slips, and not worth a model of their own.
_RARE = 0.02


def bulk_of(times: Array) -> tuple[float, float]:
    """Return the first and the last time, without strays such as 2099-12-31.

    Those lie beyond a gap that is longer than the span of the middle nine tenths of the rows.
    """
    if len(times := times[times != -1]) == 0:
        return 0.0, 0.0
    low, high = np.quantile(times, [0.05, 0.95], method="nearest")
    is_gap = np.diff(times := np.unique(times)) > (high - low or np.inf)
    bulk = next(run for run in np.split(times, np.flatnonzero(is_gap) + 1) if run[-1] >= low)
    return float(bulk[0]), float(bulk[-1])


def is_within(times: Array, bulk: tuple[float, float]) -> Array:
    """A gap has the time -1."""
    return (times != -1) & (bulk[0] <= times) & (times <= bulk[1])


@dataclass(frozen=True)
class Undated:
    """Without its date a row is noisier, and so weighs less, as in generalised least squares.

    Otherwise the errors of a few such rows would choose trees over the kernel that carries a trend.
    """

    # The encoded column of each date that matters, its bulk, and the weight of a row outside that.
    dates: tuple[tuple[int, tuple[float, float], float], ...]

    @classmethod
    def of(cls, encoding: Coded, rows: Examples) -> Self:
        dates = []
        for j, (_, part) in enumerate(() if rows.is_labelled else encoding.sources):
            if part != ":time":
                continue
            times = rows.X[:, j]
            if (is_dated := is_within(times, bulk := bulk_of(times))).all():
                continue
            if (share := _unexplained(times[is_dated], rows.Y[is_dated])) < _MOST_UNEXPLAINED:
                is_rare = is_dated.sum() > (1 - _RARE) * len(rows)
                dates.append((j, bulk, _LEAST_WEIGHT if is_rare else max(share, _LEAST_WEIGHT)))
        return cls(tuple(dates))

    def lightened(self, rows: Examples, power: int = 1) -> Examples:
        """Return the rows with those weights. A `power` of -1 undoes that."""
        for j, bulk, weight in self.dates:
            factors = np.where(is_within(rows.X[:, j], bulk), 1, weight**power)
            rows = replace(rows, weights=rows.weights * factors)
        return rows


def _unexplained(times: Array, Y: Array) -> float:
    """Return the share of the variance of Y that is left within short periods."""
    count = int(np.clip(len(Y) // _ROWS_PER_PERIOD, 1, _MOST_PERIODS))
    periods = np.array_split(Y[np.argsort(times, kind="stable")], count)
    total = Y.var(axis=0).sum() if len(Y) else 0.0
    return float(np.mean([own.var(axis=0).sum() for own in periods]) / total) if total else 1.0
