"""Model selection on the sample, for `method.py`: the rank, the bandwidth and the prior strength.

Whole rows are never held out, since a held-out row would still need amounts of its own. There are
two other kinds of validation:

- *Count splitting* thins every count into two independent halves, fits one and scores the other.
  It is quick, but assumes Poisson counts.
- *Held-out entries* are made missing, and compared with what the fit imputes for them. This assumes
  little, but takes a fit for each rank.

Y is n×P, the features Z are n×D, and the model is Y ≈ B W' with amounts B and a basis W. Rows are
unweighted here, and in random order. All of the constants are heuristics.

This is part of `NMF` and of the Poisson `KernelNMF`. The *basis* W has a column for each of the Q
parts, and Q is the rank. There are D features and P columns of Y.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY
from dask_rff.factors.from_rows import poisson
from dask_rff.factors.from_rows.observations import HeldOutEntries, Observations, product_at
from dask_rff.factors.from_rows.on_sample import Settings, factorise
from dask_rff.factors.from_rows.spectral import MAX_AUTO_RANK, rank_above_noise, rank_of_counts
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.utils.arrays import Array

# With fewer columns than this, the singular values of the noise show no clear edge.
_MIN_COLUMNS_FOR_SPECTRUM = 40
# A rank from count splitting is accepted without a further check up to here.
_MAX_UNCHECKED_RANK = 10

# The fraction of entries that is held out.
_HELD_OUT_FRACTION = 0.1
# They come from rows that have about this many entries in all, within these bounds on the rows.
_RANK_TRIAL_ENTRIES = 10**6
_MIN_RANK_TRIAL_ROWS = 1000
_MAX_RANK_TRIAL_ROWS = 3000
# The most steps of the fit at each rank.
_RANK_TRIAL_STEPS = 100
# The search ends when this many ranks in succession are no better than the best so far.
_RANK_PATIENCE = 2
# Stands in for a zero total of a row's predictions.
_MIN_PREDICTED_TOTAL = 1e-30

# The most steps of the fit at each bandwidth.
_BANDWIDTH_TRIAL_STEPS = 25
# The search goes at most this many places along the grid of bandwidths, in either direction.
_MAX_BANDWIDTH_INDEX = 6
# The candidates for the prior strength of the prediction from X, in pseudo-counts.
_PRIOR_COUNTS_GRID = (3.0, 30.0, 100.0, 300.0, 1000.0)
# The rows on which they are compared.
_PRIOR_TRIAL_ROWS = 600
# The weight of a uniform part that is mixed into the basis for scoring. Without it, a count in a
# column that the training half lacks would have a huge loss.
_UNIFORM_WEIGHT = 0.001


class Hyperparameters(NamedTuple):
    """What is chosen for counts with features."""

    # The place on the grid of bandwidths. The first guess is at 0, and higher is narrower.
    bandwidth_index: int
    rank: int
    # The prior strength of the prediction from X, in pseudo-counts.
    prior_counts: float


class _Trial(NamedTuple):
    """A short fit to the training half of the counts."""

    validation_loss: float
    B: Array
    W: Array


def choose_rank(Y: Observations, settings: Settings) -> int:
    """Return the rank for rows without features: the user's, or else an estimate."""
    if settings.rank is not None:
        return settings.rank
    if _spectrum_would_mislead(Y, settings):
        return _rank_by_held_out_entries(Y, None, settings)
    rng = np.random.RandomState(settings.seed)
    if not settings.is_poisson:
        return rank_above_noise(Y, rng)
    training, validation = Y.split_counts(rng)
    rank = rank_of_counts(training, validation, None, rng)
    if _is_plausible(rank, Y):
        return rank
    return _rank_by_held_out_entries(Y, None, settings, guess=rank)


def choose_hyperparameters(
    Y: Observations,
    features_at: Callable[[int], Array],
    settings: Settings,
    *,
    search_bandwidth: bool,
) -> Hyperparameters:
    """Choose the hyperparameters of counts with features, by count splitting.

    `features_at` returns Z for a place on the grid of bandwidths.
    """
    rng = np.random.RandomState(settings.seed)
    training, validation = Y.split_counts(rng)
    fixed_rank = settings.rank
    if fixed_rank is None and _spectrum_would_mislead(Y, settings):
        fixed_rank = _rank_by_held_out_entries(Y, features_at(0), settings)

    @cache
    def trial_at(bandwidth_index: int) -> _Trial:
        settings.report("choosing")
        Z = features_at(bandwidth_index)
        rank = fixed_rank or rank_of_counts(training, validation, Z, rng)
        A, W = factorise(training, Z, rank, settings.for_trial(_BANDWIDTH_TRIAL_STEPS)).factors
        B = Z @ A
        return _Trial(_multinomial_loss(validation, B, W), B, W)

    bandwidth_index = _best_bandwidth_index(trial_at) if search_bandwidth else 0
    trial = trial_at(bandwidth_index)
    prior_counts = _best_prior_counts(trial, training, validation)
    rank = trial.W.shape[1]
    if fixed_rank is None and not _is_plausible(rank, Y):
        rank = _rank_by_held_out_entries(Y, features_at(bandwidth_index), settings, guess=rank)
    return Hyperparameters(bandwidth_index, rank, prior_counts)


