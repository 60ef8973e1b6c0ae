"""Planning for a model that writes freely: the tokens that lead to each missing keyword, and the room that is left.

`mask` judges any number of tokens at once, as arrays. It is a filter in front of the matcher, which has the last word
on the few tokens that a search takes.
"""

import itertools
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from keystitch.constraints.base import NOTHING
from keystitch.inference.matching.matcher import Matcher, PartialText, Spans
from keystitch.inference.matching.paths import STEP, Path, paths_to
from keystitch.inference.matching.style import Style
from keystitch.inference.matching.tokens import Tokens, TokenTable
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


class Progress(NamedTuple):
    """How far a text is along one path."""

    path: Path
    position: int
    start: int


class GuidedState(NamedTuple):
    match: PartialText
    tokens: int = 0
    under_way: tuple[Progress, ...] = ()
    is_forced: bool = False
    """Whether the keyword under way must be finished, since the model would not have begun it."""
    met: int = 0
    """In RESEAL, a bit for each relation that holds."""
    is_cut_off: bool = False
    """Whether the text would be cut off if it ended here, since the model did not choose its last token freely."""
    stops: tuple[int, ...] = ()
    """The places so far at which the model could well have ended the text."""

    @property
    def text(self) -> str:
        return self.match.text

    @property
    def spans(self) -> Spans:
        return self.match.spans

    @property
    def missing(self) -> tuple[int, ...]:
        return self.match.missing


class Mask(NamedTuple):
    """Each array has the free tokens, and then the steps towards keywords."""

    is_open: NDArray[np.bool_]
    has_room: NDArray[np.bool_]
    """Whether the text could still be finished within its bounds."""
    undoes: NDArray[np.bool_]
    """Whether the token would make a longer word of the keyword that the text ends in."""
    traits: NDArray[np.void]


