import json
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from keystitch import UsageError, storage
from keystitch.config.prepare import PrepareSettings
from keystitch.config.tasks import DEFAULT_TASK
from keystitch.files.lakes import data_bytes
from keystitch.files.records import data_files
from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.pipelines.corpus import find_files
from keystitch.pipelines.tasks import load_task

ROWS = pa.table(
    {"keywords": ["storm", "secret", "ferry"], "market": ["u k/%", "u k/%", None], "max_chars": [20, 20, 90]}
)
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def read(path):
    rows = read_rows(find_requests([str(path)]), Columns())
    return [(row.request().keywords[0][0], row.extra["market"], row.request().values.get("max_chars")) for row in rows]


def commit(table, *actions):
    log = table / "_delta_log"
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("partition_by", [None, ["market", "max_chars"]])
@pytest.mark.parametrize("mapping", ["none", "name"])
def test_a_delta_table_is_its_current_rows(tmp_path, partition_by, mapping):
    table = tmp_path / "lake" / "ads"
    write_deltalake(table, ROWS, partition_by=partition_by, configuration={"delta.columnMapping.mode": mapping})
    [before] = data_files([str(table)])
    DeltaTable(table).delete("keywords = 'secret'")
    for pattern in (table, table.parent, table / "..", tmp_path / "*" / "a*"):
        assert sorted(read(pattern)) == [("ferry", None, 90), ("storm", "u k/%", 20)]
    assert storage.file_digest(*data_files([str(table)])) != storage.file_digest(before)
    assert len(read(before)) == 3  # a job that has started keeps its snapshot


def test_appended_rows_come_last_and_may_have_more_columns(tmp_path):
    write_deltalake(tmp_path, ROWS.drop_columns("market"))
    write_deltalake(tmp_path, ROWS.slice(0, 1), mode="append", schema_mode="merge")
    assert data_bytes(*data_files([str(tmp_path)])) == sum(file.stat().st_size for file in tmp_path.glob("*.parquet"))
    assert read(tmp_path) == [("storm", None, 20), ("secret", None, 20), ("ferry", None, 90), ("storm", "u k/%", 20)]


def test_a_deletion_vector_hides_its_rows(tmp_path):
    options = {"partition_by": ["market"], "configuration": {"delta.enableDeletionVectors": "true"}}
    write_deltalake(table := tmp_path / "my ads", ROWS.slice(0, 2), **options)
    actions = map(json.loads, (table / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    [added] = [action["add"] for action in actions if "add" in action]
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)  # a roaring bitmap that holds row 1
    words = struct.unpack(">9I", bitmap.ljust(36, b"\0"))
    inline = "".join(Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 1}
    commit(table, {"remove": {"path": added["path"], "dataChange": True}}, {"add": added | {"deletionVector": vector}})
    assert read(table) == [("storm", "u k/%", 20)]


def test_part_of_a_delta_table_is_refused(tmp_path):
    write_deltalake(tmp_path, ROWS, partition_by=["max_chars"])
    for part in (tmp_path / "max_chars=20", tmp_path / "*" / "*.parquet", next(tmp_path.glob("*/*.parquet"))):
        with pytest.raises(UsageError, match="part of a Delta table"):
            read(part)


def test_an_unknown_reader_feature_is_refused(tmp_path):
    write_deltalake(tmp_path, ROWS)
    features = {"readerFeatures": ["future"], "writerFeatures": ["future"]}
    commit(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(UsageError, match=r"cannot be read.*'future'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("mark", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_other_table_formats_are_refused(tmp_path, mark, name):
    storage.write_bytes(str(tmp_path / mark), b"{}")
    pq.write_to_dataset(ROWS, tmp_path / "data")
    for pattern in (tmp_path, tmp_path / "data"):
        with pytest.raises(UsageError, match=f"{name} tables cannot be read"):
            read(pattern)


def test_the_names_of_hive_partitions_are_columns(tmp_path):
    pq.write_to_dataset(ROWS, tmp_path, partition_cols=["market", "max_chars"])
    assert sorted(read(tmp_path)) == [("ferry", None, 90), ("secret", "u k/%", 20), ("storm", "u k/%", 20)]


def test_a_corpus_has_no_deleted_text(tmp_path):
    write_deltalake(tmp_path, pa.table({"text": ["The storm came.", "This one is deleted."]}))
    DeltaTable(tmp_path).delete("text like '%deleted%'")
    [path] = find_files([str(tmp_path)])
    records = load_task(DEFAULT_TASK, PrepareSettings(), "k2s").records(path)
    assert [record.values for record in records] == [{"text": "The storm came."}]


@pytest.mark.engines
def test_a_delta_table_in_an_object_store(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_REGION", s3["AWS_DEFAULT_REGION"])
    write_deltalake(tmp_path, ROWS)
    DeltaTable(tmp_path).delete("keywords = 'secret'")
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        storage.write_bytes(f"s3://bucket/lake/{file.relative_to(tmp_path)}", file.read_bytes())
    assert read("s3://bucket/lake") == [("storm", "u k/%", 20), ("ferry", None, 90)]
