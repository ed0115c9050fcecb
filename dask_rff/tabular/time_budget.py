"""The `time_limit` of a self-tuning fit. Without one, no clock has any effect on a model.

`AutoKernelRegressor` and `AutoKernelClassifier` start one in `fit`, and pass it to every step.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class TimeBudget:
    """Counts down from its creation. Each costly step asks it first, and shrinks if refused."""

    limit: float = math.inf
    start: float = field(default_factory=time.monotonic)
    # The steps that were refused, as an ordered set. Users see them as `cut_short_`.
    steps_cut_short: dict[str, None] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return self.limit - (time.monotonic() - self.start)

    def allows(self, seconds: float, step: str) -> bool:
        """Whether this many seconds are left. If they are not, `step` is recorded as cut short."""
        if seconds <= self.seconds_left:
            return True
        self.record(step)
        return False

    def record(self, step: str) -> None:
        """Note that this step was cut short."""
        self.steps_cut_short[step] = None

    def deadline(self, share: float, step: str) -> Callable[[], bool]:
        """Return a function that says whether this share of the time now left has passed."""
        reserve = (1 - share) * self.seconds_left
        return lambda: not self.allows(reserve, step)
