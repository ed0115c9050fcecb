"""Which rows beyond the sample are held out from the layers, so that they can choose them.

Every row has a *key*, and is held out if the hash of its key is below a cutoff. So a task needs no
other row to know. The key is the row's number, unless that would put related rows on both sides:

| Split                   | Key                                     |
|-------------------------|-----------------------------------------|
| By `groups`             | The group                               |
| By `time`               | One of 100 periods, but never the last  |
| Random, with duplicates | The row's encoded columns               |

Periods are held out instead of the latest rows, since a forecast starts from those.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dask_rff.numerics.draws import hash_integers
from dask_rff.numerics.splitter import time_cutoffs
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.split import SplitKind
from dask_rff.utils.arrays import Array

# This share of a table is held out, up to the documented limit on the rows, and 130 MB of them.
_SHARE = 0.05
MAX_HELD_OUT_ROWS = 2**16
_MAX_HELD_OUT_ENTRIES = 2**24
_N_PERIODS = 100
# The usual least number of clusters for a cluster-robust test.
_MIN_UNITS = 30
# The float64 in [0, 1) that a hash stands for has its top 53 bits.
_MANTISSA_BITS = 53


@dataclass(frozen=True, eq=False)
class HoldOut:
    """The rule, which each task applies to its own rows."""

    kind: SplitKind
    seed: int
    # The ascending numbers of the sample's rows, which the global model has seen.
    sampled_rows: Array
    # If the sample has duplicates, the encoded columns in their canonical order, and the ascending
    # hashes of its rows. Otherwise both are empty.
    column_order: Array
    sampled_hashes: Array
    # For a split by time, the last time of each period but the last.
    period_ends: Array
    cutoff: float = 0.0
    # The share of the held-out rows that go to the driver. No layer sees the others either.
    kept_share: float = 1.0

    @classmethod
    def learn(
        cls, kind: SplitKind, sample: EncodedRows, column_order: Array, n_rows: int, seed: int
    ) -> Self:
        """Return the rule for a table of `n_rows`. With given validation rows, it holds out none.

        The sample still has any duplicates. `column_order` does not depend on the table's order.
        """
        assert sample.row_numbers is not None
        if len(sample.without_duplicates()) == len(sample):
            column_order = column_order[:0]
        hashes = np.unique(_row_hashes(sample.X, column_order))
        period_ends = np.empty(0)
        if kind == "time":
            assert sample.split_keys is not None
            quantiles = [period / _N_PERIODS for period in range(1, _N_PERIODS)]
            period_ends = time_cutoffs(sample.split_keys, quantiles)
        rule = cls(kind, seed, np.sort(sample.row_numbers), column_order, hashes, period_ends)
        if kind == "given":
            return rule

        row_entries = sample.X.shape[1] + 2 * sample.Y.shape[1]
        max_rows = min(MAX_HELD_OUT_ROWS, _MAX_HELD_OUT_ENTRIES // row_entries)
        n_unsampled = max(n_rows - len(sample), 1)
        if kind == "random":
            return replace(rule, cutoff=min(_SHARE * n_rows, max_rows) / n_unsampled)

        # Groups may be few and uneven, so the sample shows which cutoff holds out enough rows.
        hashes = rule._hashed_keys(sample)
        candidates = time_cutoffs(hashes, [_SHARE])
        if len(candidates) == 0:
            return rule
        cutoff = float(np.nextafter(candidates[0], 1))
        kept_share = max_rows / (np.mean(hashes < cutoff) * n_unsampled)
        return replace(rule, cutoff=cutoff, kept_share=float(kept_share))

    def was_sampled(self, rows: EncodedRows) -> Array:
        """Return which rows the global model was fitted on, or are duplicates of such rows."""
        assert rows.row_numbers is not None
        was_sampled = _is_among(rows.row_numbers, self.sampled_rows)
        if len(self.column_order):
            was_sampled |= _is_among(_row_hashes(rows.X, self.column_order), self.sampled_hashes)
        return was_sampled

    def __call__(self, rows: EncodedRows) -> tuple[Array, Array]:
        """Return which rows the layers are fitted on, and which go to the driver."""
        assert rows.row_numbers is not None
        is_held_out = self._hashed_keys(rows) < self.cutoff
        is_new = is_held_out.copy()
        is_new[is_held_out] = ~self.was_sampled(rows[is_held_out])
        is_kept = is_new & (_uniform(rows.row_numbers, self.seed + 1) < self.kept_share)
        return ~(is_new if self.kind == "random" else is_held_out), is_kept

    def independent_units(self, rows: EncodedRows) -> Array:
        """Return a number for each held-out row, which it shares with those that err as it does.

        A test of few units could never be passed, so with few keys each row counts alone.
        """
        if self.kind != "given":
            distinct, units = np.unique(self._hashed_keys(rows), return_inverse=True)
            if len(distinct) >= _MIN_UNITS:
                return units
        return np.arange(len(rows))

    def _hashed_keys(self, rows: EncodedRows) -> Array:
        """Return a number in [0, 1] for each row, which only rows with the same key share."""
        assert rows.row_numbers is not None
        if rows.split_keys is None and len(self.column_order):
            return _uniform(_row_hashes(rows.X, self.column_order), self.seed)
        if rows.split_keys is None:
            return _uniform(rows.row_numbers, self.seed)
        if self.kind == "groups":
            return _uniform(rows.split_keys, self.seed)
        periods = self.period_ends.searchsorted(rows.split_keys)
        return np.where(periods < len(self.period_ends), _uniform(periods, self.seed), 1.0)


def _row_hashes(X: Array, column_order: Array) -> Array:
    """Return a hash of these columns of each encoded row."""
    hashes = np.zeros(len(X), np.uint64)
    for column in column_order:
        # Adding 0 makes -0.0 hash as 0.0 does.
        hashes = pd.util.hash_array(hashes ^ (X[:, column] + 0.0).view(np.uint64), categorize=False)
    return hashes


def _is_among(values: Array, ascending: Array) -> Array:
    return ascending.take(ascending.searchsorted(values), mode="clip") == values


def _uniform(keys: Array, seed: int) -> Array:
    top_bits = hash_integers(keys, seed % 2**32) >> np.uint64(64 - _MANTISSA_BITS)
    return top_bits / 2.0**_MANTISSA_BITS
