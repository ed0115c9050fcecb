"""Importing dependencies only at the moment when a feature needs them.

That holds for the optional extras, and also for Dask, distributed and Zarr, which a process that
only loads a model and predicts never imports. Functions that use those import them themselves.
"""

import sys
import threading
from importlib import import_module
from types import ModuleType

_IMPORT_LOCK = threading.RLock()


def import_extra(module: str, extra: str, user: str) -> ModuleType:
    """Import a module, or raise an ImportError that says how to install it.

    `extra` is the extra of dask-rff that provides it. `user` names the feature that needs it, and
    starts the message, as "Plotting" does.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs the extra: pip install 'dask-rff[{extra}]'") from error


def import_dask() -> None:
    """Import all that a fit needs of Dask, in one thread at a time.

    Threads that enter a package's circular imports at different modules find them half done.
    """
    with _IMPORT_LOCK:
        import_module("dask.array")
        import_module("distributed")


def is_instance(value: object, module: str, *class_names: str) -> bool:
    """`isinstance` for classes of a module that may not be imported, and then has no instances."""
    if module not in sys.modules:
        return False
    # Unlike a look-up in `sys.modules`, this waits if another thread is importing the module.
    imported = import_module(module)
    return any(isinstance(value, getattr(imported, name)) for name in class_names)


def is_installed(module: str) -> bool:
    """Whether a module can be imported. This imports it to find out."""
    try:
        import_module(module)
    except ImportError:
        return False
    return True
