"""Kernel learning on data too large for memory.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, as in
Scientific Python's SPEC 1.
"""

import threading

import lazy_loader

__version__ = "0.4.0"

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# Threads that enter scikit-learn's circular imports at different modules find them half done.
_import_lock = threading.RLock()


def __getattr__(name: str) -> object:
    with _import_lock:
        return _import_name(name)
