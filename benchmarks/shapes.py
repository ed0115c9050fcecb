"""`KernelRidge` with a given gamma and alpha beside the floor, for several shapes and maps."""

from functools import partial

import dask.array as da

from benchmarks.tools import data, floor, header, race, row
from dask_rff import KernelRidge, NystromFeatures, RandomFourierFeatures

MAPS = {"Fourier": RandomFourierFeatures, "Matérn": partial(NystromFeatures, kernel="matern")}
# The map, N, p, D, the rows of a chunk, and the precision.
CASES = [
    ("Fourier", 200_000, 32, 2048, 50_000, "auto"),
    ("Fourier", 100_000, 32, 8192, 50_000, "auto"),
    ("Fourier", 2_000_000, 32, 256, 50_000, "auto"),
    ("Fourier", 200_000, 784, 2048, 10_000, "auto"),
    ("Matérn", 200_000, 32, 2048, 50_000, "auto"),
    ("Fourier", 200_000, 32, 4096, 50_000, "int8"),
    ("Fourier", 200_000, 32, 2048, 500, "auto"),
    ("Fourier", 200_000, 32, 2048, 50_000, "float32"),
    ("Fourier", 200_000, 32, 2048, 50_000, "float64"),
]


def case(name, N, p, D, rows, precision):
    X, Y = (da.from_array(values, chunks=(rows, -1), name=False) for values in data(N, p))
    features = MAPS[name](D, gamma=1 / (4 * p))
    model = KernelRidge(features, alpha=0.1, precision=precision, progress=False)
    best, fit = race({"floor": floor(N, D), "fit": partial(model.fit, X, Y)}, 2).values()
    sizes = f"{N:,}", p, f"{D:,}", f"{rows:,}"
    row(name, *sizes, model.precision_, f"{best:.2f}", f"{fit:.2f}", f"{best / fit:.2f}×")


def choosing():
    (X, Y), features = data(200_000), partial(RandomFourierFeatures, 2048)
    models = KernelRidge(features(gamma=1 / 128), alpha=0.1), KernelRidge(features())
    given, chosen = race({model: partial(model.fit, X, Y) for model in models}).values()
    print(f"\nChoosing gamma and alpha adds {chosen / given - 1:.0%} to the first fit.")


def main():
    header("Map", "N", "p", "D", "Chunk rows", "Precision", "Floor, s", "Fit, s", "Speed over it")
    for settings in CASES:
        case(*settings)
    choosing()
