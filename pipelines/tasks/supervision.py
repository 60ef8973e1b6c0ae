"""Distant supervision for the identifier of facts, with deletion negatives (RESEAL, appendix C.3.1)."""

import itertools
import random
from collections.abc import Sequence

import sentencex

from keystitch.text import relations
from keystitch.text.mentions import Span
from keystitch.text.relations import NO_RELATION, Arc, Graph, Triple


def _without_words(text: str, arc: Arc, draws: random.Random) -> Graph | None:
    """The text up to the arc's end, less half or more of the words that lie between its two entities."""
    first, last = sorted((arc.head, arc.dependent))
    words = text[first[1] : last[0]].split()
    if len(words) < 2:
        return None
    staying = sorted(draws.sample(range(len(words)), draws.randint(0, len(words) // 2)))
    start = " ".join([text[: first[1]], *(words[index] for index in staying), ""])
    moved = (len(start), len(start) + last[1] - last[0])
    head, dependent = (first, moved) if arc.head == first else (moved, first)
    return Graph(start + text[slice(*last)], (Arc(head, NO_RELATION, dependent),), is_prefix=True)


def graphs(text: str, triples: Sequence[Triple], language: str, draws: random.Random) -> list[Graph]:
    """A triple labels its entities' nearest mentions within a sentence. Entities without a triple have no relation."""
    mentions = relations.entity_mentions(text, relations.entities(triples))
    ends = list(itertools.accumulate(map(len, sentencex.segment(language, text))))

    def nearest(head: str, tail: str) -> tuple[Span, Span] | None:
        pairs = [
            (one, other)
            for one, other in itertools.product(mentions[head], mentions[tail])
            if one != other and not any(min(one, other)[1] <= end <= max(one, other)[0] for end in ends)
        ]
        return min(pairs, key=lambda pair: abs(pair[0][0] - pair[1][0]), default=None)

    labels: dict[tuple[str, ...], list[str]] = {pair: [] for pair in itertools.permutations(mentions, 2)}
    for head, label, tail in triples:
        labels.setdefault((head, tail), []).append(label)
    arcs = [
        Arc(pair[0], label, pair[1])
        for (head, tail), own in labels.items()
        if (pair := nearest(head, tail))
        for label in own or [NO_RELATION]
    ]
    if not (stated := [arc for arc in arcs if arc.label]):
        return []
    return [Graph(text, tuple(arcs)), *filter(None, [_without_words(text, draws.choice(stated), draws)])]
