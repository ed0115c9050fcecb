"""Smoothed means of the target for each level, and the folds that keep a row from its own.

A row that is being fitted gets the means of the folds that it is not in. Its fold follows from
its X, never from its y, and so is the same in any chunking or order.

That alone would put all rows with one X into one fold, and in a table of a single column, leave
every level without a mean. While the encoder is being fitted the rows have numbers too, and these
deal such rows among the folds. Later the numbers say nothing, as the rows may have been reordered.
Copies of whole rows, y included, stay in one fold.
"""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import scipy.sparse

from dask_rff.encoding.columns import softened
from dask_rff.numerics.draws import scramble
from dask_rff.numerics.flaws import are_copies, clipped
from dask_rff.numerics.targets import Classes, Targets
from dask_rff.utils.arrays import Array, Matrix, Names, column_name, dense
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

N_FOLDS = 5
MOST_OUTPUTS = 8
# Each level's mean is drawn towards the overall mean as if by this many rows of average weight.
_SMOOTHING = 10.0
# Folds by X alone serve badly if they leave this share of the rows without a mean.
_MOST_STRANDED = 0.25
# A column's means are all zero if even the best folds leave this share of the rows without one.
_ALL_STRANDED = 0.95


@saved_as("target_means", "inputs outputs tables seed needs_row_numbers salts")
@dataclass(frozen=True, eq=False)
class TargetMeans:
    # The positions of the input columns that have means, and a name for each mean.
    inputs: tuple[int, ...]
    outputs: tuple[str, ...]
    # For each such column, (folds + 1) × (groups + 1) × outputs. The last fold is all rows, and
    # the last group is the rows of no known level.
    tables: tuple[Array, ...]
    seed: int
    # Whether many rows have no mean unless they are dealt by number.
    needs_row_numbers: bool
    # What each encoded column, and then each input's group, is hashed with. None is their position.
    salts: tuple[int, ...] | None
    # The keys of the rows that are dealt by number. None for predictions, which take all folds.
    repeated: Array | None = None

    @classmethod
    def learn(
        cls,
        groups: dict[int, tuple[Array, int]],
        encoded: Array,
        salts: tuple[int, ...],
        row_numbers: Array,
        responses: tuple[Array, tuple[str, ...]],
        weights: Array,
        seed: int,
        names: Names,
    ) -> tuple[Self, Self]:
        """Return the means to keep, and those for the very rows from which the sample came.

        `groups` has, by input column, the group of each row of the sample and the number of groups.
        """
        Y, outputs = responses
        keys = _keys(encoded, [codes for codes, _ in groups.values()], salts)
        distinct, counts = np.unique_counts(keys)
        # A copy's y is a row's own, so copies are not dealt by number.
        repeated = np.sort(distinct[(counts > 1) & (not are_copies(keys, Y))])
        by_x, by_number = (_folds(keys, row_numbers, r, seed) for r in (repeated[:0], repeated))
        stranded_by_x, stranded_by_number = (
            np.array([_stranded(codes, folds) for codes, _ in groups.values()])
            for folds in (by_x, by_number)
        )
        # A fit that never meets a column's means must not meet them in its predictions either.
        usable, weights = stranded_by_number < _ALL_STRANDED, weights / weights.mean()
        for position in compress(groups, ~usable):
            warn(
                f"The rows of each level of {column_name(position, names)} look like copies of one "
                "row, so the column gets no target means, which would give each row its own y. If "
                "new rows will have these same levels, look their y up directly."
            )
        kept, own = (
            tuple(
                _table(*group, folds, Y, weights) * is_usable
                for group, is_usable in zip(groups.values(), usable, strict=True)
            )
            for folds in (by_x, by_number)
        )
        lost = (stranded_by_x - stranded_by_number).max()
        means = cls(tuple(groups), outputs, kept, seed, bool(lost > _MOST_STRANDED), salts)
        return means, replace(means, tables=own, repeated=repeated)

    @property
    def width(self) -> int:
        return len(self.inputs) * len(self.outputs)

    def out_of_fold(self) -> Self:
        """Return the means for fitting any rows, which may or may not be those of the sample."""
        return replace(self, repeated=np.empty(0, np.uint64))

    def __call__(self, groups: list[Array], encoded: Array, row_numbers: Array | None) -> Array:
        folds: Array | int = N_FOLDS
        if self.repeated is not None:
            folds = _folds(
                _keys(encoded, groups, self.salts), row_numbers, self.repeated, self.seed
            )
        return np.hstack([t[folds, codes] for t, codes in zip(self.tables, groups, strict=True)])


