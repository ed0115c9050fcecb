"""Noticing negative values of X and y, and gaps in y, which their sums cannot show."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.features.routes.base import Accumulator
from dask_rff.numerics.moments import Moments, absorb
from dask_rff.utils.arrays import Array, Matrix, on_host


@dataclass(frozen=True, eq=False)
class Signed:
    """A partial result, and whether its X and its y held a negative value, and its y a gap."""

    partial: Any
    negative: Array

    def to_arrays(self) -> dict[str, Array]:
        return self.partial.to_arrays() | {"negative": self.negative}

    def __sizeof__(self) -> int:
        return self.partial.__sizeof__()


class SignWatcher:
    """An accumulator around another, whose partials say whether they met a negative value."""

    def __init__(self, inner: Accumulator, *, watches_x: bool, watches_y: bool) -> None:
        self._inner, self._watched = inner, np.array([watches_x, watches_y])

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Signed:
        partial, pairs = self._inner(X, y, weights), zip(self._watched, (X, y), strict=True)
        signs = [on and _has_negative(values, weights) for on, values in pairs]
        has_gaps = self._watched[1] and pd.isna(y.data if scipy.sparse.issparse(y) else y).any()
        return Signed(partial, np.array([*signs, has_gaps]))

    def merge(self, first: Signed, second: Signed) -> Signed:
        partial = self._inner.merge(first.partial, second.partial)
        return Signed(partial, first.negative | second.negative)

    def absorb(self, first: Signed, second: Signed) -> Signed:
        if not isinstance(first.partial, Moments):
            return self.merge(first, second)
        return Signed(absorb(first.partial, second.partial), first.negative | second.negative)

    def finish(self, partial: Signed) -> Moments:
        return self._inner.finish(partial.partial)

    def restore(self, arrays: dict[str, Array]) -> Signed:
        return Signed(self._inner.restore(arrays), arrays["negative"])


def _has_negative(values: Matrix, weights: Array | None) -> bool:
    """Whether a row of some weight holds a negative number."""
    values = values.astype(float) if values.dtype.kind not in "biuf" else values
    stored = values.data if scipy.sparse.issparse(values) else values
    if stored.size == 0 or stored.min() >= 0 or not (on_host(stored) < 0).any():
        return False
    if weights is None or weights.all():
        return True
    return _has_negative(on_host(values)[np.flatnonzero(weights)], None)
