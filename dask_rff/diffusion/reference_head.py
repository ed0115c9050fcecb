"""The reference method for two classes: the unpenalised heads of R's OmicSelector.

A *head* is the linear classifier that `DiffusionClassifier` fits on its k standardised diffusion
coordinates. This module serves three values of its argument `head`:

- "glm" is logistic regression by iteratively reweighted least squares (IRLS), as in R's `glm`.
- "lda" is diagonal linear discriminant analysis.
- "unpenalized" is "glm", or "lda" where that fit is unsafe, as it is for separable classes.

These exist to reproduce R's results. Whether a fit is unsafe depends on where IRLS stops, so this
module does not use the library's own solver. `penalized_head.py` has the default head.
"""

from dataclasses import dataclass
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from dask_rff.diffusion.head import ClassMoments, Head, HeadFit, LabelledCoordinates
from dask_rff.fit.losses import Logistic
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array

# The default `maxit` of R's `glm.control`.
_MAX_IRLS_STEPS = 25
# The relative change of the deviance at which IRLS stops: the default `epsilon` of `glm.control`.
_DEVIANCE_TOLERANCE = 1e-8
# Fitted log-odds beyond this are taken for separation. R's logit link saturates at the same value.
_MAX_LOG_ODDS = 30.0
# A Hessian with a larger condition number leaves some coefficient unidentified. A heuristic.
_MAX_CONDITION_NUMBER = 1e12
# A step ignores the Hessian's singular values below this fraction of the largest, which are noise.
_SINGULAR_VALUE_CUTOFF = 1e-14


def fit_reference_head(
    rows: Reduction[LabelledCoordinates], moments: ClassMoments, *, choice: str, eps: float
) -> HeadFit:
    """Fit the head that `choice` names: "glm", "lda" or "unpenalized". `eps` floors variances."""
    # The sample standard deviation, as in R's `sd`.
    scale = moments.standard_deviations(ddof=1, eps=eps)
    if choice == "lda":
        head = _diagonal_lda(moments, scale, eps, reason="head='lda' was given.")
        return HeadFit(head, needs_warning=False)

    parameters, problem = _fit_by_irls(rows, moments.mean, scale)
    if problem is not None and choice == "unpenalized":
        reason = (
            f"The head is diagonal LDA, as {problem}. Pass head='lda' to choose it outright, or "
            "head='auto' for probabilities."
        )
        return HeadFit(_diagonal_lda(moments, scale, eps, reason), needs_warning=True)

    if problem is None:
        reason = "The logistic regression converged."
    else:
        reason = f"head='glm' was given, although {problem}. head='auto' would add a penalty."
    head = Head(
        kind="glm",
        reason=reason,
        coef=parameters[1:],
        intercept=float(parameters[0]),
        center=moments.mean,
        scale=scale,
    )
    return HeadFit(head, needs_warning=problem is not None)


@dataclass(frozen=True, eq=False)
class _NewtonSums:
    """What a Newton step needs from some rows. The sums of two blocks add up."""

    # Twice the weighted log loss.
    deviance: float
    # The derivatives of the weighted log loss by the k + 1 parameters, with the intercept first.
    gradient: Array
    hessian: Array
    # The largest magnitude of any row's fitted log-odds.
    max_log_odds: float

    def __add__(self, other: "_NewtonSums") -> "_NewtonSums":
        return _NewtonSums(
            deviance=self.deviance + other.deviance,
            gradient=self.gradient + other.gradient,
            hessian=self.hessian + other.hessian,
            max_log_odds=max(self.max_log_odds, other.max_log_odds),
        )


