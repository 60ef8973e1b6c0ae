"""A request in plain English: after some worked examples, or alone for a chat model that keystitch has trained."""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.requests import examples as built_in
from keystitch.requests import variety
from keystitch.requests.request import Request
from keystitch.text import pairs, relations
from keystitch.text.function_words import FUNCTION_WORDS

SYSTEM = "You are a careful writer. You use the given words exactly, keep to the facts, and reply with the text alone."
_ONE_SENTENCE = "Write one natural sentence."
#: Each further attempt asks for this share of the length before it, since a text that fails is often too long.
_SHORTER = 0.8
_FROM_FACTS = "Write a short text from the facts."
#: Beyond these, a request is for a longer text than the built-in examples, which would make the model cut it short.
_SHORT_WORDS, _SHORT_KEYWORDS, _SHORT_SENTENCES = 60, 8, 3
_LONG_FORM = re.compile(
    r"(?i)\b(?:write|draft|compose|create|come up with)\b[^.:]{0,40}\b(?:post|article|essay|story|letter|e-?mail|poem|"
    r"limerick|song|paragraph|page|proposal|report|review|speech|list)s?\b"
)
_COPY = re.compile(r"(?i)\b(?:products?|meta description|ads?|advert\w*|listing|shop|SEO|marketing|catalog\w*)\b")
_BARE_TASK = re.compile(r"(?i)(?:please )?(?:write|compose) \w+ (?:\w+ )?(?:paragraph|sentence|text|line)s?\W*")
#: For a request that names no subject. A model would otherwise write about the request itself.
_SUBJECTS = (
    "a morning at the market",
    "a journey by train",
    "cooking dinner for friends",
    "a walk along the coast",
    "moving to a new town",
    "a garden in spring",
    "learning to swim",
    "a rainy weekend",
)


class Message(NamedTuple):
    role: str
    content: str


#: How English joins a head (0) and its dependent (1), by the labels of Universal Dependencies and of spaCy's models.
_JOINED = {
    label: pattern
    for pattern, labels in {
        "{1} {0}": "nsubj csubj amod compound advmod nummod det aux cop case mark neg",
        "{0} {1}": "obj dobj iobj dative attr acomp prep pobj prt compound:prt flat fixed",
        "{1} was {0}": "nsubj:pass nsubjpass",
        "{1}'s {0}": "nmod:poss poss",
        "{0} and {1}": "conj",
        "{0} of {1}": "nmod",
        "{0} for {1}": "obl",
        "{0} by {1}": "obl:agent",
        "{0} ... {1}": "xcomp acl",
        "{0} that {1}": "acl:relcl relcl",
        "{0} that ... {1}": "ccomp",
        "{0} when ... {1}": "advcl",
        "{0}, {1}": "appos list parataxis",
    }.items()
    for label in labels.split()
}


def _range(least: float, most: float, unit: str) -> str:
    if most == math.inf:
        return f"at least {least:.0f} {unit}{'s' * (least != 1)}" if least else ""
    amount = "exactly" if least == most else f"{least:.0f} to" if least else "at most"
    return f"{amount} {most:.0f} {unit}{'s' * (most != 1)}"


def _length(request: Request) -> str:
    """State the request's bounds in sentences and words, since models cannot count characters."""
    least, most = request.least, request.most
    fewest = max(least.words, min(round(least.chars / CHARS_PER_WORD), most.words))
    words = (
        most.in_words if most.in_words == math.inf else max(round(most.in_words * _SHORTER**request.attempt), fewest, 1)
    )
    parts = _range(least.sentences, most.sentences, "sentence"), _range(fewest, words, "word")
    return f"Length: {', '.join(filter(None, parts))}" if any(parts) else ""


def is_short(request: Request) -> bool:
    """Return whether the request is for a few sentences at most."""
    least, most = request.least, request.most
    is_bounded = min(most.words, most.sentences) < math.inf or most.in_words < _SHORT_WORDS
    if not is_bounded and _LONG_FORM.search(request.instruction or ""):
        return False
    return (
        (bool(request.relations) or request.is_phrase or 0 < len(request.keywords) <= _SHORT_KEYWORDS)
        and max(least.words, least.chars / CHARS_PER_WORD) <= _SHORT_WORDS
        and not _SHORT_WORDS < most.words < math.inf
        and least.sentences <= _SHORT_SENTENCES
    )


def _phrase(triple: relations.Triple) -> str:
    """A small model cannot use a label's name, but it can follow a phrase that has the relation."""
    head, label, dependent = triple
    pattern = _JOINED.get(label) or _JOINED.get(label.partition(":")[0])
    return pattern.format(head, dependent) if pattern else " | ".join(relations.fact(triple))


def _subject(request: Request) -> str:
    """Return a line that gives a subject to a request that has none, such as one whose keywords are `of` and `the`."""
    if request.facts or request.draft or request.relations or request.starts_with or request.ends_with:
        return ""
    is_bare = not request.instruction or _BARE_TASK.fullmatch(request.instruction)
    if not is_bare or not FUNCTION_WORDS.issuperset(" ".join(request.dictated).lower().split()):
        return ""
    return f"It is about {_SUBJECTS[(zlib.crc32(request.id.encode()) + request.attempt) % len(_SUBJECTS)]}."


