import random

import pytest

from keystitch.text import sentences
from keystitch.text.languages import language_name


@pytest.mark.parametrize(
    "text",
    [
        "„Es regnet.“",
        "»Es regnet!«",
        "„Pada deszcz.”",
        "« Il pleut\u202f!\xa0»",
        "「雨が降る。」",
        "今天下雨（很大）。",
        "یہ گھر ہے۔",
        "วันนี้อากาศดี",
        "\u200bIt rains.\u200b",
    ],
)
def test_whole_sentences_in_any_script(text):
    assert sentences.is_whole_sentence(text) and sentences.count_sentences(text) == 1


@pytest.mark.parametrize("text", ["It rained. “", "„Es regnet.", "「雨が降る。", "今天下雨，", "Il pleut »."])
def test_what_is_left_open_is_no_sentence(text):
    assert not sentences.is_whole_sentence(text)


def test_a_second_sentence_needs_no_space():
    assert sentences.starts_another("下雨了。明天", 4) and not sentences.starts_another("下雨了。”", 4)
    assert sentences.count_sentences("下雨了。明天呢？") == sentences.count_sentences("It rains.\u200b We stay.") == 2


def test_each_script_has_its_own_full_stop():
    texts = ("été", "下雨2", "コーヒー", "อากาศดี", "घर है", "비가 온다")
    assert list(map(sentences.full_stop, texts)) == [".", "。", "。", "", "।", "."]


@pytest.mark.parametrize(
    ("text", "language", "count"),
    [
        ("", "en", 0),
        ("2026", "en", 1),
        ("Dr. Lee left the U.S. at 5 p.m. today.", "en", 1),
        ("We left the U.S. The end came.", "en", 2),
        ("It weighs 1.5 kg. See shop.example.com for more.", "en", 2),
        ("I am 25. Nobody minds.", "en", 2),
        ('He said "Go. Now go." and left. Fine!', "en", 2),
        ('"Go!" she said. "Why?" He stayed.', "en", 3),
        ('A 12" pan. It fits a 14" hob.', "en", 2),
        ("It's good. The kids' room isn't.", "en", 2),
        ("It is (nearly done. We wait. So do they.", "en", 3),
        ("**Soft wool.** It lasts.", "en", 2),
        ("# Mug\nIt holds tea.", "en", 2),
        ("Features:\n- Soft\n- Warm", "en", 3),
        ("1. Wash it.\n2. Dry it.", "en", 2),
        ("A heading\n\nA line that is\nwrapped.", "en", 2),
        ("Der Laden feiert sein 25. Jubiläum.", "en", 1),
        ("Der Laden feiert sein 25. Jubiläum.", "de", 1),
        ("Wir feiern 25. Jubiläum. Es gibt z. B. Kuchen.", "de-AT", 2),
        ("Es kostet nur 25. Das ist wenig.", "de", 2),
        ("Uns gibt es seit 1999. Kunden mögen das.", "de", 2),
        ("Se on 25. kerta.", "fi", 1),
        ("« Il pleut ! » dit-il. Elle part.", "fr", 2),
        ("今天下雨。明天呢？不知道。", "zh_Hant", 3),
    ],
)
def test_sentences_are_counted_by_the_rules_of_the_language(text, language, count):
    assert sentences.count_sentences(text, language) == count
    assert all(sentences.least_sentences(text[:end], language) <= count for end in range(len(text) + 1))


@pytest.mark.parametrize(
    ("text", "least"),
    [("It rains.", 1), ("It rains. W", 2), ("Dr. L", 1), ("In the U.S. The ", 2), ('"Go. Now', 1), ("下雨了。明", 2)],
)
def test_a_new_sentence_is_known_early(text, least):
    assert sentences.least_sentences(text) == least


@pytest.mark.parametrize("language", ["en", "de"])
def test_the_least_count_never_passes_the_count_of_a_longer_text(language):
    parts = (
        "Dr.|U.S.|p.m.|5|25.|sein|The|Das|good|a|It|s|好|。|.|. |! |?|...|(|)|\"|'|’|‘|“|”|„|»|«|*|- |# |\n|\n\n| | | "
    )
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(parts.split("|"), k=rng.randint(1, 14)))
        least = 0
        for end in range(len(text) + 1):
            least = max(least, sentences.least_sentences(text[:end], language))
            assert least <= sentences.count_sentences(text[:end], language), text[:end]


def test_a_language_is_named_in_english():
    names = [language_name(code) for code in ("de", "pt-BR", "zh_Hant")]
    assert names == ["German", "Portuguese (Brazil)", "Chinese (Traditional)"]


@pytest.mark.parametrize("code", ["xx", "German", "", "de-", "../en"])
def test_an_unknown_language_is_refused(code):
    with pytest.raises(ValueError, match="not a known language code"):
        language_name(code)


@pytest.mark.parametrize(
    ("text", "is_dangling"),
    [
        ("It has a compartment and a p.", True),
        ("The bag has a strap and.", True),
        ("Running Jacket: Sleek &", True),
        ("Dance Jacket For", True),
        ("The cable is 5 m.", False),
        ("The answer is a, b or c.", False),
        ("Der Zug kommt an.", False),
    ],
)
def test_where_no_sentence_can_stop(text, is_dangling):
    assert sentences.is_dangling(text) == is_dangling
