"""Our tasks and the arrays that they read, joined only where the graph is to run."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, Layer

# The keys of the tasks that a progress bar follows, each with its number of rows if that is known.
Steps: TypeAlias = Mapping[Any, int | None]


@dataclass(frozen=True, eq=False)
class Graph:
    """Our own tasks, each listed after those it depends on, and the graph of their inputs."""

    tasks: Sequence[Any]
    inputs: HighLevelGraph | None = None

    def with_tasks(self, more: Sequence[Any]) -> "Graph":
        return replace(self, tasks=[*self.tasks, *more])

    def build(self) -> dict[Any, Any]:
        """Return our tasks and the reads that they need, fused as Dask would for an array."""
        own = {task.key: task for task in self.tasks}
        read = {key for task in self.tasks for key in task.dependencies if key not in own}
        if self.inputs is None or not read:
            return own
        # Optimised one by one, as by dask.optimize, two slices of an array would each read it.
        return {**da.optimize(self.inputs, list(read)), **own}


def deferred(build: Callable[[], dict[Any, Any]]) -> HighLevelGraph:
    """Return a graph that the scheduler builds, so that the client does not send the reads."""
    return HighLevelGraph({"rff": _Deferred(build)}, {"rff": set()})


class _Deferred(Layer):
    def __init__(self, build: Callable[[], dict[Any, Any]]) -> None:
        super().__init__()
        self._build = build

    @cached_property
    def _tasks(self) -> dict[Any, Any]:
        return self._build()

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Set[Any]:
        return self._tasks.keys()

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)
