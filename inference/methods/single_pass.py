"""Single-pass IPS: one left-to-right search, which is fed each keyword when its segment ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.feeding import Feeding
from keystitch.inference.methods.writing import _WRITE, Cursor, Placement
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import Banks, Move, Outcome
from keystitch.text import pairs

#: The most that a keyword's own tokens may count against placing it. A strange one must not be put off for ever.
_MAX_SURPRISE = 5.0
#: Of the probability of a keyword's first token, at least this share is left for writing it as ordinary text.
_LEAST_SHARE = 0.02


@dataclass
class SinglePass(Feeding):
    """The end mark says when a segment is over. The keyword's first token says how well it fits, and which one."""

    max_surprise: float = _MAX_SURPRISE
    """The most that a keyword's first token counts against placing it."""

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        return [self.vocabulary.tags[pairs.END.kind], *self._placements(state.draft)[0]]

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        firsts, placements = self._placements(state.draft)
        odds, fits = watched[0], watched[1 : len(firsts) + 1]
        mark = min(odds, 0) - math.log1p(math.exp(-abs(odds)))  # the logarithm of the sigmoid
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

    def apply(self, state: Cursor, token: int, action: Any) -> Outcome | None:
        if action is None and state.draft.remaining and not state.partial and token in self._placements(state.draft)[0]:
            return None
        return super().apply(state, token, None if action is _WRITE else action)

    def _scores_keyword(self, placement: Placement) -> bool:
        """The rest of a keyword is certain, unless alternatives may part ways there."""
        return len(self.constraints.keywords[placement.keyword]) > 1

    def _forced_gain(self, log_probability: float) -> float:
        return max(log_probability, -_MAX_SURPRISE)


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    # Banks see to it that a strange keyword is placed, so it can be charged in full, and lands where it fits best.
    details: dict[str, Any] = {"max_surprise": math.inf} if isinstance(builder.selector, Banks) else {}
    return (yield [builder.build(SinglePass, builder.listed(), **details)])[0]
