"""A text being written, and what its request allows next. Nothing here knows of tokens or models.

Every draft could still be finished within the request's bounds, and would keep the guarantee if it were.
"""

import math
import string
from collections.abc import Sequence
from typing import NamedTuple

from keystitch.config.generate import DecodeSettings
from keystitch.errors import RowError
from keystitch.inference.constraints.style import Style
from keystitch.text import guarantee, phrases, scripts, sentences
from keystitch.text.guarantee import Span
from keystitch.text.prompts import CHARS_PER_WORD
from keystitch.text.request import Request

#: Characters after which a keyword may follow without a space.
_OPENERS = frozenset("\"'“‘„«([{¿¡-–—/$£€#@")
#: Characters after which no keyword may, in a text that has spaces. Most texts end in one.
_PLAIN = frozenset(string.ascii_letters + string.digits + ",.")
_LONGEST_MARK = 24
_LONG_SENTENCE_WORDS = 40


class Draft(NamedTuple):
    text: str
    words: int
    spans: tuple[Span | None, ...]
    remaining: tuple[int, ...]
    """Keywords that are still to be placed."""
    needed_words: int
    needed_chars: int
    """The least that those add, each with a space before it."""
    keyword_end: int = -guarantee.EDGE_REACH - 1
    owed: str = ""
    """Closing quotes and brackets."""


def usable_keywords(request: Request) -> tuple[tuple[str, ...], ...]:
    """The request's keywords without the alternatives that it also avoids."""
    if not request.avoid:
        return request.keywords
    avoided = phrases.of(request.avoid)
    usable = tuple(tuple(word for word in choices if word not in avoided) for choices in request.keywords)
    if () in usable:
        raise RowError("unsatisfiable", f"{request.keywords[usable.index(())][0]!r} is both a keyword and avoided")
    return usable


def _least_room(words: Sequence[str]) -> tuple[int, int]:
    """The words and characters that a keyword adds, with the space before it if its script has spaces."""
    return (
        min(len(word.split()) - scripts.needs_no_space(word) for word in words),
        min(len(word) + (not scripts.needs_no_space(word)) for word in words),
    )


