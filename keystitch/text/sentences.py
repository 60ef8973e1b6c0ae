"""What a whole sentence looks like from the outside, and how many sentences a text has."""

import functools

import regex

from keystitch.text.languages import base_language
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
_OPEN_WORD = regex.compile(
    r"(?<!\d) (?:(?i:an|the|and|or|but|of|its|their|your|our)|With|For|To|In|(?<!(?:,|or|and) )[a-z])$"
)
#: A text with one of these is English. Others may well end in such a word, as German does in `an`.
ENGLISH_WORD = regex.compile(r"(?i)\b(?:the|and|of|to|with|for|at|is|are|its|his|their)\b")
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

_LIST_MARKER = r"(?:[-*+•–]|#{1,6}|\d{1,3}[.)]|[a-z][.)])[ \t]"
#: What counting looks at: the start of a paragraph or an item, a possible end of a sentence, a quote or a bracket.
_COUNTED = regex.compile(
    rf"(?P<item>^{_LIST_MARKER}|\n(?:\s*+{_LIST_MARKER}|\s*\n|(?<=(?:^|\n)#[^\n]*\n)))"
    r"""|(?P<stop>[\p{Sentence_Terminal}…\u037e]++)(?P<closers>(?:["'*_\p{Pi}\p{Pf}\p{Pe}]|\p{Zs}»(?!\w))*+)"""
    r"""|["\p{Ps}\p{Pe}“”«»]|(?<!\w)['‘](?=\p{L})|['’](?!\w)"""
)
_COUNTED_CLOSERS = _CLOSERS | {"„": "“”", "'": "'", "‘": "’"}
#: A last letter that may yet be an item's marker, or a last mark that may yet be an apostrophe.
_UNDECIDED_END = regex.compile(r"(?r)(?:(?<=(?:^|\n)[ \t]*)[a-z][.)]?|['’])\Z")
_LAST_WORDS = regex.compile(r"(?r)(?:[\w.]{1,20} )?[\w.%’'-]{0,30}")
_NEXT_WORD = regex.compile(r"(\s*+)[^\p{L}\p{N}\p{Sentence_Terminal}]{0,8}+([\p{L}\p{N}][\p{L}\p{N}\p{M}]{0,19})")
#: German writes an ordinal with a full stop, and the noun after it with a capital: `sein 25. Jubiläum`.
_GERMAN_ORDINAL = regex.compile(
    r"(?i)(?<=\b(?:d(?:e[mnrs]|ie|as)|(?<!\bi )am|im|vom|beim|zu[mr]|(?:[dkms]?ein|ihr|unser|eur|jed)(?:e[mnrs]?)?)"
    r" \d{1,3})\."
)
_GERMAN_OPENER = regex.compile(
    r"D(?:e[mnrs]|ie|as|ies\w*|a\w{0,5}|och|u)|E[rs]|Sie|Wir|Ich|Man|(?:[DKMS]?[Ee]in|Ihr|Unser|Jed|All)(?:e[mnrs]?)?"
    r"|A(?:b|ber|[mn]|uch|uf|us)|Bei|Für|Heute|Hier|I[mn]|Jetzt|Mit|Nach|Nur|So|Und|Vo[mnr]|W(?:as|enn|er|ie)|Zu[mr]?"
)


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
    """Return the closing marks that must still come after `text`, given those `before` it. None means one too many."""
    for mark in _PAIRED.findall(text):
        if before.endswith(mark) or before[-1:] + mark == "“”":  # Polish closes „ with ”
            before = before[:-1]
        elif mark in _CLOSERS:
            before += _CLOSERS[mark]
        else:
            return None
    return before


def is_dangling(text: str, language: str = "en") -> bool:
    """Return whether `text` stops where no sentence can: at a joining mark, or at an English article or the like."""
    ending = text.rstrip()[-16:].removesuffix(".")
    if ending.endswith(tuple(",;:-–—&(")):
        return True
    return language.startswith("en") and bool(_OPEN_WORD.search(ending) and ENGLISH_WORD.search(text))


