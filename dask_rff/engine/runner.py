"""Running a graph on the active scheduler, with a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import dask.core
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from distributed import Client
from tqdm import tqdm

from dask_rff.engine.cluster import active_client, submitted, wait
from dask_rff.engine.graph import Graph, Steps
from dask_rff.engine.memory import Budget
from dask_rff.utils import arguments
from dask_rff.utils.arrays import row_slices
from dask_rff.utils.keys import task_name

Progress: TypeAlias = bool | Literal["auto"]

# With progress="auto", a bar appears only after this long.
_QUIET_SECONDS = 2.0
_MOST_FOLLOWERS = 1000


def checked_progress(progress: Any) -> Progress:
    return arguments.choice("progress", progress, ("auto", True, False))


def is_shown(progress: Progress) -> bool:
    if progress != "auto":
        return progress
    return _in_notebook() or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def bar(progress: Progress, label: str, steps: Steps) -> Iterator[Callable[[Any], object]]:
    """Show a progress bar, and yield a function to call with the key of each finished task."""
    in_rows = None not in steps.values()
    sizes = {key: (rows or 0) if in_rows else 1 for key, rows in steps.items()}
    total, unit = sum(sizes.values()), " rows" if in_rows else " steps"
    with _line(progress, label, total=total, unit=unit, unit_scale=in_rows) as shown:
        yield lambda key: shown.update(sizes.get(key, 0))


@contextmanager
def counter(progress: Progress, label: str) -> Iterator[Callable[[str], None]]:
    """Count an unknown number of passes, and yield a function to call with a remark on each."""
    with _line(progress, label, unit=" passes") as shown:

        def report(remark: str) -> None:
            shown.set_postfix_str(remark, refresh=False)
            shown.update()

        yield report


def _line(progress: Progress, label: str, **options: Any) -> Any:
    return tqdm(
        desc=label,
        delay=_QUIET_SECONDS if progress == "auto" else 0,
        disable=not is_shown(progress),
        # A notebook paints standard error as a warning.
        file=sys.stdout if _in_notebook() else sys.stderr,
        **options,
    )


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@dataclass(frozen=True)
class Runner:
    """How to run a graph. A `budget` bounds how many of its steps run at once."""

    progress: Progress = False
    budget: Budget | None = None

    def quieter(self) -> "Runner":
        """Return the runner of a side job, whose bar shows only if it turns out to be long."""
        return replace(self, progress=self.progress and "auto")

    def run(self, graph: Graph, key: Any, label: str, steps: Steps) -> Any:
        """Compute and return the value of `key`, with a progress bar that follows `steps`."""
        if (client := active_client()) is not None:
            return self._run_on(client, graph, key, label, steps)
        if len(steps) == 1 and not graph.inputs and self.progress is not True:
            # One span in memory gains nothing from a scheduler, which would cost milliseconds.
            return dask.core.get(graph.build(), [key])[0]
        with self._pool() as options, self._following(label, steps):
            return Delayed(key, graph.build()).compute(**options)

    def _run_on(self, client: Client, graph: Graph, key: Any, label: str, steps: Steps) -> Any:
        followers, sizes = _followers(steps if is_shown(self.progress) else {})
        # Each follower comes right after its step, so that both are sent in the same batch.
        tasks = [
            t for task in graph.tasks for t in (task, followers.get(task.key)) if t is not None
        ]
        graph, load = replace(graph, tasks=tasks), self.budget.load if self.budget else None
        with (
            submitted(client, graph, [key, *sizes], label, steps, load) as (final, *futures),
            bar(self.progress, label, sizes) as done,
        ):
            # A follower that was kept would have its step run again if its worker died.
            wait(client, futures, done, release=True)
            return final.result()

    @contextmanager
    def _pool(self) -> Iterator[dict[str, Any]]:
        """Give the run its own threads, so that after an error no task is left writing files."""
        if get_scheduler() not in (None, dask.threaded.get) or dask.config.get("pool", None):
            yield {}
            return
        size = self.budget.threads if self.budget else dask.config.get("num_workers", None)
        pool = dask.threaded.ContextAwareThreadPoolExecutor(size or CPU_COUNT)
        try:
            yield {"pool": pool}
        except Exception:
            pool.shutdown(cancel_futures=True)
            raise
        finally:
            # An interrupt does not wait.
            pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _following(self, label: str, steps: Steps) -> Iterator[None]:
        if not is_shown(self.progress):
            yield
            return
        with bar(self.progress, label, steps) as done, Callback(posttask=lambda k, *_: done(k)):
            yield


def _followers(steps: Steps) -> tuple[dict[Any, Task], Steps]:
    """Return tiny tasks by the steps after which they finish, and the rows that each stands for.

    A progress bar follows these, since a future for a step would keep its partial in memory.
    Among very many steps, each follows one and stands for its neighbours too.
    """
    name, keys = task_name("progress"), list(steps)
    tasks: dict[Any, Task] = {}
    sizes = {}
    for group in row_slices(len(keys), 1 + len(keys) // _MOST_FOLLOWERS):
        step = keys[group.start]
        tasks[step] = Task((name, len(tasks)), _ignore, TaskRef(step))
        rows = [steps[key] for key in keys[group]]
        sizes[tasks[step].key] = None if None in rows else sum(filter(None, rows))
    return tasks, sizes


def _ignore(_: object) -> None:
    pass
