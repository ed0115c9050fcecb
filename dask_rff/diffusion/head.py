"""A linear head on standardised coordinates: logistic regression, or diagonal LDA."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.optimize
from scipy.special import expit, log_softmax, softmax

from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.saved import saved_as

HEADS = ("auto", "unpenalized", "glm", "lda", "penalized")

_MOST_STEPS = 25
_TOLERANCE = 1e-8
_LARGEST_LOG_ODDS = 30.0
_LARGEST_CONDITION = 1e12
_MOST_PENALIZED_STEPS = 2000
# The slope of the mean loss at which the penalised fit stops, and the one that is worth a warning.
_FLAT, _STEEP = 1e-9, 1e-5


@saved_as("head", "kind reason coef intercept center scale")
@dataclass(frozen=True, eq=False)
class Head:
    """score = intercept + coef · (coordinates - center) / scale.

    Attributes
    ----------
    kind : "glm", "diag_lda", "penalized" or "constant"
    reason : str
        Why the model has this kind.
    coef, intercept : array of k and a float; for K > 2 classes, arrays of K×k and K
    center, scale : arrays of k
    """

    kind: str
    reason: str
    coef: Array
    intercept: Array | float
    center: Array
    scale: Array

    def scores(self, coordinates: Array) -> Array:
        return (coordinates - self.center) @ (self.coef / self.scale).T + self.intercept


@dataclass(frozen=True, eq=False)
class NewtonSums:
    """The logistic likelihood of some rows at one head. The intercept comes first."""

    deviance: float
    gradient: Array
    hessian: Array
    largest_log_odds: float

    @classmethod
    def of(cls, head: Head, coordinates: Array, is_case: Array, weights: Array) -> Self:
        design = np.ones((coordinates.shape[1] + 1, len(coordinates)))
        design[1:] = (coordinates.T - head.center[:, None]) / head.scale[:, None]
        signs = np.where(is_case, 1.0, -1.0)
        margins = signs * (np.append(head.intercept, head.coef) @ design)
        # From the odds against the likelier class, which neither overflow nor lose digits.
        odds = np.exp(-np.abs(margins))
        deviance = 2 * weights @ (np.log1p(odds) + np.maximum(-margins, 0))
        gradient = design @ (weights * signs * np.where(margins > 0, odds, 1) / (1 + odds))
        design *= np.sqrt(weights * odds) / (1 + odds)
        return cls(float(deviance), gradient, design @ design.T, np.abs(margins).max(initial=0))

    def __add__(self, other: "NewtonSums") -> "NewtonSums":
        return NewtonSums(
            self.deviance + other.deviance,
            self.gradient + other.gradient,
            self.hessian + other.hessian,
            max(self.largest_log_odds, other.largest_log_odds),
        )


def log_loss(head: Head, coordinates: Array, codes: Array, weights: Array) -> Array:
    """Return the weighted log loss of some rows, and its gradient as `_with` lays a head out."""
    coef = np.atleast_2d(head.coef)
    loss, gradient = 0.0, np.zeros((len(coef), coef.shape[1] + 1))
    for rows in row_slices(len(codes), max(1, 2**17 // len(coef))):
        standard = (coordinates[rows] - head.center) / head.scale
        scores = (standard @ coef.T + head.intercept).T
        # With two classes, the control's score is held at 0.
        logs = log_softmax(scores if len(coef) > 1 else np.vstack([0 * scores, scores]), axis=0)
        own = codes[rows], np.arange(len(standard))
        loss -= weights[rows] @ logs[own]
        errors = np.exp(logs)
        errors[own] -= 1
        errors = errors[-len(coef) :] * weights[rows]
        gradient += np.column_stack([errors.sum(axis=1), errors @ standard])
    return np.append(loss, gradient)


@dataclass(frozen=True, eq=False)
class ClassSums:
    """Of the coordinates: their mean and squares about it; each class's weight and mean less it."""

    mean: Array
    squares: Array
    counts: Array
    shifts: Array
    # The number of observations: the total weight, or the rows if there are more of those.
    n: float

    def variances(self, squares: Array, spent: int) -> Array:
        """Return the variances behind these squares, which were taken about `spent` means."""
        return squares * (self.n / self.counts.sum()) / max(self.n - spent, 1)


