"""How a descent by passes should spend its work, given the sizes of its problem.

Costs are floating-point operations as fixed figures, so that a job makes the same choices on every
machine.
"""

import math
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.precision import float32_factor_suffices
from dask_rff.utils.arrays import Precision

# With a sample of m rows, conjugate gradients take about 6 + 20·D/m passes.
_FEWEST_PASSES, _PASSES_PER_SHORTFALL = 6, 20
# Starting a pass takes as long as this many operations.
_STARTING = 1e9
_MOST_SAMPLE_BYTES = 2**28
# So that memory stays flat, no more than this is kept between passes in one process.
MOST_KEPT_BYTES = {"features": 2**30, "rows": 2**28}
# Above this order, the factor is float32 where that is safe, even for passes in float64.
_LARGEST_FLOAT64_FACTOR = 4096
_MOST_FACTORS, _MOST_FACTOR_BYTES = 32, 2**30


@dataclass(frozen=True)
class Tactics:
    """For N rows of p columns, D features and P scores."""

    N: int
    p: int
    D: int
    P: int
    has_mixing: bool
    precision: Precision
    penalty: float
    total_weight: float

    @property
    def factor_type(self) -> Precision:
        is_wanted = self.precision == "float32" or self.D > _LARGEST_FLOAT64_FACTOR
        is_safe = float32_factor_suffices(self.penalty, self.total_weight / self.D)
        return "float32" if is_wanted and is_safe else "float64"

    @property
    def sample_size(self) -> int:
        """The rows for a preconditioner at which it and the passes together cost least."""
        best = math.sqrt(_PASSES_PER_SHORTFALL * self.D * self._pass / self._sampled_row)
        most = min(16 * self.D + 4096, _MOST_SAMPLE_BYTES / max(8 * self.p, 1))
        return int(min(self.N, max(min(best, most), min(2 * self.D, self.D + 2048), 4096)))

    @property
    def passes_per_inverse(self) -> float:
        p, D, P = self.p, self.D, self.P
        # Features are counted as kept wherever they might be, so that memory changes no result.
        kept = self.feature_bytes <= MOST_KEPT_BYTES["features"]
        each = self._pass * ((60 + 30 * P) / (2 * p + 60 + 12 * P) if kept else 1) + _STARTING
        factors = P if self.has_room_for(P) else 1
        # A row of the sample seldom matters to more than three outputs.
        return (min(factors, 3) * self.sample_size * self._sampled_row + factors * D**3 / 2) / each

    @property
    def feature_bytes(self) -> float:
        return self.N * self.D * np.dtype(self.precision).itemsize

    def has_room_for(self, n_factors: int) -> bool:
        """Whether each output may have a factor of its own, which saves most of the passes."""
        size = n_factors * np.dtype(self.factor_type).itemsize * self.D**2
        return n_factors <= _MOST_FACTORS and size <= _MOST_FACTOR_BYTES

    def favour_summary(self, reading: float) -> bool:
        """Whether a summary is the cheaper way to the squared loss, if a read costs this much."""
        N, p, D, mixes = self.N, self.p, self.D, self.has_mixing
        passes = _FEWEST_PASSES + _PASSES_PER_SHORTFALL * D / self.sample_size
        by_passes = passes * (self._pass + reading) + self.sample_size * self._sampled_row
        return N * D * (D + 2 * p + 60) * (1 + mixes) + 8 * D**3 * mixes < by_passes

    @property
    def _pass(self) -> float:
        each = 2 * self.p + 60 + 12 * self.P
        return self.N * self.D * each * (2 if self.precision == "float64" else 1)

    @property
    def _sampled_row(self) -> float:
        products = self.D * (3 if self.has_mixing else 1) + 2 * self.p + 60
        return self.D * products * (2 if self.factor_type == "float64" else 1)
