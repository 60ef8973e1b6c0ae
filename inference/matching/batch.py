"""The matcher for a whole batch: the states of all hypotheses are arrays, and one call extends them all.

It accepts what `Matcher` accepts. Bounds on words and characters are counted in the arrays. A constraint that must read
the text is asked only about the pieces that could change its state.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keystitch.constraints.avoid import Avoid
from keystitch.constraints.base import NOTHING, UNLIMITED, Incremental
from keystitch.constraints.control_marks import ControlMarks
from keystitch.constraints.figures import NoFigures
from keystitch.constraints.form import PhraseForm
from keystitch.constraints.max_chars import MaxChars
from keystitch.constraints.min_chars import MinChars
from keystitch.constraints.word_count import WordCount
from keystitch.inference.matching import pieces
from keystitch.inference.matching.columns import (
    BoolRows,
    Bools,
    Floats,
    IntRows,
    Ints,
    ObjectRows,
    Objects,
    fitted,
    hashes,
    put,
    stack,
    where,
)
from keystitch.inference.matching.matcher import Matcher
from keystitch.text import mentions

#: Which pieces can move a constraint from the state 0. Padding has the first.
_NO_PIECE, _ANY_PIECE, _NOT_LETTERS, _PHRASE_END = range(4)
_NO_KEYWORD_END = -mentions.EDGE_REACH - 1


class Amounts(NamedTuple):
    """A `Budget` for each entry."""

    chars: Floats
    words: Floats
    sentences: Floats

    @property
    def is_any(self) -> Bools:
        return self.chars + self.words + self.sentences > 0


class Texts(NamedTuple):
    """The matcher's state. `search` is a text's row in the tables of the requests."""

    search: Ints
    missing: BoolRows
    missing_count: Ints
    missing_chars: Ints
    """The room that the missing keywords take."""
    missing_words: Ints
    text: Objects = ""
    partial: Objects = b""
    """The first bytes of a character that a token has begun."""
    is_partial: Bools = False
    chars: Ints = 0
    words: Ints = 0
    last: Ints = 0
    """The last character's code point."""
    last_kind: Ints = pieces.NONE
    tail: Ints = 0
    digest: Ints = 0
    hides_letters: Bools = False
    keyword_end: Ints = _NO_KEYWORD_END
    last_keyword: Ints = -1
    """The keyword that ends there."""
    states: ObjectRows = ()
    """One for each constraint that reads the text. They are Python's integers, which a user's may need."""
    is_provisional: Bools = False
    room: Amounts = Amounts(*UNLIMITED)
    lacking: Amounts = Amounts(*NOTHING)

    @property
    def in_word(self) -> Bools:
        """Whether the text ends in a letter or a digit. No rule about punctuation needs to read such a text."""
        return self.last_kind >= pieces.LETTER

    @property
    def after_space(self) -> Bools:
        return self.last_kind == pieces.SPACE

    @property
    def identity(self) -> Ints:
        """A hash of the search and of all that has been written."""
        return hashes(self.search, self.digest, where(self.is_partial, hash, self.partial, otherwise=0))

    @property
    def filler_words(self) -> Floats:
        """How many words the text still needs beside its missing keywords."""
        return np.maximum(self.lacking.words - self.missing_words, 0)

    @property
    def spare(self) -> tuple[Floats, Floats]:
        """The characters and words that are left beside the missing keywords and the shortest filler.

        They are a guide for planning and no part of legality, since a hyphen may join two keywords into one word.
        """
        filler = self.filler_words
        first_has_no_space = (self.chars == 0) & (self.missing_words + filler > 0)
        chars = self.room.chars - self.missing_chars - 2 * filler + first_has_no_space
        return chars, self.room.words - self.missing_words - filler


class Written(NamedTuple):
    """The texts after a piece each."""

    texts: Texts
    allowed: Bools
    traits: Any
    """Of the pieces, as `pieces.traits_of` gives them."""


class Requests(NamedTuple):
    matcher: Objects
    forms: Objects
    keyword_chars: IntRows
    keyword_words: IntRows
    opening: Ints
    """The keyword that is `starts_with`, or -1."""
    ending: Ints
    ordered: Ints
    least: Amounts
    """Of the bounds that are counted in arrays."""
    most: Amounts
    constraints: ObjectRows
    """All others, which read the text."""
    screens: IntRows
    phrase_tails: ObjectRows
    read_bounds: Objects
    """Those among them that are bounds, each with its column."""
    has_read_bounds: Bools


def _is_counted(constraint: Incremental) -> bool:
    if type(constraint) is MaxChars:
        return constraint.counter.finished is len
    return type(constraint) is WordCount or (type(constraint) is MinChars and constraint.length is len)


