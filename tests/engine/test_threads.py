"""Fits leave the process as they found it, and do not depend on its number of threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from dask_rff import KernelClassifier, KernelRidge, NystromFeatures
from dask_rff.engine.threads import driver_threads, one_blas_thread
from dask_rff.utils.caching import cached_property
from tests.encoding.tables import mixed
from tests.support import labelled, resuming


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_only_a_large_solve_gets_the_threads_of_blas():
    with threadpool_limits(2):
        with one_blas_thread:
            with driver_threads(100):
                assert blas_threads() == {1}
            with driver_threads(5000):
                assert blas_threads() == {2}
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_threads_that_read_tables_leave_the_settings_of_dask_alone(tmp_path, monkeypatch):
    table, y = mixed()
    table[["count", "year"]].to_parquet(path := tmp_path / "t.parquet")
    model = KernelRidge().fit(path, y)
    monkeypatch.delattr(dask.config, "set")
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(model.predict, [path] * 2))
    monkeypatch.undo()
    np.testing.assert_array_equal(*dask.compute(*found))


def test_a_checkpoint_resumes_with_another_number_of_threads(tmp_path):
    (X, y), model = labelled(1200), KernelClassifier(NystromFeatures(1024), alpha=1.0, tol=0.01)
    with threadpool_limits(2):
        expected = model.fit(X, y, checkpoint=tmp_path).predict_proba(X)
    with threadpool_limits(1), resuming():
        found = model.fit(X, y, checkpoint=tmp_path).predict_proba(X)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_fits_in_tasks_of_a_cluster_leave_their_threads_to_their_own_tasks(client):
    X, y = labelled(400)

    def score(alpha):
        return KernelClassifier(NystromFeatures(20, gamma=0.1), alpha=alpha).fit(X, y).score(X, y)

    found = [own.result(timeout=120) for own in client.map(score, [1, 2, 3])]
    assert found == list(map(score, [1, 2, 3]))


def test_a_cached_property_of_one_object_does_not_wait_for_that_of_another():
    both = threading.Barrier(2, timeout=30)

    class Meeting:
        @cached_property
        def place(self):
            return both.wait()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: Meeting().place, range(2))) == {0, 1}
