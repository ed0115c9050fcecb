"""The encoded rows on which a model is tuned, and their split into blocks and folds."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dask_rff.numerics.flaws import originals, row_groups
from dask_rff.utils.arrays import Array

_N_BLOCKS = 40
# Up to so many rows, so many folds of so many blocks are held out in turn.
_FOLDS = ((1500, 5, 8), (30_000, 3, 8), (150_000, 2, 4), (np.inf, 1, 4))


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows in random order. For labels, Y is one-hot, or marks the second of two classes."""

    X: Array
    Y: Array
    weights: Array
    is_labelled: bool
    # Each row's group or time, if those decide the split.
    keys: Array | None = None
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
            keys=None if self.keys is None else self.keys[rows],
            row_numbers=None if self.row_numbers is None else self.row_numbers[rows],
        )

    def __add__(self, other: Self) -> Self:
        row_numbers = None
        if self.row_numbers is not None and other.row_numbers is not None:
            row_numbers = np.append(self.row_numbers, other.row_numbers)
        return replace(
            self,
            X=np.vstack([self.X, other.X]),
            Y=np.vstack([self.Y, other.Y]),
            weights=np.append(self.weights, other.weights),
            keys=None,
            row_numbers=row_numbers,
        )

    @property
    def strata(self) -> Array:
        """Each row's class. Among counts, those above zero may be as rare as a class."""
        is_one_hot = self.is_labelled and self.Y.shape[1] > 1
        return self.Y.argmax(axis=1) if is_one_hot else (self.Y[:, 0] == 0).astype(int)

    def without_copies(self) -> Self:
        """Return each row once with the weight of all its copies, if the table holds copies.

        A held-out copy of a training row would reward a model for learning the noise. Rows that
        agree in X but often not in y are separate observations, and stay as they are.
        """
        first = originals(self.X, self.strata[:, None] if self.is_labelled else self.Y)
        if isinstance(first, slice):
            return self
        return replace(self[first], weights=np.bincount(row_groups(self.X), self.weights))

    def favouring_rare(self, size: int) -> Array:
        """Return the places of up to `size` rows, with more than their share of rare classes."""
        keys = np.random.RandomState(0).random_sample(len(self))
        if self.is_labelled:
            keys *= np.sqrt(np.bincount(strata := self.strata))[strata]
        return np.sort(np.argsort(keys)[:size])


@dataclass(frozen=True, eq=False)
class Split:
    """Rows in blocks, and the blocks that each fold holds out."""

    name: str
    examples: Examples
    # The start and stop of each block.
    blocks: Array
    folds: list[list[int]]
    # The first so many blocks are fitted in the end. Any others were given for validation alone.
    n_fitted: int

    @classmethod
    def of(cls, name: str, examples: Examples, validation: Examples | None = None) -> Self:
        """Deal the rows: "random" ones, whole "groups", the latest in "time", or those "given"."""
        n_rows, keys = len(examples), examples.keys
        n_units = n_rows if keys is None else len(pd.unique(keys))
        if n_units < 2 and validation is None:
            raise ValueError(
                f"Tuning needs rows to hold out, and n_samples={n_rows} has none to spare. At "
                f"least two {'rows' if keys is None else 'different groups or times'} are needed."
            )
        n_blocks, blocks = min(_N_BLOCKS, n_units), np.empty(n_rows, int)
        blocks[np.argsort(examples.strata, kind="stable")] = np.arange(n_rows) % n_blocks
        if name == "groups":
            blocks = pd.factorize(keys)[0] % n_blocks
        elif name == "time" and keys is not None:
            is_late = keys > min(np.quantile(keys, 0.8), keys[keys < keys.max()].max())
            blocks = np.unique(np.where(is_late, n_blocks, blocks), return_inverse=True)[1]
        n_fitted = int(blocks.max()) + 1
        if validation is not None:
            examples, blocks = (
                examples + validation,
                np.append(blocks, [n_fitted] * len(validation)),
            )
        n_folds, size = next(rest for most, *rest in _FOLDS if n_rows <= most)
        step = min(_N_BLOCKS // size, n_blocks)
        folds = [list(range(first, n_blocks, step)) for first in range(min(n_folds, step))]
        stops = np.bincount(blocks).cumsum()
        return cls(
            name,
            examples[np.argsort(blocks, kind="stable")],
            np.column_stack([np.r_[0, stops[:-1]], stops]).astype(np.int64),
            folds if name in ("random", "groups") else [[len(stops) - 1]],
            n_fitted,
        )

    def rows_of(self, blocks: list[int] | range) -> Array:
        return np.concatenate([np.arange(*self.blocks[block]) for block in blocks])

    def rows_without(self, fold: list[int]) -> Array:
        return self.rows_of([block for block in range(self.n_fitted) if block not in fold])
