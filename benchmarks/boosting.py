"""The self-tuning models beside gradient boosting, on three splits of six real tables."""

import time

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import real_tables
from benchmarks.tools import header, row, timed
from dask_rff import AutoKernelClassifier, AutoKernelRegressor

SEEDS = (0, 1, 2)


def native(X):
    """The table as boosting takes it best: categories, and a date's time, weekday and hour."""
    X = X.astype(dict.fromkeys(X.select_dtypes(object), "category"))
    for name in X.select_dtypes("datetimetz"):
        when = X.pop(name)
        X = X.assign(time=when.astype("int64") / 1e9, weekday=when.dt.weekday, hour=when.dt.hour)
    return X.set_axis([f"x{number}" for number in range(X.shape[1])], axis=1)


def error(model, X, y):
    if hasattr(model, "predict_proba"):
        return log_loss(y, model.predict_proba(X))
    return root_mean_squared_error(y, model.predict(X))


def tuned_lightgbm(X, y, is_classified, seconds, seed):
    """Random search with early stopping on a fifth of the rows, and a refit within the time."""
    import lightgbm

    kind = lightgbm.LGBMClassifier if is_classified else lightgbm.LGBMRegressor
    (X_fit, X_held, y_fit, y_held), rng = real_tables.split(X, y, seed), np.random.default_rng(seed)
    settings, trials, start = {}, [], time.perf_counter()
    while (time.perf_counter() - start) * (1 + 1.5 / max(len(trials), 1)) < seconds:
        model = kind(n_estimators=2000, verbose=-1, **settings)
        stop = lightgbm.early_stopping(30, verbose=False)
        model.fit(X_fit, y_fit, eval_X=X_held, eval_y=y_held, callbacks=[stop])
        trials.append((error(model, X_held, y_held), model.best_iteration_, settings))
        settings = {
            "learning_rate": 10 ** rng.uniform(-1.7, -1),
            "num_leaves": int(2 ** rng.uniform(3, 8)),
            "min_child_samples": int(2 ** rng.uniform(1, 7)),
            "reg_lambda": 10 ** rng.uniform(-2, 1.5),
            "colsample_bytree": rng.uniform(0.4, 1),
            "subsample": rng.uniform(0.6, 1),
            "subsample_freq": 1,
        }
    _, n_trees, settings = min(trials, key=lambda trial: trial[0])
    return kind(n_estimators=n_trees, verbose=-1, **settings).fit(X, y)


def coverages(model, X, y):
    """The share of y inside the 90% intervals: overall, and in each fifth of the predictions."""
    low, high = model.predict_interval(X).T
    inside = ((low <= y) & (y <= high)).to_numpy()[model.predict(X).argsort()]
    return [inside.mean(), *(fifth.mean() for fifth in np.array_split(inside, 5))]


def one_split(name, seed):
    (X, y), is_classified = real_tables.load(name), name in real_tables.CLASSIFIED
    y = y.astype("category").cat.codes if is_classified else y
    train, test, y_train, y_test = real_tables.split(X, y, seed)
    ours = (AutoKernelClassifier if is_classified else AutoKernelRegressor)(progress=False)
    seconds = timed(ours.fit, train, y_train)[1]
    covered = [np.nan] * 6 if is_classified else coverages(ours, test, y_test)
    found = [error(ours, test, y_test), seconds]
    train, test = real_tables.split(native(X), y, seed)[:2]
    kind = HistGradientBoostingClassifier if is_classified else HistGradientBoostingRegressor
    boosted, taken = timed(kind(random_state=0).fit, train, y_train)
    tuned = tuned_lightgbm(train, y_train, is_classified, seconds, seed)
    found += [error(boosted, test, y_test), taken, error(tuned, test, y_test)]
    return found + covered


def main():
    if not real_tables.are_fetched():
        return
    header(
        "Table",
        "Ours",
        "Seconds",
        "Boosting",
        "Seconds",
        "Ours against it",
        "Tuned LightGBM",
        "90% intervals cover",
        "In a fifth",
    )
    for name in real_tables.TABLES:
        splits = np.array([one_split(name, seed) for seed in SEEDS])
        ours, seconds, boosted, taken, tuned = splits[:, :5].mean(axis=0)
        spans = (f"{part.min():.1%} to {part.max():.1%}" for part in (splits[:, 5], splits[:, 6:]))
        covered = ("", "") if name in real_tables.CLASSIFIED else spans
        own = f"{ours:.4g}", f"{seconds:.0f}", f"{boosted:.4g}", f"{taken:.1f}"
        row(name, *own, f"{ours / boosted - 1:+.1%}", f"{tuned:.4g}", *covered)
