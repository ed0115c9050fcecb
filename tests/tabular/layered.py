"""Tables and limits with which a few thousand rows take the route of a long table."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd

NOISE = 0.2


def mean_of(rows):
    """Ripples that are too fine for a small kernel, and an effect for each shop and item."""
    effects = np.random.default_rng(9).normal(0, 0.7, (30, 8))
    pairs = effects[rows["shop"].str[1:].astype(int), rows["item"].str[1:].astype(int)]
    return (np.sin(14 * rows["a"]) * np.cos(11 * rows["b"]) + pairs).to_numpy()


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.random((n_rows, 2)), columns=["a", "b"])
    rows["shop"] = [f"s{number}" for number in rng.integers(0, 30, n_rows)]
    rows["item"] = [f"i{number}" for number in rng.integers(0, 8, n_rows)]
    return rows.assign(y=mean_of(rows) + rng.normal(0, NOISE, n_rows))


@contextmanager
def small_limits(sample_rows=1500, task_rows=8000):
    with (
        mock.patch("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", sample_rows),
        mock.patch("dask_rff.tabular.regions.limits.MAX_TASK_ROWS", task_rows),
    ):
        yield
