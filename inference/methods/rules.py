"""The rules that the trained methods share: which tokens may be written, and how a keyword gets its place."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keystitch.config.generate import DecodeSettings
from keystitch.constraints.base import CHARS_PER_WORD
from keystitch.inference.engines.base import LIKELY_END
from keystitch.inference.matching.batch import Texts, Written, empty_text
from keystitch.inference.matching.columns import (
    BoolRows,
    Bools,
    FloatRows,
    Floats,
    IntRows,
    Ints,
    ObjectRows,
    Objects,
    hashes,
    is_given,
    put,
    stack,
    take,
    where,
)
from keystitch.inference.matching.forced import ForcedMatcher, PlacingMatcher
from keystitch.inference.matching.pieces import LETTER
from keystitch.inference.matching.planner import OVERRUN_TOKENS
from keystitch.inference.matching.style import BatchStyle, Style
from keystitch.inference.matching.tokens import TokenTable
from keystitch.inference.runner.scores import BARRED, WordPenalty
from keystitch.inference.search.cohorts import Needs
from keystitch.inference.search.selection import FREE, Moves, Outcomes
from keystitch.text import pairs, sentences

#: Nats for each token past the budget, so that any other move wins.
_OVERRUN_PENALTY = 30.0
#: Near a limit, each further word costs up to this, from when a segment has fewer than `_EASY_WORDS` to spend.
_MAX_WORD_PENALTY = 3.0
_EASY_WORDS = 4.0
_WORDS_PER_TOKEN = 0.7
LEAST_REST = 1e-6

#: The actions beside `FREE`. `WRITE` is a token of the model's own that is offered as a move, and `FORCED` is the next
#: token of the queue. An action from 0 on is the place of a `Placement` in its search's list.
WRITE, FORCED, FINISH, CUT_OFF = -2, -3, -4, -5


class DecodeState(NamedTuple):
    match: Texts
    open_brackets: Objects = ""
    """The closing quotes and brackets that must still come."""
    written: Ints = 0
    """Tokens that the model has chosen freely."""
    queue: Objects = ()
    queued: Ints = 0
    """This many tokens at the end of `queue` must be fed before anything is chosen again."""
    scores_queue: Bools = False
    met: Ints = 0
    """In RESEAL, a bit for each relation that holds."""
    is_cut_off: Bools = False

    @property
    def text(self) -> Any:
        return self.match.text


class FinishedText(NamedTuple):
    """What the search of any method gives out."""

    text: str
    is_cut_off: bool
    met: int
    stops: tuple[int, ...] = ()


def first_state(matcher: ForcedMatcher, queue: tuple[int, ...] = ()) -> DecodeState:
    return DecodeState(empty_text(matcher), queue=queue, queued=len(queue))


@dataclass(frozen=True)
class Task:
    """What the rules know of one search."""

    matcher: ForcedMatcher
    style: Style
    start: DecodeState
    budget: int
    can_backtrack: bool
    """Whether a beam can drop a text that turns out to have begun an avoided word."""
    line_breaks: bool = False
    """Whether the model has learnt to write several lines."""
    wanted_words: int = 0
    credit: float = 0.0
    """For placing a keyword. It stands for what the keywords to come will cost, which a beam cannot see."""
    detail: Any = None
    """What one method needs beside these."""


class Placement(NamedTuple):
    keyword: int
    form: str
    glued: bool
    tokens: tuple[int, ...]
    """The model scores the first, and is then fed the others."""
    scores_queue: bool = False
    """Whether it scores those too."""


class _Tasks(NamedTuple):
    budget: Ints
    can_backtrack: Bools
    line_breaks: Bools
    wanted_words: Ints
    credit: Floats
    detail: Objects
    # A column for each placement:
    keyword: IntRows
    form: ObjectRows
    is_spaced: BoolRows
    is_glued: BoolRows
    tokens: ObjectRows
    queued: IntRows
    scores_queue: BoolRows
    first: IntRows
    """The column of `firsts` that has its first token."""
    firsts: IntRows
    """The placements' distinct first tokens."""


class Offers(NamedTuple):
    """What each of a step's hypotheses may do."""

    is_queued: Bools
    may_place: Bools
    may_finish: Bools
    free_gain: Floats
    word_penalty: Floats
    placements: BoolRows
    firsts: IntRows
    """The first tokens of those placements, each in its column, and otherwise -1."""
    next_token: Ints
    """The queue's next token, or else the end token."""


def _next_in(queue: Sequence[int], queued: int) -> int:
    return queue[-queued]


def _has_bad_break(text: str, piece: str) -> bool:
    return not text or "\n\n\n" in text[-2:] + piece