def _screen(constraint: Incremental) -> int:
    if type(constraint) is Avoid:  # inside a keyword, a match is excused or not by the rest of the text
        return _ANY_PIECE if any(any(constraint.matches(one)) for one in constraint.request.dictated) else _PHRASE_END
    return _NOT_LETTERS if type(constraint) in (ControlMarks, NoFigures, PhraseForm) else _ANY_PIECE


def _budgets(bounds: Sequence[tuple[int, Incremental]], states: Sequence[int], text: str) -> tuple[float, ...]:
    """Return the room under these bounds, and then what the text lacks."""
    if not bounds:
        return (*UNLIMITED, *NOTHING)
    rooms, needs = zip(*((one.room(states[at], text), one.needs(states[at], text)) for at, one in bounds), strict=True)
    return (*map(min, UNLIMITED, *rooms), *map(max, NOTHING, *needs))


def _request(matcher: Matcher) -> Requests:
    counted = [(0, one) for one in matcher.request.incremental if _is_counted(one)]
    read: list[Any] = [one for one in matcher.request.incremental if not _is_counted(one)]
    limits, screens = _budgets(counted, [0], ""), list(map(_screen, read))
    bounds = [(at, one) for at, one in enumerate(read) if (one.needs(0, ""), one.room(0, "")) != (NOTHING, UNLIMITED)]
    return Requests(
        matcher,
        matcher.forms,
        [size.chars for size in matcher.sizes],
        [size.words for size in matcher.sizes],
        -1 if matcher.opening is None else matcher.opening,
        -1 if matcher.ending is None else matcher.ending,
        matcher.ordered,
        Amounts(*limits[3:]),
        Amounts(*limits[:3]),
        read,
        screens,
        [screen == _PHRASE_END and pieces.phrase_tails(one.banned) for one, screen in zip(read, screens, strict=True)],
        bounds,
        bool(bounds),
    )


def empty_text(matcher: Matcher) -> Texts:
    """Return the entry with which a search starts."""
    size, count = matcher.keyword_size(matcher.start), len(matcher.keywords)
    return Texts(0, [True] * count, count, size.chars, size.words)


def indices_of(flags: Sequence[bool]) -> tuple[int, ...]:
    """Return one entry's missing keywords as `Matcher` has them."""
    return tuple(index for index, flag in enumerate(flags) if flag)


def _advance(constraint: Incremental, state: int, text: str, start: int) -> tuple[int, bool, bool]:
    after = constraint.advance(state, text, start)
    return (0, False, False) if after is None else (after, True, constraint.is_provisional(after))


