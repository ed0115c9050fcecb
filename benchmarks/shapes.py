"""A default fit beside the floor, for other widths, chunks, precisions and maps."""

from functools import partial

import dask.array as da

from benchmarks.tools import data, floor, header, race, row
from dask_rff import KernelRidge, NystromFeatures, RandomFourierFeatures, SignedNMF

# N, p, D and the rows of a chunk.
CASES = [
    (2_000_000, 32, 256, 50_000),
    (50_000, 32, 8192, 10_000),
    (200_000, 784, 2048, 10_000),
    (200_000, 32, 2048, 500),
    (200_000, 32, 2048, 200_000),
]


def main():
    header("N", "p", "D", "Chunk rows", "Floor, s", "Fit, s", "Share of the floor's speed")
    for N, p, D, rows in CASES:
        X, Y = (da.from_array(values, chunks=(rows, -1), name=False) for values in data(N, p))
        model = SignedNMF(RandomFourierFeatures(D), progress=False)
        best, fit = race({"floor": floor(N, D), "fit": partial(model.fit, X, Y)}, 2).values()
        row(f"{N:,}", p, f"{D:,}", f"{rows:,}", f"{best:.2f}", f"{fit:.2f}", f"{best / fit:.0%}")

    print()
    header("Fit at N = 200,000 and D = 2,048", "Precision", "Floor, s", "Fit, s", "Share")
    X, Y = data(200_000)
    for name, model in {
        "Fourier": KernelRidge(RandomFourierFeatures(2048), precision="float64"),
        "Matérn Nyström": KernelRidge(NystromFeatures(2048, kernel="matern")),
        "Laplacian Nyström": KernelRidge(NystromFeatures(2048, kernel="laplacian")),
    }.items():
        [fit] = race({"fit": partial(model.set_params(progress=False).fit, X, Y)}, 1).values()
        [best] = race({"floor": floor(len(X), 2048, dtype=model.precision_)}, 1).values()
        row(name, model.precision_, f"{best:.2f}", f"{fit:.2f}", f"{best / fit:.0%}")
