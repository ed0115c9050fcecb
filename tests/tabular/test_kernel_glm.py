"""The kernel GLM of the self-tuning models, against scikit-learn and dense NumPy."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from dask_rff.fit.losses import Logistic, Poisson, Squared
from dask_rff.linear.glm.design_matrix import DesignMatrixObjective
from dask_rff.tabular.kernel.glm import fit_kernel_glm

rng = np.random.default_rng(0)
FEATURES = rng.normal(size=(400, 12)).astype(np.float32)
Z = np.column_stack([FEATURES, np.ones(400, np.float32)])
SIGNAL = FEATURES @ rng.normal(0, 0.3, 12)
CASES = {
    "squared": (Squared(), SIGNAL + rng.normal(size=400), Ridge),
    "logistic": (
        Logistic(),
        rng.logistic(size=400) < SIGNAL,
        lambda a: LogisticRegression(C=1 / a),
    ),
    "poisson": (Poisson(), rng.poisson(np.exp(SIGNAL)), lambda a: PoissonRegressor(alpha=a / 400)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_coefficients_are_scikit_learn_s_at_the_chosen_penalty(name):
    loss, y, make_peer = CASES[name]
    fit = fit_kernel_glm(Z, y[:, None].astype(float), np.ones(400), loss, 1.0)
    peer = make_peer(fit.penalty).fit(FEATURES.astype(float), y)
    np.testing.assert_allclose(fit.coef[0], np.append(peer.coef_, peer.intercept_), atol=3e-3)


def test_leave_one_out_scores_are_those_of_refits():
    _, y, _ = CASES["squared"]
    fit = fit_kernel_glm(Z, y[:, None], np.ones(400), Squared(), 1.0)
    for row in range(5):
        peer = Ridge(fit.penalty).fit(np.delete(FEATURES, row, axis=0), np.delete(y, row))
        [expected] = peer.predict(FEATURES[[row]])
        assert fit.leave_one_out_scores[row, 0] == pytest.approx(expected, abs=1e-3)


def test_a_sparse_design_gives_the_ridge_solution():
    sparse = scipy.sparse.csr_array(np.where(FEATURES > 1, FEATURES, 0).astype(float))
    ridge = partial(np.multiply, 2.0)
    objective = DesignMatrixObjective(
        sparse, SIGNAL[:, None], np.ones(400), Squared(), ridge, np.copy
    )
    expected = Ridge(2.0, fit_intercept=False).fit(sparse.toarray(), SIGNAL).coef_
    np.testing.assert_allclose(
        objective.minimise(np.zeros((1, 12)), 1e-8, 50).coef[0], expected, atol=1e-6
    )


def test_a_last_step_that_overshoots_is_not_taken():
    """This preconditioner makes the step 100 times too long, yet short enough for the tolerance."""
    ones = np.ones((1, 1))
    objective = DesignMatrixObjective(
        ones, 1e-4 * ones, np.ones(1), Squared(), np.zeros_like, partial(np.multiply, 100)
    )
    assert objective.minimise(0 * ones, 0.01, 5).coef.item() == 0
