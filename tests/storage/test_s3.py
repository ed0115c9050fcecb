"""Through s3fs, against a moto server on loopback."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import s3fs
import zarr

from dask_rff import (
    KernelRidge,
    RandomFourierFeatures,
    gram,
    load,
    open_array,
    open_table,
    save,
    write_array,
)
from dask_rff.cli.main import main
from dask_rff.storage.location import Location
from tests.support import CountingSource, assert_close, regression, resuming

X, Y = regression(200)
MODEL = KernelRidge(RandomFourierFeatures(20)).fit(X, Y)


def test_arrays(bucket, options):
    zarr.create_array(f"{bucket}/X", data=X, chunks=(70, 4), storage_options=options)
    lazy = open_array(f"{bucket}/X", storage_options=options)
    write_array(da.from_array(X, chunks=(3, 4)), f"{bucket}/out", storage_options=options)
    write_array(MODEL.predict(lazy), f"{bucket}/out", overwrite=True, storage_options=options)
    assert_close(open_array(f"{bucket}/out", storage_options=options).compute(), MODEL.predict(X))
    files = s3fs.S3FileSystem(**options, use_listings_cache=False)
    assert sorted(name.split("/")[1] for name in files.ls(bucket)) == ["X", "out"]
    with pytest.raises(ValueError, match="is computed from"):
        write_array(lazy + 1, f"{bucket}/X", overwrite=True, storage_options=options)
    files.rm(f"{bucket}/X/c/1/0")
    with pytest.raises(ValueError, match="lacks 1 of its 3 chunks"):
        open_array(f"{bucket}/X", storage_options=options)
    files.rm(f"{bucket}/X", recursive=True)
    with pytest.raises(FileNotFoundError):
        lazy.compute()


def test_models(bucket, options):
    save(MODEL.gram_, f"{bucket}/model", storage_options=options)
    save(MODEL, f"{bucket}/model", overwrite=True, storage_options=options)
    loaded = load(f"{bucket}/model", storage_options=options)
    np.testing.assert_array_equal(loaded.predict(X), MODEL.predict(X))
    assert len(s3fs.S3FileSystem(**options, use_listings_cache=False).ls(f"{bucket}/model")) == 2


@pytest.mark.filterwarnings("always:Resuming")
def test_the_command_with_a_checkpoint(bucket, options, capsys):
    for name, values in {"X": X, "Y": Y}.items():
        write_array(values, f"{bucket}/{name}", storage_options=options)
    command = ["fit", f"{bucket}/X", f"{bucket}/Y", "-o", f"{bucket}/model", "--n-components", "20"]
    command += ["--checkpoint", f"{bucket}/work", "--storage-options", json.dumps(options)]
    main(command)
    main([*command, "--overwrite"])
    assert "200 of 200 rows are done.\n" in capsys.readouterr().err
    assert_close(load(f"{bucket}/model", storage_options=options).coef_, MODEL.coef_)


def test_folder_markers_are_not_content(bucket, options):
    files = s3fs.S3FileSystem(**options, use_listings_cache=False)
    for key in ("a/", "a/c/", "a/c/0/", "model/", "work/"):
        files.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=key)
    for overwrite, values in ((False, X), (True, Y)):
        write_array(values, f"{bucket}/a", overwrite=overwrite, storage_options=options)
        save(MODEL, f"{bucket}/model", overwrite=overwrite, storage_options=options)
        np.testing.assert_array_equal(open_array(f"{bucket}/a", storage_options=options), values)
    np.testing.assert_array_equal(
        load(f"{bucket}/model", storage_options=options).coef_, MODEL.coef_
    )
    work = Location.of(f"{bucket}/work", options)
    assert_close(gram(X, Y, MODEL.features_, checkpoint=work).S, MODEL.gram_.S)


def test_a_group_at_the_root_of_a_bucket(bucket, options):
    zarr.open_group(bucket, storage_options=options).create_array("X", data=X)
    write_array(Y, f"{bucket}/Y", storage_options=options)
    for name, values in {"X": X, "Y": Y}.items():
        found = open_array(f"{bucket}/{name}", storage_options=options)
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(("folder", "inner"), [("data/X", ""), ("data", "/X"), (".", "/X")])
def test_a_zipped_store(bucket, options, tmp_path, folder, inner):
    zarr.open_group(tmp_path / "in/data").create_array("X", data=X, chunks=(70, 4))
    archive = shutil.make_archive(tmp_path / "X", "zip", tmp_path / "in" / folder)
    s3fs.S3FileSystem(**options).put_file(archive, f"{bucket}/X[1].zip")
    found = open_array(f"{bucket}/X[1].zip{inner}", storage_options=options)
    np.testing.assert_array_equal(found, X)


def test_a_missing_bucket_fails_before_any_row_is_read(options, tmp_path, capsys):
    source, work = CountingSource(X), Location.of("s3://absent/work", options)
    with pytest.raises(FileNotFoundError, match="s3://absent/work cannot be written"):
        KernelRidge().fit(source.lazy(50), Y, checkpoint=work)
    with pytest.raises(FileNotFoundError, match="s3://absent/work cannot be written"):
        gram(source.lazy(50), Y, None, checkpoint=work)
    with pytest.raises(FileNotFoundError, match="s3://absent/X cannot be written"):
        write_array(source.lazy(50), "s3://absent/X", storage_options=options)
    assert not source.reads
    # The inputs are absent too, so this error shows that the output was looked at first.
    inputs = [str(tmp_path / name) for name in "XY"]
    with pytest.raises(SystemExit):
        main(["fit", *inputs, "-o", "s3://absent/m", "--storage-options", json.dumps(options)])
    assert "s3://absent/m cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize("convert", [lambda array: array, da.from_zarr])
def test_a_checkpoint_knows_an_open_array(bucket, options, tmp_path, convert):
    def opened():
        return convert(zarr.open_array(f"{bucket}/X", mode="r", storage_options=options))

    stored = zarr.create_array(f"{bucket}/X", data=X, chunks=(50, 4), storage_options=options)
    job = {"y": Y, "features": MODEL.features_, "checkpoint": tmp_path}
    gram(opened(), **job)
    with resuming(r"are done\.$"):
        assert_close(gram(opened(), **job).S, MODEL.gram_.S)
    stored[100, 0] = 9
    with pytest.raises(ValueError, match="differs in its data"):
        gram(opened(), **job)


def test_the_path_of_a_table_is_literal(root, capsys):
    files, path = root.to_fsspec()
    for name, n_rows in {"run1": 5, "run[1]": 7}.items():
        files.pipe_file(f"{path}/{name}/t.parquet", pd.DataFrame({"a": range(n_rows)}).to_parquet())
    for name in ("run[1]", "run[1]/t.parquet"):
        main(["info", str(root / name), "--json", "--storage-options", json.dumps(root.options)])
        assert json.loads(capsys.readouterr().out)["shape"] == [7, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t[1].csv", "t.csv.gz", "t.csv.zip", "t/k=1/part"])
def test_tables_in_and_out(root, name, tmp_path):
    table = pd.DataFrame({"id": range(30), "a": np.linspace(0, 1, 30)})
    local = tmp_path / "local" / name
    local.parent.mkdir(parents=True)
    (table.to_csv if "csv" in name else table.to_parquet)(local, index=False)
    files, path = root.to_fsspec()
    files.pipe_file(f"{path}/{name}", local.read_bytes())
    model = KernelRidge(RandomFourierFeatures(8)).fit(table[["a"]], table["id"])
    save(model, tmp_path / "model")
    for output in ("out[1].parquet", "out.csv.gz", "out.csv.gz"):
        command = ["predict", str(tmp_path / "model"), str(root / name.partition("/")[0])]
        command += ["--keep", "id", "-o", str(root / output), "--overwrite"]
        main([*command, "--storage-options", json.dumps(root.options)])
        found = open_table(root / output).compute()
        assert found["id"].tolist() == list(range(30))
        np.testing.assert_allclose(found["prediction"], model.predict(table[["a"]]))


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_PUT = do_GET


@pytest.mark.parametrize("opener", [open_array, open_table, load])
def test_a_refusal_names_the_path_and_the_cause(opener, options):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        own = options | {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            with pytest.raises(PermissionError, match="s3://bucket/name cannot be reached: Forbid"):
                opener("s3://bucket/name", storage_options=own)
        finally:
            server.shutdown()
