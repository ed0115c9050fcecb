"""The self-tuning models beside LightGBM on long tables: learning curves, memory and workers."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client, LocalCluster
from matplotlib.figure import Figure
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import long_data
from benchmarks.tools import header, row, timed, with_peak_memory
from dask_rff import AutoKernelClassifier, AutoKernelRegressor

_FIGURE = Path(__file__).parents[1] / "docs/figures/learning_curves.png"
SIZES = (40_000, 400_000, 2_000_000)
LONGEST = 10_000_000
_PREDICTED_ROWS = 100_000


def _estimator(name):
    return AutoKernelClassifier() if name == "letters" else AutoKernelRegressor()


def ours(name, X, y):
    """Return the fitted function from rows to predictions, or to the probability of a vowel."""
    return _predictor(_estimator(name).fit(X, y))


def _predictor(model):
    if isinstance(model, AutoKernelRegressor):
        return model.predict
    return lambda X: model.predict_proba(X)[:, 1]


def lightgbm(name, X, y):
    """Up to 1,000 trees of 255 leaves at a rate of 0.1, stopped early on 5% of the rows."""
    from lightgbm import Dataset, early_stopping, train

    settings = {"num_leaves": 255, "learning_rate": 0.1, "verbose": -1}
    settings["objective"] = "binary" if name == "letters" else "l2"
    settings["max_bin"] = 1023 if name == "relief" else 255
    y = y == "vowel" if name == "letters" else y
    cut = len(X) - len(X) // 20
    stop = {
        "valid_sets": [Dataset(X[cut:], y[cut:])],
        "callbacks": [early_stopping(50, False, False)],
    }
    return train(settings, Dataset(X[:cut], y[:cut]), 1000, **stop).predict


def _with_cpu_seconds(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def _test_loss(predict, test_path):
    X = pd.read_parquet(test_path)
    y = X.pop("target")
    if y.dtype.kind == "f":
        return root_mean_squared_error(y, predict(X))
    return log_loss(y == "vowel", predict(X))


def curves():
    """Return the test loss of each table, contender and number of rows."""
    header("Table", "Rows", "Ours", "CPU s", "LightGBM", "CPU s", "CPU s to predict 100,000")
    losses = {}
    for name in long_data.TABLES:
        training_path, test_path = long_data.paths(name, SIZES[-1])
        X = pd.read_parquet(training_path)
        y = X.pop("target")
        for n_rows in SIZES:
            cells, prediction_seconds = [], []
            for contender in (ours, lightgbm):
                predict, seconds = _with_cpu_seconds(contender, name, X[:n_rows], y[:n_rows])
                losses[name, contender.__name__, n_rows] = loss = _test_loss(predict, test_path)
                cells += [f"{loss:.5g}", f"{seconds:.0f}"]
                if n_rows == SIZES[-1]:
                    prediction_seconds.append(_with_cpu_seconds(predict, X[:_PREDICTED_ROWS])[1])
            row(name, f"{n_rows:,}", *cells, " and ".join(f"{s:.1f}" for s in prediction_seconds))
    ratios = [
        losses[name, "ours", SIZES[-1]] / losses[name, "lightgbm", SIZES[-1]]
        for name in long_data.TABLES
    ]
    print(
        f"\nThe geometric mean of our loss over LightGBM's: {np.exp(np.log(ratios).mean()):.3f}\n"
    )
    return losses


def _fit_from_parquet(name, training_path, test_path):
    model, seconds = _with_cpu_seconds(_estimator(name).fit, training_path, "target")
    return _test_loss(_predictor(model), test_path), seconds, model.layers_


def longest():
    """Return the test losses with ten million rows, which a new process reads from Parquet."""
    header("Table", "Rows", "Ours", "CPU s", "Peak memory", "Layers")
    losses = {}
    for name in ("arm", "letters"):
        paths = long_data.paths(name, LONGEST)
        (loss, seconds, layers), peak = with_peak_memory(_fit_from_parquet, name, *paths)
        losses[name, "ours", LONGEST] = loss
        size = f"{len(layers)}, of {layers['bytes'].sum() / 1e6:.0f} MB"
        row(name, f"{LONGEST:,}", f"{loss:.5g}", f"{seconds:.0f}", f"{peak / 1e9:.2f} GB", size)
    return losses


def _cpu_seconds(client):
    """Return the CPU time so far of the workers' task threads, and of all our processes."""
    in_tasks = sum(
        client.submit(time.thread_time, workers=[worker], pure=False).result()
        for worker in client.nthreads()
    )
    children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))
    return np.array([in_tasks, children + time.process_time()])


def workers():
    header("Workers of one thread", "Seconds for arm", "Share of the CPU time in tasks", "Loss")
    training_path, test_path = long_data.paths("arm", LONGEST)
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    for n_workers in (1, 2):
        cluster = LocalCluster(n_workers=n_workers, threads_per_worker=1, **loopback)
        with cluster, Client(cluster) as client:
            before = _cpu_seconds(client)
            model, seconds = timed(AutoKernelRegressor().fit, training_path, "target")
            in_tasks, in_all = _cpu_seconds(client) - before
        loss = _test_loss(model.predict, test_path)
        row(n_workers, f"{seconds:.0f}", f"{in_tasks / in_all:.0%}", f"{loss:.10g}")


def draw(losses):
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for ax, name in zip(figure.subplots(1, 4), long_data.TABLES, strict=True):
        for contender, label in (("ours", "dask_rff"), ("lightgbm", "LightGBM")):
            sizes = [size for size in (*SIZES, LONGEST) if (name, contender, size) in losses]
            ax.semilogx(sizes, [losses[name, contender, size] for size in sizes], "o-", label=label)
        ax.set(title=name, xlabel="training rows")
        ax.set_ylabel("test log loss" if name == "letters" else "test RMSE")
        ax.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(_FIGURE, dpi=90)


def main():
    if long_data.are_fetched():
        draw(curves() | longest())
        print()
        workers()
