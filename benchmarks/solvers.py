"""The NMF solvers on Fashion-MNIST with D = 2,048, and how often rank="auto" is right."""

from functools import partial

import numpy as np

from benchmarks.tools import header, race, row
from dask_rff import (
    KernelNMF,
    KernelNMFClassifier,
    NystromFeatures,
    RandomFourierFeatures,
    SignedNMF,
    SignedNMFClassifier,
    gram,
)
from examples.fashion_mnist import DEFAULT_FOLDER, load

SEEDS = 20


def signed(train, test):
    g = gram(*train, RandomFourierFeatures(2048), classes="auto")
    header("Rank", "Solver", "Seconds", "Time over als's", "Steps", "Objective", "Test accuracy")
    for rank in (10, 5):
        models = {solver: SignedNMFClassifier(rank=rank, solver=solver) for solver in ("als", "mu")}
        seconds = race({name: partial(model.fit_gram, g) for name, model in models.items()}, 1)
        for name, model in models.items():
            timing = f"{seconds[name]:.2f}", f"{seconds[name] / seconds['als']:.0f}×"
            result = model.n_iter_, f"{model.objective_:,.0f}", f"{model.score(*test):.1%}"
            row(rank, name, *timing, *result)


def projected_gradient(model):
    """The norm of what is left of the gradient in C, over that of the gradient at C = 0."""
    X, C, g = model.basis_, model.coef_, model.gram_
    slope = X.T @ (X @ C @ g.S - g.G0) + model.alpha * C + model.l1 / 2
    return np.linalg.norm(np.where(C > 0, slope, np.minimum(slope, 0))) / np.linalg.norm(X.T @ g.G0)


def non_negative(train, test):
    names = "Pass, s", "Solve, s", "Solve over pass", "Projected gradient", "Non-zero"
    header("KernelNMF's gamma", "Rank", *names, "Test accuracy")
    for gamma, rank in (("median", 10), ("narrow", 10), ("narrow", 5)):
        features = NystromFeatures(2048, gamma=gamma, whiten=False).fit(train[0])
        summarise = partial(gram, *train, features, classes="auto", precision="float64")
        model = KernelNMFClassifier(rank=rank)
        read, solve = race(
            {"pass": summarise, "solve": partial(model.fit_gram, summarise())}, 1
        ).values()
        timing = f"{read:.1f}", f"{solve:.2f}", f"{solve / read:.2f}×"
        result = f"{projected_gradient(model):.0e}", f"{np.mean(model.coef_ > 0):.1%}"
        row(gamma, rank, *timing, *result, f"{model.score(*test):.1%}")


def planted(rank, seed, noise, n_rows=1000, n_outputs=12):
    """Bumps in the plane, mixed by a non-negative basis, with uniform noise."""
    rng = np.random.default_rng(seed)
    X, angles = rng.uniform(-2, 2, (n_rows, 2)), 2 * np.pi * np.arange(rank) / rank
    centres = 1.4 * np.column_stack([np.cos(angles), np.sin(angles)])
    B = 1 + 3 * np.exp(-np.square(X[:, None] - centres).sum(axis=2))
    own = np.arange(n_outputs) % rank == np.arange(rank)[:, None]
    signal = B @ (own + 0.3 * rng.random(own.shape))
    return X, signal + noise * rng.uniform(-1, 1, signal.shape)


def planted_ranks():
    header(f"Right in {SEEDS} seeds", "Noise", "Rank 2", "Rank 3", "Rank 5")
    # The rank is chosen before the factors are solved for, so those can be rough.
    for model in (SignedNMF(rank="auto"), KernelNMF(rank="auto", tol=0.5)):
        model.set_params(features__n_components=128)
        for name, noise in {"equal": 0.8, "unequal": np.geomspace(0.02, 1, 12)}.items():
            hits = [
                sum(model.fit(*planted(rank, seed, noise)).rank_ == rank for seed in range(SEEDS))
                for rank in (2, 3, 5)
            ]
            row(type(model).__name__, name, *hits)


def main():
    planted_ranks()
    if not DEFAULT_FOLDER.exists():
        print("Skipped the rest: install the Debian package dataset-fashion-mnist.")
        return
    train, test = load("train"), load("t10k")
    for compare in (signed, non_negative):
        print()
        compare(train, test)
