"""A request in plain English: after some worked examples, or alone for a chat model that keystitch has trained."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.requests.request import Request
from keystitch.text import pairs, relations

SYSTEM = "You are a careful writer. You use the given words exactly, keep to the facts, and reply with the text alone."
_ONE_SENTENCE = "Write one natural sentence."
_PHRASE = "Write a headline."
#: Each further attempt asks for this share of the length before it, since a text that fails is often too long.
_SHORTER = 0.8
_FROM_FACTS = "Write a short text from the facts."
#: Beyond these, a request is for a longer text than the built-in examples, which would make the model cut it short.
_SHORT_WORDS, _SHORT_KEYWORDS, _SHORT_SENTENCES = 60, 8, 3
_LONG_FORM = re.compile(
    r"(?i)\b(?:write|draft|compose|create|come up with)\b[^.:]{0,40}\b(?:post|article|essay|story|letter|e-?mail|poem|"
    r"limerick|song|paragraph|page|proposal|report|review|speech|list)s?\b"
)


class Message(NamedTuple):
    role: str
    content: str


def _example(reference: str, keywords: str, **fields: Any) -> Request:
    return Request("", tuple((word,) for word in keywords.split("|")), ordered=False, references=(reference,), **fields)


EXAMPLES = (
    _example("A baker is taking warm bread out of the oven.", "bread|oven|take"),
    _example(
        "The Harbour Inn is a cheap hotel in the old town near Castle Gate. It has a rating of 4 out of 5 and does not "
        "allow pets.",
        "Harbour Inn|hotel|old town|Castle Gate",
        instruction="Describe the place.",
        source="name: Harbour Inn; type: hotel; price: cheap; rating: 4 out of 5; area: old town; petsAllowed: no; "
        "near: Castle Gate",
    ),
    _example(
        "The Brisa is a quiet table fan with a timer and 3 speeds.",
        "table fan|quiet",
        instruction="Describe Brisa: 30 cm; 3 speeds; timer; 45 W",
        values={"max_chars": 70},
    ),
    _example("Two hikers read a map before they crossed the bridge.", "bridge|cross|map|read"),
)
PHRASE_EXAMPLES = (
    _example(
        "Quiet Table Fan With Timer",
        "Fan",
        instruction=_PHRASE,
        source="name: Brisa Fan; a quiet table fan; 3 speeds; timer",
        values={"max_chars": 30},
    ),
    _example(
        "Sourdough Baked Every Morning",
        "Sourdough",
        instruction=_PHRASE,
        source="Our bakery makes sourdough bread each morning, from rye.",
        values={"max_chars": 30},
    ),
    _example(
        "A Tent for Windy Nights",
        "Tent",
        instruction=_PHRASE,
        source="name: Ridge Tent\nIt stands firm in wind, and packs small.",
        values={"max_chars": 30},
    ),
)
_OF_RELATIONS = tuple(
    Request("", (), relations=tuple(tuple(triple.split()) for triple in triples.split("|")), references=(reference,))
    for reference, triples in (
        ("The driver opened the back door for us.", "opened nsubj driver|opened obj door|door amod back"),
        ("We want to rent a flat for the summer.", "want xcomp rent|rent obl summer"),
        ("I can recommend the fish soup and the bread.", "soup compound fish|soup conj bread"),
        ("She said that the price of the tickets had risen.", "said ccomp risen|price nmod tickets"),
    )
)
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
#: A base model learns the task from its examples alone, so it needs more of them, and plainer ones.
_SENTENCES = (
    _example("Heavy snow closed the road for two days.", "snow|road"),
    _example("She wrote a letter to her brother last night.", "letter|brother"),
    _example("The children planted flowers in the school garden.", "children|flowers|garden"),
    _example("We missed the train because the taxi was late.", "missed the train|taxi"),
    _example("A doctor examined his knee after the match.", "doctor|knee|match"),
    _example("Prices rose sharply at the fish market this week.", "rose|market"),
    _example("He plays the piano while his wife sings.", "piano|sings"),
    _example("An old cat was sleeping under the kitchen table.", "cat|sleeping|table"),
)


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


def _is_short(request: Request) -> bool:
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


def describe(request: Request) -> str:
    """Return the user's message for a request."""
    is_one = _is_short(request) and request.least.sentences <= 1 and request.least.words <= _SHORT_WORDS / 2
    task = (
        _PHRASE
        if request.is_phrase
        else _FROM_FACTS
        if request.source
        else _ONE_SENTENCE
        if is_one
        else "Write a text."
    )
    lines = [request.instruction or task]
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


def conversation(request: Request, system: str | None, examples: Sequence[Request] | None) -> list[Message]:
    """Without `examples` of the user's, a request for a short English text gets the built-in ones."""
    if examples is None:
        fits = _is_short(request) and request.language.lower().startswith("en")
        shown = _OF_RELATIONS if request.relations else PHRASE_EXAMPLES if request.is_phrase else EXAMPLES
        # Words of an example without facts would stray into a text about facts.
        has_facts = request.facts and shown is EXAMPLES
        examples = [one for one in shown if one.instruction or not has_facts] if fits and not request.draft else ()
    messages = [Message("system", SYSTEM if system is None else system)] if system != "" else []
    for example in examples:
        messages += [Message("user", describe(example)), Message("assistant", example.references[0])]
    return [*messages, Message("user", describe(request))]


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
        shown = [(", ".join(choices[0] for choices in one.keywords), one.references) for one in (*_SENTENCES, request)]
        answered = "".join(f"Words: {words}\nSentence: {references[0]}\n\n" for words, references in shown[:-1])
        return f"{answered}Words: {shown[-1][0]}\nSentence:"
    shapes = {"system": "{}\n\n", "user": "Task: {}\nAnswer:", "assistant": " {}\n\n"}
    messages = conversation(request, system or "", EXAMPLES if examples is None else examples)
    return "".join(shapes[role].format(content) for role, content in messages)
