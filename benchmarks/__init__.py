"""Speed and memory as ratios to a peer or the floor. Run with `make bench`."""

import os

# These hold OpenBLAS to slower kernels, which would flatter us. It reads them as it loads.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
