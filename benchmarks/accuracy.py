"""Fashion-MNIST with Nyström features at D = 16,384, tuned on the training images alone."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.tools import header, row, timed, with_peak_memory
from dask_rff import GramSearchCV, KernelRidgeClassifier, NystromFeatures
from examples.fashion_mnist import DEFAULT_FOLDER, load

ALPHAS = np.logspace(-3, 0.5, 8)
GRID = {
    "features__kernel": ["rbf", "laplacian"],
    "features__gamma": [0.0025, 0.005, 0.01, 0.02],
    "alpha": ALPHAS,
}


def model(n_landmarks):
    features = NystromFeatures(n_landmarks, whiten="damped")
    return KernelRidgeClassifier(features, progress=False)


def tune():
    search = GramSearchCV(model(4096), GRID, scoring="accuracy", cv=3).fit(*load("train"))
    return search.best_params_, search.score(*load("t10k"))


def final_fit(params):
    return params, model(16_384).set_params(**params).fit(*load("train")).score(*load("t10k"))


def boosting():
    """Boosting gets more rounds and a penalty, since its defaults score far lower here."""
    params = {"max_iter": 300, "l2_regularization": 1.0}
    boosted = HistGradientBoostingClassifier(**params, random_state=0).fit(*load("train"))
    return params, boosted.score(*load("t10k"))


def report(step, function, *arguments):
    ((params, accuracy), peak), seconds = timed(with_peak_memory, function, *arguments)
    chosen = ", ".join(f"{name}={value}" for name, value in params.items())
    row(step, chosen, f"{seconds:.0f}", f"{peak / 1e9:.1f}", f"{accuracy:.2%}")
    return params


def main():
    if not DEFAULT_FOLDER.exists():
        print("Skipped: install the Debian package dataset-fashion-mnist.")
        return
    header("Step", "Settings", "Seconds", "Peak, GB", "Test accuracy")
    report("Fit at D = 16,384", final_fit, report("3-fold search at D = 4,096", tune))
    report("HistGradientBoostingClassifier", boosting)
