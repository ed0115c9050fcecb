"""What a fit will cost, and the tables of facts by which plans and summaries show themselves."""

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
    """The cost of a summary and one solve. Made by `plan`, or by a model's `plan` method.

    Attributes
    ----------
    n_samples, n_blocks : int, or None while the lengths of the chunks are unknown
    n_components, block_size : int
    precision : "float64", "float32", "int16" or "int8"
        That of the call that was planned: `gram`, or a model's `fit`. Where "auto" is planned as
        int16 or float32, a fit takes a finer one if its pilot finds that too coarse.
    method : "blas" or "nufft"
        With method="auto", rows that range too far for "nufft" still go through BLAS.
    n_tasks : int
        Tasks that summarise or merge; those that read the input come on top.
    n_passes : int
        Reads of X: the passes, and one before them if a sample or a count of rows is needed.
    n_workers : int
        The cluster's workers now; 0 without one.
    n_threads : int
        Tasks that run at once in one process, which memory may hold below its threads. On a
        cluster, this and `worker_memory` describe the worker that runs fewest.
    worker_memory, driver_memory : int
        Bytes that the pass adds to one worker, and that the solve adds to the driver.
    peak_memory : int
        Bytes of the calling process at its largest, including what it holds already.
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
        kept: int = 0,
    ) -> Self:
        """Return the plan of passes over these rows, between which so many bytes are `kept`."""
        spans, block = dataset.spans(size), size.block_size
        blocks = [-((span.start - span.stop) // block) for span in spans if isinstance(span, slice)]
        return cls(
            n_samples=dataset.n_rows,
            n_components=n_components,
            precision=precision,
            method=method,
            block_size=block,
            n_blocks=sum(blocks) or None,
            n_tasks=2 * len(spans) - 1,
            n_passes=n_passes,
            n_workers=memory.workers,
            n_threads=memory.threads,
            worker_memory=memory.worker + kept // max(memory.workers, 1),
            driver_memory=memory.driver,
            peak_memory=memory.peak + (0 if memory.workers else kept),
        )

    def __repr__(self) -> str:
        return _as_text("Plan", self._facts())

    def _repr_html_(self) -> str:
        return as_html("Plan", self._facts())

    def _facts(self) -> dict[str, str]:
        place = f"on each of {self.n_workers:,} workers" if self.n_workers else "in a process"
        return {
            "rows": _count(self.n_samples),
            "features": f"{self.n_components:,}, {route_text(self.method, self.precision)}",
            "blocks": f"{_count(self.n_blocks)}, of up to {self.block_size:,} rows",
            "tasks": f"{self.n_tasks:,}, {self.n_threads} at once {place}",
            "passes": str(self.n_passes),
            "worker memory": format_bytes(self.worker_memory),
            "driver memory": format_bytes(self.driver_memory),
            "peak memory": f"{format_bytes(self.peak_memory)} in this process",
        }


def _count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def route_text(method: str, precision: str) -> str:
    products = f"products in {precision}"
    return {"blas": products, "nufft": "by NUFFT"}.get(method, f"by NUFFT and {products}")


def _as_text(title: str, facts: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<15}{value}" for name, value in facts.items())])


def as_html(title: str, facts: Mapping[str, str]) -> str:
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{_literal(value)}</td></tr>"
        for name, value in facts.items()
    )
    return f'<table><thead><tr><th colspan="2" {left}>{title}</th></tr></thead>{rows}</table>'


def _literal(text: str) -> str:
    # Notebooks typeset what lies between two dollar signs of one element.
    return escape(text).replace("$", "<span>$</span>")
