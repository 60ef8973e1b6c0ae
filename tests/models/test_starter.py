import json
from pathlib import Path

import pytest

import keystitch
from keystitch.files.recipes import load_recipe
from keystitch.models import loading
from support.checker import check

PACKAGE = Path(keystitch.__file__).parent


@pytest.mark.parametrize("name", ["starter", "starter-chat"])
def test_it_is_small_and_has_its_recipes_settings(name):
    assert sum(path.stat().st_size for path in (PACKAGE / name).rglob("*") if path.is_file()) <= 12_000_000
    description = json.loads((PACKAGE / name / "keystitch.json").read_text())
    assert description["decode"] == load_recipe(name).decode_changes("single-pass")


def test_a_users_folder_comes_before_the_chat_starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert loading.resolve("starter-chat").folder == PACKAGE / "starter-chat"
    (tmp_path / "starter-chat").mkdir()
    (tmp_path / "starter-chat/config.json").write_text("{}")
    assert loading.resolve("starter-chat").folder == tmp_path / "starter-chat"


@pytest.mark.hub
def test_the_chat_starter_writes_from_a_source():
    request = {"keywords": ["Aromi"], "instruction": "Describe the place."}
    requests = [request | {"source": f"name: Aromi; food: {food}"} for food in ("Italian", "Chinese")]
    italian, chinese = keystitch.Generator.load("starter-chat").generate(requests)
    check(request, italian)
    assert "Italian" in italian["text"] and "Chinese" in chinese["text"]


@pytest.mark.hub
def test_it_writes_whole_sentences():
    requests = [
        {"keywords": ["storm", "ferry", "cancelled"]},
        {"keywords": ["library"]},
        {"keywords": ["council", "Tuesday", "plan", "homes", "river", "flood", "residents", "appeal"]},
        {"keywords": ["interest rates", "for the first time"]},
        {"keywords": ["boots", "sale"], "max_chars": 45},
        {"keywords": ["tea", "evening"], "min_words": 8, "max_words": 10},
    ]
    for request, row in zip(requests, keystitch.Generator.load("starter").generate(requests), strict=True):
        check(request, row)
        assert row["text"].lstrip('"“')[0].isupper() and row["text"].rstrip('"”')[-1] in ".!?"
        assert len(" ".join(request["keywords"]).split()) < len(row["text"].split()) < 60


@pytest.mark.hub
def test_its_samples_do_not_ramble_on_in_search_of_a_keyword():
    requests = [["suburban", "cheating", "rules", "letter"], ["January", "Ben", "European", "Economics"]] * 4
    rows = keystitch.Generator.load("starter", temperature=0.8).generate(requests)
    assert len({row["text"] for row in rows}) == len(rows)
    assert sum(len(row["text"].split()) for row in rows) < 30 * len(rows)


@pytest.mark.hub
def test_it_goes_on_to_a_second_sentence_when_asked():
    request = {"keywords": ["storm", "ferry"], "min_sentences": 2, "max_sentences": 2, "starts_with": "On Monday"}
    [row] = keystitch.Generator.load("starter").generate([request])
    check(request, row)
    assert row["text"].count(". ") == 1
