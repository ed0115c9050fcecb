"""Non-negative and l1-penalised coefficients, against the conditions that mark an optimum."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import ElasticNet

from dask_rff import IdentityFeatures, KernelNMF, SignedNMF
from dask_rff.factors.from_gram import active_set
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:l1=.* makes every coefficient zero")


def problem(seed, kind="plain", n=50, D=14, P=4):
    rng = np.random.default_rng(seed)
    Z = rng.exponential(size=(8 if kind == "wide" else n, D))
    if kind == "kernel":
        Z = np.exp(-0.3 * cdist(Z[:, :2], Z[:D, :2], "sqeuclidean"))
    if kind == "repeats":
        Z[:, 1], Z[:, 2], Z[:, 3] = Z[:, 0], 0, Z[:, 4] + Z[:, 5]
    if kind == "scales":
        Z *= np.geomspace(1e-2, 1e2, D)
    B = Z / Z.max(axis=0, initial=1e-9) @ rng.normal(size=(D, 2))
    return Z, np.abs(B @ rng.exponential(size=(2, P)) + 0.2 * rng.normal(size=(len(Z), P)))


def assert_optimal_coefficients(model, Z, Y):
    X, C = model.basis_, model.coef_
    slope = 2 * (X.T @ (X @ C @ Z.T - Y.T) @ Z + model.alpha * C)
    at_zero = np.abs(slope) if isinstance(model, SignedNMF) else -slope
    excess = np.where(C == 0, at_zero - model.l1, np.abs(slope + model.l1 * np.sign(C)))
    assert excess.max() <= 1e-7 * np.abs(X.T @ Y.T @ Z).max()
    penalty = model.alpha * np.sum(C**2) + model.l1 * np.abs(C).sum()
    expected = np.sum((Y.T - X @ C @ Z.T) ** 2) + penalty
    assert model.objective_ == pytest.approx(expected, rel=1e-6, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [SignedNMF, KernelNMF])
@given(
    seed=st.integers(0, 1000),
    kind=st.sampled_from(["plain", "kernel", "repeats", "wide", "scales"]),
    rank=st.integers(1, 4),
    alpha=st.sampled_from([0, 0.5]),
    l1=st.sampled_from([0.05, 1, 10]),
)
def test_both_factors_meet_the_optimality_conditions(cls, seed, kind, rank, alpha, l1):
    Z, Y = problem(seed, kind)
    model = cls(IdentityFeatures(), rank=rank, alpha=alpha, l1=l1, tol=1e-10).fit(Z, Y)
    assert_optimal_coefficients(model, Z, Y)
    X, B = model.basis_, model.coef_ @ Z.T
    assert X.min() >= 0
    assert cls is SignedNMF or model.coef_.min() >= 0
    np.testing.assert_allclose(X.sum(axis=0), 1)
    # On the simplex, a column's slope is least, and equal, wherever the column is positive.
    slope = 2 * (X @ B - Y.T) @ B.T
    assert (X * (slope - slope.min(axis=0))).max() <= 1e-4 * np.sum(Y**2)
    assert (np.diff(model.objective_history_) <= 0).all()


@pytest.mark.parametrize("kind", ["plain", "kernel", "repeats", "wide", "scales"])
def test_full_rank_is_non_negative_least_squares(kind):
    Z, Y = problem(0, kind)
    expected = np.array([scipy.optimize.nnls(Z, y)[0] for y in Y.T])
    assert_close(KernelNMF(IdentityFeatures()).fit(Z, Y).predict(Z), Z @ expected.T, 1e-7)


@pytest.mark.parametrize("cls", [SignedNMF, KernelNMF])
def test_one_output_is_the_elastic_net_with_its_exact_zeros(cls):
    Z, Y = problem(1)
    model = cls(IdentityFeatures(), alpha=1, l1=6).fit(Z, Y[:, 0])
    net = ElasticNet(8 / 100, l1_ratio=6 / 8, fit_intercept=False, positive=cls is KernelNMF)
    expected = net.set_params(tol=1e-14, max_iter=10**5).fit(Z, Y[:, 0]).coef_
    assert_close(model.coef_[0], expected, 1e-9)
    assert 0 < np.count_nonzero(expected) < 14
    np.testing.assert_array_equal(model.coef_[0] == 0, expected == 0)


def test_rows_that_take_turns_reach_the_same_coefficients(monkeypatch):
    Z, Y = problem(2, n=200, D=60)
    basis = np.eye(4, 3) + 0.2
    model = SignedNMF(IdentityFeatures(), l1=0.5, basis_constraint="fixed", basis_init=basis)
    together = model.fit(Z, Y).coef_
    monkeypatch.setattr(active_set, "_MAX_UNKNOWNS", 1)
    assert np.count_nonzero(together) > 60
    assert_close(model.fit(Z, Y).coef_, together, 1e-7)


@pytest.mark.parametrize("constraint", ["l2", "total"])
def test_other_constraints(constraint):
    Z, Y = problem(3)
    model = KernelNMF(IdentityFeatures(), rank=2, l1=1, basis_constraint=constraint).fit(Z, Y)
    assert_optimal_coefficients(model, Z, Y)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_units_of_y_do_not_matter(unit):
    Z, Y = problem(4, "kernel")
    model = KernelNMF(IdentityFeatures(), rank=2, tol=1e-10)
    assert_close(model.fit(Z, unit * Y).predict(Z) / unit, model.fit(Z, Y).predict(Z), 1e-4)


@pytest.mark.parametrize("rank", [2, None])
def test_zero_features_or_responses_give_zero(rank):
    Z, Y = problem(5)
    for features, responses in ((0 * Z, Y), (Z, 0 * Y)):
        assert not KernelNMF(IdentityFeatures(), rank=rank).fit(features, responses).coef_.any()
