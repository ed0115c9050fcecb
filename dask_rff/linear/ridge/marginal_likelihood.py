"""The search for the ridge penalty that maximises the marginal likelihood (MacKay 1992).

MacKay's update takes a fit at one penalty to a better penalty,

    update = (effective degrees of freedom) · (noise variance) / ‖coefficients‖²,

and the best penalty is its fixed point. The caller makes the fits and computes the updates, and
`PenaltySearch` says which penalty to try next. `ridge/solver.py` and the self-tuning models use it.

This is how `KernelRidge` chooses alpha="auto".
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

# All of these are heuristics. Steps and slopes are in the natural logarithm of the penalty.

# The search ends once its next step would change the penalty by less than a factor of 1.5.
_MIN_LOG_STEP = math.log(1.5)
# No step changes the penalty by more than a factor of 30.
_MAX_LOG_STEP = math.log(30)
# The slope that is assumed until two points give a secant.
_INITIAL_SLOPE = 0.6
# The bounds on the slope, which make a step between one and five times MacKay's own.
_MIN_SLOPE = 0.2
_MAX_SLOPE = 1.0
# Keeps the logarithm finite if an update is zero.
_MIN_UPDATE_RATIO = 1e-9


class _Iterate(NamedTuple):
    """A penalty that has been tried."""

    log_penalty: float
    # log(update / penalty), which is zero at the fixed point.
    log_ratio: float


@dataclass
class PenaltySearch:
    """Finds the root of log(update / penalty) as a function of log(penalty), by the secant method.

    Repeating the update itself takes ever smaller steps, and would seem to have converged long
    before it has.
    """

    # The penalty to fit with next.
    penalty: float
    # Its lower and upper bounds.
    min_penalty: float
    max_penalty: float
    _previous: _Iterate | None = None

    def advance(self, update: float, *, may_rest: bool = True) -> bool:
        """Step to the next penalty, given MacKay's update of the current one.

        Returns False, and leaves `penalty` as it is, once the search has converged. A caller whose
        own fit has not yet converged passes `may_rest=False`, which makes it step regardless.
        """
        ratio = max(update / self.penalty, _MIN_UPDATE_RATIO)
        current = _Iterate(log_penalty=math.log(self.penalty), log_ratio=math.log(ratio))
        log_step = _clip(current.log_ratio / self._slope(current), -_MAX_LOG_STEP, _MAX_LOG_STEP)
        next_penalty = _clip(self.penalty * math.exp(log_step), self.min_penalty, self.max_penalty)
        if may_rest and abs(math.log(next_penalty / self.penalty)) < _MIN_LOG_STEP:
            return False
        self._previous = current
        self.penalty = next_penalty
        return True

    def _slope(self, current: _Iterate) -> float:
        """Estimate how fast `log_ratio` falls as `log_penalty` rises."""
        previous = self._previous
        if previous is None or current.log_penalty == previous.log_penalty:
            return _INITIAL_SLOPE
        fall = previous.log_ratio - current.log_ratio
        distance = current.log_penalty - previous.log_penalty
        return _clip(fall / distance, _MIN_SLOPE, _MAX_SLOPE)


def _clip(value: float, lower: float, upper: float) -> float:
    return min(max(value, lower), upper)
