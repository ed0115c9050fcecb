"""The arguments of a model that say how its passes over the rows run, and the route they select.

A *route* is how a task computes (see `base.py`). Estimators and `gram` validate their arguments
into an `Options`, and a fit or a prediction then asks that for its route.

D is the number of features.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

from dask_rff.engine.runner import Progress, checked_progress
from dask_rff.features.routes.base import Route, Workload
from dask_rff.features.routes.blas import BlasRoute
from dask_rff.features.routes.fourier_sums.route import choose_fourier_sums
from dask_rff.features.routes.pytorch.route import TorchRoute
from dask_rff.features.transformer import Features
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Precision
from dask_rff.utils.choices import METHODS, PRECISIONS


@dataclass(frozen=True)
class Options:
    """The validated arguments of these names, which most models and `gram` share."""

    # The rows whose features a task holds at once, or None for a default that suits D.
    block_size: int | None = None
    # The type of the products within a block. None is "auto", which is settled later.
    precision: Precision | None = None
    # One of METHODS.
    method: str = "auto"
    # "cpu", "cuda" or "cuda:<number>".
    device: str = "cpu"
    progress: Progress = False

    @classmethod
    def checked(
        cls, block_size: Any, precision: Any, method: Any, device: Any, progress: Any
    ) -> Self:
        """Validate a user's arguments. Raise ValueError or TypeError for the first bad one."""
        arguments.choice("precision", precision, PRECISIONS)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<number>'; got {device!r}.")
        return cls(
            block_size=None if block_size is None else arguments.integer("block_size", block_size),
            precision=None if precision == "auto" else precision,
            method=arguments.choice("method", method, METHODS),
            device=str(device),
            progress=checked_progress(progress),
        )

    def route(self, features: Features, work: Workload | None = None) -> Route:
        """Return the route for a fit with this workload, or for predictions if there is none.

        Fourier sums come first, if they are asked for, or are possible and may be faster. Otherwise
        the device decides.
        """
        on_gpu = self.device != "cpu"
        if self.method != "blas":
            fourier_sums = choose_fourier_sums(
                features,
                work,
                block_size=self.block_size,
                precision=self.precision,
                on_gpu=on_gpu,
                forced=self.method == "nufft",
            )
            if fourier_sums is not None:
                return fourier_sums
        if on_gpu:
            return TorchRoute(self.block_size, self.device, int8=self.precision == "int8")
        return BlasRoute(self.block_size)
