"""Running a graph on `distributed`, with a gate that keeps each worker within its memory.

The gate is on the worker, so one that joins late or is smaller than the rest keeps to its own
limit, and the graph, with the order of summation, stays as it is.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Set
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
from distributed.utils import thread_state

from dask_rff.engine.batches import in_batches
from dask_rff.engine.graph import Graph, Steps, deferred, with_reads_inside
from dask_rff.engine.threads import dask_settings
from dask_rff.utils.warning import CallSite

T = TypeVar("T")

# Python with Dask, SciPy, scikit-learn and Arrow loaded, and the kernels compiled by LLVM.
_IDLE_BYTES = 375e6
# By default a worker spills at the first share of its memory limit, and pauses at the second.
_SPILL, _PAUSE = 0.7, 0.8
# So many steps keep any cluster busy. With fewer, their reads had better run side by side.
_MANY_STEPS = 512
_GRAPH_WARNING = "distributed.admin.large-graph-warning-threshold"


@dataclass(frozen=True)
class TaskMemory:
    """The bytes that a pass takes in one process."""

    # The map, held once.
    shared: float
    # Partials that wait for their neighbours in the tree.
    waiting: float
    # For each task: its rows, which it holds at the gate too, and all it allocates past the gate.
    inputs: float
    work: float

    def held(self, running: int, threads: int) -> float:
        """Return the bytes in use while `running` of a worker's `threads` are past the gate."""
        return self.shared + self.waiting + threads * self.inputs + running * self.work

    @property
    def least_limit(self) -> float:
        """The smallest memory limit of a worker that can run one task without pausing."""
        return (_IDLE_BYTES + self.held(1, 1)) / _PAUSE

    def room(self, limit: float | None, threads: int) -> float:
        """Return the bytes that a worker has for its tasks' `work` before it would spill."""
        return _SPILL * (limit or math.inf) - _IDLE_BYTES - self.held(0, threads)

    def at_once(self, limit: float | None, threads: int) -> int:
        """Return how many tasks a worker with this memory limit runs at the same time."""
        return int(max(1, min(threads, self.room(limit, threads) / self.work)))


class MemoryGate:
    """Admits tasks in their order of arrival while their bytes fit. One is always admitted."""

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


_gate, _aside = MemoryGate(), threading.local()


def run_when_room(load: TaskMemory, function: Callable[..., T], *arguments: object) -> T:
    """Call the function once this worker has room for it."""
    worker = get_worker()
    room = load.room(worker.memory_manager.memory_limit, worker.state.nthreads)
    with _gate.entered(math.ceil(load.work), room):
        return function(*arguments)


def active_client() -> Client | None:
    """Return the client that Dask would compute with, or None if it would not use a cluster."""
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
    """Call the function in each process that now runs tasks, and return the results."""
    if (client := active_client()) is None:
        return [function(*arguments)]
    return list(client.run(function, *arguments).values())


def _bounded(
    graph: dict[Any, Any], steps: Set[Any], kept: Set[Any], load: TaskMemory | None
) -> dict[Any, Any]:
    """Return the graph with its steps gated on the workers, and handed to them a few at a time.

    The scheduler queues only what it takes for reads. Tasks on persisted chunks would all be
    assigned at once, and a fast worker's partials would pile up waiting for a slow one's.
    """
    if len(steps) >= _MANY_STEPS:
        graph = with_reads_inside(graph, steps, kept)
    if load is None:
        return graph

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
    gated = {key: queued(node, run_when_room, load) for key, node in graph.items() if key in steps}
    return graph | roots | gated


def _built_whole(graph: Graph, *others: Any) -> dict[Any, Any]:
    return _bounded(graph.build(), *others)


def _send(
    client: Client,
    graph: Graph,
    wanted: Set[Any],
    steps: Set[Any],
    load: TaskMemory | None,
    futures: dict[Any, Any],
) -> None:
    """Hand the graph to the scheduler, and put the future of each wanted key in `futures`."""
    if (batches := in_batches(graph)) is None:
        whole = deferred(partial(_built_whole, graph, steps, wanted, load))
        futures.update(zip(wanted, client.get(whole, list(wanted), sync=False), strict=True))
        return
    for batch in batches:
        keys = [key for key in batch.tasks if key in wanted or key in batch.needed_later]
        tasks = _bounded(batch.tasks, steps, set(keys), load)
        # With no timeout a batch ranks after those before it, so few partials wait at a time.
        sent = client.get(tasks, keys, sync=False, fifo_timeout=0)
        futures.update(zip(keys, sent, strict=True))
        # The scheduler now has the tasks that need these results, and keeps them just for those.
        for key in futures.keys() - wanted - batch.needed_later:
            futures.pop(key).release()


@contextmanager
def _stepping_aside() -> Iterator[None]:
    """In a task that waits for tasks of its own, give its thread to those meanwhile."""
    if getattr(thread_state, "execution_state", None) is None or hasattr(_aside, "now"):
        yield
        return
    distributed.secede()
    _aside.now = True
    try:
        yield
    finally:
        del _aside.now
        distributed.rejoin()


@contextmanager
def submitted(
    client: Client,
    graph: Graph,
    keys: list[Any],
    label: str,
    steps: Steps,
    load: TaskMemory | None = None,
) -> Iterator[list[Any]]:
    """Yield the futures of these keys, and stop their work on leaving for any reason."""
    # The map is in the graph so that it outlives any worker, and users cannot act on a warning.
    allowed = parse_bytes(dask.config.get(_GRAPH_WARNING)) + int(load.shared if load else 0)
    futures: dict[Any, Any] = {}
    try:
        with span("rff", label.lower()), dask_settings({_GRAPH_WARNING: allowed}):
            _send(client, graph, set(keys), set(steps), load, futures)
        with _stepping_aside():
            yield [futures[key] for key in keys]
    finally:
        # The scheduler drops every task that nobody wants. `Client.cancel` would fail there, and
        # cut off the client, if a future has a dependent task without a future of its own.
        for future in futures.values():
            future.release()


def wait(
    client: Client, futures: list[Any], done: Callable[[Any], object], *, release: bool
) -> None:
    """Wait until all futures are finished or one has failed. Results stay with the workers."""
    for future in as_completed(futures, loop=client.loop):
        if future.status != "finished":
            future.result()
        done(future.key)
        if release:
            future.release()
