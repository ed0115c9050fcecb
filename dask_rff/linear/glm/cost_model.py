"""The cost model that divides the work of a fit between gradient passes and their preconditioner.

A *pass* reads every row to compute one gradient. The preconditioner is the Cholesky factor of the
Hessian of a sample of rows. A larger sample costs more to factorise, and saves passes.

Costs are fixed counts of floating-point operations in float32, never timings, so that a job makes
the same choices on every machine. `glm/objective.py`, `glm/resources.py` and `glm/method.py` use
them.

This serves `KernelRegressor` and `KernelClassifier`. A *mixing* is the last linear step of a
feature map, such as the whitening of Nyström features. There are N rows, D features and P outputs.
"""

import math
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.precision import float32_factor_suffices
from dask_rff.utils.arrays import Precision

# All of these figures are heuristics.

# Evaluating one feature's cosine or kernel, once its projection is known.
_NONLINEARITY_FLOPS = 60
# For each entry of Z and each score: the products that give the score and its gradient.
_FLOPS_PER_SCORE = 12
# For each entry of a cached Z: fetching it, and then the same products.
_CACHED_FEATURE_FLOPS = 60
_CACHED_FLOPS_PER_SCORE = 30
# The time to start a pass.
_PASS_OVERHEAD_FLOPS = 1e9
# The time to read one value of a lazy X.
_FLOPS_PER_VALUE_READ = 2000
# Applying a map's mixing to a finished summary, in units of D³.
_MIXING_FLOPS_PER_CUBE = 8

# With a sample of m rows, conjugate gradients take about 6 + 20·D/m passes.
_MIN_PASSES = 6
_EXTRA_PASSES = 20

# The bounds on the sample: see `CostModel.sample_size`.
_MIN_SAMPLE_ROWS = 4096
_ROWS_BEYOND_FULL_RANK = 2048
_MAX_SAMPLE_ROWS_PER_FEATURE = 16
_MAX_SAMPLE_BYTES = 2**28

# Above this D, the factor is float32 where that is safe, even for passes in float64.
_MAX_FLOAT64_FACTOR_ORDER = 4096
# The limit within which each score gets a factor of its own.
_MAX_FACTORS_BYTES = 2**30
# A sampled row seldom enters more factors than this.
_MAX_FACTORS_PER_ROW = 3

# The most that is cached between passes, so that memory does not grow with N.
MAX_CACHED_FEATURE_BYTES = 2**30
# The same for rows of X, in each process.
MAX_CACHED_ROW_BYTES = 2**28


def feature_flops(n_inputs: int) -> int:
    """Return the cost of one feature of one row: a dot product, and a nonlinearity."""
    return 2 * n_inputs + _NONLINEARITY_FLOPS


