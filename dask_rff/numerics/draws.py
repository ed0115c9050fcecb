"""Random draws that are the same for a seed on every machine."""

import math
from enum import IntEnum
from itertools import pairwise

import numpy as np

from dask_rff.utils.arrays import Array


class Stream(IntEnum):
    """Each use of a seed has its own stream, so that a longer draw extends a shorter one."""

    FREQUENCIES = 0
    PHASES = 1
    ROWS = 2
    STARTS = 3
    RADII = 4
    FOLDS = 5


def generator(seed: int, stream: Stream, *branch: int) -> np.random.RandomState:
    # NumPy freezes the output of RandomState's methods, but may change Generator's.
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *branch))
    return np.random.RandomState(np.random.PCG64(sequence))


def scramble(numbers: Array, seed: int) -> Array:
    """A random uint64 for each number, the same whichever others it comes with (SplitMix64)."""
    key = generator(seed, Stream.FOLDS).randint(2**63, dtype=np.uint64)
    state = key + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def draw_rows(n_rows: int, size: int, seed: int) -> Array:
    """Return up to `size` distinct row numbers, drawn uniformly, in time that grows with `size`.

    Every row number is called at random times, and those that are called first are drawn. So a
    smaller draw is the start of a larger one, and a row that is drawn from a table is also drawn
    from any start of that table which holds it.
    """
    if (size := min(size, n_rows)) == 0:
        return np.empty(0, np.int64)
    horizon = 1.2 * math.log1p(size / (n_rows - size + 1))
    while True:
        calls = [_calls(start, stop, horizon, seed) for start, stop in _runs(0, n_rows)]
        times, rows = map(np.concatenate, zip(*calls, strict=True))
        heard = (rows < n_rows) & (times <= min(own[-1] for own, _ in calls))
        rows = rows[heard][np.argsort(times[heard], kind="stable")]
        if len(first := np.unique(rows, return_index=True)[1]) >= size:
            return rows[np.sort(first)[:size]]
        horizon *= 2


def draw_limits(start: int, stop: int, size: int, seed: int) -> Array:
    """For each of these rows, return a length of table beyond which `draw_rows` does not draw it.

    The bound is seven deviations wide, so that it fails about once in 10¹² draws.
    """
    most, times = size + 7 * math.sqrt(size) + 30, np.full(stop - start, np.inf)
    horizon = -math.log1p(-min(most / max(stop, 1), 0.999))
    for run in _runs(start, stop):
        reach = horizon
        while (calls := _calls(*run, reach, seed))[0][-1] < horizon:
            reach *= 2
        is_own = (calls[1] >= start) & (calls[1] < stop)
        np.minimum.at(times, calls[1][is_own] - start, calls[0][is_own])
    return most / -np.expm1(-times - 1e-300) / np.where(np.isinf(times), 0.999, 1)


def _runs(start: int, stop: int) -> list[tuple[int, int]]:
    """Return the runs that hold these rows. Each has its own calls, and doubles the rows so far."""
    bounds = [0, *(2**power for power in range(10, max(11, (stop - 1).bit_length() + 1)))]
    return [run for run in pairwise(bounds) if run[1] > start]


def _calls(start: int, stop: int, horizon: float, seed: int) -> tuple[Array, Array]:
    """Return the times and the rows of the first calls to a run, up to about this time."""
    n_calls = int(1.1 * horizon * (stop - start)) + 16
    waits, places = generator(seed, Stream.ROWS, start).random_sample((n_calls, 2)).T
    rows = start + (places * (stop - start)).astype(np.int64)
    return np.cumsum(-np.log1p(-waits)) / (stop - start), rows
