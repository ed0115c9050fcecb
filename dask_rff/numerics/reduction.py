"""The one way in which a solver sums over rows, be they in memory or in Dask.

A solver that takes a `Reduction` does not know where its rows are. `engine/reduction.py` has the
implementation on Dask, which can also checkpoint.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from dask_rff.utils.arrays import Array

Block = TypeVar("Block")
Result = TypeVar("Result")
NamedArrays: TypeAlias = dict[str, Array]
# The built-in `map`, or one that works in threads.
MapFunction: TypeAlias = Callable[..., Iterable[Any]]


def add_named_arrays(first: NamedArrays, second: NamedArrays) -> NamedArrays:
    """Add the arrays of equal names. An empty dict stands for zeros."""
    if not (first and second):
        return first or second
    return {name: first[name] + second[name] for name in first}


class Reduction(ABC, Generic[Block]):
    """Rows in blocks. Each call of `reduce` is one pass over them."""

    @abstractmethod
    def reduce(
        self,
        name: str,
        summarise: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result],
    ) -> Result:
        """Summarise every block, and merge the summaries in the order of the rows.

        `merge` must be associative and leave its arguments untouched. `name` labels the pass in
        progress bars and on the dashboard.
        """

    def reduce_to_arrays(
        self,
        name: str,
        summarise: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result],
        to_arrays: Callable[[Result], NamedArrays],
    ) -> NamedArrays:
        """Return `to_arrays(reduce(...))`, which a checkpoint may store, or supply without a pass.

        A fit that resumes must make these calls in the same order.
        """
        return to_arrays(self.reduce(name, summarise, merge))


@dataclass(frozen=True, eq=False)
class InMemoryReduction(Reduction[Block]):
    """Blocks that this process holds, such as those of a sample."""

    blocks: Sequence[Block]
    map_function: MapFunction = map

    def reduce(
        self,
        name: str,
        summarise: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result],
    ) -> Result:
        return functools.reduce(merge, self.map_function(summarise, self.blocks))
