"""A penalised generalised linear model on a design matrix that is held in memory.

The self-tuning models use it, for their kernel (`tabular/kernel/glm.py`) and for free text
(`tabular/columns/text.py`). `KernelRegressor` and `KernelClassifier` use `objective.py` instead.
Both are minimised by `minimise_lbfgs`. There are n rows, D columns and P outputs, and an intercept
is a column of ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.linear.glm.lbfgs import (
    DEFAULT_HISTORY_SIZE,
    Evaluation,
    InverseHessian,
    minimise_lbfgs,
)
from dask_rff.utils.arrays import Array, Matrix

# The solver divides by the total Hessian, which underflows where every row is fitted perfectly.
_MIN_TOTAL_HESSIAN = 1e-30


class Solution(NamedTuple):
    """Coefficients (P×D), with their scores (n×P) and the value of the objective."""

    coef: Array
    scores: Array
    value: float


@dataclass(frozen=True, eq=False)
class DesignMatrixObjective:
    """Σᵢ wᵢ ℓ(Yᵢ, offsetᵢ + Zᵢ coef') + ⟨coef, penalty_gradient(coef)⟩ / 2, for coef of P×D."""

    # n×D. Its products with the coefficients are taken in its own precision.
    Z: Matrix
    Y: Array
    weights: Array
    loss: Loss
    # A linear function of the coefficients. For a ridge penalty it multiplies them by a number.
    penalty_gradient: Callable[[Array], Array]
    # Multiplies a gradient by an approximate inverse of the penalised Hessian.
    preconditioner: InverseHessian
    offsets: Array | float = 0.0
    # The preconditioner is given, so the solver never renews it.
    passes_per_inverse = math.inf

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    def minimise(
        self, start: Array, tol: float, max_gradients: int, memory: int = DEFAULT_HISTORY_SIZE
    ) -> Solution:
        """Return the best coefficients that `minimise_lbfgs` finds from `start`.

        A preconditioner that leaves out rows of small weighted Hessian can make the solver's last,
        unchecked step overshoot on them. Here an evaluation is cheap, so that step is checked too.
        """
        result = minimise_lbfgs(self, start, tol, max_gradients, memory)
        candidates = []
        for coef in (result.last_accepted_point, result.point):
            scores = self.scores(coef)
            candidates.append(Solution(coef, scores, self.value(coef, scores)))
        return min(candidates, key=lambda candidate: candidate.value)

    def scores(self, coef: Array) -> Array:
        """Return the linear predictor (n×P) in float64."""
        products = self.Z @ coef.T.astype(self.Z.dtype)
        return products.astype(np.float64) + self.offsets

    def value(self, coef: Array, scores: Array) -> float:
        """Return the objective at these coefficients, given their `scores`."""
        total_loss = self.weights @ self.loss.value(self.Y, scores).sum(axis=1)
        return float(total_loss + np.vdot(coef, self.penalty_gradient(coef)) / 2)

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        # A trial step may overshoot. The line search then meets infinities, and shortens it.
        with np.errstate(over="ignore", invalid="ignore"):
            scores = self.scores(point)
            gradients, hessians = self.loss.newton_derivatives(self.Y, scores)
            weighted_gradients = (self.weights[:, None] * gradients).astype(self.Z.dtype)
            gradient = weighted_gradients.T @ self.Z + self.penalty_gradient(point)
            total_hessians = self.weights @ hessians + _MIN_TOTAL_HESSIAN
            value = self.value(point, scores)
        # No sample of rows is needed. True only makes the solver call `inverse`.
        return Evaluation(point, value, gradient, total_hessians, with_sample or None)

    def inverse(self, at: Evaluation) -> InverseHessian:
        return self.preconditioner
