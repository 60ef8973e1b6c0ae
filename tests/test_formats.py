"""What a release has stored must open in every later one. `stored` is never regenerated; add a folder instead."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from keystitch import Generator
from keystitch.evaluation import judges
from keystitch.evaluation.systems import read_system
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.training.job import train
from keystitch.workflows import answers
from support.checker import check
from support.stand_in import serving


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")


def test_a_model_generates(stored):
    check(
        {"keywords": ["storm", "ferry"]},
        Generator.load(stored / "model", verify=False).generate([["storm", "ferry"]])[0],
    )


def test_a_model_reads_its_datastore(stored):
    shutil.copytree(Path(__file__).parent / "stored/v1-datastore", stored / "model", dirs_exist_ok=True)
    texts = [
        Generator.load(stored / "model", datastore_weight=weight, verify=False).generate([["mayor"]])
        for weight in (0, 1000)
    ]
    check({"keywords": ["mayor"]}, texts[1][0])
    assert texts[0][0]["text"] != texts[1][0]["text"]


def test_a_checkpoint_resumes_on_its_data_set(stored):
    expected = {
        name: weight.clone() for name, weight in load_file(stored / "model/generator/model.safetensors").items()
    }
    (stored / "model/keystitch.json").unlink()
    shutil.rmtree(stored / "model/generator")
    recipe, data = load_recipe(str(stored / "recipe.yaml")), Dataset.open(str(stored / "data"))
    assert train(recipe, data, str(stored / "model"))["training"]["steps"] == 2
    torch.testing.assert_close(load_file(stored / "model/generator/model.safetensors"), expected, rtol=0, atol=0)


def test_a_data_set_trains_a_new_model(stored):
    recipe = load_recipe(str(stored / "recipe.yaml"), ["train.max_steps=null"])
    result = train(recipe, Dataset.open(str(stored / "data")), str(stored / "new"))["training"]
    assert result["pairs"] == json.loads((stored / "data/manifest.json").read_text())["splits"]["train"]["pairs"]


def test_an_output_reads_back(stored):
    system = read_system(str(stored / "output"))
    assert len(system.answers) == system.summary["rows"] == 2
    assert [answer.problem for answer in system.answers] == [None, None]


@pytest.fixture
def related(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/v1-relations", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("task", "request_"),
    [
        ("data-to-text", {"relations": [["Dunmoor", "riverName", "Isk"]]}),
        ("fact-editing", {"relations": [["Dunmoor", "riverName", "Isk"]], "source": "Dunmoor is a town."}),
        ("summarization", {"source": "The old cat chased the dog."}),
    ],
)
def test_a_relation_model_generates_with_all_its_networks(related, task, request_):
    [row] = Generator.load(related / task, keep_threshold=0, verify=False).generate([request_])
    assert row["required_words"] and row["relations_met"] + row["relations_unmet"]
    assert all(any(word in row["text"] for word in choices) for choices in row["required_words"])


def test_graphs_train_a_new_identifier(related):
    lstm = "identifier.lstm={width: 4, hidden_width: 4, arc_width: 4}"
    recipe = load_recipe(str(related / "series.yaml"), [lstm])
    description = train(recipe, Dataset.open(str(related / "data")), str(related / "new"))
    assert description["task"] == "data-to-text" and description["companions"]["identifier"]["pairs"] > 0


def test_a_series_of_rounds_knows_its_corpus(related, cli):
    assert json.loads(cli("retrain", "series.yaml", "--json").out) == {"outcome": "unchanged", "round": 1}


WORDS = [f"w{number}" for number in range(12)]
LOCAL_JOB = ["generate", "plain.csv", "--model", "example/base", "--set", "decode.max_tokens=24"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """What 5cbf48e stored. `hub` is a cache of the model hub, which holds the tiny chat model `example/base`."""
    shutil.copytree(Path(__file__).parent / "stored/5cbf48e", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def server(released, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serving() as server:
        server.options = ["--server", server.url, "--model", "tiny"]
        yield server


def texts(out):
    return [answer.text for answer in read_system(str(out)).answers]


def outputs_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".parquet", ".csv", ".jsonl")}


@pytest.mark.parametrize("model", ["chat", "adapter"])
def test_a_chat_model_and_an_adapter_generate(released, model):
    request = {"keywords": ["storm", "ferry"], "instruction": "Report."}
    check(request, Generator.load(released / model, max_tokens=24, verify=False).generate([request])[0])


@pytest.mark.parametrize("model", ["chat", "adapter"])
def test_a_trained_chat_model_is_up_to_date(released, cli, model):
    no_report = "--set=evaluate.before_after_rows=0"
    status, _, err = cli("train", "--data", "data", "--recipe", f"{model}.yaml", "--out", model, no_report)
    assert status == 0 and "train: up to date" in err, err


def test_a_chat_models_checkpoint_resumes(released):
    expected = {name: weight.clone() for name, weight in load_file("chat/generator/model.safetensors").items()}
    (released / "chat/keystitch.json").unlink()
    shutil.rmtree("chat/generator")
    checkpoint = released / "chat/checkpoints/step-000000002/weights.safetensors"
    written = checkpoint.stat().st_mtime_ns
    train(load_recipe("chat.yaml"), Dataset.open("data"), "chat")
    torch.testing.assert_close(load_file("chat/generator/model.safetensors"), expected, rtol=0, atol=0)
    assert checkpoint.stat().st_mtime_ns == written


def test_a_data_set_of_instructions_is_up_to_date(released, cli):
    status, _, err = cli("prepare", "corpus.jsonl", "--recipe", "chat.yaml", "--out", "data")
    assert status == 0 and "prepare: up to date" in err, err


@pytest.mark.parametrize("out", ["half-served", "half-served.csv"])
def test_a_half_finished_server_job_asks_only_for_its_open_rows(released, server, cli, out):
    status, _, err = cli("generate", "plain.csv", *server.options, "--out", out)
    assert status == 0, err
    assert sorted(server.rows_asked()) == sorted(WORDS[8:])
    assert texts(released / out) == [f"We saw {word} and ferry." for word in WORDS]
    assert read_system(out).summary["usage"]["calls"] == 9 + server.answered


def test_an_unreadable_shard_without_a_checksum_is_made_again_from_its_saved_rows(released, server, cli):
    path = released / "half-served/part-000000.parquet"
    path.write_bytes(b"PAR1" + bytes(200) + path.read_bytes()[204:])
    status, _, err = cli("generate", "plain.csv", *server.options, "--out", "half-served")
    assert status == 0 and "part-000000.parquet cannot be read" in err, err
    assert sorted(server.rows_asked()) == sorted(WORDS[8:])


@pytest.mark.parametrize("out", ["half-served", "one-failed"])
def test_a_key_that_was_stored_with_a_job_is_removed_and_the_job_goes_on(released, server, cli, out):
    for path in released.glob(f"{out}/_*.json"):
        record = json.loads(path.read_text())
        settings = json.loads(record["job"]["server"]) | {"extra_body": {"api_key": "hunter2hunter2"}}
        record["job"]["server"] = json.dumps(settings, separators=(",", ":"))
        path.write_text(json.dumps(record))
    options = ["--set", "server.extra_body={api_key: hunter2hunter2}", *["--retry-failed"] * (out == "one-failed")]
    status, _, err = cli("generate", "plain.csv", *server.options, "--out", out, *options)
    assert status == 0 and "w0" not in server.rows_asked(), err
    assert not any("hunter2" in path.read_text() for path in released.glob(f"{out}/_*.json"))


def test_a_failed_row_is_retried_alone(released, server, cli):
    status, _, err = cli("generate", "plain.csv", *server.options, "--out", "one-failed", "--retry-failed")
    assert status == 0 and server.rows_asked() == ["w7"], err
    assert texts(released / "one-failed") == [f"We saw {word} and ferry." for word in WORDS]


@pytest.mark.parametrize("out", ["served", "served.csv"])
def test_a_finished_output_with_the_users_own_min_sentences_is_up_to_date(released, server, cli, out):
    before = outputs_in(released)
    command = ["generate", "requests.csv", *server.options, "--out", out]
    assert cli(*command).status == 2  # a column with a field's name is now that field, unless it is passed on
    status, _, err = cli(*command, "--column", "pass=min_sentences")
    assert status == 0 and "up to date" in err and not server.rows_asked(), err
    assert outputs_in(released) == before
    assert [answer.problem for answer in read_system(out).answers] == [None] * 12
    assert cli("check", out).status == 0


def test_a_finished_local_job_is_up_to_date(released, cli):
    status, _, err = cli(*LOCAL_JOB, "--out", "local.jsonl")
    assert status == 0 and "up to date" in err, err


def test_an_unfinished_local_job_keeps_its_texts_and_ends_as_one_table(released, cli):
    kept = texts(released / "local.jsonl")[:10]
    status, _, err = cli(*LOCAL_JOB, "--out", "half-local")
    assert status == 0, err
    table = pq.read_table("half-local")
    assert table["text"].to_pylist()[:10] == kept and table["sku"].to_pylist() == [f"A{row}" for row in range(12)]
    assert all(pq.read_schema(part).equals(table.schema) for part in Path("half-local").glob("part-*"))


def test_a_judge_parses(released):
    [arcs] = judges.load("judge")(["The old cat chased the dog"])
    assert {("chased", "nsubj", "cat"), ("chased", "obj", "dog")} <= arcs


def test_a_ballot_key_unblinds_votes(released, cli):
    with open("ballot.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    key = json.loads(Path("ballot.key.json").read_text())["items"]
    with open("votes.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"fluency": key[row["item"]]["first_is"]} for row in rows)
    fluency = json.loads(cli("ballot", "tally", "ballot.key.json", "votes.csv", "--json").out)["questions"]["fluency"]
    assert (fluency["votes"], fluency["first"]) == (12, 100)


def test_a_selection_is_not_made_again(released):
    written = (released / "selection/corpus.jsonl").stat().st_mtime_ns
    selection = answers.select("served", read_system("served").summary, "selection", 2, 0)
    assert (selection["read"], selection["kept"], selection["held_out_rows"]) == (12, 10, 2)
    assert (released / "selection/corpus.jsonl").stat().st_mtime_ns == written


def test_metrics_keep_their_names_and_values(released, cli):
    [stored] = json.loads(Path("metrics.json").read_text())["systems"]
    [now] = json.loads(cli("evaluate", "local.jsonl", "--json", "--language-model", "none").out)["systems"]
    assert stored.keys() <= now.keys() and stored["metrics"].keys() <= now["metrics"].keys()
    assert now["speed"] == stored["speed"] and now["metrics"]["mean_words"] == stored["metrics"]["mean_words"]


def test_a_released_series_of_rounds_knows_its_corpus(released, cli, monkeypatch):
    monkeypatch.chdir("retraining")
    assert json.loads(cli("retrain", "series.yaml", "--json").out) == {"outcome": "unchanged", "round": 1}
