"""Each constraint's final check, through `keystitch.check`."""

import pytest

from keystitch import UsageError, check
from keystitch.requests import prompts
from keystitch.requests.request import misspelt_field, parse_request


def broken(text, *keywords, settings=None, **fields):
    verdict = check({"keywords": list(keywords), **fields}, text, **settings or {})
    return [violation["rule"] for violation in verdict["violations"]]


def test_an_exact_length():
    verdicts = [broken(text, "tea", min_chars=8, max_chars=8) for text in ("Hot tea", "Hot tea.", "Iced tea.")]
    assert verdicts == [["min_chars"], [], ["max_chars"]]


@pytest.mark.parametrize(
    ("text", "keyword", "plain", "as_ads"),
    [
        ("北欧デザインの木製家具が今だけ全品送料無料です", "送料無料", [], ["max_chars"]),
        ("Shop {KeyWord:Garden Tools} Online", "{KeyWord:Garden Tools}", ["max_chars"], []),
    ],
)
def test_lengths_as_ad_platforms_count_them(text, keyword, plain, as_ads):
    assert broken(text, keyword, max_chars=30) == plain
    assert broken(text, keyword, max_chars=30, settings={"ad_length": True}) == as_ads


@pytest.mark.parametrize(
    ("text", "keywords", "is_met"),
    [
        ("Tea, and more tea.", ["tea"], False),
        ("A tea for a teapot.", ["tea"], True),
        ("We swam, and swim.", [["swim", "swam"]], False),
        ("New York is not York.", ["New York", "York"], True),
        ("New York is not York, or York.", ["New York", "York"], False),
    ],
)
def test_max_keyword_uses(text, keywords, is_met):
    assert broken(text, *keywords, max_keyword_uses=1) == ([] if is_met else ["max_keyword_uses"])


def test_the_first_keyword_starts_within_so_many_characters():
    def verdict(within):
        return broken("A hot tea cup.", "tea", "hot", order="free", keyword_within_chars=within)

    assert (verdict(6), verdict(7)) == (["keyword_within_chars"], [])


@pytest.mark.parametrize(
    ("text", "ban"),
    [
        ("**Money** back, ok", "money back"),
        ("Get money-back, ok", "money back"),
        ("It is risk- free, ok", "risk-free"),
        ("Start risk\u2011free, ok", "risk-free"),
        ("It is guaranteed², ok", "guaranteed"),
        ("ΟΔΟΣ ok", "οδός"),
        ("We donʼt, ok", "don't"),
        ("Ｎｏ．１ ok", "No.1"),
    ],
)
def test_a_ban_holds_against_what_a_reader_sees(text, ban):
    assert broken(text, "ok", avoid=[ban]) == ["avoid"]


def test_an_avoided_form_of_a_keyword_is_not_exempt():
    assert broken("The warmest coat.", "warm", avoid=["warmest"], settings={"inflect": True}) == ["avoid"]


def test_only_the_keywords_own_span_is_exempt():
    assert broken("A best seller.", "best seller", avoid=["best"]) == []
    assert broken("A best seller, a best seller.", "best seller", avoid=["best"]) == ["avoid"]


def test_alternatives_among_the_bans_are_all_banned():
    assert broken("A cheaper sofa.", "sofa", avoid=[["cheap", "cheaper"]]) == ["avoid"]


@pytest.mark.parametrize(
    ("facts", "text", "is_met"),
    [
        ("Kanne, 1,5 l", "Die Kanne fasst 5 l.", False),
        ("Kanne, Preis 1.299,00 EUR", "Die Kanne kostet 1299 EUR.", True),
    ],
)
def test_grounded_reads_numbers_as_values(facts, text, is_met):
    assert broken(text, "Kanne", source=facts, settings={"grounded": True}) == ([] if is_met else ["grounded"])


def test_no_figures_spares_keywords_and_edges():
    settings = {"no_figures": True}
    assert broken("1. Tea for $5 by 9", "$5", starts_with="1.", ends_with="by 9", settings=settings) == []
    assert broken("Tea for $5, not 6.", "$5", settings=settings) == ["no_figures"]


def test_the_language_counts_sentences_and_is_named_in_the_prompt():
    assert broken("Der Laden feiert sein 25. Jubiläum.", "Laden", max_sentences=1, settings={"language": "de"}) == []
    [system, user] = prompts.conversation(
        parse_request({"keywords": ["Laden"]}, 0).for_job({"language": "de"}), None, None
    )
    assert (system.role, user.content.splitlines()[-1]) == ("system", "Write in German.")
    with pytest.raises(UsageError, match="klingonese"):
        check(["tea"], "Hot tea.", language="klingonese")


def test_html_is_checked_as_it_shows():
    html = {"html": True}
    assert broken("<p>A salt &amp; pepper set.</p>", "salt & pepper", settings=html) == []
    assert broken("<p>A <strong>mug</strong>.</p>", "mug", avoid=["strong"], max_chars=6, settings=html) == []
    text = "<p>A lamp at the best&nbsp;price.</p>"
    [violation] = check({"avoid": ["best price"]}, text, html=True)["violations"]
    assert text[slice(*violation["span"])] == "best&nbsp;price"


def test_a_long_text_with_many_mentions_and_many_bans():
    request = {"keywords": ["storm", "ferry", "storm"], "avoid": [f"word{number} x" for number in range(10_000)]}
    verdict = check(request, "storm ferry " * 25_000 + "word9999 x", capitalise=True)
    assert verdict["spans"] == [[0, 5], [6, 11], [12, 17]] and len(verdict["violations"]) == 1


@pytest.mark.parametrize(
    ("column", "field"),
    [
        *[(name, "avoid") for name in ("avoid_words", "banned_words", "negative_keywords", "aviod", "avoids")],
        *[(name, "max_chars") for name in ("max_characters", "max_length", "char_limit", "maxchars")],
        ("max_sentence", "max_sentences"),
        ("minimum_words", "min_words"),
        ("start_with", "starts_with"),
        ("ends_wth", "ends_with"),
        ("instructions", "instruction"),
        *[(name, None) for name in ("order_id", "orders", "source_url", "max_load", "care_instructions", "instructor")],
        *[(name, None) for name in ("match_type", "ad_group", "construction", "locations", "min_order", "length")],
    ],
)
def test_a_column_that_resembles_a_field(column, field):
    assert misspelt_field(column) == field


def test_the_prompt_states_all_bounds_in_one_line():
    fields = {"keywords": ["tea"], "min_chars": 62, "max_chars": 124, "max_sentences": 1, "ends_with": "Enjoy."}
    assert prompts.describe(parse_request(fields, 0)).splitlines()[1:] == [
        "Use these words: tea",
        "Length: at most 1 sentence, 10 to 20 words",
        "End with: Enjoy.",
    ]
