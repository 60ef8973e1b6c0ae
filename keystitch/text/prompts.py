"""A request in plain English: after some worked examples, or alone for a chat model that keystitch has trained."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch.text import guarantee, pairs, relations
from keystitch.text.request import Request

CHARS_PER_WORD = 6.2
SYSTEM = "You are a careful writer. You use the given words exactly, keep to the facts, and reply with the text alone."
_ONE_SENTENCE = "Write one natural sentence."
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
        max_chars=70,
    ),
    _example("Two hikers read a map before they crossed the bridge.", "bridge|cross|map|read"),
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


def _range(least: int | None, most: int | None, unit: str) -> str:
    if least and most:
        amount = f"exactly {least}" if least == most else f"{least} to {most}"
    else:
        amount = f"at least {least}" if least else f"at most {most}"
    return f"{amount} {unit}{'' if (most or least) == 1 else 's'}" if least or most else ""


def _is_short(request: Request) -> bool:
    is_bounded = (
        request.max_words or request.max_sentences or (request.max_chars or math.inf) < _SHORT_WORDS * CHARS_PER_WORD
    )
    if not is_bounded and _LONG_FORM.search(request.instruction or ""):
        return False
    return (
        (bool(request.relations) or 0 < len(request.keywords) <= _SHORT_KEYWORDS)
        and max(request.min_words or 0, request.max_words or 0) <= _SHORT_WORDS
        and (request.min_sentences or 0) <= _SHORT_SENTENCES
    )


def _phrase(triple: relations.Triple) -> str:
    """A small model cannot use a label's name, but it can follow a phrase that has the relation."""
    head, label, dependent = triple
    pattern = _JOINED.get(label) or _JOINED.get(label.partition(":")[0])
    return pattern.format(head, dependent) if pattern else " | ".join(relations.fact(triple))


def describe(request: Request) -> str:
    """Neither avoided words nor a fixed order are named. The search sees to both, and a small model would echo them."""
    is_one = _is_short(request) and (request.min_sentences or 1) == 1 and (request.min_words or 0) <= _SHORT_WORDS / 2
    lines = [request.instruction or (_FROM_FACTS if request.source else _ONE_SENTENCE if is_one else "Write a text.")]
    if request.source:
        lines.append(f"Facts: {request.source}")
    if own := request.keywords[: request.own_keywords]:
        lines.append(f"Use these words: {', '.join(choices[0] for choices in own)}")
    if request.relations:
        lines.append(f"Build it around: {'; '.join(map(_phrase, request.relations))}")
    by_chars = request.max_chars and max(round(request.max_chars / CHARS_PER_WORD), request.min_words or 1)
    most = min(filter(None, [request.max_words, by_chars]), default=None)  # models cannot count characters
    lengths = _range(request.min_sentences, request.max_sentences, "sentence"), _range(request.min_words, most, "word")
    if any(lengths):
        lines.append(f"Length: {', '.join(filter(None, lengths))}")
    if request.ends_with:
        lines.append(f"End with: {request.ends_with}")
    return "\n".join(lines)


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
    """Without `examples` of the user's, a request for a short text gets the built-in ones."""
    if examples is None:
        examples = (_OF_RELATIONS if request.relations else EXAMPLES) if _is_short(request) else ()
    messages = [Message("system", SYSTEM if system is None else system)] if system != "" else []
    for example in examples:
        messages += [Message("user", describe(example)), Message("assistant", example.references[0])]
    return [*messages, Message("user", describe(request))]


def correction(request: Request, text: str, violations: Sequence[guarantee.Violation]) -> str:
    """Asks for `text` again. What `describe` leaves to a search is named here, where it has gone wrong."""
    rules, spans = {one.rule for one in violations}, guarantee.locate_request(replace(request, ordered=False), text)
    missing = [choices[0] for choices, span in zip(request.keywords, spans, strict=True) if not span]
    banned = dict.fromkeys(text[slice(*one.span)] for one in violations if one.span)
    lines = {
        f"It lacks these exact words: {', '.join(missing)}": missing,
        "The words must come in the order given.": "keywords" in rules and request.ordered and len(spans) > 1,
        f"It must not have: {', '.join(banned)}": banned,
        "It must have no number but those given.": "grounded" in rules,
        "It is too long.": any(rule.startswith("max_") for rule in rules),
        "It is too short.": any(rule.startswith("min_") for rule in rules),
        f"It must start with: {request.starts_with}": request.starts_with,
    }
    return "\n".join(["Write it again.", *(line for line, applies in lines.items() if applies), describe(request)])


def few_shot(request: Request, system: str | None, examples: Sequence[Request] | None) -> str:
    """A document for a model with no chat template to go on with. A line break ends each answer."""
    if examples is None and not (system or request.instruction or request.source):
        shown = [(", ".join(choices[0] for choices in one.keywords), one.references) for one in (*_SENTENCES, request)]
        answered = "".join(f"Words: {words}\nSentence: {references[0]}\n\n" for words, references in shown[:-1])
        return f"{answered}Words: {shown[-1][0]}\nSentence:"
    shapes = {"system": "{}\n\n", "user": "Task: {}\nAnswer:", "assistant": " {}\n\n"}
    messages = conversation(request, system or "", EXAMPLES if examples is None else examples)
    return "".join(shapes[role].format(content) for role, content in messages)
