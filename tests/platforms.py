"""Marks for the tests that need what Windows, or Wine, lacks."""

import os
import sys

import pytest


def not_on_windows(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows {reason}")


def not_under_wine(reason):
    return pytest.mark.skipif(
        "WINEPREFIX" in os.environ and sys.platform == "win32", reason=f"Wine {reason}"
    )


needs_symlinks = not_under_wine("makes no symbolic links")
needs_time_zones = not_under_wine("lacks the system's time zone database, which Arrow reads")
needs_wildcard_names = not_on_windows("allows neither * nor ? in a name")
needs_fork = not_on_windows("has no fork")
needs_signals = not_on_windows("cannot send SIGINT or SIGKILL to one process")
needs_rlimits = not_on_windows("has no resource limits")
needs_modes = not_on_windows("has no permission bits")
