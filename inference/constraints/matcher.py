"""A request as a matcher over tokens, for a model that writes freely. It knows no model and no search.

`mask` holds any number of tokens to the request at once, as arrays. `accept` is for the few that a search takes: it
reads the string itself, so a keyword counts however it was tokenised, and it has the last word.
"""

import codecs
import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from keystitch.inference.constraints import edges
from keystitch.inference.constraints.paths import STEP, Path, is_unspaced, least_room, paths_to
from keystitch.inference.constraints.style import Style
from keystitch.inference.constraints.tokens import Tokens, TokenTable
from keystitch.text import guarantee, phrases, scripts, sentences
from keystitch.text.guarantee import Span
from keystitch.text.request import Request

#: Past its budget, a text may take this many more tokens, each of which must bring it nearer to its end.
OVERRUN_TOKENS = 12
#: Nats for a keyword that comes before its turn.
_OUT_OF_TURN = 5.0
_LONGEST_MARK = 24
_NO_BOUND = 10**9
#: After these, a keyword may follow without a space.
_OPENERS = frozenset("\"'“‘’„«([{¿¡-–—/$£€#@*")
_BAD_SPACE = regex.compile(r"(?r)(?:\S  |\n\s*\n\s*\n|\s{9})$")
_TAKES_FULL_STOP = regex.compile(r"[\p{L}\p{N}\p{M}\p{S}\p{Pe}\p{Pf}%\"'*]")


def _doubles(text: str, phrase: str) -> bool:
    """Whether `phrase` would repeat the last word, as in `the The Eagle`."""
    first, space, _ = phrase.lower().partition(" ")
    return bool(space) and text[-len(first) - 1 :].lower().split()[-1:] == [first]


class Progress(NamedTuple):
    """How far a text is along one path."""

    path: Path
    position: int
    start: int


class State(NamedTuple):
    text: str
    spans: tuple[Span | None, ...]
    missing: tuple[int, ...]
    """Keywords that the text lacks. `ends_with` is the last of them."""
    partial: bytes = b""
    """The start of a character."""
    tokens: int = 0
    words: int = 0
    sentences: int = 0
    """Counted only where the request bounds them."""
    under_way: tuple[Progress, ...] = ()
    provisional: int | None = None
    """Where the text has an avoided word or an unknown number, which it may keep only as part of something longer."""
    is_forced: bool = False
    """Whether the keyword under way must be finished, since the model would not have begun it."""
    met: int = 0
    """In RESEAL, a bit for each relation that holds."""


class Mask(NamedTuple):
    """For free tokens and then for the steps towards keywords."""

    is_legal: NDArray[np.bool_]
    has_room: NDArray[np.bool_]
    """Whether the text could still be finished within its bounds."""
    undoes: NDArray[np.bool_]
    """Whether it would make a longer word of the keyword that the text ends in."""
    traits: NDArray[np.void]


