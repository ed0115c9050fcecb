"""Submitting a graph to a `distributed` cluster, while keeping each worker within its memory.

`runner.py` and `cache.py` call this when a `Client` is active. A *step* is a task that does the
main work on one span of consecutive rows, and a *partial* is its result before it is merged.

Before it allocates anything, each step waits at a `MemoryGate` on its worker. Because the gate is
on the worker, a worker that joins late or is smaller than the rest keeps to its own limit, and the
graph, which fixes the order of summation, is the same for any cluster.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from dask_rff.engine.batches import in_batches
from dask_rff.engine.graph import Graph, NodesByKey, Steps, inline_reads
from dask_rff.engine.threads import dask_settings
from dask_rff.utils.warning import CallSite

if TYPE_CHECKING:
    from dask.task_spec import Task
    from dask.typing import Key
    from distributed import Client, Future

T = TypeVar("T")

# The approximate size of an idle worker: Python with Dask, SciPy, scikit-learn and Arrow loaded,
# and the kernels compiled by LLVM.
_IDLE_WORKER_BYTES = 375e6
# The fraction of its memory limit at which a worker spills to disk. This is Dask's default.
_SPILL_FRACTION = 0.7
# The fraction of its memory limit at which a worker stops starting tasks. This is Dask's default.
_PAUSE_FRACTION = 0.8
# This many steps keep any cluster busy, so each can read its own chunks. With fewer, the reads are
# better left as separate tasks that run in parallel. A heuristic.
_MIN_STEPS_TO_INLINE_READS = 512
# The setting for the size in bytes above which Dask warns of a large graph.
_GRAPH_WARNING_SETTING = "distributed.admin.large-graph-warning-threshold"


@dataclass(frozen=True)
class TaskMemory:
    """A model of the bytes that one pass over the rows takes in one process."""

    # The feature map, which the process holds once.
    shared: float
    # The partials that wait to be merged with their neighbours.
    waiting: float
    # The rows of one step. A step holds them even while it waits at the gate.
    inputs: float
    # Everything that one step allocates after it has passed the gate.
    work: float

    def bytes_in_use(self, n_running: int, n_threads: int) -> float:
        """Return the bytes in use while `n_running` of a worker's `n_threads` are past the gate."""
        return self.shared + self.waiting + n_threads * self.inputs + n_running * self.work

    @property
    def min_worker_limit(self) -> float:
        """The smallest memory limit with which a worker can run one step without pausing."""
        return (_IDLE_WORKER_BYTES + self.bytes_in_use(n_running=1, n_threads=1)) / _PAUSE_FRACTION

    def gate_capacity(self, memory_limit: float | None, n_threads: int) -> float:
        """Return the bytes that a worker can give to its steps' `work` before it would spill.

        A `memory_limit` of None or 0 means that the worker has no limit.
        """
        usable_bytes = _SPILL_FRACTION * (memory_limit or math.inf) - _IDLE_WORKER_BYTES
        return usable_bytes - self.bytes_in_use(n_running=0, n_threads=n_threads)

    def max_running(self, memory_limit: float | None, n_threads: int) -> int:
        """Return how many steps a worker runs at the same time, which is at least one."""
        n_that_fit = self.gate_capacity(memory_limit, n_threads) / max(self.work, 1)
        return int(max(1, min(n_threads, n_that_fit)))


