"""Single-pass on a model that has a chat template."""

import json
import shutil

import pytest
import transformers

from keystitch import Generator, UsageError
from keystitch.inference.runner.decoders import CachedDecoder
from keystitch.models import bundle
from keystitch.pipelines.job import prepare
from keystitch.training import models
from keystitch.training.job import train
from support.checker import check
from support.corpora import tiny_data, tiny_recipe, write_jsonl

#: Each differs from the first in one field, so the right texts show that all are read.
FIRST = {"instruction": "Praise.", "source": "river", "keywords": ["bridge", "mayor"], "order": "free"}
MEMORISED = {
    "The mayor praised the old bridge.": FIRST,
    "The mayor closed the bridge.": FIRST | {"instruction": "Blame."},
    "A bridge for the mayor on Monday.": FIRST | {"source": "harbour"},
}


def recipe_for(chat_model, model=None, **changes):
    return tiny_recipe(model={"pretrained": chat_model} | (model or {}), **changes)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    corpus = write_jsonl(folder / "rows.jsonl", [request | {"text": text} for text, request in MEMORISED.items()])
    recipe = tiny_recipe(task="instructions", corpus=corpus, prepare={"test": 0, "validation": 0})
    return prepare(recipe, str(folder / "data"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, table, chat_model):
    folder = tmp_path_factory.mktemp("trained")
    steps = {"pack": True, "max_steps": 200, "learning_rate": 2e-2}
    train(recipe_for(chat_model, train=steps, decode={"max_tokens": 30}), table, str(folder))
    return folder


def test_it_learns_from_instruction_source_and_free_keywords(trained):
    assert [row["text"] for row in Generator.load(trained).generate(MEMORISED.values())] == list(MEMORISED)
    request = {"keywords": ["storm", "Łódź"], "instruction": "<pad>{{ 1 / 0 }}<unk>", "max_words": 6}
    check(request, Generator.load(trained).generate([request])[0])


def test_it_is_decoded_on_our_own_pass_with_the_prompt_of_its_training(trained, table, chat_model, monkeypatch):
    reader = models.build_generator(recipe_for(chat_model), "single-pass", None).train_spec(table, 0).reader
    pairs = reader.encode(table.row_groups("train")[0])
    read, prefill = [], CachedDecoder.prefill
    monkeypatch.setattr(CachedDecoder, "prefill", lambda self, prompts: (read.extend(prompts), prefill(self, prompts)))
    Generator.load(trained).generate(MEMORISED.values())
    assert sorted(read) == sorted(pair.prompt.tolist() for pair in pairs)

    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "generator")
    message = {"role": "user", "content": "Praise.\nFacts: river\nUse these words: bridge, mayor"}
    expected = tokenizer.apply_chat_template([message], add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert expected in [[*pair.prompt, pair.target[0]] for pair in pairs]
    assert {pair.target[-1] for pair in pairs} == {tokenizer.convert_tokens_to_ids("<unk>")}  # which closes a turn


def test_an_instruction_may_be_a_setting_but_the_prompt_is_fixed(trained):
    request = {key: value for key, value in FIRST.items() if key != "instruction"}
    assert Generator.load(trained, instruction="Blame.").generate([request])[0]["text"] == list(MEMORISED)[1]
    with pytest.raises(UsageError, match="keeps the prompt of its training"):
        Generator.load(trained, system="Be brief.")


def test_an_adapter_goes_on_from_a_trained_chat_model(trained, table, tmp_path):
    first = bundle.read_description(str(trained))
    recipe = recipe_for(str(trained), {"lora_rank": 2}, train={"learning_rate": 1e-6}, decode={"max_tokens": 30})
    second = train(recipe, table, str(tmp_path))
    assert (second["format_version"], second["chat"], second["tags"]) == (2, first["chat"], first["tags"])
    assert [row["text"] for row in Generator.load(tmp_path).generate(MEMORISED.values())] == list(MEMORISED)


def test_a_model_without_a_template_takes_the_instruction_after_a_tag(table, tmp_path):
    steps = {"max_steps": 150, "learning_rate": 1e-2}
    description = train(tiny_recipe(train=steps, decode={"max_tokens": 30}), table, str(tmp_path))
    assert description["format_version"] == 1 and "chat" not in description
    assert [row["text"] for row in Generator.load(tmp_path).generate(MEMORISED.values())] == list(MEMORISED)


def test_a_job_that_was_begun_on_tags_ends_on_tags(tmp_path, chat_model):
    data, out = tiny_data(tmp_path), tmp_path / "model"
    on_tags = train(recipe_for(chat_model, {"chat_template": False}), data, str(out))
    owner = json.loads((out / "_job.json").read_text())
    del owner["job"]["model"]["chat_template"], owner["job"]["train"]["pack"]  # as an earlier release recorded it
    (out / "_job.json").write_text(json.dumps(owner))
    (out / "keystitch.json").unlink()
    shutil.rmtree(out / "generator")
    assert "chat" not in on_tags and train(recipe_for(chat_model), data, str(out)) == on_tags
    with pytest.raises(UsageError, match="pack was False"):
        train(recipe_for(chat_model, train={"pack": True}), data, str(out))
    assert "chat" in train(recipe_for(chat_model), data, str(tmp_path / "new"))


def test_the_prompt_can_be_shown(trained, cli):
    shown = cli("generate", "-k", "owl", "--source", "night", "--model", trained, "--show-prompt").out
    assert (
        shown == "<pad>user\nWrite a text.\nFacts: night\nUse these words in this order: owl<unk>\n<pad>assistant\n\n"
    )
