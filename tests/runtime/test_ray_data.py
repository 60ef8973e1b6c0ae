import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keystitch import Constraint, Generator, UsageError, Violation
from keystitch.config.generate import GenerateSettings
from keystitch.runtime import machine, ray_data
from support.stand_in import serving

pytestmark = pytest.mark.slow


class NoFerry(Constraint):
    def violations(self, text):
        return [Violation("ferry", "it names a ferry")] * ("ferry" in text)


def test_a_dataset_is_answered_by_actors_as_a_table_is_here(ray_cluster, random_model, tmp_path):
    import ray.data

    table = pa.table({"id": list("abcd"), "keywords": [["storm"], ["rain"], ["ferry"], None], "text": list("wxyz")})
    pq.write_table(table, tmp_path / "in.parquet")
    settings = {"verify": False, "max_tokens": 8, "beam": 1, "precision": "float32", "constraints": [NoFerry()]}
    generator = Generator.load(random_model(), lazy=True, **settings)
    result = generator.generate(ray.data.read_parquet(str(tmp_path / "in.parquet")), actors=1)
    rows = sorted(result.take_all(), key=lambda row: row["id"])
    assert isinstance(result, ray.data.Dataset) and "_writer" not in vars(generator)
    expected = generator.generate(table).to_pylist()
    for name in ("input_text", "text", "spans", "error_code"):
        assert [row[name] for row in rows] == [row[name] for row in expected]
    assert [row["error_code"] for row in rows] == [None, None, "search_failed", "invalid_request"]


def test_a_dataset_calls_its_server_only_when_it_is_read(ray_cluster):
    import ray.data

    with serving() as server:
        generator = Generator.load("tiny", server=server.url)
        requests = ray.data.from_items([{"keywords": ["storm"]}, {"keywords": ["rain"]}])
        result = generator.generate(requests)
        assert not server.rows_asked()
        assert sorted(row["text"] for row in result.take_all()) == ["We saw rain.", "We saw storm."]
        with pytest.raises(UsageError, match="set its concurrency"):
            generator.generate(requests, actors=2)


@pytest.mark.skipif(machine.cores() < 2, reason="needs two cores")
def test_one_file_is_spread_over_the_actors_and_they_leave_room_to_write(ray_cluster, tmp_path):
    import ray.data

    def load(device, memory_share):
        def answer(block):
            time.sleep(0.5)
            return block.append_column("process", pa.array([os.getpid()] * len(block)))

        return answer

    pq.write_table(pa.table({"number": range(20_000)}), tmp_path / "in.parquet")
    requests = ray.data.read_parquet(str(tmp_path / "in.parquet"))
    ray_data.map_blocks(requests, load, GenerateSettings(device="cpu"), ray_data.Needs()).write_parquet(
        str(tmp_path / "out")
    )
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["number"] for row in rows) == list(range(20_000))
    assert len({row["process"] for row in rows}) >= 2
