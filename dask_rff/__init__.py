"""Kernel learning on data too large for memory.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, as in
Scientific Python's SPEC 1.
"""

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
