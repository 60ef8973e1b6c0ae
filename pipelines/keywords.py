"""Keywords of a sentence, as character spans (IPS, section 3.3)."""

import functools
import math
import random
from collections.abc import Callable, Sequence

from keystitch.config.prepare import KeywordSettings
from keystitch.errors import UsageError
from keystitch.text.guarantee import Span, locate, occurrences, overlaps

#: Languages that both extractors have stop words for. yake-rust panics on any other.
LANGUAGES = "ar bg br cz da de el en es et fa fi fr hi hr hu hy id it ja lt lv nl no pl pt ro ru sk sl sv tr uk zh"
_YAKE_CODES = {"cs": "cz", "nb": "no"}
#: Ranked beyond the count, in case the best are not whole words of the sentence or overlap each other.
_SPARE = 2

Ranker = Callable[[str, int], list[str]]


@functools.cache
def ranker(extractor: str, language: str, max_words: int) -> Ranker:
    """A function from a sentence and a count to that many candidates, best first."""
    language = _YAKE_CODES.get(language, language)
    if language not in LANGUAGES.split():
        raise UsageError(f"prepare.language: YAKE has no stop words for {language!r}. Choose from: {LANGUAGES}.")
    if extractor == "yake-rust":
        import yake_rust

        fast = yake_rust.Yake(language=language, ngrams=max_words)
        return lambda text, count: [keyword for keyword, _ in fast.get_n_best(text, n=count)]
    try:
        import yake
    except ImportError as error:
        raise UsageError(
            "prepare.keywords.extractor: yake is not installed. Install the `yake` extra (its licence file says "
            "AGPL-3.0), or choose yake-rust."
        ) from error
    original = yake.KeywordExtractor(lan=language, n=max_words)

    def rank(text: str, count: int) -> list[str]:
        original.config["top"] = count
        return [keyword for keyword, _ in original.extract_keywords(text)]

    return rank


def keyword_count(words: int, settings: KeywordSettings, draws: random.Random) -> int:
    rate = settings.rate * settings.rate_spread ** draws.uniform(-1, 1)
    return min(max(math.ceil(round(rate * words, 6)), settings.min_count), settings.max_count)


def extract_spans(text: str, settings: KeywordSettings, language: str, draws: random.Random) -> list[Span]:
    """YAKE's best keywords, in the sentence's order."""
    count = keyword_count(len(text.split()), settings, draws)
    max_words = settings.max_words if draws.random() < settings.phrase_share else 1
    spans: list[Span] = []
    for keyword in ranker(settings.extractor, language, max_words)(text, count * max_words + _SPARE):
        span = next((span for span in occurrences(text, keyword) if not overlaps(span, spans)), None)
        if span and len(spans) < count:
            spans.append(span)
    return sorted(spans)


def given_spans(text: str, keywords: Sequence[str]) -> list[Span]:
    """Where a corpus's own keywords stand, in any order and letter case; nowhere unless all of them do."""
    lowered = text.lower() if len(text.lower()) == len(text) else text
    for haystack, needles in ((text, keywords), (lowered, [keyword.lower() for keyword in keywords])):
        for ordered in (True, False):
            spans = [span for span in locate(haystack, [[needle] for needle in needles], ordered=ordered) if span]
            if len(spans) == len(keywords):
                return sorted(spans)
    return []
