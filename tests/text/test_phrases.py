import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from keystitch.text.phrases import Phrases
from keystitch.text.scripts import WORD

PARTS = ["a", "A", "ab", "ss", "ß", "i", "I", "ı", "İ", " ", "  ", "\n", "-", "'", "’", "1", "好", "最", "é", "$"]
texts = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)
phrase = st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join).filter(str.strip)


def plain_spans(phrases, text, start):
    """Every stretch of the text is held to every phrase."""

    def is_word(position):
        return 0 <= position < len(text) and regex.match(WORD, text[position])

    def is_phrase(found):
        found = " ".join(found.replace("’", "'").split())
        tidy = (" ".join(one.replace("’", "'").split()) for one in phrases)
        return any(regex.fullmatch(regex.escape(one), found, regex.IGNORECASE | regex.FULLCASE) for one in tidy)

    edges = [at for at in range(start, len(text) + 1) if not (is_word(at - 1) and is_word(at))]
    found = [(low, high) for low in edges for high in edges if text[low:high].strip() == text[low:high] != ""]
    return list({low: (low, high) for low, high in found if is_phrase(text[low:high])}.values())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(phrase, min_size=1, max_size=6), texts, texts, st.integers(0, 4))
def test_the_trie_finds_what_trying_everything_does(phrases, before, after, start):
    text = before + phrases[0].upper() + after
    assert list(Phrases(phrases).spans(text, start)) == plain_spans(phrases, text, start)


def test_turkish_has_two_letters_i():
    avoided = Phrases(["sık", "iyi"])
    assert [word in avoided for word in ("SIK", "sık", "sik", "İYİ", "IYI", "ıyı")] == [
        True,
        True,
        False,
        True,
        True,
        False,
    ]
