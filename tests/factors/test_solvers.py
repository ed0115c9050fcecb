"""Both solvers against the objective computed from explicit matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from dask_rff import IdentityFeatures, SignedNMF
from tests.support import assert_close


def problem(seed, n=60, D=12, P=5, singular=False, signed=True):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, D))
    if singular:
        Z[:, D // 2 :] = Z[:, : D // 2] @ rng.normal(size=(D // 2, D - D // 2))
    Y = Z @ rng.normal(size=(D, 2)) @ rng.exponential(size=(2, P)) + rng.normal(size=(n, P))
    return Z, Y * rng.choice([-1, 1], P) if signed else np.abs(Y)


def fit(Z, Y, **settings):
    return SignedNMF(IdentityFeatures(), **settings).fit(Z, Y)


def objective(model, Z, Y):
    X, C = model.basis_, model.coef_
    overlaps = X.T @ X - np.diag(np.diag(X.T @ X))
    return (
        np.sum((Y.T - X @ C @ Z.T) ** 2)
        + model.alpha * np.sum(C**2)
        + model.ortho / 2 * np.sum(overlaps**2)
        + model.smooth / 2 * np.sum(np.diff(X, axis=0) ** 2)
    )


SETTINGS = st.fixed_dictionaries(
    {
        "rank": st.integers(1, 5),
        "alpha": st.sampled_from([0, 0.1, 5]),
        "basis_constraint": st.sampled_from(["l1", "l2", "total", "none"]),
        "ortho": st.sampled_from([0, 0, 2]),
        "smooth": st.sampled_from([0, 0, 3]),
    }
)


@pytest.mark.slow
@given(st.integers(0, 1000), st.booleans(), st.booleans(), SETTINGS)
def test_als_ends_at_or_below_mu(seed, singular, signed, settings):
    Z, Y = problem(seed, singular=singular, signed=signed)
    als = fit(Z, Y, **settings)
    mu = fit(Z, Y, **settings, solver="mu", tol=0, max_iter=300)
    assert als.objective_ <= mu.objective_ * (1 + 1e-6)
    assert (np.diff(als.objective_history_) <= 0).all()
    for model in (als, mu):
        X = model.basis_
        assert model.objective_ == pytest.approx(objective(model, Z, Y), rel=1e-7)
        assert X.min() >= 0
        assert (np.diff(np.arange(1, 6) @ X) >= 0).all()
        sizes = {"l1": X.sum(axis=0), "l2": np.linalg.norm(X, axis=0), "total": X.sum(), "none": 1}
        np.testing.assert_allclose(sizes[model.basis_constraint], 1)


def test_full_rank_is_ridge_where_the_outputs_share_nothing():
    Z, _ = problem(0)
    Y = Z[:, :5] + np.random.default_rng(1).normal(size=(60, 5))
    model = fit(Z, Y, alpha=2.0)
    assert_close(model.basis_, np.eye(5))
    assert_close(model.coef_, Ridge(2.0, fit_intercept=False).fit(Z, Y).coef_)


@pytest.mark.parametrize(("n", "singular"), [(60, True), (8, False)])
def test_singular_summary_gets_the_minimum_norm_solution(n, singular):
    Z, Y = problem(1, n=n, singular=singular)
    model = fit(Z, Y, alpha=0)
    assert_close(model.basis_ @ model.coef_, (np.linalg.pinv(Z, rcond=1e-10) @ Y).T, 1e-8)


def test_fixed_basis_gets_the_exact_coefficients():
    Z, Y = problem(2)
    X = np.random.default_rng(0).uniform(size=(5, 3))
    model = fit(Z, Y, alpha=0.7, basis_constraint="fixed", basis_init=X)
    system = np.kron(X.T @ X, Z.T @ Z) + 0.7 * np.eye(36)
    assert_close(model.coef_.ravel(), np.linalg.solve(system, (X.T @ Y.T @ Z).ravel()), 1e-9)
    np.testing.assert_array_equal(model.basis_, X)


def test_planted_basis_is_recovered():
    rng = np.random.default_rng(0)
    X = np.array([[0.7, 0.3, 0, 0], [0, 0, 0.4, 0.6]]).T
    Z = rng.normal(size=(200, 6))
    model = fit(Z, Z @ rng.normal(size=(6, 2)) @ X.T, rank=2, alpha=0, ortho=10, tol=1e-10)
    np.testing.assert_allclose(model.basis_, X, atol=1e-3)


@pytest.mark.parametrize("solver", ["als", "mu"])
def test_restarts_are_seeded_and_never_worse(solver):
    Z, Y = problem(3)
    one, many, again = (fit(Z, Y, rank=2, solver=solver, n_init=n) for n in (1, 4, 4))
    assert many.objective_ <= one.objective_
    np.testing.assert_array_equal(many.coef_, again.coef_)


def test_signed_start_with_zeros_still_moves():
    Z, Y = problem(4)
    model = fit(Z, Y, solver="mu", coef_init=np.zeros((5, 12)), tol=1e-7)
    assert model.objective_ == pytest.approx(fit(Z, Y).objective_, rel=1e-2)


@pytest.mark.parametrize("solver", ["als", "mu"])
def test_zero_response_gives_zero_predictions(solver):
    Z, Y = problem(5)
    np.testing.assert_array_equal(fit(Z, 0 * Y, rank=2, solver=solver).predict(Z), 0)


def test_stopping_early_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        assert not fit(*problem(6), solver="mu", max_iter=2).converged_
