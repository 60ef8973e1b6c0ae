import json
import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from keystitch.evaluation.systems import read_system
from keystitch.files.summaries import read_summary
from keystitch.inference.bulk import shards
from support import servers
from support.stand_in import error, forgetful, obedient, serving

WORDS = [f"w{number}" for number in range(12)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "in.txt").write_text("".join(f"{word}, ferry\n" for word in WORDS))
    with serving() as server:
        server.job = ["generate", "in.txt", "--server", server.url, "--model", "tiny", "--shard-rows", 5]
        yield server


def assert_paid_once(server, out):
    assert [answer.text for answer in read_system(str(out)).answers] == [f"We saw {word} and ferry." for word in WORDS]
    assert read_summary(str(out))["usage"]["calls"] == server.answered


def test_a_recipe_names_the_server_and_the_summary_counts_its_calls(cli, server, tmp_path):
    (tmp_path / "r.yaml").write_text(f"server: {{url: '{server.url}', model: tiny, extra_body: {{top_k: 5}}}}")
    status, _, err = cli("generate", "in.txt", "--recipe", "r.yaml", "--out", "out")
    assert status == 0 and "13 calls, 130 tokens in and 39 out" in err
    assert_paid_once(server, tmp_path / "out")
    assert server.calls[-1]["top_k"] == 5
    assert cli("check", "out").status == 0
    assert "server is for `keystitch generate`" in cli("run", "r.yaml", "--out", "run").err


@pytest.mark.parametrize("out", ["out", "out.csv"])
@pytest.mark.parametrize("status", [503, 500, 429, 401, 404, 400, 402])
def test_an_outage_fails_no_row_and_the_same_command_resumes(cli, server, tmp_path, out, status):
    server.fault = lambda words, body: server.answered >= 4 and (status, {})
    stopped = cli(*server.job, "--out", out, "--concurrency", 1)
    assert stopped.status == (2 if status == 401 else 1) and (status == 401 or "3 of 12 rows are done" in stopped.err)
    assert cli(*server.job, "--out", out).status  # still down
    server.fault = lambda words, body: None
    assert cli(*server.job, "--out", out).status == 0
    assert_paid_once(server, tmp_path / out)
    assert server.answered == len(WORDS) + 2


def test_max_calls_stops_cleanly_and_wastes_no_row(cli, server, tmp_path):
    results = [cli(*server.job, "--out", "out.jsonl", "--max-calls", 5) for _ in range(3)]
    assert [result.status for result in results] == [1, 1, 0] and server.answered == 15
    assert "stopped at the limit of 5 calls. 8 of 12 rows are done" in results[1].err
    assert_paid_once(server, tmp_path / "out.jsonl")


@pytest.mark.engines
def test_a_killed_job_keeps_the_rows_that_it_has_saved(cli, server, tmp_path):
    hung = threading.Event()
    server.write = lambda words, *rest: obedient(words, *rest) if words[0] != "w3" or hung.wait(120) else ""
    script = f"import {shards.__name__} as s, keystitch.__main__ as m; s._SAVE_PAUSE = 0; m.main()"
    command = [sys.executable, "-c", script, *map(str, server.job), "--out", "out", "--concurrency", "1"]
    process = subprocess.Popen(command, start_new_session=True)
    servers.wait_for(lambda: "w3" in server.rows_asked(), process=process)
    servers.kill(process)
    hung.set()
    assert cli(*server.job, "--out", "out").status == 0
    assert Counter(server.rows_asked()) == Counter([*WORDS, "w3"])


def test_failed_rows_are_retried_alone_and_other_settings_are_another_job(cli, server, tmp_path):
    server.write = lambda words, *rest: (forgetful if words[0] == "w7" else obedient)(words, *rest)
    assert cli(*server.job, "--out", "out", "--set", "server.calls_per_row=1").status == 3
    assert "--overwrite" in cli(*server.job, "--out", "out").err
    assert cli(*server.job, "--out", "out", "--retry-failed").status == 0
    assert {word for word, count in Counter(server.rows_asked()).items() if count > 1} == {"w7"}
    assert read_summary(str(tmp_path / "out"))["usage"]["calls"] == server.answered


