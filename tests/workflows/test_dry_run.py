"""The checks before a run, and the dry run's estimate."""

import gzip
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from keystitch import UsageError, api
from keystitch.config.validation import merge
from keystitch.pipelines import sampling
from keystitch.pipelines.job import prepare
from keystitch.runtime.cluster import Resources
from keystitch.training import trial
from keystitch.workflows import dry_run, preflight
from keystitch.workflows.resources import check_resources
from support.corpora import TINY, sentences, tiny_recipe, write_jsonl, write_lines
from support.servers import free_port

UNTRACKED = {"tracking": {"enabled": False}}


@pytest.fixture
def folder(tmp_path):
    write_lines(tmp_path / "corpus.txt", sentences(120))
    write_lines(tmp_path / "table.csv", ["id,body", "1,The mayor opened the bridge."])
    write_jsonl(tmp_path / "rows.jsonl", [{"body": text} for text in sentences(3)])
    (tmp_path / "pickled").mkdir()
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(TINY, {"corpus": "corpus.txt"})))
    return tmp_path


def listing(folder):
    return sorted(path for path in folder.rglob("*") if path.parent.name != "_lease")


@pytest.mark.parametrize("dry", [["--dry-run"], []])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set=corpus=absent.txt"], "absent.txt: no such file"),
        (["--set=corpus=table.csv"], "no 'text' column (found: id, body)"),
        (["--set=corpus=rows.jsonl"], "rows.jsonl, line 1: no 'text' column"),
        (["--set=model.pretrained=./pickled"], "so it is not a model"),
        (["--set=model.lora_rank=4"], "an adapter needs model.pretrained"),
        (["--set=decode.top_p=0.5"], "give a temperature too"),
        (["--set=decode.words_per_keyword=5"], "needs a model trained with length hints"),
        (["--set=generate.requests=table.csv"], "no keywords column"),
        (["--set=generate.gpus=99"], "the job needs 99 GPUs, and this machine has"),
        (["--set=train={precision: float16, device: cpu}"], "float16 needs a GPU"),
        (["--out=corpus.txt/run"], "corpus.txt: is a file"),
    ],
)
def test_a_failed_check_names_its_cause_before_anything_is_written(cli, folder, dry, options, cause):
    before = listing(folder)
    status, _, err = cli("run", "tiny.yaml", "--out=new/run", *options, *dry)
    assert status == 2 and cause in err, err
    assert listing(folder) == before


