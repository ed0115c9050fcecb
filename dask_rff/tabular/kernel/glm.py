"""The smooth part of a self-tuned model: a fit to features in memory that finds its own penalty.

Each Newton step is followed by one of MacKay's (1992) updates of the penalty. The result includes
the score that each row would get from a fit without it, so the sparse part learns from residuals
of the size that new rows will have.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.linear.ridge.marginal_likelihood import PenaltySearch
from dask_rff.numerics import lapack, packed
from dask_rff.numerics.products import products_for
from dask_rff.numerics.simd import integers
from dask_rff.utils.arrays import Array, row_slices

_MOST_STEPS, _BLOCK_ROWS = 8, 4096
# Steps end once they lower the objective by less than this share, and the penalty has settled.
_SMALL_GAIN = 3e-3


@dataclass(frozen=True, eq=False)
class Smooth:
    # Outputs × (D + 1), with the intercepts last.
    coef: Array
    penalty: float
    # For each row and output, the score by a fit without that row.
    left_out: Array


def features_of(feature_map: FeatureMap, X: Array, columns: Any = slice(None)) -> Array:
    """Return the features of these columns in float32, with a last column of ones."""
    Z, raw = np.ones((len(X), feature_map.n_components + 1), np.float32), feature_map.raw
    assert feature_map.mixing is not None
    mixing = _single(feature_map.mixing)
    # The mixing is large where features nearly cancel, so their common part goes through it apart.
    shift = raw.transform(X[:256, columns]).mean(axis=0)
    for rows in row_slices(len(X), _BLOCK_ROWS):
        raw.fill(
            np.ascontiguousarray(X[rows, columns]),
            block := np.empty((rows.stop - rows.start, len(shift)), np.float32),
            shift,
        )
        Z[rows, :-1] = block @ mixing
    Z[:, :-1] += (shift @ feature_map.mixing).astype(np.float32)
    return Z


def fit_smooth(
    Z: Array,
    Y: Array,
    weights: Array,
    loss: Loss,
    penalty: float,
    each: Callable[..., Iterable[Any]] = map,
) -> Smooth:
    """Minimise Σ w ℓ + (penalty/2) ‖coef‖² from a first penalty. The weights average 1.

    `each` maps a function over items, perhaps in threads.
    """
    coef, is_penalised = np.zeros((Y.shape[1], Z.shape[1])), np.arange(Z.shape[1]) < Z.shape[1] - 1
    coef[:, -1] = loss.constant(Y, weights)
    scores, hessians = np.tile(coef[:, -1], (len(Y), 1)), list[Array]()

    def objective(coef: Array, scores: Array) -> float:
        return float(
            weights @ loss.value(Y, scores).sum(1) + penalty / 2 * np.sum(coef[:, :-1] ** 2)
        )

    search = PenaltySearch(penalty, 1e-6 * len(Y) / Z.shape[1], 1e4 * len(Y))
    for _ in range(_MOST_STEPS):
        penalty = search.penalty
        slopes, curvatures = (weights[:, None] * own for own in loss.newton_terms(Y, scores))
        if not (hessians and loss.is_quadratic):
            hessians = [_products(Z, own, each) for own in curvatures.T]
        roots = [_inverse_root(H, penalty * is_penalised) for H in hessians]
        gradient = _times(slopes.T, Z) + penalty * is_penalised * coef
        step = -np.array([root.T @ (root @ own) for root, own in zip(roots, gradient, strict=True)])
        moves, before = _times(step, Z.T).T, objective(coef, scores)
        size = next(
            (
                s
                for s in 0.5 ** np.arange(8)
                if objective(coef + s * step, scores + s * moves) <= before
            ),
            0,
        )
        coef, scores = coef + size * step, scores + size * moves
        gain = 1 - objective(coef, scores) / max(before, 1e-300)
        used = sum(is_penalised.sum() - penalty * np.sum(root[:, :-1] ** 2) for root in roots)
        slopes, curvatures = (weights[:, None] * own for own in loss.newton_terms(Y, scores))
        noise = loss.dispersion(slopes, curvatures) / max(1 - used / Y.size, 0.02)
        better = noise * max(used, 1e-3) / max(np.sum(coef[:, :-1] ** 2), 1e-12)
        if not search.moved(better, may_rest=loss.is_quadratic or gain < _SMALL_GAIN):
            break
    spreads = np.column_stack([_spreads(Z, root, each) for root in roots])
    return Smooth(
        coef, penalty, scores + slopes * spreads / np.maximum(1 - curvatures * spreads, 0.02)
    )


def moved_smooth(
    Z: Array,
    anchors: Array,
    rows: tuple[Array, ...],
    loss: Loss,
    anchor_weight: float,
    penalty: float,
) -> Array:
    """Return the change of coefficients that suits new rows, with their Y, weights and scores.

    The `anchors` are features that stand for the earlier rows, whose scores were right as they are.
    """
    (Y, weights, scores), moves = rows, np.zeros((rows[0].shape[1], Z.shape[1]))
    if not weights.any():
        return moves
    curvatures = weights[:, None] * loss.newton_terms(Y, scores)[1]
    held = _products(anchors, np.ones(len(anchors)), map)
    strengths = anchor_weight * curvatures.sum(axis=0) / weights.sum()
    added = np.full(Z.shape[1], penalty)
    roots = [
        _inverse_root(_products(Z, own, map) + s * held, added)
        for own, s in zip(curvatures.T, strengths, strict=True)
    ]

    def objective(moves: Array) -> float:
        pull = strengths[:, None] * moves @ held + penalty * moves
        return float(
            weights @ loss.value(Y, scores + _times(moves, Z.T).T).sum(1) + np.vdot(pull, moves) / 2
        )

    for _ in range(1 if loss.is_quadratic else _MOST_STEPS):
        slopes = weights[:, None] * loss.gradient(Y, scores + _times(moves, Z.T).T)
        gradient = _times(slopes.T, Z) + strengths[:, None] * moves @ held + penalty * moves
        step = -np.array([root.T @ (root @ own) for root, own in zip(roots, gradient, strict=True)])
        moves = min((moves + size * step for size in (1, 0.3, 0.05, 0)), key=objective)
    return moves


def _single(A: Array) -> Array:
    """Return float32 without the tiny entries, whose products would be subnormal and slow."""
    return np.where(np.abs(A) > 1e-10, A, 0).astype(np.float32)


def _times(A: Array, Z: Array) -> Array:
    return (A.astype(np.float32) @ Z).astype(np.float64)


def _products(Z: Array, curvatures: Array, each: Callable[..., Iterable[Any]]) -> Array:
    """Return Z' diag(curvatures) Z, without rows of next to no curvature."""
    used = np.flatnonzero(curvatures > 0.02 * curvatures.mean())

    def half(places: Array) -> Array:
        order, step = Z.shape[1], integers.rows_at_once(16)
        total, none = np.zeros(packed.packed_size(order)), np.zeros((0, order))
        # The gradients are exact, so rounding the curvature can only slow the steps a little.
        adder = products_for(order, "int16" if integers.best_instruction() else "float32", step)
        for rows in row_slices(len(places), step):
            own = Z[places[rows]]
            own *= np.sqrt(curvatures[places[rows], None]).astype(np.float32)
            adder.add(total, own, none, own[:, :0])
        adder.flush(total)
        return total

    halves = each(half, np.array_split(used, 1 + (len(used) > _BLOCK_ROWS)))
    return packed.unpack(reduce(add, halves), Z.shape[1])


def _inverse_root(H: Array, added: Array) -> Array:
    """Return the inverse of the lower Cholesky factor of H plus a diagonal."""
    jitter = 1e-6
    while True:
        factor = H.copy(order="F")
        np.fill_diagonal(factor, (1 + jitter) * H.diagonal() + added + 1e-9)
        if lapack.cholesky(factor):
            return lapack.invert_lower(factor)
        jitter *= 10


def _spreads(Z: Array, root: Array, each: Callable[..., Iterable[Any]]) -> Array:
    """Return z H⁻¹ z' for each row."""
    single = _single(root.T)

    def some(rows: slice) -> Array:
        return np.vecdot(block := Z[rows] @ single, block)

    return np.concatenate(list(each(some, row_slices(len(Z), _BLOCK_ROWS))))
