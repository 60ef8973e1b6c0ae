"""Whole runs, with MLflow."""

import json
import os
import signal
import time

import pandas
import psutil
import pytest
import yaml

from keystitch import Generator
from keystitch.config.validation import merge
from keystitch.runtime import mlflow_client
from support.corpora import TINY, sentences, write_lines

pytestmark = pytest.mark.engines
STAGES = ("prepare", "train", "generate", "evaluate")


def write_recipe(folder, **changes):
    content = merge(TINY, {"name": "tiny", "corpus": write_lines(folder / "corpus.txt", sentences(120)), **changes})
    (folder / "tiny.yaml").write_text(yaml.safe_dump(content))


def children(store, parent):
    runs = store.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    return {run.info.run_name: run for run in runs}


def first_run(uri):
    store = mlflow_client.client(uri)
    experiment = store.get_experiment_by_name("keystitch").experiment_id
    return store, store.search_runs([experiment], "run_name = 'tiny'", order_by=["start_time ASC"])[0]


def test_the_main_job(cli, tmp_path, monkeypatch, ray_cluster):
    write_recipe(tmp_path, method="staged", train={"engine": "ray"}, generate={"engine": "ray"})
    status, out, err = cli("run", "tiny.yaml", "--out", "run")
    assert status == 0, err
    assert "Samples (staged)" in out and "BLEU-4" in out and "mlflow ui --backend-store-uri sqlite:///" in out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["systems"][0]["metrics"]["satisfaction"] == 100

    uri = f"sqlite:///{tmp_path}/run/mlflow.db"
    store, parent = first_run(uri)
    stages = children(store, parent)
    fingerprint = json.loads((tmp_path / "run/data/manifest.json").read_text())["fingerprint"]
    assert {name: run.data.params["data_fingerprint"] for name, run in stages.items()} == dict.fromkeys(
        STAGES, fingerprint
    )
    assert {run.info.status for run in (parent, *stages.values())} == {"FINISHED"}
    assert [point.step for point in store.get_metric_history(stages["train"].info.run_id, "validation_loss")] == [0, 6]
    assert stages["generate"].data.metrics["rows_per_second"] > 0
    assert "report.html" in [file.path for file in store.list_artifacts(stages["evaluate"].info.run_id)]

    def inputs(stage):
        return {one.tags[0].value: one.dataset.digest for one in stages[stage].inputs.dataset_inputs}

    assert inputs("train")["training"] == inputs("prepare")["prepared"] == fingerprint
    [logged] = store.search_logged_models([parent.info.experiment_id])
    assert (logged.source_run_id, logged.params["train.max_steps"]) == (stages["train"].info.run_id, "6")
    assert {metric.key: metric.dataset_digest for metric in logged.metrics}["best_validation_loss"] == fingerprint
    generating = store.get_run(stages["generate"].info.run_id)
    assert [one.model_id for one in generating.inputs.model_inputs] == [logged.model_id]

    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    [expected] = Generator.load(tmp_path / "run").generate([["storm"]])
    assert Generator.load("models:/tiny@latest-run").generate([["storm"]])[0]["text"] == expected["text"]
    frame = mlflow.pyfunc.load_model("models:/tiny@latest-run").predict(pandas.DataFrame({"keywords": [["storm"]]}))
    assert mlflow.models.get_model_info(logged.model_uri).model_id == logged.model_id
    assert list(frame["text"]) == [expected["text"]]
    assert "absent" in cli("generate", "-k", "a", "--model", "models:/tiny@absent").err


def test_a_change_redoes_only_the_stages_that_it_affects(cli, tmp_path):
    write_recipe(tmp_path, tracking={"enabled": False})
    changes = []

    def redone(*change):
        changes.extend(change)
        status, _, err = cli("run", "tiny.yaml", "--out", "run", *(f"--set={change}" for change in changes))
        assert status == 0, err
        return tuple(stage for stage in STAGES if f"{stage}: up to date" not in err)

    assert redone() == STAGES
    assert redone("generate.batch_size=2") == ()
    assert redone("evaluate.bootstrap_samples=9") == STAGES[3:]
    assert redone("decode.beam=1") == STAGES[2:]
    assert json.loads((tmp_path / "run/model/keystitch.json").read_text())["decode"]["beam"] == 1
    assert redone("train.max_steps=3") == STAGES[1:]
    write_lines(tmp_path / "corpus.txt", sentences(121))
    assert redone() == STAGES


def test_a_comparison_has_sibling_runs(cli, tmp_path):
    write_recipe(tmp_path, compare=["k2s", "dba"], by_method={"dba": {"decode": {"beam": 3}}})
    status, out, err = cli("run", "tiny.yaml", "--out", "run")
    assert status == 0, err
    assert "references" in out and "paired bootstrap" in out and "Words a second" in out
    store, parent = first_run(f"sqlite:///{tmp_path}/run/mlflow.db")
    siblings = children(store, parent)
    assert siblings.keys() == {"single-pass", "k2s", "dba"}
    assert siblings["k2s"].data.metrics["satisfaction"] < siblings["dba"].data.metrics["satisfaction"] == 100
    plain, forced = (children(store, siblings[name])["generate"].data.params for name in ("k2s", "dba"))
    assert plain["model"] == forced["model"]
    assert (plain["decode.beam"], forced["decode.beam"]) == ("2", "3")


def stop_once_there_is(pattern, folder, process, send):
    """Stops `process` in mid-work, and checks that it says so and takes its children with it."""
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.2)
    started = psutil.Process(process.pid).children(recursive=True)
    send()
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130 and "The same command resumes" in err and "Traceback" not in err
    _, alive = psutil.wait_procs(started, timeout=10)
    assert len(started) > 3 and not [left for left in alive if left.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_ctrl_c_in_training_leaves_no_process(program, tmp_path):
    train = {"engine": "ray", "max_steps": 100_000, "epochs": 1e6, "checkpoint_every_steps": 5}
    write_recipe(tmp_path, train=train, tracking={"enabled": False})
    process = program("run", "tiny.yaml", "--out", "run")
    checkpoint = "run/model/checkpoints/step-*/state.json"
    stop_once_there_is(checkpoint, tmp_path, process, lambda: os.killpg(process.pid, signal.SIGINT))


@pytest.mark.slow
def test_a_schedulers_stop_in_generating_leaves_no_process(program, tmp_path, random_model):
    requests = write_lines(tmp_path / "requests.txt", ["storm ferry"] * 20_000)
    process = program(
        "generate", requests, "--out", "out", "--model", random_model(), "--actors", 1, "--shard-rows", 100
    )
    stop_once_there_is("out/part-*.parquet", tmp_path, process, process.terminate)
