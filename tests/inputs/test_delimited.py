"""CSV and TSV files as people save them give the clean table, or an error with the remedy."""

import bz2
import csv
import gzip
import io
import lzma
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_rff import open_table
from dask_rff.inputs.delimited import content, reader, records
from dask_rff.inputs.tables import is_table
from dask_rff.storage.location import Location

TEXT = pd.StringDtype("pyarrow")
CLEAN = "day,city,km,price,paid\n2024-01-31,Zürich,1200,1234.5,true\n2024-02-01,New York,7,,false\n"
EXPECTED = pd.DataFrame(
    {
        "day": pd.to_datetime(["2024-01-31", "2024-02-01"]).as_unit("us"),
        "city": pd.array(["Zürich", "New York"], TEXT),
        "km": [1200, 7],
        "price": [1234.5, np.nan],
        "paid": [True, False],
    }
)
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def use_small_blocks(patch):
    patch.setattr(records, "BLOCK_BYTES", 40)
    patch.setattr(records, "_HEAD_BYTES", 64)
    patch.setattr(reader, "_BYTES_PER_COLUMN", 1)
    patch.setattr(content, "_CELLS_AT_ONCE", 50)


@pytest.fixture
def small_blocks(monkeypatch):
    use_small_blocks(monkeypatch)


def opened(text, name="t.csv", /, **options):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return open_table(name, **options)


def read(text, name="t.csv", /, **options):
    return opened(text, name, **options).compute(scheduler="synchronous")


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "empty rows": "\n,,,,\n" + CLEAN.replace("true\n", "true\n\n,,,,\n  \n") + ",,\n\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_give_the_clean_table(form):
    pd.testing.assert_frame_equal(read(SAME[form]), EXPECTED)


