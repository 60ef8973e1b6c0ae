"""Planning for a model that writes freely: the tokens that lead to each missing keyword, and the room that is left.

`mask` judges every candidate of a batch at once. It is a filter in front of the matcher, which has the last word on the
few tokens that a search takes.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import regex

from keystitch.inference.matching import paths, pieces
from keystitch.inference.matching.batch import LocatingMatcher, Texts, Written, empty_text, indices_of
from keystitch.inference.matching.columns import (
    BoolRows,
    Bools,
    Floats,
    IntRows,
    Ints,
    Objects,
    fitted,
    put,
    stack,
    take,
    where,
)
from keystitch.inference.matching.matcher import Matcher
from keystitch.inference.matching.paths import Steps
from keystitch.inference.matching.style import BatchStyle, Style
from keystitch.inference.matching.tokens import TokenTable
from keystitch.text import mentions, scripts, sentences

#: Past its budget, a text may take this many more tokens to come to its end.
OVERRUN_TOKENS = 12
#: Nats for a keyword that comes before its turn.
_OUT_OF_TURN = 5.0
#: Characters that are kept free for each end mark and each first word that a lower bound on sentences still needs.
_SENTENCE_CHARS = 4
_BAD_SPACE = regex.compile(r"(?r)(?:\S  |\n\s*\n\s*\n|\s{9})$")
_TAKES_FULL_STOP = regex.compile(r"[\p{L}\p{N}\p{M}\p{S}\p{Pe}\p{Pf}%\"'*]")


def _doubles(text: str, phrase: str) -> bool:
    """Return whether `phrase` would repeat the last word, as in `the The Eagle`."""
    first, space, _ = phrase.lower().partition(" ")
    return bool(space) and text[-len(first) - 1 :].lower().split()[-1:] == [first]


def _may_glue(last: int) -> bool:
    return chr(last) in mentions.OPENERS or chr(last) in "’*" or scripts.needs_no_space(chr(last))


def _is_solid(last: int) -> bool:
    return scripts.forbids_space(chr(last), chr(last))


def _is_word_character(last: int) -> bool:
    return mentions.WORD_CHARACTER.match(chr(last)) is not None


def _starts_another(text: str) -> bool:
    return sentences.starts_another(f"{text} The", len(text))


def _is_ill_formed(text: str, old: int) -> bool:
    is_normal = unicodedata.is_normalized("NFC", text[max(0, old - 1) :])
    return bool(_BAD_SPACE.match(text)) or text[:1].isspace() or not is_normal


@dataclass(frozen=True)
class Plan:
    """What the planner knows of one request."""

    matcher: Matcher
    style: Style
    budget: int
    """The most tokens that the text should take."""
    steps: Steps
    detail: Any = None
    """What a method that builds on `guided` needs beside these."""

    def begun(self) -> list[bool]:
        """Return the steps that may follow `starts_with`, whose end may already have begun a keyword."""
        if not (text := self.matcher.request.starts_with):
            return [False] * len(self.steps.form)
        return [
            bool(written) and text.endswith(form[:written]) and not mentions.runs_on_before(text, len(text) - written)
            for form, written in zip(self.steps.form, self.steps.written, strict=True)
        ]

    def keyword_tokens(self) -> list[int]:
        """Return the most tokens that each keyword takes."""
        longest = [0] * len(self.matcher.keywords)
        for keyword, left in zip(self.steps.keyword, self.steps.tokens_left, strict=True):
            if left >= longest[keyword]:
                longest[keyword] = left + 1
        return longest

    def count_sentences(self, text: str) -> int:
        return sentences.count_sentences(text, self.matcher.request.language)

    def opens_sentence(self, text: str, word: str = "The") -> bool:
        """Return whether `word` would start a further sentence here."""
        text = text.rstrip(" ")
        return self.count_sentences(f"{text} {word}") > self.count_sentences(text)

    def is_out_of_turn(self, text: str, missing: Sequence[bool]) -> bool:
        """Return whether the text ends in a keyword that is due only later, and so would have to be written twice."""
        matcher = self.matcher
        later = (index for index in indices_of(missing)[1:] if index < matcher.ordered and index != matcher.ending)
        return any(text.endswith(f" {form}") for index in later for form in matcher.keywords[index])

    def closing(self, text: str) -> str | None:
        """Return what ends a text that has its keywords: nothing, a full stop, or `ends_with`. None if none can."""
        text, ending, is_strict = text.rstrip(), self.matcher.request.ends_with, self.style.is_strict
        if not text:
            return None
        if ending and text.endswith(ending):
            return ""
        is_closed = sentences.ends_sentence(text) or not (self.style.whole_sentences or ending)
        if not is_closed and is_strict and not _TAKES_FULL_STOP.match(text[-1]):
            return None
        stop = "" if is_closed or not is_strict else sentences.full_stop(text)
        if not ending:
            return stop
        if is_strict and not sentences.starts_sentence(ending):  # it has to be led up to
            return None
        return stop + ("\n\n" if "\n" in text else "" if scripts.needs_no_space(ending) else " ") + ending

    def finish(self, text: str, closing: str) -> str | None:
        """Return the text with `closing` in the place of any white space at its end, if it passes the final check."""
        text = text.rstrip() + closing
        return None if self.matcher.violations(text) else text


class GuidedState(NamedTuple):
    match: Texts
    under_way: BoolRows
    """The steps that would go on with a keyword that the text has begun."""
    tokens: Ints = 0
    is_forced: Bools = False
    """Whether the keyword under way must be finished, since the model would not have begun it."""
    met: Ints = 0
    """In RESEAL, a bit for each relation that holds."""
    is_cut_off: Bools = False
    """Whether the text would be cut off if it ended here, since the model did not choose its last token freely."""
    stops: Objects = ()
    """The places so far at which the model could well have ended the text."""


class Mask(NamedTuple):
    """Each matrix has a row for each hypothesis: its free tokens, and then its steps towards keywords."""

    is_open: BoolRows
    has_room: BoolRows
    """Whether the text could still be finished within its bounds."""
    undoes: BoolRows
    """Whether the token would make a longer word of the keyword that the text ends in."""
    traits: Any


class _Plans(NamedTuple):
    plan: Objects
    budget: Ints
    keyword_tokens: IntRows
    has_capitalised: Bools
    is_phrase: Bools
    ending: Objects
    """With a space in front."""


class Planner:
    def __init__(self, table: TokenTable, style: BatchStyle) -> None:
        self.table, self.style, self.matcher = table, style, LocatingMatcher()
        self.plans: Any = None
        self.steps: Any = None

    def admit(self, searches: Ints, plans: Sequence[Plan]) -> GuidedState:
        """Take up these requests, and return the states after their `starts_with`."""
        requests = [plan.matcher.request for plan in plans]
        entries = [
            _Plans(
                plan,
                plan.budget,
                plan.keyword_tokens(),
                bool(request.capitalised),
                request.is_phrase,
                f" {request.ends_with}",
            )
            for plan, request in zip(plans, requests, strict=True)
        ]
        self.plans = put(self.plans, searches, stack(entries))
        self.steps = put(self.steps, searches, stack([plan.steps for plan in plans]))
        self.style.admit(searches, [plan.style for plan in plans])
        states = stack([GuidedState(empty_text(plan.matcher), plan.begun()) for plan in plans])
        match = self.matcher.admit(searches, [plan.matcher for plan in plans], states.match)
        if (openings := np.array([request.starts_with or "" for request in requests], object)).any():
            match = self.matcher.write(match, openings, match.partial, searches >= 0).texts
        return states._replace(match=match, under_way=fitted(states.under_way, self.steps.token.shape[1]))

    def lacks_only_ending(self, match: Texts) -> Bools:
        ending = self.matcher.requests.ending[match.search]
        return (match.missing_count == 1) & (ending >= 0) & match.missing[np.arange(len(ending)), ending]

    def _due(self, match: Texts) -> BoolRows:
        """The ending is due only once the text would be long enough with it."""
        due = self.matcher.due(match) & ~match.is_partial[:, None]
        if len(rows := (self.lacks_only_ending(match) & match.lacking.is_any & ~match.is_partial).nonzero()[0]):
            own = take(match, rows)
            ended = self.matcher.write(own, self.plans.ending[own.search], own.partial, rows >= 0)
            due[rows[ended.allowed & ended.texts.lacking.is_any]] = False
        return due

    def first_steps(self, match: Texts) -> BoolRows:
        """Return the first steps of the paths that may start here."""
        search, is_foreign = match.search, match.last >= 128
        may_glue = (match.last_kind <= pieces.SPACE) | where(~match.in_word | is_foreign, _may_glue, match.last)
        is_solid = where(is_foreign & (match.lacking.words == 0), _is_solid, match.last)
        may_start = self.plans.has_capitalised[search] & ~match.in_word
        obstacles = paths.NO_GAP * match.after_space + paths.NO_GLUE * ~may_glue + paths.IS_SOLID * is_solid
        obstacles += paths.IN_SENTENCE * ~where(may_start, sentences.is_at_start, match.text, match.chars)
        is_due = np.take_along_axis(self._due(match), self.steps.keyword[search], 1)
        return is_due & self.steps.is_first[search] & (self.steps.obstacles[search] & obstacles[:, None] == 0)

    def keywords_of(self, match: Texts, steps: BoolRows) -> BoolRows:
        """Return the keywords to which these steps lead."""
        keywords, (rows, columns) = np.zeros_like(match.missing), steps.nonzero()
        keywords[rows, self.steps.keyword[match.search[rows], columns]] = True
        return keywords

    def next_steps(self, states: GuidedState, firsts: BoolRows) -> Steps:
        """Return the next step of each way to a missing keyword, with a row for each state."""
        search, is_begun = states.match.search, self.keywords_of(states.match, states.under_way)
        may_start = ~np.take_along_axis(is_begun | states.is_forced[:, None], self.steps.keyword[search], 1)
        rows, columns = (states.under_way | (firsts & may_start)).nonzero()
        counts = np.bincount(rows, minlength=len(search))
        is_step = np.arange(counts.max(initial=1)) < counts[:, None]
        cells = np.zeros(is_step.shape, np.int64)
        cells[is_step] = search[rows] * self.steps.token.shape[1] + columns
        steps = Steps._make([column.take(cells) for column in self.steps])
        return steps._replace(
            is_step=is_step, is_first=steps.is_first & is_step, token=np.where(is_step, steps.token, -1)
        )

    def is_out_of_tokens(self, states: GuidedState) -> Bools:
        return states.tokens >= self.plans.budget[states.match.search] - 1

    def is_complete(self, match: Texts) -> Bools:
        return (match.missing_count == 0) & ~match.lacking.is_any

    def closings(self, match: Texts, flags: Bools) -> Objects:
        """Return what would end each flagged text here, or None where it cannot end."""
        flags = flags & ~match.is_partial & ((match.missing_count == 0) | self.lacks_only_ending(match))
        return where(flags, Plan.closing, self.plans.plan[match.search], match.text, otherwise=None)

    def _opens_sentence(self, match: Texts, flags: Bools, word: str) -> Bools:
        flags = flags & (match.last_kind != pieces.LETTER)
        return where(flags, Plan.opens_sentence, self.plans.plan[match.search], match.text, np.full(len(flags), word))

    def _within_sentences(self, match: Texts, traits: Any) -> BoolRows:
        """Return which tokens start no sentence too many. After `p.m.`, only a capital would start one."""
        is_over = where(self.style.styles.one_sentence[match.search] & ~match.in_word, _starts_another, match.text)
        is_between = self._opens_sentence(match, ~is_over & (match.room.sentences <= 0), "The")
        may_be_lower = is_between & ~self._opens_sentence(match, is_between, "the")
        is_lower = traits["has_word"] & ~traits["opens_sentence"] & may_be_lower[:, None]
        return ~(is_over | is_between)[:, None] | is_lower | (~traits["has_word"] & ~traits["has_gap"])

    def _needed(self, match: Texts, steps: Steps, undoes: BoolRows, words: IntRows) -> list[Any]:
        """Return the characters, words and tokens that the text would still need after each candidate."""
        requests, search, needed = self.matcher.requests, match.search, []
        for sizes, left in (
            (requests.keyword_chars, steps.chars_left),
            (requests.keyword_words, steps.words_left),
            (self.plans.keyword_tokens, steps.tokens_left),
        ):
            own = (sizes[search] * match.missing).sum(1)[:, None] + undoes * sizes[search, match.last_keyword, None]
            own[:, -left.shape[1] :] += left - sizes[search[:, None], steps.keyword]
            needed.append(np.maximum(own, 0))
        filler = np.maximum(match.lacking.words[:, None] - words - needed[1], 0)
        return [needed[0] + 2 * filler, needed[1] + filler, needed[2] + filler]

    def _tokens_to_go(self, match: Texts, steps: Steps) -> Floats:
        """Return the tokens that the missing keywords and the shortest filler take, less those already written."""
        sizes, rows = self.plans.keyword_tokens[match.search], np.arange(len(match.search))[:, None]
        is_begun = steps.is_step & ~steps.is_first & match.missing[rows, steps.keyword]
        begun = ((sizes[rows, steps.keyword] - steps.tokens_left - 1) * is_begun).max(1)
        return (sizes * match.missing).sum(1) + match.filler_words - begun

    def mask(self, states: GuidedState, free: IntRows, steps: Steps) -> Mask:
        match, search, styles = states.match, states.match.search, self.style.styles
        room, lacking = match.room, match.lacking
        traits = self.table[np.concatenate((free, steps.token), 1)]
        is_step = np.arange(traits.shape[1]) >= free.shape[1]
        has_gap, ends_sentence = traits["has_gap"], traits["ends_sentence"]
        is_open = (
            traits["is_plain"] & (traits["is_continuation"] == match.is_partial[:, None]) & ~states.is_forced[:, None]
        )
        is_open[:, free.shape[1] :] = steps.is_step
        is_last_sentence = (room.sentences <= 0) | styles.one_sentence[search]
        must_go_on = is_last_sentence & ~self.is_complete(match) & (match.last_kind != pieces.DIGIT)
        is_open &= is_step | ~(ends_sentence & must_go_on[:, None])
        undoes = traits["joins"] & where(match.keyword_end == match.chars, _is_word_character, match.last)[:, None]

        words = np.maximum(traits["words"] - ((match.last_kind > pieces.SPACE)[:, None] & ~has_gap), 0)
        chars = np.concatenate((traits["chars"][:, : free.shape[1]] + match.is_partial[:, None], steps.chars), 1)
        chars -= has_gap & (match.chars == 0)[:, None]
        chars_needed, words_needed, tokens_needed = self._needed(match, steps, undoes, words)
        has_room, tokens_to_go = is_step | self._within_sentences(match, traits), self._tokens_to_go(match, steps)
        if (lacks := lacking.sentences > 0).any():  # each sentence takes an end mark, and then a word
            is_between = self._opens_sentence(match, lacks, "The")
            advances = np.where(is_between[:, None], traits["opens_sentence"], ends_sentence) & lacks[:, None]
            to_go = 2 * lacking.sentences - is_between
            tokens_needed, tokens_to_go = tokens_needed + to_go[:, None] - advances, tokens_to_go + to_go
            has_chars = chars + chars_needed <= (room.chars - _SENTENCE_CHARS * to_go)[:, None]
            has_words = words <= (room.words - lacking.sentences)[:, None]
            has_room &= ~lacks[:, None] | advances | is_step | (has_chars & has_words)
        must_close = styles.whole_sentences[search] & (self.matcher.requests.ending[search] < 0)
        chars_needed += must_close[:, None] & ((chars_needed > 0) | ~ends_sentence)
        tokens_left = (self.plans.budget[search] - states.tokens)[:, None]
        is_nearer = (tokens_needed < tokens_to_go[:, None]) & (tokens_left > -OVERRUN_TOKENS)
        has_room &= (chars + chars_needed <= room.chars[:, None]) & (words + words_needed <= room.words[:, None])
        return Mask(is_open, has_room & ((tokens_needed < tokens_left) | is_nearer), undoes, traits)

    def _is_out_of_style(self, before: Texts, written: Written, flags: Bools) -> Bools:
        after, style = written.texts, self.style
        may_be_ill = after.after_space | (after.last >= 128) | ~written.traits["is_ascii"] | (before.chars == 0)
        is_bad = where(flags & may_be_ill, _is_ill_formed, after.text, before.chars)
        flags = flags & ~is_bad & style.styles.is_strict[after.search]
        return is_bad | style.overpunctuates(after, flags) | style.repeats(after, flags) | style.stutters(after, flags)

    def advance(self, before: GuidedState, firsts: BoolRows, tokens: Ints) -> tuple[GuidedState, Bools, Floats]:
        """Return the states after these tokens, where they may follow, and the nats that the style charges for them.

        `firsts` are the states' `first_steps`.
        """
        old, search, style, steps = before.match, before.match.search, self.style, self.steps
        added, partial = self.table.pieces(self.table.exact_piece, old.partial, tokens, tokens >= 0)
        match, allowed, traits = written = self.matcher.write(
            old, added, partial, added.astype(bool) | partial.astype(bool)
        )
        rows, columns = (before.under_way | firsts).nonzero()
        is_taken = steps.token[search[rows], columns] == tokens[rows]
        rows, columns = rows[is_taken], columns[is_taken]
        cells, under_way, is_on_path = (search[rows], columns), np.zeros_like(firsts), np.zeros(len(tokens), bool)
        goes_on, is_on_path[rows] = steps.tokens_left[cells] > 0, True
        under_way[rows[goes_on], columns[goes_on] + 1] = True
        may_double = steps.is_first[cells] & (steps.words_left[cells] > 0) & style.styles.is_strict[cells[0]]
        allowed[rows[where(may_double, _doubles, old.text[rows], steps.form[cells])]] = False
        allowed &= ~style.opens_badly(old, match, allowed)
        allowed &= ~self._is_out_of_style(old, written, allowed & ~is_on_path)

        grows = allowed & (traits["chars"] > 0)
        may_be_early = grows & (self.matcher.requests.ordered[search] > 0) & (match.missing_count > 1)
        may_be_early = self.matcher.ends_in_keyword(match, may_be_early & (match.keyword_end != match.chars))
        may_be_early &= ~under_way.any(1)
        is_early = where(may_be_early, Plan.is_out_of_turn, self.plans.plan[search], match.text, match.missing)
        penalty = style.penalty(old, written, grows & ~is_on_path) + style.sameness(match, grows & is_on_path)
        after = before._replace(match=match, under_way=under_way, tokens=before.tokens + 1)
        return after, allowed, penalty + _OUT_OF_TURN * is_early
