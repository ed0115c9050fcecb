"""The main job from the bare wheel. `make wheel` runs this in an environment with no extras."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import zarr
from distributed import Client

import dask_rff as rff
from dask_rff.cli.main import main

EXTRAS = ("anndata", "bokeh", "finufft", "matplotlib", "python_calamine", "torch", "xarray")


def check_installation():
    package = Path(rff.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    assert (package / "py.typed").exists()
    assert not [name for name in EXTRAS if importlib.util.find_spec(name)]


def check_main_job():
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    Y = np.abs(np.sin(X))
    zarr.create_array("X", data=X, chunks=(7000, 2))
    rff.write_array(Y, "Y")
    model = rff.SignedNMF(rff.RandomFourierFeatures(128), precision="float64")
    rff.save(model.fit("X", "Y"), "model")

    Z = model.features_.transform(X)
    np.testing.assert_allclose(model.gram_.S, Z.T @ Z, atol=1e-9)
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        assert np.array_equal(rff.gram("X", "Y", model.features_).S, model.gram_.S)

    command = [Path(sys.executable).with_name("dask-rff"), "transform", "model", "X", "-o", "B"]
    report = json.loads(subprocess.run([*command, "--json"], capture_output=True).stdout)
    assert report["shape"] == [40_000, 2]
    np.testing.assert_allclose(zarr.open_array("B")[:], Z @ model.coef_.T, atol=1e-9)


def check_tables():
    rows = "".join(f"{i:03};{i / 50};{np.sin(i / 50)}\n" for i in range(200))
    Path("t.csv").write_text("id;x;y\n" + rows)
    main(["fit", "t.csv", "y", "--drop", "id", "--n-components", "64", "-o", "line"])
    main(["predict", "line", "t.csv", "--keep", "id,y", "-o", "out.parquet"])
    found = rff.open_table("out.parquet").compute()
    assert found["id"].tolist() == [f"{i:03}" for i in range(200)]
    np.testing.assert_allclose(found["prediction"], found["y"], atol=0.1)


def check_missing_extras():
    model = rff.load("model")
    Path("t.xlsx").write_bytes(b"PK")
    calls = {
        "nufft": lambda: rff.gram("X", "Y", None, method="nufft"),
        "torch": lambda: rff.gram("X", "Y", None, device="cuda"),
        "excel": lambda: rff.open_table("t.xlsx"),
        "plot": lambda: rff.plot.basis(model),
    }
    for extra, call in calls.items():
        np.testing.assert_raises_regex(ImportError, rf"dask-rff\[{extra}\]", call)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        check_installation()
        check_main_job()
        check_tables()
        check_missing_extras()
    print(f"The wheel works on Python {sys.version.split()[0]} with Zarr {zarr.__version__}.")
