"""Which fold each row is in, and a summary for each fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, TypeAlias

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.features.routes.base import Accumulator
from dask_rff.inputs.opening import Source
from dask_rff.numerics.draws import scramble
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.targets import number_labels
from dask_rff.utils.arrays import Array, RowError, dense

# The fold of rows that train every split and are never scored.
TRAIN_ONLY = -1
MOST_FOLDS = 1000

# A partial for each map's number and each fold that has rows.
Summaries: TypeAlias = dict[tuple[int, Any], Any]


@dataclass(frozen=True)
class Folds:
    """The folds to score, and the seed that deals rows to them unless an array does."""

    names: tuple[Any, ...]
    seed: int | None = None
    has_train_only: bool = False

    @classmethod
    def given(cls, folds: Source, runner: Runner) -> "Folds":
        """The distinct values of an array. Reads that array alone."""
        found = run_pass(
            Pass("folds", Dataset({"folds": folds}), _distinct, _unite, TaskSize.of(1), runner)
        )
        names = found - {TRAIN_ONLY}
        if len(found) < 2:
            raise ValueError(
                f"folds holds only {sorted(found)}. It needs two folds, or one beside rows of -1, "
                "which only train."
            )
        ordered = sorted(names, key=lambda name: (isinstance(name, str), name))
        return cls(tuple(ordered), None, TRAIN_ONLY in found)

    @property
    def n_summaries(self) -> int:
        return len(self.names) + self.has_train_only

    def of(self, rows: Rows) -> tuple[tuple[Any, ...], Array]:
        """Folds, and each row's position among them."""
        if self.seed is None:
            return number_labels(rows.folds, "folds")
        assert rows.start is not None
        return self.names, deal(rows.start + np.arange(rows.X.shape[0]), len(self.names), self.seed)


def deal(rows: Array, n_folds: int, seed: int) -> Array:
    """Each run of `n_folds` rows goes one to a fold, from a random first fold on.

    So the folds are as even as can be, and a row's fold follows from its number alone.
    """
    first = scramble(rows // n_folds, seed) % np.uint64(n_folds)
    return (rows + first.astype(np.int64)) % n_folds


@dataclass(frozen=True)
class FoldAccumulator:
    """Every map's moments for every fold of a span."""

    accumulators: dict[int, Accumulator]
    folds: Folds

    def __call__(self, rows: Rows) -> Summaries:
        names, codes = self.folds.of(rows)
        summaries = {}
        for code, name in enumerate(names):
            members = np.flatnonzero(codes == code)
            if len(members) == 0:
                continue
            X, y = rows.X[members], dense(rows.y)[members]
            weights = None if rows.weights is None else rows.weights[members]
            try:
                for number, accumulator in self.accumulators.items():
                    summaries[number, name] = accumulator(X, y, weights)
            except RowError as error:
                raise RowError(error.problem, int(members[error.row]), error.remedy) from None
        return summaries

    def merge(self, first: Summaries, second: Summaries) -> Summaries:
        shared = first.keys() & second.keys()
        both = {key: self.accumulators[key[0]].merge(first[key], second[key]) for key in shared}
        return first | second | both


def training_sets(parts: list[Moments], outside: Moments) -> Iterator[Moments]:
    """For each part, the sum of `outside` and all other parts.

    Halving needs k log k merges. Subtracting each part from the total would need k, but a part
    with an outlier would wipe out the digits of the rest.
    """
    if len(parts) == 1:
        yield outside
        return
    left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    yield from training_sets(left, reduce(merge, right, outside))
    yield from training_sets(right, reduce(merge, left, outside))


def _distinct(rows: Rows) -> frozenset[Any]:
    return _unite(frozenset(number_labels(rows.folds, "folds")[0]))


def _unite(*found: frozenset[Any]) -> frozenset[Any]:
    names = reduce(or_, found)
    if len(names) > MOST_FOLDS:
        raise ValueError(
            f"folds has more than {MOST_FOLDS:,} distinct values, and each needs its own summary. "
            "Put several groups in each fold, as with groups % 5."
        )
    return names
