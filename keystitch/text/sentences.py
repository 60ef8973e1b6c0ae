"""What a whole sentence looks like from the outside: how it starts and ends, and that it closes what it opens."""

import regex

_START = regex.compile(r"""[\p{Lu}\p{Lt}\p{Lo}\p{N}\p{Pi}"'¿¡„]""")
_END = regex.compile(r"""[.!?…。！？؟।] ?["'”’»)\]」』）]*$""")
# Not after a short capitalised word or a single letter, which may be an abbreviation: Sen. or U.S.
# A footnote's number or a stray mark counts too, or a model would get round the rule by them.
_SECOND = regex.compile(
    r"""(?<=(?:\p{Ll}{4}|\p{Lu}{3}|\d[\ds]|\d[a-z]{2}|\b[a-z]{2,3}|[)%])(?:\.["”]?|[!?]))"""
    r"""[ \p{Lu}\p{S}\p{Ps}“‹—†‡*}]|(?<=\p{Ll}{4}\.)\d"""
)
_BEFORE_FIRST_WORD = " \"'“‘„«(¿¡*-"
_CLOSERS = {"(": ")", "[": "]", "“": "”", '"': '"'}
_PAIRED = regex.compile('[()\\[\\]“”"]')


def starts_sentence(text: str) -> bool:
    return _START.match(text) is not None


def ends_sentence(text: str) -> bool:
    return _END.search(text[-8:]) is not None


def starts_another(text: str, start: int) -> bool:
    """Whether a second sentence starts at `start`, with its space or without."""
    return _SECOND.match(text, start) is not None


def unclosed(text: str, before: str = "") -> str | None:
    """The closing marks that are owed after `text`, given those owed `before` it; None if it closes one too many."""
    for mark in _PAIRED.findall(text):
        if before.endswith(mark):
            before = before[:-1]
        elif mark in _CLOSERS:
            before += _CLOSERS[mark]
        else:
            return None
    return before


def is_whole_sentence(text: str) -> bool:
    return starts_sentence(text) and ends_sentence(text) and unclosed(text) == ""


def is_at_start(text: str, position: int) -> bool:
    """Whether a sentence or a line may start at `position`."""
    before = text[:position].rstrip(_BEFORE_FIRST_WORD)
    return not before or before.endswith("\n") or ends_sentence(before)


def count_sentences(text: str) -> int:
    """A heading or an item of a list is one too. Abbreviations are those of English."""
    import sentencex

    return sum(any(map(str.isalpha, part)) for part in sentencex.segment("en", text)) or int(bool(text.strip()))
