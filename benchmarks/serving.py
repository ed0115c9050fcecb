"""Start-up and the prediction of one row, beside LightGBM, on 20,000 rows of 30 mixed columns."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.boosting import for_trees, lightgbm
from benchmarks.tools import header, race, row
from dask_rff import AutoKernelRegressor, save

_N_CATEGORIES = (3, 4, 6, 10, 20, 50, 100, 500, 2000)
_N_TIMED_ROWS = 500
_N_STARTS = 9

_OUR_FIRST_ANSWER = """
import json, sys
import dask_rff
dask_rff.load("model.zip").predict(json.loads(sys.argv[1]))
"""
_LIGHTGBM_FIRST_ANSWER = """
import json, sys
import lightgbm, pandas
row = pandas.DataFrame([json.loads(sys.argv[1])])
row = row.astype(dict.fromkeys(row.select_dtypes(exclude=["number", "bool"]), "category"))
lightgbm.Booster(model_file="model.txt").predict(row)
"""


def mixed_table(n_rows):
    """Eighteen numbers, nine columns of categories, two booleans and a date; and a target."""
    rng = np.random.default_rng(0)
    numbers = rng.lognormal(size=(n_rows, 18)).round(3)
    y = np.log1p(numbers[:, 3] * numbers[:, 4]) + np.sin(numbers[:, 5:9]).sum(axis=1)
    numbers[:, :3][rng.random((n_rows, 3)) < 0.05] = np.nan
    X = pd.DataFrame(numbers).add_prefix("x")
    for n_categories in _N_CATEGORIES:
        codes = (n_categories * rng.random(n_rows) ** 3).astype(int)
        X[f"kind of {n_categories}"] = [f"kind {code}" for code in codes]
        y += rng.normal(0, 0.3, n_categories)[codes] * (X["x9"] > 1)
    X["member"] = rng.random(n_rows) < 0.3
    X["online"] = rng.random(n_rows) < 0.5
    X["when"] = pd.to_datetime(rng.integers(1.6e9, 1.7e9, n_rows), unit="s")
    y += X["member"] * (X["when"].dt.hour > 17) + rng.normal(0, 0.3, n_rows)
    return X, y


def as_json_records(X):
    """The rows as a server would get them, with dates as text and None for missing values."""
    return json.loads(X.to_json(orient="records", date_format="iso", date_unit="s"))


def predict_each(model, rows):
    """The median seconds of a prediction."""
    seconds = []
    for one_row in rows:
        start = time.perf_counter()
        model.predict(one_row)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds)


def report(job, ours, theirs):
    row(job, f"{1000 * ours:.3g}", f"{1000 * theirs:.4g}", f"{ours / theirs:.2f}")


def start_up(folder, our_row, their_row):
    def python(*arguments):
        command = [sys.executable, *arguments]
        return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)

    contenders = {
        "import": python("-c", "import dask_rff"),
        "help": python("-m", "dask_rff", "--help"),
        "their import": python("-c", "import lightgbm"),
        "answer": python("-c", _OUR_FIRST_ANSWER, json.dumps(our_row)),
        "their answer": python("-c", _LIGHTGBM_FIRST_ANSWER, json.dumps(their_row)),
    }
    # The first round fills the caches of files and of bytecode.
    race(contenders, 1)
    seconds = race(contenders, _N_STARTS)
    report("`import dask_rff`", seconds["import"], seconds["their import"])
    report("`dask-rff --help`", seconds["help"], seconds["their import"])
    report("A new process's first answer", seconds["answer"], seconds["their answer"])


def main():
    header("Job", "Ours, ms", "LightGBM, ms", "Ratio")
    X, y = mixed_table(20_000 + _N_TIMED_ROWS)
    tree_X = for_trees(X)
    ours = AutoKernelRegressor().fit(X[:-_N_TIMED_ROWS], y[:-_N_TIMED_ROWS])
    theirs = lightgbm(tree_X[:-_N_TIMED_ROWS], y[:-_N_TIMED_ROWS]).booster_

    records = as_json_records(X[-_N_TIMED_ROWS:])
    frames = [tree_X.iloc[[-1 - number]] for number in range(_N_TIMED_ROWS)]
    report("One row", predict_each(ours, records), predict_each(theirs, frames))
    with tempfile.TemporaryDirectory() as folder:
        save(ours, Path(folder, "model.zip"))
        theirs.save_model(Path(folder, "model.txt"))
        start_up(folder, records[0], as_json_records(tree_X[-1:])[0])
