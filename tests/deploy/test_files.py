"""The deploy files, checked by their own tools as far as that needs no container engine."""

import importlib.metadata
import json
import runpy
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_compose_publishes_on_loopback_and_keeps_the_token():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port.split(":")[0] for port in ports] == ["127.0.0.1"] * 3
    assert "token" not in json.dumps(services["jupyter"]).lower()


def test_the_image_copies_files_that_exist_and_drops_root():
    lines = [line.split() for line in (DEPLOY / "Dockerfile").read_text().splitlines() if line]
    copied = {name for words in lines if words[0] == "COPY" for name in words[1:-1]}
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert copied == {name[1:] for name in allowed if name.startswith("!")}
    assert all((DEPLOY.parent / name).exists() for name in copied)
    assert [words for words in lines if words[0] == "USER"] == [["USER", "1000"]]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_accepts_the_file():
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    services = json.loads(done.stdout)["services"]
    assert {name: service["user"] for name, service in services.items()} == dict.fromkeys(
        ("scheduler", "worker", "jupyter"), "1000:1000"
    )


def closed(schema):
    """The schema without room for unknown keys, which Kubernetes would drop in silence."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    is_object = schema.get("type") == "object" and "properties" in schema
    return inner | ({"additionalProperties": False} if is_object else {})


def test_the_manifest_fits_the_operators_schema():
    files = importlib.metadata.files("dask-kubernetes")
    (definition,) = (file for file in files if file.match("crds/daskcluster.yaml"))
    (version,) = yaml.load(definition.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    spec = yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["spec"]
    jsonschema.Draft4Validator(schema).validate(spec)
    assert all(part["spec"]["securityContext"]["runAsNonRoot"] for part in spec.values())

    spec["worker"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(jsonschema.ValidationError, match="volumeMount"):
        jsonschema.Draft4Validator(schema).validate(spec)


@pytest.mark.slow
def test_the_slurm_job_starts_a_tls_worker(tmp_path):
    tls = tmp_path / "tls"
    subprocess.run([DEPLOY / "make-certificates.sh", tls], check=True, capture_output=True)
    with runpy.run_path(DEPLOY / "slurm.py")["make_cluster"](tls, "127.0.0.1", "long") as cluster:
        script, address = cluster.job_script(), cluster.scheduler_address
    assert address.startswith("tls://127.0.0.1:")
    for expected in ("#SBATCH -p long", address, "--nthreads 8", f"--tls-key {tls}/dask.key"):
        assert expected in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert {path.name for path in tls.iterdir()} == {"ca.pem", "dask.pem", "dask.key"}
    assert (tls / "dask.key").stat().st_mode & 0o077 == 0
