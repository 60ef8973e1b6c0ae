import json
import shutil

import pytest

from keystitch import Generator, RelationQuery, UsageError
from keystitch.evaluation import judges
from keystitch.models.decoding import GenerationConfig
from keystitch.models.identifiers.spacy_parser import SpacyParser
from keystitch.pipelines.job import prepare
from support import corpora, tasks

spacy = pytest.importorskip("spacy")
TEXT = "The old cat chased the dog."


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A judge's folder, whose parser has learnt the made-up treebank."""
    folder = tmp_path_factory.mktemp("spacy")
    recipe = corpora.tiny_recipe(task="dependency-placement", corpus=tasks.write_treebank(folder / "corpus"))
    judges.train(prepare(recipe, str(folder / "data")), str(folder / "judge"), 4)
    return folder / "judge"


def test_an_arc_has_a_direction_and_a_label(pipeline):
    parser = SpacyParser(spacy.load(pipeline / "pipeline"))
    cat, chased, the_dog = (8, 11), (12, 18), (19, 26)
    asked = [(chased, "nsubj", cat), (chased, "obj", cat), (cat, "nsubj", chased), (chased, "obj", the_dog)]
    assert parser.score([RelationQuery(TEXT, *one) for one in asked]) == [(1, 1), (1, 0), (0, 0), (1, 1)]
    assert {"nsubj", "obj", "amod"} <= parser.labels and "ROOT" not in parser.labels


def test_a_pipeline_guides_a_bulk_job_as_its_object_does(cli, tmp_path, chat_model, pipeline):
    rows = [{"relations": [["chased", "nsubj", "cat"]]}, {"relations": [["chased", "dobj", "dog"]]}]
    options = [
        "--model",
        chat_model,
        "--identifier",
        f"spacy:{pipeline}",
        "--set",
        "decode={max_tokens: 6, verify: false}",
    ]
    assert cli("generate", corpora.write_jsonl(tmp_path / "in.jsonl", rows), "--out", "o.jsonl", *options).status == 3
    good, bad = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert "cat" in good["text"] and len(good["relations_met"] + good["relations_unmet"]) == 1
    assert bad["error"].startswith("no label 'dobj'. The identifier knows: amod")
    generator = Generator.load(chat_model, identifier=spacy.load(pipeline / "pipeline"), max_tokens=6, verify=False)
    assert generator.generate(rows)[0]["text"] == good["text"]


def test_other_weights_make_another_job(tmp_path, chat_model, pipeline):
    def identity():
        return GenerationConfig.choose(chat_model, None, {"identifier": f"spacy:{tmp_path / 'copy'}"}).identity

    shutil.copytree(pipeline / "pipeline", tmp_path / "copy")
    before = identity()
    (tmp_path / "copy/parser/model").write_bytes(b"other")
    assert identity() != before
    with pytest.raises(UsageError, match="cannot be loaded"):
        Generator.load(chat_model, identifier=f"spacy:{tmp_path / 'copy'}")


def test_what_is_no_parser_is_named(tmp_path, chat_model):
    for identifier, cause in [
        ("spacy:en_core_web_none", "no such folder or installed package"),
        (f"spacy:{tmp_path}", "not a spaCy pipeline"),
        (spacy.blank("en"), "has no trained parser"),
    ]:
        with pytest.raises(UsageError, match=cause):
            Generator.load(chat_model, identifier=identifier)
