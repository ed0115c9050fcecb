"""Whole real tables: the self-tuning models beside a tuned LightGBM and CatBoost's defaults.

`python -m benchmarks.race FOLDER [ours|lightgbm|catboost] [TABLE ...]` takes Parquet files whose
column `target` holds numbers or text. Rows are shuffled, and the last fifth is the test.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tools import row
from dask_rff import AutoKernelClassifier, AutoKernelRegressor


def ours(X, y, new, is_labelled):
    model = (AutoKernelClassifier if is_labelled else AutoKernelRegressor)().fit(X, y)
    return (model.predict_proba if is_labelled else model.predict)(new)


def for_trees(X, new):
    """Text as categories, and each date as its time, day of the year, weekday and hour."""
    table = pd.concat([X, new])
    for name, column in list(table.items()):
        if column.dtype.kind == "M":
            table[name], parts = column.astype("int64"), ("dayofyear", "weekday", "hour")
            table = table.assign(**{f"{name} {part}": getattr(column.dt, part) for part in parts})
        elif column.dtype.kind not in "biuf":
            table[name] = column.astype(str).fillna("").astype("category")
    table.columns = [f"x{i}" for i in range(table.shape[1])]
    return table[: len(X)], table[len(X) :]


def best_lightgbm(X, y, is_labelled, leaves=(15, 63, 255)):
    """The best of these sizes, each stopped early on a tenth of the rows."""
    import lightgbm

    cut, fits = len(X) - len(X) // 10, []
    for n_leaves in leaves:
        kind = lightgbm.LGBMClassifier if is_labelled else lightgbm.LGBMRegressor
        model = kind(n_estimators=5000, learning_rate=0.05, num_leaves=n_leaves, verbose=-1)
        stop = [lightgbm.early_stopping(50, verbose=False)]
        model.fit(X[:cut], y[:cut], eval_set=[(X[cut:], y[cut:])], callbacks=stop)
        fits.append((min(model.best_score_["valid_0"].values()), n_leaves, model))
    return min(fits)[2]


def lightgbm(X, y, new, is_labelled):
    X, new = for_trees(X, new)
    model = best_lightgbm(X, y, is_labelled)
    return (model.predict_proba if is_labelled else model.predict)(new)


def catboost(X, y, new, is_labelled):
    from catboost import CatBoostClassifier, CatBoostRegressor

    X, new = for_trees(X, new)
    levels = list(X.select_dtypes("category"))
    kind = CatBoostClassifier if is_labelled else CatBoostRegressor
    model = kind(cat_features=levels, verbose=0, allow_writing_files=False).fit(X, y)
    return (model.predict_proba if is_labelled else model.predict)(new)


def race(path, contender, most_rows=None):
    """The test RMSE or log loss, and the CPU seconds."""
    table = pd.read_parquet(path)
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    y, cut = table.pop("target").to_numpy(), len(table) - len(table) // 5
    rows, is_labelled, start = slice(most_rows or cut), y.dtype.kind != "f", time.process_time()
    predicted = contender(table[rows], y[rows], table[cut:], is_labelled)
    seconds = time.process_time() - start
    if not is_labelled:
        return np.sqrt(np.mean((predicted - y[cut:]) ** 2)), seconds
    codes = np.searchsorted(np.unique(y[rows]), y[cut:])
    return -np.mean(np.log(np.maximum(predicted[np.arange(len(codes)), codes], 1e-15))), seconds


if __name__ == "__main__":
    folder, name, *tables = sys.argv[1:]
    for table in tables or sorted(path.stem for path in Path(folder).glob("*.parquet")):
        loss, seconds = race(Path(folder, f"{table}.parquet"), globals()[name])
        row(table, name, f"{loss:.5g}", f"{seconds:.1f}")