class Constraints:
    """One request's rules. With `styled` off, the text need not be a whole sentence, and a keyword may repeat."""

    def __init__(
        self,
        request: Request,
        keywords: tuple[tuple[str, ...], ...],
        settings: DecodeSettings,
        *,
        styled: bool,
        earlier: Sequence[str] = (),
        words_may_grow: bool = False,
    ) -> None:
        """`words_may_grow` is for a beam, which can drop a text that turns out to have begun an avoided word."""
        self.request, self.keywords, self.words_may_grow = request, keywords, words_may_grow
        self.min_words = request.min_words or 0
        self.max_words, self.max_chars = request.max_words or math.inf, request.max_chars or math.inf
        self._is_bounded = bool(request.max_words or request.max_chars)
        self.avoid = phrases.of(request.avoid) if request.avoid else None
        self.style = Style(request, settings, earlier)
        self.whole_sentences = styled and settings.whole_sentences
        is_long = self.min_words > _LONG_SENTENCE_WORDS or (request.min_sentences or 0) > 1
        self.one_sentence = styled and settings.one_sentence and not is_long
        self.keywords_may_repeat = not styled
        self.opening = 0 if keywords and keywords[0] == (request.starts_with,) else None
        self.closing = len(keywords) - 1 if keywords and keywords[-1] == (request.ends_with,) else None
        self._least = list(map(_least_room, keywords))
        self._has_unspaced = any(scripts.needs_no_space(word) for words in keywords for word in words)
        needed = [sum(least[side] for least in self._least) for side in (0, 1)]
        self.start = Draft("", 0, (None,) * len(keywords), tuple(range(len(keywords))), needed[0], needed[1])

    def check_satisfiable(self) -> None:
        # The first keyword has no space before it, and begins a word in any script.
        firsts = [word for index in self.placeable(self.start) for word in self.keywords[index]]
        is_close = bool(firsts) and all(map(scripts.needs_no_space, firsts))
        needed_words = self.start.needed_words + is_close
        words = max(needed_words, self.min_words)
        chars = self.start.needed_chars + 2 * (words - needed_words) - (not is_close)
        if words > self.max_words:
            cause = "min_words asks for" if words > needed_words else "the keywords take"
            raise RowError("unsatisfiable", f"{cause} {words} words, and max_words is {self.max_words}")
        if chars > self.max_chars:
            raise RowError("unsatisfiable", f"the text needs {chars} characters, and max_chars is {self.max_chars}")

    def placeable(self, draft: Draft) -> tuple[int, ...]:
        request = self.request
        if self.opening in draft.remaining:
            return (0,)
        if not request.ordered and self.closing in draft.remaining[1:]:
            return draft.remaining[:-1]
        if request.ordered and request.relation_words:
            return (*draft.remaining[:1], *(index for index in draft.remaining[1:] if index >= request.own_keywords))
        return draft.remaining[:1] if request.ordered else draft.remaining

    def missing_words(self, draft: Draft) -> int:
        return max(0, self.min_words - draft.words - draft.needed_words)

    def missing_sentences(self, text: str) -> int:
        least = self.request.min_sentences
        return max(0, least - sentences.count_sentences(text)) if least else 0

    def spare_words(self, draft: Draft) -> float:
        """About how many more words fit beside the keywords to come."""
        by_chars = (self.max_chars - len(draft.text) - draft.needed_chars - 1) / CHARS_PER_WORD
        return min(self.max_words - draft.words - draft.needed_words, by_chars)

    def is_full(self, draft: Draft) -> bool:
        """Whether the model may write nothing of its own here."""
        if self.opening in draft.remaining or (self.closing is not None and not draft.remaining):
            return True
        return len(draft.text) + draft.needed_chars >= self.max_chars + (not draft.text)

    def may_glue(self, draft: Draft) -> bool:
        """Whether any keyword that is due may follow without a space."""
        if self._has_unspaced and draft.text:
            words = (word for index in self.placeable(draft) for word in self.keywords[index])
            if any(map(scripts.needs_no_space, words)):
                return True
        return draft.text[-1:] not in _PLAIN and self._invites_glue(draft)

    def _invites_glue(self, draft: Draft) -> bool:
        text = draft.text
        return (text[-1:] in _OPENERS and draft.keyword_end != len(text)) or scripts.invites_no_space(text)

    def _fits(self, draft: Draft) -> bool:
        text, open_word = draft.text, draft.text.endswith(" ")
        words = draft.words + draft.needed_words + open_word
        chars = (len(text) or -1) + draft.needed_chars + open_word + 2 * max(0, self.min_words - words)
        if (
            self.whole_sentences and self.closing is None and chars >= self.max_chars - len(draft.owed)
        ):  # keep room for the ending
            chars += len(draft.owed) + bool(draft.remaining or not sentences.may_end(text))
        return words <= self.max_words and chars <= self.max_chars

    def _has_avoided(self, text: str, spans: Sequence[Span | None], since: int) -> bool:
        avoid = self.avoid
        return bool(avoid and guarantee.outside_keywords(avoid, text, spans, max(0, since - avoid.reach)))

    def _allows(self, before: Draft, after: Draft) -> bool:
        """The checks that are the same for written text and for a keyword."""
        text, old = after.text, len(before.text)
        if old - before.keyword_end < guarantee.EDGE_REACH and guarantee.runs_on_after(text, before.keyword_end):
            return False
        if self._is_bounded and not self._fits(after):
            return False
        is_exempt = self.keywords_may_repeat and after.keyword_end != before.keyword_end
        if not is_exempt and self.style.repeats(text):
            return False
        if self.whole_sentences and not old and text and self.opening is None and not sentences.starts_sentence(text):
            return False
        if self.one_sentence and self.closing is None and sentences.starts_another(text, old):
            return False
        if self.request.max_sentences and sentences.count_sentences(text) > self.request.max_sentences:
            return False
        if not self.style.is_grounded(text, is_finished=False):
            return False
        if self.avoid:
            # The last word may yet grow into another, as `In` does into `Ingenieur`. A further letter stands for that.
            is_open = after.keyword_end != len(text) and guarantee.WORD_CHARACTER.match(text[-1:])
            if self._has_avoided(text + "\u02ad" if self.words_may_grow and is_open else text, after.spans, old):
                return False
        if ">" in text[old:] or "]" in text[old:]:
            return not guarantee.outside_keywords(
                guarantee.CONTROL_MARK, text, after.spans, max(0, old - _LONGEST_MARK)
            )
        return True

    def write(self, draft: Draft, piece: str) -> Draft | None:
        """`draft` with text of the model's own, in which spaces are single and plain."""
        if not draft.text:
            piece = piece.lstrip()
        elif draft.text[-1] == " " == piece[0]:
            return None
        owed = sentences.unclosed(piece, draft.owed) if self.whole_sentences else ""
        if owed is None:
            return None
        text = draft.text + piece
        if not self.style.allows(text, piece):
            return None
        words = draft.words + len(piece.split()) - (piece[:1] not in (" ", "") and draft.text[-1:] not in (" ", ""))
        after = Draft(text, words, *draft[2:-1], owed)
        return after if self._allows(draft, after) else None

    def place(self, draft: Draft, index: int, word: str, *, glued: bool) -> Draft | None:
        if draft.text.endswith(" "):
            return None
        has_added_capital = index >= self.request.own_keywords and word[0].isupper() and word != self.keywords[index][0]
        if has_added_capital and draft.text and not sentences.ends_sentence(draft.text):
            return None
        if index == self.closing and (self.missing_words(draft) or self.missing_sentences(f"{draft.text} {word}")):
            return None
        if glued and not self._invites_glue(draft) and not scripts.needs_no_space(word):
            return None
        if not glued and scripts.forbids_space(draft.text, word) and not self.missing_words(draft):
            return None
        gap = " " if draft.text and not glued else ""
        joins = bool(draft.text) and glued
        after = self.claim(draft._replace(text=draft.text + gap + word), index, word)
        after = after and after._replace(words=draft.words + len(word.split()) - joins)
        return after if after and self._allows(draft, after) else None

    def claim(self, draft: Draft, index: int, word: str) -> Draft | None:
        """Count the `word` that `draft` ends in as its keyword `index`."""
        start, end = len(draft.text) - len(word), len(draft.text)
        if start < draft.keyword_end or guarantee.runs_on_before(draft.text, start):
            return None
        if word in self.request.capitalised and not sentences.is_at_start(draft.text, start):
            return None
        return Draft(
            draft.text,
            draft.words,
            (*draft.spans[:index], (start, end), *draft.spans[index + 1 :]),
            tuple(other for other in draft.remaining if other != index),
            draft.needed_words - self._least[index][0],
            draft.needed_chars - self._least[index][1],
            end,
            draft.owed,
        )

    def may_finish(self, draft: Draft) -> bool:
        if draft.remaining or draft.words < self.min_words or draft.text[-1:] in (" ", ""):
            return False
        if self._has_avoided(draft.text, draft.spans, len(draft.text)):
            return False
        if self.missing_sentences(draft.text) or not self.style.is_grounded(draft.text, is_finished=True):
            return False
        return (
            not self.whole_sentences or self.closing is not None or (not draft.owed and sentences.may_end(draft.text))
        )
