"""Answering one request: whether it can be met, and which searches are tried for it."""

import importlib
import math
from collections.abc import Sequence

from keystitch.config.methods import CHAT_METHOD
from keystitch.errors import RowError
from keystitch.inference.constraints import edges
from keystitch.inference.constraints.drafts import Constraints, usable_keywords
from keystitch.inference.constraints.relations import RelationConstraints
from keystitch.inference.methods import mbr
from keystitch.inference.methods.builder import Context, SearchBuilder, row_seed
from keystitch.inference.methods.candidates import Candidate, best_candidates, valid_texts
from keystitch.inference.search.scheduler import Finished, Job, together
from keystitch.inference.search.selection import Banks, Beam, Sampler, Selector
from keystitch.text import forms, pairs
from keystitch.text.request import NEWER_FIELDS, Request

_RESCUE_BEAM = 8
_SAMPLING_ROUNDS = 4
#: A sample that would end too soon is started again, with the next of these credits. The last is never given up.
_SAMPLING_CREDITS = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0)


def _check_supported(context: Context, request: Request) -> None:
    if request.relations and not context.relation_models:
        advice = "They need reseal, with an identifier such as --identifier spacy:en_core_web_sm."
        raise RowError("unsupported", f"{context.method} cannot honour relations. {advice}")
    if request.source and not context.plain and not context.trained_with.get("source"):
        raise RowError("unsupported", "the model was not trained with a source. (`--column source=` passes it on.)")
    for name in NEWER_FIELDS:
        if getattr(request, name) and name not in context.spec.honoured(context.trained_with):
            raise RowError("unsupported", f"{context.method} cannot honour {name}. {CHAT_METHOD} can.")
    if context.relation_models and (request.starts_with or request.ends_with):
        raise RowError("unsupported", "a model with a relation identifier cannot honour starts_with or ends_with")
    if not context.spec.chooses_keywords and (not request.ordered or max(map(len, request.keywords), default=0) > 1):
        raise RowError("unsupported", f"{context.method} cannot honour free order or alternatives")


def answer(context: Context, request: Request) -> Job[list[Candidate]]:
    """The job for one request. It raises a `RowError` rather than give a near miss."""
    settings, spec = context.settings, context.spec
    method = importlib.import_module(f"{__package__}.{spec.module}").search
    request = forms.with_settings(request, settings.model_dump(include=forms.SETTINGS))
    _check_supported(context, request)
    derived = context.relation_models.extract(request) if context.relation_models else RelationConstraints(request)
    request = derived.request
    keywords = usable_keywords(request)
    Constraints(request, keywords, settings, styled=False).check_satisfiable()
    edges.check_satisfiable(request)
    framed = request
    if request.starts_with or request.ends_with:
        framed = edges.with_edges(request, keywords)
        keywords = framed.keywords
        if not edges.may_overlap(framed):
            Constraints(framed, keywords, settings, styled=False).check_satisfiable()
    placed = keywords if spec.guarantees_keywords else ()

    def attempt(selector: Selector, *, rescue: bool = False, earlier: Sequence[str] = ()) -> Job[list[Finished]]:
        may_grow = selector.width > 1 and not rescue
        constraints = Constraints(framed, placed, settings, styled=not rescue, earlier=earlier, words_may_grow=may_grow)
        return method(SearchBuilder(context, derived, constraints, selector, rescue))

    def beam(width: int, margin: float | None) -> Selector:
        # With fewer places than banks, the highest banks would take them all, and the keywords would come in one run.
        has_banks = settings.keyword_banks and spec.takes_credit and len(keywords) < settings.beam
        return (Banks if has_banks or spec.banked else Beam)(width, margin or math.inf)

    def sample(draw: int) -> Job[list[Finished]]:
        seed = (settings.seed, row_seed(request), draw)
        for number, credit in enumerate(_SAMPLING_CREDITS):
            end = None if number == len(_SAMPLING_CREDITS) - 1 else context.layout.vocabulary.tags[pairs.EOS.kind]
            sampler = Sampler(settings.temperature, settings.top_p, (*seed, number) if number else seed, end, credit)
            if found := (yield from attempt(sampler)):
                break
        return found

    def diverse() -> Job[list[Candidate]]:
        """One search for each text, which is charged for what it shares with those before it."""
        chosen: list[Candidate] = []
        spare: list[Finished] = []
        for _ in range(settings.outputs):
            earlier = [one.text for one in chosen]
            found = yield from attempt(beam(settings.beam, settings.beam_margin), earlier=earlier)
            fresh = [one for one in found if one.state.text not in earlier]
            chosen += best_candidates(context, derived, fresh, 1)
            spare += fresh
            if len(chosen) in (settings.outputs, len(earlier)):
                break
        rest = [one for one in spare if all(one.state.text != taken.text for taken in chosen)]
        if lacking := settings.outputs - len(chosen):
            chosen += best_candidates(context, derived, rest, lacking)
        return chosen if context.relation_models else sorted(chosen, key=lambda one: -one.score)

    def least_risky() -> Job[list[Candidate]]:
        draws = yield from together([sample(draw) for draw in range(settings.mbr_samples)])
        samples = [one for found in draws for one in best_candidates(context, derived, found, 1)]
        by_text = {one.text: one for one in samples}
        return [by_text[text] for text in mbr.by_risk([one.text for one in samples])[: settings.outputs]]

    results: list[Finished] = []
    if settings.outputs > 1 and settings.diversity and not settings.temperature:
        if candidates := (yield from diverse()):
            return candidates
    elif settings.mbr_samples:
        if candidates := (yield from least_risky()):
            return candidates
    elif settings.temperature:
        for draw in range(_SAMPLING_ROUNDS * settings.outputs):
            results += yield from sample(draw)
            if len(valid_texts(context, request, results, settings.outputs)) == settings.outputs:
                break
    else:
        results = yield from attempt(beam(max(settings.beam, settings.outputs), settings.beam_margin))
    if candidates := best_candidates(context, derived, results, settings.outputs):
        return candidates
    results = yield from attempt(beam(max(settings.beam, settings.outputs, _RESCUE_BEAM), None), rescue=True)
    if candidates := best_candidates(context, derived, results, settings.outputs):
        return candidates
    raise RowError("search_failed", "no text was found that keeps every constraint. Loosen the bounds or `avoid`.")
