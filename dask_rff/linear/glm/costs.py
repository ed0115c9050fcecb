"""The memory of a fit by passes, and what it can keep between them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dask_rff.engine.dataset import row_bytes
from dask_rff.engine.memory import Budget, MemoryNeeds, free_memory
from dask_rff.features.transformer import MIXING_MATRICES
from dask_rff.fit.job import ASSUMED_CLASSES, Job
from dask_rff.linear.glm.lbfgs import MEMORY
from dask_rff.linear.glm.preconditioner import BLOCK_ROWS
from dask_rff.linear.glm.schedule import MOST_KEPT_BYTES, Tactics
from dask_rff.utils.arrays import Precision
from dask_rff.utils.caching import cached_property

_ASSUMED_ROWS = 10**7


@dataclass(frozen=True, eq=False)
class Costs:
    """The costs of passes over the rows of this job, in this precision."""

    job: Job
    precision: Precision

    @cached_property
    def tactics(self) -> Tactics:
        job, work, P = self.job, self.job.workload, self.job.n_outputs or ASSUMED_CLASSES
        N, P = work.dataset.n_rows or _ASSUMED_ROWS, 1 if job.targets.labels and P == 2 else P
        sizes = N, work.n_inputs, work.n_components, P, bool(job.spec.mixing_order)
        return Tactics(*sizes, self.precision, job.penalty, work.total_weight)

    @cached_property
    def budget(self) -> Budget:
        """The memory of a pass and of the driver. Raises MemoryError if the job cannot fit."""
        tactics, size = self.tactics, np.dtype(self.tactics.factor_type).itemsize
        p, D, P = tactics.p, tactics.D, tactics.P
        sample, point = tactics.sample_size * (min(8 * p, self._row_bytes) + 24), 8 * P * (D + 1)
        # A mixing is found before the factor is made, and is then held in both types.
        square = max(8 * MIXING_MATRICES, 8 + 2 * size) if tactics.has_mixing else size
        square += size * (P - 1) * tactics.has_room_for(P)
        shared, steps = self.job.map_bytes, (2 * MEMORY + 10) * point
        needs = MemoryNeeds(
            partial=point + sample,
            buffers=4 * point + 8 * 192 * D + 2**23,
            driver=square * D**2 + 20 * BLOCK_ROWS * D + steps + 2 * sample + shared,
            per_row=self._row_bytes + 16 * (1 if self.job.targets.labels else P) + 48,
            shared=shared,
        )
        return self.job.budget(needs)

    @cached_property
    def kept(self) -> tuple[Literal["features", "rows"] | None, int]:
        """What is kept between passes, and its bytes."""
        tactics, memory = self.tactics, self.budget
        rows = tactics.N * (self._row_bytes + 8 * (1 if self.job.targets.labels else tactics.P) + 8)
        # Kept pieces count as managed memory, which a worker spills if it must.
        spare = math.inf if memory.workers else (free_memory() - memory.driver - memory.worker) / 2
        is_costly = self.job.spec.n_weights and self.job.options.device == "cpu"
        features = tactics.feature_bytes
        if is_costly and features <= MOST_KEPT_BYTES["features"] and features + rows <= spare:
            return "features", int(features + rows)
        if rows <= min(MOST_KEPT_BYTES["rows"] * max(memory.workers, 1), spare):
            return "rows", int(rows)
        return None, 0

    @property
    def _row_bytes(self) -> float:
        encoded = self.job.encoder.encoder is not None
        return 8 * self.tactics.p if encoded else row_bytes(self.job.dataset.X)
