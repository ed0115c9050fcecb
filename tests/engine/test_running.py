import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from dask_rff import RandomFourierFeatures, SignedNMFClassifier, gram, plan
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.opening import Input
from tests.support import assert_close, labelled

X, LABELS = labelled(600)
FEATURES = RandomFourierFeatures(32)


@given(st.lists(st.integers(0, 200_000), min_size=1), st.none() | st.integers(1, 10**5))
def test_spans_cover_every_row_once(lengths, block_size):
    spans = TaskSize.of(2048, block_size).cut(lengths, row_bytes=100)
    assert [0] + [span.stop for span in spans] == [span.start for span in spans] + [sum(lengths)]
    assert all(0 < span.stop - span.start <= 40_960 + (block_size or 0) for span in spans)


def test_tasks_use_one_blas_thread_and_leave_the_limit_as_it_was():
    def threads():
        return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    with threadpool_limits(2):
        seen = map_rows(
            Input(X), lambda rows: np.full(len(rows), threads()), (), int, TaskSize.of(8, 8), "x"
        )
        assert (set(seen), threads()) == ({1}, 2)
        with threadpool_limits(1):
            assert threads() == 1


def test_long_chunks_are_cut_before_they_are_widened():
    rows = da.zeros((10**6, 4), chunks=-1)
    Z = RandomFourierFeatures(2048, gamma=1.0).fit_transform(rows)
    assert Z.chunksize == (8192, 2048)


def test_progress_is_shown_on_request_and_not_in_logs(capsys):
    gram(X, LABELS, FEATURES, block_size=16)
    assert capsys.readouterr().err == ""
    gram(X, LABELS, FEATURES, block_size=16, progress=True)
    assert "600/600" in capsys.readouterr().err


def test_two_worker_processes_give_the_bits_of_threads(client, tmp_path, capsys):
    stored = zarr.create_array(tmp_path / "X", data=X, chunks=(50, 4))
    lazy = da.from_zarr(stored)
    model = SignedNMFClassifier(FEATURES, block_size=8, progress=True).fit(lazy, LABELS)
    assert "600/600" in capsys.readouterr().err
    model.transform(tmp_path / "X").to_zarr(tmp_path / "B")
    counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(counts) == 2
    assert min(counts.values()) > 0

    with dask.config.set(scheduler="threads"):
        local = SignedNMFClassifier(FEATURES, block_size=8).fit(lazy, LABELS)
    np.testing.assert_array_equal(model.gram_.S, local.gram_.S)
    np.testing.assert_array_equal(model.coef_, local.coef_)
    assert_close(zarr.open_array(tmp_path / "B")[:], local.transform(X), 1e-12)


@pytest.mark.parametrize("progress", [False, True])
def test_a_bad_row_on_a_worker_reaches_the_user(client, progress):
    bad = da.from_array(np.where(np.arange(600)[:, None] == 431, np.nan, X), chunks=50)
    with pytest.raises(ValueError, match="X contains NaN at column 0 in row 431"):
        gram(bad, LABELS, RandomFourierFeatures(8, gamma=1.0), block_size=8, progress=progress)


def test_the_plan_reads_the_workers(client):
    assert plan(X, LABELS, FEATURES, block_size=8).n_threads == 1
