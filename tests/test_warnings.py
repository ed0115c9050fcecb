"""Doubtful input gets a warning, and each warning points at the caller's line."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.pipeline import make_pipeline

from dask_rff import (
    DiffusionClassifier,
    DiffusionMap,
    GramSearchCV,
    KernelRidge,
    NystromFeatures,
    RandomFourierFeatures,
    gram,
)
from tests.support import regression

X, Y = regression(200, 4, 1)
y = Y[:, 0]
FEATURES = RandomFourierFeatures(32, gamma=0.2)
COUNTS = np.random.default_rng(0).poisson(9, (60, 8))
EMPTY = np.r_[COUNTS, np.zeros((1, 8), dtype=int)]
FRAME, SHIFTED = pd.DataFrame(X), pd.Series(y, range(7, 207))


def search(grid):
    return GramSearchCV(KernelRidge(FEATURES), grid)


DOUBTS = {
    "X and y have different": lambda: make_pipeline(KernelRidge(FEATURES)).fit(FRAME, SHIFTED),
    "X and y have": lambda: KernelRidge(FEATURES).fit(X, y).score(FRAME, SHIFTED),
    "y and sample_weight": lambda: gram(X, pd.Series(y), FEATURES, sample_weight=SHIFTED.abs()),
    "X and folds": lambda: search({"alpha": [1]}).fit(FRAME, y, folds=SHIFTED > 0),
    "alpha, 10, .* smaller": lambda: search({"alpha": [100, 10, 1000]}).fit(X, y),
    "gamma, .* larger": lambda: search({"features__gamma": [1e-5, 1e-4, 1e-3]}).fit(X, y),
    "all zero": lambda: DiffusionMap(n_landmarks=9).fit(EMPTY),
    "are all zero": lambda: DiffusionMap().fit(COUNTS).transform(scipy.sparse.csr_array(EMPTY)),
    "specimen": lambda: DiffusionMap().fit(COUNTS).transform(da.from_array(EMPTY)).compute(),
    "disconnected, in 2": lambda: DiffusionMap(gamma=1, preprocess=None).fit(np.r_[X, X + 99]),
    "no prior": lambda: KernelRidge(NystromFeatures(9), alpha=0).fit(X, y).predict(X, True),
}


@pytest.mark.parametrize("message", DOUBTS)
def test_a_doubt_is_warned_of_at_the_callers_line(message):
    with pytest.warns(UserWarning, match=message) as seen:
        DOUBTS[message]()
    assert {(w.filename, w.lineno) for w in seen} == {
        (__file__, DOUBTS[message].__code__.co_firstlineno)
    }


def test_sound_input_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        search({"alpha": [1e-9, 0.1]}).fit(FRAME.set_axis(SHIFTED.index), SHIFTED)
        search({"alpha": [1e-10, 1e-9, 1e-8]}).fit(X, y, folds=np.arange(200.0) % 3)
        model = DiffusionMap(preprocess=None).fit(EMPTY)
    assert model.eigenvalues_[0] < 1


def test_a_worker_sends_its_warning_to_the_client(client):
    model = DiffusionClassifier(head="lda").fit(COUNTS, np.arange(60) % 2)
    with warnings.catch_warnings(action="ignore"):
        model.predict(da.from_array(EMPTY)).compute()
        while not (events := client.get_events("warn")):
            pass
    assert b"all zero" in events[0][1]["message"]
