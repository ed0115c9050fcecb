"""Fit kernel ridge on SLURM workers, over TLS. Needs dask-jobqueue and a shared file system."""

import argparse
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client, Security

from dask_rff import KernelRidge, RandomFourierFeatures, save


def make_cluster(tls: Path, host: str, queue: str | None = None) -> SLURMCluster:
    """A scheduler on this node, with no jobs yet."""
    ca, cert, key = (str(tls.resolve() / name) for name in ("ca.pem", "dask.pem", "dask.key"))
    files = {
        f"tls_{role}_{kind}": path
        for role in ("scheduler", "worker", "client")
        for kind, path in (("cert", cert), ("key", key))
    }
    return SLURMCluster(
        queue=queue,
        cores=8,
        # Tasks release the GIL, so one process shares one copy of the map among all cores.
        processes=1,
        memory="16GB",
        walltime="01:00:00",
        # Workers hand over their partials before SLURM ends them.
        worker_extra_args=["--no-dashboard", "--lifetime", "55m", "--lifetime-stagger", "4m"],
        security=Security(require_encryption=True, tls_ca_file=ca, **files),
        scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0"},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("X", "y", "model"):
        parser.add_argument(name, help="a Zarr path")
    parser.add_argument("--host", required=True, help="this node's address, as the workers see it")
    parser.add_argument("--tls", type=Path, default=Path(__file__).with_name("tls"))
    parser.add_argument("--queue")
    parser.add_argument("--jobs", type=int, default=4)
    given = parser.parse_args()
    with make_cluster(given.tls, given.host, given.queue) as cluster, Client(cluster) as client:
        # Unlike scale(), this replaces the workers that reach their time limit.
        cluster.adapt(minimum_jobs=given.jobs, maximum_jobs=given.jobs)
        print("Dashboard:", client.dashboard_link, flush=True)
        client.wait_for_workers(1)
        model = KernelRidge(RandomFourierFeatures(4096))
        print(model.plan(given.X, given.y), flush=True)
        model.fit(given.X, given.y, checkpoint=f"{given.model}.checkpoint")
        save(model, given.model)


if __name__ == "__main__":
    main()
