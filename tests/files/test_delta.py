import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from keystitch import KeystitchError
from keystitch.files import delta
from keystitch.storage import fences
from keystitch.storage.lease import Lost


def write(out, table):
    with delta.writing(str(out)) as file:
        pq.write_table(table, file)


def rows_of(table, version=None):
    return DeltaTable(table, version).to_pyarrow_table(engine="datafusion").to_pylist()


def test_types_and_names_that_delta_lacks_lose_no_value(tmp_path):
    columns = {
        "model": ["tiny"],
        "Model": ["XR-7"],
        "blank": pa.nulls(1),
        "stock": pa.array([200], pa.uint8()),
        "hash": pa.array([2**64 - 1], pa.uint64()),
        "opens": [datetime.time(9, 30)],
        "sizes": pa.array([[{"count": 200}]], pa.list_(pa.struct({"count": pa.uint8()}))),
    }
    write(tmp_path, pa.table(columns))
    assert rows_of(tmp_path) == [
        {"model": "tiny", "input_Model": "XR-7", "blank": None, "stock": 200, "hash": Decimal(2**64 - 1)}
        | {"opens": "09:30:00.000000", "sizes": [{"count": 200}]}
    ]


def test_a_table_keeps_its_history_partitions_and_properties(tmp_path):
    properties = {"delta.enableChangeDataFeed": "true"}
    write_deltalake(tmp_path, pa.table({"market": ["uk"], "a": [1]}), partition_by=["market"], configuration=properties)
    before, digest = DeltaTable(tmp_path).metadata(), delta.digest(str(tmp_path))
    write(tmp_path, pa.table({"market": ["us"], "text": ["Hi."]}))
    after = DeltaTable(tmp_path).metadata()
    assert (after.id, after.partition_columns, after.configuration) == (before.id, ["market"], properties)
    assert (rows_of(tmp_path), rows_of(tmp_path, 0)) == ([{"market": "us", "text": "Hi."}], [{"market": "uk", "a": 1}])
    assert delta.digest(str(tmp_path)) != digest


def test_a_table_that_refuses_the_rows_stays_as_it_was(tmp_path):
    write_deltalake(tmp_path, pa.table({"a": [1]}), configuration={"delta.appendOnly": "true"})
    with pytest.raises(KeystitchError, match=r"cannot be written.*append-only"):
        write(tmp_path, pa.table({"a": [2]}))
    assert rows_of(tmp_path) == [{"a": 1}]


def test_a_lease_that_is_lost_while_the_rows_are_written_commits_nothing(tmp_path):
    write_deltalake(tmp_path, pa.table({"a": [1]}))
    checks = []

    def fence():
        checks.append(1)
        if len(checks) > 1:
            raise Lost("lost")

    with fences.enforcing((fence,)), pytest.raises(KeystitchError, match="lost"):
        write(tmp_path, pa.table({"a": [2]}))
    assert rows_of(tmp_path) == [{"a": 1}]


def test_shards_in_a_folder_that_is_called_delta_are_no_table(tmp_path):
    (shards := tmp_path / "old.delta").mkdir()
    (shards / "_job.json").write_text(json.dumps({}))
    assert delta.is_table(str(tmp_path / "new.delta")) and not delta.is_table(str(shards))
