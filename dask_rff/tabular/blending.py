"""Stacking (Breiman 1996): the convex combination of several models' held-out scores.

The held-out rows choose where boosting stops, and the shares. That choice flatters their scores. So
it is *cross-fitted*: each half of those rows makes it again, and scores only the other half.

`ensemble.py` blends the members of a self-tuning model in this way. There are n held-out rows.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from dask_rff.fit.losses import Loss
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.utils.arrays import Array

# A model with a smaller share is dropped, since it would add size and time for little gain.
_MIN_SHARE = 0.1


class Blend(NamedTuple):
    # One for each model: at least 0, and of sum 1.
    shares: Array
    # n×P, by the choices of each row's other half.
    scores: Array


def blend(
    scores: list[list[Array]], is_second_half: Array, Y: Array, weights: Array, loss: Loss
) -> Blend:
    """Return the blend. The first model gets the whole share unless that is significantly worse.

    Each model has three arrays of scores (n×P), as chosen by all rows, by the first half, and by
    the second. The first model has made no choice.
    """
    by_all, *by_half = zip(*scores, strict=True)
    simplest = by_all[0]
    cross_fitted = simplest.copy()
    for half_scores, is_chooser in zip(by_half, (~is_second_half, is_second_half), strict=True):
        if is_chooser.any():
            chooser_scores = np.array([model[is_chooser] for model in half_scores])
            shares = best_shares(chooser_scores, Y[is_chooser], weights[is_chooser], loss)
            cross_fitted[~is_chooser] = sum(
                share * model[~is_chooser] for share, model in zip(shares, half_scores, strict=True)
            )

    simplest_losses = loss.value(Y, simplest).sum(axis=1)
    if is_improvement(simplest_losses, loss.value(Y, cross_fitted).sum(axis=1), weights):
        return Blend(best_shares(np.array(by_all), Y, weights, loss), cross_fitted)
    return Blend(np.eye(len(scores))[0], simplest)


def best_shares(scores: Array, Y: Array, weights: Array, loss: Loss) -> Array:
    """Return the shares in which these scores (models × n × P) lose the least on Y (n×P)."""
    n_models = len(scores)
    weights = weights / weights.sum()
    # SLSQP's tolerance is absolute, so the loss is measured in units of the best single model's.
    unit = min(weights @ loss.value(Y, model).sum(axis=1) for model in scores) or 1.0

    def objective(shares: Array) -> tuple[float, Array]:
        blended = np.tensordot(shares, scores, axes=1)
        gradients = weights[:, None] * loss.gradient(Y, blended)
        mean_loss = weights @ loss.value(Y, blended).sum(axis=1)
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
    return shares / shares.sum()