class Planner:
    def __init__(self, matcher: Matcher, table: TokenTable, style: Style, budget: int) -> None:
        """`budget` is the most tokens that the text should take."""
        self.matcher, self.request, self.table, self.style, self.budget = matcher, matcher.request, table, style, budget
        self.paths = [paths_to(table, index, forms, matcher.length) for index, forms in enumerate(matcher.keywords)]
        #: (keywords, 3): the characters, words and tokens that each takes
        self._sizes = np.array(
            [
                (*size[:2], max(len(path.tokens) for path in paths))
                for size, paths in zip(matcher.sizes, self.paths, strict=True)
            ],
            np.int64,
        ).reshape(-1, 3)
        self._starts: dict[tuple[object, ...], tuple[NDArray[np.void], dict[int, list[Path]]]] = {}

    def start(self) -> GuidedState | None:
        """Return the state after `starts_with`, whose end may already have begun a keyword."""
        text = self.request.starts_with or ""
        under_way = []
        for path in itertools.chain.from_iterable(self.paths if text else ()):
            for position in range(1, len(path.tokens)):
                spelt = b"".join(map(self.table.spellings.__getitem__, path.tokens[:position]))
                start = len(text) - len(part := spelt.decode(errors="ignore").lstrip())
                if part and text.endswith(part) and not mentions.runs_on_before(text, start):
                    under_way.append(Progress(path, position, start))
        match = self.matcher.write(self.matcher.start, text)
        return match and GuidedState(match, 0, tuple(under_way))

    def _due(self, match: PartialText) -> list[int]:
        """The ending is due only once the text would be long enough with it."""
        due = [] if match.partial else list(self.matcher.due(match))
        if due == [self.matcher.ending]:
            ended = self.matcher.write(match, f" {self.request.ends_with}")
            return [] if ended and any(self.matcher.lacking(ended)) else due
        return due

    def _first_steps(self, match: PartialText) -> tuple[NDArray[np.void], dict[int, list[Path]]]:
        """Return the first steps of the paths that may start here, and those paths by their first token."""
        due, last = self._due(match), match.text[-1:]
        may_gap = not last.isspace()
        may_glue = (
            not last or last.isspace() or last in mentions.OPENERS or last in "’*" or scripts.needs_no_space(last)
        )
        at_start = bool(self.request.capitalised) and sentences.is_at_start(match.text, len(match.text))
        is_solid = scripts.forbids_space(last, last) and not self.matcher.lacking(match).words
        if (key := (*due, None, may_gap, may_glue, at_start, is_solid)) not in self._starts:
            paths = [
                path
                for index in due
                for path in self.paths[index]
                if (may_gap if path.has_gap else may_glue or scripts.needs_no_space(path.form))
                and not (is_solid and path.has_gap and scripts.forbids_space(last, path.form))
                and (at_start or path.form not in self.request.capitalised)
            ]
            by_token: dict[int, list[Path]] = {}
            for path in paths:
                by_token.setdefault(path.tokens[0], []).append(path)
            self._starts[key] = np.array([path.steps[0] for path in paths], STEP), by_token
        return self._starts[key]

    def steps(self, state: GuidedState) -> NDArray[np.void]:
        """Return the next token of each way to a missing keyword."""
        firsts = self._first_steps(state.match)[0]
        if not state.under_way:
            return firsts
        going_on = np.concatenate([path.steps[at : at + 1] for path, at, _ in state.under_way])
        if state.is_forced:
            return going_on
        return np.concatenate((going_on, firsts[(firsts["keyword"][:, None] != going_on["keyword"]).all(1)]))

    def completions(self, state: GuidedState) -> Iterator[tuple[int, str, int]]:
        """For each step that would finish a keyword, yield the keyword, the text after the step, and its start."""
        for path, at, start in state.under_way:
            if at + 1 == len(path.tokens):
                yield path.keyword, state.text[:start] + path.form, start
        for path in itertools.chain.from_iterable(self._first_steps(state.match)[1].values()):
            if len(path.tokens) == 1:
                before = state.text + " " * (path.has_gap and bool(state.text))
                yield path.keyword, before + path.form, len(before)

    def last_keyword(self, state: GuidedState) -> int | None:
        """Return the keyword that the text ends in, if more letters would undo it."""
        if state.match.keyword_end != len(state.text) or not mentions.WORD_CHARACTER.match(state.text[-1:]):
            return None
        return next(index for index, span in enumerate(state.spans) if span and span[1] == len(state.text))

    def is_out_of_tokens(self, state: GuidedState) -> bool:
        return state.tokens >= self.budget - 1

    def is_complete(self, state: GuidedState) -> bool:
        return not state.missing and self.matcher.lacking(state.match) == NOTHING

    def _opens_sentence(self, match: PartialText, word: str) -> bool:
        """Return whether `word` would start a further sentence here."""
        text, language = match.text.rstrip(" "), self.request.language
        return sentences.count_sentences(f"{text} {word}", language) > sentences.count_sentences(text, language)

    def _within_sentences(self, state: GuidedState, traits: NDArray[np.void]) -> NDArray[np.bool_] | bool:
        """Return which tokens start no sentence too many. After `p.m.`, only a capital would start one."""
        match = state.match
        if self.style.one_sentence and sentences.starts_another(f"{match.text} The", len(match.text)):
            return ~traits["has_word"] & ~traits["has_gap"]
        if self.matcher.room(match).sentences > 0 or not self._opens_sentence(match, "The"):
            return True
        is_lower = traits["has_word"] & ~traits["opens_sentence"] & (not self._opens_sentence(match, "the"))
        return is_lower | (~traits["has_word"] & ~traits["has_gap"])

    def mask(self, state: GuidedState, free: Tokens, steps: NDArray[np.void]) -> Mask:
        match, matcher = state.match, self.matcher
        room, lacking = matcher.room(match), matcher.lacking(match)
        traits = self.table[np.concatenate((free, steps["token"]))]
        is_step = np.arange(len(traits)) >= len(free)
        is_open = is_step | (
            traits["is_plain"] & (traits["is_continuation"] == bool(match.partial)) & (not state.is_forced)
        )
        last = self.last_keyword(state)
        undoes = traits["joins"] & (last is not None)

        # (tokens, 3): the characters, words and tokens that each would add, and those that the text would still need
        is_in_word = bool(match.text) and not match.text[-1].isspace()
        words = np.maximum(traits["words"] - (is_in_word & ~traits["has_gap"]), 0)
        chars = np.concatenate((traits["chars"][: len(free)] + bool(match.partial), steps["chars"]))
        added = np.stack((chars - (traits["has_gap"] & (not match.text)), words, np.ones_like(words)), 1)
        needed_now = self._sizes[list(match.missing)].sum(0)
        needed = np.tile(needed_now, (len(traits), 1))
        if last is not None:
            needed[undoes] += self._sizes[last]
        needed[len(free) :] += steps["left"] - self._sizes[steps["keyword"]]
        np.maximum(needed, 0, out=needed)
        needed += np.maximum(int(lacking.words) - words - needed[:, 1], 0)[:, None] * (2, 1, 1)
        begun = (
            self._sizes[path.keyword, 2] - len(path.tokens) + at
            for path, at, _ in state.under_way
            if path.keyword in match.missing
        )
        tokens_needed_now = needed_now[2] + matcher.filler_words(match) - max(begun, default=0)
        keeps_reserve: NDArray[np.bool_] | bool = True
        if lacking.sentences:  # each takes an end mark, and then a word
            is_between = self._opens_sentence(match, "The")
            advances = traits["opens_sentence"] if is_between else traits["ends_sentence"]
            to_go = 2 * int(lacking.sentences) - is_between
            needed[:, 2] += to_go - advances
            tokens_needed_now += to_go
            has_chars = added[:, 0] + needed[:, 0] + _SENTENCE_CHARS * to_go <= room.chars
            keeps_reserve = advances | is_step | (has_chars & (words + lacking.sentences <= room.words))
        is_last_sentence = room.sentences <= 0 or self.style.one_sentence
        if is_last_sentence and not self.is_complete(state) and not match.text[-1:].isdigit():
            is_open &= is_step | ~traits["ends_sentence"]
        if self.style.whole_sentences and matcher.ending is None:
            needed[:, 0] += (needed[:, 0] > 0) | ~traits["ends_sentence"]
        fits = added + needed <= (room.chars, room.words, self.budget - state.tokens)
        is_nearer = (needed[:, 2] < tokens_needed_now) & (state.tokens < self.budget + OVERRUN_TOKENS)
        has_room = (
            (is_step | self._within_sentences(state, traits)) & fits[:, 0] & fits[:, 1] & (fits[:, 2] | is_nearer)
        )
        return Mask(is_open, has_room & keeps_reserve, undoes, traits)

    def advance(self, state: GuidedState, token: int) -> tuple[GuidedState, float] | None:
        """Return the state after `token` and the nats that the style charges for it, or None if it may not follow."""
        if (match := self.matcher.accept(state.match, self.table.spellings.get(token, b""))) is None:
            return None
        old, text = len(state.text), match.text
        taken = [
            one._replace(position=one.position + 1) for one in state.under_way if one.path.tokens[one.position] == token
        ]
        starting = self._first_steps(state.match)[1].get(token, ())
        taken += [Progress(path, 1, old + (path.has_gap and old > 0)) for path in starting]
        if not self.style.opens_well(text, old) or not (taken or self._is_in_style(text, old)):
            return None
        if self.style.is_strict and any(at == 1 and _doubles(state.text, path.form) for path, at, _ in taken):
            return None
        after = GuidedState(match, state.tokens + 1, tuple(one for one in taken if one.position < len(one.path.tokens)))
        if len(text) == old:
            return after, 0.0
        penalty = self.style.sameness(text) if taken else self.style.penalty(text, old)
        return after, penalty + _OUT_OF_TURN * self._is_out_of_turn(after)

    def _is_out_of_turn(self, state: GuidedState) -> bool:
        """Return whether the text ends in a keyword that is due only later, and so would have to be written twice."""
        matcher = self.matcher
        if not matcher.ordered or state.under_way or state.match.keyword_end == len(state.text):
            return False
        later = (index for index in state.missing[1:] if index < matcher.ordered and index != matcher.ending)
        return any(state.text.endswith(f" {form}") for index in later for form in matcher.keywords[index])

    def _is_in_style(self, text: str, old: int) -> bool:
        if (
            _BAD_SPACE.match(text)
            or text[:1].isspace()
            or not unicodedata.is_normalized("NFC", text[max(0, old - 1) :])
        ):
            return False
        style = self.style
        return not style.is_strict or not (style.overpunctuates(text) or style.repeats(text) or style.stutters(text))

    def closing(self, state: GuidedState) -> str | None:
        """Return what would end the text here: nothing, a full stop, or `ends_with`. None means it cannot end."""
        text, ending, is_strict = state.text.rstrip(), self.request.ends_with, self.style.is_strict
        if not text or state.match.partial or any(index != self.matcher.ending for index in state.missing):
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

    def finish(self, state: GuidedState, closing: str) -> GuidedState | None:
        """Return the state with `closing` in the place of any white space at its end, if the text may end so."""
        text = state.text.rstrip()
        match = state.match if text == state.text else self.matcher.write(self.matcher.start, text)
        match = match and self.matcher.write(match, closing)
        return state._replace(match=match) if match and self.matcher.can_end(match) else None
