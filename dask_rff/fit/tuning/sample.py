"""The encoded rows on which a model is tuned, and their split into training and held-out rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dask_rff.maths.flaws import are_copies
from dask_rff.utils.arrays import Array

_N_FOLDS = 5
# Folds are held out in turn until this many rows have been.
_ENOUGH_HELD_OUT = 2000
# Fewer distinct rows than this are levels, and not copies.
_FEWEST_ORIGINALS = 20


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows in random order. For labels, y is each row's position among the classes."""

    X: Array
    y: Array
    weights: Array
    is_labelled: bool

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array | slice) -> Self:
        return replace(self, X=self.X[rows], y=self.y[rows], weights=self.weights[rows])

    def without_copies(self) -> Self:
        """Return each row once with the weight of all its copies, if the table holds copies.

        A held-out copy of a training row would reward a model for learning the noise. Rows that
        agree in X but often not in y are separate observations, and stay as they are.
        """
        groups = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(self.X), index=False))[0]
        first = np.unique(groups, return_index=True)[1]
        if len(first) < _FEWEST_ORIGINALS or not are_copies(groups, self.y[:, None]):
            return self
        return replace(self[first], weights=np.bincount(groups, self.weights))

    def folds(self) -> list[tuple[Self, Self]]:
        """Return pairs of training and held-out rows. Every class is in every training set."""
        # Counts above zero may be as rare as a class.
        strata = self.y if self.is_labelled else (self.y == 0).astype(int)
        order, folds = np.argsort(strata, kind="stable"), np.empty(len(self), int)
        folds[order] = np.arange(len(self)) % _N_FOLDS
        folds[self.is_labelled & (np.bincount(strata)[strata] == 1)] = -1
        wanted = -(-_ENOUGH_HELD_OUT * _N_FOLDS // len(self))
        held_out = np.unique(folds[folds >= 0])[:wanted]
        if len(held_out) == 0 or len(self) == 1:
            raise ValueError(
                f"Tuning needs rows to hold out, and n_samples={len(self)} has none to spare. At "
                "least two are needed, and of labels at least two with the same one."
            )
        return [(self[folds != fold], self[folds == fold]) for fold in held_out]

    def favouring_rare(self, size: int, seed: int) -> Self:
        """Return up to `size` rows, among which rare classes have more than their share."""
        if not self.is_labelled or size >= len(self):
            return self[:size]
        keys = np.random.RandomState(seed % 2**32).random_sample(len(self))
        return self[np.sort(np.argsort(keys * np.sqrt(np.bincount(self.y))[self.y])[:size])]
