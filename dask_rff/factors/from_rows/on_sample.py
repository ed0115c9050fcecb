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
from dask_rff.factors.from_rows.observations import Block, Observations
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


def factorise(Y: Observations, Z: Array | None, rank: int, settings: Settings) -> Factorisation:
    """Return the fit with the lowest loss among `n_init` starts. Z is None without features."""
    if rank > Y.n_columns:
        # scikit-learn's checks look for "n_features".
        raise ValueError(
            f"rank={rank} is above the number of outputs, n_features={Y.n_columns}. Lower rank."
        )
    rng = np.random.RandomState(settings.seed)
    residuals = PearsonResiduals.of(Y, Z)
    fits = []
    for start in range(settings.n_init):
        basis = residuals.starting_basis(rank, rng, at_random=start > 0)
        fits.append(_fit_from(basis, Y, Z, settings))

    best, *others = sorted(fits, key=lambda fit: fit.losses[-1])
    if not others:
        return best
    other_bases = [fit.factors.basis for fit in others]
    return replace(best, stability=part_stability(best.factors.basis, other_bases))


def _fit_from(W: Array, Y: Observations, Z: Array | None, settings: Settings) -> Factorisation:
    """Descend from one starting basis."""
    step: Step
    if settings.is_poisson:
        step = partial(poisson.em_step, InMemoryReduction([Block(Y, Z)]))
        # Each row's total, or each feature's unit weight, starts evenly spread over the parts.
        totals = np.maximum(Y.row_totals, MIN_ENTRY) if Z is None else np.ones(Z.shape[1])
        rank = W.shape[1]
        coef = np.outer(totals, np.full(rank, 1 / rank))
    else:
        step = partial(squared.alternating_step, Y)
        coef = squared.fit_amounts(Y, W)
    in_memory_settings = replace(settings, tol=_IN_MEMORY_TOLERANCE_RATIO * settings.tol)
    return run_descent(step, Iterate(coef, W), in_memory_settings)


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
