"""The guarantee, written a second time. It shares no code with keystitch, and no regular expression."""

import itertools
import unicodedata

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TAI ", "NEW TAI", "AHOM")


def _nfc(value):
    return unicodedata.normalize("NFC", str(value)).strip().strip("\u200b\ufeff\xad")


def _seen(text):
    return "".join(character for character in text if unicodedata.category(character) != "Cf")


def _kind(character):
    return unicodedata.category(character)[0] if character else ""


def _wordy(character):
    is_unspaced = character and unicodedata.name(character, "").startswith(_UNSPACED)
    return _kind(character) in ("L", "N", "M") and not is_unspaced


def _runs_on(text, start, end):
    before, first, last, after = _seen(text[:start])[-1:], text[start], text[end - 1], _seen(text[end:])[:3].ljust(3)
    if (_wordy(before) and _wordy(first)) or (_wordy(last) and _wordy(after[0])):
        return True
    if last.isdecimal() and after[0] in ".," and after[1].isdecimal():
        return True
    if first.isdecimal() and before in (".", ",") and text[: start - 1][-1:].isdecimal():
        return True
    is_possessive = after[1] in "sS" and not _wordy(after[2])
    return _wordy(last) and after[0] in "'’" and _kind(after[1]) == "L" and _wordy(after[1]) and not is_possessive


def _found_outside(text, phrase, spans, whole_word=True):
    for start, end in itertools.combinations(range(len(text) + 1), 2):
        if end - start > len(phrase.casefold()) or text[start:end].casefold() != phrase.casefold():
            continue
        joined = (_wordy(text[:start][-1:]) and _wordy(phrase[0])) or (_wordy(text[end:][:1]) and _wordy(phrase[-1]))
        if not (whole_word and joined) and not any(low <= start and end <= high for low, high in spans):
            return True
    return False


def check(request, row, avoid=(), no_figures=False):
    """Asserts that the output `row` keeps the guarantee for `request`."""
    text, spans = row["text"], [tuple(span) for span in row["spans"]]
    assert text.startswith(request.get("starts_with", "")) and text.endswith(request.get("ends_with", "")), text
    assert len(spans) == len(request.get("keywords", ()))
    for keyword, (start, end) in zip(request.get("keywords", ()), spans, strict=True):
        assert text[start:end] in [_nfc(word) for word in (keyword if isinstance(keyword, list) else [keyword])]
        assert not _runs_on(text, start, end), text
    in_order = sorted(spans) if request.get("order") == "free" else spans
    assert all(left[1] <= right[0] for left, right in itertools.pairwise(in_order)), text
    for phrase in (*request.get("avoid", ()), *avoid):
        assert not _found_outside(text, _seen(_nfc(phrase)), spans), (phrase, text)
    for mark in ("[pred]", "[blank]", "</s>", "<unk>", "<pad>", "<extra_id_0>", "\ufffd"):
        assert not _found_outside(text, mark, spans, whole_word=False), text
    assert request.get("min_words", 0) <= len(text.split()) <= request.get("max_words", len(text)), text
    assert request.get("min_chars", 0) <= len(text) <= request.get("max_chars", len(text)), text
    if no_figures:
        own = [character for at, character in enumerate(text) if not any(low <= at < high for low, high in spans)]
        assert not [character for character in own if unicodedata.category(character) in ("Nd", "Sc")], text
