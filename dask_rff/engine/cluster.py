"""Running a graph on `distributed`, with a gate that keeps each worker within its memory.

The gate is on the worker, so one that joins late or is smaller than the rest keeps to its own
limit, and the graph, with the order of summation, stays as it is.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask
import distributed
from dask.base import get_scheduler
from dask.task_spec import Alias, Task
from dask.utils import parse_bytes
from distributed import Client, as_completed, get_worker, span

from dask_rff.engine.graph import Graph, Steps, deferred
from dask_rff.utils.warning import CallSite

T = TypeVar("T")

# Python with Dask, SciPy and scikit-learn loaded.
_IDLE_BYTES = 250e6
# By default a worker spills at the first share of its memory limit, and pauses at the second.
_SPILL, _PAUSE = 0.7, 0.8


_GRAPH_WARNING = "distributed.admin.large-graph-warning-threshold"


@dataclass(frozen=True)
class TaskMemory:
    """Bytes that a pass takes in one process."""

    # The map, held once.
    shared: float
    # Partials that wait for their neighbours in the tree.
    waiting: float
    # For each task: its rows, which it holds at the gate too, and all it allocates past the gate.
    inputs: float
    work: float

    def held(self, running: int, threads: int) -> float:
        return self.shared + self.waiting + threads * self.inputs + running * self.work

    @property
    def least_limit(self) -> float:
        """The smallest memory limit of a worker that can run one task without pausing."""
        return (_IDLE_BYTES + self.held(1, 1)) / _PAUSE

    def room(self, limit: float | None, threads: int) -> float:
        """What a worker has for `work` before it would spill."""
        return _SPILL * (limit or math.inf) - _IDLE_BYTES - self.held(0, threads)

    def at_once(self, limit: float | None, threads: int) -> int:
        return int(max(1, min(threads, self.room(limit, threads) / self.work)))


class _MemoryGate:
    """Lets tasks in, in their order of arrival, while their bytes fit; and always one."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()
        self._used = 0

    @contextmanager
    def entered(self, need: int, room: float) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._line.append(ticket)
            self._changed.wait_for(
                lambda: self._line[0] is ticket and (not self._used or self._used + need <= room)
            )
            self._line.popleft()
            self._used += need
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._used -= need
                self._changed.notify_all()


_gate = _MemoryGate()


def run_when_room(load: TaskMemory, function: Callable[..., T], *arguments: object) -> T:
    """Call the function once this worker has room for it."""
    worker = get_worker()
    room = load.room(worker.memory_manager.memory_limit, worker.state.nthreads)
    with _gate.entered(math.ceil(load.work), room):
        return function(*arguments)


def active_client() -> Client | None:
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def warn_from_task(site: CallSite, message: str) -> None:
    """Warn at the user's line or, from a worker of a cluster, through the client."""
    on_worker = False
    with suppress(ValueError):
        on_worker = get_worker() is not None
    if on_worker:
        distributed.warn(f"{message} (called from {site.filename}:{site.line})")
    else:
        site.warn(message)


def on_every_worker(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """The result in each process that runs tasks now."""
    if (client := active_client()) is None:
        return [function(*arguments)]
    return list(client.run(function, *arguments).values())


def _bounded(whole: Graph, steps: list[Any], load: TaskMemory) -> dict[Any, Any]:
    """The graph with its steps gated on the workers, and handed to them a few at a time.

    The scheduler queues only what it takes for reads. Tasks on persisted chunks would all be
    assigned at once, and a fast worker's partials would pile up waiting for a slow one's.
    """
    graph = whole.build()

    def is_held(key: Any) -> bool:
        node = graph.get(key)
        if isinstance(node, Alias) and node.target != key:
            return is_held(node.target)
        return not isinstance(node, Task)

    def queued(task: Task, *call: Any) -> Task:
        return Task(task.key, *call, task.func, *task.args, _data_producer=True, **task.kwargs)

    roots = {
        key: queued(node)
        for key, node in graph.items()
        if type(node) is Task and not node.data_producer and all(map(is_held, node.dependencies))
    }
    return graph | roots | {key: queued(graph[key], run_when_room, load) for key in steps}


@contextmanager
def submitted(
    client: Client,
    graph: Graph,
    keys: list[Any],
    label: str,
    steps: Steps,
    load: TaskMemory | None = None,
) -> Iterator[list[Any]]:
    """The futures of these keys, which are cancelled on leaving, however that comes about."""
    build = graph.build if load is None else partial(_bounded, graph, list(steps), load)
    # The map is in the graph so that it outlives any worker, and users cannot act on a warning.
    allowed = parse_bytes(dask.config.get(_GRAPH_WARNING)) + int(load.shared if load else 0)
    with span("rff", label.lower()), dask.config.set({_GRAPH_WARNING: allowed}):
        futures = client.get(deferred(build), keys, sync=False)
    try:
        yield futures
    finally:
        client.cancel([future for future in futures if future.key in client.futures])


def wait(
    client: Client, futures: list[Any], done: Callable[[Any], object], *, release: bool
) -> None:
    """Until all are finished, or one has failed. Results stay with the workers."""
    for future in as_completed(futures, loop=client.loop):
        if future.status != "finished":
            future.result()
        done(future.key)
        if release:
            future.release()
