"""Finding any of many phrases as whole words. A trie of words makes a thousand cost about as much as one."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import regex

from keystitch.text import scripts

_PIECES = regex.compile(rf"{scripts.WORD}+|\s+|.")
_SPACES = regex.compile(r"\s+")
#: Turkish pairs i with İ and ı with I. The trie takes all four for one letter, and `_is_same` tells them apart.
_ALIKE = str.maketrans({"’": "'", "ı": "i", "\u0307": None})
_ENDS = None


@functools.lru_cache(maxsize=1 << 16)
def _key(piece: str) -> str:
    return " " if _SPACES.match(piece) else piece.casefold().translate(_ALIKE)


@functools.lru_cache(maxsize=1 << 12)
def _is_same(phrase: str, found: str) -> bool:
    phrase, found = (_SPACES.sub(" ", one).replace("’", "'") for one in (phrase, found))
    return regex.fullmatch(regex.escape(phrase), found, regex.IGNORECASE | regex.FULLCASE) is not None


class Phrases:
    """They match in any letter case, spacing or kind of apostrophe."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._trie: dict[str | None, Any] = {}
        self.reach = 1
        """How far back from its end a match may start. Case folding may triple a length."""
        for given in phrases:
            phrase, node = " ".join(unicodedata.normalize("NFC", scripts.visible(given)).split()), self._trie
            for piece in _PIECES.findall(phrase):
                node = node.setdefault(_key(piece), {})
            node.setdefault(_ENDS, []).append(phrase)
            self.reach = max(self.reach, 3 * len(phrase) + 1)

    def spans(self, text: str, start: int = 0) -> Iterator[tuple[int, int]]:
        """The longest match at each place: a short one inside a keyword is exempt, and must not hide a longer."""
        # The piece that has the character before `start` begins too early, and is only read to find its end.
        low = max(start - 1, 0)
        pieces = _PIECES.findall(text, low)
        keys = list(map(_key, pieces))
        for first, key in enumerate(keys):
            if key in self._trie and low >= start:
                node: Any = self._trie
                high, longest = low, 0
                for index in range(first, len(keys)):
                    if (node := node.get(keys[index])) is None:
                        break
                    high += len(pieces[index])
                    if _ENDS in node and any(_is_same(phrase, text[low:high]) for phrase in node[_ENDS]):
                        longest = high
                if longest:
                    yield low, longest
            low += len(pieces[first])

    def __contains__(self, text: str) -> bool:
        return (0, len(text)) in self.spans(text)


@functools.lru_cache(maxsize=256)
def of(phrases: tuple[str, ...]) -> Phrases:
    return Phrases(phrases)


Pattern: TypeAlias = "Phrases | regex.Pattern[str]"


def find(pattern: Pattern, text: str, start: int = 0) -> Iterable[tuple[int, int]]:
    """Where it matches from `start` on. Matches may overlap."""
    if isinstance(pattern, Phrases):
        return pattern.spans(text, start)
    return (match.span() for match in pattern.finditer(text, start, overlapped=True))
