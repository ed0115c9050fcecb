"""The arguments that say how a pass runs, and the accumulator and spans that follow from them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from dask_rff import arguments
from dask_rff.accumulate.nufft import projection
from dask_rff.accumulate.nufft.costs import MOST_INPUTS
from dask_rff.accumulate.products import INT8_LONGEST_BLOCK
from dask_rff.arrays import Array, Matrix, Precision, real_type
from dask_rff.engine.cluster import on_every_worker
from dask_rff.engine.progress import Progress, checked_progress
from dask_rff.engine.spans import Grain
from dask_rff.extras import import_extra
from dask_rff.features.base import Features, map_of
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.warning import warn

METHODS = ("auto", "blas", "nufft")
PRECISIONS = ("auto", "float32", "float64", "int8")


@dataclass(frozen=True)
class Options:
    """Without a precision, it is still to be chosen."""

    block_size: int | None
    precision: Precision | None
    method: str
    device: str
    progress: Progress

    @classmethod
    def checked(
        cls, block_size: Any, precision: Any, method: Any, device: Any, progress: Any
    ) -> Self:
        arguments.choice("precision", precision, PRECISIONS)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<number>'; got {device!r}.")
        return cls(
            None if block_size is None else arguments.integer("block_size", block_size),
            None if precision == "auto" else precision,
            arguments.choice("method", method, METHODS),
            str(device),
            checked_progress(progress),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def uses_torch(self) -> bool:
        return self.on_gpu or self.precision == "int8"

    def for_pass(self, features: Features) -> Self:
        """With the precision that the route implies. Refuses a route that cannot be taken."""
        self.may_grid(features)
        if self.precision == "int8" and not isinstance(features, RandomFourierFeatures):
            raise ValueError(
                f"precision='int8' rounds cosines, so it needs RandomFourierFeatures; got "
                f"{type(features).__name__}. Use precision='auto'."
            )
        free = self.on_gpu and all(on_every_worker(_has_fast_float64, self.device))
        if self.method == "nufft" or (free and self.precision is None):
            return replace(self, precision="float64")
        if self.uses_torch and not self.on_gpu and not all(on_every_worker(_has_fast_int8)):
            warn(
                "This CPU lacks AVX-512 VNNI, without which PyTorch multiplies int8 far more "
                "slowly than float32. Use precision='auto'."
            )
        return self

    def may_grid(self, features: Features) -> bool:
        """Whether the Fourier-sum route is open. If it is forced and is not, that is an error."""
        obstacle = None
        if not isinstance(features, RandomFourierFeatures):
            obstacle = f"needs RandomFourierFeatures; got {type(features).__name__}"
        elif features.n_features_in_ > MOST_INPUTS:
            obstacle = f"takes 1 to {MOST_INPUTS} input dimensions; X has {features.n_features_in_}"
        elif self.uses_torch:
            obstacle = "runs on the CPU in float64, so not with device='cuda' or precision='int8'"
        if self.method == "nufft":
            if obstacle:
                raise ValueError(f"method='nufft' {obstacle}. Use method='auto'.")
            import_extra("finufft", "nufft", "method='nufft'")
        return self.method != "blas" and not obstacle

    def grain(self, n_components: int, groups: int = 1, *, grids: bool = False) -> Grain:
        """Faster routes take longer spans, as a task's fixed costs stay the same."""
        usual = Grain.of(n_components, self.block_size, groups)
        if grids:
            return replace(usual, shortest=max(usual.shortest, 2**15), longest=2**20 * groups)
        if not self.uses_torch:
            return usual
        best = min(2**26 // n_components, 2**15) // 32 * 32 if self.on_gpu else 8192
        block = self.block_size or best
        block = min(block, INT8_LONGEST_BLOCK) if self.precision == "int8" else block
        grain = Grain(block, 2 * min(block, best) * groups, 64 * best * groups)
        return replace(grain, most_bytes=2**28, on_gpu=True) if self.on_gpu else grain

    def projector(
        self, features: Features, precision: Precision
    ) -> Callable[[Matrix, Array], Array]:
        """Z coef' for the raw map. Models fitted in int8 predict from unrounded features."""
        raw, real = map_of(features).raw, real_type(precision)
        route = replace(self, precision=None)
        block_size, may_grid = route.grain(raw.n_components).block_size, route.may_grid(features)
        if self.on_gpu:
            return partial(tensors("products").project, raw, real, block_size, self.device)
        if may_grid:
            return partial(projection.project, raw, real, block_size, self.method == "nufft")
        return partial(raw.project, precision=real, block_size=block_size)


def tensors(module: str) -> Any:
    user = "device='cuda' or precision='int8'"
    import_extra("torch", "torch", user)
    return import_extra(f"dask_rff.accumulate.tensors.{module}", "torch", user)


def _has_fast_int8() -> bool:
    return tensors("devices").has_fast_int8()


def _has_fast_float64(device: str) -> bool:
    return tensors("devices").has_fast_float64(device)
