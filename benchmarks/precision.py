"""The default precision's largest relative error against float64."""

import warnings

import numpy as np

from benchmarks.tools import header, row
from dask_rff import GramSearchCV, KernelRidge, NystromFeatures, RandomFourierFeatures, gram
from examples.fashion_mnist import DEFAULT_FOLDER, load

ALPHAS = [1e-6, 1e-4, 1e-2, 1]


def cases():
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (10**6, 2))
    clean, features = np.sin(X[:, 0] * np.cos(X[:, 1])), RandomFourierFeatures(1000, gamma=1.0)
    noisy = clean + 0.1 * rng.normal(size=len(X))
    yield "Surface", X, noisy, 0, features
    yield "Surface, X + 1.7e9, y + 1e7", X + 1.7e9, noisy, 1e7, features
    yield "Surface without noise", X, clean, 0, features
    if DEFAULT_FOLDER.exists():
        X, labels = load("train")
        yield "Fashion-MNIST, Fourier", X, np.eye(10)[labels], 0, RandomFourierFeatures(2048)
        yield "Fashion-MNIST, Nyström", X, np.eye(10)[labels], 0, NystromFeatures(2048)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare(name, X, y, offset, features):
    features, y = features.fit(X), y + offset
    exact = gram(X, y, features, precision="float64", method="blas")
    for method in ("blas", "auto") if X.shape[1] <= 3 else ("auto",):
        chosen, worst = fits(X, y, offset, exact, method)
        grid = {"alpha": [a for a, route in zip(ALPHAS, chosen, strict=True) if route != "64"]}
        scores = f"{searches(X, y, features, method, grid):.0e}" if grid["alpha"] else ""
        row(name, method, ", ".join(chosen), *(f"{value:.0e}" for value in worst), scores)


def fits(X, y, offset, exact, method):
    """Errors are measured about the offset, which would otherwise hide them."""
    chosen, worst, test = [], np.zeros(2), X[:2000]
    for alpha in ALPHAS:
        model = KernelRidge(exact.features, alpha=alpha, method=method).fit(X, y)
        chosen.append(model.precision_[-2:] if model.gram_.method == "blas" else "sums")
        mean, std = model.predict(test, return_std=True)
        true = KernelRidge(alpha=alpha, method="blas").fit_gram(exact).predict(test, True)
        worst = np.maximum(worst, [error(mean - offset, true[0] - offset), error(std, true[1])])
    return chosen, worst


def searches(X, y, features, method, grid):
    found, expected = (
        GramSearchCV(KernelRidge(features, **route), grid).fit(X, y).cv_results_["mean_test_score"]
        for route in ({"method": method}, {"method": "blas", "precision": "float64"})
    )
    return np.abs(found / expected - 1).max()


def main():
    errors = "Predictions", "return_std", "Search scores"
    header("Case", "Method", f"Bits or route at alpha = {ALPHAS}", *errors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The best alpha")
        for case in cases():
            compare(*case)
