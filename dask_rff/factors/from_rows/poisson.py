"""EM for a factorisation of counts, Y (n×P) ~ Poisson(M), whose basis W has columns that sum to 1.

Without features, M = B W', and the amounts B (n×Q) are free. With features Z (n×D), B = Z A, and
each row of M is scaled to the row's total, which makes the likelihood multinomial. So one part's
share can fall when another's amount rises. With batches, M has a further factor for each batch and
column, its *effect*.

The EM step is the multiplicative update of Lee and Seung (2001) for the Kullback-Leibler
divergence, with each missing entry imputed by its expected value. It needs only sums over rows. So
a step takes a `Reduction`, and is the same code for the sample in memory (`on_sample.py`) and for
a pass over rows in Dask (`method.py`). The loss is half the Poisson deviance.

Two gamma priors add to the loss. One draws the effects towards 1, which leaves to the parts what
they can explain. The other draws each landmark's row of A towards the mean shares of its slide.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.special import kl_div

from dask_rff.factors.basis import MIN_ENTRY, normalise_columns, row_shares
from dask_rff.factors.descent import Iterate, extend_ratio, nesterov_momentum
from dask_rff.factors.from_rows.block import Block, rows_by_batch
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array

# All of the constants are heuristics.

# The strength of the prior of a batch effect, in pseudo-counts.
_EFFECT_PRIOR_COUNTS = 3.0
# The EM steps that find each row's amounts for a fixed basis.
_N_AMOUNT_STEPS = 40
# Those steps have no restarts, so their momentum is capped, and the last few have none.
_MAX_MOMENTUM = 0.8
_N_PLAIN_STEPS = 3
# How often each row's prior strength is estimated in `posterior_shares`.
_N_PRIOR_ROUNDS = 3
# The first estimate is this many times weaker than the largest allowed.
_FIRST_PRIOR_DIVISOR = 10
# The weight of a row's distance from its prior mean in each later estimate.
_DISTANCE_WEIGHT = 3
# This fraction of a uniform share is added to the denominators of that distance.
_SHARE_SMOOTHING = 0.1


class _Statistics(NamedTuple):
    """The sums over some rows that an EM step needs. A checkpoint stores them by these names."""

    # The step multiplies A, or B, by the first of these over the second.
    coef_numerator: Array
    coef_denominator: Array
    # W times this (P×Q) is the count of each column that is attributed to each part.
    basis_multiplier: Array
    # The total amount of each part in each batch.
    batch_amounts: Array
    # The total count of each column in each batch, with its missing entries imputed.
    batch_counts: Array
    # A scalar.
    loss: Array

    def plus(self, other: "_Statistics") -> "_Statistics":
        return _Statistics._make(map(add, self, other))


def em_step(
    rows: Reduction[Block], iterate: Iterate, landmark_prior: float = 0.0, n_slides: int = 1
) -> tuple[Iterate, float]:
    """Update all factors, in one pass. Return them, and the loss before the update.

    Without features the iterate holds B, a row for each row of Y, so there must be only one block.
    `landmark_prior` is the strength of the prior of A, in pseudo-counts for each landmark.
    """
    totals = _sum_statistics(rows, partial(_block_statistics, iterate))
    A = iterate.coef
    numerator = A * totals.coef_numerator
    loss = float(totals.loss)
    if landmark_prior:
        # The geometric mean is the centre that minimises the penalty.
        mean_logs = np.log(A).reshape(n_slides, -1, A.shape[1]).mean(axis=1)
        centres = np.repeat(row_shares(np.exp(mean_logs)), len(A) // n_slides, axis=0)
        numerator += landmark_prior * centres
        loss += landmark_prior * kl_div(centres, A).sum()
    coef = numerator / np.maximum(totals.coef_denominator + landmark_prior, MIN_ENTRY)
    return _update_columns(iterate._replace(coef=np.maximum(coef, MIN_ENTRY)), totals, loss)


def basis_step(rows: Reduction[Block], iterate: Iterate) -> tuple[Iterate, float]:
    """Update W and any effects, for rows without features whose amounts are too many to keep.

    Each block finds its amounts anew. Return the new iterate, and the loss before the update.
    """
    totals = _sum_statistics(rows, partial(_block_statistics_for_basis, iterate))
    return _update_columns(iterate, totals, float(totals.loss))


def best_effects(counts: Array, expected_counts: Array) -> Array:
    """Return the posterior mode of each effect, from its count and the mean without it."""
    return (counts + _EFFECT_PRIOR_COUNTS) / (expected_counts + _EFFECT_PRIOR_COUNTS)


def _sum_statistics(
    rows: Reduction[Block], summarise: Callable[[Block], _Statistics]
) -> _Statistics:
    arrays = rows.reduce_to_arrays("factors", summarise, _Statistics.plus, _Statistics._asdict)
    return _Statistics(**arrays)


def _update_columns(iterate: Iterate, totals: _Statistics, loss: float) -> tuple[Iterate, float]:
    """Take the M step of the basis and then of any effects, and add their penalty to the loss."""
    attributed_counts = iterate.basis * totals.basis_multiplier
    effects = iterate.batch_effects
    if effects is None:
        return iterate._replace(basis=normalise_columns(attributed_counts)), loss

    basis = attributed_counts / np.maximum(effects.T @ totals.batch_amounts, MIN_ENTRY)
    new_effects = best_effects(totals.batch_counts, totals.batch_amounts @ basis.T)
    # The likelihood is the same if a column's effects and its row of W trade a factor. EM would
    # follow the prior along that ridge very slowly, so its best point is taken at once.
    mean_effects = new_effects.mean(axis=0)
    basis *= mean_effects[:, None]
    coef = np.maximum(iterate.coef * basis.sum(axis=0), MIN_ENTRY)
    penalty = _EFFECT_PRIOR_COUNTS * kl_div(1, effects).sum()
    return Iterate(coef, normalise_columns(basis), new_effects / mean_effects), loss + penalty


def _block_statistics(iterate: Iterate, block: Block) -> _Statistics:
    """Return the E step's sums over one block."""
    Y = block.Y
    W = iterate.basis
    effects = iterate.batch_effects
    B = block.amounts(iterate.coef)
    # An effect cancels from the fraction of a count that is attributed to each part.
    RW, RtB, log_ratio_sum = Y.ratio_sums(B, W)

    # The total count that a unit of each part brings to each row, and to its missing entries.
    exposures = np.ones_like(B) if effects is None else (effects @ W)[block.batch_codes]
    missing = Y.missing if effects is None else block.at_entries(Y.missing, effects)
    missing_exposures = missing @ W
    observed_means = np.maximum(np.vecdot(B, exposures - missing_exposures), MIN_ENTRY)
    # Free amounts carry the size of the row themselves.
    row_scales = np.ones(len(B)) if block.Z is None else Y.row_totals / observed_means
    scaled_B = row_scales[:, None] * B

    # A missing entry is imputed by its mean, so its ratio R is its row's scale times its effect.
    RW += row_scales[:, None] * missing_exposures
    RtB += missing.T @ scaled_B

    # This is Σ (y log(y / m) + m - y) over the observed entries.
    log_scales = np.log(np.maximum(row_scales, MIN_ENTRY))
    loss = log_ratio_sum + row_scales @ observed_means - Y.row_totals @ (1 + log_scales)
    batch_amounts = batch_counts = np.empty(0)
    if effects is not None:
        loss -= np.vdot(block.batch_totals, np.log(effects))
        batch_amounts = block.batch_sums(B * RW / exposures)
        batch_counts = block.batch_totals + effects * block.batch_sums(Y.imputed(scaled_B, W))
    if block.Z is None:
        return _Statistics(RW, exposures, RtB, batch_amounts, batch_counts, loss)

    # Both products with Z' are taken at once, which reads Z once.
    rank = W.shape[1]
    distinct_exposures = exposures[:, :1] if effects is None else exposures
    sums = block.feature_sums(np.hstack([RW, row_scales[:, None] * distinct_exposures]))
    return _Statistics(sums[:, :rank], sums[:, rank:], RtB, batch_amounts, batch_counts, loss)


