"""Tables that each need one special case. A bound lies between the losses with and without it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_poisson_deviance, root_mean_squared_error

from dask_rff import AutoKernelClassifier, AutoKernelRegressor

pytestmark = pytest.mark.slow


def test_a_few_huge_counts_do_not_make_newton_steps_overshoot():
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 300, 8000)
    X = pd.DataFrame({"shop": [f"s{number}" for number in shop], "x": rng.normal(size=8000)})
    y = rng.poisson(np.exp(-2 + 9 * (shop < 2) + 0.3 * X["x"]))
    model = AutoKernelRegressor(50, loss="poisson").fit(X[:4000], y[:4000])
    assert mean_poisson_deviance(y[4000:], model.predict(X[4000:])) < 10


def test_a_number_with_more_values_than_bins_gets_an_effect_for_each():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 4000, 40_000), rng.normal(size=40_000)])
    y = 5 * X[:, 1] + rng.normal(size=4000)[X[:, 0].astype(int)] + rng.normal(size=40_000)
    model = AutoKernelRegressor(50).fit(X[:30_000], y[:30_000])
    # The noise alone gives 1, and ignoring the effects √2.
    assert root_mean_squared_error(y[30_000:], model.predict(X[30_000:])) < 1.23


def test_few_rows_keep_their_length_scales_together():
    errors = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1060, 15))
        y = X[:, :8].sum(axis=1) / 2 + rng.normal(size=1060)
        model = AutoKernelRegressor().fit(X[:60], y[:60])
        errors.append(root_mean_squared_error(y[60:], model.predict(X[60:])))
    assert np.mean(errors) < 1.34


def test_a_class_of_one_row_in_a_thousand_shapes_the_kernel():
    losses = []
    for seed in range(4):
        X = np.random.default_rng(seed).normal(size=(240_000, 12))
        y = np.hypot(X[:, 0] - 1.5, X[:, 1] + 1.5) < 0.12
        model = AutoKernelClassifier(200).fit(X[:40_000], y[:40_000])
        losses.append(log_loss(y[40_000:], model.predict_proba(X[40_000:])))
    assert np.mean(losses) < 5.6e-4
