import json
import os
import subprocess
import sys
import unicodedata

import pytest

from keystitch import UsageError, check
from keystitch.files.requests import Columns
from keystitch.files.texts import without_own_columns


def failed(request, text, **settings):
    return [(one["rule"], one["span"]) for one in check(request, text, **settings)["violations"]]


def test_a_good_text_gets_its_spans():
    verdict = check(["storm", ["ferry", "boat"]], "A storm hit the boat.")
    assert verdict == {"satisfied": True, "spans": [[2, 7], [16, 20]], "violations": []}


def test_every_rule_that_fails_is_named():
    request = {"keywords": ["art", "ferry", "storm"], "avoid": ["cheap"], "max_words": 3, "max_chars": 9}
    request |= {"min_sentences": 2, "starts_with": "The", "ends_with": "!"}
    assert failed(request, "Cheap storm ferry <unk> artist 2", grounded=True, no_figures=True) == [
        ("keywords", [24, 30]),
        ("order", [12, 17]),
        ("avoid", [0, 5]),
        ("control_mark", [18, 23]),
        *((rule, None) for rule in ("max_words", "max_chars", "min_sentences", "starts_with", "ends_with")),
        ("grounded", [31, 32]),
        ("no_figures", [31, 32]),
    ]


def test_spans_are_of_the_text_as_it_was_given():
    text = unicodedata.normalize("NFD", "  Léa ouvre le café\n")
    verdict = check({"keywords": ["ouvre", "café"], "ends_with": "café"}, text)
    assert verdict["satisfied"] and [text[start:end] for start, end in verdict["spans"]] == ["ouvre", "cafe\u0301"]


def test_other_forms_count_only_when_asked_for():
    assert failed(["dog", "run"], "Dogs ran.") and not failed(
        ["dog", "run"], "Dogs ran.", inflect=True, capitalise=True
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("storm", "takes a request"),
        ([], "no keywords, and no other constraint"),
        ({"keywords": ["a"], "max_word": 3}, "Did you mean 'max_words'"),
        ({"relations": [["a", "b", "c"]]}, "keystitch evaluate"),
    ],
)
def test_a_request_that_would_pass_anything_is_refused(request_, message):
    with pytest.raises(UsageError, match=message):
        check(request_, "a text")


@pytest.fixture
def sheet(tmp_path):
    rows = 'Keywords;Copy;max_words\r\n"storm, ferry";A storm hit the ferry.;9\r\nart;An artist;\r\n'
    rows += "rain;;\r\nsun;sun;x\r\n"
    (tmp_path / "ads.csv").write_text(rows, encoding="utf-8-sig", newline="")
    return ["check", "ads.csv", "--text-column", "copy"]


def test_a_file_gets_a_line_for_each_failure_and_a_summary(cli, sheet):
    status, out, _ = cli(*sheet)
    assert status == 3
    assert [line.rpartition("/")[2] for line in out.splitlines()] == [
        "ads.csv, line 3: keywords at 3-9: keyword 'art' is missing (the text has 'artist')",
        "ads.csv, line 4: text: there is no text",
        "ads.csv, line 5: invalid_request: max_words must be a whole number from 1 to 1000000, not 'x'",
        "1 of 4 texts keep their constraints. Failed: keywords 1, text 1, invalid_request 1",
    ]
    status, out, err = cli(*sheet, "--json", "--max-error-rate", 0.75)
    assert status == 0 and json.loads(out.splitlines()[0])["spans"] == [[2, 7], [16, 21]] and "1 of 4" in err


def test_a_file_without_texts_is_a_usage_error(cli, sheet):
    status, _, err = cli(*sheet[:2])
    assert status == 2 and "--text-column" in err


def test_lines_of_plain_text_are_held_to_the_flags(cli, tmp_path):
    (tmp_path / "lines.txt").write_text("Boots for the rain.\nCheap boots, for rain.\n")
    assert cli("check", "lines.txt", "-k", "rain").status == 0
    assert "line 2: avoid at 0-5" in cli("check", "lines.txt", "--avoid", "cheap").out


def test_a_misspelt_field_stops_the_check(cli, tmp_path):
    (tmp_path / "a.csv").write_text("keywords,avoids,text\nstorm,cheap,A cheap storm.\n")
    status, _, err = cli("check", "a.csv")
    assert status == 2 and "--column pass=avoids" in err
    assert cli("check", "a.csv", "--column", "avoid=avoids").status == 3
    assert cli("check", "a.csv", "--column", "pass=avoids").status == 0


@pytest.mark.parametrize(
    ("summary", "read"),
    [
        ({}, ["keywords", "avoid"]),
        ({"fields": ["keywords", "ends_with"]}, ["keywords", "ends_with", "avoid"]),
        ({"own_columns": ["avoid", "avoids"]}, ["keywords", "ends_with"]),
    ],
)
def test_an_outputs_summary_says_which_columns_are_the_users_own(summary, read):
    values = dict.fromkeys(["keywords", "ends_with", "avoid", "avoids"])
    assert list(without_own_columns(values, {"rows": 1, **summary}, Columns())) == read


def test_results_are_utf8_under_any_locale(tmp_path):
    (tmp_path / "texts.csv").write_text("keywords,text\nшторм,A calm day.\n", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "keystitch", "check", tmp_path / "texts.csv"]
    done = subprocess.run(command, env=os.environ | locale, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 3 and "keyword 'шторм' is missing" in done.stdout
