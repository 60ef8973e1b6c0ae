"""llama.cpp, vLLM and Ollama themselves. Each is found on the PATH, or in KEYSTITCH_TEST_ and its name in capitals."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from keystitch import Generator, UsageError
from support import servers
from support.checker import check

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = {"keywords": ["violin", "soup"], "starts_with": "Last week"}
#: ChatML, with a last assistant's message left open, as in Ollama's own library.
MODELFILE = '''FROM ./weights
TEMPLATE """{{- range $i, $_ := .Messages }}{{- $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ end }}{{ end }}{{ end }}"""
PARAMETER num_ctx 512
PARAMETER num_thread 1
'''


def program(name):
    variable = f"KEYSTITCH_TEST_{name.upper().replace('-', '_')}"
    return shutil.which(os.environ.get(variable, name)) or pytest.skip(f"needs {name} on the PATH, or in {variable}")


def weights():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["config.json", "*token*.json", "model.safetensors"])


def load(url, repair="auto"):
    return Generator.load(
        "tiny", server={"url": url, "repair": repair, "timeout_seconds": 900}, max_tokens=64, verify=False
    )


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    server, port = program("llama-server"), servers.free_port()
    file = os.environ.get("KEYSTITCH_TEST_GGUF") or pytest.skip("needs a chat model's file in KEYSTITCH_TEST_GGUF")
    command = [server, "-m", file, "--alias", "tiny", "--host", "127.0.0.1", "--port", port, "--offline", "-t", 1]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("llama") / "log"
    with servers.serving([*command, "-c", 2048], log, lambda: servers.answers(f"{url}/health")):
        yield url


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    command = [program("vllm"), "serve", weights(), "--served-model-name", "tiny", "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", port := servers.free_port(), "--max-model-len", 1024]
    command += ["--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}']
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("vllm") / "log"
    with servers.serving(command, log, lambda: servers.answers(f"{url}/health"), GLOO_SOCKET_IFNAME="lo", **quiet):
        yield url


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Under a home of its own, with its makers' cloud turned off, and a proxy that refuses whatever else it may ask."""
    server, folder = program("ollama"), tmp_path_factory.mktemp("ollama")
    shutil.copytree(weights(), folder / "weights")
    Path(folder, "Modelfile").write_text(MODELFILE)
    url, nowhere = (f"http://127.0.0.1:{servers.free_port()}" for _ in range(2))
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": url}
    own |= {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": nowhere}
    with servers.serving([server, "serve"], folder / "log", lambda: servers.answers(url), **own):
        subprocess.run([server, "create", "tiny"], cwd=folder, env=os.environ | own, check=True, capture_output=True)
        yield url


@pytest.mark.parametrize("repair", ["auto", "prefix", "completions", "grammar"])
@pytest.mark.parametrize("server", ["llama_cpp", "vllm", "ollama"])
def test_each_repair_keeps_the_guarantee_or_is_refused(request, server, repair):
    url = request.getfixturevalue(server)
    if server == "ollama" and repair in ("completions", "grammar"):
        with pytest.raises(UsageError, match="did not pass the probe"):
            load(url, repair)
        return
    [row] = load(url, repair).generate([REQUEST])
    check(REQUEST, row)
    assert row["score"] < 0 and row["text"].count("Last week") == 1


@pytest.mark.parametrize("edges", [{}, {"starts_with": "Today"}])
@pytest.mark.parametrize("server", ["vllm", "ollama"])
def test_a_prompt_that_overflows_the_context_fails_its_row(request, server, edges):
    [row] = load(request.getfixturevalue(server)).generate([{"keywords": ["soup"], "source": "hot " * 1100, **edges}])
    assert row["error_code"] == "unsupported" and "context" in row["error"]
