"""A progress line for work whose length is not known."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from dask_rff.engine.runner import _QUIET_SECONDS, Progress, is_shown


@contextmanager
def counter(progress: Progress, label: str) -> Iterator[Callable[[str], None]]:
    """Show a count of steps, and yield a function to call with a remark on each."""
    delay = _QUIET_SECONDS if progress == "auto" else 0
    with tqdm(desc=label, unit=" passes", delay=delay, disable=not is_shown(progress)) as shown:

        def report(remark: str) -> None:
            shown.set_postfix_str(remark, refresh=False)
            shown.update()

        yield report
