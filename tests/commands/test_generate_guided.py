import json

import pytest

from keystitch import Generator
from keystitch.runtime import console
from support.corpora import write_jsonl, write_lines

SHORT = "--set=decode={max_tokens: 8, verify: false}"


@pytest.fixture
def shop(tmp_path):
    return write_lines(tmp_path / "shop.csv", ["Product Name,attributes,keywords", "Kettle {attributes},1.7 L,steel"])


def test_a_template_builds_the_instruction_from_any_columns(cli, chat_model, shop):
    options = [shop, "--model", chat_model, "--template", "Describe {product_name}: {attributes} {{x}}"]
    status, out, _ = cli("generate", *options, "--system", "Be brief.", "--show-prompt")
    assert status == 0 and out.startswith("<pad>system\nBe brief.")
    assert "Describe Kettle {attributes}: 1.7 L {x}\nUse these words: steel" in out
    row = json.loads(cli("generate", *options, SHORT).out)
    assert "steel" in row["text"] and row["attributes"] == "1.7 L" and row["instruction"].startswith("Describe Kettle")


def test_an_unknown_column_in_a_template_lists_the_known_ones(cli, chat_model, shop):
    status, _, err = cli("generate", shop, "--model", chat_model, "--template", "Describe {name}")
    assert status == 2 and "no column 'name' (found: Product Name, attributes, keywords)" in err


def test_an_instruction_alone_prints_a_text(cli, chat_model):
    options = ["--instruction", "Greet.", "--starts-with", "Dear", "--ends-with", "Bye."]
    status, out, _ = cli("generate", *options, "--model", chat_model, SHORT)
    assert status == 0 and out.startswith("Dear") and out.endswith("Bye.\n")


def test_a_flag_that_a_method_cannot_honour_is_unsupported(cli, random_model):
    status, out, _ = cli(
        "generate", "-k", "a", "--starts-with", "The", "--model", random_model("marian", "k2s"), "--json"
    )
    assert (status, json.loads(out)["error_code"]) == (3, "unsupported")


def test_a_column_that_is_named_as_the_field_is_held_to_it(cli, random_model, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"keywords": ["tea"], "min_sentences": "some"}])
    status, out, _ = cli("generate", path, "--model", random_model(), "--column", "min_sentences=min_sentences")
    assert (status, json.loads(out)["error_code"]) == (3, "invalid_request")


def test_a_field_that_the_method_cannot_honour_fails_its_row_alone(random_model):
    rows = Generator.load(random_model()).generate([{"keywords": ["tea"], "instruction": "Keep dry"}, ["tea"]])
    assert [row["error_code"] for row in rows] == ["unsupported", None]


def test_evaluation_knows_which_forms_counted_and_reports_self_bleu(cli, chat_model, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"keywords": ["swim"], "avoid": ["swim"]}])
    assert cli("generate", path, "--model", chat_model, "--inflect", "-n", 3, SHORT, "--out", "a.csv").status == 0
    scores = json.loads(cli("evaluate", "a.csv", "--json", "--language-model", "none").out)["systems"][0]["metrics"]
    assert scores["satisfaction"] == 100 and 0 <= scores["self_bleu"] < 100


def test_progress_gives_the_rate_and_the_time_left(monkeypatch):
    clock = iter([0.0, 0.0, 50.0])
    monkeypatch.setattr(console.time, "monotonic", lambda: next(clock, 50.0))
    pace = console.pace("rows", 1200)
    assert [pace(200), pace(300)] == ["200 of 1,200 rows", "300 of 1,200 rows, 2.0 a second, 7.5 minutes left"]
