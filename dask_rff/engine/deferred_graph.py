"""A Dask graph whose tasks are built on the scheduler, and not on the client."""

from collections.abc import Callable, Iterator, Set

from dask.highlevelgraph import HighLevelGraph, Layer
from dask.typing import Key

from dask_rff.engine.graph import Node, NodesByKey
from dask_rff.utils.caching import cached_property


def deferred_graph(build: Callable[[], NodesByKey]) -> HighLevelGraph:
    """Return a graph whose tasks are created by calling `build` on the scheduler.

    The client then neither holds nor sends a task for each chunk.
    """
    return HighLevelGraph(layers={"rff": _DeferredLayer(build)}, dependencies={"rff": set()})


class _DeferredLayer(Layer):
    """A Dask layer that builds its tasks the first time that they are looked at."""

    def __init__(self, build: Callable[[], NodesByKey]) -> None:
        super().__init__()
        self._build = build

    @cached_property
    def _nodes(self) -> NodesByKey:
        return self._build()

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Set[Key]:
        return self._nodes.keys()

    def __getitem__(self, key: Key) -> Node:
        return self._nodes[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)
