"""Dynamic beam allocation (Post and Vilar, 2018), on a `k2s` model or on one that keystitch has not trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.forced_keywords import ForcedKeywordRules
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move
from keystitch.text import sentences


class Allocation(ForcedKeywordRules):
    """DBA: a keyword costs what the model says, and banks keep the hypotheses that have paid on the beam."""

    def bank(self, state: DecodeState) -> int:
        keywords = self.matcher.keywords
        to_come = sum(len(self.tokens(" " + keywords[index][0])) for index in state.match.missing)
        return -to_come - len(state.queue)

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        return self._placements(state.match)[0]

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        firsts, placements = self._placements(state.match)
        return [Move(extra_logprobs[first], firsts[first], placement) for first, placement in placements]

    def _scores_keyword(self, placement: Placement) -> bool:
        return True


class Continuation(Allocation):
    """DBA on a language model that was never taught to stop after one sentence."""

    def _finishing_gain(self, state: DecodeState, of_end_token: float) -> float:
        return 0.0 if sentences.ends_sentence(state.match.text) else of_end_token


def banked_search(
    builder: SearchBuilder, kind: type[DecodingRules], continuing: type[DecodingRules], **details: Any
) -> Job[list[Finished]]:
    plain, layout, request = builder.model.plain, builder.model.layout, builder.request
    if plain is None:
        return (yield [builder.build(kind, builder.listed(), **details)])[0]
    listed = ", ".join(choices[0] for choices in builder.matcher.keywords)
    state = DecodeState(builder.matcher.start, queue=plain.forced)
    if layout.encoder_decoder:
        beam = builder.build_from(kind, plain.encode(request.source or listed), layout.first_token, state, **details)
    else:
        prompter = builder.model.prompter
        assert prompter
        shown = replace(request, keywords=builder.matcher.keywords)
        text = layout.vocabulary.encode(request.source) if request.source else prompter.encode(shown)
        *prompt, last = layout.first_token, *text
        beam = builder.build_from(continuing, prompt or [last], last, state, **details)
    return (yield [beam])[0]


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    return banked_search(builder, Allocation, Continuation)
