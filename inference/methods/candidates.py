"""From a search's results to a row's texts: the distinct ones, ranked."""

from collections.abc import Sequence

from keystitch.inference.engines.base import Candidate
from keystitch.inference.matching.relations import RelationConstraints
from keystitch.inference.methods import relation_checks
from keystitch.inference.methods.builder import LoadedModel
from keystitch.inference.methods.relation_queries import Probabilities
from keystitch.inference.search.scheduler import Finished
from keystitch.requests.request import Request


def valid_texts(model: LoadedModel, request: Request, results: Sequence[Finished], count: int) -> list[Candidate]:
    """Return the distinct texts that have their keywords, best first. Those that verification would fail come last."""
    by_met = bool(model.relation_models) and model.settings.prefer_met

    def rank(finished: Finished) -> tuple[bool, int, float]:
        state = finished.state
        breaks = any(any(True for _ in one.violations(state.text)) for one in request.custom)
        return (
            breaks or (model.settings.verify and state.is_cut_off),
            by_met and -state.met.bit_count(),
            -finished.score,
        )

    distinct: dict[str, Candidate] = {}
    for score, _, _, state in sorted(results, key=rank):
        if len(distinct) == count:
            break
        if state.text not in distinct and (not model.spec.guarantees_keywords or all(request.locate(state.text))):
            distinct[state.text] = Candidate(state.text, score, None, state.is_cut_off, state.stops)
    return list(distinct.values())


def best_candidates(
    model: LoadedModel, derived: RelationConstraints, results: Sequence[Finished], wanted: int
) -> list[Candidate]:
    """With relations, the identifier reads them. Rerank and RESEAL then prefer those that meet the most."""
    settings, relation_models, source = model.settings, model.relation_models, derived.request.source
    reranks = model.spec.reranks == "always" or (model.spec.reranks == "if_prefer_met" and settings.prefer_met)
    entailment = model.entailment if source else None
    valid = valid_texts(
        model, derived.request, results, max(settings.beam, wanted) if reranks or entailment else wanted
    )
    if entailment and source and len(valid) > 1:
        values = entailment(source, [one.text for one in valid])
        valid = [one._replace(score=(one.score or 0) + value) for one, value in zip(valid, values, strict=True)]
        valid.sort(key=lambda one: -(one.score or 0))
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
