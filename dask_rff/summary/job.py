"""One pass over the rows: its checked arguments, its plan and its run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from dask.system import CPU_COUNT

from dask_rff.accumulate import packed
from dask_rff.accumulate.labels import MOST_FOUND_CLASSES
from dask_rff.accumulate.moments import Moments
from dask_rff.accumulate.nufft.costs import Estimate, most_numbers
from dask_rff.accumulate.nufft.gridded import sums_noise
from dask_rff.accumulate.nufft.lattice import box_for
from dask_rff.accumulate.nufft.summariser import LatticeSummariser
from dask_rff.accumulate.products import Summariser
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Precision, dense
from dask_rff.engine.blas import one_blas_thread
from dask_rff.engine.counting import counted
from dask_rff.engine.inputs import Input, is_lazy
from dask_rff.engine.memory import Budget, Needs, budget
from dask_rff.engine.reduction import reduce_rows
from dask_rff.engine.rows import Rows
from dask_rff.engine.running import Runner
from dask_rff.engine.spans import Grain
from dask_rff.engine.table import Table
from dask_rff.extras import is_installed
from dask_rff.features.base import MIXING_MATRICES, Features, PendingFeatures, map_of
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.summary.checkpoint import Checkpoint
from dask_rff.summary.planning import Plan
from dask_rff.summary.precision import outweighs
from dask_rff.summary.result import Gram
from dask_rff.summary.routes import Options, tensors
from dask_rff.summary.supervision import require_weight

# D×D float64 matrices on the driver: the packed summary, S and a Cholesky factor.
CHOLESKY_MATRICES = 2.5
_ASSUMED_CLASSES = 10

# Takes rows to a partial, and has `merge` for two partials and `finish` for the last.
Accumulator: TypeAlias = Summariser | LatticeSummariser


class Job:
    """Building one and planning it read no rows. `penalty` is the least that will be solved for."""

    def __init__(
        self,
        inputs: Input,
        table: Table,
        features: Any,
        encoding: Encoding,
        options: Options,
        penalty: float = math.inf,
    ) -> None:
        self.inputs, self._given, self._penalty = inputs, table, penalty
        features = RandomFourierFeatures() if features is None else features
        self.table, self.encoding, self.pending = table, encoding, PendingFeatures(features, inputs)
        self.options = options.for_pass(self.pending.features)
        # The summaries among which the rows are dealt.
        self.groups = 1
        self._choices: dict[tuple[Any, ...], bool] = {}

    @property
    def n_outputs(self) -> int | None:
        """P, unless the classes are still to be found."""
        if self.encoding.labels:
            return None if self.encoding.classes is None else len(self.encoding.classes)
        return int(np.prod(self.table.sources["y"].shape[1:]))

    @cached_property
    def outputs_found(self) -> int | None:
        """P, with labels in memory counted, unless there are too many to be classes."""
        y = self.table.sources["y"]
        if self.n_outputs is not None or is_lazy(y):
            return self.n_outputs
        labels = dense(y).ravel()
        count = len(set(labels.tolist()) if labels.dtype == object else np.unique_values(labels))
        return count if count <= MOST_FOUND_CLASSES else None

    @property
    def total_weight(self) -> float:
        """Taking lazy weights to average 1, and 0 while the number of rows is unknown."""
        weights = self.table.sources.get("sample_weight")
        if weights is None or is_lazy(weights) or weights.dtype.kind == "O":
            return self.table.n_rows or 0
        return float(np.nan_to_num(weights.sum(dtype=float), nan=1.0, posinf=1.0, neginf=1.0))

    @property
    def grids(self) -> bool:
        """Whether tasks try the Fourier-sum route. Only they see how far their rows range."""
        known = self.table.n_rows, self.groups, self.options
        if known not in self._choices:
            self._choices[known] = self._should_grid()
        return self._choices[known]

    def _should_grid(self) -> bool:
        if not self.options.may_grid(self.pending.features):
            return False
        if (estimate := self._estimate()) is None:
            return True
        smallest = box_for(np.zeros((1, p := self.table.X.shape[1])), np.ones((p, 1)))
        pays = estimate.n_rows is None or estimate.wins(
            smallest, self.n_outputs or 2, self.encoding.labels
        )
        fine = outweighs(self._penalty, sums_noise(self.total_weight))
        return pays and fine and is_installed("finufft")

    @property
    def grain(self) -> Grain:
        return self.options.grain(self.pending.n_components, grids=self.grids)

    def budget(self, precision: Precision, matrices: float = CHOLESKY_MATRICES) -> Budget:
        """The budget, or a MemoryError, where the driver is to hold `matrices` of D×D."""
        D = self.pending.n_components
        memory = budget(self.table, self.grain, self.needs(precision, matrices))
        if memory.shortfall:
            raise MemoryError(
                f"This job, with n_components={D:,}, {memory.shortfall}. Lower n_components: "
                "memory grows with its square. Very large chunks, blocks or widths also count."
            )
        if D > packed.LARGEST_ORDER:
            raise ValueError(f"n_components must be at most {packed.LARGEST_ORDER:,}, got {D:,}.")
        return memory

    def plan(
        self, precision: Precision, fit_precision: Precision, matrices: float = CHOLESKY_MATRICES
    ) -> Plan:
        table, memory = self.table, self.budget(precision, matrices)
        spans, block, samples = table.spans(self.grain), self.grain.block_size, self.samples
        blocks = [-((span.start - span.stop) // block) for span in spans if isinstance(span, slice)]
        counts = not table.is_counted and (samples or not table.can_be_walked)
        return Plan(
            n_samples=table.n_rows,
            n_components=self.pending.n_components,
            precision=precision,
            method="nufft" if self.grids else "blas",
            block_size=block,
            n_blocks=sum(blocks) or None,
            n_tasks=2 * len(spans) - 1,
            n_passes=1 + samples + counts,
            n_workers=memory.workers,
            n_threads=memory.threads,
            worker_memory=memory.worker,
            driver_memory=memory.driver,
            peak_memory=memory.peak,
            fit_precision=fit_precision,
        )

    @property
    def samples(self) -> bool:
        return self.pending.sample_size > 0

    def needs(self, precision: Precision, matrices: float) -> Needs:
        D, p, P = self.pending.n_components, self.table.X.shape[1], self.outputs_found
        triangle, size, lattice = packed.packed_size(D), np.dtype(precision).itemsize, 0
        responses = 8 * (P or _ASSUMED_CLASSES) * D
        block = min(self.grain.block_size, self.table.n_rows or self.grain.block_size)
        buffers = size * block * D + 20 * min(block * p, 2**24) + 4 * triangle * (size == 4)
        if self.options.uses_torch:
            # A square total, and the integer product's own copy of a block. A GPU holds its block.
            buffers = 8 * D**2 + 16 * block * (P or _ASSUMED_CLASSES)
            buffers += 2 * self.grain.most_bytes if self.options.on_gpu else 2 * block * D
        if self.grids:
            lattice = 8 * most_numbers(D, forced=self.options.method == "nufft")
            # The last term is an FFT, for lattices too far apart to be added.
            buffers = max(buffers, 8 * D**2 + (2 + 2**p) * lattice)
        if self.pending.mixes:
            matrices = max(matrices + 1, MIXING_MATRICES)
        # A map's p×D matrix, a working copy and one in float32.
        shared = 20 * p * D * self.pending.is_kernel
        return Needs(
            partial=8 * triangle + responses + lattice,
            buffers=buffers + 3 * responses,
            driver=matrices * 8 * D**2 + 4 * responses + shared + lattice * 2 ** min(p + 1, 4),
            shared=shared,
            per_row=(48 if self.encoding.labels else 16 * (P or 1)) + 64 * bool(lattice),
        )

    def summariser(self, features: Features, precision: Precision) -> Accumulator:
        settings = map_of(features).raw, self.encoding, precision, self.grain.block_size
        if self.options.uses_torch:
            return tensors("products").TileSummariser(*settings, self.options.device)
        direct = Summariser(*settings)
        return (
            LatticeSummariser(map_of(features), direct, self._estimate()) if self.grids else direct
        )

    def run(
        self,
        features: Features,
        precision: Precision,
        checkpoint: Any = None,
        *,
        may_be_empty: bool = False,
    ) -> Gram:
        if checkpoint is not None:
            self.table = counted(self.table, Runner(self.options.progress))
        summariser, table = self.summariser(features, precision), self.table
        runner = Runner(self.options.progress, self.budget(precision))
        merge: Callable[[Any, Any], Any] = summariser.merge
        if checkpoint is None:
            total = reduce_rows(table, _Summarise(summariser), merge, self.grain, runner, "gram")
        else:
            parts = Checkpoint.open(checkpoint, self._given, table, summariser, self.grain, runner)
            total = parts.reduce(table, _Summarise(summariser), merge, self.grain, runner)
        moments = finished(summariser, total, features)
        if not may_be_empty:
            require_weight(moments.weight)
        return self.result(moments, features, precision)

    def result(self, moments: Moments, features: Features, precision: Precision) -> Gram:
        flat = not self.encoding.labels and self.table.sources["y"].ndim == 1
        precision = precision_of(moments, precision)
        names = None if self.encoding.labels else self.table.outputs
        return Gram(moments, features, precision, self.grain.block_size, flat, names, self.table.X)

    def _estimate(self) -> Estimate | None:
        if self.options.method == "nufft":
            return None
        table, D = self.table, self.pending.n_components
        paired = self.pending.features.variant == "cos_sin"
        return Estimate(
            table.n_rows and table.n_rows / self.groups,
            len(table.spans(self.options.grain(D, self.groups, grids=True))),
            D,
            D // (1 + paired),
            self.options.precision or "float32",
        )


def finished(summariser: Accumulator, total: Any, features: Features) -> Moments:
    """The moments of the map itself, from what the tasks summed."""
    with one_blas_thread:
        moments = summariser.finish(total, min(CPU_COUNT, 4))
    return moments.mixed(map_of(features).mixing)


def precision_of(moments: Moments, products: Precision) -> Precision:
    return "float64" if moments.method == "nufft" else products


@dataclass(frozen=True)
class _Summarise:
    summariser: Accumulator

    def __call__(self, rows: Rows) -> Any:
        return self.summariser(rows.X, rows.y, rows.weights)