class BatchMatcher:
    """It leaves the keywords to its subclasses, which differ in where a keyword counts."""

    def __init__(self) -> None:
        self.requests: Any = None

    def admit(self, searches: Ints, matchers: Sequence[Matcher], texts: Texts) -> Texts:
        """Take up these requests, and return the `texts` that they start from as states of this batch."""
        requests = self.requests = put(self.requests, searches, stack(list(map(_request, matchers))))
        missing = fitted(texts.missing, requests.keyword_chars.shape[1])
        states = fitted(texts.states, requests.screens.shape[1])
        room, lacking = self._bounds(searches, texts.text, texts.chars, texts.words, states, searches >= 0)
        return texts._replace(search=searches, missing=missing, states=states, room=room, lacking=lacking)

    def _bounds(
        self, search: Ints, text: Objects, chars: Ints, words: Ints, states: ObjectRows, allowed: Bools
    ) -> tuple[Amounts, Amounts]:
        least, most, bounds = self.requests.least, self.requests.most, self.requests.read_bounds
        room = Amounts(most.chars[search] - chars, most.words[search] - words, np.full(len(search), math.inf))
        lacking = Amounts(
            np.maximum(least.chars[search] - chars, 0),
            np.maximum(least.words[search] - words, 0),
            np.zeros(len(search)),
        )
        if len(read := (self.requests.has_read_bounds[search] & allowed).nonzero()[0]):
            budgets = np.array(list(map(_budgets, bounds[search[read]], states[read].tolist(), text[read]))).T
            for column, values in zip(room, budgets[:3], strict=True):
                column[read] = np.minimum(column[read], values)
            for column, values in zip(lacking, budgets[3:], strict=True):
                column[read] = np.maximum(column[read], values)
        return room, lacking

    def _read(self, before: Texts, after: Texts, traits: Any, flags: Bools) -> Bools:
        """Advance the constraints that read the flagged texts. Change `after` in place, and return what they refuse."""
        requests, search, refused = self.requests, before.search, np.zeros(len(flags), bool)
        for column in range(requests.screens.shape[1]):
            screens, states = requests.screens[search, column], after.states[:, column]
            is_due = (screens == _ANY_PIECE) | ((screens == _NOT_LETTERS) & ~traits["is_letters"])
            if (has_phrases := flags & (screens == _PHRASE_END)).any():
                listed = requests.phrase_tails[search, column]
                is_due |= pieces.may_end_phrase(has_phrases, listed, after.tail, after.hides_letters, traits)
            if len(due := (flags & ~refused & (is_due | states.astype(bool))).nonzero()[0]):
                constraints, starts = requests.constraints[search[due], column], before.chars[due].tolist()
                results = map(_advance, constraints, states[due], after.text[due], starts)
                states[due], allowed, is_provisional = zip(*results, strict=True)
                refused[due] = np.logical_not(allowed)
                after.is_provisional[due] |= is_provisional
        return refused

    def write(self, before: Texts, added: Objects, partial: Objects, allowed: Bools) -> Written:
        """Add a piece to each text. The entries that are not `allowed`, before or after, hold nothing of use.

        The new states share no keyword's column with `before`, so a caller may change those in place.
        """
        if (is_first := before.chars == 0).any():
            added = added.copy()
            added[is_first] = [piece.lstrip(" ") for piece in added[is_first]]
        traits = pieces.traits_of(added)
        grows = traits["chars"] > 0
        goes_on = grows & (before.last_kind > pieces.SPACE) & ~traits["has_gap"]
        text, chars, words = (
            before.text + added,
            before.chars + traits["chars"],
            before.words + traits["words"] - goes_on,
        )
        after = Texts(
            before.search,
            before.missing.copy(),
            before.missing_count.copy(),
            before.missing_chars.copy(),
            before.missing_words.copy(),
            text,
            partial,
            partial.astype(bool),
            chars,
            words,
            np.where(grows, traits["last"], before.last),
            np.where(grows, traits["last_kind"], before.last_kind),
            pieces.longer_tails(before.tail, traits),
            pieces.longer_digests(before.digest, traits),
            before.hides_letters | traits["hides_letters"],
            before.keyword_end.copy(),
            before.last_keyword.copy(),
            before.states.copy(),
            before.is_provisional & ~grows,
        )
        most = self.requests.most
        allowed = allowed & (chars <= most.chars[before.search]) & (words <= most.words[before.search])
        allowed &= ~self._read(before, after, traits, allowed & grows)
        room, lacking = self._bounds(before.search, text, chars, words, after.states, allowed)
        return Written(after._replace(room=room, lacking=lacking), allowed, traits)

    def due(self, texts: Texts) -> BoolRows:
        """Return the missing keywords that may come next."""
        requests, search, keywords = self.requests, texts.search, np.arange(texts.missing.shape[1])
        inner = texts.missing & (keywords != requests.ending[search, None])
        due = inner & ((keywords == inner.argmax(1)[:, None]) | (keywords >= requests.ordered[search, None]))
        due |= texts.missing & (texts.missing_count == 1)[:, None]
        return due & ~(self.lacks_opening(texts)[:, None] & (keywords > 0))

    def lacks_opening(self, texts: Texts) -> Bools:
        return (self.requests.opening[texts.search] == 0) & texts.missing[:, 0]

    def ends_in_keyword(self, texts: Texts, flags: Bools) -> Bools:
        return where(flags, str.endswith, texts.text, self.requests.forms[texts.search])


class LocatingMatcher(BatchMatcher):
    """A keyword counts wherever the text has it, however it was tokenised."""

    def write(self, before: Texts, added: Objects, partial: Objects, allowed: Bools) -> Written:
        after, allowed, traits = written = super().write(before, added, partial, allowed)
        requests, search, grows = self.requests, before.search, allowed & (traits["chars"] > 0)
        matchers, is_near = requests.matcher[search], before.chars - before.keyword_end < mentions.EDGE_REACH
        may_gain = grows & ((before.missing_count > 0) | is_near)
        has_changed = (
            (grows & is_near & (~traits["has_space"] | (requests.ending[search] >= 0)))
            | self.ends_in_keyword(after, may_gain & traits["is_word"])
            | where(may_gain & ~traits["is_word"], Matcher.has_new_form, matchers, after.text, before.chars)
        )
        if len(changed := has_changed.nonzero()[0]):
            ends = np.zeros((len(changed), after.missing.shape[1]), np.int64)
            for row, spans in zip(ends, map(Matcher.locate, matchers[changed], after.text[changed]), strict=True):
                row[: len(spans)] = [span[1] if span else -1 for span in spans]
            after.missing[changed] = missing = ends < 0
            after.missing_count[changed] = missing.sum(1)
            after.missing_chars[changed] = (requests.keyword_chars[search[changed]] * missing).sum(1)
            after.missing_words[changed] = (requests.keyword_words[search[changed]] * missing).sum(1)
            after.keyword_end[changed] = np.where((last := ends.max(1)) > 0, last, _NO_KEYWORD_END)
            after.last_keyword[changed] = ends.argmax(1)
        return written
