"""The engine's task graphs, and the transformations that are applied to them before they run.

A `Graph` keeps the engine's tasks apart from the Dask graph of the arrays that they read. The
second has a task for each chunk and can be very large, so the two are joined as late as possible:
by `runner.py` for local threads, and by `cluster.py` or the scheduler itself for a cluster.

A *step* is a task that does the main work on one span of consecutive rows, as opposed to a task
that reads a chunk or merges two results. Progress bars count steps, and memory limits apply to
them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

if TYPE_CHECKING:
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Alias, DataNode, Task
    from dask.typing import Key

# An entry of a Dask graph: a call, a constant, or another name for a key.
Node: TypeAlias = "Task | DataNode | Alias"
# A graph in the form that a Dask scheduler runs.
NodesByKey: TypeAlias = "dict[Key, Node]"
# The key of each step, with its number of rows, or None if that is unknown.
Steps: TypeAlias = "Mapping[Key, int | None]"

# The longest chain of dependencies that is inlined into a step. A heuristic.
_MAX_INLINE_DEPTH = 6


@dataclass(frozen=True, eq=False)
class Graph:
    """The engine's tasks, and the graph of the Dask arrays that they read."""

    # In topological order: each task is listed after those that it depends on.
    tasks: Sequence[Node]
    inputs: HighLevelGraph | None = None

    def with_tasks(self, new_tasks: Sequence[Node]) -> Graph:
        """Return a graph with these tasks appended."""
        return replace(self, tasks=[*self.tasks, *new_tasks])

    def build(self) -> NodesByKey:
        """Return the tasks together with the reads that they need, culled and fused by Dask."""
        import dask.array as da

        nodes = {task.key: task for task in self.tasks}
        chunk_keys = {key for task in self.tasks for key in task.dependencies if key not in nodes}
        if self.inputs is None or not chunk_keys:
            return nodes
        # All inputs are optimised together. `dask.optimize` would take them one by one, and two
        # slices of one array would then each read it.
        reads = da.optimize(self.inputs, list(chunk_keys))
        return {**reads, **nodes}


class SpanTasks(NamedTuple):
    """One task for each span, in row order, before any merges are added."""

    # What the tasks depend on. The tasks themselves are not in it, so a caller can leave some out.
    graph: Graph
    tasks: list[Task]
    steps: Steps


def inline_reads(nodes: NodesByKey, step_keys: Set[Key], protected_keys: Set[Key]) -> NodesByKey:
    """Return the graph in which each step itself computes the chunks that no other task needs.

    The scheduler then has one task for each span instead of one for each chunk, and no chunk moves
    between workers. The `protected_keys` stay in the graph as tasks of their own.
    """
    from dask.task_spec import Alias, Task

    n_dependents = Counter(key for node in nodes.values() for key in node.dependencies)
    nodes = dict(nodes)

    def can_inline(key: Key) -> bool:
        if n_dependents[key] != 1 or key in step_keys or key in protected_keys:
            return False
        return type(nodes.get(key)) in (Task, Alias)

    def inline_dependencies(node: Node, depth: int) -> Node:
        """Return the node with its private dependencies nested in it, and remove their keys."""
        keys = list(filter(can_inline, node.dependencies)) if depth < _MAX_INLINE_DEPTH else []
        # Dask annotates `substitute` with a private base class of the three kinds of node.
        nested: dict[Key, Any] = {
            key: inline_dependencies(nodes.pop(key), depth + 1) for key in keys
        }
        return cast(Node, node.substitute(nested, node.key))

    for step_key in nodes.keys() & step_keys:
        nodes[step_key] = inline_dependencies(nodes[step_key], depth=0)
    return nodes
