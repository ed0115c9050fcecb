"""Standard errors, against the textbook's sandwich and against the spread of simulated fits."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from dask_rff import IdentityFeatures, KernelNMF, SignedNMF, coefficient_table, standard_errors
from tests.support import assert_close

W = np.array([[0.6, 0.1], [0.3, 0.2], [0.1, 0.7]])
C = np.array([[2.0, 1.0, 0.5], [0.5, 1.5, 3.0]])


def rows(seed, n_rows=400):
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 3))
    return X, X @ C.T @ W.T + X[:, :1] * rng.normal(0, 0.5, (n_rows, 3))


def signed():
    return SignedNMF(IdentityFeatures(), alpha=0, basis_constraint="fixed", basis_init=W)


@pytest.mark.parametrize("weights", [np.ones(400), 1.0 + np.arange(400) % 4])
def test_they_are_the_hc0_errors_of_the_projected_outputs(weights):
    X, Y = rows(0)
    A, T = (np.sqrt(weights)[:, None] * own for own in (X, Y @ np.linalg.pinv(W).T))
    expected = np.sqrt(np.square(np.linalg.pinv(A)) @ np.square(T - A @ np.linalg.lstsq(A, T)[0])).T
    model = signed().fit(X, Y, weights)
    assert_close(standard_errors(model, da.from_array(X, (90, 3)), Y, weights), expected, 1e-9)


@pytest.mark.slow
def test_intervals_cover_the_truth_as_often_as_they_say():
    tables = pd.concat(coefficient_table(signed().fit(*rows(s)), *rows(s)) for s in range(200))
    truth = np.tile(C.ravel(), 200)
    assert np.mean((tables["lower"] <= truth) & (truth <= tables["upper"])) == pytest.approx(
        0.95, abs=0.02
    )


def test_a_coefficient_at_its_bound_has_none():
    X, Y = rows(0)
    frame, Y = (
        pd.DataFrame(X, columns=["a", "b", "c"]),
        np.maximum(Y[:, 0] + 2 * X[:, 0] - 2 * X[:, 2], 0),
    )
    table = coefficient_table(KernelNMF(IdentityFeatures()).fit(frame, Y), frame, Y).loc[0]
    assert table["error"].isna().to_dict() == {"a": False, "b": False, "c": True}
    without = standard_errors(KernelNMF(IdentityFeatures()).fit(X[:, :2], Y), X[:, :2], Y)
    assert_close(table["error"][:2], without[0], 1e-8)


def test_errors_for_counts_are_the_spread_of_fits_with_that_basis():
    rng = np.random.default_rng(0)
    X = np.eye(2)[np.arange(4000) % 2]
    Y = rng.multinomial(50, X @ np.array([[0.3, 0.7], [0.8, 0.2]]))
    model = KernelNMF(IdentityFeatures(), loss="poisson", rank=1).fit(X, Y)
    assert standard_errors(model, X, Y).max() < 1e-4
    model = KernelNMF(IdentityFeatures(), loss="poisson", rank=2, tol=1e-9).fit(X, Y)
    free = np.isfinite(errors := standard_errors(model, X, Y))
    binomial = np.sqrt(np.array([0.3 * 0.7, 0.8 * 0.2]) / 100_000) / np.ptp(model.basis_[0])
    assert free.all()
    np.testing.assert_allclose(errors, [binomial, binomial], rtol=0.05)
