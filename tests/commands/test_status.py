import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import keystitch
from keystitch.inference.bulk import progress
from keystitch.storage import claims
from keystitch.storage.lease import Lease
from keystitch.workflows.status import describe, read_status
from support.corpora import write_jsonl
from support.servers import wait_for
from support.stand_in import obedient, serving

ROWS = [{"keywords": ["storm"], "max_words": "few"}, *({"keywords": [word]} for word in ("rain", "ferry", "last"))]


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(progress, "_SAVE_SECONDS", 0.05)
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1.5)


def generate(tmp_path, server, **settings):
    requests = write_jsonl(tmp_path / "requests.jsonl", ROWS)
    return keystitch.generate(requests, tmp_path / "out.csv", model="tiny", server={"url": server.url, **settings})


def test_status_follows_a_job_to_its_end(cli, tmp_path):
    go_on = threading.Event()

    def write(words, prefix, body):
        if words == ["last"]:
            go_on.wait(60)
        return obedient(words, prefix, body)

    with serving(write) as server, ThreadPoolExecutor() as pool:
        job = pool.submit(generate, tmp_path, server)
        try:
            wait_for(lambda: (progress.read(f"{tmp_path}/.out.csv.keystitch") or {}).get("done") == 3)
            running = read_status(f"{tmp_path}/out.csv")
        finally:
            go_on.set()
        summary = job.result()
    assert describe(running)[:2] == ["running: 3 of 4 rows (75%)", "failed: 1 (invalid_request 1)"]
    assert running["usage"]["completion_tokens"] >= 6
    assert running["seconds_left"] == pytest.approx(1 / running["rows_per_second"])
    finished = json.loads(cli("status", "out.csv", "--json").out)
    assert (finished["state"], finished["done"], finished["usage"]) == ("finished", 4, summary["usage"])


def test_a_stopped_job_says_why_and_is_finished_once_it_has_been_resumed(cli, tmp_path):
    with serving() as server:
        with pytest.raises(keystitch.KeystitchError):
            generate(tmp_path, server, max_calls=2, concurrency=1)
        lines = cli("status", "out.csv").out
        assert lines.startswith("stopped: ") and "limit of 2 calls" in lines and "resumes it" in lines
        generate(tmp_path, server)
    assert cli("status", "out.csv").out.startswith("finished: 4 of 4 rows\nfailed: 1 (invalid_request 1)")


def test_a_killed_job_is_not_taken_for_a_running_one(tmp_path):
    claims.record(str(tmp_path), {"stage": "generate"})
    Lease(f"{tmp_path}/{claims.LEASE}", 0.2).take()  # Its holder never beats, and never lets go.
    assert read_status(str(tmp_path))["state"] == "stopped"


def test_a_stored_record_of_progress_opens():
    status = read_status(str(Path(__file__).parents[1] / "stored/v1-progress"))
    assert (status["state"], status["done"], status["errors"]) == ("stopped", 107, {"invalid_request": 13})


def test_what_is_no_output_is_refused(cli, tmp_path):
    claims.record(f"{tmp_path}/model", {"stage": "train"})
    assert cli("status", "absent.csv")[:2] == (2, "") and "keystitch train" in cli("status", "model").err