def is_whole_sentence(text: str) -> bool:
    return starts_sentence(text) and may_end(text) and unclosed(text) == ""


def is_at_start(text: str, position: int) -> bool:
    """Whether a sentence or a line may start at `position`."""
    before = visible(text[:position]).rstrip(_BEFORE_FIRST_WORD)
    return not before or before.endswith("\n") or ends_sentence(before)


@functools.lru_cache(maxsize=1 << 14)
def _is_boundary(before: str, word: str, language: str) -> bool:
    """Ask sentencex, which knows each language's abbreviations, whether a sentence starts at `word`."""
    import sentencex

    return sentencex.segment(language, f"so {before}{word} so")[-1] == f"{word} so"


def _ends_at(stop: "regex.Match[str]", language: str) -> bool:
    """Return whether a sentence ends at these marks. Only the words beside them decide, so a yes is final."""
    text = stop.string
    if not (after := _NEXT_WORD.match(text, stop.end())) or _GERMAN_ORDINAL.match(text, stop.start()):
        return False
    space, word = after[1][:1] and " ", after[2]
    last_words = _LAST_WORDS.match(text, 0, stop.start())[0]
    before = last_words + stop["stop"][:4] + space
    is_after_number = last_words[-1:].isdigit() and stop["stop"] == "."
    if word[0].islower() and (stop["closers"] or (is_after_number and language != "en")):
        return False
    if is_after_number and language == "de" and not regex.search(r"\d{4}$|[.,]\d+$", last_words):
        return after.end() < len(text) and bool(space and _GERMAN_OPENER.fullmatch(word))
    # Most sentences end whatever the next word is, which is known at its first letter.
    if word[0].isalpha() and (space or not before.isascii()) and _is_boundary(before, word[0] + "xxx", language):
        return True
    return after.end() < len(text) and _is_boundary(before, word, language)


def _ends(text: str, language: str) -> tuple[list[int], int]:
    """Return where sentences end, and how many of those ends come before a quote or bracket that is still open."""
    ends: list[int] = []
    opened: list[tuple[str, int]] = []  # the marks that would close each, and how many ends came before it
    for match in _COUNTED.finditer(text):
        if match["item"]:
            opened.clear()
            ends += match.span()  # the marker of an item is no part of a sentence
            continue
        for position in range(match.end("stop") if match["stop"] else match.start(), match.end()):
            mark = text[position]
            if opened and mark in opened[-1][0]:
                del ends[opened.pop()[1] :]
            elif mark in _COUNTED_CLOSERS and not (mark in "\"'" and text[position - 1 : position].strip(" \n([:")):
                opened.append((_COUNTED_CLOSERS[mark], len(ends)))
        if match["stop"] and _ends_at(match, language):
            ends.append(match.end())
    return ends, opened[0][1] if opened else len(ends)


def _with_letters(text: str, ends: list[int]) -> list[tuple[int, int]]:
    parts = zip([0, *ends], [*ends, len(text)], strict=True)
    return [(low, high) for low, high in parts if any(map(str.isalpha, text[low:high]))]


def _count(text: str, ends: list[int]) -> int:
    return len(_with_letters(text, ends)) or int(bool(text.strip()))


def spans(text: str, language: str = "en") -> list[tuple[int, int]]:
    """Return the start and the end of each sentence, without the white space around it or an item's marker."""
    parts = _with_letters(text, _ends(text + " ", base_language(language))[0])
    return [(high - len(text[low:high].lstrip()), low + len(text[low:high].rstrip())) for low, high in parts]


def count_sentences(text: str, language: str = "en") -> int:
    """Count the sentences. A heading or an item of a list is one, and those inside quotes or brackets add none."""
    text = visible(text) + " "
    return _count(text, _ends(text, base_language(language))[0])


def least_sentences(text: str, language: str = "en") -> int:
    """Return a lower bound on the count of any text that starts with `text`."""
    text = visible(text)
    if undecided := _UNDECIDED_END.match(text):
        text = text[: undecided.start()]
    ends, certain = _ends(text, base_language(language))
    return _count(text, ends[:certain])