def constant_head(sums: ClassSums, eps: float, spent: int = 1) -> Head:
    """Return the head whose every score is 0, with the centre and scale of the coordinates."""
    scale = np.maximum(np.sqrt(sums.variances(sums.squares, spent)), eps)
    reason = "No diffusion mode is above eig_floor, so every score is 0."
    if (K := len(sums.counts)) == 2:
        return Head("constant", reason, np.zeros(len(scale)), 0.0, sums.mean, scale)
    return Head("constant", reason, np.zeros((K, len(scale))), np.zeros(K), sums.mean, scale)


def fit_penalized(
    sums: ClassSums, eps: float, alpha: float, losses: Callable[[Head], Array]
) -> tuple[Head, bool]:
    """Minimise Σ w·loss + (alpha/2) ‖coef‖², and say whether users should hear the head's reason.

    `losses` sums `log_loss` over the rows. L-BFGS needs no matrix that grows with the square of
    the number of classes.
    """
    zero, weight = constant_head(sums, eps, spent=0), sums.counts.sum()
    start = np.column_stack([np.atleast_1d(zero.intercept), np.atleast_2d(zero.coef)])
    penalties = np.tile(np.append(0, np.full(len(zero.scale), alpha)), len(start))

    def objective(values: Array) -> tuple[float, Array]:
        found, pull = losses(_with(zero, values)), penalties * values
        return (found[0] + pull @ values / 2) / weight, (found[1:] + pull) / weight

    options = {"maxiter": _MOST_PENALIZED_STEPS, "gtol": _FLAT, "ftol": 1e-15, "maxcor": 50}
    result = scipy.optimize.minimize(
        objective, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    short = bool(np.abs(result.jac).max() > _STEEP)
    outcome = f"did not converge in {result.nit} steps. Raise alpha" if short else "converged"
    reason = f"The penalised logistic regression {outcome}."
    return replace(_with(zero, result.x), kind="penalized", reason=reason), short


def _with(head: Head, values: Array) -> Head:
    """Return the head with these values: for each score, its intercept and then its coef."""
    if head.coef.ndim == 1:
        return replace(head, intercept=float(values[0]), coef=values[1:])
    table = values.reshape(len(head.coef), -1)
    return replace(head, intercept=table[:, 0].copy(), coef=table[:, 1:].copy())


def fit_unpenalized(
    choice: str, sums: ClassSums, eps: float, newton_sums: Callable[[Head], NewtonSums]
) -> tuple[Head, bool]:
    """Return a two-class head, and whether users should hear its reason."""
    zero = constant_head(sums, eps)
    if choice == "lda":
        return _diagonal_lda(zero, sums, eps, "head='lda' was given."), False
    head, fault = _logistic(zero, newton_sums)
    if fault is None:
        return replace(head, kind="glm", reason="The logistic regression converged."), False
    if choice == "glm":
        reason = f"head='glm' was given, although {fault}. head='auto' would add a penalty."
        return replace(head, kind="glm", reason=reason), True
    reason = (
        f"The head is diagonal LDA, as {fault}. Pass head='lda' to choose it outright, or "
        "head='auto' for probabilities."
    )
    return _diagonal_lda(zero, sums, eps, reason), True


def probabilities(scores: Array) -> Array:
    """Return each class's probability, from N scores for two classes or N×K for more."""
    if scores.ndim == 2:
        return softmax(scores, axis=1)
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
    pooled = sums.variances(within, 2) / zero.scale**2
    control, case = sums.shifts / zero.scale
    coef = (case - control) / (pooled + eps)
    intercept = -float(coef @ (case + control)) / 2
    return replace(zero, kind="diag_lda", reason=reason, coef=coef, intercept=intercept)
