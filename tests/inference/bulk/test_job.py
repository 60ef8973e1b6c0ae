import csv
import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keystitch import Generator, UsageError
from keystitch.config.generate import GenerateSettings
from keystitch.files import outputs
from keystitch.inference.bulk import job as bulk
from keystitch.inference.bulk.shards import Shards
from keystitch.models.decoding import GenerationConfig
from support.cases import ANSWERABLE, FAILING
from support.corpora import read_jsonl, write_jsonl, write_lines

REQUESTS = [*ANSWERABLE, *(request for request, _ in FAILING if "avoids" not in request)]


@pytest.fixture
def run(tmp_path, random_model):
    def call(out, requests=None, overwrite=False, engine="local", **decode):
        requests = requests or write_jsonl(tmp_path / "requests.jsonl", REQUESTS)
        settings = GenerateSettings(engine=engine, shard_rows=7)
        decoding = GenerationConfig.choose(random_model(), None, decode)
        return bulk.generate([str(requests)], str(tmp_path / out), decoding, settings, overwrite=overwrite)

    return call


def test_a_file_has_the_rows_that_python_gives(run, tmp_path, random_model):
    summary = run("out.jsonl")
    rows, expected = read_jsonl(tmp_path / "out.jsonl"), Generator.load(random_model()).generate(REQUESTS)
    for key in ("id", "text", "spans", "error_code", "method", "model"):
        assert [row[key] for row in rows] == [row[key] for row in expected]
    assert (summary["rows"], summary["failed"]) == (len(REQUESTS), len(REQUESTS) - len(ANSWERABLE))


def test_a_folder_has_one_schema_and_a_row_index(run, tmp_path):
    run("out", outputs=2)
    table = pq.read_table(tmp_path / "out")
    assert table["row"].to_pylist() == list(range(len(REQUESTS)))
    assert table.schema.names == outputs.SCHEMA.names
    assert table["keywords"][0].as_py() == [["like"], ["basketball"]]
    assert len(table["candidates"][0]) == 2


@pytest.mark.engines
def test_ray_writes_what_one_process_does(run, tmp_path, ray_cluster):
    run("local", temperature=0.8)
    run("ray", engine="ray", temperature=0.8)
    local, ray = (pq.read_table(tmp_path / name).drop_columns("score") for name in ("local", "ray"))
    assert ray.equals(local)


def test_a_broken_job_resumes_without_redoing_shards(run, tmp_path, monkeypatch):
    run("whole.jsonl", temperature=1)
    generate, calls = Shards.generate, []

    def interrupted(self, shard, *rest):
        calls.append(shard)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        generate(self, shard, *rest)

    monkeypatch.setattr(Shards, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("out.jsonl", temperature=1)
    assert not (tmp_path / "out.jsonl").exists()
    with pytest.raises(UsageError, match="--overwrite"):
        run("out.jsonl", temperature=2)
    run("out.jsonl", temperature=1)
    run("out.jsonl", temperature=1)
    assert calls == [0, 1, 2, 2, 3, 4]
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


@pytest.mark.parametrize("out", ["out.jsonl", "out"])
def test_a_job_keeps_the_precision_that_auto_took_on_its_first_machine(run, monkeypatch, out):
    generate, taken = Shards.generate, []

    def on_machine(fastest, stop_at=None):
        def noted(self, shard, generator, *rest):
            if shard == stop_at:
                raise KeyboardInterrupt
            taken.append(generator.engine.precision)
            generate(self, shard, generator, *rest)

        def resolve(decoding, *_, **__):
            return decoding.settings.precision.replace("auto", fastest)

        monkeypatch.setattr(Shards, "generate", noted)
        monkeypatch.setattr("keystitch.inference.runner.precision.resolve", resolve)

    on_machine("bfloat16", stop_at=2)
    with pytest.raises(KeyboardInterrupt):
        run(out, precision="auto")
    on_machine("float32")
    assert run(out, precision="auto")["precision"] == "bfloat16" and taken == ["bfloat16"] * 5
    assert run(out, precision="auto", beam=1, overwrite=True)["precision"] == "float32"


def test_an_existing_output_is_never_lost_without_overwrite(run, tmp_path):
    requests = write_lines(tmp_path / "requests.txt", ["storm ferry"])
    for content in ("my notes", "edited by hand"):
        (tmp_path / "out.txt").write_text(content)
        with pytest.raises(UsageError, match="--overwrite"):
            run("out.txt", requests)
        assert (tmp_path / "out.txt").read_text() == content
        run("out.txt", requests, overwrite=True)
        assert "storm" in (tmp_path / "out.txt").read_text()
    with pytest.raises(UsageError, match="is an input"):
        run("requests.txt", requests, overwrite=True)


def test_overwriting_leaves_no_old_shard(run, tmp_path):
    run("out")
    run("out", write_lines(tmp_path / "one.txt", ["storm"]), overwrite=True)
    assert [name for name in os.listdir(tmp_path / "out") if name.startswith("part")] == ["part-000000.parquet"]


def test_a_job_resumes_under_a_release_with_another_column(run, tmp_path, monkeypatch):
    generate = Shards.generate
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "SCHEMA", outputs.SCHEMA.remove(outputs.SCHEMA.get_field_index("model")))
        patch.setattr(Shards, "generate", lambda self, shard, *rest: 1 / 0 if shard else generate(self, shard, *rest))
        run("out")
    kept = pq.read_table(tmp_path / "out")
    run("out")
    table = pq.read_table(tmp_path / "out")
    assert table.slice(0, 7).drop_columns("model").equals(kept)
    assert table["model"].null_count == 7 < len(table) == len(REQUESTS)


def test_a_bad_line_gets_an_error_row_and_duplicate_ids_stay_apart(run, tmp_path):
    lines = ['{"id": "a", "keywords": ["storm"]}', '{"keywords": ["x"', "", '{"id": "a", "keywords": ["ferry"]}']
    run("out.jsonl", write_lines(tmp_path / "requests.jsonl", lines))
    first, broken, last = read_jsonl(tmp_path / "out.jsonl")
    assert "storm" in first["text"] and "ferry" in last["text"]
    assert broken["error"].startswith("requests.jsonl, line 2: not valid JSON")


def test_csv_cells_stay_text(run, tmp_path):
    row = {"id": "=1+1", "keywords": ["@home"], "max_words": 1, "max_chars": 5, "text": "+SUM(A1)", "change": "-3.5"}
    run("out.csv", write_jsonl(tmp_path / "requests.jsonl", [row]))
    with open(tmp_path / "out.csv", newline="", encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert [row[name] for name in ("id", "text", "input_text", "change")] == ["'=1+1", "'@home", "'+SUM(A1)", "-3.5"]


def test_other_columns_keep_their_types(run, tmp_path):
    own = {"day": [datetime.date(2020, 1, 2), None], "stock": pa.array([3, 4], pa.int16())}
    pq.write_table(pa.table({"keywords": [["a"], ["b"]], **own}), tmp_path / "requests.parquet")
    run("out.parquet", tmp_path / "requests.parquet")
    assert pq.read_table(tmp_path / "out.parquet", columns=list(own)).to_pydict() == pa.table(own).to_pydict()
    assert pq.read_schema(tmp_path / "out.parquet").field("stock").type == pa.int16()
