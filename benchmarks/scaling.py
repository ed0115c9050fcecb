"""Fit time and memory against N, at p = 8 and D = 512, beside exact kernel ridge."""

import time
from pathlib import Path

import dask.array as da
from matplotlib.figure import Figure
from sklearn import kernel_ridge

from benchmarks.tools import header, row, with_peak_memory
from dask_rff import KernelRidge, RandomFourierFeatures

SIZES = [10**3, 3 * 10**3, 10**4, 15_000, 10**5, 10**6, 10**7]
# From 16,000 rows, the exact solve can crash in OpenBLAS's threaded Cholesky factorisation.
LARGEST_EXACT = 15_000
FIGURE = Path(__file__).parents[1] / "docs/figures/scaling.png"


def fit_seconds(n_rows, exact):
    rng = da.random.default_rng(0)
    X = rng.standard_normal((n_rows, 8), chunks=(50_000, 8))
    y = da.sin(X[:, 0] * X[:, 1]) + 0.1 * rng.standard_normal(n_rows, chunks=50_000)
    if exact:
        model, (X, y) = kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.1), da.compute(X, y)
    else:
        model = KernelRidge(
            RandomFourierFeatures(512, gamma=0.1), precision="float32", progress=False
        )
    start = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start


def main():
    header("N", "dask_rff, s", "Peak, MB", "Exact, s", "Peak, MB")
    curves = {"dask_rff.KernelRidge, D = 512": [], "scikit-learn's exact KernelRidge": []}
    for n_rows in SIZES:
        cells = []
        for exact, curve in enumerate(curves.values()):
            if exact and n_rows > LARGEST_EXACT:
                cells += ["", ""]
                continue
            seconds, peak = with_peak_memory(fit_seconds, n_rows, exact)
            curve.append((n_rows, seconds, peak / 1e6))
            cells += [f"{seconds:.2f}", f"{peak / 1e6:,.0f}"]
        row(f"{n_rows:,}", *cells)
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    for column, ax, label in zip(
        (1, 2), figure.subplots(1, 2), ("fit time, s", "peak memory, MB"), strict=True
    ):
        for name, curve in curves.items():
            ax.loglog(
                *zip(*((point[0], point[column]) for point in curve), strict=True), "o-", label=name
            )
        ax.set(xlabel="rows", ylabel=label)
        ax.grid(alpha=0.3)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(FIGURE, dpi=90)
