"""The folds of `GramSearchCV`: each row's fold, a summary for each, and the training sums.

A *summary* holds the means and cross-products of some rows' features and targets, as `Moments`. For
users a summary is a `Gram`, which wraps `Moments` with their feature map. Summaries add up. So one
pass over the rows, which keeps a summary for each fold, gives every training set of a
cross-validation as the sum of the other folds. `search/method.py` runs that pass with a
`FoldAccumulator`, and `search/scoring.py` takes the result as `FoldMoments`.

D is the number of features.

`GramSearchCV` tunes NMF with covariates as well as ridge models.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.features.routes.signs import FlaggedPartial, SignWatcher
from dask_rff.inputs.opening import Source
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.splitter import Splitter
from dask_rff.numerics.targets import factorise_labels
from dask_rff.utils.arrays import Array, RowError, dense

# The value in `folds=` of a row that is in every training set and is never scored, as in
# scikit-learn's `PredefinedSplit`.
TRAIN_ONLY = -1
# Each fold costs a D×D summary, so more than this is taken for a mistake. A heuristic.
MAX_FOLDS = 1000

# A fold's value in `folds=`, or its number.
FoldName: TypeAlias = int | float | str


@dataclass(frozen=True)
class Folds:
    """The folds to score, and how rows are assigned to them."""

    names: tuple[FoldName, ...]
    # Assigns rows by their numbers. With None, the array `folds=` gives each row's fold.
    splitter: Splitter | None = None
    # Whether that array marks any rows as `TRAIN_ONLY`.
    has_train_only: bool = False

    @classmethod
    def random(cls, n_folds: int, seed: int) -> "Folds":
        """Return folds of equal sizes, which depend on the rows' numbers and not on the chunks."""
        return cls(tuple(range(n_folds)), Splitter(n_folds, seed))

    @classmethod
    def from_array(cls, folds: Source, runner: Runner) -> "Folds":
        """Return a fold for each distinct value of an array, in sorted order. Reads only that."""
        reduction = DaskReduction[Rows](Dataset({"folds": folds}), TaskSize.of(1), runner)
        values = reduction.reduce("folds", _distinct_folds, _merge_distinct_folds)
        if len(values) < 2:
            raise ValueError(
                f"folds holds only {sorted(values)}. It needs two folds, or one beside rows of -1, "
                "which only train."
            )
        # Numbers come before strings, since the two cannot be compared.
        names = sorted(values - {TRAIN_ONLY}, key=lambda name: (isinstance(name, str), name))
        return cls(tuple(names), has_train_only=TRAIN_ONLY in values)

    @property
    def n_summaries(self) -> int:
        """The summaries that each feature map needs. Rows that only train share one more."""
        return len(self.names) + int(self.has_train_only)

    def assign(self, rows: Rows) -> tuple[tuple[FoldName, ...], Array]:
        """Return the names of some folds, and for each of these rows an index into those names."""
        if self.splitter is None:
            return factorise_labels(rows.folds, "folds")
        assert rows.start is not None
        row_numbers = rows.start + np.arange(rows.X.shape[0])
        return self.names, self.splitter.by_row(row_numbers)


def _distinct_folds(rows: Rows) -> frozenset[FoldName]:
    names, _ = factorise_labels(rows.folds, "folds")
    _check_fold_count(len(names))
    return frozenset(names)


def _merge_distinct_folds(
    first: frozenset[FoldName], second: frozenset[FoldName]
) -> frozenset[FoldName]:
    names = first | second
    _check_fold_count(len(names))
    return names


def _check_fold_count(n_folds: int) -> None:
    """Refuse too many folds. Every task checks, so that no set of names grows with the rows."""
    if n_folds > MAX_FOLDS:
        raise ValueError(
            f"folds has more than {MAX_FOLDS:,} distinct values, and each needs its own summary. "
            "Put several groups in each fold, as with groups % 5."
        )


