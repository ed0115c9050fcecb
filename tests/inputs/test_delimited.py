"""CSV and TSV files as people save them give the clean table, or an error with the remedy."""

import bz2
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

from dask_rff import open_table
from dask_rff.inputs.delimited import content
from dask_rff.inputs.tables import is_table
from dask_rff.storage.location import Location
from tests.inputs.files import TEXT, opened, read
from tests.platforms import needs_wildcard_names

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
    "empty rows": "\n,,,,\n" + CLEAN.replace("true\n", "true\n\n  \n") + ",,,,\n,,\n\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "points between thousands": SEMICOLONS.replace("1234.5", "1.234,5").replace("1200", "1.200"),
    "spaces between thousands": SEMICOLONS.replace("1234.5", "1\xa0234,5"),
    "commas between thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "currency": CLEAN.replace("1234.5", "$1234.50"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "day first": CLEAN.replace("2024-01-31", "31.01.2024").replace("2024-02-01", "01.02.2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/24").replace("2024-02-01", "2/1/24"),
    "month names": CLEAN.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", "1 Feb 2024"),
    "slashes": CLEAN.replace("-", "/"),
    "title": "Trips of 2024\r\n\r\n" + CLEAN,
    "title as wide as the table": "Trips,,,,\n" + CLEAN,
    "sep=": "sep=;\n" + SEMICOLONS,
    "separator after each row": CLEAN.replace("e\n", "e,\n"),
    "note below": CLEAN + "Source: us\n",
    "UTF-16": CLEAN.encode("utf-16"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_give_the_clean_table(form):
    pd.testing.assert_frame_equal(read(SAME[form]), EXPECTED)


SETTLED = {
    "'1,200' in row 1 .* may be 1200 or 1.2.* thousands=','": (
        CLEAN.replace("1200", '"1,200"').replace("1234.5", "12345e-1"),
        {"thousands": ","},
    ),
    r"'gone' in row 2 .*missing=\['gone'\]": (CLEAN.replace(",,", ",gone,"), {"missing": ["gone"]}),
    "totals. Pass skip_footer=1": (CLEAN + "Total,,9,9.5,\n", {"skip_footer": 1}),
    "'Ask us', has 1 fields .* skip_footer=1": (CLEAN + "Ask us\n", {"skip_footer": 1}),
    "encoding='cp1252'": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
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
        ("a,b\n1,2\n3\n4,5\n", "Line 3 .*'3', has 1 fields"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 .*'5,6,7', has 3 fields"),
        ('a,b\n1,"x\n2,y\n', "Line 2 .*never closed"),
        ('a,b\n1,"x\n2,y\n3,"z" w\n', "Line 2 .*text after its closing mark"),
        ('a,b\n1,x\n2,"\n3,y\n4,"\n5,z\n', "Line 3 .*look like rows"),
        ("a,a\n1,2\n", r"several columns named \['a'\]"),
        ("1.5,2\n3,4\n", "header=False"),
        ("N,?,35\nS,10,20\nE,30,40\nS,11,12\n", "header=False"),
        ("N,1,2\nS,10,20\nN,30,40\nS,11,12\n", "header=False"),
        ("a,y\n1,2\n3,4\n5,1\na,y\n6,7\n8,2\n", "row 4 .* repeats the header"),
        ("a\n$5\n€6.50\n", "same unit"),
        ("a\n5\n0x1F\n", "'0x1F' in row 2"),
        ("a;b\n1.234;x\n2.345;y\n", "may be 1234 or 1.234"),
        ("a\n01/02/2024\n", "1 February 2024 or 2 January 2024.*'%d/%m/%Y', or .*'%m/%d/%Y'"),
        ("a\n31/01/2024\n01/31/2024\n", "row 2 .* one way"),
        ("a\n2024-01-01 10:00Z\n2024-01-01 11:00\n", "row 2 .* one way"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_mark_that_the_user_names_overrules_the_cells():
    assert read("a;b\n1.234;0,5\n12;1\n", decimal=",")["a"].tolist() == [1234, 12]
    with pytest.raises(ValueError, match="'0,5'"):
        read("a;b\n1,234;0,5\n12;1\n", thousands=",")


def test_a_single_column_with_decimal_commas():
    assert read("a\n1,5\n2,25\n")["a"].tolist() == [1.5, 2.25]


def test_na_is_a_level_among_text_and_a_gap_among_numbers():
    table = read("land,n\nNA,1\nDE,NA\n,3\n")
    assert table["land"].tolist() == ["NA", "DE", pd.NA]
    assert table["n"].tolist() == [1, pd.NA, 3]
    assert read("land,n\nNA,1\nDE,2\n", missing=["NA"])["land"].tolist() == [pd.NA, "DE"]


@pytest.mark.parametrize("label", ["Total", "Summe", ""])
def test_a_last_row_that_adds_up_the_others_is_left_out(label):
    rows = "".join(f"s{i},{i},{2 * i}\n" for i in range(1, 10))
    with pytest.warns(UserWarning, match="totals of the others"):
        assert read(f"name,a,b\n{rows}{label},45,90\n")["a"].tolist() == list(range(1, 10))
    assert len(read(f"name,a,b\n{rows}{label},45,90\n", skip_footer=0)) == 10


def test_a_total_among_the_rows_is_pointed_out():
    with pytest.warns(UserWarning, match="Row 3 .* named like a row of totals"):
        assert len(read("name,a\nx,1\ny,2\nSubtotal,3\nz,1\n")) == 4


@pytest.mark.parametrize("below", ["Count,9,9\n", "Quelle: Amt,,\n", "t,5,3\nu,4,1\n"])
def test_a_total_is_known_by_its_sums_whatever_follows_it(below):
    rows = "".join(f"s{i},{i},{2 * i}\n" for i in range(1, 10))
    with pytest.warns(UserWarning, match="Row 10 .* sum of the rows above it"):
        read(f"name,a,b\n{rows},45,90\n{below}")


def test_rows_and_headers_that_only_resemble_totals_and_rows():
    assert len(read("n,price\n1,9.5\n1,9.5\n1,9.5\n3,28.5\n2,19\n1,9.5\n")) == 6
    assert len(read("Region,2019,2020\nRegion,5,7\nOther,3,8\nRest,4,4\n")) == 3
    assert list(read("Sales\n\nname,NA\na,1\nb,2\nc,2\n")) == ["name", "NA"]


def test_a_first_row_with_a_gap_is_not_taken_for_the_header():
    table = read(",,y\nA,b,NA\n" + "".join(f"C,d{i},{i % 3}\n" for i in range(9)))
    assert table["y"].tolist() == [pd.NA, *[0, 1, 2] * 3]


def test_a_line_of_units_is_left_out():
    with pytest.warns(UserWarning, match="seems to give units"):
        assert read("a,b\nkg,cm\n1,2\n3,4\n5,6\n")["b"].tolist() == [2, 4, 6]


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


@pytest.mark.usefixtures("small_blocks")
def test_stray_quotation_marks_in_a_tsv_file_lose_no_row():
    notes = ['"big' if i == 20 else 'a 5" pipe' if i == 50 else "none" for i in range(80)]
    table = read("n\tnote\n" + "".join(f"{i}\t{note}\n" for i, note in enumerate(notes)), "t.tsv")
    assert table.to_dict("list") == {"n": list(range(80)), "note": notes}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_is_counted_from_the_top_of_the_file(end):
    lines = ["A title", "", "n,s", *(f'{i},"x{end}y"' for i in range(40)), "1,2,3", "4,z"]
    with pytest.raises(ValueError, match="Line 84 "):
        opened(end.join(lines))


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
    calls, unpack = [], content.FileText.unpack
    monkeypatch.setattr(content.FileText, "unpack", lambda *args: calls.append(unpack(*args)))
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


@pytest.mark.parametrize(
    "name",
    [
        "t[1].csv",
        pytest.param("t*.csv", marks=needs_wildcard_names),
        "it's'); DROP TABLE x; --.csv",
    ],
)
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
    [{"separator": "ab"}, {"thousands": "1"}, {"skip_rows": -1}, {"encoding": "rot13"}],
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


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_record_of_gaps_keeps_its_place(seed, width, separator, small_blocks):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(1, 9, (60, width)) + 0.25, columns=list("abc")[:width])
    table.loc[[0, *range(20, 45), *rng.integers(0, 59, 5)]] = np.nan
    text = table.to_csv(sep=separator, index=False, lineterminator="\n")
    spaced = text.replace("5\n", "5\n\n \n", 3)
    empty_rows = (separator * (width - 1) + "\n") * 80
    for ending in ("", empty_rows, empty_rows + "Source: us\n" * (width > 1)):
        pd.testing.assert_frame_equal(read(spaced + ending), table)


def test_empty_rows_around_a_footer_are_no_records():
    rows = "name,a,b\nx,1,10\n,,\ny,2,20\nz,4,40\n,,\n"
    with pytest.warns(UserWarning, match="holds the totals"):
        assert len(read(rows + "Total,7,70\n,,\n")) == 4
    assert len(read(rows + "the end\n", skip_footer=1)) == 4
    assert len(read(rows, skip_footer=0)) == 5
    assert len(read('a\n1\n""\n')) == 2
