"""Keywords of a sentence, as character spans (IPS, section 3.3)."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence

import regex

from keystitch.config.prepare import KeywordSettings
from keystitch.errors import UsageError
from keystitch.pipelines.words import SEGMENTED_LANGUAGES, count_words, segment
from keystitch.text.mentions import UNSPACED, Span, locate, occurrences, overlaps

#: Languages that both extractors have stop words for. yake-rust panics on any other.
LANGUAGES = "ar bg br cz da de el en es et fa fi fr hi hr hu hy id it ja lt lv nl no pl pt ro ru sk sl sv tr uk zh"
_YAKE_CODES = {"cs": "cz", "nb": "no"}
#: Ranked beyond the count, in case the best are not whole words of the sentence or overlap each other.
_SPARE = 2
#: YAKE takes a word of fewer than three characters for a stop word, and most Chinese words have two.
_PADDING = "之"
_GRAMMATICAL = regex.compile(r"\p{Hiragana}+")
_FOLDED = str.maketrans("’‘ʼ“”‐‑ıς", "'''\"\"--iσ")
#: What is written on to a word without making another of it: Korean's particles, and Turkish's endings of names.
_SUFFIX = regex.compile(r"(?<=\p{Hangul})\p{Hangul}+|(?<=\b\p{Lu}\p{L}+)['’](?![st]\b)\p{Ll}+")

Ranker = Callable[[str, int], list[str]]


def has_stop_words(language: str) -> bool:
    return _YAKE_CODES.get(language, language) in LANGUAGES.split()


@functools.cache
def ranker(extractor: str, language: str, max_words: int) -> Ranker:
    """A function from a sentence and a count to that many candidates, best first."""
    if not has_stop_words(language):
        raise UsageError(
            f"prepare.language: YAKE has no stop words for {language!r}. "
            f"Give the corpus a keywords column, or choose from: {LANGUAGES}."
        )
    language = _YAKE_CODES.get(language, language)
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


@functools.cache
def _stop_words(language: str) -> set[str]:
    import yake_rust

    return yake_rust.Yake(language=language).stopwords


def _spaced(text: str, language: str) -> tuple[str, Callable[[str], Iterable[Span]]]:
    """`text` as YAKE needs it, and a function from a keyword of that to its places in `text`."""
    if language not in SEGMENTED_LANGUAGES:
        return text, functools.partial(occurrences, text)
    parts = segment(text, language)
    edges = itertools.pairwise([0, *itertools.accumulate(map(len, parts))])
    words, spans = [], []
    for part, span in zip(parts, edges, strict=True):
        if not part.isspace():
            is_content = part not in _stop_words(language) and not _GRAMMATICAL.fullmatch(part)
            words.append(part + _PADDING * bool(is_content and part.isalpha() and UNSPACED.match(part)))
            spans.append(span)

    def places(keyword: str) -> Iterable[Span]:
        wanted = keyword.split()
        starts = (at for at in range(len(words)) if words[at : at + len(wanted)] == wanted)
        found = ((spans[at][0], spans[at + len(wanted) - 1][1]) for at in starts)
        return (span for span in found if span in occurrences(text, text[slice(*span)], span[0]))

    return " ".join(words), places


def extract_spans(text: str, settings: KeywordSettings, language: str, draws: random.Random) -> list[Span]:
    """YAKE's best keywords, in the sentence's order."""
    count = keyword_count(count_words(text, language), settings, draws)
    max_words = settings.max_words if draws.random() < settings.phrase_share else 1
    spans: list[Span] = []
    spaced, places = _spaced(text, language)
    for keyword in ranker(settings.extractor, language, max_words)(spaced, count * max_words + _SPARE):
        span = next((span for span in places(keyword) if not overlaps(span, spans)), None)
        if span and len(spans) < count:
            spans.append(span)
    return sorted(spans)


def _folded(text: str) -> str:
    """In lower case and with plain apostrophes. Each character stays one, which `İ` does not under `lower`."""
    return "".join(character.lower()[0] for character in text).translate(_FOLDED)


def _with_suffixes(text: str, keyword: str) -> list[str]:
    """The whole words that `keyword` begins, since only a whole word keeps the guarantee."""
    ends = (match.end() for match in regex.finditer(regex.escape(keyword), _folded(text)))
    return [keyword + _folded(suffix[0]) for end in ends if (suffix := _SUFFIX.match(text, end))]


def given_spans(text: str, keywords: Sequence[str]) -> list[Span]:
    """Where a corpus's own keywords stand, in any order and letter case; nowhere unless all of them do."""

    def tries() -> Iterable[tuple[str, list[list[str]]]]:
        yield text, [[keyword] for keyword in keywords]
        yield _folded(text), [[_folded(keyword)] for keyword in keywords]
        yield _folded(text), [[keyword, *_with_suffixes(text, keyword)] for keyword in map(_folded, keywords)]

    for haystack, needles in tries():
        for ordered in (True, False):
            spans = [span for span in locate(haystack, needles, ordered=ordered) if span]
            if len(spans) == len(keywords):
                return sorted(spans)
    return []
