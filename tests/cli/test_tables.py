"""Tables into the commands, and tables out of them."""

import ast
import datetime
import re
import shlex
from argparse import Namespace
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import dask_rff as rff
from dask_rff.cli import flags, writing
from dask_rff.cli.main import main
from dask_rff.inputs import parquet
from tests.platforms import needs_time_zones
from tests.support import assert_close, labelled, regression

X, Y = regression(60)
_, LABELS = labelled(60)
ROWS = pd.DataFrame(X, columns=list("abcd"))
TABLE = ROWS.assign(u=Y[:, 0], v=Y[:, 1], kind=LABELS, id=np.arange(60))
FEATURES = rff.RandomFourierFeatures(16, gamma=0.1)
SMALL = "-o m --n-components 16 --gamma 0.1"
AWKWARD = {
    "big": pa.array([2**63 + 1, 2**63 + 2], pa.uint64()),
    "decimal": pa.array([Decimal(10**30 + 1), Decimal(10**30 + 2)], pa.decimal128(38, 0)),
    "tiny": pa.array([Decimal("1e-9"), Decimal("2e-9")], pa.decimal128(12, 9)),
    "zoned": pa.array([1, 2], pa.timestamp("ns", "UTC")),
    "day": pa.array([datetime.date(1, 1, 1), datetime.date(2024, 1, 31)]),
    "bytes": pa.array([b"\xff", b"\\xff"]),
    "uuid": pa.array([UUID(int=1).bytes, UUID(int=2).bytes], pa.uuid()),
    "list": pa.array([[1], [1, None]]),
}
AS_TEXT = {
    "big": [2**63 + 1, 2**63 + 2],
    "decimal": [str(10**30 + 1), str(10**30 + 2)],
    "tiny": ["0.000000001", "0.000000002"],
    "zoned": ["1970-01-01 00:00:00.000000001Z", "1970-01-01 00:00:00.000000002Z"],
    "day": ["0001-01-01", "2024-01-31"],
    "bytes": ["\\xff", "\\\\xff"],
    "uuid": [str(UUID(int=1)), str(UUID(int=2))],
    "list": ["[1]", "[1, null]"],
}


@pytest.fixture
def model():
    rff.save(fitted := rff.KernelRidge(FEATURES).fit(ROWS, Y[:, 0]), "model")
    return fitted


def two_rows(**others):
    pq.write_table(pa.table({**ROWS[:2].to_dict("list"), **others}), "t.parquet")


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "OUT.TSV", "out.csv.gz"])
def test_csv_to_named_columns(run, output):
    TABLE.to_csv("t.csv", sep=";", decimal=",", index=False)
    run(f"fit t.csv u,v --drop kind,id --decimal , {SMALL}")
    report = run(f"predict m t.csv --decimal , --keep id,kind -o {output}")
    found = rff.open_table(output).compute()
    assert list(found) == report["columns"] == ["id", "kind", "prediction_u", "prediction_v"]
    assert found[["id", "kind"]].to_dict() == TABLE[["id", "kind"]].to_dict()
    expected = rff.KernelRidge(FEATURES).fit(X, Y[:, :2]).predict(X)
    assert_close(found.iloc[:, 2:].to_numpy(), expected, 1e-8)


def test_classes_name_their_columns(run):
    fitted = rff.SignedNMFClassifier(FEATURES, rank=2).fit(X, LABELS)
    rff.save(fitted, "model")
    rff.write_array(X, "X")
    run("predict model X -o labels.csv")
    assert pd.read_csv("labels.csv").to_dict("list") == {"prediction": fitted.predict(X).tolist()}
    run("predict model X -o shares.parquet --write predict_proba")
    shares = pd.read_parquet("shares.parquet")
    assert list(shares) == ["probability_ant", "probability_bee", "probability_cat"]
    assert_close(shares.to_numpy(), fitted.predict_proba(X), 1e-8)
    assert run("transform model X -o B.csv")["columns"] == ["component_0", "component_1"]


def test_kept_rows_stay_beside_their_results(run, model, monkeypatch):
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    monkeypatch.setattr(writing, "_VALUES_PER_BATCH", 16 * 4)
    gaps = TABLE.assign(a=TABLE["a"].mask((TABLE["id"] % 7 == 0) | (TABLE["id"] < 11)))
    gaps.to_parquet("t.parquet", row_group_size=11)
    run("predict model t.parquet --dropna --keep id,a -o out.parquet --ids id ids")
    found, full = pd.read_parquet("out.parquet"), gaps.dropna()
    assert found[["id", "a"]].to_dict("list") == full[["id", "a"]].to_dict("list")
    assert rff.open_array("ids").compute().tolist() == full["id"].tolist()
    assert_close(found["prediction"].to_numpy(), model.predict(full[list("abcd")]), 1e-8)


