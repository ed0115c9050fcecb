"""What a graph needs on `distributed`: queuing, spans, and nothing left behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import dask
import distributed
from dask.base import get_scheduler
from dask.task_spec import Alias, Task
from dask.utils import parse_bytes
from distributed import Client, as_completed, get_worker, span

from dask_rff.engine.admission import Load, admitted
from dask_rff.engine.graph import Graph, deferred
from dask_rff.engine.progress import Steps
from dask_rff.warning import CallSite

_GRAPH_WARNING = "distributed.admin.large-graph-warning-threshold"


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


def _bounded(whole: Graph, steps: list[Any], load: Load) -> dict[Any, Any]:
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
    return graph | roots | {key: queued(graph[key], admitted, load) for key in steps}


@contextmanager
def submitted(
    client: Client,
    graph: Graph,
    keys: list[Any],
    label: str,
    steps: Steps,
    load: Load | None = None,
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
