import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, SchedulerPlugin, get_worker, wait

from dask_rff import (
    AutoKernelRegressor,
    DiffusionClassifier,
    GramSearchCV,
    IdentityFeatures,
    KernelClassifier,
    KernelRidge,
    NystromFeatures,
    RandomFourierFeatures,
    gram,
    open_array,
    plan,
    write_array,
)
from dask_rff.engine import batches
from dask_rff.engine.cache import cached
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.features.routes.blas import BlasAccumulator
from dask_rff.tabular.regions import fitting
from tests.faults import fullest_worker, is_empty, until, with_fault
from tests.platforms import needs_signals
from tests.support import regression, unknown_lengths
from tests.tabular import layered

X, Y = regression(1600)
ROWS = da.from_array(X, chunks=(50, 4))
FEATURES = RandomFourierFeatures(64, gamma=0.3)
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
LANDMARKS = NystromFeatures(landmarks=X[:40], gamma=0.3)

JOBS = {
    "gram": lambda rows: gram(rows, Y, FEATURES, block_size=8, progress=True).S,
    "search": lambda rows: (
        GramSearchCV(KernelRidge(LANDMARKS, block_size=4), {"alpha": [0.1, 1]}, cv=3)
        .fit(rows, Y)
        .best_estimator_.gram_._moments.zz
    ),
    "diffusion": lambda rows: (
        DiffusionClassifier(4, landmark_indices=range(30))
        .fit(abs(rows), np.arange(1600) % 3 == 0)
        .head_.coef
    ),
}


@pytest.fixture
def calm(client):
    """The shared cluster, which is left with its two workers."""
    client.wait_for_workers(2)
    yield client
    client.cluster.scale(2)
    until(lambda: len(client.nthreads()) == 2)


@pytest.fixture(params=["whole", "in batches"])
def sent(request, monkeypatch):
    """Send small graphs whole, as usual, and then in batches, as if they were large."""
    if request.param == "in batches":
        monkeypatch.setattr(batches, "_BATCH_SIZE", 16)
        monkeypatch.setattr("dask_rff.engine.cluster._MIN_STEPS_TO_INLINE_READS", 1)


def kill(client):
    victim = fullest_worker(client)
    psutil.Process(client.run(os.getpid, workers=[victim])[victim]).kill()
    until(lambda: victim not in client.nthreads())


def add(client):
    client.cluster.scale(3)
    client.wait_for_workers(3)


def retire(client):
    assert client.retire_workers([fullest_worker(client)], close_workers=False, remove=True)


@pytest.mark.parametrize(
    ("job", "fault"), [("gram", kill), ("gram", add), ("search", kill), ("diffusion", kill)]
)
def test_a_fault_changes_no_bit(calm, tmp_path, job, fault):
    expected = JOBS[job](ROWS)
    np.testing.assert_array_equal(
        with_fault(JOBS[job], ROWS, tmp_path, lambda: fault(calm)), expected
    )


@pytest.mark.parametrize("job", ["gram", "search"])
@pytest.mark.parametrize("chunks", [50, 70])
def test_batches_change_no_bit(client, monkeypatch, caplog, job, chunks):
    rows = da.map_blocks(np.sin, ROWS).rechunk({0: chunks})
    with dask.config.set(scheduler="threads"):
        expected = JOBS[job](rows)
    before = client.cluster.scheduler.generation
    monkeypatch.setattr(batches, "_BATCH_SIZE", 32)
    monkeypatch.setattr("dask_rff.engine.cluster._MIN_STEPS_TO_INLINE_READS", 1)
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    np.testing.assert_array_equal(JOBS[job](rows), expected)
    assert client.cluster.scheduler.generation > before + 1
    assert "run_spec" not in caplog.text
    until(lambda: is_empty(client))


def test_cached_rows_serve_further_passes(client, sent):
    size = TaskSize.of(8, 8)
    with cached(Dataset({"X": ROWS}), lambda rows: (rows.X,), 32, size, Runner(), "keep") as kept:
        for _ in range(2):
            listing = Pass("list", kept, lambda piece: piece[0].tolist(), list.__add__, size)
            assert run_pass(listing) == X.tolist()
    until(lambda: is_empty(client))


