"""Which of a request's triples the identifier finds in finished texts."""

from collections.abc import Sequence
from typing import Any

from keystitch.inference.matching.relations import NOT_FOUND, RelationConstraints
from keystitch.inference.methods.relation_queries import Probabilities, QueryBatcher
from keystitch.text import relations
from keystitch.text.relations import Triple


def find(batcher: QueryBatcher, derived: RelationConstraints, texts: Sequence[str]) -> list[list[Probabilities]]:
    """For each text, each link's probabilities."""
    keywords = derived.request.keywords
    groups = [
        relations.queries(
            text, relations.mentions(text, keywords[head]), triple[1], relations.mentions(text, keywords[dependent])
        )
        for text in texts
        for head, triple, dependent in derived.links
    ]
    answers = iter(batcher.best(groups))
    return [[next(answers) for _ in derived.links] for _ in texts]


def is_met(answer: Probabilities, threshold: float) -> bool:
    return min(answer) >= threshold and min(answer) > 0


def fields(derived: RelationConstraints, answers: Sequence[Probabilities], threshold: float) -> dict[str, Any]:
    """What an output row says of its relations."""

    def named(triple: Triple) -> dict[str, str]:
        return dict(zip(("head", "label", "dependent"), triple, strict=True))

    request, found = derived.request, list(zip(derived.links, answers, strict=True))
    unmet = {link.triple: NOT_FOUND for link, answer in found if not is_met(answer, threshold)} | derived.waived
    return {
        "required_words": list(map(list, request.keywords[request.own_keywords :])),
        "relations_met": [
            named(link.triple) | {"p_trans": answer[0], "p_type": answer[1]}
            for link, answer in found
            if link.triple not in unmet
        ],
        "relations_unmet": [named(triple) | {"reason": reason} for triple, reason in unmet.items()],
    }
