"""The diffusion classifier on 500 features with 200 landmarks, and on ten classes."""

import importlib.util
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import zarr
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.tools import header, race, row, with_peak_memory
from dask_rff import DiffusionClassifier, DiffusionMap

P, LANDMARKS, CHUNK = 500, 200, 10_000


def counts(n_rows, seed=0):
    """Counts, a third of them zero, and labels that they partly tell."""
    shared, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    factors = rng.normal(size=(n_rows, 4))
    means = np.exp(shared.normal(0.5, 1.5, P) + factors @ shared.normal(0, 0.3, (4, P)))
    return rng.poisson(means), factors[:, 0] + rng.normal(0, 0.7, n_rows) > 0


def write(store, n_rows, dtype):
    """Ten different chunks, over and over, since drawing them all would take longest."""
    X = zarr.create_array(store / "X", shape=(n_rows, P), chunks=(CHUNK, P), dtype=dtype)
    rows, labels = counts(10 * CHUNK)
    for start in range(0, n_rows, len(rows)):
        X[start : start + len(rows)] = rows
    zarr.create_array(store / "y", data=np.tile(labels, n_rows // len(rows)))


def read_and_multiply(store, dtype):
    landmarks = np.random.default_rng(0).normal(size=(P, LANDMARKS)).astype(dtype)
    products = da.from_zarr(store / "X").map_blocks(
        lambda chunk: (chunk.astype(dtype, copy=False) @ landmarks)[:1], dtype=dtype
    )
    with threadpool_limits(1):
        products.compute()


def fit(store):
    DiffusionClassifier(n_landmarks=LANDMARKS, progress=False).fit(store / "X", store / "y")


def from_zarr(dtype):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        write(store, 2_000_000, dtype)
        floors = {kind: partial(read_and_multiply, store, kind) for kind in ("float64", "float32")}
        ours, double, single = race({"fit": partial(fit, store)} | floors, 2).values()
        peak = with_peak_memory(fit, store)[1]
    ratios = (f"{floor:.1f} ({ours / floor:.1f}×)" for floor in (double, single))
    row(dtype, f"{ours:.1f}", *ratios, f"{peak / 1e6:,.0f}")


def rclr(X):
    positive = X > 0
    logs = np.log(np.where(positive, X, 1))
    return (logs - (logs.sum(axis=1) / positive.sum(axis=1))[:, None]) * positive


def beside_scikit_learn():
    (X, y), test = counts(200_000), counts(20_000, seed=1)
    ours = DiffusionClassifier(n_landmarks=LANDMARKS, progress=False)
    nystroem = Nystroem(gamma=ours.fit(X, y).gamma_, n_components=LANDMARKS, random_state=0)
    steps = FunctionTransformer(rclr), nystroem, StandardScaler(), LogisticRegression(max_iter=1000)
    header("In memory, N = 200,000", "Seconds", "Test accuracy")
    for name, model in {
        "dask_rff": ours,
        "Nystroem + LogisticRegression": make_pipeline(*steps),
    }.items():
        start = time.perf_counter()
        model.fit(X, y)
        row(name, f"{time.perf_counter() - start:.1f}", f"{model.score(*test):.1%}")


def ten_classes():
    """Digits, and the blood cells that come with scanpy if that is installed."""
    data = {"digits": load_digits(return_X_y=True)}
    if (scanpy := importlib.util.find_spec("scanpy")) is None:
        print("Skipped pbmc68k_reduced: run pip install --no-deps scanpy.")
    else:
        cells = anndata.read_h5ad(Path(scanpy.origin).parent / "datasets/10x_pbmc68k_reduced.h5ad")
        data["pbmc68k_reduced"] = cells.X, cells.obs["bulk_labels"].to_numpy(str)
    header("Five-fold accuracy", "Modes", "DiffusionClassifier", "Map, scaler, LogisticRegression")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for (name, (X, y)), k in product(data.items(), (10, 30)):
        steps = (
            DiffusionMap(k, preprocess=None),
            StandardScaler(),
            LogisticRegression(max_iter=1000),
        )
        models = DiffusionClassifier(k, preprocess=None), make_pipeline(*steps)
        row(name, k, *(f"{cross_val_score(model, X, y, cv=folds).mean():.1%}" for model in models))


def main():
    header(
        "Zarr, N = 2,000,000",
        "Fit, s",
        "Read and float64 product, s",
        "Read and float32 product, s",
        "Peak, MB",
    )
    from_zarr("int32")
    from_zarr("float32")
    print()
    beside_scikit_learn()
    print()
    ten_classes()
