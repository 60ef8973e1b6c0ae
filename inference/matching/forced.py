"""The matcher for the methods that put the keywords in themselves, as IPS and DBA do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keystitch.constraints.keywords import Keywords as KeywordConstraint
from keystitch.inference.matching import pieces
from keystitch.inference.matching.batch import BatchMatcher, Texts, Written, indices_of
from keystitch.inference.matching.columns import BoolRows, Bools, Ints, Objects, put, stack, take, where
from keystitch.inference.matching.matcher import Matcher, PartialText
from keystitch.requests.request import Request
from keystitch.text import mentions, scripts, sentences
from keystitch.text.mentions import Keywords


class ForcedMatcher(Matcher):
    """What `PlacingMatcher` knows of one request."""

    def __init__(self, request: Request, keywords: Keywords) -> None:
        """`keywords` include `starts_with` and `ends_with`. They are none for a method that guarantees none."""
        super().__init__(request, keywords)
        self.opening = 0 if keywords[:1] == ((request.starts_with,),) else None
        self._others = [one for one in self.checked if not isinstance(one, KeywordConstraint)]

    def due(self, state: PartialText) -> Sequence[int]:
        return [0] if self.opening in state.missing else super().due(state)

    def due_after(self, text: Texts) -> Sequence[int]:
        """Return the keywords that may follow one entry of a batch."""
        return self.due(self.start._replace(missing=indices_of(text.missing)))

    def breaks_other_rules(self, text: str) -> bool:
        """Return whether a finished text breaks any constraint but the keywords."""
        return any(True for constraint in self._others for _ in constraint.violations(text))

    def stands_alone(self, text: str, form: str) -> bool:
        """Return whether the `form` that `text` ends in is a whole word, in a place where it counts."""
        start = len(text) - len(form)
        may_have_capital = form not in self.request.capitalised or sentences.is_at_start(text, start)
        return may_have_capital and not mentions.runs_on_before(text, start)

    def spelt(self, text: str, keyword_end: int, due: Sequence[bool]) -> int:
        """Return the keyword that is due and that `text` ends in, or -1."""
        for index in indices_of(due):
            for form in self.keywords[index]:
                if text.endswith(form) and len(text) - len(form) >= keyword_end and self.stands_alone(text, form):
                    return index
        return -1

    def has_added_capital(self, index: int, form: str) -> bool:
        """Return whether a relation's word has been given a capital, which it may have only where a sentence starts."""
        return form[0].isupper() and form != self.keywords[index][0]


def _invites_glue(text: str, keyword_end: int) -> bool:
    is_opened = text[-1:] in mentions.OPENERS and keyword_end != len(text)
    return is_opened or text.endswith("\n") or scripts.invites_no_space(text)


class _Spacing(NamedTuple):
    is_unspaced: BoolRows
    """For each keyword, whether one of its forms may follow any text directly."""
    own_keywords: Ints
    """The others are the words of relations."""


