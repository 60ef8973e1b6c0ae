"""What a release has stored must open in every later one. `stored` is never regenerated; add a folder instead."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from keystitch import Generator
from keystitch.evaluation.systems import read_system
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.training.job import train
from support.checker import check


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")


def test_a_model_generates(stored):
    check({"keywords": ["storm", "ferry"]}, Generator.load(stored / "model").generate([["storm", "ferry"]])[0])


def test_a_model_reads_its_datastore(stored):
    shutil.copytree(Path(__file__).parent / "stored/v1-datastore", stored / "model", dirs_exist_ok=True)
    texts = [Generator.load(stored / "model", datastore_weight=weight).generate([["mayor"]]) for weight in (0, 1000)]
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
    [row] = Generator.load(related / task, keep_threshold=0).generate([request_])
    assert row["required_words"] and row["relations_met"] + row["relations_unmet"]
    assert all(any(word in row["text"] for word in choices) for choices in row["required_words"])


def test_graphs_train_a_new_identifier(related):
    lstm = "identifier.lstm={width: 4, hidden_width: 4, arc_width: 4}"
    recipe = load_recipe(str(related / "series.yaml"), [lstm])
    description = train(recipe, Dataset.open(str(related / "data")), str(related / "new"))
    assert description["task"] == "data-to-text" and description["companions"]["identifier"]["pairs"] > 0


def test_a_series_of_rounds_knows_its_corpus(related, cli):
    assert json.loads(cli("retrain", "series.yaml", "--json").out) == {"outcome": "unchanged", "round": 1}
