"""Programs written against the first release, whose results every later release must repeat.

`python -m tests.released.programs` recorded `a4be7e1/` with that release. It is never run again.
"""

import inspect
import json
import os
import shutil
import tempfile
from contextlib import chdir, suppress
from dataclasses import astuple
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import zarr

import dask_rff as rff
from dask_rff.cli.main import main
from dask_rff.cli.parser import build_parser
from tests.support import labelled, regression

RECORD = Path(__file__).parent / "a4be7e1"
X, Y = regression(600)
LABELS = labelled(600)[1]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 600)
COUNTS = np.random.default_rng(2).poisson(6 + 3 * np.outer(LABELS == "ant", np.arange(9) < 3))
NAMED = pd.DataFrame(X, columns=list("abcd"))

MAPS = {
    "fourier": lambda: rff.RandomFourierFeatures(24),
    "laplacian": lambda: rff.RandomFourierFeatures(24, kernel="laplacian", gamma="nearest"),
    "paired": lambda: rff.RandomFourierFeatures(
        24, kernel="matern", variant="cos_sin", orthogonal=True, standardize=True, random_state=3
    ),
    "nystrom": lambda: rff.NystromFeatures(16, gamma="scale"),
    "kmeans": lambda: rff.NystromFeatures(16, landmarks="kmeans", standardize=True),
    "identity": rff.IdentityFeatures,
}
ARRAYS = {
    "matrix": lambda: da.from_array(X[:50].astype(np.float32), chunks=(20, 4)),
    "named": lambda: NAMED[:20],
    "integers": lambda: np.arange(2**60, 2**60 + 20),
    "flags": lambda: X[:20, 0] > 0,
    "text": lambda: LABELS[:20],
}
# For each checkpoint: the columns of X, y, and the options of `gram`.
INTERRUPTED = {
    "float32": (4, Y, {"precision": "float32", "sample_weight": WEIGHTS}),
    "labels": (4, LABELS, {}),
    "nufft": (1, Y, {"method": "nufft"}),
}


def lazy(values, rows=50):
    return da.from_array(values, chunks=(rows, *values.shape[1:]))


def ridge(name):
    model = rff.KernelRidge(MAPS[name]()).fit(lazy(X), Y, WEIGHTS)
    return [model.predict(X[:4]), model.intercept_, model.score(X, Y), model.gram_.G0.sum(axis=1)]


def deviations():
    model = rff.KernelRidge(MAPS["fourier"](), fit_intercept=False).fit(NAMED, Y[:, 0])
    return model.predict(NAMED[:4], return_std=True)


def batches():
    model = rff.KernelRidgeClassifier(MAPS["paired"]())
    model.partial_fit(X[:200], LABELS[:200]).partial_fit(X[200:], LABELS[200:])
    whole = model.gram_ - rff.gram(X[:100], LABELS[:100], model.features_)
    return [model.decision_function(X[:4]), model.score(X, LABELS), whole.S[0], whole.G0[0]]


def sparse():
    rows = scipy.sparse.csr_array(X * (X > 0))
    return [rff.KernelRidge(MAPS["kmeans"](), alpha=0).fit(rows, Y).predict(rows[:4])]


def fourier_sums():
    model = rff.KernelRidge(MAPS["fourier"](), method="nufft").fit(X[:, :2], Y)
    return [model.predict(X[:4, :2])]


def factorisation(solver):
    model = rff.SignedNMF(MAPS["fourier"](), rank=2, solver=solver, tol=0, max_iter=30).fit(X, Y)
    return [model.objective_, model.predict(X[:4]), astuple(model.diagnostics(X, Y))]


def class_shares():
    model = rff.SignedNMFClassifier(MAPS["nystrom"]()).fit(X, LABELS)
    return [model.basis_, model.transform(X[:4]), model.predict_proba(X[:4])]


def search(folds):
    grid = {"alpha": [0.01, 1, 100], "features__gamma": [0.1, 1], "features__n_components": [8, 24]}
    found = rff.GramSearchCV(rff.KernelRidge(), grid, cv=3).fit(lazy(X), Y, folds, WEIGHTS)
    return [found.cv_results_["mean_test_score"], found.best_index_, found.predict(X[:4])]


