"""Models with trees, grids, words, layers and series, which the small samples lack.

`python -m tests.saving.structures` stores them, with rows and results, for a new format.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dask_rff as rff
from dask_rff.storage.archive import FORMAT_VERSION
from tests.saving.raw_tables import results
from tests.saving.samples import RELEASED
from tests.tabular import layered


def _raw_table_models():
    """Return models with trees, grids, words, a forecast and target means, and rows for them."""
    rng, n_rows = np.random.default_rng(0), 900
    table = pd.DataFrame({"a": rng.integers(0, 8, n_rows), "b": rng.integers(0, 8, n_rows)})
    table["shop"] = [f"s{number}" for number in rng.integers(0, 20, n_rows)]
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n_rows) // 12, "D")
    words = rng.choice([f"w{number}" for number in range(40)], (n_rows, 3))
    table["note"] = [" ".join(row) for row in words]
    y = 7 * table["a"] * table["b"] % 5 + 4 * (words == "w1").any(axis=1) + table.index / 300
    encoder = rff.TableEncoder(target_means=True)
    regressor = rff.AutoKernelRegressor(8).fit(table[:800], y[:800])
    models = {
        "regressor of a table": regressor.partial_fit(table[800:850], y[800:850]),
        "classifier of a table": rff.AutoKernelClassifier(8).fit(table, y.astype(int) % 3),
        "ridge of a table": rff.KernelRidge(rff.NystromFeatures(8, encoder=encoder)).fit(table, y),
    }
    return models, table[::60]


def _series_model():
    """Return a model with a state for each series and effects of every kind, and rows for it."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2021", periods=800, tz="Europe/Paris").repeat(2)
    table = pd.DataFrame({"day": days, "shop": ["a", "b"] * 800, "price": rng.random(1600)})
    waves = np.sin(np.arange(1600) / 116) * (table["shop"] == "a")
    y = 9 + waves + table["price"] + (table["price"] > 0.8) + rng.normal(0, 0.1, 1600)
    model = rff.AutoKernelRegressor(8).fit(table[:1560], y[:1560])
    return {"regressor of series": model}, table[-60:]


def _layered_model():
    """Return a model with layers of every kind, and rows for it."""
    table = layered.table(4000, seed=0)
    with layered.small_limits(sample_rows=500, task_rows=2000):
        return {"regressor with layers": rff.AutoKernelRegressor(8).fit(table, "y")}, table[:20]


def build():
    """Return each model, and rows for it, by name."""
    groups = _raw_table_models(), _layered_model(), _series_model()
    return {name: (model, rows) for models, rows in groups for name, model in models.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, rows) in build().items():
            folder = Path(scratch, name)
            folder.mkdir()
            rff.save(model, folder / "model.zip")
            rows.to_parquet(folder / "rows.parquet")
            np.savez(folder / "expected.npz", *results(model, rows))
        shutil.make_archive(RELEASED / f"format-{FORMAT_VERSION}/structures", "zip", scratch)
