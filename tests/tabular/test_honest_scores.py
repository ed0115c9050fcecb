"""No row's target helps to score that row, and choosing among models does not flatter the score."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from dask_rff import AutoKernelClassifier, AutoKernelRegressor
from dask_rff.fit.losses import Squared
from dask_rff.tabular.blending import blend
from dask_rff.tabular.kernel.glm import fit_kernel_glm


def noise(kind, n_rows, rng):
    table = pd.DataFrame(rng.normal(size=(n_rows, 60 if kind == "many" else 3))).add_prefix("x")
    if kind == "categories":
        table["shop"] = [f"s{number}" for number in rng.integers(0, n_rows // 5, n_rows)]
        table["town"] = [f"t{number}" for number in rng.integers(0, 20, n_rows)]
    if kind == "text":
        words = rng.integers(0, 500, (n_rows, 6))
        table["note"] = [" ".join(f"w{word}" for word in row) for row in words]
    return table


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.02])
@pytest.mark.parametrize(
    ("kind", "n_rows"),
    [("few", 800), ("few", 9000), ("many", 1400), ("categories", 1400), ("text", 1400)],
)
def test_on_noise_the_held_out_score_is_a_constant_s(kind, n_rows, share):
    auc_z_scores = []
    gains = []
    for seed in range(3):
        rng = np.random.default_rng([seed, n_rows])
        model = AutoKernelClassifier(60).fit(noise(kind, n_rows, rng), rng.random(n_rows) < share)
        y = model.held_out_["y"]
        auc = roc_auc_score(y, model.held_out_["probability_True"])
        # The variance of the Mann-Whitney statistic under the null hypothesis.
        variance = (len(y) + 1) / (12 * y.sum() * (~y).sum())
        auc_z_scores.append((auc - 0.5) / np.sqrt(variance))
        gains.append(len(y) * (model.validation_["constant"] - model.validation_["score"]))
    assert abs(np.sum(auc_z_scores)) / np.sqrt(3) < 3
    # By Markov's inequality, an honest likelihood ratio passes exp(4) with a chance under 2%.
    assert np.sum(gains) < 4
    assert np.mean(gains) / len(y) > -0.1 * model.validation_["constant"]


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_columns"), [(80, 200), (600, 30), (8000, 5)])
@pytest.mark.parametrize("split", ["random", "groups"])
def test_a_row_s_target_does_not_move_its_held_out_prediction(n_rows, n_columns, split):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    y = X[:, 0] + rng.normal(size=n_rows)
    groups = np.arange(n_rows) // 4 if split == "groups" else None
    before = AutoKernelRegressor(40).fit(X, y, groups=groups).held_out_
    changed = before.index[:: len(before) // 8]
    shifts = 2.0 * (-1) ** np.arange(len(changed))
    y[changed] += shifts
    after = AutoKernelRegressor(40).fit(X, y, groups=groups).held_out_
    moves = (after["prediction"] - before["prediction"])[changed]
    assert moves @ shifts / (shifts @ shifts) < 0.1


def test_a_fit_without_a_fold_is_ridge_on_the_other_rows():
    rng = np.random.default_rng(0)
    Z = np.column_stack([rng.normal(size=(600, 50)), np.ones(600)]).astype(np.float32)
    Y = Z[:, :1] + rng.normal(size=(600, 1))
    weights = rng.uniform(0.5, 1.5, 600)
    is_held_out = np.arange(600) % 5 == 0
    fit = fit_kernel_glm(Z, Y, weights, Squared(), 1.0, folds=[is_held_out])
    others = ~is_held_out
    oracle = Ridge(fit.penalty).fit(Z[others, :-1], Y[others, 0], weights[others])
    found = fit.without_folds[0].leave_one_out_scores[is_held_out, 0]
    np.testing.assert_allclose(found, oracle.predict(Z[is_held_out, :-1]), atol=1e-3)


def test_a_model_that_suits_only_the_rows_that_chose_it_gets_no_share():
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(400, 1))
    is_second = np.arange(400) % 2 == 1
    constant = np.zeros_like(Y)
    memoriser = [Y, Y * ~is_second[:, None], Y * is_second[:, None]]
    shares, scores = blend([[constant] * 3, memoriser], is_second, Y, np.ones(400), Squared())
    assert shares.tolist() == [1, 0]
    assert not scores.any()
    shares, scores = blend([[constant] * 3, [Y] * 3], is_second, Y, np.ones(400), Squared())
    assert shares.tolist() == [0, 1]
    np.testing.assert_allclose(scores, Y)
