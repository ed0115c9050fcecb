"""Marks for the tests that need what Windows lacks."""

import sys

import pytest


def not_on_windows(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows {reason}")


needs_fork = not_on_windows("has no fork")
needs_signals = not_on_windows("cannot send SIGINT or SIGKILL to one process")
needs_rlimits = not_on_windows("has no resource limits")
needs_modes = not_on_windows("has no permission bits")
