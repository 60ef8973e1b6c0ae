"""Answering one request: whether it can be met, and which searches are tried for it."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace

from keystitch.config.methods import CHAT_METHOD
from keystitch.errors import RowError
from keystitch.inference.engines.base import RETRY_TEMPERATURE, Candidate
from keystitch.inference.matching import edges
from keystitch.inference.matching.feasibility import feasible
from keystitch.inference.matching.relations import RelationConstraints
from keystitch.inference.methods import mbr
from keystitch.inference.methods.builder import LoadedModel, SearchBuilder, row_seed
from keystitch.inference.methods.candidates import best_candidates, valid_texts
from keystitch.inference.search.cohorts import Selector
from keystitch.inference.search.scheduler import Finished, Job, together
from keystitch.inference.search.selection import Banks, Beam, Sampler
from keystitch.requests.request import Request
from keystitch.text import pairs

_RESCUE_BEAM = 8
_SAMPLING_ROUNDS = 4
#: A sample that would end too soon is started again, with the next of these credits. The last is never given up.
_SAMPLING_CREDITS = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0)


def _check_supported(model: LoadedModel, request: Request) -> None:
    if request.relations and not model.relation_models:
        advice = "They need reseal, with an identifier such as --identifier spacy:en_core_web_sm."
        raise RowError("unsupported", f"{model.method} cannot honour relations. {advice}")
    if request.source and not model.plain and not model.trained_with.get("source"):
        raise RowError("unsupported", "the model was not trained with a source. (`--column source=` passes it on.)")
    if request.instruction and not model.spec.follows_instructions(model.trained_with):
        advice = f"{CHAT_METHOD} can. (`--column pass=instruction` passes the column on.)"
        raise RowError("unsupported", f"{model.method} cannot honour instruction. {advice}")
    if request.draft and not model.spec.takes_instruction:
        raise RowError("unsupported", f"{model.method} cannot revise a text. {CHAT_METHOD} can.")
    if (request.starts_with or request.ends_with) and (model.relation_models or not model.spec.guarantees_keywords):
        name = "a model with a relation identifier" if model.relation_models else model.method
        raise RowError("unsupported", f"{name} cannot honour starts_with or ends_with. {CHAT_METHOD} can.")
    if not model.spec.chooses_keywords and (not request.ordered or max(map(len, request.keywords), default=0) > 1):
        raise RowError("unsupported", f"{model.method} cannot honour free order or alternatives")


def answer(model: LoadedModel, request: Request) -> Job[list[Candidate]]:
    """Return the job for one request. It raises a `RowError` rather than give a near miss."""
    settings, spec = model.settings, model.spec
    method = importlib.import_module(f"{__package__}.{spec.module}").search
    _check_supported(model, request)
    derived = RelationConstraints(request)
    if model.relation_models:  # their words are further keywords
        derived = model.relation_models.extract(request)
        derived = replace(derived, request=feasible(derived.request))
    request = derived.request
    # The same search would find the text that was turned down, so a further attempt draws.
    may_draw = request.attempt > 1 and not (spec.banked or spec.is_random)
    temperature = settings.temperature or (RETRY_TEMPERATURE if may_draw else 0.0)

    def attempt(selector: Selector, *, rescue: bool = False, earlier: Sequence[str] = ()) -> Job[list[Finished]]:
        return method(SearchBuilder(model, derived, selector, rescue, (*request.unlike, *earlier)))

    def beam(width: int, margin: float | None) -> Selector:
        # With fewer places than banks, the highest banks would take them all, and the keywords would come in one run.
        has_banks = settings.keyword_banks and spec.takes_credit and len(edges.with_edges(request)) < settings.beam
        return (Banks if has_banks or spec.banked else Beam)(width, margin or math.inf)

    def sample(draw: int) -> Job[list[Finished]]:
        seed = (settings.seed, row_seed(request), draw)
        for number, credit in enumerate(_SAMPLING_CREDITS):
            end = None if number == len(_SAMPLING_CREDITS) - 1 else model.layout.vocabulary.tags[pairs.EOS.kind]
            sampler = Sampler(temperature, settings.top_p, (*seed, number) if number else seed, end, credit)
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
            chosen += best_candidates(model, derived, fresh, 1)
            spare += fresh
            if len(chosen) in (settings.outputs, len(earlier)):
                break
        rest = [one for one in spare if all(one.state.text != taken.text for taken in chosen)]
        if lacking := settings.outputs - len(chosen):
            chosen += best_candidates(model, derived, rest, lacking)
        return chosen if model.relation_models else sorted(chosen, key=lambda one: -(one.score or 0))

    def least_risky() -> Job[list[Candidate]]:
        draws = yield from together([sample(draw) for draw in range(settings.mbr_samples)])
        samples = [one for found in draws for one in best_candidates(model, derived, found, 1)]
        by_text = {one.text: one for one in samples}
        return [by_text[text] for text in mbr.by_risk([one.text for one in samples])[: settings.outputs]]

    # The beam's other texts cost nothing, and one of them may keep to the facts where the best does not.
    has_spares = settings.verify and request.facts and request.settings.get("grounded") and not model.relation_models
    wanted = max(settings.outputs, settings.beam if has_spares else 0)
    results: list[Finished] = []
    if settings.outputs > 1 and settings.diversity and not temperature:
        if candidates := (yield from diverse()):
            return candidates
    elif settings.mbr_samples:
        if candidates := (yield from least_risky()):
            return candidates
    elif temperature:
        for draw in range(_SAMPLING_ROUNDS * settings.outputs):
            results += yield from sample(draw)
            if len(valid_texts(model, request, results, settings.outputs)) == settings.outputs:
                break
    else:
        results = yield from attempt(beam(max(settings.beam, settings.outputs), settings.beam_margin))
    if candidates := best_candidates(model, derived, results, wanted):
        return candidates
    results = yield from attempt(beam(max(settings.beam, settings.outputs, _RESCUE_BEAM), None), rescue=True)
    if candidates := best_candidates(model, derived, results, wanted):
        return candidates
    raise RowError("search_failed", "no text was found that keeps every constraint. Loosen the bounds or `avoid`.")
