"""A command that has lost its folder writes nothing, and saved rows are used only by the job that wrote them."""

import shutil
import signal
import subprocess
import sys
import threading

import pytest

from keystitch.evaluation.systems import read_system
from keystitch.inference.bulk import ray_driver
from keystitch.storage import fences
from keystitch.storage.lease import Lease
from support import servers
from support.corpora import write_lines
from support.stand_in import obedient, serving

WORDS = [f"w{number}" for number in range(12)]


def cheap(words, *rest):
    return "Cheap! " + obedient(words, *rest)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    write_lines(tmp_path / "in.txt", WORDS)
    with serving() as server:
        server.job = ["generate", "in.txt", "--server", server.url, "--model", "tiny", "--shard-rows", "5"]
        server.job += ["--concurrency", "1"]
        yield server


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "_lease")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_only_the_last_job_shows(out):
    assert [answer.text for answer in read_system(str(out)).answers] == [f"We saw {word}." for word in WORDS]


@pytest.mark.engines
@pytest.mark.parametrize(
    ("out", "change"), [("out", ["--avoid", "cheap", "--overwrite"]), ("out.csv", [])], ids=["other", "same"]
)
def test_a_paused_job_writes_nothing_once_another_has_its_folder(cli, server, tmp_path, out, change):
    paused = threading.Event()
    server.write = lambda words, *rest: cheap(words, *rest) if words[0] != "w0" or paused.wait(60) else ""
    script = "import keystitch.storage.claims as c, keystitch.__main__ as m; c.LEASE_SECONDS = 0.5; m.main()"
    command = [sys.executable, "-c", script, *server.job, "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        try:
            servers.wait_for(server.rows_asked, process=first)
            first.send_signal(signal.SIGSTOP)
            paused.set()
            server.write = obedient
            assert "stopped at the limit" in cli(*server.job, "--out", out, *change, "--max-calls", 8).err
            server.write, before = cheap, contents(tmp_path)
        finally:
            first.send_signal(signal.SIGCONT)
        assert "lost its lease" in first.stderr.read() and first.wait() == 1
    assert contents(tmp_path) == before
    server.write = obedient
    assert cli(*server.job, "--out", out, *change).status == 0
    assert_only_the_last_job_shows(tmp_path / out)


def test_rows_that_name_another_job_are_not_used(cli, server, tmp_path):
    """An upload that began before the takeover can arrive after it."""
    server.write = cheap
    cli(*server.job, "--out", "former", "--max-calls", 9)
    server.write = obedient
    cli(*server.job, "--out", "out", "--avoid", "cheap", "--max-calls", 3)
    for name in ("part-000000.parquet", "_work/receipts/000000.json", "_work/progress/000001.jsonl"):
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        shutil.copy(tmp_path / "former" / name, tmp_path / "out" / name)
    shutil.copy(tmp_path / "former/part-000000.parquet", tmp_path / "out/part-000002.parquet")
    status, _, err = cli(*server.job, "--out", "out", "--avoid", "cheap")
    assert status == 0 and "part-000000.parquet was written by another job" in err
    assert_only_the_last_job_shows(tmp_path / "out")


@pytest.mark.parametrize("name", ["part-000000.jsonl", "requests-000002.jsonl"])
def test_changed_work_is_made_again_without_a_second_call(cli, server, tmp_path, name):
    cli(*server.job, "--out", "out.csv", "--max-calls", 9)
    path = tmp_path / ".out.csv.keystitch/_work" / name
    path.write_bytes(path.read_bytes().replace(b"w1", b"x1"))
    assert cli(*server.job, "--out", "out.csv").status == 0 and sorted(server.rows_asked()) == sorted(WORDS)
    assert_only_the_last_job_shows(tmp_path / "out.csv")


def test_changed_progress_is_refused(cli, server, tmp_path):
    cli(*server.job, "--out", "out", "--max-calls", 4)
    path = tmp_path / "out/_work/progress/000000.jsonl"
    path.write_bytes(path.read_bytes().replace(b"We saw", b"He saw"))
    status, _, err = cli(*server.job, "--out", "out")
    assert status == 2 and "000000.jsonl: is damaged" in err


@pytest.mark.slow
@pytest.mark.engines
def test_a_ray_actor_of_a_former_owner_writes_nothing(cli, tmp_path, monkeypatch, random_model, ray_cluster):
    (former := Lease(str(tmp_path / "lease"), 600)).take()
    former.release()
    run_on_ray = ray_driver.run_on_ray

    def as_former_owner(*arguments):
        with fences.enforcing((former.fence,)):
            yield from list(run_on_ray(*arguments))

    monkeypatch.setattr(ray_driver, "run_on_ray", as_former_owner)
    requests = write_lines(tmp_path / "in.txt", ["storm"])
    status, _, err = cli("generate", requests, "--model", random_model(), "--engine", "ray", "--out", "out")
    assert status == 1 and "lost its lease" in err and not list(tmp_path.glob("out/part-*"))
