"""The sizes of the tensors that a task holds on its GPU, computed without importing PyTorch.

`route.py` uses these bounds to refuse a fit that cannot run, and `products.py` to reserve memory.
A task works on one *block* of rows at a time, and evaluates a *band* of that block's features at a
time. The cross-product matrix Z'Z is updated in *tiles*.
"""

import numpy as np

from dask_rff.utils.arrays import Precision

# The feature values in one band on a CPU, where a band should stay in cache. A heuristic.
CPU_BAND_VALUES = 2**18
# The same on a GPU, where a band's work must outweigh the launch of its kernels. A heuristic.
GPU_BAND_VALUES = 2**26
# Each band reads the whole block of rows, so it has at least one feature for this many inputs. A
# heuristic.
INPUTS_PER_BAND_FEATURE = 4
# Every dimension of an integer product is padded to a multiple of this, which satisfies CUDA.
SIZE_MULTIPLE = 32
# On a GPU, Z'Z is updated in about this many rows of tiles...
_N_GPU_TILE_ROWS = 16
# ...each of at least this height, to keep its cores busy. Both are heuristics.
_MIN_GPU_TILE_HEIGHT = 256


def padded(size: int) -> int:
    """Return the size rounded up to a multiple of `SIZE_MULTIPLE`."""
    return -(-size // SIZE_MULTIPLE) * SIZE_MULTIPLE


def gpu_tile_height(order: int) -> int:
    """Return how many rows of a cross-product matrix of this order a GPU updates in one product."""
    return max(_MIN_GPU_TILE_HEIGHT, padded(order // _N_GPU_TILE_ROWS))


def feature_bytes(n_inputs: int, n_components: int, n_outputs: int, block_rows: int) -> int:
    """Return a bound on the bytes with which a GPU evaluates a map and multiplies it by outputs."""
    # For each feature: its frequencies or its landmark, coefficients, totals and a few constants.
    map_values = n_components * (n_inputs + 2 * n_outputs + 4)
    # One block is computed while the next arrives, and each is copied once to be centred.
    block_values = 4 * block_rows * (n_inputs + n_outputs + 2)
    max_band_values = max(GPU_BAND_VALUES, block_rows * n_inputs // INPUTS_PER_BAND_FEATURE)
    band_values = min(max_band_values, block_rows * n_components)
    # A band has up to two temporary copies, and everything is counted as float64.
    return 8 * (map_values + block_values + 3 * band_values)


def cross_product_bytes(
    n_inputs: int, n_components: int, n_outputs: int, block_rows: int, precision: Precision
) -> int:
    """Return a bound on the bytes with which a GPU sums Z'Z and Y'Z."""
    order = padded(n_components)
    total_bytes = 8 * order**2
    # A row of tiles that is about to be added to the total.
    tile_bytes = 8 * order * min(order, gpu_tile_height(order))
    # The total is copied on its way to the host, unless it has no padding to drop.
    copy_bytes = 0 if order == n_components else 8 * n_components**2
    block_bytes = np.dtype(precision).itemsize * order * padded(block_rows)
    evaluation_bytes = feature_bytes(n_inputs, n_components, n_outputs, block_rows)
    return total_bytes + tile_bytes + copy_bytes + block_bytes + evaluation_bytes
