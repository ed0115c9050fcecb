"""Data and dense oracles that the tests share."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from hypothesis import strategies as st

from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.linear.ridge.estimators import KernelRidge


def reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def regression(n=300, p=4, outputs=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, np.sin(X @ rng.normal(size=(p, outputs))) + 0.1 * rng.normal(size=(n, outputs))


def labelled(n=300, p=4, seed=0):
    X, Y = regression(n, p, 3, seed)
    return X, np.array(["ant", "bee", "cat"])[Y.argmax(axis=1)]


def explicit(features, X):
    """Z by the textbook formula, from the map's public attributes."""
    X = np.asarray(X, dtype=float)
    if features.scale_ is not None:
        X = (X - features.mean_) / features.scale_
    angles = X @ features.frequencies_
    if features.phases_ is None:
        return np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(angles.shape[1])
    return np.sqrt(2 / angles.shape[1]) * np.cos(angles + features.phases_)


def one_hot(y, classes):
    return (np.asarray(y)[:, None] == np.asarray(classes)).astype(float)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    assert relative_error(actual, expected) <= tolerance


def resuming(detail=""):
    """The block must say that it resumed from a checkpoint."""
    return pytest.warns(UserWarning, match=f"Resuming from the checkpoint .*{detail}")


@st.composite
def chunkings(draw, length):
    """Ragged chunk lengths, some of them zero."""
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=6)))
    return tuple(np.diff([0, *cuts, length]).tolist())


def unknown_lengths(array, chunks):
    """A Dask array that does not know how long its chunks are."""
    lazy = da.from_array(array, chunks=(chunks, *array.shape[1:]))
    return lazy[da.ones(len(array), dtype=bool, chunks=lazy.chunks[:1])]


class CountingSource:
    """An array that records how often each of its rows is read."""

    def __init__(self, values):
        self.values, self.reads = values, []
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, index):
        rows = index[0] if isinstance(index, tuple) else index
        self.reads.extend(range(*rows.indices(len(self.values))))
        return self.values[index]

    def lazy(self, rows):
        meta = np.empty((0,) * self.ndim, dtype=self.dtype)
        return da.from_array(self, chunks=(rows, *self.shape[1:]), name=False, meta=meta)

    @property
    def passes(self):
        """The most times that any row was read."""
        return max(Counter(self.reads).values(), default=0)


# These give the models with fixed settings, for comparisons with oracles that choose none.
FixedRidge = partial(KernelRidge, alpha=0.1)
FixedFourier = partial(RandomFourierFeatures, gamma="median")
FixedNystrom = partial(NystromFeatures, gamma="median", landmarks="random")
