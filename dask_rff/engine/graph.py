"""Our tasks and the arrays that they read, joined only where the graph is to run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Alias, Task

from dask_rff.utils.caching import cached_property

# The keys of the tasks that a progress bar follows, each with its number of rows if that is known.
Steps: TypeAlias = Mapping[Any, int | None]
# A step takes in no longer a chain of tasks than this.
_DEEPEST = 6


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


def with_reads_inside(graph: dict[Any, Any], steps: Set[Any], kept: Set[Any]) -> dict[Any, Any]:
    """Return the graph in which each step itself computes the chunks that nothing else needs.

    A scheduler then has a task for each span in place of each chunk, and no chunk changes workers.
    """
    n_uses = Counter(key for node in graph.values() for key in node.dependencies)
    graph, kinds = dict(graph), (Task, Alias)

    def filled(node: Any, depth: int) -> Any:
        own = (k for k in node.dependencies if n_uses[k] == 1 and depth < _DEEPEST)
        inner = [k for k in own if k not in steps and k not in kept and type(graph.get(k)) in kinds]
        return node.substitute({key: filled(graph.pop(key), depth + 1) for key in inner}, node.key)

    for step in graph.keys() & steps:
        graph[step] = filled(graph[step], 0)
    return graph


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