# The running sums of some rows, which become `Moments` when the pass ends. The key is (the index of
# a feature map in its pass, fold), and a fold without any of those rows has no entry. The keys are
# plain tuples, since a cluster's serialisation would strip the names from a NamedTuple.
Partials: TypeAlias = dict[tuple[int, FoldName], FlaggedPartial]


@dataclass(frozen=True)
class FoldAccumulator:
    """The task and the merge of a search's pass, which sums every map on every fold."""

    # One for each feature map. A `SignWatcher` sums the rows, and also flags negative values, which
    # non-negative models must know of and which sums cannot show.
    accumulators: list[SignWatcher]
    folds: Folds

    def __call__(self, rows: Rows) -> Partials:
        names, fold_of_row = self.folds.assign(rows)
        partials = {}
        for fold_index, name in enumerate(names):
            in_fold = np.flatnonzero(fold_of_row == fold_index)
            if len(in_fold) == 0:
                continue
            X = rows.X[in_fold]
            y = dense(rows.y)[in_fold]
            weights = None if rows.weights is None else rows.weights[in_fold]
            try:
                for map_index, accumulator in enumerate(self.accumulators):
                    partials[map_index, name] = accumulator(X, y, weights)
            except RowError as error:
                # Count the bad row from the start of the task's rows, and not of the fold's.
                raise RowError(error.problem, int(in_fold[error.row]), error.remedy) from None
        return partials

    def merge(self, first: Partials, second: Partials) -> Partials:
        merged = first | second
        for key in first.keys() & second.keys():
            map_index, _ = key
            merged[key] = self.accumulators[map_index].merge(first[key], second[key])
        return merged


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """One feature map's moments, fold by fold. For labels, all of them have the same classes."""

    # In the order of `Folds.names`.
    validation: list[Moments]
    # The rows that are in every training set. There may be none.
    train_only: Moments
    total: Moments

    @classmethod
    def collect(cls, moments_by_fold: Mapping[FoldName, Moments], folds: Folds) -> "FoldMoments":
        """Order the folds and add them up. Raises ValueError if one is empty or has every row."""
        present = [name for name in (*folds.names, TRAIN_ONLY) if name in moments_by_fold]
        total = reduce(merge, (moments_by_fold[name] for name in present))
        empty = Moments.zero(len(total.z_mean), len(total.y_mean), total.classes)
        validation = [moments_by_fold.get(name, empty) for name in folds.names]
        train_only = moments_by_fold.get(TRAIN_ONLY, empty)

        for name, fold in zip(folds.names, validation, strict=True):
            if fold.weight == 0 or fold.n_weighted == total.n_weighted:
                raise ValueError(
                    f"Fold {name!r} has {fold.n_weighted} of the n_samples={total.n_weighted} rows "
                    "with a weight above zero. Each fold needs some, and must leave some to train "
                    "on."
                )
        if total.classes is not None:
            # A fold knows only the classes of its own rows.
            validation = [fold.with_classes(total.classes) for fold in validation]
            train_only = train_only.with_classes(total.classes)
        return cls(validation, train_only, total)

    def splits(self) -> Iterator[tuple[Moments, Moments]]:
        """Yield each fold's training and validation moments, summing them only as needed."""
        training_sets = _leave_one_out_sums(self.validation, self.train_only)
        return zip(training_sets, self.validation, strict=True)


def _leave_one_out_sums(folds: list[Moments], base: Moments) -> Iterator[Moments]:
    """For each of k folds, yield the sum of `base` and all the other folds.

    Halving the list recursively takes k·log k merges. Subtracting each fold from the total would
    take only k, but a fold with an outlier would cancel the digits of the rest.
    """
    if len(folds) == 1:
        yield base
        return
    middle = len(folds) // 2
    left = folds[:middle]
    right = folds[middle:]
    yield from _leave_one_out_sums(left, reduce(merge, right, base))
    yield from _leave_one_out_sums(right, reduce(merge, left, base))
