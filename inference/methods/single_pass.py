"""Single-pass IPS: one left-to-right search, which is fed each keyword when its segment ends."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.forced_keywords import ForcedKeywordRules
from keystitch.inference.methods.rules import _LEAST_REST, _WRITE, DecodeState, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Banks, Move, Outcome
from keystitch.models.datastore import Neighbours
from keystitch.text import pairs

#: The most that a keyword's own tokens may count against placing it. A strange one must not be put off for ever.
_MAX_SURPRISE = 5.0
#: Of the probability of a keyword's first token, at least this share is left for writing it as ordinary text.
_LEAST_SHARE = 0.02


def _log_sigmoid(odds: float) -> float:
    return min(odds, 0) - math.log1p(math.exp(-abs(odds)))


@dataclass
class SinglePass(ForcedKeywordRules):
    """The end mark says when a segment is over. The keyword's first token says how well it fits, and which one."""

    max_surprise: float = _MAX_SURPRISE
    """The most that a keyword's first token counts against placing it."""

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        return [self.vocabulary.tags[pairs.END.kind], *self._placements(state.match)[0]]

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        firsts, placements = self._placements(state.match)
        mark, fits = _log_sigmoid(extra_logprobs[0]), extra_logprobs[1 : len(firsts) + 1]
        best = max(fits)
        fit = best + math.log(sum(math.exp(value - best) for value in fits))
        gain = mark + self.settings.keyword_weight * max(fit - mark, -self.max_surprise)
        moves = [Move(gain + fits[first] - fit, firsts[first], placement) for first, placement in placements]
        # A first token's probability is mostly that of placing the keyword. Only the rest is for writing another word
        # that starts alike, or else the search would begin keywords and wander off in the middle of them.
        if (free_token_penalty := self.free_token_penalty(state)) < math.inf:
            rest = math.log(max(1 - math.exp(min(mark - fit, 0)), _LEAST_SHARE)) - free_token_penalty
            moves += [Move(value + rest, token, _WRITE) for token, value in zip(firsts, fits, strict=True)]
        return moves

    def apply(self, state: DecodeState, token: int, action: Any) -> Outcome | None:
        if (
            action is None
            and state.match.missing
            and not state.match.partial
            and token in self._placements(state.match)[0]
        ):
            return None
        return super().apply(state, token, None if action is _WRITE else action)

    def _scores_keyword(self, placement: Placement) -> bool:
        """The rest of a keyword is certain, unless alternatives may part ways there."""
        return len(self.matcher.keywords[placement.keyword]) > 1

    def _forced_gain(self, log_probability: float) -> float:
        return max(log_probability, -_MAX_SURPRISE)


@dataclass
class Retrieving(SinglePass):
    """Under a mixture of the network's distribution and that of the datastore's sentences."""

    neighbours: Neighbours = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._predictions: dict[Hashable, dict[int, float]] = {}

    def _retrieved(self, state: DecodeState) -> dict[int, float]:
        if state.queue or state.match.partial:
            return {}
        text = f" {state.text}" if state.text or state.written else ""  # a draft drops the space that it starts with
        if (key := (text, state.match.missing)) not in self._predictions:
            tokens, next_keywords = self.vocabulary.encode(text), self.matcher.due(state.match)
            self._predictions[key] = self.neighbours.predict(tokens, next_keywords, self.settings.datastore_weight)
        return self._predictions[key]

    def extra_token_ids(self, state: DecodeState) -> Sequence[int]:
        own = super().extra_token_ids(state)
        return [*own, *(token for token in self._retrieved(state) if token not in own)]

    def _mixed(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[float]:
        """The extra tokens' log-probabilities, as the mixture has them."""
        retrieved = self._retrieved(state)
        rest = math.log1p(-sum(retrieved.values()))
        mixed = [
            math.log(math.exp(value + rest) + retrieved[token]) if token in retrieved else value + rest
            for token, value in zip(self.extra_token_ids(state), extra_logprobs, strict=False)
        ]
        if retrieved and state.match.missing:  # the first is the end mark's log-odds
            placing = sum(retrieved.get(token, 0.0) for token in self._placements(state.match)[0])
            mark = np.logaddexp(_log_sigmoid(extra_logprobs[0]) + rest, math.log(placing) if placing else -math.inf)
            mixed[0] = float(mark) - math.log(max(-math.expm1(mark), _LEAST_REST))
        return mixed

    def free_token_bonus(self, state: DecodeState, extra_logprobs: Sequence[float]) -> float:
        bonus = 0.0 if state.match.missing else super().free_token_bonus(state, self._mixed(state, extra_logprobs))
        return bonus + math.log1p(-sum(self._retrieved(state).values()))

    def moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        mixed, own = self._mixed(state, extra_logprobs), len(super().extra_token_ids(state))
        moves = super().moves(state, mixed)
        if (penalty := self.free_token_penalty(state) - super().free_token_bonus(state, mixed)) == math.inf:
            return moves
        others = zip(self.extra_token_ids(state)[own:], mixed[own:], strict=True)
        return [*moves, *(Move(value - penalty, token, _WRITE) for token, value in others)]

    def apply(self, state: DecodeState, token: int, action: Any) -> Outcome | None:
        """A retrieved token is offered as a move, with its whole probability."""
        return None if action is None and token in self._retrieved(state) else super().apply(state, token, action)


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    # Banks see to it that a strange keyword is placed, so it can be charged in full, and lands where it fits best.
    details: dict[str, Any] = {"max_surprise": math.inf} if isinstance(builder.selector, Banks) else {}
    kind: type[SinglePass] = SinglePass
    if (datastore := builder.model.datastore) and builder.matcher.keywords:
        encode = builder.model.layout.vocabulary.encode
        spellings = [[encode(gap + word) for word in words for gap in (" ", "")] for words in builder.matcher.keywords]
        if neighbours := datastore.retrieve(spellings):
            kind, details = Retrieving, details | {"neighbours": neighbours}
    return (yield [builder.build(kind, builder.listed(), **details)])[0]
