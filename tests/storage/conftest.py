from uuid import uuid4

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from dask_rff.storage.location import Location


@pytest.fixture(scope="module")
def options():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
    server.stop()


@pytest.fixture
def bucket(options):
    name = uuid4().hex
    s3fs.S3FileSystem(**options).mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    """An empty folder on the disk, and then an empty bucket."""
    if request.param == "disk":
        return Location.of(tmp_path)
    return Location.of(request.getfixturevalue("bucket"), request.getfixturevalue("options"))
