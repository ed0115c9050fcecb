"""The one way in which rows are held out: at random, stratified, by group, by content or by time.

With `by_row` and `by_hash`, a fold follows from a hash of the row's number or key. So a task can
find the folds of its rows without seeing any other, in any chunking. The others take rows in
memory.

Target encoding, the searches for hyperparameters and the self-tuning models call this. N is the
number of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.draws import hash_integers
from dask_rff.utils.arrays import Array


@dataclass(frozen=True)
class Splitter:
    """Assigns rows to `n_folds` folds. Each method returns n integers in [0, n_folds)."""

    n_folds: int
    seed: int = 0

    def by_row(self, row_numbers: Array) -> Array:
        """Return random folds whose sizes differ by at most one, for the rows 0, 1, ..., N - 1.

        Each run of `n_folds` consecutive rows puts one row in each fold, starting at a fold that
        is a hash of the run's number. So a period in the rows cannot line up with the folds.
        """
        first_fold = self.by_hash(row_numbers // self.n_folds)
        return (row_numbers + first_fold) % self.n_folds

    def stratified(self, strata: Array) -> Array:
        """Return folds that share out each stratum, such as a class, evenly to within one row.

        The rows must be in random order, as those of a sample are. A stratum's rows then go to the
        folds in turn.
        """
        position_when_sorted = np.empty(len(strata), np.intp)
        position_when_sorted[np.argsort(strata, kind="stable")] = np.arange(len(strata))
        return (position_when_sorted + self.seed) % self.n_folds

    def by_group(self, groups: Array) -> Array:
        """Return folds that keep each group whole, and hold equally many groups, to within one.

        Groups are numbered by their first rows, so renaming them changes nothing.
        """
        _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        order_of_appearance = np.argsort(np.argsort(first_rows))
        return self.by_row(order_of_appearance[group_of_row])

    def by_hash(self, keys: Array) -> Array:
        """Return a fold for each integer key, whichever other keys there are. Sizes are random.

        Saved target encodings hold a table for each of these folds, so this must never change.
        """
        return (hash_integers(keys, self.seed) % np.uint64(self.n_folds)).astype(np.intp)


def time_cutoffs(times: Array, quantiles: Sequence[float]) -> Array:
    """Return distinct cutoffs at these quantiles: train on `times <= cutoff`, test on the rest.

    Each is an observed time before the last one, so neither side is empty and equal times stay
    together. There is none if all times are equal.
    """
    earlier_times = times[times < times.max()]
    if len(earlier_times) == 0:
        return earlier_times
    cutoffs = np.quantile(times, quantiles, method="lower")
    return np.unique(np.minimum(cutoffs, earlier_times.max()))
