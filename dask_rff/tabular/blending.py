"""Stacking (Breiman 1996): the convex combination of several models' held-out scores.

`ensemble.py` blends the kernel of a self-tuning model with its boosted members in this way.
"""

import numpy as np
import scipy.optimize

from dask_rff.fit.losses import Loss
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.utils.arrays import Array

# A model with a smaller share is dropped, since it would add size and time for little gain.
_MIN_SHARE = 0.1


def blend_shares(scores: Array, Y: Array, weights: Array, loss: Loss) -> Array:
    """Return the shares, at least 0 and of sum 1, in which the models' scores lose the least.

    `scores` is models × n × P, for held-out rows with targets Y (n×P). The first model is the
    simplest. It gets the whole share unless the blend is significantly better.
    """
    n_models = len(scores)
    weights = weights / weights.sum()

    def row_losses(shares: Array) -> Array:
        return loss.value(Y, np.tensordot(shares, scores, axes=1)).sum(axis=1)

    # SLSQP's tolerance is absolute, so the loss is measured in units of the best single model's.
    single_models = np.eye(n_models)
    unit = min(weights @ row_losses(shares) for shares in single_models) or 1.0

    def objective(shares: Array) -> tuple[float, Array]:
        blend = np.tensordot(shares, scores, axes=1)
        gradients = weights[:, None] * loss.gradient(Y, blend)
        mean_loss = weights @ loss.value(Y, blend).sum(axis=1)
        return mean_loss / unit, np.tensordot(scores, gradients, axes=2) / unit

    shares = scipy.optimize.minimize(
        objective,
        np.full(n_models, 1 / n_models),
        method="SLSQP",
        jac=True,
        bounds=[(0, 1)] * n_models,
        constraints=scipy.optimize.LinearConstraint(np.ones(n_models), 1, 1),
    ).x
    shares[shares < _MIN_SHARE] = 0
    shares /= shares.sum()
    simplest = single_models[0]
    return shares if is_improvement(row_losses(simplest), row_losses(shares), weights) else simplest
