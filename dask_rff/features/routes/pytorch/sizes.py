"""The sizes of what a task holds on its device. They are known without importing PyTorch."""

import numpy as np

from dask_rff.utils.arrays import Precision

# Features are evaluated a band of this many values at a time. On a CPU a band stays in cache. On a
# GPU it must outweigh the launch of its kernels.
CPU_BAND, GPU_BAND = 2**18, 2**26


def padded(size: int) -> int:
    """Return the next multiple of 32, which integer products on a GPU need of every size."""
    return -(-size // 32) * 32


def feature_bytes(n_inputs: int, n_components: int, n_outputs: int, block_rows: int) -> int:
    """Return a bound on the bytes with which a GPU evaluates a map and multiplies it by outputs."""
    constants = n_components * (n_inputs + 2 * n_outputs + 4)
    # One block is computed while the next arrives, and each is copied once to be centred.
    blocks = 4 * block_rows * (n_inputs + n_outputs + 2)
    band = min(max(GPU_BAND, block_rows * n_inputs // 4), block_rows * n_components)
    return 8 * (constants + blocks + 3 * band)


def summary_bytes(
    n_inputs: int, n_components: int, n_outputs: int, block_rows: int, precision: Precision
) -> int:
    """Return a bound on the bytes with which a GPU sums Z'Z and Y'Z."""
    width = padded(n_components)
    # The float64 total, and a row of tiles that is about to be added to it.
    products = 8 * width * (width + min(width, max(256, padded(width // 16))))
    # The total is copied on its way to the host unless it has no padding to drop.
    copy = 8 * n_components**2 * (width != n_components)
    block = np.dtype(precision).itemsize * width * padded(block_rows)
    return products + copy + block + feature_bytes(n_inputs, n_components, n_outputs, block_rows)
