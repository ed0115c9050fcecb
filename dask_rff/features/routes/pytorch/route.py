"""The route of GPUs: its precision, its task sizes and its check of memory.

A *route* is how a task computes (see `routes/base.py`). `Options.route` returns this one for
device="cuda". The computing is in `products.py`, which is imported only on first use, so that the
library works without PyTorch.

The process that calls `fit` may have no GPU itself, so questions about the device are put to every
worker.

A *span* is the consecutive rows that one task processes.
"""

from dataclasses import dataclass
from functools import partial
from types import ModuleType

from dask_rff.engine.cluster import on_every_worker
from dask_rff.engine.memory import MemoryNeeds, format_bytes
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.features.routes.base import Accumulator, BackProjector, Projector, Workload
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.features.routes.pytorch.sizes import SIZE_MULTIPLE, cross_product_bytes
from dask_rff.features.transformer import Features
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Precision
from dask_rff.utils.imports import import_extra

# int32 holds the sum of this many products of int8 features, since 2¹⁷·127² < 2³¹.
_MAX_INT8_BLOCK_ROWS = 2**17
# By default, a block of rows has about this many feature values. A heuristic.
_BLOCK_VALUES = 2**26
# The most rows in a default block. A heuristic.
_MAX_BLOCK_ROWS = 2**15
# The fewest and the most blocks in the span of rows that one task takes. With blocks this large,
# spans are longer than on the CPU, as they must be to outweigh a task's fixed costs. Heuristics.
_MIN_BLOCKS_PER_SPAN = 2
_MAX_BLOCKS_PER_SPAN = 64
# The most bytes of input in one span. A heuristic.
_MAX_SPAN_BYTES = 2**28


@dataclass(frozen=True)
class TorchRoute(BlasRoute):
    """The `Route` that computes with PyTorch. That protocol documents the methods."""

    # "cuda" or "cuda:<number>".
    device: str
    # Whether the user has asked for precision="int8".
    int8: bool

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        if asked == "int16" or (self.int8 and not isinstance(features, RandomFourierFeatures)):
            raise ValueError(
                f"A GPU has no precision={asked!r} for {type(features).__name__}. Its only "
                "integers are int8, for RandomFourierFeatures. Use precision='auto'."
            )
        # This is asked whatever the precision, since it also checks that every worker has the GPU.
        float64_is_fast = all(on_every_worker(_has_fast_float64, self.device))
        if asked is None and float64_is_fast:
            return "float64"
        return asked

    def favours_integers(self) -> bool:
        return False

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        default_rows = min(_BLOCK_VALUES // n_components, _MAX_BLOCK_ROWS)
        default_rows -= default_rows % SIZE_MULTIPLE
        block_size = self.block_size or default_rows
        if self.int8:
            block_size = min(block_size, _MAX_INT8_BLOCK_ROWS)
        return TaskSize(
            block_size=block_size,
            min_rows=_MIN_BLOCKS_PER_SPAN * min(block_size, default_rows) * n_folds,
            max_rows=_MAX_BLOCKS_PER_SPAN * default_rows * n_folds,
            max_bytes=_MAX_SPAN_BYTES,
            on_gpu=True,
        )

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        """Return what a task needs on the host. Raise MemoryError if it cannot fit on a GPU."""
        D = work.n_components
        block_rows = self._rows_per_block(work)
        # The responses have one more column, of ones.
        gpu_bytes = cross_product_bytes(work.n_inputs, D, n_outputs + 1, block_rows, precision)
        self._require_gpu_memory(gpu_bytes, D)

        square_total_bytes = 8 * D**2
        dense_response_bytes = 16 * block_rows * n_outputs
        # Two spans may be on their way to the GPU.
        span_bytes = 2 * _MAX_SPAN_BYTES
        return MemoryNeeds(buffers=square_total_bytes + dense_response_bytes + span_bytes)

    def _require_gpu_memory(self, task_bytes: int, n_components: int) -> None:
        """Raise MemoryError if any worker's GPU cannot hold one task."""
        available = min(on_every_worker(_usable_bytes, self.device), default=task_bytes)
        if task_bytes > available:
            raise MemoryError(
                f"This job, with n_components={n_components:,}, needs {format_bytes(task_bytes)} "
                f"on device={self.device!r}, which has {format_bytes(available)}. Lower "
                "n_components or block_size, or use device='cpu'."
            )

    def accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> Accumulator:
        block_size = self.task_size(feature_map.n_components).block_size
        products = _import_with_torch("products")
        return products.TorchAccumulator(
            feature_map, targets, precision, block_size, device=self.device
        )

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        block_size = self.task_size(feature_map.n_components).block_size
        project = _import_with_torch("products").project_on_device
        return partial(project, feature_map, precision, block_size, self.device)

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector:
        block_size = self.task_size(feature_map.n_components).block_size
        back_project = _import_with_torch("products").back_project_on_device
        return partial(back_project, feature_map, precision, block_size, self.device)


def _import_with_torch(name: str) -> ModuleType:
    """Import a module of this package that needs PyTorch, or say how to install that."""
    needed_by = "device='cuda'"
    import_extra("torch", "torch", needed_by)
    return import_extra(f"dask_rff.features.routes.pytorch.{name}", "torch", needed_by)


def _has_fast_float64(device: str) -> bool:
    """Run `devices.has_fast_float64` in the calling process, which may be a worker."""
    return _import_with_torch("devices").has_fast_float64(device)


def _usable_bytes(device: str) -> float:
    """Run `devices.usable_bytes` in the calling process, which may be a worker."""
    return _import_with_torch("devices").usable_bytes(device)
