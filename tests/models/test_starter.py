import json
from pathlib import Path

import pytest

import keystitch
from keystitch.files.recipes import load_recipe
from support.checker import check

FOLDER = Path(keystitch.__file__).parent / "starter"


def test_it_is_small_and_has_its_recipes_settings():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) <= 12_000_000
    description = json.loads((FOLDER / "keystitch.json").read_text())
    assert description["decode"] == load_recipe("starter").decode_changes("single-pass")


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
