"""The frozen plan of the pass that makes one summary, its memory budget, and its run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, MemoryNeeds, budget
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads, one_blas_thread
from dask_rff.inputs.opening import Source, holds_text, is_lazy
from dask_rff.maps.features import MIXING_MATRICES, PendingFeatures, map_of
from dask_rff.maps.identity import IdentityMap
from dask_rff.maths import packed
from dask_rff.maths.moments import Moments
from dask_rff.maths.targets import MOST_FOUND_CLASSES, Targets, check_classes
from dask_rff.routes.base import Route, Workload
from dask_rff.routes.options import Options
from dask_rff.summary.checkpoint import Checkpoint
from dask_rff.summary.result import Gram, Plan
from dask_rff.summary.signs import SignWatcher
from dask_rff.utils.arrays import Precision, dense

# D×D float64 matrices on the driver: the packed summary, S and a Cholesky factor.
CHOLESKY_MATRICES = 2.5
ASSUMED_CLASSES = 10


@dataclass(frozen=True, eq=False)
class Job:
    """Making a job and planning it read no rows. `prepared` then sets its last two fields."""

    dataset: Dataset
    targets: Targets
    pending: PendingFeatures
    options: Options
    # The least penalty that will be solved for, and the summaries among which rows are dealt.
    penalty: float = math.inf
    n_folds: int = 1
    features: Any = None
    precision: Precision | None = None

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        targets: Targets,
        pending: PendingFeatures,
        options: Options,
        penalty: float = math.inf,
    ) -> Self:
        """Refuse a route that cannot be taken, and adopt any precision that the route implies."""
        route = options.route(pending.features)
        precision = route.precision_for(pending.features, options.precision)
        options = replace(options, precision=precision)
        return cls(pending.encoded(dataset), targets, pending, options, penalty)

    @cached_property
    def workload(self) -> Workload:
        dataset, classes = self.dataset, self.targets.classes
        y, weights = dataset.sources["y"], dataset.sources.get("sample_weight")
        P = (classes and len(classes)) if self.targets.labels else math.prod(y.shape[1:])
        # Lazy weights are taken to average 1.
        total: float = dataset.n_rows or 0
        if not (weights is None or is_lazy(weights) or weights.dtype.kind == "O"):
            total = float(np.nan_to_num(weights.sum(dtype=float), nan=1.0, posinf=1.0, neginf=1.0))
        p = dataset.width if dataset.encoding else self.pending.n_inputs
        D = self.pending.spec_for(p).n_components
        return Workload(dataset, p, D, self.targets, P or None, total, self.penalty, self.n_folds)

    @cached_property
    def route(self) -> Route:
        return self.options.route(self.pending.features, self.workload)

    @property
    def task_size(self) -> TaskSize:
        return self.route.task_size(self.workload.n_components)

    @cached_property
    def n_outputs(self) -> int | None:
        """P, with labels in memory counted, unless there are too many to be classes."""
        y = self.dataset.sources["y"]
        if self.workload.n_outputs is not None or is_lazy(y):
            return self.workload.n_outputs
        labels = dense(y).ravel()
        count = len(set(labels.tolist()) if labels.dtype == object else np.unique_values(labels))
        return count if count <= MOST_FOUND_CLASSES else None

    @property
    def map_bytes(self) -> int:
        """What each process holds of a kernel map: its p×D matrix, a copy, and one in float32."""
        work = self.workload
        return 20 * work.n_inputs * work.n_components * self.pending.features._is_costly

    def needs(self, matrices: float) -> MemoryNeeds:
        """Return the bytes for the pass, and for a solve that holds `matrices` of D×D."""
        work, P = self.workload, self.n_outputs or ASSUMED_CLASSES
        own = self.route.memory(work, P, self.precision or self.options.precision or "float32")
        D, targets = work.n_components, 8 * P * work.n_components
        if self.pending.mixes:
            matrices = max(matrices + 1, MIXING_MATRICES)
        # The encoded rows, which the dataset counts too once it knows their width.
        encoded = 8 * work.n_inputs * (self.pending.encoder is not None)
        return MemoryNeeds(
            partial=own.partial + 8 * packed.packed_size(D) + targets,
            buffers=own.buffers + 3 * targets,
            driver=own.driver + matrices * 8 * D**2 + 4 * targets + self.map_bytes,
            per_row=own.per_row + encoded + (48 if self.targets.labels else 16 * P),
            shared=self.map_bytes,
        )

    def budget(self, matrices: float = CHOLESKY_MATRICES) -> Budget:
        """Return the memory budget, or raise MemoryError if the job cannot fit."""
        D = self.workload.n_components
        memory = budget(self.dataset, self.task_size, self.needs(matrices))
        if memory.shortfall:
            raise MemoryError(
                f"This job, with n_components={D:,}, {memory.shortfall}. Lower n_components: "
                "memory grows with its square. Very large chunks, blocks or widths also count."
            )
        if D > packed.LARGEST_ORDER:
            raise ValueError(f"n_components must be at most {packed.LARGEST_ORDER:,}, got {D:,}.")
        return memory

    def plan(self, precision: Precision, matrices: float = CHOLESKY_MATRICES) -> Plan:
        """Return the costs as users see them."""
        dataset, memory = self.dataset, replace(self, precision=precision).budget(matrices)
        spans, block = dataset.spans(self.task_size), self.task_size.block_size
        blocks = [-((span.start - span.stop) // block) for span in spans if isinstance(span, slice)]
        samples = self.pending.samples
        counts = not dataset.is_counted and (samples or not dataset.can_be_walked)
        return Plan(
            n_samples=dataset.n_rows,
            n_components=self.workload.n_components,
            precision=precision,
            method=self.route.name,
            block_size=block,
            n_blocks=sum(blocks) or None,
            n_tasks=2 * len(spans) - 1,
            n_passes=1 + samples + counts,
            n_workers=memory.workers,
            n_threads=memory.threads,
            worker_memory=memory.worker,
            driver_memory=memory.driver,
            peak_memory=memory.peak,
            fit_precision=precision,
        )

    @cached_property
    def accumulator(self) -> SignWatcher:
        assert self.precision is not None
        raw = map_of(self.features).raw
        return SignWatcher(
            self.route.accumulator(raw, self.targets, self.precision),
            watches_x=isinstance(raw, IdentityMap),
            watches_y=not self.targets.labels,
        )

    def run(self, checkpoint: Any = None) -> Gram:
        """Run the pass of a prepared job, through a checkpoint if one is named."""
        if checkpoint is not None and not self.dataset.is_counted:
            dataset = counted(self.dataset, Runner(self.options.progress))
            return replace(self, dataset=dataset).run(checkpoint)
        runner, add = Runner(self.options.progress, self.budget()), self.accumulator
        summarise = partial(_summarise, add)
        plan = Pass("gram", self.dataset, summarise, add.merge, self.task_size, runner, add.absorb)
        if checkpoint is None:
            return self.result(self.finish(run_pass(plan)))
        assert self.precision is not None
        identity = map_of(self.features).raw, self.route.name, self.targets, self.precision
        return self.result(self.finish(Checkpoint.open(checkpoint, plan, add, *identity).run(plan)))

    def finish(self, total: Any) -> Moments:
        """Return the moments of the map itself, from what the tasks summed."""
        with one_blas_thread:
            moments = self.accumulator.finish(total)
        with driver_threads():
            return moments.mixed(map_of(self.features).mixing)

    def result(self, moments: Moments) -> Gram:
        precision = "float64" if moments.method == "nufft" else self.precision
        flat = not self.targets.labels and self.dataset.sources["y"].ndim == 1
        names, block = (
            None if self.targets.labels else self.dataset.outputs,
            self.task_size.block_size,
        )
        assert precision is not None
        feature_map, (negative_x, negative_y) = (
            map_of(self.features),
            self.accumulator.found.tolist(),
        )
        signed = negative_x if isinstance(feature_map, IdentityMap) else feature_map.signed
        source = Dataset({"X": self.dataset.X}, encoding=self.dataset.encoding)
        return Gram(
            moments, self.features, precision, block, flat, names, signed, negative_y, source
        )


def choose_targets(y: Source, classes: Any) -> Targets:
    """Take y as labels if it is text or `classes` is given, and as numbers otherwise."""
    if classes is None and not holds_text(y):
        return Targets(labels=False)
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"Labels must be one column: y should be a 1d array, got shape {y.shape}.")
    found = classes is None or (isinstance(classes, str) and classes == "auto")
    return Targets(labels=True, classes=None if found else check_classes(classes))


def _summarise(accumulator: SignWatcher, rows: Rows) -> Any:
    return accumulator(rows.X, rows.y, rows.weights)