@pytest.mark.usefixtures("model")
@needs_time_zones
def test_kept_columns_are_exact(run):
    columns = AWKWARD | {"gaps": pa.array([2**62 + 1, None])}
    two_rows(**columns)
    run(f"predict model t.parquet --keep {','.join(columns)} -o out.parquet")
    assert pq.read_table("out.parquet").drop_columns("prediction").equals(pa.table(columns))
    run(f"predict model t.parquet --keep {','.join(columns)} -o out.csv")
    found = pd.read_csv("out.csv", dtype=str, keep_default_na=False).drop(columns="prediction")
    expected = AS_TEXT | {"gaps": [2**62 + 1, ""]}
    assert found.to_dict("list") == {name: list(map(str, v)) for name, v in expected.items()}


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=needs_time_zones) if n == "zoned" else n for n in AWKWARD]
)
def test_ids_are_exact(run, name):
    two_rows(id=AWKWARD[name])
    run("predict model t.parquet -o out --ids id ids")
    assert rff.open_array("ids").compute().tolist() == AS_TEXT[name]


@pytest.mark.usefixtures("model")
def test_codes_from_csv_are_kept_as_written(run):
    codes = {
        "zip": ["01067", "80331"],
        "land": ["NA", " x"],
        "mix": ["1", "x"],
        "v": ["1.10", "1.1"],
    }
    ROWS[:2].assign(**codes).to_csv("t.csv", index=False)
    run("predict model t.csv --keep zip,land,mix,v -o out.csv")
    found = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert found[list(codes)].to_dict("list") == codes
    run("predict model t.csv --keep zip,land,mix,v --text v -o out.parquet")
    assert pd.read_parquet("out.parquet")[list(codes)].to_dict("list") == codes


@pytest.mark.usefixtures("model")
@pytest.mark.filterwarnings("default:Text in")
def test_formulas_are_escaped_in_text_alone(run, capsys):
    notes = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=x", " =x", "-5.5", "a=b"]
    ROWS[:8].assign(**{"=h": notes}).to_parquet("t.parquet")
    main(shlex.split("predict model t.parquet --keep =h -o out.csv"))
    assert "the header, '=h' begins like a formula" in capsys.readouterr().err
    assert pd.read_csv("out.csv")["'=h"].tolist() == ["'" + n for n in notes[:6]] + notes[6:]
    run("predict model t.parquet --keep =h -o out.parquet")
    assert pd.read_parquet("out.parquet")["=h"].tolist() == notes


def test_index_levels_and_numbered_columns(run):
    numbered = pd.DataFrame(np.c_[X, Y[:, 0]]).assign(id=range(60), kind=LABELS)
    pq.write_table(pa.table(numbered.rename(columns=str).set_index(["kind", "id"])), "t.parquet")
    assert run(f"fit t.parquet 4 {SMALL}")["feature_names_in"] == list("0123")
    run("predict m t.parquet --keep id,kind,4 -o out.parquet")
    found = pd.read_parquet("out.parquet")
    assert (found["kind"].tolist(), found["4"].tolist()) == (list(LABELS), list(Y[:, 0]))
    report = run(f"fit t.parquet kind --columns 1,id --overwrite {SMALL}")
    assert (report["feature_names_in"], report["classes"]) == (["1", "id"], sorted(set(LABELS)))


def test_a_prime_makes_another_name(fail):
    TABLE.rename(columns={"u": "u'"}).to_csv("t.csv", index=False)
    assert "has no column ['u']" in fail(f"fit t.csv u {SMALL}")


@pytest.mark.parametrize("spell", [str.upper, "'{}'".format], ids=["capitals", "single quotes"])
def test_names_in_another_letter_case_or_in_quotes(run, model, spell):
    TABLE.rename(columns=spell).iloc[:, ::-1].to_csv("t.csv", index=False)
    run("predict model t.csv --keep id -o out.csv")
    assert_close(pd.read_csv("out.csv")["prediction"].to_numpy(), model.predict(ROWS), 1e-8)


