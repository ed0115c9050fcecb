"""Worker processes are set beside threads, and given many chunks, a large D and little memory."""

import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import dask
import psutil
import zarr
from distributed import Client, LocalCluster, WorkerPlugin
from distributed.deploy.subprocess import SubprocessCluster

from benchmarks.tools import data, floor, header, race, repeated_store, row
from dask_rff import KernelRidge, RandomFourierFeatures, gram, open_array, plan

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}


def fit(store, D):
    features = RandomFourierFeatures(D, gamma=1 / (4 * open_array(store / "X").shape[1]))
    return KernelRidge(features, precision="float32", progress=False).fit(store / "X", store / "Y")


@contextmanager
def workers(n_workers, **options):
    cluster = LocalCluster(n_workers=n_workers, **LOOPBACK, **options)
    with cluster, Client(cluster) as client:
        assert len(client.nthreads()) == n_workers
        client.run(lambda: __import__("dask_rff").KernelRidge.__name__)
        yield client


def beside_threads(store, rounds=3):
    """A cluster lives for its own turn only, since an idle one takes time from the others."""
    repeated_store(store, 600_000, *data(10_000))
    floors = {cores: floor(200_000, 2048, cores) for cores in (1, 2)}
    turns = {"threads": 0, "2 workers": 2, "2 workers, quiet": 2, "1 worker": 1}
    seconds = Counter()
    for _ in range(rounds):
        for name, n_workers in turns.items():
            cluster = workers(n_workers) if n_workers else nullcontext()
            with dask.config.set(QUIET if "quiet" in name else {}), cluster:
                seconds.update(race({name: lambda: fit(store, 2048)}, 1))
        seconds.update(race(floors, 1))
    print(f"The floor is {seconds.pop(1) / seconds.pop(2):.2f}× as fast on two cores as on one.\n")
    header("Scheduler", "Seconds", "Share of the threads' speed", "Speed over one worker's")
    for name, taken in seconds.items():
        shares = f"{seconds['threads'] / taken:.0%}", f"{seconds['1 worker'] / taken:.2f}×"
        row(name, f"{taken / rounds:.1f}", *shares)


@contextmanager
def watching(pids):
    """Record the most bytes that any of these processes holds, and this one's longest stall."""
    seen, done = {"peak": 0, "stall": 0.0}, threading.Event()

    def poll():
        processes, last = list(map(psutil.Process, pids)), time.perf_counter()
        while not done.wait(0.01):
            now = time.perf_counter()
            seen["stall"], last = max(seen["stall"], now - last), now
            seen["peak"] = max(seen["peak"], *(p.memory_info().rss for p in processes))

    threading.Thread(target=poll, daemon=True).start()
    yield seen
    done.set()


def _traffic(dask_worker):
    spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)
    return dask_worker.transfer_outgoing_bytes_total, spilled


def beside_the_model(folder):
    """Print each run's costs beside what the cost model gives at the floor's rate."""
    rate = 200_000 * 2048**2 / race({"floor": floor(200_000, 2048)})["floor"]
    print(f"\nThe floor runs at {rate / 1e9:.0f} Gflop/s on all cores.\n")
    header(
        *("N", "p", "D", "Input, GB", "Limit, GB", "Seconds (model)", "Moved, MB (bound)"),
        *("Worker peak, MB (plan)", "Spilled, MB", "Longest stall of the driver, s"),
    )
    cases = [(600_000, 32, 2048, 4), (1_000_000, 1280, 2048, 1), (40_000, 32, 16_384, 9)]
    for N, p, D, limit in cases:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            store, (X, Y) = Path(name), data(10_000 if p == 32 else 2000, p)
            repeated_store(store, N, X if p == 32 else X.astype(float), Y)
            size = open_array(store / "X").nbytes
            with workers(2, memory_limit=limit * 1e9) as client:
                features = RandomFourierFeatures(D)
                planned = plan(store / "X", store / "Y", features, precision="float32")
                with watching(client.run(lambda: psutil.Process().pid).values()) as seen:
                    seconds = race({"fit": lambda store=store, D=D: fit(store, D)}, 1)["fit"]
                moved, spilled = map(sum, zip(*client.run(_traffic).values(), strict=True))
        model = (N * D * (D + 2 * p + 20) + 2 * D**3 / 3) / rate
        bound = (planned.n_tasks + 1) / 2 * 4 * D**2 + size + 40 * N
        row(
            *(f"{N:,}", f"{p:,}", f"{D:,}", f"{size / 1e9:.2f}", limit),
            f"{seconds:.0f} ({model:.0f})",
            f"{moved / 1e6:,.0f} ({bound / 1e6:,.0f})",
            f"{seen['peak'] / 1e6:,.0f} ({375 + planned.worker_memory / 1e6:,.0f})",
            *(f"{spilled / 1e6:.0f}", f"{seen['stall']:.1f}"),
        )