def _sum_newton_terms(
    parameters: Array, center: Array, scale: Array, block: LabelledCoordinates
) -> _NewtonSums:
    """Return the sums of one block of rows at these parameters. This is what each task runs."""
    # The design matrix is held transposed, as (k + 1)×n, so that its long axis is contiguous.
    design = np.ones((len(parameters), len(block.weights)))
    design[1:] = (block.coordinates.T - center[:, None]) / scale[:, None]
    log_odds = parameters @ design
    is_case = block.class_codes.astype(float)

    loss = Logistic()
    deviance = 2 * block.weights @ loss.value(is_case, log_odds)
    gradient = design @ (block.weights * loss.gradient(is_case, log_odds))
    design *= np.sqrt(block.weights * loss.hessian(is_case, log_odds))
    return _NewtonSums(
        deviance=float(deviance),
        gradient=gradient,
        hessian=design @ design.T,
        max_log_odds=np.abs(log_odds).max(initial=0),
    )


class _LogisticFit(NamedTuple):
    # The last finite iterate: the intercept, and then the k coefficients.
    parameters: Array
    # What makes the fit unsafe, as a clause for a message, or None if nothing does.
    problem: str | None


def _fit_by_irls(rows: Reduction[LabelledCoordinates], center: Array, scale: Array) -> _LogisticFit:
    """Maximise the likelihood by full Newton steps from zero, with one pass over the rows each.

    For the logit link, these are the steps of iteratively reweighted least squares.
    """

    def sums_at(parameters: Array) -> _NewtonSums:
        return rows.reduce("head", partial(_sum_newton_terms, parameters, center, scale), add)

    parameters = np.zeros(len(scale) + 1)
    sums = sums_at(parameters)
    has_converged = False
    for _ in range(_MAX_IRLS_STEPS):
        step = np.linalg.lstsq(sums.hessian, -sums.gradient, rcond=_SINGULAR_VALUE_CUTOFF)[0]
        next_sums = sums_at(parameters + step) if np.isfinite(step).all() else None
        if next_sums is None or not np.isfinite(next_sums.deviance):
            return _LogisticFit(parameters, "a logistic coefficient is not finite")
        deviance_change = abs(next_sums.deviance - sums.deviance)
        has_converged = deviance_change < _DEVIANCE_TOLERANCE * next_sums.deviance
        parameters = parameters + step
        sums = next_sums
        if has_converged:
            break
    return _LogisticFit(parameters, _diagnose(sums, has_converged))


def _diagnose(sums: _NewtonSums, has_converged: bool) -> str | None:
    """Return what makes the fit that ended with these sums unsafe, if anything does."""
    if sums.max_log_odds > _MAX_LOG_ODDS:
        return (
            f"the logistic fit reaches log-odds of {sums.max_log_odds:.3g}, beyond "
            f"{_MAX_LOG_ODDS:g}: the classes are separable, or nearly"
        )
    if not has_converged:
        return f"the logistic fit did not converge in {_MAX_IRLS_STEPS} steps"
    eigenvalues = np.linalg.eigvalsh(sums.hessian)
    if eigenvalues[0] * _MAX_CONDITION_NUMBER <= eigenvalues[-1]:
        return "a logistic coefficient is not identified"
    return None


def _diagonal_lda(moments: ClassMoments, scale: Array, eps: float, reason: str) -> Head:
    """Return Fisher's linear discriminant for a diagonal covariance matrix. It needs no pass.

    On the standardised coordinates, coef = (case mean - control mean) / (pooled variance + eps).
    The score is 0 midway between the two means, whatever the sizes of the classes.
    """
    between_squares = moments.class_weights @ moments.class_offsets**2
    within_squares = np.maximum(moments.sum_of_squares - between_squares, 0)
    pooled_variances = moments.variances(within_squares, ddof=2) / scale**2
    control_mean, case_mean = moments.class_offsets / scale
    coef = (case_mean - control_mean) / (pooled_variances + eps)
    return Head(
        kind="diag_lda",
        reason=reason,
        coef=coef,
        intercept=-float(coef @ (case_mean + control_mean)) / 2,
        center=moments.mean,
        scale=scale,
    )
