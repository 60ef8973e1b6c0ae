"""Dynamic beam allocation (Post and Vilar, 2018), on a `k2s` model or on one that keystitch has not trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.feeding import Feeding
from keystitch.inference.methods.writing import Cursor, Placement, Writing
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Move
from keystitch.text import sentences


class Allocation(Feeding):
    """DBA: a keyword costs what the model says, and banks keep the hypotheses that have paid on the beam."""

    def bank(self, state: Cursor) -> int:
        keywords = self.constraints.keywords
        to_come = sum(len(self.tokens(" " + keywords[index][0])) for index in state.draft.remaining)
        return -to_come - len(state.queue)

    def _keyword_token_ids(self, state: Cursor) -> Sequence[int]:
        return self._placements(state.draft)[0]

    def _keyword_moves(self, state: Cursor, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        firsts, placements = self._placements(state.draft)
        return [Move(extra_logprobs[first], firsts[first], placement) for first, placement in placements]

    def _scores_keyword(self, placement: Placement) -> bool:
        return True


class Continuation(Allocation):
    """DBA on a language model that was never taught to stop after one sentence."""

    def _finishing_gain(self, state: Cursor, of_end_token: float) -> float:
        return 0.0 if sentences.ends_sentence(state.draft.text) else of_end_token


def banked_search(
    builder: SearchBuilder, kind: type[Writing], continuing: type[Writing], **details: Any
) -> Job[list[Finished]]:
    plain, layout, request = builder.context.plain, builder.context.layout, builder.request
    if plain is None:
        return (yield [builder.build(kind, builder.listed(), **details)])[0]
    listed = ", ".join(choices[0] for choices in builder.constraints.keywords)
    state = Cursor(builder.constraints.start, queue=plain.forced)
    if layout.encoder_decoder:
        beam = builder.build_from(kind, plain.encode(request.source or listed), layout.first_token, state, **details)
    else:
        prompter = builder.context.prompter
        assert prompter
        shown = replace(request, keywords=builder.constraints.keywords)
        text = layout.vocabulary.encode(request.source) if request.source else prompter.encode(shown)
        *prompt, last = layout.first_token, *text
        beam = builder.build_from(continuing, prompt or [last], last, state, **details)
    return (yield [beam])[0]


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    return banked_search(builder, Allocation, Continuation)
