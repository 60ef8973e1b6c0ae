"""Rules for the methods whose decoder reads the keywords as part of the sentence."""

from collections.abc import Sequence

from keystitch.inference.matching.batch import Texts
from keystitch.inference.matching.columns import Bools, Ints
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement, Task


class ForcedKeywordRules(DecodingRules):
    """A keyword's tokens are fed to the decoder once it is placed. The model may also spell one out by itself."""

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

    def _is_first(self, rows: Ints, tokens: Ints) -> Bools:
        """Return where a token starts one of its hypothesis's placements."""
        return (self.offers.firsts[rows] == tokens[:, None]).any(1)

    def _is_barred(self, before: DecodeState, rows: Ints, tokens: Ints, actions: Ints) -> Bools:
        """A token that is a whole keyword is the placement itself."""
        tasks, is_barred = self.tasks, self._is_first(rows, tokens) & (before.match.last != ord(" "))
        if len(own := is_barred.nonzero()[0]):
            search = before.match.search[own]
            is_whole = self.offers.placements[rows[own]] & (tasks.queued[search] == 0)
            firsts = tasks.firsts[search[:, None], tasks.first[search]]
            is_barred[own] = (is_whole & (firsts == tokens[own, None])).any(1)
        return is_barred
