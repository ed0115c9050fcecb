"""The interface of a route, which is all that passes, checkpoints and models know of one.

A *pass* visits every row once. Each of its tasks takes a *span* of consecutive rows, and works
through it in *blocks* that are small enough for their features Z to be held. The *route* is how a
task computes: by BLAS, by Fourier sums or on a GPU. It supplies three kinds of function:

- an `Accumulator`, which reduces rows to the `Moments` of Z and y (their means and centred
  cross-products), from which ridge and NMF models are solved;
- a `Projector`, for predictions;
- a `BackProjector`, for the gradients of other losses.

There are D features and P outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap, ScoreGradient
from dask_rff.features.transformer import Features
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Matrix, Precision

# Takes rows X and coefficients (Q×D) to the scores Z coef' (n×Q), as `FeatureMap.project` does.
Projector: TypeAlias = Callable[[Matrix, Array], Array]
# Takes rows X, coefficients and the derivative of a loss in the scores to the loss's gradient in
# the coefficients (Q×D), as `FeatureMap.back_project` does.
BackProjector: TypeAlias = Callable[[Matrix, Array, ScoreGradient], Array]


@dataclass(frozen=True)
class Workload:
    """What is known of a fit before any row is read, from which a route estimates its costs."""

    dataset: Dataset
    # p, the number of columns after any encoding.
    n_inputs: int
    # D, the number of features that tasks compute.
    n_components: int
    # Whether y holds labels or numbers.
    targets: Targets
    # P, the number of responses, or None if the classes are still to be found.
    n_outputs: int | None
    # The sum of the sample weights, or an estimate of it.
    total_weight: float
    # The smallest ridge penalty that will be solved for. The smaller, the more accuracy is needed.
    penalty: float
    # The number of cross-validation folds, each of which is summed separately. Otherwise 1.
    n_folds: int


class Accumulator(Protocol):
    """Reduces rows to `Moments` in three steps: summarise each span, merge, and finish.

    A *partial* is the result for some of the rows. Its type is up to the accumulator, and callers
    only hand it back. It must have `to_arrays()` for checkpoints, and a true `__sizeof__` for Dask.
    """

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Any:
        """Return the partial of these rows. Weights of None are all 1."""

    def merge(self, first: Any, second: Any, /) -> Any:
        """Return the partial of the rows of both, and leave the two unchanged."""

    def finish(self, partial: Any, /) -> Moments:
        """Return the moments that the partial of all the rows stands for."""

    def restore(self, arrays: dict[str, Array]) -> Any:
        """Return the partial whose `to_arrays()` a checkpoint stored, or raise KeyError."""


class Route(Protocol):
    """How the tasks of a fit or a prediction compute. `Options.route` chooses one."""

    @property
    def name(self) -> str:
        """The value of the argument `method` that this route stands for: "blas" or "nufft"."""

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        """Return the precision to use when the user has `asked` for one, where None is "auto".

        A result of None leaves the choice to the model. Raise ValueError for a precision in which
        this route cannot compute these features.
        """

    def favours_integers(self) -> bool:
        """Return whether int16 products are faster than float32 ones on every worker."""

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        """Return the number of rows in a block, and the bounds on the number in a span."""

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        """Return the bytes that the route needs beside the moments themselves."""

    def has_free_float64_accuracy(self, feature_map: FeatureMap, sample: Matrix) -> bool:
        """Return whether rows like these are summed to float64's accuracy at no extra cost."""

    def accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> Accumulator:
        """Return what reduces rows to moments, with the products of a block in `precision`."""

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        """Return a picklable function that computes the scores of rows."""

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector:
        """Return a picklable function that computes the gradient of a loss over rows."""
