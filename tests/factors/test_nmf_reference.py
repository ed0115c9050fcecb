"""Agreement with R's nmfkc."""

import dask.array as da
import numpy as np
import pytest

from dask_rff import RandomFourierFeatures, SignedNMF, SignedNMFClassifier, bandwidth, gram
from tests.support import assert_close, reference

IRIS, OPTIONS = reference("nmf_iris"), reference("nmf_options")
CASES = pytest.mark.parametrize("case", OPTIONS["cases"], ids=lambda case: str(case["params"]))


def given(data):
    start = data["start"]
    return {
        "features": RandomFourierFeatures(frequencies=data["frequencies"], phases=data["phases"]),
        "basis_init": start["basis"],
        "coef_init": (start["coef_pos"], start["coef_neg"]),
    }


def assert_same_fit(model, data, expected):
    assert model.n_iter_ == expected["n_iter"]
    np.testing.assert_allclose(model.objective_history_, expected["objective_history"], rtol=1e-7)
    np.testing.assert_allclose(model.basis_, expected["basis"], rtol=0, atol=1e-7)
    np.testing.assert_allclose(model.coef_, expected["coef"], rtol=0, atol=1e-7)
    for name, value in vars(model.diagnostics(data["X"], data["y"])).items():
        assert value == pytest.approx(expected[name], rel=1e-7), name


def test_iris_bandwidth():
    assert bandwidth(IRIS["X"], "nearest").gamma == pytest.approx(IRIS["gamma"], rel=1e-10)


@pytest.mark.parametrize("rows", [7, 100])
def test_iris_summary(rows):
    X = da.from_array(np.array(IRIS["X"]), chunks=rows)
    g = gram(X, IRIS["y"], given(IRIS)["features"], block_size=4)
    np.testing.assert_allclose(g.S, IRIS["S"], rtol=0, atol=1e-10)
    np.testing.assert_allclose(g.G0, IRIS["G0"], rtol=0, atol=1e-10)


def test_iris_fit():
    model = SignedNMFClassifier(**given(IRIS), alpha=0, solver="mu").fit(IRIS["X"], IRIS["y"])
    assert_same_fit(model, IRIS, IRIS["fit"])
    assert model.converged_
    np.testing.assert_allclose(model.transform(IRIS["X"]), IRIS["fit"]["B"], rtol=0, atol=1e-7)
    assert model.score(IRIS["X_test"], IRIS["y_test"]) == 0.78

    expected, shares = np.array(IRIS["test_proba"]), model.predict_proba(IRIS["X_test"])
    positive = expected.any(axis=1)
    assert_close(shares[positive], expected[positive], 1e-7)
    np.testing.assert_allclose(shares[~positive], 1 / 3)
    assert (model.predict(IRIS["X_test"]) == IRIS["test_pred"])[positive].all()


@CASES
def test_every_constraint_and_penalty(case):
    model = SignedNMF(**given(OPTIONS), **case["params"], solver="mu")
    assert_same_fit(model.fit(OPTIONS["X"], OPTIONS["y"]), OPTIONS, case["fit"])


@CASES
def test_als_ends_at_or_below_r(case):
    model = SignedNMF(**given(OPTIONS), **case["params"]).fit(OPTIONS["X"], OPTIONS["y"])
    assert model.objective_ <= min(case["fit"]["objective_history"]) * (1 + 1e-9)


def test_als_ends_below_r_on_iris():
    model = SignedNMFClassifier(**given(IRIS), alpha=0).fit(IRIS["X"], IRIS["y"])
    assert model.objective_ < IRIS["fit"]["objective_history"][-1]