class _FirstStep(WorkerPlugin):
    """Notes when the worker begins to summarise its first span, whose rows it has then read."""

    def setup(self, worker):
        self.worker, worker.first_step = worker, None

    def transition(self, key, start, finish, **options):
        if finish == "executing" and key[0].startswith("rff-gram") and not self.worker.first_step:
            self.worker.first_step = time.time()


def _start_of_a_job(X, Y):
    """Return the seconds until a worker sums, and until the whole graph is in; and the growth."""
    cluster = SubprocessCluster(n_workers=1, **LOOPBACK)
    with cluster, Client(cluster) as client, warnings.catch_warnings(action="error"):
        client.register_plugin(_FirstStep())
        # A small job first, so that the scheduler and the worker have imported what they need.
        gram(X[:9], Y[:9], RandomFourierFeatures(8, gamma=0.01))
        client.run(lambda dask_worker: setattr(dask_worker, "first_step", None))
        held, start, marks = psutil.Process().memory_info().rss, time.time(), []

        def stop_once_started(*arguments, **options):
            # The scheduler takes a client's graphs in order, so this task marks the last.
            marker = client.submit(int, pure=False)
            while not client.run_on_scheduler(_knows, marker.key):
                time.sleep(0.1)
            marks.append(time.time())
            while not (first := max(client.run(_first_step).values())):
                time.sleep(0.1)
            marks.insert(0, first)
            raise InterruptedError

        with (
            mock.patch("dask_rff.engine.runner.wait", stop_once_started),
            watching([None]) as seen,
            suppress(InterruptedError),
        ):
            gram(X, Y, RandomFourierFeatures(2048, gamma=0.01), progress=True)
    return marks[0] - start, marks[1] - start, seen["peak"] - held


def _knows(key, dask_scheduler):
    return key in dask_scheduler.tasks


def _first_step(dask_worker):
    return dask_worker.first_step


def many_chunks(store):
    """Time the start of a job of 20,000 chunks, with its graph sent in batches and sent whole."""
    for name, width in (("X", 32), ("Y", 10)):
        zarr.create_array(store / name, shape=(10**9, width), chunks=(50_000, width), dtype="f4")
    with warnings.catch_warnings(action="ignore"):
        X, Y = open_array(store / "X"), open_array(store / "Y")
    print(f"\n{X.numblocks[0]:,} chunks (10⁹ rows), with a scheduler in a process of its own:\n")
    header("Graph", "First span starts, s", "Whole graph taken in, s", "The client grows, MB")
    whole = mock.patch("dask_rff.engine.cluster.in_batches", return_value=None)
    for name, setting in (("In batches", nullcontext()), ("Whole", whole)):
        with setting:
            first, last, growth = _start_of_a_job(X, Y)
        row(name, f"{first:.1f}", f"{last:.1f}", f"{growth / 1e6:.0f}")


def main():
    for part in (beside_threads, beside_the_model, many_chunks):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
