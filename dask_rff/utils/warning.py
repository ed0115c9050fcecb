"""Warnings that point at the user's line of code, however deep in the library they arise.

A fixed `stacklevel` cannot do that, since the same code is reached through calls of varying depth.
"""

import inspect
import warnings
from dataclasses import dataclass
from types import FrameType
from typing import Self

# The packages whose frames may lie between a user's call and the code that warns.
_LIBRARY_PACKAGES = ("dask_rff", "sklearn", "joblib", "contextlib", "functools")
# For each of the user's files, the registry with which Python's default filter shows a warning only
# once. It takes the place of the module's `__warningregistry__`.
_registries: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line from which the user called the library."""
    CallSite.current().warn(message, category)


@dataclass(frozen=True)
class CallSite:
    """A line of the user's code. A lazy task keeps one, to warn after the call has returned."""

    filename: str
    line: int
    module: str

    @classmethod
    def current(cls) -> Self:
        """Return the innermost line on the call stack that is outside the library."""
        frame = inspect.currentframe()
        assert frame is not None
        while frame.f_back and _is_library_frame(frame):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno, _module_name(frame))

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Issue a warning as if it came from this line."""
        registry = _registries.setdefault(self.filename, {})
        warnings.warn_explicit(message, category, self.filename, self.line, self.module, registry)


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_library_frame(frame: FrameType) -> bool:
    package, _, _ = _module_name(frame).partition(".")
    return package in _LIBRARY_PACKAGES
