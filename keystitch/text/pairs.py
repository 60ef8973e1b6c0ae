"""Sentences cut at their keywords, and the pairs that each method learns from.

Training builds its pairs here, and decoding its prompts, so that the two cannot drift apart. A pair is made of pieces,
never of marked-up strings: text that looks like a tag stays text.
"""

import itertools
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keystitch.text import edits
from keystitch.text.mentions import MAX_KEYWORDS

TEXT = "text"
#: In a target: a keyword, in front of which the model predicts the end-of-segment mark.
KEYWORD = "keyword"
#: In a source: an entity that the target has too, which the tagger learns to tell.
KEPT = "kept"


class Piece(NamedTuple):
    """Text, with the space before it if there is one; or a tag, whose name is its kind."""

    kind: str
    text: str = ""


PRED, BLANK = Piece("pred"), Piece("blank")
EOS = Piece("eos")
END = Piece("end")
"""Ends a segment in `single-pass`."""
GLUE = Piece("glue")
"""Ends a segment that has no space before the next keyword, such as an opening quote."""
KEY, FREE = Piece("key"), Piece("free")
"""Stand before each keyword of a list: one whose order is fixed, or free."""
WORDS, SOURCE = Piece("words"), Piece("source")
INSTRUCTION = Piece("instruction")
START = Piece("start")
"""Ends the prompt of a decoder-only model."""
HEAD, RELATION, TAIL = Piece("head"), Piece("relation"), Piece("tail")
"""Stand before the three parts of a triple."""
SLOTS = tuple(Piece(f"slot{index}") for index in range(MAX_KEYWORDS + 1))
COMMON_TAGS = (PRED, BLANK, END, GLUE, KEY, FREE, WORDS, SOURCE, START)
TRIPLE_TAGS = (HEAD, RELATION, TAIL)
_GAPS_PER_SENTENCE = 3


class Pair(NamedTuple):
    source: tuple[Piece, ...]
    target: tuple[Piece, ...]


def show(pieces: Sequence[Piece]) -> str:
    """Pieces as the paper prints them."""
    prefixes = {TEXT: "", KEPT: "", KEYWORD: " [end]"}
    return "".join(prefixes.get(kind, f" [{kind}]") + text for kind, text in pieces).strip()


@dataclass(frozen=True)
class Example:
    """A sentence as s1 k1 s2 ... kn sn+1 (IPS, equation 2). Segments hold the spaces around the keywords."""

    keywords: tuple[str, ...]
    segments: tuple[str, ...]
    source: str = ""
    instruction: str = ""

    @classmethod
    def from_spans(
        cls, text: str, spans: Sequence[tuple[int, int]], source: str = "", instruction: str = ""
    ) -> "Example":
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        parts = [text[start:end] for start, end in itertools.pairwise(edges)]
        return cls(tuple(parts[1::2]), tuple(parts[::2]), source, instruction)

    @property
    def text(self) -> str:
        return "".join(segment + keyword for segment, keyword in zip(self.segments, (*self.keywords, ""), strict=True))

    def steps(self) -> Iterator[tuple[str, str]]:
        """Each segment with the keyword after it. A space goes with what follows it, as tokenizers have it."""
        segments = (" " + self.segments[0], *self.segments[1:])
        for segment, keyword in zip(segments, self.keywords, strict=False):
            yield (segment[:-1], " " + keyword) if segment.endswith(" ") else (segment, keyword)
        yield segments[-1], ""


class Hints(NamedTuple):
    words: int | None = None
    """The length of the sentence."""
    shuffled: tuple[str, ...] | None = None
    """The keywords in an order that means nothing."""


def _text(text: str) -> tuple[Piece, ...]:
    return (Piece(TEXT, text),) if text else ()


