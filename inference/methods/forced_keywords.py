"""Rules for the methods whose decoder reads the keywords as part of the sentence."""

from collections.abc import Hashable

from keystitch.inference.matching.matcher import PartialText
from keystitch.inference.methods.rules import DecodeState, DecodingRules, Placement
from keystitch.inference.search.selection import Outcome


class ForcedKeywordRules(DecodingRules):
    """A keyword's tokens are fed to the decoder once it is placed. The model may also spell one out by itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._words = tuple(word for choices in self.matcher.keywords for word in choices)
        self._tokens: dict[str, tuple[int, ...]] = {}
        self._choices: dict[Hashable, tuple[list[int], list[tuple[int, Placement]]]] = {}

    def tokens(self, text: str) -> tuple[int, ...]:
        if text not in self._tokens:  # a tokenizer may drop a character altogether, and something must be fed
            self._tokens[text] = tuple(self.vocabulary.encode(text) or self.vocabulary.encode(" x"))
        return self._tokens[text]

    def _placements(self, match: PartialText) -> tuple[list[int], list[tuple[int, Placement]]]:
        """The distinct first tokens of what could be placed now, and each placement with its place among them."""
        glues = self.matcher.may_glue(match)
        if (key := (match.missing, glues)) not in self._choices:
            placements = [
                Placement(index, word, glued, self.tokens(word if glued else " " + word))
                for index in self.matcher.due(match)
                for word in self.matcher.keywords[index]
                for glued in ((False, True) if glues else (False,))
            ]
            firsts = list(dict.fromkeys(placement.tokens[0] for placement in placements))
            self._choices[key] = firsts, [(firsts.index(placement.tokens[0]), placement) for placement in placements]
        return self._choices[key]

    def _claim(self, match: PartialText) -> PartialText | None:
        if not match.text.endswith(self._words):
            return None
        for index in self.matcher.due(match):
            for word in self.matcher.keywords[index]:
                if match.text.endswith(word) and (claimed := self.matcher.claim(match, index, word)):
                    return claimed
        return None

    def _write(self, state: DecodeState, token: int) -> Outcome | None:
        if state.match.missing and not state.match.partial and not state.match.text.endswith(" "):
            firsts, placements = self._placements(state.match)
            if token in firsts and any(placement.tokens == (token,) for _, placement in placements):
                return None  # that is the placement itself
        return super()._write(state, token)
