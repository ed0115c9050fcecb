"""Everyday jobs of the self-tuning models, each beside the usual tool for it."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, mean_pinball_loss, mean_tweedie_deviance
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.pipeline import make_pipeline

from benchmarks import real_tables
from benchmarks.boosting import for_trees, lightgbm
from benchmarks.tools import header, row, timed
from dask_rff import AutoKernelClassifier, AutoKernelRegressor, contributions, save

_REVIEWS = "pytorch_widedeep/datasets/data/WomensClothingE-CommerceReviews.parquet.brotli"


def forecast():
    X, y = real_tables.load("births")
    is_used = X["state"].isin(["CA", "TX", "NY", "FL", "IL"]) & (X["date"] >= "1983")
    X, y = X[is_used].sample(frac=1, random_state=0), y[is_used].sample(frac=1, random_state=0)
    past, boosted = X["date"] < "1988", for_trees(X)
    model, peer = AutoKernelRegressor().fit(X[past], y[past]), lightgbm(boosted[past], y[past])
    errors = rmse(y[~past], model.predict(X[~past])), rmse(y[~past], peer.predict(boosted[~past]))
    row("Births in 1988, RMSE", *(f"{own:.1f}" for own in errors))
    low, high = model.predict_interval(X[~past]).T
    row("Inside its 90% intervals", f"{y[~past].between(low, high).mean():.1%}", "")


def claims(n_rows=60_000):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 6))).assign(
        region=rng.integers(0, 30, n_rows).astype(str)
    )
    regions, exposure = rng.normal(0, 0.3, 30)[X["region"].astype(int)], rng.uniform(0.1, 1, n_rows)
    rate = 0.3 * np.exp(0.5 * np.sin(2 * X[0]) + 0.3 * X[1] * X[2] + 0.5 * (X[3] > 1) + regions)
    y, cut = pd.Series(rng.gamma(2 * rng.poisson(rate * exposure), 500) / exposure), n_rows * 2 // 3
    X, boosted = X.add_prefix("x"), for_trees(X.add_prefix("x"))
    ours = (
        AutoKernelRegressor(loss="tweedie").fit(X[:cut], y[:cut], exposure[:cut]).predict(X[cut:])
    )
    peer = lightgbm(boosted[:cut], y[:cut], weights=exposure[:cut], objective="tweedie").predict(
        boosted[cut:]
    )
    scores = (
        mean_tweedie_deviance(y[cut:], own, sample_weight=exposure[cut:], power=1.5)
        for own in (ours, peer)
    )
    row("Simulated claims, Tweedie deviance", *(f"{own:.2f}" for own in scores))


def quantiles(names=("diamonds", "flights"), levels=(0.05, 0.5, 0.95)):
    for name in names:
        X, y = real_tables.load(name)
        boosted, boosted_new = real_tables.split(for_trees(X), y, 100_000)[:2]
        X, new, y, new_y = real_tables.split(X, y, 100_000)
        ours = AutoKernelRegressor().fit(X, y).predict_quantiles(new, levels).T
        peers = [
            lightgbm(boosted, y, [63], objective="quantile", alpha=q).predict(boosted_new)
            for q in levels
        ]
        losses = (
            [mean_pinball_loss(new_y, f, alpha=q) for f, q in zip(own, levels, strict=True)]
            for own in (ours, peers)
        )
        row(
            f"{name}, pinball losses", *(", ".join(f"{loss:.4g}" for loss in own) for own in losses)
        )
        row(
            "Below and above its 90% range",
            f"{np.mean(new_y < ours[0]):.1%}, {np.mean(new_y > ours[2]):.1%}",
            "",
        )


def text():
    table = pd.read_parquet(real_tables.FOLDER / _REVIEWS).dropna(subset="Review Text")
    X, new, y, new_y = real_tables.split(table[["Review Text"]], table["Recommended IND"])
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    linear = LogisticRegressionCV(Cs=[1, 3, 10, 30], scoring="neg_log_loss", max_iter=500)
    linear.set_params(l1_ratios=(0,), use_legacy_attributes=False)
    peer = make_pipeline(words, linear).fit(X["Review Text"], y).predict_proba(new["Review Text"])
    ours = AutoKernelClassifier().fit(X, y).predict_proba(new)
    row("Reviews, log loss", *(f"{log_loss(new_y, own):.4f}" for own in (ours, peer)))


def time_limit():
    X, y = real_tables.load("flights")
    boosted, boosted_new = real_tables.split(for_trees(X), y)[:2]
    X, new, y, new_y = real_tables.split(X, y)
    model, seconds = timed(AutoKernelRegressor(time_limit=10).fit, X, y)
    peer = HistGradientBoostingRegressor(random_state=0).fit(boosted, y).predict(boosted_new)
    row(
        f"flights in {seconds:.1f} s, RMSE",
        f"{rmse(new_y, model.predict(new)):.2f}",
        f"{rmse(new_y, peer):.2f}",
    )


def serving():
    X, new, y, new_y = real_tables.split(*real_tables.load("adult"))
    model, seconds = timed(AutoKernelClassifier().fit, X, y)
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder, "model.zip"))
        row("adult, MB", f"{path.stat().st_size / 1e6:.1f}", "")
    row("Explaining 1,000 rows, s", f"{timed(contributions, model, new[:1000])[1]:.1f}", "")
    row(
        "A quarter more rows, share of a fit",
        f"{timed(model.partial_fit, new, new_y)[1] / seconds:.0%}",
        "",
    )


def main():
    header("Job", "Ours", "The peer")
    for job in (
        claims,
        *(forecast, quantiles, text, time_limit, serving) * real_tables.are_fetched(),
    ):
        job()
