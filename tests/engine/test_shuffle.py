"""A shuffle gives each group its rows in order, and never more than the limit."""

from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rff.engine.cache import cached, extended
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.shuffle import Shuffle, map_groups
from dask_rff.engine.spans import TaskSize

N_GROUPS = 5


@contextmanager
def cache_of(groups, span_rows, row_bytes=16):
    X = da.from_array(np.column_stack([groups, np.arange(len(groups))]), chunks=(span_rows, 2))
    size = TaskSize(1, span_rows, span_rows)
    with cached(Dataset({"X": X}), lambda rows: (rows.X,), row_bytes, size, Runner(), "keep") as c:
        yield c


def received(cache, max_rows, seed=0):
    """Return the last item of the rows that each group's task gets."""
    shuffle = Shuffle(
        "group",
        N_GROUPS,
        max_rows,
        seed,
        assign=lambda items: items[0][:, 0].astype(int),
        columns=lambda items: [items[-1]],
        process=lambda group, rows: rows[0][:, -1].tolist(),
    )
    return map_groups(cache, shuffle, Runner())


@settings(max_examples=20)
@given(
    groups=st.lists(st.integers(0, N_GROUPS - 2), min_size=1, max_size=80),
    span_rows=st.integers(3, 40),
    is_spilled=st.booleans(),
)
def test_each_group_gets_its_rows_in_order(groups, span_rows, is_spilled):
    with cache_of(groups, span_rows, row_bytes=2**30 if is_spilled else 16) as cache:
        assert cache.is_spilled == is_spilled
        found = received(cache, max_rows=80)
    assert found == [np.flatnonzero(np.equal(groups, k)).tolist() for k in range(N_GROUPS)]


SKEWED = np.random.default_rng(0).choice(4, 3000, p=[0.9, 0.05, 0.03, 0.02])


def test_a_large_group_is_thinned_alike_in_any_spans():
    with cache_of(SKEWED, 70) as fine, cache_of(SKEWED, 1100) as coarse:
        found = received(fine, max_rows=400)
        assert found == received(coarse, max_rows=400)
        assert found[0] != received(fine, max_rows=400, seed=1)[0]
    assert 200 < len(found[0]) <= 400
    assert (SKEWED[found[0]] == 0).all()
    # The rows come from the whole table, and follow no period.
    assert np.mean(found[0]) == pytest.approx(1500, rel=0.05)
    assert found[1] == np.flatnonzero(SKEWED == 1).tolist()


@pytest.mark.parametrize("row_bytes", [16, 2**30])
def test_an_extension_replaces_the_one_before(row_bytes):
    def doubled(items):
        return (2 * items[-1],)

    with (
        cache_of(SKEWED, 500, row_bytes) as cache,
        extended(cache, doubled, Runner(), "double") as once,
        extended(once, doubled, Runner(), "double") as twice,
    ):
        assert received(twice, 3000)[2] == (4 * np.flatnonzero(SKEWED == 2)).tolist()


def test_workers_get_the_rows_that_threads_do(cluster):
    with cache_of(SKEWED, 130) as cache:
        expected = received(cache, max_rows=400)
    with Client(cluster), cache_of(SKEWED, 130) as cache:
        assert received(cache, max_rows=400) == expected
