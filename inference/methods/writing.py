"""The rules that the trained methods share: which tokens may be written, and how a keyword gets its place."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keystitch.config.generate import DecodeSettings
from keystitch.inference.constraints.drafts import Constraints, Draft
from keystitch.inference.constraints.spelling import Spelling
from keystitch.inference.search.selection import Move, Outcome
from keystitch.models.vocabulary import Vocabulary
from keystitch.text import pairs, sentences
from keystitch.text.guarantee import Span

#: Past its token budget, a text may take this many more, at a cost that lets any other move win.
OVERRUN_TOKENS = 12
_OVERRUN_PENALTY = 30.0
#: Near a limit, each further word costs up to this, from when a segment has fewer than `_EASY_WORDS` to spend.
_MAX_WORD_PENALTY = 3.0
_EASY_WORDS = 4.0
_WORDS_PER_TOKEN = 0.7
_LEAST_REST = 1e-6


_FINISH, _FORCED, _WRITE = "finish", "forced", "write"


class Cursor(NamedTuple):
    draft: Draft
    written: int = 0
    """Tokens that the model has chosen freely."""
    partial: bytes = b""
    """The start of a character."""
    queue: tuple[int, ...] = ()
    """Tokens that must be fed before anything is chosen again."""
    scores_queue: bool = False
    met: int = 0
    """In RESEAL, a bit for each relation that holds."""

    @property
    def text(self) -> str:
        return self.draft.text

    @property
    def spans(self) -> Sequence[Span | None]:
        return self.draft.spans


class Placement(NamedTuple):
    keyword: int
    word: str
    glued: bool
    tokens: tuple[int, ...] = ()


@dataclass
class Writing:
    """Writes freely and ends on the end token, which is all that `k2s` does. The other methods add keywords."""

    constraints: Constraints
    vocabulary: Vocabulary
    spelling: Spelling
    settings: DecodeSettings
    budget: int
    cautious: bool
    """Takes no token that needs another after it, so that no hypothesis can be left without a way on."""
    wanted_words: int = 0
    credit: float = 0.0
    """For placing a keyword. It stands for what the keywords to come will cost, which a beam cannot see."""

    def __post_init__(self) -> None:
        self.eos = self.vocabulary.tags[pairs.EOS.kind]

    @property
    def total_credit(self) -> float:
        return self.credit * len(self.constraints.keywords)

    def _credited(self, moves: Sequence[Move]) -> Sequence[Move]:
        """A move is credited before it is ranked. A keyword that the model spells out is credited in `_write`."""
        if not (credit := self.credit):
            return moves
        return [Move(gain + credit * isinstance(action, Placement), token, action) for gain, token, action in moves]

    def identity(self, state: Cursor) -> Hashable:
        return state.draft.text, state.draft.remaining, state.partial, state.queue

    def bank(self, state: Cursor) -> int:
        return -len(state.draft.remaining)

    def sub_bank(self, state: Cursor) -> int:
        return 0

    def free_token_penalty(self, state: Cursor) -> float:
        if state.queue or state.written >= self.budget + OVERRUN_TOKENS or self.constraints.is_full(state.draft):
            return math.inf
        return _OVERRUN_PENALTY if state.written >= self.budget else 0.0

    def free_token_bonus(self, state: Cursor, extra_logprobs: Sequence[float]) -> float:
        """Where a sentence is over and more are asked for, the end token's probability goes to the other tokens."""
        if not self.constraints.request.min_sentences or state.queue or state.partial or state.draft.remaining:
            return 0.0
        goes_on = sentences.ends_sentence(state.text) and self.constraints.missing_sentences(state.text)
        return -math.log(max(-math.expm1(extra_logprobs[0]), _LEAST_REST)) if goes_on else 0.0

    def extra_token_ids(self, state: Cursor) -> Sequence[int]:
        if state.queue:
            return state.queue[:1] if state.scores_queue else ()
        if state.partial:
            return ()
        return self._keyword_token_ids(state) if state.draft.remaining else (self.eos,)

    def moves(self, state: Cursor, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        if state.queue:
            return [Move(self._forced_gain(extra_logprobs[0]) if state.scores_queue else 0.0, state.queue[0], _FORCED)]
        if state.partial:
            return ()
        if state.draft.remaining:
            return self._credited(self._keyword_moves(state, extra_logprobs))
        return [Move(self._finishing_gain(state, extra_logprobs[0]), self.eos, _FINISH)]

    def apply(self, state: Cursor, token: int, action: Any) -> Outcome | None:
        if action is None:
            return self._write(state, token)
        if action is _FORCED:
            return Outcome(state._replace(queue=state.queue[1:]))
        if action is _FINISH:
            if not self.constraints.may_finish(state.draft):
                return None
            return Outcome(state, self.shortfall(state.draft), True)
        draft = self.constraints.place(state.draft, action.keyword, action.word, glued=action.glued)
        if draft is None:
            return None
        placed = Cursor(draft, state.written, b"", action.tokens[1:], self._scores_keyword(action))
        return Outcome(placed, done=self._ends_at_keyword())

    def shortfall(self, draft: Draft) -> float:
        """Nats charged for a text that is shorter than was aimed at."""
        return self.settings.shortfall_penalty * max(0, self.wanted_words - draft.words)

    def _word_penalty(self, state: Cursor) -> float:
        """The cost of one more word, so that a text comes to its end before a limit cuts it off."""
        draft = state.draft
        spare = min(self.constraints.spare_words(draft), (self.budget - state.written) * _WORDS_PER_TOKEN)
        tightness = 1 - spare / (_EASY_WORDS + len(draft.remaining))
        return (
            _MAX_WORD_PENALTY * min(tightness, 1)
            if tightness > 0 and not self.constraints.missing_words(draft)
            else 0.0
        )

    def _write(self, state: Cursor, token: int) -> Outcome | None:
        spelt, constraints = self.spelling(state.partial, token), self.constraints
        if spelt is None or (self.cautious and (spelt[1] or spelt[0].endswith(" "))):
            return None
        draft = constraints.write(state.draft, spelt[0]) if spelt[0] else state.draft
        if draft is None:
            return None
        adds_word = draft.words > state.draft.words
        tokens_left = max(self.budget - state.written - 1, 0)
        if constraints.min_words and not adds_word and constraints.missing_words(draft) > tokens_left:
            return None
        penalty = self._word_penalty(state) if adds_word else 0.0
        if claimed := None if spelt[1] else self._claim(draft):
            return Outcome(Cursor(claimed, state.written + 1), -self.credit)
        penalty += constraints.style.penalty(draft.text, len(state.draft.text))
        return Outcome(Cursor(draft, state.written + 1, spelt[1]), penalty)

    def _finishing_gain(self, state: Cursor, of_end_token: float) -> float:
        return of_end_token

    def _forced_gain(self, log_probability: float) -> float:
        return log_probability

    def _scores_keyword(self, placement: Placement) -> bool:
        return False

    def _ends_at_keyword(self) -> bool:
        return False

    def _claim(self, draft: Draft) -> Draft | None:
        return None

    def _keyword_token_ids(self, state: Cursor) -> Sequence[int]:
        raise NotImplementedError

    def _keyword_moves(self, state: Cursor, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        raise NotImplementedError
