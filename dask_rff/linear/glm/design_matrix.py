"""A penalised generalised linear model on a design matrix that is held in memory.

It is the objective that `lbfgs.descend` minimises when the features are already at hand, as dense
float32 or as a sparse matrix. For features that are computed in each pass, see `objective.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.linear.glm.lbfgs import Evaluation, InverseHessian
from dask_rff.utils.arrays import Array, Matrix


@dataclass(frozen=True, eq=False)
class DesignMatrixObjective:
    """Σᵢ wᵢ ℓ(Yᵢ, offsetᵢ + Zᵢ coef') + ⟨coef, penalty_gradient(coef)⟩ / 2, for coef of P×D."""

    # n×D. Its products with the coefficients are taken in its own precision.
    Z: Matrix
    Y: Array
    weights: Array
    loss: Loss
    # A linear function of the coefficients. For a ridge penalty it multiplies them by alpha.
    penalty_gradient: Callable[[Array], Array]
    # Multiplies a gradient by an approximate inverse of the penalised Hessian.
    preconditioner: InverseHessian
    offsets: Array | float = 0.0
    # The preconditioner is given, so the solver never renews it.
    passes_per_inverse = math.inf

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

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
            total_hessians = self.weights @ hessians + 1e-30
            value = self.value(point, scores)
        return Evaluation(point, value, gradient, total_hessians, with_sample or None)

    def inverse(self, at: Evaluation) -> InverseHessian:
        return self.preconditioner
