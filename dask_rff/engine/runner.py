"""Running a graph on whichever Dask scheduler is active, with a progress bar.

Every pass, sample and write goes through `Runner.run`. A *step* is a task that does the main work
on one span of consecutive rows. The progress bar advances as steps finish.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from tqdm import tqdm

from dask_rff.engine.cluster import active_client, submitted, wait
from dask_rff.engine.graph import Graph, Node, Steps
from dask_rff.engine.memory import Budget
from dask_rff.engine.threads import n_task_threads
from dask_rff.utils import arguments
from dask_rff.utils.arrays import row_slices
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    from dask.task_spec import Task
    from dask.typing import Key
    from distributed import Client

# Whether to show progress bars. "auto" shows them for slow work, in a terminal or a notebook.
Progress: TypeAlias = bool | Literal["auto"]

# With progress="auto", a bar appears only after this many seconds. A heuristic.
_AUTO_DELAY_SECONDS = 2.0
# The most tasks that are added to a graph only to report progress from a cluster. A heuristic.
_MAX_PROGRESS_MARKERS = 1000


@dataclass(frozen=True)
class Runner:
    """The settings with which graphs are run."""

    progress: Progress = False
    # Limits how many steps run at the same time. Without it, every thread may run one.
    budget: Budget | None = None

    def quieter(self) -> Runner:
        """Return a runner for secondary work, whose bar appears only if the work is slow."""
        return replace(self, progress="auto" if self.progress else False)

    @property
    def shared_bytes(self) -> float:
        """What every task needs, and so is in the graph: a feature map, or a model's layer."""
        return self.budget.task_memory.shared if self.budget else 0

    def run(self, graph: Graph, key: Key, label: str, steps: Steps) -> Any:
        """Compute and return the value of `key`, with a bar titled `label` that follows `steps`."""
        import dask.core
        import dask.threaded
        from dask.delayed import Delayed

        client = active_client()
        if client is not None:
            return self._run_on_cluster(client, graph, key, label, steps)

        if len(steps) == 1 and not graph.inputs and self.progress is not True:
            # One span in memory gains nothing from a scheduler, which would cost milliseconds.
            return dask.core.get(graph.build(), [key])[0]

        with self._private_thread_pool() as pool, self._local_progress(label, steps):
            result = Delayed(key, graph.build())
            return result.compute() if pool is None else result.compute(pool=pool)

    def _run_on_cluster(
        self, client: Client, graph: Graph, key: Key, label: str, steps: Steps
    ) -> Any:
        """Submit the graph, follow its progress, and fetch the value of `key`."""
        markers, marker_rows = _progress_markers(steps if _shows_progress(self.progress) else {})
        tasks: list[Node] = []
        for task in graph.tasks:
            tasks.append(task)
            # A marker comes right after its step, so that both are sent in the same batch.
            if task.key in markers:
                tasks.append(markers[task.key])
        graph = replace(graph, tasks=tasks)
        task_memory = self.budget.task_memory if self.budget else None

        with (
            submitted(
                client, graph, [key, *marker_rows], label, steps, task_memory, self.shared_bytes
            ) as futures,
            progress_bar(self.progress, label, marker_rows) as on_finished,
        ):
            result_future, *marker_futures = futures
            # If a finished marker were kept and its worker died, its step would be run again.
            wait(client, marker_futures, on_finished, release=True)
            return result_future.result()

    @contextmanager
    def _private_thread_pool(self) -> Iterator[Executor | None]:
        """Yield a thread pool for one run, or None if the user chose a scheduler or pool.

        Dask's shared pool would keep running tasks after an error, and they might still be writing
        files. A private pool can be shut down.
        """
        import dask.core
        import dask.threaded
        from dask.base import get_scheduler

        uses_threads = get_scheduler() in (None, dask.threaded.get)
        if not uses_threads or dask.config.get("pool", None):
            yield None
            return

        n_threads = self.budget.n_threads if self.budget else n_task_threads()
        pool = dask.threaded.ContextAwareThreadPoolExecutor(n_threads)
        try:
            yield pool
        except Exception:
            # An error waits for the running tasks. An interrupt is no `Exception`, and does not.
            pool.shutdown(wait=True, cancel_futures=True)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _local_progress(self, label: str, steps: Steps) -> Iterator[None]:
        """Show a progress bar, if one is wanted, that Dask's local schedulers advance."""
        from dask.callbacks import Callback

        if not _shows_progress(self.progress):
            yield
            return
        with (
            progress_bar(self.progress, label, steps) as on_finished,
            Callback(posttask=lambda key, *_: on_finished(key)),
        ):
            yield


