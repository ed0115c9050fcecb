"""What a fit of counts needs before it starts: the rank, the dispersions and the batch effects.

They depend on one another, so they are estimated twice: about the mean composition of each batch,
and then about a short *pilot* fit without features. Residuals from the mean alone would take the
markers of the parts for noise, and a batch's own mix of parts for its effect.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.dispersion import CountWeights
from dask_rff.factors.from_rows.on_sample import Settings, descend_from, factorise
from dask_rff.factors.from_rows.rank import best_rank, rank_curve
from dask_rff.utils.arrays import Array

# The most steps of the fit of rank 1, of the pilot, and of a pilot with batch effects, which
# converges more slowly. Heuristics.
_N_MEAN_STEPS = 5
_N_PILOT_STEPS = 25
_N_BATCH_STEPS = 150


class Pilot(NamedTuple):
    rank: int
    # None if the user gave the rank.
    rank_curve: Array | None
    weights: CountWeights
    # Each batch's factor for each column, or None without batches.
    batch_effects: Array | None


def fit_pilot(counts: Block, settings: Settings) -> Pilot:
    """Return the estimates for these unweighted counts, which have no features."""
    weights = CountWeights(np.ones(counts.Y.n_columns))
    if settings.is_overdispersed:
        weights = CountWeights.for_depths(counts.Y)

    def weighted(weights: CountWeights) -> Block:
        return replace(counts, Y=weights.apply(counts.Y))

    def estimate_about(fit: Iterate, weights: CountWeights) -> Pilot:
        if settings.is_overdispersed:
            weights = weights.refined(weighted(weights), fit)
        if settings.rank is not None:
            return Pilot(settings.rank, None, weights, fit.batch_effects)
        settings.report("choosing the rank")
        curve = rank_curve(weighted(weights).without_effects(fit.batch_effects))
        return Pilot(best_rank(curve), curve, weights, fit.batch_effects)

    mean_fit = factorise(weighted(weights), 1, settings.for_trial(_N_MEAN_STEPS)).factors
    first = estimate_about(mean_fit, weights)
    block = weighted(first.weights)
    if counts.n_batches > 1:
        return estimate_about(_fit_with_batches(block, first, settings), first.weights)
    if not settings.is_overdispersed:
        return first
    fit = factorise(block, first.rank, settings.for_trial(_N_PILOT_STEPS)).factors
    return first._replace(weights=first.weights.refined(block, fit))


def _fit_with_batches(block: Block, first: Pilot, settings: Settings) -> Iterate:
    """Return the better fit from two starts.

    One puts all that sets the batches apart into their effects, and the other into their parts.
    Where batches share few parts, the descent cannot get from either to the other.
    """
    trial = settings.for_trial(_N_BATCH_STEPS)
    from_effects = factorise(block, first.rank, trial, batch_effects=first.batch_effects)
    pooled = factorise(Block(block.Y), first.rank, settings.for_trial(_N_PILOT_STEPS)).factors
    no_effects = np.ones((block.n_batches, block.Y.n_columns))
    from_parts = descend_from(pooled._replace(batch_effects=no_effects), block, trial)
    return min(from_effects, from_parts, key=lambda fit: fit.losses[-1]).factors
