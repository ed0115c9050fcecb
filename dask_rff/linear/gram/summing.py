"""The pass that sums a job's rows into a `Gram`: its memory, its tasks and its result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.checkpoints.tree import Checkpoint
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, MemoryNeeds
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import IdentityMap
from dask_rff.features.routes.signs import Signed, SignWatcher
from dask_rff.features.transformer import MIXING_MATRICES
from dask_rff.fit.job import ASSUMED_CLASSES, Job
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import CHOLESKY_MATRICES
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property


@dataclass(frozen=True, eq=False)
class Summing:
    """The memory is known from the start. The rest needs the job's map and precision chosen."""

    job: Job

    def needs(self, matrices: float) -> MemoryNeeds:
        """Return the bytes for the pass, and for a solve that holds `matrices` of D×D."""
        job, work, P = self.job, self.job.workload, self.job.n_outputs or ASSUMED_CLASSES
        own = job.route.memory(work, P, job.precision or job.options.precision or "float32")
        D, targets = work.n_components, 8 * P * work.n_components
        if job.spec.mixing_order:
            matrices = max(matrices + 1, MIXING_MATRICES)
        # The encoded rows, which the dataset counts too once it knows their width.
        encoded = 8 * work.n_inputs * (job.encoder.encoder is not None)
        return MemoryNeeds(
            partial=own.partial + 8 * packed.packed_size(D) + targets,
            buffers=own.buffers + 3 * targets,
            driver=own.driver + matrices * 8 * D**2 + 4 * targets + job.map_bytes,
            per_row=own.per_row + encoded + (48 if job.targets.labels else 16 * P),
            shared=job.map_bytes,
        )

    def budget(self, matrices: float = CHOLESKY_MATRICES) -> Budget:
        memory = self.job.budget(self.needs(matrices))
        if (D := self.job.spec.n_components) > packed.LARGEST_ORDER:
            raise ValueError(f"n_components must be at most {packed.LARGEST_ORDER:,}, got {D:,}.")
        return memory

    @cached_property
    def accumulator(self) -> SignWatcher:
        job, raw = self.job, self.job.feature_map.raw
        assert job.precision is not None
        return SignWatcher(
            job.route.accumulator(raw, job.targets, job.precision),
            watches_x=isinstance(raw, IdentityMap),
            watches_y=not job.targets.labels,
        )

    def run(self) -> tuple[Gram, bool]:
        """Run the pass, through any checkpoint. Return the summary, and whether y had gaps."""
        job, add = self.job, self.accumulator
        if job.checkpoint is not None and not job.dataset.is_counted:
            return Summing(replace(job, dataset=counted(job.dataset, job.runner))).run()
        runner, summarise = Runner(job.options.progress, self.budget()), partial(_summarise, add)
        plan = Pass("gram", job.dataset, summarise, add.merge, job.task_size, runner, add.absorb)
        if job.checkpoint is None:
            total = run_pass(plan)
        else:
            summed = str(job.precision), self._description()
            total = Checkpoint.open(job.checkpoint, plan, add.restore, *summed).run(plan)
        return self.result(self.finish(total), total.negative), bool(total.negative[2])

    def finish(self, total: Signed) -> Moments:
        """Return the moments of the map itself, from what the tasks summed."""
        moments = self.accumulator.finish(total)
        with driver_threads(self.job.spec.mixing_order):
            return moments.mixed(self.job.feature_map.mixing)

    def result(self, moments: Moments, negative: Array) -> Gram:
        """`negative` says whether X, and whether y, held a negative value."""
        job, targets = self.job, self.job.fitted_targets
        precision = "float64" if moments.method == "nufft" else job.precision
        assert precision is not None
        signs = job.feature_map.signed or bool(negative[0]), bool(negative[1])
        shape = job.task_size.block_size, targets.flat, targets.names
        source = Dataset({"X": job.dataset.X}, encoding=job.dataset.encoding)
        return Gram(moments, job.features, precision, *shape, *signs, None, source)

    def _description(self) -> dict[str, Any]:
        job, targets = self.job, self.job.targets
        encoding = () if job.dataset.encoding is None else job.dataset.encoding.definition()
        return {
            "features": digest(*job.feature_map.raw.definition(), *encoding),
            "method": job.route.name,
            "classes": [targets.labels, targets.classes and list(map(repr, targets.classes))],
        }


def _summarise(accumulator: SignWatcher, rows: Rows) -> Signed:
    return accumulator(rows.X, rows.y, rows.weights)
