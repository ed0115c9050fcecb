"""Models of a CSV file with text, dates and gaps.

`python -m tests.saving.raw_tables` stores them, with their results, for a new format.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import dask_rff as rff
from dask_rff.storage.archive import FORMAT_VERSION
from tests.encoding.tables import mixed


def results(model, X):
    names = ["predict_proba"] if hasattr(model, "predict_proba") else ["predict"]
    names += ["predict_interval"] * hasattr(model, "predict_interval")
    return [np.asarray(getattr(model, name)(X)) for name in names]


def _store(folder):
    table, y = mixed(400)
    table = table.assign(day=table["when"].dt.to_period("M").dt.start_time, y=y.round(3))
    table.to_csv(path := folder / "fitted.csv", index=False)
    table[:12].to_csv(folder / "new.csv", index=False, na_rep="NA")
    encoder = rff.TableEncoder(target_means=True, max_categories=5)
    fourier = rff.RandomFourierFeatures(16, encoder=encoder)
    models = {
        "ridge": rff.KernelRidge(fourier).fit(path, "y"),
        "huber": rff.KernelRegressor(fourier, loss="huber").fit(path, "y"),
        "auto": rff.AutoKernelRegressor(16).fit(path, "y"),
        "auto counts": rff.AutoKernelRegressor(16, loss="poisson").fit(path, "count"),
        "auto labels": rff.AutoKernelClassifier(16).fit(path, "member"),
    }
    for name, model in models.items():
        rff.save(model, folder / name)
    found = {n: [r.tolist() for r in results(m, folder / "new.csv")] for n, m in models.items()}
    (folder / "expected.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _store(Path(scratch))
        target = Path(__file__).parent / f"released/format-{FORMAT_VERSION}/raw-tables"
        shutil.make_archive(target, "zip", scratch)
