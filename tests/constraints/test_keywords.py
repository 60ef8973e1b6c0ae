import pytest

from keystitch.requests.request import Request, parse_request
from keystitch.text import mentions
from keystitch.text.mentions import locate


def problem(text, *keywords, **fields):
    request = parse_request({"keywords": list(keywords), **fields}, 0)
    return next((one.message for one in request.violations(text)), None)


@pytest.mark.parametrize(
    ("keyword", "text", "is_met"),
    [
        ("art", "Modern art.", True),
        ("art", "An artist", False),
        ("art", "A party", False),
        ("art", "Art", False),
        ("Britain", "Britain's coast", True),
        ("Britain", "Britain’s coast", True),
        ("oil", "oil-rich", True),
        ("can", "I can't", False),
        ("t", "I can't", False),
        ("1,200", "1,200,000 people", False),
        ("200", "1,200 people", False),
        ("1,200", "Of 1,200, half left", True),
        ("3", "3.5", False),
        ("cafe", "cafe\u0301", False),
        ("C++", "C++11", True),
        ("école", "L'école ferme", True),
        ("eau", "un verre d’eau", True),
        ("hôpital", "jusqu'à l'hôpital", True),
        ("acqua", "dell'acqua", True),
        ("Obama", "l'assistante d'Obama", True),
        ("re", "They're here", False),
        ("Hara", "O'Hara", False),
        ("mon", "c'mon", False),
        ("OK", "他说'OK'了", True),
        ("art", "art\xadist", False),
        ("art", "p\u200dart", False),
        ("art", "\u200bart\u200e and craft", True),
        ("1", "1\u2060,200", False),
    ],
)
def test_whole_words(keyword, text, is_met):
    assert (problem(text, keyword) is None) == is_met


def test_each_keyword_has_its_own_span():
    assert "missing" in problem("One day", "day", "day")
    assert "missing" in problem("New York", "New York", "York")
    assert problem("York, then New York", "New York", "York", order="free") is None


def test_order():
    assert problem("mice fear owls", "owls", "mice") is not None
    assert problem("mice fear owls", "owls", "mice", order="free") is None
    assert "out of order" in problem("mice fear owls", "owls", "mice")


def test_avoid():
    assert "'ART'" in problem("ART for all", "all", avoid=["art"])
    assert problem("A party for all", "all", avoid=["art"]) is None
    assert problem("Late for the train", "for the train", avoid=["the"]) is None
    assert "'on Friday'" in problem("Shut on Friday", "Friday", avoid=["on friday"])
    assert problem("Die STRASSE hier", "hier", avoid=["straße"]) is not None


def test_bounds_and_marks():
    assert problem("a b c", "b", min_words=3, max_words=3, max_chars=5) is None
    for bound in ({"min_words": 4}, {"max_words": 2}, {"max_chars": 4}):
        assert problem("a b c", "b", **bound) is not None
    assert "control mark" in problem("a </s> b", "b")
    assert problem("a </s> b", "</s>") is None


def test_a_phrase_yields_to_one_that_has_no_other_place():
    text = "In Isk, Isk County, the Isk County fair."
    assert locate(text, [["Isk, Isk"], ["Isk County"]], ordered=False) == [(3, 11), (24, 34)]


@pytest.mark.parametrize(
    ("text", "avoided"), [("OK 今天天气很好。", "天气"), ("OK วันนี้อากาศดี", "อากาศ"), ("OK これはペンです", "ペン")]
)
def test_in_a_script_without_spaces_any_occurrence_counts(text, avoided):
    assert "avoided" in problem(text, "OK", avoid=[avoided])
    assert mentions.locate(text, [[avoided]], ordered=True) == [
        (text.index(avoided), text.index(avoided) + len(avoided))
    ]


@pytest.mark.parametrize(
    ("text", "avoided", "is_found"),
    [
        ("OK the end", "the\u200b", True),
        ("OK the end", "t\xadhe", True),
        ("OK t\xadhe end", "the", True),
        ("OK the\u200bend", "the", True),
        ("OK 天\u200b气", "天气", True),
        ("OK the\xadory", "the", False),
        ("OK l'école", "école", True),
        ("OK café", "cafe\u0301", True),
        ("OK", "\u200b", False),
    ],
)
def test_avoid_goes_by_what_is_seen(text, avoided, is_found):
    assert bool(list(Request("", (("OK",),), values={"avoid": (avoided,)}).violations(text))) == is_found


def test_a_keyword_is_trimmed_of_what_is_invisible_and_keeps_what_spells_it():
    request = parse_request({"keywords": ["\ufeffrain\u200b ", "می\u200cروم", "❤️"], "source": "\u200b"}, 0)
    assert (request.keywords, request.source) == ((("rain",), ("می\u200cروم",), ("❤️",)), None)
