"""The self-tuning models beside a tuned LightGBM and CatBoost's defaults, on whole real tables."""

import time

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import real_tables
from benchmarks.tools import header, row
from dask_rff import AutoKernelClassifier, AutoKernelRegressor


def for_trees(X):
    """Text as categories, and each date as its time, day of the year, weekday and hour."""
    for name, column in list(X.items()):
        if column.dtype.kind == "M":
            parts = ("dayofyear", "weekday", "hour")
            X = X.assign(**{f"{name} {part}": getattr(column.dt, part) for part in parts})
            # CatBoost takes numbers as float32, in which nanoseconds lose their days.
            X[name] = (column - column.min()).dt.total_seconds() / 86_400
        elif column.dtype.kind not in "biuf":
            X = X.assign(**{name: column.astype(str).fillna("").astype("category")})
    return X.set_axis([f"x{number}" for number in range(X.shape[1])], axis=1)


def ours(X, y):
    return (AutoKernelRegressor if y.dtype.kind == "f" else AutoKernelClassifier)().fit(X, y)


def lightgbm(X, y, leaves=(15, 63, 255), weights=None, **options):
    """The best of these sizes, each stopped early on a tenth of the rows."""
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    cut, fits = len(X) - len(X) // 10, []
    for n_leaves in leaves:
        kind = LGBMRegressor if y.dtype.kind == "f" else LGBMClassifier
        model = kind(
            n_estimators=5000, learning_rate=0.05, num_leaves=n_leaves, verbose=-1, **options
        )
        stop = [early_stopping(50, verbose=False)]
        given = (
            {}
            if weights is None
            else {"sample_weight": weights[:cut], "eval_sample_weight": [weights[cut:]]}
        )
        model.fit(X[:cut], y[:cut], eval_X=X[cut:], eval_y=y[cut:], callbacks=stop, **given)
        fits.append((min(model.best_score_["valid_0"].values()), n_leaves, model))
    return min(fits)[2]


def catboost(X, y):
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostRegressor if y.dtype.kind == "f" else CatBoostClassifier
    levels = list(X.select_dtypes("category"))
    return kind(cat_features=levels, verbose=0, allow_writing_files=False).fit(X, y)


def scored(contender, name, most_rows=None):
    """The test RMSE or log loss, and the CPU seconds of the fit."""
    X, y = real_tables.load(name)
    y = y if y.dtype.kind == "f" else y.astype("category").cat.codes
    X, new, y, new_y = real_tables.split(X if contender is ours else for_trees(X), y, most_rows)
    start = time.process_time()
    model = contender(X, y)
    seconds = time.process_time() - start
    if y.dtype.kind == "f":
        return root_mean_squared_error(new_y, model.predict(new)), seconds
    return log_loss(new_y, model.predict_proba(new), labels=model.classes_), seconds


def race():
    header("Table", "Ours", "CPU s", "LightGBM", "CPU s", "CatBoost", "CPU s", "Ours over each")
    results = []
    for name in real_tables.TABLES:
        results.append(own := np.array([scored(c, name) for c in (ours, lightgbm, catboost)]))
        cells = (text for loss, seconds in own for text in (f"{loss:.4g}", f"{seconds:.0f}"))
        row(name, *cells, ", ".join(f"{ratio:.3f}" for ratio in own[0, 0] / own[1:, 0]))
    losses, seconds = np.array(results).T
    ratios = np.exp(np.log(losses[0] / losses[1:]).mean(axis=1))
    cells = (text for total in seconds.sum(axis=1) for text in ("", f"{total:.0f}"))
    row("All", *cells, ", ".join(f"{ratio:.3f}" for ratio in ratios))


def growth():
    header("Rows of flights", "Ours", "LightGBM")
    for n_rows in (30_000, 100_000):
        row(f"{n_rows:,}", *(f"{scored(c, 'flights', n_rows)[0]:.4g}" for c in (ours, lightgbm)))


def main():
    for part in (race, growth) * real_tables.are_fetched():
        part()
        print()
