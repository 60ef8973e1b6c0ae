"""Each method's rules for the search: which tokens may be written, and how a keyword gets its place."""

import codecs
import math
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keystitch import guarantee, pairs, sentences
from keystitch.inference.drafts import Constraints, Draft
from keystitch.inference.selection import Move, Outcome
from keystitch.settings import DecodeSettings
from keystitch.vocabulary import Vocabulary

#: Past its token budget, a text may take this many more, at a cost that lets any other move win.
OVERTIME_TOKENS = 12
_OVERTIME_COST = 30.0
#: Near a limit, each further word costs up to this, from when a segment has fewer than `_EASY_WORDS` to spend.
_HURRY_COST = 3.0
_EASY_WORDS = 4.0
_WORDS_PER_TOKEN = 0.7
#: The most that a keyword's own tokens may count against placing it. A strange one must not be put off for ever.
_MAX_SURPRISE = 5.0

#: Of the probability of a keyword's first token, at least this share is left for writing it as ordinary text.
_LEAST_SHARE = 0.02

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


class Placement(NamedTuple):
    keyword: int
    word: str
    glued: bool
    tokens: tuple[int, ...] = ()


class Spelling:
    """What each token writes, if it may be written at all."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes = vocabulary.spellings
        self._known: dict[tuple[bytes, int], tuple[str, bytes] | None] = {}

    def _spell(self, partial: bytes, token: int) -> tuple[str, bytes] | None:
        if not self._bytes.get(token):
            return None
        content = partial + self._bytes[token]
        try:
            text, used = codecs.utf_8_decode(content, "strict", False)
        except UnicodeDecodeError:
            return None
        is_plain = text.isprintable() and "  " not in text and "\ufffd" not in text and "⁇" not in text
        return (text, content[used:]) if is_plain and unicodedata.is_normalized("NFC", text) else None

    def __call__(self, partial: bytes, token: int) -> tuple[str, bytes] | None:
        """The characters that are complete after `token`, and the bytes left over."""
        if partial:
            return self._spell(partial, token)
        if (partial, token) not in self._known:
            self._known[partial, token] = self._spell(partial, token)
        return self._known[partial, token]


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

    def identity(self, state: Cursor) -> Hashable:
        return state.draft.text, state.draft.remaining, state.partial, state.queue

    def bank(self, state: Cursor) -> int:
        return -len(state.draft.remaining)

    def sub_bank(self, state: Cursor) -> int:
        return 0

    def toll(self, state: Cursor) -> float:
        if state.queue or state.written >= self.budget + OVERTIME_TOKENS or self.constraints.is_full(state.draft):
            return math.inf
        return _OVERTIME_COST if state.written >= self.budget else 0.0

    def lift(self, state: Cursor, watched: Sequence[float]) -> float:
        return 0.0

    def watched(self, state: Cursor) -> Sequence[int]:
        if state.queue:
            return state.queue[:1] if state.scores_queue else ()
        if state.partial:
            return ()
        return self._watched_for_keywords(state) if state.draft.remaining else (self.eos,)

    def moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        if state.queue:
            return [Move(self._forced_gain(watched[0]) if state.scores_queue else 0.0, state.queue[0], _FORCED)]
        if state.partial:
            return ()
        if state.draft.remaining:
            return self._keyword_moves(state, watched)
        return [Move(self._finishing_gain(state, watched[0]), self.eos, _FINISH)]

    def apply(self, state: Cursor, token: int, action: Any) -> Outcome | None:
        if action is None:
            return self._write(state, token)
        if action is _FORCED:
            return Outcome(state._replace(queue=state.queue[1:]))
        if action is _FINISH:
            if not self.constraints.may_finish(state.draft):
                return None
            shortfall = self.settings.shortfall_penalty * max(0, self.wanted_words - state.draft.words)
            return Outcome(state, shortfall, True)
        draft = self.constraints.place(state.draft, action.keyword, action.word, glued=action.glued)
        if draft is None:
            return None
        placed = Cursor(draft, state.written, b"", action.tokens[1:], self._scores_keyword(action))
        return Outcome(placed, done=self._ends_at_keyword())

    def _hurry(self, state: Cursor) -> float:
        """The cost of one more word, so that a text comes to its end before a limit cuts it off."""
        draft = state.draft
        spare = min(self.constraints.spare_words(draft), (self.budget - state.written) * _WORDS_PER_TOKEN)
        tightness = 1 - spare / (_EASY_WORDS + len(draft.remaining))
        return _HURRY_COST * min(tightness, 1) if tightness > 0 and not self.constraints.missing_words(draft) else 0.0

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
        penalty = self._hurry(state) if adds_word else 0.0
        if claimed := None if spelt[1] else self._claim(draft):
            return Outcome(Cursor(claimed, state.written + 1), -self.credit)
        if self.settings.figure_penalty:
            penalty += self.settings.figure_penalty * len(guarantee.FIGURE.findall(spelt[0]))
        penalty += self.settings.discourage_penalty * constraints.newly_discouraged(state.draft, draft)
        if constraints.repetition_penalty:
            penalty += constraints.repetition_cost(draft)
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

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        raise NotImplementedError

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        raise NotImplementedError


@dataclass
class Stage(Writing):
    """One stage of IPS: writes a segment, and ends by placing the `coming` keyword (its index and its word)."""

    coming: tuple[int, str] = (0, "")

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        return self.eos, self.vocabulary.tags[pairs.GLUE.kind]

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        moves = [Move(watched[0], self.eos, Placement(*self.coming, glued=False))]
        if self.constraints.may_glue(state.draft):
            moves.append(Move(watched[1], self.eos, Placement(*self.coming, glued=True)))
        return moves

    def _ends_at_keyword(self) -> bool:
        return True


class Infill(Writing):
    """Each numbered mark places a keyword. Only the next mark is allowed, so none can be dropped."""

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        tags = self.vocabulary.tags
        return tags[pairs.SLOTS[state.draft.remaining[0] + 1].kind], tags[pairs.GLUE.kind]

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        index, (slot, glue) = state.draft.remaining[0], self._watched_for_keywords(state)
        word = self.constraints.keywords[index][0]
        moves = [Move(watched[0] + self.credit, slot, Placement(index, word, False, (slot,)))]
        if self.constraints.may_glue(state.draft):
            moves.append(Move(watched[1] + self.credit, glue, Placement(index, word, True, (glue, slot))))
        return moves


class _Feeding(Writing):
    """Methods whose decoder reads the keywords in the sentence. It may also spell one out by itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tokens: dict[str, tuple[int, ...]] = {}
        self._choices: dict[Hashable, tuple[list[int], list[tuple[int, Placement]]]] = {}

    def tokens(self, text: str) -> tuple[int, ...]:
        if text not in self._tokens:  # a tokenizer may drop a character altogether, and something must be fed
            self._tokens[text] = tuple(self.vocabulary.encode(text) or self.vocabulary.encode(" x"))
        return self._tokens[text]

    def _placements(self, draft: Draft) -> tuple[list[int], list[tuple[int, Placement]]]:
        """The distinct first tokens of what could be placed now, and each placement with its place among them."""
        indices, glues = key = self.constraints.placeable(draft), self.constraints.may_glue(draft)
        if key not in self._choices:
            placements = [
                Placement(index, word, glued, self.tokens(word if glued else " " + word))
                for index in indices
                for word in self.constraints.keywords[index]
                for glued in ((False, True) if glues else (False,))
            ]
            firsts = list(dict.fromkeys(placement.tokens[0] for placement in placements))
            self._choices[key] = firsts, [(firsts.index(placement.tokens[0]), placement) for placement in placements]
        return self._choices[key]

    def _claim(self, draft: Draft) -> Draft | None:
        for index in self.constraints.placeable(draft):
            for word in self.constraints.keywords[index]:
                if draft.text.endswith(word) and (claimed := self.constraints.claim(draft, index, word)):
                    return claimed
        return None

    def _write(self, state: Cursor, token: int) -> Outcome | None:
        if state.draft.remaining and not state.partial and not state.draft.text.endswith(" "):
            firsts, placements = self._placements(state.draft)
            if token in firsts and any(placement.tokens == (token,) for _, placement in placements):
                return None  # that is the placement itself
        return super()._write(state, token)