def diffusion(head):
    counts = pd.DataFrame(COUNTS).add_prefix("gene")
    model = rff.DiffusionClassifier(4, n_landmarks=40, head=head).fit(counts, LABELS == "ant")
    coordinates = rff.DiffusionMap(3, n_landmarks=30).fit(lazy(COUNTS)).transform(COUNTS[:4])
    return [model.predict_proba(counts[:4]), model.predict_proba(counts.iloc[:4, 2:]), coordinates]


def planning():
    job = rff.plan(lazy(X), Y, MAPS["fourier"](), block_size=8)
    rule = rff.bandwidth(X, "nearest", standardize=True)
    return [job.n_blocks, job.n_tasks, job.n_passes, job.block_size, rule.gamma, rule.candidates]


def command_line():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        NAMED.assign(id=np.arange(600), y=Y[:, 0]).to_parquet("table.parquet")
        main(["fit", "table.parquet", "y", "--drop", "id", "--n-components", "16", "-o", "model"])
        main(["predict", "model", "table.parquet", "-o", "out", "--ids", "id", "ids"])
        return [zarr.open_array(name)[-4:] for name in ("out", "ids")]


PROGRAMS = {f"ridge on {name}": lambda name=name: ridge(name) for name in MAPS} | {
    "deviations": deviations,
    "batches": batches,
    "sparse": sparse,
    "fourier sums": fourier_sums,
    "als": lambda: factorisation("als"),
    "mu": lambda: factorisation("mu"),
    "class shares": class_shares,
    "search": lambda: search(None),
    "search on given folds": lambda: search(np.arange(600) // 150 - 1),
    "glm": lambda: diffusion("glm"),
    "lda": lambda: diffusion("lda"),
    "planning": planning,
    "command line": command_line,
}


def summarise(name, checkpoint=None, rows=None):
    n_columns, y, options = INTERRUPTED[name]
    # The Fourier-sum route takes spans of at least 2¹⁵ rows.
    copies = 600 if name == "nufft" else 1
    rows = lazy(np.tile(X[:, :n_columns], (copies, 1)), 50 * copies) if rows is None else rows
    y = np.concatenate([y] * copies)
    features = rff.RandomFourierFeatures(12, gamma=0.5)
    return rff.gram(rows, y, features, block_size=5, checkpoint=checkpoint, **options)


def interrupt(name, checkpoint):
    """Leave a checkpoint with about half of its spans done."""
    copies, reads = 600 if name == "nufft" else 1, iter(range(99))
    values = np.tile(X[:, : INTERRUPTED[name][0]], (copies, 1))

    def read(chunk):
        if next(reads) == 9:
            raise InterruptedError
        return chunk

    rows = lazy(values, 50 * copies).map_blocks(read, meta=values[:0])
    with suppress(InterruptedError), dask.config.set(scheduler="synchronous"):
        summarise(name, checkpoint, rows)


def freeze_times(folder):
    """A checkpoint knows a store by the times of its files, which an archive does not keep."""
    for path in Path(folder).rglob("*"):
        os.utime(path, (1e9, 1e9))


def interface():
    """The arguments of every public function and method, and the flags of every command."""
    found = {}
    for prefix, owner in (("", rff), ("plot.", rff.plot)):
        for name in set(owner.__all__) - {"plot", "Gram"}:
            found[prefix + name] = _arguments(getattr(owner, name))
    for cls in filter(inspect.isclass, (getattr(rff, name) for name in rff.__all__)):
        for label, member in inspect.getmembers(cls):
            if label[0] != "_" and not label.endswith("_request"):
                found[f"{cls.__name__}.{label}"] = _arguments(member) if callable(member) else []
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        found[f"dask-rff {name}"] = [[flag, "flag", ""] for flag in command._option_string_actions]
    return found


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in parameters]


if __name__ == "__main__":
    RECORD.mkdir()
    results = {name: [np.asarray(v).tolist() for v in run()] for name, run in PROGRAMS.items()}
    (RECORD / "results.json").write_text(json.dumps(results) + "\n")
    (RECORD / "interface.json").write_text(json.dumps(interface(), sort_keys=True) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name, make in ARRAYS.items():
            rff.write_array(make(), f"{scratch}/arrays/{name}")
        for name in INTERRUPTED:
            interrupt(name, f"{scratch}/checkpoints/{name}")
        rff.write_array(X, f"{scratch}/X")
        freeze_times(f"{scratch}/X")
        summarise("labels", f"{scratch}/checkpoints/store", f"{scratch}/X")
        shutil.make_archive(RECORD / "stores", "zip", scratch)
