"""A linear two-class head on standardised coordinates: logistic regression or diagonal LDA."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

HEADS = ("auto", "glm", "lda")

_MOST_STEPS = 25
_TOLERANCE = 1e-8
_LARGEST_LOG_ODDS = 30.0
_LARGEST_CONDITION = 1e12


@saved_as("head", "kind reason coef intercept center scale")
@dataclass(frozen=True, eq=False)
class Head:
    """score = intercept + coef · (coordinates - center) / scale.

    Attributes
    ----------
    kind : "glm", "diag_lda" or "constant"
    reason : str
        Why the model has this kind.
    coef, center, scale : arrays of k
    intercept : float
    """

    kind: str
    reason: str
    coef: Array
    intercept: float
    center: Array
    scale: Array

    def scores(self, coordinates: Array) -> Array:
        return (coordinates - self.center) @ (self.coef / self.scale) + self.intercept


@dataclass(frozen=True, eq=False)
class NewtonSums:
    """The logistic likelihood of some rows at one head. The intercept comes first."""

    deviance: float
    gradient: Array
    hessian: Array
    largest_log_odds: float

    @classmethod
    def of(cls, head: Head, coordinates: Array, is_case: Array) -> Self:
        design = np.ones((coordinates.shape[1] + 1, len(coordinates)))
        design[1:] = (coordinates.T - head.center[:, None]) / head.scale[:, None]
        signs = np.where(is_case, 1.0, -1.0)
        margins = signs * (np.append(head.intercept, head.coef) @ design)
        # From the odds against the likelier class, which neither overflow nor lose digits.
        odds = np.exp(-np.abs(margins))
        deviance = 2 * (np.log1p(odds).sum() + np.maximum(-margins, 0).sum())
        gradient = design @ (signs * np.where(margins > 0, odds, 1) / (1 + odds))
        design *= np.sqrt(odds) / (1 + odds)
        return cls(float(deviance), gradient, design @ design.T, np.abs(margins).max(initial=0))

    def __add__(self, other: "NewtonSums") -> "NewtonSums":
        return NewtonSums(
            self.deviance + other.deviance,
            self.gradient + other.gradient,
            self.hessian + other.hessian,
            max(self.largest_log_odds, other.largest_log_odds),
        )


@dataclass(frozen=True, eq=False)
class ClassSums:
    """Of the coordinates: their mean and squares about it; each class's count and mean less it."""

    mean: Array
    squares: Array
    counts: Array
    shifts: Array


def fit_head(
    choice: str, sums: ClassSums, eps: float, newton_sums: Callable[[Head], NewtonSums]
) -> tuple[Head, bool]:
    """The head, and whether users should hear its reason."""
    scale = np.maximum(np.sqrt(sums.squares / (sums.counts.sum() - 1)), eps)
    reason = "No diffusion mode is above eig_floor, so every score is 0."
    zero = Head("constant", reason, np.zeros(len(scale)), 0.0, sums.mean, scale)
    if len(scale) == 0:
        return zero, True
    if choice == "lda":
        return _diagonal_lda(zero, sums, eps, "head='lda' was given."), False
    head, fault = _logistic(zero, newton_sums)
    if fault is None:
        return replace(head, kind="glm", reason="The logistic regression converged."), False
    if choice == "glm":
        reason = f"head='glm' was given, although {fault}. head='auto' would use diagonal LDA."
        return replace(head, kind="glm", reason=reason), True
    reason = f"The head is diagonal LDA, as {fault}. Pass head='lda' to choose it outright."
    return _diagonal_lda(zero, sums, eps, reason), True


def probabilities(scores: Array) -> Array:
    return np.column_stack([expit(-scores), expit(scores)])


def _logistic(head: Head, newton_sums: Callable[[Head], NewtonSums]) -> tuple[Head, str | None]:
    """The last finite iterate, and what makes it unsafe, if anything."""
    sums, converged = newton_sums(head), False
    for _ in range(_MOST_STEPS):
        step = np.linalg.lstsq(sums.hessian, sums.gradient, rcond=1e-14)[0]
        moved = replace(head, intercept=head.intercept + float(step[0]), coef=head.coef + step[1:])
        after = newton_sums(moved) if np.isfinite(step).all() else None
        if after is None or not np.isfinite(after.deviance):
            return head, "a logistic coefficient is not finite"
        converged = abs(after.deviance - sums.deviance) < _TOLERANCE * after.deviance
        head, sums = moved, after
        if converged:
            break
    if sums.largest_log_odds > _LARGEST_LOG_ODDS:
        return head, (
            f"the logistic fit reaches log-odds of {sums.largest_log_odds:.3g}, beyond "
            f"{_LARGEST_LOG_ODDS:g}: the classes are separable, or nearly"
        )
    if not converged:
        return head, f"the logistic fit did not converge in {_MOST_STEPS} steps"
    curvature = np.linalg.eigvalsh(sums.hessian)
    if curvature[0] * _LARGEST_CONDITION <= curvature[-1]:
        return head, "a logistic coefficient is not identified"
    return head, None


def _diagonal_lda(zero: Head, sums: ClassSums, eps: float, reason: str) -> Head:
    within = np.maximum(sums.squares - sums.counts @ sums.shifts**2, 0)
    pooled = within / max(sums.counts.sum() - 2, 1) / zero.scale**2
    control, case = sums.shifts / zero.scale
    coef = (case - control) / (pooled + eps)
    intercept = -float(coef @ (case + control)) / 2
    return replace(zero, kind="diag_lda", reason=reason, coef=coef, intercept=intercept)
