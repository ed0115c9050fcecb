"""Literal paths, stores that change under a reader, and results that are replaced together."""

import re

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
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
from dask_rff.engine.output import write_arrays
from dask_rff.storage import files, reading
from dask_rff.storage.archive_reader import Archive
from dask_rff.storage.location import Location
from dask_rff.storage.staging import Output, replacing
from tests.platforms import needs_wildcard_names
from tests.support import regression

X, Y = regression(100)
MODEL = KernelRidge(RandomFourierFeatures(8)).fit(X, Y)


@pytest.mark.parametrize(
    ("root", "name"),
    [
        ("disk", "run[1]"),
        *(pytest.param("disk", name, marks=needs_wildcard_names) for name in ("run*", "run?")),
        ("s3", "r?n[1]*"),
    ],
    indirect=["root"],
)
def test_a_path_is_literal(root, name):
    def store(folder, values):
        write_array(values, folder / "a", overwrite=True)
        save(MODEL, folder / "model", overwrite=True)

    store(root / "run1", X)
    gram(X, Y, MODEL.features_, block_size=10, checkpoint=root / "run1/work")
    before = (root / "run1").list_files()
    for values in (X + 1, Y):
        store(root / name, values)
    gram(X, Y, MODEL.features_, block_size=10, checkpoint=root / name / "work")
    assert (root / "run1").list_files() == before
    np.testing.assert_array_equal(open_array(root / name / "a"), Y)
    np.testing.assert_array_equal(load(root / name / "model").coef_, MODEL.coef_)


def test_escapes_in_a_file_uri(tmp_path):
    write_array(X, (tmp_path / "my data/é").as_uri())
    np.testing.assert_array_equal(open_array(tmp_path / "my data/é"), X)
    write_array(Y, tmp_path / "a%20b")
    np.testing.assert_array_equal(open_array(f"file://{tmp_path}/a%20b"), Y)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:900] + bytes([b[900] ^ 1]) + b[901:], lambda b: b[:900], lambda b: b"", None],
    ids=["flipped", "cut", "empty", "gone"],
)
def test_a_chunk_damaged_after_opening_is_an_error(root, damage):
    write_array(X, root / "X")
    lazy, chunk = open_array(root / "X"), root / "X/c/0/0"
    files.put(chunk, damage(files.get(chunk))) if damage else files.remove(chunk, [""])
    with pytest.raises(ValueError, match=re.escape(f"{root / 'X'} is damaged")):
        lazy.compute()


def test_an_array_replaced_after_opening_is_an_error(root):
    write_array(X, root / "X")
    lazy = open_array(root / "X")
    write_array(X + 1, root / "X", overwrite=True)
    with pytest.raises(ValueError, match=re.escape(f"{root / 'X'} has been replaced")):
        lazy.compute()


def test_an_array_replaced_within_one_read_is_an_error(tmp_path, monkeypatch):
    def read_late(*arguments, read=reading._Reader._read):
        write_array(X + 1, tmp_path, overwrite=True)
        return read(*arguments)

    write_array(X, tmp_path)
    monkeypatch.setattr(reading._Reader, "_read", read_late)
    with pytest.raises(ValueError, match="has been replaced"):
        open_array(tmp_path).compute(scheduler="synchronous")


@pytest.mark.parametrize("exists", [False, True])
def test_a_writer_that_is_overtaken_is_refused(root, exists):
    def overtaken(chunk):
        write_array(Y, root / "a", overwrite=exists)
        return chunk

    if exists:
        write_array(X, root / "a")
    slow = da.from_array(X + 1).map_blocks(overtaken, meta=X[:0])
    with (
        dask.config.set(scheduler="synchronous"),
        pytest.raises(FileExistsError, match="Another writer started"),
    ):
        write_array(slow, root / "a", overwrite=exists)
    np.testing.assert_array_equal(open_array(root / "a"), Y)
    assert list(root.list_files()) == ["a/c/0/0", "a/zarr.json"]


def test_a_failed_prediction_keeps_the_old_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(X, columns=list("abcy")).assign(id=range(100))
    table.to_parquet("old.parquet")
    table.assign(id=range(100, 200), a=table.a.where(table.id != 7)).to_parquet("bad.parquet")
    main(["fit", "old.parquet", "y", "--drop", "id", "-o", "model", "--n-components", "8"])
    outputs = ["-o", "out", "--ids", "id", "ids", "--overwrite"]
    main(["predict", "model", "old.parquet", *outputs])
    with pytest.raises(SystemExit):
        main(["predict", "model", "bad.parquet", *outputs])
    np.testing.assert_array_equal(open_array("ids"), range(100))
    np.testing.assert_allclose(open_array("out"), load("model").predict(table[list("abc")]))


@pytest.fixture
def last_move_fails(monkeypatch):
    """Moving a draft to a place named "b" fails."""

    def move(source, target, names, move=files.move):
        if (source.name, target.name) == ("draft", "b"):
            raise OSError("No space left")
        move(source, target, names)

    return lambda: monkeypatch.setattr(files, "move", move)


@pytest.mark.parametrize("version", [2, 3])
def test_a_failure_while_replacing_puts_every_array_back(root, last_move_fails, version):
    for name in "ab":
        zarr.create_array(**(root / name).zarr_arguments(), data=X, zarr_format=version)
    before = list(root.list_files())
    last_move_fails()
    with pytest.raises(OSError, match="No space left"):
        write_arrays([(Y, root / "a"), (Y, root / "b")], overwrite=True)
    assert list(root.list_files()) == before
    for name in "ab":
        np.testing.assert_array_equal(open_array(root / name), X)


def test_plain_files_and_folders_are_replaced_together(root, last_move_fails):
    def write(content):
        single, folder = outputs = [Output(root / name, lambda: None) for name in "ab"]
        with replacing(outputs):
            files.put(single.draft, content)
            files.put(folder.draft / content.decode(), content)

    write(b"first")
    write(b"second")
    last_move_fails()
    with pytest.raises(OSError, match="No space left"):
        write(b"third")
    found = {name: files.get(root / name) for name in root.list_files()}
    assert found == {"a": b"second", "b/second": b"second"}


def test_a_model_replaced_while_it_loads_is_an_error(tmp_path, monkeypatch):
    def decode_late(*arguments):
        monkeypatch.undo()
        save(MODEL.gram_, tmp_path, overwrite=True)
        return read_tree(*arguments)

    save(MODEL, tmp_path)
    read_tree = Archive.read_tree
    monkeypatch.setattr(Archive, "read_tree", decode_late)
    with pytest.raises(
        ValueError, match=re.escape(f"{tmp_path} was replaced while it was being loaded")
    ):
        load(tmp_path)


def test_every_spelling_of_a_local_path_is_one_place(tmp_path):
    folder = tmp_path / "my data"
    uri, forward = folder.as_uri(), folder.as_posix()
    spellings = [folder, forward, f"file://{forward}", f"local://{forward}", uri, f"{uri}/"]
    spellings += [uri.replace("///", "//localhost/"), uri.replace("///", "/")]
    assert {Location.of(spelling).address for spelling in spellings} == {str(folder)}

    table = pd.DataFrame({"x": [1.0, 2.0], "key": ["a", "b"]})
    table.to_parquet(folder / "parts", partition_cols=["key"])
    save(MODEL, f"{uri}/model.zip")
    assert open_table(f"{uri}/parts").compute().to_dict() == table.to_dict()
    np.testing.assert_array_equal(load(f"{uri}/model.zip").coef_, MODEL.coef_)
    assert (Location.of(uri) / "parts/key=a").address == str(folder / "parts" / "key=a")
