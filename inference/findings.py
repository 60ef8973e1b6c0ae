"""Which of a request's triples the identifier finds in finished texts."""

from collections.abc import Sequence
from typing import Any

from keystitch import relations
from keystitch.inference.demands import NOT_FOUND, Demand
from keystitch.inference.reseal import Inquiry, Probabilities
from keystitch.relations import Triple


def find(inquiry: Inquiry, demand: Demand, texts: Sequence[str]) -> list[list[Probabilities]]:
    """For each text, each link's probabilities."""
    keywords = demand.request.keywords
    groups = [
        relations.queries(
            text, relations.mentions(text, keywords[head]), triple[1], relations.mentions(text, keywords[dependent])
        )
        for text in texts
        for head, triple, dependent in demand.links
    ]
    answers = iter(inquiry.best(groups))
    return [[next(answers) for _ in demand.links] for _ in texts]


def is_met(answer: Probabilities, threshold: float) -> bool:
    return min(answer) >= threshold and min(answer) > 0


def fields(demand: Demand, answers: Sequence[Probabilities], threshold: float) -> dict[str, Any]:
    """What an output row says of its relations."""

    def named(triple: Triple) -> dict[str, str]:
        return dict(zip(("head", "label", "dependent"), triple, strict=True))

    request, found = demand.request, list(zip(demand.links, answers, strict=True))
    unmet = {link.triple: NOT_FOUND for link, answer in found if not is_met(answer, threshold)} | demand.waived
    return {
        "required_words": list(map(list, request.keywords[request.own_keywords :])),
        "relations_met": [
            named(link.triple) | {"p_trans": answer[0], "p_type": answer[1]}
            for link, answer in found
            if link.triple not in unmet
        ],
        "relations_unmet": [named(triple) | {"reason": reason} for triple, reason in unmet.items()],
    }