@pytest.mark.engines
def test_an_mlflow_that_does_not_answer_fails_the_check(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(UsageError, match="MLflow cannot be used there"):
        preflight.check_tracking(tiny_recipe(tracking={"uri": f"http://127.0.0.1:{free_port()}"}))


def test_a_cluster_needs_the_gpus_unless_it_grows():
    two, eight = Resources.of([{"CPU": 4, "GPU": 1}] * 2), {"engine": "ray", "workers": 8}
    with pytest.raises(UsageError, match=r"needs 8 GPUs, and the cluster has 2\. If it grows"):
        check_resources(tiny_recipe(train=eight), two)
    with pytest.raises(UsageError, match="needs 1 CPU,"):
        check_resources(tiny_recipe(), Resources.of([{}]))
    check_resources(tiny_recipe(train=eight, ray_autoscaling=True), two)
    check_resources(tiny_recipe(train=eight | {"device": "cpu"}), two)
    check_resources(tiny_recipe(train=eight), two, trains=False)


def test_finished_work_is_not_replaced_by_a_job_that_cannot_start(cli, folder, monkeypatch, random_model):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    run, untracked = ["run", "tiny.yaml", "--out=run"], "--set=tracking.enabled=false"
    assert cli(*run, untracked)[0] == 0
    before, on_gpu, longer = listing(folder), "--set=train.device=cuda", "--set=train.max_steps=7"
    requests, own = "run/data/test.requests.jsonl", ["--recipe=tiny.yaml", "--overwrite"]
    unpackable = f"--set=model.pretrained={random_model('t5', None)}"
    for command in (
        [*run, on_gpu, longer],
        [*run, on_gpu, longer, "--dry-run"],
        [*run, on_gpu, "--set=prepare.test=9"],
        ["train", "--data=run/data", "--out=run/model", *own, on_gpu, longer],
        ["train", "--data=run/data", "--out=run/model", *own, unpackable, "--set=train.pack=true"],
        ["generate", requests, "--model=run/model", "--out=run/output", *own, "--gpus=2", "--max-words=50"],
        ["prepare", "corpus.txt", "--out=run/data", *own, "--set=prepare.test=9", "--", "--direct_num_wokers=2"],
    ):
        status, _, err = cli(command[0], untracked, *command[1:])
        assert status == 2 and re.search("this machine has 0|Beam has no such option|cannot be packed", err), err
        assert listing(folder) == before, command
    status, _, err = cli(*run, untracked, on_gpu)
    assert status == 0 and "train: up to date" in err, err


def test_a_dry_run_writes_nothing(cli, folder):
    before = listing(folder)
    status, out, err = cli("run", "tiny.yaml", "--out=new/run", "--set=tracking.uri=sqlite:///new.db", "--dry-run")
    assert status == 0 and "120 read, 104 to train on, 8 to validate, 8 to test" in out and "in 6 steps" in out, err
    assert listing(folder) == before


def test_the_steps_and_tokens_are_those_of_the_run(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", sentences(300))
    recipe = tiny_recipe(corpus=corpus, train={"max_steps": None, "epochs": 1}, **UNTRACKED)
    found = dry_run.dry_run(recipe, "run", str(tmp_path / "run"))
    result = api.train(prepare(recipe, str(tmp_path / "data")), tmp_path / "model", recipe=recipe)
    history = json.loads((tmp_path / "model/history.json").read_text())["points"]
    assert found.steps == pytest.approx(history[-1]["step"], abs=1)
    assert found.rows["train"] == result.description["training"]["pairs"]
    assert 0.5 < found.tokens / (found.steps * recipe.train.batch_tokens) < 2


def test_a_large_model_is_not_loaded_and_sharding_lowers_its_memory(tmp_path, random_model, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_PARAMETERS", 1)
    monkeypatch.delattr(trial.models, "build_generator")
    corpus, gpus = write_lines(tmp_path / "a.txt", sentences(120)), Resources.of([{"CPU": 8, "GPU": 8}])

    def estimate(sharding, on):
        train = {"engine": "ray", "workers": 8, "sharding": sharding}
        recipe = tiny_recipe(corpus=corpus, model={"pretrained": random_model("marian", None)}, train=train)
        return dry_run.dry_run(recipe, "run", str(tmp_path / "run"), on=on)

    plain, sharded = estimate("none", None), estimate("fsdp", gpus)
    assert all(plain.seconds.values()) and "too large to try" in plain.notes[0]
    assert sharded.memory_bytes < plain.memory_bytes


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet"])
def test_a_corpus_is_projected_from_its_start(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sampling, "_FILE_RECORDS", 300)
    monkeypatch.setattr(sampling, "_BUILT", {"test": 8, "validation": 8, "train": 50})
    lines = random.Random(0).sample([*sentences(1200), *["Too short."] * 400], 1600)
    if name.endswith("parquet"):
        pq.write_table(pa.table({"text": lines}), tmp_path / name)
    else:
        (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)("\n".join(lines).encode()))
    recipe = tiny_recipe(corpus=str(tmp_path / name), prepare={"test": 0.1, "validation": 30})
    found = sampling.project(recipe, str(tmp_path / "sample"))
    assert found.sample.manifest["read"] == 300 and not found.is_whole
    assert found.read == pytest.approx(1600, rel=0.01)
    assert found.texts == pytest.approx({"test": 120, "validation": 30, "train": 1050}, rel=0.1)


def test_a_corpus_that_prepare_would_refuse_fails_the_dry_run(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", [*sentences(40), *["Too short."] * 100])
    with pytest.raises(UsageError, match="71% of the corpus cannot be used"):
        dry_run.dry_run(tiny_recipe(corpus=corpus), "run", str(tmp_path / "run"))


def test_a_dry_run_of_retraining_starts_no_series(cli, folder):
    status, out, err = cli("retrain", "tiny.yaml", "--set=retrain.held_out_share=0.1", "--dry-run", "--json")
    assert status == 0 and json.loads(out)["rows"]["test"] == 12, err
    assert not (folder / "runs").exists()
