"""Warnings that point at the user's line, however deep in the library they arise."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Self

# Frames of these packages lie between a user's call and the code that warns.
_INTERMEDIARIES = ("dask_rff", "sklearn", "joblib", "contextlib", "functools")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line from which the library was called."""
    CallSite.current().warn(message, category)


@dataclass(frozen=True)
class CallSite:
    """A line of the user's code. A task keeps one, so that it can warn after the call returned."""

    filename: str
    line: int
    module: str

    @classmethod
    def current(cls) -> Self:
        frame = inspect.currentframe()
        assert frame is not None
        while frame.f_back and _package(frame.f_globals.get("__name__")) in _INTERMEDIARIES:
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__")))

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        registry = _shown.setdefault(self.filename, {})
        warnings.warn_explicit(message, category, self.filename, self.line, self.module, registry)


# For each file, the record with which Python's default filter shows a warning only once.
_shown: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}


def _package(module: object) -> str:
    return str(module).partition(".")[0]
