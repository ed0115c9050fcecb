"""Importing optional dependencies, at the moment when a feature needs them."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str, user: str) -> ModuleType:
    """Import a module, or raise an ImportError that says how to install it.

    `extra` is the extra of dask-rff that provides it. `user` names the feature that needs it, and
    starts the message, as "Plotting" does.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs the extra: pip install 'dask-rff[{extra}]'") from error


def is_installed(module: str) -> bool:
    """Whether a module can be imported. This imports it to find out."""
    try:
        import_module(module)
    except ImportError:
        return False
    return True
