"""EM for a factorisation of counts, Y (n×P) ~ Poisson(M), whose basis W has columns that sum to 1.

Without features, M = B W', and the amounts B (n×Q) are free. With features Z (n×D), B = Z A holds
each row's shares of the parts, and M = diag(depths) B W'. A row's *depth* is its total count,
including what the model expects of its missing entries.

The EM step is the multiplicative update of Lee and Seung (2001) for the Kullback-Leibler
divergence, with each missing entry imputed by its expected value. It needs only sums over rows. So
a step takes a `Reduction`, and is the same code for the sample in memory (`on_sample.py`) and for
a pass over rows in Dask (`method.py`). The loss is half the Poisson deviance.

This is part of `NMF` and of the Poisson `KernelNMF`. The *basis* W has a column for each of the Q
parts, and Q is the rank. There are D features and P columns of Y.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY, normalise_columns
from dask_rff.factors.descent import Iterate, extend_ratio, nesterov_momentum
from dask_rff.factors.from_rows.observations import Block, Observations
from dask_rff.numerics.reduction import NamedArrays, Reduction
from dask_rff.utils.arrays import Array

# The names under which a checkpoint stores the fields of `_Statistics`.
_STORED_NAMES = ("gains", "sizes", "columns", "loss")

# The remaining constants are heuristics.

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
    """The sums over some rows that an EM step needs."""

    # The step multiplies A, or B, by the first of these over the second.
    coef_numerator: Array
    coef_denominator: Array
    # It multiplies W by this (P×Q), and normalises the columns.
    basis_multiplier: Array
    # A scalar.
    loss: Array

    def plus(self, other: "_Statistics") -> "_Statistics":
        return _Statistics._make(map(add, self, other))

    def to_arrays(self) -> NamedArrays:
        return dict(zip(_STORED_NAMES, self, strict=True))


def em_step(rows: Reduction[Block], iterate: Iterate) -> tuple[Iterate, float]:
    """Update both factors, in one pass. Return them, and the loss before the update.

    Without features the iterate holds B, a row for each row of Y, so there must be only one block.
    """
    return _take_step(rows, iterate, partial(_block_statistics, iterate))


def basis_step(rows: Reduction[Block], iterate: Iterate) -> tuple[Iterate, float]:
    """Update W alone, in one pass, for rows without features whose amounts are too many to keep.

    Each block finds its amounts anew. Return the new iterate, and the loss before the update.
    """
    return _take_step(rows, iterate, partial(_block_statistics_for_basis, iterate))


def _take_step(
    rows: Reduction[Block], iterate: Iterate, summarise: Callable[[Block], _Statistics]
) -> tuple[Iterate, float]:
    """Sum the statistics of all blocks (the E step), and update the factors (the M step)."""
    arrays = rows.reduce_to_arrays("factors", summarise, _Statistics.plus, _Statistics.to_arrays)
    totals = _Statistics._make(arrays[name] for name in _STORED_NAMES)
    coef = iterate.coef * totals.coef_numerator / np.maximum(totals.coef_denominator, MIN_ENTRY)
    basis = normalise_columns(iterate.basis * totals.basis_multiplier)
    return Iterate(np.maximum(coef, MIN_ENTRY), basis), float(totals.loss)


def _block_statistics(iterate: Iterate, block: Block) -> _Statistics:
    """Return the E step's sums over one block."""
    Y, Z = block
    W = iterate.basis
    if Z is None:
        B = iterate.coef
    else:
        B = np.maximum(Z @ iterate.coef.astype(Z.dtype), MIN_ENTRY, dtype=float)
    RW, RtB, log_ratio_sum = Y.ratio_sums(B, W)

    # How much of each part falls on each row's missing entries (n×Q).
    missing_mass = Y.missing @ W
    observed_mass = np.maximum((B * (1 - missing_mass)).sum(axis=1), MIN_ENTRY)
    if Z is None:
        # Free amounts carry the size of the row themselves.
        row_scales = np.ones(len(B))
        depths = row_scales
    else:
        # With these scales, B W' matches each row's total on its observed entries.
        row_scales = Y.row_totals / observed_mass
        depths = row_scales * B.sum(axis=1)

    # A missing entry is imputed as its row's scale times B W', so its ratio R is that scale.
    RW += row_scales[:, None] * missing_mass
    RtB += Y.missing.T @ (row_scales[:, None] * B)

    # This is Σ (y log(y / m) + m - y) over the observed entries.
    log_depths = np.log(np.maximum(depths, MIN_ENTRY))
    loss = log_ratio_sum + depths @ observed_mass - Y.row_totals @ (1 + log_depths)
    if Z is None:
        return _Statistics(RW, np.ones((1, 1)), RtB, loss)
    # Z'(R W) and Z'depths come from one product, which reads Z once.
    products = (np.column_stack([RW, depths]).astype(Z.dtype).T @ Z).T.astype(float)
    return _Statistics(products[:, :-1], products[:, -1:], RtB, loss)


def _block_statistics_for_basis(iterate: Iterate, block: Block) -> _Statistics:
    """Return the E step's sums at the block's own best amounts, which are then discarded."""
    B = fit_amounts(block.Y, iterate.basis)
    statistics = _block_statistics(Iterate(B, iterate.basis), block)
    return statistics._replace(coef_numerator=np.empty((0, B.shape[1])))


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
