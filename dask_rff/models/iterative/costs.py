"""What an iterative fit costs, from which follow its sample, its cache and whether to take a Gram.

Costs are floating-point operations for each row, as fixed figures, so that a job makes the same
choices on every machine.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from dask_rff.engine.dataset import row_bytes
from dask_rff.engine.memory import Budget, MemoryNeeds, budget, free_memory
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.opening import is_lazy
from dask_rff.maps.features import MIXING_MATRICES
from dask_rff.maths.descent import MEMORY
from dask_rff.models.iterative.curvature import BLOCK_ROWS, float32_factor_suffices
from dask_rff.routes.base import Route
from dask_rff.summary.job import ASSUMED_CLASSES, Job
from dask_rff.summary.result import Plan
from dask_rff.utils.arrays import Precision

# With a sample of m rows, conjugate gradients take about 6 + 20·D/m passes.
_FEWEST_PASSES, _PASSES_PER_SHORTFALL = 6, 20
# Reading a lazy row's number, and starting a pass, in operations of the same duration.
_READING, _STARTING = 2000, 1e9
_MOST_SAMPLE_BYTES = 2**28
# So that memory stays flat, no more than this is kept between passes in one process.
MOST_KEPT_BYTES = {"features": 2**30, "rows": 2**28}
# Above this order, the factor is float32 where that is safe, even for passes in float64.
_LARGEST_FLOAT64_FACTOR = 4096
_MOST_FACTORS, _MOST_FACTOR_BYTES = 32, 2**30
_ASSUMED_ROWS = 10**7


@dataclass(frozen=True, eq=False)
class Costs:
    """The costs of passes over the rows of this job, in this precision."""

    job: Job
    precision: Precision

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """N, p, D and P."""
        work, P = self.job.workload, self.job.n_outputs or ASSUMED_CLASSES
        P = 1 if self.job.targets.labels and P == 2 else P
        return work.dataset.n_rows or _ASSUMED_ROWS, work.n_inputs, work.n_components, P

    @cached_property
    def route(self) -> Route:
        return replace(self.job.options, method="blas").route(self.job.pending.features)

    @cached_property
    def task_size(self) -> TaskSize:
        # A span's result is small, but a task's fixed cost needs as many rows as a Gram's has.
        return self.route.task_size(self.sizes[2])

    @property
    def factor_type(self) -> Precision:
        D, work = self.sizes[2], self.job.workload
        is_wanted = self.precision == "float32" or D > _LARGEST_FLOAT64_FACTOR
        is_safe = float32_factor_suffices(work.penalty, work.total_weight / D)
        return "float32" if is_wanted and is_safe else "float64"

    @property
    def sample_size(self) -> int:
        """The rows for a preconditioner at which it and the passes together cost least."""
        N, p, D, _ = self.sizes
        best = math.sqrt(_PASSES_PER_SHORTFALL * D * self._pass / self._sampled_row)
        most = min(16 * D + 4096, _MOST_SAMPLE_BYTES / max(8 * p, 1))
        return int(min(N, max(min(best, most), min(2 * D, D + 2048), 4096)))

    @property
    def passes_per_inverse(self) -> float:
        _, p, D, P = self.sizes
        # Features are counted as kept wherever they might be, so that memory changes no result.
        kept = self._feature_bytes <= MOST_KEPT_BYTES["features"]
        each = self._pass * ((60 + 30 * P) / (2 * p + 60 + 12 * P) if kept else 1) + _STARTING
        factors = P if self.has_room_for(P) else 1
        # A row of the sample seldom matters to more than three outputs.
        return (min(factors, 3) * self.sample_size * self._sampled_row + factors * D**3 / 2) / each

    def has_room_for(self, n_factors: int) -> bool:
        """Whether each output may have a factor of its own, which saves most of the passes."""
        size = n_factors * np.dtype(self.factor_type).itemsize * self.sizes[2] ** 2
        return n_factors <= _MOST_FACTORS and size <= _MOST_FACTOR_BYTES

    def favour_gram(self) -> bool:
        """Whether one Gram is the cheapest way to the squared loss."""
        N, p, D, _ = self.sizes
        if self.job.route.name == "nufft" or self.job.options.precision == "int8":
            return True
        passes = _FEWEST_PASSES + _PASSES_PER_SHORTFALL * D / self.sample_size
        reading = N * p * _READING * is_lazy(self.job.dataset.X)
        iterative = passes * (self._pass + reading) + self.sample_size * self._sampled_row
        mixes = self.job.pending.mixes
        return N * D * (D + 2 * p + 60) * (1 + mixes) + 8 * D**3 * mixes < iterative

    def plan(self, max_iter: int) -> Plan:
        """Return the costs as users see them, or raise if the passes cannot run."""
        job, options = self.job, self.job.options
        if options.precision == "int8" or options.method == "nufft":
            raise ValueError(
                "precision='int8' and method='nufft' only make a Gram, which serves the squared "
                "loss where it fits in memory. Use precision='auto' and method='auto'."
            )
        memory, (kept, size), spans = self.budget, self.kept, job.dataset.spans(self.task_size)
        reads = 1 if kept else 1 + max_iter
        return Plan(
            n_samples=job.dataset.n_rows,
            n_components=self.sizes[2],
            precision=self.precision,
            method="blas",
            block_size=self.task_size.block_size,
            n_blocks=job.dataset.n_rows and -(-job.dataset.n_rows // self.task_size.block_size),
            n_tasks=2 * len(spans) - 1,
            n_passes=job.pending.samples + (not job.dataset.is_counted) + reads,
            n_workers=memory.workers,
            n_threads=memory.threads,
            worker_memory=memory.worker + size // max(memory.workers, 1),
            driver_memory=memory.driver,
            peak_memory=memory.peak + (0 if memory.workers else size),
            fit_precision=self.precision,
        )

    @cached_property
    def budget(self) -> Budget:
        """The memory of a pass and of the driver. Raises MemoryError if the job cannot fit."""
        (_, p, D, P), size = self.sizes, np.dtype(self.factor_type).itemsize
        sample, point = self.sample_size * (min(8 * p, self._row_bytes) + 24), 8 * P * (D + 1)
        # A mixing is found before the factor is made, and is then held in both types.
        square = max(8 * MIXING_MATRICES, 8 + 2 * size) if self.job.pending.mixes else size
        square += size * (P - 1) * self.has_room_for(P)
        shared, steps = self.job.map_bytes, (2 * MEMORY + 10) * point
        needs = MemoryNeeds(
            partial=point + sample,
            buffers=4 * point + 8 * 192 * D + 2**23,
            driver=square * D**2 + 20 * BLOCK_ROWS * D + steps + 2 * sample + shared,
            per_row=self._row_bytes + 16 * (1 if self.job.targets.labels else P) + 48,
            shared=shared,
        )
        memory = budget(self.job.dataset, self.task_size, needs)
        if memory.shortfall:
            raise MemoryError(
                f"This job, with n_components={D:,}, {memory.shortfall}. Lower n_components: the "
                "preconditioner grows with its square. Very many outputs also count."
            )
        return memory

    @cached_property
    def kept(self) -> tuple[Literal["features", "rows"] | None, int]:
        """What is kept between passes, and its bytes."""
        (N, _, _, P), memory = self.sizes, self.budget
        rows = N * (self._row_bytes + 8 * (1 if self.job.targets.labels else P) + 8)
        spare = (free_memory() - memory.driver - memory.worker) / 2
        if memory.workers:
            # Kept pieces count as managed memory, which a worker spills if it must.
            spare = math.inf
        processes, on_cpu = max(memory.workers, 1), self.job.options.device == "cpu"
        is_costly = self.job.pending.features._is_costly and on_cpu
        features = self._feature_bytes
        if is_costly and features <= MOST_KEPT_BYTES["features"] and features + rows <= spare:
            return "features", int(features + rows)
        if rows <= min(MOST_KEPT_BYTES["rows"] * processes, spare):
            return "rows", int(rows)
        return None, 0

    @property
    def _row_bytes(self) -> float:
        encoded = self.job.pending.encoder is not None
        return 8 * self.sizes[1] if encoded else row_bytes(self.job.dataset.X)

    @property
    def _feature_bytes(self) -> float:
        return self.sizes[0] * self.sizes[2] * np.dtype(self.precision).itemsize

    @property
    def _pass(self) -> float:
        N, p, D, P = self.sizes
        return N * D * (2 * p + 60 + 12 * P) * (2 if self.precision == "float64" else 1)

    @property
    def _sampled_row(self) -> float:
        _, p, D, _ = self.sizes
        products = D * (3 if self.job.pending.mixes else 1) + 2 * p + 60
        return D * products * (2 if self.factor_type == "float64" else 1)
