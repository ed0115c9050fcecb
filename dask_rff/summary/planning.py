"""What a job will cost, as users see it."""

from dataclasses import dataclass

from dask_rff.arrays import Precision
from dask_rff.engine.memory import format_bytes
from dask_rff.summary.display import as_html, as_text, route


@dataclass(frozen=True, repr=False)
class Plan:
    """The cost of a summary and one solve. Made by `plan`, or by a model's `plan` method.

    Attributes
    ----------
    n_samples, n_blocks : int, or None while the lengths of the chunks are unknown
    n_components, block_size : int
    precision : "float32", "float64" or "int8"
        That of the call that was planned: `gram`, or a model's `fit`.
    fit_precision : "float32", "float64" or "int8"
        That of a model's `fit`, whose "auto" differs from `gram`'s. Where "auto" is planned as
        float32, the fit still takes float64 if its pilot finds the penalty too small.
    method : "blas" or "nufft"
        With method="auto", rows that range too far for "nufft" still go through BLAS.
    n_tasks : int
        Tasks that summarise or merge; those that read the input come on top.
    n_passes : int
        Reads of X: the summary, a sample if the map needs one, and a count if that needs one.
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
    fit_precision: Precision | None = None

    def __repr__(self) -> str:
        return as_text("Plan", self._facts())

    def _repr_html_(self) -> str:
        return as_html("Plan", self._facts())

    def _facts(self) -> dict[str, str]:
        place = f"on each of {self.n_workers:,} workers" if self.n_workers else "in a process"
        differs = self.fit_precision not in (None, self.precision)
        other = f" (a model's fit: {self.fit_precision})" if differs else ""
        return {
            "rows": _count(self.n_samples),
            "features": f"{self.n_components:,}, {route(self.method, self.precision)}{other}",
            "blocks": f"{_count(self.n_blocks)}, of up to {self.block_size:,} rows",
            "tasks": f"{self.n_tasks:,}, {self.n_threads} at once {place}",
            "passes": str(self.n_passes),
            "worker memory": format_bytes(self.worker_memory),
            "driver memory": format_bytes(self.driver_memory),
            "peak memory": f"{format_bytes(self.peak_memory)} in this process",
        }


def _count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"
