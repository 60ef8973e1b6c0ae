"""The guarantee, as checks on a string. The decoders steer by the same rules that each output is checked against."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import regex

from keystitch.text import numbers, phrases, scripts, sentences
from keystitch.text.request import Request

Span = tuple[int, int]

_WORD = scripts.WORD
UNSPACED, WORD_CHARACTER = regex.compile(scripts.UNSPACED), regex.compile(_WORD)
_UNSEEN = f"{scripts.INVISIBLE}*"
# Each pattern matches at a keyword's edge when the text runs on across it. What is invisible makes no edge.
_RUNS_ON_BEFORE = regex.compile(
    rf"(?<={_WORD}{_UNSEEN})(?={_WORD})|(?<=\d[.,:]{_UNSEEN})(?=\d)|(?=\p{{M}})"
    rf"|(?<={_WORD}['’]{_UNSEEN})(?=\p{{L}})(?={_WORD})(?!(?<={scripts.ELISION}{_UNSEEN}){scripts.AFTER_ELISION})"
)
_RUNS_ON_AFTER = regex.compile(
    rf"(?<={_WORD}){_UNSEEN}(?:{_WORD}|['’](?![sS](?!{_WORD}))(?={_WORD})\p{{L}})"  # `'s` alone is a possessive
    rf"|(?<=\d){_UNSEEN}[.,:]\d|\p{{M}}"
)
CONTROL_MARK = regex.compile(
    r"\[(?:pred|blank|bos|eos|end|glue|free|words|source|start|slot\d+|UNK|PAD|MASK)\]"
    r"|</?s>|<(?:unk|pad|mask|extra_id_\d+)>|<\|\w+\|>|[\ufffd⁇]"
)
FIGURE = regex.compile(r"[\p{N}\p{Sc}]")
#: Characters after a keyword that can decide whether it runs on: an apostrophe, an s and a letter.
EDGE_REACH = 3
_MAX_TRIES = 1000


def runs_on_before(text: str, start: int) -> bool:
    return start > 0 and not text[start - 1].isspace() and _RUNS_ON_BEFORE.match(text, start) is not None


def runs_on_after(text: str, end: int) -> bool:
    return _RUNS_ON_AFTER.match(text, end) is not None


def occurrences(text: str, keyword: str, start: int = 0) -> Iterator[Span]:
    """Where `keyword` stands in `text` as a whole word."""
    while (start := text.find(keyword, start)) >= 0:
        if not runs_on_before(text, start) and not runs_on_after(text, start + len(keyword)):
            yield start, start + len(keyword)
        start += 1


def overlaps(span: Span, others: Sequence[Span | None]) -> bool:
    return any(other and span[0] < other[1] and other[0] < span[1] for other in others)


def _apart(options: Sequence[Sequence[Span]], taken: list[Span | None], tries: Iterator[int]) -> list[Span] | None:
    """One of each keyword's spans, so that none overlap. A phrase's first mention may cut into another's only one."""
    if not options:
        return []
    for span, _ in zip((span for span in options[0] if not overlaps(span, taken)), tries, strict=False):
        if (rest := _apart(options[1:], [*taken, span], tries)) is not None:
            return [span, *rest]
    return None


def mentions(text: str, choices: Sequence[str], capitalised: Container[str] = ()) -> list[Span]:
    """Where any of `choices` stands. Those in `capitalised` count only at the start of a sentence."""
    return [
        span
        for word in choices
        for span in occurrences(text, word)
        if word not in capitalised or sentences.is_at_start(text, span[0])
    ]


def locate(
    text: str,
    keywords: Sequence[Sequence[str]],
    *,
    ordered: bool,
    taken: Sequence[Span | None] = (),
    capitalised: Container[str] = (),
) -> list[Span | None]:
    """A span of its own for each keyword that `text` has, and None for the others."""
    found = [mentions(text, choices, capitalised) for choices in keywords]
    if ordered:
        # The longest chain of spans in order: for each end position, the best chain that ends there.
        chains: dict[int, dict[int, Span]] = {0: {}}
        for index, options in enumerate(found):
            before = sorted(chains.items())
            for span in options:
                chain = max((chain for end, chain in before if end <= span[0]), key=len) | {index: span}
                if len(chain) > len(chains.get(span[1], {})):
                    chains[span[1]] = chain
        best = max((chain for _, chain in sorted(chains.items())), key=len)
        return [best.get(index) for index in range(len(keywords))]
    order = sorted(range(len(keywords)), key=lambda index: -max(map(len, keywords[index])))  # phrases first
    if apart := _apart([found[index] for index in order], list(taken), iter(range(_MAX_TRIES))):
        return [span for _, span in sorted(zip(order, apart, strict=True))]
    spans: list[Span | None] = [None] * len(keywords)
    for index in order:
        spans[index] = next((span for span in found[index] if not overlaps(span, [*spans, *taken])), None)
    return spans


