"""What keeps a job's copy from filling up with one opening or one adjective.

A row's facts choose its opening and its stock words, so that its text does not depend on the other rows.
"""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import regex

from keystitch.constraints.ban import Ban
from keystitch.constraints.base import NOTHING, UNLIMITED, Constraint, Incremental, Violation
from keystitch.constraints.min_chars import MinChars
from keystitch.requests.examples import BY_NAME, OPENINGS
from keystitch.requests.request import Request
from keystitch.text.function_words import FUNCTION_WORDS
from keystitch.text.mentions import Span

#: A row may use the words of one of these, and any that its own request has.
_STOCK_WORDS = (
    ("perfect", "sleek", "discover"),
    ("stylish", "ideal", "experience"),
    ("versatile", "ultimate"),
    ("designed", "cozy"),
)
_SAYS_HOW_TO_START = regex.compile(r"(?i)\b(?:start|begin|open|lead)\w* (?:\w+ ){0,2}(?:with|by)\b")
_ECHO = regex.compile(r"(?i)\b([a-z]{4})\w*(?:[ ,-]+\w+){0,2}?[ ,-]+\1")
_WORD, _LONG_WORD = regex.compile(r"\p{L}+"), regex.compile(r"\p{L}{5,}")


@dataclass(frozen=True)
class _OpensOtherwise(Incremental):
    stale: tuple[str, ...]

    def violations(self, text: str) -> Iterator[Violation]:
        if text.startswith(self.stale):
            yield Violation("variety", "the text opens as most others do")

    def advance(self, state: int, text: str, start: int) -> int | None:
        """A first token that could lead there is refused too, or the model would go on to misspell the name."""
        first = text.lstrip()
        leads_there = first and not text[:start].strip() and any(one.startswith(first) for one in self.stale)
        return None if leads_there or text.startswith(self.stale) else state


@dataclass(frozen=True)
class _Worn(Ban):
    """Bars worn words, and their longer forms too. A model would otherwise write `Experiences the` to get by."""

    stock: tuple[str, ...]

    rule, complaint = "variety", "is a stock word, or echoes a word before it"

    @functools.cached_property
    def _dictated(self) -> str:
        return " ".join(self.request.dictated).casefold()

    def _words(self, text: str) -> Iterator[Span]:
        """Find the stock words, and the long words that the text has already used, unless the request dictates them."""
        worn = self.stock
        for match in _WORD.finditer(text):
            word = match[0].casefold()
            if word.startswith(worn):
                yield match.span()
            elif _LONG_WORD.match(word) and word not in FUNCTION_WORDS and word not in self._dictated:
                worn += (word,)

    def matches(self, text: str, start: int = 0) -> list[Span]:
        """An echo is a word right after another of its family, as in `comfy and comfortable`."""
        echoes = (one.span() for one in _ECHO.finditer(text, overlapped=True) if one[1].lower() not in FUNCTION_WORDS)
        return sorted(span for span in (*echoes, *self._words(text)) if span[0] >= start)

    def lookback(self, text: str, position: int) -> int:
        return 0


def _turn(request: Request) -> int:
    return zlib.crc32(str(request.facts).encode())


def opening(request: Request) -> str:
    """Return the prompt's line on how to start, unless the request says so. A model is safest with the name."""
    if request.starts_with or _SAYS_HOW_TO_START.search(request.instruction or ""):
        return ""
    if request.attempt > 1 or "keyword_within_chars" in request.values:
        return BY_NAME
    return OPENINGS[_turn(request) % len(OPENINGS)]


def varied(request: Request) -> Request:
    """Return the request with its opening, its share of the stock words and a fair length, which a search enforces."""
    own = _STOCK_WORDS[_turn(request) // len(OPENINGS) % len(_STOCK_WORDS)]
    given = f"{request.instruction} {request.evidence}".casefold()
    barred = tuple(word for words in _STOCK_WORDS for word in words if word not in own and word not in given)
    rules: list[Constraint] = [_Worn(request, barred)]
    if opening(request) not in ("", BY_NAME):
        rules.append(_OpensOtherwise(("The ", "This ", "Introducing ", *request.dictated)))
    is_only_in_chars = request.least == NOTHING and request.most == UNLIMITED._replace(chars=request.most.chars)
    if not request.attempt and is_only_in_chars and request.most.chars < len(str(request.facts)):
        rules.append(
            MinChars(int(request.most.chars / 2), len)
        )  # a shorter text seldom says anything about its product
    return replace(request, custom=(*request.custom, *rules))
