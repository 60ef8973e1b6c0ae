"""The matcher: a request's constraints, enforced on a text while it is written. It knows no model and no search.

It decides only what is legal. It accepts every beginning of a text that passes the final check, in any tokenisation,
and lets no other text end. It takes one text at a time, and `batch` does the same for all hypotheses of a search. What
a search prefers is in `style`, and how it plans for the keywords is in `planner`.
"""

import codecs
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keystitch.constraints.base import NOTHING, UNLIMITED, Budget, Violation
from keystitch.constraints.max_chars import char_counter
from keystitch.constraints.word_count import words_added
from keystitch.inference.matching import edges
from keystitch.requests.request import Request
from keystitch.text import mentions, scripts
from keystitch.text.mentions import Keywords, Span

Spans = tuple[Span | None, ...]


class PartialText(NamedTuple):
    """The matcher's state. Beside the text and its unfinished character, it holds only integers."""

    text: str
    spans: Spans
    missing: tuple[int, ...]
    """The keywords that have no span yet."""
    states: tuple[int, ...]
    """One for each incremental constraint."""
    words: int = 0
    keyword_end: int = -mentions.EDGE_REACH - 1
    """Where the last keyword ends. The next few characters could still make a longer word of it."""
    is_provisional: bool = False
    """Whether the text breaks a constraint unless it goes on in a particular way."""
    partial: bytes = b""
    """The first bytes of a character that a token has begun."""


def decode(partial: bytes, spelling: bytes) -> tuple[str, bytes] | None:
    """Return the characters that are complete after a token, and the bytes left over. None means invalid UTF-8."""
    try:
        piece, used = codecs.utf_8_decode(content := partial + spelling, "strict", False)
    except UnicodeDecodeError:
        return None
    return piece, content[used:]


@functools.lru_cache(maxsize=1 << 14)
def _size(forms: tuple[str, ...], length: Callable[[str], int]) -> Budget:
    spaced = [(form, not scripts.needs_no_space(form)) for form in forms]
    return Budget(
        min(length(form) + space for form, space in spaced),
        min(len(form.split()) - 1 + space for form, space in spaced),
    )


