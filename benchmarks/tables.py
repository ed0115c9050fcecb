"""Fits on a raw table of mixed columns from Parquet: what encoding costs in time and in memory."""

import csv
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv

from benchmarks.tools import header, race, row, timed, with_peak_memory
from dask_rff import KernelRidge, RandomFourierFeatures, TableEncoder, open_table

ROWS_PER_FILE = 250_000


def mixed(n_rows, seed):
    """Six numbers, of which two have gaps, three columns of text, a boolean, a date and y."""
    rng = np.random.default_rng(seed)
    numbers = rng.lognormal(size=(6, n_rows)).round(3)
    numbers[:2][rng.random((2, n_rows)) < 0.05] = np.nan
    table = pd.DataFrame(numbers.T).add_prefix("x")
    for name, n_levels in (("kind", 4), ("carrier", 20), ("town", 2000)):
        levels = pd.array([f"{name} {number}" for number in range(n_levels)], "string[pyarrow]")
        table[name] = levels[(n_levels * rng.random(n_rows) ** 3).astype(int)]
    table["member"] = rng.random(n_rows) < 0.3
    table["when"] = pd.to_datetime(rng.integers(1.6e9, 1.7e9, n_rows), unit="s")
    return table.assign(y=np.log1p(numbers[2] * numbers[3]) + table["member"])


def write(folder, n_rows, *, n_texts=0):
    for start in range(0, n_rows, ROWS_PER_FILE):
        table = mixed(ROWS_PER_FILE, start)
        if n_texts:
            table["note"] = "note " + ((table.index + start) % n_texts).astype("string[pyarrow]")
        table.to_parquet(Path(folder, f"{start:09}.parquet"))


def model(D, encoder):
    return KernelRidge(RandomFourierFeatures(D, encoder=encoder), precision="float32")


def fit(folder, D):
    start = time.perf_counter()
    fitted = model(D, TableEncoder()).fit(folder, "y")
    return time.perf_counter() - start, len(fitted.features_.encoder_.input_columns_)


def overhead(n_rows=500_000, D=2048):
    """The baseline fits the same encoded columns, which are in memory before the clock starts."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder, n_rows)
        table = pd.read_parquet(folder)
        # The first fit of a process compiles its kernels.
        model(D, TableEncoder()).fit(table[:10_000], "y")
        header("Encoder", "Columns", "Encoded before, s", "Raw from Parquet, s", "Added")
        for name, means in (("default", False), ("target_means=True", True)):
            encoded = TableEncoder(target_means=means).fit_transform(table, "y")
            ready, raw = race(
                {
                    "ready": partial(model(D, None).fit, encoded, table["y"]),
                    "raw": partial(model(D, TableEncoder(target_means=means)).fit, folder, "y"),
                },
                rounds=2,
            ).values()
            row(name, encoded.shape[1], f"{ready:.1f}", f"{raw:.1f}", f"{raw / ready - 1:.0%}")


def memory(D=512):
    header("N", "Distinct texts", "Columns", "Seconds", "Peak, MB")
    for n_rows, n_texts in [(1_000_000, 0), (10_000_000, 0), (2_000_000, 1_000_000)]:
        with tempfile.TemporaryDirectory() as folder:
            write(folder, n_rows, n_texts=n_texts)
            (seconds, width), peak = with_peak_memory(fit, folder, D)
        row(f"{n_rows:,}", f"{n_texts or 2000:,}", width, f"{seconds:.1f}", round(peak / 1e6))


def read(path):
    table, opening = timed(open_table, path)
    return opening, timed(table.map_partitions(len).compute)[1]


def text_files():
    """The floor is Arrow's own streaming reader, which takes its types from the first block."""
    header("CSV file", "MB", "Opening, s", "One pass, s", "Arrow's pass, s", "Peak, MB")
    rows, wide = mixed(ROWS_PER_FILE, 0), np.random.default_rng(0).normal(size=(200, 20_000))
    for name, table, quoting, copies in [
        ("12 columns", rows, csv.QUOTE_MINIMAL, 48),
        ("The same, with quoted text", rows, csv.QUOTE_NONNUMERIC, 44),
        ("20,000 columns", pd.DataFrame(wide.round(3)).add_prefix("x"), csv.QUOTE_MINIMAL, 1),
    ]:
        names, body = table.to_csv(index=False, quoting=quoting).encode().split(b"\n", 1)
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "t.csv")).open("wb") as file:
                file.writelines([names + b"\n", *[body] * copies])
            seconds, peak = with_peak_memory(read, path)
            floor = timed(lambda p: sum(map(len, pyarrow.csv.open_csv(p))), path)[1]
            times = (f"{taken:.1f}" for taken in (*seconds, floor))
            row(name, round(path.stat().st_size / 1e6), *times, round(peak / 1e6))


def main():
    text_files()
    print()
    overhead()
    print()
    memory()
