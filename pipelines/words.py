"""The words of Chinese and Japanese, which no spaces mark."""

import regex

from keystitch.errors import UsageError
from keystitch.text.scripts import UNSPACED

SEGMENTED_LANGUAGES = ("ja", "zh")
_GAP = regex.compile(f"(?<={UNSPACED}) (?={UNSPACED})")
#: A text with a gap in every so many characters has been cut into words already.
_CHARS_PER_GAP = 8


def segment(text: str, language: str) -> list[str]:
    """The words of `text`, and the marks and spaces between them, by ICU's dictionary."""
    if _CHARS_PER_GAP * len(_GAP.findall(text)) > len(text):
        return regex.findall(r"\s+|\S+", text)
    try:
        from icu4py.breakers import WordBreaker
    except ImportError as error:
        raise UsageError(
            f"prepare.language: {language} is cut into words by icu4py, which is not installed. "
            "Install the `segment` extra: in a clone, pip install '.[segment]'."
        ) from error
    return list(WordBreaker(text, language))  # its `segments` count UTF-16 units, not characters


def count_words(text: str, language: str) -> int:
    if language not in SEGMENTED_LANGUAGES:
        return len(text.split())
    return sum(any(map(str.isalnum, part)) for part in segment(text, language))
