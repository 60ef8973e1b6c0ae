"""vLLM itself, in this interpreter. Without a GPU, that needs a build of it for CPUs."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from keystitch import Generator
from keystitch.models import backends
from support.checker import check

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not backends.installed_vllm(), reason="needs keystitch[vllm]")]

SMALL = {
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "compilation_config": {"custom_ops": ["none"]},
}
REQUESTS = [
    {"keywords": ["violin", "soup"], "starts_with": "Last week"},
    {"keywords": ["The Mill", "café"], "order": "free", "max_words": 12, "avoid": ["is"]},
]


def test_an_adapter_keeps_the_guarantee_although_the_engine_is_killed():
    generator = Generator.load("starter-chat", backend="vllm", vllm=SMALL, max_tokens=32, verify=False)
    results = generator._writer.loop.generate(
        [generator._writer.decoding.request(generator._columns.row(one, at)) for at, one in enumerate(REQUESTS)]
    )
    first = next(results)
    [core] = (child for child in psutil.Process().children() if "EngineCore" in " ".join(child.cmdline()))
    core.kill()
    assert all(isinstance(result, list) for _, result in (first, *results))
    for request, row in zip(REQUESTS, generator.generate(REQUESTS), strict=True):
        check(request, row)


def test_the_program_ends_when_its_job_is_done(tmp_path):
    (requests := tmp_path / "requests.csv").write_text("keywords\nviolin\nsoup\n")
    command = [sys.executable, "-m", "keystitch", "generate", requests, "--model=starter-chat", "--backend=vllm"]
    command += [f"--set=vllm={json.dumps(SMALL)}", f"--out={tmp_path}/texts.csv"]
    assert subprocess.run(command, timeout=900).returncode == 0


def test_the_race_has_all_four():
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks/gpu.py", "--device=cpu", "--only=race", "--json"]
    command += [f"--set=vllm.{name}={json.dumps(value)}" for name, value in SMALL.items()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [rows] = (json.loads(line)["rows"] for line in result.stdout.splitlines() if line.startswith('{"title"'))
    assert len(rows) == 4