@dataclass(frozen=True)
class CostModel:
    """The sizes of a problem, and the choices that follow from them."""

    n_rows: int  # N
    n_inputs: int  # p
    n_components: int  # D
    n_scores: int  # P: one for each output or class, but a single one for two classes
    # Whether the feature map ends in a D×D linear step, as Nyström features do.
    has_mixing: bool
    # The type in which passes compute the features.
    precision: Precision
    penalty: float
    total_weight: float

    @property
    def factor_precision(self) -> Precision:
        """The type of the preconditioner's Cholesky factor."""
        prefers_float32 = (
            self.precision == "float32" or self.n_components > _MAX_FLOAT64_FACTOR_ORDER
        )
        # Features have a norm of about 1, so this is a typical diagonal entry of the Hessian.
        hessian_diagonal = self.total_weight / self.n_components
        is_safe = float32_factor_suffices(self.penalty, hessian_diagonal)
        return "float32" if prefers_float32 and is_safe else "float64"

    @property
    def sample_size(self) -> int:
        """The number of rows m from which to build the preconditioner.

        The total cost (6 + 20·D/m) · (a pass) + m · (a sampled row) is least at the square root
        below. The sample is bounded above by memory. It must have well over D rows for its Hessian
        to have full rank, and that lower bound takes precedence.
        """
        D = self.n_components
        optimum = math.sqrt(_EXTRA_PASSES * D * self._pass_flops / self._sampled_row_flops)
        row_bytes = max(8 * self.n_inputs, 1)
        upper = min(
            _MAX_SAMPLE_ROWS_PER_FEATURE * D + _MIN_SAMPLE_ROWS, _MAX_SAMPLE_BYTES / row_bytes
        )
        lower = max(D + min(D, _ROWS_BEYOND_FULL_RANK), _MIN_SAMPLE_ROWS)
        size = max(min(optimum, upper), lower)
        return int(min(size, self.n_rows))

    @property
    def preconditioner_cost_in_passes(self) -> float:
        """The cost of building the preconditioner, divided by that of one pass."""
        pass_flops: float = self._pass_flops
        # Features count as cached wherever they might be, so that free memory changes no result.
        if self.feature_bytes <= MAX_CACHED_FEATURE_BYTES:
            cached_entry_flops = _CACHED_FEATURE_FLOPS + _CACHED_FLOPS_PER_SCORE * self.n_scores
            pass_flops *= cached_entry_flops / self._entry_flops
        pass_flops += _PASS_OVERHEAD_FLOPS

        n_factors = self.n_scores if self.allows_factor_per_score else 1
        factors_per_row = min(n_factors, _MAX_FACTORS_PER_ROW)
        hessian_flops = factors_per_row * self.sample_size * self._sampled_row_flops
        cholesky_flops = n_factors * self.n_components**3 / 2
        return (hessian_flops + cholesky_flops) / pass_flops

    @property
    def feature_bytes(self) -> int:
        """The size of all of Z."""
        return self.n_rows * self.n_components * np.dtype(self.precision).itemsize

    @property
    def allows_factor_per_score(self) -> bool:
        """Whether there is room for each score to have a factor, which saves most of the passes."""
        factor_bytes = np.dtype(self.factor_precision).itemsize * self.n_components**2
        return self.n_scores * factor_bytes <= _MAX_FACTORS_BYTES

    def is_summary_cheaper(self, *, is_lazy: bool) -> bool:
        """Whether summing Z'Z in one pass is the cheaper way to minimise the squared loss.

        With `is_lazy`, every gradient pass also pays to read X again.
        """
        N = self.n_rows
        D = self.n_components
        summary_flops = N * D * (D + feature_flops(self.n_inputs))
        if self.has_mixing:
            # Such a summary is usually in float64.
            summary_flops = 2 * summary_flops + _MIXING_FLOPS_PER_CUBE * D**3

        n_passes = _MIN_PASSES + _EXTRA_PASSES * D / self.sample_size
        read_flops = N * self.n_inputs * _FLOPS_PER_VALUE_READ if is_lazy else 0
        preconditioner_flops = self.sample_size * self._sampled_row_flops
        return summary_flops < n_passes * (self._pass_flops + read_flops) + preconditioner_flops

    @property
    def _entry_flops(self) -> int:
        """The cost to a gradient pass of one entry of Z that is not cached."""
        return feature_flops(self.n_inputs) + _FLOPS_PER_SCORE * self.n_scores

    @property
    def _pass_flops(self) -> int:
        """The cost of one gradient pass that computes the features."""
        return self.n_rows * self.n_components * self._entry_flops * _slowdown(self.precision)

    @property
    def _sampled_row_flops(self) -> int:
        """The cost of adding one row to the preconditioner's Hessian."""
        D = self.n_components
        # One triangle of the row's outer product costs D², and any mixing 2·D².
        product_flops = 3 * D**2 if self.has_mixing else D**2
        row_flops = product_flops + D * feature_flops(self.n_inputs)
        return row_flops * _slowdown(self.factor_precision)


def _slowdown(precision: Precision) -> int:
    """An operation in float64 costs two in float32."""
    return 2 if precision == "float64" else 1
