"""A Delta table gives its current rows and columns, as deltalake's own query engine does."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_rff import open_table
from dask_rff.inputs import parquet

TABLE = pd.DataFrame({"n": np.arange(12), "a b": np.arange(12) / 4, "s": list("xyz") * 4})
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def rows(path="t"):
    return open_table(path).compute().sort_values("n").to_dict("records")


def oracle(path="t"):
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(path))
    return pa.table(query.execute("select * from t order by n").read_all()).to_pylist()


def action(kind, version=0, table="t"):
    lines = Path(f"{table}/_delta_log/{version:020}.json").read_text().splitlines()
    return next(found[kind] for found in map(json.loads, lines) if kind in found)


def commit(version, *actions, table="t"):
    Path(f"{table}/_delta_log").mkdir(parents=True, exist_ok=True)
    Path(f"{table}/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def z85(content):
    words = struct.unpack(f">{-(-len(content) // 4)}I", content + bytes(-len(content) % 4))
    return "".join(Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def deletion_vector(deleted, storage):
    """Return the descriptor of a 64-bit roaring bitmap, laid out as Delta's protocol says."""
    bitmap = struct.pack("<IQI", 1681511377, 1, 0)
    bitmap += struct.pack(f"<IIHHI{len(deleted)}H", 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    sizes = {"storageType": storage, "sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    if storage == "i":
        return sizes | {"pathOrInlineDv": z85(bitmap)}
    name = uuid.UUID(int=7)
    framed = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    Path(f"t/deletion_vector_{name}.bin").write_bytes(framed)
    return sizes | {"pathOrInlineDv": z85(name.bytes), "offset": 1}


@pytest.mark.parametrize(
    "configuration",
    [{}, {"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}],
    ids=str,
)
def test_deleted_rows_are_gone(configuration):
    deltalake.write_deltalake("t", TABLE, partition_by=["s"], configuration=configuration)
    deltalake.DeltaTable("t").delete("n < 5")
    assert rows() == oracle() == TABLE[5:].to_dict("records")


@pytest.mark.parametrize("storage", ["i", "u"])
def test_deletion_vectors_are_applied(storage, monkeypatch):
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    properties = deltalake.WriterProperties(max_row_group_size=4)
    configuration = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake("t", TABLE, configuration=configuration, writer_properties=properties)
    added, deleted = action("add"), [0, 4, 5, 6, 7, 9]
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 0}
    vector = {"deletionVector": deletion_vector(deleted, storage)}
    commit(1, {"remove": removed}, {"add": added | vector})
    assert rows() == oracle() == TABLE.drop(index=deleted).to_dict("records")
    assert (len(open_table("t")), open_table("t").npartitions) == (6, 2)


def test_renamed_dropped_and_added_columns():
    deltalake.write_deltalake("t", TABLE, configuration={"delta.columnMapping.mode": "name"})
    metadata = action("metaData")
    n, renamed, dropped = json.loads(metadata["schemaString"])["fields"]
    mapping = {"delta.columnMapping.id": 4, "delta.columnMapping.physicalName": "col-new"}
    # The new column has the dropped one's name, and must not get its values.
    fields = [n, renamed | {"name": "c"}, dropped | {"metadata": mapping}]
    metadata["schemaString"] = json.dumps({"type": "struct", "fields": fields})
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "4"
    commit(1, {"metaData": metadata})
    found = open_table("t").compute()
    assert list(found) == ["n", "c", "s"]
    assert (found["c"].tolist(), found["s"].count()) == (TABLE["a b"].tolist(), 0)


def test_a_shallow_clone_reads_the_files_of_its_source():
    deltalake.write_deltalake("t", TABLE)
    added = action("add")
    added["path"] = Path("t", added["path"]).resolve().as_uri()
    header = [{kind: action(kind)} for kind in ("protocol", "metaData")]
    commit(0, *header, {"add": added}, table="clone")
    assert rows("clone") == TABLE.to_dict("records")
    commit(0, *header, {"add": added | {"path": "memory://elsewhere/a.parquet"}}, table="clone")
    with pytest.raises(ValueError, match="in another kind of store"):
        open_table("clone")


@pytest.mark.parametrize("form", ["delta", "parquet without metadata"])
def test_a_stored_index_is_no_feature(form):
    shuffled = TABLE.sample(frac=1, random_state=0)
    if form == "delta":
        deltalake.write_deltalake("t", shuffled)
    else:
        pq.write_table(pa.table(shuffled).replace_schema_metadata(), "t")
    assert list(open_table("t").columns) == list(TABLE)
