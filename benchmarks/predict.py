"""`predict` beside the NumPy expression, at p = 32 and D = 2,048."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from benchmarks.tools import data, header, race, row
from dask_rff import KernelRidge, RandomFourierFeatures

D = 2048


def expression(model):
    """The model's predictions in NumPy, with no temporary array that can be spared."""
    features, dtype = model.features_, model.precision_
    W, phases = features.frequencies_.astype(dtype), features.phases_.astype(dtype)
    coef = (np.sqrt(2 / D) * model.coef_.T).astype(dtype)

    def predict(X):
        Z = X @ W
        Z += phases
        return np.cos(Z, out=Z) @ coef + model.intercept_

    return predict


def on_every_core(predict, X):
    blocks = np.split(X, range(8000, len(X), 8000))
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return np.concatenate(list(pool.map(predict, blocks)))


def one_row(predict, X):
    return min(timeit.repeat(partial(predict, X[:1]), number=200, repeat=10)) / 200


def main():
    header(
        "Precision",
        "Outputs",
        "10⁶ rows, s",
        "Speed over NumPy's",
        "One row, µs",
        "Time over NumPy's",
    )
    X, Y = data(1_000_000)
    for precision, y in (("float32", Y[:, 0]), ("float32", Y), ("float64", Y[:, 0])):
        model = KernelRidge(RandomFourierFeatures(D), precision=precision, progress=False)
        rows = X.astype(precision)
        plain = expression(model.fit(rows[:10_000], y[:10_000]))
        np.testing.assert_allclose(model.predict(rows[:100]), plain(rows[:100]), atol=1e-3)
        contenders = {
            "ours": partial(model.predict, rows),
            "NumPy": partial(on_every_core, plain, rows),
        }
        ours, theirs = race(contenders, 2 if precision == "float32" else 1).values()
        alone = one_row(model.predict, rows)
        ratios = (
            f"{theirs / ours:.1f}×",
            f"{alone * 1e6:.0f}",
            f"{alone / one_row(plain, rows):.1f}×",
        )
        row(precision, y[0].size, f"{ours:.2f}", *ratios)
