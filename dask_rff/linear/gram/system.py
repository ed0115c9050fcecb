"""What a solver on a summary is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from dask_rff.numerics.equations import Equations
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.trials import Trial
from dask_rff.utils.arrays import Array, Precision

# The D×D float64 matrices that a solve holds: the packed summary, S and a Cholesky factor; or with
# eigenvectors, those and LAPACK's room for them.
CHOLESKY_MATRICES, SPECTRAL_MATRICES = 2.5, 4.5


@dataclass(frozen=True, eq=False)
class System:
    """The equations of some rows: about their means, for a model with an intercept."""

    moments: Moments
    precision: Precision
    equations: Equations
    # The solution of nearly the same equations, and what takes a remark on each step of a solve.
    start: "Solved | None" = None
    report: Callable[[str], None] = lambda remark: None

    @classmethod
    def of(
        cls, moments: Moments, precision: Precision, *, centred: bool, shared: bool = False
    ) -> "System":
        if centred:
            sums = moments.centred_products(), moments.yz, moments.yy
        else:
            sums = moments.feature_products(), moments.cross_products(), moments.response_squares()
        return cls(moments, precision, Equations(*sums, moments.noise, shared))


@dataclass(frozen=True, eq=False)
class Solved:
    """The outputs z(x) coef' + intercept, and whether the summary was too coarse to give them."""

    coef: Array
    intercept: Array
    inexact_coef: bool = False
    # Whether the model reports residuals, and they are lost in rounding.
    inexact_residuals: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    # What to warn of, if the solver did not converge.
    unconverged: str | None = None


class Solver(Protocol):
    """A model's checked settings."""

    @property
    def penalty(self) -> float:
        """What is expected to be added to the diagonal of S."""

    @property
    def chooses_penalty(self) -> bool:
        """Whether it will raise that penalty for a noisy y."""

    @property
    def centred(self) -> bool:
        """Whether the model has an intercept."""

    @property
    def reports_residuals(self) -> bool:
        """Whether users see a figure that rests on the residual sum of squares."""

    @property
    def trial(self) -> Trial:
        """The quick fit by which an automatic bandwidth is chosen for this solver."""

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        """The D×D matrices that solving holds. Refuses settings that do not suit these sizes."""

    def solve(self, system: System) -> Solved: ...
