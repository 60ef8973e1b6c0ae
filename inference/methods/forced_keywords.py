"""Rules for the methods whose decoder reads the keywords as part of the sentence."""

from collections.abc import Sequence

from keystitch.inference.matching.batch import Texts
from keystitch.inference.matching.columns import Bools, Ints
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement, Task
from keystitch.inference.search.selection import FREE


class ForcedKeywordRules(DecodingRules):
    """A keyword's tokens are fed to the decoder once it is placed. The model may also spell one out by itself."""

    #: Whether a placement's first token, written as ordinary text, is offered as a move and so is no free token.
    offers_firsts = False

    def tokens(self, text: str) -> tuple[int, ...]:
        """A tokenizer may drop a character altogether, and something must be fed."""
        return self.table.encode(text) or self.table.encode(" x")

    def _scores_keyword(self, forms: Sequence[str]) -> bool:
        """Return whether the tokens after a keyword's first are scored."""
        return True

    def placements(self, task: Task) -> Sequence[Placement]:
        return [
            Placement(index, form, glued, tokens, self._scores_keyword(forms))
            for index, forms in enumerate(task.matcher.keywords)
            for form in forms
            for glued in (False, True)
            if (tokens := self.tokens(form if glued else " " + form))
        ]

    def _claim_spelt(self, texts: Texts, flags: Bools) -> Bools:
        return self.matcher.claim_spelt(texts, flags)

    def _is_barred(self, before: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Bools:
        """A token that is a whole keyword is the placement itself."""
        tasks, is_first = self.tasks, (self.offers.firsts.take(rows, 0) == tokens[:, None]).any(1)
        is_barred = is_first & (before.match.last != ord(" "))
        if len(own := is_barred.nonzero()[0]):
            search = before.match.search[own]
            is_whole = self.offers.placements[rows[own]] & (tasks.queued[search] == 0)
            firsts = tasks.firsts[search[:, None], tasks.first[search]]
            is_barred[own] = (is_whole & (firsts == tokens[own, None])).any(1)
        return is_barred | (is_first & (actions == FREE) & self.offers_firsts)