def responses(y: Matrix, targets: Targets) -> tuple[Array, tuple[str, ...]]:
    """Return the columns to average, with a name for each: outputs, or the commonest classes."""
    Y, classes = targets.responses(y)
    if classes is not None:
        return _class_columns(Y, classes)
    Y = Y[:, :MOST_OUTPUTS]
    own = targets.names or map(str, range(Y.shape[1]))
    return Y, ("mean",) if Y.shape[1] == 1 else tuple(f"mean_{n}" for n in own)[:MOST_OUTPUTS]


def _class_columns(Y: scipy.sparse.csr_array, classes: Classes) -> tuple[Array, tuple[str, ...]]:
    commonest = np.argsort(-Y.sum(axis=0), kind="stable")[:MOST_OUTPUTS]
    # The shares of two classes add up to 1, so one is enough.
    kept = np.sort(commonest)[len(classes) == 2 :]
    return dense(Y[:, kept]), tuple(f"share_{classes[position]}" for position in kept)


def _keys(encoded: Array, groups: list[Array], salts: tuple[int, ...] | None) -> Array:
    """Hash each row. Rounding to float32 hides last bits that depend on the file or machine."""
    bits = (encoded.astype(np.float32) + np.float32(0)).view(np.uint32)
    factors = scramble(np.array(salts or range(bits.shape[1] + len(groups))), 0) | np.uint64(1)
    keys = np.einsum("ij,j->i", bits, factors[: bits.shape[1]], dtype=np.uint64)
    for codes, factor in zip(groups, factors[bits.shape[1] :], strict=True):
        keys += codes.astype(np.uint64) * factor
    return keys


def _folds(keys: Array, row_numbers: Array | None, repeated: Array, seed: int) -> Array:
    if len(repeated):
        assert row_numbers is not None
        is_repeated = repeated[np.searchsorted(repeated[:-1], keys)] == keys
        keys = np.where(is_repeated, row_numbers.astype(np.uint64), keys)
    return (scramble(keys, seed) % np.uint64(N_FOLDS)).astype(np.intp)


def _table(codes: Array, n_groups: int, folds: Array, Y: Array, weights: Array) -> Array:
    """The overall mean and the spread leave out the fold too, so nothing of its y remains."""
    others = [folds != fold for fold in range(N_FOLDS + 1)]
    return np.array([_standardised_means(codes[r], n_groups, Y[r], weights[r]) for r in others])


def _standardised_means(codes: Array, n_groups: int, Y: Array, weights: Array) -> Array:
    if not weights.any():
        return np.zeros((n_groups + 1, Y.shape[1]))
    # A weekday with a level of its own is a seventh of the rows, and no outlier.
    moved = clipped(Y, tail=0.1)
    # Measured from one of the rows, a constant target leaves no rounding error to be scaled up.
    moved -= moved[0].copy()
    moved /= np.maximum(np.abs(moved).max(axis=0), np.finfo(float).tiny)
    moved -= np.average(moved, axis=0, weights=weights)
    totals = np.bincount(codes, weights, n_groups + 1)
    sums = np.transpose([np.bincount(codes, weights * own, n_groups + 1) for own in moved.T])
    means = sums / (totals[:, None] + _SMOOTHING)
    means[-1] = 0
    # The mean of a single row would give its y away.
    means[np.bincount(codes, minlength=n_groups + 1) == 1] = 0
    spread = np.sqrt(totals @ np.square(means) / weights.sum())
    return softened(means / np.where(spread > 1e-12, spread, np.inf))


def _stranded(codes: Array, folds: Array) -> float:
    """The share of the rows whose group lies wholly in their own fold."""
    cells = codes * N_FOLDS + folds
    return float(np.mean(np.bincount(cells)[cells] == np.bincount(codes)[codes]))
