"""Dynamic beam allocation (Post and Vilar, 2018), on a `k2s` model or on one that keystitch has not trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keystitch.inference.matching.columns import Floats, IntRows, Ints, padded, put, where
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.forced_keywords import ForcedKeywordRules
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Task, first_state
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.text import sentences


class _Sizes(NamedTuple):
    tokens: IntRows
    """Of each keyword."""


class Allocation(ForcedKeywordRules):
    """DBA: a keyword costs what the model says, and banks keep the hypotheses that have paid on the beam."""

    _sizes: Any = None

    def admit(self, searches: Ints, tasks: Sequence[Task]) -> DecodeState:
        sizes = [[len(self.tokens(" " + forms[0])) for forms in task.matcher.keywords] for task in tasks]
        self._sizes = put(self._sizes, searches, _Sizes(padded(sizes, np.int64)))
        return super().admit(searches, tasks)

    def banks(self, states: DecodeState) -> tuple[Ints, Ints]:
        to_come = (self._sizes.tokens[states.match.search] * states.match.missing).sum(1) + states.queued
        return -to_come, np.zeros_like(to_come)


class Continuation(Allocation):
    """DBA on a language model that was never taught to stop after one sentence."""

    def _finishing_gains(self, states: DecodeState, of_end_token: Floats) -> Floats:
        return np.where(where(~states.match.in_word, sentences.ends_sentence, states.text), 0.0, of_end_token)


def banked_search(
    builder: SearchBuilder, kind: type[DecodingRules], continuing: type[DecodingRules], detail: Any = None
) -> Job[list[Finished]]:
    plain, layout, request = builder.model.plain, builder.model.layout, builder.request
    if plain is None:
        return (yield [builder.build(kind, builder.listed(), detail=detail)])[0]
    listed = ", ".join(choices[0] for choices in builder.matcher.keywords)
    state = first_state(builder.matcher, plain.forced)
    if layout.encoder_decoder:
        beam = builder.build_from(kind, plain.encode(request.source or listed), layout.first_token, state, detail)
    else:
        prompter = builder.model.prompter
        assert prompter
        shown = replace(request, keywords=builder.matcher.keywords)
        text = layout.vocabulary.encode(request.source) if request.source else prompter.encode(shown)
        *prompt, last = layout.first_token, *text
        beam = builder.build_from(continuing, prompt or [last], last, state, detail)
    return (yield [beam])[0]


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    return banked_search(builder, Allocation, Continuation)