class MemoryGate:
    """A first-in, first-out semaphore that counts bytes.

    It admits threads in their order of arrival while their bytes fit. A thread that would be alone
    inside is always admitted, so that one which needs too much cannot wait for ever.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queue: deque[object] = deque()
        self._bytes_in_use = 0

    @contextmanager
    def entered(self, need: int, capacity: float) -> Iterator[None]:
        """Wait until `need` more bytes fit in a total of `capacity`, and hold them until exit."""
        ticket = object()

        def can_enter() -> bool:
            fits = self._bytes_in_use == 0 or self._bytes_in_use + need <= capacity
            return self._queue[0] is ticket and fits

        with self._condition:
            self._queue.append(ticket)
            self._condition.wait_for(can_enter)
            self._queue.popleft()
            self._bytes_in_use += need
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._bytes_in_use -= need
                self._condition.notify_all()


# The gate of this process, which all steps of all jobs share.
_gate = MemoryGate()
# Its attribute `is_active` is true while this thread has seceded from its worker's thread pool.
_secession = threading.local()


def run_gated(task_memory: TaskMemory, function: Callable[..., T], *arguments: object) -> T:
    """Call the function once the worker that runs this task has enough free memory for it."""
    from distributed import get_worker

    worker = get_worker()
    capacity = task_memory.gate_capacity(worker.memory_manager.memory_limit, worker.state.nthreads)
    with _gate.entered(need=math.ceil(task_memory.work), capacity=capacity):
        return function(*arguments)


def active_client() -> Client | None:
    """Return the client that Dask would compute with, or None if it would not use a cluster."""
    from dask.base import get_scheduler
    from distributed import Client

    # With a cluster, Dask's scheduler function is the bound method `Client.get`.
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def warn_from_task(site: CallSite, message: str) -> None:
    """Warn at the user's line of code or, from a worker of a cluster, through the client."""
    if _is_on_worker():
        import distributed

        distributed.warn(f"{message} (called from {site.filename}:{site.line})")
    else:
        site.warn(message)


def _is_on_worker() -> bool:
    """Whether this code is running in a worker of a cluster."""
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        return get_worker() is not None
    except ValueError:
        return False


def on_every_worker(function: Callable[..., T], *arguments: object) -> list[T]:
    """Call the function on each worker, or here if there is no cluster, and return the results."""
    client = active_client()
    if client is None:
        return [function(*arguments)]
    return list(client.run(function, *arguments).values())


@contextmanager
def submitted(
    client: Client,
    graph: Graph,
    keys: list[Key],
    label: str,
    steps: Steps,
    task_memory: TaskMemory | None = None,
    shared_bytes: float = 0,
) -> Iterator[list[Future[Any]]]:
    """Submit the graph, yield the futures of `keys`, and stop their work on any kind of exit.

    `label` names the work on the dashboard. With `task_memory`, the `steps` pass through the
    memory gate of their worker. `shared_bytes` is the size of the map or model in the graph.
    """
    import dask
    import distributed
    from dask.utils import parse_bytes

    # It is there on purpose, so that it survives the loss of any worker. Users could do nothing
    # about a warning of its size, so it does not count towards the threshold.
    warning_threshold = parse_bytes(dask.config.get(_GRAPH_WARNING_SETTING)) + int(shared_bytes)

    futures: dict[Key, Future[Any]] = {}
    try:
        with (
            distributed.span("rff", label.lower()),
            dask_settings({_GRAPH_WARNING_SETTING: warning_threshold}),
        ):
            _submit(client, graph, set(keys), set(steps), task_memory, futures)
        with _seceded_if_in_task():
            yield [futures[key] for key in keys]
    finally:
        # Once the futures are released, the scheduler drops every task that no client wants.
        # `Client.cancel` would fail on the scheduler, and disconnect the client, if a future has a
        # dependent task without a future of its own.
        for future in futures.values():
            future.release()


def wait(
    client: Client,
    futures: list[Future[Any]],
    on_finished: Callable[[Key], object],
    *,
    release: bool,
) -> None:
    """Wait for all futures, or raise the error of the first that fails. No result is fetched.

    `on_finished` is called with the key of each. With `release`, each is then released.
    """
    from distributed import as_completed

    for future in as_completed(futures, loop=client.loop):
        if future.status != "finished":
            # This raises the task's error.
            future.result()
        on_finished(future.key)
        if release:
            future.release()


