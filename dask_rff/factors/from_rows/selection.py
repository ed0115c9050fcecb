"""The bandwidth, the shrinkage and the rank of the Poisson `KernelNMF`, from held-out rows.

A *trial* is a short fit to the other rows, scored by the deviance of the held-out ones given their
totals. A kernel that memorises its rows gains nothing by that. The search moves one step at a time
on a grid, for as long as the deviance falls.

The features Z are n×D, and the model is Y ≈ Z A W'. All of the constants are heuristics.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY
from dask_rff.factors.descent import Iterate
from dask_rff.factors.from_rows.block import Block, rows_by_batch
from dask_rff.factors.from_rows.observations import Observations, product_at
from dask_rff.factors.from_rows.on_sample import Settings, descend_from, starting_point
from dask_rff.factors.from_rows.pilot import Pilot
from dask_rff.factors.from_rows.rank import MAX_AUTO_RANK
from dask_rff.numerics.paired_test import is_improvement
from dask_rff.utils.arrays import Array

# One row in this many is held out at a time, in as many folds as give this many rows in all.
_N_FOLDS = 5
_N_HELD_OUT_ROWS = 600
# The most steps of a trial.
N_TRIAL_STEPS = 40
# The search goes at most this many places along the grid of bandwidths, in either direction.
_MAX_BANDWIDTH_INDEX = 6
# Each landmark's prior counts, in units of a row's mean total. The search starts at the second.
_SHRINKAGE_GRID = (0.004, 0.03, 0.2, 1.5, 10.0)
# The rank grows by one part at a time, or by one in this many.
_RANK_STEP = 4
# The weight of a uniform part that is mixed into the basis for scoring. Without it, a count in a
# column that the training rows lack would have a huge loss.
_UNIFORM_WEIGHT = 0.001


class Candidate(NamedTuple):
    rank: int
    # The place on the grid of bandwidths. The landmarks' spacing is at 0, and higher is narrower.
    bandwidth: int
    # The place among the ways to scale the columns of X.
    scaling: int = 0
    # The place on the grid of shrinkages.
    shrinkage: int = 1


class SearchSpace(NamedTuple):
    """What may vary."""

    # Returns Z for a bandwidth and a scaling.
    features_at: Callable[[int, int], Array]
    has_bandwidths: bool
    n_scalings: int
    # Whether the features are kernels at landmarks. Only their coefficients have a common prior.
    has_landmarks: bool

    def neighbours(self, centre: Candidate) -> Iterator[Candidate]:
        for change in (-1, 1):
            if self.has_bandwidths and abs(centre.bandwidth + change) <= _MAX_BANDWIDTH_INDEX:
                yield centre._replace(bandwidth=centre.bandwidth + change)
        for change in (-1, 1):
            if self.has_landmarks and 0 <= centre.shrinkage + change < len(_SHRINKAGE_GRID):
                yield centre._replace(shrinkage=centre.shrinkage + change)

    def landmark_prior(self, candidate: Candidate, block: Block) -> float:
        """Return the candidate's shrinkage in pseudo-counts."""
        mean_total = float(block.Y.row_totals.mean())
        return _SHRINKAGE_GRID[candidate.shrinkage] * mean_total if self.has_landmarks else 0.0


def held_out_folds(n_rows: int, seed: int) -> list[tuple[Array, Array]]:
    """Return the positions of the training rows and of the held-out rows of each fold."""
    folds = np.random.RandomState(seed).permutation(n_rows) % _N_FOLDS
    n_folds = min(_N_FOLDS, math.ceil(_N_FOLDS * _N_HELD_OUT_ROWS / n_rows))
    if n_rows < _N_FOLDS:
        return []
    return [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(n_folds)]


def choose_candidate(
    block: Block, space: SearchSpace, pilot: Pilot, settings: Settings
) -> Candidate:
    """Search from the pilot's rank and the first guess of the bandwidth. The block is weighted."""
    best = Candidate(pilot.rank, bandwidth=-1 if space.has_bandwidths else 0)
    folds = held_out_folds(len(block.Y), settings.seed)
    if not folds:
        return best
    features_at = lru_cache(maxsize=1)(space.features_at)

    @cache
    def start_of(fold: int, rank: int) -> Iterate:
        # All candidates share their starts, so that they differ by nothing else.
        training = replace(block, Z=features_at(0, 0)).take(folds[fold][0])
        return starting_point(training, rank, pilot.batch_effects, settings.seed)

    @cache
    def losses_of(candidate: Candidate) -> Array:
        settings.report("choosing")
        starts = [start_of(fold, candidate.rank) for fold in range(len(folds))]
        rows = replace(block, Z=features_at(candidate.bandwidth, candidate.scaling))
        prior = space.landmark_prior(candidate, block)
        trial = replace(settings.for_trial(N_TRIAL_STEPS), landmark_prior=prior)
        losses = []
        for start, (training, held_out) in zip(starts, folds, strict=True):
            fit = descend_from(start, rows.take(training), trial).factors
            losses.append(_row_losses(rows.take(held_out), fit))
        return np.concatenate(losses)

    # The first scaling is kept unless another is clearly better.
    for scaling in range(1, space.n_scalings):
        if is_improvement(losses_of(best), losses_of(best._replace(scaling=scaling))):
            best = best._replace(scaling=scaling)

    previous = None
    while best != previous:
        previous = best
        for neighbour in space.neighbours(previous):
            if _is_preferred(neighbour, previous, losses_of):
                best = neighbour
                break

    # Neighbouring rows together can show parts that the counts of single rows are too few for.
    max_rank = settings.rank or min(MAX_AUTO_RANK, block.Y.n_columns)
    while best.rank < max_rank:
        larger = best._replace(rank=min(best.rank + max(1, best.rank // _RANK_STEP), max_rank))
        if not is_improvement(losses_of(best), losses_of(larger)):
            break
        best = larger
    return best


def _is_preferred(new: Candidate, old: Candidate, losses_of: Callable[[Candidate], Array]) -> bool:
    """A smoother model must only be better, and a rougher one significantly better."""
    if new.bandwidth < old.bandwidth or new.shrinkage > old.shrinkage:
        return bool(losses_of(new).sum() < losses_of(old).sum())
    return is_improvement(losses_of(old), losses_of(new))


def _row_losses(block: Block, fit: Iterate) -> Array:
    """Return each row's negative multinomial log likelihood, up to a constant."""
    B = block.amounts(fit.coef)
    losses = np.zeros(len(B))
    for batch, rows in rows_by_batch(block.batches, len(block.Y)):
        losses[rows] = multinomial_losses(block.Y.take(rows), B[rows], fit.basis_in_batch(batch))
    return losses


def multinomial_losses(Y: Observations, B: Array, W: Array) -> Array:
    """Return each row's -Σ y log p, where p is B W' scaled to sum to 1 where Y is observed."""
    smoothed_W = W + _UNIFORM_WEIGHT * W.mean(axis=0)
    shares = B / np.maximum(Y.observed_totals(B, smoothed_W), MIN_ENTRY)[:, None]
    terms = product_at(Y.values, shares, smoothed_W)
    terms.data = -Y.values.data * np.log(terms.data)
    return terms.sum(axis=1)
