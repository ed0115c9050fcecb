"""Whether a self-tuning fit keeps to its `plan` and `time_limit`, at ten times the usual size."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.tools import header, row, timed, with_peak_memory
from dask_rff import AutoKernelClassifier, AutoKernelRegressor

TIME_LIMITS = (2, 10)


@dataclass(frozen=True)
class Shape:
    """A table of numbers, a category and a text. It has labels if it has classes."""

    rows: int = 10_000
    columns: int = 50
    categories: int = 300
    words: int = 20
    targets: int = 1
    classes: int = 0


SHAPES = {
    "usual": Shape(),
    "100,000 rows": Shape(rows=100_000),
    "500 columns": Shape(columns=500),
    "2,000 columns": Shape(rows=5000, columns=2000),
    "3,000 categories": Shape(categories=3000),
    "200 words a row": Shape(words=200),
    "20 targets": Shape(targets=20),
    "50 classes": Shape(classes=50),
}


def table(shape):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(shape.rows, shape.columns))).add_prefix("x")
    n_outputs = shape.classes or shape.targets
    category = rng.integers(shape.categories, size=shape.rows)
    words = rng.zipf(1.3, (shape.rows, shape.words)) % 20_000
    directions = np.random.default_rng(1).normal(0, 0.5, (5, n_outputs))
    scores = 2 * np.sin(X.iloc[:, :5].to_numpy() @ directions)
    scores += rng.normal(0, 0.5, (shape.categories, n_outputs))[category]
    scores += rng.normal(0, 0.5, (20_000, n_outputs))[words[:, 0]]
    scores += 0.5 * rng.gumbel(size=scores.shape)
    texts = [" ".join(f"w{word}" for word in text) for text in words.tolist()]
    X = pd.concat([X, pd.DataFrame({"category": category.astype(str), "text": texts})], axis=1)
    X["category"] = "c" + X["category"]
    return X, scores.argmax(axis=1) if shape.classes else scores.squeeze()


def _fit(shape, time_limit):
    """Return the planned bytes, the seconds, and the held-out loss over a constant's."""
    warnings.simplefilter("ignore")
    X, y = table(shape)
    model = (AutoKernelClassifier if shape.classes else AutoKernelRegressor)(time_limit=time_limit)
    planned = model.plan(X, y).peak_memory
    _, seconds = timed(model.fit, X, y)
    validation = model.validation_
    return planned, seconds, np.mean(np.divide(validation["score"], validation["constant"]))


def memory(names=SHAPES):
    header("Table", "Planned, GB", "Peak, GB", "Ratio", "Seconds", "Loss over a constant's")
    for name in names:
        (planned, seconds, loss), peak = with_peak_memory(_fit, SHAPES[name], None)
        sizes = f"{planned / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{peak / planned:.2f}"
        row(name, *sizes, f"{seconds:.0f}", f"{loss:.3f}")


def time_limits(names=SHAPES):
    """Each fit has a new process, so its time includes compiling the loops."""
    header("Table", *(f"Seconds, and loss, for time_limit={limit}" for limit in TIME_LIMITS))
    for name in names:
        results = [with_peak_memory(_fit, SHAPES[name], limit)[0] for limit in TIME_LIMITS]
        row(name, *(f"{seconds:.1f}, {loss:.3f}" for _, seconds, loss in results))


def main():
    memory()
    print()
    time_limits()
