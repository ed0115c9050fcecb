"""Random numbers and samples of rows that are the same for a seed on every machine.

Feature maps draw their frequencies from `generator`, folds come from `hash_integers`, and the
engine samples rows with `draw_rows`.

Rows are sampled by giving each an independent exponential *arrival time*, and taking the earliest.
Drawing a time for every row would cost too much for a long table. So the row numbers are cut into
*segments*, and each segment runs a Poisson process with a rate of one per row, whose every event
falls on a uniformly chosen row. A row arrives at its first event, and only early events are drawn.
"""

import math
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_rff.utils.arrays import Array

# The increment of SplitMix64: 2⁶⁴ over the golden ratio.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
# The shift and the multiplier of each of its two mixing rounds.
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# The shift of its last step.
_SPLITMIX_FINAL_SHIFT = 31

# The first segment has 2¹⁰ rows. Changing this would change the sample of every seed.
_FIRST_SEGMENT_BITS = 10
# How much longer than expected `draw_rows` first simulates, so that it rarely retries. A heuristic.
_HORIZON_MARGIN = 1.2
# How many more events than expected a segment draws, as a factor. A heuristic.
_EVENT_MARGIN = 1.1
# And as a number, for segments that expect few. A heuristic.
_N_EXTRA_EVENTS = 16
# The width of the bound of `draw_limits`, which makes it fail about once in 10¹² draws.
_N_STANDARD_DEVIATIONS = 7
# What that bound adds for small samples, whose tail is heavier than the normal's.
_SMALL_SAMPLE_ALLOWANCE = 30
# `draw_limits` simulates until at most this share of the rows has arrived, as all would never have.
_MAX_ARRIVED_SHARE = 0.999
# Keeps an arrival time of exactly zero from dividing by zero.
_TINY = 1e-300


class Stream(IntEnum):
    """The uses of a seed. Each has its own stream, so that a longer draw extends a shorter one."""

    FREQUENCIES = 0
    PHASES = 1
    ROWS = 2
    STARTS = 3
    RADII = 4
    FOLDS = 5


def generator(seed: int, stream: Stream, *branch: int) -> np.random.RandomState:
    """Return an independent generator for each seed, stream and sequence of further integers."""
    # NumPy freezes the output of RandomState's methods, but may change Generator's.
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *branch))
    return np.random.RandomState(np.random.PCG64(sequence))


def hash_integers(numbers: Array, seed: int) -> Array:
    """Hash each integer to a uniform uint64, by SplitMix64 (Steele, Lea and Flood 2014).

    A number's hash depends on the seed, but not on the other numbers.
    """
    key = generator(seed, Stream.FOLDS).randint(2**63, dtype=np.uint64)
    state = key + numbers.astype(np.uint64) * np.uint64(_SPLITMIX_INCREMENT)
    for shift, multiplier in _SPLITMIX_ROUNDS:
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state ^ (state >> np.uint64(_SPLITMIX_FINAL_SHIFT))


def draw_rows(n_rows: int, size: int, seed: int) -> Array:
    """Sample up to `size` row numbers uniformly without replacement, in order of arrival.

    The time taken grows with `size`, and hardly with `n_rows`. For one seed, a smaller sample is a
    prefix of a larger one. And a row that is drawn from a table is also drawn from any prefix of
    that table which holds it.
    """
    size = min(size, n_rows)
    if size == 0:
        return np.empty(0, np.int64)
    # By the time t, the share 1 - exp(-t) of the rows is expected to have arrived.
    horizon = _HORIZON_MARGIN * math.log1p(size / (n_rows - size + 1))
    while True:
        arrived = _rows_in_order_of_arrival(n_rows, horizon, seed)
        if len(arrived) >= size:
            return arrived[:size].copy()
        horizon *= 2


def draw_limits(start: int, stop: int, size: int, seed: int) -> Array:
    """For each row in start:stop, return a table length beyond which `draw_rows` omits it.

    A reader of a table of unknown length, but of at least `stop` rows, can thus discard rows as it
    goes. A row that arrives at t follows about N (1 - exp(-t)) others in a table of N rows. Once
    that number is well above `size`, it is not drawn. The bound fails about once in 10¹² draws.
    """
    max_rank = size + _N_STANDARD_DEVIATIONS * math.sqrt(size) + _SMALL_SAMPLE_ALLOWANCE
    horizon = -math.log1p(-min(max_rank / max(stop, 1), _MAX_ARRIVED_SHARE))

    arrival_times = np.full(stop - start, np.inf)
    for segment in _segments(start, stop):
        events = _events_until(segment, horizon, seed)
        is_inside = (events.rows >= start) & (events.rows < stop)
        np.minimum.at(arrival_times, events.rows[is_inside] - start, events.times[is_inside])

    share_ahead = -np.expm1(-arrival_times - _TINY)
    # A row that has not arrived is either excluded already, or behind `_MAX_ARRIVED_SHARE` of all.
    return max_rank / share_ahead / np.where(np.isinf(arrival_times), _MAX_ARRIVED_SHARE, 1)


class _Events(NamedTuple):
    """The first events of one segment: their ascending times, and the rows that they fall on."""

    times: Array
    rows: Array


def _rows_in_order_of_arrival(n_rows: int, horizon: float, seed: int) -> Array:
    """Return the distinct rows that arrive by about this time, the earliest first."""
    events = [_first_events(segment, horizon, seed) for segment in _segments(0, n_rows)]
    times = np.concatenate([segment_events.times for segment_events in events])
    rows = np.concatenate([segment_events.rows for segment_events in events])
    # The order is known only up to the time that every segment has reached.
    complete_until = min(segment_events.times[-1] for segment_events in events)
    is_usable = (rows < n_rows) & (times <= complete_until)
    rows = rows[is_usable][np.argsort(times[is_usable], kind="stable")]
    _, first_events = np.unique(rows, return_index=True)
    return rows[np.sort(first_events)]


def _segments(start: int, stop: int) -> list[range]:
    """Return the segments that hold the rows start:stop. Each doubles the rows before it."""
    last_power = max(_FIRST_SEGMENT_BITS, (stop - 1).bit_length())
    bounds = [0, *(2**power for power in range(_FIRST_SEGMENT_BITS, last_power + 1))]
    return [range(low, high) for low, high in pairwise(bounds) if high > start]


def _first_events(segment: range, horizon: float, seed: int) -> _Events:
    """Return enough of a segment's events that they probably reach this time."""
    n_rows = len(segment)
    n_events = int(_EVENT_MARGIN * horizon * n_rows) + _N_EXTRA_EVENTS
    uniforms = generator(seed, Stream.ROWS, segment.start).random_sample((n_events, 2))
    exponential_waits = -np.log1p(-uniforms[:, 0])
    return _Events(
        times=np.cumsum(exponential_waits) / n_rows,
        rows=segment.start + (uniforms[:, 1] * n_rows).astype(np.int64),
    )


def _events_until(segment: range, horizon: float, seed: int) -> _Events:
    """Return enough of a segment's events that they certainly reach this time."""
    requested_horizon = horizon
    while True:
        events = _first_events(segment, requested_horizon, seed)
        if events.times[-1] >= horizon:
            return events
        requested_horizon *= 2
