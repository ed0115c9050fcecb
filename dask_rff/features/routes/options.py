"""The arguments that say how a pass runs, and the route that follows from them."""

import re
from dataclasses import dataclass
from typing import Any, Self

from dask_rff.engine.runner import Progress, checked_progress
from dask_rff.features.routes.base import Route, Workload
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.features.routes.fourier_sums.route import FourierSumRoute
from dask_rff.features.routes.pytorch.route import TorchRoute
from dask_rff.features.transformer import Features
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Precision

METHODS = ("auto", "blas", "nufft")
PRECISIONS = ("auto", *ROUNDINGS)


@dataclass(frozen=True)
class Options:
    """The checked arguments of a pass. A precision of None is "auto", and is chosen later."""

    block_size: int | None = None
    precision: Precision | None = None
    method: str = "auto"
    device: str = "cpu"
    progress: Progress = False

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

    def route(self, features: Features, work: Workload | None = None) -> Route:
        """Return the route for a pass with this workload. With none, it is for predictions."""
        on_gpu, bits = self.device != "cpu", ROUNDINGS[self.precision or "float64"].bits
        if self.method != "blas":
            sums = FourierSumRoute(self.block_size, forced=self.method == "nufft")
            if chosen := sums.offer(features, on_gpu or bits > 0, work, self.precision):
                return chosen
        if on_gpu:
            return TorchRoute(self.block_size, self.device, self.precision == "int8")
        return BlasRoute(self.block_size)