@dataclass
class SinglePass(_Feeding):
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
        gain = self.credit + mark + self.settings.keyword_weight * max(fit - mark, -self.max_surprise)
        moves = [Move(gain + fits[first] - fit, firsts[first], placement) for first, placement in placements]
        # A first token's probability is mostly that of placing the keyword. Only the rest is for writing another word
        # that starts alike, or else the search would begin keywords and wander off in the middle of them.
        if (toll := self.toll(state)) < math.inf:
            rest = math.log(max(1 - math.exp(min(mark - fit, 0)), _LEAST_SHARE)) - toll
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


class Allocation(_Feeding):
    """DBA: a keyword costs what the model says, and banks keep the hypotheses that have paid on the beam."""

    def bank(self, state: Cursor) -> int:
        keywords = self.constraints.keywords
        to_come = sum(len(self.tokens(" " + keywords[index][0])) for index in state.draft.remaining)
        return -to_come - len(state.queue)

    def _watched_for_keywords(self, state: Cursor) -> Sequence[int]:
        return self._placements(state.draft)[0]

    def _keyword_moves(self, state: Cursor, watched: Sequence[float]) -> Sequence[Move]:
        firsts, placements = self._placements(state.draft)
        return [Move(watched[first], firsts[first], placement) for first, placement in placements]

    def _scores_keyword(self, placement: Placement) -> bool:
        return True


class Continuation(Allocation):
    """DBA on a language model that was never taught to stop after one sentence."""

    def _finishing_gain(self, state: Cursor, of_end_token: float) -> float:
        return 0.0 if sentences.ends_sentence(state.draft.text) else of_end_token
