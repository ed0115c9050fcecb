"""One small object of each kind. `python -m tests.saving.samples` stores them for a new format.

The stores of a released format version are never written again.
"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

import dask_rff as rff
from dask_rff.storage.archive import FORMAT_VERSION

RELEASED = Path(__file__).parent / "released"
_ROWS = np.arange(60.0)[:, None]
X = pd.DataFrame(_ROWS * [7, 11, 13, 17] % [23, 19, 29, 31], columns=["a", "b", "ç", "d"])
Y = np.sin(X.to_numpy()[:, :3] / 7)
LABELS = np.where(Y[:, 0] + np.sin(_ROWS[:, 0] * 2) > 0.3, "yes", "nö")


def build():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X has a specimen whose abundances are all zero")
        return _build()


def _build():
    fourier = rff.RandomFourierFeatures(6, standardize=True)
    paired = rff.RandomFourierFeatures(6, variant="cos_sin", kernel="matern", orthogonal=True)
    nystrom = rff.NystromFeatures(5, landmarks="kmeans", standardize=True)
    grid = [{"alpha": np.array([0.1, 1.0])}, {"features__gamma": ["median", 0.01]}]
    return {
        "Gram": rff.gram(X, LABELS, fourier, sample_weight=X["a"]),
        "RandomFourierFeatures": rff.RandomFourierFeatures(6, standardize=True).fit(X),
        "NystromFeatures": rff.NystromFeatures(landmarks=X[:5]).fit(X),
        "IdentityFeatures": rff.IdentityFeatures().fit(X),
        "TableEncoder": rff.TableEncoder(categorical=["b"], target_means=True).fit(X, LABELS),
        "SignedNMF": rff.SignedNMF(paired, rank=2, basis_init=[[1, 0], [1, 1], [0, 1]]).fit(X, Y),
        "SignedNMFClassifier": rff.SignedNMFClassifier(fourier, precision="float32").fit(X, LABELS),
        "KernelNMF": rff.KernelNMF(rank="auto", l1=0.1).fit(X, Y + 1),
        "NMF": rff.NMF(2).fit(X),
        "KernelNMFClassifier": rff.KernelNMFClassifier(probability="simplex").fit(X, LABELS),
        "AutoKernelRegressor": rff.AutoKernelRegressor(8).fit(X, Y[:, 0]),
        "AutoKernelClassifier": rff.AutoKernelClassifier(8).fit(X, LABELS),
        "KernelClassifier": rff.KernelClassifier(nystrom).fit(X, LABELS),
        "KernelRegressor": rff.KernelRegressor(nystrom, loss="poisson").fit(X, X["a"]),
        "KernelRidge": rff.KernelRidge(FrozenEstimator(nystrom.fit(X)), alpha=0.1).fit(X, Y[:, 0]),
        "KernelRidgeClassifier": rff.KernelRidgeClassifier(fourier).fit(X, LABELS == "yes"),
        "GramSearchCV": rff.GramSearchCV(rff.KernelRidge(fourier), grid, cv=2).fit(X, Y),
        "DiffusionMap": rff.DiffusionMap(
            2, n_landmarks=8, random_state=np.random.RandomState(0)
        ).fit(X),
        "DiffusionClassifier": rff.DiffusionClassifier(2, n_landmarks=8).fit(X, LABELS),
    }


def behaviour(obj):
    """Numbers that depend on everything a user can get from the object."""
    if isinstance(obj, rff.Gram):
        return [obj.S, obj.G0, obj.features.transform(X[:3]), [obj.n_samples, obj.total_weight]]
    names = ["transform", "predict_proba", "memberships", "predict_interval"]
    # The first release recorded no decision_function for this class, which then had none.
    names += ["decision_function"] * (not isinstance(obj, rff.SignedNMFClassifier))
    results = [getattr(obj, name)(X[:3]) for name in names if hasattr(obj, name)]
    if isinstance(obj, rff.KernelRidge | rff.GramSearchCV):
        results += obj.predict(X[:3], return_std=True)
    if isinstance(obj, rff.KernelRegressor):
        results.append(obj.predict(X[:3]))
    if isinstance(obj, rff.DiffusionMap):
        results.append(obj.transform(X[:3][["d", "a", "b"]]))
    if hasattr(obj, "classes_"):
        results.append([obj.score(X, LABELS == "yes" if obj.classes_.dtype == bool else LABELS)])
    if hasattr(obj, "cv_results_"):
        results.append(obj.cv_results_["mean_test_score"])
    return results + (behaviour(obj.gram_) if hasattr(obj, "gram_") else [])


def recorded(folder):
    """What a release gave, completed by what its models left out."""
    expected = json.loads((folder / "expected.json").read_text())
    if folder.name == "format-3":
        # NMF had no memberships. They are the shares of its amounts, or uniform without any.
        amounts = np.array(expected["NMF"][0])
        amounts[~amounts.any(axis=1)] = 1
        expected["NMF"].append(amounts / amounts.sum(axis=1, keepdims=True))
    if folder.name == "format-1":
        # The Nyström model's variance lacked the part that its landmarks do not explain.
        Z = rff.load(folder / "stores.zip/KernelRidge").features_.transform(X)
        centred, y = Z - Z.mean(axis=0), Y[:, 0] - Y[:, 0].mean()
        hat = centred @ np.linalg.solve(centred.T @ centred + 0.1 * np.eye(5), centred.T)
        variance = np.square(y - hat @ y).sum() / (60 - 1 - np.trace(hat))
        remainder = variance * (1 - np.square(Z[:3]).sum(axis=1)) / 0.1
        expected["KernelRidge"][1] = np.sqrt(np.square(expected["KernelRidge"][1]) + remainder)
    return expected


if __name__ == "__main__":
    folder = RELEASED / f"format-{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, obj in build().items():
            rff.save(obj, Path(scratch) / name)
            expected[name] = [np.asarray(values).tolist() for values in behaviour(obj)]
        rff.write_array(LABELS, Path(scratch) / "array")
        shutil.make_archive(folder / "stores", "zip", scratch)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
