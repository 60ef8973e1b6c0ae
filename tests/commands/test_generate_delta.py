import json

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from keystitch.evaluation.systems import read_system
from support.stand_in import serving

PRODUCTS = pa.table({"keywords": ["storm", "ferry"], "Model": ["XR-7", None]})


@pytest.fixture
def generate(cli, tmp_path):
    write_deltalake(tmp_path / "products", PRODUCTS)
    with serving() as server:
        yield lambda *rest: cli("generate", "products", "--server", server.url, "--model", "tiny", "--out", *rest)


def texts(table):
    rows = DeltaTable(table).to_pyarrow_table(engine="datafusion").to_pylist()
    return [(row["input_Model"], row["text"]) for row in sorted(rows, key=lambda row: row["row"])]


def test_a_job_reads_one_delta_table_and_writes_another(generate, cli, tmp_path):
    assert generate("texts.delta").status == 0
    assert texts(tmp_path / "texts.delta") == [("XR-7", "We saw storm."), (None, "We saw ferry.")]
    assert "skipped" in generate("texts.delta").err and DeltaTable(tmp_path / "texts.delta").version() == 0
    assert cli("check", "texts.delta").status == 0
    assert json.loads(cli("status", "texts.delta", "--json").out)["state"] == "finished"
    assert [answer.text for answer in read_system("texts.delta").answers] == ["We saw storm.", "We saw ferry."]


def test_a_table_that_exists_is_replaced_only_when_asked(generate, tmp_path):
    write_deltalake(tmp_path / "texts", pa.table({"mine": [1]}))
    assert "--overwrite" in generate("texts").err and DeltaTable(tmp_path / "texts").version() == 0
    assert generate("texts", "--overwrite").status == 0 and len(texts(tmp_path / "texts")) == 2
    assert generate("products", "--overwrite").status == 2 and DeltaTable(tmp_path / "products").version() == 0


def test_an_update_keeps_what_was_edited_in_the_table(generate, tmp_path):
    generate("texts.delta")
    DeltaTable(tmp_path / "texts.delta").update(new_values={"text": "A storm."}, predicate="row = 0")
    write_deltalake(tmp_path / "products", pa.table({"keywords": ["rain"], "Model": ["Z"]}), mode="append")
    assert generate("texts.delta", "--update").status == 0
    assert texts(tmp_path / "texts.delta") == [("XR-7", "A storm."), (None, "We saw ferry."), ("Z", "We saw rain.")]


@pytest.mark.slow
def test_a_delta_table_is_written_to_an_object_store(generate, s3, monkeypatch):
    monkeypatch.setenv("AWS_REGION", s3["AWS_DEFAULT_REGION"])
    assert generate("s3://bucket/texts.delta").status == 0
    assert [answer.text for answer in read_system("s3://bucket/texts.delta").answers][1] == "We saw ferry."
