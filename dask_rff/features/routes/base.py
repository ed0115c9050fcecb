"""The interface of a route, which is all that passes, checkpoints and models know of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap, Slope
from dask_rff.features.transformer import Features
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Matrix, Precision

# Takes rows and coefficients (Q×D) to Z coef'.
Projector: TypeAlias = Callable[[Matrix, Array], Array]
# Takes rows, coefficients and the slope of a loss to its gradient, as `FeatureMap.back_project`.
BackProjector: TypeAlias = Callable[[Matrix, Array, Slope], Array]


@dataclass(frozen=True)
class Workload:
    """What a route may know of a job before any row is read."""

    dataset: Dataset
    n_inputs: int
    n_components: int
    targets: Targets
    # P, unless the classes are still to be found.
    n_outputs: int | None
    total_weight: float
    # The least penalty that will be solved for.
    penalty: float
    # The number of summaries among which the rows are dealt.
    n_folds: int


class Accumulator(Protocol):
    """Takes rows to a partial result of its own kind, and the last of these to moments."""

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Any: ...

    def merge(self, first: Any, second: Any, /) -> Any: ...

    def finish(self, partial: Any) -> Moments: ...

    def restore(self, arrays: dict[str, Array]) -> Any:
        """Return the partial whose `to_arrays()` a checkpoint stored, or raise KeyError."""


class Route(Protocol):
    """How tasks compute. `Options.route` chooses one."""

    @property
    def name(self) -> str: ...

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        """Return the precision that this route implies, if any. Refuse what it cannot compute."""

    def favours_integers(self) -> bool:
        """Whether int16 is faster here than float32."""

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize: ...

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        """Return the bytes that the route needs beside the moments themselves."""

    def is_exact(self, feature_map: FeatureMap, sample: Matrix) -> bool:
        """Whether rows like these are summed to float64's accuracy at no extra cost."""

    def accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> Accumulator: ...

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector: ...

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector: ...