def test_a_worker_killed_after_some_batches_changes_no_bit(calm, monkeypatch, tmp_path):
    expected = JOBS["gram"](ROWS)
    monkeypatch.setattr(batches, "_BATCH_SIZE", 16)
    found = with_fault(JOBS["gram"], ROWS, tmp_path, lambda: kill(calm))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("killed_at", [None, 3])
def test_passes_over_kept_rows_change_no_bit(calm, monkeypatch, killed_at):
    model, labels, names = KernelClassifier(FEATURES, block_size=8), Y[:, 0] > 0, []
    with dask.config.set(scheduler="threads"):
        expected = model.fit(ROWS, labels).coef_

    def run_after_a_fault(plan):
        names.append(type(plan.rows).__name__)
        if len(names) == killed_at:
            kill(calm)
        return run_pass(plan)

    monkeypatch.setattr("dask_rff.engine.reduction.run_pass", run_after_a_fault)
    np.testing.assert_array_equal(model.fit(ROWS, labels).coef_, expected)
    assert names[:4] == ["Cache"] * 4
    until(lambda: is_empty(calm))


def test_a_worker_killed_between_layers_changes_no_bit(calm, monkeypatch):
    table, calls = layered.table(8000, seed=0), []
    model, fit_layer = AutoKernelRegressor(20), fitting._LayerStack._fit_layer

    def fit_after_a_fault(*arguments):
        calls.append(None)
        if len(calls) == fatal_call:
            kill(calm)
        return fit_layer(*arguments)

    with layered.small_limits(sample_rows=600, task_rows=6000):
        monkeypatch.setattr(fitting._LayerStack, "_fit_layer", fit_after_a_fault)
        fatal_call = None
        with dask.config.set(scheduler="threads"):
            expected = model.fit(table, "y").predict(table[:500])
        n_layers_tried = len(calls)
        fatal_call = 2 * n_layers_tried - 1
        model.fit(table, "y")
    assert len(calls) == 2 * n_layers_tried
    assert len(model.layers_) >= 2
    np.testing.assert_array_equal(model.predict(table[:500]), expected)
    until(lambda: is_empty(calm))


def test_retiring_a_worker_changes_no_bit(tmp_path):
    expected = JOBS["gram"](ROWS)
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as own, Client(own) as client:
        found = with_fault(JOBS["gram"], ROWS, tmp_path, lambda: retire(client))
    np.testing.assert_array_equal(found, expected)


def test_retried_tasks_change_no_bit(client, sent, tmp_path):
    def flaky(chunk, block_id=None):
        if block_id[0] % 8 == 0 and not (mark := tmp_path / str(block_id[0])).exists():
            mark.touch()
            raise OSError("The store is busy.")
        return chunk

    with dask.annotate(retries=1):
        found = JOBS["gram"](da.map_blocks(flaky, ROWS, meta=ROWS._meta))
    assert len(list(tmp_path.iterdir())) == 4
    np.testing.assert_array_equal(found, JOBS["gram"](ROWS))


@dataclass
class Arrivals:
    """A function of rows that notes each process in which it is unpickled."""

    log: Path

    def __setstate__(self, state):
        vars(self).update(state)
        with self.log.open("a") as log:
            print(os.getpid(), file=log)

    def __call__(self, rows):
        time.sleep(0.02)
        return 1


def test_the_map_reaches_each_worker_once(client, sent, tmp_path):
    log = tmp_path / "log"
    table, grain = Dataset({"X": ROWS}), TaskSize.of(8, 8)
    assert run_pass(Pass("test", table, Arrivals(log), int.__add__, grain)) == 16
    arrivals = Counter(map(int, log.read_text().split()))
    assert [arrivals[pid] for pid in client.run(os.getpid).values()] == [1, 1]


def test_a_large_map_gives_no_warning(client):
    rows = da.ones((20, 1500), chunks=(10, -1))
    features = RandomFourierFeatures(frequencies=np.eye(1500)[:, :1000], phases=np.zeros(1000))
    assert gram(rows, rows[:, 0], features).n_samples == 20


@pytest.mark.parametrize("job", JOBS)
def test_an_error_leaves_nothing_behind(client, sent, job):
    bad = da.from_array(np.where(np.arange(1600)[:, None] == 831, np.nan, X), chunks=50)
    # The traceback is kept, as a notebook keeps it.
    with pytest.raises(ValueError, match=r"^X contains NaN at column 0 in row 831\.") as error:
        JOBS[job](bad)
    until(lambda: is_empty(client))
    assert type(error.value) is ValueError