class Matcher:
    """A keyword counts wherever the text has it, however it was tokenised."""

    def __init__(self, request: Request, keywords: Keywords | None = None) -> None:
        """`keywords` are what a search has to place. By default they are the request's, and then `ends_with`."""
        self.request, self._constraints = request, request.incremental
        #: What the final check asks, less the constraints that only the loop above the engines can see to.
        self.checked = [one for one in request.constraints if one not in request.custom or one in self._constraints]
        self.keywords = edges.with_ending(request) if keywords is None else keywords
        #: The keywords that stand for `starts_with` and `ends_with`. Only `ForcedMatcher` has the first.
        self.opening: int | None = None
        self.ending = len(self.keywords) - 1 if self.keywords[-1:] == ((request.ends_with,),) else None
        #: How many keywords, from the first, keep their order. The words of relations never do.
        self.ordered = len(self.keywords) - request.relation_words if request.ordered else 0
        self.forms = tuple({form for forms in self.keywords for form in forms})
        self._reach = max(map(len, self.forms), default=0) + mentions.EDGE_REACH
        self._lower = [(at, one) for at, one in enumerate(self._constraints) if one.needs(0, "") != NOTHING]
        self._upper = [(at, one) for at, one in enumerate(self._constraints) if one.room(0, "") != UNLIMITED]
        self.length = char_counter(request).finished
        #: The characters and words that each keyword takes, with the space before it if its script has spaces.
        self.sizes = [_size(forms, self.length) for forms in self.keywords]
        count = len(self.keywords)
        self.start = PartialText("", (None,) * count, tuple(range(count)), (0,) * len(self._constraints))

    def locate(self, text: str) -> Spans:
        """Return the keywords' spans in an unfinished text. The ending counts only after all the others."""
        capitalised, inner = self.request.capitalised, self.keywords[: self.ending]
        spans = mentions.locate_in_turn(text, inner[: self.ordered], capitalised)
        spans += mentions.locate(text, inner[self.ordered :], ordered=False, taken=spans, capitalised=capitalised)
        if self.ending is not None:
            [ending] = self.keywords[self.ending]
            spans.append((len(text) - len(ending), len(text)) if all(spans) and text.endswith(ending) else None)
        return tuple(spans)

    def has_new_form(self, text: str, old: int) -> bool:
        """Return whether a keyword's form ends in `text[old:]`, as a whole word or not."""
        return any(text.find(form, max(old + 1 - len(form), 0)) >= 0 for form in self.forms)

    def _spans(self, state: PartialText, text: str) -> Spans | None:
        """Return the spans in `text`, which goes on from `state`. They are looked for only if they may have changed."""
        old = len(state.text)
        tail = text[max(0, old - self._reach) :]
        is_near = old - state.keyword_end < mentions.EDGE_REACH
        return (
            self.locate(text) if is_near or (state.missing and any(map(tail.__contains__, self.forms))) else state.spans
        )

    @staticmethod
    def _with_spans(state: PartialText, spans: Spans) -> PartialText:
        missing = tuple(index for index, span in enumerate(spans) if not span)
        last = max((span[1] for span in spans if span), default=-mentions.EDGE_REACH - 1)
        return state._replace(spans=spans, missing=missing, keyword_end=last)

    def write(self, state: PartialText, piece: str, partial: bytes = b"") -> PartialText | None:
        """Return the state after `piece`, or None if no text that goes on so can keep the request."""
        old, text = len(state.text), state.text + piece if state.text else piece.lstrip(" ")
        if len(text) == old:
            return state._replace(partial=partial)
        states, is_provisional = [], False
        for constraint, before in zip(self._constraints, state.states, strict=True):
            if (after := constraint.advance(before, text, old)) is None:
                return None
            states.append(after)
            is_provisional = is_provisional or constraint.is_provisional(after)
        if (spans := self._spans(state, text)) is None:
            return None
        words = state.words + words_added(text, old)
        longer = PartialText(
            text, state.spans, state.missing, tuple(states), words, state.keyword_end, is_provisional, partial
        )
        return longer if spans is state.spans else self._with_spans(longer, spans)

    def due(self, state: PartialText) -> Sequence[int]:
        """Return the missing keywords that may come next."""
        if not (inner := [index for index in state.missing if index != self.ending]):
            return state.missing
        return [inner[0], *(index for index in inner[1:] if index >= self.ordered)]

    def lacking(self, state: PartialText) -> Budget:
        """Return how far the text is from its lower bounds."""
        if not self._lower:
            return NOTHING
        return Budget(*map(max, NOTHING, *(one.needs(state.states[at], state.text) for at, one in self._lower)))

    def room(self, state: PartialText) -> Budget:
        """Return how far the text is from its upper bounds."""
        if not self._upper:
            return UNLIMITED
        return Budget(*map(min, UNLIMITED, *(one.room(state.states[at], state.text) for at, one in self._upper)))

    def keyword_size(self, state: PartialText) -> Budget:
        """Return the room that the missing keywords take."""
        sizes = [self.sizes[index] for index in state.missing]
        return Budget(sum([size.chars for size in sizes]), sum([size.words for size in sizes]))

    def filler_words(self, state: PartialText) -> float:
        """Return how many words the text still needs beside its missing keywords."""
        return max(self.lacking(state).words - self.keyword_size(state).words, 0)

    def spare(self, state: PartialText) -> Budget:
        """Return the room that is left beside the missing keywords and the shortest filler, with spaces between them.

        It is a guide for planning and no part of legality, since a hyphen may join two keywords into one word.
        """
        if not self._upper:
            return UNLIMITED
        room, size, filler = self.room(state), self.keyword_size(state), self.filler_words(state)
        chars = room.chars - size.chars - 2 * filler + (not state.text and bool(size.words or filler))
        return Budget(chars, room.words - size.words - filler, room.sentences)

    def violations(self, text: str) -> list[Violation]:
        return [violation for constraint in self.checked for violation in constraint.violations(text)]
