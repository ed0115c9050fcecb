"""A ridge-penalised GLM on kernel features in memory, which finds its penalty as it is fitted.

Minimising the loss alternates with MacKay's (1992) update of the penalty, which maximises the
Laplace approximation to the marginal likelihood. The result includes each row's approximate
leave-one-out score, so that trees and grids learn from residuals as large as new rows will have.

It is the first term of `AutoKernelRegressor` and `AutoKernelClassifier`, and also models the scale
of the residuals for their intervals. A *score* is a linear predictor. There are n rows, D features
and P outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.linear.glm.design_matrix import DesignMatrixObjective
from dask_rff.linear.ridge.marginal_likelihood import PenaltySearch
from dask_rff.numerics.reduction import MapFunction
from dask_rff.tabular.kernel.hessian import (
    ROWS_PER_BATCH,
    FactorisedHessian,
    as_float32,
    times_upper_triangular,
    weighted_cross_products,
)
from dask_rff.utils.arrays import Array, row_slices

# Each update of the penalty costs a Hessian for every output, unless the loss is quadratic.
_MAX_PENALTY_UPDATES = 8
# The updates end once the penalty has settled and the objective falls by less than this share.
_MIN_RELATIVE_GAIN = 3e-3
# Between two updates, the solver stops at this RMS error of the scores, or after 8 gradients.
_SCORE_TOLERANCE = 0.01
_MAX_GRADIENTS = 8
# The penalty lies between 1e-6 · n / (D + 1) and 1e4 · n.
_MIN_PENALTY_PER_ROW = 1e-6
_MAX_PENALTY_PER_ROW = 1e4
# Bounds 1 - leverage, and the residual share of the degrees of freedom, away from zero.
_MIN_RESIDUAL_SHARE = 0.02
# The mean of the features is estimated on this many rows.
_CENTRING_ROWS = 256


@dataclass(frozen=True, eq=False)
class KernelFit:
    """A fitted GLM of P outputs on n rows of D features."""

    # P×(D + 1), with the intercepts last.
    coef: Array
    penalty: float
    # n×P.
    leave_one_out_scores: Array
    # The fits with the same penalty that lack one fold each. They still score every row.
    without_folds: tuple["KernelFit", ...] = ()


def design_matrix(feature_map: FeatureMap, X: Array, columns: Array | slice = slice(None)) -> Array:
    """Return n×(D + 1) in float32: the Nyström features of these columns, and a column of ones.

    The map's whitening must be the "damped" one, which is upper triangular.
    """
    assert feature_map.mixing is not None
    kernel_values = feature_map.raw
    whitening = as_float32(feature_map.mixing)
    # The whitening is large where kernel values nearly cancel, so their mean is whitened in
    # float64.
    centre = kernel_values.transform(X[:_CENTRING_ROWS, columns]).mean(axis=0)
    Z = np.ones((len(X), feature_map.n_components + 1), np.float32)
    for rows in row_slices(len(X), ROWS_PER_BATCH):
        centred = np.empty((rows.stop - rows.start, len(centre)), np.float32)
        kernel_values.fill(np.ascontiguousarray(X[rows, columns]), centred, centre)
        Z[rows, :-1] = times_upper_triangular(centred, whitening)
    Z[:, :-1] += (centre @ feature_map.mixing).astype(np.float32)
    return Z


def fit_kernel_glm(
    Z: Array,
    Y: Array,
    weights: Array,
    loss: Loss,
    initial_penalty: float,
    map_function: MapFunction = map,
    folds: Sequence[Array] = (),
    is_out_of_time: Callable[[], bool] = lambda: False,
) -> KernelFit:
    """Minimise Σ w ℓ(Y, Z coef') + (penalty / 2) ‖coef‖², with the intercepts unpenalised.

    `Z` comes from `design_matrix`, `Y` is n×P, and the weights average 1. Each of `folds` is a mask
    of rows, without which the fit is repeated.
    """
    n_rows, n_coefficients = Z.shape
    is_penalised = np.arange(n_coefficients) < n_coefficients - 1
    coef = np.zeros((Y.shape[1], n_coefficients))
    coef[:, -1] = loss.best_constant(Y, weights)
    scores = np.tile(coef[:, -1], (n_rows, 1))
    gradients, hessians = _weighted_derivatives(loss, Y, scores, weights)
    cross_products: list[Array] = []
    min_penalty = _MIN_PENALTY_PER_ROW * n_rows / n_coefficients
    search = PenaltySearch(initial_penalty, min_penalty, _MAX_PENALTY_PER_ROW * n_rows)

    for _ in range(_MAX_PENALTY_UPDATES):
        penalty = search.penalty
        penalties = penalty * is_penalised
        if not (cross_products and loss.is_quadratic):
            summed_hessians = hessians
            cross_products = [weighted_cross_products(Z, h, map_function) for h in hessians.T]
        inverse_hessian = FactorisedHessian.of(cross_products, penalties)
        ridge = partial(np.multiply, penalties)
        objective = DesignMatrixObjective(Z, Y, weights, loss, ridge, inverse_hessian)

        value_before = objective.value(coef, scores)
        coef, scores, value = objective.minimise(coef, _SCORE_TOLERANCE, _MAX_GRADIENTS)
        relative_gain = 1 - value / max(value_before, 1e-300)
        gradients, hessians = _weighted_derivatives(loss, Y, scores, weights)

        # MacKay's update: the noise variance, over the mean square of the effective coefficients.
        degrees_of_freedom = inverse_hessian.degrees_of_freedom(penalties)
        residual_share = max(1 - degrees_of_freedom / Y.size, _MIN_RESIDUAL_SHARE)
        dispersion = loss.dispersion(gradients, hessians) / residual_share
        squared_norm = max(np.sum(coef[:, :-1] ** 2), 1e-12)
        updated_penalty = dispersion * max(degrees_of_freedom, 1e-3) / squared_norm
        is_hessian_current = loss.is_quadratic or relative_gain < _MIN_RELATIVE_GAIN
        if not search.advance(updated_penalty, may_rest=is_hessian_current) or is_out_of_time():
            break

    variances = inverse_hessian.score_variances(Z, map_function)
    del inverse_hessian, objective

    def leave_one_out(scores: Array, weights: Array) -> Array:
        """Take one Newton step without each row, which is exact for the squared loss."""
        gradients, hessians = _weighted_derivatives(loss, Y, scores, weights)
        residual_shares = np.maximum(1 - hessians * variances, _MIN_RESIDUAL_SHARE)
        return scores + gradients * variances / residual_shares

    def without(is_held_out: Array) -> KernelFit:
        """Start from the whole fit, whose Hessian less the fold's makes the first step Newton's."""
        fold_weights = weights * ~is_held_out
        fold_coef = coef
        fold_scores = scores
        if is_held_out.any():
            remaining = (
                total - weighted_cross_products(Z, h, rows=is_held_out)
                for total, h in zip(cross_products, summed_hessians.T, strict=True)
            )
            preconditioner = FactorisedHessian.of(remaining, penalties)
            objective = DesignMatrixObjective(Z, Y, fold_weights, loss, ridge, preconditioner)
            fold_coef, fold_scores, _ = objective.minimise(coef, _SCORE_TOLERANCE, _MAX_GRADIENTS)
        return KernelFit(fold_coef, penalty, leave_one_out(fold_scores, fold_weights))

    without_folds = tuple(map_function(without, folds))
    return KernelFit(coef, penalty, leave_one_out(scores, weights), without_folds)


def update_kernel_glm(
    Z: Array,
    Y: Array,
    weights: Array,
    scores: Array,
    loss: Loss,
    *,
    anchors: Array,
    anchor_weight: float,
    stand_in_weight: float,
    penalty: float,
) -> Array:
    """Return the change of coefficients (P×(D + 1)) for new rows, whose present scores are given.

    The earlier rows are gone, so `anchors`, the design matrix of the landmarks, stands for them.
    Each anchor counts as `anchor_weight` rows whose scores should not move. Landmarks are too few
    and too central to stop a change that all rows share. So the new rows also stand in for earlier
    ones, of the total weight `stand_in_weight`, in all features but those of new landmarks.
    The change, with that of the intercept, also has the ridge penalty.
    """
    no_change = np.zeros((Y.shape[1], Z.shape[1]))
    if not weights.any():
        return no_change
    _, hessians = _weighted_derivatives(loss, Y, scores, weights)
    anchor_products = anchor_weight * weighted_cross_products(anchors, np.ones(len(anchors)))
    is_old = np.arange(Z.shape[1]) < len(anchors)
    is_old[-1] = True
    row_products = weighted_cross_products(Z, weights) * np.outer(is_old, is_old)
    anchor_products += stand_in_weight / weights.sum() * row_products
    anchor_hessians = hessians.sum(axis=0) / weights.sum()
    cross_products = [
        weighted_cross_products(Z, row_hessians) + anchor_hessian * anchor_products
        for row_hessians, anchor_hessian in zip(hessians.T, anchor_hessians, strict=True)
    ]

    def penalty_gradient(change: Array) -> Array:
        return anchor_hessians[:, None] * change @ anchor_products + penalty * change

    preconditioner = FactorisedHessian.of(cross_products, penalty)
    objective = DesignMatrixObjective(Z, Y, weights, loss, penalty_gradient, preconditioner, scores)
    return objective.minimise(no_change, _SCORE_TOLERANCE, 2 * _MAX_GRADIENTS).coef


def _weighted_derivatives(
    loss: Loss, Y: Array, scores: Array, weights: Array
) -> tuple[Array, Array]:
    gradients, hessians = loss.newton_derivatives(Y, scores)
    return weights[:, None] * gradients, weights[:, None] * hessians
