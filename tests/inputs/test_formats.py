"""Feather, JSON Lines, workbooks and 10x folders give the rows that were written to them."""

import datetime
import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
import scipy.io
import scipy.sparse

import dask_rff as rff
from dask_rff.cli.main import main
from dask_rff.inputs import feather, json_lines
from tests.encoding.tables import mixed
from tests.inputs.files import read

TABLE = mixed(120)[0].assign(y=mixed(120)[1].round(6))


def as_stream(table, name):
    with pa.OSFile(name, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 25)


WRITERS = {
    "t.feather": lambda name: TABLE.to_feather(name, chunksize=25),
    "t.arrow": lambda name: pl.from_pandas(TABLE).write_ipc(name),
    "stream.arrow": lambda name: as_stream(pa.table(TABLE), name),
    "t.jsonl": lambda name: TABLE.to_json(name, orient="records", lines=True, date_format="iso"),
    "t.ndjson.gz": lambda name: TABLE.astype({"when": str}).to_json(
        name, orient="records", lines=True
    ),
    "t.xlsx": lambda name: TABLE.to_excel(name, index=False),
    "indexed.xlsx": lambda name: TABLE.to_excel(name),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(feather, "PART_BYTES", 4000)
    monkeypatch.setattr(json_lines, "BLOCK_BYTES", 4000)


def ridge():
    return rff.KernelRidge(rff.IdentityFeatures(encoder=rff.TableEncoder()), alpha=1.0)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_model_of_its_frame(name):
    WRITERS[name](name)
    expected = ridge().fit(TABLE, "y").predict(TABLE)
    model = ridge().fit(name, "y")
    np.testing.assert_allclose(model.predict(name), expected, atol=1e-9)
    rff.save(model, "model.zip")
    main(["predict", "model.zip", name, "--keep", "id", "-o", "out.csv"])
    written = pd.read_csv("out.csv")
    assert written["id"].tolist() == TABLE["id"].tolist()
    np.testing.assert_allclose(written["prediction"], expected, atol=1e-9)


def test_workers_read_each_format(client):
    for name, write in WRITERS.items():
        write(name)
        assert rff.open_table(name)["y"].compute().tolist() == TABLE["y"].tolist()


def test_feather_keeps_its_types_and_its_index():
    table = pd.DataFrame(
        {"n": [1, 2, 3], "gaps": pd.array([1, None, 3]), "level": pd.Categorical(["b", "a", "b"])},
        index=[7, 3, 5],
    )
    pyarrow.feather.write_feather(table, "t.feather", chunksize=1)
    found = rff.open_table("t.feather").compute()
    pd.testing.assert_frame_equal(found, table.reset_index(drop=True), check_categorical=False)


def test_a_type_in_json_lines_is_that_of_all_lines():
    lines = ['{"a": 1, "day": "2024-01-31"}'] * 300 + ["", '{"a": 0.5, "b": 2, "day": "soon"}']
    table = rff.open_table(Path(written("\ufeff" + "\r\n".join(lines), "t.jsonl")))
    found = table.compute()
    assert table.npartitions > 1
    assert found["a"].tolist() == [1] * 300 + [0.5]
    assert (found["b"].count(), found["b"].dtype) == (1, "Int64")
    assert found["day"].tolist()[-2:] == ["2024-01-31", "soon"]


def written(text, name):
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ('{"a": 1}\n{"a": "x"}\n', "t.jsonl", "t.jsonl cannot be read as JSON Lines"),
        ('{"a": 1}\n' * 900 + '{"a": [1]}\n', "t.jsonl", "one type of value"),
        ('[{"a": 1}]', "t.jsonl", "must be one object"),
        ("\n", "t.jsonl", "is empty"),
        ("a,b\n1,2\n", "t.feather", "t.feather cannot be read as Feather"),
        ("a,b\n1,2\n", "t.xlsx", "t.xlsx cannot be read as a workbook"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(text, name, message):
    with pytest.raises(ValueError, match=message):
        read(text, name)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_sheet_is_read_as_a_text_file_is():
    day = datetime.datetime(2024, 1, 31)
    rows = [["Sales of 2024"], [], ["zip", "day", "n", "price", "note"]]
    rows += [["01067", day, 3, 1.234, 'a, "b"\nc'], [], ["80331", day, 4, 950, None]]
    rows += [["10115", day, 5, "#N/A", "d"], [], ["Total", None, 12, 951.234]]
    with pytest.warns(UserWarning, match="totals"):
        found = rff.open_table(workbook(sales=rows, hidden=[["x"], [1]])).compute()
    assert found["zip"].fillna("").tolist() == ["01067", "", "80331", "10115"]
    assert found["day"].dropna().tolist() == [day] * 3
    assert (found["n"].sum(), found["n"].dtype, found["note"][0]) == (12, "Int64", 'a, "b"\nc')
    np.testing.assert_array_equal(found["price"], [1.234, np.nan, 950, np.nan])


def test_one_of_several_sheets_must_be_named(capsys):
    name = workbook(old=[["x", "y"], [1, 2], [2, 3]], new=[["x", "y"], [5, 6], [7, 9], [8, 7]])
    with pytest.raises(ValueError, match=r"\['old', 'new'\].*sheet='old'"):
        rff.open_table(name)
    with pytest.raises(ValueError, match="has no sheet 'neu'"):
        rff.open_table(name, sheet="neu")
    main(["fit", name, "y", "--sheet", "new", "--features", "identity", "-o", "model"])
    assert "n_samples: 3" in capsys.readouterr().out
    assert len(rff.load("model").predict(name).compute()) == 3


COUNTS = np.random.default_rng(0).poisson(2, (30, 4))


def write_10x(prefix="", genes="features.tsv", suffix=""):
    Path("run").mkdir()
    scipy.io.mmwrite("matrix.mtx", scipy.sparse.coo_array(COUNTS.T))
    texts = {
        "matrix.mtx": Path("matrix.mtx").read_text(),
        genes: "".join(f"E{i}\t{name}\n" for i, name in enumerate(["NA", "CD4", "TBCE", "TBCE"])),
        "barcodes.tsv": "".join(f"AAC-{number}\n" for number in range(30)),
    }
    for name, text in texts.items():
        content = gzip.compress(text.encode()) if suffix else text.encode()
        Path("run", f"{prefix}{name}{suffix}").write_bytes(content)


@pytest.mark.parametrize("names", [("", "genes.tsv", ""), ("GSM1_", "features.tsv", ".gz")])
def test_a_10x_folder_has_a_row_for_each_cell(names):
    write_10x(*names)
    model = rff.NMF(2, loss="poisson").fit("run")
    assert model.feature_names_in_.tolist() == ["NA", "CD4", "E2", "E3"]
    expected = rff.NMF(2, loss="poisson").fit_transform(scipy.sparse.csr_array(COUNTS))
    np.testing.assert_allclose(model.transform("run").compute(), expected)
    rff.save(model, "model.zip")
    main(["transform", "model.zip", "run", "--keep", "obs_names", "-o", "out.csv"])
    assert pd.read_csv("out.csv")["obs_names"].tolist()[:2] == ["AAC-0", "AAC-1"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("barcodes.tsv", None, "needs one barcodes.tsv"),
        ("barcodes.tsv", "a\nb\n", "4 features, for its rows, and 2 barcodes"),
        ("matrix.mtx", "no matrix", "cannot be read as Matrix Market"),
        ("other_matrix.mtx", "", "needs one matrix.mtx"),
    ],
)
def test_a_bad_10x_folder(name, text, message):
    write_10x()
    Path("run", name).unlink() if text is None else written(text, f"run/{name}")
    with pytest.raises(ValueError, match=message):
        rff.NMF(2).fit("run")


@pytest.mark.parametrize("name", ["t.json", "t.sav", "t.mtx", "t.npz", "folder"])
def test_another_format_is_told_which_are_read(name):
    if name == "folder":
        Path(name).mkdir()
    np.savez(name, COUNTS) if name == "t.npz" else written(
        "x", name + "/a.png" * (name == "folder")
    )
    for call in (rff.NMF(1).fit, rff.open_table, rff.open_array):
        with pytest.raises(ValueError, match=f"{name}.*The formats that are read are Zarr, "):
            call(name)
