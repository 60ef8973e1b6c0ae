import shutil

import pytest

from keystitch import Generator, UsageError
from keystitch.models import bundle
from keystitch.models.datastore import Datastore
from keystitch.pipelines.job import prepare
from keystitch.training import loop
from keystitch.training.job import train
from support.corpora import read_jsonl, tiny_data, tiny_recipe, write_jsonl


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("trained")
    train(tiny_recipe(), data, str(folder / "model"))
    return folder / "model"


@pytest.fixture
def model(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "fit", None)  # nothing may be trained again
    return shutil.copytree(trained, tmp_path / "model")


def keep(sentences, data, model):
    return train(tiny_recipe(model={"datastore_sentences": sentences}), data, str(model))


def test_a_trained_model_gains_changes_and_loses_a_datastore(data, model):
    plain = bundle.read_description(str(model))
    few, everything = keep(10, data, model), keep(1000, data, model)
    assert len({one["fingerprint"] for one in (plain, few, everything)}) == 3
    assert keep(0, data, model) == plain and not (model / "datastore.safetensors").exists()
    assert keep(10, data, model) == few


def test_it_holds_the_training_sentences_and_no_held_out_one(data, model):
    keep(1000, data, model)
    spellings = Generator.load(model)._engine.model.layout.vocabulary.spellings
    tokens = Datastore.read(model / "datastore.safetensors").tokens.tolist()
    kept = {line.strip() for line in b"".join(spellings.get(token, b"\n") for token in tokens).decode().split("\n")}
    held_out = {row["reference"] for split in ("test", "validation") for row in read_jsonl(data.requests(split))}
    assert len(kept - {""}) == data.manifest["splits"]["train"]["examples"] and held_out and kept.isdisjoint(held_out)


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"cut")])
def test_the_same_command_mends_it(data, model, harm):
    whole = keep(1000, data, model)
    harm(model / "datastore.safetensors")
    with pytest.raises(UsageError, match="datastore"):
        Generator.load(model)
    assert keep(1000, data, model) == whole
    assert Generator.load(model).generate([["mayor"]])[0]["text"]


def test_a_method_that_cannot_use_it_is_refused_unless_it_is_compared(tmp_path):
    data, changes = tiny_data(tmp_path, method="k2s"), {"model": {"datastore_sentences": 10}}
    with pytest.raises(UsageError, match="k2s has no use for a datastore"):
        train(tiny_recipe(**changes), data, str(tmp_path / "model"))
    with pytest.raises(UsageError, match="only single-pass"):
        tiny_recipe(method="staged", compare=["k2s"], **changes)
    assert "datastore" not in train(tiny_recipe(compare=["k2s"], **changes), data, str(tmp_path / "model"))


def test_a_corpus_with_sources_is_refused(tmp_path):
    rows = [{"text": "Aromi is a pub by the river.", "source": "name: Aromi"}]
    recipe = tiny_recipe(corpus=write_jsonl(tmp_path / "rows.jsonl", rows), prepare={"test": 0, "validation": 0})
    with pytest.raises(UsageError, match="other rows' facts"):
        keep(10, prepare(recipe, str(tmp_path / "data")), tmp_path / "model")