def preamble(source: str | None, words: int | None, instruction: str | None = None) -> tuple[Piece, ...]:
    """What every method's source starts with: the instruction, the context, and the length to aim at."""
    given = ((instruction, INSTRUCTION), (source, SOURCE))
    context = tuple(piece for text, tag in given if text for piece in (*_text(f" {text}"), tag))
    return (*context, WORDS, *_text(f" {words}")) if words else context


def staged_source(written: str, coming: Sequence[str]) -> tuple[Piece, ...]:
    """What is written so far, `[pred]`, and then each coming keyword with a `[blank]` after it."""
    return (*_text(written), PRED, *(piece for keyword in coming for piece in (*_text(f" {keyword}"), BLANK)))


def listed_source(keywords: Sequence[str], *, ordered: bool) -> tuple[Piece, ...]:
    return tuple(piece for keyword in keywords for piece in (KEY if ordered else FREE, *_text(f" {keyword}")))


def infill_source(keywords: Sequence[str]) -> tuple[Piece, ...]:
    slotted = zip(keywords, SLOTS[1:], strict=False)
    return (SLOTS[0], *(piece for keyword, slot in slotted for piece in (*_text(f" {keyword}"), slot)))


def gap_source(left: str, right: str) -> tuple[Piece, ...]:
    return (*_text(left), PRED, *_text(right))


def triples_source(triples: Sequence[Sequence[str]], kept: Container[str] = ()) -> tuple[Piece, ...]:
    def entity(name: str) -> Piece:
        return Piece(KEPT if name in kept else TEXT, f" {name}")

    parts = ((HEAD, entity(head), RELATION, *_text(f" {label}"), TAIL, entity(tail)) for head, label, tail in triples)
    return tuple(itertools.chain.from_iterable(parts))


def plain_target(text: str) -> tuple[Piece, ...]:
    return (*_text(f" {text}"), EOS)


def _is_glued(keyword: str) -> bool:
    return bool(keyword) and not keyword.startswith(" ")


def staged_pairs(example: Example, hints: Hints) -> Iterator[Pair]:
    """One pair per segment: earlier segments are shown, later ones are blank (IPS, figure 2)."""
    written = ""
    for stage, (segment, keyword) in enumerate(example.steps()):
        target = (*_text(segment), GLUE if _is_glued(keyword) else EOS)
        yield Pair(staged_source(written, example.keywords[stage:]), target)
        written += segment + keyword


def _listed(example: Example, hints: Hints) -> tuple[Piece, ...]:
    return listed_source(hints.shuffled or example.keywords, ordered=hints.shuffled is None)


def single_pass_pairs(example: Example, hints: Hints) -> Iterator[Pair]:
    target: list[Piece] = []
    for segment, keyword in example.steps():
        target += (*_text(segment), Piece(KEYWORD, keyword) if keyword else EOS)
    yield Pair(_listed(example, hints), tuple(target))


def k2s_pairs(example: Example, hints: Hints) -> Iterator[Pair]:
    yield Pair(_listed(example, hints), plain_target(example.text))


def infill_pairs(example: Example, hints: Hints) -> Iterator[Pair]:
    """T5's objective: all segments at once, each after its numbered mark."""
    target: list[Piece] = []
    for slot, (segment, keyword) in zip(SLOTS, example.steps(), strict=False):
        target += (slot, *_text(segment), *([GLUE] if _is_glued(keyword) else []))
    yield Pair(infill_source(example.keywords), (*target, EOS))


def mcmc_pairs(example: Example, hints: Hints) -> Iterator[Pair]:
    """The sentence from no keywords, for scoring. Then, for proposing, a few words from drafts that lack them."""
    yield Pair((BLANK,), plain_target(example.text))
    words, draws = edits.split_words(f" {example.text}"), random.Random(example.text)
    for place in draws.sample(range(len(words)), min(_GAPS_PER_SENTENCE, len(words))):
        draft = [word * is_left for word, is_left in zip(words, edits.thinned(words, draws), strict=True)]
        yield Pair(gap_source("".join(draft[:place]), "".join(draft[place + 1 :])), (*_text(words[place]), EOS))