def _best_bandwidth_index(trial_at: Callable[[int], _Trial]) -> int:
    """Walk from 0 to wider kernels while the loss falls; if it does not, to narrower ones."""
    index = 0
    for direction in (-1, 1):
        while (
            abs(index) < _MAX_BANDWIDTH_INDEX
            and trial_at(index + direction).validation_loss < trial_at(index).validation_loss
        ):
            index += direction
        if index != 0:
            break
    return index


def _best_prior_counts(trial: _Trial, training: Observations, validation: Observations) -> float:
    """Return the prior strength whose posterior shares best predict the validation half."""
    training = training.head(_PRIOR_TRIAL_ROWS)
    validation = validation.head(_PRIOR_TRIAL_ROWS)
    predicted = trial.B[:_PRIOR_TRIAL_ROWS]
    losses = []
    for prior_counts in _PRIOR_COUNTS_GRID:
        shares = poisson.posterior_shares(training, trial.W, predicted, prior_counts)
        losses.append(_multinomial_loss(validation, shares, trial.W))
    return _PRIOR_COUNTS_GRID[np.argmin(losses)]


def _multinomial_loss(Y: Observations, B: Array, W: Array) -> float:
    """Return the negative log likelihood of the counts given each row's total, up to a constant."""
    B = np.maximum(B, MIN_ENTRY)
    shares = B / Y.observed_totals(B, W)[:, None]
    smoothed_W = (1 - _UNIFORM_WEIGHT) * W + _UNIFORM_WEIGHT / len(W)
    return Y.ratio_sums(shares, smoothed_W).log_ratio_sum


def _spectrum_would_mislead(Y: Observations, settings: Settings) -> bool:
    """Whether Y has missing entries, rescaled counts, or too few columns for the squared loss."""
    if Y.missing.nnz:
        return True
    if settings.is_poisson:
        return Y.has_fractional_counts()
    return Y.n_columns < _MIN_COLUMNS_FOR_SPECTRUM


def _is_plausible(rank: int, Y: Observations) -> bool:
    """Whether a rank from count splitting is low enough to accept.

    The halves of an overdispersed count are correlated, so its noise passes for many parts.
    """
    return rank <= min(_MAX_UNCHECKED_RANK, Y.n_columns // 2)


def _rank_by_held_out_entries(
    Y: Observations, Z: Array | None, settings: Settings, guess: int = 1
) -> int:
    """Raise the rank from 1 for as long as it imputes held-out entries significantly better.

    A `guess` is accepted at once if it is significantly better than the rank just below it.
    """
    n_rows = _RANK_TRIAL_ENTRIES // Y.n_columns
    n_rows = int(np.clip(n_rows, _MIN_RANK_TRIAL_ROWS, _MAX_RANK_TRIAL_ROWS))
    rng = np.random.RandomState(settings.seed)
    held_out = Y.head(n_rows).hold_out_entries(_HELD_OUT_FRACTION, rng)
    if len(held_out.values) == 0:
        return guess
    trial_Z = None if Z is None else Z[:n_rows]

    @cache
    def errors_at(rank: int) -> Array:
        settings.report(f"trying rank {rank}")
        return _imputation_errors(held_out, trial_Z, rank, settings)

    if guess > 1 and is_improvement(errors_at(guess - 1), errors_at(guess)):
        return guess
    best_rank = 1
    for rank in range(2, min(MAX_AUTO_RANK, Y.n_columns) + 1):
        if rank > best_rank + _RANK_PATIENCE:
            break
        if is_improvement(errors_at(best_rank), errors_at(rank)):
            best_rank = rank
    return best_rank


def _imputation_errors(
    held_out: HeldOutEntries, Z: Array | None, rank: int, settings: Settings
) -> Array:
    """Fit at this rank, and return (√imputed - √true)² for each held-out entry.

    Square roots stabilise the variance of counts, and keep a few wild imputations from deciding.
    """
    training = held_out.training
    coef, W = factorise(training, Z, rank, settings.for_trial(_RANK_TRIAL_STEPS)).factors
    if Z is None:
        B = coef
    else:
        # Features predict shares, which each row's total turns into counts.
        B = np.maximum(Z @ coef, MIN_ENTRY)
        predicted_totals = np.maximum(training.observed_totals(B, W), _MIN_PREDICTED_TOTAL)
        B *= (training.row_totals / predicted_totals)[:, None]
    imputed = product_at(held_out.mask, B, W).data
    return np.square(np.sqrt(imputed) - np.sqrt(held_out.values))
