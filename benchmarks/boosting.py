"""The self-tuning models beside a tuned LightGBM and CatBoost's defaults, on whole real tables."""

import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import real_tables
from benchmarks.tools import header, row
from dask_rff import AutoKernelClassifier, AutoKernelRegressor

_FIGURE = Path(__file__).parents[1] / "docs/figures/race.png"
_WIDEST = 25
# With its defaults it had not finished after 20 CPU minutes.
_TOO_SLOW_FOR_CATBOOST = ("fars",)


def for_trees(X):
    """Text as categories, and each date as its time, day of the year, weekday and hour."""
    for name, column in list(X.items()):
        if column.dtype.kind == "M":
            parts = ("day_of_year", "day_of_week", "hour")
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


def scored(contender, name, max_rows=None):
    """The test RMSE or log loss, and the CPU seconds of the fit."""
    X, y = real_tables.load(name)
    y = y if y.dtype.kind == "f" else y.astype("category").cat.codes
    X, new, y, new_y = real_tables.split(X if contender is ours else for_trees(X), y, max_rows)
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
        peers = (lightgbm, catboost)[: 1 + (name not in _TOO_SLOW_FOR_CATBOOST)]
        own = np.full((3, 2), np.nan)
        own[: 1 + len(peers)] = [scored(contender, name) for contender in (ours, *peers)]
        results.append(own)
        cells = (text for loss, seconds in own for text in (f"{loss:.5g}", f"{seconds:.0f}"))
        row(name, *cells, ", ".join(f"{ratio:.3f}" for ratio in own[0, 0] / own[1:, 0]))
    losses, seconds = np.array(results).T
    ratios = losses[0] / losses[1:]
    means = np.exp(np.nanmean(np.log(ratios), axis=1))
    cells = (text for total in np.nansum(seconds, axis=1) for text in ("", f"{total:.0f}"))
    row("All", *cells, ", ".join(f"{mean:.3f}" for mean in means))
    draw(ratios)


def draw(ratios):
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    ax = figure.subplots()
    names = "against a tuned LightGBM", "against CatBoost's defaults"
    for own, name, marker in zip(ratios, names, "oD", strict=True):
        percents = 100 * (own - 1)
        shown = np.maximum(percents, -_WIDEST)
        ax.plot(shown, list(real_tables.TABLES), marker, label=name, alpha=0.8)
        for place in np.flatnonzero(percents < shown):
            ax.text(0.6 - _WIDEST, place, f"off the scale: {percents[place]:.0f}", va="center")
    ax.axvline(0, color="0.3", linewidth=1)
    ax.set(xlabel="our test loss less the peer's, in % of it (left of the line, we are ahead)")
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(_FIGURE, dpi=90)


def growth():
    header("Rows of flights", "Ours", "LightGBM")
    for n_rows in (30_000, 100_000):
        row(f"{n_rows:,}", *(f"{scored(c, 'flights', n_rows)[0]:.4g}" for c in (ours, lightgbm)))


def main():
    if real_tables.are_fetched():
        race()
        print()
        growth()
