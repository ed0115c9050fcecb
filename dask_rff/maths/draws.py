"""Random draws that stay the same for a seed in every release."""

from enum import IntEnum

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


def generator(seed: int, stream: Stream) -> np.random.RandomState:
    # NumPy freezes the output of RandomState's methods, but may change Generator's.
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream),))
    return np.random.RandomState(np.random.PCG64(sequence))


def scramble(numbers: Array, seed: int) -> Array:
    """A random uint64 for each number, the same whichever others it comes with (SplitMix64)."""
    key = generator(seed, Stream.FOLDS).randint(2**63, dtype=np.uint64)
    state = key + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def draw_rows(n_rows: int, size: int, seed: int) -> Array:
    """Up to `size` distinct row numbers, uniformly drawn; a smaller draw is a prefix.

    These are the first steps of a Fisher-Yates shuffle, in memory that does not grow with
    `n_rows`.
    """
    size = min(size, n_rows)
    fractions = generator(seed, Stream.ROWS).random_sample(size)
    moved: dict[int, int] = {}
    rows = np.empty(size, dtype=np.int64)
    for position, fraction in enumerate(fractions.tolist()):
        pick = position + int(fraction * (n_rows - position))
        rows[position] = moved.get(pick, pick)
        moved[pick] = moved.get(position, position)
    return rows
