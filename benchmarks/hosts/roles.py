"""What runs on the hosts that serve: the S3 server, the scheduler and the workers."""

import asyncio
import json
import logging
import sys
import time
from collections import Counter

from dask.utils import key_split
from distributed import Scheduler, SchedulerPlugin, Worker

NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


def say(value=None):
    print(json.dumps(value), flush=True)


def hear():
    return json.loads(sys.stdin.readline())


def store(address):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer(address, 9000, verbose=False).start()
    say()
    hear()


class Watch(SchedulerPlugin):
    """Counts the finished tasks, and stops the scheduler after some until it is told to go on."""

    name = "watch"

    def __init__(self, prefix=None, count=0):
        self.prefix, self.left, self.since = prefix, count, time.process_time()
        self.by_key, self.by_worker = Counter(), Counter()

    def transition(self, key, start, finish, *arguments, worker=None, **options):
        if (start, finish) != ("processing", "memory"):
            return
        self.by_key[key] += 1
        self.by_worker[worker] += 1
        if key_split(key) == self.prefix:
            self.left -= 1
            if self.left == 0:
                say(worker)
                hear()


def watch(prefix, count, dask_scheduler):
    dask_scheduler.plugins["watch"] = Watch(prefix, count)


def watched(dask_scheduler):
    own = dask_scheduler.plugins["watch"]
    return {
        "tasks": len(own.by_key),
        "repeated": own.by_key.total() - len(own.by_key),
        "by_name": Counter(map(key_split, own.by_key)),
        "by_worker": dict(own.by_worker),
        "scheduler_seconds": time.process_time() - own.since,
    }


async def _scheduler(address):
    async with Scheduler(host=address, port=8786, **NO_DASHBOARD) as running:
        say()
        await running.finished()


async def _workers(address, scheduler, count):
    options = {"host": address, "nthreads": 1, "memory_limit": 4e9, **NO_DASHBOARD}
    running = await asyncio.gather(*(Worker(scheduler, **options) for _ in range(count)))
    say([worker.address for worker in running])
    await asyncio.gather(*(worker.finished() for worker in running))


def scheduler(address):
    asyncio.run(_scheduler(address))


def workers(address):
    """Import everything, and join only when told to."""
    import benchmarks.hosts.driver  # noqa: F401

    say()
    asyncio.run(_workers(address, *hear()))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
