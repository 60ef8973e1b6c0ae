import pytest

from keystitch import UsageError
from keystitch.files import dataset
from keystitch.pipelines.job import prepare
from keystitch.requests.prompts import in_words
from support.corpora import read_jsonl, sentences, tiny_recipe, write_jsonl, write_lines


def prepared(tmp_path, corpus, **settings):
    recipe = tiny_recipe(task="instructions", corpus=corpus, prepare={"test": 0, "validation": 0} | settings)
    return prepare(recipe, str(tmp_path / "data"))


def learnt(data, split="train"):
    """Each text's prompt."""
    pairs = (pair for group in data.row_groups(split) for pair in dataset.read_pairs(group))
    return {"".join(piece.text for piece in pair.target).strip(): in_words(pair.source) for pair in pairs}


def test_a_row_is_learnt_with_the_prompt_of_its_request(tmp_path):
    asked = {"instruction": "Describe it.", "source": "name: Aromi\nfood: Fast food"}
    texts = ["Fast food is sold at Aromi.", "Aromi sells nothing much.", "AROMI is a fast food place."]
    rows = [
        asked | {"keywords": ["Aromi", ["fast food", "Fast food"]], "order": "free", "reference": texts},
        {"keywords": "boots, rain", "text": "In rain you need boots."},
        {"keywords": ["a"], "order": "any", "text": "This is a bad row."},
    ]
    data = prepared(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows))
    prompts = learnt(data)
    assert prompts[texts[0]] == "Describe it.\nFacts: name: Aromi\nfood: Fast food\nUse these words: Aromi, fast food"
    assert "AROMI" in prompts[texts[2]]
    assert prompts["In rain you need boots."] == "Write a text.\nUse these words in this order: rain, boots"
    assert data.manifest["dropped"] == {"keyword_not_found": 1, "unreadable": 1}
    assert "line 3: order must be fixed or free" in data.manifest["problems"][0]


def test_a_table_without_keywords_gets_yakes(tmp_path):
    table = write_lines(tmp_path / "a.csv", ["facts,copy", "river: Isk,The bridge crosses the Isk."])
    [prompt] = learnt(prepared(tmp_path, table, source_column="facts", text_column="copy")).values()
    assert prompt == "Write a text.\nFacts: river: Isk\nUse these words in this order: Isk"


def test_all_texts_about_the_same_facts_are_held_out_together(tmp_path):
    rows = [
        {"source": f"n: {number % 20}", "keywords": ["X"], "order": "free", "text": f"X: {text}"}
        for number, text in enumerate(sentences(60))
    ]
    data = prepared(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), test=0.3)
    requests = read_jsonl(data.requests("test"))
    assert requests and all(len(row["reference"]) == 3 and row["order"] == "free" for row in requests)
    assert not set(learnt(data).values()) & set(learnt(data, "test").values())


def test_plain_text_is_no_table(tmp_path):
    with pytest.raises(UsageError, match="set task=keywords"):
        prepared(tmp_path, write_lines(tmp_path / "a.txt", sentences(5)))
