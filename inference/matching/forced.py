"""The matcher for the methods that put the keywords in themselves, as IPS and DBA do."""

import string
from collections.abc import Sequence

from keystitch.constraints.base import Violation
from keystitch.inference.matching.matcher import Matcher, PartialText, Spans
from keystitch.requests.request import Request
from keystitch.text import mentions, scripts, sentences
from keystitch.text.mentions import Keywords

#: Characters after which no keyword may follow without a space, in a text that has spaces. Most texts end in one.
_PLAIN = frozenset(string.ascii_letters + string.digits + ",.")


class ForcedMatcher(Matcher):
    """A keyword counts only where the method has placed it, and must then stay a whole word."""

    def __init__(self, request: Request, keywords: Keywords) -> None:
        """`keywords` include `starts_with` and `ends_with`. They are none for a method that guarantees none."""
        super().__init__(request, keywords)
        self.opening = 0 if keywords[:1] == ((request.starts_with,),) else None
        self._has_unspaced = any(map(scripts.needs_no_space, self._forms))

    def _spans(self, state: PartialText, text: str) -> Spans | None:
        is_near = len(state.text) - state.keyword_end < mentions.EDGE_REACH
        return None if is_near and mentions.runs_on_after(text, state.keyword_end) else state.spans

    def due(self, state: PartialText) -> Sequence[int]:
        return [0] if self.opening in state.missing else super().due(state)

    def violations(self, text: str) -> list[Violation]:
        return [one for one in super().violations(text) if self.keywords or one.rule not in ("keywords", "order")]

    def is_full(self, state: PartialText) -> bool:
        """Return whether the model may write nothing of its own here."""
        if self.opening in state.missing or (self.ending is not None and not state.missing):
            return True
        return self.room(state).chars - self.keyword_size(state).chars + (not state.text) <= 0

    def _invites_glue(self, state: PartialText) -> bool:
        is_opened = state.text[-1:] in mentions.OPENERS and state.keyword_end != len(state.text)
        return is_opened or state.text.endswith("\n") or scripts.invites_no_space(state.text)

    def may_glue(self, state: PartialText) -> bool:
        """Return whether any keyword that is due may follow without a space."""
        if self._has_unspaced and state.text:
            forms = (form for index in self.due(state) for form in self.keywords[index])
            if any(map(scripts.needs_no_space, forms)):
                return True
        return state.text[-1:] not in _PLAIN and self._invites_glue(state)

    def place(self, state: PartialText, index: int, form: str, *, glued: bool) -> PartialText | None:
        """Return the state after keyword `index` in this form, with a space before it unless it is `glued`."""
        text = state.text
        is_related = index >= len(self.keywords) - self.request.relation_words
        has_added_capital = is_related and form[0].isupper() and form != self.keywords[index][0]
        if text.endswith(" ") or (has_added_capital and text and not sentences.ends_sentence(text)):
            return None
        if glued and not self._invites_glue(state) and not scripts.needs_no_space(form):
            return None
        if not glued and (text.endswith("\n") or (scripts.forbids_space(text, form) and not self.filler_words(state))):
            return None
        after = self.write(state, form if glued else f" {form}")
        if after is None or (index == self.ending and any(self.lacking(after))):
            return None
        return self.claim(after, index, form)

    def claim(self, state: PartialText, index: int, form: str) -> PartialText | None:
        """Count the `form` that the text ends in as keyword `index`, if it stands there as a whole word."""
        start, end = len(state.text) - len(form), len(state.text)
        if start < state.keyword_end or mentions.runs_on_before(state.text, start):
            return None
        if form in self.request.capitalised and not sentences.is_at_start(state.text, start):
            return None
        return self._with_spans(state, (*state.spans[:index], (start, end), *state.spans[index + 1 :]))
