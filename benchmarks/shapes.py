"""`KernelRidge` with a given gamma and alpha beside the floor, for several shapes and maps."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
from llvmlite import binding

from benchmarks import long_data
from benchmarks.tools import data, floor, header, race, row, warm_up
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
    n_rounds = 1 if D > 4096 else 3
    best, fit = race({"floor": floor(N, D), "fit": partial(model.fit, X, Y)}, n_rounds).values()
    sizes = f"{N:,}", p, f"{D:,}", f"{rows:,}"
    row(name, *sizes, model.precision_, f"{best:.2f}", f"{fit:.2f}", f"{best / fit:.2f}×")


def small_penalty(n_rows):
    """Matérn landmarks on the table arm, at a penalty for which integer sums must be refined."""
    X = pd.DataFrame(long_data.TABLES["arm"](n_rows, np.random.default_rng(0)))
    y = X.pop("target")
    model = KernelRidge(NystromFeatures(2048, kernel="matern"), alpha=0.01, progress=False)
    best, fit = race({"floor": floor(n_rows, 2048), "fit": partial(model.fit, X, y)}, 1).values()
    exact = KernelRidge(model.features_, alpha=0.01, precision="float64").fit(X, y)
    expected = exact.predict(X[:10_000])
    error = np.abs(model.predict(X[:10_000]) - expected).max() / expected.std()
    row(f"{n_rows:,}", model.precision_, f"{fit:.1f}", f"{best / fit:.2f}×", f"{error:.0e}")


def with_avx2_alone():
    """Run the first case in a process whose compiler and BLAS are kept from later instructions."""
    command = [sys.executable, "-c", "from benchmarks.shapes import _in_avx2; _in_avx2()"]
    subprocess.run(command, env=os.environ | {"OPENBLAS_CORETYPE": "Haswell"}, check=True)


def _in_avx2():
    features = binding.get_host_cpu_features()
    features.update({name: False for name in features if "avx512" in name or "vnni" in name})
    with mock.patch.object(binding, "get_host_cpu_features", return_value=features):
        warm_up()
        case(*CASES[0])


def choosing():
    (X, Y), features = data(200_000), partial(RandomFourierFeatures, 2048)
    models = KernelRidge(features(gamma=1 / 128), alpha=0.1), KernelRidge(features())
    given, chosen = race({model: partial(model.fit, X, Y) for model in models}).values()
    print(f"\nChoosing gamma and alpha adds {chosen / given - 1:.0%} to the first fit.")


def main():
    header("Map", "N", "p", "D", "Chunk rows", "Precision", "Floor, s", "Fit, s", "Speed over it")
    for settings in CASES:
        case(*settings)
    print("\nWith AVX2 alone:")
    with_avx2_alone()
    choosing()
    print()
    header(
        "Rows of arm", "Precision", "Fit, s", "Speed over the floor", "Largest error over y's sd"
    )
    for n_rows in (400_000, 2_000_000):
        small_penalty(n_rows)
