"""One fit at D = 26,000 on every core, above the order at which OpenBLAS's own Cholesky crashes."""

import time

from threadpoolctl import threadpool_info

from benchmarks.tools import data, header, row, with_peak_memory
from dask_rff import KernelRidge, RandomFourierFeatures

D = 26_000


def fit():
    (X, Y), start = data(3000, 8, 1), time.perf_counter()
    model = KernelRidge(RandomFourierFeatures(D, gamma=0.05), precision="float32", alpha=1.0)
    model.fit(X[:2000], Y[:2000])
    return time.perf_counter() - start, model.score(X[2000:], Y[2000:])


def main():
    (seconds, score), peak = with_peak_memory(fit)
    threads = min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
    header("N", "D", "BLAS threads", "Seconds", "Peak, GB", "Test R²")
    row("2,000", f"{D:,}", threads, round(seconds), f"{peak / 1e9:.1f}", f"{score:.3f}")
