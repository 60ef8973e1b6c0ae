import random

import pytest
import regex

from keystitch.text.phrases import Phrases
from keystitch.text.scripts import WORD


def found(phrases, text, start=0):
    return [text[low:high] for low, high in Phrases(phrases).spans(text, start)]


@pytest.mark.parametrize(
    ("phrase", "written"),
    [
        ("risk-free", ["risk- free", "risk‑free", "risk‐free", "Risk – Free", "risk free", "riskfree", r"risk\-free"]),
        ("money back", ["money-back", "Money** back", "money <b>back", "money\xa0\n back", "money\u200bback"]),
        ("money back", ["money](https://example.com) back", 'money<span class="a"> _back', "money—back"]),
        ("waterproof", ["water-proof", "water\xadproof", "water\u200bproof", "water<wbr>proof", "𝐰𝐚𝐭𝐞𝐫proof"]),
        ("οδός", ["ΟΔΟΣ", "Οδός"]),
        ("don't", ["donʼt", "DON’T", "don´t", "don`t"]),
        ("No.1", ["Ｎｏ．１", "no. 1"]),
        ("ｾｰﾙ", ["セール"]),
        ("バッグ", ["ﾊﾞｯｸﾞ"]),
        ("café", ["CAFE\u0301"]),
        ("straße", ["STRASSE"]),
        ("sık", ["SIK"]),
        ("iyi", ["İYİ", "IYI"]),
        ("100%", ["100 %", "１００％"]),
        ("C++", ["c++"]),
        ("f**k", ["F**K"]),
        ("—", ["—"]),
        ("-20", ["−20"]),
    ],
)
def test_a_phrase_is_found_however_it_is_written(phrase, written):
    for one in written:
        assert found([phrase], f"So, {one}!") == [one]
        assert one in Phrases([phrase])


@pytest.mark.parametrize("text", ["best²", "best™", "❤️best", "**best**", "_best_", "l'best", "最best的", "a\u200bbest"])
def test_a_mark_beside_a_word_does_not_hide_it(text):
    assert found(["best"], text) == ["best"]


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("art", "a party, an artist, an art\xadist, p\u200dart"),
        ("money back", "Save money. Back soon. Money, back. <li>money</li><li>back</li>"),
        ("C++", "C and C+"),
        ("notable", "not able"),
        ("a part", "apart"),
        ("511", "5-11"),
        ("cafe", "café cafe\u0301"),
        ("sık", "sik Sik"),
        ("iyi", "ıyı"),
        ("ποτέ", "πότε"),
        ("ハス", "ﾊｽﾞ バス"),
        ("—", "well-made"),
        ("-20", "20"),
        ("\u200b ", "any text"),
    ],
)
def test_what_a_reader_would_not_call_the_phrase_is_left(phrase, text):
    assert found([phrase], text) == []


def test_each_place_gives_its_longest_match():
    assert found(["on", "on sale", "sale"], "on sale on") == ["on sale", "sale", "on"]
    assert found(["art"], "party art", start=1) == ["art"]


def test_many_phrases_in_a_long_text():
    phrases = [f"word{index} more" for index in range(10_000)]
    assert len(found(phrases, "word7 word9999-more, " * 5000)) == 5000


def test_a_search_that_rescans_only_the_tail_misses_nothing_and_is_never_contradicted():
    parts = [*"aAbßıİ1好é.'’*-—²<>]( \n\xad\u200b\u0301", "ss", "   ", "<b>", '<a href="a b">', "](ab)", "ﬃ"]
    rng, matches = random.Random(0), 0
    for _ in range(400):
        given = [rng.choices(parts, k=rng.randint(1, 3)) for _ in range(2)]
        phrases = Phrases(map("".join, given))
        text = "".join(part + rng.choice(["", "", *parts]) for part in [" ", *given[0], " ", *given[1]])
        spans = list(phrases.spans(text))
        matches += len(spans)
        for position in range(len(text) + 1):
            assert list(phrases.spans(text, position)) == [span for span in spans if span[0] >= position]
            earliest = phrases.lookback(text[:position], position)
            assert all(low >= earliest for low, high in spans if high > position), (given, text, position)
            for low, high in phrases.spans(text[:position]):
                if high < position and not regex.match(WORD, text[high]):
                    assert dict(spans).get(low, 0) >= high, (given, text, position)
    assert matches > 200
