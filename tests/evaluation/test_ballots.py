import csv
import json

import numpy as np
import pytest

from keystitch.evaluation.ballots import QUESTIONS, fleiss_kappa
from support.corpora import write_jsonl


@pytest.fixture
def sheet(cli, tmp_path):
    for name, word in (("ours", "Good"), ("theirs", "Poor")):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"keywords": [n], "text": f"{word} {n}"} for n in range(10)])
    assert cli("ballot", "export", "ours.jsonl", "theirs.jsonl", "--out", "sheet.csv").status == 0
    with open(tmp_path / "sheet.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(path, sheet, vote):
    with open(path, "w", encoding="utf-16", newline="") as file:
        writer = csv.DictWriter(file, list(sheet[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | vote(row) for row in sheet)


def test_the_sheet_is_blind_shuffled_and_balanced(sheet):
    assert sum(row["A"].startswith("Good") for row in sheet) == 5
    assert [row["keywords"] for row in sheet] != list("0123456789")
    assert "ours" not in json.dumps(sheet)
    assert not any(row[question] for row in sheet for question in QUESTIONS)


def test_votes_are_unblinded_and_blanks_are_no_votes(cli, sheet, tmp_path):
    def good(row):
        return "a" if row["A"].startswith("Good") else " B"

    fill(tmp_path / "one.csv", sheet, lambda row: {"semantics": good(row), "fluency": good(row)})
    fill(tmp_path / "two.csv", sheet, lambda row: {"semantics": good(row), "fluency": "Neutral"})
    result = json.loads(cli("ballot", "tally", "sheet.key.json", "one.csv", "two.csv", "--json").out)
    semantics, fluency, informativeness = result["questions"].values()
    assert (result["raters"], semantics["first"], semantics["votes"]) == (2, 100, 20)
    assert (fluency["first"], fluency["neutral"], fluency["fleiss_kappa"]) == (50, 50, -1)
    assert (informativeness["votes"], informativeness["first"]) == (0, None)
    assert "100.0%" in cli("ballot", "tally", "sheet.key.json", "one.csv").out


def test_an_empty_or_misfilled_sheet_is_refused(cli, sheet, tmp_path):
    assert "no vote has been cast" in cli("ballot", "tally", "sheet.key.json", "sheet.csv").err
    fill(tmp_path / "one.csv", sheet, lambda row: {"fluency": "maybe"})
    assert "one.csv, line 2: fluency is 'maybe'" in cli("ballot", "tally", "sheet.key.json", "one.csv").err


def test_kappa_by_hand():
    # Agreement is (1 + 1/3 + 1) / 3, and by chance (5/9)² + (4/9)².
    assert fleiss_kappa(np.array([[3, 0], [2, 1], [0, 3]])) == pytest.approx((7 / 9 - 41 / 81) / (1 - 41 / 81))
