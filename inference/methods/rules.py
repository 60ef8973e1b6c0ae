"""The rules that the trained methods share: which tokens may be written, and how a keyword gets its place."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.matching.forced import ForcedMatcher
from keystitch.inference.matching.matcher import PartialText
from keystitch.inference.matching.planner import OVERRUN_TOKENS
from keystitch.inference.matching.style import Style
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.search.selection import Move, Outcome
from keystitch.text import pairs, sentences

#: Nats for each token past the budget, so that any other move wins.
_OVERRUN_PENALTY = 30.0
#: Near a limit, each further word costs up to this, from when a segment has fewer than `_EASY_WORDS` to spend.
_MAX_WORD_PENALTY = 3.0
_EASY_WORDS = 4.0
_WORDS_PER_TOKEN = 0.7
_LEAST_REST = 1e-6


_FINISH, _CUT_OFF, _FORCED, _WRITE = "finish", "cut off", "forced", "write"


class DecodeState(NamedTuple):
    match: PartialText
    open_brackets: str = ""
    """The closing quotes and brackets that must still come."""
    written: int = 0
    """Tokens that the model has chosen freely."""
    queue: tuple[int, ...] = ()
    """Tokens that must be fed before anything is chosen again."""
    scores_queue: bool = False
    met: int = 0
    """In RESEAL, a bit for each relation that holds."""
    is_cut_off: bool = False
    stops: tuple[int, ...] = ()

    @property
    def text(self) -> str:
        return self.match.text


class Placement(NamedTuple):
    keyword: int
    word: str
    glued: bool
    tokens: tuple[int, ...] = ()


@dataclass
class DecodingRules:
    """Writes freely and ends on the end token, which is all that `k2s` does. The other methods add keywords."""

    matcher: ForcedMatcher
    style: Style
    table: TokenTable
    budget: int
    can_backtrack: bool
    """Whether a beam can drop a text that turns out to have begun an avoided word."""
    line_breaks: bool = False
    """Whether the model has learnt to write several lines."""
    wanted_words: int = 0
    credit: float = 0.0
    """For placing a keyword. It stands for what the keywords to come will cost, which a beam cannot see."""

    def __post_init__(self) -> None:
        self.vocabulary, self.settings = self.table.vocabulary, self.style.settings
        self.eos = self.vocabulary.tags[pairs.EOS.kind]

    @property
    def total_credit(self) -> float:
        return self.credit * len(self.matcher.keywords)

    def _credited(self, moves: Sequence[Move]) -> Sequence[Move]:
        """A move is credited before it is ranked. A keyword that the model spells out is credited in `_write`."""
        if not (credit := self.credit):
            return moves
        return [Move(gain + credit * isinstance(action, Placement), token, action) for gain, token, action in moves]

    def identity(self, state: DecodeState) -> Hashable:
        return state.match.text, state.match.missing, state.match.partial, state.queue

    def bank(self, state: DecodeState) -> int:
        return -len(state.match.missing)

    def sub_bank(self, state: DecodeState) -> int:
        return 0

    def free_token_penalty(self, state: DecodeState) -> float:
        if state.queue or state.written >= self.budget + OVERRUN_TOKENS or self.matcher.is_full(state.match):
            return math.inf
        return _OVERRUN_PENALTY if state.written >= self.budget else 0.0

    def free_token_bonus(self, state: DecodeState, extra_logprobs: Sequence[float]) -> float:
        """Where a sentence is over and more are asked for, the end token's probability goes to the other tokens."""
        lacking = self.matcher.lacking(state.match)
        if not (lacking.sentences or lacking.chars) or state.queue or state.match.partial or state.match.missing:
            return 0.0
        goes_on = sentences.ends_sentence(state.text)
        return -math.log(max(-math.expm1(extra_logprobs[0]), _LEAST_REST)) if goes_on else 0.0

    def extra_token_ids(self, state: DecodeState) -> Sequence[int]:
        if state.queue:
            return state.queue[:1] if state.scores_queue else ()
        if state.match.partial:
            return ()
        return self._keyword_token_ids(state) if state.match.missing else (self.eos,)

    def moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        if state.queue:
            return [Move(self._forced_gain(extra_logprobs[0]) if state.scores_queue else 0.0, state.queue[0], _FORCED)]
        if state.match.partial:
            return ()
        if state.match.missing:
            return self._credited(self._keyword_moves(state, extra_logprobs))
        gain = self._finishing_gain(state, extra_logprobs[0])
        is_natural = gain >= 2 * LIKELY_END or sentences.ends_sentence(state.text) or self.matcher.ending is not None
        return [Move(gain, self.eos, _FINISH if is_natural and state.written < self.budget else _CUT_OFF)]

    def apply(self, state: DecodeState, token: int, action: Any) -> Outcome | None:
        if action is None:
            return self._write(state, token)
        if action is _FORCED:
            return Outcome(state._replace(queue=state.queue[1:]))
        if action in (_FINISH, _CUT_OFF):
            state = state._replace(is_cut_off=action is _CUT_OFF)
            return Outcome(state, self.shortfall(state), True) if self.can_end(state) else None
        if (placed := self.place(state, action.keyword, action.word, glued=action.glued)) is None:
            return None
        placed = placed._replace(queue=action.tokens[1:], scores_queue=self._scores_keyword(action))
        return Outcome(placed, done=self._ends_at_keyword())

    def _leaves_room(self, state: DecodeState) -> bool:
        """Return whether the keywords, the shortest filler and the end of the sentence would still fit."""
        match, matcher = state.match, self.matcher
        spare = matcher.spare(match)
        if spare.chars == spare.words == math.inf:
            return True
        chars, words = spare.chars, spare.words
        if match.text.endswith(" "):  # a word must follow, and may be one of the filler's
            chars, words = (chars + 1, words) if matcher.filler_words(match) else (chars - 1, words - 1)
        if self.style.whole_sentences and matcher.ending is None and chars <= len(state.open_brackets):
            chars -= len(state.open_brackets) + bool(match.missing or not sentences.may_end(match.text))
        return chars >= 0 and words >= 0

    def _preferred(self, before: DecodeState, after: DecodeState, *, may_repeat: bool = False) -> DecodeState | None:
        """Return `after` unless the search would rather not go there."""
        text = after.text
        if after.match.is_provisional and not self.can_backtrack and text[-1].isalpha():
            return None
        if not self._leaves_room(after) or (not may_repeat and self.style.repeats(text)):
            return None
        return after if self.style.opens_well(text, len(before.text)) else None

    def write(self, state: DecodeState, piece: str, partial: bytes = b"") -> DecodeState | None:
        """Return the state after text of the model's own, in which spaces are single and plain."""
        if state.text[-1:].isspace() and piece.startswith(" "):
            return None
        if "\n" in piece and (not self.line_breaks or not state.text or "\n\n\n" in state.text[-2:] + piece):
            return None
        brackets = sentences.unclosed(piece, state.open_brackets) if self.style.whole_sentences else ""
        if brackets is None or (match := self.matcher.write(state.match, piece, partial)) is None:
            return None
        after = DecodeState(match, brackets, state.written + 1)
        if not piece:
            return after
        return None if self.style.overpunctuates(match.text) else self._preferred(state, after)

    def place(self, state: DecodeState, index: int, form: str, *, glued: bool) -> DecodeState | None:
        match = self.matcher.place(state.match, index, form, glued=glued)
        after = match and DecodeState(match, state.open_brackets, state.written)
        return after and self._preferred(state, after, may_repeat=not self.style.is_strict)

    def can_end(self, state: DecodeState) -> bool:
        """The last line of a list needs no full stop."""
        is_whole = not state.open_brackets and (sentences.may_end(state.text) or "\n" in state.text)
        wants_whole = self.style.whole_sentences and self.matcher.ending is None
        return not state.match.missing and (is_whole or not wants_whole) and self.matcher.can_end(state.match)

    def shortfall(self, state: DecodeState) -> float:
        """Return the nats charged for a text that is shorter than was aimed at."""
        return self.settings.shortfall_penalty * max(0, self.wanted_words - state.match.words)

    def _word_penalty(self, state: DecodeState) -> float:
        """Return the cost of one more word, so that a text comes to its end before a limit cuts it off."""
        match, spare = state.match, self.matcher.spare(state.match)
        words = min(spare.words, (spare.chars - 1) / CHARS_PER_WORD, (self.budget - state.written) * _WORDS_PER_TOKEN)
        tightness = 1 - words / (_EASY_WORDS + len(match.missing))
        is_short = tightness <= 0 or self.matcher.filler_words(match) or self.matcher.lacking(match).chars
        return 0.0 if is_short else _MAX_WORD_PENALTY * min(tightness, 1)

    def _write(self, state: DecodeState, token: int) -> Outcome | None:
        piece = self.table.piece(state.match.partial, token)
        # A last try takes no token that needs another after it, so that no hypothesis is left without a way on.
        if piece is None or (not self.style.is_strict and (piece[1] or piece[0][-1:].isspace())):
            return None
        if (after := self.write(state, *piece)) is None:
            return None
        adds_word = after.match.words > state.match.words
        if not adds_word and self.matcher.filler_words(after.match) > max(self.budget - after.written, 0):
            return None
        if claimed := None if piece[1] else self._claim(after.match):
            return Outcome(after._replace(match=claimed), -self.credit)
        penalty = self._word_penalty(state) if adds_word else 0.0
        return Outcome(after, penalty + self.style.penalty(after.text, len(state.text)))

    def _finishing_gain(self, state: DecodeState, of_end_token: float) -> float:
        return of_end_token

    def _forced_gain(self, log_probability: float) -> float:
        return log_probability

    def _scores_keyword(self, placement: Placement) -> bool:
        return False

    def _ends_at_keyword(self) -> bool:
        return False

    def _claim(self, match: PartialText) -> PartialText | None:
        return None

    def _keyword_token_ids(self, state: DecodeState) -> Sequence[int]:
        raise NotImplementedError

    def _keyword_moves(self, state: DecodeState, extra_logprobs: Sequence[float]) -> Sequence[Move]:
        raise NotImplementedError