def test_a_sample_projects_calls_and_tokens(cli, server):
    status, out, err = cli(*server.job, "--sample", 3)
    assert status == 0 and len(out.splitlines()) == len(server.rows_asked()) == 3
    assert "All 12 would take about 12 calls, 120 tokens in and 36 out" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--model", "tinny"], "serves no model 'tinny'. Did you mean 'tiny'?"),
        (["--server", "{url}/v2"], "has no such route"),
        (["--server", "http://127.0.0.1:{port}"], "no server answers there"),
        (["--server", "127.0.0.1:8000"], "such as http://"),
        (["--server", "http://me:hunter2@127.0.0.1"], "The key goes in an environment variable"),
        (["--server", "http://hunter2@127.0.0.1"], "holds no password"),
        (["--server", "http://127.0.0.1/v1?key=hunter2"], "holds no password"),
        (["--beam", "3"], "beam needs a model's weights"),
        (["--actors", "2"], "actors is for a model's weights"),
        (["--method", "dba"], "takes no --method"),
        (["--max-calls", "9"], "needs --out"),
    ],
)
def test_a_mistake_stops_the_job_before_any_row(cli, server, change, message):
    status, _, err = cli(*server.job, *(part.format(url=server.url, port=servers.free_port()) for part in change))
    assert status == 2 and message in err and "hunter2" not in err and not server.rows_asked()


def test_there_is_no_default_address(cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert "need its address" in cli("generate", "-k", "a", "--model", "tiny", "--concurrency", 2).err
    assert not server.keys


def test_the_key_is_sent_and_is_kept_nowhere(cli, server, tmp_path, monkeypatch):
    server.key = servers.SECRET
    assert "wants a key. Put it in OPENAI_API_KEY" in cli(*server.job).err
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    refused = cli(*server.job)
    assert refused.status == 2 and "refuses the key" in refused.err and "wrong" not in refused.err
    monkeypatch.setenv("OPENAI_API_KEY", servers.SECRET)
    assert cli(*server.job, "--out", "out").status == 0
    written = [path for folder in (tmp_path, Path(os.environ["KEYSTITCH_CACHE"], "logs")) for path in folder.rglob("*")]
    assert not any(servers.SECRET.encode() in path.read_bytes() for path in written if path.is_file())


def test_a_secret_in_extra_body_is_sent_and_is_kept_nowhere(cli, server, tmp_path):
    job = [*server.job, "--out", "out", "--set", f"server.extra_body={{api_key: {servers.SECRET}, top_k: 5}}"]
    server.fault = lambda words, body: "w3" in words and error(422, f"bad input: {body['api_key']}")
    status, _, err = cli(*job)
    assert status == 3 and "bad input: ***" in err and server.calls[-1]["api_key"] == servers.SECRET
    assert not any(servers.SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "--overwrite" not in cli(*job[:-1], job[-1].replace(servers.SECRET, "rotated")).err
    assert "--overwrite" in cli(*job[:-1], job[-1].replace("top_k: 5", "top_k: 6")).err


@pytest.mark.parametrize("passed_on", [[], ["--"]])
def test_a_secret_in_extra_body_is_not_submitted(cli, server, passed_on):
    job = ["submit", "--address", server.url, "--requests", "in.txt", "--out", "out", *server.job[2:6], *passed_on]
    status, _, err = cli(*job, "--set", "server.extra_body.auth.key=hunter2")
    assert status == 2 and "holds a secret" in err and "hunter2" not in err and not server.keys


def test_the_prompt_is_shown_without_a_call(cli, server):
    assert cli(*server.job, "--show-prompt").out.endswith("Use these words: w0, ferry\n") and not server.keys


@pytest.mark.engines
def test_neither_a_server_nor_a_check_needs_torch(server, tmp_path):
    commands = [[*map(str, server.job), "--out", "out.csv"], ["check", "out.csv"]]
    script = f"""import sys; from keystitch.__main__ import run
print([run(command) for command in {json.dumps(commands)}], {{"torch", "transformers", "ray"}} & set(sys.modules))"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.endswith("[0, 0] set()\n"), result.stderr
