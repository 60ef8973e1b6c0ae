"""Single-pass IPS: one left-to-right search, which is fed each keyword when its segment ends."""

import math
from collections.abc import Sequence

import numpy as np

from keystitch.config.generate import DecodeSettings
from keystitch.inference.matching.batch import indices_of
from keystitch.inference.matching.columns import Bools, FloatRows, Floats, IntRows, Ints, padded
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.methods.builder import SearchBuilder
from keystitch.inference.methods.forced_keywords import ForcedKeywordRules
from keystitch.inference.methods.rules import LEAST_REST, WRITE, DecodeState
from keystitch.inference.search.cohorts import Needs
from keystitch.inference.search.scheduler import Finished, Job
from keystitch.inference.search.selection import FREE, Banks, Moves
from keystitch.text import pairs

#: The most that a keyword's own tokens may count against placing it. A strange one must not be put off for ever.
_MAX_SURPRISE = 5.0
#: Of the probability of a keyword's first token, at least this share is left for writing it as ordinary text.
_LEAST_SHARE = 0.02


def _log_sigmoid(odds: Floats) -> Floats:
    return -np.logaddexp(0, -odds)


def _with_writes(moves: Moves, gains: FloatRows, tokens: IntRows) -> Moves:
    """Add moves that write these tokens as the model's own. A token of -1 is none."""
    return moves._replace(
        gains=np.concatenate((moves.gains, np.where(tokens >= 0, gains, -math.inf)), 1),
        tokens=np.concatenate((moves.tokens, tokens), 1),
        actions=np.concatenate((moves.actions, np.full(tokens.shape, WRITE)), 1),
    )


class SinglePass(ForcedKeywordRules):
    """The end mark says when a segment is over. The keyword's first token says how well it fits, and which one."""

    offers_firsts = True

    def __init__(self, table: TokenTable, settings: DecodeSettings, max_surprise: float) -> None:
        """`max_surprise` is the most that a keyword's first token counts against placing it."""
        super().__init__(table, settings)
        self.max_surprise = max_surprise

    def _scores_keyword(self, forms: Sequence[str]) -> bool:
        """The rest of a keyword is certain, unless alternatives may part ways there."""
        return len(forms) > 1

    def _forced_gains(self, log_probabilities: Floats) -> Floats:
        return np.maximum(log_probabilities, -_MAX_SURPRISE)

    def needs(self, states: DecodeState) -> Needs:
        needs = super().needs(states)
        needs.extra_token_ids[self.offers.may_place, 0] = self.tags[pairs.END.kind]
        return needs

    def _fits(self, extra_logprobs: FloatRows) -> tuple[Floats, FloatRows, Floats]:
        """Return the log-probabilities of the end mark, of each first token, and of any of those tokens."""
        firsts = self.offers.firsts
        fits = extra_logprobs[:, 1 : 1 + firsts.shape[1]]
        offered = np.where(firsts >= 0, fits, -1e30)
        best = offered.max(1)
        return _log_sigmoid(extra_logprobs[:, 0]), fits, best + np.log(np.exp(offered - best[:, None]).sum(1))

    def _placing_gains(self, states: DecodeState, extra_logprobs: FloatRows) -> FloatRows:
        mark, fits, fit = self._fits(extra_logprobs)
        surprise = np.maximum(fit - mark, -self.max_surprise)
        return (mark + self.settings.keyword_weight * surprise - fit)[:, None] + fits

    def moves(self, states: DecodeState, extra_logprobs: FloatRows) -> Moves:
        # A first token's probability is mostly that of placing the keyword. Only the rest is for writing another word
        # that starts alike, or else the search would begin keywords and wander off in the middle of them.
        mark, fits, fit = self._fits(extra_logprobs)
        rest = np.log(np.maximum(1 - np.exp(np.minimum(mark - fit, 0)), _LEAST_SHARE)) + self.offers.free_gain
        return _with_writes(super().moves(states, extra_logprobs), fits + rest[:, None], self.offers.firsts)


