"""Relations between the words of a text, and the interface of whatever identifies them."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import regex

from keystitch.text.mentions import Span, occurrences, overlaps

#: Head, label and dependent.
Triple = tuple[str, ...]
#: The head of a sentence's root.
ROOT = (0, 0)
NO_RELATION = ""

_CLITIC = r"(?i:n['’]t|['’](?:s|re|ve|ll|d|m))(?![\p{L}\p{N}])"
_TREEBANK_WORD = regex.compile(
    rf"\d+(?:[.,:]\d+)+|(?:\p{{L}}\.){{2,}}|{_CLITIC}|[\p{{L}}\p{{N}}\p{{M}}]+?(?={_CLITIC}|[^\p{{L}}\p{{N}}\p{{M}}]|$)"
    r"|[.!?]+|-+|\S"
)


class RelationQuery(NamedTuple):
    """Does `label` lead from `head` to `dependent`? Both are `[start, end)` in `text`, which may be unfinished."""

    text: str
    head: Span
    label: str
    dependent: Span


class RelationIdentifier(Protocol):
    """What RESEAL asks about relations. Any object with these two members will do."""

    @property
    def labels(self) -> Collection[str]:
        """The labels that it knows."""

    def score(self, queries: Sequence[RelationQuery]) -> Sequence[tuple[float, float]]:
        """For each query, the probability that the two are linked, and that such a link has the label."""


class Arc(NamedTuple):
    head: Span
    label: str
    dependent: Span


class Graph(NamedTuple):
    """A text with what an identifier learns of it. In a treebank's, each word is the dependent of one arc, in order."""

    text: str
    arcs: tuple[Arc, ...]
    is_prefix: bool = False
    """Cut short, so that a head may lie past the text's end."""


def split_words(text: str) -> list[Span]:
    """Words as Universal Dependencies has them, near enough: marks and clitics stand alone."""
    return [match.span() for match in _TREEBANK_WORD.finditer(text)]


def mentions(text: str, forms: Sequence[str]) -> list[Span]:
    return [span for form in forms for span in occurrences(text, form)]


def queries(text: str, heads: Sequence[Span], label: str, dependents: Sequence[Span]) -> list[RelationQuery]:
    """One for each pair of mentions that do not overlap."""
    pairs = itertools.product(heads, dependents)
    return [RelationQuery(text, one, label, other) for one, other in pairs if not overlaps(one, [other])]


def entity_name(name: str) -> str:
    """`"Ajo_blanco"@en` as a text would write it."""
    literal = re.fullmatch(r'"(.+)"(@[\w-]+|\^\^\S+)?', name.strip())
    return " ".join((literal[1] if literal else name).replace("_", " ").split()) or name


def fact(triple: Sequence[str]) -> Triple:
    """A triple of a knowledge base in plain words: `leaderName` becomes `leader name`."""
    label = regex.sub(r"(?<=\p{Ll})(?=\p{Lu})|[_()]", " ", triple[1])
    return entity_name(triple[0]), " ".join(label.lower().split()) or triple[1], entity_name(triple[2])


def entities(triples: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for head, _, tail in triples for name in (head, tail)))


def entity_forms(name: str) -> tuple[str, ...]:
    """Knowledge bases capitalise every name, and texts do not: `Garlic` is met by `garlic`."""
    return tuple(dict.fromkeys([*sentence_forms(name), name.lower()]))


def sentence_forms(word: str) -> tuple[str, ...]:
    """A word of one sentence may be the first of another."""
    return tuple(dict.fromkeys([word, word[0].upper() + word[1:]]))


def entity_mentions(text: str, names: Sequence[str]) -> dict[str, list[Span]]:
    """`Aarhus` is not mentioned inside `Aarhus Airport`."""
    found: dict[str, list[Span]] = {}
    for name in sorted(dict.fromkeys(names), key=len, reverse=True):
        taken = list(itertools.chain.from_iterable(found.values()))
        spans = mentions(text, entity_forms(name))
        found[name] = [span for span in spans if not overlaps(span, taken)]
    return found
