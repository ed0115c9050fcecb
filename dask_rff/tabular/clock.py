"""The time limit of a self-tuning fit. Without one, no clock has any effect on a model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Clock:
    limit: float = math.inf
    start: float = field(default_factory=time.monotonic)
    # What the limit has cut short, in the order in which it did.
    cuts: dict[str, None] = field(default_factory=dict)

    @property
    def left(self) -> float:
        return self.limit - (time.monotonic() - self.start)

    def allows(self, seconds: float, what: str) -> bool:
        """Whether so much time is left. If it is not, `what` is noted as cut short."""
        if not (is_left := seconds <= self.left):
            self.cuts[what] = None
        return is_left

    def alarm(self, share: float, what: str) -> Callable[[], bool]:
        """Return what says whether this share of the time that is now left has passed."""
        spare = (1 - share) * self.left
        return lambda: not self.allows(spare, what)
