"""`Plan`, the predicted cost of a fit, and the two-column tables in which it is displayed.

Every fitting method makes a `Plan` before it reads a row. A *pass* is one visit to every row, a
*span* is the run of consecutive rows that one task handles, and a *block* is the part of a span
whose features are in memory at once. The *driver* is the process that calls `fit`.

`Gram` and the self-tuning models display themselves in notebooks with the same HTML table.

A *method* supplies one family's steps to `fit/pipeline.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Self

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, format_bytes
from dask_rff.engine.spans import TaskSize
from dask_rff.utils.arrays import Precision


@dataclass(frozen=True, repr=False)
class Plan:
    """The predicted cost of a fit: its tasks, passes and memory. Making one reads no rows.

    It is returned by `plan`, and by a model's `plan` method.

    Attributes
    ----------
    n_samples, n_blocks : int or None
        The numbers of rows and of blocks. None while the lengths of the chunks are unknown.
    n_components : int
        The number of features.
    block_size : int
        The most rows whose features a task holds at once.
    precision : "float64", "float32", "int16" or "int8"
        That of the call that was planned: `gram`, or a model's `fit`. Where "auto" is planned as
        int16 or float32, a fit takes a finer one if a trial on its sample finds that too coarse.
    method : "blas" or "nufft"
        Matrix products, or the non-uniform fast Fourier transform. With method="auto", rows that
        span too wide a range for "nufft" still go through BLAS.
    n_tasks : int
        Tasks that summarise or merge; those that read the input come on top.
    n_passes : int
        Reads of X: the passes, and one before them if a sample or a count of rows is needed.
    n_workers : int
        The cluster's workers now; 0 without one.
    n_threads : int
        Tasks that run at once in one process, which may be fewer than its threads if memory is
        short. On a cluster, this and `worker_memory` describe the worker that runs fewest.
    worker_memory, driver_memory : int
        Bytes that the pass adds to one worker, and that the solve adds to the driver.
    peak_memory : int
        Bytes of the calling process at its largest, including what it holds already.
    max_layers_size : int or None
        For a self-tuning model whose table may be longer than its sample, the most bytes that
        its regional layers can add to the model. Otherwise None.
    """

    n_samples: int | None
    n_components: int
    precision: Precision
    method: str
    block_size: int
    n_blocks: int | None
    n_tasks: int
    n_passes: int
    n_workers: int
    n_threads: int
    worker_memory: int
    driver_memory: int
    peak_memory: int
    max_layers_size: int | None = None

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        size: TaskSize,
        memory: Budget,
        n_components: int,
        precision: Precision,
        method: str,
        n_passes: int,
        cached_bytes: int = 0,
    ) -> Self:
        """Return the plan of `n_passes` over the dataset, each of which needs this `memory`.

        `cached_bytes` stay in memory between the passes. They are shared evenly among
        a cluster's workers, or else held by the driver.
        """
        spans = dataset.spans(size)
        # A span is a slice only if the lengths of the chunks are known.
        n_blocks = sum(
            len(range(span.start, span.stop, size.block_size))
            for span in spans
            if isinstance(span, slice)
        )
        cached_per_worker = cached_bytes // max(memory.n_workers, 1)
        cached_on_driver = 0 if memory.n_workers else cached_bytes
        return cls(
            n_samples=dataset.n_rows,
            n_components=n_components,
            precision=precision,
            method=method,
            block_size=size.block_size,
            n_blocks=n_blocks or None,
            # A task for each span, and the inner nodes of a binary tree of merges.
            n_tasks=2 * len(spans) - 1,
            n_passes=n_passes,
            n_workers=memory.n_workers,
            n_threads=memory.n_threads,
            worker_memory=memory.worker_bytes + cached_per_worker,
            driver_memory=memory.driver_bytes,
            peak_memory=memory.peak_bytes + cached_on_driver,
        )

    def __repr__(self) -> str:
        lines = [f"  {label:<15}{text}" for label, text in self._table_rows().items()]
        return "\n".join(["Plan", *lines])

    def _repr_html_(self) -> str:
        return html_table("Plan", self._table_rows())

    def _table_rows(self) -> dict[str, str]:
        """Return the label and the text of each line of the displayed table."""
        place = f"on each of {self.n_workers:,} workers" if self.n_workers else "in a process"
        table = {
            "rows": _format_count(self.n_samples),
            "features": f"{self.n_components:,}, {describe_route(self.method, self.precision)}",
            "blocks": f"{_format_count(self.n_blocks)}, of up to {self.block_size:,} rows",
            "tasks": f"{self.n_tasks:,}, {self.n_threads} at once {place}",
            "passes": str(self.n_passes),
            "worker memory": format_bytes(self.worker_memory),
            "driver memory": format_bytes(self.driver_memory),
            "peak memory": f"{format_bytes(self.peak_memory)} in this process",
        }
        if self.max_layers_size is not None:
            table["layers"] = f"up to {format_bytes(self.max_layers_size)} of the model"
        return table


def _format_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def describe_route(method: str, precision: str) -> str:
    """Describe how the features are summed. Any method but "blas" or "nufft" is a mix of both."""
    if method == "blas":
        return f"products in {precision}"
    if method == "nufft":
        return "by NUFFT"
    return f"by NUFFT and products in {precision}"


def html_table(title: str, facts: Mapping[str, str]) -> str:
    """Return an HTML table with a row for each label and its text. Only `title` is not escaped."""
    style = 'style="text-align: left"'
    header = f'<thead><tr><th colspan="2" {style}>{title}</th></tr></thead>'
    rows = "".join(
        f"<tr><th {style}>{escape(label)}</th><td {style}>{_escape_for_notebook(text)}</td></tr>"
        for label, text in facts.items()
    )
    return f"<table>{header}{rows}</table>"


def _escape_for_notebook(text: str) -> str:
    # Notebooks typeset as mathematics whatever lies between two dollar signs of one element.
    return escape(text).replace("$", "<span>$</span>")
