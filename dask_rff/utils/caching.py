"""`functools.cached_property` without its lock. The library uses this one everywhere.

In Python 3.11, each cached property has one lock that all instances share. Threads that compute it
for different objects wait for each other, and a child that is forked while the lock is held hangs.
Python 3.12 removed the lock. Without it, two threads may both compute a value, which is harmless.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # Type checkers treat the standard class specially, so they are shown that one.
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """A property that is computed on first use, and then stored in the instance."""

        def __init__(self, function: Callable[..., object]) -> None:
            super().__init__(function)
            self.lock = nullcontext()


__all__ = ["cached_property"]
