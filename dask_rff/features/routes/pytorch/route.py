"""The route of GPUs, which imports PyTorch only once it is taken."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from dask_rff.engine.cluster import on_every_worker
from dask_rff.engine.memory import MemoryNeeds, format_bytes
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.features.routes.base import BackProjector, Projector, Workload
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.features.routes.pytorch.sizes import summary_bytes
from dask_rff.features.transformer import Features
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Precision
from dask_rff.utils.extras import import_extra

# int32 holds the sum of this many squares of int8 cosines.
_INT8_LONGEST_BLOCK = 2**17


@dataclass(frozen=True)
class TorchRoute(BlasRoute):
    device: str
    int8: bool

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        if asked == "int16" or (self.int8 and not isinstance(features, RandomFourierFeatures)):
            raise ValueError(
                f"A GPU has no precision={asked!r} for {type(features).__name__}. Its only "
                "integers are int8, for RandomFourierFeatures. Use precision='auto'."
            )
        is_free = all(on_every_worker(_ask_device, "has_fast_float64", self.device))
        return asked or ("float64" if is_free else None)

    def favours_integers(self) -> bool:
        return False

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        """Faster routes take longer spans, as a task's fixed costs stay the same."""
        best = min(2**26 // n_components, 2**15) // 32 * 32
        block = self.block_size or best
        block = min(block, _INT8_LONGEST_BLOCK) if self.int8 else block
        return TaskSize(block, 2 * min(block, best) * n_folds, 64 * best * n_folds, 2**28, True)

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        # The host holds a square total, dense targets, and two spans on their way to the GPU.
        D, block = work.n_components, self._block_rows(work)
        self._require_room(summary_bytes(work.n_inputs, D, n_outputs + 1, block, precision), D)
        spans = 2 * self.task_size(D).most_bytes
        return MemoryNeeds(buffers=8 * D**2 + 16 * block * n_outputs + spans)

    def _require_room(self, need: int, n_components: int) -> None:
        """Refuse a job if any worker's GPU cannot hold one of its tasks."""
        room = min(on_every_worker(_ask_device, "usable_bytes", self.device), default=need)
        if need > room:
            raise MemoryError(
                f"This job, with n_components={n_components:,}, needs {format_bytes(need)} on "
                f"device={self.device!r}, which has {format_bytes(room)}. Lower n_components or "
                "block_size, or use device='cpu'."
            )

    def accumulator(self, feature_map: FeatureMap, targets: Targets, precision: Precision) -> Any:
        settings = (
            feature_map,
            targets,
            precision,
            self.task_size(feature_map.n_components).block_size,
        )
        return _module("products").TileAccumulator(*settings, device=self.device)

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        settings = feature_map, precision, self.task_size(feature_map.n_components).block_size
        return partial(_module("products").project_on_device, *settings, self.device)

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector:
        settings = feature_map, precision, self.task_size(feature_map.n_components).block_size
        return partial(_module("products").back_project_on_device, *settings, self.device)


def _module(name: str) -> Any:
    user = "device='cuda'"
    import_extra("torch", "torch", user)
    return import_extra(f"dask_rff.features.routes.pytorch.{name}", "torch", user)


def _ask_device(question: str, *arguments: Any) -> Any:
    return getattr(_module("devices"), question)(*arguments)
