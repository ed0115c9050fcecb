"""The search for the penalty under which y is most likely (MacKay 1992)."""

import math
from dataclasses import dataclass

_CLOSE_ENOUGH, _LONGEST_STEP = math.log(1.5), math.log(30)


@dataclass
class PenaltySearch:
    """Finds the penalty that MacKay's update leaves as it is, by secants between its logarithms.

    The update alone takes ever smaller steps, and would seem to have arrived long before it has.
    """

    penalty: float
    least: float
    most: float
    _last: tuple[float, float] | None = None

    def moved(self, update: float, *, may_rest: bool = True) -> bool:
        """Take the update of the current penalty, and return whether to try another."""
        here, pull, slope = math.log(self.penalty), math.log(max(update / self.penalty, 1e-9)), 0.6
        if self._last is not None and here != self._last[0]:
            slope = min(max((self._last[1] - pull) / (here - self._last[0]), 0.2), 1.0)
        step = min(max(pull / slope, -_LONGEST_STEP), _LONGEST_STEP)
        better = min(max(self.penalty * math.exp(step), self.least), self.most)
        if may_rest and abs(math.log(better / self.penalty)) < _CLOSE_ENOUGH:
            return False
        self._last, self.penalty = (here, pull), better
        return True
