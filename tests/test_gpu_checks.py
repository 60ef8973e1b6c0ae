"""`make test-gpu`, with the CPU in the GPU's place."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from keystitch.config.methods import METHODS
from support import fake_vllm

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu.py"


@pytest.mark.engines
def test_every_method_is_checked_in_every_precision():
    result = subprocess.run(
        [sys.executable, SCRIPT, "--device=cpu", "--only=checks", "--json"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    training, decoding = (json.loads(line)["rows"] for line in result.stdout.splitlines() if line.startswith("{"))
    assert {name.partition(",")[0] for name in training} >= {"single-pass", "staged", "k2s", "infill", "reseal"}
    assert set(decoding) == {f"{method}, {one}" for method in METHODS for one in ("float32", "bfloat16", "float16")}


def test_the_race_has_all_four_on_a_stand_in_for_vllm(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPT.parents[1])
    from benchmarks import backend_race, gpu

    folder = backend_race.save_model(tmp_path, gpu.SCALES["cpu"].race)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    after = functools.cache(lambda token: model(torch.tensor([[token]])).logits[0, 0].numpy())
    vllm = fake_vllm.install(monkeypatch, lambda tokens: after(tokens[-1]))
    plain, _, steered, own = backend_race.race(folder, "cpu", 4, {}).values()
    assert (plain["satisfied %"], steered["satisfied %"], own["satisfied %"]) == (0, 100, 100)
    assert plain["tokens written"] == steered["tokens written"] == 18
    assert sum(bool(call.structured_outputs) for call in vllm.calls) == 4
