"""Spacing and word edges while a text is written, in other languages."""

from types import SimpleNamespace

import numpy as np
import pytest

from keystitch import Generator
from keystitch.errors import RowError
from keystitch.inference.matching.feasibility import feasible
from keystitch.inference.matching.tokens import TokenTable
from keystitch.requests.request import parse_request
from support.scripts import Typed


@pytest.mark.parametrize(
    ("before", "keyword", "texts"),
    [
        ("L'", "école", ["L' école", "L'école"]),
        ("L'", "train", ["L' train"]),
        ("The dogs'", "owner", ["The dogs' owner"]),
        ("今天", "天气", ["今天天气"]),
        ("好，", "天气", ["好，天气"]),
        ("OK", "天气", ["OK 天气", "OK天气"]),
        ("วันนี้", "อากาศ", ["วันนี้ อากาศ", "วันนี้อากาศ"]),
    ],
)
def test_where_a_keyword_may_follow_without_a_space(before, keyword, texts):
    rules = Typed({"keywords": [keyword]})
    state = rules.write(rules.start, before)
    placed = [rules.place(state, keyword, glued=glued) for glued in {False, rules.may_glue(state)}]
    assert [one.text[0] for one in placed if one] == texts


def test_keywords_without_spaces_take_no_room_for_any():
    feasible(parse_request({"keywords": ["天气", "渡轮"], "max_words": 1, "max_chars": 4}, 0))
    with pytest.raises(RowError, match="needs 4 characters"):
        feasible(parse_request({"keywords": ["天气", "渡轮"], "max_chars": 3}, 0))


def test_an_ending_may_finish_a_longer_keyword():
    request = {"keywords": ["New York", "York"], "ends_with": "York and York.", "max_keyword_uses": 1}
    assert feasible(parse_request(request, 0)).keywords == (("New York",), ("York",))


def test_an_avoided_word_may_begin_a_longer_one_and_nothing_else():
    rules = Typed({"keywords": ["Zug"], "avoid": ["in"]}, can_backtrack=True)
    state = rules.write(rules.place(rules.start, "Zug"), " In")
    assert rules.write(state, "genieur").text[0] == "Zug Ingenieur"
    assert not (rules.write(state, " der") or rules.write(state, ".") or rules.can_end(state))


@pytest.mark.parametrize(
    ("token", "written"),
    [
        ("\u200cها", "\u200cها"),
        ("्\u200d", "्\u200d"),
        ("\xa0!", " !"),
        ("\u202f»", " »"),
        ("\u200b", None),
        ("\x07", None),
    ],
)
def test_a_model_may_write_joiners_and_no_break_spaces(token, written):
    vocabulary = SimpleNamespace(spellings={0: token.encode()})
    assert TokenTable(vocabulary).piece(b"", 0) == (written or "", b"")
    [traits] = TokenTable(vocabulary)[np.array([0])]
    assert (traits["is_plain"], traits["joins"]) == (bool(written), "ها" in token or "्" in token)


@pytest.mark.hub
@pytest.mark.slow
def test_t5_elides_and_writes_words_that_begin_as_an_avoided_one():
    engineer = "translate English to German: The train engineer has important information about the industry."
    requests = [
        {"keywords": ["Zug"], "avoid": ["in"], "source": engineer},
        {"keywords": ["école"], "source": "translate English to French: The school is closed today."},
    ]
    german, french = Generator.load("google-t5/t5-small").generate(requests)
    assert "Ingenieur" in german["text"] and french["text"].startswith("L'école")


@pytest.mark.hub
@pytest.mark.slow
def test_a_model_that_repeats_chinese_avoids_a_word_and_adds_no_space():
    def request(line, **fields):
        return {"source": f"A: {line}\nB: {line}\nC: {line}\nD:", "max_chars": 12, **fields}

    requests = [
        request("OK 今天天气很好。", keywords=["OK"], avoid=["天气"]),
        request("今天天气很好。", keywords=["天气"]),
    ]
    avoiding, placing = Generator.load("HuggingFaceTB/SmolLM2-135M-Instruct", method="dba").generate(requests)
    assert "天气" not in avoiding["text"] and placing["text"] == "今天天气很好。"


@pytest.mark.hub
@pytest.mark.slow
def test_a_plain_model_writes_a_sentence_and_not_the_list():
    [row] = Generator.load("distilbert/distilgpt2").generate([["coffee", "morning"]])
    assert row["text"].count("morning") == 1 and row["text"].startswith("The coffee ") and row["text"].endswith(".")
