"""`make test-gpu`, with the CPU in the GPU's place."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from keystitch.config.methods import METHODS

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu.py"


@pytest.mark.engines
def test_every_method_is_checked_in_every_precision():
    result = subprocess.run([sys.executable, SCRIPT, "--device=cpu", "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    training, decoding = (json.loads(line)["rows"] for line in result.stdout.splitlines() if line.startswith("{"))
    assert {name.partition(",")[0] for name in training} >= {"single-pass", "staged", "k2s", "infill", "reseal"}
    assert set(decoding) == {f"{method}, {one}" for method in METHODS for one in ("float32", "bfloat16", "float16")}
