"""From a search's results to a row's texts: each is checked against the guarantee, and they are ranked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch.inference.constraints.relations import RelationConstraints
from keystitch.inference.methods import relation_checks
from keystitch.inference.methods.builder import Context
from keystitch.inference.methods.relation_queries import Probabilities
from keystitch.inference.search.scheduler import Finished
from keystitch.text import guarantee
from keystitch.text.guarantee import Span
from keystitch.text.request import Request


class Candidate(NamedTuple):
    text: str
    spans: Sequence[Span | None]
    score: float
    relations: dict[str, Any] | None = None
    """Further fields of its row."""


def valid_texts(context: Context, request: Request, results: Sequence[Finished], count: int) -> list[Candidate]:
    """The distinct texts, best first, each checked against the guarantee."""
    distinct: dict[str, Candidate] = {}
    by_met = bool(context.relation_models) and context.settings.prefer_met
    for finished in sorted(results, key=lambda finished: (by_met and -finished.state.met.bit_count(), -finished.score)):
        text, spans = finished.state.text, finished.state.spans
        if request.starts_with or request.ends_with:  # the search has had these among its keywords
            spans = guarantee.locate_request(request, text)
        promised = request if context.spec.guarantees_keywords else replace(request, keywords=())
        if text not in distinct and guarantee.violation(promised, text, spans) is None:
            spans = spans or guarantee.locate_request(request, text)
            distinct[text] = Candidate(text, spans[: request.own_keywords], finished.score)
        if len(distinct) == count:
            break
    return list(distinct.values())


def best_candidates(
    context: Context, derived: RelationConstraints, results: Sequence[Finished], wanted: int
) -> list[Candidate]:
    """With relations, the identifier reads them. Rerank and RESEAL then prefer those that meet the most."""
    settings, relation_models, source = context.settings, context.relation_models, derived.request.source
    reranks = context.spec.reranks == "always" or (context.spec.reranks == "if_prefer_met" and settings.prefer_met)
    entailment = context.entailment if source else None
    valid = valid_texts(
        context, derived.request, results, max(settings.beam, wanted) if reranks or entailment else wanted
    )
    if entailment and source and len(valid) > 1:
        values = entailment(source, [one.text for one in valid])
        valid = [one._replace(score=one.score + value) for one, value in zip(valid, values, strict=True)]
        valid.sort(key=lambda one: -one.score)
    if not relation_models:
        return valid[:wanted]
    read: list[tuple[Candidate, list[Probabilities]]] = []

    def missed(entry: tuple[Candidate, list[Probabilities]]) -> int:
        return sum(not relation_checks.is_met(answer, settings.gate_threshold) for answer in entry[1])

    while len(read) < len(valid) and sum(not missed(entry) for entry in read) < wanted:  # none below could win
        group = valid[len(read) : 3 * len(read) + wanted]
        read += zip(
            group, relation_checks.find(relation_models.identifier, derived, [one.text for one in group]), strict=True
        )
    best = (sorted(read, key=missed) if reranks else read)[:wanted]
    return [
        one._replace(relations=relation_checks.fields(derived, answers, settings.gate_threshold))
        for one, answers in best
    ]