@pytest.mark.parametrize(
    ("harm", "error", "message"),
    [
        (shutil.rmtree, FileNotFoundError, "There is no Zarr array"),
        (lambda path: (path / "zarr.json").unlink(), FileNotFoundError, "There is no Zarr array"),
        (lambda path: (path / "zarr.json").write_text("{"), ValueError, "is damaged"),
    ],
)
def test_a_stores_error_keeps_its_type(client, tmp_path, harm, error, message):
    write_array(X, tmp_path / "X")
    rows = open_array(tmp_path / "X")
    harm(tmp_path / "X")
    with pytest.raises(error, match=message):
        gram(rows, Y, FEATURES)


@needs_signals
@pytest.mark.parametrize("progress", [False, True])
def test_an_interrupt_leaves_nothing_behind(client, sent, tmp_path, progress):
    driver = os.getpid()

    def interrupting(chunk, block_id=None):
        if block_id[0] == 16:
            os.kill(driver, signal.SIGINT)
            until((tmp_path / "seen").exists)
        return chunk

    rows = da.map_blocks(interrupting, ROWS, meta=ROWS._meta)
    with pytest.raises(KeyboardInterrupt) as error:
        gram(rows, Y, FEATURES, block_size=8, progress=progress)
    (tmp_path / "seen").touch()
    until(lambda: is_empty(client))
    assert error.tb is not None


def test_an_interrupt_between_batches_leaves_nothing_behind(client, monkeypatch):
    def interrupted(graph):
        yield from islice(batches.in_batches(graph), 4)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(batches, "_BATCH_SIZE", 8)
        patch.setattr("dask_rff.engine.cluster.in_batches", interrupted)
        with pytest.raises(KeyboardInterrupt) as error:
            gram(ROWS, Y, IdentityFeatures(), block_size=8, progress=True)
    until(lambda: is_empty(client))
    assert error.tb is not None
    assert gram(ROWS, Y, FEATURES).n_samples == 1600


class Watch(SchedulerPlugin):
    name = "watch"

    def start(self, scheduler):
        self.scheduler, self.most, self.sizes, self.spans = scheduler, 0, {}, set()

    def transition(self, key, start, finish, *args, **kwargs):
        if finish != "memory":
            return
        task = self.scheduler.tasks[key]
        self.sizes[task.prefix.name] = task.nbytes
        self.spans.add(self.scheduler.extensions["spans"].spans[task.group.span_id].name)
        for worker in task.who_has:
            partials = [t for t in worker.has_what if t.prefix.name in ("rff-gram", "rff-merge")]
            self.most = max(self.most, len(partials))


@pytest.fixture
def watch(client):
    client.register_plugin(Watch())
    yield client.cluster.scheduler.plugins["watch"]
    client.unregister_scheduler_plugin("watch")


@pytest.mark.parametrize("persisted", [False, True])
def test_a_fast_worker_does_not_hoard_partials(client, sent, watch, persisted):
    slow = min(client.nthreads())

    def uneven(chunk):
        time.sleep(0.03 * (get_worker().address == slow))
        return chunk

    # Chunks of unknown length get a partial each.
    rows = unknown_lengths(X[:1280], (10,) * 128)
    if persisted:
        wait(rows := rows.persist())
    rows = da.map_blocks(uneven, rows, meta=rows._meta)
    assert gram(rows, rows[:, 0], FEATURES).n_samples == 1280
    assert 0 < watch.most <= 12


def test_the_dashboard_gets_names_spans_and_true_sizes(client, sent, watch):
    gram(ROWS, Y, RandomFourierFeatures(256), block_size=8)
    assert {"rff-sample", "rff-map", "rff-gram", "rff-merge"} <= watch.sizes.keys()
    assert watch.spans == {("rff", "sampling"), ("rff", "gram")}
    assert watch.sizes["rff-merge"] == pytest.approx(8 * 256 * 257 / 2, rel=0.05)


