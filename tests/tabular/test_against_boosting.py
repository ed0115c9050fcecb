"""With no settings, the self-tuning models are as accurate as scikit-learn's gradient boosting."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from dask_rff import AutoKernelClassifier, AutoKernelRegressor


def steps_and_categories():
    """Sharp thresholds and an interaction of categories, which suit trees and not kernels."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 4))).add_prefix("x")
    shop, day = rng.integers(0, [[30], [7]], (2, 3000))
    y = 2.0 * (X["x0"] > 0.3) * (X["x1"] < 0) + rng.normal(size=(30, 7))[shop, day]
    X = X.assign(shop=pd.Categorical(shop), day=pd.Categorical(day))
    return X, y + rng.normal(0, 0.5, 3000)


def lookup_table():
    """Rows that repeat by chance, with a y that only memory can predict."""
    X = np.random.default_rng(0).integers(0, 8, (2000, 3))
    return X, (7.0 * X[:, 0] * X[:, 1] + X[:, 2]) % 5


def boosted(kind, X, y):
    # OpenMP's threads would spin beside the other process of tests.
    with threadpool_limits(1):
        return kind(early_stopping=True, max_iter=500, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        datasets.load_diabetes(return_X_y=True),
        datasets.make_friedman1(1500, noise=1, random_state=0),
        steps_and_categories(),
        lookup_table(),
    ],
    ids=["diabetes", "friedman", "steps", "lookup"],
)
def test_regression(X, y):
    X, new_X, y, new_y = train_test_split(X, y, test_size=0.3, random_state=0)
    ours = AutoKernelRegressor().fit(X, y).predict(new_X)
    theirs = boosted(HistGradientBoostingRegressor, X, y).predict(new_X)
    assert root_mean_squared_error(new_y, ours) < root_mean_squared_error(new_y, theirs)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_classification(load):
    X, new_X, y, new_y = train_test_split(*load(return_X_y=True), test_size=0.3, random_state=0)
    ours = AutoKernelClassifier().fit(X, y).predict_proba(new_X)
    theirs = boosted(HistGradientBoostingClassifier, X, y).predict_proba(new_X)
    assert log_loss(new_y, ours) < log_loss(new_y, theirs)