SETTLED = {
    "decimal=','": (SEMICOLONS.replace(".", ","), {"decimal": ","}),
    "decimal=',' and thousands='.'": (
        SEMICOLONS.replace("1234.5", "1.234,5"),
        {"decimal": ",", "thousands": "."},
    ),
    "decimal=',' and thousands=' '": (
        SEMICOLONS.replace("1234.5", "1\xa0234,5"),
        {"decimal": ",", "thousands": " "},
    ),
    "'1,200' in row 1 .* thousands=',', or with decimal=','": (
        CLEAN.replace("1200", '"1,200"'),
        {"thousands": ","},
    ),
    r"'\?' in row 2 .*missing=\['\?'\]": (CLEAN.replace(",,", ",?,"), {"missing": ["?"]}),
    "date_format='%d.%m.%Y'": (
        CLEAN.replace("2024-01-31", "31.01.2024").replace("2024-02-01", "01.02.2024"),
        {"date_format": "%d.%m.%Y"},
    ),
    "date_format='%d %b %Y'": (
        CLEAN.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", "1 Feb 2024"),
        {"date_format": "%d %b %Y"},
    ),
    "skip_rows=2": ("Trips of 2024\r\n\r\n" + CLEAN, {"skip_rows": 2}),
    "title .* skip_rows=1": ("Trips,,,,\n" + CLEAN, {"skip_rows": 1}),
    "totals. Pass skip_footer=1": (CLEAN + "Total,,1207,1234.5,\n", {"skip_footer": 1}),
    "'Source: us' has 1 fields .* skip_footer=1": (CLEAN + "Source: us\n", {"skip_footer": 1}),
    "encoding='cp1252'": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "encoding='utf-16'": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize("message", SETTLED)
def test_an_error_names_the_keyword_that_settles_it(message):
    text, options = SETTLED[message]
    with pytest.raises(ValueError, match=message):
        read(text)
    pd.testing.assert_frame_equal(read(text, **options), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n3\n4,5\n", "'3' has 1 fields"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "'5,6,7' has 3 fields"),
        ("a,b\n1,2,\n3,4,\n", "has 3 fields"),
        ('a,b\n1,"x\n2,y\n', "never closed"),
        ("a,a\n1,2\n", r"several columns named \['a'\]"),
        ("1.5,2\n3,4\n", "header=False"),
        ("a\n$5\n$6.50\n", "no unit"),
        ("a\n5\n0x1F\n", "'0x1F' in row 2"),
        ("a\n(5)\n6\n", "before negative"),
        ("a\n01/02/2024\n", "'%d/%m/%Y' or date_format='%m/%d/%Y'"),
        ("a\n2024-01-01 10:00Z\n2024-01-01 11:00\n", "row 2 .* one way"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_point_is_no_decimal_mark_once_a_comma_is():
    with pytest.raises(ValueError, match=r"'1\.234' .*thousands='\.'"):
        read("a;b\n1.234;0,5\n12;1\n", decimal=",")
    with pytest.raises(ValueError, match="'0,5'"):
        read("a;b\n1,234;0,5\n12;1\n", thousands=",")


def test_a_single_column_with_decimal_commas():
    with pytest.raises(ValueError, match="'1,5' has 2 fields"):
        read("a\n1,5\n")
    assert read("a\n1,5\n", decimal=",")["a"].tolist() == [1.5]


def test_ids_and_codes_are_exact():
    text = f"zip,long,big,version,land\n01067,{10**20 + 1},{2**62 + 1},1.10,NA\n80331,7,,1.1, DE\n"
    table = read(text, text=["version", "land"])
    assert table.iloc[0].tolist() == ["01067", str(10**20 + 1), 2**62 + 1, "1.10", "NA"]
    assert table["land"][1] == " DE"


def test_a_mixed_column_matters_only_if_it_is_read():
    table = opened("a,b\n1,2\n3,4\n5,x\n")
    assert table["a"].sum().compute() == 9
    with pytest.raises(ValueError, match=r"'x' in row 3 .*text=\['b'\]"):
        table["b"].compute()


@pytest.mark.usefixtures("small_blocks")
def test_types_are_those_of_all_the_rows():
    rows = [f"{i},{i},,{i},true" for i in range(60)] + ["0.5,,word,007,"]
    table = opened("\n".join(["a,b,c,d,e", *rows]))
    assert table.npartitions > 5
    assert list(map(str, table.dtypes)) == ["float64", "Int64", "string", "string", "boolean"]
    assert table.partitions[0].compute().dtypes.equals(table.dtypes)
    assert table.compute().index.tolist() == list(range(61))
    with pytest.raises(ValueError, match="'oops' in row 62 "):
        read("\n".join(["a,b,c,d,e", *rows, "oops,,,,"]))


@pytest.mark.slow
@given(
    cells=st.lists(st.text('ab,;"\n\r\\é ', max_size=12), min_size=1, max_size=25),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_blocks_never_cut_a_quoted_field(cells, line_end):
    rows = [(i, f"x{cell}x") for i, cell in enumerate(cells)]
    writer = csv.writer(
        text := io.StringIO(), lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writerows([("n", "s"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        use_small_blocks(patch)
        assert list(read(text.getvalue()).itertuples(index=False)) == rows


@pytest.mark.usefixtures("small_blocks")
def test_quotation_marks_inside_fields():
    assert read("a,b\n" + '5" pipe,1\n' * 31)["a"].tolist() == ['5" pipe'] * 31
    assert read("a,b\n" + '"x\\",y",1\n' * 31)["a"].tolist() == ['x",y'] * 31


def zipped(data, names=("t.csv", "__MACOSX/._t.csv")):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, data)
    return archive.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_unpacked_once(suffix, monkeypatch):
    calls, unpack = [], content.Content.unpack
    monkeypatch.setattr(content.Content, "unpack", lambda *args: calls.append(unpack(*args)))
    packed = PACKERS[suffix](("a,b\n" + "".join(f"{i},x\n" for i in range(99))).encode())
    table = opened(packed, f"T.CSV.{suffix}")
    assert table["a"].compute().tolist() == list(range(99))
    assert (table.npartitions > 5, len(calls)) == (True, 1)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        opened(packed[:-9], f"cut.csv.{suffix}")


def test_an_archive_of_two_tables_is_refused():
    with pytest.raises(ValueError, match="one file is expected"):
        opened(zipped(CLEAN, ["a.csv", "b.csv"]), "t.csv.zip")


def test_row_labels_from_pandas_and_r_are_the_index():
    for text in (",a,b\nr1,1,2\nr2,3,4\n", '"a"\t"b"\n"r1"\t1\t2\n"r2"\t3\t4\n'):
        assert read(text).to_dict("index") == {"r1": {"a": 1, "b": 2}, "r2": {"a": 3, "b": 4}}


def test_headers_of_numbers():
    assert read("0,1\n5,6\n").to_dict("list") == {"0": [5], "1": [6]}
    assert read("0.5,1\n5,6\n", header=True).to_dict("list") == {"0.5": [5], "1": [6]}
    assert read("0.5,1\n5,6\n", header=False).to_dict("list") == {"0": [0.5, 5], "1": [1, 6]}


@pytest.mark.usefixtures("small_blocks")
def test_samples_in_columns():
    table = pd.DataFrame(np.random.default_rng(0).poisson(9, (20, 7))).add_prefix("gene ")
    table = table.assign(tissue=['a,"b"', "c\nd"] * 10).rename(index="s{}".format)
    found = read(table.T.to_csv(sep="\t", index_label="gene"), "t.tsv", samples_in_columns=True)
    pd.testing.assert_frame_equal(
        found, table.astype({"tissue": TEXT}), check_names=False, check_index_type=False
    )


@pytest.mark.parametrize("name", ["t[1].csv", "t*.csv", "it's'); DROP TABLE x; --.csv"])
def test_a_path_is_literal(name):
    Path("t1.csv").write_text("a\n1\n")
    assert read("a\n2\n", name)["a"].tolist() == [2]


def test_a_file_that_changes_is_noticed():
    old, new = opened("a\n1\n"), opened("a\n22\n")
    assert new["a"].compute().tolist() == [22]
    with pytest.raises(ValueError, match="has changed since"):
        old.compute()


@pytest.mark.parametrize(
    "options",
    [{"separator": "ab"}, {"thousands": "."}, {"skip_rows": -1}, {"encoding": "rot13"}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        opened(CLEAN, **options)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz?signature=1"])
def test_a_web_server_without_ranges(name, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    Path("t.csv").write_bytes(CLEAN.encode())
    Path("t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/{name}"
            assert is_table(Location.of(url))
            pd.testing.assert_frame_equal(open_table(url).compute(), EXPECTED)
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks", "client")
def test_workers_read_plain_and_compressed_files():
    data = ("a,b\n" + "".join(f"{i},x\n" for i in range(99))).encode()
    for table in (opened(data), opened(gzip.compress(data), "t.csv.gz")):
        assert table["a"].compute().tolist() == list(range(99))
