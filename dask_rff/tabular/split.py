"""Which rows a self-tuning model holds out: at random, by group, by time, or as the user gave them.

The rows are sorted into blocks, so that the compiled loops of boosting can take a few ranges of
rows in place of an index. A fold holds out several blocks, and each tree is grown on a random
half of the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.numerics.splitter import Splitter, time_cutoffs
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array

SplitKind: TypeAlias = Literal["random", "groups", "time", "given"]

# Divisible into fifths and tenths, and enough for the halves that trees draw to differ.
_N_BLOCKS = 40


class _FoldPlan(NamedTuple):
    """Up to `max_rows` rows, `n_folds` folds each hold out one of `n_parts` equal parts."""

    max_rows: float
    n_folds: int
    n_parts: int


# Every fold costs a run of boosting, so a longer table gets fewer. The bounds are heuristics.
_FOLD_PLANS = (
    _FoldPlan(max_rows=1500, n_folds=5, n_parts=5),
    _FoldPlan(max_rows=30_000, n_folds=3, n_parts=5),
    _FoldPlan(max_rows=150_000, n_folds=2, n_parts=10),
    _FoldPlan(max_rows=np.inf, n_folds=1, n_parts=10),
)


class ValidationRows(NamedTuple):
    """The rows that one fold holds out."""

    blocks: list[int]
    positions: Array
    is_second_half: Array


@dataclass(frozen=True, eq=False)
class Split:
    """Rows sorted by block, and the blocks that each fold holds out."""

    kind: SplitKind
    rows: EncodedRows
    # Blocks × 2, in int64: the first row of each block, and the row after its last.
    blocks: Array
    folds: list[list[int]]
    # The final model is fitted on these first blocks. One more holds any given validation rows.
    n_training_blocks: int

    @classmethod
    def of(cls, kind: SplitKind, rows: EncodedRows, validation: EncodedRows | None = None) -> Self:
        """Sort the rows into blocks and folds. A "given" split holds out `validation` alone."""
        keys = rows.split_keys
        n_units = len(rows) if keys is None else len(np.unique(keys))
        if n_units < 2 and validation is None:
            units = "rows" if keys is None else "different groups or times"
            raise ValueError(
                f"Tuning needs rows to hold out, and n_samples={len(rows)} has none to spare. At "
                f"least two {units} are needed."
            )
        block_of_row = _assign_blocks(kind, rows, min(_N_BLOCKS, n_units))
        n_training_blocks = int(block_of_row.max()) + 1
        if validation is not None:
            rows = rows + validation
            block_of_row = np.append(block_of_row, np.full(len(validation), n_training_blocks))

        stops = np.bincount(block_of_row).cumsum()
        blocks = np.column_stack([np.r_[0, stops[:-1]], stops]).astype(np.int64)
        folds = [[len(blocks) - 1]]
        if kind != "given":
            folds = _cross_validation_folds(len(rows), len(blocks))
        sorted_rows = rows[np.argsort(block_of_row, kind="stable")]
        return cls(kind, sorted_rows, blocks, folds, n_training_blocks)

    @property
    def training(self) -> slice:
        """The rows on which the final model is fitted: all but any given validation rows."""
        return slice(self.blocks[self.n_training_blocks - 1, 1])

    def held_out_by(self, fold: list[int]) -> ValidationRows:
        """Return a fold's rows, in halves that share no group or time, or else are stratified."""
        positions = rows_of_blocks(self.blocks, fold)
        rows = self.rows.without_columns()[positions]
        halves = Splitter(2).stratified(rows.strata)
        if self.kind in ("groups", "time"):
            assert rows.split_keys is not None
            if len(np.unique(rows.split_keys)) > 1:
                halves = Splitter(2).by_group(rows.split_keys)
        return ValidationRows(fold, positions, halves == 1)

    def rows_outside(self, fold: list[int]) -> Array:
        """Return the positions of the training rows that this fold does not hold out."""
        others = (block for block in range(self.n_training_blocks) if block not in fold)
        return rows_of_blocks(self.blocks, others)


def rows_of_blocks(blocks: Array, chosen: Iterable[int]) -> Array:
    """Return the positions of the rows in the chosen blocks."""
    return np.concatenate([np.arange(0), *(np.arange(*blocks[block]) for block in chosen)])


def _assign_blocks(kind: SplitKind, rows: EncodedRows, n_blocks: int) -> Array:
    """Return each row's block. None is empty, and in a split by time each is a period."""
    splitter = Splitter(n_blocks)
    if kind == "groups":
        assert rows.split_keys is not None
        return splitter.by_group(rows.split_keys)
    if kind == "time":
        assert rows.split_keys is not None
        cutoffs = time_cutoffs(rows.split_keys, (np.arange(1, n_blocks) / n_blocks).tolist())
        return cutoffs.searchsorted(rows.split_keys)
    return splitter.stratified(rows.strata)


def _cross_validation_folds(n_rows: int, n_blocks: int) -> list[list[int]]:
    plan = next(plan for plan in _FOLD_PLANS if n_rows <= plan.max_rows)
    n_parts = min(plan.n_parts, n_blocks)
    return [list(range(first, n_blocks, n_parts)) for first in range(min(plan.n_folds, n_parts))]