@pytest.mark.parametrize("y", ["kind", "labels"])
def test_samples_in_columns_keep_their_names(run, y):
    rff.write_array(LABELS, "labels")
    ROWS.assign(kind=LABELS).rename(index="s{}".format).T.to_csv("t.tsv", sep="\t")
    report = run(f"fit t.tsv {y} --samples-in-columns --columns a,b,c,d {SMALL}")
    assert report["feature_names_in"] == list("abcd")
    run("predict m t.tsv --samples-in-columns --keep index -o out.csv")
    expected = rff.KernelRidgeClassifier(FEATURES).fit(X, LABELS).predict(X)
    found = pd.read_csv("out.csv", index_col="index")["prediction"]
    assert found.to_dict() == {f"s{i}": label for i, label in enumerate(expected)}


def test_h5ad(run):
    obs = pd.DataFrame({"kind": pd.Categorical(LABELS)}).rename(index="cell{}".format)
    cells = anndata.AnnData(scipy.sparse.csr_matrix(X), obs, pd.DataFrame(index=list("abcd")))
    cells.write_h5ad("cells.h5ad")
    assert run(f"fit cells.h5ad kind {SMALL}")["feature_names_in"] == list("abcd")
    run("predict m cells.h5ad --keep obs_names,kind -o out.csv")
    expected = obs.assign(prediction=rff.KernelRidgeClassifier(FEATURES).fit(X, LABELS).predict(X))
    assert pd.read_csv("out.csv", index_col="obs_names").to_dict() == expected.to_dict()


@pytest.mark.filterwarnings("ignore:Resuming")
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_checkpoint_notices_one_changed_value(run, fail, name):
    def save(table):
        getattr(table, "to_" + name[2:])(name, index=False)

    command = f"gram {name} u --columns a,b --checkpoint work --overwrite {SMALL}"
    save(TABLE)
    assert run(command) == run(command)
    save(TABLE.assign(a=TABLE["a"].mask(TABLE["id"] == 30, 0.5)))
    assert "differs in its data" in fail(command)


@pytest.mark.usefixtures("model")
def test_a_failure_leaves_the_old_table(run, fail):
    TABLE.to_csv("good.csv", index=False)
    TABLE.assign(a=TABLE["a"].mask(TABLE["id"] == 50)).to_csv("bad.csv", index=False)
    run("predict model good.csv -o out.csv")
    old = Path("out.csv").read_bytes()
    assert "exists. Pass --overwrite" in fail("predict model good.csv -o out.csv")
    assert "row 50" in fail("predict model bad.csv -o out.csv --overwrite")
    assert Path("out.csv").read_bytes() == old
    assert not [path for path in Path().iterdir() if "new-" in path.name]


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict model t.csv --keep id -o out", "--keep cannot be used unless the output ends"),
        ("predict model t.csv -o t.csv --overwrite", "overlaps"),
        ("predict model t.csv -o out.csv.zip", "cannot be written"),
        ("predict model t.csv -o out.csv --keep prediction", "both a result and a kept column"),
        ("predict model t.csv -o out --ids gap ids", "missing values, .* --keep gap."),
        ("fit t.csv mixed --columns a -o m", "pass --missing gone. .* pass --text mixed."),
        ("fit t.csv u --separator tab -o m", r"no column \['u'\].* --skip-rows 1"),
        ("fit t.parquet u --no-header -o m", "--no-header cannot be used with a table"),
        ("fit t.csv u --columns a,u -o m", "both in --columns a,u and predicted"),
    ],
)
def test_errors_name_the_flag(fail, line, message):
    extra = {"prediction": 1, "gap": ["x", None] * 30, "mixed": ["1", "2", "gone"] * 20}
    TABLE.assign(**extra).to_csv("t.csv", index=False)
    TABLE.to_parquet("t.parquet")
    assert re.search(message, fail(line))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass overwrite=True to go on.", "Pass --overwrite to go on."),
        ("Pass missing=['.'].", "Pass --missing '.'."),
        ("Use skip_rows=12.", "Use --skip-rows 12."),
        (
            "Pass missing=['-x'] or missing=[\"it's\"]",
            "Pass --missing=-x or --missing 'it'\"'\"'s'",
        ),
        ("X's value 'a skip_rows=1' in t/skip_rows=1, tol=1", None),
    ],
)
def test_keywords_become_flags(message, expected):
    args = Namespace(overwrite=None, skip_rows=None, missing=None)
    assert flags.keywords_to_flags(message, args) == (expected or message)


def test_every_phrase_that_becomes_a_flag_is_still_in_a_message():
    """Rewording a message of the library would otherwise leave Python's remedy in the command's."""
    paths = [path for path in Path(rff.__file__).parent.rglob("*.py") if path.parent.name != "cli"]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    literals = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [phrase for phrase in flags._REPLACEMENT_PHRASES if phrase not in literals] == []
