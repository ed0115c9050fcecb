"""Data, timing and tables for every benchmark."""

import multiprocessing
import platform
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_info, threadpool_limits

from dask_rff import KernelRidge
from dask_rff.numerics import lapack
from dask_rff.numerics.simd.compiler import has_avx512


def hardware():
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    own = "our own AVX-512 products" if has_avx512() else "BLAS products"
    return (
        f"{CPU_COUNT} cores, {platform.machine()}, {blas['internal_api']} {blas['version']} "
        f"({blas.get('architecture')} kernels), {own}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}"
    )


def data(n_rows, n_inputs=32, n_outputs=10, seed=0):
    """float32 rows, and noisy smooth functions of them."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_inputs), dtype=np.float32)
    directions = np.random.default_rng(0).normal(size=(n_inputs, n_outputs)) / np.sqrt(n_inputs)
    noise = 0.1 * rng.standard_normal((n_rows, n_outputs), dtype=np.float32)
    return X, np.sin(X @ directions.astype(np.float32)) + noise


def repeated_store(folder, n_rows, *chunks):
    """Arrays X and Y of copies of one chunk, since compressing them all would take longest.

    Returns the bytes of X on disk.
    """
    for name, values in zip("XY", chunks, strict=True):
        shape, path = (n_rows, values.shape[1]), folder / name
        array = zarr.create_array(path, shape=shape, chunks=values.shape, dtype=values.dtype)
        array[: len(values)] = values
        for number in range(1, n_rows // len(values)):
            shutil.copytree(path / "c/0", path / f"c/{number}")
    return sum(path.stat().st_size for path in (folder / "X").rglob("*"))


def floor(n_rows, n_components, cores=CPU_COUNT, dtype=np.float32):
    """A function that does only BLAS's products Z'Z: in place, with one BLAS thread a core."""
    D, real = n_components, np.dtype(dtype).type
    Z = np.random.default_rng(0).standard_normal((min(8192, 2**20 // D * 8), D), dtype=dtype)

    def share(rows):
        total, name = np.zeros((D, D), dtype), "ssyrk" if real is np.float32 else "dsyrk"
        for start in range(0, rows, len(Z)):
            lapack.call(
                name, b"L", b"N", D, min(len(Z), rows - start), real(1), Z, D, real(1), total, D
            )

    def run():
        with threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
            list(pool.map(share, [n_rows // cores] * cores))

    return run


def warm_up():
    """Compile the kernels, which a process does once, in a few tenths of a second."""
    for precision in ("int8", "int16", "float32", "float64"):
        KernelRidge(alpha=100, precision=precision).fit(*data(100))


def timed(function, *arguments):
    """The result of a call, and its seconds."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def race(contenders, rounds=3):
    """Each contender's mean seconds. They take turns, so that a busy spell falls on all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: sum(times) / rounds for name, times in seconds.items()}


def with_peak_memory(function, *arguments):
    """The result of a call in a new process, and the most bytes that process held."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watch, function, arguments).result()


def _watch(function, arguments):
    # ru_maxrss would start from the parent's peak.
    process, done, peak = psutil.Process(), threading.Event(), 0

    def poll():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=poll, daemon=True).start()
    result = function(*arguments)
    done.set()
    return result, peak


def header(*names):
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