class Matcher:
    """With `styled` off, the text need not be whole sentences, and may repeat itself."""

    def __init__(
        self, request: Request, keywords: edges.Keywords, table: TokenTable, style: Style, budget: int, *, styled: bool
    ) -> None:
        self.request, self.table, self.style, self.styled = request, table, style, styled
        self.whole_sentences = styled and style.settings.whole_sentences
        self.keywords = edges.before_ending(request, keywords)
        wanted = (*self.keywords, *([(request.ends_with,)] if request.ends_with else []))
        self.ending = len(self.keywords) if request.ends_with else None
        #: How many keywords, from the first, keep their order. The words of relations never do.
        self.ordered = len(self.keywords) - request.relation_words if request.ordered else 0
        self.paths = [paths_to(table, index, forms) for index, forms in enumerate(wanted)]
        self._room = np.array(list(map(least_room, self.paths)), np.int64).reshape(-1, 3)
        self._forms = tuple({form for forms in wanted for form in forms})
        self._longest = max(map(len, self._forms), default=0)
        self.min_words, self.min_sentences = request.min_words or 0, request.min_sentences or 0
        is_one = styled and style.settings.one_sentence and self.min_sentences < 2
        self.max_sentences = 1 if is_one else request.max_sentences
        self.budget = budget
        self._bounds = np.array([request.max_chars or _NO_BOUND, request.max_words or _NO_BOUND, budget])
        self._avoid = phrases.of(request.avoid) if request.avoid else None
        self._reach = max(phrases.of(request.avoid).reach, _LONGEST_MARK)
        self._starts: dict[tuple[object, ...], tuple[NDArray[np.void], dict[int, list[Path]]]] = {}

    def start(self) -> State:
        text = self.request.starts_with or ""
        under_way = tuple(
            Progress(path, position, len(text) - len(part))
            for paths in (self.paths if text else ())
            for path in paths
            for position in range(1, len(path.tokens))
            if (
                part := b"".join(map(self.table.spellings.__getitem__, path.tokens[:position]))
                .decode(errors="ignore")
                .lstrip()
            )
            and text.endswith(part)
            and not guarantee.runs_on_before(text, len(text) - len(part))
        )
        return State(text, *self._locate(text), b"", 0, len(text.split()), self._count(text), under_way)

    def _count(self, text: str) -> int:
        return sentences.count_sentences(text) if self.min_sentences or self.max_sentences else 0

    def _locate(self, text: str) -> tuple[tuple[Span | None, ...], tuple[int, ...]]:
        capitalised, ending = self.request.capitalised, self.request.ends_with
        spans: list[Span | None] = []
        end = 0
        for choices in self.keywords[: self.ordered]:
            later = [span for span in guarantee.mentions(text, choices, capitalised) if span[0] >= end]
            spans.append(span := min(later, key=lambda span: span[1], default=None))
            end = span[1] if span else len(text)
        free = self.keywords[self.ordered :]
        spans += guarantee.locate(text, free, ordered=False, taken=spans, capitalised=capitalised)
        if ending:
            spans.append((len(text) - len(ending), len(text)) if all(spans) and text.endswith(ending) else None)
        return tuple(spans), tuple(index for index, span in enumerate(spans) if not span)

    def _is_due(self, state: State) -> bool:
        """Whether the text would be long enough if `ends_with` came now."""
        text = f"{state.text} {self.request.ends_with}"
        return len(text.split()) >= self.min_words and self._count(text) >= self.min_sentences

    def _first_steps(self, state: State) -> tuple[NDArray[np.void], dict[int, list[Path]]]:
        text, last = state.text, state.text[-1:]
        wanted = [index for index in state.missing if index != self.ending]
        if not wanted and state.missing and self._is_due(state):
            wanted = list(state.missing)
        wanted = [] if state.partial else [*wanted[:1], *(index for index in wanted[1:] if index >= self.ordered)]
        may_gap, may_glue = (
            not last.isspace(),
            not last or last.isspace() or last in _OPENERS or scripts.needs_no_space(last),
        )
        at_start = bool(self.request.capitalised) and sentences.is_at_start(text, len(text))
        is_solid = state.words >= self.min_words and scripts.forbids_space(last, last)
        if (key := (*wanted, None, may_gap, may_glue, at_start, is_solid)) not in self._starts:
            paths = [
                path
                for index in wanted
                for path in self.paths[index]
                if (may_gap if path.has_gap else may_glue or is_unspaced(path.form))
                and not (is_solid and path.has_gap and scripts.forbids_space(last, path.form))
                and (at_start or path.form not in self.request.capitalised)
            ]
            by_token: dict[int, list[Path]] = {}
            for path in paths:
                by_token.setdefault(path.tokens[0], []).append(path)
            self._starts[key] = np.array([path.steps[0] for path in paths], STEP), by_token
        return self._starts[key]

    def steps(self, state: State) -> NDArray[np.void]:
        """The next token of each way to a missing keyword."""
        firsts = self._first_steps(state)[0]
        if not state.under_way:
            return firsts
        going_on = np.concatenate([path.steps[at : at + 1] for path, at, _ in state.under_way])
        if state.is_forced:
            return going_on
        return np.concatenate((going_on, firsts[(firsts["keyword"][:, None] != going_on["keyword"]).all(1)]))

    def completions(self, state: State) -> Iterator[tuple[int, str, int]]:
        """For each step that would finish a keyword: which one, the text after the step, and where it starts."""
        for path, at, start in state.under_way:
            if at + 1 == len(path.tokens):
                yield path.keyword, state.text[:start] + path.form, start
        for path in itertools.chain.from_iterable(self._first_steps(state)[1].values()):
            if len(path.tokens) == 1:
                before = state.text + " " * (path.has_gap and bool(state.text))
                yield path.keyword, before + path.form, len(before)

    def last_keyword(self, state: State) -> int | None:
        """The keyword that the text ends in, and that more letters would undo."""
        if not guarantee.WORD_CHARACTER.match(state.text[-1:]):
            return None
        ends = (index for index, span in enumerate(state.spans) if span and span[1] == len(state.text))
        return next(ends, None)

    def is_complete(self, state: State) -> bool:
        return not state.missing and state.words >= self.min_words and state.sentences >= self.min_sentences

    def _is_between_sentences(self, state: State) -> bool:
        return self._count(f"{state.text.rstrip(' ')} The") > state.sentences

    def mask(self, state: State, free: Tokens, steps: NDArray[np.void]) -> Mask:
        traits = self.table[np.concatenate((free, steps["token"]))]
        is_step = np.arange(len(traits)) >= len(free)
        is_legal = is_step | (traits["is_plain"] & (traits["is_continuation"] == bool(state.partial)))
        if state.is_forced:
            is_legal &= is_step
        if state.provisional is not None:
            is_legal &= traits["joins"] | ~(traits["has_gap"] | traits["has_word"]) | is_step
        last = self.last_keyword(state)
        undoes = traits["joins"] & (last is not None)

        # (tokens, 3): the characters, words and tokens that the text would have, and those that it would still need
        is_in_word = bool(state.text) and not state.text[-1].isspace()
        words = state.words + np.maximum(traits["words"] - (is_in_word & ~traits["has_gap"]), 0)
        chars = len(state.text) + bool(state.partial) + traits["chars"] - (traits["has_gap"] & (not state.text))
        used = np.stack((chars, words, np.full_like(words, state.tokens + 1)), 1)
        needed_now = self._room[list(state.missing)].sum(0)
        needed = np.tile(needed_now, (len(traits), 1))
        if last is not None:
            needed[undoes] += self._room[last]
        needed[len(free) :] += steps["left"] - self._room[steps["keyword"]]
        np.maximum(needed, 0, out=needed)
        short_now = max(0, self.min_words - state.words - needed_now[1])
        needed += np.maximum(self.min_words - words - needed[:, 1], 0)[:, None] * (2, 1, 1)
        begun = (
            self._room[path.keyword, 2] - len(path.tokens) + at
            for path, at, _ in state.under_way
            if path.keyword in state.missing
        )
        tokens_needed_now = needed_now[2] + short_now - max(begun, default=0)

        has_room = np.ones(len(traits), bool)
        is_between = bool(self.min_sentences or self.max_sentences) and self._is_between_sentences(state)
        if (lacking := self.min_sentences - state.sentences) > 0:  # each takes an end mark, and then a word
            to_go = (
                np.where(traits["opens_sentence"], 2 * lacking - 2, 2 * lacking - 1)
                if is_between
                else (2 * lacking - traits["ends_sentence"])
            )
            needed[:, 2] += to_go
            tokens_needed_now += 2 * lacking - is_between
        if self.max_sentences and state.sentences >= self.max_sentences:
            if is_between:
                has_room &= ~traits["has_word"] & ~traits["has_gap"]
            elif not self.is_complete(state) and not state.text[-1:].isdigit():
                is_legal &= is_step | ~traits["ends_sentence"]
        if self.whole_sentences and self.ending is None:
            needed[:, 0] += (needed[:, 0] > 0) | ~traits["ends_sentence"]
        fits = used + needed <= self._bounds
        is_nearer = (needed[:, 2] < tokens_needed_now) & (state.tokens < self.budget + OVERRUN_TOKENS)
        return Mask(is_legal, has_room & fits[:, 0] & fits[:, 1] & (fits[:, 2] | is_nearer), undoes, traits)

    def _provisional(self, text: str, spans: Sequence[Span | None], under_way: Sequence[Progress], since: int) -> float:
        """Where the first thing is that may not stay as it is. Infinity if there is none; -1 if it is past saving."""
        keyword_start = min((progress.start for progress in under_way), default=math.inf)
        patterns = [self._avoid, guarantee.CONTROL_MARK, guarantee.FIGURE if self.style.settings.no_figures else None]
        first = math.inf
        for pattern in filter(None, patterns):
            for start, end in guarantee.spans_outside(pattern, text, (), since):
                is_given = pattern is not self._avoid and end <= len(self.request.starts_with or "")
                if is_given or any(span and span[0] <= start and end <= span[1] for span in spans):
                    continue
                is_last = pattern is self._avoid and not scripts.visible(text[end:])
                may_grow = is_last and guarantee.WORD_CHARACTER.match(text[end - 1])
                if start < keyword_start and not may_grow:
                    return -1
                first = min(first, start)
        if not self.style.is_grounded(text, is_finished=True):
            return min(first, len(text) - 1) if self.style.is_grounded(text, is_finished=False) else -1
        return first

    def accept(self, state: State, token: int) -> tuple[State, float] | None:
        """The state after `token`, and the nats that the style charges for it. None if it may not follow."""
        content = state.partial + self.table.spellings.get(token, b"")
        try:
            piece, used = codecs.utf_8_decode(content, "strict", False)
        except UnicodeDecodeError:
            return None
        old, text = len(state.text), state.text + piece if state.text else piece.lstrip(" ")
        taken = [
            one._replace(position=one.position + 1) for one in state.under_way if one.path.tokens[one.position] == token
        ]
        taken += [
            Progress(path, 1, old + (path.has_gap and old > 0)) for path in self._first_steps(state)[1].get(token, ())
        ]
        if not taken and not self._is_in_style(text, old):
            return None
        if self.styled and any(at == 1 and _doubles(state.text, path.form) for path, at, _ in taken):
            return None
        if self.whole_sentences and not old and text and not sentences.starts_sentence(text):
            return None
        spans, missing = state.spans, state.missing
        if self._may_change_spans(state, text):
            spans, missing = self._locate(text)
        under_way = tuple(one for one in taken if one.position < len(one.path.tokens))
        is_lost = any(span and span not in spans for span in state.spans)
        since = (
            0 if is_lost else max(0, min(old - self._reach, old if state.provisional is None else state.provisional))
        )
        if (provisional := self._provisional(text, spans, under_way, since)) < 0:
            return None
        words, count = len(text.split()), self._count(text)
        if len(text) > self._bounds[0] or words > self._bounds[1] or count > (self.max_sentences or count):
            return None
        at = None if provisional == math.inf else int(provisional)
        after = State(text, spans, missing, content[used:], state.tokens + 1, words, count, under_way, at)
        if not piece:
            return after, 0.0
        penalty = self.style.sameness(text) if taken else self.style.penalty(text, old)
        return after, penalty + _OUT_OF_TURN * self._is_out_of_turn(after)

    def _is_out_of_turn(self, state: State) -> bool:
        """Whether the text ends in a keyword that is due only later, and so would have to be written twice."""
        if not self.ordered or state.under_way or any(span and span[1] == len(state.text) for span in state.spans):
            return False
        later = (form for index in state.missing[1:] if index < self.ordered for form in self.keywords[index])
        return any(state.text.endswith(f" {form}") for form in later)

    def _is_in_style(self, text: str, old: int) -> bool:
        if (
            _BAD_SPACE.match(text)
            or text[:1].isspace()
            or not unicodedata.is_normalized("NFC", text[max(0, old - 1) :])
        ):
            return False
        return not self.styled or (
            self.style.allows(text, text[old:]) and not self.style.repeats(text) and not self.style.stutters(text)
        )

    def _may_change_spans(self, state: State, text: str) -> bool:
        old = len(state.text)
        if any(span and old - span[1] < guarantee.EDGE_REACH for span in state.spans):
            return True
        tail = text[max(0, old - self._longest - guarantee.EDGE_REACH) :]
        return bool(state.missing) and any(form in tail for form in self._forms)

    def closing(self, state: State) -> str | None:
        """What must be added to end the text here: nothing, a full stop, or `ends_with`. None if it cannot end."""
        text, ending = state.text.rstrip(), self.request.ends_with
        if not text or state.partial or any(index != self.ending for index in state.missing):
            return None
        if ending and text.endswith(ending):
            return ""
        is_closed = sentences.ends_sentence(text) or not (self.whole_sentences or ending)
        if not is_closed and self.styled and not _TAKES_FULL_STOP.match(text[-1]):
            return None
        stop = "" if is_closed or not self.styled else sentences.full_stop(text)
        if not ending:
            return stop
        if self.styled and not sentences.starts_sentence(ending):  # it has to be led up to
            return None
        return stop + ("\n\n" if "\n" in text else "" if is_unspaced(ending) else " ") + ending

    def finish(self, state: State, closing: str) -> State | None:
        """The finished text with the spans of the request's own keywords, unless it falls short of anything."""
        text = state.text.rstrip() + closing
        if len(text.split()) < self.min_words or len(text) > self._bounds[0]:
            return None
        spans = guarantee.locate_request(self.request, text)
        if guarantee.violation(self.request, text, spans) or state.provisional is not None:
            return None
        return state._replace(text=text, spans=tuple(spans))
