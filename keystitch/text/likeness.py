"""Whether two texts are the same, or nearly so."""

import difflib
import re

#: Texts are alike if this share of their words is common to both, in the same order.
ALIKE = 0.8
#: Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_ASCII_WORDS = bytes(ord(one.lower() if one.isascii() and _WORD.match(one) else " ") for one in map(chr, range(256)))


def words(text: str) -> list[str]:
    if text.isascii():  # several times as fast, and a job compares all its texts
        return text.encode().translate(_ASCII_WORDS).decode().split()
    return _WORD.findall(text.casefold())


def are_alike(first: list[str], second: list[str]) -> bool:
    """Compare two texts' `words`. Short phrases also count as alike if only their order differs."""
    shared = set(first) & set(second)
    most = min(sum(word in shared for word in first), sum(word in shared for word in second))
    if 2 * most < ALIKE * (len(first) + len(second)):
        return False
    return sorted(first) == sorted(second) or difflib.SequenceMatcher(None, first, second, False).ratio() >= ALIKE
