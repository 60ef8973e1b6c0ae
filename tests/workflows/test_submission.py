"""Jobs on a cluster: two Ray nodes, an S3 server and an MLflow server, all on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from keystitch import storage
from keystitch.config.validation import merge
from keystitch.files import spool
from keystitch.runtime import credentials, mlflow_client
from keystitch.workflows import submission
from support import servers
from support.corpora import TINY, sentences, write_lines
from support.servers import SECRET, wait_for

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:p@ss@db/x and http://a/b@c", "postgresql://me:***@db/x and http://a/b@c"),
        ("https://h/a?X-Amz-Signature=abc&x=1&sig=def", "https://h/a?X-Amz-Signature=***&x=1&sig=***"),
        ("['--s3_secret_access_key=abc', '--max_tokens=3']", "['--s3_secret_access_key=***', '--max_tokens=3']"),
        (f"refused {SECRET}", "refused ***"),
    ],
)
def test_secrets_are_hidden(monkeypatch, text, shown):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert credentials.hidden(text) == shown


def test_a_job_installs_its_extras_but_never_another_ray():
    names = " ".join(submission.requirements({"s3"}))
    assert "torch>=" in names and "s3fs" in names and "ray" not in names and "spacy" not in names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no Ray cluster answers there"),
        (["--set=tracking.uri=sqlite:///a.db"], "a cluster cannot reach this store"),
        ([f"--set=tracking.uri=http://me:{SECRET}@127.0.0.1:1"], "holds a secret"),
        (["--env", f"AWS_SECRET_ACCESS_KEY={SECRET}"], "Set it on the cluster"),
        (["--", "--s3_secret_access_key", SECRET], "holds a secret"),
        (["--stage=generate"], "give --requests"),
    ],
)
def test_what_cannot_work_is_refused(cli, arguments, message):
    address = f"http://127.0.0.1:{servers.free_port()}"
    status, _, err = cli("submit", "laptop", "--address", address, "--out=out", "--set=corpus=a.txt", *arguments)
    assert status == 2 and message in err and SECRET not in err


@pytest.mark.engines
def test_every_stage_works_on_an_object_store(cli, tmp_path, s3):
    storage.write_bytes("s3://bucket/alone/corpus/a.txt", "\n".join(sentences(120)).encode())
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(TINY, {"corpus": "s3://bucket/alone/corpus/*.txt"})))
    arguments = ["run", "tiny.yaml", "--set=tracking.enabled=false", "--out"]
    assert cli(*arguments, "s3://bucket/alone/run").status == 0
    assert cli(*arguments, "s3://bucket/alone/run").err.count("up to date") == 4
    assert "storm" in cli("generate", "-k", "storm", "--model", "s3://bucket/alone/run").out
    status, _, err = cli(*arguments, "s3://absent/run")
    assert status and "s3://absent/run" in err and "bucket does not exist" in err


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs the program from a wheel, which is marked so that a job shows which copy it has run."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "checkout-index", "--all", f"--prefix={folder}/source/"], cwd=ROOT, check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site", folder / "source"],
        check=True,
    )
    init = folder / "site/keystitch/__init__.py"
    init.write_text(init.read_text().replace('__version__ = "', '__version__ = "99'))

    def call(*arguments):
        command, variables = (
            [sys.executable, "-m", "keystitch", *map(str, arguments)],
            {"PYTHONPATH": str(folder / "site")},
        )
        return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)

    return call


@pytest.mark.slow
def test_a_run_and_a_bulk_job_from_a_wheel_on_two_nodes(site, installed):
    submit = ["submit", site.folder / "remote.yaml", "--address", site.address]
    run = installed(*submit, "--out", "s3://bucket/run", "--set=train={engine: ray, workers: 2}")
    assert run.returncode == 0 and "BLEU-4" in run.stdout, run.stdout + run.stderr
    description = storage.read_json("s3://bucket/run/model/keystitch.json")
    assert description["training"]["nodes"] == 2 and description["keystitch_version"].startswith("99")
    assert len(list(Path(site.scratch).glob("*/session_latest/runtime_resources/pip/**/openpyxl"))) == 2

    for name in "abc":
        storage.write_bytes(f"s3://bucket/requests/{name}.txt", f"{name} storm\n".encode() * 20)
    bulk = [*submit, "--no-install", "--requests", "s3://bucket/requests/*.txt", "--model", "models:/remote@latest-run"]
    generated = installed(*bulk, "--actors", 2, "--out", "s3://bucket/texts.jsonl", "--", "--shard-rows", 10)
    assert generated.returncode == 0, generated.stdout + generated.stderr
    rows = list(spool.read("s3://bucket/texts.jsonl"))
    assert [row["keywords"][0] for row in rows] == sorted("abc" * 20)
    assert all("storm" in row["text"] and row["model"].startswith("models:/remote/1#") for row in rows)

    store = mlflow_client.client(site.tracking)
    runs = store.search_runs([store.get_experiment_by_name("keystitch").experiment_id])
    assert {"prepare", "train", "generate", "evaluate"} < {run.info.run_name for run in runs}
    logs = [
        *Path(site.scratch).glob("*/session_latest/logs/*.*"),
        *site.folder.glob("*.*"),
        *Path(os.environ["KEYSTITCH_CACHE"]).glob("logs/*"),
    ]
    bucket = storage.filesystem("s3://bucket")
    stored = map(bucket.cat_file, bucket.find("bucket"))
    everything = b"".join([*(path.read_bytes() for path in logs if path.is_file()), *stored])
    assert [secret.encode() in everything for secret in (SECRET, os.environ["RAY_AUTH_TOKEN"])] == [False, False]


@pytest.mark.slow
def test_a_job_is_watched_and_stopped(site, cli):
    endless = "--set=train={max_steps: 1000000, epochs: 1000000, checkpoint_every_steps: 20}"
    at = ["--address", site.address]
    job = cli(
        "submit", site.folder / "remote.yaml", *at, "--out=s3://bucket/long", endless, "--no-install", "--detach"
    ).out.strip()
    wait_for(lambda: "train:" in cli("job", "logs", job, *at).out)
    assert f"{job}  running" in cli("job", "status", *at).out
    assert cli("job", "stop", job, *at).out == f"{job}  stopped\n"
    assert json.loads(cli("job", "status", job, "--json", *at).out)["ended"]
    assert cli("job", "logs", job, "--follow", *at).status == 1 and cli("job", "status", "absent", *at).status == 2


@pytest.mark.slow
def test_a_round_of_retraining_is_submitted(site, cli):
    arguments = ["submit", site.folder / "remote.yaml", "--stage=retrain", "--address", site.address, "--no-install"]
    status, out, err = cli(
        *arguments, "--out=s3://bucket/series", "--set=name=series", "--set=retrain.held_out_share=0.1"
    )
    assert status == 0 and "promoted: version 1 of series" in out, out + err


@pytest.mark.slow
def test_a_wrong_setting_is_found_before_the_job_starts(site, cli, program, monkeypatch):
    def refusal(*arguments):
        status, out, err = cli(
            "submit",
            site.folder / "remote.yaml",
            "--address",
            site.address,
            "--no-install",
            "--out=s3://bucket/x",
            *arguments,
        )
        assert status == 2
        return out + err

    before = cli("job", "status", "--address", site.address).out
    assert "needs 4 GPUs, and the cluster has 0" in refusal("--set=train={engine: ray, workers: 4, device: cuda}")
    assert "bucket does not exist" in refusal("--out=s3://absent/x")
    assert "no such file" in refusal("--set=corpus=s3://bucket/absent.txt")
    assert "MLflow cannot be used there" in refusal(f"--set=tracking.uri=http://127.0.0.1:{servers.free_port()}")
    assert cli("job", "status", "--address", site.address).out == before
    assert "the store cannot be used" in refusal("--env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another-token")
    assert "wants its token" in program("job", "status", "--address", site.address).communicate()[1]


@pytest.mark.slow
def test_prepare_goes_through_beams_job_service_to_workers_in_other_processes(cli, tmp_path, s3):
    corpus, jobs, workers = write_lines(tmp_path / "a.txt", sentences(1200)), servers.free_port(), servers.free_port()
    service = [sys.executable, "-m", "apache_beam.runners.portability.local_job_service_main", "--port", jobs]
    pool = [sys.executable, "-m", "apache_beam.runners.worker.worker_pool_main", "--service_port", workers]
    options = ["--runner=PortableRunner", f"--job_endpoint=127.0.0.1:{jobs}", "--environment_type=EXTERNAL"]
    arguments = [
        "prepare",
        corpus,
        "--out=s3://bucket/portable",
        "--",
        *options,
        f"--environment_config=127.0.0.1:{workers}",
    ]
    assert "no job service answers" in cli(*arguments).err
    with (
        servers.serving(service, tmp_path / "service.log", lambda: servers.listens(jobs)),
        servers.serving(pool, tmp_path / "pool.log", lambda: servers.listens(workers)),
    ):
        status, _, err = cli(*arguments)
    assert status == 0 and "sdk_worker" in (tmp_path / "pool.log").read_text(), err
    assert cli("prepare", corpus, "--out=local").status == 0
    for name in ("manifest.json", "train/train-00001.parquet"):
        assert storage.read_bytes(f"s3://bucket/portable/{name}") == (tmp_path / "local" / name).read_bytes()
