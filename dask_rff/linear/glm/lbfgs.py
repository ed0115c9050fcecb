"""Preconditioned L-BFGS for a convex objective whose every evaluation is a pass over the rows.

On a quadratic it takes the exact step along each direction at no further cost, and is then the
method of conjugate gradients.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from dask_rff.utils.arrays import Array

# Multiplies a gradient by an approximate inverse of the Hessian.
Inverse: TypeAlias = Callable[[Array], Array]

# The pairs of a step and its change of gradient that are remembered.
MEMORY = 30
_MOST_BACKTRACKS = 12
# The curvature counts as changed once the objective has fallen by this share of it, which is
# when the scores have moved by about 0.2.
_STALE = 0.02


@dataclass(frozen=True, eq=False)
class Evaluation:
    point: Array
    value: float
    gradient: Array
    # The second derivatives by each output's score, summed over the rows.
    curvature: Array
    # Rows that stand for the curvature of all, if they were asked for.
    sample: Any = None


class Objective(Protocol):
    @property
    def is_quadratic(self) -> bool: ...

    @property
    def passes_per_inverse(self) -> float:
        """What `inverse` costs."""

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation: ...

    def inverse(self, at: Evaluation) -> Inverse: ...


@dataclass(frozen=True, eq=False)
class Descent:
    point: Array
    n_evaluations: int
    # The estimate of how far the scores are from the best: a root mean square, by curvature.
    error: float


def descend(
    objective: Objective, start: Array, tol: float, max_iter: int, memory: int = MEMORY
) -> Descent:
    """Go on until the error is below `tol`, rounding stops all progress, or `max_iter` is used."""
    here, count = objective.evaluate(start, True), 1
    pairs: deque[tuple[Array, Array]] = deque(maxlen=memory)
    while True:
        if here.sample is not None:
            # The old factor may be most of the memory.
            inverse = None
            inverse, renewed = objective.inverse(here), (count, here.value)
            here = replace(here, sample=None)
            pairs.clear()
        assert inverse is not None
        step, total = -_two_loops(here.gradient, pairs, inverse), here.curvature.sum()
        error = float(np.sqrt(abs(np.vdot(here.gradient, step)) / total))
        if error <= tol:
            return Descent(here.point + step, count, error)
        is_stale = not objective.is_quadratic and renewed[1] - here.value > _STALE * total
        renews = is_stale and count - renewed[0] >= objective.passes_per_inverse
        there, used = _line_search(objective, here, step, renews, max_iter - count)
        count += used
        if there is None:
            return Descent(here.point, count, error)
        pair = there.point - here.point, there.gradient - here.gradient
        if np.vdot(*pair) > 0:
            pairs.append(pair)
        here = there


def _two_loops(gradient: Array, pairs: deque[tuple[Array, Array]], inverse: Inverse) -> Array:
    """Return the gradient times the inverse Hessian as the pairs correct it (Nocedal 1980)."""
    result, shares = gradient.copy(), []
    for step, change in reversed(pairs):
        shares.append(np.vdot(step, result) / np.vdot(step, change))
        result -= shares[-1] * change
    result = inverse(result)
    if pairs:
        step, change = pairs[-1]
        result *= np.vdot(step, change) / np.vdot(change, inverse(change))
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        result += (share - np.vdot(change, result) / np.vdot(step, change)) * step
    return result


def _line_search(
    objective: Objective, here: Evaluation, step: Array, with_sample: bool, most: int
) -> tuple[Evaluation | None, int]:
    """Return a lower point along the step, if one is found, and the evaluations that it took."""
    tries = min(most, _MOST_BACKTRACKS)
    for count in range(1, tries + 1):
        there = objective.evaluate(here.point + step, with_sample)
        step = there.point - here.point
        before, after = (float(np.vdot(end.gradient, step)) for end in (here, there))
        rise = there.value - here.value
        if not before < 0:
            return None, count
        if objective.is_quadratic and before < after < np.inf:
            return _interpolated(here, there, before / (before - after), before), count
        # Near the goal the values differ by less than their rounding, and only slopes can tell.
        is_level = rise <= 1e-6 * abs(here.value) and after <= -0.8 * before
        if np.isfinite(there.gradient).all() and (rise <= 1e-4 * before or is_level):
            return there, count
        lowest = before / (2 * (before - rise)) if rise > before else 0.5
        step = step * float(np.clip(np.nan_to_num(lowest), 0.05, 0.5))
    return None, tries


def _interpolated(here: Evaluation, there: Evaluation, share: float, slope: float) -> Evaluation:
    """Return the lowest point of a quadratic on the line through two points."""
    point = here.point + share * (there.point - here.point)
    gradient = here.gradient + share * (there.gradient - here.gradient)
    return Evaluation(point, here.value + share * slope / 2, gradient, here.curvature)