class PlacingMatcher(BatchMatcher):
    """A keyword counts only where the method has placed it, and must then stay a whole word."""

    def __init__(self) -> None:
        super().__init__()
        self._spacing: Any = None

    def admit(self, searches: Ints, matchers: Sequence[Matcher], texts: Texts) -> Texts:
        entries = [
            _Spacing(
                [any(map(scripts.needs_no_space, forms)) for forms in one.keywords],
                len(one.keywords) - one.request.relation_words,
            )
            for one in matchers
        ]
        self._spacing = put(self._spacing, searches, stack(entries))
        return super().admit(searches, matchers, texts)

    def write(self, before: Texts, added: Objects, partial: Objects, allowed: Bools) -> Written:
        after, allowed, traits = written = super().write(before, added, partial, allowed)
        is_near = allowed & (before.chars - before.keyword_end < mentions.EDGE_REACH) & (traits["chars"] > 0)
        allowed &= ~where(is_near & ~traits["has_space"], mentions.runs_on_after, after.text, before.keyword_end)
        return written

    def is_full(self, texts: Texts) -> Bools:
        """Return where the model may write nothing of its own."""
        has_ended = (self.requests.ending[texts.search] >= 0) & (texts.missing_count == 0)
        return (
            self.lacks_opening(texts) | has_ended | (texts.room.chars - texts.missing_chars + (texts.chars == 0) <= 0)
        )

    def _invites_glue(self, texts: Texts, flags: Bools) -> Bools:
        is_plain = (texts.in_word & (texts.last < 128)) | (texts.last == ord(",")) | (texts.last == ord("."))
        return where(flags & ~is_plain, _invites_glue, texts.text, texts.keyword_end)

    def may_glue(self, texts: Texts, due: BoolRows) -> Bools:
        """Return where a keyword that is due may follow without a space."""
        is_unspaced = (due & self._spacing.is_unspaced[texts.search]).any(1)
        return (texts.chars > 0) & (is_unspaced | self._invites_glue(texts, texts.chars > 0))

    def may_place(self, texts: Texts, flags: Bools, keywords: Ints, forms: Objects, glued: Bools) -> Bools:
        """Return where these forms may follow the flagged texts, with a space between unless they are `glued`."""
        flags = flags & (texts.last != ord(" ")) & (glued | (texts.last != ord("\n")))
        matchers, is_inside = self.requests.matcher[texts.search], flags & (texts.chars > 0)
        has_capital = where(
            is_inside & (keywords >= self._spacing.own_keywords[texts.search]),
            ForcedMatcher.has_added_capital,
            matchers,
            keywords,
            forms,
        )
        flags &= where(has_capital, sentences.ends_sentence, texts.text, otherwise=True)
        is_uninvited = flags & glued & ~self._invites_glue(texts, flags & glued)
        flags &= where(is_uninvited, scripts.needs_no_space, forms, otherwise=True)
        may_be_solid = flags & ~glued & (texts.last >= 128) & (texts.filler_words == 0)
        return flags & ~where(may_be_solid, scripts.forbids_space, texts.text, forms)

    def claim_placed(self, texts: Texts, flags: Bools, keywords: Ints, forms: Objects) -> Bools:
        """Count the forms that the flagged texts have just been given, in place. Return where they count."""
        flags = flags & ~((keywords == self.requests.ending[texts.search]) & texts.lacking.is_any)
        flags = where(flags, ForcedMatcher.stands_alone, self.requests.matcher[texts.search], texts.text, forms)
        self._claim(texts, flags.nonzero()[0], keywords[flags])
        return flags

    def claim_spelt(self, texts: Texts, flags: Bools) -> Bools:
        """Count the keywords that the model has spelt out by itself, in place. Return where it has."""
        flags = self.ends_in_keyword(texts, flags & (texts.missing_count > 0))
        if len(rows := flags.nonzero()[0]):
            own = take(texts, rows)
            arguments = self.requests.matcher[own.search], own.text, own.keyword_end, self.due(own)
            keywords = where(flags[rows], ForcedMatcher.spelt, *arguments, otherwise=-1)
            flags[rows] = keywords >= 0
            self._claim(texts, rows[keywords >= 0], keywords[keywords >= 0])
        return flags

    def _claim(self, texts: Texts, rows: Ints, keywords: Ints) -> None:
        texts.missing[rows, keywords] = False
        texts.missing_count[rows] -= 1
        texts.missing_chars[rows] -= self.requests.keyword_chars[texts.search[rows], keywords]
        texts.missing_words[rows] -= self.requests.keyword_words[texts.search[rows], keywords]
        texts.keyword_end[rows], texts.last_keyword[rows] = texts.chars[rows], keywords

    def can_end(self, texts: Texts, flags: Bools) -> Bools:
        """Return which of the flagged texts may end. Their keywords are located only if they are given out."""
        flags = flags & (texts.missing_count == 0) & ~texts.is_partial & (texts.last_kind > pieces.SPACE)
        flags &= ~texts.lacking.is_any
        return flags & ~where(flags, ForcedMatcher.breaks_other_rules, self.requests.matcher[texts.search], texts.text)