def _block_statistics_for_basis(iterate: Iterate, block: Block) -> _Statistics:
    """Return the E step's sums at the block's own best amounts, which are then discarded."""
    B = np.empty((len(block.Y), iterate.basis.shape[1]))
    for batch, rows in rows_by_batch(block.batches, len(block.Y)):
        W = iterate.basis_in_batch(batch)
        exposures = W.sum(axis=0)
        B[rows] = fit_amounts(block.Y.take(rows), W / exposures) / exposures
    statistics = _block_statistics(iterate._replace(coef=B), block)
    return statistics._replace(coef_numerator=np.empty(0), coef_denominator=np.empty(0))


def fit_amounts(Y: Observations, W: Array, pseudo_counts: Array | float = 0.0) -> Array:
    """Return each row's maximum-likelihood amounts (n×Q) for a fixed basis, by accelerated EM.

    Any `pseudo_counts` (n×Q) are added to the counts that each step attributes to each part.
    """
    rank = W.shape[1]
    equal_amounts = np.outer(Y.row_totals, np.full(rank, 1 / rank))
    B = np.maximum(equal_amounts + pseudo_counts, MIN_ENTRY)
    previous_B = B
    # How much of each part falls on each row's observed entries.
    exposure = np.maximum(1 - Y.missing @ W, MIN_ENTRY)
    for step in range(_N_AMOUNT_STEPS):
        has_momentum = step < _N_AMOUNT_STEPS - _N_PLAIN_STEPS
        momentum = min(nesterov_momentum(step), _MAX_MOMENTUM) if has_momentum else 0.0
        extrapolated = np.maximum(extend_ratio(B, previous_B, momentum), MIN_ENTRY)
        attributed_counts = extrapolated * Y.ratio_sums(extrapolated, W, rows_only=True).RW
        previous_B = B
        B = np.maximum((attributed_counts + pseudo_counts) / exposure, MIN_ENTRY)
    return B


def posterior_shares(Y: Observations, W: Array, predicted: Array, prior_counts: float) -> Array:
    """Return each row's shares (n×Q), shrunk towards those `predicted` from its features.

    The prediction is the mean of a Dirichlet prior, whose strength is at most `prior_counts`
    pseudo-counts. The prior is weakened for a row that lies far from it, as one does just across
    a border between two regions.
    """
    rank = W.shape[1]
    prior_mean = np.maximum(predicted, MIN_ENTRY)
    prior_mean = prior_mean / prior_mean.sum(axis=1, keepdims=True)
    strengths = np.full(len(Y), prior_counts / _FIRST_PRIOR_DIVISOR)
    for _ in range(_N_PRIOR_ROUNDS):
        shares = fit_amounts(Y, W, strengths[:, None] * prior_mean)
        shares /= shares.sum(axis=1, keepdims=True)
        # Under a Dirichlet prior, this chi-squared distance is about the rank over the strength.
        squared_errors = np.square(shares - prior_mean)
        distances = (squared_errors / (prior_mean + _SHARE_SMOOTHING / rank)).sum(axis=1)
        strengths = 1 / (1 / prior_counts + _DISTANCE_WEIGHT * distances / rank)
    return shares