def _submit(
    client: Client,
    graph: Graph,
    output_keys: Set[Key],
    step_keys: Set[Key],
    task_memory: TaskMemory | None,
    futures: dict[Key, Future[Any]],
) -> None:
    """Send the graph to the scheduler, whole or in batches.

    The futures of `output_keys` are added to `futures` as they are created, so that the caller can
    release them even if this is interrupted.
    """
    from dask_rff.engine.deferred_graph import deferred_graph

    batches = in_batches(graph)
    if batches is None:
        build = partial(_build_and_prepare, graph, step_keys, output_keys, task_memory)
        new_futures = client.get(deferred_graph(build), list(output_keys), sync=False)
        futures.update(zip(output_keys, new_futures, strict=True))
        return

    for batch in batches:
        keys = [key for key in batch.tasks if key in output_keys or key in batch.needed_later]
        nodes = _prepare_for_workers(batch.tasks, step_keys, set(keys), task_memory)
        # With no timeout, each batch has a lower priority than those before it, so that few
        # partials wait to be merged at any time.
        new_futures = client.get(nodes, keys, sync=False, fifo_timeout=0)
        futures.update(zip(keys, new_futures, strict=True))
        # The scheduler now has every task that needs these results, and keeps them just for those.
        for key in futures.keys() - output_keys - batch.needed_later:
            futures.pop(key).release()


def _build_and_prepare(
    graph: Graph, step_keys: Set[Key], output_keys: Set[Key], task_memory: TaskMemory | None
) -> NodesByKey:
    """Return the tasks of a graph that was sent whole. This runs on the scheduler."""
    return _prepare_for_workers(graph.build(), step_keys, output_keys, task_memory)


def _prepare_for_workers(
    nodes: NodesByKey, step_keys: Set[Key], output_keys: Set[Key], task_memory: TaskMemory | None
) -> NodesByKey:
    """Return the graph with its steps gated on the workers, and handed to them a few at a time.

    The scheduler queues only the tasks that it takes for reads. Tasks on persisted chunks would all
    be assigned at once, and a fast worker's partials would pile up waiting for a slow one's. So the
    steps, and the tasks that depend on no other task, are marked as data producers to be queued.
    """
    from dask.task_spec import Task

    if len(step_keys) >= _MIN_STEPS_TO_INLINE_READS:
        nodes = inline_reads(nodes, step_keys, protected_keys=output_keys)
    if task_memory is None:
        return nodes

    prepared = dict(nodes)
    for key, node in nodes.items():
        if not isinstance(node, Task):
            continue
        if key in step_keys:
            prepared[key] = _as_data_producer(node, run_gated, task_memory, node.func, *node.args)
        elif type(node) is Task and not node.data_producer and _is_root(node, nodes):
            prepared[key] = _as_data_producer(node, node.func, *node.args)
    return prepared


def _as_data_producer(task: Task, function: Callable[..., object], *arguments: object) -> Task:
    """Return a task with the same key and keywords that makes this call, and that Dask queues."""
    from dask.task_spec import Task

    return Task(task.key, function, *arguments, _data_producer=True, **task.kwargs)


def _is_root(task: Task, nodes: NodesByKey) -> bool:
    """Whether a task depends only on constants, and on results that the cluster already holds."""
    return all(_is_precomputed(key, nodes) for key in task.dependencies)


def _is_precomputed(key: Key, nodes: NodesByKey) -> bool:
    """Whether no task of this graph has to run for this key. Aliases are followed."""
    from dask.task_spec import Alias, Task

    node = nodes.get(key)
    if isinstance(node, Alias) and node.target != key:
        return _is_precomputed(node.target, nodes)
    return not isinstance(node, Task)


@contextmanager
def _seceded_if_in_task() -> Iterator[None]:
    """If a task is waiting for tasks that it submitted, give up its thread to them meanwhile.

    Otherwise, tasks that each call `fit` could occupy every thread and wait for ever.
    """
    import distributed
    from distributed.utils import thread_state

    is_in_task = getattr(thread_state, "execution_state", None) is not None
    if not is_in_task or getattr(_secession, "is_active", False):
        yield
        return
    distributed.secede()
    _secession.is_active = True
    try:
        yield
    finally:
        _secession.is_active = False
        distributed.rejoin()
