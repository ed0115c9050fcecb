"""A cached property that takes no lock."""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, on which a forked child can hang."""

        def __init__(self, function: Any) -> None:
            super().__init__(function)
            self.lock = nullcontext()


__all__ = ["cached_property"]
