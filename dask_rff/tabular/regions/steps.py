"""The steps of layers: the multiples of their scores that lose least on the held-out rows.

`fitting.py` finds the step of each new layer alone, and in the end those of all layers together.
There are n held-out rows, L layers and P outputs.
"""

import numpy as np
import scipy.optimize

from dask_rff.fit.losses import Loss
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array

# A longer step would go well beyond what any region has fitted.
_MAX_STEP = 2.0
_MAX_ITERATIONS = 50


def row_losses(loss: Loss, rows: EncodedRows, scores: Array) -> Array:
    return loss.value(rows.Y, scores).sum(axis=1)


def best_steps(loss: Loss, rows: EncodedRows, scores: Array, layer_scores: Array) -> Array:
    """Return the steps (L×P) that minimise the loss of scores + Σ step · layer_scores (L×n×P).

    Each target of a regression has its own step. Classes share one, as some may have few rows.
    """
    n_layers, _, n_outputs = layer_scores.shape
    shape = (n_layers, 1 if rows.is_classification else n_outputs)
    weights = rows.weights / rows.weights.sum()
    _, hessians = loss.newton_derivatives(rows.Y, scores)
    hessians = weights[:, None] * hessians
    curvatures = np.einsum("lnp,lnp,np->lp", layer_scores, layer_scores, hessians)
    if rows.is_classification:
        curvatures = curvatures.sum(axis=1, keepdims=True)
    # In these units every step has a curvature of about 1, whatever the size of its layer.
    unit_loss = float(curvatures.max()) or 1.0
    scales = np.sqrt(np.maximum(curvatures / unit_loss, 1e-12))
    initial_loss = weights @ row_losses(loss, rows, scores)

    def objective(scaled_steps: Array) -> tuple[float, Array]:
        steps = np.broadcast_to(scaled_steps.reshape(shape) / scales, (n_layers, n_outputs))
        total = scores + np.einsum("lp,lnp->np", steps, layer_scores)
        row_gradients = weights[:, None] * loss.gradient(rows.Y, total)
        gradient = np.einsum("lnp,np->lp", layer_scores, row_gradients)
        if rows.is_classification:
            gradient = gradient.sum(axis=1, keepdims=True)
        change = weights @ row_losses(loss, rows, total) - initial_loss
        return change / unit_loss, (gradient / scales).ravel() / unit_loss

    solution = scipy.optimize.minimize(
        objective,
        np.zeros(scales.size),
        method="L-BFGS-B",
        jac=True,
        bounds=scipy.optimize.Bounds(0, _MAX_STEP * scales.ravel()),
        options={"maxiter": _MAX_ITERATIONS, "gtol": 1e-4},
    )
    return np.broadcast_to(solution.x.reshape(shape) / scales, (n_layers, n_outputs)).copy()
