"""A graph that is cut into batches holds the same work as the whole."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task
from dask.utils import key_split
from hypothesis import given
from hypothesis import strategies as st

from dask_rff.engine import batches
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.graph import inline_reads
from dask_rff.engine.passes import merge_tree
from dask_rff.engine.spans import TaskSize
from tests.support import CountingSource, chunkings, regression

X, Y = regression(320)


def cut(rows, y, size=12):
    """Return the batches of a pass that lists the rows of X and y, and the key of its result."""
    dataset = Dataset({"X": rows, "y": y})
    graph, leaves, _ = dataset.span_tasks(lambda r: np.c_[r.X, r.y], TaskSize(5, 5, 5), "list")
    tasks = merge_tree(leaves, lambda first, second: np.r_[first, second])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "_BATCH_SIZE", size)
        return batches.in_batches(graph.with_tasks(tasks)), tasks[-1].key


def run_in_turn(found, root):
    """Run each batch to its end, keeping only the results that it says later ones need."""
    kept = {}
    for batch in found:
        keys = [*batch.needed_later, *({root} & batch.tasks.keys())]
        kept = dict(zip(keys, dask.get(kept | batch.tasks, keys), strict=True))
    return kept[root]


def with_own_reads(batch):
    steps = {key for key in batch.tasks if key_split(key) == "rff-list"}
    return replace(batch, tasks=inline_reads(batch.tasks, steps, batch.needed_later))


@given(lengths=st.tuples(st.integers(1, 9), st.integers(1, 9)), size=st.integers(60, 200))
def test_batches_give_every_row_and_read_it_once(lengths, size):
    sources = CountingSource(X), CountingSource(Y)
    found, root = cut(*map(CountingSource.lazy, sources, lengths), size)
    found = list(found)
    np.testing.assert_array_equal(run_in_turn(found, root), np.c_[X, Y])
    assert len(found) > 1
    assert [source.passes for source in sources] == [1, 1]


@given(chunks=chunkings(320))
def test_any_chunks_in_memory_are_sent_in_batches(chunks):
    found, root = cut(da.from_array(X, chunks=(chunks, 2)), Y)
    np.testing.assert_array_equal(run_in_turn(found, root), np.c_[X, Y])


@given(lengths=st.tuples(st.integers(1, 9), st.integers(1, 9)), size=st.integers(60, 200))
def test_reads_inside_their_spans_give_every_row_and_read_it_once(lengths, size):
    sources = CountingSource(X), CountingSource(Y)
    found, root = cut(*map(CountingSource.lazy, sources, lengths), size)
    np.testing.assert_array_equal(run_in_turn(map(with_own_reads, found), root), np.c_[X, Y])
    assert [source.passes for source in sources] == [1, 1]


def test_spans_that_read_their_own_chunks_leave_no_other_tasks():
    found, _ = cut(CountingSource(X).lazy(1) + 1, CountingSource(Y).lazy(5), 100)
    nodes = [node for batch in found for node in with_own_reads(batch).tasks.values()]
    assert sum(isinstance(node, Task) for node in nodes) == 64 + 63


def test_slices_of_one_array_share_its_reads():
    rows = (source := CountingSource(X)).lazy(5)
    np.testing.assert_array_equal(run_in_turn(*cut(rows[:, :3] * 1, rows[:, 3])), X)
    assert source.passes == 1


@pytest.mark.parametrize(
    "derive",
    [
        lambda rows: rows - rows.mean(axis=0),
        lambda rows: rows.cumsum(axis=0),
        lambda rows: da.concatenate([rows[:99], rows[99:199] / rows[99:199].max(), rows[199:]]),
        lambda rows: rows.rechunk(-1).map_blocks(np.sin).rechunk(5),
    ],
)
def test_a_graph_stays_whole_if_distant_rows_share_work(derive):
    assert cut(derive(CountingSource(X).lazy(5)), Y)[0] is None


def test_a_small_graph_stays_whole():
    assert cut(CountingSource(X).lazy(5), Y, batches._BATCH_SIZE)[0] is None
