import json

import pytest
import yaml

from keystitch import Generator
from keystitch.config.validation import merge
from keystitch.pipelines.splits import canonical
from keystitch.runtime import mlflow_client
from keystitch.workflows import answers
from support.checker import check
from support.corpora import TINY, read_jsonl, sentences, write_jsonl, write_lines
from support.stand_in import obedient, serving

WORDS = [f"w{number}" for number in range(20)]


@pytest.fixture
def distil(cli, tmp_path, chat_model):
    own = {"extends": "distil", "model": {"pretrained": chat_model}, "distil": {"held_out_rows": 3}}
    changes = {"prepare": {"validation": 2}, "train": {"max_steps": 2}, "tracking": {"enabled": False}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merge(merge(TINY, own), changes)))
    return lambda *arguments: cli("distil", *arguments, "--recipe", "tiny.yaml", "--out", "out")


def stored(tmp_path, name):
    return json.loads((tmp_path / "out" / name).read_text())


def test_no_variant_of_a_held_out_text_is_learnt(tmp_path, monkeypatch):
    texts = sentences(20)
    blank = {"error_code": None, "candidates": None, "spans": []}
    rows = [blank | {"source": f"red {n}", "text": text} for n, text in enumerate(texts)]
    rows += [blank | {"source": f"blue {n}", "text": f"<p>{text.upper()}</p>"} for n, text in enumerate(texts)]
    monkeypatch.setattr(answers, "_rows", lambda *_: iter(rows))
    answers.select("", {}, str(tmp_path), 8, 0)
    tested = {canonical(row["reference"]) for row in read_jsonl(tmp_path / answers.REQUESTS)}
    learnt = {canonical(row["text"]) for row in read_jsonl(tmp_path / answers.CORPUS)}
    assert tested and learnt == set(map(canonical, texts)) - tested


@pytest.mark.engines
def test_a_server_teaches_in_one_resumable_run(distil, tmp_path, monkeypatch):
    def write(words, prefix, body):
        """It refuses one request, and gives one text for several."""
        return "No." if words[0] == "never" else obedient(words, prefix, body)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    rows = [f"{word},{word}" for word in WORDS] + ["x,never", *(f"{name},same" for name in "abcdef")]
    write_lines(tmp_path / "in.csv", ["name,keywords", *rows])
    with serving(write, "plain") as server:
        job = ["in.csv", "--server", server.url, "--teacher", "tiny", "--template", "Describe {name}."]
        job += ["--set=server.calls_per_row=1", "--set=server.concurrency=1", "--set=distil.decode.grounded=false"]
        stopped = distil(*job, "--max-calls", 15)
        assert stopped.status == 1 and "The same command goes on" in stopped.err
        status, out, err = distil(*job, "--set=tracking.enabled=true")
        assert status == 0, err
        assert sorted(word for word in server.rows_asked() if word in WORDS) == sorted(WORDS)  # each was paid once
        paid = len(server.calls)
        assert "train: up to date" in distil(*job).err
        assert "--overwrite" in distil(*job, "--set=distil.decode.system=Be brief.").err
        assert len(server.calls) == paid

    selection, corpus = (
        stored(tmp_path, "selection/selection.json"),
        read_jsonl(tmp_path / "out/selection/corpus.jsonl"),
    )
    assert selection["read"] == len(rows) == len(corpus) + sum(selection["dropped"].values())
    assert selection["dropped"]["failed"] == 1 and selection["dropped"]["repeated"] >= 2
    assert len({row["text"] for row in corpus}) == len(corpus)
    held_out = {row["instruction"] for row in read_jsonl(tmp_path / "out/selection/held-out.jsonl")}
    assert len(held_out) == 3 and not held_out & {row["instruction"] for row in corpus}

    student, teacher, untrained = stored(tmp_path, "metrics.json")["systems"]
    assert teacher["speed"]["calls_per_row"] >= 1 and "bleu_4" not in teacher["metrics"]
    assert all(one["speed"]["cpu_seconds_per_row"] > 0 and "bleu_4" in one["metrics"] for one in (student, untrained))
    assert all(words in out for words in ("untrained", "Server calls a row", "likeness to the teacher", "1 failed"))
    request = {"keywords": ["storm"], "instruction": "Describe it."}
    check(request, Generator.load(tmp_path / "out").generate([request])[0])

    store = mlflow_client.client(f"sqlite:///{tmp_path}/out/mlflow.db")
    version = store.get_model_version_by_alias("distil", "latest-run")
    assert version.tags["keystitch.teacher"] == "tiny"
    assert version.tags["keystitch.teacher_output"] == stored(tmp_path, "teacher/_summary.json")["fingerprint"]
    parent = store.get_run(store.get_run(version.run_id).data.tags["mlflow.parentRunId"])
    stages = store.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert {"teacher", "select", "prepare", "train", "evaluate"} < {run.info.run_name for run in stages}
    assert parent.data.metrics["student.satisfaction"] == 100


def test_a_local_teacher_gives_several_texts_and_references_are_used(distil, tmp_path, random_model):
    rows = [{"keywords": [word, "ferry"], "max_words": 9, "reference": f"A {word} ferry."} for word in WORDS[:10]]
    job = [write_jsonl(tmp_path / "in.jsonl", rows), "--teacher", random_model(), "--set=distil.decode.outputs=2"]
    status, _, err = distil(*job)
    assert status == 0, err
    assert stored(tmp_path, "selection/selection.json")["read"] == 20
    assert {row["max_words"] for row in read_jsonl(tmp_path / "out/selection/held-out.jsonl")} == {9}
    assert all("bleu_4" in one["metrics"] for one in stored(tmp_path, "metrics.json")["systems"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=corpus=in.txt", "makes its own corpus"),
        ("--set=method=guided", "needs no training"),
        ("--set=decode.system=Hello", "under distil.decode"),
        ("--student=./absent", "no such folder"),
        ("--max-calls=3", "need its address"),
    ],
)
def test_a_wrong_setting_fails_before_the_teacher_answers(distil, tmp_path, option, message):
    status, _, err = distil(write_lines(tmp_path / "in.txt", WORDS), option)
    assert status == 2 and message in err and not (tmp_path / "out").exists()


def test_too_few_requests(distil, tmp_path, random_model):
    status, _, err = distil(write_lines(tmp_path / "in.txt", ["owl"] * 9), "--teacher", random_model())
    assert status == 2 and "too few to learn from" in err
