"""The time and memory of `AutoKernelRegressor` from Parquet, up to ten million rows."""

import tempfile
from pathlib import Path

from benchmarks import real_tables, tables
from benchmarks.tools import data, header, row, timed, with_peak_memory
from dask_rff import AutoKernelRegressor, KernelRidge, RandomFourierFeatures


def fit(folder):
    model, seconds = timed(AutoKernelRegressor(progress=False).fit, folder, "y")
    best = model.best_estimator_
    return seconds, best.gram_.n_samples, best.features_.n_components_


def main():
    plain = KernelRidge(RandomFourierFeatures(2048), progress=False)
    unit = timed(plain.fit, *data(200_000))[1]
    header("Table", "N", "D", "Seconds", "In plain fits", "Peak, GB")

    def measure(name, write):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            (seconds, N, D), peak = with_peak_memory(fit, folder)
        costs = f"{seconds:.0f}", f"{seconds / unit:.1f}", f"{peak / 1e9:.2f}"
        row(name, f"{N:,}", f"{D:,}", *costs)

    if real_tables.are_fetched():
        X, y = real_tables.load("flights")
        flights = X.assign(y=y).sample(frac=1, random_state=0, ignore_index=True)
        for rows in (flights[:40_000], flights):
            measure("flights", lambda folder, rows=rows: rows.to_parquet(folder / "t.parquet"))
    measure("Generated", lambda folder: tables.write(folder, 10**7))
