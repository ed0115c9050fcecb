"""Encoded rows in memory, on which a self-tuning model is fitted and validated.

Used throughout `AutoKernelRegressor` and `AutoKernelClassifier`. There are p encoded columns and P
outputs. The *sample* is the rows that `method.py` fits in memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.numerics.cleaning import deduplicated_rows, repeat_by_chance, row_groups
from dask_rff.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """n rows of a table, as numbers. Indexing selects rows, and `+` stacks two sets of them.

    A sample comes in random order, so any slice of it is a random sample too.
    """

    # n×p: the encoder's columns, followed by the codes of `columns/codes.py`.
    X: Array
    # n×P: standardised targets, or one-hot labels. Two classes have one column, for the second.
    Y: Array
    weights: Array
    is_classification: bool
    # Each row's group or time, if those decide which rows are held out.
    split_keys: Array | None = None
    # Each row's position in the table that it came from.
    row_numbers: Array | None = None

    def __len__(self) -> int:
        return len(self.Y)

    def __getitem__(self, rows: Array | slice) -> Self:
        return replace(
            self,
            X=self.X[rows],
            Y=self.Y[rows],
            weights=self.weights[rows],
            split_keys=None if self.split_keys is None else self.split_keys[rows],
            row_numbers=None if self.row_numbers is None else self.row_numbers[rows],
        )

    def __add__(self, other: Self) -> Self:
        return self.concatenate([self, other])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Stack several sets of rows."""

        def joined(arrays: list[Array | None]) -> Array | None:
            present = [array for array in arrays if array is not None]
            return np.concatenate(present) if len(present) == len(arrays) else None

        return cls(
            X=np.vstack([part.X for part in parts]),
            Y=np.vstack([part.Y for part in parts]),
            weights=np.concatenate([part.weights for part in parts]),
            is_classification=parts[0].is_classification,
            split_keys=joined([part.split_keys for part in parts]),
            row_numbers=joined([part.row_numbers for part in parts]),
        )

    @property
    def strata(self) -> Array:
        """Each row's class, or else whether its target is zero: positive counts may be rare."""
        if self.is_classification and self.Y.shape[1] > 1:
            return self.Y.argmax(axis=1)
        return (self.Y[:, 0] == 0).astype(int)

    def without_duplicates(self, columns_by_input: Iterable[list[int]] = ()) -> Self:
        """Return each row once, with the total weight of its duplicates.

        A held-out duplicate of a training row would reward a model for learning the noise. Rows
        that agree in X but often not in y are separate observations, and stay as they are. So
        do rows that repeat by chance, as new rows then will, if `columns_by_input` shows that.
        """
        targets = self.strata[:, None] if self.is_classification else self.Y
        first_occurrences = deduplicated_rows(self.X, targets)
        if isinstance(first_occurrences, slice):
            return self
        groups = row_groups(self.X)
        column_codes = [row_groups(self.X[:, columns]) for columns in columns_by_input if columns]
        if column_codes and repeat_by_chance(groups, column_codes):
            return self
        total_weights = np.bincount(groups, self.weights)
        return replace(self[first_occurrences], weights=total_weights)

    def without_columns(self) -> Self:
        """Return the rows with no X, so that they are cheap to index."""
        return replace(self, X=self.X[:, :0])

    def sample_favouring_rare_classes(self, size: int, seen: Array | None = None) -> Array:
        """Return the ascending positions of up to `size` random rows.

        A class is drawn in proportion to the square root of its count, and not to the count.
        Only the classes of the rows at the positions `seen` count. Others have the mean chance.
        """
        priorities = np.random.RandomState(0).random_sample(len(self))
        if self.is_classification:
            positions = slice(None) if seen is None else seen
            strata = self.strata[positions]
            seen_chances = np.bincount(strata)[strata] ** -0.5
            chances = np.full(len(self), seen_chances.mean())
            chances[positions] = seen_chances
            priorities /= chances
        return np.sort(np.argsort(priorities)[:size])

    def weighted_subsample(self, size: int) -> tuple[Array, Array]:
        """Return `sample_favouring_rare_classes`, and weights with which it stands for all rows."""
        drawn = self.sample_favouring_rare_classes(size)
        strata = self.strata if self.is_classification else np.zeros(len(self), int)
        drawn_strata = strata[drawn]
        inclusion_probabilities = (
            np.bincount(drawn_strata)[drawn_strata] / np.bincount(strata)[drawn_strata]
        )
        return drawn, self.weights[drawn] / inclusion_probabilities

    def thinned(self, max_rows: int) -> Self:
        """Return at most `max_rows` rows, evenly spaced."""
        return self[every_nth(len(self), max_rows)]


def every_nth(n_items: int, max_items: int) -> slice:
    """Return the slice that takes at most `max_items` of `n_items`, evenly spaced."""
    return slice(None, None, 1 + n_items // max_items)
