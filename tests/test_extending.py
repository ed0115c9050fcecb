"""A new feature map, a new loss and a new solver, each written as docs/extending.md says."""

from dataclasses import dataclass

import dask.array as da
import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor, Ridge

import dask_rff as rff
from dask_rff.extend import (
    FeatureMap,
    Features,
    GramRegressor,
    Loss,
    MapSpec,
    RowDraw,
    Solved,
    dense,
    ridge_trial,
    saved_as,
)
from dask_rff.utils import arguments
from tests.support import CountingSource, assert_close, regression

X, Y = regression(240)
ROWS = da.from_array(X, chunks=(70, 4))
FOLDS = np.arange(240) % 3


@saved_as("toy_tanh_map", "centre slope")
@dataclass(frozen=True, eq=False)
class TanhMap(FeatureMap):
    centre: np.ndarray
    slope: float

    @property
    def n_components(self):
        return len(self.centre)

    def fill(self, X, out, shift=None):
        out[...] = np.tanh(self.slope * (dense(X) - self.centre)) - (0 if shift is None else shift)

    def definition(self):
        return self.centre, self.slope


@saved_as("ToyTanhFeatures")
class TanhFeatures(Features):
    """z(x) = tanh(slope · (x - median)), with the medians taken from a sample of rows."""

    def __init__(self, slope=1.0):
        self.slope = slope

    def _spec(self, n_inputs):
        slope = arguments.number("slope", self.slope, positive=True)
        return MapSpec(
            n_inputs, lambda rows: TanhMap(np.median(dense(rows), axis=0), slope), RowDraw(500)
        )

    def _tunable(self):
        return ("slope",)


@dataclass(frozen=True)
class ComponentSolver:
    n_kept: int
    penalty, centred, reports_residuals, chooses_penalty = 0.0, True, False, False
    trial = staticmethod(ridge_trial)

    def matrices(self, n_outputs, n_components):
        return 4.5

    def solve(self, system):
        values, vectors = (part[..., -self.n_kept :] for part in np.linalg.eigh(system.equations.S))
        coef = system.equations.G0 @ vectors / values @ vectors.T
        return Solved(coef, system.moments.y_mean - coef @ system.moments.z_mean)


@saved_as("ToyComponentRegressor")
class ComponentRegressor(GramRegressor):
    """Least squares on the leading principal components of the features."""

    _tunable = ("n_kept",)
    block_size, precision, method, device, progress = None, "auto", "auto", "cpu", "auto"

    def __init__(self, features=None, n_kept=5):
        self.features = features
        self.n_kept = n_kept

    def _solver(self):
        return ComponentSolver(arguments.integer("n_kept", self.n_kept))


@saved_as("toy_gamma_loss")
class GammaLoss(Loss):
    """f + y exp(-f), for positive amounts whose noise grows with their mean exp(f)."""

    def value(self, Y, f):
        return f + Y * np.exp(-f)

    def gradient(self, Y, f):
        return 1 - Y * np.exp(-f)

    def hessian(self, Y, f):
        return Y * np.exp(-f)

    def link(self, mean):
        return np.log(mean)

    def mean(self, f):
        return np.exp(f)


FOURIER = rff.RandomFourierFeatures(30, gamma=0.2).fit(X)


def ridge_on_tanh(train, slope=1.0, alpha=0.1):
    """Return dense predictions for all rows, from a fit on those in `train`."""
    Z = np.tanh(slope * (X - np.median(X, axis=0)))
    return Ridge(alpha).fit(Z[train], Y[train]).predict(Z)


def components_of_fourier(train, n_kept=5):
    Z = FOURIER.transform(X)
    Z -= Z[train].mean(axis=0)
    scores = Z @ np.linalg.svd(Z[train], full_matrices=False)[2][:n_kept].T
    return Y[train].mean(axis=0) + scores @ np.linalg.lstsq(scores[train], Y[train])[0]


TOYS = {
    "map": (
        lambda: rff.KernelRidge(TanhFeatures(), alpha=0.1),
        ridge_on_tanh,
        {"features__slope": [0.3, 3.0], "alpha": [0.1, 100.0]},
    ),
    "solver": (lambda: ComponentRegressor(FOURIER), components_of_fourier, {"n_kept": [2, 9, 20]}),
}
each_toy = pytest.mark.parametrize(("build", "oracle", "grid"), TOYS.values(), ids=TOYS)


@each_toy
def test_a_toy_fits_and_predicts_lazily(build, oracle, grid):
    source = CountingSource(X)
    predictions = build().fit(ROWS, Y).predict(source.lazy(50))
    assert (type(predictions), source.passes) == (da.Array, 0)
    assert_close(predictions.compute(), oracle(slice(None)))


@each_toy
def test_a_toy_is_searched_in_one_pass(build, oracle, grid):
    search = rff.GramSearchCV(build(), grid).fit(ROWS, Y, folds=FOLDS)
    settings = [
        {name.removeprefix("features__"): value for name, value in params.items()}
        for params in search.cv_results_["params"]
    ]
    errors = [
        np.mean([np.square(oracle(fold != FOLDS, **own) - Y)[fold == FOLDS] for fold in range(3)])
        for own in settings
    ]
    assert_close(-search.cv_results_["mean_test_score"], errors)
    assert_close(search.predict(X), oracle(slice(None), **settings[np.argmin(errors)]))
    assert search.n_passes_ == 1


@each_toy
def test_a_toy_is_saved_and_carries_on(build, oracle, grid, tmp_path):
    model = build().fit(ROWS, Y)
    rff.save(model, tmp_path / "model")
    loaded = rff.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert_close(loaded.partial_fit(X[:50], Y[:50]).predict(X), oracle(np.r_[:240, :50]))


def test_a_toy_loss_is_fitted_and_saved(tmp_path):
    y, Z = np.exp(Y[:, 0]), FOURIER.transform(X)
    model = rff.KernelRegressor(FOURIER, loss=GammaLoss(), alpha=0.5, tol=1e-8).fit(ROWS, y)
    rff.save(model, tmp_path)
    expected = GammaRegressor(alpha=0.5 / len(y), tol=1e-12, solver="newton-cholesky").fit(Z, y)
    assert_close(rff.load(tmp_path).predict(X), expected.predict(Z), 1e-6)
