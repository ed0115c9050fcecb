"""What runs on the driver's host: the jobs, on data in S3."""

import hashlib
import sys
import time
import warnings
from contextlib import contextmanager
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import s3fs
import zarr
from distributed import Client

from benchmarks import tuning
from benchmarks.hosts.roles import hear, say, watch, watched
from benchmarks.tools import data
from dask_rff import (
    NMF,
    AutoKernelRegressor,
    KernelNMF,
    KernelRidge,
    NystromFeatures,
    RandomFourierFeatures,
    gram,
    open_array,
    write_array,
)
from dask_rff.engine.runner import Runner

X, Y, TABLE, PLACES, COUNTS = (f"s3://data/{n}" for n in ("X", "Y", "table", "places", "counts"))
_BATCHES = np.repeat([0, 1], 24_000)


def store_data():
    files, rng = s3fs.S3FileSystem(), np.random.default_rng(0)
    places = rng.random((48_000, 2))
    means = np.c_[places**3, places[:, 0] < 0.3] @ rng.gamma(1, 3, (3, 40))
    counts = rng.poisson(means * rng.lognormal(0, 0.5, (2, 40))[_BATCHES])
    for path, values in zip(
        (X, Y, PLACES, COUNTS), (*data(240_000, 16), places, counts), strict=True
    ):
        zarr.create_array(path, data=values, chunks=(len(values) // 24, values.shape[1]))
    for part in range(8):
        rows = tuning.generated(40_000, part)[["x0", "x1", "shop", "hour", "y"]]
        # Given a URL, pandas would use Arrow's own client, which knows nothing of our endpoint.
        files.pipe(f"{TABLE}/{part}.parquet", rows.to_parquet())


def summary(checkpoint):
    found = gram(X, Y, RandomFourierFeatures(1024, gamma=0.02), checkpoint=checkpoint)
    return found.total_weight, found.S, found.G0


def self_tuning(checkpoint):
    # A small sample leaves nearly all rows to the workers.
    with mock.patch("dask_rff.tabular.sample_size.MAX_SAMPLE_ROWS", 20_000):
        model = AutoKernelRegressor().fit(TABLE, "y", checkpoint=checkpoint)
    return [model.predict(tuning.generated(5000, 99))]


def _fit_batches(model, *inputs, checkpoint):
    # A small sample leaves the fit to be refined by passes.
    with mock.patch("dask_rff.factors.from_rows.method._SAMPLE_ROWS", (2000, 2000)):
        model.fit(*inputs, batch=_BATCHES, checkpoint=checkpoint)
    return model.basis_, model.batch_effects_, model.objective_history_


def slides(checkpoint):
    model = KernelNMF(NystromFeatures(100, whiten="shares"), rank=3, loss="poisson", max_iter=12)
    return *_fit_batches(model, PLACES, COUNTS, checkpoint=checkpoint), model.slide_coef_


def nmf_by_batches(checkpoint):
    return _fit_batches(NMF(3, loss="poisson", max_iter=12), COUNTS, checkpoint=checkpoint)


def prediction(checkpoint):
    model = KernelRidge(RandomFourierFeatures(1024, gamma=0.02), alpha=1).fit(*data(3000, 16))
    write_array(model.predict(da.from_zarr(X)), "s3://data/predictions", overwrite=True)
    return [open_array("s3://data/predictions").compute(scheduler="threads")]


def digest(job, checkpoint=None):
    """A digest of every bit of a job's results, its seconds, and whether it resumed."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        start, results = time.perf_counter(), globals()[job](checkpoint)
    return {
        "digest": hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in results)).hexdigest(),
        "seconds": time.perf_counter() - start,
        "resumed": any("Resuming" in str(warning.message) for warning in caught),
    }


def on_threads(job):
    with dask.config.set(scheduler="threads"):
        return digest(job)


@contextmanager
def counting(client):
    """Note the bytes that the driver's sockets take and give in each run of a graph."""
    runs, run = [], Runner.run

    def counted(runner, graph, key, label, steps):
        client.run_on_scheduler(watch, None, 0)
        before, start = _traffic(), time.perf_counter()
        result = run(runner, graph, key, label, steps)
        received, sent = (_traffic() - before).tolist()
        runs.append({"label": label, "received": received, "sent": sent, "steps": len(steps)})
        runs[-1] |= {"seconds": time.perf_counter() - start} | client.run_on_scheduler(watched)
        return result

    with mock.patch.object(Runner, "run", counted):
        yield runs


def _traffic():
    """The bytes of this host's link, without the 66 of each packet's headers."""
    link = psutil.net_io_counters(pernic=True)["eth0"]
    return np.array([link.bytes_recv, link.bytes_sent]) - 66 * np.array(
        [link.packets_recv, link.packets_sent]
    )


def _generated(n_chunks, n_columns):
    return da.ones((1024 * n_chunks, n_columns), chunks=(1024, -1), dtype="f4").map_blocks(
        lambda chunk, block_id=None: np.random.default_rng(block_id).random(chunk.shape, "f4"),
        dtype="f4",
    )


def traffic(n_chunks):
    """The counts of each pass of a light fit and its predictions, in spans of four chunks."""
    rows, y = _generated(n_chunks, 4), _generated(n_chunks, 1)
    model = KernelRidge(RandomFourierFeatures(128), precision="float32", method="blas")
    spans = mock.patch.multiple("dask_rff.engine.spans", _MIN_SPANS=n_chunks // 4)
    with spans, counting(Client.current()) as runs:
        model.set_params(block_size=1024).fit(rows, y)
        write_array(model.predict(rows)[:, 0], "s3://data/predictions", overwrite=True)
    return runs


def main(scheduler):
    with Client(scheduler) as client:
        s3fs.S3FileSystem().makedirs("data", exist_ok=True)
        calls = {
            "watch": lambda *given: client.run_on_scheduler(watch, *given),
            "addresses": lambda: list(client.nthreads()),
            "watched": lambda: client.run_on_scheduler(watched),
        }
        while True:
            name, *arguments = hear()
            say((globals() | calls)[name](*arguments))


if __name__ == "__main__":
    main(sys.argv[1])
