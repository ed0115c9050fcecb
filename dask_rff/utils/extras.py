"""Optional dependencies, imported on use."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs the extra: pip install 'dask-rff[{extra}]'") from error


def is_installed(module: str) -> bool:
    try:
        import_module(module)
    except ImportError:
        return False
    return True
