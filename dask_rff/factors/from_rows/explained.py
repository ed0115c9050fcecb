"""How well X predicts the parts of a fitted Poisson `KernelNMF`, on held-out rows.

A row's *own shares* are those that its counts alone give. The coefficients are fitted again to the
own shares of the training rows, which is a small problem of Q columns. The predictions for the
other rows then say how much of each part X explains, and how far `transform(X, Y)` may trust them.

All of the constants are heuristics.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_rff.factors.basis import TINY, normalise_columns, row_shares
from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.new_rows import CountModel
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.factors.from_rows.on_sample import Settings, descend_from, equal_amounts
from dask_rff.factors.from_rows.selection import N_TRIAL_STEPS, held_out_folds, multinomial_losses
from dask_rff.utils.arrays import Array

# The candidates for the prior strength of the prediction from X, in pseudo-counts.
_PRIOR_COUNTS_GRID = (0.3, 3.0, 30.0, 100.0, 300.0, 1000.0)
# The rows on which they are compared.
_N_PRIOR_TRIAL_ROWS = 600
# Shares that vary less than this are constant but for rounding.
_MIN_VARIANCE = 1e-12


class Explained(NamedTuple):
    # For each part, the fraction of the variance of its own shares that X predicts.
    fractions: Array
    prior_counts: float


def explain(counts: Block, totals: Array, model: CountModel, settings: Settings) -> Explained:
    """`counts` are unweighted and have their features. `totals` are the weighted rows' totals."""
    rank = model.basis.shape[1]
    folds = held_out_folds(len(totals), settings.seed)
    if not folds or rank == 1:
        return Explained(np.zeros(rank), _PRIOR_COUNTS_GRID[0])

    shares = row_shares(model.amounts(counts.Y, counts.batches))
    attributed_counts = Observations.of(shares * totals[:, None], as_counts=True)
    block = replace(counts, Y=attributed_counts)
    trial = settings.for_trial(N_TRIAL_STEPS)
    predictions = []
    for training_rows, held_out_rows in folds:
        training = block.take(training_rows)
        start = Iterate(equal_amounts(training, rank), normalise_columns(np.eye(rank)))
        fit = descend_from(start, training, trial).factors
        predictions.append(row_shares(block.take(held_out_rows).amounts(fit.coef) @ fit.basis.T))
    predicted = np.vstack(predictions)
    rows = np.concatenate([held_out_rows for _, held_out_rows in folds])

    # The baseline is each batch's mean, since a difference between slides is not spatial.
    batch_totals = np.maximum(block.batch_sums(totals[:, None]), TINY)
    means = (block.batch_sums(shares * totals[:, None]) / batch_totals)[block.batch_codes[rows]]
    weights = totals[rows] / max(totals[rows].sum(), TINY)
    errors = weights @ np.square(shares[rows] - predicted)
    variances = weights @ np.square(shares[rows] - means)
    fractions = np.maximum(variances - errors, 0) / np.maximum(variances, _MIN_VARIANCE)

    compared = np.random.RandomState(settings.seed).permutation(len(rows))[:_N_PRIOR_TRIAL_ROWS]
    compared_counts = replace(counts, Z=None).take(rows[compared])
    prior_counts = _best_prior_counts(compared_counts, predicted[compared], model, settings.seed)
    return Explained(fractions, prior_counts)


def _best_prior_counts(counts: Block, predicted: Array, model: CountModel, seed: int) -> float:
    """Return the strength with which half of each row's counts best predict the other half."""
    first, second = counts.Y.split_counts(np.random.RandomState(seed))
    losses = np.zeros(len(_PRIOR_COUNTS_GRID))
    for index, prior_counts in enumerate(_PRIOR_COUNTS_GRID):
        shares = model.posterior_shares(first, counts.batches, predicted, prior_counts)
        for rows, Y, W in model.by_batch(second, counts.batches):
            losses[index] += multinomial_losses(Y, shares[rows], W).sum()
    return _PRIOR_COUNTS_GRID[losses.argmin()]
