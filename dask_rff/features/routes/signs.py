"""Detect negative values in X and y, and missing values in y, while their moments are summed.

Non-negative models must know whether any value was negative, and sums cannot show that. So the pass
that accumulates a `Gram` wraps its accumulator (see `base.py`) in a `SignWatcher`, which carries
three flags beside each partial result and needs no further read of the rows.

D is the number of features.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.features.routes.base import Accumulator
from dask_rff.numerics.moments import Moments, merge_in_place
from dask_rff.utils.arrays import Array, Matrix, on_host


@dataclass(frozen=True, eq=False)
class FlaggedPartial:
    """The wrapped accumulator's result for some rows, with flags for what those rows held."""

    # Of whatever type the wrapped accumulator uses.
    partial: Any
    # Three booleans: X had a negative value; y had a negative value; y had a missing value.
    flags: Array

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that stand for this result in a checkpoint."""
        return self.partial.to_arrays() | {"negative": self.flags}

    def __sizeof__(self) -> int:
        # Dask schedules and spills by this size.
        return self.partial.__sizeof__()


class SignWatcher:
    """An `Accumulator` that wraps another, and flags negative and missing values.

    X is checked only with `watches_x`, and y only with `watches_y`. Other flags stay False.
    """

    def __init__(self, inner: Accumulator, *, watches_x: bool, watches_y: bool) -> None:
        self._inner = inner
        self._watches_x = watches_x
        self._watches_y = watches_y

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> FlaggedPartial:
        partial = self._inner(X, y, weights)
        x_has_negative = self._watches_x and _has_negative(X, weights)
        y_has_negative = self._watches_y and _has_negative(y, weights)
        y_has_missing = self._watches_y and pd.isna(_stored_values(y)).any()
        return FlaggedPartial(partial, np.array([x_has_negative, y_has_negative, y_has_missing]))

    def merge(self, first: FlaggedPartial, second: FlaggedPartial) -> FlaggedPartial:
        partial = self._inner.merge(first.partial, second.partial)
        return FlaggedPartial(partial, first.flags | second.flags)

    def absorb(self, first: FlaggedPartial, second: FlaggedPartial) -> FlaggedPartial:
        """Return what `merge` does, but save a D×D copy by overwriting `first` where possible."""
        if not isinstance(first.partial, Moments):
            return self.merge(first, second)
        return FlaggedPartial(
            merge_in_place(first.partial, second.partial), first.flags | second.flags
        )

    def finish(self, partial: FlaggedPartial) -> Moments:
        return self._inner.finish(partial.partial)

    def restore(self, arrays: dict[str, Array]) -> FlaggedPartial:
        return FlaggedPartial(self._inner.restore(arrays), arrays["negative"])


def _stored_values(values: Matrix) -> Matrix:
    """Return a dense array as it is, and the explicit entries of a sparse one."""
    return values.data if scipy.sparse.issparse(values) else values


def _has_negative(values: Matrix, weights: Array | None) -> bool:
    """Return whether any row of nonzero weight holds a negative number. NaN is not negative."""
    if values.dtype.kind not in "biuf":
        values = values.astype(float)
    stored = _stored_values(values)
    # The minimum needs no temporary array, and no copy from a GPU. But any NaN makes it NaN.
    if stored.size == 0 or stored.min() >= 0:
        return False
    if not (on_host(stored) < 0).any():
        return False
    if weights is None or weights.all():
        return True
    return _has_negative(on_host(values)[np.flatnonzero(weights)], weights=None)