class Retrieving(SinglePass):
    """Under a mixture of the network's distribution and that of the datastore's sentences.

    A task's detail gives the datastore's tokens and their probabilities, after a text that lacks some keywords.
    """

    def _retrieved(self, states: DecodeState) -> list[dict[int, float]]:
        match, is_free = states.match, (states.queued == 0) & ~states.match.is_partial
        texts = np.where((match.chars > 0) | (states.written > 0), " " + match.text, "")  # a text drops its first space
        entries = zip(self.tasks.detail[match.search], texts, match.missing.tolist(), is_free, strict=True)
        return [predict(text, indices_of(missing)) if free else {} for predict, text, missing, free in entries]

    def needs(self, states: DecodeState) -> Needs:
        """The retrieved tokens follow the others. One that is among those keeps its column there."""
        needs, retrieved = super().needs(states), self._retrieved(states)
        self._tokens = padded([list(own) for own in retrieved], np.int64, -1)
        shares = padded([list(own.values()) for own in retrieved], np.float64)
        is_same = needs.extra_token_ids[:, :, None] == self._tokens[:, None]
        self._others = np.where(is_same.any(1), -1, self._tokens)
        self._shares = np.concatenate(((is_same * shares[:, None]).sum(2), shares), 1)
        self._rest = np.log1p(-shares.sum(1))
        return needs._replace(extra_token_ids=np.concatenate((needs.extra_token_ids, self._others), 1))

    def _mixed(self, extra_logprobs: FloatRows) -> FloatRows:
        """Return the extra tokens' log-probabilities, as the mixture has them."""
        shares, own = self._shares, 1 + self.offers.firsts.shape[1]
        with np.errstate(divide="ignore"):
            mixed = np.logaddexp(extra_logprobs[:, : shares.shape[1]] + self._rest[:, None], np.log(shares))
            mark = np.logaddexp(_log_sigmoid(extra_logprobs[:, 0]) + self._rest, np.log(shares[:, 1:own].sum(1)))
        odds = mark - np.log(np.maximum(-np.expm1(mark), LEAST_REST))  # the first is the end mark's log-odds
        mixed[:, 0] = np.where(self.offers.may_place & (self._rest < 0), odds, mixed[:, 0])
        return mixed

    def moves(self, states: DecodeState, extra_logprobs: FloatRows) -> Moves:
        mixed = self._mixed(extra_logprobs)
        moves = super().moves(states, mixed)
        moves = _with_writes(moves, mixed[:, -self._others.shape[1] :] + moves.free_gain[:, None], self._others)
        return moves._replace(free_gain=moves.free_gain + self._rest)

    def _is_barred(self, before: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Bools:
        """A retrieved token is offered as a move, with its whole probability."""
        is_retrieved = (actions == FREE) & (self._tokens[rows] == tokens[:, None]).any(1)
        return is_retrieved | super()._is_barred(before, rows, tokens, actions)


def search(builder: SearchBuilder) -> Job[list[Finished]]:
    model, matcher, neighbours = builder.model, builder.matcher, None
    encode = model.layout.vocabulary.encode
    if model.datastore and matcher.keywords:
        spellings = [[encode(gap + word) for word in words for gap in (" ", "")] for words in matcher.keywords]
        neighbours = model.datastore.retrieve(spellings)

    def predict(text: str, missing: tuple[int, ...]) -> dict[int, float]:
        assert neighbours
        due = matcher.due(matcher.start._replace(missing=missing))
        return neighbours.predict(encode(text), due, model.settings.datastore_weight)

    kind = Retrieving if neighbours else SinglePass
    # Banks see to it that a strange keyword is placed, so it can be charged in full, and lands where it fits best.
    rules = model.rules(kind, math.inf if isinstance(builder.selector, Banks) else _MAX_SURPRISE)
    return (yield [builder.build(kind, builder.listed(), detail=predict)._replace(rules=rules)])[0]
