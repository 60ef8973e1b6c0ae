"""The decoding methods: each turns a request into the searches that answer it."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from keystitch import guarantee, pairs
from keystitch.errors import RowError
from keystitch.guarantee import Span
from keystitch.inference import findings, rules
from keystitch.inference.demands import Demand, Deriver
from keystitch.inference.drafts import CHARS_PER_WORD, Constraints, usable_keywords
from keystitch.inference.reseal import Inquiry, Probabilities, Reseal, ResealContinuation
from keystitch.inference.rules import Cursor, Spelling, Writing
from keystitch.inference.search import Finished, Job, Search
from keystitch.inference.selection import Banks, Beam, Sampler, Selector
from keystitch.networks import Layout
from keystitch.pairs import Piece
from keystitch.request import Request
from keystitch.settings import BANKED, UNCONSTRAINED, DecodeSettings

#: DBA's low banks would wander on to the token limit. Post and Vilar prune them at this distance.
_DBA_MARGIN = 20.0
_RESCUE_BEAM = 8
#: The methods whose beam may put keywords off, unless it has a credit for them or banks.
_PLACING = ("single-pass", "infill")
_SAMPLING_ROUNDS = 4
#: A sample that would end too soon is started again, with the next of these credits. The last is never given up.
_SAMPLING_CREDITS = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0)
#: With only an upper bound, a length hint is given when the bound is below this.
_USUAL_WORDS = 30
#: Further keywords add a third as much to the length that is aimed at, or it would pass that of any sentence.
_FULL_KEYWORDS = 4
_TOKENS_PER_WORD = 3


class Candidate(NamedTuple):
    text: str
    spans: Sequence[Span | None]
    score: float
    relations: dict[str, Any] | None = None
    """Further fields of its row."""


class Relating(NamedTuple):
    """What a model has that can honour relations."""

    derive: Deriver
    identifier: Inquiry
    """Reads finished texts."""
    guide: Inquiry
    """Reads prefixes."""


class PlainPrompt(NamedTuple):
    """How a model that keystitch has not trained is started."""

    encode: Callable[[str], list[int]]
    forced: tuple[int, ...]


@dataclass(frozen=True)
class Context:
    """What all requests to one model share."""

    method: str
    layout: Layout
    spelling: Spelling
    settings: DecodeSettings
    trained_with: dict[str, bool]
    plain: PlainPrompt | None = None
    relating: Relating | None = None


def length_hint(keywords: int, per_keyword: float | None, least: int = 0, most: float = math.inf) -> int | None:
    """The words that a model is told to aim at."""
    counted = min(keywords, _FULL_KEYWORDS + (keywords - _FULL_KEYWORDS) / 3)
    wanted = per_keyword * counted if per_keyword else None
    if wanted is None and not least and most >= _USUAL_WORDS:
        return None
    # Models miss a hint by a few words, so aim inside the bounds.
    return max(1, round(min(max(wanted or 0.8 * min(most, _USUAL_WORDS), 1.15 * least), 0.9 * most)))


@dataclass(frozen=True)
class Attempt:
    """One try at a request. A rescue follows a failed one, with a wider beam and without the rules of style."""

    context: Context
    demand: Demand
    constraints: Constraints
    selector: Selector
    rescue: bool

    @property
    def request(self) -> Request:
        return self.demand.request

    @functools.cached_property
    def _length_hint(self) -> int | None:
        constraints, per_keyword = self.constraints, self.context.settings.words_per_keyword
        if not self.context.trained_with.get("length_hints"):
            return None
        most = min(constraints.max_words, constraints.max_chars / CHARS_PER_WORD)
        return length_hint(len(self.request.keywords), per_keyword, constraints.min_words, most)

    def _credit(self) -> float:
        if self.context.method not in _PLACING or isinstance(self.selector, Banks):
            return 0.0
        return self.selector.credit if isinstance(self.selector, Sampler) else self.context.settings.keyword_credit

    def search(
        self, kind: type[Writing], source: Sequence[Piece], state: Cursor | None = None, **details: Any
    ) -> Search:
        layout = self.context.layout
        prompt, first = layout.frame(layout.ids((*pairs.preamble(self.request.source, self._length_hint), *source)))
        return self.search_from(kind, prompt, first, state or Cursor(self.constraints.start), **details)

    def search_from(self, kind: type[Writing], prompt: list[int], first: int, state: Cursor, **details: Any) -> Search:
        context, constraints = self.context, self.constraints
        layout, settings = context.layout, context.settings
        keywords = sum(max(len(word.encode()) for word in choices) + 2 for choices in constraints.keywords)
        room = layout.max_positions - (0 if layout.encoder_decoder else len(prompt)) - rules.OVERTIME_TOKENS - 3
        if room - keywords < settings.max_tokens:  # bytes overstate tokens, but are quicker to count
            encode = layout.vocabulary.encode
            keywords = sum(max(len(encode(" " + word)) for word in choices) + 2 for choices in constraints.keywords)
        budget = min(max(settings.max_tokens, _TOKENS_PER_WORD * constraints.min_words), room - keywords)
        if len(prompt) > layout.max_positions or budget < max(1, constraints.min_words):
            raise RowError("unsupported", f"the request is too long for the model's {layout.max_positions} positions")
        wanted = (self._length_hint or 0) if settings.words_per_keyword else 0
        credit = self._credit()
        writing = kind(
            constraints, layout.vocabulary, context.spelling, settings, budget, self.rescue, wanted, credit, **details
        )
        margin = _DBA_MARGIN if isinstance(self.selector, Banks) else math.inf
        margin = margin if self.rescue else settings.beam_margin or margin
        debt = credit * len(constraints.keywords)
        return Search(prompt, first, state, writing, self.selector, settings.length_penalty, margin, debt)

    def listed(self) -> tuple[Piece, ...]:
        """Only the first of alternatives is shown. No model is trained on lists of them, and it would copy the list."""
        if self.demand.prompt is not None:
            return self.demand.prompt
        keywords = [choices[0] for choices in self.constraints.keywords or usable_keywords(self.request)]
        is_free = self.request.relation_words or not self.request.ordered
        ordered = not (is_free and self.context.trained_with.get("free_order"))
        return pairs.listed_source(keywords, ordered=ordered)


def _single_pass(attempt: Attempt) -> Job[list[Finished]]:
    # Banks see to it that a strange keyword is placed, so it can be charged in full, and lands where it fits best.
    details: dict[str, Any] = {"max_surprise": math.inf} if isinstance(attempt.selector, Banks) else {}
    return (yield [attempt.search(rules.SinglePass, attempt.listed(), **details)])[0]


def _k2s(attempt: Attempt) -> Job[list[Finished]]:
    return (yield [attempt.search(Writing, attempt.listed())])[0]


def _infill(attempt: Attempt) -> Job[list[Finished]]:
    source = pairs.infill_source([choices[0] for choices in attempt.constraints.keywords])
    first_slot = attempt.context.layout.vocabulary.tags[pairs.SLOTS[0].kind]
    return (yield [attempt.search(rules.Infill, source, Cursor(attempt.constraints.start, queue=(first_slot,)))])[0]


def _banked(attempt: Attempt, kind: type[Writing], continuing: type[Writing], **details: Any) -> Job[list[Finished]]:
    plain, layout, request = attempt.context.plain, attempt.context.layout, attempt.request
    if plain is None:
        return (yield [attempt.search(kind, attempt.listed(), **details)])[0]
    listed = ", ".join(choices[0] for choices in attempt.constraints.keywords)
    state = Cursor(attempt.constraints.start, queue=plain.forced)
    if layout.encoder_decoder:
        search = attempt.search_from(kind, plain.encode(request.source or listed), layout.first_token, state, **details)
    else:
        *prompt, last = (
            layout.first_token,
            *layout.vocabulary.encode(request.source or f"Keywords: {listed}\nSentence:"),
        )
        search = attempt.search_from(continuing, prompt or [last], last, state, **details)
    return (yield [search])[0]


def _dba(attempt: Attempt) -> Job[list[Finished]]:
    return _banked(attempt, rules.Allocation, rules.Continuation)


def _reseal(attempt: Attempt) -> Job[list[Finished]]:
    relating, links = attempt.context.relating, attempt.demand.links
    if not relating or not links or attempt.rescue:  # a rescue is for the words, which DBA's banks are surer to place
        return _dba(attempt)
    return _banked(attempt, Reseal, ResealContinuation, links=links, inquiry=relating.guide)


def _staged(attempt: Attempt) -> Job[list[Finished]]:
    """n + 1 searches, each for one segment given the text so far. Where there is a choice of keyword, each is tried."""
    constraints, settings = attempt.constraints, attempt.context.settings
    keywords = constraints.keywords
    kept = [Finished(0.0, 0.0, 0, Cursor(constraints.start))]
    for stage in range(len(keywords) + 1):
        if isinstance(attempt.selector, Sampler):
            attempt = replace(attempt, selector=replace(attempt.selector, seed=(*attempt.selector.seed, stage)))
        parents, searches = [], []
        for parent in kept:
            draft = parent.state.draft
            choices = [(index, word) for index in constraints.placeable(draft) for word in keywords[index]]
            for index, word in choices or [(-1, "")]:
                later = [keywords[other][0] for other in draft.remaining if other != index]
                source = pairs.staged_source(draft.text and " " + draft.text, [word, *later] if word else [])
                parents.append(parent)
                searches.append(attempt.search(rules.Stage, source, parent.state, coming=(index, word)))
        results = yield searches
        # A stage is ranked by its own segment, as in the paper; a text's score is the mean over its stages.
        ranked = [
            Finished(parent.score + segment.score / (len(keywords) + 1), 0.0, 0, segment.state)
            for parent, segments in zip(parents, results, strict=True)
            for segment in segments
        ]
        ranked.sort(key=lambda finished: -finished.score)
        kept = ranked[: attempt.selector.width if attempt.rescue else min(settings.outputs, attempt.selector.width)]
        if not kept:
            break
    return kept


_METHODS = {"staged": _staged, "single-pass": _single_pass, "k2s": _k2s, "infill": _infill, "dba": _dba}
_METHODS |= {"reseal": _reseal, "rerank": _dba, "base": _k2s}


def _check_supported(context: Context, request: Request) -> None:
    if request.relations and not context.relating:
        raise RowError(
            "unsupported", f"{context.method} cannot honour relations. They need reseal, with an identifier."
        )
    if request.source and not context.plain and not context.trained_with.get("source"):
        raise RowError("unsupported", "the model was not trained with a source. (`--column source=` passes it on.)")
    if context.method == "infill" and (not request.ordered or max(map(len, request.keywords)) > 1):
        raise RowError("unsupported", "infill cannot honour free order or alternatives")


def _valid(context: Context, request: Request, results: Sequence[Finished], count: int) -> list[Candidate]:
    """The distinct texts, best first, each checked against the guarantee."""
    distinct: dict[str, Candidate] = {}
    by_met = context.settings.prefer_met
    for finished in sorted(results, key=lambda finished: (-by_met * finished.state.met.bit_count(), -finished.score)):
        text, spans = finished.state.draft.text, finished.state.draft.spans
        promised = replace(request, keywords=()) if context.method in UNCONSTRAINED else request
        if text not in distinct and guarantee.violation(promised, text, spans) is None:
            spans = spans or guarantee.locate_request(request, text)
            distinct[text] = Candidate(text, spans[: request.own_keywords], finished.score)
        if len(distinct) == count:
            break
    return list(distinct.values())


def _candidates(context: Context, demand: Demand, results: Sequence[Finished]) -> list[Candidate]:
    """With relations, the identifier reads them. Rerank and RESEAL then prefer those that meet the most."""
    settings, relating, wanted = context.settings, context.relating, context.settings.outputs
    reranks = context.method == "rerank" or (context.method == "reseal" and settings.prefer_met)
    valid = _valid(context, demand.request, results, max(settings.beam, wanted) if reranks else wanted)
    if not relating:
        return valid
    read: list[tuple[Candidate, list[Probabilities]]] = []

    def missed(entry: tuple[Candidate, list[Probabilities]]) -> int:
        return sum(not findings.is_met(answer, settings.gate_threshold) for answer in entry[1])

    while len(read) < len(valid) and sum(not missed(entry) for entry in read) < wanted:  # none below could win
        group = valid[len(read) : 3 * len(read) + wanted]
        read += zip(group, findings.find(relating.identifier, demand, [one.text for one in group]), strict=True)
    best = (sorted(read, key=missed) if reranks else read)[:wanted]
    return [one._replace(relations=findings.fields(demand, answers, settings.gate_threshold)) for one, answers in best]


def answer(context: Context, request: Request) -> Job[list[Candidate]]:
    """The job for one request. It raises a `RowError` rather than give a near miss."""
    settings, method = context.settings, _METHODS[context.method]
    _check_supported(context, request)
    request = replace(request, avoid=(*request.avoid, *settings.avoid))
    demand = context.relating.derive(request) if context.relating else Demand(request)
    request = demand.request
    keywords = usable_keywords(request)
    Constraints(request, keywords, settings, styled=False).check_satisfiable()
    placed = () if context.method in UNCONSTRAINED else keywords

    def attempt(selector: Selector, *, rescue: bool = False) -> Job[list[Finished]]:
        return method(
            Attempt(context, demand, Constraints(request, placed, settings, styled=not rescue), selector, rescue)
        )

    def beam(width: int, margin: float | None) -> Selector:
        # With fewer places than banks, the highest banks would take them all, and the keywords would come in one run.
        has_banks = settings.keyword_banks and context.method in _PLACING and len(keywords) < settings.beam
        return Banks(width) if has_banks or context.method in BANKED else Beam(width, margin or math.inf)

    def sample(*seed: int) -> Job[list[Finished]]:
        for number, credit in enumerate(_SAMPLING_CREDITS):
            end = None if number == len(_SAMPLING_CREDITS) - 1 else context.layout.vocabulary.tags[pairs.EOS.kind]
            sampler = Sampler(settings.temperature, settings.top_p, (*seed, number) if number else seed, end, credit)
            if found := (yield from attempt(sampler)):
                break
        return found

    results: list[Finished] = []
    if settings.temperature:
        row = int.from_bytes(hashlib.blake2b(request.id.encode(), digest_size=8).digest())
        for draw in range(_SAMPLING_ROUNDS * settings.outputs):
            results += yield from sample(settings.seed, row, draw)
            if len(_valid(context, request, results, settings.outputs)) == settings.outputs:
                break
    else:
        results = yield from attempt(beam(max(settings.beam, settings.outputs), settings.beam_margin))
    if candidates := _candidates(context, demand, results):
        return candidates
    results = yield from attempt(beam(max(settings.beam, settings.outputs, _RESCUE_BEAM), None), rescue=True)
    if candidates := _candidates(context, demand, results):
        return candidates
    raise RowError("search_failed", "no text was found that keeps every constraint. Loosen the bounds or `avoid`.")
