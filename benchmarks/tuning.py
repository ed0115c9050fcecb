"""`AutoKernelRegressor` beside one LightGBM fit, on generated Parquet tables of up to 10⁷ rows."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tools import data, header, row, timed, with_peak_memory
from dask_rff import AutoKernelRegressor

_ROWS_PER_FILE = 250_000
_LEVELS = {"user": 100_000, "item": 2000, "shop": 200, "hour": 24}


def generated(n_rows, seed):
    """Smooth effects, one of each user, and those of two pairs of levels. The noise is 1."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(2**31)
    x = rng.uniform(-2, 2, (4, n_rows))
    codes = {name: (count * rng.random(n_rows) ** 2).astype(int) for name, count in _LEVELS.items()}
    y = np.sin(2 * x[0]) * x[1] + np.cos(x[2] * x[3]) + rng.normal(size=n_rows)
    for names in (["user"], ["item", "shop"], ["shop", "hour"]):
        y += effects.normal(0, 0.6, [_LEVELS[n] for n in names])[tuple(codes[n] for n in names)]
    table = pd.DataFrame(x.T).add_prefix("x")
    for name, count in _LEVELS.items():
        table[name] = pd.Categorical.from_codes(codes[name], [f"{name}{i}" for i in range(count)])
    return table.assign(y=y)


def ours(folder):
    return AutoKernelRegressor(progress=False).fit(folder, "y")


def lightgbm(folder):
    from lightgbm import LGBMRegressor

    y = (table := pd.read_parquet(folder)).pop("y")
    return LGBMRegressor(n_estimators=500, num_leaves=255, verbose=-1).fit(table, y)


def scored(contender, folder):
    """Seconds to fit and to predict a million rows, and the RMSE on those."""
    model, seconds = timed(contender, folder)
    new = generated(10**6, 2**30)
    predicted, predicting = timed(model.predict, new.drop(columns="y"))
    return seconds, predicting, np.sqrt(np.mean((predicted - new["y"]) ** 2))


def write(folder, n_rows):
    for start in range(0, n_rows, _ROWS_PER_FILE):
        generated(_ROWS_PER_FILE, start).to_parquet(Path(folder, f"{start:09}.parquet"))


def small():
    X, Y = data(5000, 20, 1)
    start = time.process_time()
    AutoKernelRegressor(progress=False).fit(X, Y[:, 0])
    print(f"5,000 rows of 20 columns take {time.process_time() - start:.1f} CPU seconds.\n")


def main():
    small()
    header("N", "Model", "Fit, s", "Peak, GB", "10⁶ predictions, s", "RMSE")
    for n_rows in (10**6, 10**7):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, n_rows)
            for contender in (ours, lightgbm):
                (seconds, predicting, error), peak = with_peak_memory(scored, contender, folder)
                costs = f"{seconds:.0f}", f"{peak / 1e9:.2f}", f"{predicting:.1f}"
                row(f"{n_rows:,}", contender.__name__, *costs, f"{error:.4f}")
