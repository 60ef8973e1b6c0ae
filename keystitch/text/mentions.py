"""Where keywords stand in a text as whole words, and how each gets a span of its own."""

from collections.abc import Container, Iterator, Sequence

import regex

from keystitch.text import scripts, sentences

Span = tuple[int, int]
#: For each keyword, its forms: the strings of which one must appear.
Keywords = tuple[tuple[str, ...], ...]

MAX_KEYWORDS = 32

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
#: Characters after which a keyword may follow without a space.
OPENERS = frozenset("\"'“‘„«([{¿¡-–—/$£€#@")
#: Characters after a keyword that can decide whether it runs on: an apostrophe, an s and a letter.
EDGE_REACH = 3
_MAX_TRIES = 1000
#: This many characters before a word show whether it opens a sentence.
_SENTENCE_REACH = 40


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


def _opens_sentence(text: str, start: int) -> bool:
    before = text[max(start - _SENTENCE_REACH, 0) : start]
    return sentences.is_at_start(before, len(before))


def mentions(text: str, forms: Sequence[str], capitalised: Container[str] = ()) -> list[Span]:
    """Return where any of `forms` stands. Those in `capitalised` count only at the start of a sentence."""
    return [
        (start, end)
        for form in forms
        for start, end in occurrences(text, form)
        if form not in capitalised or _opens_sentence(text, start)
    ]


def around(text: str, form: str, inner: Span) -> Iterator[Span]:
    """Yield the spans around `inner` in which `form` stands, or would stand if the text went on to finish it."""
    for start in range(max(inner[1] - len(form), 0), inner[0] + 1):
        if form.startswith(text[start : start + len(form)]):
            yield start, start + len(form)


def locate_in_turn(text: str, keywords: Sequence[Sequence[str]], capitalised: Container[str] = ()) -> list[Span | None]:
    """Return spans for a text that is still being written, where a keyword counts only after all that precede it."""
    spans: list[Span | None] = []
    end = 0
    for forms in keywords:
        later = (span for span in mentions(text, forms, capitalised) if span[0] >= end)
        spans.append(span := min(later, key=lambda span: span[1], default=None))
        end = span[1] if span else len(text)
    return spans


def _longest_chain(found: Sequence[Sequence[Span]]) -> dict[int, Span]:
    """Return spans in order for as many keywords as possible."""
    chains: list[tuple[int, dict[int, Span]]] = [(0, {})]  # for each length, the chain that ends earliest, and where
    for index, options in enumerate(found):
        by_end = sorted(options, key=lambda span: span[1])
        for length, (end, chain) in reversed(list(enumerate(chains, 1))):
            span = next((span for span in by_end if span[0] >= end), None)
            if span and (length == len(chains) or span[1] < chains[length][0]):
                chains[length : length + 1] = [(span[1], chain | {index: span})]
    return chains[-1][1]


def locate(
    text: str,
    keywords: Sequence[Sequence[str]],
    *,
    ordered: bool,
    taken: Sequence[Span | None] = (),
    capitalised: Container[str] = (),
) -> list[Span | None]:
    """Return a span of its own for each keyword that `text` has, and None for the others."""
    found = [mentions(text, forms, capitalised) for forms in keywords]
    if ordered:
        return list(map(_longest_chain(found).get, range(len(keywords))))
    order = sorted(range(len(keywords)), key=lambda index: -max(map(len, keywords[index])))  # phrases first
    if apart := _apart([found[index] for index in order], list(taken), iter(range(_MAX_TRIES))):
        return [span for _, span in sorted(zip(order, apart, strict=True))]
    spans: list[Span | None] = [None] * len(keywords)
    for index in order:
        spans[index] = next((span for span in found[index] if not overlaps(span, [*spans, *taken])), None)
    return spans
