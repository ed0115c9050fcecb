"""Fits Y ≈ B W' at a given rank to rows in memory, from one or more starts.

W (P×Q) is the basis, and B (n×Q) the amounts. For counts B may be Z A, for features Z (n×D).
`method.py` calls this on the sample, and `selection.py` for each of its trial fits.

This is part of `NMF` and of the Poisson `KernelNMF`. The *basis* W has a column for each of the Q
parts, and Q is the rank. There are D features and P columns of Y.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY, part_stability
from dask_rff.factors.descent import (
    Iterate,
    Step,
    descend,
    extrapolate_in_logs,
    extrapolate_linearly,
)
from dask_rff.factors.from_rows import poisson, squared
from dask_rff.factors.from_rows.block import Block
from dask_rff.factors.from_rows.spectral import PearsonResiduals
from dask_rff.numerics.reduction import InMemoryReduction
from dask_rff.utils.arrays import Array

# The tolerance in memory, as a fraction of the user's `tol`. Most of the loss is noise that no
# step can lower, and steps in memory are cheap. A heuristic.
_IN_MEMORY_TOLERANCE_RATIO = 0.1


def _report_nothing(text: str) -> None:
    """Stand in for a progress bar."""


@dataclass(frozen=True, eq=False)
class Settings:
    """The checked arguments of `NMF`, or of `KernelNMF(loss="poisson")`."""

    is_poisson: bool
    # None if the rank is to be chosen.
    rank: int | None
    n_init: int
    tol: float
    max_iter: int
    seed: int
    # Whether counts are weighted by `CountWeights`.
    is_overdispersed: bool = False
    # The pseudo-counts that draw each landmark's coefficients towards the mean shares.
    landmark_prior: float = 0.0
    # Takes a line of text for the progress bar.
    report: Callable[[str], None] = _report_nothing

    def for_trial(self, max_iter: int) -> "Settings":
        """Return the settings of a short, silent fit from one start."""
        return replace(self, n_init=1, max_iter=max_iter, report=_report_nothing)


@dataclass(frozen=True, eq=False)
class Factorisation:
    """The factors that a descent reached, and its loss at each step."""

    factors: Iterate
    losses: list[float]
    converged: bool
    # Each part's `part_stability`, if there were several starts.
    stability: Array | None = None


def factorise(
    block: Block, rank: int, settings: Settings, batch_effects: Array | None = None
) -> Factorisation:
    """Return the fit with the lowest loss among `n_init` starts, which have any given effects."""
    fits = []
    for number in range(settings.n_init):
        seed = (settings.seed + number) % 2**32
        start = starting_point(block, rank, batch_effects, seed, at_random=number > 0)
        if not settings.is_poisson:
            start = start._replace(coef=squared.fit_amounts(block.Y, start.basis))
        fits.append(descend_from(start, block, settings))

    best, *others = sorted(fits, key=lambda fit: fit.losses[-1])
    if not others:
        return best
    other_bases = [fit.factors.basis for fit in others]
    return replace(best, stability=part_stability(best.factors.basis, other_bases))


def starting_point(
    block: Block, rank: int, batch_effects: Array | None, seed: int, *, at_random: bool = False
) -> Iterate:
    """Return extreme profiles as the basis, with equal amounts of all parts."""
    if rank > block.Y.n_columns:
        # scikit-learn's checks look for "n_features".
        raise ValueError(
            f"rank={rank} is above the number of outputs, n_features={block.Y.n_columns}. Lower "
            "rank."
        )
    if batch_effects is None and block.n_batches > 1:
        batch_effects = np.ones((block.n_batches, block.Y.n_columns))
    # Pooling by landmarks would mix the rows of several slides.
    Z = block.Z if block.n_slides == 1 else None
    residuals = PearsonResiduals.of(block.without_effects(batch_effects), Z)
    basis = residuals.starting_basis(rank, np.random.RandomState(seed), at_random=at_random)
    return Iterate(equal_amounts(block, rank), basis, batch_effects)


def equal_amounts(block: Block, rank: int) -> Array:
    """Spread each row's total, or each feature's unit weight, evenly over the parts."""
    if block.Z is None:
        totals = np.maximum(block.Y.row_totals, MIN_ENTRY)
    else:
        totals = np.ones(block.n_slides * block.Z.shape[1])
    return np.outer(totals, np.full(rank, 1 / rank))


def descend_from(start: Iterate, block: Block, settings: Settings) -> Factorisation:
    """Run the descent on rows in memory."""
    step: Step
    if settings.is_poisson:
        step = partial(
            poisson.em_step,
            InMemoryReduction([block]),
            landmark_prior=settings.landmark_prior,
            n_slides=block.n_slides,
        )
    else:
        step = partial(squared.alternating_step, block.Y)
    in_memory_settings = replace(settings, tol=_IN_MEMORY_TOLERANCE_RATIO * settings.tol)
    return run_descent(step, start, in_memory_settings)


def run_descent(step: Step, start: Iterate, settings: Settings) -> Factorisation:
    """Repeat a step, in memory or by passes, with the momentum that suits the loss."""

    def step_and_report(iterate: Iterate) -> tuple[Iterate, float]:
        updated, loss = step(iterate)
        settings.report(f"loss {loss:.7g}")
        return updated, loss

    extrapolate = extrapolate_in_logs if settings.is_poisson else extrapolate_linearly
    descent = descend(
        step_and_report, start, extrapolate, tol=settings.tol, max_steps=settings.max_iter
    )
    return Factorisation(descent.iterate, descent.losses, descent.converged)