def describe(request: Request) -> str:
    """Return the user's message for a request."""
    is_one = is_short(request) and request.least.sentences <= 1 and request.least.words <= _SHORT_WORDS / 2
    task = (
        built_in.HEADLINE
        if request.is_phrase
        else _FROM_FACTS
        if request.source
        else _ONE_SENTENCE
        if is_one
        else "Write a text."
    )
    lines = [request.instruction or task, _subject(request)]
    if request.source:
        lines.append(f"Facts: {request.source}")
    if request.draft:
        lines += [
            f"Copy this draft, and change as little as you can: {request.draft}",
            *_corrections(request, request.draft),
        ]
    described = [constraint.describe() for constraint in request.constraints]
    keywords, others = (described[:1], described[1:]) if request.keywords else ([], described)
    relations = [f"Build it around: {'; '.join(map(_phrase, request.relations))}"] if request.relations else []
    return "\n".join(filter(None, [*lines, *keywords, *relations, _length(request), *others]))


def in_words(source: Sequence[pairs.Piece]) -> str:
    """A `single-pass` source as a user's message. Models are trained on this wording, so it must never change."""
    before = {tag: piece.text[1:] for piece, tag in itertools.pairwise(source) if piece.kind == pairs.TEXT}
    after = [(tag, piece.text[1:]) for tag, piece in itertools.pairwise(source) if piece.kind == pairs.TEXT]
    labels = {
        pairs.WORDS: "Length in words: ",
        pairs.KEY: "Use these words in this order: ",
        pairs.FREE: "Use these words: ",
    }
    lines = [before.get(pairs.INSTRUCTION, "Write a text.")]
    if pairs.SOURCE in before:
        lines.append(f"Facts: {before[pairs.SOURCE]}")
    for tag, label in labels.items():
        if texts := [text for own, text in after if own == tag]:
            lines.append(label + ", ".join(texts))
    return "\n".join(lines)


def _is_copy(request: Request) -> bool:
    instruction = request.instruction or ""
    describes_row = request.template_facts and instruction.startswith("Describe")
    return bool(request.facts and (describes_row or _COPY.search(instruction)))


def _built_in_examples(request: Request) -> Sequence[Request]:
    if not is_short(request) or not request.language.lower().startswith("en") or request.draft:
        return ()
    if request.relations:
        return built_in.OF_RELATIONS
    if request.is_phrase:
        return built_in.PHRASES
    if _is_copy(request):
        return built_in.COPY
    # Words of an example without facts would stray into a text about facts.
    return [one for one in built_in.GENERAL if one.instruction or not request.facts]


def with_variety(request: Request, examples: Sequence[Request] | None) -> Request:
    """Return the request as a search should write it. Copy is varied, unless the user's own examples set its style."""
    return variety.varied(request) if examples is None and _built_in_examples(request) is built_in.COPY else request


def conversation(request: Request, system: str | None, examples: Sequence[Request] | None) -> list[Message]:
    """Without `examples` of the user's, a request for a short English text gets the built-in ones."""
    examples = _built_in_examples(request) if examples is None else examples
    questions = [describe(one) for one in (*examples, request)]
    if examples is built_in.COPY:
        openings = (*built_in.OPENINGS, variety.opening(request))
        questions = [f"{question}\n{opening}".rstrip() for question, opening in zip(questions, openings, strict=True)]
    messages = [Message("system", SYSTEM if system is None else system)] if system != "" else []
    for question, example in zip(questions, examples, strict=False):
        messages += [Message("user", question), Message("assistant", example.references[0])]
    return [*messages, Message("user", questions[-1])]


def _corrections(request: Request, text: str) -> list[str]:
    broken = ((constraint, list(constraint.violations(text))) for constraint in request.constraints)
    lines = (constraint.correction(text, violations) for constraint, violations in broken if violations)
    return list(dict.fromkeys(filter(None, lines)))


def correction(request: Request, text: str) -> str:
    """Return a message that asks for `text` again. What `describe` leaves to a search is named where it went wrong."""
    return "\n".join(["Write it again.", *_corrections(request, text), describe(request)])


def few_shot(request: Request, system: str | None, examples: Sequence[Request] | None) -> str:
    """A document for a model with no chat template to go on with. A line break ends each answer."""
    if examples is None and not (system or request.instruction or request.source):
        shown = [
            (", ".join(choices[0] for choices in one.keywords), one.references)
            for one in (*built_in.SENTENCES, request)
        ]
        answered = "".join(f"Words: {words}\nSentence: {references[0]}\n\n" for words, references in shown[:-1])
        return f"{answered}Words: {shown[-1][0]}\nSentence:"
    shapes = {"system": "{}\n\n", "user": "Task: {}\nAnswer:", "assistant": " {}\n\n"}
    messages = conversation(request, system or "", built_in.GENERAL if examples is None else examples)
    return "".join(shapes[role].format(content) for role, content in messages)
