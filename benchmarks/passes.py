"""Models fitted by passes, beside the floor of a Gram and beside scikit-learn."""

import warnings
from functools import partial

import dask.array as da
import numpy as np
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import root_mean_squared_error

from benchmarks import real_tables
from benchmarks.tools import data, floor, header, race, row, timed, with_peak_memory
from dask_rff import (
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    NystromFeatures,
    RandomFourierFeatures,
    TableEncoder,
    bandwidth,
)
from examples import fashion_mnist

ALPHA, D = 0.01, 2048


def squared_fit(n_components, n_rows=500_000):
    X, Y = data(n_rows, n_outputs=1)
    model = KernelRegressor(RandomFourierFeatures(n_components), alpha=1, progress=False)
    return timed(lambda: model.fit(X, Y[:, 0]).n_passes_)


def squared(widths=(8192, 32_768)):
    header("D", "Passes", "Seconds", "Peak, GB", "Speed over the Gram's floor")
    # The floor is linear in N and in D², so it is timed on a twentieth of the rows at one D.
    unit = 20 * race({"floor": floor(25_000, 8192)}, 1)["floor"] / 8192**2
    for width in widths:
        (passes, seconds), peak = with_peak_memory(squared_fit, width)
        row(
            f"{width:,}",
            passes,
            f"{seconds:.0f}",
            f"{peak / 1e9:.1f}",
            f"{unit * width**2 / seconds:.1f}×",
        )


def objective(model, X, y):
    scores = model.decision_function(X).astype(float)
    scores = np.c_[np.zeros(len(y)), scores] if scores.ndim == 1 else scores
    loss = -log_softmax(scores, axis=1)[np.arange(len(y)), model.classes_.searchsorted(y)].sum()
    return loss + ALPHA / 2 * np.square(model.coef_, dtype=float).sum()


def first_within(fit, tolerances, X, y, best):
    """The seconds, steps and gap at the loosest tolerance that ends within 1e-4 of the best."""
    for tol in tolerances:
        model, seconds = timed(fit, tol)
        if (gap := objective(model, X, y) / best - 1) <= 1e-4:
            break
    return seconds, int(np.max(model.n_iter_)), gap


def logistic(name, X, y):
    sampler = RBFSampler(gamma=bandwidth(X).gamma, n_components=D, random_state=0)
    Z, mapping = timed(sampler.fit_transform, X)
    same = RandomFourierFeatures(frequencies=sampler.random_weights_, phases=sampler.random_offset_)

    def ours(tol):
        return KernelClassifier(same, alpha=ALPHA, tol=tol, progress=False).fit(X, y)

    def theirs(tol):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LogisticRegression(C=1 / ALPHA, tol=tol, max_iter=10_000).fit(Z, y)

    default, seconds = timed(ours, 1e-4)
    best = objective(default, X, y)
    own = first_within(ours, (1e-2, 3e-3, 1e-3), X, y, best)
    peer = first_within(theirs, (1e-5, 3e-6, 1e-6, 3e-7), Z, y, best)
    cells = (f"{s:.1f} ({n}; {gap:.0e})" for s, n, gap in (own, (peer[0] + mapping, *peer[1:])))
    ratio = f"{(peer[0] + mapping) / own[0]:.1f}×"
    row(name, *cells, ratio, f"{seconds:.1f} ({default.n_iter_})")


def logistics():
    header(
        "Data", "Ours, s (passes; gap)", "scikit-learn", "Speed over it", "Ours at the default tol"
    )
    X, _, y, _ = real_tables.split(*real_tables.load("adult"))
    logistic("adult", TableEncoder().fit_transform(X).astype(np.float32), y.to_numpy(str))
    logistic("Fashion-MNIST", *fashion_mnist.load("train"))


def lazy_fit(n_rows):
    X = da.random.default_rng(0).standard_normal((n_rows, 32), chunks=(50_000, 32), dtype="float32")
    y = da.sin(X[:, 0]) + X[:, 1] > X[:, 2] ** 2
    model = KernelClassifier(RandomFourierFeatures(D), alpha=ALPHA, max_iter=3, progress=False)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(X, y)


def memory():
    header("N", "Peak over three passes of the log loss, MB")
    for n_rows in (10**6, 10**7):
        row(f"{n_rows:,}", f"{with_peak_memory(lazy_fit, n_rows)[1] / 1e6:.0f}")


def nystrom():
    header("flights, Gaussian Nyström at D = 8,192", "Seconds", "Test RMSE")
    X, X_test, y, y_test = real_tables.split(*real_tables.load("flights"), 100_000)
    encoder = TableEncoder().fit(X)
    for kind in (KernelRidge, KernelRegressor):
        model = kind(NystromFeatures(8192, gamma=0.2), alpha=1, progress=False)
        _, seconds = timed(partial(model.fit, encoder.transform(X), y.to_numpy()))
        error = root_mean_squared_error(y_test, model.predict(encoder.transform(X_test)))
        row(kind.__name__, f"{seconds:.0f}", f"{error:.2f}")


def main():
    for part in (squared, memory, *((logistics, nystrom) * real_tables.are_fetched())):
        part()
        print()
