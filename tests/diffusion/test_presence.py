"""What the default diffusion classifier chooses from its landmarks' labels."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from dask_rff import DiffusionClassifier


def sparse_table(gain, seed=0):
    """The first 30 of 150 taxa are present more often in cases, and no more abundant."""
    rng = np.random.default_rng(seed)
    is_case = np.arange(1500) % 2
    is_present = rng.random((1500, 150)) < 0.2 + gain * np.outer(is_case, np.arange(150) < 30)
    return rng.poisson(is_present * rng.lognormal(3, 1.2, (1500, 150))), is_case


@pytest.mark.parametrize("gain", [0.12, 0.25])
def test_presence_is_seen_and_the_probabilities_are_calibrated(gain):
    X, y = sparse_table(gain)
    scores = DiffusionClassifier().fit(X[:400], y[:400]).decision_function(X[400:])
    peer = LogisticRegression(C=0.1).fit(X[:400] > 0, y[:400]).decision_function(X[400:] > 0)
    assert roc_auc_score(y[400:], scores) > roc_auc_score(y[400:], peer) - 0.05
    slope = LogisticRegression(C=1e6).fit(scores[:, None], y[400:]).coef_.item()
    assert 0.6 < slope < 1.6


def test_noise_gets_probabilities_near_the_prior():
    X, y = sparse_table(0)
    probabilities = DiffusionClassifier().fit(X[:300], y[:300]).predict_proba(X[300:])
    assert probabilities[:, 1].std() < 0.08


def test_presence_that_is_only_noise_is_dropped():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    common = rng.lognormal(3 + 0.3 * np.outer(y, np.arange(10) < 5), 0.2)
    sporadic = (rng.random((200, 60)) < 0.5) * rng.lognormal(3, 0.05, (200, 60))
    assert DiffusionClassifier().fit(np.hstack([common, sporadic]), y).presence_ == 0
