import gc
import signal

import dask
import matplotlib
import pytest
from distributed import Client, LocalCluster
from hypothesis import settings

# On a desktop, the default backend would open a window for each figure.
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests are slow if they start a cluster, a deployment or an S3 server, or are in these files.
SLOW_FIXTURES = {"cluster", "deployment", "options"}
SLOW_FILES = {"test_cluster.py", "test_faults.py", "test_scikit_learn.py"}
# These start first, so that no process is left alone with one of them at the end.
LONGEST_FILES = {"test_hosts.py", "test_cluster.py", "test_regions.py", "test_forecasts.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        fixtures = set(item.fixturenames) - parameters.keys()
        on_s3 = str(parameters.get("root")) == "s3"
        if on_s3 or fixtures & SLOW_FIXTURES or item.path.name in SLOW_FILES:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)
    # Every full collection would otherwise go through all the modules and tests again.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def interruptible():
    """Importing dask_jobqueue makes Ctrl-C an exit, and a background shell ignores it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cluster():
    # Its monitors would take a fifth of a core for the rest of the run.
    quiet = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "5s",
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.worker.memory.monitor-interval": "1s",
    }
    with dask.config.set(quiet):
        cluster = LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
    with cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
