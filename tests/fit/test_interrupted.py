"""Wherever a fit is interrupted, its estimator is wholly the old one or wholly the new one."""

import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

import dask_rff as rff

RNG = np.random.default_rng(0)
X = RNG.poisson(9, (40, 4)) + 1.0
ESTIMATORS = [
    rff.TableEncoder(),
    rff.NystromFeatures(4, gamma=0.1),
    rff.KernelRidge(rff.IdentityFeatures()),
    rff.KernelRidgeClassifier(rff.IdentityFeatures()),
    rff.KernelRegressor(rff.IdentityFeatures(), alpha=1.0),
    rff.KernelNMF(rff.IdentityFeatures(), rank=1, loss="poisson"),
    rff.NMF(1),
    rff.GramSearchCV(rff.KernelRidge(rff.IdentityFeatures()), {"alpha": [1, 2]}, cv=2),
    rff.DiffusionMap(2),
    rff.DiffusionClassifier(2),
    rff.AutoKernelRegressor(4),
    rff.AutoKernelClassifier(4),
]
CALLS = [(estimator, "fit") for estimator in ESTIMATORS]
CALLS += [(own, "partial_fit") for own in ESTIMATORS[2:4] + ESTIMATORS[-2:]]
PACKAGE = str(Path(rff.__file__).parent)


def identities(estimator):
    return {name: id(value) for name, value in vars(estimator).items()}


@pytest.mark.parametrize(("estimator", "method"), CALLS, ids=lambda own: str(own).split("(")[0])
def test_no_line_of_a_fit_sees_a_mixture(estimator, method):
    """An interrupt can come between any two lines, and leaves the state that they would see."""
    y = X[:, 0] > 10 if is_classifier(estimator) else X[:, :2]
    model = clone(estimator).fit(X, y)
    old_values, states = dict(vars(model)), [identities(model)]

    def watch(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if identities(model) != states[-1]:
            states.append(identities(model))
        return watch

    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        getattr(model, method)(X[::-1] + 1, y)
    finally:
        sys.settrace(earlier)
    assert states == [{name: id(value) for name, value in old_values.items()}, identities(model)]


def test_an_interrupt_in_the_last_step_leaves_the_old_model(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = rff.AutoKernelRegressor(4).fit(X[:, :2], X[:, 0])
    expected = model.predict(X[:, :2])
    monkeypatch.setattr("dask_rff.tabular.method.importance_shares", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 3])
    np.testing.assert_array_equal(model.predict(X[:, :2]), expected)
