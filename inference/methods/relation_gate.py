"""What the identifier says of placing a word after a prefix: RESEAL's gate, and the triples that the word meets."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from keystitch.config.generate import DecodeSettings
from keystitch.inference.matching.relations import Link
from keystitch.inference.methods.relation_queries import Probabilities, QueryBatcher
from keystitch.text import relations


def log_gate(probability: float, strength: float, threshold: float) -> float:
    """g(p) is 1 from ρ on, and exp(−λ(1−p)) below it."""
    return 0.0 if probability >= threshold else -strength * (1 - probability)


class Verdict(NamedTuple):
    log_gate: float = 0.0
    met: int = 0
    """A bit for each link."""


class Placing(NamedTuple):
    text: str
    """The prefix and the whole of the word."""
    keyword: int
    missing: Collection[int]
    """The keywords that the prefix lacks."""


class RelationGate:
    """Of one search. They are asked for a step ahead, so that the identifier gets one call for the whole batch."""

    def __init__(
        self, links: Sequence[Link], keywords: Sequence[Sequence[str]], batcher: QueryBatcher, settings: DecodeSettings
    ) -> None:
        self.links, self.keywords, self.batcher, self.settings = links, keywords, batcher, settings
        self._known: dict[Placing, Verdict] = {}

    def ask(self, placing: Placing, start: int, end: int) -> None:
        """About each triple that the word at `start` to `end` would complete."""
        if placing in self._known:
            return
        text, word, missing = placing
        new, bits, groups = [(start, end)], [], []
        for number, (head, triple, dependent) in enumerate(self.links):
            partner = dependent if head == word else head if dependent == word else None
            if partner is not None and partner not in missing:
                old = relations.mentions(text[:start], self.keywords[partner])
                bits.append(1 << number)
                groups.append(
                    relations.queries(text, new if head == word else old, triple[1], old if head == word else new)
                )

        def tell(answers: list[Probabilities]) -> None:
            strength, threshold = self.settings.gate_strength, self.settings.gate_threshold
            self._known[placing] = Verdict(
                sum(log_gate(probability, strength, threshold) for answer in answers for probability in answer),
                sum(bit for bit, answer in zip(bits, answers, strict=True) if min(answer) >= threshold),
            )

        if groups:
            self._known[placing] = Verdict()
            self.batcher.ask(groups, tell)

    def __getitem__(self, placing: Placing) -> Verdict:
        self.batcher.settle()
        return self._known.get(placing, Verdict())