def test_a_resumed_pass_sums_only_what_is_left(client, sent, watch, tmp_path):
    rows = da.map_blocks(lambda chunk: chunk, ROWS, meta=ROWS._meta)
    first = gram(rows, Y, FEATURES, block_size=8, checkpoint=tmp_path / "work")
    assert watch.sizes.pop("rff-gram")
    with pytest.warns(UserWarning, match="Resuming from the checkpoint"):
        again = gram(rows, Y, FEATURES, block_size=8, checkpoint=tmp_path / "work")
    assert "rff-gram" not in watch.sizes
    np.testing.assert_array_equal(again.S, first.S)


def count_overlaps(dask_worker):
    """Have the worker note how many spans it summarises at once."""
    original, inside, dask_worker.overlaps = BlasAccumulator.__call__, [], []

    def counting(*arguments):
        inside.append(None)
        dask_worker.overlaps.append(len(inside))
        try:
            time.sleep(0.05)
            return original(*arguments)
        finally:
            inside.pop()

    BlasAccumulator.__call__ = counting


def test_a_small_worker_runs_fewer_tasks_and_refuses_what_cannot_fit():
    features = RandomFourierFeatures(2048, gamma=0.3)
    expected = gram(ROWS, Y, features, block_size=8)
    small = LocalCluster(n_workers=1, threads_per_worker=6, memory_limit="700MB", **LOOPBACK)
    with small, Client(small) as client:
        planned = plan(ROWS, Y, features, block_size=8)
        assert (planned.n_workers, planned.n_threads) == (1, 2)
        client.run(count_overlaps)
        np.testing.assert_array_equal(gram(ROWS, Y, features, block_size=8).S, expected.S)
        (overlaps,) = client.run(lambda dask_worker: dask_worker.overlaps).values()
        assert max(overlaps) == 2
        with pytest.raises(MemoryError, match="on a worker, which has 700 MB"):
            plan(ROWS, Y, RandomFourierFeatures(4096), block_size=8)


def test_many_chunks_send_a_small_graph(client, monkeypatch):
    """Dask's warning of a large graph would be an error here."""
    rows = da.ones((2 * 10**8, 32), chunks=(10**4, 32), dtype="f4")

    def stop(message):
        if message["op"] == "update-graph":
            raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(client, "_send_to_scheduler", stop)
        with pytest.raises(InterruptedError):
            gram(rows, rows[:, 0], RandomFourierFeatures(2048, gamma=1.0))


LATE_IMPORT = """
from distributed import LocalCluster
if __name__ == "__main__":
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        import threadpoolctl
        from dask_rff.engine.threads import driver_threads
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        def show():
            print(min(library["num_threads"] for library in blas.info()))
        show()
        with driver_threads(10_000):
            show()
        show()
"""


def printed_by(script, own):
    """Run a script in a new process, whose only limits on threads are those in `own`."""
    clean = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=clean | own, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


@pytest.mark.parametrize(("own", "expected"), [({}, CPU_COUNT), ({"OPENBLAS_NUM_THREADS": "1"}, 1)])
def test_a_cluster_started_first_does_not_limit_the_driver(own, expected):
    """The cluster's limit of one thread holds after the import, and is lifted only for a solve."""
    assert list(map(int, printed_by(LATE_IMPORT, own))) == [1, expected, 1]


GLOBAL_STATE = """
import logging, os, signal, threading, warnings
import dask.array, dask.dataframe, distributed, numpy, scipy.stats, sklearn, threadpoolctl, zarr

def show():
    print([
        sorted((pool["filepath"], pool["num_threads"]) for pool in threadpoolctl.threadpool_info()),
        sorted(os.environ.items()), dask.config.config, zarr.config.config, sklearn.get_config(),
        warnings.filters, logging.root.handlers, logging.root.level, threading.active_count(),
        signal.getsignal(signal.SIGINT), numpy.geterr(), numpy.random.get_state()[1].tolist(),
    ])

show()
from dask_rff import *
show()
"""


def test_importing_changes_no_global_state():
    before, after = printed_by(GLOBAL_STATE, {})
    assert after == before


def test_importing_the_benchmarks_leaves_the_environment_alone():
    code = "import os, benchmarks.__main__, benchmarks.hosts; print(os.environ['OPENBLAS_L2_SIZE'])"
    assert printed_by(
        code, {"OPENBLAS_L2_SIZE": "512", "PYTHONPATH": str(Path(__file__).parents[2])}
    ) == ["512"]
