"""What a whole sentence looks like from the outside: how it starts and ends, and that it closes what it opens."""

import regex

from keystitch.text.scripts import visible

_START = regex.compile(r"""[\p{Lu}\p{Lt}\p{Lo}\p{N}\p{Pi}"'¿¡„‚»「『（《【]""")
# French puts a space before a closing quote, and German closes with the marks that open in English.
_END = regex.compile(r"""[\p{Sentence_Terminal}…\u037e](?:\p{Zs}?["'\p{Pf}\p{Pe}]|\p{Pi})* ?$""")
# Not after a short capitalised word or a single letter, which may be an abbreviation: Sen. or U.S.
# A footnote's number or a stray mark counts too, or a model would get round the rule by them.
_SECOND = regex.compile(
    r"""(?<=(?:\p{Ll}{4}|\p{Lu}{3}|\d[\ds]|\d[a-z]{2}|\b[a-z]{2,3}|[)%])(?:\.["”]?|[!?]))"""
    r"""[ \p{Lu}\p{S}\p{Ps}“‹—†‡*}]|(?<=\p{Ll}{4}\.)\d"""
    r"""|(?<=(?![.!?．])\p{Sentence_Terminal}[\p{Pf}\p{Pe}]?)[ \p{L}\p{N}\p{Ps}“]"""  # 。 and । end no abbreviation
)
_BEFORE_FIRST_WORD = " \"'“‘„«(¿¡*-「『（\xa0\u202f"
_CLOSERS = dict(zip('([“"„«»（「『《【', ')]”"“»«）」』》】', strict=True))
_PAIRED = regex.compile(f"[{regex.escape(''.join([*_CLOSERS, *_CLOSERS.values()]))}]")
#: By the script of the last letter. Thai and Lao end a sentence with no mark.
_FULL_STOPS = [
    (regex.compile(rf"(?r)[{script}]\P{{L}}*$"), stop)
    for script, stop in {
        r"\p{Han}\p{Hiragana}\p{Katakana}ー": "。",
        r"\p{Thai}\p{Lao}": "",
        r"\p{Devanagari}\p{Bengali}\p{Gurmukhi}": "।",
        r"\p{Armenian}": "։",
        r"\p{Ethiopic}": "።",
        r"\p{Khmer}": "។",
        r"\p{Myanmar}": "။",
    }.items()
]


def starts_sentence(text: str) -> bool:
    return _START.match(visible(text[:8])) is not None


def ends_sentence(text: str) -> bool:
    return _END.search(visible(text[-8:])) is not None


def full_stop(text: str) -> str:
    """The mark that would end `text`."""
    return "." if text.isascii() else next((stop for script, stop in _FULL_STOPS if script.match(text)), ".")


def may_end(text: str) -> bool:
    """Whether `text` has its end mark, or is in a script that needs none."""
    return ends_sentence(text) or not full_stop(text)


def starts_another(text: str, start: int) -> bool:
    """Whether a second sentence starts at `start`, with its space or without."""
    return _SECOND.match(text, start) is not None


def unclosed(text: str, before: str = "") -> str | None:
    """The closing marks that are owed after `text`, given those owed `before` it; None if it closes one too many."""
    for mark in _PAIRED.findall(text):
        if before.endswith(mark) or before[-1:] + mark == "“”":  # Polish closes „ with ”
            before = before[:-1]
        elif mark in _CLOSERS:
            before += _CLOSERS[mark]
        else:
            return None
    return before


def is_whole_sentence(text: str) -> bool:
    return starts_sentence(text) and may_end(text) and unclosed(text) == ""


def is_at_start(text: str, position: int) -> bool:
    """Whether a sentence or a line may start at `position`."""
    before = visible(text[:position]).rstrip(_BEFORE_FIRST_WORD)
    return not before or before.endswith("\n") or ends_sentence(before)


def count_sentences(text: str) -> int:
    """A heading or an item of a list is one too. Abbreviations are those of English."""
    import sentencex

    text = visible(text)
    return sum(any(map(str.isalpha, part)) for part in sentencex.segment("en", text)) or int(bool(text.strip()))