def locate_request(request: Request, text: str) -> list[Span | None]:
    own = locate(
        text, request.keywords[: request.own_keywords], ordered=request.ordered, capitalised=request.capitalised
    )
    return own + locate(text, request.keywords[request.own_keywords :], ordered=False, taken=own)


def _matches(pattern: phrases.Pattern, text: str, start: int) -> Iterator[Span]:
    """In the text as a reader sees it. A zero-width space may hide a word, and may also part two."""
    if scripts.visible(text) == text:
        yield from phrases.find(pattern, text, start)
        return
    for kept in ("", "\u200b"):
        places = [at for at, character in enumerate(text) if scripts.visible(character) or character == kept]
        for low, high in phrases.find(pattern, "".join(text[at] for at in places)):
            if places[high - 1] >= start:
                yield places[low], places[high - 1] + 1


def spans_outside(pattern: phrases.Pattern, text: str, spans: Sequence[Span | None], start: int = 0) -> Iterator[Span]:
    """The matches from `start` on that do not lie inside a keyword."""
    for low, high in dict.fromkeys(_matches(pattern, text, start)):
        if not any(span and span[0] <= low and high <= span[1] for span in spans):
            yield low, high


def outside_keywords(pattern: phrases.Pattern, text: str, spans: Sequence[Span | None], start: int = 0) -> str:
    """The first of those, or an empty string."""
    return next((text[low:high] for low, high in spans_outside(pattern, text, spans, start)), "")


class Violation(NamedTuple):
    rule: str
    """The request's field, or else `control_mark` or `grounded`."""
    message: str
    span: Span | None = None
    """Of what must not be there."""


def _keyword_violations(request: Request, text: str, spans: Sequence[Span | None]) -> Iterator[Violation]:
    if len(spans) != len(request.keywords):
        yield Violation("keywords", "there is not one span per keyword")
        return
    for index, (choices, span) in enumerate(zip(request.keywords, spans, strict=True)):
        if span is None or text[span[0] : span[1]] not in choices:
            yield Violation("keywords", f"keyword {choices[0]!r} is missing")
        elif runs_on_before(text, span[0]) or runs_on_after(text, span[1]):
            yield Violation("keywords", f"keyword {choices[0]!r} is not a whole word", span)
        elif text[span[0] : span[1]] in request.capitalised and not sentences.is_at_start(text, span[0]):
            yield Violation("keywords", f"keyword {choices[0]!r} has a capital in mid-sentence", span)
        elif overlaps(span, spans[:index]):
            yield Violation("keywords", f"keyword {choices[0]!r} shares its span", span)
        elif (
            request.ordered
            and index < request.own_keywords
            and any(earlier and earlier > span for earlier in spans[:index])
        ):
            yield Violation("order", f"keyword {choices[0]!r} is out of order", span)


def violations(request: Request, text: str, spans: Sequence[Span | None]) -> Iterator[Violation]:
    """Every way in which `text` breaks the guarantee."""
    yield from _keyword_violations(request, text, spans)
    for span in spans_outside(phrases.of(request.avoid), text, spans) if request.avoid else ():
        yield Violation("avoid", f"{text[slice(*span)]!r} was to be avoided", span)
    for span in spans_outside(CONTROL_MARK, text, spans):
        yield Violation("control_mark", f"{text[slice(*span)]!r} is a control mark", span)
    yield from _outside_bounds(len(text.split()), request.min_words, request.max_words, "words")
    if len(text) > (request.max_chars or len(text)):
        yield Violation("max_chars", f"{len(text)} characters is above max_chars")
    if request.min_sentences or request.max_sentences:
        count = sentences.count_sentences(text)
        yield from _outside_bounds(count, request.min_sentences, request.max_sentences, "sentences")
    if not text.startswith(request.starts_with or ""):
        yield Violation("starts_with", f"the text does not start with {request.starts_with!r}")
    if not text.endswith(request.ends_with or ""):
        yield Violation("ends_with", f"the text does not end with {request.ends_with!r}")
    if request.numbers is not None and (number := numbers.invented(text, request.numbers)):
        yield Violation("grounded", f"the number {number} is not in the request")


def _outside_bounds(count: int, least: int | None, most: int | None, unit: str) -> Iterator[Violation]:
    if not (least or 0) <= count <= (most or count):
        yield Violation(f"{'min' if count < (least or 0) else 'max'}_{unit}", f"{count} {unit} is outside the bounds")


def violation(request: Request, text: str, spans: Sequence[Span | None]) -> str | None:
    """How `text` first breaks the guarantee, or None if it keeps it."""
    return next((one.message for one in violations(request, text, spans)), None)