def checked_progress(progress: object) -> Progress:
    """Return the user's `progress` argument, or raise if it is not "auto", True or False."""
    return arguments.choice("progress", progress, ("auto", True, False))


@contextmanager
def progress_bar(progress: Progress, label: str, steps: Steps) -> Iterator[Callable[[Key], object]]:
    """Show a progress bar, and yield a function to call with the key of each finished task.

    The bar counts rows if every step knows its number of rows, and otherwise steps.
    """
    counts_rows = None not in steps.values()
    if counts_rows:
        increments = {key: n_rows or 0 for key, n_rows in steps.items()}
    else:
        increments = dict.fromkeys(steps, 1)
    unit = " rows" if counts_rows else " steps"
    total = sum(increments.values())
    with _new_bar(progress, label, unit, total=total, unit_scale=counts_rows) as bar:
        yield lambda key: bar.update(increments.get(key, 0))


@contextmanager
def pass_counter(
    progress: Progress, label: str, unit: str = " passes"
) -> Iterator[Callable[[str], None]]:
    """Show a count of passes whose total is unknown, as for an iterative solver.

    Yields a function to call after each pass, with a remark to display, such as the current loss.
    """
    with _new_bar(progress, label, unit) as bar:

        def report_pass(remark: str) -> None:
            bar.set_postfix_str(remark, refresh=False)
            bar.update()

        yield report_pass


def _new_bar(
    progress: Progress, label: str, unit: str, total: int | None = None, unit_scale: bool = False
) -> tqdm[NoReturn]:
    """Return a tqdm bar, which is disabled if progress is not to be shown."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit_scale,
        delay=_AUTO_DELAY_SECONDS if progress == "auto" else 0,
        disable=not _shows_progress(progress),
        # A notebook displays standard error as if it were a warning.
        file=sys.stdout if _in_notebook() else sys.stderr,
    )


def _shows_progress(progress: Progress) -> bool:
    """Whether bars are shown. With "auto" they are if someone is likely to be watching."""
    if progress != "auto":
        return progress
    return _in_notebook() or bool(sys.stderr and sys.stderr.isatty())


def _in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython is not imported to find out."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _progress_markers(steps: Steps) -> tuple[dict[Key, Task], Steps]:
    """Return marker tasks by the key of their step, and the rows that each marker stands for.

    A marker does nothing but finish just after its step. On a cluster the progress bar follows
    futures of markers, because a future of the step itself would keep its large result in memory.
    If there are very many steps, one marker stands for a group of consecutive ones.
    """
    from dask.task_spec import Task, TaskRef

    name = task_name("progress")
    step_keys = list(steps)
    steps_per_marker = 1 + len(step_keys) // _MAX_PROGRESS_MARKERS
    markers: dict[Key, Task] = {}
    marker_rows: dict[Key, int | None] = {}
    for index, group in enumerate(row_slices(len(step_keys), steps_per_marker)):
        first_step = step_keys[group.start]
        marker = Task((name, index), _discard, TaskRef(first_step))
        markers[first_step] = marker
        row_counts = [steps[key] for key in step_keys[group]]
        marker_rows[marker.key] = None if None in row_counts else sum(filter(None, row_counts))
    return markers, marker_rows


def _discard(_result: object) -> None:
    pass
