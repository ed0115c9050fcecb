"""Jobs under faults on hosts that share nothing but S3, and what the driver and scheduler bear."""

import json
import select
import time

from benchmarks.hosts.network import Network, obstacle
from benchmarks.tools import header, row

# Each job, with the tasks and the number of them after which a fault comes.
JOBS = {
    "summary": ("rff-gram", 9),
    "self_tuning": ("rff-region", 2),
    "slides": ("rff-factors", 40),
    "nmf_by_batches": ("rff-factors", 40),
    "prediction": ("rff-write", 6),
}
# The same for the driver's death. A summary stores its parts in tasks of their own, which wait
# behind running spans, so no number of finished spans is sure to have left anything to resume.
_STORED = JOBS | {"summary": ("rff-checkpoint", 1)}
_STORE, _SCHEDULER = "http://10.77.0.1:9000", "tcp://10.77.0.2:8786"
_S3 = {"key": "dummy", "secret": "dummy", "endpoint_url": _STORE}
_SETTINGS = {
    "FSSPEC_S3": json.dumps(_S3 | {"client_kwargs": {"region_name": "eu-west-1"}}),
    "AWS_EC2_METADATA_DISABLED": "true",
    "DASK_LOGGING__DISTRIBUTED": "critical",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "2s",
}


class Cluster:
    """An S3 server, a scheduler, a driver and four hosts of workers, each in its own namespace."""

    def __init__(self, network, workers_per_host=1):
        self.network, self.count, self.workers = network, workers_per_host, {}
        store, self.scheduler, *idle = map(self._start, ("store", "scheduler", *["workers"] * 4))
        for program in (store, self.scheduler, *idle):
            program.answer()
        self._start_driver(network.host())
        for program in idle:
            self._join(program)

    def _start(self, role):
        host = self.network.host()
        return host.start("benchmarks.hosts.roles", role, host.address, **_SETTINGS)

    def _start_driver(self, host):
        self.driver = host.start("benchmarks.hosts.driver", _SCHEDULER, **_SETTINGS)

    def _join(self, program):
        self.workers |= dict.fromkeys(program.ask(_SCHEDULER, self.count), program)

    def _part_way(self, job, moment, checkpoint=None):
        """Start a job. Once the scheduler has stopped, return the worker that it last heard."""
        self.driver.ask("watch", *moment)
        self.driver.tell("digest", job, checkpoint)
        ready = select.select([self.scheduler.process.stdout, self.driver.process.stdout], [], [])
        if self.scheduler.process.stdout not in ready[0]:
            raise ChildProcessError(f"{job} ended before its fault.")
        return self.scheduler.answer()

    def with_faults(self, job, cut_seconds):
        """Run a job, during which one worker dies, one joins, and one is cut off for a while."""
        live = self.driver.ask("addresses")
        self.workers = {address: self.workers[address] for address in live}
        spares = [self._start("workers") for _ in range(5 - len(live))]
        for number, spare in enumerate(spares):
            spare.answer()
            if number:
                self._join(spare)
        self.workers.pop(self._part_way(job, JOBS[job])).kill()
        (distant := next(iter(self.workers.values())).host).cut()
        self.scheduler.tell()
        self._join(spares[0])
        time.sleep(cut_seconds)
        distant.connect()
        result, counts = self.driver.answer(), self.driver.ask("watched")
        return result | counts | {"by_newcomer": counts["by_worker"].get([*self.workers][-1], 0)}

    def with_dead_driver(self, job):
        """Kill the driver part-way, and make the same call from a new one."""
        self._part_way(job, _STORED[job], checkpoint := f"s3://data/checkpoints/{job}")
        self.driver.kill()
        self.scheduler.tell()
        self._start_driver(self.driver.host)
        self.driver.ask("watch", None, 0)
        return self.driver.ask("digest", job, checkpoint) | self.driver.ask("watched")


def faults(cut_seconds=45):
    names = "Threads, s", "Cluster, s", "With faults, s", "Tasks", "Run again", "By the new worker"
    header("Job", *names, "The same bits", "After the driver's death")
    with Network() as network:
        (cluster := Cluster(network)).driver.ask("store_data")
        for job in JOBS:
            runs = [cluster.driver.ask(call, job) for call in ("on_threads", "digest")]
            runs.append(cluster.with_faults(job, cut_seconds))
            # Writing has no checkpoint.
            after = None if job == "prediction" else cluster.with_dead_driver(job)
            row(
                *(job, *(f"{run['seconds']:.1f}" for run in runs)),
                *(runs[2][name] for name in ("tasks", "repeated", "by_newcomer")),
                len({run["digest"] for run in runs}) == 1,
                after["resumed"] and after["digest"] == runs[0]["digest"] if after else "",
            )


def traffic():
    names = "Tasks", "To the driver, kB", "From it, kB", "Seconds", "Scheduler, ms a task"
    header("Chunks", "Pass", *names)
    with Network() as network:
        (cluster := Cluster(network, workers_per_host=16)).driver.ask("traffic", 256)
        for n_chunks in (4096, 16_384):
            for run in cluster.driver.ask("traffic", n_chunks):
                row(
                    *(f"{n_chunks:,}", run["label"], f"{run['tasks']:,}"),
                    *(f"{run[name] / 1e3:,.0f}" for name in ("received", "sent")),
                    f"{run['seconds']:.1f}",
                    f"{1e3 * run['scheduler_seconds'] / run['tasks']:.2f}",
                )


def main():
    if reason := obstacle():
        print(f"Skipped: this {reason}.")
        return
    faults()
    print()
    traffic()