def _may_end(text: str, open_brackets: str) -> bool:
    """The last line of a list needs no full stop."""
    return not open_brackets and (sentences.may_end(text) or "\n" in text)


class DecodingRules:
    """Writes freely and ends on the end token, which is all that `k2s` does. The other methods add placements."""

    def __init__(self, table: TokenTable, settings: DecodeSettings) -> None:
        self.table, self.settings, self.tags = table, settings, table.vocabulary.tags
        self.eos = self.tags[pairs.EOS.kind]
        self.matcher, self.style = PlacingMatcher(), BatchStyle(settings)
        self.tasks: Any = None
        self.offers: Any = None

    def placements(self, task: Task) -> Sequence[Placement]:
        return ()

    def _entry(self, task: Task) -> _Tasks:
        placements = self.placements(task)
        keywords, forms, glued, tokens, scores_queue = zip(*placements, strict=True) if placements else [()] * 5
        firsts = {token: column for column, token in enumerate(dict.fromkeys([own[0] for own in tokens]))}
        return _Tasks(
            *(task.budget, task.can_backtrack, task.line_breaks, task.wanted_words, task.credit, task.detail),
            *(keywords, forms, list(map(operator.not_, glued)), glued, tokens, [len(own) - 1 for own in tokens]),
            *(scores_queue, [firsts[own[0]] for own in tokens], list(firsts)),
        )

    def admit(self, searches: Ints, tasks: Sequence[Task]) -> DecodeState:
        self.tasks = put(self.tasks, searches, stack(list(map(self._entry, tasks))))
        self.style.admit(searches, [task.style for task in tasks])
        states = stack([task.start for task in tasks])
        return states._replace(match=self.matcher.admit(searches, [task.matcher for task in tasks], states.match))

    def identity(self, states: DecodeState) -> Ints:
        return hashes(states.match.identity, states.match.missing, states.queued, states.met)

    def results(self, states: DecodeState) -> Sequence[Any]:
        return list(map(FinishedText, states.text, states.is_cut_off.tolist(), states.met.tolist()))

    def banks(self, states: DecodeState) -> tuple[Ints, Ints]:
        return -states.match.missing_count, np.zeros_like(states.written)

    def _offers(self, states: DecodeState) -> Offers:
        match, tasks, search, is_queued = states.match, self.tasks, states.match.search, states.queued > 0
        may_move, over = ~is_queued & ~match.is_partial, states.written - tasks.budget[search]
        is_barred = is_queued | (over >= OVERRUN_TOKENS) | self.matcher.is_full(match)
        due = self.matcher.due(match) & may_move[:, None]
        is_shown = tasks.is_spaced[search] | (tasks.is_glued[search] & self.matcher.may_glue(match, due)[:, None])
        placements = is_shown & np.take_along_axis(due, tasks.keyword[search], 1)
        rows, columns = placements.nonzero()
        firsts, columns = np.full((len(search), tasks.firsts.shape[1]), -1), tasks.first[search[rows], columns]
        firsts[rows, columns] = tasks.firsts[search[rows], columns]
        return Offers(
            is_queued,
            may_move & (match.missing_count > 0),
            may_move & (match.missing_count == 0),
            np.where(is_barred, -math.inf, -_OVERRUN_PENALTY * (over >= 0)),
            self._word_penalty(states),
            placements,
            firsts,
            where(is_queued, _next_in, states.queue, states.queued, otherwise=self.eos),
        )

    def needs(self, states: DecodeState) -> Needs:
        """The first extra token is the queue's next, or the end token. The placements' first tokens follow."""
        offers = self.offers = self._offers(states)
        is_own = offers.may_finish | (offers.is_queued & states.scores_queue)
        extra = np.concatenate((np.where(is_own, offers.next_token, -1)[:, None], offers.firsts), 1)
        # The output layer charges for a word, or bars one, so that the likeliest tokens are mostly those that go on.
        penalty = WordPenalty(offers.word_penalty, self.table.starts_word)
        return Needs(extra, ~offers.is_queued | states.scores_queue, penalty)

    def _forced_gains(self, log_probabilities: Floats) -> Floats:
        return log_probabilities

    def _finishing_gains(self, states: DecodeState, of_end_token: Floats) -> Floats:
        return of_end_token

    def _placing_gains(self, states: DecodeState, extra_logprobs: FloatRows) -> FloatRows:
        """Return the gain of each first token, were it to start a placement."""
        return extra_logprobs[:, 1 : 1 + self.offers.firsts.shape[1]]

    def moves(self, states: DecodeState, extra_logprobs: FloatRows) -> Moves:
        """The first move feeds the queue or finishes. The placements follow, credited before they are ranked."""
        match, tasks, search, offers = states.match, self.tasks, states.match.search, self.offers
        own, first = extra_logprobs[:, 0], tasks.first[search]
        is_at_end = where(offers.may_finish & ~match.in_word, sentences.ends_sentence, match.text)
        gain = np.where(offers.may_finish, self._finishing_gains(states, own), -math.inf)
        is_natural = (gain >= 2 * LIKELY_END) | is_at_end | (self.matcher.requests.ending[search] >= 0)
        action = np.where(is_natural & (states.written < tasks.budget[search]), FINISH, CUT_OFF)
        gain = np.where(offers.is_queued, np.where(states.scores_queue, self._forced_gains(own), 0.0), gain)
        placing = np.take_along_axis(self._placing_gains(states, extra_logprobs), first, 1) + tasks.credit[search, None]
        actions = np.tile(np.arange(-1, first.shape[1]), (len(search), 1))
        actions[:, 0] = np.where(offers.is_queued, FORCED, action)
        # Where a sentence is over and more are asked for, the end token's probability goes to the other tokens.
        goes_on, free_gain = is_at_end & (match.lacking.sentences + match.lacking.chars > 0), offers.free_gain.copy()
        free_gain[goes_on] -= np.log(np.maximum(-np.expm1(own[goes_on]), LEAST_REST))
        return Moves(
            np.concatenate((gain[:, None], np.where(offers.placements, placing, -math.inf)), 1),
            np.concatenate((offers.next_token[:, None], np.take_along_axis(offers.firsts, first, 1)), 1),
            actions,
            free_gain,
        )

    def _leaves_room(self, states: DecodeState, flags: Bools) -> Bools:
        """Return where the keywords, the shortest filler and the end of the sentence would still fit."""
        match, search = states.match, states.match.search
        if np.minimum(match.room.chars, match.room.words).min(initial=math.inf) == math.inf:
            return flags
        (chars, words), has_filler, needs_word = match.spare, match.filler_words > 0, match.last == ord(" ")
        # After a space, a word must follow, and may be one of the filler's.
        chars, words = chars + needs_word * (2 * has_filler - 1), words - (needs_word & ~has_filler)
        must_close = flags & self.style.styles.whole_sentences[search] & (self.matcher.requests.ending[search] < 0)
        brackets = where(must_close, len, states.open_brackets, otherwise=0)
        is_tight = must_close & (chars <= brackets)
        has_end = where(is_tight & (match.missing_count == 0), sentences.may_end, match.text)
        return flags & (chars - is_tight * (brackets + ~has_end) >= 0) & (words >= 0)

    def _preferred(self, before: Texts, after: DecodeState, flags: Bools, may_repeat: Bools) -> Bools:
        """Return the flagged states, less those to which the search would rather not go."""
        match, style = after.match, self.style
        is_begun = match.is_provisional & (match.last_kind == LETTER) & ~self.tasks.can_backtrack[match.search]
        flags = self._leaves_room(after, flags & ~is_begun)
        flags = flags & ~style.opens_badly(before, match, flags)
        return flags & ~style.repeats(match, flags & ~may_repeat)

    def _may_write(self, before: DecodeState, pieces: Objects, written: Written, flags: Bools) -> tuple[Bools, Objects]:
        """Return where a piece of the model's own is in order, with single spaces, and the brackets after it."""
        match, traits, search = before.match, written.traits, before.match.search
        flags = flags & ~(match.after_space & traits["has_space"])
        flags &= ~traits["has_newline"] | self.tasks.line_breaks[search]
        flags &= ~where(flags & traits["has_newline"], _has_bad_break, match.text, pieces)
        brackets = before.open_brackets.copy()
        if len(marked := (flags & self.style.styles.whole_sentences[search] & ~traits["is_letters"]).nonzero()[0]):
            brackets[marked] = list(map(sentences.unclosed, pieces[marked], brackets[marked]))
            flags[marked] = is_given(brackets[marked])
        return flags & ~self.style.overpunctuates(written.texts, flags & pieces.astype(bool)), brackets

    def extend(
        self, before: DecodeState, is_own: Bools, pieces: Objects, partial: Objects, actions: Ints
    ) -> tuple[DecodeState, Written]:
        """Write the flagged `pieces` as the model's own, and make the placements that `actions` has from 0 on."""
        match, tasks, search = before.match, self.tasks, before.match.search
        is_placing, cells = actions >= 0, (search, np.maximum(actions, 0))
        keywords, forms, glued = tasks.keyword[cells], tasks.form[cells], tasks.is_glued[cells]
        is_placing = self.matcher.may_place(match, is_placing, keywords, forms, glued)
        pieces = np.where(is_placing, forms, pieces)
        pieces[is_placing & ~glued] = " " + forms[is_placing & ~glued]
        written = self.matcher.write(match, pieces, partial, is_own | is_placing)
        is_placed = self.matcher.claim_placed(written.texts, written.allowed & is_placing, keywords, forms)
        is_written, brackets = self._may_write(before, pieces, written, written.allowed & is_own)
        after = DecodeState(
            written.texts,
            brackets,
            before.written + is_own,
            np.where(is_placed, tasks.tokens[cells], before.queue),
            np.where(is_placed, tasks.queued[cells], before.queued),
            np.where(is_placed, tasks.scores_queue[cells], before.scores_queue),
            before.met.copy(),
            actions == CUT_OFF,
        )
        is_unchanged = is_written & ~pieces.astype(bool)
        may_repeat = is_placed & ~self.style.styles.is_strict[search]
        allowed = is_unchanged | self._preferred(match, after, is_placed | (is_written & ~is_unchanged), may_repeat)
        return after, written._replace(allowed=allowed)

    def can_end(self, states: DecodeState, flags: Bools) -> Bools:
        match = states.match
        wants_whole = self.style.styles.whole_sentences[match.search] & (self.matcher.requests.ending[match.search] < 0)
        flags = flags & where(flags & wants_whole, _may_end, match.text, states.open_brackets, otherwise=True)
        return self.matcher.can_end(match, flags)

    def shortfall(self, states: DecodeState) -> Floats:
        """Return the nats charged for a text that is shorter than was aimed at."""
        lacking = self.tasks.wanted_words[states.match.search] - states.match.words
        return self.settings.shortfall_penalty * np.maximum(lacking, 0)

    def _word_penalty(self, states: DecodeState) -> Floats:
        """Return the cost of one more word, so that a text comes to its end before a limit cuts it off."""
        match, (chars, words) = states.match, states.match.spare
        tokens = self.tasks.budget[match.search] - states.written
        words = np.minimum(np.minimum(words, (chars - 1) / CHARS_PER_WORD), tokens * _WORDS_PER_TOKEN)
        tightness = np.minimum(np.maximum(1 - words / (_EASY_WORDS + match.missing_count), 0), 1)
        penalty = _MAX_WORD_PENALTY * tightness * (match.filler_words + match.lacking.chars == 0)
        return np.where((match.filler_words == 0) & (match.room.words - match.missing_words < 1), BARRED, penalty)

    def mask(self, states: DecodeState, rows: Ints, tokens: IntRows) -> BoolRows:
        match, traits = states.match, self.table[tokens]
        ends_in_keyword = (match.keyword_end == match.chars) & match.in_word & (match.last < 128) & ~match.is_partial
        is_well_formed = traits["is_plain"] & (traits["is_continuation"] == match.is_partial[rows, None])
        return is_well_formed & ~(traits["joins"] & ends_in_keyword[rows, None])

    def _is_barred(self, before: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Bools:
        """Return where a token may not be written as the model's own, since a move stands for it."""
        return np.zeros(len(rows), bool)

    def _claim_spelt(self, texts: Texts, flags: Bools) -> Bools:
        return np.zeros(len(flags), bool)

    def apply(self, states: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Outcomes:
        before = take(states, rows)
        tasks, search, is_token = self.tasks, before.match.search, (actions == FREE) | (actions == WRITE)
        is_token &= ~self._is_barred(before, rows, tokens, actions)
        pieces, partial = self.table.pieces(self.table.piece, before.match.partial, tokens, is_token)
        is_own = pieces.astype(bool) | partial.astype(bool)
        after, written = self.extend(before, is_own, pieces, partial, actions)
        match, allowed = after.match, written.allowed
        adds_word = match.words > before.match.words
        # A last try takes no token that needs another after it, so that no hypothesis is left without a way on.
        is_open_ended = match.is_partial | match.after_space | (match.chars == 0)
        is_late = ~adds_word & (match.filler_words > np.maximum(tasks.budget[search] - after.written, 0))
        allowed &= ~(is_own & (is_late | (is_open_ended & ~self.style.styles.is_strict[search])))
        is_spelt = self._claim_spelt(match, allowed & is_own & ~match.is_partial)
        is_plain = allowed & is_own & ~is_spelt
        penalty = self.style.penalty(before.match, written, is_plain) - tasks.credit[search] * is_spelt
        is_charged = (actions == FREE) & self.table.starts_word.take(tokens, mode="clip")
        penalty += self.offers.word_penalty[rows] * (1.0 * (is_plain & adds_word) - is_charged)
        is_forced, done = actions == FORCED, actions <= FINISH
        if done.any():
            allowed |= self.can_end(before, done)
            penalty += self.shortfall(before) * done
        return Outcomes(after._replace(queued=after.queued - is_forced), allowed | is_forced, penalty, done)
