"""Jobs on hosts that share nothing but S3 give the bits of threads, whatever befalls the hosts."""

import pytest

pytest.importorskip("fcntl", reason="Windows has no network namespaces")

from benchmarks.hosts import JOBS, Cluster
from benchmarks.hosts.network import Network, obstacle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    if reason := obstacle():
        pytest.skip(f"A network of hosts {reason}.")
    with Network() as network:
        (started := Cluster(network)).driver.ask("store_data")
        yield started


# The slides have batches too, and take the same passes.
@pytest.mark.parametrize("job", [job for job in JOBS if job != "nmf_by_batches"])
def test_a_worker_dies_one_joins_and_one_is_cut_off(cluster, job):
    found = cluster.with_faults(job, cut_seconds=2)
    assert found["digest"] == cluster.driver.ask("on_threads", job)["digest"]
    assert len(found["by_worker"]) >= 4


def test_the_driver_dies(cluster):
    found = cluster.with_dead_driver("summary")
    assert found["resumed"]
    assert found["by_name"]["rff-resume"] >= 1
    # There are 24 spans, and a part holds at least three of them.
    assert found["by_name"].get("rff-gram", 0) <= 21
    assert found["digest"] == cluster.driver.ask("on_threads", "summary")["digest"]
