"""Compiled loops that find each row's region in a layer of kernels, and evaluate its kernel.

They are written in the kernel language of docs/kernels.md. No index is checked, so only
`predictor.py` calls them. `coordinates` is n_rows×n_coordinates, in float32.
"""

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.functions import MATERN
from dask_rff.numerics.simd.values import Pointer, Value

# The landmarks of one region. A row costs their square to fit, and the number of regions is free.
N_LANDMARKS = 256
# The exponential kernel. Unlike smoother ones, it is well conditioned at any bandwidth.
EXPONENTIAL = MATERN[0.5]
# Distances to this many vectors of landmarks are summed at once, to hide the latency of each sum.
_VECTORS_PER_TILE = 2


def find_regions(
    code: Code,
    regions: Pointer,
    coordinates: Pointer,
    n_rows: Value,
    n_coordinates: Value,
    hyperplanes: Pointer,
    depth: Value,
) -> None:
    """Write each row's leaf in a complete binary tree of hyperplanes, whose root is node 1.

    `hyperplanes` is 2^depth × (n_coordinates + 1). A row goes from node k to node 2k + 1 if its
    product with the normal vector exceeds the last entry, and otherwise to node 2k.
    """
    with code.loop(0, n_rows) as row:
        regions[row] = 1
    with code.loop(0, depth), code.loop(0, n_rows) as row:
        node = regions[row]
        hyperplane = hyperplanes + node * (n_coordinates + 1)
        point = coordinates + row * n_coordinates
        product = [code.real(0.0)]
        with code.loop(0, n_coordinates, carried=product) as j:
            product[0] = point[j].fma(hyperplane[j], product[0])
        regions[row] = node * 2 + (product[0] > hyperplane[n_coordinates]).to_indicator()
    with code.loop(0, n_rows) as row:
        regions[row] -= 1 << depth


def kernel_sums(
    code: Code,
    sums: Pointer,
    coordinates: Pointer,
    n_rows: Value,
    n_coordinates: Value,
    order: Pointer,
    regions: Pointer,
    landmarks: Pointer,
    gammas: Pointer,
    coef: Pointer,
    n_outputs: Value,
    kernel_values: Pointer,
) -> None:
    """Write Σ coef · k(row, landmark), over the landmarks of each row's region, to `sums`.

    For R regions and m = `N_LANDMARKS`, `landmarks` is R×n_coordinates×m and `coef` R×n_outputs×m.
    Rows are visited in `order`. `kernel_values` is workspace for m numbers.
    """
    lanes = code.lanes
    with code.loop(0, n_rows) as position:
        row = order[position]
        region = regions[row]
        point = coordinates + row * n_coordinates
        gamma = code.broadcast(gammas + region)
        with code.loop(0, N_LANDMARKS, _VECTORS_PER_TILE * lanes) as first:
            tile = landmarks + (region * n_coordinates * N_LANDMARKS + first)
            squared_distances = [code.zeros(sums)] * _VECTORS_PER_TILE
            with code.loop(0, n_coordinates, carried=squared_distances) as j:
                x = code.broadcast(point + j)
                for i, total in enumerate(squared_distances):
                    difference = x - code.load(tile + (j * N_LANDMARKS + i * lanes))
                    squared_distances[i] = difference.fma(difference, total)
            for i, total in enumerate(squared_distances):
                [values] = EXPONENTIAL(total * gamma)
                code.store(kernel_values + (first + i * lanes), values)

        with code.loop(0, n_outputs) as output:
            weights = coef + (region * n_outputs + output) * N_LANDMARKS
            total = code.zeros(sums)
            for start in range(0, N_LANDMARKS, lanes):
                total = code.load(kernel_values + start).fma(code.load(weights + start), total)
            code.store_first_lane(sums + (row * n_outputs + output), code.sum_lanes(total))
