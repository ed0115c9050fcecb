"""Finding the numbers that name subjects: each value has an effect unlike its neighbours'."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_rff.encoding import cells
from dask_rff.encoding.columns import Numbers
from dask_rff.encoding.deciding import learn_column
from dask_rff.encoding.table import Encoding
from dask_rff.inputs.raw import RawRows
from dask_rff.utils.arrays import Array, Matrix, column_name

# A column of so many levels is likely to have new ones.
MANY_LEVELS = 15
# Trees and grids see every level, so the kernel needs only the most frequent.
MOST_MARKED = 12
_ROWS_PER_SUBJECT, _MOST_ROWS = 3, 100_000
# No subject has more than the first share of the rows. Ids explain the second of the variance.
_LARGEST_SHARE, _LEAST_EXPLAINED = 0.2, 0.05


class Effects(NamedTuple):
    """Variances of the means of y by the value of a column."""

    # The part that neighbouring values do not share, the whole, and what chance adds to each.
    own: float = 0.0
    whole: float = 0.0
    chance: float = 0.0

    @classmethod
    def of(cls, x: Array, y: Array) -> "Effects":
        """They are all zero unless there are many values, which repeat and are none too common."""
        x, y = (own[:: 1 + len(x) // _MOST_ROWS] for own in (x, y))
        _, places, counts = np.unique(x, return_inverse=True, return_counts=True)
        is_even = counts.max() <= _LARGEST_SHARE * len(x)
        if not (is_even and MANY_LEVELS <= len(counts) <= len(x) / _ROWS_PER_SUBJECT):
            return cls()
        means = np.bincount(places, y) / counts
        noise = np.square(y - means[places]).sum() / (len(x) - len(counts))
        weights = 2 / (1 / counts[1:] + 1 / counts[:-1])
        # A few sharp peaks, as at the rush hours, leave the median step small.
        steps = np.diff(means) ** 2 / 2
        own = min(np.average(steps, weights=weights), 4 * np.median(steps))
        chance = noise / weights.mean()
        return cls(own - chance, y.var() - noise, chance)

    @property
    def are_of_subjects(self) -> bool:
        return self.own > max(2 * self.chance, self.whole / 2)


def with_subjects(plain: Encoding, X: Matrix, Y: Array, time: int | None) -> Encoding:
    """Return the encoding in which whole numbers are levels, if they name subjects.

    As a number, each id would get a narrow bump of the kernel, and a new one any score at all.
    """
    columns = list(plain.columns)
    for i, values in enumerate(RawRows.of(X).columns):
        if isinstance(own := columns[i], Numbers) and i != time:
            x = cells.read_numbers(values, label := column_name(i, plain.names), own.spelling)
            # Larger floats are written with exponents, and would not match their own text.
            is_whole = not (np.nan_to_num(x % 1).any() or (np.abs(x) >= 1e15).any())
            effects = Effects.of(x, Y[:, 0]) if is_whole else Effects()
            if effects.are_of_subjects and effects.own > _LEAST_EXPLAINED * Y[:, 0].var():
                columns[i] = learn_column(
                    values, label, None, most_levels=MOST_MARKED, grouped=False
                )
    return replace(plain, columns=tuple(columns))
