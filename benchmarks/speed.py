"""A default fit beside the floor and its peers, at p = 32, D = 2,048, P = 10."""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.linalg
import zarr
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from benchmarks.tools import data, floor, header, race, row
from dask_rff import RandomFourierFeatures, SignedNMF

D, GAMMA = 2048, 1 / 128


def ours(X, Y):
    return SignedNMF(RandomFourierFeatures(D), progress=False).fit(X, Y)


def scikit_learn(X, Y):
    make_pipeline(RBFSampler(gamma=GAMMA, n_components=D, random_state=0), Ridge(0.1)).fit(X, Y)


def plain_dask(X, Y, blas_threads=None):
    rng = np.random.default_rng(0)
    W = rng.normal(0, np.sqrt(2 * GAMMA), (X.shape[1], D)).astype(np.float32)
    phases = rng.uniform(0, 2 * np.pi, D).astype(np.float32)
    X, Y = (da.from_array(values, chunks=(10_000, -1), name=False) for values in (X, Y))
    Z = np.float32(np.sqrt(2 / D)) * da.cos(X @ W + phases)
    with threadpool_limits(blas_threads):
        S, G0 = da.compute(Z.T @ Z, Y.T @ Z)
    scipy.linalg.solve(S.astype(float) + 0.1 * np.eye(D), G0.T, assume_a="pos")


def compare(n_rows, store, peers):
    X, Y = data(n_rows)
    X64, Y64 = X.astype(float), Y.astype(float)
    zarr.create_array(store / "X", data=X, chunks=(10_000, 32), overwrite=True)
    zarr.create_array(store / "Y", data=Y, chunks=(10_000, 10), overwrite=True)
    contenders = {
        "floor": floor(n_rows, D),
        "dask_rff": lambda: ours(X, Y),
        "dask_rff, from Zarr": lambda: ours(store / "X", store / "Y"),
    }
    contenders["plain Dask, one BLAS thread a task"] = lambda: plain_dask(X, Y, 1)
    if peers:
        contenders["dask_rff, float64 input"] = lambda: ours(X64, Y64)
        contenders["scikit-learn"] = lambda: scikit_learn(X, Y)
        contenders["scikit-learn, float64 input"] = lambda: scikit_learn(X64, Y64)
        contenders["plain Dask"] = lambda: plain_dask(X, Y)
    seconds = race(contenders, 3 if peers else 2)
    for name, taken in seconds.items():
        own = seconds["dask_rff, float64 input" if "float64" in name else "dask_rff"]
        share = f"{seconds['floor'] / taken:.0%}"
        row(f"{n_rows:,}", name, f"{taken:.2f}", share, f"{taken / own:.2f}×")


def main():
    header("N", "Contender", "Seconds", "Share of the floor's speed", "Time over dask_rff's")
    with tempfile.TemporaryDirectory() as store:
        compare(200_000, Path(store), peers=True)
        compare(1_000_000, Path(store), peers=False)
